"""Clinical tables, outcome models, the risk score and its validation."""
