import re
from pathlib import Path

import openpyxl
import pytest
import yaml

from morphoslide.cli import main
from morphoslide.study.slide_sheet import read_slide_sheet

FIXED = "TCGA-02-0001-01Z-00-DX1"
NORMAL = "TCGA-02-0001-11A-01-TS1"


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_files(directory, *names):
    for name in names:
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).touch()


def run_init(*options):
    assert main(["init", "study", *options]) == 0
    return read_slide_sheet(Path("study/config/slides.tsv"))


def read_study_files():
    return {path: path.read_bytes() for path in Path("study").rglob("*") if path.is_file()}


def test_init_lists_each_slide_once(tmp_path):
    slides = ["a.1.svs", "deep/er/b c (2).SVS", "m.mrxs", "v.vms", "x.ome.tif", "y.png", "{z}.ndpi"]
    create_files("in", *slides, "series/0.dcm", "series/1.dcm")
    create_files(
        "in",
        "._a.1.svs",
        ".trash/c.svs",
        "a.1_label.png",
        "m/Data0000.dat",
        "v(1,0).jpg",
        "logs/a.svs.parcel",
    )
    create_files("elsewhere", "linked.svs")
    Path("in/link").symlink_to(tmp_path / "elsewhere")
    Path("in/deep/loop").symlink_to(tmp_path / "in")
    relative_paths = [str(row.path.relative_to(tmp_path / "in")) for row in run_init("--slides", "in")]
    assert sorted(relative_paths) == sorted([*slides, "series", "link/linked.svs"])


def test_init_pairs_only_unambiguous_annotation_names(capsys):
    create_files(
        "in", f"uuid1/{FIXED}.83fce43e-42ac.svs", f"uuid2/{NORMAL}.77.svs", "a.1.svs", "a.2.svs", "b.svs"
    )
    create_files("in", "one/s.svs", "two/s.svs", "one/t.svs", "two/t.svs")
    create_files("annotations", f"{FIXED}.xml", "A.1.geojson", "a.2.svs.geojson", "two/s.json")
    create_files("annotations", "a.geojson", "b.xml", "b.geojson", "t.geojson")
    rows = run_init("--slides", "in", "--annotations", "annotations")
    assert {
        f"{row.path.parent.name}/{row.path.name}": row.annotation.name for row in rows if row.annotation
    } == {
        f"uuid1/{FIXED}.83fce43e-42ac.svs": f"{FIXED}.xml",
        "in/a.1.svs": "A.1.geojson",
        "in/a.2.svs": "a.2.svs.geojson",
        "two/s.svs": "s.json",
    }
    unpaired = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Not paired")]
    assert sorted(re.findall(r"\w+\.(?:xml|geojson)", "".join(unpaired))) == [
        "a.geojson",
        "b.geojson",
        "b.xml",
        "t.geojson",
    ]
    assert [(row.patient_id, row.sample_type, row.preparation) for row in rows if row.patient_known] == [
        ("TCGA-02-0001", "tumour", "fixed"),
        ("TCGA-02-0001", "normal", "frozen"),
    ]


def test_paths_inside_the_study_are_relative_and_stay_text():
    create_files("study", "=1+1.svs", 'outcome: "a" #1.csv', "results/report/overview.png")
    assert [row.path for row in run_init("--slides", "study", "--clinical", 'study/outcome: "a" #1.csv')] == [
        Path("=1+1.svs")
    ]
    assert "\t./=1+1.svs\t" in Path("study/config/slides.tsv").read_text()
    config = yaml.safe_load(Path("study/config/config.yaml").read_text())
    assert config == {"slides": "config/slides.tsv", "clinical": 'outcome: "a" #1.csv'}
    assert Path("study/profiles/default/config.yaml").is_file()


