"""Versioned HDF5 files of arrays, tables and plain values, without pickle.

An array is a dataset with checksums, and a plain value a JSON attribute. A dict or table is a group, whose
attribute `.parts` lists its members in order.
"""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from morphoslide.core.atomic import write_atomically
from morphoslide.core.errors import InputError

# The current version of each file format; unlisted formats have version 1. Incrementing a version requires a
# migration, and fixtures in tests/released.
FORMAT_VERSIONS = {"morphoslide model": 3, "morphoslide nuclei": 2}
_PARTS_ATTRIBUTE = ".parts"
_MAX_DEPTH = 32
_BATCH_VALUE_COUNT = 2**22
CHUNK_BYTES = 2**14


class _DeferredErrorFile(io.FileIO):
    """A file that records the first failed write in `error`, and discards all later writes.

    HDF5 cannot close a file after a failed write: it prints an error for each open object, and then crashes.
    """

    error: OSError | None = None

    def write(self, data: Any) -> int:
        remaining = memoryview(data).cast("B")
        byte_count = len(remaining)
        with self._defer_errors():
            while remaining and not self.error:
                remaining = remaining[super().write(remaining) :]
        return byte_count

    def truncate(self, size: int | None = None) -> int:
        with self._defer_errors():
            return super().truncate(size)
        return 0

    @contextmanager
    def _defer_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error


@contextmanager
def create_hdf5(path: Path, **options: Any) -> Iterator[h5py.File]:
    """Create an `h5py.File` with `options`, which appears at `path` only once it is complete."""
    with write_atomically(path) as temporary, _DeferredErrorFile(temporary, "w+") as output:
        try:
            with h5py.File(output, "w", **options) as file:
                yield file
        finally:
            if output.error:
                raise output.error


@contextmanager
def create_file(path: Path, kind: str) -> Iterator[h5py.File]:
    """Create a file of the format `kind`, which appears at `path` only once it is complete."""
    with create_hdf5(path, libver=("v110", "v110")) as file:
        _keep_metadata_in_memory(file)
        file.attrs["format"] = f"morphoslide {kind}"
        file.attrs["format_version"] = FORMAT_VERSIONS.get(f"morphoslide {kind}", 1)
        yield file


def _keep_metadata_in_memory(file: h5py.File) -> None:
    """Stop HDF5 from evicting metadata, which it can do at a moment that corrupts the file being written.

    Every 50,000 accesses, and when it is full, HDF5's cache writes out old entries in the middle of the
    current access. Writing out a large group's free-space list changes that list's header. If the access
    holds the header read-only, it fails with "Read only entry modified", and the file cannot be closed.
    """
    cache = file.id.get_mdc_config()
    # HDF5 allows no resizing of a cache that does not evict; 0 is each mode's "off".
    cache.evictions_enabled = cache.incr_mode = cache.flash_incr_mode = cache.decr_mode = 0
    file.id.set_mdc_config(cache)


@contextmanager
def open_file(path: Path, kind: str | None = None, *, content: bytes | None = None) -> Iterator[h5py.File]:
    """Open `path` for reading. Raises InputError if it is of another `kind`, too new, or damaged.

    With `content`, the file is those bytes, and `path` only names it in messages.
    """
    with _translate_read_errors(path):
        # Files are never changed once written, so locks, which many cluster file systems lack, add nothing.
        file = h5py.File(path if content is None else io.BytesIO(content), "r", locking=False)
    with file:
        with _translate_read_errors(path):
            file_format = str(file.attrs.get("format"))
            version = file.attrs.get("format_version", 0)
        if not file_format.startswith("morphoslide ") or (kind and file_format != f"morphoslide {kind}"):
            raise InputError(f"{path} is not a morphoslide {kind or 'data'} file.")
        if version > (max_version := FORMAT_VERSIONS.get(file_format, 1)):
            raise InputError(
                f"{path} has format version {version}, and this morphoslide reads up to {max_version}. "
                "Upgrade morphoslide."
            )
        yield file


