"""The statistics of each 20 um patch that the pixel pass stores for the `fine` extractor, a byte each.

Every statistic is a mean over the patch's tissue, so the parts of a patch that lie in different blocks add up
to the whole. A byte holds the square root of the mean divided by its ceiling. All are rotation-invariant.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from morphoslide.core.compiled import compile_kernel, compile_vector_kernel
from morphoslide.core.grid import Box
from morphoslide.core.networks import OUTPUT_STRIDE
from morphoslide.extraction.appearance import (
    MAX_PALE_DENSITY,
    PATTERN_KINDS,
    compute_optical_densities,
    separate_stains,
)
from morphoslide.extraction.tissue_network import ACTIVATION_COUNT, MARGIN_PX, PATCH_PX, NetworkOutput

LEVEL_COUNT = 3  # of texture: at 1, 2 and 4 um
_WINDOW_PX = PATCH_PX >> (LEVEL_COUNT - 1)  # the side of a window of the structure tensor
# Ojala's ten kinds of binary pattern, with the rare ones merged. The last is omitted: they sum to 1.
_PATTERN_COUNT = 7
_KINDS = np.array([0, 1, 1, 2, 3, 4, 5, 5, 6, 7], np.uint8)[PATTERN_KINDS]
_COLOUR_CEILINGS = [1, 1, 255, 255, 255, 255, 255, 1]
_TEXTURE_CEILINGS = [64, 64**2, 64**2, 64, 64, *[1] * _PATTERN_COUNT]
_CEILINGS = np.array(
    [*[255] * ACTIVATION_COUNT, *_COLOUR_CEILINGS, *_TEXTURE_CEILINGS * 2 * LEVEL_COUNT], np.float32
)
STATISTIC_COUNT = len(_CEILINGS)
_COLOUR_COLUMNS = ACTIVATION_COUNT + np.arange(len(_COLOUR_CEILINGS))
_TEXTURE_COLUMNS = np.arange(_COLOUR_COLUMNS[-1] + 1, STATISTIC_COUNT).reshape(
    2 * LEVEL_COUNT, -1
)  # by level, then by stain
# Each statistic's weight, by its robustness between slides. Contrasts depend on the amount of stain, colours
# and binary patterns do so less, and JPEG compression alters the finest level of texture.
ROBUSTNESS_WEIGHTS = np.where(np.arange(STATISTIC_COUNT) < ACTIVATION_COUNT, 1, 0.5)
ROBUSTNESS_WEIGHTS[_TEXTURE_COLUMNS[:, :-_PATTERN_COUNT]] = 0.05
ROBUSTNESS_WEIGHTS[_TEXTURE_COLUMNS[:2]] *= 0.1
# Pairs of statistics whose ratio is more informative than either, and does not depend on the amount of stain.
RATIOS = np.vstack(
    [
        np.column_stack(
            [_TEXTURE_COLUMNS[2:, 0], _TEXTURE_COLUMNS[:-2, 0]]
        ),  # contrast, against that of the finer level
        _TEXTURE_COLUMNS[:, [4, 3]],  # coherence
        _TEXTURE_COLUMNS[:, [1, 2]],  # skew
    ]
)
RATIO_ROBUSTNESS_WEIGHTS = np.where(np.isin(RATIOS, _TEXTURE_COLUMNS[:2]).any(axis=1), 0.1, 1)


class PatchStatistics(NamedTuple):
    """The patches that contain tissue, in row-major order."""

    rows: np.ndarray  # int32
    columns: np.ndarray  # int32
    tissue: np.ndarray  # float32: the fraction of the patch's area that is tissue
    values: np.ndarray  # (patches, STATISTIC_COUNT): from 0 to 255; the cache rounds them to bytes


def describe_patches(
    output: NetworkOutput, tissue: np.ndarray, labels: np.ndarray, glass: np.ndarray
) -> PatchStatistics:
    """Return the statistics of the patches, or parts of them, in `output.box`.

    `tissue` is the bool mask and `labels` the nuclei's label image of that box. `glass` is the background's
    RGB colour.
    """
    weights, nuclear = (_resample_mask(mask, output) for mask in (tissue, tissue & (labels > 0)))
    red, green = compute_optical_densities(output.rgb, glass)
    inner = np.s_[MARGIN_PX:-MARGIN_PX, MARGIN_PX:-MARGIN_PX]
    sums = [
        _sum_activations(output.activations, _downsample_image(weights, OUTPUT_STRIDE)),
        _sum_colours(red[inner], green[inner], weights, nuclear),
    ]
    tissue_fractions = _downsample_image(weights, PATCH_PX)
    images = separate_stains(red, green)
    for level in range(LEVEL_COUNT):
        crop_px = (MARGIN_PX >> level) - 1
        sums += [
            _sum_texture(image[crop_px:-crop_px, crop_px:-crop_px], weights, PATCH_PX >> level)
            for image in images
        ]
        weights = _downsample_image(weights, 2)
        images = [_downsample_image(image, 2) for image in images]
    rows, columns = np.nonzero(tissue_fractions)
    tissue_fractions = tissue_fractions[rows, columns]
    means = np.concatenate(sums, axis=2)[rows, columns] / tissue_fractions[:, None]
    values = 255 * np.sqrt(np.clip(means / _CEILINGS, 0, 1))
    return PatchStatistics(
        (rows + output.patches.y).astype(np.int32),
        (columns + output.patches.x).astype(np.int32),
        tissue_fractions,
        values,
    )


def compute_patch_keys(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return an int64 key for each patch that increases in row-major order."""
    return rows.astype(np.int64) << 32 | columns


