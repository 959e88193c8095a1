"""Run the workflow in the test's process, without the start-up time of Snakemake and of each job.

Snakemake itself reads the Snakefile, builds the DAG, decides which jobs must run and records their metadata.
Only its scheduler and executor are replaced: each job's command line goes to `run_job`, in topological order.
"""

import io
import os
import shlex
from contextlib import chdir, contextmanager, redirect_stderr
from pathlib import Path
from unittest.mock import patch

from snakemake.api import SnakemakeApi
from snakemake.cli import parse_config
from snakemake.settings.enums import Quietness
from snakemake.settings.types import (
    ConfigSettings,
    DAGSettings,
    ExecutionSettings,
    OutputSettings,
    ResourceSettings,
    SharedFSUsage,
    StorageSettings,
)

from morphoslide.planning.location import WORKFLOW
from morphoslide.workflow import isolation
from morphoslide.workflow.preservation import archive_previous_version, describe_archive
from morphoslide.workflow.runner import QUIET_ERRORS_VARIABLE, run_job

_OPTIONS = {"--dry-run", "--forceall"}


def run_workflow(directory, arguments, overrides, cores):
    """Return the exit status, the terminal's text, and the (rule, slide) of each job that started.

    `arguments` are targets and `_OPTIONS`. `overrides` are the values of Snakemake's `--config`.
    """
    targets = [argument for argument in arguments if argument not in _OPTIONS]
    assert not any(target.startswith("-") for target in targets), "Other options need `SubprocessStudy`."
    terminal = io.StringIO()
    try:
        with (
            redirect_stderr(terminal),
            plan_jobs(directory, targets, overrides, cores, force_all="--forceall" in arguments) as jobs,
        ):
            if "--dry-run" in arguments:
                status = 0
            else:
                status, jobs = _execute_jobs(jobs, terminal)
            return status, terminal.getvalue(), {(job.rule.name, job.wildcards.get("slide")) for job in jobs}
    except SystemExit as error:  # planning refused the study
        return error.code, terminal.getvalue(), set()


@contextmanager
def plan_jobs(directory, targets, overrides=(), cores=2, *, force_all=False):
    """Yield Snakemake's jobs that must run, in topological order, with `directory` as working directory."""
    with (
        chdir(directory),
        patch.dict(os.environ),
        SnakemakeApi(OutputSettings(quiet={Quietness.ALL})) as api,
    ):
        workflow_api = api.workflow(
            ResourceSettings(cores=cores),
            ConfigSettings(config=parse_config(list(overrides))),
            StorageSettings(shared_fs_usage=SharedFSUsage.all() - {SharedFSUsage.SOURCE_CACHE}),
            snakefile=WORKFLOW / "Snakefile",
        )
        workflow_api.dag(DAGSettings(targets=targets, forceall=force_all))
        # The public API can print a DAG, but does not return one.
        workflow = workflow_api._workflow
        workflow.execution_settings = ExecutionSettings()
        workflow._prepare_dag(forceall=force_all, ignore_incomplete=True, lock_warn_only=True)
        workflow._build_dag()
        dag = workflow.dag
        yield [job for level in dag.toposorted() for job in sorted(level) if dag.needrun(job) and job.output]


def _execute_jobs(jobs, terminal):
    """Run each job whose dependencies succeed, as under `keep-going`. Return the status and those jobs."""
    os.environ.pop(QUIET_ERRORS_VARIABLE, None)  # there is no executor to print errors from the logs
    if jobs and (archive := archive_previous_version()):
        print(describe_archive(archive), file=terminal)
    started_jobs = []
    incomplete_jobs = set()
    for job in jobs:
        if incomplete_jobs.isdisjoint(job.dag.job_dependencies(job)):
            started_jobs.append(job)
            if _execute_job(job):
                continue
        incomplete_jobs.add(job)
    return int(bool(incomplete_jobs)), started_jobs


def _execute_job(job):
    """Run `job`, record it as Snakemake's executor would, and return whether it succeeded."""
    workflow = job.dag.workflow
    workflow.iocache.deactivate()
    for path in (*job.output, *job.log):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    _python, option, module, *arguments = shlex.split(job.shellcmd)
    assert (option, module) == ("-m", "morphoslide.workflow")
    # Forking this multi-threaded process could deadlock. test_isolation.py tests the child process.
    with patch.object(isolation, "_call_in_child", lambda function: function()):
        succeeded = run_job(arguments) == 0
    if succeeded:
        for path in job.output:
            assert Path(path).exists(), f"{job.rule.name} did not write {path}."
            path.touch()
    workflow.async_run(workflow.persistence.finished(job))
    return succeeded
