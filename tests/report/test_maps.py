import base64
import zlib
from dataclasses import astuple
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import shapely
from PIL import Image

from morphoslide.core.grid import Box, Grid, ScanArea, View
from morphoslide.report.maps import build_artefact_layer, build_class_layer, pack_probabilities
from morphoslide.report.pictures import OutlinePainter, centre_window, save_picture
from morphoslide.report.slide_page import choose_crop_window, sample_class_squares
from morphoslide.slides.reader import open_array
from morphoslide.slides.tissue_map import Material, Stain, TissueMap
from morphoslide.tissue.class_map import ClassMap
from morphoslide.tissue.classifier import Prediction

AREA = ScanArea(5000, 700, 3000, 2000, 0.5)
COLOURS = {"a": "#111111", "b": "#222222"}


def make_tissue_map(materials):
    """Make a scan of 3 x 2 blocks of 1000 pixels, whose bounds start away from the origin."""
    stain = Stain(np.ones(3), np.ones(3), True)
    return TissueMap(AREA, materials, np.zeros((200, 300, 3), np.uint8), np.ones(3), stain, np.zeros((0, 2)))


@pytest.fixture
def materials():
    return np.full((100, 150), Material.TISSUE, np.uint8)


def make_class_map(rows, columns, p_a, unfamiliar, tissue_mm2=0.25):
    squares = pd.DataFrame({"row": rows, "column": columns, "tissue_mm2": tissue_mm2})
    prediction = Prediction(np.column_stack([p_a, np.subtract(1, p_a)]), np.array(unfamiliar))
    return ClassMap.from_prediction(Grid(View(AREA, 1), 1000, 1000), ["a", "b"], squares, prediction)


@pytest.fixture
def predictions():
    return make_class_map([0, 0, 1], [0, 2, 2], [0.1, 0.8, 0.6], [False, False, True])


def test_class_layer_covers_tissue_only(materials, predictions):
    materials[:10, :20] = Material.PEN
    expected = np.kron([[2, 0, 1], [0, 0, 3]], np.ones((50, 50), int))
    expected[:10, :20] = 0
    layer = build_class_layer("classes", "", predictions, make_tissue_map(materials), COLOURS)
    np.testing.assert_array_equal(layer.codes, expected)
    assert (layer.step, [name for name, _ in layer.legend]) == (20, ["a", "b", "Unfamiliar"])
    mask = build_artefact_layer(make_tissue_map(materials))
    assert [mask.legend[code - 1][0] for code in mask.codes[0, 19:21]] == ["Pen", "Analysed tissue"]


def test_pack_probabilities_encodes_state_and_percentages(predictions):
    packed = pack_probabilities(predictions)["packed"]
    squares = (
        np.frombuffer(zlib.decompress(base64.b64decode(packed)), np.uint8).reshape(3, 2, 3).transpose(1, 2, 0)
    )
    assert squares.tolist() == [[[1, 10, 90], [0, 0, 0], [1, 80, 20]], [[0, 0, 0], [0, 0, 0], [2, 60, 40]]]


def test_crop_window_finds_tissue_when_block_centre_is_glass(materials):
    materials[:] = Material.GLASS
    materials[30:47, 80:97] = Material.TISSUE
    assert choose_crop_window(Box(6000, 700, 1000, 1000), make_tissue_map(materials)) == Box(
        6610, 1310, 320, 320
    )


def test_crops_span_probability_range_and_skip_nearly_empty_squares():
    rows, columns = np.divmod(np.arange(6), 3)
    class_map = make_class_map(rows, columns, [0.6, 0.7, 0.8, 0.9, 0.95, 1], [False] * 6, [0.25] * 5 + [0.01])
    assert list(sample_class_squares(class_map)["probability"]) == [0.95, 0.9, 0.7, 0.6]


@pytest.mark.parametrize("mpp", [0.5, 0.125])
def test_outlines_and_the_scale_bar_fit_the_picture(tmp_path, mpp):
    def to_px(um):
        return round(um / mpp)

    rgb = np.full((to_px(200), to_px(200), 3), 255, np.uint8)
    rgb[to_px(60) : to_px(80), to_px(120) : to_px(150)] = 0
    slide = open_array(rgb, mpp)
    square = Box(to_px(120), to_px(40), to_px(40), to_px(40))
    nucleus = shapely.get_coordinates(shapely.box(to_px(120), to_px(60), to_px(150), to_px(80)).segmentize(1))
    index = SimpleNamespace(read_near_box=lambda box: (nucleus, np.zeros(len(nucleus), int)))
    window = centre_window(slide.area, to_px(190), to_px(100), to_px(160), to_px(160))
    picture = save_picture(
        tmp_path / "crop.jpg", slide, window, square, OutlinePainter(index, np.zeros(1, int), ["#00FF78"])
    )

    def measure_extent_um(mask):
        positions_um = np.argwhere(mask) * 160 / len(mask)
        return [*positions_um.min(axis=0), *positions_um.max(axis=0)]

    dark = np.array(Image.open(tmp_path / picture.file))[..., 1] < 128
    for mask in (dark, np.array(Image.open(tmp_path / picture.outlines))):
        np.testing.assert_allclose(measure_extent_um(mask), [40, 80, 60, 110], atol=0.6)
    assert picture.scale_um / picture.scale_share == pytest.approx(160)
    assert picture.square == pytest.approx([0.5, 0.125, 0.25, 0.25])
    assert (picture.window, picture.mark) == ([to_px(um) for um in (40, 20, 160, 160)], list(astuple(square)))
