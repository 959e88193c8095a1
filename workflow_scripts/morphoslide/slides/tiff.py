"""Select the pages of the scan, and read the pixel size, in Aperio, OME and generic TIFF files."""

import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from defusedxml import ElementTree
from tifffile import COMPRESSION, PHOTOMETRIC, RESUNIT, TIFF, TiffFile, TiffPage, TiffPageSeries

from morphoslide.core.errors import SlideError
from morphoslide.slides.files import DECODING_ERRORS
from morphoslide.slides.pyramid import build_several_images_error, correct_downsamples, match_reduced_copy
from morphoslide.slides.source import (
    MAX_UNTILED_PIXELS,
    PLAUSIBLE_MPP,
    Level,
    PixelSource,
    Spacing,
    build_damaged_error,
    build_not_colour_error,
    build_too_large_error,
    build_unsupported_error,
    compute_level_downsample,
    open_openslide_source,
)
from morphoslide.slides.tiles import (
    TileFile,
    build_page_levels,
    check_complete,
    get_tile_shape,
    has_ycbcr_samples,
    is_colour_jpeg,
    is_jpeg,
)

_ASSOCIATED_IMAGE_NAME = re.compile(
    r"(label|macro|overview|preview|thumbnail)([ _]image| \d+x\d+)?", re.IGNORECASE
)
# In lower case, which turns the micro sign into a Greek mu. ImageJ writes that sign as an escape.
_UNIT_NAMES = {
    1e-3: "nm nanometer nanometre",
    1: "um μm \\u00b5m \\u03bcm micron micrometer micrometre",
    1e3: "mm millimeter millimetre",
    1e4: "cm centimeter centimetre",
    25400: "in inch inches",
    1e6: "m meter metre",
}
_MICRONS_BY_UNIT_NAME = {
    name + plural: microns
    for microns, names in _UNIT_NAMES.items()
    for name in names.split()
    for plural in ("", "s")
}
_MICRONS_BY_UNIT_TAG: dict[int, float] = {
    RESUNIT.INCH: 25400,
    RESUNIT.CENTIMETER: 1e4,
    RESUNIT.MILLIMETER: 1e3,
    RESUNIT.MICROMETER: 1,
}
# Resolution tags outside this range are a program's default, such as 72 or 600 dpi, and state nothing.
_MEANINGFUL_TAG_MPP = (0.02, 40)
_MPP_TOLERANCE = 0.02  # the relative difference above which the description's and the tags' mpp conflict
# An additional image with an mpp in this range is an overview of the slide, too coarse to be a scan region.
_MACRO_MPP = (4, _MEANINGFUL_TAG_MPP[1])


def open_tiff_source(path: Path, vendor: str | None) -> PixelSource:
    """Open the scan in the TIFF file at `path`. `vendor` is OpenSlide's name for the format, or None."""
    with _open_tiff(path) as tiff:
        first_page = tiff.pages.first
        if vendor == "aperio" or (tiff.is_svs and first_page.is_tiled):
            return _open_aperio_source(path, tiff)
    # Converters copy a description onto pages that it no longer fits, so it is ignored (False). Only grey
    # pages need it, to be combined into RGB, and there tifffile decides (None).
    use_description = False if first_page.samplesperpixel > 1 else None
    with _open_tiff(path, is_imagej=use_description, is_shaped=use_description) as tiff:
        return _open_generic_source(path, tiff, vendor)


def check_not_truncated(path: Path) -> None:
    """Raise SlideError if a page or tile of the TIFF file at `path` lies beyond the end of the file."""
    with _open_tiff(path) as tiff:
        check_complete(path, [page.aspage() for page in tiff.pages if page.dataoffsets])
        tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
        if struct.unpack(tiff.tiff.offsetformat, tiff.filehandle.read(tiff.tiff.offsetsize))[0]:
            raise build_damaged_error(path, "its last pages are missing")


@contextmanager
def _open_tiff(
    path: Path, is_imagej: bool | None = None, is_shaped: bool | None = None
) -> Iterator[TiffFile]:
    try:
        with TiffFile(path, is_imagej=is_imagej, is_shaped=is_shaped) as tiff:
            yield tiff
    except SlideError:
        raise
    except DECODING_ERRORS as error:
        raise build_damaged_error(path, error) from None


def _open_aperio_source(path: Path, tiff: TiffFile) -> PixelSource:
    tiled = [page for page in tiff.pages if isinstance(page, TiffPage) and page.is_tiled]
    check_complete(path, tiled)
    file = TileFile(path)
    pages = _select_focal_plane(path, tiled)
    levels = _build_openslide_levels(file, pages) if len(pages) == len(tiled) else None
    if levels is None:
        check_not_truncated(path)
        _check_readable(path, pages[:1])
        levels = _build_levels(file, [[page] for page in pages])
    mpp = _read_aperio_number(pages[0], "MPP")
    source = PixelSource(levels, objective=_read_aperio_number(pages[0], "AppMag"))
    return _attach_spacing(source, None if mpp is None else (mpp, mpp), _read_tag_spacing(pages[0]))


