"""List and identify the files of a slide. The Snakefile imports this module, so its imports are light."""

import errno
import hashlib
import os
import struct
import zlib
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

SLIDE_SUFFIXES = (
    *(".avs", ".bif", ".czi", ".dcm", ".mrxs", ".ndpi", ".scn", ".svs", ".svslide", ".vms", ".vmu"),
    *(".btf", ".qptiff", ".tif", ".tiff", ".jpeg", ".jpg", ".png"),
)
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# What tifffile, its codecs and the XML parser raise on malformed input.
DECODING_ERRORS = (
    ArithmeticError,
    LookupError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    struct.error,
)
_HAMAMATSU_PARTS = (".jpg", ".ngr", ".opt")
# Model files contain slide keys, so the bytes that are sampled for a key, and their hash, must never change.
_SAMPLE_COUNT = 32
_SAMPLE_BYTES = 1024
# Sampled bytes that compress to less than this are blank or repeated tiles, which different slides can have
# in common.
_MIN_COMPRESSED_BYTES = 4096


def list_slide_files(path: Path) -> list[Path]:
    """Return `path`, then the companion files with its pixels. For MIRAX and DICOM it may be a directory."""
    suffix = path.suffix.lower()
    if path.is_dir():
        companions = _list_files(path)
    elif suffix == ".mrxs":
        companions = _list_files(path.with_suffix(""))
    elif suffix == ".dcm":
        companions = list_dicom_files(path.parent)
    elif suffix in (".vms", ".vmu"):
        siblings = _list_files(path.parent)
        companions = [file for file in siblings if _is_hamamatsu_part(file, path.stem)]
    else:
        companions = []
    return [path, *(file for file in companions if file != path)]


def list_dicom_files(directory: Path) -> list[Path]:
    return [file for file in _list_files(directory) if file.suffix.lower() == ".dcm"]


def _is_hamamatsu_part(file: Path, stem: str) -> bool:
    """Return whether `file` is named like `stem.jpg`, `stem(1,0).jpg` or `stem_map2.jpg`."""
    return file.suffix.lower() in _HAMAMATSU_PARTS and file.name.startswith(
        tuple(stem + separator for separator in ".(_")
    )


def _list_files(directory: Path) -> list[Path]:
    try:
        return sorted(
            file for file in directory.iterdir() if file.is_file() and not file.name.startswith(".")
        )
    except FileNotFoundError, NotADirectoryError, PermissionError:
        return []  # `open_slide` reports the error


def compute_slide_keys(path: Path) -> list[str]:
    """Return the keys that identify the slide at `path` under any name: its file keys, then its pixel key.

    Two slides are the same if they have any key in common.
    """
    keys = compute_file_keys(path)
    if pixel_key := compute_pixel_key(path):
        keys.append(pixel_key)
    return keys


def compute_file_keys(path: Path) -> list[str]:
    """Return keys of the bytes of `path` and of its slide's largest file. Editing a header changes them."""
    files = [path if path.is_file() else None, find_largest_file(path)]
    return [_compute_file_key(file) for file in dict.fromkeys(files) if file]


def compute_pixel_key(path: Path) -> str:
    """Return a key of the encoded pixels at `path`, which survives header edits and removed label images.

    Returns "" if the slide's largest file cannot be parsed, or if its sampled pixels are nearly blank.
    Raises OSError if the file system fails.
    """
    largest_file = find_largest_file(path)
    if largest_file is None:
        return ""
    with largest_file.open("rb") as file:
        if os.pread(file.fileno(), 4, 0) in TIFF_SIGNATURES:
            layout, samples = _sample_tiff_tiles(file)
        else:
            layout, samples = _sample_file_end(file)
    if len(zlib.compress(samples)) < _MIN_COMPRESSED_BYTES:
        return ""
    return hashlib.sha256(f"pixels {layout} ".encode() + samples).hexdigest()[:16]


def find_largest_file(path: Path) -> Path | None:
    """Return the largest file of the slide at `path`, the last of several of equal size, or None."""
    files = [file for file in list_slide_files(path) if file.is_file()]
    return max(reversed(files), key=lambda file: file.stat().st_size, default=None)


def _compute_file_key(path: Path) -> str:
    size = path.stat().st_size
    offsets = [size * index // _SAMPLE_COUNT for index in range(_SAMPLE_COUNT)]
    with path.open("rb") as file:
        samples = b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, offset) for offset in offsets)
    return hashlib.sha256(f"slide {size} {samples.hex()}".encode()).hexdigest()[:16]


def _sample_tiff_tiles(file: BinaryIO) -> tuple[str, bytes]:
    """Return the shape and tile byte counts of the largest page of `file`, and samples of its tiles.

    Samples are evenly spaced over the concatenated tiles, so they favour tissue, which compresses least.
    Both results are empty if `file` is malformed.
    """
    from tifffile import TiffFile

    try:
        with TiffFile(file) as tiff:
            page = max(tiff.pages, key=lambda page: page.size)
            byte_counts = list(map(int, page.databytecounts))
            tile_ends = list(accumulate(byte_counts))
            samples = b""
            for index in range(_SAMPLE_COUNT):
                position = tile_ends[-1] * index // _SAMPLE_COUNT
                tile_index = bisect_right(tile_ends, position)
                remaining_count = tile_ends[tile_index] - position
                offset = page.dataoffsets[tile_index] + byte_counts[tile_index] - remaining_count
                samples += os.pread(file.fileno(), min(_SAMPLE_BYTES, remaining_count), offset)
            return f"{list(map(int, page.shape))} {byte_counts}", samples
    except (*DECODING_ERRORS, OSError) as error:
        # EINVAL comes from seeking to a corrupt offset.
        if getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise
        return "", b""


def _sample_file_end(file: BinaryIO) -> tuple[str, bytes]:
    """Return the stride and the bytes of samples from the last quarter to half of `file`.

    DICOM, PNG and JPEG store metadata first. The stride is a power of two, so a change in the length of the
    metadata moves no sample, unless the file size crosses a power of two.
    """
    size = os.fstat(file.fileno()).st_size
    stride = 2 ** size.bit_length() // (4 * _SAMPLE_COUNT)
    offsets = [size - stride * (index + 1) for index in range(_SAMPLE_COUNT)]
    samples = b"".join(os.pread(file.fileno(), min(_SAMPLE_BYTES, stride), offset) for offset in offsets)
    return f"stride {stride}", samples
