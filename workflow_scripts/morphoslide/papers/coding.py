"""Learn dictionaries reproducibly, and pool the codes of a batch of fields. Atoms are rows."""

import numpy as np

from morphoslide.core.compiled import compile_kernel
from morphoslide.papers.lasso import SparseCodes

_BATCH_SIZE = 256
_MAX_BATCH_COUNT = 200
_KMEANS_ROWS_PER_ATOM = 60


def learn_sparse_dictionary(descriptors: np.ndarray, size: int, sparsity: float, seed: int) -> np.ndarray:
    """Learn `size` atoms of norm at most 1 that minimise |x - zD|^2 + sparsity |z|, with SPAMS."""
    import spams

    # SPAMS has no seed. Its result depends only on the row order, the initial atoms and the batch size.
    rng = np.random.default_rng(seed)
    rows = descriptors[rng.permutation(len(descriptors))[: _BATCH_SIZE * _MAX_BATCH_COUNT]].astype(np.float64)
    initial_atoms = rows[np.arange(size) % len(rows)] + rng.normal(0, 1e-3, (size, rows.shape[1]))
    initial_atoms /= np.linalg.norm(initial_atoms, axis=1, keepdims=True)
    batch_count = min(_MAX_BATCH_COUNT, max(10, 3 * len(rows) // _BATCH_SIZE))
    dictionary = spams.trainDL(
        np.asfortranarray(rows.T),
        D=np.asfortranarray(initial_atoms.T),
        K=size,
        lambda1=sparsity / 2,  # SPAMS halves the squared error
        iter=batch_count,
        batchsize=_BATCH_SIZE,
        numThreads=1,
        verbose=False,
    )
    return np.ascontiguousarray(dictionary.T, np.float32)


def learn_centres(descriptors: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Return `size` k-means centres of a random sample of `descriptors`."""
    from sklearn.cluster import KMeans

    sample_rows = np.random.default_rng(seed).permutation(len(descriptors))[: _KMEANS_ROWS_PER_ATOM * size]
    kmeans = KMeans(size, init="random", n_init=1, max_iter=30, random_state=seed)
    return np.asarray(kmeans.fit(descriptors[sample_rows]).cluster_centers_, np.float32)


PYRAMID_BIN_COUNT = 1 + 4 + 16
# The weight of each histogram bin, from the whole field to the finest level. The vector then sums to 1.
_LEVEL_WEIGHTS = np.repeat(np.array([1 / 4, 1 / 4, 1 / 2], np.float32), [1, 4, 16])[:, None]
_QUANTISATION_BATCH_SIZE = 2048


def quantise_descriptors(descriptors: np.ndarray, centres: np.ndarray) -> SparseCodes:
    """Encode each of `descriptors` as a one-hot code for the nearest of `centres`."""
    half_squared_norms = np.einsum("ij,ij->i", centres, centres) / 2
    nearest = np.empty((len(descriptors), 1), np.int32)
    for start in range(0, len(descriptors), _QUANTISATION_BATCH_SIZE):
        rows = slice(start, start + _QUANTISATION_BATCH_SIZE)
        nearest[rows, 0] = (descriptors[rows] @ centres.T - half_squared_norms).argmax(axis=1)
    return SparseCodes(nearest, np.ones(nearest.shape, np.float32))


def pool_pyramid(
    codes: SparseCodes, positions: np.ndarray, offsets: np.ndarray, atom_count: int, pooling: str
) -> np.ndarray:
    """Pool `codes` over each field's 1 x 1, 2 x 2 and 4 x 4 spatial bins, and concatenate the bins.

    `positions` are (x, y) as fractions of the field, and `offsets` delimit each field's rows. `pooling`
    "max", "abs" and "sqrt" pool |z| and give a unit vector; "histogram" gives one that sums to 1. A field
    without descriptors gives zeros.
    """
    column, row = np.clip(positions * 4, 0, 3).astype(np.int64).T
    bins = np.column_stack([np.zeros_like(row), 1 + row // 2 * 2 + column // 2, 5 + row * 4 + column])
    values = codes.values**2 if pooling == "sqrt" else np.abs(codes.values)
    pooled, counts = _pool_codes(codes.indices, values, bins, offsets, atom_count, pooling == "max")
    counts = np.maximum(counts, 1)[..., None]
    if pooling == "histogram":
        return (pooled * _LEVEL_WEIGHTS / counts[:, :1]).reshape(len(pooled), -1)
    if pooling != "max":
        pooled = np.sqrt(pooled / counts) if pooling == "sqrt" else pooled / counts
    vectors = pooled.reshape(len(pooled), -1)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def split_by_sign(codes: SparseCodes, atom_count: int) -> SparseCodes:
    """Return non-negative codes over 2 * `atom_count` atoms: the dictionary, then its negative."""
    return SparseCodes(codes.indices + np.int32(atom_count) * (codes.values < 0), np.abs(codes.values))


def average_codes(codes: SparseCodes, offsets: np.ndarray, atom_count: int) -> np.ndarray:
    single_bin = np.zeros((len(codes.values), 1), np.int64)
    sums, counts = _pool_codes(codes.indices, codes.values, single_bin, offsets, atom_count, False)
    return sums[:, 0] / np.maximum(counts[:, :1], 1)


@compile_kernel
def _pool_codes(
    indices: np.ndarray,
    values: np.ndarray,
    bins: np.ndarray,
    offsets: np.ndarray,
    atom_count: int,
    use_maximum: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum or maximum of `values` for each field, bin and atom, and each bin's descriptor count."""
    field_count = len(offsets) - 1
    bin_count = PYRAMID_BIN_COUNT if bins.shape[1] > 1 else 1
    pooled = np.zeros((field_count, bin_count, atom_count), np.float32)
    counts = np.zeros((field_count, bin_count), np.float32)
    for field in range(field_count):
        for row in range(offsets[field], offsets[field + 1]):
            for level in range(bins.shape[1]):
                bin_index = bins[row, level]
                counts[field, bin_index] += 1
                for slot in range(indices.shape[1]):
                    atom = indices[row, slot]
                    value = values[row, slot]
                    previous = pooled[field, bin_index, atom]
                    pooled[field, bin_index, atom] = max(previous, value) if use_maximum else previous + value
    return pooled, counts
