"""Images with an id per pixel, as TIFF, PNG or .npy. TIFF and .npy files are read in chunks."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from tifffile import COMPRESSION, TiffFile, TiffPage

from morphoslide.core.errors import SlideError, UnreadableRegionError
from morphoslide.core.grid import Box
from morphoslide.slides.files import DECODING_ERRORS
from morphoslide.slides.source import MAX_UNTILED_PIXELS, build_damaged_error, build_too_large_error
from morphoslide.slides.tiles import (
    TileFile,
    build_tifffile_decoder,
    build_tile_reader,
    check_complete,
    get_tile_shape,
)

LABEL_SUFFIXES = (".tif", ".tiff", ".png", ".npy")
_CACHE_BYTES = 2**28


@dataclass(frozen=True)
class LabelImage:
    path: Path
    box: Box
    read_values: Callable[[Box], np.ndarray]

    def read_box(self, box: Box) -> np.ndarray:
        """Read the int64 ids in `box`. Integral floats are valid, since ImageJ has no 32-bit integers."""
        values = self.read_values(box)
        if values.min() < 0 or (values.dtype.kind == "f" and not (np.modf(values)[0] == 0).all()):
            raise SlideError(
                f"{self.path} holds negative or fractional values, so they are not ids of nuclei."
            )
        return values.astype(np.int64)


def open_label_image(path: Path) -> LabelImage:
    suffix = path.suffix.lower()
    if suffix not in LABEL_SUFFIXES:
        raise SlideError(f"{path} is not a label image: its name must end in {', '.join(LABEL_SUFFIXES)}.")
    try:
        if suffix == ".npy":
            return _open_array(path, np.lib.format.open_memmap(path, "r"))
        return _open_png(path) if suffix == ".png" else _open_tiff(path)
    except SlideError:
        raise
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise SlideError(f"{path} cannot be read: {error.strerror}.") from None
    except Image.DecompressionBombError:
        raise build_too_large_error(path) from None
    except (*DECODING_ERRORS, EOFError, OSError) as error:
        if getattr(error, "errno", None):
            raise  # a system error, not a damaged file
        raise build_damaged_error(path, error) from None


def _open_png(path: Path) -> LabelImage:
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        image = Image.open(path, formats=("PNG",))
    with image:
        return _open_array(path, np.asarray(image))


def _open_array(path: Path, array: np.ndarray) -> LabelImage:
    extent = _require_label_extent(path, array.shape, array.dtype)
    return LabelImage(path, extent, lambda box: array[box.to_slices(extent)])


def _open_tiff(path: Path) -> LabelImage:
    with TiffFile(path) as tiff:
        series = tiff.series[0]
        extent = _require_label_extent(path, series.shape, series.dtype)
        page = series.keyframe
        if page.compression == COMPRESSION.JPEG:
            raise SlideError(f"{path} is compressed as JPEG, which changes ids. Save it without loss.")
        check_complete(path, [page])
        if page.is_memmappable:
            return _open_array(path, page.asarray(out="memmap"))
        return LabelImage(path, extent, _build_box_reader(path, page))


def _build_box_reader(path: Path, page: TiffPage) -> Callable[[Box], np.ndarray]:
    if math.prod(get_tile_shape(page)) > MAX_UNTILED_PIXELS:
        raise build_too_large_error(path)
    read_tiles = build_tile_reader(TileFile(path), [page], [build_tifffile_decoder(page)], _CACHE_BYTES)

    def read_values(box: Box) -> np.ndarray:
        try:
            return read_tiles(box)[0][..., 0]
        except UnreadableRegionError as error:
            # Unlike in a slide, a skipped tile would be counted as tissue without nuclei.
            raise build_damaged_error(path, error) from None

    return read_values


def _require_label_extent(path: Path, shape: tuple[int, ...], dtype: np.dtype) -> Box:
    if len(shape) != 2 or 0 in shape or dtype.kind not in "biuf":
        raise SlideError(
            f"{path} is {dtype} of shape {shape}. A label image has one channel, with an id for each "
            "nucleus and 0 for background; colours are not ids."
        )
    return Box(0, 0, shape[1], shape[0])
