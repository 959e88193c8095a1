"""Select the slides that are pooled per patient. The Snakefile imports this, so it must stay light."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from morphoslide.core.errors import InputError
from morphoslide.core.sheets import normalise_column_name
from morphoslide.study.slide_sheet import SAMPLE_KINDS, SlideRow

NON_TUMOUR_SAMPLE_TYPES = ("normal", "control")  # sample types


def select_pooled_slides(
    rows: list[SlideRow], usable_ids: Collection[str], *, pool_normal: bool, pool_frozen: bool
) -> set[str]:
    """Return those `usable_ids` whose slides count towards their patient's indices.

    Left out are normal and control slides (unless `pool_normal`), frozen slides of a patient who also has a
    non-frozen one (unless `pool_frozen`), and slides with an unknown `sample_type` or `preparation` whose
    patient has another value in that column.
    """
    ambiguous_ids = {row.slide_id for row, _ in _find_ambiguous_kinds(rows, pool_normal, pool_frozen)}
    candidate_ids = set(usable_ids) - ambiguous_ids
    candidates = [
        row for row in rows if row.slide_id in candidate_ids and _has_pooled_sample_type(row, pool_normal)
    ]
    patients_with_fixed = {row.patient_id for row in candidates if row.preparation != "frozen"}
    return {
        row.slide_id
        for row in candidates
        if pool_frozen or row.preparation != "frozen" or row.patient_id not in patients_with_fixed
    }


def require_known_sample_kinds(rows: list[SlideRow], *, pool_normal: bool, pool_frozen: bool) -> None:
    """Raise InputError, with a line for each unknown word that would decide which slides are pooled."""
    first_rows: dict[tuple[str, str], SlideRow] = {}
    for row, column in _find_ambiguous_kinds(rows, pool_normal, pool_frozen):
        first_rows.setdefault((column, normalise_column_name(getattr(row, column))), row)
    problems = []
    for (column, _), row in first_rows.items():
        word = getattr(row, column)
        first_kind, second_kind = SAMPLE_KINDS[column][:2]
        problems.append(
            f"Patient {row.patient_id} has slides of more than one {column}, and '{word}' (slide "
            f"{row.slide_id}) is not a known one. Say in the config whether it means {first_kind} or "
            f"{second_kind}, as sample_words: {{'{word}': {second_kind}}}, or exclude those slides."
        )
    if problems:
        raise InputError("\n".join(problems))


def _has_pooled_sample_type(row: SlideRow, pool_normal: bool) -> bool:
    return pool_normal or row.sample_type not in NON_TUMOUR_SAMPLE_TYPES


def _find_ambiguous_kinds(
    rows: list[SlideRow], pool_normal: bool, pool_frozen: bool
) -> Iterator[tuple[SlideRow, str]]:
    """Yield each slide and column with an unknown word, where the patient also has another kind of slide."""
    included_rows = [row for row in rows if not row.exclude]
    rows_by_column = {}
    if not pool_normal:
        rows_by_column["sample_type"] = included_rows
    if not pool_frozen:
        rows_by_column["preparation"] = [
            row for row in included_rows if _has_pooled_sample_type(row, pool_normal)
        ]
    for column, compared_rows in rows_by_column.items():
        kinds_by_patient = defaultdict(set)
        for row in compared_rows:
            kinds_by_patient[row.patient_id].add(normalise_column_name(getattr(row, column)))
        for row in compared_rows:
            if len(kinds_by_patient[row.patient_id]) > 1 and getattr(row, column) not in (
                "",
                *SAMPLE_KINDS[column],
            ):
                yield row, column
