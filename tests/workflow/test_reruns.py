"""Which jobs rerun after each kind of change."""

import os
import shutil

import pytest

from morphoslide.core.tables import read_table
from morphoslide.planning.location import PACKAGE, WORKFLOW
from morphoslide.slides.files import compute_slide_keys
from morphoslide.synthetic.aperio import write_aperio
from morphoslide.synthetic.render import render_field
from morphoslide.workflow import source_digest
from morphoslide.workflow.fingerprints import SlideFile
from morphoslide.workflow.jobs import segment
from studies import ANNOTATED, SLIDES, UNANNOTATED

PER_SLIDE_RULES = {"detect_tissue", "segment", "classify", "summarise", "slide_page"}
COHORT_RULES = {"tabulate", "finish", "survival", "suggest", "report"}
REPORT_RULES = {"slide_page", "model_pictures", "suggest", "report", "finish"}


def test_unchanged_study_reruns_nothing_even_without_snakemake_metadata(study):
    assert not study.plan_run().jobs
    for path in [*study.path.glob("annotations/*"), *study.path.glob("config/*")]:
        path.touch()
    assert not study.plan_run().jobs
    shutil.rmtree(study / ".snakemake")
    assert not study.plan_run().jobs


def test_added_slide_runs_alone_and_keeps_other_rows(subprocess_study):
    original = (subprocess_study / "results/slides.tsv").read_text()
    shutil.copy(subprocess_study / f"slides/{UNANNOTATED}.svs", subprocess_study / "slides/{odd} $(name).svs")
    subprocess_study.edit_sheet("added", path="slides/{odd} $(name).svs", patient_id="P03")
    assert subprocess_study.run().jobs == {(rule, "added") for rule in PER_SLIDE_RULES} | {
        (rule, None) for rule in COHORT_RULES
    }
    assert (subprocess_study / "results/slides.tsv").read_text().startswith(original)
    assert subprocess_study.read_slides().loc["added"].equals(subprocess_study.read_slides().loc[UNANNOTATED])


def test_slide_replaced_by_older_file_reruns_alone(study):
    write_aperio(study / f"slides/{UNANNOTATED}.svs", render_field("stroma", size_um=200, mpp=0.5)[0], 0.5)
    os.utime(study / f"slides/{UNANNOTATED}.svs", (1e9, 1e9))
    assert study.plan_run().jobs == {(rule, UNANNOTATED) for rule in PER_SLIDE_RULES} | {
        (rule, None) for rule in COHORT_RULES
    }


def test_edited_annotation_retrains_without_segmenting(study):
    study.edit_annotation(ANNOTATED[0])
    plan = study.plan_run()
    assert plan.list_slides("label") == {ANNOTATED[0]}
    assert plan.list_slides("classify") == set(SLIDES)
    assert not plan.rules & {"detect_tissue", "segment", "dictionary", "encode"}


def test_block_method_reuses_caches_and_encodes_again_only_for_new_dictionary(study):
    shutil.rmtree(study / ".snakemake")
    assert not study.run("results/slides.tsv", method="context").rules & {"detect_tissue", "segment"}
    for change in ({"method": "mkspm"}, {"method": "context", "dictionary_size": 32}):
        rules = study.plan_run("results/slides.tsv", **change).rules
        assert rules == {"dictionary", "encode", "train", "classify", "summarise", "tabulate"}
    shutil.copy(study / f"annotations/{ANNOTATED[1]}.geojson", study / f"annotations/{ANNOTATED[0]}.geojson")
    assert not study.plan_run(method="context").rules & {"segment", "dictionary", "encode"}
    study.edit_sheet(UNANNOTATED, annotation=f"annotations/{ANNOTATED[0]}.geojson")
    plan = study.plan_run(method="context")
    assert plan.list_slides("encode") == set(SLIDES)
    assert plan.list_slides("segment") == set()


def test_switching_segmenter_back_reuses_first_cache(study):
    original = study.hash_files("results/*.tsv")
    assert study.run("results/slides.tsv", segmenter="srcd").list_slides("segment") == set(SLIDES)
    assert study.hash_files("results/*.tsv") != original
    shutil.rmtree(study / ".snakemake")
    assert not study.run("results/slides.tsv").rules & {"detect_tissue", "segment"}
    assert study.hash_files("results/*.tsv") == original


def test_edited_clinical_table_reruns_only_survival_and_report(study):
    path = study / "config/clinical.tsv"
    path.write_text(path.read_text() + "P99\t50\t100\t1\n")
    assert study.plan_run().rules == {"survival", "report", "finish"}


