"""Tissue classes: the training dataset, classifier, class map, evaluation and patterns."""
