"""Evaluation on synthetic features: what is held out, what is scored, and what the scores say."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.ndimage import gaussian_filter

from labelled_fields import make_dataset_from_fields, make_squares
from morphoslide.annotations.labels import SlideLabels
from morphoslide.core.errors import InputError
from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.core.networks import Weights
from morphoslide.core.tables import write_table
from morphoslide.extraction.feature_batch import FeatureBatch
from morphoslide.extraction.neighbourhoods import FEATURE_WEIGHTS
from morphoslide.model import evaluation
from morphoslide.model.bundle import Model
from morphoslide.model.methods import BLOCKS, FINE, METHODS
from morphoslide.nuclei.columns import FEATURES
from morphoslide.nuclei.segmenters import SegmentationSettings
from morphoslide.papers.experiments import generate_splits
from morphoslide.papers.patch_experiments import compare_patch_methods
from morphoslide.report.model_page import read_model_page
from morphoslide.report.rendering import render_template
from morphoslide.study.settings import read_settings
from morphoslide.tissue.contradictions import find_contradicted_slides
from morphoslide.tissue.dataset import AnnotatedSlide, ExampleImages, TrainingDataset
from morphoslide.tissue.scores import build_score_tables, describe_worst_patient, summarise_scores
from morphoslide.workflow.jobs.cross_validate import describe_score

PATCH_METHOD = "patch-svm-linear"
CLASSES = ["necrosis", "stroma", "tumour"]
# Three patients, of whom only the first has necrosis.
LABELS = np.array(CLASSES * 12 + CLASSES[1:] * 36)
PATIENTS = np.repeat(["p", "q", "r"], 36)
SEGMENTATION = SegmentationSettings("", Weights(), 0.5)


def make_dataset(labels, patients, method=PATCH_METHOD, *, true_labels=None, **columns):
    """Return synthetic squares whose features follow `true_labels`, with an offset for each patient."""
    rng = np.random.default_rng(0)
    grid = METHODS[method].grid
    shape = FEATURE_WEIGHTS.shape if grid is FINE else (14,)
    classes = np.unique(labels if true_labels is None else true_labels, return_inverse=True)[1]
    patient_indices = np.unique(patients, return_inverse=True)[1]
    features = 4 * rng.normal(size=(classes.max() + 1, *shape))[classes]
    features += 0.3 * rng.normal(size=(patient_indices.max() + 1, *shape))[patient_indices]
    features += rng.normal(size=features.shape)
    fields = FeatureBatch.from_vectors(features.astype(np.float32), np.full(len(labels), 0.01))
    if grid is BLOCKS:
        descriptors = np.exp(0.2 * rng.normal(size=(20 * len(labels), len(FEATURES))))
        fields = replace(
            fields,
            descriptors=descriptors.astype(np.float32),
            positions=np.zeros((len(descriptors), 2), np.float32),
            offsets=20 * np.arange(len(labels) + 1),
        )
    areas = {f"drawn_mm2_{label}": 0.01 * (labels == label) for label in np.unique(labels)}
    defaults = {"x": 0, "y": 0, "width": 200, "height": 200, "scan_mpp": 0.5, "weight": 1.0}
    return make_dataset_from_fields(
        fields, make_squares(labels, patients, **(areas | defaults | columns)), grid
    )


def evaluate_dataset(dataset, method=PATCH_METHOD):
    return evaluation.cross_validate(dataset, Hyperparameters(method, 16))


def render_outputs(tables, dataset, directory):
    """Return the terminal's summary and the model page."""
    for name, table in tables.items():
        write_table(directory / f"{name}.tsv", table)
    write_table(directory / "training.tsv", dataset.summarise_classes(0))
    (directory / "pictures.json").write_text('{"errors": []}')
    metadata = Model.fit(dataset, Hyperparameters(PATCH_METHOD)).metadata
    page = read_model_page(
        directory,
        metadata,
        "patch",
        None,
        training=directory / "training.tsv",
        evaluation=directory,
        pictures=directory,
    )
    settings = read_settings({"method": PATCH_METHOD}, METHODS)
    html = render_template("model.html", model=page, settings=settings, method=METHODS[PATCH_METHOD])
    return describe_score(directory / "scores.tsv"), html


