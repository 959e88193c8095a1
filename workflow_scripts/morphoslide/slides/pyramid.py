"""The true downsamples of a pyramid's levels, measured from pixels where their sizes are ambiguous.

Some writers pad each level to whole tiles, so that levels of 2560 and 1536 pixels differ by a factor of 2.
TIFF has no tag for the factor, and OpenSlide reports DICOM's PixelSpacing for level 0 only.
"""

import math
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from morphoslide.core.errors import SlideError, UnreadableRegionError
from morphoslide.core.grid import Box
from morphoslide.slides.source import Level

# An image must be smaller than another by at least this factor to be its reduced copy.
_MIN_REDUCTION = 1.4
_TILE_MULTIPLE_PX = 16  # a level whose sides are multiples of this may be padded to whole tiles
_WINDOW_PX = 32  # the side of the windows in which two levels are correlated
_MIN_WINDOW_PX = 8
_MAX_READ_PX = 4096  # the maximum side of such a window in the finer level
_WINDOW_COUNT = 5
_SAMPLE_PX = 128  # the side of the boxes that are read to search for textured windows
_SAMPLES_PER_AXIS = 8
# A window's texture is the mean absolute difference of adjacent pixels, in grey levels. Each difference is
# clipped to _MAX_DIFFERENCE, so that the edge of the padding does not count as texture.
_MIN_TEXTURE = 1.5
_MAX_DIFFERENCE = 16
_MIN_CORRELATION = 0.6  # two levels match at a factor if their windows' median correlation reaches this

# A box of a level, and its green channel.
type _Window = tuple[Box, np.ndarray]


class _MismatchError(Exception):
    """Two images show different content at every candidate factor."""


def correct_downsamples(path: Path, levels: list[Level]) -> list[Level]:
    """Return `levels`, which run from fine to coarse, with their true downsamples.

    Pixels are read only if the sizes are ambiguous. A level whose factor cannot be
    determined is omitted, with all coarser ones. Raises SlideError if a level shows another image.
    """
    if not _has_ambiguous_sizes(levels):
        return levels
    downsamples = _measure_downsamples(path, levels)
    return [replace(level, downsample=value) for level, value in zip(levels, downsamples, strict=False)]


def match_reduced_copy(path: Path, levels: Sequence[Level], image: Level) -> Level:
    """Return `image` with its measured downsample. Raises SlideError unless it is a copy of `levels`."""
    larger = [level for level in levels if level.width >= _MIN_REDUCTION * image.width]
    if larger:
        finer = min(larger, key=lambda level: level.width)
        windows = _find_textured_windows(image, Box(0, 0, image.width, image.height))
        with suppress(_MismatchError):
            if factor := _select_factor(finer, image, windows):
                return replace(image, downsample=finer.downsample * factor)
    raise build_several_images_error(path, image.width, image.height)


def _has_ambiguous_sizes(levels: Sequence[Level]) -> bool:
    """Return whether any reduced level may be padded: its ratio is fractional, or it has whole tiles."""
    return any(
        not level.downsample.is_integer()
        or level.width % _TILE_MULTIPLE_PX == level.height % _TILE_MULTIPLE_PX == 0
        for level in levels[1:]
    )


def _measure_downsamples(path: Path, levels: Sequence[Level]) -> list[float]:
    """Return the downsamples of the leading `levels`, up to the first whose factor cannot be determined."""
    corrections: list[float] = []
    search_box = Box(0, 0, levels[-1].width, levels[-1].height)
    # The coarsest level is the cheapest in which to find tissue, and it locates the tissue in the next.
    for index in range(len(levels) - 1, 0, -1):
        finer = levels[index - 1]
        coarser = levels[index]
        windows = _find_textured_windows(coarser, search_box)
        try:
            factor = _select_factor(finer, coarser, windows)
        except _MismatchError:
            if min(coarser.width, coarser.height) >= _SAMPLE_PX:
                raise build_several_images_error(path, coarser.width, coarser.height) from None
            factor = None  # too few pixels for a reliable correlation, or for a scan region
        if factor is None:
            corrections.clear()
        else:
            corrections.insert(0, factor / (coarser.downsample / finer.downsample))
        if factor is not None and windows:
            search_box = _project_search_box(windows[0][0], factor, finer)
        else:
            search_box = Box(0, 0, finer.width, finer.height)
    estimates = [level.downsample for level in levels[: len(corrections) + 1]]
    downsamples = np.cumprod([1.0, *corrections]) * estimates
    return [float(round(value) if math.isclose(value, round(value)) else value) for value in downsamples]


def build_several_images_error(path: Path, width: int, height: int) -> SlideError:
    return SlideError(
        f"{path} holds several images: the one of {width} x {height} pixels is not a reduced copy of the "
        "largest, and is not named as a label or macro image. Export each scan region as a file of its own, "
        "for example with QuPath or `bfconvert -series N`, and give each a row of the sheet."
    )