def join_patches(parts: Sequence[PatchStatistics]) -> PatchStatistics:
    """Merge the patches of several blocks, combining the `parts` of a patch that spans blocks."""
    rows, columns, tissue, values = map(np.concatenate, zip(*parts, strict=True))
    _, first_indices, patch_indices, counts = np.unique(
        compute_patch_keys(rows, columns), return_index=True, return_inverse=True, return_counts=True
    )
    merged = PatchStatistics(
        rows[first_indices],
        columns[first_indices],
        np.bincount(patch_indices, tissue).astype(np.float32),
        values[first_indices],
    )
    partial_indices = np.flatnonzero(counts[patch_indices] > 1)
    split_patches, split_indices = np.unique(patch_indices[partial_indices], return_inverse=True)
    squared_sums = np.zeros((len(split_patches), values.shape[1]), np.float32)
    np.add.at(squared_sums, split_indices, values[partial_indices] ** 2 * tissue[partial_indices, None])
    merged.values[split_patches] = np.sqrt(squared_sums / merged.tissue[split_patches, None])
    return merged


def _resample_mask(mask: np.ndarray, output: NetworkOutput) -> np.ndarray:
    """Return the fraction of each of the network's pixels that `mask`, of `output.box`, covers."""
    patches = output.patches
    side = output.patch_px
    patches_box = Box(patches.x * side, patches.y * side, patches.width * side, patches.height * side)
    padded = np.zeros((patches_box.height, patches_box.width), np.uint8)
    np.multiply(mask, np.uint8(240), out=padded[output.box.to_slices(patches_box)])  # divisible by 4
    resampled = cv2.resize(
        padded, (patches.width * PATCH_PX, patches.height * PATCH_PX), interpolation=cv2.INTER_AREA
    )
    return resampled / np.float32(240)


