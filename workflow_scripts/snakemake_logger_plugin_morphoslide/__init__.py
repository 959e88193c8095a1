"""A logger that prints progress in slides, and errors. Snakemake discovers it by this module's name.

Dry runs, `--verbose` and `--printshellcmds` get Snakemake's usual output, and .snakemake/log/ always does.
"""

import logging
import sys
import time
from collections import Counter
from logging import LogRecord
from types import TracebackType

from snakemake_interface_logger_plugins.base import LogHandlerBase
from snakemake_interface_logger_plugins.common import LogEvent

from morphoslide.core.failures import (
    ERROR_PREFIX,
    INTERRUPTED_MESSAGE,
    describe_disk_full,
    find_disk_full_error,
)

_SECONDS_BETWEEN_LINES = 10
# Each job of a failed group has a JOB_ERROR of its own.
_ROUTINE_EVENTS = set(LogEvent) - {LogEvent.ERROR, LogEvent.JOB_ERROR}
_ROUTINE_LINES = (
    "Select jobs",
    "Building DAG",
    "Using ",
    "Assuming ",
    "host:",
    "Provided ",
    "Elapsed time",
    "RuleException:\nCalledProcessError",  # morphoslide.workflow.hooks prints the cause
)
_INTERRUPTED_LINES = (INTERRUPTED_MESSAGE, "Terminating processes on user request")


class LogHandler(LogHandlerBase):
    writes_to_stream = True
    writes_to_file = False
    has_filter = False
    has_formatter = False
    needs_rulegraph = False

    def __post_init__(self) -> None:
        self._job_counts: dict[str, int] = {}
        self._jobs: dict[int, tuple[str, str]] = {}  # by id, the rule and slide of each that has a log
        self._finished_counts: Counter[str] = Counter()
        self._last_line_time = 0.0
        self._is_stopping = False
        # On a full disk, Snakemake's log file would print a traceback for each record.
        logging.raiseExceptions = False
        # Snakemake catches Ctrl-C only while it schedules jobs.
        sys.excepthook = self._print_uncaught_exception

    def emit(self, record: LogRecord) -> None:
        settings = self.common_settings
        is_plain = settings.dryrun or settings.verbose or settings.printshellcmds or settings.debug_dag
        line = self.format(record) if is_plain else self._format_briefly(record)
        if line:
            print(line, file=sys.stdout if settings.stdout else sys.stderr, flush=True)

    def _format_briefly(self, record: LogRecord) -> str:
        """Return the line to print for `record`, or "" to print nothing."""
        fields = vars(record)
        event = fields.get("event")
        if self._is_stopping:  # all that follows is a consequence
            return ""
        if stop_message := _get_stop_message(record.getMessage()):
            self._is_stopping = True
            return stop_message
        if event == LogEvent.RUN_INFO:
            self._job_counts = fields.get("stats", {})
        elif event == LogEvent.JOB_INFO and fields["log"]:
            self._jobs[fields["jobid"]] = fields["rule_name"], fields["wildcards"].get("slide", "")
        elif event == LogEvent.JOB_FINISHED and fields["job_id"] in self._jobs:
            return self._record_progress(*self._jobs[fields["job_id"]])
        elif event == LogEvent.JOB_ERROR and "-m morphoslide.workflow" in (fields.get("shellcmd") or ""):
            return self.format(record) if self.common_settings.show_failed_logs else ""
        is_routine = event in _ROUTINE_EVENTS or record.getMessage().startswith(_ROUTINE_LINES)
        return "" if is_routine else self.format(record)

    def _record_progress(self, rule: str, slide: str) -> str:
        self._finished_counts[rule] += 1
        finished_count = self._finished_counts[rule]
        job_count = self._job_counts.get(rule, 0)
        is_throttled = time.monotonic() < self._last_line_time + _SECONDS_BETWEEN_LINES
        if rule == "finish" or (finished_count < job_count and is_throttled):
            return ""
        self._last_line_time = time.monotonic()
        return f"{rule}: {finished_count} of {job_count} slides" if slide else f"{rule}: done"

    def _print_uncaught_exception(
        self, error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if not isinstance(error, KeyboardInterrupt):
            sys.__excepthook__(error_type, error, traceback)
        elif not self._is_stopping:
            print(INTERRUPTED_MESSAGE, file=sys.stderr)


def _get_stop_message(text: str) -> str:
    """Return the one message to print if `text` reports Ctrl-C or a full disk, and otherwise ""."""
    if text.startswith(_INTERRUPTED_LINES):
        return INTERRUPTED_MESSAGE
    if error := find_disk_full_error(text):
        return text if text.startswith(ERROR_PREFIX) else describe_disk_full(error)
    return ""
