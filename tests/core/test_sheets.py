import datetime
import re
import subprocess
import sys
import tracemalloc
from zipfile import ZipFile

import openpyxl
import pytest

from morphoslide.core import spreadsheets
from morphoslide.core.errors import InputError
from morphoslide.core.sheets import read_sheet

EXPECTED_COLUMNS = ("patient_id", "mpp")
EXPECTED_VALUES = [("007", 0.25), ("1e5", 0.5), ("NA", None)]


def read_content(tmp_path, content):
    path = tmp_path / "sheet.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_sheet(path, expected=EXPECTED_COLUMNS)


def parse_values(sheet):
    return [(row["patient_id"], row.parse_number("mpp")) for row in sheet.rows]


@pytest.mark.parametrize(
    "content",
    [
        "patient_id,mpp\n007,0.25\n1e5,0.5\nNA,\n",
        "patient_id\tmpp\r\n007\t2.5E-1\r\n1e5\t.5\r\nNA\t#N/A",
        "patient_id;mpp\r007;0,25\r1e5;0,5\rNA;[Not Available]\r",
        "\ufeff Patient ID , MPP \n 007 , 0.25\n\n   \n1e5,0.5\nNA\n,\n",
        'patient_id,mpp,\n"007","0,25",\n"1e5","0,5",\n"NA","n/a",\n',
        "Cohort A, March; final\n\nsep=;\nmpp;patientId\n0,25;007\n0,5;1e5\n;NA\n",
        "#Patient ID\tMPP\n#Id\tScale\n#STRING\tNUMBER\n#1\t1\nPATIENT_ID\tMPP\n007\t0.25\n1e5\t0.5\nNA\t\n",
        "patient_id,mpp\n007,0.25\npatient_id,mpp\n1e5,0.5\nNA,\n",
        "patient_id\tmpp\n007\t0.25\n1e5\t0.5\nNA\t\n".encode("utf-16"),
    ],
)
def test_read_sheet_gives_same_values_for_every_dialect(tmp_path, content):
    sheet = read_content(tmp_path, content)
    assert parse_values(sheet) == EXPECTED_VALUES
    assert sorted(sheet.columns) == ["mpp", "patient_id"]


def test_line_numbers_count_titles_blank_lines_and_quoted_line_breaks(tmp_path):
    sheet = read_content(tmp_path, 'Title\n\npatient_id,ER+,ER-\na,"x\ny",1\n\nb,z,2\n')
    assert [row.line for row in sheet.rows] == [4, 7]
    assert dict(sheet.rows[0]) == {"patient_id": "a", "ER+": "x\ny", "ER-": "1"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("patient_id,mpp\n", "no rows"),
        ("patient_id,mpp\na,0,25\n", "line 2: more cells"),
        ('patient_id,mpp\n"a,0.25\nb,0.5\n', "line 2: a quotation mark"),
        ("patient_id,mpp,MPP\na,1,2\n", "more than one column is named mpp"),
        ("patient_id,mpp\nMüller,1\n".encode("cp1252"), "line 2: this is not UTF-8"),
        ("patient_id,mpp\na,about 1\n", "not a number"),
        ("patient_id,mpp\na,inf\n", "not a number"),
        ("patient_id,mpp\na,1e999\n", "not a number"),
        ("patient_id;mpp\na;1,234\n", "1.234 or 1234"),
        ("patient_id;mpp\na;1.234\nb;2,5\n", "1.234 or 1234"),
    ],
)
def test_invalid_sheet_error_names_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        parse_values(read_content(tmp_path, content))


def test_parse_number_infers_decimal_separator_from_column(tmp_path):
    assert parse_values(read_content(tmp_path, "patient_id;mpp\na;1,234\nb;2,5\n")) == [
        ("a", 1.234),
        ("b", 2.5),
    ]
    assert parse_values(read_content(tmp_path, "patient_id;mpp\na;1.234\nb;2.5\n")) == [
        ("a", 1.234),
        ("b", 2.5),
    ]


def test_read_sheet_reads_displayed_values_of_workbook(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes", "on", "this", "study"])
    table = workbook.create_sheet("slides")
    for row in (["Title"], [], ["Patient ID", "mpp"], [7, 0.25], [None, 0.5], [8.0, "0,5"]):
        table.append(row)
    table["A4"].number_format = "000"
    table.merge_cells("A4:A5")
    path = tmp_path / "sheet.XLSX"
    workbook.save(path)
    assert parse_values(read_sheet(path, expected=EXPECTED_COLUMNS)) == [
        ("007", 0.25),
        ("007", 0.5),
        ("8", 0.5),
    ]

    table["B6"] = "=B5/2"
    workbook.save(path)
    with pytest.raises(InputError, match="B6: the formula has no stored result"):
        read_sheet(path, expected=EXPECTED_COLUMNS)


def test_read_sheet_reports_missing_and_damaged_files(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_sheet(tmp_path / "sheet.xlsx", expected=EXPECTED_COLUMNS)
    (tmp_path / "sheet.xlsx").write_text("patient_id,mpp")
    with pytest.raises(InputError, match="not an xlsx workbook"):
        read_sheet(tmp_path / "sheet.xlsx", expected=EXPECTED_COLUMNS)


def test_slide_sheet_imports_neither_numpy_nor_pandas():
    code = "import sys, morphoslide.study.slide_sheet; print({'numpy', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("column", "cells"),
    [("time", ["1.123", "388"]), ("time", ["1.123", "388.0", "NA"]), ("days_to_death", ["1.123", "2.540"])],
)
def test_parse_number_rejects_possible_thousands_separator(tmp_path, column, cells):
    sheet = read_content(tmp_path, "\n".join([f"patient_id;{column}", *(f"a;{cell}" for cell in cells)]))
    with pytest.raises(InputError, match=r"1\.123 or 1123"):
        sheet.rows[0].parse_number(column)


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("mpp", ["1.008"]),
        ("mpp", ["1.008", "1"]),
        ("OS_MONTHS", ["12.345", "30"]),
        ("time", ["12.345", "30", "7.5"]),
        ("time", ["12.345", "30", "0.125"]),
        ("time", ["12.345", "30.000"]),
    ],
)
def test_parse_number_accepts_unambiguous_decimals(tmp_path, column, cells):
    sheet = read_content(tmp_path, "\n".join([f"patient_id;{column}", *(f"a;{cell}" for cell in cells)]))
    assert [row.parse_number(column) for row in sheet.rows] == list(map(float, cells))