@pytest.mark.parametrize("method", ["fine", "context", PATCH_METHOD])
def test_cross_validate_holds_patients_out_despite_rare_class(method, monkeypatch):
    training_patients = []
    fit_model = Model.fit

    def record_fit(dataset, hyperparameters):
        training_patients.append("".join(sorted(set(dataset.table["patient_id"]))))
        return fit_model(dataset, hyperparameters)

    monkeypatch.setattr(Model, "fit", record_fit)
    tables = evaluate_dataset(make_dataset(LABELS, PATIENTS, method), method)
    scores = tables["scores"].iloc[0]
    assert sorted(training_patients) == ["pq", "pr", "qr"]
    assert scores[["split", "untested_classes", "n", "n_groups"]].tolist() == ["patient", "necrosis", 96, 3]
    assert "Untested, and left out of the scores: necrosis." in scores["note"]
    assert scores["balanced_accuracy"] > 0.9
    assert scores["share_error"] < 0.05
    for name, column in (("recall", "recall"), ("shares", "iou"), ("shares", "share_error")):
        assert tables[name][column].isna().tolist() == [True, False, False]
    composition = tables["composition"].query("slide_id == 'p'")
    assert composition.set_index("label")["drawn"].to_dict() == {"stroma": 0.5, "tumour": 0.5}


def test_cross_validate_holds_patients_of_example_images_out_despite_rare_class():
    images = np.char.add(PATIENTS, LABELS)
    true_labels = np.where((PATIENTS == "r") & (LABELS == "stroma"), "tumour", LABELS)
    dataset = make_dataset(LABELS, PATIENTS, "fine", true_labels=true_labels, slide_id="", image=images)
    tables = evaluate_dataset(dataset, "fine")
    scores = tables["scores"].assign(worst_slide="").iloc[0]
    assert scores[["split", "untested_classes", "n"]].tolist() == ["patient", "necrosis", 6]
    assert tables["held_out"].query("patient_id == 'p'")["p_necrosis"].isna().all()
    assert describe_worst_patient(scores) == "The worst patient is r, with an accuracy of 0.500."


def test_cross_validate_gives_no_score_for_two_slides_of_one_patient():
    dataset = make_dataset(LABELS, np.full(len(LABELS), "p"), slide_id=np.tile(["a", "b"], 54))
    tables = evaluate_dataset(dataset)
    assert tables["scores"][["split", "balanced_accuracy"]].isna().all(axis=None)
    assert "No patient can be held out" in tables["scores"]["note"][0]
    assert tables["held_out"].empty


def test_cross_validate_reports_class_that_only_some_folds_can_test():
    labels = LABELS.copy()
    labels[-1] = "necrosis"
    scores = evaluate_dataset(make_dataset(labels, PATIENTS))["scores"].iloc[0]
    assert (scores["untested_classes"], scores["n"]) == ("", 96)
    assert "Tested only in part" in scores["note"]


def test_site_split_reports_class_of_one_site_as_untested():
    sites = np.where(PATIENTS == "p", "x", "y")
    scores = evaluate_dataset(make_dataset(LABELS, PATIENTS, site=sites))["scores"]
    assert scores["split"].tolist() == ["patient", "site"]
    assert scores["untested_classes"].tolist() == ["necrosis", "necrosis"]


def test_experiments_hold_patients_out_despite_rare_class():
    patient_splits = [
        split for split in generate_splits(make_squares(LABELS, PATIENTS), 3, 0) if split.split == "patient"
    ]
    assert len(patient_splits) == 3
    for split in patient_splits:
        assert set(PATIENTS[split.get_training_indices(10)]).isdisjoint(PATIENTS[split.get_test_indices(10)])
        assert set(LABELS[split.get_test_indices(10)]) == {"stroma", "tumour"}
        assert "necrosis" in split.note


