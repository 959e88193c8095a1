"""Paper B's Table 1: each classifier's accuracy on held-out images or patients."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from morphoslide.core.errors import InputError
from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.core.parallel import map_in_order
from morphoslide.core.splits import assign_grouped_folds
from morphoslide.tissue.classifier import Predictor
from morphoslide.tissue.dataset import TrainingDataset
from morphoslide.tissue.row_policies import DominantClassPolicy
from morphoslide.tissue.scores import compute_accuracy_columns
from morphoslide.tissue.training_set import (
    describe_untested_classes,
    find_testable_rows,
    find_trainable_classes,
)

# With more images or patients than this, several are left out at a time.
MAX_FOLD_COUNT = 100
_COLUMNS = [
    *("classes", "split", "folds", "patches", "method"),
    *("balanced_accuracy", "ci_low", "ci_high", "accuracy", "note"),
]
_IMAGE_SPLIT_NOTE = "Optimistic for new patients if some slides or images share a patient."
FitModel = Callable[..., Predictor]  # with the signature of `Model.fit`


def compare_patch_methods(
    dataset: TrainingDataset,
    hyperparameters: Hyperparameters,
    methods: list[str],
    class_subsets: list[list[str]],
    threads: int,
    *,
    fit_model: FitModel,
) -> pd.DataFrame:
    """Score `methods` with `fit_model`, on all classes of `dataset` and on each of `class_subsets`."""

    dataset = dataset.drop_model_output()
    training_rows = dataset.sample_training_rows(hyperparameters.seed)
    dataset = dataset.select_rows(dataset.table.index.isin(training_rows.index)).load_features()
    classes = sorted(set(dataset.table["label"]))
    candidates = [replace(hyperparameters, method=method) for method in methods]
    subsets = [_validate_class_subset(subset, classes) for subset in [classes, *class_subsets]]
    rows = []
    for subset in dict.fromkeys(subsets):
        subset_dataset = dataset.select_rows(dataset.table["label"].isin(subset))
        scores = _score_candidates(subset_dataset, candidates, threads, fit_model)
        rows += [{"classes": ", ".join(subset)} | row for row in scores]
    return pd.DataFrame(rows, columns=_COLUMNS)


def _validate_class_subset(subset: list[str], classes: list[str]) -> tuple[str, ...]:
    """Return the distinct names in `subset`, sorted.

    Raise InputError unless they are two or more `classes`.
    """
    if len(set(subset)) < 2 or not set(subset) <= set(classes):
        raise InputError(
            f"Patch classifiers cannot be compared on {subset}. That takes at least two classes, and "
            f"each list in `experiments.patch_classes` must choose from: {', '.join(classes)}."
        )
    return tuple(sorted(set(subset)))


def _score_candidates(
    dataset: TrainingDataset, candidates: list[Hyperparameters], threads: int, fit_model: FitModel
) -> Iterator[dict[str, Any]]:
    """Yield a row of scores for each of `candidates`, by image and, if all are known, by patient."""
    table = dataset.table
    seed = candidates[0].seed
    labels = table["label"].to_numpy(str)
    units_by_split = {"image": (table["slide_id"] + table["image"]).to_numpy(str)}
    if (table["patient_id"] != "").all():
        units_by_split["patient"] = table["patient_id"].to_numpy(str)
    for split, units in units_by_split.items():
        folds = assign_leave_one_out_folds(labels, units, seed)
        if folds is None:
            yield {"split": split, "note": f"Not tested: nearly all of a class lies in one {split}."}
            continue
        is_tested = find_testable_rows(labels, folds)
        notes = [_IMAGE_SPLIT_NOTE] if split == "image" else []
        notes.append(describe_untested_classes(set(labels) - set(labels[is_tested]), split))
        split_columns = {
            "split": split,
            "folds": folds.max() + 1,
            "patches": is_tested.sum(),
            "note": " ".join(notes).strip(),
        }
        for hyperparameters in candidates:
            predicted = predict_held_out_classes(
                dataset, folds, hyperparameters, threads, fit_model=fit_model
            )
            scores = compute_accuracy_columns(labels[is_tested], predicted[is_tested], units[is_tested], seed)
            yield split_columns | {"method": hyperparameters.method} | scores


def assign_leave_one_out_folds(labels: np.ndarray, units: np.ndarray, seed: int) -> np.ndarray | None:
    """Return each row's fold, or None if fewer than two classes could be tested."""
    folds = assign_grouped_folds(labels, units, seed, MAX_FOLD_COUNT)
    return folds if len(set(labels[find_testable_rows(labels, folds)])) > 1 else None


def predict_held_out_classes(
    dataset: TrainingDataset,
    folds: np.ndarray,
    hyperparameters: Hyperparameters,
    threads: int,
    *,
    fit_model: FitModel,
) -> np.ndarray:
    """Return each row's class from a model scaled, tuned and fitted on the other `folds`; "" if
    none can be.
    """

    # The rows are already sampled, so a class that loses an image must not reduce the others' quota.
    grid = replace(dataset.grid, policy=DominantClassPolicy(quota=(len(folds), len(folds))))
    dataset = replace(dataset, table=dataset.table.assign(group=folds), grid=grid)
    labels = dataset.table["label"].to_numpy(str)

    def predict_fold(fold: int) -> np.ndarray:
        test_mask = folds == fold
        if not (trainable := find_trainable_classes(labels[~test_mask])):
            return np.array("")
        training = dataset.select_rows(~test_mask & np.isin(labels, trainable))
        model = fit_model(training, hyperparameters, calibrate=False)
        prediction = model.predict(dataset.source.read_batches(dataset.table[test_mask]))
        return np.array(model.classes)[prediction.probabilities.argmax(axis=1)]

    predicted = np.empty(len(folds), object)
    fold_indices = np.unique(folds)
    for fold, classes in zip(fold_indices, map_in_order(predict_fold, fold_indices, threads), strict=True):
        predicted[folds == fold] = classes
    return predicted.astype(str)
