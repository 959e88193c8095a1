"""Kaplan-Meier curves, and the log-rank test between two of them."""

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.duration.survfunc import survdiff

from morphoslide.statistics.cox import get_stratum_codes

CURVE_COLUMNS = (
    *("index", "group", "median", "logrank_p"),
    *("time", "at_risk", "events", "censored", "survival", "ci_low", "ci_high"),
)
Z_95 = stats.norm.ppf(0.975)


def compute_median_split_curves(indices: pd.DataFrame, outcomes: pd.DataFrame) -> pd.DataFrame:
    """Return the curves above (high) and up to (low) the median of each non-constant column of `indices`.

    Only the median is tried: optimising the cut-off would inflate the false positive rate.
    """
    curves = []
    for name, column in indices.items():
        values = column[np.isfinite(column)]
        index_outcomes = outcomes.loc[values.index]
        if values.nunique() < 2 or not index_outcomes["event"].any():
            continue
        median = values.median()
        is_high = values > median if median < values.max() else values >= median
        curves.append(compare_curves(index_outcomes, is_high.to_numpy()).assign(index=name, median=median))
    return pd.concat(curves, ignore_index=True) if curves else pd.DataFrame(columns=CURVE_COLUMNS)


def compare_curves(outcomes: pd.DataFrame, is_high: np.ndarray) -> pd.DataFrame:
    """Return the curves of the high and the low group, with a log-rank test within any strata."""
    time = outcomes["time"].to_numpy(float)
    event = outcomes["event"].to_numpy(float)
    curves = pd.concat(
        estimate_survival(time[mask], event[mask]).assign(group=group)
        for group, mask in (("low", ~is_high), ("high", is_high))
    ).reindex(columns=CURVE_COLUMNS)
    curves["logrank_p"] = _compute_logrank_p(time, event, is_high, get_stratum_codes(outcomes))
    if "stratum" in outcomes:
        curves["unstratified_logrank_p"] = _compute_logrank_p(time, event, is_high, None)
    return curves


def _compute_logrank_p(
    time: np.ndarray, event: np.ndarray, is_high: np.ndarray, strata: np.ndarray | None
) -> float:
    try:
        statistic, _ = survdiff(time, event, is_high, strata=strata)
    except np.linalg.LinAlgError:  # no event has both groups in its risk set
        return np.nan
    return float(stats.chi2.sf(statistic, 1))


def estimate_survival(time: np.ndarray, event: np.ndarray) -> pd.DataFrame:
    """Return a row for time 0 and for each distinct `time`, with Greenwood's log-log 95 % interval."""
    times = np.union1d(0, time)
    steps = np.searchsorted(times, time)
    removed = np.bincount(steps)
    events = np.bincount(steps, event).astype(int)
    at_risk = removed[::-1].cumsum()[::-1]
    survival = np.cumprod(1 - events / at_risk)
    with np.errstate(divide="ignore", invalid="ignore"):
        standard_error = np.sqrt(np.cumsum(events / (at_risk * (at_risk - events)))) / -np.log(survival)
    # At a survival of 1 or 0 the error is undefined, and the interval is that point.
    exponent = np.exp(Z_95 * np.nan_to_num(standard_error))
    return pd.DataFrame(
        {
            "time": times,
            "at_risk": at_risk,
            "events": events,
            "censored": removed - events,
            "survival": survival,
            "ci_low": survival**exponent,
            "ci_high": survival ** (1 / exponent),
        }
    )
