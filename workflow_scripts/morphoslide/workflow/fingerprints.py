"""Fingerprints of the user's files and of whole jobs, which decide whether a job runs.

A job's fingerprint is a JSON file that holds everything that determines its result, and is named by the
hash of that content. It is an input of the job's rule. Beside it, `done.json` names the fingerprint that the
outputs were last made from. A fingerprint that is not done is rewritten, so that it is newer than the
outputs. Snakemake's metadata cannot replace this: it is lost with .snakemake/, and it misses a file that was
replaced by an older one.

The names and order of a job's fields are hashed. Those of the pixel passes must not change between releases,
or every slide is segmented again: rename such a field with `Annotated[..., Field(alias=STORED_NAME)]`.
"""

import json
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, is_dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, TypeAdapter, ValidationError

from morphoslide.core.atomic import write_atomically
from morphoslide.core.errors import InputError
from morphoslide.slides.files import compute_file_keys, compute_slide_keys, list_slide_files
from morphoslide.study import paths
from morphoslide.workflow.source_digest import compute_digest, compute_source_digest

_MAX_FULLY_HASHED_BYTES = 2**23  # 8 MiB; a larger file is fingerprinted from samples of its bytes
_MAX_UNCACHED_ANNOTATION_BYTES = 2**18  # 256 KiB; the result of inspecting a larger annotation is cached
# Increment this when the slides' keys change, to invalidate the keys that are cached on disk.
_SLIDE_KEYS_VERSION = 2
_DONE_FILE_NAME = "done.json"
_FINGERPRINT_NAME_PATTERN = "[0-9a-f]" * 20 + ".json"
_UNFINISHED_NOTICE = """\
A run started after the tables and the report in this directory were written, and has not finished.
They may belong to earlier slides, annotations or settings. Run `snakemake` until this file is removed.
"""

_get_type_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


@dataclass(frozen=True)
class UserFile:
    """A file that no rule writes, with its fingerprint at planning time."""

    path: Path
    fingerprint: Annotated[str, Field(alias="stamp")]  # "" if the file is missing or unreadable

    @classmethod
    def from_path(cls, path: Path | str) -> Self:
        return cls(Path(path), cls.compute_fingerprint(Path(path)))

    def is_unchanged(self, directory: Path = Path()) -> bool:
        """Return whether the file, relative to `directory`, still has its fingerprint. Write nothing."""
        return self.compute_fingerprint(directory / self.path, use_cache=False) == self.fingerprint

    @staticmethod
    def compute_fingerprint(path: Path, *, use_cache: bool = True) -> str:
        """Hash a small file's content, so that saving it unchanged reruns nothing. Sample a large file."""
        if not os.access(path, os.R_OK):
            return ""
        if path.stat().st_size <= _MAX_FULLY_HASHED_BYTES:
            return compute_digest(path.read_bytes())
        return _compute_sampled_fingerprint(path, use_cache)


@dataclass(frozen=True)
class SlideFile(UserFile):
    mpp: float | None = None  # the sheet's override of the file's pixel size

    @staticmethod
    def compute_fingerprint(path: Path, *, use_cache: bool = True) -> str:
        return _compute_sampled_fingerprint(path, use_cache) if os.access(path, os.R_OK) else ""


def _compute_sampled_fingerprint(path: Path, use_cache: bool) -> str:
    """Hash the size and modification time of `path` and its companion files, and samples of their bytes."""
    # Times are in whole seconds, which survive a copy to another file system.
    file_attributes = [
        (file.stat().st_size, int(file.stat().st_mtime), os.access(file, os.R_OK))
        for file in list_slide_files(path)
        if file.is_file()
    ]
    file_keys = get_cached_slide_keys(path, compute_file_keys, use_cache=use_cache)
    return _hash_json([file_attributes, file_keys])


