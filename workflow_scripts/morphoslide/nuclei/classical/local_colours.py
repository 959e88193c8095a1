"""MRGC's local term: colour models fitted to the seeds around each pixel."""

from dataclasses import dataclass

import cv2
import numpy as np

from morphoslide.core.compiled import compile_kernel
from morphoslide.nuclei.classical.thresholds import compute_otsu_threshold

# Colour models are fitted per square bin of this side. Every window starts at a multiple of it, so bins cover
# the same pixels in every window.
BIN_PX = 16
RADIUS_UM = 16.0  # a bin's colour models use the seeds within about this distance
SEED_SPACING_UM = 1.0
MIN_SEED_COUNT = 3
MIN_VARIANCE = 25.0  # added to each channel's variance, in squared grey levels
MAX_LOG_ODDS = 6.0
_PATCH_PIXELS = 9  # each seed contributes its 3 x 3 pixels


@dataclass(frozen=True)
class SeedRule:
    """The thresholds that select seeds among the peaks of the blob response, estimated once per slide."""

    min_peak: float
    nuclear_ratio: float  # the log blue ratio above which a minimum is a nucleus

    @classmethod
    def from_samples(cls, ratios: list[np.ndarray], responses: list[np.ndarray], mpp: float) -> SeedRule:
        """Set `min_peak` to 5 % of the 99th percentile of `responses`, and threshold the peaks by Otsu."""
        percentile_99 = np.percentile(
            np.concatenate([np.abs(response).ravel()[::7] for response in responses]), 99
        )
        min_peak = max(0.05 * float(percentile_99), 1e-3)
        peak_ratios = [
            ratio[np.logical_or(*_find_peaks(response, min_peak, mpp))]
            for ratio, response in zip(ratios, responses, strict=True)
        ]
        byte_scale = 32  # fits any log blue ratio that tissue has into a byte
        return cls(
            min_peak, (compute_otsu_threshold(np.concatenate(peak_ratios) * byte_scale) + 1) / byte_scale
        )


def compute_local_log_odds(
    rgb: np.ndarray, ratio: np.ndarray, response: np.ndarray, rule: SeedRule, mpp: float
) -> np.ndarray:
    """Return each pixel's log odds of nucleus, from one local Gaussian per class.

    The result is 0 where either class has fewer than MIN_SEED_COUNT seeds nearby.
    """
    minima, maxima = _find_peaks(response, rule.min_peak, mpp)
    nuclear = ratio >= rule.nuclear_ratio
    side = 2 * round(RADIUS_UM / mpp / BIN_PX) + 1
    nucleus, background = (
        cv2.boxFilter(
            _sum_seed_moments(rgb, seeds), -1, (side, side), normalize=False, borderType=cv2.BORDER_CONSTANT
        )
        for seeds in (minima & nuclear, maxima & ~nuclear)
    )
    return _compare_gaussians(
        rgb, nucleus, background, MIN_SEED_COUNT * _PATCH_PIXELS, MIN_VARIANCE, MAX_LOG_ODDS
    )


def _find_peaks(response: np.ndarray, min_peak: float, mpp: float) -> tuple[np.ndarray, np.ndarray]:
    square = np.ones((2 * max(1, round(SEED_SPACING_UM / mpp)) + 1,) * 2, np.uint8)
    minima = (response == cv2.erode(response, square)) & (response < -min_peak)
    return minima, (response == cv2.dilate(response, square)) & (response > min_peak)


@compile_kernel
def _sum_seed_moments(rgb: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Sum 1, R, G, B, RR, GG, BB, RG, RB and GB per bin, over the 3 x 3 pixels of each of `seeds`."""
    height, width = seeds.shape
    sums = np.zeros((-(-height // BIN_PX), -(-width // BIN_PX), 10))
    for y in range(1, height - 1):
        for x in range(1, width - 1):
            if seeds[y, x]:
                for row in range(y - 1, y + 2):
                    for column in range(x - 1, x + 2):
                        r = float(rgb[row, column, 0])
                        g = float(rgb[row, column, 1])
                        b = float(rgb[row, column, 2])
                        for index, term in enumerate(
                            (1.0, r, g, b, r * r, g * g, b * b, r * g, r * b, g * b)
                        ):
                            sums[y // BIN_PX, x // BIN_PX, index] += term
    return sums


@compile_kernel
def _fit_gaussian(sums: np.ndarray, min_variance: float) -> np.ndarray:
    """Return the log density of the Gaussian with moments `sums`, up to a constant, as ten coefficients."""
    _, r, g, b, rr, gg, bb, rg, rb, gb = sums / sums[0]
    rr = rr - r * r + min_variance
    gg = gg - g * g + min_variance
    bb = bb - b * b + min_variance
    rg = rg - r * g
    rb = rb - r * b
    gb = gb - g * b
    # The precision matrix is these cofactors over the determinant.
    c_rr = gg * bb - gb * gb
    c_gg = rr * bb - rb * rb
    c_bb = rr * gg - rg * rg
    c_rg = rb * gb - rg * bb
    c_rb = rg * gb - rb * gg
    c_gb = rg * rb - rr * gb
    determinant = rr * c_rr + rg * c_rg + rb * c_rb
    w_r = c_rr * r + c_rg * g + c_rb * b
    w_g = c_rg * r + c_gg * g + c_gb * b
    w_b = c_rb * r + c_gb * g + c_bb * b
    constant = -(w_r * r + w_g * g + w_b * b + determinant * np.log(determinant)) / 2
    return (
        np.array((constant, w_r, w_g, w_b, -c_rr / 2, -c_gg / 2, -c_bb / 2, -c_rg, -c_rb, -c_gb))
        / determinant
    )


@compile_kernel
def _compare_gaussians(
    rgb: np.ndarray,
    nucleus: np.ndarray,
    background: np.ndarray,
    min_pixel_count: int,
    min_variance: float,
    max_log_odds: float,
) -> np.ndarray:
    """Return each pixel's log density ratio under its bin's two Gaussians, clipped to +-`max_log_odds`."""
    log_odds = np.zeros(rgb.shape[:2], np.float32)
    for row, column in np.ndindex(nucleus.shape[:2]):
        if min(nucleus[row, column, 0], background[row, column, 0]) < min_pixel_count:
            continue
        nucleus_terms = _fit_gaussian(nucleus[row, column], min_variance)
        background_terms = _fit_gaussian(background[row, column], min_variance)
        constant, w_r, w_g, w_b, rr, gg, bb, rg, rb, gb = nucleus_terms - background_terms
        for y in range(row * BIN_PX, min(row * BIN_PX + BIN_PX, rgb.shape[0])):
            for x in range(column * BIN_PX, min(column * BIN_PX + BIN_PX, rgb.shape[1])):
                r = rgb[y, x, 0]
                g = rgb[y, x, 1]
                b = rgb[y, x, 2]
                value = (
                    constant
                    + r * (w_r + rr * r + rg * g + rb * b)
                    + g * (w_g + gg * g + gb * b)
                    + b * (w_b + bb * b)
                )
                log_odds[y, x] = min(max(value, -max_log_odds), max_log_odds)
    return log_odds
