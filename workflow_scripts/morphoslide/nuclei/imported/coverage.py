"""The part of a slide that another program searched for nuclei. Densities are computed over it alone."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import cv2
import numpy as np
import shapely

from morphoslide.core.errors import SlideError, UnreadableRegionError
from morphoslide.core.grid import Box, Grid, View, upsample_map
from morphoslide.nuclei.objects import find_objects
from morphoslide.nuclei.protocol import PreparedSegmenter
from morphoslide.nuclei.segmenters import SegmentationSettings, load_weights
from morphoslide.slides.reader import Slide
from morphoslide.slides.sample import sample_tissue
from morphoslide.slides.tissue_map import TissueMap

BORDER_TOLERANCE_UM = 5.0  # a nucleus this close to a region's border may count as inside or outside
MAX_OUTSIDE_FRACTION = 0.02  # of the nuclei; if more lie outside the regions, the regions are ignored
# Tissue farther than this from every imported nucleus is a gap.
GAP_RADIUS_UM = 25.0
# A window's gaps count as unsearched if the bundled segmenter finds at least this many nuclei in them.
MIN_MISSED_COUNT = 5
MAX_UNSEARCHED_FRACTION = 0.1  # of the tissue; a slide with more is excluded
_WINDOW_UM = 128
_MAX_WINDOW_COUNT = 128


def select_searched_area(
    regions: Sequence[shapely.Geometry], centres: np.ndarray, mpp: float
) -> shapely.Geometry | None:
    """Return the union of the `regions` that were searched, or None if nuclei also lie outside them.

    A region was searched if it contains one of the nuclear `centres` that no smaller searched region does.
    Coordinates are pixels of `mpp` microns.
    """
    x, y = centres[np.argsort(centres[:, 0])].T
    tolerance = BORDER_TOLERANCE_UM / mpp
    is_unassigned = np.ones(len(x), bool)
    searched = []
    for region in sorted(regions, key=shapely.area):
        interior, surroundings = shapely.buffer(region, [-tolerance, tolerance], quad_segs=2)
        shapely.prepare([interior, surroundings])
        left, _, right, _ = surroundings.bounds
        strip = slice(*np.searchsorted(x, (left, right)))
        if (shapely.intersects_xy(interior, x[strip], y[strip]) & is_unassigned[strip]).any():
            is_unassigned[strip] &= ~shapely.intersects_xy(surroundings, x[strip], y[strip])
            searched.append(region)
    return shapely.union_all(searched) if is_unassigned.mean() <= MAX_OUTSIDE_FRACTION else None


def estimate_unsearched_fraction(
    rasterise_box: Callable[[Box], np.ndarray],
    segmenter: PreparedSegmenter,
    slide: Slide,
    tissue_map: TissueMap,
    view: View,
) -> float:
    """Estimate the fraction of tissue where `segmenter` finds nuclei and `rasterise_box` has none nearby."""
    side = round(_WINDOW_UM / view.mpp)
    grid = Grid(view, side, side)
    tissue = tissue_map.tissue
    squares = tissue_map.tabulate_squares(grid)
    squares = squares.sample(min(len(squares), _MAX_WINDOW_COUNT), random_state=0)
    radius = GAP_RADIUS_UM / view.mpp
    tissue_px = unsearched_px = 0
    for box in map(grid.get_box, squares["row"], squares["column"], strict=True):
        window = view.expand_box(box, round(radius), multiple=segmenter.alignment)
        is_tissue = upsample_map(tissue, tissue_map.view, view, box)
        distances = cv2.distanceTransform((rasterise_box(window) == 0).view(np.uint8), cv2.DIST_L2, 5)
        is_gap = np.zeros(distances.shape, bool)
        is_gap[box.to_slices(window)] = is_tissue & (distances[box.to_slices(window)] > radius)
        with suppress(UnreadableRegionError):
            if is_gap.any():
                labels = segmenter.label_window(slide.read_region(view, window).rgb, window)
                centroids = find_objects(labels).centroids
                columns, rows = centroids.astype(int).T
                if np.count_nonzero(is_gap[rows, columns]) >= MIN_MISSED_COUNT:
                    unsearched_px += int(np.count_nonzero(is_gap))
            tissue_px += int(np.count_nonzero(is_tissue))
    return unsearched_px / max(1, tissue_px)


def check_coverage(
    rasterise_box: Callable[[Box], np.ndarray], slide: Slide, tissue_map: TissueMap, view: View
) -> None:
    """Raise SlideError if the nuclei from `rasterise_box`, on `view`, omit much of the cellular tissue."""
    segmentation = SegmentationSettings("unet", load_weights("unet"), view.mpp)
    segmenter = segmentation.prepare_segmenter(lambda: sample_tissue(slide, tissue_map, view))
    fraction = estimate_unsearched_fraction(rasterise_box, segmenter, slide, tissue_map, view)
    if fraction > MAX_UNSEARCHED_FRACTION:
        raise SlideError(
            f"The imported nuclei cover only part of the tissue: about {fraction:.0%} of it has nuclei that "
            "the file lacks, so densities would be too low. Export them with the annotations that were "
            "searched, give that area in the sheet's `mask` column, or segment all the tissue."
        )
