"""Maximise a concave log likelihood, with optional ridge and lasso penalties."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from morphoslide.core.compiled import compile_kernel

MAX_ITERATION_COUNT = 200
MAX_HALVING_COUNT = 30
MAX_SWEEP_COUNT = 1000
# The largest change of a linear predictor in one iteration. Full steps overshoot on a rare category.
MAX_STEP = 5.0
TOLERANCE = 1e-10  # of the Newton decrement, which is twice the remaining gain in log likelihood


class Derivatives(NamedTuple):
    log_likelihood: float
    gradient: np.ndarray
    information: np.ndarray


def maximise_likelihood(
    compute_derivatives: Callable[[np.ndarray], Derivatives],
    values: np.ndarray,
    coefficients: np.ndarray,
    derivatives: Derivatives,
    lasso: float,
    ridge: float,
) -> tuple[np.ndarray, Derivatives, bool]:
    """Run damped proximal Newton steps from `coefficients` of the terms in `values`.

    Return the last coefficients, their derivatives, and whether the steps converged.
    """

    def compute_objective(log_likelihood: float, point: np.ndarray) -> float:
        return float(log_likelihood - lasso * np.abs(point).sum() - ridge * (point @ point) / 2)

    ridge_matrix = ridge * np.eye(len(coefficients))
    for _ in range(MAX_ITERATION_COUNT):
        gradient = derivatives.gradient - ridge * coefficients
        information = derivatives.information + ridge_matrix
        if lasso:
            step = _solve_lasso_step(information, gradient, coefficients, lasso)
        else:
            step = np.linalg.solve(information, gradient)
        if step @ information @ step < TOLERANCE:
            return coefficients, derivatives, True
        step /= max(1, np.abs(values @ step).max() / MAX_STEP)
        objective = compute_objective(derivatives.log_likelihood, coefficients)
        rounding_error = 1e-12 * abs(objective)
        for _ in range(MAX_HALVING_COUNT):
            candidate = compute_derivatives(coefficients + step)
            if (
                objective - rounding_error
                <= compute_objective(candidate.log_likelihood, coefficients + step)
                < np.inf
            ):
                break
            step /= 2
        else:
            break
        coefficients = coefficients + step
        derivatives = candidate
    return coefficients, derivatives, False


@compile_kernel
def _solve_lasso_step(
    information: np.ndarray, gradient: np.ndarray, coefficients: np.ndarray, lasso: float
) -> np.ndarray:
    """Maximise the quadratic model of the likelihood, less the L1 penalty, by coordinate descent."""
    step = np.zeros(len(gradient))
    slopes = gradient.copy()
    for _ in range(MAX_SWEEP_COUNT):
        max_gain = 0.0
        for term in range(len(step)):
            curvature = information[term, term]
            current = coefficients[term] + step[term]
            target = slopes[term] + curvature * current
            updated = np.sign(target) * max(abs(target) - lasso, 0.0) / curvature
            change = updated - current
            if change != 0:
                step[term] = updated - coefficients[term]
                for other in range(len(step)):
                    slopes[other] -= change * information[term, other]
                max_gain = max(max_gain, curvature * change**2)
        if max_gain < TOLERANCE / 100:
            break
    return step
