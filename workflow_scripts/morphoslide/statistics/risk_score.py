"""A risk score: an elastic-net Cox model of the indices, with its preprocessing."""

import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from morphoslide.indices.definitions import find_index
from morphoslide.statistics.cox import (
    RiskSets,
    compute_log_likelihoods,
    find_max_penalty,
    fit_cox,
    fit_cox_path,
    get_stratum_codes,
)

FOLD_COUNT = 5
L1_RATIO = 0.2
PENALTY_COUNT = 12
MIN_RELATIVE_PENALTY = 0.02
# Standardised values are clipped to this, so that one outlier cannot dominate a patient's score.
MAX_Z_SCORE = 4.0
_SKEWED_UNITS = ("/mm²", "mm²")


@dataclass(frozen=True)
class IndexScaler:
    """Standardises a table's columns. A missing value is imputed as the mean, which is 0."""

    names: list[str]
    offsets: np.ndarray  # NaN for a column that is used as it is; else it becomes log(value + offset)
    means: np.ndarray
    standard_deviations: np.ndarray

    @classmethod
    def fit(cls, table: pd.DataFrame) -> IndexScaler:
        """Fit the columns of `table` that are not constant, and that most patients have."""
        values = table.to_numpy(float)
        with warnings.catch_warnings(action="ignore"):  # of columns without any value
            is_skewed = [
                bool((match := find_index(name)) and match[0].unit in _SKEWED_UNITS) for name in table
            ]
            # The log offset is 5 % of the column's mean.
            offsets = np.where(is_skewed, np.nanmean(values, axis=0) / 20 + 1e-12, np.nan)
            values = _apply_log_transform(values, offsets)
            means = np.nanmean(values, axis=0)
            standard_deviations = np.nanstd(values, axis=0)
        is_usable = (np.isfinite(values).mean(axis=0) > 0.5) & (
            standard_deviations > 1e-9 * (1 + np.abs(means))
        )
        return cls(
            table.columns[is_usable].tolist(),
            offsets[is_usable],
            means[is_usable],
            standard_deviations[is_usable],
        )

    def transform(self, table: pd.DataFrame) -> np.ndarray:
        values = table.to_numpy(float)[:, [table.columns.get_loc(name) for name in self.names]]
        z_scores = (_apply_log_transform(values, self.offsets) - self.means) / self.standard_deviations
        return np.nan_to_num(z_scores).clip(-MAX_Z_SCORE, MAX_Z_SCORE)


def _apply_log_transform(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(offsets), values, np.log(values + offsets))


class CovariateTerm(NamedTuple):
    column: str
    category: str | None  # None for a numeric column
    # The mean and SD of a numeric column in the training patients, used to detect a change of units. None if
    # unknown.
    mean: float | None = None
    sd: float | None = None
    patient_count: int | None = None  # of a category


@dataclass(frozen=True)
class CovariateEncoder:
    """Encodes clinical columns: numeric ones unchanged, and categorical ones as one-hot."""

    terms: list[CovariateTerm]

    @classmethod
    def fit(cls, table: pd.DataFrame) -> CovariateEncoder:
        terms = []
        for name, column in table.items():
            if pd.api.types.is_numeric_dtype(column):
                terms.append(CovariateTerm(name, None, column.mean(), column.std(ddof=0)))
            else:
                counts = sorted(column.value_counts().items())
                terms += [CovariateTerm(name, level, patient_count=count) for level, count in counts]
        return cls(terms)

    def transform(self, table: pd.DataFrame) -> np.ndarray:
        columns = [
            table[term.column] if term.category is None else table[term.column] == term.category
            for term in self.terms
        ]
        return np.array(columns, float).reshape(len(columns), len(table)).T


