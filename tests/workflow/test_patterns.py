"""Tissue patterns of a study without annotations, suggested regions, and a risk score's model check."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
import yaml

import morphoslide
from morphoslide.core.errors import InputError
from morphoslide.core.tables import read_table
from morphoslide.report.patterns_page import find_outlier_slides, find_pattern_warnings
from morphoslide.statistics.risk_file import RiskFile
from morphoslide.statistics.validation import cross_validate_score
from morphoslide.synthetic.cohorts import simulate_patients
from morphoslide.tissue.class_map import ClassMap
from morphoslide.workflow.study_config import hash_model_file, load_study
from studies import ANNOTATED, SLIDES


def test_patterns_are_found_and_give_composition_once_named(study, monkeypatch):
    truth = {slide: ClassMap.load(study / f"results/work/maps/{slide}.h5") for slide in SLIDES}
    supervised_fractions = study.read_slides().filter(regex="^fraction_[^u]")
    for slide in ANNOTATED:
        study.edit_sheet(slide, annotation="")
    assert "segment" not in study.run().rules
    patterns = morphoslide.Model.load(study / "results/patterns.h5").classes
    assert len(patterns) == 12
    assert all(name in (study / "results/report/patterns.html").read_text() for name in patterns)
    suggestions = read_table(study / "results/qupath/suggested/places.tsv")
    assert suggestions["patient_id"].nunique() == 3
    assert suggestions["label"].nunique() >= 6

    codes = np.concatenate(
        [tifffile.imread(study / f"results/patterns/{slide}.ome.tif").ravel() for slide in SLIDES]
    )
    classes = np.concatenate([truth[slide].labels.ravel() for slide in SLIDES])
    majority = pd.crosstab(codes, classes).drop(columns=-1).idxmax(axis=1)
    names = {name: truth[SLIDES[0]].classes[majority[code]] for code, name in enumerate(patterns, 1)}
    shutil.copy(study / "results/patterns.h5", study / "patterns.h5")
    config = {"slides": "config/slides.tsv", "model": "patterns.h5", "classes": names, "block_px": 200}
    (study / "config/config.yaml").write_text(yaml.safe_dump(config))
    study.run()
    np.testing.assert_allclose(
        study.read_slides()[supervised_fractions.columns], supervised_fractions, atol=0.06
    )
    assert "tumour_border_density" in study.read_slides()
    assert not (study / "results/report/patterns.html").exists()
    assert "clustered by k-means" in (study / "results/report/index.html").read_text()

    monkeypatch.chdir(study.path)
    with pytest.raises(InputError, match="has no pattern01-00000"):
        load_study(config | {"classes": {"pattern01-00000": "tumour"}})


def test_suggestions_are_uncertain_regions_of_unannotated_slides(finished_study):
    suggestions = read_table(finished_study / "results/qupath/suggested/places.tsv")
    assert set(suggestions["slide_id"]) == set(SLIDES) - set(ANNOTATED)
    class_map = ClassMap.load(finished_study / f"results/work/maps/{SLIDES[2]}.h5")
    assert suggestions["score"].min() > np.nanmean(1 - class_map.probabilities.max(axis=2))
    collection = json.loads((finished_study / f"results/qupath/suggested/{SLIDES[2]}.geojson").read_text())
    boxes = [shapely.geometry.shape(feature["geometry"]).bounds[:2] for feature in collection["features"]]
    assert boxes == list(zip(suggestions["x"], suggestions["y"], strict=True))


def test_single_slide_patterns_single_site_patterns_and_outliers_are_flagged():
    slides = pd.DataFrame({"slide_id": list("abcde"), "site": list("xxyyy")})
    fractions = pd.DataFrame(
        {"common": [0.6, 0.6, 1, 1, 0.3], "site": [0.4, 0.4, 0, 0, 0], "local": [0, 0, 0, 0, 0.7]}
    )
    assert find_pattern_warnings(fractions, slides) == {
        "site": "Mostly from one site, x.",
        "local": "Mostly on one slide, e.",
    }
    assert find_outlier_slides(fractions.assign(unfamiliar=[0.3, 0, 0, 0, 0])).tolist() == [
        True,
        False,
        False,
        False,
        True,
    ]


def test_risk_score_requires_its_model_and_settings(study, monkeypatch):
    monkeypatch.chdir(study.path)
    shutil.copy("results/model.h5", "model.h5")
    config = {"slides": "config/slides.tsv", "clinical": "config/clinical.tsv"}
    measured_by = load_study(config).measurement_settings | {"model": hash_model_file(study / "model.h5")}
    score = cross_validate_score(simulate_patients(0, effect=1, size=50, indices=2), 0).score
    (study / "score.json").write_text(RiskFile.from_score(score, measured_by, "died", []).model_dump_json())
    validation_config = config | {"risk_score": "score.json", "model": "model.h5"}
    assert load_study(validation_config).settings.risk_score
    morphoslide.Model.load("model.h5").renamed({"stroma": "tumour"}).save("joined.h5")
    for change, message in (
        ({"model": None}, "another tissue model"),
        ({"model": "joined.h5"}, "another tissue model"),
        ({"margin_um": 50}, "`margin_um` as '100'"),
    ):
        with pytest.raises(InputError, match=message):
            load_study(validation_config | change)
