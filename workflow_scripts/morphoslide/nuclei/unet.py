"""The default segmenter: a small 8-bit U-Net predicts nuclei and their cores, and a watershed splits them."""

from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

from morphoslide.core.compiled import compile_kernel
from morphoslide.core.networks import LOGIT_SCALE, LOGIT_ZERO_POINT, OUTPUT_STRIDE, Weights, open_network
from morphoslide.nuclei.objects import fill_holes, find_objects
from morphoslide.nuclei.protocol import PreparedSegmenter, StainLimit
from morphoslide.nuclei.stain_normalisation import (
    MAX_GAINS,
    StainNormaliser,
    measure_saturation,
    measure_stain_gains,
)

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

    from morphoslide.slides.sample import TissueSample

# A nucleus's radius, plus the radius of the network's receptive field.
HALO_UM = 24.0
# A FORMAT_1 network takes the original colours, and a FORMAT network takes stain-normalised ones.
FORMAT_1 = "morphoslide-unet-1"
FORMAT = "morphoslide-unet-2"
NETWORK_MPP = 0.5
STRIDE = 8
# For each pack (a square of OUTPUT_STRIDE pixels a side) the network gives MAPS logits per pixel: nucleus,
# then core.
MAPS = 2
PROBABILITIES = 1 / (1 + np.exp((LOGIT_ZERO_POINT - np.arange(256)) * LOGIT_SCALE))
# Beyond this fraction of black pixels, counts are unreliable: docs/trust.md has the measurements.
MAX_SATURATED_FRACTION = 0.2
_MIN_LIMIT_CONFIDENCE = 0.5  # a slide is flagged as too pale only if its gains' confidence exceeds this
_ADVICE = "Give a file written by `morphoslide train-network`, or leave segmenter_file out."


class Thresholds(NamedTuple):
    nucleus: float  # the probability at an outline
    core: float  # the probability that a nucleus's core must reach
    prominence: float  # the dip in that probability that separates two nuclei
    min_area_um2: float


# Chosen on the MoNuSeg validation images and on tissue without nuclei.
THRESHOLDS = {
    FORMAT_1: Thresholds(nucleus=0.5, core=0.65, prominence=0.25, min_area_um2=4.0),
    FORMAT: Thresholds(nucleus=0.5, core=0.57, prominence=0.15, min_area_um2=4.0),
}


def prepare_unet(read_sample: Callable[[], TissueSample], mpp: float, weights: Weights) -> PreparedSegmenter:
    """Load the network, and estimate the stain gains of the slide that `read_sample` samples."""
    network = open_unet(weights)
    segment_image = partial(find_nuclei, network, mpp=mpp)
    if network.get_modelmeta().graph_name == FORMAT_1:
        return PreparedSegmenter(segment_image, HALO_UM, compute_alignment(mpp))
    tissue_sample = read_sample()
    patches = tissue_sample.patches
    glass = tissue_sample.glass
    tissue_px = sum(map(np.count_nonzero, tissue_sample.tissue))

    def estimate_gains(applied_gains: np.ndarray) -> tuple[np.ndarray, float]:
        trial_normaliser = StainNormaliser(applied_gains, glass)
        nuclei = [
            (segment_image(trial_normaliser(rgb)) > 0) & mask
            for rgb, mask in zip(patches, tissue_sample.tissue, strict=True)
        ]
        return measure_stain_gains(patches, nuclei, tissue_px, glass, mpp)

    gains, confidence = estimate_gains(np.ones(3))

    # Only the maximum gains distinguish a completely faded section from tissue without nuclei. They also
    # reveal fainter nuclei, which inflate the estimate, so they are the last resort.
    limit_gains, limit_confidence = (
        (gains, confidence) if confidence > _MIN_LIMIT_CONFIDENCE else estimate_gains(np.array(MAX_GAINS))
    )
    stain_limit = StainLimit.NONE
    if measure_saturation(patches, tissue_sample.tissue, glass) > MAX_SATURATED_FRACTION:
        stain_limit = StainLimit.DARK
    elif limit_confidence > _MIN_LIMIT_CONFIDENCE and limit_gains[0] >= MAX_GAINS[0]:
        stain_limit = StainLimit.PALE

    # A faded section may show only a few pale nuclei. Applying their gains reveals more.
    if 0 < confidence < 1 and gains[0] > 1:
        gains, confidence = estimate_gains(gains**confidence)
    normaliser = StainNormaliser(gains**confidence, glass)
    return PreparedSegmenter(
        lambda rgb: segment_image(normaliser(rgb)), HALO_UM, compute_alignment(mpp), stain_limit
    )


