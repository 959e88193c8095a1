import re
from pathlib import Path

import pytest

from morphoslide.core.errors import InputError
from morphoslide.slides.ids import Barcode, read_barcode
from morphoslide.study.slide_sheet import ExampleRow, read_example_sheet, read_slide_sheet

UNUSUAL_FILE_NAMES = [
    *("a.1.svs", "a.2.svs", "b c (2).svs", "b_c_2.svs", "{x}.svs", "one/s.svs", "two/s.svs", "two/S.svs"),
    *("two/s.ome.tif", "组织.svs", "切片.svs", "-é.svs", "x" * 240 + ".svs"),
]


@pytest.fixture
def write_sheet(tmp_path):
    def write_lines(*lines):
        (tmp_path / "sheet.tsv").write_text("\n".join(lines), encoding="utf-8")
        return tmp_path / "sheet.tsv"

    return write_lines


def assert_safe_and_distinct(rows):
    assert all(re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,119}", row.stem) for row in rows)
    assert len({row.stem.lower() for row in rows}) == len(rows)


def test_ids_from_file_names_are_distinct_and_survive_added_rows(write_sheet):
    rows = read_slide_sheet(write_sheet("path", *UNUSUAL_FILE_NAMES))
    assert_safe_and_distinct(rows)
    assert [row.slide_id for row in rows] == [row.stem for row in rows]
    assert [rows[index].slide_id for index in (0, 1, 2, 4, 5)] == ["a.1", "a.2", "b_c_2", "x", "s"]
    assert [str(row.path) for row in rows] == UNUSUAL_FILE_NAMES
    for count in range(1, len(rows)):
        assert read_slide_sheet(write_sheet("path", *UNUSUAL_FILE_NAMES[:count])) == rows[:count]


def test_any_id_is_kept_as_text(write_sheet):
    ids = ["007", "7", "1e5", "NA", "na", "=1+1", "b c (2)", '<b>&"', "../up", "{x}"]
    rows = read_slide_sheet(
        write_sheet("slide_id\tpath\tpatient_id", *(f"{text}\ta.svs\t{text}" for text in ids))
    )
    assert [row.slide_id for row in rows] == [row.patient_id for row in rows] == ids
    assert [row.stem for row in rows[:4]] == ids[:4]
    assert_safe_and_distinct(rows)


@pytest.mark.parametrize(
    ("text", "barcode"),
    [
        ("TCGA-02-0001-01Z-00-DX1.83fce43e-42ac.svs", Barcode("TCGA-02-0001", "02", "tumour", "fixed")),
        ("tcga-cr-7395-01a-01-ts1.svs", Barcode("TCGA-CR-7395", "CR", "tumour", "frozen")),
        ("x_TCGA-B0-5698-11A-01-BSA_copy", Barcode("TCGA-B0-5698", "B0", "normal", "frozen")),
        ("TCGA-B0-5698-06A-02-MS2", Barcode("TCGA-B0-5698", "B0", "tumour", "frozen")),
        ("TCGA-B0-5698-11.svs", Barcode("TCGA-B0-5698", "B0", "normal")),
        ("TCGA-B0-5698", Barcode("TCGA-B0-5698", "B0")),
        ("TCGA-B0-56981", Barcode()),
        ("ADI-TCGA-ALPPQLSF", Barcode()),
    ],
)
def test_read_barcode_parses_tcga_names(text, barcode):
    assert read_barcode(text) == barcode


def test_columns_override_barcode(write_sheet):
    name = "TCGA-02-0001-11A-01-TS1.svs"
    header = "slide_id\tpath\tpatient_id\tsite\tsample_type\tpreparation\tGrade"
    lines = f"a\t{name}", f"b\t{name}\tP1\tLeeds\tPrimary Tumor\tFFPE\tII", "c\tc.svs"
    rows = read_slide_sheet(write_sheet(header, *lines))
    assert [
        (row.patient_id, row.patient_known, row.site, row.sample_type, row.preparation) for row in rows
    ] == [
        ("TCGA-02-0001", True, "02", "normal", "frozen"),
        ("P1", True, "Leeds", "tumour", "fixed"),
        ("c", False, "", "", ""),
    ]
    assert rows[1].extra == {"Grade": "II"}