def _select_focal_plane(path: Path, pages: list[TiffPage]) -> list[TiffPage]:
    """Return the pyramid of the only focal plane in `pages`, or of the plane at OffsetZ 0.

    That is the plane on which the scanner focused, as for other vendors.
    """
    pages_by_shape: dict[tuple[int, ...], list[TiffPage]] = {}
    for page in pages:
        pages_by_shape.setdefault(page.shape, []).append(page)
    planes = pages_by_shape[pages[0].shape]
    if len(planes) == 1:
        return pages
    focused = [index for index, page in enumerate(planes) if _read_aperio_number(page, "OffsetZ") == 0]
    if len(focused) != 1:
        raise _build_stack_error(path, f"{len(planes)} focal planes")
    return [group[focused[0]] for group in pages_by_shape.values() if len(group) == len(planes)]


def _build_openslide_levels(file: TileFile, pages: list[TiffPage]) -> list[Level] | None:
    """Return OpenSlide's levels, with JPEG levels decoded directly for speed.

    Returns None if OpenSlide cannot read `pages` correctly.
    """
    if any(page.compression == COMPRESSION.NONE for page in pages):
        return None  # its libtiff rejects uncompressed tiles of some sizes, among them Aperio's 240 pixels
    is_ycbcr = {page: has_ycbcr_samples(file, [page]) for page in pages if is_colour_jpeg(page)}
    if any(has_ycbcr != (page.photometric == PHOTOMETRIC.YCBCR) for page, has_ycbcr in is_ycbcr.items()):
        return None
    try:
        levels = open_openslide_source(file.path).levels
    except SlideError:
        return None
    # Where tiles are missing, OpenSlide reconstructs the coarse levels from the finer ones.
    direct_pages = pages if all(all(page.databytecounts) for page in pages) else pages[:1]
    page_by_size = {(page.imagewidth, page.imagelength): page for page in direct_pages if page in is_ycbcr}
    level_groups = []
    for level in levels:
        page = page_by_size.get((level.width, level.height))
        level_groups.append(
            [level] if page is None else build_page_levels(file, [page], level.downsample, is_ycbcr[page])
        )
    return _select_levels(file.path, level_groups)


def _read_aperio_number(page: TiffPage, name: str) -> float | None:
    matches = re.findall(
        rf"\|\s*{name}\s*=\s*([-+]?\d*[.,]?\d+(?:[eE][-+]?\d+)?)\s*(?=[|;]|$)", page.description
    )
    return float(matches[-1].replace(",", ".")) if matches else None


def _open_generic_source(path: Path, tiff: TiffFile, vendor: str | None) -> PixelSource:
    series, *other_series = _list_scan_series(path, tiff)
    _check_axes(path, series)
    base_pages, *coarser = (_list_pages(path, level) for level in series.levels)
    page = base_pages[0]
    pyramid = [base_pages, *(pages for pages in coarser if pages[0].is_tiled)]
    _check_size(path, page)
    check_complete(path, [page for pages in pyramid for page in pages])
    is_generic = vendor is not None and page.index == 0
    if is_generic and page.photometric == PHOTOMETRIC.YCBCR and not is_jpeg(page):
        # tifffile does not convert these colours.
        source = PixelSource(correct_downsamples(path, open_openslide_source(path).levels))
    else:
        _check_readable(path, base_pages)
        source = PixelSource(_build_levels(TileFile(path), pyramid if page.is_tiled else [base_pages]))
    # tifffile takes any image of about half, a third or a quarter of the size for a level.
    _check_other_images(path, tiff, source.levels, [*series.levels[1:], *other_series])
    # QuPath crops to OpenSlide's bounds, but reads OME-TIFF with Bio-Formats, which has none.
    if is_generic and not tiff.is_ome and any(page.databytecounts) and not all(page.databytecounts):
        with suppress(SlideError):
            source = replace(source, bounds=open_openslide_source(path).bounds)

    tag_spacing = _read_tag_spacing(page)
    if page.is_svs and tag_spacing and (mpp := _read_aperio_number(page, "MPP")):
        return _attach_spacing(source, (mpp, mpp), tag_spacing)
    ome_spacing = _read_ome_spacing(tiff, page) if series.kind == "ome" else None
    return _attach_spacing(source, ome_spacing, tag_spacing)


