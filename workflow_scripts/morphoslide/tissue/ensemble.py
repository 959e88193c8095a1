"""The classifier of the `fine` method: the mean of a small perceptron and a linear discriminant.

The perceptron fits classes that have several appearances, and the discriminant is robust with few patients.
Vectors are float32 (patches, scales, channels), as their `Extractor` describes them.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.core.numerics import compute_softmax
from morphoslide.core.splits import assign_tuning_folds, sample_stratified
from morphoslide.extraction.caches import FINE_EXTRACTOR
from morphoslide.extraction.extractors import Extractor
from morphoslide.tissue.classifier import Prediction, Tree
from morphoslide.tissue.training_set import TrainingSet

MAX_ROW_COUNT = 12_000
HIDDEN_UNIT_COUNT = 48
STEP_COUNT = 300
WARM_UP_STEP_COUNT = 20
BATCH_SIZE = 128
LEARNING_RATE = 0.01
WEIGHT_DECAY = 0.1
INPUT_NOISE = 0.4  # the standard deviation of the noise added to the perceptron's standardised inputs
DISCRIMINANT_RIDGE = 0.05
DISCRIMINANT_INVERSE_TEMPERATURE = 0.6
DISCRIMINANT_ROW_COUNT = 6000
# This fraction of each batch is mixed with other rows (mixup), to simulate a nearby tissue border.
MIXUP_FRACTION = 0.15
# Novelty is measured on the 60 um neighbourhood, which is stable, yet small enough to locate a small lesion.
NOVELTY_SCALE_INDEX = 2
NOVELTY_RIDGE = 0.02
# The familiar radius is the larger of two products: a quantile of the held-out patches' Mahalanobis
# distances, times the corresponding factor.
RADIUS_QUANTILES = (0.5, 0.98)
RADIUS_FACTORS = (2.6, 1.1)
# A few patients may be alike by chance, so the radius grows by this fraction divided by their number.
RADIUS_INFLATION = 0.5
# The factor on the radius if no class is annotated on two patients, so that only patches of the same slides
# can be held out. Other patients' patches lay at 1.1 to 3.8 times the radius without this factor, and wrong
# stains mostly at 5 to 9 times.
SINGLE_PATIENT_RADIUS_FACTOR = 4.5
# This floor in the softmax avoids subnormal numbers, which are very slow.
_MIN_LOG_RATIO = -30


class EnsembleScorer(NamedTuple):
    """The perceptron and the discriminant, with the standardisation folded into their weights."""

    # (scales * channels, hidden units + 2 * classes): to the hidden units, the perceptron's skip connection,
    # and the discriminant.
    input_weights: np.ndarray
    input_biases: np.ndarray
    output_weights: np.ndarray  # (hidden units, classes)

    def predict_probabilities(self, vectors: np.ndarray) -> np.ndarray:
        inputs = vectors.reshape(len(vectors), len(self.input_weights))
        outputs = inputs @ self.input_weights + self.input_biases
        hidden, skip_logits, discriminant_logits = np.split(
            outputs, np.cumsum(self.output_weights.shape), axis=1
        )
        perceptron_logits = np.maximum(hidden, 0) @ self.output_weights + skip_logits
        perceptron = compute_softmax(perceptron_logits, min_log_ratio=_MIN_LOG_RATIO)
        discriminant = compute_softmax(discriminant_logits, min_log_ratio=_MIN_LOG_RATIO)
        return np.asarray((perceptron + discriminant) / 2)


class MahalanobisDetector(NamedTuple):
    """One ellipsoid around all classes. It is convex, so a mixture of familiar patches is familiar."""

    centre: np.ndarray
    whitening: np.ndarray

    @classmethod
    def fit(
        cls,
        vectors: np.ndarray,
        classes: np.ndarray,
        weights: np.ndarray,
        extractor: Extractor = FINE_EXTRACTOR,
    ) -> MahalanobisDetector:
        gains = _compute_gains(vectors, extractor.novelty_weights, 1)
        probabilities = _compute_sampling_probabilities(classes, weights)
        features = _select_scale(vectors, NOVELTY_SCALE_INDEX)
        centre = (probabilities @ features).astype(np.float32)
        weighted = (features - centre) * gains * np.sqrt(probabilities, dtype=np.float32)[:, None]
        variances, axes = np.linalg.eigh(weighted.T @ weighted)
        whitening = axes / np.sqrt(variances + NOVELTY_RIDGE) * gains[:, None]
        return cls(centre, whitening.astype(np.float32))

    def compute_distances(self, vectors: np.ndarray) -> np.ndarray:
        whitened = (_select_scale(vectors, NOVELTY_SCALE_INDEX) - self.centre) @ self.whitening
        return np.asarray(np.sqrt(np.einsum("ij,ij->i", whitened, whitened)))


@dataclass(frozen=True)
class EnsembleClassifier:
    scorer: EnsembleScorer
    inverse_temperature: float
    novelty_detector: MahalanobisDetector
    radius: float  # the largest familiar distance
    # (fitted classes, classes): 1 where the first is now part of the second. None if no class was renamed.
    merge_matrix: np.ndarray | None = None

    KIND: ClassVar[str] = "fine"

    @classmethod
    def fit(
        cls, training: TrainingSet, hyperparameters: Hyperparameters, *, calibrate: bool, **options: Any
    ) -> EnsembleClassifier:
        """Fit on `training`. It always calibrates, since the novelty radius needs the same held-out folds."""
        assert training.groups is not None
        assert training.extractor
        return fit_ensemble(
            training.vectors,
            training.classes,
            training.tissue_mm2,
            training.groups,
            hyperparameters.seed,
            training.extractor,
        )

    def predict(self, vectors: np.ndarray, tissue_mm2: np.ndarray | None = None) -> Prediction:
        """Classify `vectors`. `tissue_mm2` is ignored, since neighbourhood means stabilise a small patch."""
        distances = self.novelty_detector.compute_distances(vectors)
        return Prediction(self._predict_probabilities(vectors), distances > self.radius)

    def predict_classes(self, vectors: np.ndarray) -> np.ndarray:
        return np.asarray(self._predict_probabilities(vectors).argmax(axis=1))

    def _predict_probabilities(self, vectors: np.ndarray) -> np.ndarray:
        probabilities = _apply_temperature(
            self.scorer.predict_probabilities(vectors), self.inverse_temperature
        )
        return probabilities if self.merge_matrix is None else probabilities @ self.merge_matrix

    def merge_classes(self, matrix: np.ndarray) -> EnsembleClassifier:
        return replace(self, merge_matrix=matrix if self.merge_matrix is None else self.merge_matrix @ matrix)

    def to_tree(self) -> Tree:
        return {
            "first": self.scorer.input_weights,
            "offsets": self.scorer.input_biases,
            "second": self.scorer.output_weights,
            "sharpness": self.inverse_temperature,
            "centre": self.novelty_detector.centre,
            "whitening": self.novelty_detector.whitening,
            "radius": self.radius,
            "joins": self.merge_matrix,
        }

    @classmethod
    def from_tree(cls, tree: Tree) -> EnsembleClassifier:
        return cls(
            scorer=EnsembleScorer(tree["first"], tree["offsets"], tree["second"]),
            inverse_temperature=float(tree["sharpness"]),
            novelty_detector=MahalanobisDetector(tree["centre"], tree["whitening"]),
            radius=float(tree["radius"]),
            merge_matrix=tree.get("joins"),
        )


def fit_ensemble(
    vectors: np.ndarray,
    classes: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray,
    seed: int = 0,
    extractor: Extractor = FINE_EXTRACTOR,
) -> EnsembleClassifier:
    """Fit and calibrate the ensemble, and its novelty detector, on folds that hold out whole `groups`.

    `classes` are indices from 0, each of which occurs. A patch with two classes is given once for each.
    `weights` are the positive areas that the rows represent, and `groups` are the rows' patients.
    """
    sample, weights = sample_stratified(classes, weights, MAX_ROW_COUNT, seed)
    vectors = vectors[sample]
    classes = classes[sample]
    groups = groups[sample]
    folds = assign_tuning_folds(classes, groups, seed)
    rng = np.random.default_rng(seed)
    class_count = int(classes.max()) + 1
    inverse_temperatures = []
    distances = np.empty(len(vectors))
    for fold in np.unique(folds):
        test_mask = folds == fold
        training = (vectors[~test_mask], classes[~test_mask], weights[~test_mask])
        distances[test_mask] = MahalanobisDetector.fit(*training, extractor).compute_distances(
            vectors[test_mask]
        )
        probabilities = _fit_scorer(*training, class_count, rng, extractor).predict_probabilities(
            vectors[test_mask]
        )
        inverse_temperatures.append(
            _fit_inverse_temperature(probabilities, classes[test_mask], weights[test_mask])
        )
    return EnsembleClassifier(
        scorer=_fit_scorer(vectors, classes, weights, class_count, rng, extractor),
        # The median keeps one atypical patient from making every map uncertain.
        inverse_temperature=float(np.median(inverse_temperatures)),
        novelty_detector=MahalanobisDetector.fit(vectors, classes, weights, extractor),
        radius=_fit_radius(distances, classes, weights, groups),
    )


def _fit_radius(distances: np.ndarray, classes: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> float:
    """Return the novelty threshold from held-out `distances`, of the classes that several `groups` have."""
    group_counts = np.array([len(set(groups[classes == index])) for index in range(classes.max() + 1)])
    is_shared = group_counts[classes] > 1
    probabilities = _compute_sampling_probabilities(classes, weights)
    inflation = SINGLE_PATIENT_RADIUS_FACTOR
    if is_shared.any():
        probabilities = probabilities * is_shared
        inflation = 1 + RADIUS_INFLATION / len(set(groups))
    quantiles = np.quantile(distances, RADIUS_QUANTILES, weights=probabilities, method="inverted_cdf")
    return float(inflation * (quantiles * RADIUS_FACTORS).max())


def _compute_sampling_probabilities(classes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each row's probability, such that a class's total is proportional to the root of its area.

    Equal totals over-predict a rare class. Totals by area depend on how much of each was annotated.
    """
    probabilities = weights / np.sqrt(np.bincount(classes, weights)[classes])
    return np.asarray(probabilities / probabilities.sum())


