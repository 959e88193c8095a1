"""Estimate the colour of empty glass, measure the stain against it, and check that the stain is H&E."""

import cv2
import numpy as np

from morphoslide.slides.masks import apply_morphology, compute_channel_extrema
from morphoslide.slides.tissue_map import Stain

# The grey level to which scanners expose glass, slightly below saturation.
DEFAULT_GLASS = 243.0
_MIN_GLASS_BRIGHTNESS = 120  # the grey level of the darkest channel
_MAX_GLASS_GRADIENT = 5  # the range of that channel in a 3 x 3 neighbourhood, in grey levels
_MIN_GLASS_PIXELS = 6
# The maximum difference between the brightest and darkest channel of grey glass, in grey levels.
_MAX_GREY_CHROMA = 12
_MIN_PINKNESS = 8  # a pixel is pink if (red + blue) / 2 exceeds green by more grey levels than this
_MIN_STAINED_DENSITY = 0.1  # a stained pixel's optical density, averaged over the channels, exceeds this
_MIN_STAINED_PIXELS = 50
# A colour's eosin score is the dot product of these weights and its RGB optical densities, normalised to sum
# to 1. With Ruifrok's vectors, it is 0 for any mix of haematoxylin and DAB, and about 0.46 for eosin.
_EOSIN_WEIGHTS = np.array([-0.525, 0.605, -0.265])
# H&E must exceed these eosin scores, the second if the slide has brown. Real H&E scores 0 where eosin is
# weak. Real immunostains score about -0.04, because their counterstain is bluer.
_MIN_EOSIN = -0.015
_MIN_EOSIN_WITH_BROWN = 0.01
# A colour is brown if its optical density in blue exceeds that in green by _BROWN_MARGIN, and cyan if that in
# red exceeds that in green by _CYAN_MARGIN. Both are fractions of the sum over the channels.
_BROWN_MARGIN = 0.02
_CYAN_MARGIN = 0.05


