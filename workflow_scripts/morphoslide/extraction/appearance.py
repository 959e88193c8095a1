"""Rotation-invariant colour and texture features of a block, which describe tissue with or without nuclei."""

import cv2
import numpy as np

from morphoslide.core.compiled import compile_kernel

FINEST_MPP = 1.0
LEVEL_COUNT = 4  # each at half the resolution of the last
_STEPS_PER_DENSITY = 80  # uint8 steps per unit of optical density
MAX_PALE_DENSITY = 12  # in those steps
_QUANTILES = np.array([0.05, 0.25, 0.5, 0.75, 0.95])


def describe_appearance(
    rgb: np.ndarray, tissue: np.ndarray, labels: np.ndarray, glass: np.ndarray, mpp: float
) -> np.ndarray:
    """Return colour outside the nuclei, each stain's texture at 1, 2, 4 and 8 um, and contrast ratios.

    All are statistics of the pixels in the mask `tissue`, so a partly filled block is described like a full
    one. `labels` is the label image of the nuclei, and `glass` the RGB colour of the background. `mpp` is the
    study's setting rather than the view's mpp, which would round differently from scan to scan.
    """
    step = max(1, round(FINEST_MPP / mpp))
    red, green = compute_optical_densities(_downsample_image(rgb, step), glass)
    mask = _downsample_image(tissue.view(np.uint8), step)
    colour = _describe_colour(*_count_colours(red, green, mask, labels[::step, ::step]))

    images = separate_stains(red, green)
    textures = []
    for _ in range(LEVEL_COUNT):
        textures.append([describe_texture(stain, mask) for stain in images])
        images = [_downsample_image(stain, 2) for stain in images]
        mask = _downsample_image(mask, 2)
    # Differences of log contrast do not depend on how heavily the slide was stained.
    contrast = np.array(textures)[..., 0]
    ratios = np.diff(contrast, axis=0), np.diff(contrast, axis=1)
    return np.concatenate([colour, textures, *ratios], axis=None).astype(np.float32)


