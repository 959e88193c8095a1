"""Nuclei found by another program."""
