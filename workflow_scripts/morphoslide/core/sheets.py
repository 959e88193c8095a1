"""Read users' CSV, TSV and xlsx tables. Every cell is text, which preserves ids such as 007, 1e5 and NA.

Snakemake reads the slide sheet each time it starts, so this module imports neither NumPy nor pandas.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from morphoslide.core.errors import InputError
from morphoslide.core.problems import Problem, group_problems
from morphoslide.core.spreadsheets import Line, Source, read_lines

MAX_HEADER_ROW = 50  # the header must be among this many leading non-empty rows
BOOLEAN_WORDS = dict.fromkeys(("yes", "y", "true", "t"), True) | dict.fromkeys(
    ("no", "n", "false", "f"), False
)
_MISSING = re.compile(
    r"|'?-+|[.?\u2013\u2014]|#?n[/.]?a\.?|<na>|\\n|nan|null|none|\[[a-z ]+\]", re.IGNORECASE
)
_UNKNOWN = re.compile(
    r"unk(nown)?|missing|not[ _](reported|available|applicable|known|allowed to collect)", re.IGNORECASE
)
_FORMULA_ERROR = re.compile(r"#(REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!)")
_FOOTER = re.compile(r"((grand )?totals?|sum|mean|median|average):?|\W+", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_NEVER_THOUSANDS = re.compile("mpp|month|years", re.IGNORECASE)  # in a column's name


class InvalidRowsError(InputError):
    """Some rows are invalid. `valid_rows` has the others, so that `check` can examine their files."""

    def __init__(self, message: str, valid_rows: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.valid_rows = list(valid_rows)


class RowError(InputError):
    """One row is invalid. Rows with an equal `cause` are reported together, each with its `value`."""

    def __init__(self, message: str, cause: Hashable = None, value: object = "") -> None:
        super().__init__(message)
        self.cause = cause
        self.value = str(value)


def is_blank(text: str) -> bool:
    """Return whether `text` is empty or a placeholder, such as NA, #N/A, '-- or [Not Available]."""
    return bool(_MISSING.fullmatch(text))


def is_missing(text: str) -> bool:
    """Return whether `text` is blank, or a phrase for an unknown value, such as "not reported"."""
    return is_blank(text) or bool(_UNKNOWN.fullmatch(text))


def parse_number(text: str) -> float | None:
    """Parse a finite number with a decimal point or comma. Return None for any other `text`."""
    text = text.replace("\N{MINUS SIGN}", "-")
    if _NUMBER.fullmatch(text) and math.isfinite(value := float(text.replace(",", "."))):
        return value
    return None


def normalise_category(label: str) -> str:
    """Return the key that is equal for spellings of one category, such as "Stage I" and "STAGE  I."."""
    return " ".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".")


def unify_spellings(labels: Iterable[str]) -> dict[str, str]:
    """Map each of `labels` to the most frequent spelling of its category, whatever their order."""
    counts = Counter(labels)
    spellings: dict[str, str] = {}
    return {
        label: spellings.setdefault(normalise_category(label), " ".join(label.split()))
        for label in sorted(counts, key=lambda label: (-counts[label], label))
    }


def is_formula_error(text: str) -> bool:
    return bool(_FORMULA_ERROR.fullmatch(text))


def is_footer(text: str) -> bool:
    """Return whether `text`, in a column of ids or paths, indicates a row of totals or a separator line."""
    return bool(_FOOTER.fullmatch(text))


def normalise_code(text: str) -> float | str:
    """Return the key that matches a cell to a code in the config: 9.0 to 9, and TRUE to YAML's yes."""
    if (number := parse_number(text)) is not None:
        return number
    key = normalise_category(text)
    return str(BOOLEAN_WORDS.get(key, key))


def normalise_column_name(name: str) -> str:
    """Return `name` case-folded and without word separators."""
    return re.sub(r"[\s_.\-]", "", unicodedata.normalize("NFKC", name)).casefold()


@dataclass(frozen=True, eq=False)
class Row(Mapping[str, str]):
    """A mapping from column to stripped text. Its errors name the column; the caller adds `line`."""

    line: int
    cells: dict[str, str]
    get_decimal_separator: Callable[[str], str]  # takes a column's name

    def __getitem__(self, column: str) -> str:
        return unicodedata.normalize("NFC", self.cells[column])

    def __iter__(self) -> Iterator[str]:
        return iter(self.cells)

    def __len__(self) -> int:
        return len(self.cells)

    def parse_name(self, column: str) -> str:
        """Return the patient, site or other group in `column`, or "" if missing: NA is not a group."""
        text = self.get(column, "")
        return "" if is_missing(text) or is_formula_error(text) else text

    def parse_number(self, column: str, remedy: str = "") -> float | None:
        """Parse the finite number in `column`, with a decimal point or comma, or return None if missing.

        `remedy` is appended to the error for a cell that is not a number.
        """
        text = self.get(column, "")
        if is_missing(text):
            return None
        if (value := parse_number(text)) is None:
            raise RowError(f"{column} is '{text}', which is not a number.{remedy}", ("number", column), text)
        text = text.replace("\N{MINUS SIGN}", "-")
        if _MAYBE_THOUSANDS.fullmatch(text) and text[-4] != self.get_decimal_separator(column):
            raise RowError(
                f"{column} is '{text}', which could mean {value:g} or {value * 1000:g}. "
                f"Write {value * 1000:.0f} without a thousands separator, or {value:.4f} for the decimal.",
                ("thousands", column),
                text,
            )
        return value

    def parse_positive_number(self, column: str) -> float | None:
        value = self.parse_number(column)
        if value is not None and value <= 0:
            raise RowError(
                f"{column} is {self[column]}, and must be above zero.", ("sign", column), self[column]
            )
        return value

    def parse_path(self, column: str) -> Path | None:
        """Return the path in `column` without Unicode normalisation, to which file systems are sensitive."""
        text = self.cells.get(column, "")
        if re.search(r"[\0-\x1f]", text):
            raise RowError(
                f"{column} is {text!r}, which contains a line break, tab or control character.",
                ("control", column),
            )
        if is_blank(text):
            return None
        return Path(text).expanduser() if text.startswith("~/") else Path(text)


