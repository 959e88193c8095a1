"""Treat a labelled example image as a very small slide."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from morphoslide.core.errors import InputError, SlideError
from morphoslide.core.grid import Grid, View
from morphoslide.slides.detection import detect_tissue
from morphoslide.slides.reader import Slide, open_slide
from morphoslide.slides.tissue_map import Material, TissueMap


def build_damaged_example_error(path: Path) -> InputError:
    return InputError(f"Example image {path} is damaged: part of it cannot be decoded.")


def open_example(path: Path, mpp: float | None) -> Slide:
    try:
        return open_slide(path, mpp)
    except SlideError as error:
        raise InputError(f"Example image {path} cannot be used: {error}") from None


def detect_example_tissue(path: Path, slide: Slide) -> TissueMap:
    tissue_map = detect_tissue(slide)
    if (tissue_map.materials == Material.UNREADABLE).any():
        raise build_damaged_example_error(path)
    if tissue_map.tissue.any():
        return tissue_map
    # A labelled image is used entirely, because fat and mucus can be mistaken for glass.
    return replace(tissue_map, materials=np.full_like(tissue_map.materials, Material.TISSUE))


def build_even_grid(view: View, block_px: int) -> Grid:
    """Return a grid of equal blocks of about `block_px` pixels a side. A small `view` is one block."""
    width, height = (-(-side // max(1, round(side / block_px))) for side in (view.width, view.height))
    return Grid(view, width, height)
