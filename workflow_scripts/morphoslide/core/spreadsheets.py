"""Read the cells of a CSV, TSV or xlsx file as text, without interpreting its header."""

import csv
import datetime
import io
import math
import re
import sys
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile
from zlib import error as ZlibError

import charset_normalizer
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from morphoslide.core.errors import InputError

MAX_MEGABYTES = 100  # of a workbook, uncompressed
MAX_ROW_COUNT = 500_000
MAX_CELL_COUNT = 10_000_000
_SEPARATORS = "\t,;"
# Spaces, and the invisible characters that pasting and fixed-width exports leave around a value.
_PADDING = " \t\r\n\0\u00a0\u200b\u200e\u200f\u202f\u3000\ufeff"
_WORKBOOK_ERRORS = (
    *(CalamineError, BadZipFile, ZlibError, EOFError),
    *(LookupError, OSError, SyntaxError, ValueError),
)


class Line(NamedTuple):
    number: int
    cells: list[str]


class TextFormat(NamedTuple):
    encoding: str
    separator: str


type Source = TextFormat | str  # for a workbook, the worksheet's name
type LineScorer = Callable[[Iterable[Line]], tuple[int, ...]]


def read_lines(path: Path, score_lines: LineScorer) -> tuple[list[Line], Source]:
    """Read the non-empty rows at `path`, with the separator or worksheet that maximises `score_lines`."""
    _require_size_limits(path, path.stat().st_size)
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        return _read_workbook_lines(path, score_lines)
    text, encoding = _read_text(path)
    separator = max(
        _SEPARATORS, key=lambda candidate: score_lines(_parse_text_lines(path, text, candidate, strict=False))
    )
    lines = _collect_lines(path, _parse_text_lines(path, text, separator, strict=True))
    return lines, TextFormat(encoding, separator)


def _require_size_limits(path: Path, byte_count: int = 0, row_count: int = 0, cell_count: int = 0) -> None:
    if byte_count > MAX_MEGABYTES * 1e6 or row_count > MAX_ROW_COUNT or cell_count > MAX_CELL_COUNT:
        raise InputError(
            f"{path} is too large. A sheet may have {MAX_ROW_COUNT:,} non-empty rows, "
            f"{MAX_CELL_COUNT:,} cells and {MAX_MEGABYTES} MB (a workbook: uncompressed). "
            "Save only the rows and columns that the study needs."
        )


def _collect_lines(path: Path, lines: Iterable[Line]) -> list[Line]:
    """Collect `lines` in a list, and raise InputError as soon as they exceed a size limit."""
    collected = []
    column_count = 0
    for line in lines:
        collected.append(line)
        column_count = max(column_count, len(line.cells))
        _require_size_limits(path, row_count=len(collected), cell_count=len(collected) * column_count)
    return collected


def _read_text(path: Path) -> tuple[str, str]:
    """Return the text at `path`, and the encoding that writes it back."""
    data = path.read_bytes()
    # UTF-16 is recognised by its byte order mark. An infinite `threshold` accepts unusual text.
    match = charset_normalizer.from_bytes(data, cp_isolation=["utf_8", "utf_16"], threshold=math.inf).best()
    if match is None:
        valid_prefix = data.decode(errors="replace").partition("\N{REPLACEMENT CHARACTER}")[0]
        line_number = valid_prefix.count("\n") + 1
        raise InputError(
            f"{path}, line {line_number}: this is not UTF-8 text. Save the table as 'CSV UTF-8' or as .xlsx."
        )
    return str(match), "utf_8_sig" if match.bom and match.encoding == "utf_8" else match.encoding


def _parse_text_lines(path: Path, text: str, separator: str, *, strict: bool) -> Iterator[Line]:
    """Yield the non-empty rows of `text`. If `strict`, reject a stray quote, which would merge rows."""
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=strict
    )
    number = 1
    try:
        for raw_cells in reader:
            if any(cells := [sys.intern(cell.strip(_PADDING)) for cell in raw_cells]):
                yield Line(number, cells)
            number = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise InputError(
                f'{path}, line {number}: a quotation mark (") is misplaced or never closed ({error}).'
            ) from None


def _read_workbook_lines(path: Path, score_lines: LineScorer) -> tuple[list[Line], str]:
    try:
        with ZipFile(path) as archive:
            _require_size_limits(path, sum(part.file_size for part in archive.infolist()))
        _require_bounded_ranges(path)
        with CalamineWorkbook.from_path(path) as workbook:
            worksheets = (
                workbook.get_sheet_by_name(metadata.name, load_merged_cells=True)
                for metadata in workbook.sheets_metadata
                if metadata.visible == SheetVisibleEnum.Visible and metadata.typ == SheetTypeEnum.WorkSheet
            )
            worksheet = max(
                worksheets, key=lambda sheet: score_lines(_iterate_lines(sheet))[:2], default=None
            )
        return (_read_worksheet(path, worksheet), worksheet.name) if worksheet else ([], "")
    except InputError, PermissionError, IsADirectoryError:
        raise
    except _WORKBOOK_ERRORS as error:
        raise InputError(
            f"{path} is damaged, is too large, or is not an xlsx workbook ({error}). Save the table again."
        ) from None


