"""The tissue network, which gives cell types, blur and tissue features, whichever segmenter is used.

It reads the view resampled to `PATCH_PX` pixels per patch, which is 1 um per pixel or slightly finer. Those
pixels and its strides are aligned to the view's corner, so its results do not depend on the window.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from morphoslide.core.grid import Box
from morphoslide.core.networks import LOGIT_SCALE, LOGIT_ZERO_POINT, OUTPUT_STRIDE, Weights, open_network
from morphoslide.nuclei.columns import CELL_TYPES
from morphoslide.nuclei.unet import STRIDE

FORMAT = "morphoslide-tissue-1"
NETWORK_MPP = 1.0
# A pack is OUTPUT_STRIDE x OUTPUT_STRIDE input pixels. For each, the network gives ACTIVATION_COUNT values.
# Its head has SUBPIXEL_FACTOR x SUBPIXEL_FACTOR logits of each cell type, the blur, and an embedding that
# summarises the activations at a nucleus.
ACTIVATION_COUNT = 80
SUBPIXEL_FACTOR = 2
TYPE_CHANNELS = slice(0, 12)
BLUR_CHANNEL = 12
EMBEDDING_CHANNELS = slice(13, 32)
BLUR_UNIT_UM = 0.4
PATCH_PX = 20
MARGIN_PX = 2 * PATCH_PX  # resampled pixels around a box's patches
_CONTEXT_PX = 3 * STRIDE  # its receptive field extends 22 pixels beyond a stride
# The halo covers `_CONTEXT_PX`, plus the remainder of a stride that a box's edge may cut.
HALO_UM = 32.0


def compute_halo_px(patch_px: int) -> int:
    return math.ceil(HALO_UM / (PATCH_PX * NETWORK_MPP) * patch_px)


@dataclass(frozen=True)
class NetworkOutput:
    """The network's output for one `box` of the view."""

    box: Box
    patch_px: int
    patches: Box  # the columns and rows of the patches that overlap `box`
    rgb: np.ndarray  # those patches resampled, with MARGIN_PX on each side
    activations: np.ndarray  # uint8 (pack rows, pack columns, ACTIVATION_COUNT); valid only within `box`
    head: np.ndarray  # uint8 (rows, columns, head channels), likewise

    def sample_embeddings(self, points: np.ndarray) -> np.ndarray:
        """Return uint8 rows for `points` (x, y) of the view within `box`: type logits, then the embedding."""
        corner = np.array([self.patches.x, self.patches.y]) * self.patch_px
        x, y = (
            ((points - corner) * (PATCH_PX * SUBPIXEL_FACTOR // OUTPUT_STRIDE) // self.patch_px)
            .astype(np.intp)
            .T
        )
        packs = self.head[y // SUBPIXEL_FACTOR, x // SUBPIXEL_FACTOR]
        logits = packs[:, TYPE_CHANNELS].reshape(-1, len(CELL_TYPES), SUBPIXEL_FACTOR, SUBPIXEL_FACTOR)
        return np.column_stack(
            [
                logits[np.arange(len(x)), :, y % SUBPIXEL_FACTOR, x % SUBPIXEL_FACTOR],
                packs[:, EMBEDDING_CHANNELS],
            ]
        )

    @property
    def blur_um(self) -> np.ndarray:
        """Each pack's blur, as the standard deviation in um of an equivalent Gaussian; at most 2."""
        return dequantise_outputs(self.head[..., BLUR_CHANNEL]) * BLUR_UNIT_UM

    @property
    def pack_colours(self) -> np.ndarray:
        return cv2.resize(
            self.rgb[MARGIN_PX:-MARGIN_PX, MARGIN_PX:-MARGIN_PX],
            self.head.shape[1::-1],
            interpolation=cv2.INTER_AREA,
        )

    def crop_to_box(self, box: Box) -> NetworkOutput:
        """Return the part of the output for `box`, which must lie inside `self.box`."""
        patches = find_overlapping_squares(box, self.patch_px)
        packs = _scale_box(patches, PATCH_PX // OUTPUT_STRIDE).to_slices(
            _scale_box(self.patches, PATCH_PX // OUTPUT_STRIDE)
        )
        pixels = _scale_box(patches, PATCH_PX, MARGIN_PX).to_slices(
            _scale_box(self.patches, PATCH_PX, MARGIN_PX)
        )
        rgb, activations = map(np.ascontiguousarray, (self.rgb[pixels], self.activations[packs]))
        return NetworkOutput(box, self.patch_px, patches, rgb, activations, self.head[packs])


def dequantise_outputs(outputs: np.ndarray) -> np.ndarray:
    return (outputs - np.float32(LOGIT_ZERO_POINT)) * np.float32(LOGIT_SCALE)


class TissueNetwork:
    """An inference session, which threads may share."""

    def __init__(self, weights: Weights) -> None:
        self._session = open_network(weights, (FORMAT,), "Train the model again, or reinstall morphoslide.")

    def run_inference(self, rgb: np.ndarray, window: Box, box: Box, patch_px: int) -> NetworkOutput:
        """Run the network on `box`.

        `rgb` covers `window`, which extends `HALO_UM` beyond it or to the edge.
        """
        patches = find_overlapping_squares(box, patch_px)
        padded_box = _scale_box(patches, patch_px, MARGIN_PX // PATCH_PX * patch_px)
        resampled_box = _scale_box(patches, PATCH_PX, MARGIN_PX)
        resampled = _crop_or_pad(rgb, window, padded_box, cv2.BORDER_REFLECT)
        resampled = cv2.resize(
            resampled, (resampled_box.width, resampled_box.height), interpolation=cv2.INTER_AREA
        )
        stride_box = find_overlapping_squares(_scale_box(box, PATCH_PX), STRIDE * patch_px)
        input_box = _scale_box(stride_box, STRIDE, _CONTEXT_PX)
        head, activations = (
            _crop_or_pad(
                packs[0],
                find_overlapping_squares(input_box, OUTPUT_STRIDE),
                _scale_box(patches, PATCH_PX // OUTPUT_STRIDE),
                cv2.BORDER_CONSTANT,
            )
            for packs in self._session.run(None, {"rgb": resampled[input_box.to_slices(resampled_box)][None]})
        )
        return NetworkOutput(box, patch_px, patches, resampled, activations, head)


def find_overlapping_squares(box: Box, side: int) -> Box:
    """Return the columns and rows, as a box, of the squares of `side` pixels that overlap `box`."""
    x = box.x // side
    y = box.y // side
    return Box(x, y, -(-box.right // side) - x, -(-box.bottom // side) - y)


def _scale_box(box: Box, factor: int, margin: int = 0) -> Box:
    x, y, width, height = (factor * value for value in (box.x, box.y, box.width, box.height))
    return Box(x - margin, y - margin, width + 2 * margin, height + 2 * margin)


def _crop_or_pad(image: np.ndarray, source: Box, target: Box, border: int) -> np.ndarray:
    """Crop or pad `image`, which covers `source`, to `target`. `border` is an OpenCV border type."""
    padding = (
        source.y - target.y,
        target.bottom - source.bottom,
        source.x - target.x,
        target.right - source.right,
    )
    top, bottom, left, right = (max(0, -side) for side in padding)
    cropped = image[top : source.height - bottom, left : source.width - right]
    top, bottom, left, right = (max(0, side) for side in padding)
    return cv2.copyMakeBorder(cropped, top, bottom, left, right, border) if max(padding) > 0 else cropped