def test_distant_formatted_cells_use_little_memory(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["patient_id", "mpp"], ["a", 0.25, "unnamed"]):
        workbook.active.append(row)
    for coordinate in ("B1048576", "XFD1", "XFD1048576"):
        workbook.active[coordinate].fill = openpyxl.styles.PatternFill("solid", "FFFF00")
    workbook.save(tmp_path / "sheet.xlsx")
    tracemalloc.start()
    try:
        sheet = read_sheet(tmp_path / "sheet.xlsx", expected=EXPECTED_COLUMNS)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    assert [dict(row) for row in sheet.rows] == [{"patient_id": "a", "mpp": "0.25", "column 3": "unnamed"}]


@pytest.mark.parametrize("limit", [("MAX_ROW_COUNT", 500), ("MAX_CELL_COUNT", 1500), ("MAX_MEGABYTES", 0.02)])
def test_read_sheet_rejects_sheet_over_size_limit(tmp_path, monkeypatch, limit):
    rows = [["patient_id", "mpp"], *[["a" * 20, "1"]] * 1000]
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save(tmp_path / "sheet.xlsx")
    (tmp_path / "sheet.csv").write_text("\n".join(map(",".join, rows)))
    monkeypatch.setattr(spreadsheets, *limit)
    for name in ("sheet.xlsx", "sheet.csv"):
        with pytest.raises(InputError, match="too large"):
            read_sheet(tmp_path / name, expected=EXPECTED_COLUMNS)


def test_parse_rows_groups_errors_by_cause(tmp_path):
    rows = [f"p{index},{index}x" for index in range(500)]
    sheet = read_content(tmp_path, "\n".join(["patient_id,mpp", *rows, "q,-1"]))
    with pytest.raises(InputError) as error:
        sheet.parse_rows(lambda row: row.parse_positive_number("mpp"))
    non_numeric_message, negative_message = str(error.value).splitlines()
    assert (
        "line 2: mpp is '0x', which is not a number. The same applies to 499 more: line 3 ('1x')"
        in non_numeric_message
    )
    assert "line 502: mpp is -1" in negative_message


def test_offset_workbook_table_preserves_lines_formats_dates_and_errors(tmp_path):
    workbook = openpyxl.Workbook()
    cells = {
        "C3": "patient_id",
        "D3": "mpp",
        "C5": 7,
        "D5": "#REF!",
        "C6": None,
        "D6": datetime.date(2020, 2, 1),
    }
    for coordinate, value in cells.items():
        workbook.active[coordinate] = value
    workbook.active["C5"].number_format = "000"
    workbook.active.merge_cells("C5:C6")
    workbook.create_sheet("empty")
    workbook.save(tmp_path / "sheet.xlsx")
    sheet = read_sheet(tmp_path / "sheet.xlsx", expected=EXPECTED_COLUMNS)
    assert [(row.line, *row.values()) for row in sheet.rows] == [
        (5, "007", "#REF!"),
        (6, "007", "2020-02-01"),
    ]


def test_workbook_formulas_give_their_stored_results(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["patient_id", "mpp"], ["a", "=1/2"], ["b", '=""']):
        workbook.active.append(row)
    workbook.save(tmp_path / "source.xlsx")
    with ZipFile(tmp_path / "source.xlsx") as source, ZipFile(tmp_path / "sheet.xlsx", "w") as target:
        for name in source.namelist():
            content = re.sub(rb"(<f>1/2</f>)<v ?(/>|></v>)", rb"\1<v>0.5</v>", source.read(name))
            target.writestr(name, content.replace(b'<c r="B3">', b'<c r="B3" t="str">'))
    assert parse_values(read_sheet(tmp_path / "sheet.xlsx", expected=EXPECTED_COLUMNS)) == [
        ("a", 0.5),
        ("b", None),
    ]


@pytest.mark.parametrize("coordinate", ["XFD1048576", "ALL50000"])
def test_workbook_with_distant_value_is_rejected_before_it_is_loaded(tmp_path, monkeypatch, coordinate):
    workbook = openpyxl.Workbook()
    workbook.active.append(["patient_id", "mpp"])
    workbook.active[coordinate] = 1
    workbook.save(tmp_path / "sheet.xlsx")
    monkeypatch.delattr(spreadsheets, "CalamineWorkbook")  # it would allocate the whole range
    with pytest.raises(InputError, match=f"too large: .* value in {coordinate}, .*10,000,000 cells. Delete"):
        read_sheet(tmp_path / "sheet.xlsx", expected=EXPECTED_COLUMNS)
