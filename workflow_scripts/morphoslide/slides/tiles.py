"""Assemble pixels from the tiles of a TIFF page. A strip is a tile as wide as the image."""

import itertools
import math
import os
import re
import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import lru_cache, partial
from pathlib import Path

import cv2
import numpy as np
import simplejpeg
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, TiffPage

from morphoslide.core.errors import UnreadableRegionError
from morphoslide.core.grid import Box
from morphoslide.slides.source import Level, Region, build_damaged_error, build_truncated_error

# Decoded tiles are cached, because neighbouring windows share a column of tiles.
_CACHE_BYTES = 2**24
_START_MARKER = b"\xff\xd8"
_JFIF_MARKER = b"\xff\xe0"
_ADOBE_MARKER = b"\xff\xee"
# Matches a JPEG frame header whose components are numbered from 0 and are not subsampled. Such a header does
# not declare whether the components are RGB or YCbCr.
_UNNAMED_COMPONENTS = re.compile(rb"\xff\xc0\x00\x11\x08....\x03\x00\x11", re.DOTALL)
# Some encoders pad valid tiles, and OpenSlide accepts that.
_PADDING_MESSAGE = re.compile(r"(\d+) extraneous bytes before marker 0xd9")
_MAX_PADDING_BYTES = 32
# With these compression codes, Aperio and libvips store YCbCr and Bio-Formats stores RGB. All three set the
# photometric tag to RGB.
_AMBIGUOUS_JPEG_2000 = (COMPRESSION.APERIO_JP2000_YCBC, COMPRESSION.JPEG_2000_LOSSY)
_SAMPLE_TILE_COUNT = 9
_YCBCR_TO_RGB = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]], np.float32)

# Maps a tile's bytes and index to an array of (rows, columns, samples).
Decoder = Callable[[bytes, int], np.ndarray]
# Maps a box to its pixels and a mask of those in stored tiles (None if all are). The other pixels are 0.
TileReader = Callable[[Box], tuple[np.ndarray, np.ndarray | None]]


