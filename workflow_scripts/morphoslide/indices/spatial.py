"""Measure the arrangement of a slide's tumour and lymphocytes, as totals that pool over a patient's slides.

Everything is measured on a grid, in time that is linear in its size.
"""

import cv2
import numpy as np
import pandas as pd

from morphoslide.slides.masks import label_connected_components

# The largest square side for spatial indices. On a coarser map, borders and margins would follow the grid.
MAX_SQUARE_UM = 50
HOT_SPOT_DIAMETER_UM = 500
_MIN_HOT_SPOT_TISSUE_FRACTION = 0.5
# The zones of classified tissue.
CORE, INNER_MARGIN, OUTER_MARGIN, DISTANT = range(1, 5)

# For Crofton's formula: each (y, x) step between squares, and the angular interval that it represents.
_STEP_ANGLES = {
    **dict.fromkeys([(0, 1), (1, 0)], np.arctan(1 / 2)),
    **dict.fromkeys([(1, 1), (1, -1)], np.arctan(1 / 3)),
    **dict.fromkeys([(1, 2), (2, 1), (1, -2), (2, -1)], np.pi / 8),
}
_FOUR_NEIGHBOURS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


def measure_border_length(tumour: np.ndarray, tissue_fractions: np.ndarray) -> float:
    """Measure the border between the mask `tumour` and other tissue, in units of a square's side.

    `tissue_fractions` is each square's fraction of classified tissue. By Crofton's formula, the length is
    half the integral, over all lines, of the number of crossings. Lines in eight directions give it within
    2 % at any angle, where counting sides would add up to 41 %.
    """
    height, width = tumour.shape
    tumour = np.pad(tumour, 2)
    tissue_fractions = np.pad(tissue_fractions.astype(np.float32), 2)

    def shift_grid(padded: np.ndarray, y: float, x: float) -> np.ndarray:
        return padded[2 + int(y) :, 2 + int(x) :][:height, :width]

    length = 0.0
    for (y, x), angle in _STEP_ANGLES.items():
        # The intermediate squares count too, so that no step crosses a gap in the tissue.
        offsets = (0, 0), (y, x), (np.floor(y / 2), np.floor(x / 2)), (np.ceil(y / 2), np.ceil(x / 2))
        crossings = np.nonzero(shift_grid(tumour, 0, 0) != shift_grid(tumour, y, x))
        weights = np.min([shift_grid(tissue_fractions, *offset)[crossings] for offset in offsets], axis=0)
        length += weights.sum(dtype=float) * angle / np.hypot(y, x) / 2
    return length


def assign_zones(
    tumour: np.ndarray, classified: np.ndarray, section: np.ndarray, margin: float
) -> np.ndarray:
    """Return the zone of each square in the mask `classified`, and 0 elsewhere. `margin` is in squares.

    A margin starts only where `tumour` touches other classified tissue, and stays within that connected
    component of the mask `section`.
    """
    non_tumour = classified & ~tumour
    component_ids = label_connected_components(section)[0]
    zones = np.where(tumour, CORE, non_tumour * DISTANT).astype(np.uint8)
    for inside, outside, zone in ((tumour, non_tumour, INNER_MARGIN), (non_tumour, tumour, OUTER_MARGIN)):
        edge = outside & cv2.dilate(inside.view(np.uint8), _FOUR_NEIGHBOURS).view(bool)
        if not edge.any():
            continue
        # OpenCV numbers the edge's squares from 1, row by row.
        _, nearest_edge_ids = cv2.distanceTransformWithLabels(
            (~edge).view(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
        )
        y, x = np.nonzero(inside)
        edge_y, edge_x = (coordinates[nearest_edge_ids[y, x] - 1] for coordinates in np.nonzero(edge))
        # The border is closer than the nearest edge square's centre: by half a square, or less if oblique.
        is_near = np.hypot(edge_y - y, edge_x - x) <= margin + 0.3
        is_near &= component_ids[edge_y, edge_x] == component_ids[y, x]
        zones[y[is_near], x[is_near]] = zone
    return zones


def measure_nests(tumour: np.ndarray, tissue_mm2: np.ndarray) -> pd.DataFrame:
    """Tabulate each `size`, in mm^2, of the connected components of `tumour`, and its total `area`."""
    component_ids = label_connected_components(tumour)[0]
    component_areas = np.bincount(component_ids[tumour], tissue_mm2[tumour])[1:]
    sizes, counts = np.unique(component_areas, return_counts=True)
    return pd.DataFrame({"size": sizes, "area": sizes * counts})


def compute_hot_spot_density(points: np.ndarray, tissue: np.ndarray, mpp: float) -> float:
    """Return the highest density of `points`, per mm^2 of tissue, in a disc of HOT_SPOT_DIAMETER_UM.

    `points` are rows of (x, y) in the pixels of the mask `tissue`, which are `mpp` microns. Only discs that
    are at least half tissue count. Return NaN if there is none.
    """
    # Points and tissue pixels are counted in bins of 2 x 2 pixels.
    binned_size = [-(-side // 2) for side in tissue.shape[::-1]]
    padded = np.pad(tissue.view(np.uint8) * np.uint8(4), [(0, side % 2) for side in tissue.shape])
    tissue_counts: np.ndarray = cv2.resize(padded, binned_size, interpolation=cv2.INTER_AREA).astype(
        np.float32
    )
    point_counts = np.zeros_like(tissue_counts)
    x, y = np.minimum(points // 2, np.subtract(binned_size, 1)).astype(int).T
    np.add.at(point_counts, (y, x), 1)

    radius = HOT_SPOT_DIAMETER_UM / 4 / mpp
    offsets = np.arange(-int(radius), int(radius) + 1)
    disc = (np.hypot(offsets[:, None], offsets) <= radius).astype(np.float32)
    point_counts = cv2.filter2D(point_counts, -1, disc, borderType=cv2.BORDER_CONSTANT).round()
    tissue_counts = cv2.filter2D(tissue_counts, -1, disc, borderType=cv2.BORDER_CONSTANT).round()
    is_eligible = tissue_counts >= 4 * _MIN_HOT_SPOT_TISSUE_FRACTION * disc.sum()
    if not is_eligible.any():
        return np.nan
    return float((point_counts[is_eligible] / tissue_counts[is_eligible]).max() / (mpp / 1000) ** 2)
