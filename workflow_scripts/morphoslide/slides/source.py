"""Pixel sources: the pyramid levels of an array, a PNG or JPEG image, or a file that OpenSlide reads."""

import errno
import math
import os
import re
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import openslide
from PIL import Image

from morphoslide.core.errors import SlideError, UnreadableRegionError
from morphoslide.core.grid import Box
from morphoslide.slides.files import list_dicom_files, list_slide_files

# An untiled image, or one tile, is loaded into memory entirely.
MAX_UNTILED_PIXELS = 170_000_000
# The range of microns per pixel of scans, from 100x to 10x objectives.
PLAUSIBLE_MPP = (0.07, 1.2)
CONVERSION_ADVICE = (
    "Convert it to OME-TIFF, for example with QuPath or with "
    "`bfconvert -series N -tilex 512 -tiley 512 -compression LZW -bigtiff IN OUT.ome.tif`."
)
# OpenSlide's errors have a message but no code.
_TRUNCATION_MESSAGE = re.compile("Short read|Premature end|End of filehandle")
_SYSTEM_ERRORS = (errno.EIO, errno.EACCES, errno.EMFILE, errno.ENOTCONN, errno.ESTALE, errno.ETIMEDOUT)
_SYSTEM_ERROR_MESSAGE = re.compile("|".join(["I/O error", *map(os.strerror, _SYSTEM_ERRORS)]))

Spacing = tuple[float, float]  # microns per level-0 pixel, in x and y


@dataclass(frozen=True)
class Region:
    """Pixels as contiguous uint8 RGB. Unscanned ones are white; `scanned` is None if all are scanned."""

    rgb: np.ndarray
    scanned: np.ndarray | None = None

    @classmethod
    def from_mask(cls, rgb: np.ndarray, scanned: np.ndarray) -> Region:
        """Build a region, setting `rgb` to white in place wherever `scanned` is false."""
        if scanned.all():
            return cls(rgb)
        cv2.bitwise_or(rgb, np.full_like(rgb, 255), dst=rgb, mask=(~scanned).view(np.uint8))
        return cls(rgb, scanned)

    @classmethod
    def from_pixels(cls, pixels: np.ndarray) -> Region:
        """Copy the RGB or RGBA `pixels`. Transparent pixels are unscanned."""
        if pixels.shape[2] == 3:
            return cls(pixels.copy())
        return cls.from_mask(cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB), pixels[..., 3] >= 128)


@dataclass(frozen=True)
class Level:
    width: int
    height: int
    downsample: float
    read: Callable[[Box], Region]  # takes a box inside this level, in its pixels
    exact: bool = True  # False if the reader interpolates, by an amount that depends on the box


@dataclass(frozen=True)
class PixelSource:
    """Levels from fine to coarse. The last level that is fine enough for a view is the fastest to read."""

    levels: list[Level]
    spacing: Spacing | None = None  # as the file states it
    bounds: Box | None = None  # the scanned part of level 0, if not all
    objective: float | None = None  # the magnification that the file names
    # The pixel sizes in the description and in the tags, if they conflict. `spacing` is then None.
    conflicting_mpps: tuple[float, float] | None = None
    scene_count: int = 1  # of a CZI file, whose level 0 holds them all


def compute_level_downsample(full: tuple[int, int], reduced: tuple[int, int]) -> float:
    """Return the factor between the sizes `full` and `reduced`.

    A ratio such as 4.0003 is returned as an integer, since sizes are rounded to pixels.
    """
    ratio = max(full) / max(reduced)
    # Several integer factors can fit the rounded size of a small level. Writers use the power of two.
    for factor in (2 ** max(0, round(math.log2(ratio))), max(1, round(ratio))):
        if all(
            abs(full_side / factor - reduced_side) <= 1
            for full_side, reduced_side in zip(full, reduced, strict=True)
        ):
            return float(factor)
    return ratio


def open_array_source(pixels: np.ndarray) -> PixelSource:
    extent = Box(0, 0, pixels.shape[1], pixels.shape[0])

    def read_box(box: Box) -> Region:
        return Region.from_pixels(pixels[box.to_slices(extent)])

    return PixelSource([Level(extent.width, extent.height, 1, read_box)])


def build_too_large_error(name: object) -> SlideError:
    return SlideError(
        f"{name} holds over {MAX_UNTILED_PIXELS // 10**6} million pixels in one piece. Save it as a tiled "
        "TIFF, for example with `vips tiffsave IN OUT.tif --tile --pyramid --bigtiff`."
    )


def build_damaged_error(name: object, detail: object) -> SlideError:
    return SlideError(f"{name} is truncated or damaged ({detail}). Copy or download it again.")


def build_truncated_error(path: Path) -> OSError:
    return OSError(errno.EIO, "The file shrank while it was being read", str(path))


def build_unsupported_error(name: object, detail: object, remedy: str = CONVERSION_ADVICE) -> SlideError:
    return SlideError(f"{name} is not in a supported format ({detail}). {remedy}")


def build_not_colour_error(name: object, detail: str) -> SlideError:
    return SlideError(f"{name} is not one 8-bit RGB image ({detail}). Export the H&E image as 8-bit RGB.")


