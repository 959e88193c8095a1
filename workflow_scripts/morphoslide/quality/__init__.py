"""Every check of a slide, and the one rule that withholds indices."""
