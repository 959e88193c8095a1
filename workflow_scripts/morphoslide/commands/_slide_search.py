"""Find slides and annotation files under a directory."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from morphoslide.core.errors import InputError
from morphoslide.slides.files import SLIDE_SUFFIXES, list_slide_files
from morphoslide.slides.ids import get_base_name

_IMAGE_SUFFIXES = (".jpeg", ".jpg", ".png")
# Control characters, and the surrogates that stand for bytes that are not UTF-8.
_UNWRITABLE_CHARACTER = re.compile(r"[\0-\x1f\ud800-\udfff]")


def is_writable_to_sheet(path: Path) -> bool:
    return not _UNWRITABLE_CHARACTER.search(str(path))


def find_files(directory: Path, suffixes: Collection[str], *, excluded_directory: Path) -> list[Path]:
    """Return the paths of `walk_files` that have one of `suffixes`. InputError if a sheet cannot hold one."""
    paths = [
        path
        for path in walk_files(directory, excluded_directory=excluded_directory)
        if path.suffix.lower() in suffixes
    ]
    if invalid_names := [ascii(str(path)) for path in paths if not is_writable_to_sheet(path)]:
        raise InputError(
            f"Rename {', '.join(invalid_names)}: a sheet cannot hold control characters or non-UTF-8 names."
        )
    return paths


def walk_files(directory: Path, *, excluded_directory: Path) -> list[Path]:
    """List the files under `directory`, sorted. Links are followed, and hidden files are skipped."""
    if not directory.is_dir():
        raise InputError(f"There is no directory {directory}.")
    paths = []
    visited = {excluded_directory.resolve()}
    for parent, subdirectories, files in os.walk(directory, onerror=_raise_unreadable, followlinks=True):
        if (real_parent := Path(parent).resolve()) in visited:
            subdirectories.clear()
            continue
        visited.add(real_parent)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        paths += [Path(parent, name) for name in files if not name.startswith(".")]
    return sorted(paths)


def _raise_unreadable(error: OSError) -> None:
    raise InputError(f"{error.filename} cannot be searched: {error.strerror}.")


def find_slides(directory: Path, *, excluded_directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the slides, a DICOM one as its directory; and the images that are named like their previews."""
    files = find_files(directory, SLIDE_SUFFIXES, excluded_directory=excluded_directory)
    scans = {
        file.parent if file.suffix.lower() == ".dcm" else file for file in files if not _is_plain_image(file)
    }
    scan_files = {file for scan in scans for file in list_slide_files(scan)}
    scan_names = {scan.with_name(get_base_name(scan)) for scan in scans}
    images = [file for file in files if _is_plain_image(file) and file not in scan_files]
    previews = [image for image in images if scan_names.intersection(_iterate_name_prefixes(image))]
    return sorted({*scans, *images}.difference(previews)), previews


def _is_plain_image(path: Path) -> bool:
    return path.suffix.lower() in _IMAGE_SUFFIXES


def _iterate_name_prefixes(path: Path) -> Iterator[Path]:
    """Yield `path` cut at each separator: a_label.png may be a preview of the slide a, or of a_label."""
    for separator in re.finditer(r"(?<=[^.])[._ -]", path.name):
        yield path.with_name(path.name[: separator.start()])