def compute_feature_scales(vectors: np.ndarray, floor: float) -> np.ndarray:
    """Return each channel's standard deviation at 20 um, plus `floor` times the mean over the channels.

    One divisor serves all scales, so that wide means, which vary less, are not amplified. `floor` does the
    same for a nearly constant channel.
    """
    deviations = _select_scale(vectors, 1).std(axis=0)
    return np.asarray(deviations + floor * deviations.mean() + 1e-3)


def _select_scale(vectors: np.ndarray, index: int) -> np.ndarray:
    """Return the channels at scale `index`, or at the widest scale of an extractor with fewer."""
    return vectors[:, min(index, vectors.shape[1] - 1)]


def _compute_gains(vectors: np.ndarray, feature_weights: np.ndarray | None, floor: float) -> np.ndarray:
    if feature_weights is None:
        feature_weights = np.ones(vectors.shape[-1])
    return (feature_weights / compute_feature_scales(vectors, floor)).astype(np.float32)


def _fit_scorer(
    vectors: np.ndarray,
    classes: np.ndarray,
    weights: np.ndarray,
    class_count: int,
    rng: np.random.Generator,
    extractor: Extractor,
) -> EnsembleScorer:
    mean = vectors.mean(axis=0)
    gains = np.broadcast_to(_compute_gains(vectors, extractor.feature_weights, 0.1), mean.shape)
    probabilities = _compute_sampling_probabilities(classes, weights)
    targets = np.eye(class_count, dtype=np.float32)[classes]
    sigmas = np.zeros(1) if extractor.scale_sigmas is None else np.asarray(extractor.scale_sigmas)
    sampler = MixupBatchSampler((vectors - mean) * gains, targets, probabilities, sigmas, rng)
    input_weights, input_biases, output_weights = _fit_perceptron(sampler, rng)
    slopes, intercepts = _fit_discriminant(*sampler.sample_batch(DISCRIMINANT_ROW_COUNT))
    log_priors = np.log(np.bincount(classes, probabilities, class_count) + 1e-9)
    slopes = DISCRIMINANT_INVERSE_TEMPERATURE * slopes
    intercepts = DISCRIMINANT_INVERSE_TEMPERATURE * intercepts + log_priors
    input_weights = np.hstack([input_weights, slopes]) * gains.reshape(-1, 1)
    input_biases = np.append(input_biases, intercepts) - mean.ravel() @ input_weights
    return EnsembleScorer(input_weights.astype(np.float32), input_biases.astype(np.float32), output_weights)