def compute_optical_densities(rgb: np.ndarray, glass: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the uint8 optical densities of `rgb` in red and in green, relative to the colour `glass`."""
    density = np.log((np.asarray(glass) + 1) / np.arange(1, 257)[:, None])
    table = np.clip(np.rint(_STEPS_PER_DENSITY * density), 0, 255).astype(np.uint8)
    red, green, _ = cv2.split(rgb)
    return cv2.LUT(red, table[:, 0]), cv2.LUT(green, table[:, 1])


def separate_stains(red: np.ndarray, green: np.ndarray) -> list[np.ndarray]:
    """Return haematoxylin and eosin images. Eosin hardly absorbs red, so it is green minus red."""
    return [red, cv2.addWeighted(green, 1, red, -1, 96)]


def _downsample_image(image: np.ndarray, step: int) -> np.ndarray:
    """Average `step` x `step` pixels. Excess rows and columns are cut from the middle, for flip symmetry."""
    height, width = (max(1, side // step) for side in image.shape[:2])
    for axis, length in enumerate((height * step, width * step)):
        excess = image.shape[axis] - length
        if excess > 0:
            image = np.delete(image, slice(length // 2, length // 2 + excess), axis)
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)


@compile_kernel
def _count_colours(
    red: np.ndarray, green: np.ndarray, mask: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, int]:
    """Return the joint histogram of both densities in `mask` outside nuclei, and the nuclear pixel count."""
    histogram = np.zeros((256, 256), np.int32)
    nuclear_count = 0
    for y in range(red.shape[0]):
        for x in range(red.shape[1]):
            is_nucleus = np.int32(labels[y, x] > 0)
            histogram[red[y, x], green[y, x]] += mask[y, x] * (1 - is_nucleus)
            nuclear_count += mask[y, x] * is_nucleus
    return histogram, nuclear_count


def _describe_colour(histogram: np.ndarray, nuclear_count: int) -> np.ndarray:
    """Return quantiles of each density and of the stained pixels' hue, and the pale and nuclear fractions."""
    red, green = np.nonzero(histogram)
    counts = histogram[red, green]
    stained_counts = counts * (green > MAX_PALE_DENSITY)
    hue = np.rint(1000 * (red + 2) / (red + green + 4)).astype(np.int64)
    hue_quantiles = _compute_quantiles(hue, stained_counts if stained_counts.any() else counts) / 1000
    density_roots = np.sqrt([_compute_quantiles(red, counts), _compute_quantiles(green, counts)])
    pale_fraction = (counts.sum() - stained_counts.sum()) / max(1, counts.sum())
    nuclear_fraction = nuclear_count / max(1, counts.sum() + nuclear_count)
    return np.concatenate(
        [density_roots, hue_quantiles, np.sqrt([pale_fraction, nuclear_fraction])], axis=None
    )


def _compute_quantiles(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    cumulative_counts = np.cumsum(np.bincount(values, counts, minlength=1))
    return np.searchsorted(cumulative_counts, _QUANTILES * cumulative_counts[-1])


_WINDOW_PX = 6  # the side of a window of the structure tensor


def _classify_pattern(code: int) -> int:
    """Return Ojala's uniform pattern of `code`: the number of set bits if they form one arc, else 9."""
    changes = (code ^ (code >> 1 | (code & 1) << 7)).bit_count()
    return code.bit_count() if changes <= 2 else 9


PATTERN_KINDS = np.array([_classify_pattern(code) for code in range(256)])


def describe_texture(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return log contrast, its peakedness and skew, coherence, and the frequencies of 10 binary patterns.

    They are of the uint8 `image` where `mask` is 1. Contrast is the mean absolute difference of a pixel from
    the mean of its eight neighbours.
    """
    codes, (absolute, squared, signed), (aligned, energy) = _accumulate_texture(image, mask)
    count = max(1, codes.sum())
    contrast = absolute / 8 / count + 0.1
    power = squared / 64 / count
    patterns = np.bincount(PATTERN_KINDS, codes) + 0.5
    shape = [
        np.log(np.sqrt(power) / contrast + 0.1),
        signed / 64 / count / (power + 0.1),
        aligned / (energy + 1),
    ]
    return np.concatenate([[np.log(contrast)], shape, np.sqrt(patterns / patterns.sum())])


@compile_kernel
def _accumulate_texture(
    image: np.ndarray, mask: np.ndarray
) -> tuple[np.ndarray, tuple[np.int64, ...], tuple[float, float]]:
    """Return three statistics of `image` where `mask` is 1.

    They are the histogram of local binary patterns; the sums of |L|, L^2 and L|L| for the 8-neighbour
    Laplacian L; and, over the windows' Sobel structure tensors, the summed difference and sum of the
    eigenvalues.
    """
    width = max(0, image.shape[1] - 2)
    histogram = np.zeros(256, np.int64)
    codes = np.empty(width, np.uint8)
    xx = np.zeros(width, np.int32)
    yy = np.zeros(width, np.int32)
    xy = np.zeros(width, np.int32)
    absolute = squared = signed = np.int64(0)
    aligned = energy = 0.0
    for y in range(1, image.shape[0] - 1):
        above = image[y - 1]
        row = image[y]
        below = image[y + 1]
        row_mask = mask[y, 1:]
        for x in range(width):
            centre = row[x + 1]
            upper = (above[x] > centre) | (above[x + 1] > centre) << 1 | (above[x + 2] > centre) << 2
            lower = (below[x + 2] > centre) << 4 | (below[x + 1] > centre) << 5 | (below[x] > centre) << 6
            codes[x] = upper | (row[x + 2] > centre) << 3 | lower | (row[x] > centre) << 7
        for x in range(width):
            histogram[codes[x]] += row_mask[x]
        for x in range(width):
            neighbour_sum = (
                above[x]
                + above[x + 1]
                + above[x + 2]
                + row[x]
                + row[x + 2]
                + below[x]
                + below[x + 1]
                + below[x + 2]
            )
            laplacian = np.int32((8 * np.int32(row[x + 1]) - np.int32(neighbour_sum)) * row_mask[x])
            magnitude = np.int32(abs(laplacian))
            absolute = absolute + magnitude
            squared = squared + np.int32(magnitude * magnitude)
            signed += np.int32(magnitude * laplacian)
        for x in range(width):
            falling = np.int32(below[x + 2]) - above[x]
            rising = np.int32(above[x + 2]) - below[x]
            dx = (2 * (np.int32(row[x + 2]) - row[x]) + falling + rising) * row_mask[x]
            dy = (2 * (np.int32(below[x + 1]) - above[x + 1]) + falling - rising) * row_mask[x]
            xx[x] += dx * dx
            yy[x] += dy * dy
            xy[x] += dx * dy
        if y % _WINDOW_PX == 0:
            for left in range(0, width - _WINDOW_PX + 1, _WINDOW_PX):
                sum_xx = sum_yy = sum_xy = 0.0
                for x in range(left, left + _WINDOW_PX):
                    sum_xx = sum_xx + xx[x]
                    sum_yy = sum_yy + yy[x]
                    sum_xy = sum_xy + xy[x]
                aligned = aligned + np.sqrt((sum_xx - sum_yy) ** 2 + 4 * sum_xy * sum_xy)
                energy = energy + sum_xx + sum_yy
            xx[:] = yy[:] = xy[:] = 0
    return histogram, (absolute, squared, signed), (aligned, energy)
