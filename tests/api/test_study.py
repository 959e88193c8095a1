import os
import shutil
import time
from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest
import yaml

import morphoslide
from morphoslide.api import study as study_module
from morphoslide.core.hdf5 import write_exclusion
from morphoslide.core.tables import read_table
from morphoslide.study import paths
from morphoslide.workflow.fingerprints import Fingerprint, mark_done, mark_started
from morphoslide.workflow.jobs import summarise, tabulate, train
from morphoslide.workflow.study_config import load_study
from studies import ANNOTATED, SLIDES, UNANNOTATED


def record_job(study, step, *, is_done, config=None, **wildcards):
    """Write the records of a job of `step` that has started, or is done, without running it."""
    with chdir(study.path):
        study_config = load_study(yaml.safe_load(Path("config/config.yaml").read_text()) | (config or {}))
        job = step.Job.from_study(study_config, **wildcards)
        fingerprint = Fingerprint.from_job(job, **wildcards)
        fingerprint.request_run()
        mark_started(fingerprint.path, step.Job)
        if is_done:
            mark_done(fingerprint.path, job)


def simulate_rewrite(path):
    future_time = time.time() + 60
    os.utime(path, (future_time, future_time))


def list_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def test_study_matches_analyse_without_slides_and_writes_nothing(study, result, tmp_path, monkeypatch):
    shutil.rmtree(study / "slides")
    times = list_modification_times(tmp_path)
    monkeypatch.chdir(tmp_path)
    reader = morphoslide.Study(study.path.name)
    monkeypatch.chdir(study / "config")

    pd.testing.assert_frame_equal(reader.read_nuclei(UNANNOTATED), result.nuclei, check_exact=True)
    pd.testing.assert_frame_equal(reader.read_patches(UNANNOTATED), result.map.table(), check_exact=True)
    pd.testing.assert_frame_equal(reader.slides, read_table(study / "results/slides.tsv"))
    pd.testing.assert_frame_equal(reader.patients, read_table(study / "results/patients.tsv"))
    outlines = reader.read_outlines(UNANNOTATED)
    assert outlines.index.equals(result.nuclei.index)
    assert outlines[1].centroid.x == pytest.approx(result.nuclei.loc[1, "x"], abs=0.5)
    assert reader.slide_ids == list(SLIDES)
    assert reader.model.classes == result.map.classes
    assert list_modification_times(tmp_path) == times


def test_directory_without_results_is_refused(tmp_path):
    with pytest.raises(morphoslide.InputError, match="holds no results"):
        morphoslide.Study(tmp_path)


def test_unknown_slide_gets_suggestion(finished_study):
    with pytest.raises(
        morphoslide.InputError, match=r"not a slide of this study. Did you mean 'synthetic03'"
    ):
        morphoslide.Study(finished_study.path).read_nuclei("synthetic3")


def test_slide_excluded_by_pipeline_reports_reason(study):
    write_exclusion(study / paths.SUMMARY.format(slide=UNANNOTATED), "The slide is blank.")
    reader = morphoslide.Study(study.path)
    assert reader.slide_ids == list(ANNOTATED)
    with pytest.raises(morphoslide.InputError, match=r"excluded.*The slide is blank"):
        reader.read_patches(UNANNOTATED)


def test_slide_excluded_in_sheet_hides_its_earlier_results(study):
    study.edit_sheet(UNANNOTATED, exclude="folded")
    record_job(study, tabulate, is_done=True)
    reader = morphoslide.Study(study.path)
    assert reader.slide_ids == list(ANNOTATED)
    with pytest.raises(morphoslide.InputError, match=r"excluded.*folded"):
        reader.read_nuclei(UNANNOTATED)


def test_partly_finished_study_reads_only_finished_slides(study):
    record_job(study, summarise, is_done=False, slide=UNANNOTATED)
    reader = morphoslide.Study(study.path)
    assert reader.slide_ids == list(ANNOTATED)
    assert len(reader.read_nuclei(ANNOTATED[0])) > 500
    assert reader.model.classes
    with pytest.raises(morphoslide.InputError, match="not a finished slide"):
        reader.read_nuclei(UNANNOTATED)
    with pytest.raises(morphoslide.InputError, match="unfinished or out of date"):
        _ = reader.slides


@pytest.mark.parametrize(
    ("rewritten_file", "expected_ids"),
    [
        (f"results/work/tissue/{UNANNOTATED}.h5", ANNOTATED),
        (f"results/nuclei/unet/{UNANNOTATED}.h5", ANNOTATED),
        (f"results/work/maps/{UNANNOTATED}.h5", ANNOTATED),
        ("results/model.h5", ()),
    ],
)
def test_results_older_than_their_sources_are_refused(study, rewritten_file, expected_ids):
    reader = morphoslide.Study(study.path)
    simulate_rewrite(study / rewritten_file)
    assert reader.slide_ids == list(SLIDES), "Times do not matter in a finished study, which may be a copy."
    record_job(study, train, is_done=True)
    assert reader.slide_ids == list(expected_ids)
    for read in (reader.read_nuclei, reader.read_patches, reader.read_outlines, lambda _: reader.patients):
        with pytest.raises(morphoslide.InputError, match="unfinished or out of date"):
            read(UNANNOTATED)


def test_deleted_cache_is_reported(study):
    (study / f"results/nuclei/unet/{UNANNOTATED}.h5").unlink()
    with pytest.raises(morphoslide.InputError, match="unfinished or out of date"):
        morphoslide.Study(study.path).read_nuclei(UNANNOTATED)


def test_cache_replaced_during_read_is_refused(study, monkeypatch):
    monkeypatch.setattr(study_module, "build_nuclei_table", lambda cache, *_: simulate_rewrite(cache))
    with pytest.raises(morphoslide.InputError, match="unfinished or out of date"):
        morphoslide.Study(study.path).read_nuclei(UNANNOTATED)


def test_frozen_model_is_loaded_only_while_unchanged(study):
    shutil.copy(study / "results/model.h5", study / "frozen.h5")
    record_job(study, tabulate, is_done=True, config={"model": "frozen.h5"})
    reader = morphoslide.Study(study.path)
    reader.model.renamed({"stroma": "other"}).save(study / "frozen.h5")
    with pytest.raises(morphoslide.InputError, match="has changed since the study applied it"):
        _ = reader.model


def test_study_without_classes_has_nuclei_but_no_patches(study):
    for slide_id in ANNOTATED:
        study.edit_sheet(slide_id, annotation="")
    record_job(study, summarise, is_done=True, slide=UNANNOTATED)
    record_job(study, tabulate, is_done=True)
    reader = morphoslide.Study(study.path)
    assert reader.model is None
    assert "tissue_class" not in reader.read_nuclei(UNANNOTATED)
    with pytest.raises(morphoslide.InputError, match="no tissue classes"):
        reader.read_patches(UNANNOTATED)
