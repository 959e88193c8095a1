"""Small representative samples of a slide's tissue, from which its stain and thresholds are estimated."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import cv2
import numpy as np

from morphoslide.core.errors import SlideError, UnreadableRegionError
from morphoslide.core.grid import Box, Grid, View, upsample_map
from morphoslide.slides.reader import Slide
from morphoslide.slides.tissue_map import TissueMap

PATCH_PX = 256
MAX_POINT_COUNT = 32
_POINT_SPACING_UM = 128  # the spacing of the grid of candidate points


def choose_sample_points(tissue: np.ndarray, tissue_view: View) -> np.ndarray:
    """Return level-0 (x, y) of up to MAX_POINT_COUNT points, each representing an equal area of `tissue`."""
    side = max(1, round(_POINT_SPACING_UM / tissue_view.mpp))
    height, width = tissue.shape
    size = max(1, width // side), max(1, height // side)
    coverage = cv2.resize(tissue * np.uint8(255), size, interpolation=cv2.INTER_AREA)
    rows, columns = np.nonzero(coverage)
    if not len(rows):
        return np.empty((0, 2))
    # Equal steps along a Z-order curve are dispersed in both directions, unlike steps along rows.
    morton_codes = sum(
        (rows >> bit & 1) << 2 * bit + 1 | (columns >> bit & 1) << 2 * bit for bit in range(16)
    )
    order = np.argsort(morton_codes)
    rows = rows[order]
    columns = columns[order]
    # Coverage is squared, to prefer patches that are full of tissue.
    cumulative_weights = np.cumsum(coverage[rows, columns].astype(np.int64) ** 2)
    quantiles = (np.arange(MAX_POINT_COUNT) + 0.5) / MAX_POINT_COUNT
    indices = np.unique(np.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1]))
    centres = (np.column_stack([columns[indices], rows[indices]]) + 0.5) * (width / size[0], height / size[1])
    return tissue_view.to_level0(centres)


def read_patches(
    slide: Slide, view: View, points: np.ndarray, tissue: np.ndarray, tissue_view: View
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the RGB pixels and tissue mask of each readable patch of `view` that contains tissue.

    Patches are centred on the level-0 `points`, or cover a small image. `tissue` is a mask over
    `tissue_view`.
    """
    for box in _list_patch_boxes(view, points):
        with suppress(UnreadableRegionError):
            region = slide.read_region(view, box)
            mask = upsample_map(tissue, tissue_view, view, box)
            mask = mask if region.scanned is None else mask & region.scanned
            if mask.any():
                yield region.rgb, mask


def _list_patch_boxes(view: View, points: np.ndarray) -> list[Box]:
    if view.width * view.height <= MAX_POINT_COUNT * PATCH_PX**2:
        column_count = math.ceil(view.width / PATCH_PX)
        row_count = math.ceil(view.height / PATCH_PX)
        grid = Grid(view, math.ceil(view.width / column_count), math.ceil(view.height / row_count))
        return [grid.get_box(row, column) for row, column in np.ndindex(grid.shape)]
    width = min(PATCH_PX, view.width)
    height = min(PATCH_PX, view.height)
    corners = view.from_level0(points) - (width / 2, height / 2)
    corners = np.clip(corners, 0, (view.width - width, view.height - height)).astype(int)
    return [Box(x, y, width, height) for x, y in corners.tolist()]


@dataclass(frozen=True)
class TissueSample:
    patches: list[np.ndarray]  # uint8 RGB
    tissue: list[np.ndarray]  # a mask for each patch, never empty
    # The RGB of empty glass, from 0 to 255.
    glass: np.ndarray


def sample_tissue(slide: Slide, tissue_map: TissueMap, view: View) -> TissueSample:
    """Sample about two million pixels of `view` evenly from the tissue, or all tissue of a small image.

    If no tissue was detected, every pixel counts as tissue.
    """
    map_view = tissue_map.view
    patches = list(read_patches(slide, view, tissue_map.sample_points, tissue_map.tissue, map_view))
    if not patches:
        full_mask = np.ones(tissue_map.materials.shape, bool)
        patches = list(
            read_patches(slide, view, choose_sample_points(full_mask, map_view), full_mask, map_view)
        )
    if not patches:
        raise SlideError("No sampled part of the slide can be decoded; the file is damaged.")
    return TissueSample([rgb for rgb, _ in patches], [mask for _, mask in patches], tissue_map.glass)