def find_glass(rgb: np.ndarray, readable: np.ndarray, bare: np.ndarray) -> np.ndarray | None:
    """Return the brightest common flat colour of the overview `rgb`, or None if it shows no glass.

    Only `readable` pixels count. Grey is preferred, then the colour of the pixels in the mask `bare`.
    """
    darkest, brightest = compute_channel_extrema(rgb)
    gradient = cv2.morphologyEx(darkest, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    flat = readable & (gradient <= _MAX_GLASS_GRADIENT) & (darkest >= _MIN_GLASS_BRIGHTNESS)
    if not flat.any():
        return None
    # Scanners fill what they skip with pure white, so that is glass only if nothing else is.
    filler = flat & (darkest >= 254)
    flat &= ~filler
    if (non_filler := readable & ~apply_morphology(darkest >= 254, cv2.MORPH_DILATE, 3)).any():
        # Glass is not darker than what lies on it.
        flat &= brightest >= 0.95 * np.percentile(darkest[non_filler], 99)
    # Flat pink within tissue is pale tissue.
    is_pink = cv2.addWeighted(rgb[..., 0], 0.5, rgb[..., 2], 0.5, -_MIN_PINKNESS) > rgb[..., 1]
    is_grey = (brightest - darkest <= _MAX_GREY_CHROMA) & ~is_pink
    min_pixel_count = max(_MIN_GLASS_PIXELS, 0.02 * filler.sum())
    for candidates, required_count in (
        (flat & is_grey, max(min_pixel_count, 0.2 * (flat & bare).sum())),
        (flat & bare, min_pixel_count),
        (filler, _MIN_GLASS_PIXELS),
    ):
        if candidates.sum() >= required_count:
            min_brightness = np.percentile(darkest[candidates], 95) - 2 * _MAX_GLASS_GRADIENT
            is_bright = candidates & (darkest >= min_brightness)
            return np.array(cv2.mean(rgb, is_bright.view(np.uint8))[:3])
    return None


def choose_reference_glass(measured: np.ndarray | None, pixels: np.ndarray) -> np.ndarray:
    """Return the RGB of the glass against which stain is measured.

    `measured` is the result of `find_glass`, and `pixels` are rows of RGB sampled from the tissue. The result
    is no brighter than DEFAULT_GLASS, so that an image gets the same value whether or not it shows any glass.
    """
    if measured is not None:
        return measured * min(1, DEFAULT_GLASS / measured.mean())
    brightest = np.percentile(pixels, 99.9, axis=0).max() if len(pixels) else DEFAULT_GLASS
    # The image counts as underexposed if its brightest tissue is below 72 % of DEFAULT_GLASS.
    underexposed = _MIN_GLASS_BRIGHTNESS <= brightest < 0.72 * DEFAULT_GLASS
    return np.full(3, brightest if underexposed else DEFAULT_GLASS)


def is_dark_field(rgb: np.ndarray, readable: np.ndarray) -> bool:
    """Return whether the overview `rgb` has no glass and shows pure colours on black, like fluorescence."""
    darkest, brightest = (values[readable] for values in compute_channel_extrema(rgb))
    is_dark = len(darkest) and np.percentile(brightest, 25) < 20 and np.percentile(darkest, 75) < 20
    return bool(is_dark and find_glass(rgb, readable, np.zeros_like(readable)) is None)


def describe_stain(pixels: np.ndarray, glass: np.ndarray) -> Stain:
    """Measure the stain of `pixels`, rows of RGB sampled from the tissue, against the RGB `glass`."""
    density = -np.log((pixels + np.float32(1)) / (glass + 1).astype(np.float32))
    mean_density = density @ np.full(3, 1 / 3, np.float32)
    is_stained = mean_density > _MIN_STAINED_DENSITY
    density = density[is_stained]
    mean_density = mean_density[is_stained]
    if len(density) < _MIN_STAINED_PIXELS:
        return Stain(np.zeros(3), np.zeros(3), is_he=True)  # too faint to classify
    median, percentile_95 = np.percentile(mean_density, (50, 95))
    dense = density[mean_density >= percentile_95].mean(axis=0)
    pale = density[mean_density <= median].mean(axis=0)
    return Stain(dense, pale, _is_plausible_he(density, dense))


def _is_plausible_he(density: np.ndarray, dense: np.ndarray) -> bool:
    """Return whether the stain can be H&E. False needs strong evidence: the slide then gets no indices.

    The rows of `density` are averaged in quintiles, from reddest to bluest. One quintile with the colour of
    H&E suffices, so ink, blood and tinted glass do not count against a slide.
    """
    blueness = (density[:, 0] - density[:, 2]) / density.sum(axis=1)
    quintiles = np.array([part.mean(axis=0) for part in np.array_split(density[np.argsort(blueness)], 5)])
    fractions = quintiles / quintiles.sum(axis=1, keepdims=True)
    red, green, blue = fractions.T
    has_brown = blue[0] > green[0] + _BROWN_MARGIN
    has_eosin = (fractions @ _EOSIN_WEIGHTS).max() > (_MIN_EOSIN_WITH_BROWN if has_brown else _MIN_EOSIN)
    absorbs_green = (green > np.maximum(red - _CYAN_MARGIN, blue)).any()
    return bool(has_eosin and absorbs_green) and not _has_swapped_channels(density, dense, quintiles)


def _has_swapped_channels(density: np.ndarray, dense: np.ndarray, quintiles: np.ndarray) -> bool:
    """Return whether red and blue are swapped, so that nuclei are red and eosin is violet.

    Real H&E can meet any one of the criteria, so all must hold.
    """
    total_densities = quintiles.sum(axis=1)
    reddest = quintiles[0] / total_densities[0]
    bluest = quintiles[-1] / total_densities[-1]
    # Mixtures of two stains hardly vary along one axis of optical density, the covariance's eigenvector with
    # the smallest eigenvalue. In H&E that axis is mostly blue.
    red, _, blue = np.linalg.eigh(np.cov(density.T))[1][:, 0] ** 2
    return bool(
        dense[2] > dense[0]
        and total_densities[0] > 1.8 * total_densities[-1]
        and bluest[1] > reddest[1]  # eosin absorbs green more purely than haematoxylin does
        and bluest[0] < bluest[2] + 0.3  # bluer than this, it is pale tissue under blue light
        and red > blue + 0.5
    )