def test_patch_experiments_skip_rare_class_and_model_output():
    dataset = make_dataset(LABELS, PATIENTS, is_model_output=np.arange(len(LABELS)) >= 100)
    scores = compare_patch_methods(
        dataset, Hyperparameters(PATCH_METHOD), [PATCH_METHOD], [], 1, fit_model=Model.fit
    ).set_index("split")
    assert scores.loc["patient", "patches"] == 88
    assert scores.loc["patient", "balanced_accuracy"] > 0.9
    assert "necrosis" in scores.loc["patient", "note"]


def make_predictions(predicted, unfamiliar):
    """Return held-out rows of two patients, each with 8 squares of tumour and 2 of stroma."""
    labels = np.tile(["tumour"] * 8 + ["stroma"] * 2, 2)
    patients = np.repeat(["p", "q"], 10)
    squares = make_squares(labels, patients, unit=patients, fold=0, compared=True, weight=1.0)
    squares = squares.assign(predicted=predicted, unfamiliar=unfamiliar, x=0, y=0, width=1, height=1)
    for label in CLASSES[1:]:
        squares[f"drawn_mm2_{label}"] = (labels == label).astype(float)
        squares[f"p_{label}"] = (squares["predicted"] == label).astype(float)
    return squares


@pytest.mark.parametrize("unfamiliar_count", [10, 9])
def test_share_error_counts_unfamiliar_slide(unfamiliar_count):
    predicted = ["tumour"] * 8 + ["stroma"] * 12
    held_out = make_predictions(predicted, np.arange(20) >= 20 - unfamiliar_count)
    scores = summarise_scores(held_out, CLASSES[1:], 0)
    assert scores["share_error"] == pytest.approx(0.4)
    assert describe_worst_patient(scores | {"worst_accuracy": np.nan}) == (
        "The worst patient is q, off by 80.0 points: stroma is predicted as 100.0%, and annotated as 20.0%."
    )
    assert build_score_tables(held_out, CLASSES[1:])["shares"]["share_error"].tolist() == pytest.approx(
        [0.4, 0.4]
    )


def test_share_error_excludes_unfamiliar_squares_of_slide_that_keeps_its_fractions():
    held_out = make_predictions(np.tile(["tumour"] * 8 + ["stroma"] * 2, 2), np.arange(20) >= 18)
    scores = summarise_scores(held_out, CLASSES[1:], 0)
    assert (scores["share_error"], scores["worst_share_error"]) == pytest.approx((0.1, 0.2))


def test_outputs_show_worst_patient_and_untested_class(tmp_path):
    true_labels = LABELS.copy()
    true_labels[-8:] = "tumour"
    dataset = make_dataset(LABELS, PATIENTS, true_labels=true_labels)
    terminal, html = render_outputs(evaluate_dataset(dataset), dataset, tmp_path)
    for text in (terminal, html):
        assert "The worst patient is r, off by 11.1 points" in text
        assert "held out by patient" in text
    assert "necrosis (untested)" in html
    assert "weakest on necrosis" not in html
    assert "<dt>by chance</dt><dd>50" in html


@pytest.mark.parametrize("known_patients", [[], ["p"]])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_outputs_claim_no_patients_unless_all_are_known(known_patients, is_frozen, tmp_path):
    patient_ids = np.where(np.isin(PATIENTS, known_patients), PATIENTS, "")
    true_labels = np.where(np.arange(len(LABELS)) >= 100, "tumour", LABELS)
    dataset = make_dataset(LABELS, PATIENTS, true_labels=true_labels, patient_id=patient_ids)
    if is_frozen:
        tables = evaluation.score_frozen_model(dataset, Model.fit(dataset, Hyperparameters(PATCH_METHOD)), [])
    else:
        tables = evaluate_dataset(dataset)
    scores = tables["scores"].iloc[0]
    assert (scores["split"], scores["patients_known"]) == ("frozen" if is_frozen else "slide", False)
    terminal, html = render_outputs(tables, dataset, tmp_path)
    for text in (terminal, html):
        assert "atients are unknown" in text
        assert "The worst slide is r" in text
        for claim in ("by patient", "whole patients", "3 patients", "of its patient", ">Patients<"):
            assert claim not in text