class TileFile:
    """A file that any number of threads read at once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read_tile_bytes(self, page: TiffPage, index: int) -> bytes:
        """Read the encoded tile `index` of `page`, which must have passed `check_complete`."""
        data = os.pread(self._descriptor, page.databytecounts[index], page.dataoffsets[index])
        if len(data) < page.databytecounts[index]:
            raise build_truncated_error(self.path)
        return data

    def read_tile(self, page: TiffPage, index: int, decode: Decoder) -> np.ndarray | None:
        """Read and decode tile `index` of `page`. Return None if it was never scanned."""
        if not page.databytecounts[index]:
            return None
        try:
            return decode(self.read_tile_bytes(page, index), index)
        except (ValueError, RuntimeError) as error:
            raise UnreadableRegionError(f"A tile of {self.path} cannot be decoded: {error}") from None


def check_complete(path: Path, pages: list[TiffPage]) -> None:
    """Raise SlideError unless every tile of `pages` is listed, and lies within the file at `path`."""
    size = path.stat().st_size
    for page in pages:
        if not len(page.dataoffsets) == len(page.databytecounts) == math.prod(page.chunked):
            raise build_damaged_error(path, "its list of tiles is incomplete")
        if (min_size := np.add(page.dataoffsets, page.databytecounts).max()) > size:
            raise build_damaged_error(path, f"it has {size} bytes and needs at least {min_size}")


def get_tile_shape(page: TiffPage) -> tuple[int, int]:
    return (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, page.imagewidth)


def _get_tile_box(page: TiffPage, index: int) -> Box:
    """Return the box of the image that tile `index`, of any plane, covers."""
    height, width = get_tile_shape(page)
    row, column = divmod(index % _count_plane_tiles(page), -(-page.imagewidth // width))
    x = column * width
    y = row * height
    return Box(x, y, min(width, page.imagewidth - x), min(height, page.imagelength - y))


def _count_plane_tiles(page: TiffPage) -> int:
    height, width = get_tile_shape(page)
    return -(-page.imagelength // height) * -(-page.imagewidth // width)


def build_tile_reader(
    file: TileFile, pages: list[TiffPage], decoders: list[Decoder], cache_bytes: int, reduction: int = 1
) -> TileReader:
    """Return a reader of the image whose samples are interleaved in one of `pages`, or have a page each.

    `decoders`, one per page, reduce each tile by the factor `reduction`. Up to `cache_bytes` of tiles are
    cached.
    """
    first_page = pages[0]
    tiles_per_plane = _count_plane_tiles(pages[0])
    height, width = (side // reduction for side in get_tile_shape(first_page))
    column_count = -(-first_page.imagewidth // (width * reduction))
    sample_count = first_page.samplesperpixel * len(pages)
    planes = [
        (page, start, decode)
        for page, decode in zip(pages, decoders, strict=True)
        for start in range(0, len(page.dataoffsets), tiles_per_plane)
    ]
    # One strip can be the whole image, which several threads must not decode at once.
    lock = nullcontext() if first_page.is_tiled else threading.Lock()
    tile_bytes = math.prod(get_tile_shape(first_page)) * sample_count * np.dtype(first_page.dtype).itemsize

    @lru_cache(max(1, cache_bytes // tile_bytes))
    def read_tile_planes(index: int) -> list[np.ndarray] | None:
        tiles = [file.read_tile(page, start + index, decode) for page, start, decode in planes]
        stored_tiles = [tile for tile in tiles if tile is not None]
        return stored_tiles if len(stored_tiles) == len(tiles) else None

    def read_box(box: Box) -> tuple[np.ndarray, np.ndarray | None]:
        pixels = np.empty((box.height, box.width, sample_count), first_page.dtype)
        is_stored = None
        rows = range(box.y // height, (box.bottom - 1) // height + 1)
        for row, column in itertools.product(rows, range(box.x // width, (box.right - 1) // width + 1)):
            tile_box = Box(column * width, row * height, width, height)
            x = max(box.x, tile_box.x)
            y = max(box.y, tile_box.y)
            overlap = Box(x, y, min(box.right, tile_box.right) - x, min(box.bottom, tile_box.bottom) - y)
            with lock:
                tiles = read_tile_planes(row * column_count + column)
            if tiles is None:
                is_stored = np.ones(pixels.shape[:2], bool) if is_stored is None else is_stored
                pixels[overlap.to_slices(box)] = is_stored[overlap.to_slices(box)] = 0
            else:
                np.concatenate(
                    [tile[overlap.to_slices(tile_box)] for tile in tiles],
                    axis=2,
                    out=pixels[overlap.to_slices(box)],
                )
        return pixels, is_stored

    return read_box


def build_tifffile_decoder(page: TiffPage) -> Decoder:
    """Return a decoder for any compression that tifffile supports. The file of `page` must be open."""
    decode = partial(page.decode, jpegtables=page.jpegtables, jpegheader=page.jpegheader)
    return lambda data, index: np.asarray(decode(data, index)[0])[0]


def is_jpeg(page: TiffPage) -> bool:
    """Return whether the tiles of `page` are 8-bit JPEG streams with one or three components."""
    interleaved_count = 1 if page.planarconfig == PLANARCONFIG.SEPARATE else page.samplesperpixel
    return page.compression == COMPRESSION.JPEG and page.bitspersample == 8 and interleaved_count in (1, 3)


def is_colour_jpeg(page: TiffPage) -> bool:
    return (
        is_jpeg(page)
        and page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
        and (page.planarconfig, page.samplesperpixel) == (PLANARCONFIG.CONTIG, 3)
    )


def has_ycbcr_samples(file: TileFile, pages: list[TiffPage]) -> bool:
    """Return whether the samples of `pages` are YCbCr, not RGB. If the tags are ambiguous, pixels decide."""
    page = pages[0]
    is_tagged_ycbcr = page.photometric == PHOTOMETRIC.YCBCR
    if is_colour_jpeg(page):
        is_ambiguous = _is_declared_ycbcr(file, page) not in (is_tagged_ycbcr, None)
    elif page.software.startswith("OME Bio-Formats"):
        return False  # it tags even separate R, G and B planes as YCbCr
    else:
        is_ambiguous = page.samplesperpixel == 3 and (
            is_tagged_ycbcr or page.compression in _AMBIGUOUS_JPEG_2000
        )
    if not is_ambiguous:
        return is_tagged_ycbcr
    read_box = build_tile_reader(file, pages, [_build_decoder(page) for page in pages], 0)
    samples = []
    for index in _sample_tile_indices(page):
        with suppress(UnreadableRegionError):
            pixels = read_box(_get_tile_box(page, index))[0].reshape(-1, 3)
            samples.append(pixels[:: max(1, len(pixels) // 10_000) | 1].copy())
    return _is_plausible_ycbcr(np.concatenate(samples)) if samples else is_tagged_ycbcr


def _sample_tile_indices(page: TiffPage) -> list[int]:
    present = np.flatnonzero(page.databytecounts[: _count_plane_tiles(page)])
    return [int(part[len(part) // 2]) for part in np.array_split(present, _SAMPLE_TILE_COUNT) if len(part)]


def _is_declared_ycbcr(file: TileFile, page: TiffPage) -> bool | None:
    """Return whether the JPEG streams of `page` declare YCbCr, or None if they declare no colour space."""
    for index in _sample_tile_indices(page):
        jpeg = file.read_tile_bytes(page, index)
        if _UNNAMED_COMPONENTS.match(jpeg, len(_START_MARKER)):
            return None
        with suppress(ValueError):
            stream = page.jpegtables[:-2] + jpeg[2:] if page.jpegtables else jpeg
            return simplejpeg.decode_jpeg_header(stream, strict=False)[2] == "YCbCr"
    return None


def _is_plausible_ycbcr(samples: np.ndarray) -> bool:
    """Return whether `samples`, rows of three channels, can be YCbCr.

    They are RGB if, decoded as YCbCr, their glass is out of gamut, or if their first two channels covary.
    """
    rgb = (samples - np.array([0, 128, 128], np.float32)) @ _YCBCR_TO_RGB.T
    # The limits allow for lossy compression.
    out_of_gamut_fraction = ((rgb < -30) | (rgb > 285)).any(axis=1).mean()
    # In RGB the second channel is green, which stains absorb most. In YCbCr it is Cb, which varies far less
    # than the first channel, Y.
    (first_variance, covariance), (_, second_variance) = np.cov(samples[:, :2].T, bias=True)
    return bool(
        out_of_gamut_fraction < 0.05 and not (covariance > 0 and second_variance > 0.4 * first_variance)
    )


def build_page_levels(
    file: TileFile, pages: list[TiffPage], downsample: float, is_ycbcr: bool
) -> list[Level]:
    """Return the level stored in `pages` and, for JPEG tiles, its faster decodings at 1/2, 1/4 and 1/8."""
    first_page = pages[0]
    is_direct_jpeg = is_colour_jpeg(first_page)
    # Any window touches every strip of its rows, so all strips are cached.
    cache_bytes = _CACHE_BYTES if first_page.is_tiled else 2 * first_page.nbytes * len(pages)

    def build_level(reduction: int) -> Level:
        decoders = [_build_decoder(page, is_ycbcr, reduction) for page in pages]
        read_tiles = build_tile_reader(file, pages, decoders, cache_bytes, reduction)

        def read_box(box: Box) -> Region:
            pixels, is_stored = read_tiles(box)
            if pixels.shape[2] == 4:
                return Region.from_pixels(pixels)
            if is_ycbcr and not is_direct_jpeg:
                pixels = cv2.cvtColor(pixels[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)
            return Region(pixels) if is_stored is None else Region.from_mask(pixels, is_stored)

        width = max(1, first_page.imagewidth // reduction)
        height = max(1, first_page.imagelength // reduction)
        return Level(width, height, downsample * reduction, read_box)

    reductions = (1, 2, 4, 8) if is_direct_jpeg and first_page.is_tiled else (1,)
    return [
        build_level(reduction)
        for reduction in reductions
        if first_page.tilelength % reduction == first_page.tilewidth % reduction == 0
    ]


def _build_decoder(page: TiffPage, is_ycbcr: bool = False, reduction: int = 1) -> Decoder:
    """Return a tile decoder for `page`. `is_ycbcr` and `reduction` apply only to three-colour JPEG tiles."""
    if not is_jpeg(page):
        return build_tifffile_decoder(page)
    # An Adobe marker sets the decoder's colour space, overriding what the tiles declare.
    colour_marker = _ADOBE_MARKER + b"\x00\x0eAdobe\x00\x64\0\0\0\0" + bytes([is_ycbcr])
    header = (
        _START_MARKER + colour_marker + (_strip_jpeg_header(page.jpegtables)[:-2] if page.jpegtables else b"")
    )
    tile_shape = get_tile_shape(page)
    sample_count = 3 if is_colour_jpeg(page) else 1

    def decode_tile(data: bytes, index: int) -> np.ndarray:
        jpeg = header + _strip_jpeg_header(data)
        box = _get_tile_box(page, index)
        size = tile_shape
        cropped_shape = box.height, box.width
        if (
            cropped_shape != tile_shape
            and simplejpeg.decode_jpeg_header(jpeg, strict=False)[:2] == cropped_shape
        ):
            size = cropped_shape  # cropped at the image's edge
        return _decode_jpeg(jpeg, -(-size[0] // reduction), -(-size[1] // reduction), sample_count)

    return decode_tile


def _decode_jpeg(jpeg: bytes, height: int, width: int, sample_count: int) -> np.ndarray:
    buffer = np.empty((height, width, sample_count), np.uint8)
    colour_space = "RGB" if sample_count == 3 else "GRAY"
    decode = partial(
        simplejpeg.decode_jpeg, jpeg, colour_space, min_height=height, min_width=width, buffer=buffer
    )
    try:
        # Strict, because libjpeg only warns of corrupt data and then invents pixels.
        tile = decode(strict=True)
    except ValueError as error:
        padding = _PADDING_MESSAGE.search(str(error))
        if not padding or int(padding[1]) > _MAX_PADDING_BYTES:
            raise
        tile = decode(strict=False)
    if tile.shape != buffer.shape:
        raise ValueError("it has the wrong size")
    return tile


def _strip_jpeg_header(jpeg: bytes) -> bytes:
    """Return `jpeg` without its start marker and any markers that declare a colour space."""
    if not jpeg.startswith(_START_MARKER):
        raise ValueError("it is not JPEG")
    offset = 2
    while jpeg.startswith((_JFIF_MARKER, _ADOBE_MARKER), offset):
        offset += 2 + int.from_bytes(jpeg[offset + 2 : offset + 4])
    return jpeg[offset:]
