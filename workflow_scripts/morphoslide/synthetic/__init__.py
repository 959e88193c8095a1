"""Synthetic H&E with known nuclei and regions, for the tests and the demo."""