def test_exclude_column_and_blank_paths_are_parsed(write_sheet):
    words = ["", "no", "FALSE", "0", "NA", "yes", "1", "folded"]
    rows = read_slide_sheet(
        write_sheet(
            "path,annotation,exclude", *(f"{index}.svs,NA,{word}" for index, word in enumerate(words))
        )
    )
    assert [bool(row.exclude) for row in rows] == [False] * 5 + [True] * 3
    assert rows[-1].exclude.endswith("folded")
    assert {row.annotation for row in rows} == {None}


def test_accents_are_unified_in_ids_but_not_in_paths(write_sheet):
    (row,) = read_slide_sheet(write_sheet("path,patient_id", "e\u0301.svs,e\u0301"))
    assert (row.path, row.patient_id) == (Path("e\u0301.svs"), "\u00e9")


def test_every_invalid_row_is_listed(write_sheet):
    with pytest.raises(InputError) as error:
        read_slide_sheet(
            write_sheet(
                "slide_id,path,mpp", "a,a.svs", "a,b.svs", "Total", "c,c.svs,20x", "d,d.svs,0", ",a.svs"
            )
        )
    expected = [
        "also the slide_id of line 2",
        "path is empty",
        "not a number",
        "above zero",
        "also on line 2",
    ]
    for number, (line, words) in enumerate(zip(str(error.value).splitlines(), expected, strict=True), 3):
        assert f"line {number}:" in line
        assert words in line


def test_totals_row_is_refused(write_sheet):
    with pytest.raises(InputError, match="line 3: path is 'Total'"):
        read_slide_sheet(write_sheet("path,mpp", "a.svs,0.5", "Total,0.5"))


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("file,id", "no column named path"),
        ("path,Patient", "to patient_id"),
        ("path,annotations", "to annotation"),
    ],
)
def test_misnamed_columns_are_refused(write_sheet, header, message):
    with pytest.raises(InputError, match=message):
        read_slide_sheet(write_sheet(header, "a.svs,1"))


def test_read_example_sheet_parses_and_validates_rows(write_sheet, tmp_path):
    assert read_example_sheet(write_sheet("path;label;mpp", "a.png;NA;0,5", "TCGA-02-0001_3.png;b;0,25")) == [
        ExampleRow(tmp_path / "a.png", "NA", 0.5, "", ""),
        ExampleRow(tmp_path / "TCGA-02-0001_3.png", "b", 0.25, "TCGA-02-0001", "02"),
    ]
    with pytest.raises(InputError, match=r"(?s)line 3: a.png is also on line 2.*line 4: path, label and mpp"):
        read_example_sheet(write_sheet("path,label,mpp", "a.png,x,1", "a.png,y,1", "b.png,x,"))


@pytest.mark.parametrize("word", ["NA", "#N/A", "n/a", "<NA>", "'--", "Unknown", "#REF!"])
def test_missing_value_words_are_not_patients_or_sites(write_sheet, word):
    path = write_sheet("path,label,mpp,patient_id,site", *(f"{name}.svs,x,1,{word},{word}" for name in "ab"))
    rows = read_slide_sheet(path)
    assert [(row.patient_id, row.patient_known, row.site) for row in rows] == [
        ("a", False, ""),
        ("b", False, ""),
    ]
    assert {(row.patient_id, row.site) for row in read_example_sheet(path)} == {("", "")}


def test_missing_is_accepted_as_exclusion_reason(write_sheet):
    assert read_slide_sheet(write_sheet("path,exclude", "a.svs,missing"))[0].exclude.endswith("missing")


def test_example_labels_and_sites_take_their_most_frequent_spelling(tmp_path):
    path = tmp_path / "examples.csv"
    path.write_text(
        "path,label,mpp,site\na.png,Tumour.,1,north\nb.png,Tumour,1,North\nc.png,Tumour,1,North\n"
    )
    assert {(row.label, row.site) for row in read_example_sheet(path)} == {("Tumour", "North")}