def _list_scan_series(path: Path, tiff: TiffFile) -> list[TiffPageSeries]:
    """Return the series that are not named as associated images, the largest first."""
    scans = [series for series in tiff.series if not _is_associated_image(series)]
    if not scans:
        raise build_damaged_error(path, "no image was found in it")
    return sorted(scans, key=lambda series: -series.size)


def _is_associated_image(series: TiffPageSeries) -> bool:
    """Return whether `series` is named as a label, macro or other preview image."""
    names = [series.name or "", *series.keyframe.description.splitlines()[:2]]
    return any(_ASSOCIATED_IMAGE_NAME.fullmatch(name.strip()) for name in names)


def _check_other_images(
    path: Path, tiff: TiffFile, levels: list[Level], images: list[TiffPageSeries]
) -> None:
    """Raise SlideError if any of `images` may be another scan region, whatever its size."""
    references = list(levels)
    for series in sorted(images, key=lambda series: -series.size):
        page = series.keyframe
        if page.is_reduced or page.is_subifd or page.is_mask or _is_associated_image(series):
            continue
        downsample = compute_level_downsample(
            (levels[0].width, levels[0].height), (page.imagewidth, page.imagelength)
        )
        try:
            pages = _list_pages(path, series)
            _check_readable(path, pages)
        except SlideError:
            raise build_several_images_error(path, page.imagewidth, page.imagelength) from None
        spacing = (_read_ome_spacing(tiff, page) if series.kind == "ome" else None) or _read_tag_spacing(page)
        if spacing and _MACRO_MPP[0] <= spacing[0] <= _MACRO_MPP[1]:
            continue
        check_complete(path, pages)
        file = TileFile(path)
        image = build_page_levels(file, pages, downsample, has_ycbcr_samples(file, pages))[0]
        references.append(match_reduced_copy(path, references, image))


def _list_pages(path: Path, series: TiffPageSeries) -> list[TiffPage]:
    pages = [page.aspage() for page in series if page is not None and page.parent is series.keyframe.parent]
    if len(pages) != len(series):
        check_not_truncated(path)
        raise build_unsupported_error(path, "some of its colours are missing or in other files")
    return pages


def _check_axes(path: Path, series: TiffPageSeries) -> None:
    sizes = dict(zip(series.axes, series.shape, strict=True))
    if "Z" in sizes:
        raise _build_stack_error(path, f"{sizes['Z']} focal planes")
    if "S" in sizes and len(sizes) > 3:
        raise _build_stack_error(
            path, f"{series.size // series.keyframe.size} focal planes or other images of one size"
        )
    if series.axes not in ("YXS", "SYX", "CYX"):
        raise build_not_colour_error(
            path, f"it is {series.dtype}, with axes {series.axes} of sizes {series.shape}"
        )


def _build_stack_error(path: Path, planes: str) -> SlideError:
    return SlideError(
        f"{path} holds {planes}. Export the sharpest one, for example with QuPath or `bfconvert -z N`."
    )


def _check_size(path: Path, page: TiffPage) -> None:
    if math.prod(get_tile_shape(page) if page.is_tiled else page.shaped[2:4]) > MAX_UNTILED_PIXELS:
        raise build_too_large_error(path)


def _check_readable(path: Path, pages: list[TiffPage]) -> None:
    page = pages[0]
    channel_count = page.samplesperpixel * len(pages)
    is_rgb = len(pages) == 1 and page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
    has_three_colours = channel_count in (3, 4) if is_rgb else channel_count == len(pages) == 3
    if page.dtype != np.uint8 or not has_three_colours:
        photometric = getattr(page.photometric, "name", page.photometric)
        raise build_not_colour_error(
            path, f"it is {page.dtype}, with {channel_count} channels tagged {photometric}"
        )
    _check_size(path, page)
    if page.compression not in TIFF.DECOMPRESSORS:
        raise build_unsupported_error(
            path, f"TIFF compression {getattr(page.compression, 'name', page.compression)}"
        )
    if page.is_subsampled and page.compression != COMPRESSION.JPEG:
        raise build_unsupported_error(path, "subsampled colours outside JPEG")


