"""Stratified Cox regression with Efron's method for ties, unpenalised or with an elastic net."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from scipy import stats

from morphoslide.core.compiled import compile_kernel
from morphoslide.statistics.newton import TOLERANCE, Derivatives, maximise_likelihood


def get_stratum_codes(outcomes: pd.DataFrame) -> np.ndarray:
    """Return a code from 0 for each row's `stratum`, or all zeros if there is no such column."""
    return pd.factorize(outcomes["stratum"])[0] if "stratum" in outcomes else np.zeros(len(outcomes), int)


@dataclass(frozen=True)
class RiskSets:
    """Patients sorted by stratum, then by descending time, with the censored first among equal times."""

    order: np.ndarray  # the input's row for each sorted row
    event: np.ndarray  # sorted
    tie_bounds: np.ndarray  # the first sorted row of each run of equal times, then the row count
    stratum_bounds: np.ndarray  # the first run of each stratum, then the run count

    @classmethod
    def from_arrays(cls, time: np.ndarray, event: np.ndarray, strata: np.ndarray) -> RiskSets:
        order = np.lexsort((event, -time, strata))
        starts_stratum = np.diff(strata[order], prepend=np.nan) != 0
        starts_tie = starts_stratum | (np.diff(time[order], prepend=np.nan) != 0)
        tie_bounds = np.flatnonzero(np.append(starts_tie, True))
        stratum_bounds = np.flatnonzero(np.append(starts_stratum[starts_tie], True))
        return cls(order, event[order].astype(bool), tie_bounds, stratum_bounds)

    @classmethod
    def from_outcomes(cls, outcomes: pd.DataFrame) -> RiskSets:
        """Build the risk sets of `outcomes`, which has `time`, `event` and optionally `stratum`."""
        return cls.from_arrays(
            outcomes["time"].to_numpy(float), outcomes["event"].to_numpy(bool), get_stratum_codes(outcomes)
        )


@dataclass(frozen=True)
class CoxFit:
    coefficients: np.ndarray
    covariance: np.ndarray
    # One row per event, in the risk sets' order. For tied events, only the sum of the rows is exact.
    schoenfeld_residuals: np.ndarray
    has_converged: bool


def fit_cox(terms: np.ndarray, risk_sets: RiskSets, ridge: float) -> CoxFit:
    """Maximise the log partial likelihood, less `ridge` / 2 times the squared coefficients."""
    values = np.ascontiguousarray(terms[risk_sets.order], float)
    start = np.zeros(values.shape[1])
    compute_derivatives = partial(_differentiate_likelihood, values, risk_sets)
    coefficients, derivatives, has_converged = maximise_likelihood(
        compute_derivatives, values, start, compute_derivatives(start), 0.0, ridge
    )
    covariance = np.linalg.inv(derivatives.information + ridge * np.eye(len(start)))
    _, _, means = _sum_risk_sets(
        values, values @ coefficients, risk_sets.event, risk_sets.tie_bounds, risk_sets.stratum_bounds
    )
    return CoxFit(coefficients, covariance, values[risk_sets.event] - means, has_converged)


def compute_proportional_hazards_p(fit: CoxFit, event_times: np.ndarray) -> np.ndarray:
    """Test each term's scaled Schoenfeld residuals for a trend in `event_times` (Grambsch and Therneau)."""
    centred = event_times - event_times.mean()
    if not np.ptp(centred):
        return np.full(len(fit.coefficients), np.nan)
    trends = centred @ fit.schoenfeld_residuals @ fit.covariance
    statistics = len(centred) * trends**2 / (np.diag(fit.covariance) * (centred @ centred))
    return np.asarray(stats.chi2.sf(statistics, 1))


def find_max_penalty(terms: np.ndarray, risk_sets: RiskSets, l1_ratio: float) -> float:
    """Return the weakest penalty of `fit_cox_path` at which every coefficient is zero."""
    values = np.ascontiguousarray(terms[risk_sets.order], float)
    gradient = _differentiate_likelihood(values, risk_sets, np.zeros(values.shape[1])).gradient
    return float(np.abs(gradient).max(initial=TOLERANCE) / (len(values) * l1_ratio))


