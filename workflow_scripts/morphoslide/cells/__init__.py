"""Cell types: their names, features, classifier, training data, training and evaluation."""
