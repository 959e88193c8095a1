"""The model: an extractor with its classifiers, and its file format."""
