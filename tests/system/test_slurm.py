import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mock_slurm import POLLING_ARGUMENTS
from morphoslide.planning.location import WORKFLOW
from studies import SLIDES, SubprocessStudy

pytestmark = pytest.mark.system


def run_on_cluster(study, cluster_directory, *arguments):
    """Run Snakemake beside a new cluster. Return the finished process and the cluster jobs' states."""
    process = subprocess.run(
        [
            *(Path(__file__).with_name("one_node_slurm.sh"), cluster_directory),
            *SubprocessStudy(study.path).build_command(
                *arguments, "--profile", WORKFLOW / "profiles/slurm", *POLLING_ARGUMENTS, cores=4
            ),
        ],
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"},
        stderr=subprocess.PIPE,
        text=True,
        timeout=1200,
    )
    return process, re.findall(r"JobState=(\w+)", (cluster_directory / "jobs.txt").read_text())


def test_failed_job_keeps_results_and_prints_its_error(study, tmp_path):
    with (study / "config/config.yaml").open("a") as config:
        config.write("classes: {stroma: tumour, necrosis: tumour}\n")
    study.run(*study.hash_files("results/work/labels/*/*.h5"))
    expected_results = study.hash_results()
    process, states = run_on_cluster(study, tmp_path / "cluster", "model", "--retries=1")
    assert (process.returncode, states) == (1, ["FAILED", "FAILED"]), process.stderr
    assert process.stderr.count("Only one class") == 1
    assert study.hash_results() == expected_results
    assert "train" in study.plan_run("model").rules


def test_refused_partition_keeps_results_and_prints_the_cause(study, tmp_path):
    expected_results = study.hash_results()
    arguments = "--forcerun", "train", "--default-resources", "slurm_partition=absent"
    process, states = run_on_cluster(study, tmp_path / "cluster", *arguments)
    assert (process.returncode, states) == (1, []), process.stderr
    assert process.stderr.count("invalid partition specified: absent") == 1
    assert study.hash_results() == expected_results


def test_cluster_run_gives_same_tables_as_local_run(finished_study, study, tmp_path):
    for directory_name in ("results", "logs", ".snakemake"):
        shutil.rmtree(study / directory_name)
    process, states = run_on_cluster(study, tmp_path / "cluster")
    assert process.returncode == 0, process.stderr

    tables = study.hash_files("results/**/*.tsv")
    assert Path("results/slides.tsv") in tables
    assert tables == finished_study.hash_files("results/**/*.tsv")
    assert set(states) == {"COMPLETED"}
    # At least three rules were grouped across all the slides.
    assert len(states) <= len(list(study.path.glob("logs/**/*.log"))) - 3 * (len(SLIDES) - 1)
    assert not study.plan_run().jobs
