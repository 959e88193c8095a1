"""Population features of one field's nuclei: their distribution, density and spatial arrangement."""

import numpy as np

from morphoslide.core.compiled import compile_kernel
from morphoslide.nuclei.columns import FEATURES

_COLUMN_INDICES = {name: index for index, name in enumerate(FEATURES)}
_GREY_LEVEL_COLUMNS = [_COLUMN_INDICES["intensity_mean"], _COLUMN_INDICES["background_mean"]]
_SIMILARITY_COLUMNS = [_COLUMN_INDICES[name] for name in ("size", "aspect_ratio", "intensity_mean")]
_QUANTILES = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
_NEIGHBOUR_COUNT = 3
# A field is described as if it also held this many average nuclei, so that two or three cannot dominate.
_PRIOR_NUCLEUS_COUNT = 5


def transform_features(features: np.ndarray) -> np.ndarray:
    """Return `features` with the skewed ones as logarithms, and background contrast instead of rotation."""
    transformed = np.log(features + np.float32(0.01))
    transformed[:, _GREY_LEVEL_COLUMNS] = features[:, _GREY_LEVEL_COLUMNS]
    transformed[:, _COLUMN_INDICES["rotation"]] = (
        features[:, _GREY_LEVEL_COLUMNS[1]] - features[:, _GREY_LEVEL_COLUMNS[0]]
    )
    return transformed


def describe_population(
    features: np.ndarray, standardised: np.ndarray, positions: np.ndarray, tissue_mm2: float
) -> np.ndarray:
    """Return the quantiles and standard deviations of `standardised`, the arrangement, and the density.

    `standardised` is `transform_features(features)` after standardisation, and `positions` are in um.
    """
    count = len(features)
    summary = np.zeros((len(_QUANTILES) + 1) * len(FEATURES))
    if count:
        ordered = np.sort(standardised.T, axis=1)
        ranks = _QUANTILES * (count - 1)
        below = ordered[:, np.floor(ranks).astype(int)]
        above = ordered[:, np.ceil(ranks).astype(int)]
        summary = np.append(below + (above - below) * (ranks % 1), ordered.std(axis=1) - 1)
    arrangement = (
        _describe_arrangement(features, standardised, positions)
        if count > _NEIGHBOUR_COUNT + 1
        else np.zeros(8)
    )
    density = count / tissue_mm2
    shrinkage = count / (count + _PRIOR_NUCLEUS_COUNT)
    return np.concatenate(
        [shrinkage * summary, shrinkage * arrangement, [np.log(density + 100), np.sqrt(density)]]
    )


def _describe_arrangement(
    features: np.ndarray, standardised: np.ndarray, positions: np.ndarray
) -> np.ndarray:
    """Return the alignment and dissimilarity of nearest neighbours, and statistics of their spacing.

    Spacing is in nuclear lengths, and its last statistic is its irregularity.
    """
    neighbours, distances = find_nearest_neighbours(positions)
    angle = features[:, _COLUMN_INDICES["rotation"]]
    elongation = 1 - 1 / features[:, _COLUMN_INDICES["aspect_ratio"]]
    alignment = np.mean(
        np.cos(2 * (angle[:, None] - angle[neighbours])) * elongation[:, None] * elongation[neighbours]
    )
    dissimilarities = [
        np.sqrt(np.mean((column[:, None] - column[neighbours]) ** 2)) - 1
        for column in standardised.T[_SIMILARITY_COLUMNS]
    ]
    spacing = np.log((distances[:, 0] + 0.1) / (features[:, _COLUMN_INDICES["major_axis"]] + 0.1))
    quartiles = np.sort(spacing)[np.rint(np.array([0.25, 0.5, 0.75]) * (len(spacing) - 1)).astype(int)]
    return np.array([alignment, *dissimilarities, *quartiles, np.log(distances[:, -1] + 0.1).std()])


@compile_kernel
def find_nearest_neighbours(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of each point's three nearest neighbours, and their distances, by a sweep in y."""
    order = np.argsort(points[:, 1])
    xs = points[:, 0][order]
    ys = points[:, 1][order]
    neighbours = np.zeros((len(xs), _NEIGHBOUR_COUNT), np.int64)
    squared_distances = np.full((len(xs), _NEIGHBOUR_COUNT), np.inf)
    for rank, index in enumerate(order):
        for direction in (-1, 1):
            other_rank = rank + direction
            while (
                0 <= other_rank < len(xs) and (ys[other_rank] - ys[rank]) ** 2 < squared_distances[index, -1]
            ):
                squared_distance = (xs[other_rank] - xs[rank]) ** 2 + (ys[other_rank] - ys[rank]) ** 2
                if squared_distance < squared_distances[index, -1]:
                    slot = _NEIGHBOUR_COUNT - 1
                    while slot and squared_distance < squared_distances[index, slot - 1]:
                        neighbours[index, slot] = neighbours[index, slot - 1]
                        squared_distances[index, slot] = squared_distances[index, slot - 1]
                        slot -= 1
                    neighbours[index, slot] = order[other_rank]
                    squared_distances[index, slot] = squared_distance
                other_rank += direction
    return neighbours, np.sqrt(squared_distances)