def open_image_source(path: Path) -> PixelSource:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path, formats=("PNG", "JPEG"))
        with image:
            if image.width * image.height > MAX_UNTILED_PIXELS:
                raise build_too_large_error(path)
            if image.mode not in ("RGB", "RGBA", "P", "CMYK"):
                raise build_not_colour_error(path, "it is grey")
            image.load()
    except Image.DecompressionBombError:
        raise build_too_large_error(path) from None
    except (OSError, SyntaxError) as error:
        if getattr(error, "errno", None):
            raise  # a system error, not a damaged file
        raise build_damaged_error(path, error) from None
    mode = "RGBA" if image.has_transparency_data else "RGB"

    def read_box(box: Box) -> Region:
        return Region.from_pixels(np.asarray(image.crop((box.x, box.y, box.right, box.bottom)).convert(mode)))

    return PixelSource([Level(image.width, image.height, 1, read_box)])


def open_openslide_source(path: Path) -> PixelSource:
    file_sizes = {file: file.stat().st_size for file in list_slide_files(path) if file.is_file()}
    slide = _open_openslide(path)
    reader = _ThreadLocalReader(path, file_sizes)
    properties = slide.properties
    levels = []
    for index, size in enumerate(slide.level_dimensions):
        reported_downsample = slide.level_downsamples[index]
        is_exact = reported_downsample.is_integer()
        downsample = reported_downsample if is_exact else compute_level_downsample(slide.dimensions, size)
        read_box = partial(reader.read_box, index, reported_downsample)
        levels.append(Level(*size, downsample, read_box, exact=is_exact))
    spacing = None
    if "openslide.mpp-x" in properties and "openslide.mpp-y" in properties:
        spacing = float(properties["openslide.mpp-x"]), float(properties["openslide.mpp-y"])
    default_bounds = zip(("x", "y", "width", "height"), (0, 0, *slide.dimensions), strict=True)
    bounds = Box(
        *(int(properties.get(f"openslide.bounds-{name}", default)) for name, default in default_bounds)
    )
    objective = properties.get("openslide.objective-power")
    scene_count = int(properties.get("zeiss.Information.Image.SizeS", 1))
    return PixelSource(
        levels, spacing, bounds, float(objective) if objective else None, scene_count=scene_count
    )


def find_dicom_slide(directory: Path) -> Path:
    """Return one file of the only DICOM slide in `directory`. OpenSlide finds the other files from it."""
    files = [file for file in list_dicom_files(directory) if openslide.OpenSlide.detect_format(file)]
    series = {_open_openslide(file).properties.get("dicom.SeriesInstanceUID") for file in files}
    if len(series) != 1:
        raise SlideError(
            f"{directory} is a directory with {len(series)} DICOM slides. Name one slide's file instead."
        )
    return files[0]


def require_readable(files: list[Path]) -> None:
    """Raise OSError if any of `files`, which may be directories, is missing or unreadable."""
    for path in files:
        if path.is_dir():
            os.scandir(path).close()
        else:
            with path.open("rb") as file:
                file.read(1)


def _open_openslide(path: Path) -> openslide.OpenSlide:
    try:
        return openslide.OpenSlide(path)
    except openslide.OpenSlideError as error:
        _check_file_system(error, [path])
        if _TRUNCATION_MESSAGE.search(str(error)):
            raise build_damaged_error(path, error) from None
        raise build_unsupported_error(
            path, f"OpenSlide says: {error}", f"{CONVERSION_ADVICE} If that fails too, copy it again."
        ) from None


def _check_file_system(error: openslide.OpenSlideError, files: list[Path]) -> None:
    """Raise OSError if the file system caused `error`: the job then fails, without excluding the slide."""
    require_readable(files)
    if _SYSTEM_ERROR_MESSAGE.search(str(error)):
        raise OSError(errno.EIO, str(error), str(files[0])) from None


class _ThreadLocalReader(threading.local):
    """One OpenSlide handle per thread, because a corrupt tile makes a handle fail permanently."""

    def __init__(self, path: Path, sizes: dict[Path, int]) -> None:
        self._path = path
        self._sizes = sizes
        self._slide: openslide.OpenSlide | None = None

    def read_box(self, level: int, downsample: float, box: Box, *, retry: bool = True) -> Region:
        if self._slide is None:
            try:
                self._slide = openslide.OpenSlide(self._path)
            except openslide.OpenSlideError as error:
                require_readable(list(self._sizes))
                raise OSError(errno.EIO, f"The slide no longer opens: {error}", str(self._path)) from None
        corner = round(box.x * downsample), round(box.y * downsample)
        try:
            image = self._slide.read_region(corner, level, (box.width, box.height))
        except openslide.OpenSlideError as error:
            self._slide = None
            _check_file_system(error, list(self._sizes))
            if any(file.stat().st_size < size for file, size in self._sizes.items()):
                raise build_truncated_error(self._path) from None
            # libtiff reports a failed read and a corrupt tile alike, but only a corrupt tile fails again.
            if retry:
                return self.read_box(level, downsample, box, retry=False)
            raise UnreadableRegionError(f"{self._path} cannot be decoded near {corner}: {error}") from None
        return Region.from_pixels(np.asarray(image))
