"""The held-out scores of a run, and the patients that are excluded from them."""

import html
import shutil

import pandas as pd

from morphoslide.core.tables import read_table
from morphoslide.synthetic.study import write_study
from morphoslide.tissue.scores import SCORE_TEXT_COLUMNS
from studies import ANNOTATED, SLIDES, UNANNOTATED

SCORES = "results/evaluation/scores.tsv"


def read_scores(study):
    return read_table(study / SCORES, text=SCORE_TEXT_COLUMNS).iloc[0]


def test_one_annotated_patient_gives_model_but_no_score(study):
    study.edit_sheet(ANNOTATED[1], annotation="")
    run = study.run()
    assert "train" in run.rules
    assert "There is no held-out score. No patient can be held out" in run.text
    assert "No patient can be held out" in (study / "results/report/model.html").read_text()
    for page in ("index.html", "model.html"):
        assert "balanced accuracy" not in (study / "results/report" / page).read_text()


def test_frozen_model_is_scored_on_new_patients_only(study, tmp_path):
    shutil.copy(study / "results/model.h5", study / "frozen.h5")
    write_study(tmp_path / "annotated", slides=len(SLIDES), annotated=len(SLIDES), size_um=900)
    annotation = (tmp_path / f"annotated/annotations/{UNANNOTATED}.geojson").read_text()
    (study / "true.geojson").write_text(annotation.replace("necrosis", "fat").replace("tumour", "Tumour"))
    study.edit_sheet(UNANNOTATED, annotation="true.geojson")
    assert not study.run(model="frozen.h5").rules & {"train", "segment"}
    scores = read_scores(study)
    assert scores[["split", "n_groups", "untested_classes"]].tolist() == ["frozen", 1, "necrosis"]
    assert scores["balanced_accuracy"] > 0.9
    assert all(word in scores["note"] for word in (*ANNOTATED, "fat"))
    assert "On this study's annotations" in html.unescape((study / "results/report/model.html").read_text())
    assert "`model` is set" in study.expect_refusal("model", model="frozen.h5").text

    # The slide that trained the model has no annotation here, but shares the scored slide's patient.
    study.edit_sheet(ANNOTATED[0], annotation="", patient_id="shared")
    study.edit_sheet(UNANNOTATED, patient_id="shared")
    study.run(SCORES, model="frozen.h5")
    scores = read_scores(study)
    assert pd.isna(scores["balanced_accuracy"])
    assert UNANNOTATED in scores["note"]


def test_exported_map_as_annotation_leaves_scores_unchanged(study):
    expected = read_scores(study)
    shutil.copy(study / f"results/qupath/{UNANNOTATED}.geojson", study / "exported.geojson")
    study.edit_sheet(UNANNOTATED, annotation="exported.geojson")
    study.run(SCORES)
    scores = read_scores(study)
    pd.testing.assert_series_equal(scores.drop("note"), expected.drop("note"))
    assert f"own output, and were left out of the evaluation: {UNANNOTATED}." in scores["note"]


def test_frozen_model_is_not_scored_on_example_image_that_trained_it(study):
    examples = {
        "path": [f"slides/{UNANNOTATED}.svs"],
        "label": ["tumour"],
        "mpp": [0.5],
        "patient_id": ["other"],
    }
    pd.DataFrame(examples).to_csv(study / "examples.tsv", sep="\t", index=False)
    study.run("model", examples="examples.tsv")
    shutil.copy(study / "results/model.h5", study / "frozen.h5")
    study.edit_sheet(UNANNOTATED, annotation=f"annotations/{ANNOTATED[0]}.geojson")
    study.run(SCORES, model="frozen.h5")
    scores = read_scores(study)
    assert pd.isna(scores["balanced_accuracy"])
    assert UNANNOTATED in scores["note"]
