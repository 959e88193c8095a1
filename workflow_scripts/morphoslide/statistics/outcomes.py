"""One Cox or logistic model for each index, alone and adjusted."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import optimize, sparse, stats
from statsmodels.genmod.families import Binomial
from statsmodels.genmod.generalized_linear_model import GLM

from morphoslide.indices.definitions import find_index
from morphoslide.statistics.concordance import RankedScores
from morphoslide.statistics.conditional_logistic import fit_conditional_logistic
from morphoslide.statistics.cox import RiskSets, compute_proportional_hazards_p, fit_cox, get_stratum_codes
from morphoslide.statistics.curves import Z_95, estimate_survival

# A fit with fewer events per term gets the note "Few events".
MIN_EVENTS_PER_TERM = 10
# A standard error above this, per SD of the index, marks a fit that has diverged.
MAX_STANDARD_ERROR = 20
# A fit is checked for separation only if it diverges or a term's standard error reaches this. Separation
# gives a far larger one.
SEPARATION_STANDARD_ERROR = 1
# The ridge penalty per patient. It keeps a rare category's coefficient finite, and is too small to affect the
# index's coefficient.
RIDGE = 1e-8
SEPARATED = "No finite estimate: the model's terms predict the outcomes perfectly."
NOT_CONVERGED = "No finite estimate: the fit did not converge."


@dataclass(frozen=True)
class RegressionFit:
    """The estimate of a model's first term, and the model's diagnostics."""

    coefficient: float
    standard_error: float
    max_standard_error: float  # of any term
    diagnostics: dict[str, float]


@dataclass(frozen=True)
class Regression:
    ratio: str  # the name of exp(coefficient)
    diagnostics: tuple[str, ...]
    fit: Callable[
        [pd.DataFrame, pd.DataFrame], RegressionFit | None
    ]  # of terms and outcomes; None if it diverges
    count_events: Callable[[pd.Series], int]  # the effective event count, which limits the precision

    @property
    def columns(self) -> list[str]:
        estimate = [self.ratio, "ci_low", "ci_high", "p", "q"]
        return ["index", "adjusted", *estimate, "n", "events", *self.diagnostics, "per", "note"]


def compute_index_steps(indices: pd.DataFrame) -> pd.Series:
    """Return the increment that each ratio refers to: 0.1 for a fraction, else one standard deviation."""
    is_fraction = [bool((match := find_index(name)) and match[0].unit == "%") for name in indices]
    return indices.std().mask(np.array(is_fraction, bool), 0.1)


def fit_index_models(
    regression: Regression,
    indices: pd.DataFrame,
    outcomes: pd.DataFrame,
    covariates: pd.DataFrame,
    steps: pd.Series,
    untested: Mapping[str, str] | None = None,
) -> pd.DataFrame:
    """Fit `regression` for each of `indices`, alone and adjusted for `covariates`, and return a row per fit.

    The three tables have the same patients. `outcomes` has `event` and, for a stratified model, `stratum`, in
    which case the unstratified estimate is returned too. An index in `untested` gets that note and no
    estimate.
    Class fractions sum to one, so no model contains two indices. Intervals and p are Wald's; q is left empty.
    """
    adjustments = {False: covariates[[]]} | ({True: covariates} if len(covariates.columns) else {})
    unstratified_columns = [regression.ratio, "ci_low", "ci_high", "p"] if "stratum" in outcomes else []
    rows = []
    for name, index in indices.items():
        for adjusted, adjustment_covariates in adjustments.items():
            row = {"index": name, "adjusted": adjusted, "per": steps[name]}
            if untested and name in untested:
                row["note"] = untested[name]
            else:
                row |= _estimate_ratio(regression, index, outcomes, adjustment_covariates, steps[name])
                if unstratified_columns:
                    pooled = _estimate_ratio(
                        regression,
                        index,
                        outcomes.drop(columns="stratum"),
                        adjustment_covariates,
                        steps[name],
                    )
                    row |= {
                        f"unstratified_{column}": pooled.get(column, np.nan)
                        for column in unstratified_columns
                    }
            rows.append(row)
    return pd.DataFrame(
        rows, columns=[*regression.columns, *(f"unstratified_{name}" for name in unstratified_columns)]
    )


def fit_covariate_model(
    regression: Regression, outcomes: pd.DataFrame, covariates: pd.DataFrame
) -> pd.DataFrame:
    """Fit `regression` of `outcomes` on all `covariates`, and return one row per coefficient.

    The ratio is per unit for a numeric covariate, and relative to the most frequent level for a
    categorical one.
    """
    covariates = covariates.dropna()
    terms = {}
    for name, column in covariates.items():
        if pd.api.types.is_numeric_dtype(column):
            terms[name, "", ""] = column
            continue
        levels = column.value_counts().sort_index().sort_values(ascending=False, kind="stable").index
        for level in sorted(levels[1:]):
            terms[name, level, levels[0]] = (column == level).astype(float)
    design = pd.DataFrame(dict(enumerate(terms.values())))
    label_columns = ("covariate", "category", "against")
    rows = []
    for term_index, labels in enumerate(terms):
        other_terms = design.drop(columns=term_index)
        estimate = _estimate_ratio(regression, design[term_index], outcomes.loc[design.index], other_terms, 1)
        rows.append(dict(zip(label_columns, labels, strict=True)) | estimate)
    estimate_columns = [name for name in regression.columns if name not in ("index", "adjusted", "q", "per")]
    return pd.DataFrame(rows, columns=[*label_columns, *estimate_columns])


def _estimate_ratio(
    regression: Regression, index: pd.Series, outcomes: pd.DataFrame, covariates: pd.DataFrame, step: float
) -> dict[str, object]:
    """Return the ratio per `step` of `index` with its interval, or a note on why there is none."""
    is_complete = np.isfinite(index) & covariates.notna().all(axis=1)
    index = index[is_complete]
    outcomes = outcomes[is_complete]
    counts = {"n": len(index), "events": int(outcomes["event"].sum())}
    if not len(index):
        return counts | {"note": "No patient has the index, the outcome and every covariate."}
    if not counts["events"]:
        return counts | {"note": "No events."}
    if np.allclose(index, index.iloc[0], rtol=1e-9, atol=1e-12):
        return counts | {"note": "The index is the same for every patient."}
    terms = _build_design_matrix(index, covariates[is_complete], get_stratum_codes(outcomes))
    if "index" not in terms:
        return counts | {"note": "The covariates or strata determine it, so it has no effect of its own."}
    event_count = regression.count_events(outcomes["event"])
    term_count = terms.shape[1]
    events_per_term = f"{event_count} for {term_count} {'terms' if term_count > 1 else 'term'}"
    if event_count <= term_count:
        return counts | {"note": f"Too few events to fit: {events_per_term}."}
    if regression is not COX:
        outcomes = outcomes.drop(columns="time", errors="ignore")
    fit = regression.fit(terms, outcomes)
    if (fit is None or not fit.max_standard_error < SEPARATION_STANDARD_ERROR) and _is_separated(
        terms, outcomes
    ):
        return counts | {"note": SEPARATED}
    if fit is None or not fit.standard_error < MAX_STANDARD_ERROR:
        return counts | {"note": NOT_CONVERGED}
    interval_offsets = Z_95 * fit.standard_error * np.array([0, -1, 1])
    with np.errstate(over="ignore"):
        ratios = np.exp((fit.coefficient + interval_offsets) * step / index.std())
    has_few_events = event_count < MIN_EVENTS_PER_TERM * term_count
    return (
        counts
        | dict(zip((regression.ratio, "ci_low", "ci_high"), ratios, strict=True))
        | {"p": 2 * stats.norm.sf(abs(fit.coefficient / fit.standard_error))}
        | fit.diagnostics
        | {"note": f"Few events: {events_per_term}." if has_few_events else ""}
    )


def _build_design_matrix(index: pd.Series, covariates: pd.DataFrame, strata: np.ndarray) -> pd.DataFrame:
    """Return standardised terms, `index` first, without those collinear with the strata and covariates."""
    encoded = pd.get_dummies(covariates, dtype=float) if len(covariates.columns) else covariates
    candidates = {f"covariate{position}": values for position, values in enumerate(encoded.to_numpy(float).T)}
    candidates["index"] = index.to_numpy(float)
    terms: dict[str, np.ndarray] = {}
    for name, values in candidates.items():
        if np.ptp(values) > 0:
            stratum_means = np.bincount(strata, values) / np.bincount(strata)
            standardised = (values - stratum_means[strata]) / values.std(ddof=1)
            rank = np.linalg.matrix_rank(np.column_stack([*terms.values(), standardised]), tol=1e-6)
            if rank > len(terms):
                terms[name] = standardised
    return pd.DataFrame(dict(reversed(terms.items())))


def _is_separated(terms: pd.DataFrame, outcomes: pd.DataFrame) -> bool:
    """Return whether a linear combination of `terms` that includes the index orders all `outcomes` correctly.

    The likelihood then has no maximum in the index's coefficient, wherever an optimiser stops. The test is a
    linear programme: each event time has a threshold, at or below the scores of the patients with an event at
    that time, and at or above those of all who outlived them. A binary outcome has one event time.
    """
    event = outcomes["event"].to_numpy(bool)
    time = outcomes["time"].to_numpy() if "time" in outcomes else np.ones(len(event))
    # Offset the times so that the strata's ranges are disjoint.
    stratum_offset = len(time) + 1
    strata = get_stratum_codes(outcomes)
    time = stats.rankdata(time, "dense") + stratum_offset * strata
    event_times = np.unique(time[event])
    last_reached = np.searchsorted(event_times, time, side="right") - 1
    last_outlived = last_reached - event  # the earlier thresholds lie above this one
    last_outlived[event_times[last_outlived] // stratum_offset != strata] = -1
    scores = sparse.csr_array(terms.to_numpy())
    thresholds = sparse.eye_array(len(event_times), format="csr")
    constraints = sparse.block_array(
        [
            [-scores[event], thresholds[last_reached[event]]],
            [scores[last_outlived >= 0], -thresholds[last_outlived[last_outlived >= 0]]],
        ]
    )
    constraint_count, variable_count = constraints.shape
    return any(
        optimize.linprog(
            np.zeros(variable_count),
            constraints,
            np.zeros(constraint_count),
            bounds=[(sign, sign)] + [(None, None)] * (variable_count - 1),
        ).success
        for sign in (1, -1)
    )


def _fit_cox(terms: pd.DataFrame, outcomes: pd.DataFrame) -> RegressionFit | None:
    values = terms.to_numpy()
    risk_sets = RiskSets.from_outcomes(outcomes)
    fit = fit_cox(values, risk_sets, RIDGE * len(values))
    variances = np.diag(fit.covariance)
    if not fit.has_converged or not (variances > 0).all():
        return None
    time = outcomes["time"].to_numpy(float)
    curve = estimate_survival(time, outcomes["event"].to_numpy(float))
    event_survival = np.interp(time[risk_sets.order][risk_sets.event], curve["time"], curve["survival"])
    diagnostics = {
        "concordance": RankedScores.from_scores(values @ fit.coefficients, risk_sets).compute_concordance(),
        "ph_p": compute_proportional_hazards_p(fit, 1 - event_survival)[0],
    }
    return RegressionFit(fit.coefficients[0], variances[0] ** 0.5, variances.max() ** 0.5, diagnostics)


def _fit_logistic(terms: pd.DataFrame, outcomes: pd.DataFrame) -> RegressionFit | None:
    values = terms.to_numpy()
    event = outcomes["event"].to_numpy(float)
    strata = get_stratum_codes(outcomes)
    if "stratum" in outcomes:
        if not (fit := fit_conditional_logistic(values, event, strata, RIDGE * len(values))):
            return None
        coefficients = fit[0]
        errors = np.sqrt(np.diag(fit[1]))
    else:
        # GLM warns of a rare category with one outcome, which does not affect the index's estimate.
        with warnings.catch_warnings(action="ignore"):
            model = GLM(event, terms.assign(constant=1.0).to_numpy(), Binomial()).fit()
        coefficients = model.params[:-1]
        errors = model.bse[:-1]
    risk_sets = RiskSets.from_arrays(np.ones(len(event)), event, strata)
    concordance = RankedScores.from_scores(values @ coefficients, risk_sets).compute_concordance()
    return RegressionFit(coefficients[0], errors[0], errors.max(), {"concordance": concordance})


def _count_minority_outcomes(event: pd.Series) -> int:
    return int(min(event.sum(), len(event) - event.sum()))


COX = Regression("hazard_ratio", ("concordance", "ph_p"), _fit_cox, lambda event: int(event.sum()))
LOGISTIC = Regression("odds_ratio", ("concordance",), _fit_logistic, _count_minority_outcomes)
