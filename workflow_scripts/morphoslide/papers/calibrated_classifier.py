"""The classifier of the papers' methods: a scorer, its calibration, and a novelty detector."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.papers.scorers import deserialise_scorer
from morphoslide.tissue.classifier import Prediction, Tree
from morphoslide.tissue.training_set import FitResult, Scorer, TrainingSet

FitScorer = Callable[[TrainingSet, Hyperparameters], FitResult]


def calibrate_scores(scores: np.ndarray, inverse_temperature: float) -> np.ndarray:
    """Return the float64 softmax of `scores` times `inverse_temperature`."""
    ratios = np.exp(inverse_temperature * (scores - scores.max(axis=1, keepdims=True)).astype(np.float64))
    return ratios / ratios.sum(axis=1, keepdims=True)


def fit_inverse_temperature(scores: np.ndarray, classes: np.ndarray) -> tuple[float, float]:
    """Return the inverse temperature that minimises class-balanced log loss on `scores`, and that loss.

    `scores` must be held out. As in Platt's method, the target for a class with n rows is (n + 1) / (n + 2),
    so that a few rows that are separable by chance do not give certainty.
    """
    from scipy.optimize import minimize_scalar
    from scipy.special import log_softmax

    counts = np.bincount(classes)[classes, None]
    is_true_class = np.arange(scores.shape[1]) == classes[:, None]
    targets = (
        np.where(is_true_class, counts + 1, 1 / (scores.shape[1] - 1))
        / (counts + 2)
        / counts
        / scores.shape[1]
    )
    base_scale = 1 / max(float(np.ptp(scores, axis=1).mean()), 1e-12)

    def compute_loss(log_scale: float) -> float:
        return float(-(targets * log_softmax(scores * (base_scale * np.exp(log_scale)), axis=1)).sum())

    optimum = minimize_scalar(compute_loss, bounds=(-4, 6), method="bounded")
    return float(base_scale * np.exp(optimum.x)), float(optimum.fun)


MAX_REFERENCE_COUNT = 1000
# The fraction of training fields that are familiar when their patient is held out.
FAMILIAR_QUANTILE = 0.975
# However similar the training fields are, a radius is at least this fraction of the distance between two
# classes. So a field that only mixes known classes is familiar.
_MIN_RADIUS_FRACTION = 0.6
_NEIGHBOUR_COUNT = 4
_CHUNK_ROWS = 256


@dataclass(frozen=True)
class NeighbourDetector:
    """Novelty detection by the distance to the nearest reference field, relative to a local radius."""

    mean: np.ndarray
    scale: np.ndarray
    references: np.ndarray  # standardised
    radii: np.ndarray  # each reference's largest familiar distance, which is larger in varied tissue
    full_mm2: float  # the tissue area of a typical training field

    @classmethod
    def fit(cls, training: TrainingSet, seed: int) -> NeighbourDetector:
        sample = training.sample_rows(MAX_REFERENCE_COUNT, seed)
        class_masks = [sample.classes == index for index in np.unique(sample.classes)]
        mean = sample.vectors.mean(axis=0)
        total_variance = sample.vectors.var(axis=0)
        within_variance = np.median([sample.vectors[mask].var(axis=0) for mask in class_masks], axis=0)
        # A column that hardly varied in training must not dominate the distance.
        scale = np.sqrt(within_variance + 0.05 * total_variance + 1e-4 * np.median(total_variance) + 1e-12)
        references = (sample.vectors - mean) / scale
        full_mm2 = float(np.median(sample.tissue_mm2))

        is_same_fold = sample.folds[:, None] == sample.folds
        squared = np.where(is_same_fold, np.inf, _compute_squared_distances(references, references))
        neighbours = np.argsort(squared, axis=1)[:, :_NEIGHBOUR_COUNT]
        distances = _compute_adjusted_distances(squared.min(axis=1), sample.tissue_mm2 / full_mm2)
        local_distances = (distances + distances[neighbours].sum(axis=1)) / (1 + neighbours.shape[1])
        local_distances = np.maximum(local_distances, np.median(local_distances) / 4 + 1e-6)
        radii = local_distances * np.quantile(
            distances / local_distances[neighbours[:, 0]], FAMILIAR_QUANTILE
        )
        centres = np.array([references[mask].mean(axis=0) for mask in class_masks])
        class_distances = np.sqrt(
            _compute_squared_distances(centres, centres)[np.triu_indices(len(centres), 1)]
        )
        radii = np.maximum(radii, _MIN_RADIUS_FRACTION * np.median(class_distances))
        return cls(mean, scale, references, radii, full_mm2)

    def flag_unfamiliar(self, vectors: np.ndarray, tissue_mm2: np.ndarray) -> np.ndarray:
        rows = (vectors - self.mean) / self.scale
        half_norms = np.sum(self.references**2, axis=1) / 2
        chunks = np.split(rows, range(_CHUNK_ROWS, len(rows), _CHUNK_ROWS))
        nearest = np.concatenate(
            [(chunk @ self.references.T - half_norms).argmax(axis=1) for chunk in chunks]
        )
        squared = np.sum((rows - self.references[nearest]) ** 2, axis=1)
        return np.asarray(
            _compute_adjusted_distances(squared, tissue_mm2 / self.full_mm2) > self.radii[nearest]
        )


def _compute_squared_distances(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.maximum(np.sum(rows**2, axis=1)[:, None] + np.sum(others**2, axis=1) - 2 * rows @ others.T, 0)


def _compute_adjusted_distances(squared: np.ndarray, fill_fractions: np.ndarray) -> np.ndarray:
    """Return the roots of `squared`, reduced where `fill_fractions` < 1: such fields are noisier."""
    return np.asarray(np.sqrt(squared * np.sqrt(np.minimum(fill_fractions, 1))))


@dataclass(frozen=True)
class CalibratedClassifier:
    scorer: Scorer
    inverse_temperature: float
    novelty_detector: NeighbourDetector
    novelty_columns: slice  # the columns that `novelty_detector` gets

    KIND: ClassVar[str] = "calibrated"

    @classmethod
    def fit(
        cls, training: TrainingSet, hyperparameters: Hyperparameters, *, calibrate: bool, **options: Any
    ) -> CalibratedClassifier:
        """Fit a scorer with `options["fit_scorer"]`, a `FitScorer`, and calibrate it on held-out scores."""
        result = options["fit_scorer"](training, hyperparameters)
        inverse_temperature = fit_inverse_temperature(*result.score_held_out())[0] if calibrate else 1.0
        novelty_training = replace(training, vectors=training.vectors[:, training.novelty_columns])
        detector = NeighbourDetector.fit(novelty_training, hyperparameters.seed)
        return cls(result.scorer, inverse_temperature, detector, training.novelty_columns)

    def predict(self, vectors: np.ndarray, tissue_mm2: np.ndarray) -> Prediction:
        probabilities = calibrate_scores(self.scorer.compute_scores(vectors), self.inverse_temperature)
        unfamiliar = self.novelty_detector.flag_unfamiliar(vectors[:, self.novelty_columns], tissue_mm2)
        return Prediction(probabilities, unfamiliar)

    def predict_classes(self, vectors: np.ndarray) -> np.ndarray:
        return np.asarray(self.scorer.compute_scores(vectors).argmax(axis=1))

    def to_tree(self) -> Tree:
        detector = self.novelty_detector
        return {
            "scorer": self.scorer.to_tree(),
            "sharpness": self.inverse_temperature,
            "familiarity": {
                "columns": [self.novelty_columns.start, self.novelty_columns.stop],
                "mean": detector.mean,
                "scale": detector.scale,
                "references": detector.references,
                "radii": detector.radii,
                "full_mm2": detector.full_mm2,
            },
        }

    @classmethod
    def from_tree(cls, tree: Tree) -> CalibratedClassifier:
        novelty = tree["familiarity"]
        detector = NeighbourDetector(
            novelty["mean"], novelty["scale"], novelty["references"], novelty["radii"], novelty["full_mm2"]
        )
        scorer = deserialise_scorer(tree["scorer"])
        return cls(scorer, float(tree["sharpness"]), detector, slice(*novelty["columns"]))
