"""Copies of results that a run would overwrite and cannot recreate: another version's, and edited files."""

import filecmp
import hashlib
import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from morphoslide.core.atomic import is_temporary, write_atomically
from morphoslide.study import paths
from morphoslide.workflow.fingerprints import write_text
from morphoslide.workflow.source_digest import compute_package_digest

_MAX_COPIED_BYTES = 2**26  # 64 MiB; larger files are hard-linked
_UNTRACKED = (*paths.CACHES, paths.PREVIOUS, paths.EDITED, paths.CHECKSUMS, paths.VERSION, paths.UNFINISHED)

log = logging.getLogger(__name__)


def archive_previous_version() -> Path | None:
    """Copy the results to a new directory if another version wrote them, and return that directory.

    A version is a digest of the package's files, since different releases have shared a version number.
    """
    version = f"morphoslide build {compute_package_digest()}\n"
    if paths.VERSION.exists() and paths.VERSION.read_text("utf-8") == version:
        return None
    archive = None
    sources = [path for path in paths.RESULTS.glob("[!.]*") if _is_tracked(path)]
    if any(any(_list_files(source)) for source in sources):
        sources += [path for path in (paths.VERSION, paths.UNFINISHED) if path.exists()]
        archive = _choose_unused_directory(paths.PREVIOUS, Path())
        with write_atomically(archive) as temporary_path:
            temporary_path.mkdir()
            for source in sources:
                _copy_result(source, temporary_path / source.name)
    write_text(paths.VERSION, version)
    return archive


def track_replacement(replacement: Path, path: Path) -> None:
    """Preserve the edited files at `path`, and record the checksums of `replacement`, which replaces it."""
    if _is_tracked(path):
        new_checksums = {_compute_checksum(file) for file in _list_files(replacement)}
        # The old checksums stay valid, since the job may be killed before it renames `replacement`.
        old_checksums = _preserve_edited_files(path, new_checksums)
        write_text(_get_checksum_path(path), json.dumps(sorted(new_checksums | old_checksums)))


def move_to_outdated(path: Path) -> None:
    """Move the result at `path` to results/outdated/, where a later one may replace it."""
    _preserve_edited_files(path, set())
    # Not a rename, after which a failure would remove the only copy along with the temporary name.
    with write_atomically(paths.OUTDATED / path.relative_to(paths.RESULTS)) as temporary_path:
        _copy_result(path, temporary_path)
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def describe_preserved_files() -> list[str]:
    """Return a line for the latest archive of another version, and one for the edited files, if any."""
    lines = []
    if archives := sorted(paths.PREVIOUS.glob("[!.]*")):
        lines.append(describe_archive(archives[-1]))
    if edited_files := sorted(_list_files(paths.EDITED)):
        lines.append(
            f"Edited files are kept in {paths.EDITED}: {len(edited_files)}, such as {edited_files[-1]}."
        )
    return lines


def describe_archive(archive: Path) -> str:
    return f"The results that another version of morphoslide wrote are kept in {archive}."


def _preserve_edited_files(path: Path, new_checksums: set[str]) -> set[str]:
    """Copy each file at `path` that no job wrote to results/edited/, and return the others' checksums."""
    known_checksums = new_checksums | _read_checksums(path)
    unedited_checksums = set()
    for file in _list_files(path):
        # A second writer of the same output may just have replaced the directory.
        with suppress(FileNotFoundError):
            checksum = _compute_checksum(file)
            relative_path = file.relative_to(paths.RESULTS)
            if checksum in known_checksums:
                unedited_checksums.add(checksum)
            elif not _is_archived(file, relative_path):
                destination = _choose_unused_directory(paths.EDITED, relative_path) / relative_path
                with write_atomically(destination) as temporary_path:
                    file.copy(temporary_path, preserve_metadata=True)
                log.warning("%s was edited. The edited file is kept as %s", file, destination)
    return unedited_checksums


def _read_checksums(path: Path) -> set[str]:
    """Return the checksums that jobs recorded for `path`, or for the files in it."""
    checksum_path = _get_checksum_path(path)
    records = [checksum_path, *checksum_path.with_suffix("").rglob("[!.]*.json")]
    return {checksum for record in records if record.exists() for checksum in json.loads(record.read_bytes())}


def _is_archived(file: Path, relative_path: Path) -> bool:
    copies = (archive / relative_path for archive in paths.PREVIOUS.glob("[!.]*"))
    return any(copy.is_file() and filecmp.cmp(copy, file, shallow=False) for copy in copies)


def _is_tracked(path: Path) -> bool:
    return (
        path.is_relative_to(paths.RESULTS)
        and not any(map(path.is_relative_to, _UNTRACKED))
        and not any(map(is_temporary, path.parts))
    )


def _list_files(path: Path) -> Iterator[Path]:
    """Yield `path` if it is a file, or else the files below it that are not hidden."""
    if path.is_file():
        yield path
    else:
        yield from (file for file in path.rglob("[!.]*") if file.is_file())


def _get_checksum_path(path: Path) -> Path:
    return paths.CHECKSUMS / f"{path.relative_to(paths.RESULTS)}.json"


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _choose_unused_directory(parent: Path, relative_path: Path) -> Path:
    """Return a directory in `parent`, named by the current time, in which `relative_path` does not exist."""
    timestamp = datetime.now().strftime("%Y-%m-%d_%H%M%S")
    candidates = (parent / (f"{timestamp}_{index}" if index else timestamp) for index in count())
    return next(directory for directory in candidates if not (directory / relative_path).exists())


def _copy_result(source: Path, destination: Path) -> None:
    """Copy a file or directory. Large files are hard-linked: jobs replace files, and never modify them."""
    if source.is_dir():
        destination.mkdir()
        for child in source.glob("[!.]*"):
            _copy_result(child, destination / child.name)
        return
    if source.is_file() and source.stat().st_size > _MAX_COPIED_BYTES:
        with suppress(OSError):  # the file system may have no hard links
            destination.hardlink_to(source)
            return
    source.copy(destination, follow_symlinks=source.exists(), preserve_metadata=True)
