"""Failures under Snakemake's SLURM executor, with mock commands and the profiles of the last release."""

import os
import signal
from pathlib import Path

import pytest

from mock_slurm import POLLING_ARGUMENTS, REFUSAL, install_commands
from studies import ANNOTATED, UNANNOTATED, wait_until

PROFILES = Path(__file__).parents[1] / "released/profiles"
ARGUMENTS = (
    *("--profile", PROFILES / "slurm", "--workflow-profile", PROFILES / "default"),
    *("--retries=0", *POLLING_ARGUMENTS),
)


def run_until_failure(study, outcome, *targets, **config):
    """Run `targets` on the mock cluster, check that no result is lost, and return the terminal's text."""
    expected_results = study.hash_results()
    environment = install_commands(study.path.parent / "slurm", outcome)
    text = study.expect_refusal(*targets, *ARGUMENTS, env=environment, **config).text
    assert study.hash_results() == expected_results
    return text


def test_refused_job_keeps_model_and_reruns_although_its_fingerprint_is_unchanged(study, subprocess_study):
    subprocess_study.edit_annotation(ANNOTATED[0])
    (labels,) = subprocess_study.hash_files(f"results/work/labels/*/{ANNOTATED[0]}.h5")
    study.run(labels)
    text = run_until_failure(subprocess_study, "refuse", "model")
    assert text.count(REFUSAL) == 1
    assert "logs/train.log" not in text
    assert (subprocess_study / "logs/train.log").read_text() == ""
    assert "train" in study.plan_run("model").rules


@pytest.mark.system
def test_refused_groups_keep_results_and_print_the_cause_once(subprocess_study):
    text = run_until_failure(subprocess_study, "refuse", "--forcerun", "classify", "cross_validate")
    assert text.count(REFUSAL) == 1
    assert (subprocess_study / "results/UNFINISHED.txt").exists()


@pytest.mark.system
@pytest.mark.parametrize("state", ["TIMEOUT", "CANCELLED"])
def test_killed_group_keeps_results_and_prints_its_state(subprocess_study, state):
    text = run_until_failure(subprocess_study, state, margin_um=70)
    assert f"SLURM status is: '{state}'" in text
    assert "slurmstepd: error" in text
    assert "logs/summarise" not in text


@pytest.mark.system
def test_job_that_fails_on_its_node_keeps_results_and_prints_its_error(subprocess_study):
    classes = "{stroma: tumour, necrosis: tumour}"
    subprocess_study.run(*subprocess_study.hash_files("results/work/labels/*/*.h5"), classes=classes)
    text = run_until_failure(subprocess_study, "run", "model", classes=classes)
    assert "Only one class" in text
    assert "train failed: see logs/train.log" in text


@pytest.mark.system
def test_group_that_fails_on_its_node_keeps_outputs_and_names_the_failed_member(subprocess_study):
    cache = subprocess_study / f"results/nuclei/unet/{UNANNOTATED}.h5"
    cache.write_bytes(cache.read_bytes()[:1000])
    text = run_until_failure(subprocess_study, "run", f"results/report/slides/{UNANNOTATED}")
    assert "is damaged" in text
    assert f"classify on {UNANNOTATED} failed" in text
    assert "logs/slide_page" not in text


@pytest.mark.system
def test_killed_snakemake_keeps_results_and_reruns_the_pending_job(subprocess_study, tmp_path):
    expected_results = subprocess_study.hash_results()
    environment = install_commands(tmp_path / "slurm", "pending")
    with subprocess_study.start("model", "--forcerun", "train", *ARGUMENTS, env=environment) as process:
        wait_until((tmp_path / "slurm/states").read_text, process)
        os.killpg(process.pid, signal.SIGKILL)
    assert subprocess_study.hash_results() == expected_results
    assert "train" in subprocess_study.plan_run("model").rules
