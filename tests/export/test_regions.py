import json

import cv2
import numpy as np
import pytest
import shapely
import tifffile

from morphoslide.core.grid import Grid, ScanArea, View
from morphoslide.export.ome import write_map
from morphoslide.export.regions import merge_squares
from morphoslide.tissue.class_map import ClassMap


@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_merged_regions_are_valid_disjoint_and_contain_their_squares(seed, smooth):
    noise = np.random.default_rng(seed).random((30, 40, 4))
    codes = cv2.GaussianBlur(noise, (0, 0), 0.1 + seed % 4 * 0.7).argmax(axis=2) - 1
    x_edges = 100 + 40 * np.arange(41)
    y_edges = np.append(40 * np.arange(30), 1190)
    regions = dict(merge_squares(codes, x_edges, y_edges, smooth=smooth))
    assert shapely.is_valid(list(regions.values())).all()
    assert shapely.union_all(list(regions.values())).area == pytest.approx(
        sum(region.area for region in regions.values())
    )
    assert shapely.total_bounds(list(regions.values())).tolist() == [100, 0, 1700, 1190]
    x, y = np.meshgrid(x_edges[:-1] + 20, y_edges[:-1] + 20)
    for code in range(3):
        assert (shapely.contains_xy(regions[code], x, y) == (codes == code)).all()


def test_smoothed_disc_has_area_and_perimeter_of_circle():
    edges = np.arange(101)
    disc = np.hypot(*np.indices((100, 100)) - 49.5) < 40
    _, stepped = next(merge_squares(disc - 1, edges, edges, smooth=False))
    _, smooth = next(merge_squares(disc - 1, edges, edges, smooth=True))
    assert (smooth.area, smooth.length) == pytest.approx((np.pi * 40**2, np.pi * 80), rel=0.02)
    assert shapely.get_num_coordinates(smooth) < shapely.get_num_coordinates(stepped) / 4


def test_merge_squares_yields_nothing_for_empty_map():
    assert not list(merge_squares(np.full((2, 2), -1), np.arange(3), np.arange(3), smooth=True))


def test_fine_map_aggregates_to_blocks_and_exports_as_ome_tiff(tmp_path):
    grid = Grid(View(ScanArea(8, 4, 320, 160, 0.25), 2), 40, 40)
    probability = np.array([[0.6, 0.6, 0.9, 0.9], [0.6, 0.0, 0.2, np.nan]])
    unfamiliar = np.array([[0, 0, 1, 1], [0, 0, 0, 0]], bool)
    tissue = np.isfinite(probability).astype(float)
    class_map = ClassMap(
        grid, ["<ä>", "b"], np.dstack([probability, 1 - probability]), unfamiliar, tissue, 80
    )
    blocks = class_map.by_block()
    assert blocks[["x", "width", "tissue_mm2", "label", "unfamiliar"]].to_numpy().tolist() == [
        [8, 160, 4, "<ä>", False],
        [168, 160, 3, "b", True],
    ]
    assert blocks["p_b"].tolist() == pytest.approx([0.55, 1 / 3])
    write_map(tmp_path / "a.ome.tif", class_map)
    with tifffile.TiffFile(tmp_path / "a.ome.tif") as file:
        assert file.asarray().tolist() == [[1, 1, 3, 3], [1, 2, 2, 0]]
        image = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]
    assert json.loads(image["Description"])["1"] == "<ä>"
    assert (image["Pixels"]["PhysicalSizeY"], image["Pixels"]["Plane"]["PositionX"]) == (20, 2)
