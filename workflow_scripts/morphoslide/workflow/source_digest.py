"""Digests of the package's own files: all of them, or those that a job can depend on."""

import hashlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from morphoslide.planning.location import PACKAGE

_SOURCE_PATTERNS = ("**/*.py", "**/templates/*.*", "**/data/**/*.*")
# No job can import `_UNREACHABLE_PACKAGES`, which are above or beside workflow/ in the import layers. A job
# that imports from `_OPTIONAL_PACKAGES` lists those files in `BaseJob.EXTRA_SOURCES`. Every other package is
# in every job's digest.
_UNREACHABLE_PACKAGES = ("cli", "api", "commands", "training", "viewer", "synthetic")
_OPTIONAL_PACKAGES = ("report", "export")


def compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]


def compute_package_digest() -> str:
    """Return a digest of every source file, template and bundled network in the package."""
    return _hash_files(tuple(_list_source_files(PACKAGE)))


def compute_source_digest(extra_sources: tuple[str, ...]) -> str:
    """Return a digest of the files that `list_job_sources` lists for `extra_sources`."""
    return _hash_job_sources(PACKAGE, extra_sources)


def list_job_sources(package: Path, extra_sources: Iterable[str]) -> list[Path]:
    """List the files in `package` that every job depends on, and those that match `extra_sources`.

    `extra_sources` are glob patterns, relative to `package`.
    """
    excluded_packages = {*_UNREACHABLE_PACKAGES, *_OPTIONAL_PACKAGES}
    sources = []
    for path in _list_source_files(package):
        relative_path = path.relative_to(package)
        package_name = relative_path.parts[0].removesuffix(".py")
        if package_name not in excluded_packages or any(map(relative_path.full_match, extra_sources)):
            sources.append(path)
    return sources


@cache
def _hash_job_sources(package: Path, extra_sources: tuple[str, ...]) -> str:
    return _hash_files(tuple(list_job_sources(package, extra_sources)))


@cache
def _list_source_files(package: Path) -> list[Path]:
    return sorted({path for pattern in _SOURCE_PATTERNS for path in package.glob(pattern) if path.is_file()})


@cache
def _hash_files(files: tuple[Path, ...]) -> str:
    return compute_digest(b"".join(map(Path.read_bytes, files)))
