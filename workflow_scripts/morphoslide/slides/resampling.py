"""Cubic resampling by a factor under two."""

import cv2
import numpy as np

from morphoslide.core.compiled import compile_vector_kernel

_WEIGHT_BITS = 14  # interpolation weights are rounded to this many fractional bits
_KEYS_A = -0.75  # the parameter of Keys's cubic kernel, as in OpenCV
_MIN_SMOOTHED_SCALE = 1.2  # anti-aliasing applies above this many source pixels per output pixel


def warp_image(
    image: np.ndarray, corner: tuple[float, float], scale: float, width: int, height: int
) -> np.ndarray:
    """Sample the uint8 `image` at `corner` + `scale` x (column, row), replicating its edges."""
    if neighbour_weight := _compute_smoothing_weight(scale):
        taps = np.array([neighbour_weight, 1 - 2 * neighbour_weight, neighbour_weight], np.float32)
        image = cv2.sepFilter2D(image, -1, taps, taps, borderType=cv2.BORDER_REPLICATE)
    matrix = np.array([[scale, 0, corner[0]], [0, scale, corner[1]]])
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, matrix, (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _compute_smoothing_weight(scale: float) -> float:
    """Return each neighbour's weight in the 3-tap anti-aliasing filter.

    A pixel `scale` wide has a variance of scale^2 / 12, and a source pixel of 1 / 12.
    """
    return (scale**2 - 1) / 24 if scale > _MIN_SMOOTHED_SCALE else 0


def resample_image(
    image: np.ndarray, corner: tuple[float, float], scale: float, width: int, height: int
) -> np.ndarray:
    """Compute `warp_image`, up to rounding, with two separable passes, which is much faster."""
    channel_shape = image.shape[2:]
    channel_count = image[0, 0].size
    # Transposing single bytes is several times as fast as transposing RGB pixels, and gives each channel its
    # own row.
    image = image.reshape(len(image), -1)
    for start, count, group_size in ((corner[1], height, 1), (corner[0], width, channel_count)):
        indices, weights = _compute_taps(start + scale * np.arange(count), scale)
        indices = indices.clip(0, len(image) // group_size - 1)
        rows = group_size * indices[:, None] + np.arange(group_size)[:, None]
        image = cv2.transpose(
            _mix_rows(image, rows.reshape(count * group_size, -1), weights.repeat(group_size, 0))
        )
    return image.reshape(height, width, *channel_shape)


def _compute_taps(centres: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and weights of the six pixels around each of `centres`.

    The weights are quantised, so that their float32 sums are exact.
    """
    indices = np.floor(centres).astype(np.intp)[:, None] + np.arange(-2, 4)
    distances = np.abs(indices - centres[:, None])
    inner_weights = ((_KEYS_A + 2) * distances - _KEYS_A - 3) * distances**2 + 1
    outer_weights = _KEYS_A * (distances - 1) * (distances - 2) ** 2
    weights = np.where(distances <= 1, inner_weights, outer_weights) * (distances < 2)
    neighbour_weight = _compute_smoothing_weight(scale)
    neighbour_sums = np.roll(weights, 1, 1) + np.roll(weights, -1, 1)
    weights = (1 - 2 * neighbour_weight) * weights + neighbour_weight * neighbour_sums
    return indices, (np.rint(weights * 2**_WEIGHT_BITS) / 2**_WEIGHT_BITS).astype(np.float32)


@compile_vector_kernel
def _mix_rows(image: np.ndarray, indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Compute out[y] = sum over k of weights[y, k] * image[indices[y, k]].

    The sum is in float32, because Numba would widen integers to 64 bits.
    """
    out = np.empty((len(indices), image.shape[1]), np.uint8)
    for y in range(len(out)):
        row_indices = indices[y]
        weight = weights[y]
        row = out[y]
        row0 = image[row_indices[0]]
        row1 = image[row_indices[1]]
        row2 = image[row_indices[2]]
        row3 = image[row_indices[3]]
        row4 = image[row_indices[4]]
        row5 = image[row_indices[5]]
        w0 = weight[0]
        w1 = weight[1]
        w2 = weight[2]
        w3 = weight[3]
        w4 = weight[4]
        w5 = weight[5]
        for x in range(len(row)):
            total = (
                w0 * row0[x]
                + w1 * row1[x]
                + w2 * row2[x]
                + w3 * row3[x]
                + w4 * row4[x]
                + w5 * row5[x]
                + np.float32(0.5)
            )
            row[x] = min(max(np.int32(total), np.int32(0)), np.int32(255))
    return out