def _downsample_image(image: np.ndarray, step: int) -> np.ndarray:
    return cv2.resize(image, (image.shape[1] // step, len(image) // step), interpolation=cv2.INTER_AREA)


@compile_vector_kernel
def _sum_activations(activations: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each patch's mean of `weights` times `activations`, over the network's output positions."""
    side = PATCH_PX // OUTPUT_STRIDE
    channel_count = activations.shape[2]
    sums = np.zeros((len(weights) // side, weights.shape[1] // side, channel_count), np.float32)
    for y in range(weights.shape[0]):
        for x in range(weights.shape[1]):
            total = sums[y // side, x // side]
            pack = activations[y, x]
            weight = np.float32(weights[y, x] / side**2)
            for channel in range(channel_count):
                total[channel] += weight * np.float32(pack[channel])
    return sums


@compile_vector_kernel
def _sum_colours(red: np.ndarray, green: np.ndarray, weights: np.ndarray, nuclear: np.ndarray) -> np.ndarray:
    """Return each patch's means of eight products of the densities `red` and `green` with weights.

    With n = `nuclear` and s = `weights` - n, they are n; s where it is pale; n x red and n x green; s x red,
    s x green and s x max(green - red, 0); and s x hue where it is stained.
    """
    height, width = weights.shape
    column_sums = np.zeros((len(_COLOUR_COLUMNS), width), np.float32)
    sums = np.empty((height // PATCH_PX, width // PATCH_PX, len(column_sums)), np.float32)
    for y in range(height):
        for x in range(width):
            r = np.float32(red[y, x])
            g = np.float32(green[y, x])
            n = nuclear[y, x]
            s = weights[y, x] - n
            pale = np.float32(g <= MAX_PALE_DENSITY)
            column_sums[0, x] += n
            column_sums[1, x] += s * pale
            column_sums[2, x] += n * r
            column_sums[3, x] += n * g
            column_sums[4, x] += s * r
            column_sums[5, x] += s * g
            column_sums[6, x] += s * max(g - r, np.float32(0))
            column_sums[7, x] += (s - s * pale) * r / (r + g + np.float32(1))
        if (y + 1) % PATCH_PX == 0:
            _flush_column_sums(column_sums, sums[y // PATCH_PX], PATCH_PX)
    return sums


@compile_vector_kernel
def _sum_texture(image: np.ndarray, weights: np.ndarray, side: int) -> np.ndarray:
    """Return each patch's weighted texture means over its `side` x `side` pixels.

    `image` has a border of one pixel more than `weights`. With L a pixel minus the mean of its eight
    neighbours, they are means of |L|; L^2 where L is positive, and where it is negative; the length of the
    Sobel gradient; the root of the difference between the eigenvalues of its window's structure tensor; and
    the indicator of each kind of binary pattern.
    """
    height, width = weights.shape
    sums = np.empty((height // side, width // side, 5 + _PATTERN_COUNT + 1), np.float32)
    column_sums = np.zeros((sums.shape[2], width), np.float32)
    tensors = np.zeros((3, width), np.float32)
    windows = np.empty((width // _WINDOW_PX, 3), np.float32)
    codes = np.empty(width, np.uint8)
    laplacians = np.empty(width, np.float32)
    gradients_x = np.empty(width, np.float32)
    gradients_y = np.empty(width, np.float32)
    for y in range(height):
        _compute_row_differences(
            image[y], image[y + 1], image[y + 2], codes, laplacians, gradients_x, gradients_y
        )
        row_weights = weights[y]
        for x in range(width):
            positive = max(laplacians[x], np.float32(0))
            negative = max(-laplacians[x], np.float32(0))
            column_sums[0, x] += row_weights[x] * (positive + negative)
            column_sums[1, x] += row_weights[x] * positive * positive
            column_sums[2, x] += row_weights[x] * negative * negative
        for x in range(width):
            column_sums[3, x] += row_weights[x] * np.sqrt(
                gradients_x[x] * gradients_x[x] + gradients_y[x] * gradients_y[x]
            )
        for x in range(width):
            tensors[0, x] += gradients_x[x] * gradients_x[x] - gradients_y[x] * gradients_y[x]
            tensors[1, x] += gradients_x[x] * gradients_y[x]
            tensors[2, x] += row_weights[x]
        for x in range(width):
            column_sums[np.uint64(5 + _KINDS[codes[x]]), x] += row_weights[x]
        if (y + 1) % _WINDOW_PX == 0:
            _flush_column_sums(tensors, windows, _WINDOW_PX)
            for window in range(len(windows)):
                anisotropy = np.sqrt(windows[window, 0] ** 2 + 4 * windows[window, 1] ** 2)
                column_sums[4, window * _WINDOW_PX] += (
                    np.sqrt(anisotropy) * windows[window, 2] * _WINDOW_PX**2
                )
        if (y + 1) % side == 0:
            _flush_column_sums(column_sums, sums[y // side], side)
    return sums[:, :, :-1]


@compile_kernel
def _compute_row_differences(
    above: np.ndarray,
    row: np.ndarray,
    below: np.ndarray,
    codes: np.ndarray,
    laplacians: np.ndarray,
    gradients_x: np.ndarray,
    gradients_y: np.ndarray,
) -> None:
    """Write one row's binary patterns to `codes`, and its Laplacians and Sobel gradients in grey levels."""
    for x in range(len(codes)):
        centre = row[x + 1]
        upper = (above[x] > centre) | (above[x + 1] > centre) << 1 | (above[x + 2] > centre) << 2
        lower = (below[x + 2] > centre) << 4 | (below[x + 1] > centre) << 5 | (below[x] > centre) << 6
        codes[x] = upper | (row[x + 2] > centre) << 3 | lower | (row[x] > centre) << 7
    eighth = np.float32(1 / 8)
    for x in range(len(codes)):
        a = np.float32(above[x])
        b = np.float32(above[x + 1])
        c = np.float32(above[x + 2])
        d = np.float32(row[x])
        e = np.float32(row[x + 1])
        f = np.float32(row[x + 2])
        g = np.float32(below[x])
        h = np.float32(below[x + 1])
        i = np.float32(below[x + 2])
        laplacians[x] = e - (a + b + c + d + f + g + h + i) * eighth
        gradients_x[x] = (c + f + f + i - a - d - d - g) * eighth
        gradients_y[x] = (g + h + h + i - a - b - b - c) * eighth


@compile_vector_kernel
def _flush_column_sums(column_sums: np.ndarray, means: np.ndarray, side: int) -> None:
    """Reduce `column_sums` (kinds, pixels) over `side` rows to `means` (squares, kinds), and zero them."""
    for kind in range(len(column_sums)):
        for square in range(len(means)):
            total = np.float32(0)
            for x in range(side):
                total += column_sums[kind, np.uint64(square * side + x)]
            means[square, kind] = total / np.float32(side * side)
    column_sums[:] = 0