def _read_worksheet(path: Path, worksheet: CalamineSheet) -> list[Line]:
    lines = _collect_lines(path, _iterate_lines(worksheet))
    _apply_cell_metadata(path, worksheet.name, lines)
    line_numbers = [line.number for line in lines]
    for (first_row, column), (last_row, _) in worksheet.merged_cell_ranges:
        # A patient's id merged down over their slides belongs to each of those rows.
        rows = lines[bisect_left(line_numbers, first_row + 1) : bisect_right(line_numbers, last_row + 1)]
        if rows and rows[0].number == first_row + 1 and column < len(rows[0].cells):
            for line in rows:
                line.cells[column] = rows[0].cells[column]
    return lines


def _iterate_lines(worksheet: CalamineSheet) -> Iterator[Line]:
    """Yield the non-empty rows, each from column A to the worksheet's last column with a value."""
    if worksheet.start is None:
        return
    padding = [""] * worksheet.start[1]
    rows: Iterable[Sequence[object]] = worksheet.iter_rows(preserve_errors=True)
    for number, values in enumerate(rows, 1):
        if values.count("") < len(values) and any(cells := list(map(_format_value, values))):
            yield Line(number, padding + cells)


def _apply_cell_metadata(path: Path, worksheet_name: str, lines: list[Line]) -> None:
    """Zero-pad integers as their number format does (7 as 007), and reject formulas without a result.

    calamine exposes neither number formats nor formulas, so openpyxl supplies them.
    """
    cells_by_row = {line.number: line.cells for line in lines}
    blank_formulas = set()
    for cell in _iterate_stored_cells(path, worksheet_name, data_only=False):
        cells = cells_by_row.get(cell.row, [])
        text = cells[cell.column - 1] if cell.column <= len(cells) else ""
        if cell.data_type == "f" and not text:
            blank_formulas.add(cell.coordinate)
        elif text.isdecimal() and cell.data_type != "s" and re.fullmatch("0+", cell.number_format):
            cells[cell.column - 1] = text.zfill(len(cell.number_format))
    if not blank_formulas:
        return
    # A formula whose stored result is the empty string has a string type; one with no result is numeric.
    for cell in _iterate_stored_cells(path, worksheet_name, data_only=True):
        if cell.data_type == "n" and cell.coordinate in blank_formulas:
            raise InputError(
                f"{path}, cell {cell.coordinate}: the formula has no stored result. "
                "Open the workbook in a spreadsheet program and save it."
            )


def _require_bounded_ranges(path: Path) -> None:
    """Raise InputError if the values of a visible worksheet span more than MAX_CELL_COUNT cells.

    calamine allocates the whole range, so one distant value could take gigabytes.
    """
    with _open_with_openpyxl(path, data_only=False) as workbook:
        for worksheet in workbook.worksheets:
            # The declared range is cheap to read, but it is optional and includes empty formatted cells.
            declared_cell_count = (worksheet.max_row or math.inf) * (worksheet.max_column or math.inf)
            if worksheet.sheet_state == "visible" and declared_cell_count > MAX_CELL_COUNT:
                _require_bounded_range(path, worksheet)


def _require_bounded_range(path: Path, worksheet: Any) -> None:
    column_count = 0
    for cell in _iterate_worksheet_cells(worksheet):
        if cell.value is None:
            continue
        if cell.column > column_count:
            column_count = cell.column
            last_column_letter = cell.column_letter
        if cell.row * column_count > MAX_CELL_COUNT:
            raise InputError(
                f"{path} is too large: worksheet '{worksheet.title}' has a value in {cell.coordinate}, "
                f"so its used range spans at least A1:{last_column_letter}{cell.row}, and the limit is "
                f"{MAX_CELL_COUNT:,} cells. Delete any stray cells outside the table, and save it again."
            )


def _iterate_stored_cells(path: Path, worksheet_name: str, *, data_only: bool) -> Iterator[Any]:
    with _open_with_openpyxl(path, data_only=data_only) as workbook:
        yield from _iterate_worksheet_cells(workbook[worksheet_name])


def _iterate_worksheet_cells(worksheet: Any) -> Iterator[Any]:
    """Yield the cells that the file stores for openpyxl's `worksheet`, in row-major order."""
    from openpyxl.cell.read_only import EMPTY_CELL

    worksheet.reset_dimensions()  # or every row is padded to the last formatted column
    for row in worksheet.iter_rows():
        yield from (cell for cell in row if cell is not EMPTY_CELL)


@contextmanager
def _open_with_openpyxl(path: Path, *, data_only: bool) -> Iterator[Any]:
    """Open a workbook read-only. With `data_only`, formula cells have their stored results as values."""
    import openpyxl  # slow to import, and most sheets are text

    with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
        workbook = openpyxl.load_workbook(path, read_only=True, data_only=data_only, keep_links=False)
        with closing(workbook):
            yield workbook


def _format_value(value: object) -> str:
    if isinstance(value, CellError):
        return value.value
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).strip(_PADDING)
