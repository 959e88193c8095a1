"""The agreement of held-out predictions with labels, in class fractions and square by square.

A table of predictions has `label`, `predicted`, `p_CLASS`, `unfamiliar`, the `weight` of each row, the `unit`
that was held out, and whether a row is `scored` and is `compared` for composition. `p_CLASS` is NaN where the
row's model lacks the class.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from morphoslide.quality.rule import MAX_UNFAMILIAR_FRACTION
from morphoslide.tissue.row_policies import ANNOTATED_AREA_PREFIX

_RESAMPLE_COUNT = 2000
_MAX_GROUP_COUNT = 2000
_CALIBRATION_BIN_COUNT = 10
# The columns of scores.tsv that stay text when it is read.
SCORE_TEXT_COLUMNS = (
    *("split", "note", "untested_classes", "contradicted_slides"),
    *("worst_patient", "worst_slide", "worst_label"),
)
_LOCATION_COLUMNS = ["slide_id", "image", "patient_id", "x", "y", "width", "height"]


def summarise_scores(held_out: pd.DataFrame, classes: list[str], seed: int) -> dict[str, object]:
    """Return the numeric columns of scores.tsv for the predictions `held_out`."""
    scored = held_out[held_out["scored"]]
    truth, predicted, units = (scored[name].to_numpy(str) for name in ("label", "predicted", "unit"))
    composition = build_composition_table(held_out[held_out["compared"]], classes)
    fraction_errors = _compute_fraction_errors(composition, scored).abs()
    return {
        **compute_accuracy_columns(truth, predicted, units, seed, scored["weight"].to_numpy()),
        "share_error": fraction_errors.mean(),
        "fraction_unfamiliar": np.average(scored["unfamiliar"], weights=scored["weight"]),
        "n": len(scored),
        "n_groups": len(set(units)),
        "folds": scored["fold"].nunique(),
        **_find_worst_patient(held_out, composition, fraction_errors),
    }


def _compute_fraction_errors(composition: pd.DataFrame, scored: pd.DataFrame) -> pd.Series:
    """Return predicted minus annotated, for the rows of `composition` whose class has `scored` rows."""
    tested = composition[composition["label"].isin(scored["label"].unique())]
    return (tested["predicted"] - tested["drawn"]).astype(float)


def _find_worst_patient(
    held_out: pd.DataFrame, composition: pd.DataFrame, fraction_errors: pd.Series
) -> dict[str, object]:
    """Return the `worst_` columns: for the largest of `fraction_errors`, or else for the lowest accuracy."""
    if len(fraction_errors):
        # With two classes the errors are equal but for rounding; the first class is then reported.
        worst = composition.loc[fraction_errors.round(6).idxmax()]
        return {
            "worst_patient": held_out.loc[held_out["slide_id"] == worst["slide_id"], "patient_id"].iloc[0],
            "worst_slide": worst["slide_id"],
            "worst_label": worst["label"],
            "worst_share_error": fraction_errors.max(),
            "worst_drawn": worst["drawn"],
            "worst_predicted": worst["predicted"],
        }
    scored = held_out[held_out["scored"] & (held_out["patient_id"] != "")]
    if scored.empty:
        return {}
    correct = (
        (scored["weight"] * (scored["label"] == scored["predicted"])).groupby(scored["patient_id"]).sum()
    )
    accuracy = correct / scored.groupby("patient_id")["weight"].sum()
    return {"worst_patient": accuracy.idxmin(), "worst_accuracy": accuracy.min()}


def describe_worst_patient(scores: Mapping[str, Any]) -> str:
    """Return a sentence on the `worst_` columns of `scores`, a row of scores.tsv, or "" if they are empty."""
    patient_id = scores["worst_patient"]
    slide_id = scores["worst_slide"]
    if not slide_id:
        sentence = f"The worst patient is {patient_id}, with an accuracy of {scores['worst_accuracy']:.3f}."
        return sentence if patient_id else ""
    subject = f"patient is {patient_id}" if patient_id else f"slide is {slide_id}"
    if patient_id not in ("", slide_id):
        subject += f" (slide {slide_id})"
    return (
        f"The worst {subject}, off by {100 * scores['worst_share_error']:.1f} points: "
        f"{scores['worst_label']} is predicted as {scores['worst_predicted']:.1%}, "
        f"and annotated as {scores['worst_drawn']:.1%}."
    )


def build_score_tables(held_out: pd.DataFrame, classes: list[str]) -> dict[str, pd.DataFrame]:
    """Return the tables of results/evaluation/, except scores.tsv, for the predictions `held_out`."""
    probability_columns = [f"p_{label}" for label in classes]
    scored = held_out[held_out["scored"]].reindex(columns=held_out.columns.union(probability_columns))
    pairs = pd.MultiIndex.from_product([classes, classes], names=["label", "predicted"])
    confusion = scored.groupby(["label", "predicted"])["weight"].sum().reindex(pairs, fill_value=0)
    matrix = confusion.unstack()
    composition = build_composition_table(held_out[held_out["compared"]], classes)
    correct_counts = pd.Series(np.diag(matrix), matrix.index)
    true_counts = matrix.sum(axis=1)
    errors = _compute_fraction_errors(composition, scored)
    class_scores = {
        "share_error": errors.abs().groupby(composition["label"]).mean(),
        "share_bias": errors.groupby(composition["label"]).mean(),
        "iou": (correct_counts / (true_counts + matrix.sum() - correct_counts)).where(true_counts > 0),
    }
    recall = pd.DataFrame({"n": true_counts.round().astype(int), "recall": correct_counts / true_counts})
    return {
        "shares": pd.DataFrame(class_scores, index=classes).reset_index(names="label"),
        "composition": composition,
        "held_out": scored[
            [
                *_LOCATION_COLUMNS,
                "fold",
                "label",
                "predicted",
                *probability_columns,
                "unfamiliar",
                "share",
                "weight",
            ]
        ],
        "recall": recall.reset_index(),
        "confusion": confusion.round().astype(int).reset_index(name="count"),
        "calibration": build_calibration_table(
            scored[probability_columns].max(axis=1).to_numpy(),
            (scored["label"] == scored["predicted"]).to_numpy(),
            scored["weight"].to_numpy(),
        ),
    }


def compute_balanced_accuracy(truth: np.ndarray, predicted: np.ndarray) -> float:
    """Return the mean recall over the classes in `truth`."""
    return float(np.mean([np.mean(predicted[truth == label] == label) for label in np.unique(truth)]))


def compute_accuracy_columns(
    truth: np.ndarray, predicted: np.ndarray, groups: np.ndarray, seed: int, weights: np.ndarray | float = 1.0
) -> dict[str, float]:
    """Return balanced accuracy with its 95 % interval, and accuracy, by their column names.

    The interval is from a bootstrap of whole `groups`. A resample that misses a class is averaged over the
    rest.
    """
    rows = pd.DataFrame({"correct": (truth == predicted) * weights, "total": weights})
    sums = rows.groupby([groups, truth]).sum()
    correct, total = (sums[name].unstack(fill_value=0).to_numpy(float) for name in ("correct", "total"))
    # Groups may be single squares, too many to resample in memory. Merging them into `_MAX_GROUP_COUNT`
    # groups preserves the variance of the bootstrap.
    merged_groups = np.arange(len(total)) % _MAX_GROUP_COUNT
    correct, total = (
        pd.DataFrame(table).groupby(merged_groups).sum().to_numpy() for table in (correct, total)
    )
    resample_counts = np.random.default_rng(seed).multinomial(
        len(total), np.full(len(total), 1 / len(total)), _RESAMPLE_COUNT
    )
    recalls = (resample_counts @ correct) / np.where(
        resample_counts @ total > 0, resample_counts @ total, np.nan
    )
    low, high = np.quantile(np.nanmean(recalls, axis=1), [0.025, 0.975])
    return {
        "balanced_accuracy": float(np.mean(correct.sum(axis=0) / total.sum(axis=0))),
        "ci_low": float(low),
        "ci_high": float(high),
        "accuracy": float(correct.sum() / total.sum()),
    }


def build_calibration_table(
    confidence: np.ndarray, is_correct: np.ndarray, weights: np.ndarray | float = 1.0
) -> pd.DataFrame:
    """Return the accuracy in each tenth of `confidence`, the probability of the predicted class."""
    low = (
        np.minimum(np.floor(confidence.astype(float) * _CALIBRATION_BIN_COUNT), _CALIBRATION_BIN_COUNT - 1)
        / _CALIBRATION_BIN_COUNT
    )
    bins = {"low": low, "high": low + 1 / _CALIBRATION_BIN_COUNT, "n": weights}
    rows = pd.DataFrame(bins | {"confidence": confidence * weights, "accuracy": is_correct * weights})
    sums = rows.groupby(["low", "high"], as_index=False).sum()
    return sums.assign(
        **sums[["confidence", "accuracy"]].div(sums["n"], axis=0), n=np.ceil(sums["n"]).astype(int)
    )


def build_composition_table(squares: pd.DataFrame, classes: list[str]) -> pd.DataFrame:
    """Return each class's annotated and predicted fraction of each slide's annotated tissue.

    As in a slide's indices, unfamiliar squares are excluded from the predicted fractions. A slide that is too
    unfamiliar to have fractions must still count, so all its squares take their most probable class. A slide
    has no row for a class that its model lacks.
    """
    annotated = squares.reindex(
        columns=[f"{ANNOTATED_AREA_PREFIX}{label}" for label in classes], fill_value=0
    ).set_axis(classes, axis=1)
    areas_mm2 = annotated.sum(axis=1)
    slide_ids = squares["slide_id"]
    unfamiliar_mm2 = (areas_mm2 * squares["unfamiliar"]).groupby(slide_ids).sum()
    fraction_unfamiliar = unfamiliar_mm2 / areas_mm2.groupby(slide_ids).sum()
    counted_mm2 = areas_mm2 * (
        ~squares["unfamiliar"] | (slide_ids.map(fraction_unfamiliar) > MAX_UNFAMILIAR_FRACTION)
    )
    predicted = pd.DataFrame({label: counted_mm2 * (squares["predicted"] == label) for label in classes})
    fractions = {}
    for name, areas in (("drawn", annotated), ("predicted", predicted)):
        by_slide = areas.groupby(slide_ids).sum()
        fractions[name] = (
            by_slide.div(by_slide.sum(axis=1), axis=0).rename_axis(columns="label").stack(future_stack=True)
        )
    probabilities = squares.reindex(columns=[f"p_{label}" for label in classes]).set_axis(classes, axis=1)
    is_predicted = probabilities.notna().groupby(slide_ids).any().rename_axis(columns="label").stack()
    table = pd.DataFrame(fractions)[is_predicted.to_numpy(bool)].reset_index()
    return table.assign(fraction_unfamiliar=table["slide_id"].map(fraction_unfamiliar))
