"""Invalid input and failed jobs give a clear message, and lose no result."""

import filecmp
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from morphoslide.core.tables import read_table
from morphoslide.synthetic.aperio import write_aperio
from morphoslide.synthetic.render import render_field
from morphoslide.workflow.fingerprints import SlideFile
from studies import ANNOTATED, UNANNOTATED, wait_until

TABLES = "results/slides.tsv"
CACHES = "results/nuclei/*/*.h5"


def test_unusable_slides_are_excluded_with_reasons_and_rerun_once_repaired(study):
    valid_bytes = (study / f"slides/{UNANNOTATED}.svs").read_bytes()
    (study / "slides/broken.svs").write_bytes(valid_bytes[:300])
    write_aperio(study / "slides/blank.svs", np.full((800, 800, 3), 243, np.uint8), 0.5)
    write_aperio(study / "slides/unscaled.svs", render_field("tumour", size_um=200, mpp=0.5)[0], None)
    reasons = {"missing": "exist", "broken": "truncated", "blank": "blank", "unscaled": "`mpp`"}
    for name in reasons:
        study.edit_sheet(name, path=f"slides/{name}.svs")
    study.edit_sheet("omitted", path="slides/omitted.svs", exclude="folded")

    assert "3 of 8 slides analysed, 5 excluded" in study.run().text
    slides = study.read_slides()
    for name, word in (reasons | {"omitted": "folded"}).items():
        assert slides.loc[name, "status"] == "excluded"
        assert word in slides.loc[name, "reason"]
        assert slides.loc[name, ["tissue_mm2", "n_nuclei", "fraction_tumour"]].isna().all()
    assert read_table(study / "results/predictions/blank.tsv").empty

    (study / "slides/missing.svs").write_bytes(valid_bytes)
    study.edit_sheet("missing", patient_id="P03")
    study.edit_sheet("unscaled", mpp="0.5")
    assert study.run(TABLES).list_slides("segment") == {"missing", "unscaled"}
    assert (study.read_slides().loc[["missing", "unscaled"], "status"] == "ok").all()


def test_run_without_analysed_slides_fails_but_writes_its_table(study):
    (study / "config/slides.tsv").write_text("path\nnowhere.svs\n")
    assert "0 of 1 slides analysed" in study.expect_refusal().text
    assert study.read_slides()["status"].tolist() == ["excluded"]


def test_missing_slide_stops_run_until_sheet_excludes_it(study):
    expected_checksums = study.hash_files(CACHES) | study.hash_files(TABLES)
    (study / f"slides/{UNANNOTATED}.svs").unlink()
    run = study.expect_refusal()
    assert f"{UNANNOTATED} was analysed before" in run.text
    assert study.hash_files(CACHES) | study.hash_files(TABLES) == expected_checksums
    study.edit_sheet(UNANNOTATED, exclude="lost")
    assert not study.plan_run().rules & {"detect_tissue", "segment", "train"}


@pytest.mark.parametrize("fault", ["truncated", "blank"])
def test_unusable_annotated_slide_stops_run_and_keeps_caches(study, fault):
    expected_checksums = (
        study.hash_files(CACHES) | study.hash_files(TABLES) | study.hash_files("results/model.h5")
    )
    path = study / f"slides/{ANNOTATED[0]}.svs"
    if fault == "blank":
        write_aperio(path, np.full((800, 800, 3), 243, np.uint8), 0.5)
    else:
        path.write_bytes(path.read_bytes()[:300])
    text = study.expect_refusal().text
    assert f"{ANNOTATED[0]} has an annotation but cannot be used" in text
    assert fault in text
    assert (
        study.hash_files(CACHES) | study.hash_files(TABLES) | study.hash_files("results/model.h5")
        == expected_checksums
    )


def test_invalid_config_or_sheet_stops_run_before_any_job(study):
    run = study.expect_refusal(segmentor="srcd")
    assert "Did you mean `segmenter`?" in run.text
    assert not run.jobs
    study.edit_sheet(UNANNOTATED, mpp="twenty")
    run = study.expect_refusal()
    assert "line 4" in run.text
    assert not run.jobs


def test_damaged_cache_is_reported_and_deleting_it_restores_tables(study):
    expected_checksums = study.hash_files(TABLES)
    cache = f"results/nuclei/unet/{UNANNOTATED}.h5"
    data = bytearray((study / cache).read_bytes())
    data[20_000:60_000] = bytes(40_000)
    (study / cache).write_bytes(data)
    assert f"{cache} is damaged" in study.expect_refusal(TABLES).text
    (study / cache).unlink()
    study.run(TABLES)
    assert study.hash_files(TABLES) == expected_checksums