def make_examples(directory, contents, patient_ids):
    images = []
    for index, (content, patient_id) in enumerate(zip(contents, patient_ids, strict=True)):
        path = directory / f"image{index}.png"
        path.write_bytes(content)
        images.append((path, "a", patient_id, ""))
    squares = pd.DataFrame({"image": range(len(images)), "classifiable": True, "tissue_mm2": 1.0})
    return ExampleImages.from_rows(images, squares, Path())


@pytest.mark.parametrize("patient_ids", [("p", "q"), ("p", ""), ("", "")])
def test_dataset_rejects_identical_images_of_different_or_unknown_patients(patient_ids, tmp_path):
    contents = [b"pixels", b"pixels", b"others"]
    examples = make_examples(tmp_path, contents, [*patient_ids, "r"])
    with pytest.raises(InputError, match=r"image0\.png.* and .*image1\.png.* are identical"):
        TrainingDataset.from_annotations([], examples, {}, BLOCKS, SEGMENTATION, 200)
    examples = make_examples(tmp_path, contents, ["p", "p", ""])
    assert len(TrainingDataset.from_annotations([], examples, {}, BLOCKS, SEGMENTATION, 200).table) == 3


def test_dataset_rejects_example_image_that_is_another_patients_slide(tmp_path):
    examples = make_examples(tmp_path, [b"pixels"], ["q"])
    slide = make_annotated_slide(pd.DataFrame({"column": [0], "label": "a", "is_model_output": False}))
    with pytest.raises(InputError, match=r"image0\.png \(patient_id q\) and slide s \(patient_id p\)"):
        TrainingDataset.from_annotations(
            [replace(slide, path=tmp_path / "image0.png")], examples, {}, BLOCKS, SEGMENTATION, 200
        )


def make_annotated_slides(slide_count, corrupt=None, *, is_separable=True):
    """Return synthetic slides of two classes. `corrupt` maps all true labels to the annotation of s1."""
    rng = np.random.default_rng(0)
    noise = gaussian_filter(rng.normal(size=(slide_count, 24, 24)), (0, 1.5, 1.5), mode="wrap")
    true_labels = np.where(noise > 0, "tumour", "stroma")
    labels = true_labels.copy()
    if corrupt:
        labels[1] = corrupt(true_labels)
    if not is_separable:
        true_labels = rng.permuted(true_labels, axis=1)[:, :, rng.permutation(24)]
    slide_ids = np.repeat([f"s{index}" for index in range(slide_count)], 24 * 24)
    return make_dataset(labels.ravel(), slide_ids, true_labels=true_labels.ravel())


CORRUPTIONS = {
    "mirrored": lambda labels: labels[1, ::-1],
    "shifted": lambda labels: np.roll(labels[1], 6, axis=1),
    "rescaled": lambda labels: labels[1].repeat(2, axis=0).repeat(2, axis=1)[:24, :24],
    "other slide": lambda labels: labels[0],
    "swapped": lambda labels: np.where(labels[1] == "tumour", "stroma", "tumour"),
}


@pytest.mark.parametrize("slide_count", [3, 8])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_find_contradicted_slides_returns_only_faulty_annotation(corruption, slide_count):
    assert find_contradicted_slides(make_annotated_slides(slide_count, CORRUPTIONS[corruption]), 0) == ["s1"]


def test_find_contradicted_slides_accepts_difficult_slide_among_easy_ones():
    def flip_some_labels(labels):
        is_flipped = np.arange(24 * 24).reshape(24, 24) % 10 < 3
        return np.where(is_flipped, CORRUPTIONS["swapped"](labels), labels[1])

    assert find_contradicted_slides(make_annotated_slides(5, flip_some_labels), 0) == []


def test_find_contradicted_slides_needs_majority_that_agrees():
    assert find_contradicted_slides(make_annotated_slides(5), 0) == []
    assert find_contradicted_slides(make_annotated_slides(2, CORRUPTIONS["swapped"]), 0) == []
    assert find_contradicted_slides(make_annotated_slides(8, is_separable=False), 0) == []


