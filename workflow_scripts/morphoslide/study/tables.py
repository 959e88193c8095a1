"""The cohort's tables of slides and patients, built from the slides' summaries."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import pandas as pd

from morphoslide.cells.names import UNTYPED, sort_type_names
from morphoslide.core.errors import InputError
from morphoslide.indices.definitions import IndexScope, compute_indices, list_index_columns
from morphoslide.indices.summary import SlideSummary
from morphoslide.indices.totals import Totals
from morphoslide.study.pooling import select_pooled_slides
from morphoslide.study.slide_sheet import SlideRow

_LEADING_COLUMNS = ["slide_id", "patient_id", "status", "reason", "used_in_training", "mpp"]
_QUALITY_COLUMNS = ["is_he", "pen_mm2", "blur_mm2", "edge_mm2", "fold_mm2", "unreadable_mm2"]
_SAMPLE_COLUMNS = ["site", "sample_type", "preparation"]

# Returns a slide's summary, or the reason for its exclusion.
type SummaryLoader = Callable[[SlideRow], SlideSummary | str]


def _collect_cell_types(rows: list[SlideRow], load_summary: SummaryLoader) -> list[str]:
    """Return the cell types that any slide has.

    Raise InputError if an imported type would seem absent from a slide only because that slide's types
    were predicted.
    """
    imported_types: set[str] = set()
    predicted_types: set[str] = set()
    imported_slide_id = None
    predicted_slide_id = None
    for row in rows:
        summary = load_summary(row)
        if isinstance(summary, str):
            continue
        if summary.has_imported_types:
            imported_types.update(summary.scope.cell_types)
            imported_slide_id = row.slide_id
        else:
            predicted_types.update(summary.scope.cell_types)
            predicted_slide_id = row.slide_id
    unmatched_types = imported_types - predicted_types - {UNTYPED}
    if unmatched_types and predicted_slide_id is not None:
        raise InputError(
            f"The imported nuclei of slide {imported_slide_id} have their own cell types, and those of "
            f"{predicted_slide_id} do not. Classify those too, or rename "
            f"{', '.join(sorted(unmatched_types))} as {', '.join(sort_type_names(predicted_types))} "
            "under `cell_types` in the config."
        )
    return sort_type_names(imported_types | predicted_types)


def build_cohort_tables(
    rows: list[SlideRow],
    load_summary: SummaryLoader,
    scope: IndexScope,
    *,
    trained_slides: Collection[str] = (),
    trained_patients: Collection[str] = (),
    pool_normal: bool = False,
    pool_frozen: bool = False,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Build slides.tsv and patients.tsv, with the classes of `scope` and the cell types that any slide has.

    Only one patient's totals are in memory at a time.
    """
    scope = replace(scope, cell_types=_collect_cell_types(rows, load_summary))
    slides, usable_ids = _build_slide_table(rows, load_summary, scope, trained_slides)
    pooled_ids = select_pooled_slides(rows, usable_ids, pool_normal=pool_normal, pool_frozen=pool_frozen)
    slides["in_patient_indices"] = slides["slide_id"].isin(pooled_ids)
    patients = _build_patient_table(slides, rows, load_summary, scope, trained_patients)
    extra_columns = pd.DataFrame([row.extra for row in rows], index=slides.index)
    slides = slides.join(_rename_colliding_columns(extra_columns, slides))
    return slides.astype({"n_nuclei": "Int64"}), patients.astype({"n_nuclei": "Int64"})


def _build_slide_table(
    rows: list[SlideRow], load_summary: SummaryLoader, scope: IndexScope, trained_slides: Collection[str]
) -> tuple[pd.DataFrame, list[str]]:
    """Return the table of slides, and the ids of those that are neither excluded nor rejected."""
    records = []
    usable_ids = []
    for row in rows:
        record = {name: getattr(row, name) for name in ("slide_id", "patient_id", *_SAMPLE_COLUMNS)}
        record["used_in_training"] = row.slide_id in trained_slides
        summary = load_summary(row)
        if isinstance(summary, str):
            records.append(record | {"status": "excluded", "reason": summary})
            continue
        record |= compute_indices(summary.totals, scope, summary.quality_result.withheld)
        records.append(record | {"status": "ok", "reason": summary.quality_result.reason} | summary.quality)
        if not summary.quality_result.is_rejected:
            usable_ids.append(row.slide_id)
    columns = [*_LEADING_COLUMNS, *list_index_columns(scope), *_QUALITY_COLUMNS, *_SAMPLE_COLUMNS]
    return pd.DataFrame(records, columns=columns), usable_ids


def _build_patient_table(
    slides: pd.DataFrame,
    rows: list[SlideRow],
    load_summary: SummaryLoader,
    scope: IndexScope,
    trained_patients: Collection[str],
) -> pd.DataFrame:
    records = []
    for patient_id, patient_slides in slides.groupby("patient_id", sort=False):
        pooled_slides = patient_slides[patient_slides["in_patient_indices"]]
        record: dict[str, Any] = {
            "patient_id": patient_id,
            "n_slides": len(pooled_slides),
            "used_in_training": patient_slides["used_in_training"].any() or patient_id in trained_patients,
        }
        record |= {name: "+".join(sorted(set(pooled_slides[name]) - {""})) for name in _SAMPLE_COLUMNS}
        summaries = (load_summary(rows[index]) for index in pooled_slides.index)
        totals = [summary.totals for summary in summaries if isinstance(summary, SlideSummary)]
        if totals:
            record |= compute_indices(Totals.from_parts(totals), scope)
        records.append(record)
    columns = ["patient_id", "n_slides", "used_in_training", *list_index_columns(scope), *_SAMPLE_COLUMNS]
    return pd.DataFrame(records, columns=columns)


def join_sheet_columns(patients: pd.DataFrame, slides: pd.DataFrame, rows: list[SlideRow]) -> pd.DataFrame:
    """Add to `patients` the sheet's extra columns that have at most one value for every patient."""
    extra_columns = pd.DataFrame([row.extra for row in rows], index=slides["patient_id"]).replace("", None)
    by_patient = extra_columns.groupby(level=0)
    is_constant = by_patient.nunique().max() <= 1
    constant_columns = by_patient.first().loc[:, is_constant]
    return patients.join(_rename_colliding_columns(constant_columns, patients), on="patient_id")


def _rename_colliding_columns(sheet_columns: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    return sheet_columns.rename(columns={name: f"{name}_in_sheet" for name in table.columns})
