"""Columns of dates. The order of day and month is taken from the column or the config, never guessed."""

import re
from collections.abc import Collection
from contextlib import suppress
from datetime import date, datetime
from itertools import islice
from statistics import median

from morphoslide.core.errors import InputError
from morphoslide.core.sheets import Sheet, is_missing, parse_number
from morphoslide.statistics.clinical.sentinels import is_sentinel_candidate
from morphoslide.statistics.settings import format_survival_setting

# The fewest unambiguous dates in a column for which a swap of day and month is reported.
MIN_CONVERTED_DATE_COUNT = 5
MAX_FOLLOW_UP_DAYS = 36_500  # 100 years
# 27 years. Since the late 1980s, the day numbers of SAS, Stata and spreadsheets are all larger.
MAX_MEDIAN_FOLLOW_UP_DAYS = 10_000
# With fewer times, the checks of the median and of calendar years are skipped.
MIN_CHECKED_TIME_COUNT = 5
_CALENDAR_YEAR_RANGE = (1900, 2100)
_YEAR_COLUMN = re.compile(r"year.?of", re.IGNORECASE)
_DURATION_COLUMN = re.compile(r"days|weeks|months|years", re.IGNORECASE)
_SAMPLE_SIZE = 100
_EXCEL_SERIAL_RANGE = (20_000, 60_000)  # 1954 to 2064
_TIME_OF_DAY = re.compile(
    r"[T ,:]+\d\d?:\d\d(:\d\d([.,]\d+)?)? ?([AP]M)? ?(Z|UTC|[+-]\d\d:?\d\d)?$", re.IGNORECASE
)
_SEPARATOR = re.compile(r"[-/.,\s]+|(?<=\d)(?=[^\W\d])|(?<=[^\W\d])(?=\d)")
_COMPACT = re.compile(r"((?:1[89]|2\d|99)\d\d)(\d\d)(\d\d)")
_DATE_COLUMN = re.compile(r"(?<!up)date(?!d)", re.IGNORECASE)
_UNAMBIGUOUS_FORMATS = (
    *("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d"),
    *("%d %b %y", "%d %B %y", "%b %d %y"),
)
_FORMATS_BY_ORDER = {
    "dmy": ("%d %m %Y", "%d %m %y"),
    "mdy": ("%m %d %Y", "%m %d %y"),
    "ymd": ("%y %m %d",),
}


def is_date_column(sheet: Sheet, column: str) -> bool:
    """Return whether most cells of `column` are dates, or a spreadsheet's serial numbers for dates."""
    texts = list(islice((row[column] for row in sheet.rows if not is_missing(row[column])), _SAMPLE_SIZE))
    formats = [*_UNAMBIGUOUS_FORMATS, *(pattern for order in _FORMATS_BY_ORDER.values() for pattern in order)]
    low, high = _EXCEL_SERIAL_RANGE
    is_named_date = bool(_DATE_COLUMN.search(column))
    date_count = sum(
        bool(_parse_date(text, formats)) or (is_named_date and low < (parse_number(text) or 0) < high)
        for text in texts
    )
    return 2 * date_count > len(texts)


def describe_numeric_dates(sheet: Sheet, column: str) -> str:
    """Return why the numbers in `column` may be dates and not durations, or "" if nothing suggests it."""
    if (_DATE_COLUMN.search(column) or _YEAR_COLUMN.search(column)) and not _DURATION_COLUMN.search(column):
        return "is named like a date"
    numbers = (parse_number(row[column]) for row in sheet.rows)
    times = [time for time in numbers if time is not None and not is_sentinel_candidate(time)]
    if max(times, default=0) >= MAX_FOLLOW_UP_DAYS:
        return f"has the value {max(times):.15g}, which is 100 years or more in days"
    if len(times) < MIN_CHECKED_TIME_COUNT:
        return ""
    if median(times) > MAX_MEDIAN_FOLLOW_UP_DAYS:
        return f"has a median of {median(times):.15g}, which is over 27 years in days"
    first_year, last_year = _CALENDAR_YEAR_RANGE
    if first_year <= min(times) and max(times) <= last_year:
        return f"has only values from {first_year} to {last_year}, like calendar years"
    return ""


def read_dates(sheet: Sheet, columns: Collection[str], date_order: str | None) -> dict[str, date]:
    """Map each text in `columns` that is a date to that date.

    Without `date_order`, use the order that parses most cells. Raise InputError if two orders tie and
    disagree.
    """
    texts = {row[column]: column for column in columns for row in sheet.rows}
    dates = _parse_dates(texts, _UNAMBIGUOUS_FORMATS)
    remaining = [text for text in texts if text not in dates]
    dates_by_order = {
        order: _parse_dates(remaining, formats)
        for order, formats in _FORMATS_BY_ORDER.items()
        if date_order in (None, order)
    }
    best_order = max(dates_by_order, key=lambda order: len(dates_by_order[order]))
    best_dates = dates_by_order[best_order]
    for order, candidate_dates in dates_by_order.items():
        conflicts = [
            text for text in best_dates if candidate_dates.get(text, best_dates[text]) != best_dates[text]
        ]
        if conflicts and len(candidate_dates) == len(best_dates):
            text = conflicts[0]
            raise InputError(
                f"{sheet.path}: {texts[text]} has '{text}', "
                f"which could be {best_dates[text]} or {candidate_dates[text]}. "
                f"For the first, set {format_survival_setting({'date_order': best_order})}; "
                f"for the second, set {format_survival_setting({'date_order': order})}."
            )
    for column in columns:
        _refuse_swapped_dates(sheet, column, dates, best_dates)
    return dates | best_dates


def _refuse_swapped_dates(
    sheet: Sheet, column: str, unambiguous_dates: dict[str, date], ordered_dates: dict[str, date]
) -> None:
    """Raise InputError if a spreadsheet appears to have swapped day and month in `column`.

    A spreadsheet with the other date order converts the dates with a day up to 12, wrongly, and leaves the
    rest as text.
    """
    converted = [row[column] for row in sheet.rows if row[column] in unambiguous_dates]
    unconverted = [row[column] for row in sheet.rows if row[column] in ordered_dates]
    if (
        len(converted) >= MIN_CONVERTED_DATE_COUNT
        and unconverted
        and all(unambiguous_dates[text].day <= 12 for text in converted)
        and all(ordered_dates[text].day > 12 for text in unconverted)
    ):
        raise InputError(
            f"{sheet.path}: {column} mixes dates such as {converted[0]} with text like '{unconverted[0]}', "
            "as when a spreadsheet swaps day and month on import. Export the column again, in one format."
        )


def _parse_dates(texts: Collection[str], formats: Collection[str]) -> dict[str, date]:
    return {text: value for text in texts if (value := _parse_date(text, formats))}


def _parse_date(text: str, formats: Collection[str]) -> date | None:
    text = _TIME_OF_DAY.sub("", text)
    compact = _COMPACT.fullmatch(text)
    parts = compact.groups() if compact else list(filter(None, _SEPARATOR.split(text)))
    for pattern in formats if len(parts) == 3 else ():
        with suppress(ValueError):
            return datetime.strptime(" ".join(parts), pattern).date()
    return None
