"""The report's pages, figures and pictures."""
