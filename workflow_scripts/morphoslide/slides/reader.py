"""Open any supported slide or image, and read it at any pixel size.

Colours are as the scanner stored them: ICC profiles are never applied.
Label and macro images are never read.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
import openslide

from morphoslide.core.errors import SlideError, UnreadableRegionError
from morphoslide.core.grid import Box, ScanArea, View
from morphoslide.slides.files import TIFF_SIGNATURES, list_slide_files
from morphoslide.slides.pyramid import correct_downsamples
from morphoslide.slides.resampling import resample_image, warp_image
from morphoslide.slides.source import (
    CONVERSION_ADVICE,
    PLAUSIBLE_MPP,
    Level,
    PixelSource,
    Region,
    build_damaged_error,
    build_unsupported_error,
    find_dicom_slide,
    open_array_source,
    open_image_source,
    open_openslide_source,
    require_readable,
)
from morphoslide.slides.tiff import check_not_truncated, open_tiff_source

# A user-supplied `mpp` is accepted down to a 5x objective.
USABLE_MPP = (0.02, 2.1)
_MAX_ANISOTROPY = 0.01  # the maximum relative difference between a pixel's width and height
# A level may be coarser than a view by this factor: a 0.263 um scan at half size is used for 0.5 um.
_LEVEL_TOLERANCE = 1.06
# Views below this mpp are used for measurements, so they never read a level that is not `exact`, whose
# reader blurs by varying amounts.
_MIN_INEXACT_MPP = 1.5
_MAX_READ_PIXELS = 6_000_000
_CUBIC_MARGIN = 3  # pixels read beyond a box, for cubic interpolation
_MIN_CHUNK_PX = 32  # an undecodable box is bisected until its longer side is at most this

_IMAGE_SIGNATURES = (b"\x89PNG", b"\xff\xd8")
# None stands for TIFF files that OpenSlide does not know.
_DIRECT_TIFF_VENDORS = ("aperio", "generic-tiff", None)
# For these formats, OpenSlide derives downsamples from the stored sizes, which may include padding.
_SIZE_RATIO_VENDORS = ("argos", "dicom", "huron")
_EXPORT_ADVICE = "Export it as SVS or tiled TIFF from the scanner's software."
# Detected by suffix, since a .vsi file is itself a TIFF of previews, which must not be read as the slide.
_UNSUPPORTED_FORMATS = {
    ".vsi": ("Olympus VSI", CONVERSION_ADVICE),
    ".ets": ("part of an Olympus VSI slide", f"Take its .vsi file. {CONVERSION_ADVICE}"),
    ".isyntax": ("Philips iSyntax", _EXPORT_ADVICE),
    ".i2syntax": ("Philips iSyntax", _EXPORT_ADVICE),
    ".kfb": ("KFBIO", _EXPORT_ADVICE),
    ".sdpc": ("SDPC", _EXPORT_ADVICE),
    ".mdsx": ("Motic", _EXPORT_ADVICE),
}


@dataclass(frozen=True)
class Slide:
    area: ScanArea
    levels: list[Level]
    # The file's value, even if the user overrides it. None if the file states none, or two that conflict.
    file_mpp: float | None = None
    objective: float | None = None

    def read_region(self, view: View, box: Box) -> Region:
        """Read `box`, in the pixels of `view` and inside it. Thread-safe, with bounded memory at any scale.

        Raises UnreadableRegionError if pixels cannot be decoded; the slide stays usable. Raises OSError if
        the file system fails, which says nothing about the slide.
        """
        level = self.levels[0]
        for coarser in self.levels[1:]:
            is_fine_enough = coarser.downsample <= view.downsample * _LEVEL_TOLERANCE
            if is_fine_enough and (coarser.exact or view.mpp >= _MIN_INEXACT_MPP):
                level = coarser
        origin = round(self.area.x / level.downsample), round(self.area.y / level.downsample)
        # Stored models depend on the last digits of the glass colour, which is measured on an overview.
        interpolate = warp_image if view.mpp >= _MIN_INEXACT_MPP else resample_image
        return read_scaled(level, origin, view.downsample / level.downsample, box, interpolate)


def open_slide(path: Path, mpp: float | None) -> Slide:
    """Open the slide or image at `path`. Raises SlideError if it is unusable.

    `mpp`, in microns per level-0 pixel, overrides the file's pixel size unless it is None.
    """
    source = open_source(path)
    if mpp is None:
        mpp = _require_file_mpp(path, source)
    elif not USABLE_MPP[0] <= mpp <= USABLE_MPP[1]:
        raise SlideError(
            f"The `mpp` given for {path} is {mpp:g}. Nuclei can be found at {USABLE_MPP[0]} to "
            f"{USABLE_MPP[1]} um per pixel; a 20x scan has about 0.5, and a 40x scan 0.25."
        )
    return _build_slide(source, mpp)


def open_array(rgb: np.ndarray, mpp: float) -> Slide:
    """Wrap the uint8 RGB or RGBA array `rgb`, at `mpp` microns per pixel, as a slide."""
    return _build_slide(open_array_source(rgb), mpp)


def _build_slide(source: PixelSource, mpp: float) -> Slide:
    extent = Box(0, 0, source.levels[0].width, source.levels[0].height)
    box = source.bounds or extent
    # Bounds may extend past level 0, where there are no pixels.
    width = min(box.right, extent.right) - box.x
    height = min(box.bottom, extent.bottom) - box.y
    area = ScanArea(box.x, box.y, width, height, float(mpp), source.scene_count)
    file_mpp = sum(source.spacing) / 2 if source.spacing else None
    return Slide(area, source.levels, file_mpp, source.objective)


def _require_file_mpp(path: Path, source: PixelSource) -> float:
    """Return the pixel size of `source`. Raises SlideError if it is missing, ambiguous or implausible."""
    remedy = "give the true microns per pixel in the sheet's `mpp` column."
    if source.conflicting_mpps:
        description_mpp, tag_mpp = source.conflicting_mpps
        raise SlideError(
            f"{path} states two scales: {description_mpp:.4g} um per pixel in its description and "
            f"{tag_mpp:.4g} in its resolution tags. It may have been resized; {remedy}"
        )
    if source.spacing is None:
        raise SlideError(f"{path} does not state its scale; {remedy}")
    x, y = source.spacing
    if not PLAUSIBLE_MPP[0] <= x <= PLAUSIBLE_MPP[1]:
        problem = "implausible or too coarse to show nuclei" if x > PLAUSIBLE_MPP[1] else "implausibly fine"
        raise SlideError(
            f"{path} states {x:.4g} um per pixel, which is {problem}. If the file is wrong, {remedy}"
        )
    if not abs(y / x - 1) <= _MAX_ANISOTROPY:
        raise SlideError(
            f"{path} states pixels of {x:.4g} x {y:.4g} um, which are not square. Resample it, or, if the "
            f"file is wrong, {remedy}"
        )
    return (x + y) / 2


def open_source(path: Path) -> PixelSource:
    try:
        if path.is_dir() and (mirax := path.with_name(path.name + ".mrxs")).is_file():
            path = mirax
        files = list_slide_files(path)
        require_readable(files)
    except FileNotFoundError, NotADirectoryError:
        raise SlideError(f"{path} does not exist.") from None
    except PermissionError as error:
        raise SlideError(f"{error.filename} cannot be read: permission denied.") from None
    try:
        return _open_file_source(find_dicom_slide(path) if path.is_dir() else path)
    except SlideError:
        require_readable(files)  # the libraries report a file that has disappeared as a damaged one
        raise


def _open_file_source(path: Path) -> PixelSource:
    with path.open("rb") as file:
        header = file.read(132)
    if not header:
        raise SlideError(f"{path} is empty (0 bytes). Copy or download it again.")
    suffix = path.suffix.lower()
    vendor = openslide.OpenSlide.detect_format(path)
    if suffix in _UNSUPPORTED_FORMATS:
        raise build_unsupported_error(path, *_UNSUPPORTED_FORMATS[suffix])
    if header.startswith(TIFF_SIGNATURES) and vendor in _DIRECT_TIFF_VENDORS:
        return open_tiff_source(path, vendor)
    if vendor:
        try:
            source = open_openslide_source(path)
        except SlideError:
            if header.startswith(TIFF_SIGNATURES):
                check_not_truncated(path)
            raise
        if vendor in _SIZE_RATIO_VENDORS:
            return replace(source, levels=correct_downsamples(path, source.levels))
        return source
    if suffix == ".mrxs":  # itself a JPEG preview, which must not be taken for the slide
        raise SlideError(
            f"{path} is a MIRAX slide without its data: the directory {path.stem}, with Slidedat.ini and the "
            ".dat files, must lie beside it."
        )
    if header.startswith(_IMAGE_SIGNATURES):
        return open_image_source(path)
    if header[128:] == b"DICM":
        raise SlideError(
            f"{path} is DICOM, but OpenSlide finds no whole-slide image in it. {CONVERSION_ADVICE} "
            "If that fails too, copy it again."
        )
    if not any(header):
        raise build_damaged_error(path, "it starts with zeros")
    raise build_unsupported_error(path, "those are OpenSlide's, OME-TIFF, TIFF, PNG and JPEG")


def read_scaled(
    level: Level,
    origin: tuple[int, int],
    factor: float,
    box: Box,
    interpolate: Callable[..., np.ndarray] = resample_image,
) -> Region:
    """Read `box` of the image that starts at pixel `origin` of `level`, and is downsampled by `factor`.

    The integer part of `factor` is applied by averaging, and the remainder by `interpolate`.
    """
    if factor > 1 and box.width * box.height > max(1, _MAX_READ_PIXELS / factor**2):
        return _read_in_halves(lambda half: read_scaled(level, origin, factor, half, interpolate), box)
    step = max(1, int(factor + 1e-9))
    residual_factor = factor / step
    if abs(residual_factor - 1) < 1e-9:
        return _read_averaged(level, origin, step, box)

    left, top = (max(0, int(start * residual_factor) - _CUBIC_MARGIN) for start in (box.x, box.y))
    right, bottom = (math.ceil(end * residual_factor) + _CUBIC_MARGIN for end in (box.right, box.bottom))
    region = _read_averaged(level, origin, step, Box(left, top, right - left, bottom - top))
    corner = ((box.x + 0.5) * residual_factor - 0.5 - left, (box.y + 0.5) * residual_factor - 0.5 - top)
    return _transform_region(
        region, lambda image: interpolate(image, corner, residual_factor, box.width, box.height)
    )


def _read_averaged(level: Level, origin: tuple[int, int], step: int, box: Box) -> Region:
    """Read `box` as means of `step` x `step` pixels. The last row and column of `level` are replicated."""
    x = min(origin[0] + box.x * step, level.width - 1)
    y = min(origin[1] + box.y * step, level.height - 1)
    width = min(box.width * step, level.width - x)
    height = min(box.height * step, level.height - y)
    region = level.read(Box(x, y, width, height))
    right_padding = box.width * step - width
    bottom_padding = box.height * step - height
    if right_padding or bottom_padding:
        region = _transform_region(
            region,
            lambda image: cv2.copyMakeBorder(
                image, 0, bottom_padding, 0, right_padding, cv2.BORDER_REPLICATE
            ),
        )
    if step > 1:
        size = (box.width, box.height)
        region = _transform_region(
            region, lambda image: cv2.resize(image, size, interpolation=cv2.INTER_AREA)
        )
    return region


def _transform_region(region: Region, transform: Callable[[np.ndarray], np.ndarray]) -> Region:
    if region.scanned is None:
        return Region(transform(region.rgb))
    return Region.from_mask(transform(region.rgb), transform(region.scanned * np.uint8(255)) >= 128)


def bisect_box(box: Box) -> tuple[Box, Box]:
    """Split `box` into two halves along its longer side."""
    if box.height >= box.width:
        half = box.height // 2
        return Box(box.x, box.y, box.width, half), Box(box.x, box.y + half, box.width, box.height - half)
    half = box.width // 2
    return Box(box.x, box.y, half, box.height), Box(box.x + half, box.y, box.width - half, box.height)


def _read_in_halves(read: Callable[[Box], Region], box: Box) -> Region:
    halves = bisect_box(box)
    regions = [read(half) for half in halves]
    axis = int(halves[1].x > box.x)
    rgb = np.concatenate([region.rgb for region in regions], axis)
    if all(region.scanned is None for region in regions):
        return Region(rgb)
    masks = [
        np.ones(region.rgb.shape[:2], bool) if region.scanned is None else region.scanned
        for region in regions
    ]
    return Region(rgb, np.concatenate(masks, axis))


def read_with_halo(slide: Slide, view: View, box: Box, window: Box) -> Region:
    """Read `window`, filling its undecodable parts with the mirror image of `box`.

    `box` lies inside `window`. Raises UnreadableRegionError if `box` itself cannot be decoded.
    """
    try:
        return slide.read_region(view, window)
    except UnreadableRegionError:
        inner = slide.read_region(view, box)
    margins = box.y - window.y, window.bottom - box.bottom, box.x - window.x, window.right - box.right
    rgb = cv2.copyMakeBorder(inner.rgb, *margins, cv2.BORDER_REFLECT)
    pending = [window]
    while pending:
        chunk = pending.pop()
        try:
            rgb[chunk.to_slices(window)] = slide.read_region(view, chunk).rgb
        except UnreadableRegionError:
            if max(chunk.width, chunk.height) > _MIN_CHUNK_PX:
                pending += bisect_box(chunk)
    if inner.scanned is None:
        return Region(rgb)
    return Region(rgb, cv2.copyMakeBorder(inner.scanned.view("u1"), *margins, cv2.BORDER_REFLECT).view(bool))
