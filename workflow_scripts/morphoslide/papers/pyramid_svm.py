"""The papers' linear SVM: LIBLINEAR, one-vs-rest, with C cross-validated inside the training set."""

from functools import partial

import numpy as np

from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.papers.calibrated_classifier import fit_inverse_temperature
from morphoslide.papers.scorers import CHI2_SPACING, LinearScorer, apply_chi2_map
from morphoslide.tissue.training_set import FitResult, TrainingSet

COSTS = (0.1, 1, 10, 100, 1000)
MAX_ROW_COUNT = 2400


def fit_linear(
    vectors: np.ndarray, classes: np.ndarray, weights: np.ndarray, **options: float
) -> LinearScorer:
    from sklearn.svm import LinearSVC

    svm = LinearSVC(dual=False, **options).fit(vectors, classes, weights)
    signs = np.array([-1, 1]) if len(svm.classes_) == 2 else np.ones(1)
    return LinearScorer(svm.coef_ * signs[:, None], svm.intercept_ * signs)


def fit_pyramid_svm(
    training: TrainingSet, hyperparameters: Hyperparameters, *, chi2: bool = False
) -> FitResult:
    """Fit a linear SVM to spatial pyramids. With `chi2`, apply the chi-squared feature map first."""
    from scipy.linalg import cholesky, solve_triangular

    training = training.sample_rows(MAX_ROW_COUNT, hyperparameters.seed)
    vectors = apply_chi2_map(training.vectors) if chi2 else training.vectors
    centre = vectors.mean(axis=0)
    vectors = vectors - centre
    # Pyramids have far more columns than rows. The Cholesky factor of their Gram matrix has the same dot
    # products, and so the same SVM, with no more columns than rows.
    gram = (vectors @ vectors.T).astype(np.float64)
    factor = cholesky(gram + np.eye(len(gram)) * (1e-4 * gram.diagonal().mean() + 1e-12), lower=True)

    def fit_rows(rows: np.ndarray | slice, cost: float) -> LinearScorer:
        subset = training.select_rows(rows)
        return fit_linear(factor[rows], subset.classes, subset.compute_weights(), C=cost, tol=1e-3)

    scores = {cost: training.predict_out_of_fold(partial(fit_rows, cost=cost), factor) for cost in COSTS}
    best_cost = min(COSTS, key=lambda cost: fit_inverse_temperature(scores[cost], training.classes)[1])
    factor_scorer = fit_rows(slice(None), best_cost)
    dual_coefficients = solve_triangular(factor, factor_scorer.weights.T, lower=True, trans="T").T
    weights = dual_coefficients.astype(np.float32) @ vectors
    scorer = LinearScorer(weights, factor_scorer.bias - weights @ centre, CHI2_SPACING if chi2 else 0.0)
    return FitResult(scorer, lambda: (scores[best_cost], training.classes))
