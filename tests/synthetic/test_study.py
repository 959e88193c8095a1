import argparse
import json

import numpy as np
import openslide
import pytest
import shapely
from statsmodels.duration.hazard_regression import PHReg

from morphoslide.commands import demo
from morphoslide.core.errors import InputError
from morphoslide.core.tables import read_table
from morphoslide.synthetic.scene import CLASSES
from morphoslide.synthetic.study import HAZARD_RATIO, simulate_outcomes, write_study


def test_annotations_match_ground_truth_at_both_scales(tmp_path):
    write_study(tmp_path, slides=3, annotated=2, size_um=600)
    sheet = read_table(tmp_path / "config/slides.tsv", text=["annotation"])
    truth = read_table(tmp_path / "truth.tsv")
    assert list(truth.annotated) == [True, True, False]
    for index, side in enumerate((1200, 2400)):
        with openslide.OpenSlide(tmp_path / sheet.path[index]) as slide:
            assert slide.dimensions == (side, side)
        areas = dict.fromkeys(CLASSES, 0.0)
        for feature in json.loads((tmp_path / sheet.annotation[index]).read_text())["features"]:
            polygon = shapely.geometry.shape(feature["geometry"])
            areas[feature["properties"]["classification"]["name"]] += polygon.area
        assert 0.7 < sum(areas.values()) / side**2 < 0.85
        for label, area in areas.items():
            assert area / sum(areas.values()) == pytest.approx(truth[f"fraction_{label}"][index], abs=0.01)


def test_simulated_outcomes_have_stated_hazard_ratio():
    rng = np.random.default_rng(0)
    necrosis = rng.uniform(0.05, 0.6, 2000)
    outcomes = simulate_outcomes([str(number) for number in range(2000)], necrosis, rng)
    fit = PHReg(outcomes.days, 10 * necrosis[:, None], status=outcomes.died).fit()
    assert np.exp(fit.params[0]) == pytest.approx(HAZARD_RATIO, rel=0.07)


def test_demo_rejects_non_empty_directory(tmp_path):
    (tmp_path / "mine.txt").write_text("kept")
    with pytest.raises(InputError, match="not an empty directory"):
        demo.run_command(argparse.Namespace(directory=tmp_path))
