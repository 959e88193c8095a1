import numpy as np
import pytest

from morphoslide.core.grid import Box, Grid, ScanArea, View, upsample_map


@pytest.mark.parametrize(("scan_mpp", "downsample"), [(0.499, 1), (0.2527, 2), (0.23, 2 + 11 / 64), (1, 0.5)])
def test_view_rounds_downsample_that_is_near_an_integer(scan_mpp, downsample):
    view = View.from_area(ScanArea(0, 0, 1000, 1000, scan_mpp), 0.5)
    assert (view.downsample, view.mpp) == pytest.approx((downsample, downsample * scan_mpp))


def test_squares_tile_the_scanned_area_without_drift():
    area = ScanArea(700, 90, 100_003, 5000, 0.23)
    coarse_view = View.from_area(area, 10)
    squares = Grid(View.from_area(area, 0.5), 1000, 1000).tabulate_squares(
        np.ones((coarse_view.height, coarse_view.width), bool), coarse_view
    )
    top_row = squares[squares["row"] == 0]
    assert (top_row["x"] + top_row["width"]).tolist()[:-1] == top_row["x"].tolist()[1:]
    assert top_row["x"].iloc[40] == 700 + 40_000 * (2 + 11 / 64)
    assert squares["tissue_mm2"].sum() == pytest.approx(100_003 * 5000 * 0.23**2 / 1e6, rel=1e-3)


def test_compute_areas_mm2_matches_pixel_count_of_upsampled_mask():
    area = ScanArea(0, 0, 1013, 777, 0.5)
    coarse_view = View.from_area(area, 10)
    grid = Grid(View.from_area(area, 0.5), 130, 90)
    mask = np.random.default_rng(0).random((coarse_view.height, coarse_view.width)) < 0.5
    pixel_counts = [
        upsample_map(mask, coarse_view, grid.view, grid.get_box(*square)).sum()
        for square in np.ndindex(grid.shape)
    ]
    assert grid.compute_areas_mm2(mask, coarse_view).ravel() == pytest.approx(
        np.array(pixel_counts) * 0.25e-6
    )


def test_expand_box_aligns_and_clips():
    view = View.from_area(ScanArea(0, 0, 2010, 2010, 0.5), 0.5)
    assert view.expand_box(Box(0, 1000, 1000, 1000), 32, multiple=16) == Box(0, 960, 1040, 1050)
