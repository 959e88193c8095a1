"""Detection of out-of-focus tissue, from the tissue network's estimate of blur.

Focus is graded on fields of about 100 um, whose positions do not depend on the block size.
"""

from dataclasses import replace

import cv2
import h5py
import numpy as np
import pandas as pd

from morphoslide.core import hdf5
from morphoslide.core.errors import SlideError
from morphoslide.core.grid import Box, Grid, View, upsample_map
from morphoslide.core.networks import OUTPUT_STRIDE
from morphoslide.extraction.tissue_network import PATCH_PX, NetworkOutput, find_overlapping_squares
from morphoslide.slides.tissue_map import Material, TissueMap

# The grades of blur. BLURRED tissue is excluded. SOFT tissue is kept, but counts towards rejecting its slide.
# With a single threshold, a scan whose blur is uniformly near it would lose one kind of tissue and keep
# another.
SOFT = 1
BLURRED = 2
# The Gaussian blur sigma above which each grade applies. Above SOFT_UM, counts of nuclei start to drift: see
# docs/tissue.md.
SOFT_UM = 0.54
BLURRED_UM = 0.72
# Both thresholds rise by this divided by a focus field's mean contrast weight: about 0.05 um in most tissue,
# and more in fat, whose few smooth walls look blurred even when they are not.
_LOW_CONTRAST_MARGIN = 0.3
# A coarse scan is blurred by its pixel size, not by defocus. So both thresholds rise by the amount by which
# this many scan pixels exceed SOFT_UM.
_MAX_PIXEL_BLUR_PX = 1.0
# A red grey level below this indicates haematoxylin, since eosin alone transmits more red.
_MAX_HAEMATOXYLIN_RED = 200
# The largest local range of grey levels that counts as faint contrast.
_FAINT_CONTRAST = 6


def find_unsharp_fields(
    output: NetworkOutput, tissue: np.ndarray, side_px: int, scan_mpp: float
) -> np.ndarray:
    """Return (row, column, SOFT or BLURRED) for each unsharp square of `side_px` that overlaps `output.box`.

    `tissue` is the bool mask of that box.
    """
    pack_px = output.patch_px * OUTPUT_STRIDE / PATCH_PX
    packs_per_field = side_px // output.patch_px * PATCH_PX // OUTPUT_STRIDE

    def locate_packs(start: int, length: int, first_patch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the centre pixel, output index and field of each pack along one axis of the box."""
        packs = np.arange(np.ceil(start / pack_px - 0.5), np.ceil((start + length) / pack_px - 0.5)).astype(
            int
        )
        centres = ((packs + 0.5) * pack_px).astype(int) - start
        return centres, packs - first_patch * PATCH_PX // OUTPUT_STRIDE, packs // packs_per_field

    centre_ys, pack_rows, field_rows = locate_packs(output.box.y, output.box.height, output.patches.y)
    centre_xs, pack_columns, field_columns = locate_packs(output.box.x, output.box.width, output.patches.x)
    fields = find_overlapping_squares(output.box, side_px)
    field_indices = ((field_rows[:, None] - fields.y) * fields.width + field_columns - fields.x).ravel()
    blur_um, weights = (values[np.ix_(pack_rows, pack_columns)] for values in _estimate_pack_blur(output))
    is_tissue = tissue[np.ix_(centre_ys, centre_xs)]
    blur_sums = np.bincount(field_indices, ((blur_um * weights - _LOW_CONTRAST_MARGIN) * is_tissue).ravel())
    weight_sums = np.bincount(field_indices, (weights * is_tissue).ravel())
    allowance_um = max(0, _MAX_PIXEL_BLUR_PX * scan_mpp - SOFT_UM)
    grades = np.sum(
        [blur_sums > (limit + allowance_um) * weight_sums for limit in (SOFT_UM, BLURRED_UM)], axis=0
    )
    rows, columns = np.divmod(np.flatnonzero(grades), fields.width)
    return np.column_stack([rows + fields.y, columns + fields.x, grades[grades > 0]])


def select_blurred_fields(fields: np.ndarray) -> np.ndarray:
    """Return the (row, column) of those `fields`, from `find_unsharp_fields`, that are excluded."""
    return np.asarray(fields[fields[:, 2] == BLURRED, :2])


def _estimate_pack_blur(output: NetworkOutput) -> tuple[np.ndarray, np.ndarray]:
    """Return each pack's blur in um, and a weight from its contrast, since smooth areas show no blur."""
    red, green, _ = cv2.split(output.pack_colours)
    contrast = cv2.morphologyEx(green, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    coarse_contrast = cv2.morphologyEx(red, cv2.MORPH_GRADIENT, np.ones((13, 13), np.uint8))
    # Blur far beyond the network's training range reduces nuclei to a coarse variation of haematoxylin.
    is_beyond_range = (
        (red < _MAX_HAEMATOXYLIN_RED) & (contrast <= _FAINT_CONTRAST) & (coarse_contrast >= _FAINT_CONTRAST)
    )
    return np.where(is_beyond_range, 2, output.blur_um), np.sqrt(contrast, dtype=np.float32)


def clear_fields(tissue: np.ndarray, box: Box, fields: np.ndarray, side_px: int) -> None:
    """Set `tissue`, a mask of `box`, to False in the squares of `side_px` at the (row, column) `fields`."""
    for top, left in fields * side_px - (box.y, box.x):
        tissue[max(0, top) : max(0, top + side_px), max(0, left) : max(0, left + side_px)] = False


def write_blur(
    file: h5py.File, grid: Grid, fields: list[np.ndarray], blur_mm2: float, sharp: pd.DataFrame
) -> None:
    """Record the unsharp `fields` of `grid` in a slide's cache. Raise SlideError if no square is `sharp`."""
    if sharp.empty:
        raise SlideError("No usable tissue was found: all of it is out of focus.")
    grades = np.zeros(grid.shape, np.uint8)
    rows, columns, field_grades = np.concatenate(fields).T
    grades[rows, columns] = field_grades
    hdf5.write_value(
        file, "blur", {"fields": grades, "downsample": grid.view.downsample * grid.step_x, "mm2": blur_mm2}
    )


def read_blur_mm2(file: h5py.File) -> float:
    return float(hdf5.read_value(file["blur"], "mm2"))


def apply_blur_mask(tissue_map: TissueMap, file: h5py.File, grade: int = BLURRED) -> TissueMap:
    """Return `tissue_map` with BLUR wherever the cache `file` grades its tissue `grade` or worse."""
    blur = hdf5.read_value(file, "blur")
    view = tissue_map.view
    if not (fields := blur["fields"] >= grade).any():
        return tissue_map
    blurred = upsample_map(fields, View(view.area, blur["downsample"]), view, view.box)
    return replace(
        tissue_map,
        materials=np.where(blurred & tissue_map.tissue, Material.BLUR, tissue_map.materials).astype(np.uint8),
    )