def open_unet(weights: Weights) -> InferenceSession:
    return open_network(weights, (FORMAT, FORMAT_1), _ADVICE)


def find_nuclei(network: InferenceSession, rgb: np.ndarray, mpp: float) -> np.ndarray:
    return label_maps(*predict_maps(network, rgb, mpp), mpp, THRESHOLDS[network.get_modelmeta().graph_name])


def predict_maps(network: InferenceSession, rgb: np.ndarray, mpp: float) -> tuple[np.ndarray, np.ndarray]:
    """Return two maps of 8-bit logits: that each pixel of `rgb` is in a nucleus, and in its core."""
    height, width = rgb.shape[:2]
    zoom = _compute_zoom(mpp)
    multiple = compute_alignment(mpp)
    if height % multiple or width % multiple:
        rgb = cv2.copyMakeBorder(rgb, 0, -height % multiple, 0, -width % multiple, cv2.BORDER_REFLECT)
    packs = network.run(None, {"rgb": np.ascontiguousarray(_zoom_image(rgb, zoom))[None]})[0][0]
    nucleus, core = (
        _zoom_image(logits, 1 / zoom) for logits in _unpack_maps(packs.view(np.uint32)).view(np.uint8)
    )
    return nucleus[:height, :width], core[:height, :width]


def compute_alignment(mpp: float) -> int:
    return STRIDE * _compute_zoom(mpp).denominator


def _compute_zoom(mpp: float) -> Fraction:
    """Return the factor that resamples `mpp` to about NETWORK_MPP, in quarters.

    A simple fraction aligns the resampled pixels, and the network's strides, in every window.
    """
    return Fraction(max(1, round(4 * mpp / NETWORK_MPP)), 4)


def _zoom_image(image: np.ndarray, zoom: Fraction) -> np.ndarray:
    if zoom == 1:
        return image
    size = int(image.shape[1] * zoom), int(image.shape[0] * zoom)
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_LINEAR)


def label_maps(nucleus: np.ndarray, core: np.ndarray, mpp: float, thresholds: Thresholds) -> np.ndarray:
    inside = nucleus >= int(np.searchsorted(PROBABILITIES, thresholds.nucleus))
    heights = cv2.copyMakeBorder((core | 1) * inside, 1, 1, 1, 1, cv2.BORDER_CONSTANT, value=0)
    labels = label_peaks(
        heights,
        PROBABILITIES,
        prominence=thresholds.prominence,
        min_peak=thresholds.core,
        min_pixel_count=round(thresholds.min_area_um2 / mpp**2),
    )
    objects = find_objects(labels)
    fill_holes(labels, objects.ids, objects.boxes)
    return labels