class MixupBatchSampler:
    """Samples standardised `vectors` and their one-hot `targets` by `probabilities`, with mixup.

    Annotations lie well inside a class, so borders and small foci are simulated: a patch's neighbourhoods
    are mixed with another patch's, the wider ones more. The target mostly follows the patch itself.
    """

    def __init__(
        self,
        vectors: np.ndarray,
        targets: np.ndarray,
        probabilities: np.ndarray,
        sigmas: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self._sigmas = sigmas
        self.vectors = vectors
        self.targets = targets
        self._cumulative_probabilities = np.cumsum(probabilities)[:-1]
        self._rng = rng

    def sample_batch(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return `size` flattened vectors and their soft targets."""
        mixed_count = round(MIXUP_FRACTION * size)
        indices = np.searchsorted(self._cumulative_probabilities, self._rng.random(size + mixed_count))
        rows, partner_rows = np.split(indices, [size])
        vectors = self.vectors[rows]
        targets = self.targets[rows]
        border_distances = self._rng.exponential(1.5, (mixed_count, 1))  # in patches
        # The largest fraction of the widest neighbourhood that may lie beyond the border.
        widest_fractions = self._rng.uniform(0.5, 1, mixed_count)
        max_fractions = np.linspace(0.5, widest_fractions, vectors.shape[1]).T
        fractions = (max_fractions * np.exp(-border_distances / np.maximum(self._sigmas, 0.3))).astype(
            np.float32
        )
        vectors[:mixed_count] += fractions[..., None] * (self.vectors[partner_rows] - vectors[:mixed_count])
        targets[:mixed_count] += fractions[:, :1] * (self.targets[partner_rows] - targets[:mixed_count])
        return vectors.reshape(size, -1), targets


def _fit_perceptron(sampler: MixupBatchSampler, rng: np.random.Generator) -> list[np.ndarray]:
    """Minimise the cross-entropy with AdamW, and return the input weights and biases and the output weights.

    The first `HIDDEN_UNIT_COUNT` outputs of the input layer pass through a ReLU and the output layer. The
    rest are a skip connection to the logits.
    """
    input_count = sampler.vectors[0].size
    class_count = sampler.targets.shape[1]
    input_weights = np.zeros((input_count, HIDDEN_UNIT_COUNT + class_count), np.float32)
    input_weights[:, :HIDDEN_UNIT_COUNT] = rng.normal(
        0, 0.5 / np.sqrt(input_count), (input_count, HIDDEN_UNIT_COUNT)
    )
    input_biases = np.zeros(HIDDEN_UNIT_COUNT + class_count, np.float32)
    output_weights = rng.normal(0, 0.1, (HIDDEN_UNIT_COUNT, class_count)).astype(np.float32)
    parameters = [input_weights, input_biases, output_weights]
    rate_factors = (0.3, 1, 1)
    moments = [(np.zeros_like(parameter), np.zeros_like(parameter)) for parameter in parameters]
    noise = INPUT_NOISE * rng.standard_normal((8 * BATCH_SIZE, input_count), np.float32)
    for step in range(STEP_COUNT):
        inputs, targets = sampler.sample_batch(BATCH_SIZE)
        inputs += noise[rng.integers(len(noise), size=BATCH_SIZE)]
        outputs = inputs @ input_weights + input_biases
        hidden = np.maximum(outputs[:, :HIDDEN_UNIT_COUNT], 0)
        logits = hidden @ output_weights + outputs[:, HIDDEN_UNIT_COUNT:]
        logit_gradients = (compute_softmax(logits, min_log_ratio=_MIN_LOG_RATIO) - targets) / BATCH_SIZE
        output_gradients = np.hstack([logit_gradients @ output_weights.T * (hidden > 0), logit_gradients])
        gradients = (inputs.T @ output_gradients, output_gradients.sum(axis=0), hidden.T @ logit_gradients)
        rate = LEARNING_RATE * min((step + 1) / WARM_UP_STEP_COUNT, 1 - step / STEP_COUNT)
        for parameter, (first_moment, second_moment), gradient, rate_factor in zip(
            parameters, moments, gradients, rate_factors, strict=True
        ):
            first_moment += 0.1 * (gradient - first_moment)
            second_moment += max(0.01, 1 / (step + 1)) * (gradient**2 - second_moment)
            update = first_moment / (np.sqrt(second_moment) + 1e-8) + WEIGHT_DECAY * parameter
            parameter -= rate * rate_factor * update
    return parameters


def _fit_discriminant(inputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the slopes and intercepts of a linear discriminant with equal priors and a ridge."""
    class_sizes = targets.sum(axis=0)[:, None] + np.float32(1e-6)
    class_means = targets.T @ inputs / class_sizes
    covariance = (inputs.T @ inputs - class_means.T @ (class_sizes * class_means)) / len(inputs)
    slopes = np.linalg.solve(covariance + DISCRIMINANT_RIDGE * np.eye(len(covariance)), class_means.T)
    return slopes, -(class_means * slopes.T).sum(axis=1) / 2


def _fit_inverse_temperature(probabilities: np.ndarray, classes: np.ndarray, weights: np.ndarray) -> float:
    """Return the exponent that minimises the weighted log loss of held-out `probabilities`."""
    candidates = np.geomspace(0.25, 2, 25)
    rows = np.arange(len(probabilities))
    losses = [
        -weights @ np.log(_apply_temperature(probabilities, candidate)[rows, classes] + 1e-3)
        for candidate in candidates
    ]
    return float(candidates[np.argmin(losses)])


def _apply_temperature(probabilities: np.ndarray, inverse_temperature: float) -> np.ndarray:
    powers = probabilities ** np.float32(inverse_temperature)
    return np.asarray(powers / powers.sum(axis=1, keepdims=True))
