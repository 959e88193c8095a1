"""Normalise a slide's stains to standard strengths, so that faded and dark sections give the same nuclei.

Haematoxylin is measured in nuclei and the other stains in a ring around them, so fat and glass do not count.
Only the segmenter gets normalised pixels: nuclei are measured on the original ones.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from morphoslide.core.compiled import compile_kernel

# Optical densities of haematoxylin, eosin and brown, as rows (Ruifrok and Johnston, 2001).
STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
UNMIXING_MATRIX = np.linalg.inv(STAINS)
# The target amounts of haematoxylin in nuclei, and of eosin and brown in the ring around them.
STANDARD_AMOUNTS = np.array([0.685, 0.15, 0.2])
STANDARD_GLASS = 246
# Brown distinguishes red cells from nuclei, so its gain has the narrowest range.
MIN_GAINS = (0.25, 0.15, 0.7)
MAX_GAINS = (3.5, 3.5, 2.0)
# Bluish shades unmix to negative brown or eosin, and amplifying that would bleach the section. So a gain is
# reduced, but not below _MIN_DEFICIT_GAIN, until the negative amount is at most _MAX_DEFICIT.
_MAX_DEFICIT = 0.1
_MIN_DEFICIT_GAIN = 0.5
_RING_UM = 2.0
# Haematoxylin is measured after a mean filter of this width, which a little defocus hardly changes.
_SMOOTHING_UM = 3.5
# Confidence rises from 0 to 1 over these ranges of the nucleus count and of nuclei per mm^2; the lower value
# applies. Tissue without nuclei has confidence 0, so its gains are 1.
_CONFIDENCE_COUNT_RANGE = (3, 8)
_CONFIDENCE_PER_MM2_RANGE = (60, 140)
# Optical densities in green. A saturated pixel is black, and no gain restores its detail.
_MIN_STAINED_DENSITY = 0.3
_SATURATED_DENSITY = 3.1
_DENSITY_STEP = 1 / 256  # the quantisation step of optical densities in the lookup tables
_LANE_SIZE = 1 << 16


def estimate_stain_gains(
    images: Sequence[np.ndarray], nuclei: Sequence[np.ndarray], tissue_px: int, glass: np.ndarray, mpp: float
) -> np.ndarray:
    """Return the gain of each stain, shrunk towards 1 if nuclei are few. See `measure_stain_gains`."""
    gains, confidence = measure_stain_gains(images, nuclei, tissue_px, glass, mpp)
    return gains**confidence


def measure_stain_gains(
    images: Sequence[np.ndarray], nuclei: Sequence[np.ndarray], tissue_px: int, glass: np.ndarray, mpp: float
) -> tuple[np.ndarray, float]:
    """Return the gain of each stain, and a confidence from 0 to 1 that grows with the number of nuclei.

    `nuclei` are boolean masks of the RGB `images`, which contain `tissue_px` pixels of tissue.
    """
    dilation_px = 2 * max(1, round(_RING_UM / mpp)) + 1
    smoothing_px = 2 * int(_SMOOTHING_UM / mpp / 2) + 1
    density_table = _build_density_table(glass).astype(np.float32)[None]
    sums = np.zeros((2, 4))
    nucleus_count = 0
    for rgb, mask in zip(images, nuclei, strict=True):
        inside = mask.view(np.uint8)
        ring = cv2.dilate(inside, np.ones((dilation_px, dilation_px), np.uint8)) - inside
        smoothed_density = cv2.LUT(cv2.blur(rgb, (smoothing_px, smoothing_px)), density_table)
        sums += [_sum_masked(smoothed_density, inside), _sum_masked(cv2.LUT(rgb, density_table), ring)]
        nucleus_count += cv2.connectedComponents(inside)[0] - 1
    nuclear_amounts, ring_amounts = sums[:, :3] / sums[:, 3:].clip(1) @ UNMIXING_MATRIX
    gains = (STANDARD_AMOUNTS / np.maximum([nuclear_amounts[0], *ring_amounts[1:]], 1e-3)).clip(
        MIN_GAINS, MAX_GAINS
    )
    deficits = np.maximum(-np.minimum(nuclear_amounts, ring_amounts), 1e-6)
    gains = np.minimum(gains, np.maximum(_MAX_DEFICIT / deficits, _MIN_DEFICIT_GAIN))
    confidence = min(
        np.interp(nucleus_count, _CONFIDENCE_COUNT_RANGE, (0, 1)),
        np.interp(1e6 * nucleus_count / max(1, tissue_px) / mpp**2, _CONFIDENCE_PER_MM2_RANGE, (0, 1)),
    )
    return gains, float(confidence)


def _sum_masked(density: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the sums of the three channels of `density` over the uint8 `mask`, then its pixel count."""
    return np.append(cv2.mean(density, mask)[:3], 1) * np.count_nonzero(mask)


