"""Fit a cell-type classifier to labelled nuclei, and describe how it differs from the base classifier."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.optimize import minimize

from morphoslide.cells.classifier import CellTypeClassifier
from morphoslide.cells.dataset import CellTypeTrainingData
from morphoslide.cells.features import BASE_TYPE_COUNT
from morphoslide.cells.names import sort_type_names
from morphoslide.core.errors import InputError
from morphoslide.core.numerics import compute_softmax
from morphoslide.nuclei.columns import CELL_TYPES, MAX_TYPE_COUNT

MIN_POINT_COUNT = 10  # the fewest points needed to learn a type, or to change a bundled one
_MAX_ROW_COUNT = 60_000
_L2_PENALTY = 50.0
_INTERCEPT_SCALE = 10  # the value of the constant column, which weakens the penalty on the bias
_MIN_PSEUDO_LABEL_WEIGHT = 30  # the base classifier's predictions always count as this many points


def list_learnable_types(slides: Sequence[CellTypeTrainingData]) -> list[str]:
    """List the types of a classifier trained on `slides`, or return [] if there are under two.

    If any point has a bundled type, the points correct or extend the bundled types. Otherwise they replace
    them.
    """
    point_counts = Counter(name for slide in slides for name in slide.names)
    names = {name for name, count in point_counts.items() if count >= MIN_POINT_COUNT}
    if point_counts.keys() & set(CELL_TYPES):
        names |= set(CELL_TYPES)
    if len(names) > MAX_TYPE_COUNT:
        raise InputError(
            f"The point annotations have {len(names)} cell types, and at most {MAX_TYPE_COUNT} can be learnt."
        )
    return sort_type_names(names) if len(names) > 1 else []


def fit_cell_type_classifier(
    slides: Sequence[CellTypeTrainingData], names: list[str], seed: int
) -> CellTypeClassifier:
    """Fit a logistic regression of the cell types `names` on the points of `slides`.

    If `names` has the bundled types, it fits a penalised residual to the base logits, so that a few points
    change little. `seed` selects the points if there are too many.
    """
    point_names = np.concatenate([slide.names for slide in slides])
    descriptions = np.concatenate([slide.descriptions for slide in slides])
    usable_rows = np.flatnonzero(np.isin(point_names, names))
    rows = np.random.default_rng(seed).permutation(usable_rows)[:_MAX_ROW_COUNT]
    features = descriptions[rows]
    targets = np.equal.outer(point_names[rows], names).astype(float)
    initial_weights = np.zeros((features.shape[1], len(names)))
    selection_offsets = np.zeros(targets.shape)

    if names[:BASE_TYPE_COUNT] == list(CELL_TYPES):
        initial_weights[:BASE_TYPE_COUNT, :BASE_TYPE_COUNT] = np.eye(BASE_TYPE_COUNT)
        is_selective_slide = [not slide.is_exhaustive for slide in slides]
        is_selected = np.repeat(is_selective_slide, [len(slide.names) for slide in slides])[rows]
        selection_offsets[is_selected, :BASE_TYPE_COUNT] = _estimate_selection_offsets(
            targets[is_selected, :BASE_TYPE_COUNT], slides
        )
        unlabelled = np.concatenate([slide.unlabelled_descriptions for slide in slides])
        unlabelled = unlabelled[:: max(1, len(unlabelled) // _MAX_ROW_COUNT)]
        pseudo_labels = _compute_pseudo_labels(unlabelled, features, targets)
        features = np.vstack([features, unlabelled])
        targets = np.vstack([targets, pseudo_labels])
        selection_offsets = np.pad(selection_offsets, ((0, len(unlabelled)), (0, 0)))

    offsets = features @ initial_weights + selection_offsets
    residual_weights, bias = _fit_softmax_regression(features, targets, offsets)
    weights = initial_weights + residual_weights
    fixed_names = [
        name
        for name in CELL_TYPES
        if name in names and np.count_nonzero(point_names == name) < MIN_POINT_COUNT
    ]
    return CellTypeClassifier(names, weights.astype(np.float32), bias.astype(np.float32), fixed_names)


def _fit_softmax_regression(
    features: np.ndarray, targets: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights and bias that minimise the L2-penalised cross-entropy with `targets`.

    `offsets` are added to the logits. The sum of a row of `targets` is that row's sample weight.
    """
    type_count = targets.shape[1]
    mean = features.mean(axis=0, dtype=float)
    scale = features.std(axis=0, dtype=float) + 0.02
    design = np.column_stack([(features - mean) / scale, np.full(len(features), _INTERCEPT_SCALE)])

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        logits = offsets + design @ parameters.reshape(-1, type_count)
        log_probabilities = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        residuals = np.exp(log_probabilities) * targets.sum(axis=1, keepdims=True) - targets
        loss = _L2_PENALTY / 2 * parameters @ parameters - (targets * log_probabilities).sum()
        return loss, (design.T @ residuals).ravel() + _L2_PENALTY * parameters

    initial_parameters = np.zeros(design.shape[1] * type_count)
    result = minimize(
        compute_loss_and_gradient, initial_parameters, jac=True, method="L-BFGS-B", options={"maxiter": 300}
    )
    coefficients = result.x.reshape(-1, type_count)
    weights = coefficients[:-1] / scale[:, None]
    return weights, _INTERCEPT_SCALE * coefficients[-1] - mean @ weights


