"""The interface that all tissue classifiers share, and their result."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

import numpy as np

from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.extraction.feature_batch import FeatureBatch
from morphoslide.tissue.training_set import TrainingSet

# A stored form: arrays, JSON values and nested trees, by their names in the file.
Tree = dict[str, Any]


@dataclass(frozen=True)
class Prediction:
    probabilities: np.ndarray  # (fields, classes)
    unfamiliar: np.ndarray  # bool (fields,)

    @classmethod
    def from_parts(cls, parts: Sequence[Prediction]) -> Prediction:
        """Concatenate `parts`. Raise RuntimeError if a probability is not finite."""
        probabilities = np.concatenate([part.probabilities for part in parts])
        if not np.isfinite(probabilities).all():
            raise RuntimeError("The classifier gave probabilities that are not finite.")
        return cls(probabilities, np.concatenate([part.unfamiliar for part in parts]))

    def select_rows(self, rows: np.ndarray) -> Prediction:
        return Prediction(self.probabilities[rows], self.unfamiliar[rows])


class Classifier(Protocol):
    KIND: ClassVar[str]  # the name of its stored form in a model file

    @classmethod
    def fit(
        cls, training: TrainingSet, hyperparameters: Hyperparameters, *, calibrate: bool, **options: Any
    ) -> Self:
        """Fit on `training`, with the `options` that the table of methods gives.

        Without `calibrate`, only the most probable class of a prediction need be meaningful.
        """

    def predict(self, vectors: np.ndarray, tissue_mm2: np.ndarray) -> Prediction:
        """Classify `vectors`, a row per field. `tissue_mm2` is the tissue area of each field."""

    def predict_classes(self, vectors: np.ndarray) -> np.ndarray:
        """Return the index of each row's most probable class, skipping novelty detection."""

    def to_tree(self) -> Tree:
        """Return the stored form, with every name spelled out so that renaming a field changes no file."""

    @classmethod
    def from_tree(cls, tree: Tree) -> Self: ...


@runtime_checkable
class SupportsClassMerging(Protocol):
    """The optional capability of a classifier that lets a model's classes be renamed."""

    def merge_classes(self, matrix: np.ndarray) -> Classifier:
        """Return a classifier whose probabilities are multiplied by `matrix` (old classes, new classes)."""


class Predictor(Protocol):
    """A fitted model, as evaluations use it."""

    @property
    def classes(self) -> list[str]: ...

    def predict(self, batches: Iterable[FeatureBatch]) -> Prediction: ...
