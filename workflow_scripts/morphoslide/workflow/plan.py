"""The functions that the rules call: each job's files, parameters, fingerprint and resources."""

import shlex
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from snakemake.io import ancient

from morphoslide.core.errors import InputError, SlideError, build_annotated_slide_error, raise_problems
from morphoslide.core.failures import ERROR_PREFIX, describe_disk_full, is_disk_full
from morphoslide.model.methods import BLOCKS
from morphoslide.study.settings import find_repeated_keys
from morphoslide.tissue.grids import require_field_size
from morphoslide.workflow import fork_server, outputs
from morphoslide.workflow.fingerprints import BaseJob, Fingerprint, UserFile, is_done, list_job_files
from morphoslide.workflow.hooks import install_hooks
from morphoslide.workflow.inputs import SegmentationFiles
from morphoslide.workflow.jobs import detect_tissue
from morphoslide.workflow.study_config import StudyConfig, find_slide_file_problems, load_study

# Beyond this, one slide's threads wait for each other, and it is faster to run slides in parallel.
_MAX_EFFICIENT_THREADS = 8
_CLUSTER_THREADS = 4
_SAMPLED_EXAMPLE_COUNT = 20

type InputFunction = Callable[[Any], list[str]]


class Plan:
    """The jobs of one study, built on demand as Snakemake resolves the rules' wildcards.

    A `job_module` is a module of `morphoslide.workflow.jobs`. Snakemake reruns no job for a change in a
    `params` function that takes `input`, so all of them take it: only the fingerprint reruns a job.
    """

    def __init__(self, config: Mapping[str, Any], workflow: Any) -> None:
        self._workflow = workflow
        self._jobs: dict[tuple[object, ...], tuple[BaseJob, Path]] = {}
        install_hooks()
        with _exit_without_traceback():
            raise_problems(
                [problem for file in workflow.configfiles for problem in find_repeated_keys(Path(file))]
            )
            self.study = load_study(config)
            if workflow.is_main_process:
                _require_safe_to_run(self.study)
                _store_all_weights(self.study)

    @property
    def _is_on_cluster(self) -> bool:
        return bool(self._workflow.remote_exec or self._workflow.non_local_exec)

    def prepare_local_execution(self) -> None:
        """Start the fork server and lift Snakemake's job rate limit, unless jobs go to a cluster."""
        if not self._is_on_cluster:
            fork_server.start_fork_server()
            # The limit is for clusters, and no option lifts it. Under it, each finished job makes Snakemake
            # inspect all pending jobs once more every second, which soon occupies a core.
            self._workflow.scheduler.job_rate_limiter = None

    def get_target_files(self, target: str) -> InputFunction:
        """Return an input function for the results that `target` builds."""

        def list_files(wildcards: Any) -> list[str]:
            with _exit_without_traceback():
                return list(map(str, outputs.list_target_paths(self.study, target)))

        return list_files

    def select_outputs(self, *patterns: str) -> list[str]:
        """Return those of the output `patterns` that this study has."""
        return outputs.select_patterns(self.study, *patterns)

    def get_fingerprint(self, job_module: ModuleType) -> Callable[[Any], str]:
        """Return an input function for the job's fingerprint file."""
        return lambda wildcards: str(self._get_job(job_module, wildcards)[1])

    def get_files(self, job_module: ModuleType, *field_names: str) -> InputFunction:
        """Return an input function for the files in the job's fields `field_names`."""

        def list_files(wildcards: Any) -> list[str]:
            job, _ = self._get_job(job_module, wildcards)
            files = list_job_files([getattr(job, name) for name in field_names])
            return list(dict.fromkeys(filter(None, map(_convert_to_input, files))))

        return list_files

    def get_param(self, job_module: ModuleType, field_name: str) -> Callable[..., Any]:
        """Return a `params` function for the job's field `field_name`, which may be a dotted name."""
        get_field = attrgetter(field_name)
        return lambda wildcards, input: get_field(self._get_job(job_module, wildcards)[0])

    def get_python(self, wildcards: Any, input: Any) -> str:
        """Return this interpreter's path, quoted for the shell."""
        return shlex.quote(sys.executable)

    def get_annotated_flag(self, wildcards: Any, input: Any) -> str:
        """Return the option that makes an unusable annotated slide fail its job instead of being excluded."""
        is_annotated = (
            wildcards.slide in self.study.region_slides or wildcards.slide in self.study.point_slides
        )
        return "--annotated" if is_annotated else ""

    def count_threads(self, job_count: int = 1) -> int:
        """Return the threads for one of a rule's `job_count` jobs. Snakemake limits them to `--cores`."""
        if self._is_on_cluster:
            return _CLUSTER_THREADS
        core_count = int(self._workflow.resource_settings.cores or 1)
        return max(_MAX_EFFICIENT_THREADS, core_count // max(1, job_count))

    def _get_job(self, job_module: ModuleType, wildcards: Any) -> tuple[BaseJob, Path]:
        """Return the job and the path of its fingerprint, which the first call writes if it is not done."""
        wildcard_values = dict(wildcards.items())
        key = (job_module, *wildcard_values.items())
        if key not in self._jobs:
            with _exit_without_traceback():
                job = job_module.Job.from_study(self.study, **wildcard_values)
                fingerprint = Fingerprint.from_job(job, **wildcard_values)
                if self._workflow.is_main_process:
                    fingerprint.request_run()
                elif not fingerprint.path.exists():
                    raise InputError(
                        f"This machine sees other inputs for `{job.get_name()}` than when the run started. "
                        "Earlier results are kept. Check that it has the slides' mount, and run again."
                    )
            self._jobs[key] = job, fingerprint.path
        return self._jobs[key]


def request_memory(base_mb: int, per_thread_mb: int = 0) -> Callable[..., int]:
    """Return a function for the resource `mem_mb`, which doubles with each retry."""
    return lambda wildcards, threads, attempt: (base_mb + per_thread_mb * threads) * 2 ** (attempt - 1)


def request_minutes(first_attempt_minutes: int) -> Callable[..., int]:
    """Return a function for the resource `runtime`, which doubles with each retry."""
    return lambda wildcards, attempt: first_attempt_minutes * 2 ** (attempt - 1)


def _convert_to_input(file: Path | UserFile) -> str | None:
    """Return `file` as a rule's input; or None if it is missing or has braces, which Snakemake refuses.

    A user's file is `ancient`, since the job's fingerprint tracks it.
    """
    if isinstance(file, Path):
        return str(file)
    has_braces = bool({"{", "}"} & set(str(file.path)))
    return ancient(str(file.path)) if file.fingerprint and not has_braces else None


@contextmanager
def _exit_without_traceback() -> Iterator[None]:
    """Print the message of an InputError or of a full disk, and exit with status 1."""
    try:
        yield
    except InputError as error:
        print(f"{ERROR_PREFIX}{error}", file=sys.stderr)
        raise SystemExit(1) from None
    except OSError as error:
        if not is_disk_full(error):
            raise
        print(describe_disk_full(error), file=sys.stderr)
        raise SystemExit(1) from None


def _store_all_weights(study: StudyConfig) -> None:
    """Write every file of `paths.WEIGHTS` now, because Snakemake lists a directory only once."""
    _ = study.overview_network, study.frozen_model
    for segmenter in {study.segmenter, study.settings.segmenter, *study.settings.experiments.segmenters}:
        SegmentationFiles.from_study(study, segmenter)


def _require_safe_to_run(study: StudyConfig) -> None:
    """Raise InputError for the problems that can be found before any result is overwritten."""
    raise_problems(find_slide_file_problems(study))
    for stem, row in study.region_slides.items():
        fingerprint = Fingerprint.from_job(detect_tissue.Job.from_study(study, stem), slide=stem)
        if not is_done(fingerprint.path):
            from morphoslide.slides.reader import open_slide

            try:
                open_slide(row.path, row.mpp)
            except SlideError as error:
                raise build_annotated_slide_error(row.slide_id, str(error)) from None
    if study.examples and study.slides and study.trains and study.method.grid is BLOCKS:
        require_field_size(_estimate_example_field_px(study), study.settings.block_px)


def _estimate_example_field_px(study: StudyConfig) -> float:
    """Estimate the median side of the example images' blocks, in pixels, from a sample of the images.

    Training finds the exact value, but only after every slide was segmented.
    """
    from morphoslide.core.grid import View
    from morphoslide.slides.examples import build_even_grid, open_example

    sides_px = []
    stride = max(1, len(study.examples) // _SAMPLED_EXAMPLE_COUNT)
    for example in study.examples[::stride]:
        area = open_example(example.path, example.mpp).area
        grid = build_even_grid(View.from_area(area, study.settings.mpp), study.settings.block_px)
        sides_px.append((grid.step_x * grid.step_y) ** 0.5)
    return statistics.median(sides_px)