def _estimate_selection_offsets(targets: np.ndarray, slides: Sequence[CellTypeTrainingData]) -> np.ndarray:
    """Return the log of how much more often each bundled type was annotated than it occurs.

    Added to the logits of those points, it keeps the user's choice of types from becoming the prior.
    """
    point_counts = targets.sum(axis=0) + 0.5
    nucleus_counts = _count_types(slides) + 0.5
    return np.log(point_counts / point_counts.sum() * nucleus_counts.sum() / nucleus_counts)


def _compute_pseudo_labels(unlabelled: np.ndarray, labelled: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return weighted soft targets that regularise `unlabelled` nuclei towards their base predictions.

    A user who annotates only errors, or only some types, does not mean that all other predictions are wrong.
    So the weight rises as `targets` disagree with the base classifier, and for types with few points.
    """
    base_probabilities = compute_softmax(unlabelled[:, :BASE_TYPE_COUNT])
    point_counts = targets.sum(axis=0)[:BASE_TYPE_COUNT]
    base_types = labelled[:, :BASE_TYPE_COUNT].argmax(axis=1)
    agreement = targets[np.arange(len(labelled)), base_types].sum() / max(1, point_counts.sum())
    # Below 40 % agreement, the weight rises linearly, by up to 4 per labelled nucleus.
    total_weight = _MIN_PSEUDO_LABEL_WEIGHT + 4 * len(labelled) * max(0, 1 - agreement / 0.4)
    unlabelled_count = max(1, len(unlabelled))
    pseudo_labels = base_probabilities * total_weight / unlabelled_count
    pseudo_labels += base_probabilities * (point_counts < MIN_POINT_COUNT) * len(labelled) / unlabelled_count
    return np.pad(pseudo_labels, ((0, 0), (0, targets.shape[1] - BASE_TYPE_COUNT)))


def _count_types(
    slides: Sequence[CellTypeTrainingData], model: CellTypeClassifier | None = None
) -> np.ndarray:
    """Estimate how many nuclei of `slides` have each of `model`'s types, or each bundled type."""
    counts = np.zeros(len(model.names) if model else BASE_TYPE_COUNT)
    for slide in slides:
        for descriptions, weight in (
            (slide.descriptions, 1.0),
            (slide.unlabelled_descriptions, slide.unlabelled_weight),
        ):
            scores = model.predict_probabilities(descriptions) if model else descriptions[:, :BASE_TYPE_COUNT]
            counts += weight * np.bincount(scores.argmax(axis=1), minlength=len(counts))
    return counts


def describe_type_changes(slides: Sequence[CellTypeTrainingData], model: CellTypeClassifier) -> str:
    """Describe how `model` changes each type's fraction of the nuclei of `slides`."""
    before = pd.Series(_count_types(slides), CELL_TYPES)
    after = pd.Series(_count_types(slides, model), model.names)
    changes = [
        f"{name} {before.get(name, 0) / before.sum():.1%} -> {after.get(name, 0) / after.sum():.1%}"
        for name in sort_type_names({*CELL_TYPES, *model.names})
    ]
    text = f"Cell types on the annotated slides, before and after training on points: {', '.join(changes)}."
    return f"{text} {describe_fixed_types(model.fixed_names)}" if model.fixed_names else text


def describe_fixed_types(names: Sequence[str]) -> str:
    return (
        f"With under {MIN_POINT_COUNT} points, {' and '.join(names)} exchanged no nuclei with another "
        f"bundled type. To correct a confusion, annotate at least {MIN_POINT_COUNT} nuclei of each of the "
        "two types."
    )
