"""Regions and points that users labelled: their formats, coordinate frames and rasterisation."""
