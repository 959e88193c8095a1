"""Overrides of how Snakemake selects and starts this workflow's jobs and handles their failure.

Jobs replace their outputs atomically, so Snakemake must leave those alone, and no option makes it do so.
`keep-incomplete` still removes outputs before a job. `update()` copies them without atomicity, and not at
all for a job that never reaches a node. Rules of an importing workflow keep Snakemake's behaviour.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partialmethod
from pathlib import Path
from typing import Any

from snakemake.jobs import Job
from snakemake.logging import logger
from snakemake.persistence import PersistenceBase
from snakemake_interface_executor_plugins.executors.base import AbstractExecutor

from morphoslide.core.failures import (
    ERROR_PREFIX,
    INTERRUPTED_MESSAGE,
    describe_disk_full,
    find_disk_full_error,
    probe_disk,
)
from morphoslide.study import paths
from morphoslide.workflow import fingerprints
from morphoslide.workflow.preservation import archive_previous_version, describe_archive
from morphoslide.workflow.runner import QUIET_ERRORS_VARIABLE

_CLUSTER_LOG_LINE_COUNT = 5

_printed_messages: set[str] = set()


@cache
def install_hooks() -> None:
    os.environ[QUIET_ERRORS_VARIABLE] = "1"
    for owner, name, override in (
        (Job, "remove_existing_output", _skip_removal),
        (Job, "cleanup", _skip_removal),
        (PersistenceBase, "_code_changed", _ignore_command_change),
        (AbstractExecutor, "run_job_pre", _start_job),
        (AbstractExecutor, "report_job_error", _report_failure),
    ):
        setattr(owner, name, partialmethod(override, getattr(owner, name)))


def _get_fingerprint_path(job: Job) -> Path | None:
    """Return the fingerprint of `job`, or None if its rule is not one of this workflow's."""
    fingerprint = job.input.get("fingerprint")
    if isinstance(fingerprint, str) and Path(fingerprint).is_relative_to(paths.FINGERPRINTS):
        return Path(fingerprint)
    return None


def _list_members(job: Any) -> dict[Job, Path]:
    """Map this workflow's jobs in `job`, which may be a group, to their fingerprints."""
    members = job if job.is_group() else [job]
    return {member: fingerprint for member in members if (fingerprint := _get_fingerprint_path(member))}


async def _skip_removal(job: Job, original: Callable[..., Any], *arguments: Any) -> None:
    if not _get_fingerprint_path(job):
        await original(job, *arguments)


def _ignore_command_change(
    persistence: Any, original: Callable[..., bool], job: Job, file: Any = None
) -> bool:
    """Ignore edits of a rule's `shell` text, which would otherwise segment every slide again."""
    return not _get_fingerprint_path(job) and original(persistence, job, file)


def _start_job(executor: Any, original: Callable[..., None], job: Any) -> None:
    """Invalidate the outputs and the log of `job` before it is submitted, since it may never run.

    Snakemake records a failed job's inputs as if it had succeeded, and would take its outputs for current.
    """
    workflow = executor.workflow
    if workflow.is_main_process and not (workflow.dryrun or workflow.touch):
        for member, fingerprint in _list_members(job).items():
            _archive_once()
            job_class = fingerprints.import_job_class(fingerprints.get_rule_name(fingerprint))
            fingerprints.mark_started(fingerprint, job_class)
            Path(member.log[0]).unlink(missing_ok=True)
    original(executor, job)


@cache
def _archive_once() -> None:
    if archive := archive_previous_version():
        logger.warning(describe_archive(archive))


def _report_failure(
    executor: Any, original: Callable[..., None], job_info: Any, msg: str | None = None, **details: Any
) -> None:
    """Print the cause of a failure. `msg` is the executor's message, which Snakemake drops for a group."""
    members = list(_list_members(job_info.job))
    exit_status = _get_exit_status()
    if members and exit_status in (-signal.SIGINT, 128 + signal.SIGINT):
        _print_once(INTERRUPTED_MESSAGE)
    elif members:
        cluster_logs = [Path(path) for path in details.get("aux_logs") or [] if path]
        messages = _describe_failure(members, exit_status, msg or "", cluster_logs)
        disk_errors = [message for message in messages if find_disk_full_error(message)]
        if disk_errors:
            messages = disk_errors[:1]
            # Despite `keep-going`: every further job would do its work and then fail to write it.
            executor.workflow.scheduler.exit_gracefully()
        for message in messages:
            _print_once(message)
    original(executor, job_info, msg, **details)


def _get_exit_status() -> int | None:
    """Return the exit status of the local job whose exception is being handled; None for a cluster job."""
    error = getattr(sys.exception(), "__context__", None)
    return error.returncode if isinstance(error, subprocess.CalledProcessError) else None


def _describe_failure(
    jobs: Sequence[Job], exit_status: int | None, executor_message: str, cluster_logs: list[Path]
) -> list[str]:
    """Return the errors in the logs of `jobs`; or if there are none, what the executor reports."""
    messages = []
    for job in jobs:
        if error := read_logged_error(Path(job.log[0])):
            messages += [error, f"{_describe_job(job)} failed: see {job.log[0]}"]
    if messages:
        return messages
    if disk_error := probe_disk(Path()):  # the job could not write its log either
        return [describe_disk_full(disk_error)]
    if exit_status:
        reason = signal.strsignal(-exit_status) if exit_status < 0 else f"exit status {exit_status}"
        return [f"{_describe_job(jobs[0])} failed: {reason}."]
    # The submission command differs for each job. Snakemake's own log has it.
    cause = executor_message.partition("\n    sbatch call:")[0]
    if cause and not cluster_logs:
        return [f"{ERROR_PREFIX}{cause} Earlier results are kept."]
    name = _describe_job(jobs[0]) if len(jobs) == 1 else f"A group of {len(jobs)} jobs"
    lines = [f"{name} failed. {cause}".strip()]
    for path in cluster_logs:
        tail = read_logged_error(path) or "\n".join(_read_log(path).splitlines()[-_CLUSTER_LOG_LINE_COUNT:])
        lines += [f"From {path}:", tail] if tail else []
    return ["\n".join(lines)]


def _describe_job(job: Job) -> str:
    slide = job.wildcards.get("slide")
    return f"{job.rule.name} on {slide}" if slide else str(job.rule.name)


def _read_log(path: Path) -> str:
    with suppress(OSError):
        return path.read_text("utf-8", errors="replace")
    return ""


def read_logged_error(path: Path) -> str:
    """Return the log at `path` from its first error message onwards, or "" if it has none."""
    _, prefix, message = f"\n{_read_log(path)}".partition(f"\n{ERROR_PREFIX}")
    return f"{prefix}{message}".strip()


def _print_once(message: str) -> None:
    if message not in _printed_messages:
        _printed_messages.add(message)
        logger.error(message)
