"""Find codes for a missing value, such as 999 or -1, that would otherwise be analysed as values."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import date
from itertools import pairwise

from scipy.special import pdtrc

from morphoslide.core.errors import InputError
from morphoslide.core.sheets import Sheet, normalise_code, parse_number
from morphoslide.statistics.settings import format_survival_setting

MAX_GAP_RATIO = 3  # of the gap before an outlier to the widest gap between the other values
# A spike is a value that at least this many patients have, with a Poisson p below MAX_SPIKE_P.
MIN_SPIKE_COUNT = 3
MAX_SPIKE_P = 1e-4
MAX_AGE_YEARS = 120
# An age such as 99 is plausible only if the column has another age of at least this.
MIN_ELDERLY_AGE_YEARS = 60
# Ten years. A date on one of `_CANDIDATE_DAYS` is a placeholder if it is further outside the other dates.
MAX_DATE_GAP_DAYS = 3652
# An impossible age or ordinal level counts as a code only if at most this fraction of the patients have it.
MAX_OFF_SCALE_FRACTION = 0.1
# An ordinal scale ends at or below MAX_ORDINAL_LEVEL, and a code is at least MIN_ORDINAL_GAP above its top.
MAX_ORDINAL_LEVEL = 10
MIN_ORDINAL_GAP = 3
# The top level of an ordinal scale is well populated, unlike the tail of a count such as positive nodes.
MIN_TOP_LEVEL_COUNT = 5
MIN_TOP_LEVEL_FRACTION = 0.05
_NOT_IN_YEARS = re.compile(r"day|week|month|agent", re.IGNORECASE)
_CANDIDATE = re.compile(r"-[1-9]|-?(9*[89]|9+[67]|8+|7{2,}|6{3,}|5{3,}|1{4,})|-?9+\.9+")
_AGE_COLUMN = re.compile(r"(?<![a-z])age", re.IGNORECASE)
# The (month, day) of typical placeholder dates: epochs, open ends such as 9999-12-31, 09-09 and 08-08.
_CANDIDATE_DAYS = ((1, 1), (12, 30), (12, 31), (9, 9), (8, 8))


def blank_missing_codes(sheet: Sheet, missing_codes: Mapping[str, Sequence[str]]) -> Sheet:
    """Return `sheet` with empty cells instead of `missing_codes`, which are listed by column."""
    if not missing_codes:
        return sheet
    keys = {column: set(map(normalise_code, codes)) for column, codes in missing_codes.items()}
    rows = []
    for row in sheet.rows:
        blank_cells = {column: "" for column in keys if normalise_code(row[column]) in keys[column]}
        rows.append(replace(row, cells=row.cells | blank_cells))
    return replace(sheet, rows=rows)


def describe_missing_code_setting(column: str) -> str:
    setting = format_survival_setting({"missing_codes": {column: ["CODE"]}})
    return f"Declare a code for a missing value as {setting}."


def refuse_sentinels(
    sheet: Sheet, column: str, sentinels: Mapping[str, int], valid_values: Iterable[str]
) -> None:
    """Raise one InputError for the `sentinels` (patient counts by text) that are not among `valid_values`."""
    valid_keys = set(map(normalise_code, valid_values))
    codes = sorted(text for text in sentinels if normalise_code(text) not in valid_keys)
    if codes:
        frequencies = ", ".join(f"{code} (patients: {sentinels[code]})" for code in codes)
        raise InputError(
            f"{sheet.path}: {column} has {frequencies}, which is unlike its other values and may be a "
            "code for a missing value. "
            f"If so, set {format_survival_setting({'missing_codes': {column: codes}})}; "
            f"if it is a real value, set {format_survival_setting({'valid_values': {column: codes}})}."
        )


def is_sentinel_candidate(value: float) -> bool:
    return bool(_CANDIDATE.fullmatch(f"{value:.15g}"))


def find_numeric_sentinels(column: str, texts: Collection[str], *, is_categorical: bool) -> dict[str, int]:
    """Count the codes among `texts`, a column's non-missing cells with one for each patient."""
    numbers = {text: number for text in set(texts) if (number := parse_number(text)) is not None}
    counts = Counter(numbers[text] for text in texts if text in numbers)
    is_age = bool(_AGE_COLUMN.search(column))
    candidates = {value for value in counts if is_sentinel_candidate(value) or (is_age and value == 0)}
    reference = sorted(counts.keys() - candidates)
    only_codes_are_numbers = is_categorical and not reference and counts.total() < len(texts)
    is_signed = _is_signed(counts, reference)
    sentinels = []
    # By ascending absolute value: once 8 is accepted as real, it is in `reference` when 9 is checked.
    for value in sorted(candidates, key=abs):
        is_plausible_age = (
            is_age and 0 < value <= MAX_AGE_YEARS and max(reference, default=0) >= MIN_ELDERLY_AGE_YEARS
        )
        if (
            only_codes_are_numbers
            or (value < 0 and not is_signed)
            or (_is_outlier(value, reference) and not is_plausible_age)
            or _is_spike(value, counts)
        ):
            sentinels.append(value)
        else:
            reference = sorted([*reference, value])
    remaining = Counter({value: count for value, count in counts.items() if value not in sentinels})
    if is_age and not _NOT_IN_YEARS.search(column):
        sentinels += _find_impossible_ages(remaining)
    else:
        sentinels += _find_off_scale_level(remaining)
    return {f"{value:.15g}": counts[value] for value in sentinels}


