"""Logistic regression conditional on each stratum's event count.

An intercept for each stratum would inflate the coefficients, and their significance, where strata are small.
"""

import numpy as np

from morphoslide.core.compiled import compile_kernel
from morphoslide.statistics.newton import Derivatives, maximise_likelihood


def fit_conditional_logistic(
    terms: np.ndarray, event: np.ndarray, strata: np.ndarray, ridge: float
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the coefficients of `terms` and their covariance, or None if the fit does not converge."""
    stratum_data = []
    for stratum in np.unique(strata):
        values = np.ascontiguousarray(terms[strata == stratum], float)
        is_event = event[strata == stratum].astype(bool)
        # The likelihood is symmetric, and cheaper to compute for the rarer outcome.
        stratum_data.append((values, is_event) if is_event.mean() <= 0.5 else (-values, ~is_event))

    def compute_derivatives(coefficients: np.ndarray) -> Derivatives:
        log_likelihood = 0.0
        gradient = np.zeros(len(coefficients))
        information = np.zeros((len(coefficients), len(coefficients)))
        for values, is_event in stratum_data:
            scores = values @ coefficients
            log_total, mean, covariance = _sum_subsets(values, scores, int(is_event.sum()))
            log_likelihood += scores[is_event].sum() - log_total
            gradient += values[is_event].sum(axis=0) - mean
            information += covariance
        return Derivatives(log_likelihood, gradient, information)

    start = np.zeros(terms.shape[1])
    coefficients, derivatives, has_converged = maximise_likelihood(
        compute_derivatives, terms, start, compute_derivatives(start), 0.0, ridge
    )
    if not has_converged:
        return None
    return coefficients, np.linalg.inv(derivatives.information + ridge * np.eye(len(start)))


@compile_kernel
def _sum_subsets(values: np.ndarray, scores: np.ndarray, size: int) -> tuple[float, np.ndarray, np.ndarray]:
    """Weight each subset of `size` rows by the exponential of its summed `scores`.

    Return the log of the total weight, and the mean and covariance of the subsets' summed `values`.
    """
    row_count, term_count = values.shape
    log_totals = np.full(size + 1, -np.inf)  # by the subset's size, among the rows so far
    log_totals[0] = 0
    means = np.zeros((size + 1, term_count))
    covariances = np.zeros((size + 1, term_count, term_count))
    shift = np.empty(term_count)
    for row in range(row_count):
        for count in range(min(row + 1, size), max(0, size - (row_count - row)), -1):
            log_including = log_totals[count - 1] + scores[row]
            log_totals[count] = np.logaddexp(log_totals[count], log_including)
            weight = np.exp(log_including - log_totals[count])
            for term in range(term_count):
                shift[term] = means[count - 1, term] + values[row, term] - means[count, term]
                means[count, term] += weight * shift[term]
            for term in range(term_count):
                for other in range(term_count):
                    covariances[count, term, other] += weight * (
                        covariances[count - 1, term, other]
                        - covariances[count, term, other]
                        + (1 - weight) * shift[term] * shift[other]
                    )
    return log_totals[size], means[size], covariances[size]
