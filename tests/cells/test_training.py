import json
import re
from dataclasses import replace

import numpy as np
import pytest

from morphoslide.annotations.points import read_point_annotations
from morphoslide.cells.dataset import CellTypeTrainingData, _is_exhaustive
from morphoslide.cells.evaluation import score_frozen_types, score_held_out_types
from morphoslide.cells.matching import match_points
from morphoslide.cells.names import add_qupath_synonyms, resolve_type_names
from morphoslide.cells.training import (
    describe_type_changes,
    fit_cell_type_classifier,
    list_learnable_types,
)
from morphoslide.core.errors import InputError
from morphoslide.core.grid import ScanArea
from morphoslide.nuclei.columns import CELL_TYPES

NAMES = np.array(CELL_TYPES, object)


def generate_nuclei(seed, count=1500):
    """Return true types, descriptions, and a mask of epithelial nuclei whose base prediction is stromal.

    All other base predictions are correct, and feature 5 identifies the confused nuclei.
    """
    random = np.random.default_rng(seed)
    truth = random.integers(3, size=count)
    descriptions = random.normal(0, 0.5, (count, 8))
    is_confused = (truth == 1) & (random.random(count) < 0.4)
    descriptions[np.arange(count), np.where(is_confused, 2, truth)] += 3
    descriptions[is_confused, 5] += 3
    return NAMES[truth], descriptions, is_confused


def make_slide(seed, relabel=None, select=None):
    """Label the first 300 nuclei correctly, unless `relabel` gives the names or `select` the mask."""
    truth, descriptions, is_confused = generate_nuclei(seed)
    names = truth if relabel is None else relabel(truth, is_confused)
    is_labelled = np.arange(len(truth)) < 300 if select is None else select(truth, is_confused)
    return CellTypeTrainingData(
        str(seed), names[is_labelled], descriptions[is_labelled], descriptions[~is_labelled]
    )


def train_and_predict(slides):
    names = list_learnable_types(slides)
    return np.array(names)[
        fit_cell_type_classifier(slides, names, 0).predict_probabilities(generate_nuclei(9)[1]).argmax(axis=1)
    ]


def test_points_correct_base_classifier_and_improve_held_out_scores():
    slides = [make_slide(0), make_slide(1)]
    assert np.mean(train_and_predict(slides) == generate_nuclei(9)[0]) > 0.96
    scores = score_held_out_types(slides, 0).set_index("cell_type")
    assert scores.loc["epithelial", "f1"] > 0.93 > 0.8 > scores.loc["epithelial", "bundled_f1"]


def test_scores_use_only_held_out_patients():
    swapped = make_slide(1, lambda truth, is_confused: np.where(truth == "lymphocyte", "b", "a"))
    scores = score_held_out_types(
        [make_slide(0, lambda truth, is_confused: np.where(truth == "lymphocyte", "a", "b")), swapped], 0
    )
    assert scores["f1"].max() < 0.1
    single_patient_scores = score_held_out_types([swapped], 0)
    assert single_patient_scores["f1"].isna().all()
    assert "No patient" in single_patient_scores["note"][0]


def test_annotated_errors_correct_confusion_and_preserve_other_predictions():
    truth, _, is_confused = generate_nuclei(9)
    predicted = train_and_predict(
        [
            make_slide(
                0,
                select=lambda truth, is_confused: (
                    is_confused | (truth == "stromal") & (np.arange(len(is_confused)) < 60)
                ),
            )
        ]
    )
    assert np.mean(predicted[~is_confused] == truth[~is_confused]) > 0.93
    assert np.mean(predicted[is_confused] == "epithelial") > 0.7


def generate_overlapping_types(seed, count=4000):
    """Return types in the proportions 1:14:5, and descriptions whose base logits are calibrated."""
    random = np.random.default_rng(seed)
    priors = np.array([0.05, 0.7, 0.25])
    truth = random.choice(3, count, p=priors)
    evidence = random.normal(size=(count, 3)) + 2 * np.eye(3)[truth]
    return NAMES[truth], np.column_stack([2 * evidence + np.log(priors), evidence])


