"""Compute paper B's 14 features of 40 x 40 pixel patches at 1 um/px."""

import numpy as np

from morphoslide.core.compiled import compile_kernel, compile_vector_kernel

PATCH_MPP = 1.0
PATCH_PX = 40


SIGMAS = (1, 2, 3, 4)
RADIUS_PER_SIGMA = 4
HALO_PX = RADIUS_PER_SIGMA * max(SIGMAS)
PATCH_FEATURES = tuple(
    f"{name}_{statistic}"
    for name in ("red", "green", "blue", *(f"log{sigma}" for sigma in SIGMAS))
    for statistic in ("mean", "variance")
)


def describe_patches(
    rgb: np.ndarray, inner: tuple[slice, slice], glass: np.ndarray | None = None
) -> np.ndarray:
    """Return the features of the patches that tile `rgb[inner]`, as float32 (rows, columns, 14).

    Filters see the pixels around `inner`, mirrored where there are fewer than HALO_PX of them.
    The last row and column of patches may be clipped. Pixels in `glass`, a mask of `rgb[inner]`, are
    left out of the means and variances.
    """
    padding = [(HALO_PX, HALO_PX)] * 2
    rows, columns = (slice(part.start, part.stop + 2 * HALO_PX) for part in inner)
    padded_ratio = np.pad(_compute_blue_ratio(np.ascontiguousarray(rgb)), padding, "symmetric")
    ratio = np.ascontiguousarray(padded_ratio[rows, columns])
    colours = np.ascontiguousarray(rgb[inner])
    weights = np.ones(colours.shape[:2], np.uint8) if glass is None else (~glass).view(np.uint8)
    moments = [_compute_patch_moments(colours.reshape(len(colours), -1), weights, 3)]
    for sigma in SIGMAS:
        response = _filter_laplacian_of_gaussian(ratio, *_build_gaussian_taps(sigma))
        moments.append(_compute_patch_moments(response, weights, 1))
    return np.concatenate(moments, axis=2)


def _build_gaussian_taps(sigma: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a Gaussian and its second derivative from the centre outwards, with the centre tap halved."""
    distance = np.arange(RADIUS_PER_SIGMA * sigma + 1)
    gaussian = np.exp(-0.5 * (distance / sigma) ** 2)
    gaussian[0] /= 2
    gaussian /= 2 * gaussian.sum()
    return gaussian.astype(np.float32), (gaussian * (distance**2 - sigma**2) / sigma**4).astype(np.float32)


@compile_kernel
def _compute_blue_ratio(rgb: np.ndarray) -> np.ndarray:
    """Return B / max(R + G, 1)."""
    pixels = rgb.reshape(-1)
    ratio = np.empty(len(pixels) // 3, np.float32)
    for index in range(len(ratio)):
        red_and_green = np.float32(pixels[3 * index]) + np.float32(pixels[3 * index + 1])
        ratio[index] = np.float32(pixels[3 * index + 2]) / max(red_and_green, np.float32(1))
    return ratio.reshape(rgb.shape[:2])


@compile_vector_kernel
def _filter_laplacian_of_gaussian(
    image: np.ndarray, gaussian: np.ndarray, second_derivative: np.ndarray
) -> np.ndarray:
    """Convolve `image` with G''(x) G(y) + G(x) G''(y), and crop the halo. Mirrored taps share a product."""
    height = image.shape[0] - 2 * HALO_PX
    width = image.shape[1] - 2 * HALO_PX
    response = np.zeros((height, width), np.float32)
    smoothed = np.empty(image.shape[1], np.float32)
    differentiated = np.empty(image.shape[1], np.float32)
    for row in range(height):
        smoothed[:] = 0
        differentiated[:] = 0
        for tap in range(len(gaussian)):
            gaussian_tap = gaussian[tap]
            derivative_tap = second_derivative[tap]
            above = image[row + HALO_PX - tap]
            below = image[row + HALO_PX + tap]
            for x in range(len(above)):
                pair = above[x] + below[x]
                smoothed[x] += gaussian_tap * pair
                differentiated[x] += derivative_tap * pair
        line = response[row]
        for tap in range(len(gaussian)):
            gaussian_tap = gaussian[tap]
            derivative_tap = second_derivative[tap]
            smoothed_left = smoothed[HALO_PX - tap :]
            smoothed_right = smoothed[HALO_PX + tap :]
            differentiated_left = differentiated[HALO_PX - tap :]
            differentiated_right = differentiated[HALO_PX + tap :]
            for x in range(width):
                line[x] += derivative_tap * (smoothed_left[x] + smoothed_right[x]) + gaussian_tap * (
                    differentiated_left[x] + differentiated_right[x]
                )
    return response


@compile_vector_kernel
def _compute_patch_moments(image: np.ndarray, weights: np.ndarray, channel_count: int) -> np.ndarray:
    """Return each patch's mean and variance, E[v^2] - E[v]^2, of each channel interleaved along rows.

    `weights` is 0 or 1 for each pixel. A patch that is all 0 gets zeros.
    """
    height = image.shape[0]
    width = image.shape[1] // channel_count
    moments = np.empty((-(-height // PATCH_PX), -(-width // PATCH_PX), 2 * channel_count), np.float32)
    for row in range(moments.shape[0]):
        band = image[row * PATCH_PX : (row + 1) * PATCH_PX]
        sums = np.zeros(image.shape[1])
        square_sums = np.zeros(image.shape[1])
        band_weights = weights[row * PATCH_PX : (row + 1) * PATCH_PX]
        for y in range(len(band)):
            line = band[y]
            line_weights = (
                band_weights[y] if channel_count == 1 else np.repeat(band_weights[y], channel_count)
            )
            for x in range(len(line)):
                value = np.float64(line[x]) * line_weights[x]
                sums[x] += value
                square_sums[x] += value * value
        for column in range(moments.shape[1]):
            left = column * PATCH_PX
            right = min((column + 1) * PATCH_PX, width)
            count = max(1, int(np.count_nonzero(band_weights[:, left:right])))
            for channel in range(channel_count):
                total = 0.0
                total_square = 0.0
                for x in range(left * channel_count + channel, right * channel_count, channel_count):
                    total += sums[x]
                    total_square += square_sums[x]
                moments[row, column, 2 * channel] = total / count
                moments[row, column, 2 * channel + 1] = max(0.0, total_square / count - (total / count) ** 2)
    return moments