@pytest.fixture
def package_copy(tmp_path, monkeypatch):
    """A copy of the package, whose files are hashed in place of the installed ones."""
    package = shutil.copytree(PACKAGE, tmp_path / "morphoslide", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(source_digest, "PACKAGE", package)
    return package


def append_newlines(files):
    for path in files:
        path.write_text(path.read_text() + "\n")


def test_edited_or_moved_source_reruns_everything_but_pixel_passes(study, package_copy):
    append_newlines(package_copy.rglob("*.py"))
    (package_copy / "nuclei/voronoi.py").rename(package_copy / "nuclei/regions.py")
    rules = study.plan_run().rules
    assert {"label", "train", "classify", "tabulate", "report"} <= rules
    assert not rules & {"detect_tissue", "segment"}


@pytest.mark.parametrize(
    ("pattern", "expected_rules"),
    [
        ("report/templates/*.css", REPORT_RULES),
        ("report/templates/*.html", REPORT_RULES),
        ("export/ome.py", COHORT_RULES | {"summarise", "slide_page"}),
        ("viewer/*.py", set()),
        ("commands/*.py", set()),
    ],
)
def test_edited_source_reruns_only_jobs_that_can_depend_on_it(study, package_copy, pattern, expected_rules):
    files = list(package_copy.glob(pattern))
    assert files
    append_newlines(files)
    assert study.plan_run().rules == expected_rules


def test_incremented_version_reruns_its_pixel_pass(study, monkeypatch):
    monkeypatch.setattr(segment.Job, "VERSION", segment.Job.VERSION + 1)
    plan = study.plan_run()
    assert plan.list_slides("segment") == set(SLIDES)
    assert plan.list_slides("detect_tissue") == set()


def test_edited_shell_command_reruns_nothing(study, tmp_path, monkeypatch):
    rules_directory = shutil.copytree(WORKFLOW / "rules", tmp_path / "rules")
    shutil.copy(WORKFLOW / "Snakefile", tmp_path)
    for path in rules_directory.glob("*.smk"):
        path.write_text(path.read_text().replace("--threads {threads}", "--threads={threads}"))
    monkeypatch.setattr("in_process.WORKFLOW", tmp_path)
    assert not study.plan_run().jobs


@pytest.mark.parametrize("size", [5000, 9_000_000])
def test_fingerprints_follow_swapped_slides_of_equal_size_and_mtime(tmp_path, monkeypatch, size):
    monkeypatch.chdir(tmp_path)
    first = tmp_path / "a.svs"
    second = tmp_path / "b.svs"
    for path, middle in ((first, b"a"), (second, b"b")):
        path.write_bytes(bytes(size) + middle * (size // 10) + bytes(size))
        os.utime(path, (1e9, 1e9))
    original = SlideFile.compute_fingerprint(first), SlideFile.compute_fingerprint(second)
    temporary_path = first.rename(tmp_path / "temporary_path")
    second.rename(first)
    temporary_path.rename(second)
    assert (SlideFile.compute_fingerprint(second), SlideFile.compute_fingerprint(first)) == original
    assert original[0] != original[1]


def test_table_without_annotations_is_rebuilt_when_they_return(study):
    original = study.hash_files("results/*.tsv")
    sheet = (study / "config/slides.tsv").read_text()
    for slide in ANNOTATED:
        study.edit_sheet(slide, annotation="")
    study.run("results/slides.tsv")
    assert "fraction_tumour" not in study.read_slides()
    (study / "config/slides.tsv").write_text(sheet)
    shutil.rmtree(study / ".snakemake")
    study.run("results/slides.tsv")
    assert study.hash_files("results/*.tsv") == original


@pytest.mark.parametrize(
    ("file", "rule"),
    [
        ("evaluation/confusion.tsv", "cross_validate"),
        ("survival/kaplan_meier_without_training.tsv", "survival"),
        ("report/figures/cox.svg", "report"),
        (f"report/slides/{UNANNOTATED}/overview.jpg", "slide_page"),
    ],
)
def test_deleted_result_is_rebuilt(study, file, rule):
    (study / "results" / file).unlink()
    rules = study.plan_run().rules
    assert rule in rules
    assert not rules & {"segment", "train"}


def test_frozen_model_moves_old_evaluation_and_segments_nothing(study):
    shutil.copy(study / "results/model.h5", study / "frozen.h5")
    # Another cohort, whose patient has the id of one that the model was trained on.
    for slide in ANNOTATED:
        study.edit_sheet(slide, exclude="yes", patient_id="other")
    study.edit_sheet(UNANNOTATED, patient_id="P01")
    assert "segment" not in study.run(model="frozen.h5", clinical="").rules
    assert not (study / "results/evaluation").exists()
    assert (study / "results/outdated/evaluation/scores.tsv").exists()
    patients = read_table(study / "results/patients.tsv").set_index("patient_id")
    assert patients["used_in_training"].to_dict() == {"other": True, "P01": False}


def test_replaced_companion_file_changes_slide_fingerprint(tmp_path):
    (tmp_path / "slide").mkdir()
    for name in ("slide.mrxs", "slide/Slidedat.ini", "slide/Data0000.dat"):
        (tmp_path / name).write_text("first")
    original = SlideFile.compute_fingerprint(tmp_path / "slide.mrxs")
    os.utime(tmp_path / "slide/Data0000.dat", (1e9, 1e9))
    assert SlideFile.compute_fingerprint(tmp_path / "slide.mrxs") != original


def test_results_absent_from_config_are_moved_to_outdated(study):
    study.edit_sheet(UNANNOTATED, exclude="folded")
    study.edit_sheet("renamed", path=f"slides/{ANNOTATED[0]}.svs", exclude="a copy")
    study.run(clinical="")
    for name in (
        f"predictions/{UNANNOTATED}.tsv",
        f"qupath/{UNANNOTATED}.geojson",
        f"report/slides/{UNANNOTATED}",
        "survival",
    ):
        assert not (study / "results" / name).exists()
        assert (study / "results/outdated" / name).exists()
    assert (study / f"results/predictions/{ANNOTATED[0]}.tsv").exists()
    assert study.read_slides().loc["renamed", "used_in_training"]


def test_slide_directory_and_its_file_share_a_key(tmp_path):
    (tmp_path / "1.dcm").write_bytes(b"label")
    (tmp_path / "2.dcm").write_bytes(b"the whole scan")
    assert set(compute_slide_keys(tmp_path)) & set(compute_slide_keys(tmp_path / "1.dcm"))