@pytest.mark.system
@pytest.mark.parametrize("output_directory", ["results/nuclei/unet", "results/work/encoded"])
def test_run_killed_during_write_is_completed_by_next_run(subprocess_study, output_directory):
    if "encoded" in output_directory:
        with (subprocess_study / "config/config.yaml").open("a") as config:
            config.write("method: context\n")
    shutil.copy(
        subprocess_study / f"slides/{ANNOTATED[0]}.svs", subprocess_study / f"slides/{UNANNOTATED}.svs"
    )
    subprocess_study.edit_sheet(UNANNOTATED, patient_id="P01")
    with subprocess_study.start(TABLES) as run:
        wait_until(lambda: any((subprocess_study / output_directory).glob(".*.partial.*")), run)
        os.killpg(run.pid, signal.SIGKILL)
    assert (subprocess_study / "results/UNFINISHED.txt").exists()
    assert "--unlock" in subprocess_study.try_run(TABLES).text
    subprocess_study.run("--unlock")
    subprocess_study.run(TABLES)
    for pattern in ("results/nuclei/unet/{}.h5", "results/predictions/{}.tsv"):
        assert filecmp.cmp(
            subprocess_study / pattern.format(UNANNOTATED),
            subprocess_study / pattern.format(ANNOTATED[0]),
            shallow=False,
        )
    rows = subprocess_study.read_slides().drop(columns="patient_id")
    assert rows.loc[UNANNOTATED].equals(rows.loc[ANNOTATED[0]])
    assert not list(subprocess_study.path.rglob("*.partial.*"))


def test_failed_training_keeps_model_and_flags_tables_as_unfinished(study, subprocess_study):
    expected_checksums = study.hash_files("results/model.h5") | study.hash_files("results/**/*.tsv")
    config = study / "config/config.yaml"
    valid_config = config.read_text()
    config.write_text(valid_config + "classes: {stroma: tumour, necrosis: tumour}")
    assert "Only one class" in subprocess_study.expect_refusal("model").text
    assert study.hash_files("results/model.h5") | study.hash_files("results/**/*.tsv") == expected_checksums
    assert (study / "results/UNFINISHED.txt").exists()
    # Without Snakemake's metadata, the retained model must still count as outdated.
    shutil.rmtree(study / ".snakemake")
    assert "train" in study.plan_run().rules
    config.write_text(valid_config)
    assert not study.run().rules & {"detect_tissue", "segment"}
    assert study.hash_files("results/model.h5") | study.hash_files("results/**/*.tsv") == expected_checksums
    assert not (study / "results/UNFINISHED.txt").exists()


def test_node_without_slide_fails_job_and_keeps_cache(study, subprocess_study):
    expected_checksums = study.hash_files(CACHES)
    cache = f"results/nuclei/unet/{UNANNOTATED}.h5"
    (fingerprint_path,) = study.path.glob(f"results/work/stamps/segment/unet/{UNANNOTATED}/{'?' * 20}.json")
    (study / f"slides/{UNANNOTATED}.svs").unlink()
    command = [sys.executable, "-m", "morphoslide.workflow", fingerprint_path, "--log", "job.log"]
    process = subprocess.run(command, cwd=study.path, capture_output=True, text=True)
    assert process.returncode == 1
    assert "cannot see it" in process.stderr
    # As on a cluster's node, which plans its one job again.
    assert "the slides' mount" in subprocess_study.expect_refusal(cache, "--mode", "remote", "--force").text
    assert study.hash_files(CACHES) == expected_checksums


def test_slide_fingerprint_changes_when_it_becomes_readable(tmp_path, monkeypatch):
    path = tmp_path / "a.svs"
    path.write_bytes(b"pixels")
    with monkeypatch.context() as patched:  # CI runs as root, which can read every file
        patched.setattr(os, "access", lambda *_: False)
        unreadable_fingerprint = SlideFile.compute_fingerprint(path)
    assert SlideFile.compute_fingerprint(path) != unreadable_fingerprint


def test_misspelt_class_or_repeated_key_stops_run(study):
    config = study / "config/config.yaml"
    valid_config = config.read_text()
    config.write_text(valid_config + "block_px: 300")
    assert "`block_px` is given twice" in study.expect_refusal().text
    config.write_text(valid_config + "classes: {tumuor: stroma}")
    assert "has the class 'tumuor'" in study.expect_refusal("model").text
