"""Fill cells of a user's sheet in place, only if everything else in it is preserved."""

import csv
import io
import os
import shutil
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from zipfile import ZipFile

from morphoslide.core.atomic import write_atomically
from morphoslide.core.errors import InputError
from morphoslide.core.sheets import Sheet, read_sheet
from morphoslide.core.spreadsheets import TextFormat


class SheetNotEditable(InputError):
    """The sheet was left unchanged. The message gives the reason."""


def fill_column(sheet: Sheet, column: str, values: Mapping[int, str], *, expected: Collection[str]) -> None:
    """Write `values`, keyed by line number, to `column`, which is appended if `sheet` lacks it.

    `expected` is as for `read_sheet`: the result is read back and compared before it replaces the file.
    """
    path = sheet.path.resolve()  # a symbolic link stays one
    if not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)):
        raise SheetNotEditable("it is read-only")
    column_index = sheet.column_indices.get(column, len(sheet.header.cells))
    cells = dict(values)
    if column not in sheet.columns:
        cells = {sheet.header.number: column} | {row.line: "" for row in sheet.rows} | cells
    with write_atomically(path) as temporary:
        if isinstance(sheet.source, TextFormat):
            _write_text(path, temporary, sheet.source, column_index, cells)
        else:
            _write_workbook(path, temporary, sheet.source, column_index, cells)
        expected_rows = [
            row.cells | {column: values.get(row.line, row.cells.get(column, ""))} for row in sheet.rows
        ]
        try:
            actual_rows = [row.cells for row in read_sheet(temporary, expected=expected).rows]
        except InputError:
            actual_rows = []
        if actual_rows != expected_rows:
            raise SheetNotEditable("rewriting it would change other cells")
        shutil.copymode(path, temporary)


def _write_text(
    source: Path, target: Path, text_format: TextFormat, column_index: int, cells: Mapping[int, str]
) -> None:
    """Rewrite only the records that start on the lines in `cells`."""
    with source.open(encoding=text_format.encoding, newline="") as file:
        lines = file.readlines()
    reader = csv.reader(lines, delimiter=text_format.separator, skipinitialspace=True)
    with target.open("w", encoding=text_format.encoding, newline="") as file:
        first_line = 1
        for record in reader:
            text = "".join(lines[first_line - 1 : reader.line_num])
            if first_line in cells:
                record += [""] * (column_index + 1 - len(record))
                record[column_index] = cells[first_line]
                buffer = io.StringIO()
                csv.writer(buffer, delimiter=text_format.separator).writerow(record)
                line_ending = text[len(text.rstrip("\r\n")) :]
                text = buffer.getvalue().removesuffix("\r\n") + line_ending
            file.write(text)
            first_line = reader.line_num + 1


def _write_workbook(
    source: Path, target: Path, worksheet_name: str, column_index: int, cells: Mapping[int, str]
) -> None:
    import openpyxl  # slow to import, and most sheets are text

    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as dropped_features:
        workbook = openpyxl.load_workbook(source, rich_text=True)
    worksheet = workbook[worksheet_name]
    for line, text in cells.items():
        cell = worksheet.cell(line, column_index + 1)
        if cell.coordinate in worksheet.merged_cells:
            raise SheetNotEditable(f"its cell {cell.coordinate} is merged")
        cell.value = text or None
    workbook.save(target)
    with ZipFile(source) as original, ZipFile(target) as rewritten:
        parts = [name for name in original.namelist() if not name.endswith("/")]
        has_drawings = any(name.startswith("xl/drawings/") for name in parts)
        dropped_parts = set(parts) - set(rewritten.namelist())
        # openpyxl saves formulas without their results.
        has_formulas = any(b"</f>" in rewritten.read(name) for name in rewritten.namelist())
    if dropped_features or dropped_parts or has_drawings or has_formulas:
        raise SheetNotEditable("it has formulas, charts or other features that rewriting it would lose")