@compile_kernel
def _unpack_maps(packs: np.ndarray) -> np.ndarray:
    """Return maps[m, OUTPUT_STRIDE * y + row, x] = packs[y, x, OUTPUT_STRIDE * m + row].

    Each uint32 element holds the four 8-bit logits of one row of a pack.
    """
    maps = np.empty((MAPS, OUTPUT_STRIDE * packs.shape[0], packs.shape[1]), np.uint32)
    for y in range(packs.shape[0]):
        for channel in range(MAPS * OUTPUT_STRIDE):
            row = maps[channel // OUTPUT_STRIDE, OUTPUT_STRIDE * y + channel % OUTPUT_STRIDE]
            for x in range(packs.shape[1]):
                row[x] = packs[y, x, channel]
    return maps


def label_peaks(
    heights: np.ndarray, levels: np.ndarray, *, prominence: float, min_peak: float, min_pixel_count: int
) -> np.ndarray:
    """Label each 4-connected watershed basin of `heights`, whose border must be 0 and is cropped off.

    Height 0 is background; any other height h represents the increasing `levels[h]`. A peak merges into a
    higher one if it rises less than `prominence` above the saddle between them. Basins below `min_peak` or
    `min_pixel_count` are removed. Ties are broken by position, so the int32 result does not depend on the
    window that `heights` was cropped from.
    """
    basins, peaks, sizes, saddles = _find_basins(heights)
    saddles = saddles[np.argsort(-saddles[:, 2].astype(np.int16), kind="stable")]
    roots = _merge_basins(levels[peaks], saddles[:, :2], levels[saddles[:, 2]], prominence)
    is_retained = (levels[peaks] >= min_peak) & (np.bincount(roots, sizes, len(roots)) >= min_pixel_count)
    return _relabel_basins(basins, (np.cumsum(is_retained) * is_retained)[roots].astype(np.int32))


@compile_kernel
def _find_basins(heights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Assign each pixel of `heights` to a peak by steepest ascent.

    Returns the basin of each pixel, each basin's peak height and size, and a row (basin, basin, lower height)
    for each pair of neighbouring pixels in different basins. Basin 0 is the background. Indices are unsigned,
    which avoids Numba's check for negative ones.
    """
    flat = heights.ravel()
    width = heights.shape[1]
    foreground = _find_nonzero(flat)
    directions = _find_ascent_directions(flat, width)
    moves = np.array([-width, -1, 0, 1, width])

    # Until its basin is known, a pixel holds minus the index of its next step.
    basins = np.zeros(len(flat), np.int32)
    peaks = np.zeros(len(foreground) + 1, np.uint8)
    basin_count = 0
    for pixel in foreground:
        move = moves[directions[pixel]]
        peaks[basin_count + 1] = flat[pixel]
        basin_count += move == 0
        basins[pixel] = basin_count if move == 0 else -(pixel + move)

    sizes = np.zeros(basin_count + 1, np.int64)
    saddles = np.empty((2 * len(foreground), 3), np.int32)
    saddle_count = 0
    for pixel in foreground:
        basin = basins[pixel]
        while basin < 0:
            basin = basins[np.uint32(-basin)]
        basins[pixel] = basin
        sizes[np.uint32(basin)] += 1
        for neighbour in (np.uint32(pixel - width), np.uint32(pixel - 1)):
            if (basins[neighbour] != basin) & (basins[neighbour] != 0):
                saddles[saddle_count] = basin, basins[neighbour], np.int32(min(flat[pixel], flat[neighbour]))
                saddle_count += 1
    return basins.reshape(heights.shape), peaks[: basin_count + 1], sizes, saddles[:saddle_count]


@compile_kernel
def _find_nonzero(flat: np.ndarray) -> np.ndarray:
    """Compute np.flatnonzero(flat) without a branch."""
    indices = np.empty(len(flat) + 1, np.uint32)
    count = 0
    for index in range(len(flat)):
        indices[np.uint32(count)] = index
        count += flat[index] > 0
    return indices[:count]


@compile_kernel
def _find_ascent_directions(flat: np.ndarray, width: int) -> np.ndarray:
    """Return each pixel's first argmax among the pixels above, left, itself, right and below."""
    directions = np.zeros(len(flat), np.uint8)
    inner = directions[width:-width]
    left = flat[width - 1 :]
    centre = flat[width:]
    right = flat[width + 1 :]
    below = flat[2 * width :]
    for index in range(len(inner)):
        highest = max(flat[index], left[index], centre[index], right[index], below[index])
        direction = 3 if right[index] == highest else 4
        direction = 2 if centre[index] == highest else direction
        direction = 1 if left[index] == highest else direction
        inner[index] = 0 if flat[index] == highest else direction
    return directions


@compile_kernel
def _merge_basins(peaks: np.ndarray, pairs: np.ndarray, saddles: np.ndarray, prominence: float) -> np.ndarray:
    """Return each basin's root after union-find merging of `pairs`, sorted from the highest saddle down."""
    parents = np.arange(len(peaks))
    for index in range(len(pairs)):
        first = _find_root(parents, pairs[index, 0])
        second = _find_root(parents, pairs[index, 1])
        lower, higher = (first, second) if peaks[first] < peaks[second] else (second, first)
        if peaks[lower] - saddles[index] < prominence:
            parents[lower] = higher
    for basin in range(len(parents)):
        parents[basin] = _find_root(parents, basin)
    return parents


@compile_kernel
def _find_root(parents: np.ndarray, basin: int) -> int:
    while parents[basin] != basin:
        parents[basin] = parents[parents[basin]]
        basin = parents[basin]
    return basin


@compile_kernel
def _relabel_basins(basins: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Return ids[basins], without the one-pixel border."""
    labels = np.empty((basins.shape[0] - 2, basins.shape[1] - 2), np.int32)
    for y in range(len(labels)):
        row = basins[y + 1, 1:]
        for x in range(labels.shape[1]):
            labels[y, x] = ids[np.uint32(row[x])]
    return labels
