"""A study's settings, slide sheet, training selection, output paths and result tables."""
