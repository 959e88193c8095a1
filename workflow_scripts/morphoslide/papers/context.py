"""The classifier of `context`: kernel ridge regression on the classes, tuned inside the training set."""

from dataclasses import replace

import numpy as np

from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.papers.calibrated_classifier import fit_inverse_temperature
from morphoslide.papers.scorers import Kernel, KernelScorer, ScaledScorer
from morphoslide.tissue.training_set import FitResult, TrainingSet

# In units of the mean squared distance between rows. The first makes the kernel almost linear.
KERNEL_WIDTHS = (16, 4, 1)
RIDGES = (1, 0.3, 0.1, 0.03)
MAX_ROW_COUNT = 4000
MAX_TUNING_ROW_COUNT = 1200
# The sparse codes have the total variance of this many other columns, whatever the dictionary's size.
_CODES_WEIGHT = 30


def fit_context(training: TrainingSet, hyperparameters: Hyperparameters) -> FitResult:
    """Fit kernel ridge regression, with the kernel width and ridge of the lowest cross-validated loss."""
    mean = training.vectors.mean(axis=0)
    scale = training.vectors.std(axis=0) + 1e-6
    code_columns = slice(training.code_count)
    scale[code_columns] = np.sqrt(np.mean(scale[code_columns] ** 2) * training.code_count / _CODES_WEIGHT)
    standardised = replace(training, vectors=((training.vectors - mean) / scale).astype(np.float64))
    mean_squared_distance = 2 * float(standardised.vectors.var(axis=0).sum()) or 1

    tuning = standardised.sample_rows(MAX_TUNING_ROW_COUNT, hyperparameters.seed)
    scores = np.empty((len(KERNEL_WIDTHS), len(RIDGES), len(tuning.classes), tuning.classes.max() + 1))
    for fold in np.unique(tuning.folds):
        is_test = tuning.folds == fold
        for index, width in enumerate(KERNEL_WIDTHS):
            scorers = _fit_ridge_path(tuning.select_rows(~is_test), width, mean_squared_distance, RIDGES)
            scores[index][:, is_test] = [scorer.compute_scores(tuning.vectors[is_test]) for scorer in scorers]
    width_index, ridge_index = min(
        np.ndindex(scores.shape[:2]),
        key=lambda indices: fit_inverse_temperature(scores[indices], tuning.classes)[1],
    )

    sample = standardised.sample_rows(MAX_ROW_COUNT, hyperparameters.seed)
    (scorer,) = _fit_ridge_path(
        sample, KERNEL_WIDTHS[width_index], mean_squared_distance, (RIDGES[ridge_index],)
    )
    held_out_scores = scores[width_index, ridge_index]
    return FitResult(ScaledScorer(mean, scale, scorer), lambda: (held_out_scores, tuning.classes))


def _fit_ridge_path(
    training: TrainingSet, width: float, mean_squared_distance: float, ridges: tuple[float, ...]
) -> list[KernelScorer]:
    """Fit a scorer for each of `ridges`, by solving for the dual coefficients a and the bias b.

    With sample weights w: (K + ridge / (width w)) a + b = one-hot classes, and sum a = 0.
    """
    from scipy.linalg import solve

    kernel = Kernel(degree=0, sigma=width * mean_squared_distance)
    gram = kernel(training.vectors, training.vectors)
    sample_weights = training.compute_weights()
    one_hot = np.eye(training.classes.max() + 1)[training.classes]
    targets = np.column_stack([one_hot, np.ones(len(gram))])
    scorers = []
    for ridge in ridges:
        solution = solve(gram + np.diag(ridge / width / sample_weights), targets, assume_a="pos")
        bias = solution[:, :-1].sum(axis=0) / solution[:, -1].sum()
        dual_coefficients = solution[:, :-1] - solution[:, -1:] * bias
        scorers.append(KernelScorer(kernel, training.vectors, dual_coefficients, bias))
    return scorers
