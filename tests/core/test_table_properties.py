"""Property tests: valid tables round-trip, and any other input gives a result or an InputError."""

import csv
import math
from contextlib import suppress

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from morphoslide.core.errors import InputError
from morphoslide.core.sheets import read_sheet
from morphoslide.core.tables import read_table, write_table

COLUMNS = ["patient_id", "mpp", "path"]
seeded_settings = settings(derandomize=True, database=None, deadline=None, max_examples=25)

# Sheets strip their cells, so valid cells start and end with a letter or digit.
valid_cells = st.just("") | st.text("a7é组,;\t\n\"' #=", max_size=5).map(lambda text: f"a{text}1")
valid_rows = st.lists(st.lists(valid_cells, min_size=3, max_size=3).filter(any), min_size=1, max_size=4)
tokens = st.sampled_from(
    [*",;\t\n\r\"'# .-\0\ufeff", *COLUMNS, "NA", "1", "1.234", "1,5", "1e999", "~/", "\N{MINUS SIGN}"]
)
token_texts = st.lists(tokens | st.text(max_size=2), max_size=20).map("".join)
arbitrary_contents = st.one_of(
    st.binary(),
    st.builds(
        lambda header, body, encoding: (header + body).encode(encoding),
        st.sampled_from(["", "patient_id,mpp,path\n", "mpp\tpath\n", "mpp;path\n", "slide_id\tmpp\n"]),
        token_texts,
        st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    ),
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("properties") / "table.txt"


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@seeded_settings
@given(rows=valid_rows, encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_sheet_round_trips(path, separator, rows, encoding):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator).writerows([COLUMNS, *rows])
    sheet = read_sheet(path, expected=COLUMNS)
    assert sheet.columns == COLUMNS
    assert [list(row.values()) for row in sheet.rows] == rows


@settings(seeded_settings, max_examples=100)
@given(content=arbitrary_contents)
def test_any_sheet_gives_valid_rows_or_input_error(path, content):
    path.write_bytes(content)
    with suppress(InputError):
        sheet = read_sheet(path, expected=COLUMNS)
        assert sheet.rows
        for row in sheet.rows:
            assert list(row) == sheet.columns
            with suppress(InputError):
                row.parse_path("path")
            with suppress(InputError):
                number = row.parse_number("mpp")
                assert number is None or math.isfinite(number)


@settings(seeded_settings, max_examples=50)
@given(rows=st.lists(st.tuples(token_texts, token_texts, st.floats(width=32)), min_size=1, max_size=3))
def test_result_table_round_trips(path, rows):
    table = pd.DataFrame(rows, columns=["slide_id", "note", "value"])
    write_table(path, table)
    pd.testing.assert_frame_equal(read_table(path, text=["note"]), table, check_dtype=False, rtol=1e-6)


@settings(seeded_settings, max_examples=50)
@given(content=arbitrary_contents)
def test_any_result_table_gives_text_ids_or_input_error(path, content):
    path.write_bytes(content)
    with suppress(InputError):
        table = read_table(path)
        assert all(isinstance(slide_id, str) for slide_id in table.get("slide_id", []))
