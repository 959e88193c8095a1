"""Rank tests of each index between the levels of a clinical column."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy import linalg, stats

MIN_GROUP_SIZE = 3
COLUMNS = ["column", "index", "test", "groups", "n", "effect", "effect_size", "p", "q", "note"]


def compare_groups(
    indices: pd.DataFrame,
    groups: pd.DataFrame,
    strata: pd.Series | None = None,
    untested: Mapping[str, str] | None = None,
) -> pd.DataFrame:
    """Return a row for each column of `groups` and each index, with q left empty.

    With `strata`, patients are ranked within their stratum, and the unstratified result is given too.
    An index in `untested` gets that note and no result.
    """
    unstratified_columns = [] if strata is None else ["effect_size", "p"]
    rows = []
    for column in groups:
        for name in indices:
            row: dict[str, object] = {"column": column, "index": name}
            if untested and name in untested:
                row["note"] = untested[name]
            else:
                row |= _run_rank_test(indices[name], groups[column], strata)
                if unstratified_columns:
                    pooled = _run_rank_test(indices[name], groups[column], None)
                    row |= {f"unstratified_{key}": pooled.get(key, np.nan) for key in unstratified_columns}
            rows.append(row)
    return pd.DataFrame(rows, columns=[*COLUMNS, *(f"unstratified_{key}" for key in unstratified_columns)])


def _run_rank_test(index: pd.Series, groups: pd.Series, strata: pd.Series | None) -> dict[str, object]:
    by_group = {name: values.to_numpy() for name, values in index.dropna().groupby(groups)}
    tested_groups = {name: values for name, values in by_group.items() if len(values) >= MIN_GROUP_SIZE}
    small_groups = ", ".join(name for name in by_group if name not in tested_groups)
    samples = list(tested_groups.values())
    patient_count = sum(map(len, samples))
    note = f"Left out, with under {MIN_GROUP_SIZE} patients: {small_groups}." if small_groups else ""
    row = {"groups": ", ".join(tested_groups), "n": patient_count, "note": note}
    if len(samples) < 2:
        return row | {"note": f"It takes two groups of {MIN_GROUP_SIZE} patients."}
    if not np.ptp(np.concatenate(samples)):
        return row | {"note": "The index is the same for every patient."}
    if strata is not None:
        is_compared = index.notna() & groups.isin(tested_groups)
        return row | _compare_within_strata(index[is_compared], groups[is_compared], strata[is_compared])
    if len(samples) == 2:
        test = stats.mannwhitneyu(samples[1], samples[0])
        effect = 2 * test.statistic / (len(samples[0]) * len(samples[1])) - 1
        return row | {
            "test": "Mann-Whitney",
            "effect": "rank-biserial r",
            "effect_size": effect,
            "p": test.pvalue,
        }
    test = stats.kruskal(*samples)
    return row | {
        "test": "Kruskal-Wallis",
        "effect": "epsilon squared",
        "effect_size": test.statistic / (patient_count - 1),
        "p": test.pvalue,
    }


def _compare_within_strata(index: pd.Series, groups: pd.Series, strata: pd.Series) -> dict[str, object]:
    """Run van Elteren's test, or its extension to more than two groups."""
    by_stratum = index.groupby(strata)
    sizes = by_stratum.transform("size")
    scores = by_stratum.rank() / (sizes + 1) - 0.5
    counts = pd.get_dummies(groups, dtype=float).groupby(strata).sum()
    score_sums = scores.groupby(groups).sum()[counts.columns].to_numpy()
    variances = scores.groupby(strata).var().fillna(0).to_numpy()
    group_counts = counts.to_numpy()
    stratum_sizes = group_counts.sum(axis=1)
    # The covariance of `score_sums` when the groups are permuted within each stratum.
    covariance = (
        np.diag(variances @ group_counts) - (group_counts.T * variances / stratum_sizes) @ group_counts
    )
    inverse, degrees_of_freedom = linalg.pinvh(covariance, atol=1e-9, return_rank=True)
    if not degrees_of_freedom:
        return {"note": "No stratum has two groups in which the index varies."}
    statistic = score_sums @ inverse @ score_sums
    p = stats.chi2.sf(statistic, degrees_of_freedom)
    if len(score_sums) == 2:
        effect = 2 * score_sums[1] / (group_counts.prod(axis=1) / (stratum_sizes + 1)).sum()
        return {"test": "van Elteren", "effect": "rank-biserial r", "effect_size": effect, "p": p}
    effect = statistic / (len(index) - len(stratum_sizes))
    return {"test": "stratified Kruskal-Wallis", "effect": "epsilon squared", "effect_size": effect, "p": p}