def _select_factor(finer: Level, coarser: Level, windows: list[_Window]) -> float | None:
    """Return the factor at which `finer` best matches the `windows` of `coarser`.

    If the pixels are blank or unreadable, return the estimated factor if it is an integer, else None.
    """
    estimate = coarser.downsample / finer.downsample
    default = estimate if estimate.is_integer() and estimate >= _MIN_REDUCTION else None
    if not windows:
        return default
    # Padding enlarges the coarser level most, so the true factor is at least about the ratio of the sizes.
    ratio = min(finer.width / coarser.width, finer.height / coarser.height)
    integers = sorted({3, round(estimate), *(2**exponent for exponent in range(1, 12))})
    alternatives = [
        factor for factor in integers if factor != estimate and 0.9 * ratio <= factor <= 8 * ratio
    ]
    candidates = [estimate, *alternatives]
    correlations: dict[float, float] = {}
    is_complete = True
    for factor in (candidate for candidate in candidates if candidate >= _MIN_REDUCTION):
        try:
            correlations[factor] = statistics.median(
                _correlate_window(finer, window, factor) for window in windows
            )
        except UnreadableRegionError:
            is_complete = False
    if max(correlations.values(), default=0) >= _MIN_CORRELATION:
        return max(correlations, key=correlations.__getitem__)
    if is_complete:
        raise _MismatchError
    return default


def _correlate_window(finer: Level, window: _Window, factor: float) -> float:
    """Return the correlation of `window` with the corresponding pixels of `finer`; 0 if it has none."""
    box, green = window
    side = max(_MIN_WINDOW_PX, int(_MAX_READ_PX / factor))
    width = min(box.width, side, int(finer.width / factor) - box.x)
    height = min(box.height, side, int(finer.height / factor) - box.y)
    if min(width, height) < _MIN_WINDOW_PX:
        return 0.0
    x, y, right, bottom = (round(edge * factor) for edge in (box.x, box.y, box.x + width, box.y + height))
    region = finer.read(Box(x, y, right - x, bottom - y))
    if region.scanned is not None and not region.scanned.any():
        raise UnreadableRegionError(f"No tile is stored at ({x}, {y}).")
    reduced = cv2.resize(region.rgb[..., 1], (width, height), interpolation=cv2.INTER_AREA)
    # Smoothing tolerates the writer's choice of resampling filter.
    first, second = (
        cv2.blur(image.astype(np.float32), (3, 3)).ravel() for image in (reduced, green[:height, :width])
    )
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def _find_textured_windows(level: Level, search_box: Box) -> list[_Window]:
    """Return the windows that best discriminate between factors: textured, and far from the origin."""
    windows: list[tuple[float, Box, np.ndarray]] = []
    for sample in _sample_boxes(search_box):
        with suppress(UnreadableRegionError):
            green = level.read(sample).rgb[..., 1]
            for y in range(0, sample.height - _MIN_WINDOW_PX + 1, _WINDOW_PX):
                for x in range(0, sample.width - _MIN_WINDOW_PX + 1, _WINDOW_PX):
                    pixels = green[y : y + _WINDOW_PX, x : x + _WINDOW_PX]
                    box = Box(sample.x + x, sample.y + y, pixels.shape[1], pixels.shape[0])
                    windows.append((_measure_texture(pixels), box, pixels))
    threshold = max([_MIN_TEXTURE, *(texture / 2 for texture, _, _ in windows)])
    textured = [window for window in windows if window[0] >= threshold]
    textured.sort(key=lambda window: -window[0] * math.hypot(window[1].right, window[1].bottom))
    return [(box, pixels) for _, box, pixels in textured[:_WINDOW_COUNT]]


def _measure_texture(pixels: np.ndarray) -> float:
    differences = (np.abs(np.diff(pixels.astype(np.int16), axis=axis)) for axis in (0, 1))
    return (
        min(float(np.minimum(difference, _MAX_DIFFERENCE).sum()) for difference in differences)
        / _WINDOW_PX**2
    )


def _sample_boxes(box: Box) -> list[Box]:
    """Return a grid of boxes, _SAMPLE_PX a side, spread over `box`. They cover a small `box` entirely."""
    xs = range(box.x, box.right, max(_SAMPLE_PX, math.ceil(box.width / _SAMPLES_PER_AXIS)))
    ys = range(box.y, box.bottom, max(_SAMPLE_PX, math.ceil(box.height / _SAMPLES_PER_AXIS)))
    return [
        Box(x, y, min(_SAMPLE_PX, box.right - x), min(_SAMPLE_PX, box.bottom - y)) for y in ys for x in xs
    ]


def _project_search_box(window: Box, factor: float, finer: Level) -> Box:
    """Return a box of `finer` that is centred on `window` of the next coarser level."""
    width = min(2 * _SAMPLE_PX, finer.width)
    height = min(2 * _SAMPLE_PX, finer.height)
    x = np.clip((window.x + window.width / 2) * factor - width / 2, 0, finer.width - width)
    y = np.clip((window.y + window.height / 2) * factor - height / 2, 0, finer.height - height)
    return Box(int(x), int(y), width, height)