@dataclass(frozen=True)
class RiskScore:
    scaling: IndexScaler
    weights: np.ndarray
    threshold: float  # a patient above it is at high risk
    covariates: CovariateEncoder
    covariate_coefficients: np.ndarray  # the covariates' coefficients without the score
    joint_coefficients: np.ndarray  # the covariates' coefficients with the score, then the score's

    @classmethod
    def fit(
        cls,
        indices: pd.DataFrame,
        covariates: pd.DataFrame,
        outcomes: pd.DataFrame,
        rng: np.random.Generator,
    ) -> RiskScore:
        """Fit the score. Cross-validation on these patients gives the penalty and the joint model."""
        scaling = IndexScaler.fit(indices)
        values = scaling.transform(indices)
        time = outcomes["time"].to_numpy(float)
        event = outcomes["event"].to_numpy(bool)
        strata = get_stratum_codes(outcomes)
        risk_sets = RiskSets.from_arrays(time, event, strata)
        # Skip the strongest penalty: it sets every weight to 0, which gives no score.
        relative_penalties = np.geomspace(1, MIN_RELATIVE_PENALTY, PENALTY_COUNT)[1:]
        penalties = find_max_penalty(values, risk_sets, L1_RATIO) * relative_penalties
        held_out_likelihoods = np.zeros(len(penalties))
        held_out_scores = np.empty((len(time), len(penalties)))
        for test_mask in split_folds(event, strata, rng):
            train_mask = ~test_mask
            fold_values = IndexScaler.fit(indices[train_mask]).transform(indices)
            fold_sets = RiskSets.from_arrays(time[train_mask], event[train_mask], strata[train_mask])
            scores = fold_values @ fit_cox_path(fold_values[train_mask], fold_sets, penalties, L1_RATIO)
            # The cross-validated partial likelihood of Verweij and van Houwelingen.
            held_out_likelihoods += compute_log_likelihoods(scores, risk_sets)
            held_out_likelihoods -= compute_log_likelihoods(scores[train_mask], fold_sets)
            held_out_scores[test_mask] = scores[test_mask]
        best_index = int(held_out_likelihoods.argmax())
        weights = fit_cox_path(values, risk_sets, penalties[: best_index + 1], L1_RATIO)[:, -1]
        encoder = CovariateEncoder.fit(covariates)
        terms = encoder.transform(covariates)
        # Training scores are overfitted, so the joint model is fitted on the held-out scores.
        joint_coefficients = _fit_coefficients(
            np.column_stack([terms, held_out_scores[:, best_index]]), risk_sets
        )
        joint_coefficients[-1] = max(joint_coefficients[-1], 0)
        threshold = float(np.median(values @ weights))
        return cls(
            scaling, weights, threshold, encoder, _fit_coefficients(terms, risk_sets), joint_coefficients
        )

    def compute_scores(self, indices: pd.DataFrame) -> np.ndarray:
        return np.asarray(self.scaling.transform(indices) @ self.weights)

    def predict(self, indices: pd.DataFrame, covariates: pd.DataFrame) -> np.ndarray:
        """Return three columns of log hazards: from the score, from the `covariates`, and from both."""
        scores = self.compute_scores(indices)
        terms = self.covariates.transform(covariates)
        joint_scores = np.column_stack([terms, scores]) @ self.joint_coefficients
        return np.column_stack([scores, terms @ self.covariate_coefficients, joint_scores])


def split_folds(event: np.ndarray, strata: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Return a mask of the test patients of each fold, balanced over `strata` and `event`.

    A stratum that fits in one fold is held out whole: divided, it would leave few pairs to compare.
    """
    is_small = np.bincount(strata) <= len(event) / FOLD_COUNT
    is_divided = ~is_small[strata]
    order = np.lexsort((rng.permutation(len(event)), event, strata))
    order = order[is_divided[order]]
    fold_indices = np.full(len(event), -1)
    fold_indices[order] = np.arange(len(order)) % FOLD_COUNT
    for stratum in rng.permutation(np.flatnonzero(is_small)):
        fold_sizes = np.bincount(fold_indices[fold_indices >= 0], minlength=FOLD_COUNT)
        fold_indices[strata == stratum] = fold_sizes.argmin()
    return [fold_indices == fold for fold in range(FOLD_COUNT)]


def _fit_coefficients(terms: np.ndarray, risk_sets: RiskSets) -> np.ndarray:
    """Fit a Cox model with a weak ridge (1, on standardised `terms`), so rare categories stay finite."""
    deviations = np.where(np.ptp(terms, axis=0) > 0, terms.std(axis=0), np.inf)
    standardised = (terms - terms.mean(axis=0)) / deviations
    return np.asarray(fit_cox(standardised, risk_sets, ridge=1).coefficients / deviations)
