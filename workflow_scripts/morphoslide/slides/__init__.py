"""Reading pixels, finding tissue, and coordinate frames."""
