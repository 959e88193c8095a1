"""Show that glass is the only reason why a released model's results have moved."""

from contextlib import contextmanager
from unittest import mock

import cv2
import numpy as np
import pytest
from openslide import OpenSlide
from scipy import ndimage
from scipy.spatial import KDTree

from morphoslide.slides import glass
from morphoslide.slides.tissue_map import TissueMap


@contextmanager
def count_glass_as_released():
    """Hide gaps and glass edges, which the releases did not see. All else runs unchanged."""
    with (
        mock.patch.object(glass, "_find_gaps", lambda blank, _fat: np.zeros_like(blank)),
        mock.patch.object(TissueMap, "bare_glass", property(lambda self: np.zeros_like(self.tissue))),
    ):
        yield


def assert_only_glass_differs(current, released, slide_path):
    """Compare the results of `analyse` without and with `count_glass_as_released`."""
    tissue = current.tissue.tissue
    view = current.tissue.view
    assert not (tissue & ~released.tissue.tissue).any()

    slide = OpenSlide(slide_path)
    green = np.asarray(slide.read_region((0, 0), 0, slide.dimensions))[..., 1]
    is_white = (green > current.tissue.glass[1] - 20).astype(np.float32)
    white_fractions = cv2.resize(is_white, tissue.shape[::-1], interpolation=cv2.INTER_AREA)
    removed = released.tissue.tissue & ~tissue
    assert white_fractions[removed].sum() >= 0.9 * removed.sum()
    lost_mm2 = released.indices["tissue_mm2"] - current.indices["tissue_mm2"]
    assert lost_mm2 == pytest.approx(removed.sum() * (view.mpp / 1000) ** 2, abs=5e-4)

    depths_um = ndimage.distance_transform_edt(tissue) * view.mpp

    def get_depths_um(points):
        columns, rows = np.minimum(view.from_level0(points).astype(int), np.subtract(tissue.shape[::-1], 1)).T
        return depths_um[rows, columns]

    if current.nuclei is not None:
        # The sample for stain normalisation holds less glass, which moves some outlines by a pixel.
        actual, expected = (result.nuclei[["x", "y"]].to_numpy() for result in (current, released))
        assert len(actual) == pytest.approx(len(expected), rel=0.01)
        shifts_um = KDTree(actual).query(expected)[0] * view.area.mpp
        assert (shifts_um < 1).mean() > 0.98

    squares = current.map.table().merge(released.map.table(), on=["x", "y", "width", "height"])
    centres = squares[["x", "y"]].to_numpy() + squares[["width", "height"]].to_numpy() / 2
    clearances_um = get_depths_um(centres) - current.map.square_um / np.sqrt(2)
    is_same = (squares["label_x"] == squares["label_y"]).to_numpy()
    if current.map.is_dense:
        # Neighbourhoods of up to 160 um reach the glass from almost anywhere, but with little weight.
        assert is_same[clearances_um > 70].mean() > 0.98
    else:
        assert is_same[clearances_um > 0].mean() == 1
