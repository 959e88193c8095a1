import hashlib
import shutil

import numpy as np
import pytest
import shapely
import tifffile

from morphoslide.core.errors import InputError
from morphoslide.workflow.study_config import find_slide_file_problems, load_study

ANNOTATION = """{"type": "Feature", "geometry": %s, "properties": {"classification": {"name": "tumour"}}}"""


@pytest.fixture
def build_study(tmp_path, monkeypatch):
    """Return a function from sheet rows to a study. Its slides are random bytes, which nothing decodes."""
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("abc"):
        (tmp_path / f"{name}.svs").write_bytes(np.random.default_rng(seed).bytes(100_000))
    shutil.copy(tmp_path / "a.svs", tmp_path / "copy.svs")
    masks = {"left": (0, 0, 1000, 1000), "right": (950, 0, 2000, 1000), "left_again": (30, 20, 990, 1040)}
    for name, bounds in masks.items():
        (tmp_path / f"{name}.geojson").write_text(shapely.to_geojson(shapely.box(*bounds)))
    (tmp_path / "regions.geojson").write_text(ANNOTATION % shapely.to_geojson(shapely.box(0, 0, 500, 500)))
    (tmp_path / "points.geojson").write_text(ANNOTATION % shapely.to_geojson(shapely.Point(5, 5)))

    def write_and_load(*rows):
        (tmp_path / "slides.csv").write_text("\n".join(["slide_id,path,patient_id,mask,annotation", *rows]))
        return load_study({"slides": "slides.csv"})

    return write_and_load


def find_trained_patients(identities, study):
    return identities.find_patients((row.patient_id, study.identify_slide(row)) for row in study.rows)


def test_only_annotated_cores_of_one_file_are_trained(build_study):
    study = build_study("1,a.svs,P1,left.geojson,regions.geojson", "2,a.svs,P2,right.geojson,")
    identities = study.collect_training_identities()
    assert find_trained_patients(identities, study) == {"P1"}
    other_study = build_study(
        "1,copy.svs,redrawn,left_again.geojson,", "2,copy.svs,whole,,", "3,b.svs,other,left.geojson,"
    )
    assert find_trained_patients(identities, other_study) == {"redrawn", "whole"}


@pytest.mark.parametrize("annotation", ["regions.geojson", "points.geojson"])
def test_patient_is_recognised_by_an_unannotated_slide_under_another_id(build_study, annotation):
    identities = build_study(f"1,a.svs,P1,,{annotation}", "2,b.svs,P1,,").collect_training_identities()
    other_study = build_study("1,b.svs,renamed,,", "2,c.svs,P1,,")
    assert find_trained_patients(identities, other_study) == {"renamed"}
    assert not identities.contains_slide(other_study.identify_slide(other_study.rows[0]))


def test_only_tcga_barcodes_are_hashed(build_study):
    study = build_study("1,a.svs,P1,,regions.geojson", "TCGA-AB-1234-01Z,b.svs,P2,,regions.geojson")
    identities = study.collect_training_identities()
    assert identities.patient_keys == [hashlib.sha256(b"patient TCGA-AB-1234").hexdigest()[:16]]
    assert find_trained_patients(identities, build_study("1,c.svs,tcga-ab-1234,,")) == {"tcga-ab-1234"}


@pytest.mark.parametrize(
    ("rows", "is_duplicate"),
    [
        (["1,a.svs,P1,,", "2,copy.svs,P2,,"], True),
        (["1,a.svs,,,", "2,copy.svs,,,"], True),
        (["1,a.svs,P1,left.geojson,", "2,a.svs,P2,left_again.geojson,"], True),
        (["1,a.svs,P1,left.geojson,", "2,copy.svs,P2,,"], True),
        (["1,a.svs,P1,left.geojson,", "2,a.svs,P2,right.geojson,"], False),
        (["1,a.svs,P1,,", "2,b.svs,P2,,"], False),
    ],
)
def test_same_tissue_under_two_patients_is_refused(build_study, rows, is_duplicate):
    problems = find_slide_file_problems(build_study(*rows))
    assert ["1 and 2" in problem for problem in problems] == ([True] if is_duplicate else [])


def test_blank_files_are_duplicates_only_if_all_bytes_agree(build_study, tmp_path):
    content = bytearray(100_000)
    for name in ("a.svs", "copy.svs"):
        (tmp_path / name).write_bytes(content)
    assert find_slide_file_problems(build_study("1,a.svs,P1,,", "2,copy.svs,P2,,"))
    content[2000] = 1  # between the sampled bytes
    (tmp_path / "other.svs").write_bytes(content)
    assert not find_slide_file_problems(build_study("1,a.svs,P1,,", "2,other.svs,P2,,"))


def test_copy_with_deidentified_header_is_duplicate(build_study, tmp_path):
    rgb = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)
    tifffile.imwrite(tmp_path / "named.tif", rgb, description="Jane Doe, born 1950. " * 20)
    tifffile.imwrite(tmp_path / "anonymous.tif", rgb)
    [problem] = find_slide_file_problems(build_study("1,named.tif,P1,,", "2,anonymous.tif,P2,,"))
    assert "1 and 2" in problem


def test_missing_masks_of_many_slides_are_one_error(build_study):
    with pytest.raises(InputError, match="199 more") as error:
        build_study(*(f"{index},a.svs,P1,missing/{index}.geojson," for index in range(200)))
    assert len(str(error.value).splitlines()) == 1