def measure_saturation(
    images: Sequence[np.ndarray], tissue: Sequence[np.ndarray], glass: np.ndarray
) -> float:
    """Return the fraction of stained pixels that are black in green. `tissue` are masks of RGB `images`."""
    counts = sum(
        np.bincount(rgb[..., 1][mask], minlength=256) for rgb, mask in zip(images, tissue, strict=True)
    )
    densities = _build_density_table(glass)[:, 1]
    stained_count = np.dot(counts, densities > _MIN_STAINED_DENSITY)
    return float(np.dot(counts, densities > _SATURATED_DENSITY) / max(1, stained_count))


class StainNormaliser:
    """A colour transform that multiplies each stain's density by its gain, and standardises the glass."""

    def __init__(self, gains: np.ndarray, glass: np.ndarray) -> None:
        # Each grey level of each channel contributes to three output densities, packed as 16-bit lanes of one
        # integer.
        colour_matrix = UNMIXING_MATRIX * gains @ STAINS
        steps = np.rint(_build_density_table(glass).T[..., None] * colour_matrix[:, None] / _DENSITY_STEP)
        min_steps = steps.min(axis=1, keepdims=True)
        lanes = (steps - min_steps).astype(np.int64)
        self._packed_densities = (lanes @ _LANE_SIZE ** np.arange(3)).astype(np.uint64)
        density = (np.arange(_LANE_SIZE) + min_steps.sum(axis=0).T) * _DENSITY_STEP
        grey_levels = (STANDARD_GLASS + 1) * np.exp(-density.clip(-1, 8)) - 0.5
        self._grey_table = grey_levels.clip(0, 255).astype(np.uint8)

    def __call__(self, rgb: np.ndarray) -> np.ndarray:
        flat_rgb = np.ascontiguousarray(rgb).ravel()
        return _apply_tables(flat_rgb, self._packed_densities, self._grey_table).reshape(rgb.shape)


def _build_density_table(glass: np.ndarray) -> np.ndarray:
    """Return the (256, 3) optical densities of each grey level and channel, relative to `glass`."""
    return np.asarray(np.log((np.asarray(glass) + 1) / np.arange(1, 257)[:, None]))


@compile_kernel
def _apply_tables(rgb: np.ndarray, packed_densities: np.ndarray, grey_table: np.ndarray) -> np.ndarray:
    """Transform the flattened `rgb` by table lookups.

    Output channel c is grey_table[c] at lane c of the sum over k of packed_densities[k, input channel k].
    """
    out = np.empty_like(rgb)
    one = np.uint64(1)
    two = np.uint64(2)
    for pixel in range(len(rgb) // 3):
        offset = np.uint64(3 * pixel)
        total = (
            packed_densities[0, rgb[offset]]
            + packed_densities[1, rgb[offset + one]]
            + packed_densities[2, rgb[offset + two]]
        )
        out[offset] = grey_table[0, np.uint16(total)]
        out[offset + one] = grey_table[1, np.uint16(total >> np.uint64(16))]
        out[offset + two] = grey_table[2, np.uint16(total >> np.uint64(32))]
    return out
