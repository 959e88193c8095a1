"""MRGC: the multi-reference graph cut (after Chang et al. 2013), then geometric reasoning."""

from dataclasses import dataclass

import cv2
import numpy as np

from morphoslide.core.compiled import compile_kernel
from morphoslide.core.networks import Weights
from morphoslide.nuclei.classical.clumps import label_nuclei
from morphoslide.nuclei.classical.graph_cut import compute_geodesic_links, solve_minimum_cut
from morphoslide.nuclei.classical.local_colours import BIN_PX, SeedRule, compute_local_log_odds
from morphoslide.nuclei.classical.references import (
    Reference,
    build_colour_map,
    compute_blob_response,
    compute_channel_histograms,
    compute_colour_ranks,
    compute_log_blue_ratio,
    read_references,
    select_tissue_pixels,
)
from morphoslide.nuclei.protocol import PreparedSegmenter
from morphoslide.slides.sample import TissueSample

HALO_UM = 28.0
# Weights of the blob and local log odds in the graph cut's energy. The colour prior has weight 1.
BLOB_WEIGHT = 0.3
LOCAL_WEIGHT = 0.12
PRIOR_LOG_ODDS = -0.6  # added to every pixel's log odds of nucleus
BOUNDARY_COST_UM = 0.15
# Where everything is nuclear in colour, as in crowded tumour, a pixel needs higher log odds.
CROWDING_WEIGHT = 0.55
CROWDING_RADIUS_UM = 6.0
GRADIENT_SIGMA_UM = 0.5
EDGE_SCALE = 2.0  # the gradient that counts as an edge, in units of the slide's root mean square gradient
# Integer capacities make the cut exact, so ties break the same way in every window.
_UNITS_PER_LOG_ODDS = 256


def prepare_mrgc(sample: TissueSample, mpp: float, library: Weights) -> PreparedSegmenter:
    """Estimate the priors, seed rule and edge scale of a slide from its `sample`."""
    prior = GlobalPrior.from_references(select_tissue_pixels(sample), read_references(library))
    ratios = [compute_log_blue_ratio(patch, prior.colours) for patch in sample.patches]
    rule = SeedRule.from_samples(ratios, [compute_blob_response(ratio, mpp) for ratio in ratios], mpp)
    mean_square = np.mean([_compute_gradient(patch, mpp)[2].mean() for patch in sample.patches])
    edge_variance = EDGE_SCALE**2 * max(float(mean_square), 1.0)

    def compute_gains(rgb: np.ndarray) -> np.ndarray:
        """Return how much lower each pixel's data term is as nucleus than as background."""
        ratio = compute_log_blue_ratio(rgb, prior.colours)
        response = compute_blob_response(ratio, mpp)
        total = prior.compute_colour_log_odds(rgb)
        crowding = cv2.blur(total, (2 * round(CROWDING_RADIUS_UM / mpp) + 1,) * 2)
        cv2.scaleAdd(crowding, -CROWDING_WEIGHT, total, total)
        cv2.scaleAdd(prior.compute_blob_log_odds(response), BLOB_WEIGHT, total, total)
        cv2.scaleAdd(compute_local_log_odds(rgb, ratio, response, rule, mpp), LOCAL_WEIGHT, total, total)
        return ((total + PRIOR_LOG_ODDS) * _UNITS_PER_LOG_ODDS).astype(np.int16)

    def segment_window(rgb: np.ndarray) -> np.ndarray:
        dx, dy, squared_gradient = _compute_gradient(rgb, mpp)
        flatness = np.maximum(np.exp(squared_gradient * (-0.5 / edge_variance)), 0.01)
        links = compute_geodesic_links(dx, dy, flatness, _UNITS_PER_LOG_ODDS * BOUNDARY_COST_UM / mpp)
        return label_nuclei(solve_minimum_cut(compute_gains(rgb), links), rgb, mpp)

    return PreparedSegmenter(segment_window, HALO_UM, BIN_PX)


