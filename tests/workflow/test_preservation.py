"""Results that another version wrote, and files that the user edited, survive a rerun."""

import errno
import re
import shutil
from pathlib import Path

import pytest

from morphoslide.core import atomic
from morphoslide.core.atomic import write_atomically
from morphoslide.planning.location import PACKAGE
from morphoslide.study import paths
from morphoslide.workflow import preservation
from morphoslide.workflow.fingerprints import write_text
from studies import ANNOTATED, UNANNOTATED

REGIONS = Path("results/qupath/s.geojson")


@pytest.fixture
def job_process(tmp_path, monkeypatch):
    """An empty study as working directory, with replacements tracked as in a job."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(atomic, "replacement_hooks", [preservation.track_replacement])


def read_texts(directory):
    return sorted(path.read_text() for path in directory.rglob("*") if path.is_file())


def write_unrecorded(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.system
def test_upgrade_archives_results_once_and_names_the_archive(subprocess_study, tmp_path):
    package = shutil.copytree(PACKAGE, tmp_path / "code/morphoslide")
    (package / "new_module.py").write_text("# The version number is the same.\n")
    environment = {"PYTHONPATH": str(package.parent)}
    expected = {
        path.relative_to("results"): checksum
        for path, checksum in subprocess_study.hash_results().items()
        if path.parts[1] not in ("work", "nuclei")
    }
    assert {Path("model.h5"), Path("slides.tsv"), Path("evaluation/scores.tsv")} < set(expected)
    subprocess_study.edit_annotation(ANNOTATED[0])
    subprocess_study.plan_run(env=environment)
    assert not (subprocess_study / paths.PREVIOUS).exists()

    archive = re.search(
        r"kept in (results/previous/\S+)\.", subprocess_study.run("model", env=environment).text
    )[1]
    assert subprocess_study.hash_results()[Path(paths.MODEL)] != expected[Path("model.h5")]
    subprocess_study.run("model", env=environment, seed=1)
    archived = subprocess_study.hash_files("results/previous/**/*")
    assert {path.relative_to(archive): checksum for path, checksum in archived.items()} == expected
    assert not (subprocess_study / paths.EDITED).exists()


def test_first_job_of_another_version_archives_results(subprocess_study):
    (subprocess_study / paths.VERSION).write_text("morphoslide build 0\n")
    (subprocess_study / paths.PATIENTS).unlink()
    expected_table = (subprocess_study / paths.SLIDES).read_text()
    archive = re.search(r"kept in (results/previous/\S+)\.", subprocess_study.run(paths.PATIENTS).text)[1]
    assert (subprocess_study / archive / "slides.tsv").read_text() == expected_table


def test_rerun_keeps_edited_exports_and_names_the_copies(study):
    edited_paths = [f"qupath/{UNANNOTATED}.geojson", "qupath/suggested/mine.geojson", "survival/cox.tsv"]
    for path in edited_paths:
        (study / "results" / path).write_text(f"edited {path}")
    text = study.run(margin_um=70).text
    for path in edited_paths:
        copy = re.search(rf"results/{path} was edited.* kept as (\S+)", text)[1]
        assert (study / copy).read_text() == f"edited {path}"
    assert "Edited files are kept in results/edited: 3" in (study / paths.FINISHED).read_text()


def test_results_without_a_version_are_archived_and_archives_are_never_replaced(job_process, monkeypatch):
    assert preservation.archive_previous_version() is None
    paths.VERSION.unlink()
    names = ("patterns.h5", "survival/risk_score.json", "qupath/s.geojson")
    for name in (*names, "nuclei/unet/s.h5"):
        write_unrecorded(paths.RESULTS / name, f"old {name}")
    first_archive = preservation.archive_previous_version()
    write_text(REGIONS, "new")
    assert preservation.archive_previous_version() is None
    monkeypatch.setattr(preservation, "compute_package_digest", lambda: "next")
    assert (preservation.archive_previous_version() / "qupath/s.geojson").read_text() == "new"
    assert read_texts(first_archive) == sorted(f"old {name}" for name in names)
    assert not paths.EDITED.exists()


def test_every_edit_is_kept_and_no_unedited_file_is(job_process):
    for text in ("first", "second"):
        write_text(REGIONS, text)
    assert not paths.EDITED.exists()
    for text in ("edit 1", "edit 2"):
        with write_atomically(REGIONS) as temporary:
            temporary.write_text("third")
            REGIONS.write_text(text)  # saved while the job runs
    assert REGIONS.read_text() == "third"
    assert read_texts(paths.EDITED) == ["edit 1", "edit 2"]


def test_edit_survives_when_outdated_results_replace_each_other(job_process):
    write_text(REGIONS, "first")
    REGIONS.write_text("edit")
    for text in ("second", "third"):
        preservation.move_to_outdated(REGIONS)
        write_text(REGIONS, text)
    assert read_texts(paths.OUTDATED) == ["second"]
    assert read_texts(paths.EDITED) == ["edit"]


def test_edit_stays_in_place_when_it_cannot_be_copied(job_process, monkeypatch):
    def fail_to_copy(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_unrecorded(REGIONS, "edit")
    monkeypatch.setattr(Path, "copy", fail_to_copy)
    with pytest.raises(OSError, match="No space"):
        write_text(REGIONS, "new")
    assert read_texts(paths.RESULTS) == ["edit"]


def test_large_archived_file_survives_replacement(job_process, monkeypatch):
    monkeypatch.setattr(preservation, "_MAX_COPIED_BYTES", 1)
    write_unrecorded(REGIONS, "old")
    archive = preservation.archive_previous_version()
    assert REGIONS.samefile(archive / "qupath/s.geojson")
    write_text(REGIONS, "new")
    assert read_texts(archive) == ["old"]
