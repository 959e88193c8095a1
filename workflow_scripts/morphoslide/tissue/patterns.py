"""Tissue patterns: clusters of patches, found without labels, expressed as an `EnsembleClassifier`."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.cluster import KMeans

from morphoslide.core.errors import InputError
from morphoslide.extraction.caches import FINE_EXTRACTOR, open_cache
from morphoslide.extraction.neighbourhoods import FEATURE_WEIGHTS, SIGMAS, TYPE_FRACTIONS
from morphoslide.extraction.tissue_network import ACTIVATION_COUNT
from morphoslide.tissue.ensemble import (
    RADIUS_FACTORS,
    RADIUS_QUANTILES,
    EnsembleClassifier,
    EnsembleScorer,
    MahalanobisDetector,
    compute_feature_scales,
)

PATTERN_COUNT = 12
MAX_PATCH_COUNT = 20_000
MIN_PATCHES_PER_PATTERN = 50
_MIN_TISSUE_FRACTION = 0.6  # relative to the slide's fullest patch
# Patterns are distinguished on the 20 and 60 um neighbourhoods, and mostly by the network's activations,
# which depend least on the stain.
_SCALE_WEIGHTS = np.array([0, 1, 0.8, 0])
_NON_ACTIVATION_WEIGHT = 0.25
# Epithelium varies so much that, without the cell types, some of it shares a pattern with stroma.
_CELL_TYPE_WEIGHT = 5
_COMPONENT_COUNT = 48
_INVERSE_TEMPERATURE = 4.0


class Patterns(NamedTuple):
    names: list[str]  # in descending order of frequency
    patch_counts: list[int]
    classifier: EnsembleClassifier


def sample_patches(caches: Sequence[Path], seed: int) -> np.ndarray:
    """Return equally many patch vectors from each of `caches`, so that a large slide does not dominate."""
    rng = np.random.default_rng(seed)
    samples = [np.empty((0, len(SIGMAS), FINE_EXTRACTOR.channel_count), np.float32)]
    for path in caches:
        with open_cache(path, FINE_EXTRACTOR) as cache:
            tissue_mm2 = cache.squares["tissue_mm2"].to_numpy()
            rows = rng.permutation(np.flatnonzero(tissue_mm2 >= _MIN_TISSUE_FRACTION * tissue_mm2.max()))
            samples += [
                batch.appearance for batch in cache.read_batches(rows[: MAX_PATCH_COUNT // len(caches)])
            ]
    return np.concatenate(samples)


def cluster_patches(vectors: np.ndarray, seed: int) -> Patterns:
    """Cluster `vectors`, from `sample_patches`, with k-means. Raise InputError if there are too few."""
    pattern_count = min(PATTERN_COUNT, len(vectors) // MIN_PATCHES_PER_PATTERN)
    if pattern_count < 2:
        raise InputError("There is too little usable tissue to find patterns in.")
    mean = vectors.mean(axis=0)
    gains = _compute_gains(vectors)
    used_columns = np.flatnonzero(gains)
    standardised = ((vectors - mean) * gains).reshape(len(vectors), -1)[:, used_columns]
    variances, axes = np.linalg.eigh(standardised.T @ standardised / len(vectors))
    # Half whitening, so that nuclear density does not dominate.
    axes = axes[:, -_COMPONENT_COUNT:] / (variances[-_COMPONENT_COUNT:].clip(0) + 1e-6) ** 0.25
    clusters = KMeans(pattern_count, n_init=4, random_state=seed).fit(standardised @ axes)
    patch_counts = np.bincount(clusters.labels_, minlength=pattern_count)
    order = np.argsort(-patch_counts, kind="stable")

    # The nearest centre c maximises x . c - |c|^2 / 2, which is linear in the patch vector x.
    centres = clusters.cluster_centers_[order]
    logit_scale = _INVERSE_TEMPERATURE * 2 * len(vectors) / (clusters.inertia_ + 1e-6)
    slopes = np.zeros((gains.size, pattern_count), np.float32)
    slopes[used_columns] = logit_scale * gains.ravel()[used_columns, None] * axes @ centres.T
    intercepts = (-logit_scale * (centres**2).sum(axis=1) / 2 - mean.ravel() @ slopes).astype(np.float32)
    # With no hidden units, both members of the ensemble are this linear model.
    scorer = EnsembleScorer(
        np.tile(slopes, 2), np.tile(intercepts, 2), np.zeros((0, pattern_count), np.float32)
    )

    detector = MahalanobisDetector.fit(vectors, clusters.labels_, np.ones(len(vectors)))
    radius = float(
        (np.quantile(detector.compute_distances(vectors), RADIUS_QUANTILES) * RADIUS_FACTORS).max()
    )
    # The fingerprint keeps a user's name for a pattern from passing to a pattern of another clustering.
    fingerprint = hashlib.sha256(slopes.tobytes()).hexdigest()[:5]
    names = [f"pattern{number:02d}-{fingerprint}" for number in range(1, pattern_count + 1)]
    return Patterns(names, patch_counts[order].tolist(), EnsembleClassifier(scorer, 1.0, detector, radius))


def _compute_gains(vectors: np.ndarray) -> np.ndarray:
    """Return the float32 (scales, channels) factors that standardise and weight `vectors`."""
    is_activation = np.arange(vectors.shape[2]) < ACTIVATION_COUNT
    channel_weights = np.where(is_activation, 1, _NON_ACTIVATION_WEIGHT) * FEATURE_WEIGHTS[0]
    channel_weights[TYPE_FRACTIONS] = _CELL_TYPE_WEIGHT
    weights = np.outer(_SCALE_WEIGHTS, channel_weights)
    return np.asarray(weights / compute_feature_scales(vectors, 0.1), np.float32)