def train_on_selected_points(point_counts):
    truth, descriptions = generate_overlapping_types(0)
    rows = np.concatenate([np.flatnonzero(truth == name)[:count] for name, count in point_counts.items()])
    unlabelled = np.delete(descriptions, rows, axis=0)
    slides = [CellTypeTrainingData("a", truth[rows], descriptions[rows], unlabelled, is_exhaustive=False)]
    return slides, fit_cell_type_classifier(slides, list(CELL_TYPES), 0)


@pytest.mark.parametrize(
    "point_counts",
    [
        {"epithelial": 80},
        {"lymphocyte": 80},
        {"epithelial": 80, "stromal": 80},
        {"lymphocyte": 150, "epithelial": 40, "stromal": 40},
    ],
)
def test_choice_of_annotated_types_does_not_move_their_fractions(point_counts):
    model = train_on_selected_points(point_counts)[1]
    descriptions = generate_overlapping_types(1)[1]
    before = np.bincount(descriptions[:, :3].argmax(axis=1))
    after = np.bincount(model.predict_probabilities(descriptions).argmax(axis=1))
    assert after == pytest.approx(before, rel=0.15)
    has_no_points = ~np.isin(NAMES, list(point_counts))
    assert after[has_no_points].tolist() == before[has_no_points].tolist()


def test_description_gives_fractions_before_and_after_and_names_fixed_types():
    slides = [make_slide(0, select=lambda truth, is_confused: truth != "lymphocyte")]
    text = describe_type_changes(slides, fit_cell_type_classifier(slides, list(CELL_TYPES), 0))
    truth, _, is_confused = generate_nuclei(0)
    before, after = map(float, re.search(r"epithelial (\S+)% -> (\S+)%", text).groups())
    assert before == pytest.approx(100 * np.mean((truth == "epithelial") & ~is_confused), abs=1)
    assert after == pytest.approx(100 * np.mean(truth == "epithelial"), abs=1)
    assert "lymphocyte exchanged no nuclei" in text


def test_points_are_exhaustive_only_where_neighbours_have_points():
    centroids = np.random.default_rng(0).uniform(0, 1000, (2000, 2))
    assert _is_exhaustive(centroids, np.flatnonzero((centroids < 200).all(axis=1)))
    assert not _is_exhaustive(centroids, np.arange(80))


@pytest.mark.parametrize(
    ("raw_names", "renaming", "model_names", "expected"),
    [
        (["Tumor", "Immune cells", "Stroma"], {}, [], ["epithelial", "lymphocyte", "stromal"]),
        (["Tumor", "Epithelial"], {}, [], ["tumor", "epithelial"]),
        (["Tumor", "Stroma"], {"Tumor": "malignant"}, [], ["malignant", "stromal"]),
        (["Tumor", "Stroma"], {}, ["stroma", "tumor"], ["tumor", "stroma"]),
    ],
)
def test_qupath_classes_mean_bundled_types_unless_distinguished(raw_names, renaming, model_names, expected):
    renaming = add_qupath_synonyms(raw_names, renaming, model_names)
    assert list(resolve_type_names(raw_names, renaming).values()) == expected


def test_frozen_model_is_not_scored_on_its_training_patients():
    model = fit_cell_type_classifier([make_slide(0)], list(CELL_TYPES), 0)
    mislabelled = make_slide(1, lambda truth, is_confused: np.roll(truth, 1))
    scores = score_frozen_types([make_slide(0), mislabelled], model, trained_groups=["0"])
    assert scores["f1"].max() < 0.45
    assert scores["note"].str.contains("300 points of patients who trained").all()
    assert score_frozen_types([make_slide(0)], model, trained_groups=["0"])["f1"].isna().all()


def test_unchanged_exported_nuclei_are_not_scored():
    exported = make_slide(0)
    is_unchanged = exported.names == NAMES[exported.descriptions[:, :3].argmax(axis=1)]
    scores = score_frozen_types([replace(exported, is_model_output=is_unchanged)], None)
    assert scores.set_index("cell_type").loc["epithelial", "recall"] == 0


