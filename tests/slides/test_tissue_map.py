"""The stored layout of a tissue map."""

import numpy as np
import pytest

from morphoslide.core import hdf5
from morphoslide.core.grid import ScanArea
from morphoslide.slides.tissue_map import TissueMap


@pytest.fixture
def stored_map():
    return {
        "area": {"x": 10, "y": 20, "width": 60, "height": 40, "mpp": 0.5, "scene_count": 2},
        "materials": np.array([[0, 1, 2], [1, 1, 0]], np.uint8),
        "overview": np.full((2, 3, 3), 200, np.uint8),
        "glass": np.array([243.0, 240.0, 241.0]),
        "stain": {"dense": np.ones(3), "pale": np.full(3, 0.2), "is_he": True},
        "spots": np.array([[40.0, 30.0]]),
        "scale_doubt": "The nuclei are too small.",
        "masked_out": np.array([[True, False, False], [False, False, False]]),
    }


def test_load_and_save_preserve_stored_layout(tmp_path, stored_map):
    hdf5.save_values(tmp_path / "input.h5", "tissue map", {"map": stored_map})
    tissue_map = TissueMap.load(tmp_path / "input.h5")
    assert tissue_map.area == ScanArea(10, 20, 60, 40, 0.5)
    assert tissue_map.sample_points.tolist() == [[40, 30]]
    assert tissue_map.pixel_size_problem == "The nuclei are too small."
    tissue_map.save(tmp_path / "output.h5")
    np.testing.assert_equal(hdf5.load_value(tmp_path / "output.h5", "tissue map", "map"), stored_map)


def test_load_defaults_keys_missing_from_older_files(tmp_path, stored_map):
    del stored_map["area"]["scene_count"], stored_map["scale_doubt"], stored_map["masked_out"]
    hdf5.save_values(tmp_path / "input.h5", "tissue map", {"map": stored_map})
    tissue_map = TissueMap.load(tmp_path / "input.h5")
    assert tissue_map.area.scene_count == 1
    assert tissue_map.pixel_size_problem == ""
    assert not tissue_map.masked_out.any()