def _build_levels(file: TileFile, pyramid: list[list[TiffPage]]) -> list[Level]:
    """Build directly decoded levels. `pyramid` lists the pages of each stored level, from fine to coarse."""
    base_page = pyramid[0][0]
    level_groups = []
    is_ycbcr = has_ycbcr_samples(file, pyramid[0])
    if is_ycbcr and base_page.compression == COMPRESSION.JPEG_2000_LOSSY:
        # libvips converts each coarser level to YCbCr again, and its lossy tiles tint glass like tissue.
        raise build_unsupported_error(
            file.path,
            "JPEG 2000 as libvips writes it, with false colours",
            "Convert it again from the original scan, with `--compression jpeg --Q 90`.",
        )
    for pages in pyramid:
        page = pages[0]
        downsample = compute_level_downsample(
            (base_page.imagewidth, base_page.imagelength), (page.imagewidth, page.imagelength)
        )
        is_same_encoding = (
            page.compression == base_page.compression and page.photometric == base_page.photometric
        )
        has_ycbcr = (
            is_ycbcr if is_same_encoding and not is_colour_jpeg(page) else has_ycbcr_samples(file, pages)
        )
        levels = build_page_levels(file, pages, downsample, has_ycbcr)
        # Bio-Formats subsamples the colours of JPEG that it tags as RGB; those are averaged once decoded.
        level_groups.append(
            levels[:1] if base_page.is_ome and page.photometric == PHOTOMETRIC.RGB else levels
        )
    return _select_levels(file.path, level_groups)


def _select_levels(path: Path, level_groups: list[list[Level]]) -> list[Level]:
    """Flatten `level_groups` into one pyramid with true downsamples.

    Each group is a stored level and its reduced JPEG decodings. Those at least as coarse as the next stored
    level are dropped.
    """
    corrected = correct_downsamples(path, [group[0] for group in level_groups])
    level_groups = [
        [
            replace(level, downsample=base.downsample * (level.downsample / group[0].downsample))
            for level in group
        ]
        for base, group in zip(corrected, level_groups, strict=False)
    ]
    limits = [group[0].downsample for group in level_groups[1:]] + [math.inf]
    return [
        level
        for group, limit in zip(level_groups, limits, strict=True)
        for level in group
        if level.downsample < limit
    ]


def _attach_spacing(
    source: PixelSource, description_spacing: Spacing | None, tag_spacing: Spacing | None
) -> PixelSource:
    """Return `source` with its spacing, or with `conflicting_mpps` if the description and the tags disagree.

    Programs that resize an image often update its tags and copy its description, so neither has priority.
    """
    if description_spacing and tag_spacing:
        description_mpp = description_spacing[0]
        tag_mpp = tag_spacing[0]
        is_meaningful = _MEANINGFUL_TAG_MPP[0] <= tag_mpp <= _MEANINGFUL_TAG_MPP[1]
        if is_meaningful and not math.isclose(description_mpp, tag_mpp, rel_tol=_MPP_TOLERANCE):
            return replace(source, conflicting_mpps=(description_mpp, tag_mpp))
    return replace(source, spacing=description_spacing or tag_spacing)


def _read_ome_spacing(tiff: TiffFile, page: TiffPage) -> Spacing | None:
    elements = ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image/{*}Pixels")
    size = str(page.imagewidth), str(page.imagelength)
    attributes: dict[str, str] = next(
        (element.attrib for element in elements if (element.get("SizeX"), element.get("SizeY")) == size), {}
    )
    x, y = (
        float(attributes.get(f"PhysicalSize{axis}", 0))
        * _convert_to_microns(attributes.get(f"PhysicalSize{axis}Unit", "um"))
        for axis in "XY"
    )
    return (x, y) if x and y else None


def _read_tag_spacing(page: TiffPage) -> Spacing | None:
    """Read the spacing from the resolution tags of `page`, or return None.

    TIFF has no micron unit, so ImageJ names its unit in the description.
    """
    (x_pixels, x_units), (y_pixels, y_units) = (
        page.tags.valueof(f"{axis}Resolution", (0, 0)) for axis in "XY"
    )
    if not (x_pixels and y_pixels):
        return None
    x = x_units / x_pixels
    y = y_units / y_pixels
    unit_um = _MICRONS_BY_UNIT_TAG.get(page.resolutionunit, 0)
    unit_match = re.search(r"^unit=(.*)$", page.imagej_description or "", re.MULTILINE)
    imagej_unit_um = _convert_to_microns(unit_match[1]) if unit_match else 0
    if imagej_unit_um and not PLAUSIBLE_MPP[0] <= x * unit_um <= PLAUSIBLE_MPP[1]:
        # libvips takes ImageJ's pixels per unit for pixels per mm, and writes those per inch or cm.
        is_from_libvips = (
            unit_um
            and "ResolutionUnit" in page.tags
            and not page.software
            and x * unit_um > _MEANINGFUL_TAG_MPP[1]
        )
        unit_um = imagej_unit_um * (unit_um / 1000 if is_from_libvips else 1)
    return (unit_um * x, unit_um * y) if unit_um else None


def _convert_to_microns(unit: str) -> float:
    return _MICRONS_BY_UNIT_NAME.get(unit.strip().casefold(), 0)