def test_few_points_preserve_base_predictions():
    predicted = train_and_predict(
        [make_slide(0, select=lambda truth, is_confused: np.arange(len(is_confused)) < 3)]
    )
    assert np.mean(predicted == NAMES[generate_nuclei(9)[1][:, :3].argmax(axis=1)]) > 0.97


def test_new_type_preserves_unannotated_bundled_types():
    truth, _, is_confused = generate_nuclei(9)
    training_slide = make_slide(
        0,
        lambda truth, is_confused: np.where(is_confused, "plasma", truth),
        lambda truth, is_confused: is_confused | (truth == "lymphocyte"),
    )
    assert np.mean(train_and_predict([training_slide]) == np.where(is_confused, "plasma", truth)) > 0.9


def test_custom_types_replace_bundled_types_if_two_have_enough_points():
    assert list_learnable_types(
        [make_slide(0, lambda truth, is_confused: np.where(is_confused, "a", "b"))]
    ) == ["a", "b"]
    assert (
        list_learnable_types(
            [make_slide(0, lambda truth, is_confused: np.where(np.arange(len(is_confused)) < 9, "a", "b"))]
        )
        == []
    )


def test_resolve_type_names_ignores_case_and_drops_starred_names():
    raw_names = ["Lymphocytes", "TIL", "Plasma Cell", "plasma  cell", "Other"]
    resolved = resolve_type_names(raw_names, {"til": "lymphocyte", "other": "ignore*"})
    assert list(resolved.values()) == ["lymphocyte", "lymphocyte", "plasma cell", "plasma cell", ""]


@pytest.mark.parametrize("shift", [(0, 0), (500, 700)])
def test_match_points_selects_matching_frame(shift):
    area = ScanArea(500, 700, 3000, 3000, 0.5)
    centroids = np.random.default_rng(0).uniform(0, 3000, (4000, 2)) + (500, 700)
    radii = np.full(4000, 3.0)
    assert match_points(centroids[:50] - shift, centroids, radii, area, None).tolist() == list(range(50))
    with pytest.raises(InputError, match="of its 50 classified points"):
        match_points(centroids[:50] / 2, centroids, radii, area, None)


def test_point_annotations_include_detections_and_exclude_regions(tmp_path):
    def make_feature(object_type, name, geometry, coordinates, **members):
        properties = {"objectType": object_type, "classification": name and {"name": name}}
        return {
            "geometry": {"type": geometry, "coordinates": coordinates},
            "properties": properties,
            **members,
        }

    def read_features(*features):
        (tmp_path / "a.geojson").write_text(json.dumps(features))
        return read_point_annotations(tmp_path / "a.geojson")

    square, small = ([[[0, 0], [side, 0], [side, side], [0, side]]] for side in (20, 4))
    features = [
        make_feature("annotation", "a", "MultiPoint", [[1, 2], [3, 4]]),
        make_feature("annotation", "b", "Point", [5, 6]),
        make_feature("detection", "c", "Polygon", square),
        make_feature(
            "cell", "d", "Polygon", square, nucleusGeometry={"type": "Polygon", "coordinates": small}
        ),
        make_feature("detection", None, "Polygon", square),
        make_feature("annotation", "Ignore*", "Point", [0, 0]),
        make_feature("annotation", None, "Polygon", square),
    ]
    annotations = read_features(*features)
    assert (annotations.points.tolist(), annotations.names) == (
        [[1, 2], [3, 4], [5, 6], [10, 10], [2, 2]],
        list("aabcd"),
    )
    assert not annotations.has_regions
    assert read_features(*features, make_feature("annotation", "Tumor", "Polygon", square)).has_regions
    with pytest.raises(InputError, match=r"a\.geojson: object 1: its coordinates"):
        read_features(make_feature("annotation", "a", "Point", ["x", 1]))


def test_match_points_tolerates_unsegmented_nuclei():
    area = ScanArea(0, 0, 3000, 3000, 0.5)
    points = np.random.default_rng(0).uniform(0, 3000, (2000, 2))
    assert match_points(points, points[:800], np.full(800, 3.0), area, None)[:800].tolist() == list(
        range(800)
    )
    with pytest.raises(InputError, match="of its 2000 classified points"):
        match_points(points + 9, points[:800], np.full(800, 3.0), area, None)