@contextmanager
def _translate_read_errors(path: Path | str) -> Iterator[None]:
    """Convert the errors of a missing or damaged file to an InputError that names `path`."""
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.") from None
    except (OSError, KeyError, RuntimeError, json.JSONDecodeError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno:
            raise  # an operating system error, not a damaged file
        raise InputError(
            f"{path} is damaged or is not HDF5 ({error}). If this study made it, delete it and run again."
        ) from None


def write_value(group: h5py.Group, name: str, value: Any) -> None:
    """Store `value` under `name`: an array, a JSON value, or a dict or DataFrame of these."""
    if isinstance(value, np.ndarray):
        stored = value.astype(h5py.string_dtype()) if value.dtype.kind in "OU" else value
        has_checksum = stored.size > 0 and stored.ndim > 0 and stored.dtype.kind != "O"
        is_map = stored.dtype == np.uint8 and stored.ndim == 2 and has_checksum
        group.create_dataset(
            name, data=stored, fletcher32=has_checksum, compression="gzip" if is_map else None
        )
    elif isinstance(value, dict):
        child = group.create_group(name)
        child.attrs[_PARTS_ATTRIBUTE] = json.dumps(list(value))
        for part_name, part in value.items():
            write_value(child, part_name, part)
    elif hasattr(value, "columns"):
        write_value(group, name, {column: value[column].to_numpy() for column in value.columns})
    else:
        group.attrs[name] = json.dumps(value, default=lambda number: number.item())


def read_value(group: h5py.Group, name: str) -> Any:
    """Read what `write_value` stored under `name`. A DataFrame is returned as a dict of its columns."""
    with _translate_read_errors(group.file.filename):
        try:
            return _read_node(group, name, _MAX_DEPTH)
        except TypeError as error:  # an attribute that is not JSON text, or `.parts` that lists no names
            raise RuntimeError(error) from None


def _read_node(group: h5py.Group, name: str, remaining_depth: int) -> Any:
    if not remaining_depth:
        raise RecursionError(f"its groups are nested more than {_MAX_DEPTH} deep")
    if name in group.attrs and name not in group:
        return json.loads(group.attrs[name])
    node = group[name]
    if isinstance(node, h5py.Dataset):
        return node.asstr()[()] if node.dtype.kind == "O" else node[()]
    return {
        part: _read_node(node, part, remaining_depth - 1) for part in json.loads(node.attrs[_PARTS_ATTRIBUTE])
    }


def save_values(path: Path, kind: str, content: dict[str, Any]) -> None:
    """Write a file of the format `kind` at `path`, with each item of `content` as in `write_value`."""
    with create_file(path, kind) as file:
        for name, value in content.items():
            write_value(file, name, value)


def load_value(path: Path, kind: str | None, name: str) -> Any:
    with open_file(path, kind) as file:
        return read_value(file, name)


def write_exclusion(path: Path, reason: str) -> None:
    """Write the placeholder for the result of a slide that cannot be analysed for `reason`."""
    save_values(path, "exclusion", {"reason": reason})


def read_exclusion_reason(path: Path) -> str:
    """Return why the slide was excluded, or "" if `path` contains a result."""
    with open_file(path) as file:
        return str(read_value(file, "reason")) if "reason" in file.attrs else ""


def require_analysed(path: Path) -> Path:
    """Return `path`, or raise InputError if it is the placeholder of an excluded slide."""
    if reason := read_exclusion_reason(path):
        raise InputError(f"{path} is empty, because its slide is excluded: {reason}")
    return path


def read_row_batches(path: Path, name: str) -> Iterator[np.ndarray]:
    """Yield the rows of the two-dimensional dataset `name`, a few megabytes at a time."""
    with open_file(path) as file:
        row_count, column_count = file[name].shape
        batch_size = max(1, _BATCH_VALUE_COUNT // column_count)
        for start in range(0, row_count, batch_size):
            yield read_rows(file, name, slice(start, start + batch_size))


def read_rows(group: h5py.Group, name: str, rows: slice | np.ndarray) -> np.ndarray:
    """Read `rows`, a slice or increasing indices, of the dataset `name`."""
    with _translate_read_errors(group.file.filename):
        return np.asarray(group[name][rows])


def append_rows(group: h5py.Group, name: str, rows: np.ndarray, *, compress: bool = False) -> None:
    """Append `rows` to the resizable dataset `name`, so that all of it never has to be in memory.

    `compress` helps only where values repeat or vary little.
    """
    if name not in group:
        row_bytes = rows.dtype.itemsize * int(np.prod(rows.shape[1:]))
        chunk_shape = (max(1, CHUNK_BYTES // row_bytes), *rows.shape[1:])
        filters = {"shuffle": True, "compression": "gzip", "compression_opts": 1} if compress else {}
        group.create_dataset(
            name, data=rows, maxshape=(None, *rows.shape[1:]), chunks=chunk_shape, fletcher32=True, **filters
        )
    elif len(rows):
        dataset = group[name]
        dataset.resize(len(dataset) + len(rows), axis=0)
        dataset[-len(rows) :] = rows
