import numpy as np
import pandas as pd
import pytest

from morphoslide.core import hdf5
from morphoslide.core.grid import Grid, ScanArea, View
from morphoslide.tissue.class_map import KIND, ClassMap
from morphoslide.tissue.classifier import Prediction

GRID = Grid(View(ScanArea(10, 20, 160, 80, 0.25, scene_count=2), 2.0), 40, 40)


def build_class_map(block_px, extractor_key):
    squares = pd.DataFrame({"row": [0], "column": [1], "tissue_mm2": [4e-4]})
    prediction = Prediction(np.float32([[0.25, 0.75]]), np.array([True]))
    return ClassMap.from_prediction(GRID, ["a", "b"], squares, prediction, block_px, extractor_key)


def test_load_restores_saved_map(tmp_path):
    expected = build_class_map(1000, "fine")
    expected.save(tmp_path / "map.h5")
    actual = ClassMap.load(tmp_path / "map.h5")
    assert (actual.grid, actual.block_px, actual.extractor_key) == (GRID, 1000, "fine")
    assert actual.grid.view.area.scene_count == 2
    pd.testing.assert_frame_equal(actual.table(), expected.table())


@pytest.mark.parametrize(("block_px", "expected_key"), [(1000, "fine"), (0, "")])
def test_load_infers_extractor_of_file_that_names_none(block_px, expected_key, tmp_path):
    path = tmp_path / "map.h5"
    build_class_map(block_px, "unused").save(path)
    tree = hdf5.load_value(path, KIND, "map")
    del tree["extractor"]
    hdf5.save_values(path, KIND, {"map": tree})
    assert ClassMap.load(path).extractor_key == expected_key