def fit_cox_path(
    terms: np.ndarray, risk_sets: RiskSets, penalties: np.ndarray, l1_ratio: float
) -> np.ndarray:
    """Return a column of elastic-net coefficients for each of the descending `penalties`.

    A penalty is per patient: it is multiplied by the number of rows in `terms`.
    """
    values = np.ascontiguousarray(terms[risk_sets.order], float)
    coefficients = np.zeros(values.shape[1])
    compute_derivatives = partial(_differentiate_likelihood, values, risk_sets)
    derivatives = compute_derivatives(coefficients)
    path = []
    for penalty in penalties * len(values):
        coefficients, derivatives, _ = maximise_likelihood(
            compute_derivatives,
            values,
            coefficients,
            derivatives,
            penalty * l1_ratio,
            penalty * (1 - l1_ratio),
        )
        path.append(coefficients)
    return np.column_stack(path)


def compute_log_likelihoods(scores: np.ndarray, risk_sets: RiskSets) -> np.ndarray:
    """Return the log partial likelihood of each column of log hazards in `scores`."""
    no_terms = np.empty((len(scores), 0))
    layout = (risk_sets.event, risk_sets.tie_bounds, risk_sets.stratum_bounds)
    return np.array([_sum_risk_sets(no_terms, column[risk_sets.order], *layout)[0] for column in scores.T])


def _differentiate_likelihood(
    values: np.ndarray, risk_sets: RiskSets, coefficients: np.ndarray
) -> Derivatives:
    log_likelihood, expected, means = _sum_risk_sets(
        values, values @ coefficients, risk_sets.event, risk_sets.tie_bounds, risk_sets.stratum_bounds
    )
    information = (values.T * expected) @ values - means.T @ means
    return Derivatives(log_likelihood, (risk_sets.event - expected) @ values, information)


@compile_kernel
def _sum_risk_sets(
    values: np.ndarray,
    scores: np.ndarray,
    event: np.ndarray,
    tie_bounds: np.ndarray,
    stratum_bounds: np.ndarray,
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the log likelihood, each row's expected event count, and each event's risk-set means."""
    row_count, term_count = values.shape
    expected = np.empty(row_count)
    means = np.empty((row_count, term_count))
    hazards = np.zeros(len(tie_bounds))
    tie_discounts = np.zeros(len(tie_bounds))
    log_likelihood = 0.0
    event_index = 0
    for stratum in range(len(stratum_bounds) - 1):
        first_tie = stratum_bounds[stratum]
        end_tie = stratum_bounds[stratum + 1]
        max_score = -np.inf
        for row in range(tie_bounds[first_tie], tie_bounds[end_tie]):
            max_score = max(max_score, scores[row])
        risk_sum = 0.0
        moments = np.zeros(term_count)
        tied_moments = np.zeros(term_count)
        for tie in range(first_tie, end_tie):
            tied_risk_sum = 0.0
            tied_count = 0
            for term in range(term_count):
                tied_moments[term] = 0
            for row in range(tie_bounds[tie], tie_bounds[tie + 1]):
                risk = np.exp(scores[row] - max_score)
                expected[row] = risk
                risk_sum += risk
                for term in range(term_count):
                    moments[term] += risk * values[row, term]
                if event[row]:
                    log_likelihood += scores[row] - max_score
                    tied_risk_sum += risk
                    tied_count += 1
                    for term in range(term_count):
                        tied_moments[term] += risk * values[row, term]
            for rank in range(tied_count):
                fraction = rank / tied_count
                denominator = risk_sum - fraction * tied_risk_sum
                log_likelihood -= np.log(denominator)
                hazards[tie] += 1 / denominator
                tie_discounts[tie] += fraction / denominator
                for term in range(term_count):
                    means[event_index, term] = (moments[term] - fraction * tied_moments[term]) / denominator
                event_index += 1
        cumulative_hazard = 0.0
        for tie in range(end_tie - 1, first_tie - 1, -1):
            cumulative_hazard += hazards[tie]
            for row in range(tie_bounds[tie], tie_bounds[tie + 1]):
                expected[row] *= cumulative_hazard - (tie_discounts[tie] if event[row] else 0.0)
    return log_likelihood, expected, means[:event_index]
