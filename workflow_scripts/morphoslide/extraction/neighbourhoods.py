"""The `fine` features of a patch: its statistics, and their means over increasingly wide neighbourhoods.

Means are weighted by tissue, so glass does not dilute them. Glass also distorts the statistics of the tissue
beside it, so those get a low weight, and are mostly replaced by the ones further in. Nuclei keep their full
weight.
"""

from collections.abc import Iterator

import numpy as np

from morphoslide.core.compiled import compile_kernel, compile_vector_kernel
from morphoslide.core.numerics import compute_softmax
from morphoslide.extraction.patch_statistics import (
    RATIO_ROBUSTNESS_WEIGHTS,
    RATIOS,
    ROBUSTNESS_WEIGHTS,
    STATISTIC_COUNT,
    PatchStatistics,
    compute_patch_keys,
)
from morphoslide.extraction.population import transform_features
from morphoslide.extraction.tissue_network import ACTIVATION_COUNT, dequantise_outputs
from morphoslide.nuclei.columns import CELL_TYPES, FEATURES

# The typical mean and standard deviation of each nuclear feature, after `transform_features`.
_SHAPE_FEATURES = {
    "size": (3.4, 0.7),
    "aspect_ratio": (0.45, 0.3),
    "major_axis": (2.1, 0.4),
    "minor_axis": (1.6, 0.4),
    "bending_energy": (-1.6, 0.7),
    "curvature_std": (-1.5, 0.5),
    "curvature_max": (0.0, 0.5),
}
_INTENSITY_FEATURES = {
    "rotation": (42, 24),
    "intensity_mean": (90, 35),
    "intensity_std": (2.8, 0.4),
    "background_mean": (130, 35),
    "background_std": (3.2, 0.4),
    "gradient_mean": (3.1, 0.4),
    "gradient_std": (2.7, 0.4),
}
_STANDARDISATION = _SHAPE_FEATURES | _INTENSITY_FEATURES
_MOMENT_COUNT = 1 + 2 * len(_STANDARDISATION) + len(CELL_TYPES)
# The columns of each cell type's fraction of the nuclei. `_TYPE_SCALE` multiplies these fractions, so that
# they vary as much as the other columns.
TYPE_FRACTIONS = STATISTIC_COUNT + np.arange(_MOMENT_COUNT - len(CELL_TYPES), _MOMENT_COUNT)
_TYPE_SCALE = 3
NUCLEI_SUM_COUNT = _MOMENT_COUNT + 3
COLUMN_COUNT = STATISTIC_COUNT + _MOMENT_COUNT + 1 + len(RATIOS)
# The neighbourhoods' Gaussian sigmas in patches: the patch alone, 20, 60 and 160 um. Each is one "scale" of a
# patch's feature vector.
SIGMAS = (0, 1, 3, 8)
# Each feature's weight in a classifier, as (scales, channels). Wide neighbourhoods and stain intensity get
# less, since they identify patients too easily. Cell types get more: they were learned from many patients,
# and so generalise best to new ones.
_NUCLEAR_WEIGHTS = [0.5 if name in _INTENSITY_FEATURES else 1 for name in _STANDARDISATION]
FEATURE_WEIGHTS = np.outer(
    [1, 1, 0.5, 0.3],
    np.r_[
        ROBUSTNESS_WEIGHTS,
        1,
        _NUCLEAR_WEIGHTS,
        _NUCLEAR_WEIGHTS,
        [2] * len(CELL_TYPES),
        1,
        RATIO_ROBUSTNESS_WEIGHTS,
    ],
)
# Each channel's weight in novelty detection. Activations get 0.5, since some are zero except on one kind of
# cell. Nuclear features get 0, since they differ more between a study's patients than between organs.
NOVELTY_FEATURE_WEIGHTS = np.repeat(
    [0.5, 1, 0, 1], [ACTIVATION_COUNT, STATISTIC_COUNT - ACTIVATION_COUNT, _MOMENT_COUNT + 1, len(RATIOS)]
)
# Patches further than this from a patch, in rows or columns, do not change its features.
CONTEXT_RADIUS = 28