def _find_impossible_ages(counts: Counter[float]) -> list[float]:
    """Return the ages over `MAX_AGE_YEARS`, unless they are so frequent that the unit is not years."""
    ages = [age for age in counts if age > MAX_AGE_YEARS]
    return ages if sum(counts[age] for age in ages) <= MAX_OFF_SCALE_FRACTION * counts.total() else []


def _find_off_scale_level(counts: Counter[float]) -> list[float]:
    """Return the largest value if it is rare, and a gap separates it from a contiguous ordinal scale."""
    if len(counts) < 3:
        return []
    *levels, largest = sorted(counts)
    top_level = levels[-1]
    is_ordinal = (
        top_level.is_integer()
        and top_level <= MAX_ORDINAL_LEVEL
        and all(high - low == 1 for low, high in pairwise(levels))
        and counts[top_level] >= max(MIN_TOP_LEVEL_COUNT, MIN_TOP_LEVEL_FRACTION * counts.total())
    )
    is_rare = counts[largest] <= MAX_OFF_SCALE_FRACTION * counts.total()
    return [largest] if is_ordinal and is_rare and largest - top_level >= MIN_ORDINAL_GAP else []


def _is_signed(values: Collection[float], reference: Sequence[float]) -> bool:
    """Return whether the column has real negative values, as in z-scores or copy numbers from -2 to 2."""
    return min(reference, default=0) < 0 or all(value in values for value in (-2, -1, 0, 1, 2))


def _is_outlier(value: float, reference: Sequence[float]) -> bool:
    """Return whether a wide gap separates `value` from the sorted distinct values in `reference`."""
    if not reference:
        return False
    gap = max(value - reference[-1], reference[0] - value)
    widest_gap = max((high - low for low, high in pairwise(reference)), default=1)
    # The gap must exceed 2, and either MAX_GAP_RATIO times `widest_gap` or twice the range of `reference`.
    return gap > max(2, min(MAX_GAP_RATIO * widest_gap, 2 * (reference[-1] - reference[0])))


def _is_spike(value: float, counts: Mapping[float, int]) -> bool:
    """Return whether `value` is far more frequent than the integers around it."""
    if counts[value] < MIN_SPIKE_COUNT or -2 < value < 10:  # a level of an ordinal scale may be its mode
        return False
    # The neighbours are the integers within 7, or within 5 % of `value` if that is more.
    radius = max(7, 0.05 * abs(value))
    neighbour_counts = [
        count for other, count in counts.items() if other.is_integer() and 0 < abs(other - value) <= radius
    ]
    expected_count = (sum(neighbour_counts) + 0.5) / (2 * radius)
    return counts[value] >= 2 * max(neighbour_counts, default=0) and bool(
        pdtrc(counts[value] - 1, expected_count) < MAX_SPIKE_P
    )


def find_date_sentinels(texts: Collection[str], dates: Mapping[str, date]) -> dict[str, int]:
    """Count the placeholders, such as 1900-01-01 or 9999-12-31, among `texts`, which `dates` parses."""
    counts = Counter(text for text in texts if text in dates)
    candidates = {text for text in counts if (dates[text].month, dates[text].day) in _CANDIDATE_DAYS}
    reference = sorted(dates[text] for text in counts.keys() - candidates)
    return {
        text: counts[text]
        for text in candidates
        if reference and max(dates[text] - reference[-1], reference[0] - dates[text]).days > MAX_DATE_GAP_DAYS
    }
