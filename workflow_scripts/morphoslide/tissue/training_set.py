"""The arrays that a classifier is fitted on, and which classes have enough rows to train or be tested."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from morphoslide.core.errors import InputError
from morphoslide.core.splits import order_round_robin
from morphoslide.extraction.extractors import Extractor

MIN_ROWS_PER_CLASS = 3


class SupportsScores(Protocol):
    def compute_scores(self, vectors: np.ndarray, /) -> np.ndarray: ...


class Scorer(SupportsScores, Protocol):
    def to_tree(self) -> dict[str, Any]:
        """Return the stored form, which includes its `kind`."""


@dataclass(frozen=True)
class TrainingSet:
    vectors: np.ndarray
    classes: np.ndarray  # indices from 0
    tissue_mm2: np.ndarray  # the area that each row represents, from `RowPolicy.area_column`
    folds: np.ndarray  # from `assign_tuning_folds`
    code_count: int = 0  # the number of leading columns that are pooled codes
    groups: np.ndarray | None = None  # the patients; None in the result of `select_rows`
    extractor: Extractor | None = None  # describes the scales and channels of `vectors`
    novelty_columns: slice = slice(0, None)  # those stable enough for novelty detection

    def compute_weights(self) -> np.ndarray:
        """Return row weights with mean 1 and equal class sums, lower for fields with little tissue."""
        fill_fractions = np.minimum(1, self.tissue_mm2 / np.median(self.tissue_mm2))
        weights = fill_fractions / np.bincount(self.classes, fill_fractions)[self.classes]
        return np.asarray(weights / weights.mean())

    def select_rows(self, rows: np.ndarray | slice) -> TrainingSet:
        return replace(
            self,
            vectors=self.vectors[rows],
            classes=self.classes[rows],
            tissue_mm2=self.tissue_mm2[rows],
            folds=self.folds[rows],
            groups=None,
        )

    def sample_rows(self, max_count: int, seed: int) -> TrainingSet:
        """Return at most `max_count` rows, round-robin over the classes and, within a class, the folds."""
        shuffled = np.random.default_rng(seed).permutation(len(self.classes))
        strata = self.classes * (self.folds.max() + 1) + self.folds
        by_fold = shuffled[order_round_robin(strata[shuffled])]
        by_class = by_fold[order_round_robin(self.classes[by_fold])]
        return self.select_rows(np.sort(by_class[:max_count]))

    def predict_out_of_fold(
        self, fit: Callable[[np.ndarray], SupportsScores], vectors: np.ndarray
    ) -> np.ndarray:
        """Return the scores of `vectors`, each from `fit(training_mask)` on the rows of the other folds."""
        scores = np.empty((len(vectors), self.classes.max() + 1))
        for fold in np.unique(self.folds):
            test_mask = self.folds == fold
            scores[test_mask] = fit(~test_mask).compute_scores(vectors[test_mask])
        return scores


@dataclass(frozen=True)
class FitResult:
    """A fitted scorer that is not yet calibrated."""

    scorer: Scorer
    score_held_out: Callable[[], tuple[np.ndarray, np.ndarray]]  # out-of-fold scores, and their rows' classes


def require_class_counts(labels: np.ndarray, unit: str = "blocks or images") -> None:
    """Raise InputError unless `labels` has two classes or more, each with enough rows of `unit`."""
    names, counts = np.unique(labels, return_counts=True)
    if len(names) < 2:
        raise InputError(
            f"Only one class is labelled ({', '.join(names)}), so there is nothing to tell apart. "
            "Draw or list the other tissue on the slides too, such as stroma or normal."
        )
    scarce = [
        f"{name} has {count}" for name, count in zip(names, counts, strict=True) if count < MIN_ROWS_PER_CLASS
    ]
    if scarce:
        raise InputError(
            f"Each class needs {MIN_ROWS_PER_CLASS} labelled {unit}, but {', '.join(scarce)}. "
            "Draw more of it, on several patients."
        )


def find_trainable_classes(labels: np.ndarray) -> list[str]:
    """Return the classes with enough of `labels` to train on, or none if fewer than two have enough."""
    names, counts = np.unique(labels, return_counts=True)
    trainable = names[counts >= MIN_ROWS_PER_CLASS].tolist()
    return trainable if len(trainable) > 1 else []


def find_testable_rows(labels: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return a mask of the rows whose class a model of the other `folds` can learn."""
    is_testable = np.zeros(len(labels), bool)
    for fold in np.unique(folds):
        test_mask = folds == fold
        is_testable[test_mask] = np.isin(labels[test_mask], find_trainable_classes(labels[~test_mask]))
    return is_testable


def describe_untested_classes(classes: Collection[str], unit: str) -> str:
    """Return the note on `classes` that no held-out `unit` could test, or "" if there are none."""
    if not classes:
        return ""
    return (
        f"Untested, and left out of the scores: {', '.join(sorted(classes))}. "
        f"A class is tested only where another {unit} has it, and a second class, to train on."
    )