def test_second_init_keeps_files_and_lists_new_slides():
    create_files("in", "old/s.svs")
    run_init("--slides", "in")
    for name in ("config/config.yaml", "Snakefile", "profiles/default/config.yaml"):
        Path("study", name).write_text("# edited")
    before = read_study_files()
    run_init("--slides", "in")
    assert read_study_files() == before

    create_files("in", "new/s.svs")
    (old_row,) = run_init("--slides", "in")
    assert read_study_files().items() > before.items()
    (new_row,) = read_slide_sheet(Path("study/config/new_slides_1.tsv"))
    assert (old_row.slide_id, new_row.slide_id[:2], new_row.path.parent.name) == ("s", "s-", "new")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["study", "--slides", "absent"], "no directory"),
        (["study", "--slides", "in/notes"], "no slides"),
        (["study", "--slides", "in", "--annotations", "absent"], "no directory"),
        (["study", "--slides", "in", "--clinical", "absent"], "no file"),
        (["study", "--annotations", "in"], "`--slides DIR` is required"),
        (["study", "--slides", "in/ihc"], "--all-stains"),
        (["in/a.svs", "--slides", "in"], "cannot be written"),
    ],
)
def test_invalid_arguments_write_nothing(capsys, arguments, message):
    create_files("in", "a.svs", "notes/a.txt", "ihc/a_Ki67.svs")
    assert main(["init", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert not Path("study").exists()


def test_halo_annotations_are_paired_and_other_formats_are_mentioned(capsys):
    create_files("in", "a.svs", "a.annotations", "b.ndpi", "b.ndpi.ndpa", "m.mrxs", "m/Data0000.dat")
    rows = run_init("--slides", "in", "--annotations", "in")
    assert [row.annotation and row.annotation.name for row in rows] == ["a.annotations", None, None]
    output = capsys.readouterr().out
    assert "b.ndpi.ndpa: its suffix is none of" in output
    assert "Data0000" not in output


def write_study(sheet_name):
    create_files(
        "study",
        "annotations/a.geojson",
        "annotations/b.geojson",
        "annotations/core2.xml",
        "annotations/m.geojson",
    )
    Path("study/config").mkdir()
    Path("study/config/config.yaml").write_text(f"slides: {sheet_name}")
    return Path("study", sheet_name)


def add_annotations():
    assert main(["init", "study", "--annotations", "study/annotations"]) == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_existing_sheet_gets_only_its_empty_annotation_cells_filled(capsys, encoding):
    template = (
        "Cohort é\r\n\r\nSlide ID;Path;Annotation;mask;note\r\n"
        '007;a.svs;{};;"two\nlines; one cell"\r\n'
        '"b"; b.svs;mine.xml;;\r\n'
        "m;m.svs;;annotations/m.geojson;\r\n"
        "core1;tma.svs\r\n"
        "core2;tma.svs;{}"
    )
    sheet = write_study("my sheet.csv")
    sheet.write_bytes(template.format("", "NA").encode(encoding))
    sheet.chmod(0o640)
    for filled_count in (2, 0):
        add_annotations()
        assert sheet.read_bytes() == template.format("annotations/a.geojson", "annotations/core2.xml").encode(
            encoding
        )
        output = capsys.readouterr().out
        assert f"my sheet.csv: {filled_count}. Already filled, and kept: {3 - filled_count}." in output
        assert "b.geojson: its slide's row has another annotation" in output
    assert sheet.stat().st_mode & 0o777 == 0o640
    assert not Path("study/config/slides.tsv").exists()


def test_annotation_column_is_appended_if_absent():
    sheet = write_study("slides.tsv")
    sheet.write_text("path\tnote\na.svs\nz.svs\tx\n")
    add_annotations()
    assert sheet.read_text() == "path\tnote\tannotation\na.svs\t\tannotations/a.geojson\nz.svs\tx\t\n"


def test_workbook_is_filled_unless_features_would_be_lost(capsys):
    sheet = write_study("slides.xlsx")
    workbook = openpyxl.Workbook()
    for row in (["path", "patient_id"], ["a.svs", 7]):
        workbook.active.append(row)
    workbook.active["B2"].number_format = "000"
    workbook.save(sheet)
    add_annotations()
    (row,) = read_slide_sheet(sheet)
    assert (row.patient_id, row.annotation) == ("007", Path("annotations/a.geojson"))

    workbook.create_sheet("totals")["A1"] = "=1+1"
    workbook.save(sheet)
    original = sheet.read_bytes()
    add_annotations()
    assert sheet.read_bytes() == original
    assert "slides.xlsx unchanged: it has formulas" in capsys.readouterr().out
    assert (
        Path("study/config/new_annotations_1.tsv").read_text()
        == "path\tannotation\na.svs\tannotations/a.geojson\n"
    )


def test_other_stains_are_left_out_and_listed(capsys):
    stain_names = [
        *(
            "P01_Ki67",
            "P01-ki-67",
            "P02Ki67",
            "P01_CD8",
            "CD20_case3",
            "P01 HER2 40x",
            "P01_PD-L1",
            "P01_p53",
        ),
        *("kidney_PAS", "liver.trichrome", "Masson_4", "P05_Retic", "P03_ER", "HER2_77", f"{FIXED}_IHC"),
    ]
    he_names = [
        *("P01_HE", "P15", "P16", "P53_1", "HER2pos_01_HE", "HER2pos_02", "HER2_03", "b1_HER2+_04", "HE_77"),
        *("b2_ER-neg_05", "Ki67_study_1", "PDL1_06_H&E", "PR_001", "passage_2", "liver_3", "S100", "tumer"),
        *("b3_CD7_1", "b3_CD8_1", "TCGA-ER-CD34-01Z-00-DX1.0a1b2c3d-cd20-4dab-8dab-0123456789ab"),
    ]
    create_files("in", *(f"{name}.svs" for name in stain_names + he_names))
    assert sorted(row.path.stem for row in run_init("--slides", "in")) == sorted(he_names)
    output = capsys.readouterr().out
    assert all(f"/{name}.svs (" in output for name in stain_names)
    assert "--all-stains" in output
    run_init("--slides", "in", "--all-stains")
    added = read_slide_sheet(Path("study/config/new_slides_1.tsv"))
    assert sorted(row.path.stem for row in added) == sorted(stain_names)
