"""Run one job in this process, from its fingerprint file, and write its log."""

import argparse
import gc
import logging
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import import_module
from pathlib import Path

from morphoslide.core.atomic import replacement_hooks
from morphoslide.core.errors import InputError
from morphoslide.core.failures import ERROR_PREFIX, describe_disk_full, is_disk_full
from morphoslide.workflow import fingerprints
from morphoslide.workflow.preservation import track_replacement

# Set under Snakemake, which prints the errors from jobs' logs, and each cause only once.
QUIET_ERRORS_VARIABLE = "MORPHOSLIDE_QUIET_ERRORS"
# Jobs process blocks on their own threads, so each library gets one. Libraries read these on import.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")
_PER_SLIDE_RULES = (
    "detect_tissue",
    "segment",
    "label",
    "encode",
    "classify",
    "summarise",
    "slide_page",
    "map_patterns",
)
_PRELOADED_MODULES = (
    "onnxruntime",
    "morphoslide.analysis",
    "morphoslide.fitting",
    "morphoslide.extraction.block_processor",
    "morphoslide.quality.pixel_size",
    "morphoslide.slides.detection",
    "morphoslide.workflow.isolation",
    "morphoslide.model.file",
    "morphoslide.export.qupath",
    "morphoslide.export.ome",
    "morphoslide.report.slide_page",
    *(f"morphoslide.workflow.jobs.{rule_name}" for rule_name in _PER_SLIDE_RULES),
)

log = logging.getLogger("morphoslide")


def limit_library_threads() -> None:
    """Limit BLAS, OpenMP and OpenCV to one thread each. Call this before they are imported."""
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))


def prepare_process() -> None:
    """Configure a process that runs nothing but jobs."""
    limit_library_threads()
    # Imports create many permanent objects, and each garbage collection would traverse them.
    gc.set_threshold(1_000_000)
    logging.raiseExceptions = False  # on a full disk, each record would print a traceback


def preload_libraries(arguments: list[str]) -> None:
    """Load the modules, kernels and templates of the per-slide jobs, if `arguments` are for such a job."""
    if fingerprints.get_rule_name(_parse_arguments(arguments).fingerprint) in _PER_SLIDE_RULES:
        _load_per_slide_libraries()


def run_job(arguments: list[str]) -> int:
    """Run the job that the command-line `arguments` describe, and return its exit status.

    The working directory must be the study's. Process-wide state is restored afterwards.
    """
    options = _parse_arguments(arguments)
    with ExitStack() as stack:
        try:
            stack.enter_context(_attach_log_handler(_create_terminal_handler()))
            stack.enter_context(_attach_log_handler(logging.FileHandler(options.log, "w", "utf-8")))
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.INFO)
            _execute_job(options.fingerprint, fingerprints.JobContext(options.threads, options.annotated))
        except InputError as error:
            log.error("%s%s", ERROR_PREFIX, error)
            return 1
        except Exception as error:
            if isinstance(error, OSError) and is_disk_full(error):
                log.error(describe_disk_full(error))
            else:
                log.exception("%sThe job failed.", ERROR_PREFIX)
            return 1
        _log_resource_usage()
    return 0


@cache
def _load_per_slide_libraries() -> None:
    from morphoslide.core.compiled import load_cached_kernels
    from morphoslide.report.rendering import load_templates

    for module_name in _PRELOADED_MODULES:
        import_module(module_name)
    load_cached_kernels()
    load_templates()
    gc.freeze()


def _parse_arguments(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fingerprint", type=Path, help="the JSON file that holds the job's fields")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--log", type=Path, required=True)
    parser.add_argument("--annotated", action="store_true", help="fail if the slide is unusable")
    return parser.parse_args(arguments)


def _create_terminal_handler() -> logging.Handler:
    handler = logging.StreamHandler()
    handler.setLevel(logging.WARNING)
    if QUIET_ERRORS_VARIABLE in os.environ:
        handler.addFilter(lambda record: not record.getMessage().startswith(ERROR_PREFIX))
    return handler


@contextmanager
def _attach_log_handler(handler: logging.Handler) -> Iterator[None]:
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        with suppress(OSError):  # on a full disk, the final flush fails
            handler.close()


def _execute_job(fingerprint_path: Path, context: fingerprints.JobContext) -> None:
    job = fingerprints.read_job(fingerprint_path)
    replacement_hooks.append(track_replacement)
    try:
        fingerprints.mark_started(fingerprint_path, type(job))
        fingerprints.require_unchanged(job)
        job.run(context)
        fingerprints.require_unchanged(job)
        fingerprints.mark_done(fingerprint_path, job)
    finally:
        replacement_hooks.remove(track_replacement)


def _log_resource_usage() -> None:
    """Log the CPU time and peak memory, for sizing cluster requests and for the speed benchmark."""
    usages = [resource.getrusage(scope) for scope in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    cpu_seconds = sum(usage.ru_utime + usage.ru_stime for usage in usages)
    units_per_mb = 2**20 if sys.platform == "darwin" else 2**10
    peak_mb = max(usage.ru_maxrss for usage in usages) / units_per_mb
    log.info("Done in %.2f CPU seconds and %.0f MB.", cpu_seconds, peak_mb)
