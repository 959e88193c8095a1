"""Score cell types on the point annotations of held-out patients."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from morphoslide.cells.classifier import CellTypeClassifier
from morphoslide.cells.dataset import CellTypeTrainingData
from morphoslide.cells.features import BASE_TYPE_COUNT
from morphoslide.cells.names import sort_type_names
from morphoslide.cells.training import (
    MIN_POINT_COUNT,
    describe_fixed_types,
    fit_cell_type_classifier,
    list_learnable_types,
)
from morphoslide.core.splits import assign_grouped_folds
from morphoslide.nuclei.columns import CELL_TYPES

SCORE_COLUMNS = ["cell_type", "marks", "patients", "f1", "precision", "recall", "bundled_f1", "note"]


def score_held_out_types(slides: Sequence[CellTypeTrainingData], seed: int) -> pd.DataFrame:
    """Return a row per annotated type. Scores are cross-validated, with each group in a single fold."""
    names = list_learnable_types(slides)
    points = _tabulate_points(slides)
    descriptions = np.concatenate([slide.descriptions for slide in slides])
    notes = dict.fromkeys(
        set(points["name"]) - set(names), f"Not learnt: it takes {MIN_POINT_COUNT} marks, and another type."
    )
    for name, count in points["name"].value_counts().items():
        if name in CELL_TYPES and count < MIN_POINT_COUNT:
            notes[name] = describe_fixed_types([name])
    if points.loc[points["name"].isin(names), "group"].nunique() < 2:
        return _tabulate_scores(points, names, notes, "No patient can be held out. Mark nuclei on another.")
    folds = assign_grouped_folds(points["name"].to_numpy(str), points["group"].to_numpy(str), seed)
    for fold in np.unique(folds):
        is_test = folds == fold
        test_groups = set(points.loc[is_test, "group"])
        model = fit_cell_type_classifier(
            [slide for slide in slides if slide.group not in test_groups], names, seed
        )
        points.loc[is_test, "predicted"] = _predict_names(model, descriptions[is_test])
    return _tabulate_scores(points, names, notes, "")


def score_frozen_types(
    slides: Sequence[CellTypeTrainingData],
    model: CellTypeClassifier | None,
    trained_groups: Sequence[str] = (),
) -> pd.DataFrame:
    """Return a row per annotated type, for `model` or the bundled types, without `trained_groups`' points."""
    names = model.names if model else list(CELL_TYPES)
    points = _tabulate_points(slides)
    descriptions = np.concatenate([slide.descriptions for slide in slides])
    points["predicted"] = _predict_names(model, descriptions) if model else points["bundled"]
    is_trained = points["group"].isin(trained_groups)
    points.loc[is_trained, "predicted"] = ""
    note = f"{is_trained.sum()} points of patients who trained the model are not scored."
    notes = dict.fromkeys(set(points["name"]) - set(names), "Not a type of the model.")
    return _tabulate_scores(points, names, notes, note if is_trained.any() else "")


def _tabulate_points(slides: Sequence[CellTypeTrainingData]) -> pd.DataFrame:
    """Return a row per point. `predicted` stays empty for one that is not to be scored."""
    tables = [
        pd.DataFrame(
            {
                "name": slide.names.astype(str),
                "group": slide.group,
                "is_model_output": slide.is_model_output,
                "bundled": np.array(CELL_TYPES)[slide.descriptions[:, :BASE_TYPE_COUNT].argmax(axis=1)],
                "predicted": "",
            }
        )
        for slide in slides
    ]
    return pd.concat(tables, ignore_index=True)


def _predict_names(model: CellTypeClassifier, descriptions: np.ndarray) -> np.ndarray:
    return np.array(model.names)[model.predict_probabilities(descriptions).argmax(axis=1)]


def _tabulate_scores(
    points: pd.DataFrame, names: list[str], notes_by_name: dict[str, str], note: str
) -> pd.DataFrame:
    scored = points[points["name"].isin(names) & (points["predicted"] != "") & ~points["is_model_output"]]
    if output_count := points["is_model_output"].sum():
        note += (
            f" {output_count} exported nuclei with unchanged types are not scored, so the scores are of "
            "corrections alone."
        )
    rows = []
    for name in sort_type_names(set(points["name"])):
        groups = points.loc[points["name"] == name, "group"]
        row = {"cell_type": name, "marks": len(groups), "patients": groups.nunique()}
        row["note"] = f"{notes_by_name.get(name, '')} {note.strip()}".strip()
        is_true = scored["name"] == name
        if is_true.any() and scored["name"].nunique() == 1:
            row["note"] = f"Points of one type cannot show false positives. {row['note']}".strip()
            row["recall"] = _compute_scores(is_true, scored["predicted"] == name)["recall"]
        elif is_true.any():
            row |= _compute_scores(is_true, scored["predicted"] == name)
            if name in CELL_TYPES:
                row["bundled_f1"] = _compute_scores(is_true, scored["bundled"] == name)["f1"]
        rows.append(row)
    return pd.DataFrame(rows, columns=SCORE_COLUMNS)


def _compute_scores(is_true: pd.Series, is_predicted: pd.Series) -> dict[str, float]:
    true_positive_count = (is_true & is_predicted).sum()
    return {
        "f1": 2 * true_positive_count / (is_true.sum() + is_predicted.sum()),
        "precision": true_positive_count / is_predicted.sum() if is_predicted.any() else np.nan,
        "recall": true_positive_count / is_true.sum(),
    }
