"""Compute the feature vectors from which nuclei are classified."""

from itertools import chain

import cv2
import h5py
import numpy as np

from morphoslide.core.bundled import CELL_TYPE_WEIGHTS
from morphoslide.core.networks import Weights
from morphoslide.core.numerics import compute_softmax
from morphoslide.extraction.nuclei_cache import (
    read_embeddings,
    read_feature,
    read_features,
    read_points,
    read_view,
)
from morphoslide.extraction.tissue_network import dequantise_outputs
from morphoslide.nuclei.columns import CELL_TYPES, FEATURES

BASE_TYPE_COUNT = len(CELL_TYPES)
_BATCH_SIZE = 100_000
# Neighbourhood means are Gaussian-weighted, and computed on a grid.
_GRID_STEP_UM = 16
_NEIGHBOURHOOD_SIGMAS_UM = (16, 48)
_MORPHOMETRY_COLUMNS = [FEATURES.index(name) for name in FEATURES if name != "rotation"]
# The network's resolution is too low to measure a nucleus, so shape features are added, clipped to these
# ranges. Staining features are used only relative to the neighbourhood mean.
_SHAPE_RANGES = {"size": (8, 150), "aspect_ratio": (1, 4), "voronoi_size": (15, 3000)}
_STAINING_FEATURES = [
    f"{quantity}_{statistic}"
    for quantity in ("intensity", "background", "gradient")
    for statistic in ("mean", "std")
]


class NucleusDescriber:
    """Computes features of the nuclei in the open cache `file`, and of their contrast with their neighbours.

    The base classifier is the bundled linear model of the base features. `base_weights` is a stored model's
    copy of its weights, and defaults to the package's. `batches` has row slices that cover all nuclei.
    """

    def __init__(self, file: h5py.File, base_weights: Weights | None = None) -> None:
        weights_text = (base_weights or Weights.from_path(CELL_TYPE_WEIGHTS)).content
        self._base_weights = np.loadtxt(weights_text.splitlines(), np.float32)
        self._file = file
        centroids = read_points(file, slice(None))
        batch_starts = range(0, max(1, len(centroids)), _BATCH_SIZE)
        self.batches = [slice(start, start + _BATCH_SIZE) for start in batch_starts]

        logits = np.concatenate(
            [dequantise_outputs(read_embeddings(file, batch)[:, :BASE_TYPE_COUNT]) for batch in self.batches]
        )
        centred_logits = logits - logits.mean(axis=1, keepdims=True)
        shape_columns = [self._read_log_feature(name, *limits) for name, limits in _SHAPE_RANGES.items()]
        nucleus_columns = [*compute_softmax(logits).T, *shape_columns]
        self._base_columns = [*centred_logits.T, *nucleus_columns]

        grid = _NeighbourhoodGrid(centroids, read_view(file).area.mpp)
        neighbour_counts = grid.sum_neighbours(None)
        self._base_columns += map(np.log, neighbour_counts)
        staining_columns = (self._read_log_feature(name, 1, 255) for name in _STAINING_FEATURES)
        for column in chain(nucleus_columns, staining_columns):
            for total, count in zip(grid.sum_neighbours(column), neighbour_counts, strict=True):
                self._base_columns.append((column - total / count).astype(np.float16))

    def _read_log_feature(self, name: str, minimum: float, maximum: float) -> np.ndarray:
        return np.asarray(np.log(read_feature(self._file, name).clip(minimum, maximum)))

    def compute_base_features(self, rows: slice) -> np.ndarray:
        """Return the base classifier's input for `rows`, as float32 (nuclei, features).

        The columns are the network's logits and probabilities, log shape features, log neighbour counts,
        differences from the neighbourhood means, and a constant 1.
        """
        columns = [column[rows] for column in self._base_columns]
        return np.array([*columns, np.ones_like(columns[0])], np.float32).T

    def compute_base_logits(self, rows: slice) -> np.ndarray:
        return np.asarray(self.compute_base_features(rows) @ self._base_weights)

    def describe_nuclei(self, rows: slice) -> np.ndarray:
        """Return a `CellTypeClassifier`'s input for `rows`.

        The columns are the base logits, the network's embedding, log morphometry, and the base features.
        """
        embeddings = dequantise_outputs(read_embeddings(self._file, rows))
        embeddings[:, :BASE_TYPE_COUNT] = self.compute_base_logits(rows)
        morphometry = read_features(self._file, rows)[:, _MORPHOMETRY_COLUMNS]
        log_morphometry = np.log(morphometry + np.float32(0.01))
        return np.column_stack([embeddings, log_morphometry, self.compute_base_features(rows)])


class _NeighbourhoodGrid:
    """Bins nuclei into grid squares. `centroids` are rows of (x, y), in pixels of `mpp` microns."""

    def __init__(self, centroids: np.ndarray, mpp: float) -> None:
        coordinates = (centroids * (mpp / _GRID_STEP_UM)).astype(np.intp)
        origin = coordinates.min(axis=0) if len(coordinates) else 0
        x, y = (coordinates - origin).T
        self._height = y.max(initial=0) + 1
        self._width = x.max(initial=0) + 1
        self._square_indices = y * self._width + x

    def sum_neighbours(self, values: np.ndarray | None) -> list[np.ndarray]:
        """Return each sigma's Gaussian-weighted sum of `values` around each nucleus; a count if None."""
        square_sums = np.bincount(self._square_indices, values, self._height * self._width)
        grid = square_sums.reshape(self._height, self._width).astype(np.float32)
        sums = []
        for sigma_um in _NEIGHBOURHOOD_SIGMAS_UM:
            smoothed = cv2.GaussianBlur(grid, (0, 0), sigma_um / _GRID_STEP_UM, borderType=cv2.BORDER_REFLECT)
            sums.append(smoothed.take(self._square_indices))
        return sums
