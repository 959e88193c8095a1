"""The network that classifies pixels as tissue, glass, pen, fold or coverslip edge, at 5 um per pixel."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import cv2
import numpy as np

from morphoslide.core.bundled import OVERVIEW_NETWORK
from morphoslide.core.errors import UnreadableRegionError
from morphoslide.core.grid import Box, Grid, View
from morphoslide.core.networks import LOGIT_SCALE, OUTPUT_STRIDE, Weights, open_network
from morphoslide.core.parallel import map_in_order
from morphoslide.slides.masks import compute_channel_extrema, select_large_components
from morphoslide.slides.tissue_map import Material

if TYPE_CHECKING:
    from morphoslide.slides.reader import Slide

FORMAT = "morphoslide-overview-1"
NETWORK_MPP = 5.0
# For each pack (a square of OUTPUT_STRIDE input pixels a side), the network outputs SPLIT x SPLIT logits for
# each material: one per pixel of the tissue map.
MATERIALS = (Material.GLASS, Material.TISSUE, Material.PEN, Material.FOLD, Material.EDGE)
SPLIT = 2
_ZOOM = OUTPUT_STRIDE // SPLIT
# In pixels of the tissue map.
_CHUNK_PX = 384
_HALO_PX = 48
_STRIDE_PX = 16
_MIN_CANDIDATE_AREA_PX = 12  # smaller components are dust
_CANDIDATE_DILATION_PX = 25
# Grey levels. Pixels within all three limits are clean glass, on which the network is not run.
_MIN_GLASS_BRIGHTNESS = 215
_MAX_GLASS_GRADIENT = 5
_MAX_GLASS_CHROMA = 9


def find_materials(
    slide: Slide,
    view: View,
    overview: np.ndarray,
    missing: np.ndarray,
    preprocess: Callable[[np.ndarray], np.ndarray],
    threads: int,
    weights: Weights | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Classify each pixel of `view`, of which `overview` is the RGB image.

    Returns the Material codes, the margins (tissue logit minus glass logit), and the network's input reduced
    to `view`. Unlike `overview`, that image lacks the ringing that compression leaves in coarse levels.

    `preprocess` is applied to the network's input. Where the mask `missing` is true, the input is taken from
    `overview`, which should show glass there. `weights` of None selects the bundled network.
    """
    network = open_network(
        weights or Weights.from_path(OVERVIEW_NETWORK), (FORMAT,), "Reinstall morphoslide."
    )
    network_view = View(view.area, view.downsample / _ZOOM)
    overview = preprocess(overview)
    candidates = _find_candidates(overview)
    materials = np.zeros(missing.shape, np.uint8)
    margins = np.full(missing.shape, -128, np.int8)
    reduced_input = overview.copy()

    def read_input(window: Box) -> np.ndarray:
        slices = window.to_slices(view.box)
        zoomed = Box(_ZOOM * window.x, _ZOOM * window.y, _ZOOM * window.width, _ZOOM * window.height)
        rgb = cv2.resize(overview[slices], (zoomed.width, zoomed.height))
        with suppress(UnreadableRegionError):
            is_present = ~missing[slices].repeat(_ZOOM, 0).repeat(_ZOOM, 1)
            cv2.copyTo(
                preprocess(slide.read_region(network_view, zoomed).rgb), is_present.view(np.uint8), rgb
            )
        return rgb

    def classify_chunk(chunk: Box) -> None:
        x, y, width, height = cv2.boundingRect(candidates[chunk.to_slices(view.box)].astype(np.uint8))
        if not width:
            return
        box = Box(chunk.x + x, chunk.y + y, width, height)
        window = view.expand_box(box, _HALO_PX, multiple=_STRIDE_PX)
        view_slices = box.to_slices(view.box)
        window_slices = box.to_slices(window)
        rgb = read_input(window)
        reduced = cv2.resize(rgb, (window.width, window.height), interpolation=cv2.INTER_AREA)
        reduced_input[view_slices] = reduced[window_slices]

        # The input is mirrored beyond the slide's edges, as in training.
        left, right = _compute_padding(window.x, window.right, view.width)
        top, bottom = _compute_padding(window.y, window.bottom, view.height)
        padded = cv2.copyMakeBorder(
            rgb, _ZOOM * top, _ZOOM * bottom, _ZOOM * left, _ZOOM * right, cv2.BORDER_REFLECT
        )
        packs = network.run(None, {"rgb": padded[None]})[0][0]
        logits = _unpack_logits(packs)[top:, left:][window_slices]
        materials[view_slices] = np.array(MATERIALS, np.uint8)[logits.argmax(axis=2)]
        margins[view_slices] = (logits[..., 1].astype(np.float32) - logits[..., 0]) * LOGIT_SCALE // 1

    grid = Grid(view, _CHUNK_PX, _CHUNK_PX)
    list(map_in_order(classify_chunk, (grid.get_box(*index) for index in np.ndindex(grid.shape)), threads))
    return materials, margins, reduced_input


def _compute_padding(start: int, end: int, length: int) -> tuple[int, int]:
    """Return the padding before and after a window from `start` to `end`, on an axis of `length` pixels.

    A side at the image's edge gets a halo, and the window is extended to a multiple of the stride.
    """
    before = _HALO_PX if start == 0 else 0
    after = _HALO_PX if end == length else 0
    return before, after + (start - end) % _STRIDE_PX


def _unpack_logits(packs: np.ndarray) -> np.ndarray:
    """Rearrange the network's output `packs` to (map row, map column, material)."""
    row_count, column_count, _ = packs.shape
    logits = packs.reshape(row_count, column_count, len(MATERIALS), SPLIT, SPLIT)
    return logits.transpose(0, 3, 1, 4, 2).reshape(row_count * SPLIT, column_count * SPLIT, -1)


def _find_candidates(rgb: np.ndarray) -> np.ndarray:
    """Return the mask of pixels of the overview `rgb` that lie near anything but clean glass and dust."""
    darkest, brightest = compute_channel_extrema(rgb)
    gradient = cv2.morphologyEx(darkest, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    is_dim = darkest < _MIN_GLASS_BRIGHTNESS
    is_textured = gradient > _MAX_GLASS_GRADIENT
    is_coloured = brightest - darkest > _MAX_GLASS_CHROMA
    min_area = min(_MIN_CANDIDATE_AREA_PX, darkest.size)
    candidates = select_large_components(is_dim | is_textured | is_coloured, min_area)
    square = np.ones((_CANDIDATE_DILATION_PX, _CANDIDATE_DILATION_PX), np.uint8)
    return cv2.dilate(candidates.view(np.uint8), square).view(bool)
