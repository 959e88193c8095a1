"""The workflow as Snakemake sees it: the rules' files, its lint, its use as a module, and the terminal."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from in_process import plan_jobs
from morphoslide.cli import main
from morphoslide.planning.location import WORKFLOW
from morphoslide.synthetic import study as synthetic_study
from morphoslide.workflow.fingerprints import UserFile, list_job_files, read_job
from studies import ANNOTATED, SLIDES


def run_snakemake(directory, *arguments):
    command = [sys.executable, "-m", "snakemake", "--cores", "2", *map(str, arguments)]
    return subprocess.run(command, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def check_declared_files(jobs):
    """Assert that the rule of each of Snakemake's `jobs` declares every result that the job names."""
    for job in jobs:
        if job.rule.name == "finish":  # it names results in order to move them
            continue
        declared_paths = [Path(path) for path in (*job.input, *job.output)]
        for file in list_job_files(read_job(Path(job.input.fingerprint))):
            path = file.path if isinstance(file, UserFile) else file
            if path.is_relative_to("results"):
                is_declared = any(declared.is_relative_to(path) for declared in declared_paths)
                assert is_declared, (job.rule.name, path)


def test_rules_declare_slides_annotations_and_every_result_of_their_jobs(study):
    overrides = ["export_nuclei=True", "export_anndata=True", "method=context"]
    with plan_jobs(study.path, ["all", "experiments"], overrides, force_all=True) as jobs:
        inputs = {(job.rule.name, str(path)) for job in jobs for path in job.input}
        assert ("segment", f"slides/{SLIDES[0]}.svs") in inputs
        assert ("label", f"annotations/{ANNOTATED[0]}.geojson") in inputs
        assert len({job.rule.name for job in jobs}) > 16
        check_declared_files(jobs)


def test_pattern_rules_declare_every_result_of_their_jobs(study):
    for slide in ANNOTATED:
        study.edit_sheet(slide, annotation="")
    with plan_jobs(study.path, ["all"], force_all=True) as jobs:
        assert {"find_patterns", "map_patterns"} <= {job.rule.name for job in jobs}
        check_declared_files(jobs)


def test_params_show_the_values_of_the_job(study):
    with plan_jobs(study.path, ["nuclei"], ["block_px=300"]) as jobs:
        assert [job.params.block_px for job in jobs] == [300] * len(SLIDES)
        annotated_slides = {job.wildcards.slide for job in jobs if "--annotated" in job.shellcmd}
        assert annotated_slides == set(ANNOTATED)


def test_lint_reports_only_missing_conda_environments(subprocess_study):
    lines = subprocess_study.try_run("--lint").text.splitlines()
    assert {line.strip() for line in lines if line.strip().startswith("* ")} == {
        "* Specify a conda environment or container for each rule.:"
    }


def test_workflow_runs_as_snakemake_module(study, finished_study):
    (study / "Snakefile").write_text(f"""
configfile: "config/config.yaml"
module slides:
    snakefile: "{WORKFLOW / "Snakefile"}"
    config: config
use rule * from slides as slides_*
""")
    (study / "results/slides.tsv").unlink()
    shutil.rmtree(study / "results/predictions")
    process = run_snakemake(study.path, "slides_all")
    assert process.returncode == 0, process.stdout
    assert "rule slides_classify" in process.stdout
    assert study.hash_files("results/**/*.tsv") == finished_study.hash_files("results/**/*.tsv")


def test_snakemake_prints_progress_and_gives_same_tables_as_in_process_run(subprocess_study, finished_study):
    for directory_name in ("results", "logs", ".snakemake"):
        shutil.rmtree(subprocess_study / directory_name)
    text = subprocess_study.run().text
    assert len(text.splitlines()) < 25
    assert "results/work" not in text
    for line in (
        "classify: 3 of 3 slides",
        "3 of 3 slides analysed",
        "held out by patient",
        "report/index.html",
    ):
        assert line in text
    assert subprocess_study.hash_files("results/**/*.tsv") == finished_study.hash_files("results/**/*.tsv")
    assert not subprocess_study.plan_run().jobs


@pytest.mark.parametrize(("directory", "arguments"), [(".", ["--directory", "d"]), ("d", [])])
def test_demo_runs_outside_checkout(tmp_path, monkeypatch, directory, arguments):
    write_study = synthetic_study.write_study

    def write_small_study(study_directory):
        return write_study(study_directory, slides=1, annotated=0, size_um=200)

    monkeypatch.setattr(synthetic_study, "write_study", write_small_study)
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "d"]) == 0
    assert (tmp_path / "profiles/default/config.yaml").exists()
    assert "rule segment" in run_snakemake(tmp_path / directory, "--dry-run", *arguments).stdout


def test_planning_imports_no_slow_library(study):
    slow_modules = "{'numba', 'scipy', 'sklearn', 'onnxruntime'}"  # Snakemake's SLURM plugin imports pandas
    (study / "Snakefile").write_text(
        f'include: "{WORKFLOW / "Snakefile"}"\nimport sys\nprint("loaded", {slow_modules} & set(sys.modules))'
    )
    assert "loaded set()" in run_snakemake(study.path, "all", "--dry-run").stdout
