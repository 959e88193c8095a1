"""Pictures of small parts of a slide, with the outlines of their nuclei."""

import math
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np
from PIL import Image
from PIL.ImageColor import getrgb

from morphoslide.core.grid import Box, ScanArea, View
from morphoslide.extraction.nuclei_cache import OutlineIndex
from morphoslide.report.rendering import round_length
from morphoslide.slides.reader import Slide

CROP_UM = 160
MAX_PICTURE_PX = 720  # a crop of CROP_UM is not downsampled if the scan has 0.23 um per pixel or more
_OUTLINE_PX = 1200
_FRACTION_BITS = 4


@dataclass(frozen=True)
class Picture:
    """A picture, stored as JSON by field name. `scale_share` and `square` are fractions of its sides."""

    file: str
    outlines: str  # a transparent image to lay over it, or ""
    scale_um: float
    scale_share: float  # the scale bar's length
    square: list[float] | None  # left, top, width and height of the highlighted box; None if it has no margin
    window: list[int]  # the picture's level-0 x, y, width and height
    mark: list[int]  # the level-0 box that the viewer highlights: the square, or else the window


def centre_window(area: ScanArea, x: float, y: float, width: float, height: float) -> Box:
    """Return a level-0 box centred on (`x`, `y`), shifted and then clipped to fit `area`."""
    width = min(round(width), area.width)
    height = min(round(height), area.height)
    left = min(max(round(x - width / 2), area.x), area.x + area.width - width)
    top = min(max(round(y - height / 2), area.y), area.y + area.height - height)
    return Box(left, top, width, height)


def downscale_image(image: np.ndarray, max_side_px: int, interpolation: int = cv2.INTER_AREA) -> np.ndarray:
    size = np.ceil(np.array(image.shape[1::-1]) * min(1, max_side_px / max(image.shape[:2]))).astype(int)
    return cv2.resize(image, size, interpolation=interpolation)


def save_picture(
    path: Path, slide: Slide, window: Box, square: Box, nuclei: OutlinePainter | None
) -> Picture:
    """Save `window` of `slide` as a JPEG at `path`, and any outlines of `nuclei` as a PNG beside it.

    `window` and `square` are in level-0 pixels. Raise UnreadableRegion if the pixels cannot be decoded.
    """
    step = math.ceil(max(window.width, window.height) / MAX_PICTURE_PX)
    corner = (window.x - slide.area.x) // step, (window.y - slide.area.y) // step
    box = Box(*corner, max(1, window.width // step), max(1, window.height // step))
    view = View(slide.area, float(step))
    save_jpeg(path, slide.read_region(view, box).rgb)
    origin = view.to_level0(np.array(corner))
    size = np.array([box.width, box.height]) * step
    overlay_path = path.with_suffix(".png")
    picture_box = Box(*map(int, (*origin, *size)))
    if nuclei:
        nuclei.save(overlay_path, picture_box, _OUTLINE_PX / size.max())
    relative_square = np.array([(square.x, square.y) - origin, (square.width, square.height)]) / size
    width_um = size[0] * slide.area.mpp
    bar_um = round_length(width_um / 2.5)
    has_margin = square.width < window.width or square.height < window.height
    return Picture(
        file=path.name,
        outlines="" if nuclei is None else overlay_path.name,
        scale_um=bar_um,
        scale_share=float(bar_um / width_um),
        square=relative_square.ravel().tolist() if has_margin else None,
        window=list(astuple(picture_box)),
        mark=list(map(int, astuple(square if has_margin else picture_box))),
    )


def save_jpeg(file: Path | BinaryIO, rgb: np.ndarray) -> None:
    Image.fromarray(rgb).save(file, "JPEG", quality=85)


def save_indexed_png(file: Path | BinaryIO, codes: np.ndarray, colours: list[str]) -> None:
    """Save a palette PNG that is transparent where `codes` is 0, and has `colours[0]` where it is 1."""
    image = Image.fromarray(codes)
    image.putpalette([channel for colour in [(0, 0, 0), *map(getrgb, colours)] for channel in colour])
    image.save(file, "PNG", transparency=0, compress_level=1)


@dataclass(frozen=True)
class OutlinePainter:
    """Draws a slide's nuclei in their types' colours."""

    index: OutlineIndex
    types: np.ndarray  # of each nucleus, as an index into `colours`
    colours: list[str]

    def save(self, file: Path | BinaryIO, box: Box, zoom: float, thickness: int = 2) -> None:
        """Save a transparent PNG of the outlines in the level-0 `box`, at `zoom` pixels per level-0 pixel."""
        canvas = np.zeros((math.ceil(box.height * zoom), math.ceil(box.width * zoom)), np.uint8)
        corners, rows = self.index.read_near_box(box)
        starts = np.flatnonzero(np.diff(rows, prepend=-1))
        ends = np.append(starts, len(rows))[1:]
        next_corners = np.roll(corners, -1, axis=0)
        next_corners[ends - 1] = corners[starts]
        # Joining the edges' midpoints smooths the staircase of pixel edges.
        midpoints = ((corners + next_corners) / 2 - (box.x, box.y)) * zoom - 0.5
        points = np.rint(midpoints * 2**_FRACTION_BITS).astype(np.int32)
        type_indices = self.types[rows[starts]]
        for type_index in np.unique(type_indices).tolist():
            bounds = np.column_stack([starts, ends])[type_indices == type_index]
            rings = [points[start:end] for start, end in bounds.tolist()]
            cv2.polylines(canvas, rings, True, type_index + 1, thickness, shift=_FRACTION_BITS)
        save_indexed_png(file, canvas, self.colours)