def get_cached_slide_keys(
    path: Path, compute_keys: Callable[[Path], list[str]] = compute_slide_keys, *, use_cache: bool = True
) -> list[str]:
    """Return `compute_keys(path)`, or [] if `path` is unreadable.

    With `use_cache`, a large slide's keys are cached under results/, which saves seeks on slow storage.
    """
    try:
        file_statuses = [file.stat() for file in list_slide_files(path)]
        if not use_cache or sum(status.st_size for status in file_statuses) <= _MAX_FULLY_HASHED_BYTES:
            return compute_keys(path)
        # Renaming a file changes its ctime, which no program can reset.
        versions = [(status.st_ino, status.st_size, status.st_ctime_ns) for status in file_statuses]
        cache_key = [_SLIDE_KEYS_VERSION, compute_keys.__name__, str(path), *versions]
        return list(_compute_with_disk_cache(cache_key, lambda: compute_keys(path)))
    except FileNotFoundError, NotADirectoryError, PermissionError:
        return []


def inspect_annotation_file(path: Path) -> tuple[bool, bool]:
    """Return whether the annotation at `path` labels tissue regions, and whether it labels cell types.

    A file that is empty or invalid counts as one of regions, so that the `label` job reports its error.
    """
    from morphoslide.study.training import read_annotation_uses

    try:
        # `morphoslide check` must not create results/ in a new study.
        if path.stat().st_size <= _MAX_UNCACHED_ANNOTATION_BYTES or not paths.FINGERPRINTS.exists():
            return read_annotation_uses(path)
        cache_key = ["annotation", UserFile.compute_fingerprint(path)]
        has_regions, has_points = _compute_with_disk_cache(cache_key, lambda: read_annotation_uses(path))
    except InputError, OSError:
        return True, False
    return has_regions, has_points


def _compute_with_disk_cache(key: list[Any], compute_value: Callable[[], Any]) -> Any:
    cache_path = paths.FINGERPRINTS / "keys" / _hash_json(key)
    if not cache_path.exists():
        write_text(cache_path, json.dumps(compute_value()))
    return json.loads(cache_path.read_text())


@dataclass(frozen=True)
class JobContext:
    """The options of a job that do not affect its result, and are therefore not in its fingerprint."""

    threads: int = 1
    is_slide_annotated: bool = False


class BaseJob:
    """The base class of each rule's `Job`, a dataclass whose fields determine its result."""

    # A pixel pass reruns only when this is incremented, which tests/workflow/test_versions.py enforces.
    # The other jobs have no version, and rerun when the source files that they can depend on change.
    VERSION: ClassVar[int | None] = None
    # Glob patterns of the files in report/ and export/ that the job depends on, relative to the package.
    EXTRA_SOURCES: ClassVar[tuple[str, ...]] = ()
    # Whether starting the job makes the tables and the report stale.
    FEEDS_REPORT: ClassVar[bool] = True

    @classmethod
    def get_name(cls) -> str:
        """Return the name of the job's module, which is also the name of its rule."""
        return cls.__module__.rpartition(".")[2]

    @classmethod
    def from_study(cls, *arguments: Any, **wildcards: Any) -> Self:
        """Build the job from a `StudyConfig` and the rule's wildcards."""
        raise NotImplementedError

    def run(self, context: JobContext) -> None:
        raise NotImplementedError

    def list_output_directories(self) -> list[Path]:
        """List the directories whose file names depend on the data. Deleting such a file reruns the job."""
        return []


@dataclass(frozen=True)
class Fingerprint:
    path: Path
    content: dict[str, Any]

    @classmethod
    def from_job(cls, job: BaseJob, **wildcards: str) -> Fingerprint:
        content = {
            "step": job.get_name(),
            "version": job.VERSION or compute_source_digest(job.EXTRA_SOURCES),
            "job": _get_type_adapter(type(job)).dump_python(job, mode="json", by_alias=True),
        }
        wildcard_values = [wildcards[name] for name in sorted(wildcards)]
        directory = Path(paths.FINGERPRINTS, job.get_name(), *wildcard_values)
        return cls(directory / f"{_hash_json(content)}.json", content)

    def request_run(self) -> None:
        """Unless the job is done, write the file: newer than the outputs, and with a new checksum."""
        if not (is_done(self.path) and self.path.exists()):
            write_text(self.path, json.dumps(self.content | {"requested": time.time()}))


