"""What a job's fingerprint covers, and the stored layout of the pixel passes' fingerprints."""

import ast
import json
import os
import shutil
from pathlib import Path

import pytest

from morphoslide.planning.location import PACKAGE
from morphoslide.workflow.fingerprints import (
    Fingerprint,
    SlideFile,
    UserFile,
    import_job_class,
    read_job,
    read_last_completed_job,
)
from morphoslide.workflow.jobs import segment, tabulate
from morphoslide.workflow.source_digest import list_job_sources
from studies import SLIDES

FILE = {"path": "file", "stamp": "1"}
SLIDE = {"path": "s.svs", "stamp": "2", "mpp": None}
SEGMENTATION = {"segmenter": "unet", "mpp": 0.5, "weights": FILE, "network": FILE}
# A change to a name or to the order here makes every existing study read all its slides again.
STORED_JOBS = {
    "detect_tissue": {
        "slide_id": "s",
        "slide": SLIDE,
        "network": FILE,
        "mask": FILE,
        "imported": None,
        "qupath_crops": None,
        "tissue": "tissue.h5",
    },
    "segment": {
        "slide_id": "s",
        "slide": SLIDE,
        "tissue": "tissue.h5",
        "segmenting": SEGMENTATION,
        "block_px": 1000,
        "imported": None,
        "qupath_crops": None,
        "nuclei": "nuclei.h5",
    },
    "describe_patches": {
        "slide_id": "s",
        "slide": SLIDE,
        "network": FILE,
        "tissue": "tissue.h5",
        "patches": "patches.h5",
    },
    "segment_examples": {"images": [SLIDE], "segmenting": SEGMENTATION, "block_px": 1000, "nuclei": "all.h5"},
    "describe_examples": {"images": [SLIDE], "patches": "all.h5"},
}
RELEASED_SLIDE = Path(__file__).parents[1] / "released/format1/slide.svs"
JOB_FILES = sorted((PACKAGE / "workflow/jobs").glob("[!_]*.py"))


def test_every_versioned_job_has_a_stored_layout():
    assert {path.stem for path in JOB_FILES if import_job_class(path.stem).VERSION} == set(STORED_JOBS)


@pytest.mark.parametrize("rule_name", STORED_JOBS)
def test_pixel_pass_keeps_its_stored_layout(tmp_path, rule_name):
    content = {
        "step": rule_name,
        "version": import_job_class(rule_name).VERSION,
        "job": STORED_JOBS[rule_name],
    }
    path = tmp_path / "job.json"
    path.write_text(json.dumps(content))
    assert json.dumps(Fingerprint.from_job(read_job(path)).content) == json.dumps(content)


@pytest.mark.parametrize("job_file", JOB_FILES, ids=lambda path: path.stem)
def test_source_digest_covers_every_import_of_job(job_file):
    """The layers ensure that these modules' imports are covered too."""
    sources = list_job_sources(PACKAGE, import_job_class(job_file.stem).EXTRA_SOURCES)
    for node in ast.walk(ast.parse(job_file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("morphoslide."):
            module_path = PACKAGE.joinpath(*node.module.split(".")[1:])
            source = module_path / "__init__.py" if module_path.is_dir() else module_path.with_suffix(".py")
            assert source in sources, node.module


def test_slide_fingerprint_is_stable_across_releases(tmp_path):
    path = shutil.copy(RELEASED_SLIDE, tmp_path / "slide.svs")
    os.utime(path, (1e9, 1e9))
    assert SlideFile.compute_fingerprint(path) == "445657fbe4818d352008"


def test_read_last_completed_job_works_from_any_directory(finished_study):
    job = read_last_completed_job(tabulate.Job, directory=finished_study.path)
    assert list(job.summaries) == list(SLIDES)
    assert read_last_completed_job(segment.Job, "absent", directory=finished_study.path) is None


@pytest.mark.parametrize("file_class", [UserFile, SlideFile])
def test_is_unchanged_detects_edit_of_large_file_and_writes_nothing(tmp_path, monkeypatch, file_class):
    study_directory = tmp_path / "study"
    other_directory = tmp_path / "other"
    study_directory.mkdir()
    other_directory.mkdir()
    (study_directory / "a.svs").write_bytes(bytes(9_000_000))
    monkeypatch.chdir(study_directory)
    file = file_class.from_path(Path("a.svs"))
    monkeypatch.chdir(other_directory)
    assert file.is_unchanged(study_directory)
    (study_directory / "a.svs").write_bytes(bytes(9_000_001))
    assert not file.is_unchanged(study_directory)
    assert list(other_directory.iterdir()) == []
