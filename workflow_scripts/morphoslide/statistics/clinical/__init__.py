"""Read clinical tables, and refuse ambiguous codings."""