def read_job(fingerprint_path: Path) -> BaseJob:
    """Deserialise the job that the file at `fingerprint_path` describes."""
    content = json.loads(fingerprint_path.read_text("utf-8"))
    job: BaseJob = _get_type_adapter(import_job_class(content["step"])).validate_python(content["job"])
    return job


def import_job_class(rule_name: str) -> type[BaseJob]:
    job_class: type[BaseJob] = import_module(f"morphoslide.workflow.jobs.{rule_name}").Job
    return job_class


def get_rule_name(fingerprint_path: Path) -> str:
    """Return the rule's name in `fingerprint_path`, which is relative to the study directory."""
    return fingerprint_path.relative_to(paths.FINGERPRINTS).parts[0]


def is_done(fingerprint_path: Path) -> bool:
    """Return whether the job's outputs were made from this fingerprint, and none of them was deleted."""
    try:
        record = json.loads(fingerprint_path.with_name(_DONE_FILE_NAME).read_text())
    except FileNotFoundError:
        return False
    return record["stamp"] == fingerprint_path.name and all(map(os.path.exists, record["files"]))


def read_last_completed_job[Job: BaseJob](
    job_class: type[Job], slide: str = "", *, directory: Path = Path()
) -> Job | None:
    """Return the job that wrote the current outputs in the study at `directory`.

    `slide` is a stem, or "" for a rule without wildcards. The job's paths are relative to `directory`.
    Return None if the job is unfinished, or if another release stored it with other fields.
    """
    job_directory = directory / paths.FINGERPRINTS / job_class.get_name() / slide
    try:
        record = json.loads((job_directory / _DONE_FILE_NAME).read_text())
        job = read_job(job_directory / record["stamp"])
    except FileNotFoundError, ValidationError:
        return None
    return job if isinstance(job, job_class) else None


def mark_started(fingerprint_path: Path, job_class: type[BaseJob]) -> None:
    """Record that the job's outputs are stale, and the report too if it depends on them."""
    fingerprint_path.with_name(_DONE_FILE_NAME).unlink(missing_ok=True)
    if job_class.FEEDS_REPORT:
        (paths.FINGERPRINTS / "finish" / _DONE_FILE_NAME).unlink(missing_ok=True)
        if any(map(os.path.exists, (paths.SLIDES, paths.REPORT))) and not paths.UNFINISHED.exists():
            # Not atomically: on a full disk, an empty file is still a warning.
            paths.UNFINISHED.write_text(_UNFINISHED_NOTICE, "utf-8")


def mark_done(fingerprint_path: Path, job: BaseJob) -> None:
    """Record that the outputs of `job` match `fingerprint_path`, and delete its earlier fingerprints."""
    files = [
        str(file) for directory in job.list_output_directories() for file in sorted(directory.rglob("*"))
    ]
    record = {"stamp": fingerprint_path.name, "files": files}
    write_text(fingerprint_path.with_name(_DONE_FILE_NAME), json.dumps(record))
    for superseded_path in set(fingerprint_path.parent.glob(_FINGERPRINT_NAME_PATTERN)) - {fingerprint_path}:
        superseded_path.unlink(missing_ok=True)


def list_job_files(value: object) -> Iterator[Path | UserFile]:
    """Yield the files in `value`, a job or one of its fields, at any depth."""
    if isinstance(value, Path | UserFile):
        yield value
    elif isinstance(value, list):
        for element in value:
            yield from list_job_files(element)
    elif isinstance(value, dict):
        yield from list_job_files(list(value.values()))
    elif is_dataclass(value):
        yield from list_job_files(vars(value))


def require_unchanged(job: BaseJob) -> None:
    """Raise InputError if a `UserFile` of `job` no longer has its fingerprint.

    Otherwise a node without the slides' mount would replace a valid cache with an exclusion.
    """
    for file in set(list_job_files(job)):
        if isinstance(file, UserFile) and file.compute_fingerprint(file.path) != file.fingerprint:
            raise InputError(
                f"{file.path} differs from when the run started: it was modified, or this machine "
                "cannot see it. Earlier results are kept. Check its mount, and run again."
            )


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, "utf-8")


def _hash_json(value: object) -> str:
    return compute_digest(json.dumps(value).encode())
