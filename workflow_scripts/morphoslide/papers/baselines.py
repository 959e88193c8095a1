"""The local descriptors of paper A's baselines: dense SIFT, and colour with texture."""

import cv2
import numpy as np

from morphoslide.core.compiled import compile_vector_kernel
from morphoslide.nuclei.outlines import build_gaussian_derivatives

SIFT_PX = 16
STEP_PX = 8
BIN_PX = 4
ORIENTATION_COUNT = 8
_GRADIENT_SIGMA = 0.8
_MAX_SIFT_VALUE = 0.2
_ORIENTATIONS = np.arange(ORIENTATION_COUNT) * 2 * np.pi / ORIENTATION_COUNT
# A bin's bilinear weights extend 2 pixels into each neighbouring bin.
_BILINEAR_WEIGHTS = (1 - np.abs(np.arange(-2, 6) - 1.5) / BIN_PX).astype(np.float32)


def compute_dense_sift(rgb: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the SIFT descriptor of each window of `rgb`, and its centre as (x, y) in pixels.

    A descriptor has 128 values, ordered by bin row, bin column and orientation.
    """
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY).astype(np.float32) / 255
    offsets = np.arange(-2, 3)
    gaussian = np.exp(-0.5 * (offsets / _GRADIENT_SIGMA) ** 2)
    derivative = 2 * offsets * gaussian / (np.abs(offsets * gaussian).sum() * gaussian.sum())
    gradient_x = cv2.sepFilter2D(grey, -1, derivative, gaussian)
    gradient_y = cv2.sepFilter2D(grey, -1, gaussian, derivative)
    row_count, column_count = (max(0, (side - SIFT_PX) // STEP_PX + 1) for side in grey.shape)
    directions = np.array([np.cos(_ORIENTATIONS), np.sin(_ORIENTATIONS)], np.float32)
    channels = _compute_orientation_channels(gradient_x, gradient_y, directions)
    descriptors = _pool_sift_bins(channels, row_count, column_count)

    norms = np.linalg.norm(descriptors, axis=1, keepdims=True)
    descriptors = np.minimum(descriptors / np.maximum(norms, 1), _MAX_SIFT_VALUE)
    clipped_norms = np.linalg.norm(descriptors, axis=1, keepdims=True)
    np.divide(descriptors, clipped_norms, out=descriptors, where=norms >= 1)
    return descriptors, _list_grid_coordinates(row_count, column_count) * STEP_PX + SIFT_PX / 2


def _list_grid_coordinates(row_count: int, column_count: int) -> np.ndarray:
    """Return (column, row) of every grid point, in row-major order."""
    return np.mgrid[:row_count, :column_count].reshape(2, -1).T[:, ::-1]


@compile_vector_kernel
def _compute_orientation_channels(
    gradient_x: np.ndarray, gradient_y: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    """Return |gradient| max(cos(gradient angle - a), 0)^9 for each pixel and each orientation a."""
    channels = np.empty((gradient_x.shape[0], gradient_x.shape[1], ORIENTATION_COUNT), np.float32)
    for y in range(gradient_x.shape[0]):
        for x in range(gradient_x.shape[1]):
            magnitude = np.sqrt(gradient_x[y, x] ** 2 + gradient_y[y, x] ** 2) + np.float32(1e-12)
            # Keep this one statement: split in two, fast-math rounds the products below differently.
            unit_x, unit_y = gradient_x[y, x] / magnitude, gradient_y[y, x] / magnitude
            for orientation in range(ORIENTATION_COUNT):
                cosine = max(
                    unit_x * directions[0, orientation] + unit_y * directions[1, orientation],
                    np.float32(1e-3),
                )
                cubed = cosine * cosine * cosine
                channels[y, x, orientation] = magnitude * cubed * cubed * cubed
    return channels


@compile_vector_kernel
def _pool_sift_bins(channels: np.ndarray, row_count: int, column_count: int) -> np.ndarray:
    """Sum `channels` over the 4 x 4 bins of each window, with bilinear weights that stop at its edge."""
    descriptors = np.zeros((row_count * column_count, 4, 4, ORIENTATION_COUNT), np.float32)
    lines = channels.reshape(channels.shape[0], -1)
    for row in range(row_count):
        for bin_y in range(4):
            band = np.zeros(lines.shape[1], np.float32)
            for y in range(max(0, BIN_PX * bin_y - 2), min(SIFT_PX, BIN_PX * bin_y + 6)):
                line = lines[row * STEP_PX + y]
                weight = _BILINEAR_WEIGHTS[y - BIN_PX * bin_y + 2]
                for i in range(len(band)):
                    band[i] += weight * line[i]
            for column in range(column_count):
                for bin_x in range(4):
                    for x in range(max(0, BIN_PX * bin_x - 2), min(SIFT_PX, BIN_PX * bin_x + 6)):
                        weight = _BILINEAR_WEIGHTS[x - BIN_PX * bin_x + 2]
                        offset = (column * STEP_PX + x) * ORIENTATION_COUNT
                        for orientation in range(ORIENTATION_COUNT):
                            descriptors[row * column_count + column, bin_y, bin_x, orientation] += (
                                weight * band[np.uint64(offset + orientation)]
                            )
    return descriptors.reshape(row_count * column_count, 16 * ORIENTATION_COUNT)


TEXTURE_PX = 20
TEXTURE_SIGMAS = (1, 2, 3, 4, 5)
TEXTURE_ANGLES = np.radians([0, 45, 90, 135])


def compute_colour_texture(rgb: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a descriptor of each window of `rgb`, and its centre as (x, y) in pixels.

    A descriptor has the mean |sigma dI/dt| for each scale sigma and direction t, then the mean RGB.
    """
    row_count, column_count = (side // TEXTURE_PX for side in rgb.shape[:2])
    centres = (_list_grid_coordinates(row_count, column_count) + 0.5) * TEXTURE_PX
    if not len(centres):
        return np.empty((0, len(TEXTURE_SIGMAS) * len(TEXTURE_ANGLES) + 3), np.float32), centres

    def average_windows(image: np.ndarray) -> np.ndarray:
        cropped = image[: row_count * TEXTURE_PX, : column_count * TEXTURE_PX]
        means = cv2.resize(cropped, (column_count, row_count), interpolation=cv2.INTER_AREA)
        return means.reshape(len(centres), -1)

    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    features = []
    for sigma in TEXTURE_SIGMAS:
        gaussian, derivative, _ = build_gaussian_derivatives(sigma)
        gradient_x = cv2.sepFilter2D(grey, cv2.CV_32F, sigma * derivative, gaussian)
        gradient_y = cv2.sepFilter2D(grey, cv2.CV_32F, gaussian, sigma * derivative)
        for angle in TEXTURE_ANGLES:
            response = cv2.addWeighted(gradient_x, np.cos(angle), gradient_y, np.sin(angle), 0)
            features.append(average_windows(np.abs(response)))
    return np.hstack([*features, average_windows(rgb.astype(np.float32))]), centres
