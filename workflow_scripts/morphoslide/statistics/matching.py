"""Match analysed patients to the clinical table, and check that missingness is independent of outcome."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from morphoslide.core.errors import InputError

MATCHED = "matched"
NO_CLINICAL_ROW = "not in the clinical table"
NO_SLIDE = "no analysed slide"
WITHHELD = "indices withheld"
UNUSABLE = "no usable slide"
NOT_POOLED = "slides excluded in the sheet, or not of tumour"


class MissingnessThresholds(NamedTuple):
    """Missingness is informative if it differs by outcome by at least `min_fraction`, with p < `max_p`."""

    min_fraction: float
    max_p: float


TIME_THRESHOLDS = MissingnessThresholds(min_fraction=0.05, max_p=0.05)
DEFAULT_THRESHOLDS = MissingnessThresholds(min_fraction=0.1, max_p=0.01)


def match_patients(
    analysed_ids: pd.Index,
    outcomes: pd.DataFrame,
    covariates: pd.DataFrame | None = None,
    index_gaps: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """Return the outcomes and `status` of every patient in `analysed_ids` or `outcomes`. Ids match exactly.

    If there are times, `follow_up` says whether a matched patient had the event, was censored or is dropped.
    `index_gaps` has the `status` and `reason` of the sheet's patients who lack every tested index.
    Raise InputError if the patients with a missing time, status, covariate or index differ in outcome.
    """
    if len(analysed_ids) and not analysed_ids.isin(outcomes.index).any():
        raise InputError(
            f"No patient is in both the slide sheet ({_format_example_ids(analysed_ids)}) and the "
            f"clinical table ({_format_example_ids(outcomes.index)}). Write the same patient_id in both."
        )
    if index_gaps is None:
        index_gaps = pd.DataFrame(columns=["status", "reason"], index=analysed_ids[:0])
    table = outcomes.reindex(analysed_ids.union(outcomes.index, sort=False)).rename_axis("patient_id")
    absence_masks = [~table.index.isin(outcomes.index), ~table.index.isin(analysed_ids)]
    table.insert(0, "status", np.select(absence_masks, [NO_CLINICAL_ROW, NO_SLIDE], MATCHED))
    gaps = index_gaps[index_gaps.index.isin(outcomes.index)]
    unanalysed_ids = gaps.index.difference(analysed_ids)
    table.loc[unanalysed_ids, "status"] = gaps.loc[unanalysed_ids, "status"]
    table["reason"] = gaps["reason"].reindex(table.index, fill_value="")
    if "time" in table:
        cases = {
            "": table["status"] != MATCHED,
            "dropped: no time": table["time"].isna(),
            "dropped: no event status": table["event"].isna(),
            "dropped: time is zero or negative": table["time"] <= 0,
            "event": table["event"] == 1,
        }
        table.insert(1, "follow_up", np.select(list(cases.values()), list(cases), "censored"))
    if problems := [
        *_find_informative_missingness(table, covariates),
        *_find_informative_index_gaps(table, gaps),
    ]:
        raise InputError("\n".join(problems))
    return table


def select_followed_patients(matches: pd.DataFrame) -> pd.DataFrame:
    """Return `time` and `event` of the patients who enter the Cox models."""
    return matches.loc[matches["follow_up"].isin(["event", "censored"]), ["time", "event"]]


def select_binary_outcomes(matches: pd.DataFrame) -> pd.DataFrame:
    """Return the binary outcome, as `event`, of the patients who enter the logistic models."""
    return matches.loc[matches["status"] == MATCHED, "outcome"].dropna().to_frame("event")


def _find_informative_missingness(matches: pd.DataFrame, covariates: pd.DataFrame | None) -> Iterator[str]:
    """Yield a message for each clinical column whose missingness depends on the outcome."""
    matched = matches[matches["status"] == MATCHED]
    events_by_role = {}
    for role in matched.columns.intersection(["event", "outcome"]):
        is_missing = matched[role].isna()
        # A column that is filled only for those who died, or whose missingness depends on the time.
        if (is_missing.sum() > 1 and matched[role].nunique() == 1) or (
            role == "event" and _is_missingness_time_dependent(is_missing, matched["time"])
        ):
            yield (
                f"The clinical table has no {role} for {is_missing.sum()} of {len(matched)} patients "
                f"({_format_example_ids(matched.index[is_missing])}), and they do not appear to be missing "
                "at random. Leaving them out would bias every result. Write 1 or 0 for each, or delete "
                "their rows if nothing is known."
            )
    if "time" in matched:
        events_by_role["event"] = select_followed_patients(matches)["event"]
        time = matched["time"]
        event = matched["event"]
        counts = _describe_differential_missingness(time.isna(), event, TIME_THRESHOLDS)
        counts = counts or _describe_differential_missingness(~(time > 0), event, DEFAULT_THRESHOLDS)
        if counts:
            yield (
                f"The clinical table has no time above zero for {counts}. Leaving them out would bias every "
                "result. Give each patient a time: to the event, or else to the last follow-up (newer GDC "
                "downloads have that in follow_up.tsv)."
            )
    if "outcome" in matched:
        events_by_role["outcome"] = select_binary_outcomes(matches)["event"]
    if covariates is None:
        return
    for role, event in events_by_role.items():
        is_covariate_missing = covariates.loc[event.index].isna()
        is_incomplete = is_covariate_missing.any(axis=1)
        if counts := _describe_differential_missingness(
            is_incomplete, event.rename(role), DEFAULT_THRESHOLDS
        ):
            incomplete_columns = is_covariate_missing.columns[is_covariate_missing.any()]
            yield (
                f"The clinical table has no {' or '.join(incomplete_columns)} for {counts}. Leaving "
                "them out would bias the adjusted models. Fill the gaps, or name other covariates in the "
                "config, as survival: {covariates: [NAME]}."
            )


def _find_informative_index_gaps(matches: pd.DataFrame, gaps: pd.DataFrame) -> Iterator[str]:
    """Yield one message if the patients in `gaps` differ in outcome. Sheet exclusions are exempt."""
    gaps = gaps[gaps["status"] != NOT_POOLED]
    eligible = matches[(matches["status"] == MATCHED) | matches.index.isin(gaps.index)]
    is_missing = pd.Series(eligible.index.isin(gaps.index), eligible.index)
    for role in eligible.columns.intersection(["event", "outcome"]):
        if counts := describe_informative_missingness(is_missing, eligible[role]):
            reasons = gaps.loc[gaps["reason"] != "", "reason"]
            example = f" The reason for {reasons.index[0]!r}: {reasons.iloc[0]}" if len(reasons) else ""
            yield (
                f"The indices are withheld or missing for {counts}. Leaving them out would bias every "
                "result. Correct those slides (results/slides.tsv has each reason), or write yes in the "
                f"sheet's `trusted` column if they are sound, or use its `exclude` column.{example}"
            )
            return


def describe_informative_missingness(is_missing: pd.Series, event: pd.Series) -> str:
    """Return the counts of `is_missing` with and without `event` if they differ beyond chance, or else ""."""
    return _describe_differential_missingness(is_missing, event, DEFAULT_THRESHOLDS, include_ids=False)


def _describe_differential_missingness(
    is_missing: pd.Series, event: pd.Series, thresholds: MissingnessThresholds, *, include_ids: bool = True
) -> str:
    """Return the missing counts by `event` if they exceed `thresholds` or empty a group, or else ""."""
    groups = [is_missing[event == 1], is_missing[event == 0]]
    if not all(map(len, groups)) or abs(groups[0].mean() - groups[1].mean()) < thresholds.min_fraction:
        return ""
    has_empty_group = any(len(group) > 1 and group.all() for group in groups)
    contingency_table = [[group.sum(), (~group).sum()] for group in groups]
    if not has_empty_group and stats.fisher_exact(contingency_table).pvalue >= thresholds.max_p:
        return ""
    with_event, without_event = (f"{group.sum()} of {len(group)}" for group in groups)
    counts = f"{with_event} patients with the {event.name} and {without_event} without it"
    if not include_ids:
        return counts
    most_affected = max(groups, key=lambda group: group.mean())
    return f"{counts} ({_format_example_ids(most_affected.index[most_affected])})"


def _is_missingness_time_dependent(is_missing: pd.Series, time: pd.Series) -> bool:
    """Return whether many patients lack an event status, and their `time` differs from the others'."""
    has_time = time > 0
    is_missing = is_missing[has_time]
    time = time[has_time]
    if not DEFAULT_THRESHOLDS.min_fraction <= is_missing.mean() < 1:
        return False
    return bool(stats.mannwhitneyu(time[is_missing], time[~is_missing]).pvalue < DEFAULT_THRESHOLDS.max_p)


def _format_example_ids(ids: pd.Index) -> str:
    return ", ".join(map(repr, ids[:3])) + (", ..." if len(ids) > 3 else "")


def describe_index_gaps(patient_ids: pd.Index, slides: pd.DataFrame | None) -> pd.DataFrame:
    """Return `status` and `reason` for `patient_ids`, who lack indices.

    `slides` has the `patient_id`, `status` and `reason` of slides.tsv, and `is_eligible`: whether the sheet
    lets the slide count towards its patient.
    """
    gaps = pd.DataFrame({"status": WITHHELD, "reason": ""}, patient_ids)
    if slides is None:
        return gaps
    for patient_id, rows in slides[slides["patient_id"].isin(patient_ids)].groupby("patient_id"):
        eligible = rows[rows["is_eligible"]]
        if eligible.empty:
            status = NOT_POOLED
        elif (eligible["status"] == "ok").any():
            status = WITHHELD
        else:
            status = UNUSABLE
        reasons = set((eligible if len(eligible) else rows)["reason"]) - {""}
        gaps.loc[patient_id] = [status, " ".join(sorted(reasons))]
    return gaps
