"""The two segmenters that threshold: OTGR on grey, and SRCD on haematoxylin (after Chang et al. 2011).

A threshold is computed once from a slide's TissueSample, and never per block.
"""

from collections.abc import Callable

import cv2
import numpy as np

from morphoslide.core.compiled import compile_kernel
from morphoslide.core.errors import InputError
from morphoslide.core.networks import Weights
from morphoslide.nuclei.classical.clumps import label_nuclei
from morphoslide.nuclei.classical.references import (
    Reference,
    build_colour_map,
    compute_colour_ranks,
    compute_optical_density,
    read_references,
    select_tissue_pixels,
)
from morphoslide.nuclei.protocol import PreparedSegmenter
from morphoslide.slides.sample import TissueSample

# A pixel that lets this much light through in every channel is a lumen or a tear.
MIN_CLEAR_TRANSMITTANCE = 0.9
HALO_UM = 20.0
SMOOTHING_UM = 0.35


def compute_otsu_threshold(values: np.ndarray) -> int:
    """Return the highest integer of Otsu's lower class, with `values` clipped to a byte; 0 if it is empty."""
    if not values.size:
        return 0
    return int(cv2.threshold(values.clip(0, 255).astype(np.uint8).reshape(1, -1), 0, 1, cv2.THRESH_OTSU)[0])


def measure_stained_pixels(sample: TissueSample, measure: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Return the values of the image filter `measure` at the stained tissue pixels of `sample`.

    If clear gaps were included, Otsu's threshold would separate tissue from glass.
    """
    clear_colour = MIN_CLEAR_TRANSMITTANCE * sample.glass.astype(float)
    white = np.full(3, 255.0)
    return np.concatenate(
        [
            measure(patch)[tissue & (cv2.inRange(patch, clear_colour, white) == 0)]
            for patch, tissue in zip(sample.patches, sample.tissue, strict=True)
        ]
    )


def prepare_otgr(sample: TissueSample, mpp: float) -> PreparedSegmenter:
    """Estimate one grey threshold for the slide from its `sample`."""

    def convert_to_grey(rgb: np.ndarray) -> np.ndarray:
        return cv2.GaussianBlur(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), (0, 0), SMOOTHING_UM / mpp)

    values = measure_stained_pixels(sample, convert_to_grey)
    # Nuclei are the minority. Clipping at the median stops Otsu from splitting two shades of background.
    threshold = compute_otsu_threshold(np.minimum(values, np.median(values))) if len(values) else 0

    def segment_window(rgb: np.ndarray) -> np.ndarray:
        return label_nuclei((convert_to_grey(rgb) <= threshold).view(np.uint8), rgb, mpp)

    return PreparedSegmenter(segment_window, HALO_UM)


# The amount of haematoxylin, from the optical densities of R, G and B. Eosin all but cancels.
HAEMATOXYLIN = np.array([1.0, -0.3, -0.15])
# A pixel's threshold is LOCAL_WEIGHT x the mean haematoxylin within LOCAL_RADIUS_UM, plus (1 - LOCAL_WEIGHT)
# x the slide's threshold. This separates crowded nuclei.
LOCAL_WEIGHT = 0.65
LOCAL_RADIUS_UM = 6.0
# Haematoxylin is stored as uint8, with the slide's threshold at this value. It saturates at twice the
# threshold, so a dark nucleolus counts no more than its nucleus.
_THRESHOLD_LEVEL = 128


def prepare_srcd(sample: TissueSample, mpp: float, library: Weights) -> PreparedSegmenter:
    """Estimate one colour map and one haematoxylin threshold for the slide from its `sample`."""
    reference = read_references(library)[0]
    colours = build_colour_map(compute_colour_ranks(select_tissue_pixels(sample)), reference.ranks)
    # Normalisation and decomposition together are a sum of one table per channel.
    amounts = HAEMATOXYLIN[:, None] * compute_optical_density(colours)
    reference_threshold = _compute_reference_threshold(reference)
    initial_tables = (amounts * (_THRESHOLD_LEVEL / 2 / reference_threshold)).astype(np.float32)
    relative_threshold = compute_otsu_threshold(
        measure_stained_pixels(sample, lambda rgb: _sum_tables(rgb, initial_tables))
    ) / (_THRESHOLD_LEVEL / 2)
    # If nuclei are few, Otsu's threshold falls into the background, so the reference's is a lower bound.
    tables = (amounts * (_THRESHOLD_LEVEL / reference_threshold / max(relative_threshold, 1))).astype(
        np.float32
    )
    window_size = (2 * round(LOCAL_RADIUS_UM / mpp) + 1,) * 2

    def segment_window(rgb: np.ndarray) -> np.ndarray:
        stain = cv2.GaussianBlur(_sum_tables(rgb, tables), (0, 0), SMOOTHING_UM / mpp)
        threshold = cv2.convertScaleAbs(
            cv2.blur(stain, window_size), None, LOCAL_WEIGHT, (1 - LOCAL_WEIGHT) * _THRESHOLD_LEVEL
        )
        return label_nuclei((stain > threshold).view(np.uint8), rgb, mpp)

    return PreparedSegmenter(segment_window, HALO_UM)


def _compute_reference_threshold(reference: Reference) -> float:
    """Return the midpoint of the haematoxylin in the mean nucleus and the mean background of `reference`."""
    mixtures = reference.colour.nucleus, reference.colour.background
    nucleus, background = (
        compute_optical_density(mixture.weights @ mixture.means) @ HAEMATOXYLIN for mixture in mixtures
    )
    if nucleus <= abs(background):
        raise InputError(
            f"srcd uses the library's first reference, {reference.name!r}, whose nuclei do not stand out by "
            "their haematoxylin. Check its labels, or list another H&E image first and fit the library again."
        )
    return float(nucleus + background) / 2


@compile_kernel
def _sum_tables(rgb: np.ndarray, tables: np.ndarray) -> np.ndarray:
    """Return tables[0, R] + tables[1, G] + tables[2, B], clipped to a byte."""
    total = np.empty(rgb.shape[:2], np.uint8)
    for y in range(rgb.shape[0]):
        for x in range(rgb.shape[1]):
            value = tables[0, rgb[y, x, 0]] + tables[1, rgb[y, x, 1]] + tables[2, rgb[y, x, 2]]
            total[y, x] = min(max(int(value), 0), 255)
    return total
