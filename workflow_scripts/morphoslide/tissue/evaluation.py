"""Held-out splits of a dataset, and predictions in which no model is fitted on what it is tested on."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from morphoslide.core.parallel import map_in_order
from morphoslide.core.splits import assign_grouped_folds
from morphoslide.tissue.classifier import Predictor
from morphoslide.tissue.dataset import TrainingDataset
from morphoslide.tissue.row_policies import ANNOTATED_AREA_PREFIX
from morphoslide.tissue.training_set import find_testable_rows, find_trainable_classes

_FOLD_ATTEMPT_COUNT = 5


@dataclass(frozen=True)
class Split:
    name: str  # the unit that is held out whole: patient, site, slide or image
    groups: np.ndarray
    folds: np.ndarray
    note: str = ""  # why its score is optimistic, if it is


def assign_evaluation_roles(
    dataset: TrainingDataset, seed: int, *, compare_composition: bool = True
) -> pd.DataFrame:
    """Return the table of `dataset` with two masks, `scored` and `compared`.

    Accuracy is `scored` on the rows that could train. Composition is `compared` on a sample of each slide's
    rows that includes mixed squares, or on none without `compare_composition`.
    """
    table = dataset.table
    slide_rows = table[(table["slide_id"] != "") & compare_composition].sample(frac=1, random_state=seed)
    count_per_slide = dataset.grid.max_evaluated_count // max(1, slide_rows["slide_id"].nunique())
    return table.assign(
        scored=dataset.grid.policy.find_scored_rows(table, seed),
        compared=table.index.isin(slide_rows.groupby("slide_id").head(count_per_slide).index),
    )


def choose_split(squares: pd.DataFrame, seed: int) -> Split | None:
    """Return folds of whole patients, or None if no class could then be tested.

    A slide or image whose patient is unknown is a separate group, and gives the split its name.
    """
    unit = get_split_unit(squares)
    note = ""
    if unknown := describe_unknown_patients(squares):
        note = f"{unknown}, so whole {unit}s were held out. The score is optimistic if some share a patient."
    return _build_split(squares, unit, squares["group"], note, seed=seed)


def split_by_site(squares: pd.DataFrame, seed: int) -> Split | None:
    """Return folds of whole sites, or None unless every square has a site and no patient has two."""
    if (squares["site"] == "").any() or (squares.groupby("group")["site"].nunique() > 1).any():
        return None
    return _build_split(squares, "site", squares["site"], "", seed=seed)


def get_split_unit(squares: pd.DataFrame) -> str:
    is_unknown = squares["patient_id"] == ""
    if not is_unknown.any():
        return "patient"
    return "slide" if (squares.loc[is_unknown, "slide_id"] != "").any() else "image"


def describe_unknown_patients(squares: pd.DataFrame) -> str:
    is_known = squares["patient_id"] != ""
    if is_known.all():
        return ""
    return "Some patients are unknown" if is_known.any() else "Patients are unknown"


def _build_split(
    squares: pd.DataFrame, name: str, groups: pd.Series, note: str, *, seed: int
) -> Split | None:
    is_scored = squares["scored"].to_numpy()
    if not is_scored.any():
        return None
    labels = squares["label"][is_scored].to_numpy(str)
    scored_groups = groups[is_scored]
    # The few patients of a rare class can share a fold by chance, which would leave it untested.
    attempts = (
        assign_grouped_folds(labels, scored_groups.to_numpy(str), seed + attempt)
        for attempt in range(_FOLD_ATTEMPT_COUNT)
    )
    scored_folds = max(attempts, key=lambda attempt: find_testable_rows(labels, attempt).sum())
    if not find_testable_rows(labels, scored_folds).any():
        return None
    fold_by_group = dict(zip(scored_groups, scored_folds, strict=True))
    folds = groups.map(fold_by_group).fillna(0).to_numpy(np.int64)
    return Split(name, groups.to_numpy(str), folds, note)


def predict_held_out[Fitted: Predictor](
    dataset: TrainingDataset,
    squares: pd.DataFrame,
    split: Split,
    fit_model: Callable[[TrainingDataset], Fitted],
    threads: int,
    on_slide: Callable[[str, Fitted], None] | None = None,
) -> pd.DataFrame:
    """Return `squares` with fold, predicted, p_CLASS and unfamiliar, from `fit_model` on the other folds.

    A class that the other folds have too little of is in neither that fold's model nor its result.
    `on_slide` is called with each slide's id and the model that held it out.
    """
    squares = squares.assign(unit=split.groups, fold=split.folds)
    labels = squares["label"].to_numpy(str)

    def predict_fold(fold: int) -> pd.DataFrame | None:
        test_mask = split.folds == fold
        trainable = find_trainable_classes(labels[~test_mask & squares["scored"].to_numpy()])
        is_trainable = np.isin(labels, trainable)
        test_rows = squares[test_mask & is_trainable & (squares["scored"] | squares["compared"])]
        if test_rows.empty:
            return None
        model = fit_model(dataset.select_rows(~test_mask & is_trainable))
        if on_slide:
            for slide_id in set(squares["slide_id"][test_mask]) - {""}:
                on_slide(slide_id, model)
        untested_areas = [f"{ANNOTATED_AREA_PREFIX}{label}" for label in set(labels) - set(trainable)]
        return predict_rows(model, dataset, test_rows.drop(columns=untested_areas, errors="ignore"))

    held_out = pd.concat(map_in_order(predict_fold, np.unique(split.folds), threads)).sort_index()
    return _pool_example_images(held_out) if dataset.grid.policy.is_area_weighted else held_out


def predict_rows(model: Predictor, dataset: TrainingDataset, rows: pd.DataFrame) -> pd.DataFrame:
    """Return `rows` of `dataset` with the columns p_CLASS, predicted and unfamiliar from `model`."""
    prediction = model.predict(dataset.source.read_batches(rows))
    probabilities = pd.DataFrame(prediction.probabilities, rows.index, model.classes)
    return rows.join(probabilities.add_prefix("p_")).assign(
        predicted=probabilities.idxmax(axis=1), unfamiliar=prediction.unfamiliar
    )


def _pool_example_images(held_out: pd.DataFrame) -> pd.DataFrame:
    """Replace each example image's rows by one, with their mean probabilities: an image has one label."""
    slide_rows = held_out[held_out["image"] == ""]
    patches = held_out[held_out["image"] != ""]
    if patches.empty:
        return slide_rows
    probability_columns = list(patches.filter(regex="^p_"))
    by_image = patches.groupby("image", sort=False)
    weights = by_image["weight"].sum()
    weighted = patches[[*probability_columns, "unfamiliar"]].mul(patches["weight"], axis=0)
    means = weighted.groupby(patches["image"], sort=False).sum(min_count=1).div(weights, axis=0)
    images = by_image.first().assign(
        x=0,
        y=0,
        width=(patches["x"] + patches["width"]).groupby(patches["image"]).max(),
        height=(patches["y"] + patches["height"]).groupby(patches["image"]).max(),
        weight=weights if len(slide_rows) else 1.0,
        predicted=means[probability_columns].idxmax(axis=1).str.removeprefix("p_"),
        unfamiliar=means["unfamiliar"] > 0.5,
        **means[probability_columns],
    )
    return pd.concat([slide_rows, images.reset_index()], ignore_index=True)
