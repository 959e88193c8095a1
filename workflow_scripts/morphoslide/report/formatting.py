"""Format numbers and index names for the report. Each public function is also a template filter."""

import math
from dataclasses import replace

from morphoslide.indices.definitions import INDICES, Index, IndexSubject, find_index

MISSING = "\N{EN DASH}"
MAX_LABEL_LENGTH = 44  # in characters; a figure truncates longer labels, and its table has them in full


def get_index_title(column: str) -> str:
    index, subject = _resolve_index(column)
    return index.title.format(**subject._asdict()).replace("lymphocyte cells", "lymphocytes")


def get_index_unit(column: str) -> str:
    return _resolve_index(column)[0].unit


def get_index_class(column: str) -> str:
    """Return the tissue class that the index in `column` refers to, or ""."""
    return _resolve_index(column)[1].label or ""


def is_fraction_index(column: str) -> bool:
    return get_index_unit(column) == "%"


def format_index_value(value: float, column: str) -> str:
    if is_fraction_index(column):
        return format_percent(value)
    return f"{format_number(value)}\N{NO-BREAK SPACE}{get_index_unit(column)}".strip()


def format_number(value: float) -> str:
    """Format `value` to three significant digits, but with every digit before the decimal point."""
    if math.isnan(value):
        return MISSING
    if value == 0 or 99.95 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:#.3g}"


def format_percent(fraction: float, decimals: int = 1) -> str:
    return MISSING if math.isnan(fraction) else f"{100 * fraction:.{decimals}f}\N{NO-BREAK SPACE}%"


def format_p_value(p: float) -> str:
    if math.isnan(p):
        return MISSING
    if p < 0.001:
        return "<0.001"
    return f"{p:.3f}" if p < 0.1 else f"{p:.2f}"


def pluralise_noun(noun: str) -> str:
    return noun + ("es" if noun.endswith("ch") else "s")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun if count == 1 else pluralise_noun(noun)}"


def truncate_label(text: str) -> str:
    return text if len(text) <= MAX_LABEL_LENGTH else text[: MAX_LABEL_LENGTH - 1] + "…"


def _resolve_index(column: str) -> tuple[Index, IndexSubject]:
    """Return the definition of `column`. A user-defined column gets its name as title, and no unit."""
    title = column.replace("{", "{{").replace("}", "}}")
    return find_index(column) or (replace(INDICES[0], name=column, title=title, unit=""), IndexSubject())