_NEAR_OFFSETS = np.array([(y, x) for y in range(-2, 3) for x in range(-2, 3) if abs(y * x) < 4])
_NEAR_WEIGHTS = np.exp(-(_NEAR_OFFSETS**2).sum(axis=1) / (2 * SIGMAS[1] ** 2)).astype(np.float32)
_NUCLEI_END = STATISTIC_COUNT + _MOMENT_COUNT + 1
_NUCLEI_COLUMNS = slice(STATISTIC_COUNT, _NUCLEI_END)
_IS_CENTRE = ~_NEAR_OFFSETS.any(axis=1)
# The weight of a patch that lies wholly near glass. It is not 0, since a thin strip has no other patches.
_MIN_EDGE_WEIGHT = np.float32(0.02)
_STRIDES = (2, 4)  # the two wide means are taken on grids this much coarser, then interpolated
ROW_ALIGNMENT = max(_STRIDES)  # moving patches by a multiple of this changes no description
BAND_ROWS = 128  # the side, in patches, of a tile that is described at once
_TILE_SIDE = BAND_ROWS + 2 * CONTEXT_RADIUS
_BATCH_SIZE = 1024
_LOGARITHMS = 2 * np.log(np.arange(256, dtype=np.float32) + 2)


def sum_nuclei(
    patches: PatchStatistics,
    patch_px: int,
    centroids: np.ndarray,
    features: np.ndarray,
    embeddings: np.ndarray,
) -> np.ndarray:
    """Return float32 (patches, `NUCLEI_SUM_COUNT`): the sums of `_add_nuclei`, by the patch of each centroid.

    `centroids` are (x, y) in the view's pixels, and `embeddings` are from the tissue network. The results for
    several batches of nuclei can be added.
    """
    column, row = (centroids // patch_px).astype(np.int64).T
    patch_keys = compute_patch_keys(patches.rows, patches.columns)
    nucleus_keys = compute_patch_keys(row, column)
    patch_indices = np.searchsorted(patch_keys, nucleus_keys)
    is_in_patch = np.append(patch_keys, -1)[patch_indices] == nucleus_keys
    mean, standard_deviation = np.array(list(_STANDARDISATION.values()), np.float32).T
    standardised = (
        transform_features(features)[:, [FEATURES.index(name) for name in _STANDARDISATION]] - mean
    ) / standard_deviation
    angle = 2 * features[:, FEATURES.index("rotation")]
    aspect = features[:, FEATURES.index("aspect_ratio")]
    sums = np.zeros((len(patch_keys), NUCLEI_SUM_COUNT), np.float32)
    types = _TYPE_SCALE * compute_softmax(dequantise_outputs(embeddings[:, : len(CELL_TYPES)]))
    _add_nuclei(
        sums,
        np.where(is_in_patch, patch_indices, -1),
        standardised,
        types,
        1 - 1 / aspect,
        np.cos(angle),
        np.sin(angle),
    )
    return sums


def describe_neighbourhoods(
    patches: PatchStatistics,
    nuclei: np.ndarray,
    indices: np.ndarray | None = None,
    near_glass: np.ndarray | None = None,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield batches of patch indices, with their float32 features (batch, len(`SIGMAS`), `COLUMN_COUNT`).

    `nuclei` is from `sum_nuclei`. `indices` selects the patches to describe, by default all. Each is yielded
    as often as it is listed, in no specified order. `near_glass` is the fraction of each patch's tissue that
    lies near glass, by default 0.
    """
    near_glass = np.zeros_like(patches.tissue) if near_glass is None else near_glass
    indices = np.arange(len(patches.rows)) if indices is None else np.asarray(indices)
    tile_keys = compute_patch_keys(patches.rows[indices] // BAND_ROWS, patches.columns[indices] // BAND_ROWS)
    order = np.argsort(tile_keys, kind="stable")
    for tile_indices in np.split(indices[order], np.flatnonzero(np.diff(tile_keys[order])) + 1):
        if len(tile_indices):
            yield from _describe_tile(patches, nuclei, near_glass, tile_indices)


def _describe_tile(
    patches: PatchStatistics, nuclei: np.ndarray, near_glass: np.ndarray, indices: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the batches of `describe_neighbourhoods` for `indices`, which all lie in one tile."""
    top = patches.rows[indices[0]] // BAND_ROWS * BAND_ROWS - CONTEXT_RADIUS
    left = patches.columns[indices[0]] // BAND_ROWS * BAND_ROWS - CONTEXT_RADIUS
    context = np.arange(*np.searchsorted(patches.rows, [top, top + _TILE_SIDE]))
    context = context[(patches.columns[context] >= left) & (patches.columns[context] < left + _TILE_SIDE)]
    ys = patches.rows[context] - top
    xs = patches.columns[context] - left
    weighted = _compute_weighted_features(patches.values, nuclei, patches.tissue, near_glass, context, RATIOS)
    index_map = np.full((_TILE_SIDE, _TILE_SIDE), -1)
    index_map[ys, xs] = np.arange(len(context))
    wide_sums = [
        _CoarseGaussianSums(weighted, ys, xs, sigma, stride)
        for sigma, stride in zip(SIGMAS[2:], _STRIDES, strict=True)
    ]
    nuclei_range = (_NUCLEI_COLUMNS.start, _NUCLEI_COLUMNS.stop)
    for batch in np.split(indices, range(_BATCH_SIZE, len(indices), _BATCH_SIZE)):
        y = patches.rows[batch, None] - top
        x = patches.columns[batch, None] - left
        vectors = np.empty((len(batch), len(SIGMAS), COLUMN_COUNT), np.float32)
        taps = index_map[y + _NEAR_OFFSETS[:, 0], x + _NEAR_OFFSETS[:, 1]]
        # Beside glass, a patch's statistics are blended with its neighbours'. A tap of -1 is skipped.
        edge_weights = np.where(_IS_CENTRE, np.float32(1), near_glass[batch, None] * _NEAR_WEIGHTS)
        edge_taps = np.where(edge_weights > 0, taps, -1)
        _write_weighted_means(weighted, edge_taps, edge_weights, vectors, 0, *nuclei_range)
        centres = weighted[index_map[y, x][:, 0]]
        vectors[:, 0, _NUCLEI_COLUMNS] = centres[:, _NUCLEI_COLUMNS] / centres[:, -1:]
        near_weights = np.tile(_NEAR_WEIGHTS, (len(batch), 1))
        _write_weighted_means(weighted, taps, near_weights, vectors, 1, *nuclei_range)
        for scale, coarse in enumerate(wide_sums, 2):
            _write_weighted_means(coarse.sums, *coarse.get_bilinear_taps(y, x), vectors, scale, *nuclei_range)
        yield batch, vectors


class _CoarseGaussianSums:
    """Gaussian sums on a grid `stride` times as coarse, which spans the given patches and one more step."""

    def __init__(
        self, features: np.ndarray, ys: np.ndarray, xs: np.ndarray, sigma: float, stride: int
    ) -> None:
        self._stride = stride
        self._top = ys.min() // stride - 1
        self._left = xs.min() // stride - 1
        ys = ys // stride - self._top
        xs = xs // stride - self._left
        height = ys.max() + 2
        self._width = xs.max() + 2
        binned = _sum_by_bin(features, ys * self._width + xs, height * self._width)
        vertical, horizontal = (
            self._build_gaussian_matrix(size, sigma / stride) for size in (height, self._width)
        )
        sums = horizontal @ (vertical @ binned.reshape(height, -1)).reshape(height, self._width, -1)
        self.sums = sums.reshape(len(binned), -1)

    @staticmethod
    def _build_gaussian_matrix(size: int, sigma: float) -> np.ndarray:
        distances = np.abs(np.arange(size) - np.arange(size)[:, None]) / sigma
        return np.where(distances <= 2.7, np.exp(-(distances**2) / 2), 0).astype(np.float32)

    def get_bilinear_taps(self, y: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the four rows of `sums` around each patch at (`y`, `x`), and their bilinear weights."""
        y = (y + 0.5) / self._stride - 0.5 - self._top
        x = (x + 0.5) / self._stride - 0.5 - self._left
        rows = y.astype(np.int64) + (0, 0, 1, 1)
        columns = x.astype(np.int64) + (0, 1, 0, 1)
        weights = (1 - np.abs(rows - y)) * (1 - np.abs(columns - x))
        return rows * self._width + columns, weights.astype(np.float32)


@compile_kernel
def _add_nuclei(
    sums: np.ndarray,
    patch_indices: np.ndarray,
    standardised: np.ndarray,
    types: np.ndarray,
    elongations: np.ndarray,
    cosines: np.ndarray,
    sines: np.ndarray,
) -> None:
    """Add each nucleus to the row of `sums` at its entry of `patch_indices`, unless that is -1.

    It adds 1; z and z^2 - 1, with z its `standardised` features clipped to 4, so that typical nuclei add
    nothing on average; its `types`; and e cos, e sin and e^2, with e its elongation.
    """
    feature_count = standardised.shape[1]
    moment_count = sums.shape[1] - 3
    for index, patch_index in enumerate(patch_indices):
        if patch_index >= 0:
            row = sums[patch_index]
            elongation = elongations[index]
            row[0] += 1
            for column in range(feature_count):
                value = min(max(standardised[index, column], np.float32(-4)), np.float32(4))
                row[1 + column] += value
                row[1 + feature_count + column] += value * value - np.float32(1)
            for column in range(types.shape[1]):
                row[1 + 2 * feature_count + column] += types[index, column]
            row[moment_count] += elongation * cosines[index]
            row[moment_count + 1] += elongation * sines[index]
            row[moment_count + 2] += elongation * elongation


@compile_vector_kernel
def _compute_weighted_features(
    values: np.ndarray,
    nuclei: np.ndarray,
    tissue: np.ndarray,
    near_glass: np.ndarray,
    patch_indices: np.ndarray,
    ratio_pairs: np.ndarray,
) -> np.ndarray:
    """Return the features of the patches at `patch_indices`, each multiplied by the patch's `tissue`.

    The columns are the statistics / 32; the root of nuclear density; the nuclei's moments over their
    count + 1; the mean alignment of their pairs, shrunk likewise; the log ratios of `ratio_pairs`; and 1
    twice. The statistics, the ratios and the first 1 are also weighted by 1 - `near_glass`.
    """
    statistic_count = values.shape[1]
    moment_count = nuclei.shape[1] - 3
    ratios_start = statistic_count + moment_count + 1
    channel_count = ratios_start + len(ratio_pairs)
    features = np.empty((len(patch_indices), channel_count + 2), np.float32)
    for index, patch_index in enumerate(patch_indices):
        row = features[index]
        statistics = values[patch_index]
        sums = nuclei[patch_index]
        weight = tissue[patch_index]
        interior_weight = weight * max(np.float32(1) - near_glass[patch_index], _MIN_EDGE_WEIGHT)
        for column in range(statistic_count):
            row[column] = np.float32(statistics[column]) * (interior_weight / np.float32(32))
        moments = row[statistic_count:]
        moments[0] = weight * np.sqrt(sums[0] / max(weight, 0.25))
        nucleus_weight = weight / (sums[0] + np.float32(1))
        for column in range(1, moment_count):
            moments[column] = sums[column] * nucleus_weight
        alignment = sums[moment_count] ** 2 + sums[moment_count + 1] ** 2 - sums[moment_count + 2]
        moments[moment_count] = weight * alignment / (sums[0] * (sums[0] - 1) + 2)
        ratios = row[ratios_start:]
        for pair in range(len(ratio_pairs)):
            ratios[pair] = interior_weight * (
                _LOGARITHMS[statistics[ratio_pairs[pair, 0]]] - _LOGARITHMS[statistics[ratio_pairs[pair, 1]]]
            )
        row[channel_count] = interior_weight
        row[channel_count + 1] = weight
    return features


@compile_vector_kernel
def _sum_by_bin(rows: np.ndarray, bins: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the sum of the `rows` in each bin, as `np.add.at(zeros, bins, rows)` does."""
    sums = np.zeros((bin_count, rows.shape[1]), np.float32)
    for index in range(len(rows)):
        total = sums[bins[index]]
        row = rows[index]
        for column in range(len(row)):
            total[column] += row[column]
    return sums


@compile_vector_kernel
def _write_weighted_means(
    sums: np.ndarray,
    taps: np.ndarray,
    weights: np.ndarray,
    vectors: np.ndarray,
    scale: int,
    nuclei_start: int,
    nuclei_stop: int,
) -> None:
    """Set vectors[i, scale] = t[:-2] / t[-2], where t = weights[i] @ sums[taps[i]]. A tap of -1 is skipped.

    The columns from `nuclei_start` to `nuclei_stop` are divided by t[-1] instead.
    """
    channel_count = vectors.shape[2]
    total = np.empty(channel_count + 2, np.float32)
    for index in range(len(taps)):
        total[:] = 0
        for tap in range(taps.shape[1]):
            if taps[index, tap] >= 0:
                row = sums[taps[index, tap]]
                weight = weights[index, tap]
                for column in range(len(total)):
                    total[column] += weight * row[column]
        means = vectors[index, scale]
        reciprocal = np.float32(1) / total[channel_count]
        for column in range(channel_count):
            means[column] = total[column] * reciprocal
        reciprocal = np.float32(1) / total[channel_count + 1]
        # Unsigned indices need no check for wraparound, so the loop vectorises.
        for nuclei_column in range(np.uint64(nuclei_start), np.uint64(nuclei_stop)):
            means[nuclei_column] = total[nuclei_column] * reciprocal