@dataclass(frozen=True)
class Sheet:
    """A table with a header. Expected columns have the caller's spelling, and the others the file's."""

    path: Path
    source: Source
    header: Line
    column_indices: dict[str, int]
    rows: list[Row]

    @property
    def columns(self) -> list[str]:
        return list(self.column_indices)

    def require_columns(self, *columns: str) -> None:
        if missing_columns := [column for column in columns if column not in self.columns]:
            raise InputError(
                f"{self.path} has no column named {' or '.join(missing_columns)}. "
                f"Its header has: {', '.join(self.columns)[:500]}."
            )

    def parse_rows[Parsed](self, parse_row: Callable[[Row], Parsed]) -> list[Parsed]:
        """Apply `parse_row` to every row. Its InputErrors become one InvalidRowsError, grouped by cause."""
        parsed = []
        problems = []
        for row in self.rows:
            try:
                parsed.append(parse_row(row))
            except InputError as error:
                cause = error.cause if isinstance(error, RowError) else None
                value = error.value if isinstance(error, RowError) else ""
                subject = f"line {row.line}" + (f" ({value[:40]!r})" if value else "")
                problems.append(
                    Problem(cause or str(error), subject, f"{self.path}, line {row.line}: {error}")
                )
        if problems:
            raise InvalidRowsError("\n".join(group_problems(problems)), parsed)
        return parsed


def read_sheet(path: Path, *, expected: Collection[str]) -> Sheet:
    """Read the CSV, TSV or xlsx table at `path`, which must have at least one row.

    The header is the row that names most `expected` columns, in any letter case and with any word
    separators. That choice also determines the separator or the worksheet. Rows above the header are ignored.
    """
    expected_names = {normalise_column_name(name): name for name in expected}
    try:
        lines, source = read_lines(path, lambda lines: _score_best_header(lines, expected_names))
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if not lines:
        raise InputError(f"{path} is empty.")
    header = max(lines[:MAX_HEADER_ROW], key=lambda line: _score_header(line, expected_names))
    body = [line for line in lines if line.number > header.number and line.cells != header.cells]
    if not body:
        raise InputError(f"{path} has no rows below its header (line {header.number}).")
    column_count = len(header.cells)
    overlong_line_numbers = [str(line.number) for line in body if any(line.cells[column_count:])]
    if overlong_line_numbers:
        raise InputError(
            f"{path}, line {', '.join(overlong_line_numbers[:20])}: more cells than the header "
            f"(line {header.number}) has. "
            "Put quotes around values that contain the separator, such as a decimal comma."
        )
    padded_rows = [line.cells + [""] * (column_count - len(line.cells)) for line in body]
    column_indices = _resolve_column_indices(path, header, padded_rows, expected_names)

    @cache
    def get_decimal_separator(column: str) -> str:
        return _infer_decimal_separator(column, {cells[column_indices[column]] for cells in padded_rows})

    rows = []
    for line, cells in zip(body, padded_rows, strict=True):
        cells_by_column = {column: cells[index] for column, index in column_indices.items()}
        rows.append(Row(line.number, cells_by_column, get_decimal_separator))
    return Sheet(path, source, header, column_indices, rows)


def _score_best_header(lines: Iterable[Line], expected_keys: Collection[str]) -> tuple[int, ...]:
    return max((_score_header(line, expected_keys) for line in islice(lines, MAX_HEADER_ROW)), default=())


def _score_header(line: Line, expected_keys: Collection[str]) -> tuple[int, ...]:
    """Return a sort key that is higher the likelier `line` is the header."""
    match_count = len({normalise_column_name(cell) for cell in line.cells}.intersection(expected_keys))
    # cBioPortal also names its columns in rows that start with #.
    is_comment = re.match("#.", line.cells[0]) is not None
    filled_count = sum(map(bool, line.cells))
    return match_count > 0 and not is_comment, match_count, not is_comment, min(filled_count, 3)


def _resolve_column_indices(
    path: Path, header: Line, rows: list[list[str]], expected_names: dict[str, str]
) -> dict[str, int]:
    """Map each column's name to its index. An unnamed column is numbered, or dropped if it is also empty."""
    names = []
    indices = []
    for index, cell in enumerate(header.cells):
        if cell or any(cells[index] for cells in rows):
            expected_name = expected_names.get(normalise_column_name(cell))
            names.append(expected_name or " ".join(cell.split()) or f"column {index + 1}")
            indices.append(index)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"{path}, line {header.number}: more than one column is named {', '.join(repeated)}."
        )
    return dict(zip(names, indices, strict=True))


def _infer_decimal_separator(column: str, cells: Iterable[str]) -> str:
    """Infer from the other `cells` of `column` whether 1.123 or 1,123 is a decimal: ".", "," or ""."""
    unambiguous = [text for text in cells if _NUMBER.fullmatch(text) and not _MAYBE_THOUSANDS.fullmatch(text)]
    if any("," in text for text in unambiguous):
        return ","
    values = [float(text) for text in unambiguous]
    if _NEVER_THOUSANDS.search(column) or any(value % 1 for value in values):  # 388.0 counts as an integer
        return "."
    # If all nonzero cells are like 1.123, a decimal and a thousands separator differ only in the unit, so "."
    # is assumed. Days are integers, so there the separator stays unknown.
    return "" if any(values) or "day" in column.casefold() else "."