def _compute_gradient(rgb: np.ndarray, mpp: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the central differences of the smoothed grey image of `rgb`, and the sum of their squares."""
    grey = cv2.GaussianBlur(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), (0, 0), GRADIENT_SIGMA_UM / mpp)
    dx = cv2.Sobel(grey, cv2.CV_32F, 1, 0, ksize=1)
    dy = cv2.Sobel(grey, cv2.CV_32F, 0, 1, ksize=1)
    return dx, dy, dx * dx + dy * dy


MAX_REFERENCE_COUNT = 10
MAX_PRIOR_LOG_ODDS = 14.0
# Colour priors are evaluated at this many values per channel, and interpolated to every fourth value.
_KNOTS = np.linspace(0, 255, 24)
_COLOUR_BIN = 4
_RESPONSES = np.linspace(-1, 1, 2001)
_HISTOGRAM_BIN = 8


@dataclass(frozen=True)
class GlobalPrior:
    """Log odds of nucleus against background, averaged over the references with their weights."""

    colours: np.ndarray  # the mean of their colour maps, applied before blob responses are computed
    colour_table: np.ndarray
    response_table: np.ndarray

    @classmethod
    def from_references(cls, pixels: np.ndarray, references: list[Reference]) -> GlobalPrior:
        """Fit the prior to a slide, given its `pixels` as rows of R, G, B."""
        ranks = compute_colour_ranks(pixels)
        histograms = compute_channel_histograms(pixels)
        maps = np.array([build_colour_map(ranks, reference.ranks) for reference in references])
        weights = np.array(
            [
                _compute_similarity(histograms, colours, reference.histograms)
                for colours, reference in zip(maps, references, strict=True)
            ]
        )
        best_indices = np.argsort(-weights, kind="stable")[:MAX_REFERENCE_COUNT]
        weights = weights[best_indices] / weights[best_indices].sum()
        mean_map = np.tensordot(weights, maps[best_indices], 1)
        subsample = np.ascontiguousarray(pixels[None, :: 1 + len(pixels) // 20_000])
        ratio_std = compute_log_blue_ratio(subsample, mean_map).std()

        colour_table = np.zeros(len(_KNOTS) ** 3)
        response_table = np.zeros(len(_RESPONSES))
        for index, weight in zip(best_indices, weights, strict=True):
            axes = [np.interp(_KNOTS, np.arange(256), channel) for channel in maps[index]]
            normalised = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 3)
            colour_table += weight * _clip_log_odds(references[index].colour.compute_log_odds(normalised))
            # The maps' log blue ratios are nearly proportional, so one filtered image serves them all.
            gain = (compute_log_blue_ratio(subsample, maps[index]).std() + 1e-3) / (ratio_std + 1e-3)
            response_table += weight * _clip_log_odds(
                references[index].blob.compute_log_odds(gain * _RESPONSES[:, None])
            )
        return cls(
            mean_map, _interpolate_knots(colour_table).astype(np.float32), response_table.astype(np.float32)
        )

    def compute_colour_log_odds(self, rgb: np.ndarray) -> np.ndarray:
        return _look_up_colours(rgb, self.colour_table)

    def compute_blob_log_odds(self, response: np.ndarray) -> np.ndarray:
        return _look_up_responses(response, self.response_table)


def _compute_similarity(histograms: np.ndarray, colours: np.ndarray, reference: np.ndarray) -> float:
    """Return the mean cosine between the slide's `histograms`, mapped by `colours`, and `reference`."""
    bin_count = 256 // _HISTOGRAM_BIN
    mapped_counts = np.stack(
        [
            np.bincount(colours[channel].astype(int) // _HISTOGRAM_BIN, histograms[channel], bin_count)
            for channel in range(3)
        ]
    )
    reference_counts = reference.reshape(3, bin_count, -1).sum(axis=2, dtype=float)
    cosines = (
        (mapped_counts * reference_counts).sum(axis=1)
        / np.linalg.norm(mapped_counts, axis=1)
        / np.linalg.norm(reference_counts, axis=1)
    )
    return max(cosines.mean(), 1e-6)


def _clip_log_odds(log_odds: np.ndarray) -> np.ndarray:
    return log_odds.clip(-MAX_PRIOR_LOG_ODDS, MAX_PRIOR_LOG_ODDS)


def _interpolate_knots(knot_values: np.ndarray) -> np.ndarray:
    """Interpolate `knot_values` trilinearly to the centre of each colour bin."""
    centres = np.arange(0, 256, _COLOUR_BIN) + (_COLOUR_BIN - 1) / 2
    weights = np.stack([np.interp(centres, _KNOTS, knot) for knot in np.eye(len(_KNOTS))])
    table = knot_values.reshape((len(_KNOTS),) * 3)
    for _ in range(3):
        table = np.tensordot(table, weights, (0, 0))
    return table


@compile_kernel
def _look_up_colours(rgb: np.ndarray, table: np.ndarray) -> np.ndarray:
    values = np.empty(rgb.shape[:2], np.float32)
    for y in range(rgb.shape[0]):
        for x in range(rgb.shape[1]):
            values[y, x] = table[
                rgb[y, x, 0] // _COLOUR_BIN, rgb[y, x, 1] // _COLOUR_BIN, rgb[y, x, 2] // _COLOUR_BIN
            ]
    return values


@compile_kernel
def _look_up_responses(response: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Return the nearest entry of `table`, which spans -1 to 1, for each value of `response`."""
    values = np.empty(response.shape, np.float32)
    middle = len(table) // 2
    for y in range(response.shape[0]):
        for x in range(response.shape[1]):
            values[y, x] = table[min(max(int((response[y, x] + 1) * middle + 0.5), 0), 2 * middle)]
    return values