def test_find_contradicted_slides_detects_one_swapped_pair_among_many_classes():
    true_labels = np.tile(list("abcdef"), 60)
    patients = np.repeat(["p", "q", "r"], 120)
    swapped = pd.Series(true_labels).replace({"a": "b", "b": "a"}).to_numpy(str)
    labels = np.where(patients == "q", swapped, true_labels)
    assert find_contradicted_slides(make_dataset(labels, patients, "fine", true_labels=true_labels), 0) == [
        "q"
    ]


def test_outputs_name_contradicted_annotation(tmp_path):
    dataset = make_annotated_slides(3, CORRUPTIONS["mirrored"])
    tables = evaluate_dataset(dataset)
    assert tables["scores"]["contradicted_slides"].tolist() == ["s1"]
    for text in render_outputs(tables, dataset, tmp_path):
        assert text.index("The other slides contradict the annotation of s1.") < text.index("The worst")


def test_model_output_is_neither_scored_nor_used_to_train_folds():
    dataset = make_dataset(LABELS, PATIENTS, is_model_output=np.arange(len(LABELS)) >= 90)
    tables = evaluate_dataset(dataset)
    expected = evaluate_dataset(dataset.select_rows(~dataset.table["is_model_output"]))
    for name in ("held_out", "composition", "calibration"):
        pd.testing.assert_frame_equal(tables[name], expected[name])
    assert "own output, and were left out of the evaluation: r." in tables["scores"]["note"][0]
    frozen_scores = evaluation.score_frozen_model(
        dataset, Model.fit(dataset, Hyperparameters(PATCH_METHOD)), []
    )["scores"]
    assert frozen_scores["n"][0] == 90
    assert "own output" in frozen_scores["note"][0]


@pytest.mark.parametrize("method", ["fine", "context", PATCH_METHOD])
def test_study_of_model_output_alone_has_no_score(method):
    dataset = make_dataset(LABELS, PATIENTS, method, is_model_output=True)
    model = Model.fit(dataset, Hyperparameters(method, 16))
    for tables in (evaluate_dataset(dataset, method), evaluation.score_frozen_model(dataset, model, [])):
        assert tables["scores"]["balanced_accuracy"].isna().all()
        assert "own output" in tables["scores"]["note"][0]


def make_annotated_slide(areas):
    """Return a slide of one row of squares, annotated by `areas`: column, label and is_model_output."""
    areas = areas.assign(row=0, area_mm2=areas.get("area_mm2", 1.0))
    squares = areas[["row", "column"]].drop_duplicates(ignore_index=True)
    usage = pd.DataFrame({"label": areas["label"].unique(), "drawn_mm2": 1, "used_mm2": 1, "block_px": 200})
    squares = squares.assign(tissue_mm2=1.0, classifiable=True)
    return AnnotatedSlide("s", Path(), "p", "", SlideLabels(areas, usage, [], [], None), squares, Path())


def test_block_is_model_output_if_any_of_its_area_is():
    rows = [(0, "a", 0.8, False), (0, "b", 0.2, True), (1, "a", 1.0, False), (2, "b", 1.0, True)]
    slide = make_annotated_slide(
        pd.DataFrame(rows, columns=["column", "label", "area_mm2", "is_model_output"])
    )
    dataset = TrainingDataset.from_annotations([slide], None, {}, BLOCKS, SEGMENTATION, 200)
    assert dataset.drop_model_output().table["column"].tolist() == [1]


def test_subsample_patches_keeps_corrections_among_model_output():
    columns = np.arange(5000)
    slide = make_annotated_slide(
        pd.DataFrame({"column": columns, "label": "a", "is_model_output": columns > 4})
    )
    dataset = TrainingDataset.from_annotations(
        [slide.subsample_patches(100)], None, {}, FINE, SEGMENTATION, 200
    )
    assert dataset.drop_model_output().table["column"].tolist() == [0, 1, 2, 3, 4]


def test_dataset_rejects_too_many_classes():
    labels = [f"class {index}" for index in range(258)]
    slide = make_annotated_slide(
        pd.DataFrame({"column": range(258), "label": labels, "is_model_output": False})
    )
    with pytest.raises(InputError, match="258 tissue classes"):
        TrainingDataset.from_annotations([slide], None, {}, BLOCKS, SEGMENTATION, 200)
