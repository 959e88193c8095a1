"""Exact sparse coding, min |x - zD|^2 + lambda |z|.

The residual r = x - zD is the point nearest to x in the polytope |d_k . r| <= lambda / 2, and |z_k| are that
projection's multipliers. Goldfarb and Idnani's dual active-set method finds it in a few dozen steps.
"""

from dataclasses import dataclass

import numpy as np

from morphoslide.core.compiled import compile_vector_kernel

# The low bits of a float's bit pattern hold the atom's index, so that one integer maximum finds both.
_INDEX_BITS = 12
MAX_ATOM_COUNT = 2**_INDEX_BITS
_TOLERANCE = 1e-4  # of a constraint, relative to its bound
_DIMENSION_COUNT = 16  # fixed, so that the loops over dimensions unroll


@dataclass(frozen=True)
class SparseCodes:
    """Row i has values[i, j] at atom indices[i, j]. Unused slots have the value 0."""

    indices: np.ndarray
    values: np.ndarray

    def to_dense(self, atom_count: int) -> np.ndarray:
        codes = np.zeros((len(self.values), atom_count), np.float32)
        rows, slots = np.nonzero(self.values)
        codes[rows, self.indices[rows, slots]] = self.values[rows, slots]
        return codes


def solve_lasso(descriptors: np.ndarray, atoms: np.ndarray, sparsity: float) -> SparseCodes:
    """Return the sparse code of each row of `descriptors`. `atoms` are rows, and `sparsity` is lambda."""
    if len(atoms) > MAX_ATOM_COUNT:
        raise ValueError(f"`atoms` has {len(atoms)} rows, but at most {MAX_ATOM_COUNT} are supported.")
    if atoms.shape[1] > _DIMENSION_COUNT:
        return _solve_with_spams(descriptors, atoms, sparsity)
    padding = ((0, 0), (0, _DIMENSION_COUNT - atoms.shape[1]))
    rows = np.ascontiguousarray(np.pad(descriptors, padding), np.float32)
    padded_atoms = np.ascontiguousarray(np.pad(atoms, padding), np.float32)
    # As int16, 1,024 atoms fit in the L1 cache. Only the search for violated constraints uses this copy.
    quantisation_scale = max(float(np.abs(atoms).max()), 1e-30) / np.iinfo(np.int16).max
    quantised_atoms = np.rint(padded_atoms.T / quantisation_scale).astype(np.int16, order="C")
    return SparseCodes(
        *_solve_active_set(
            rows, padded_atoms.astype(np.float64), quantised_atoms, quantisation_scale, sparsity / 2
        )
    )


def _solve_with_spams(descriptors: np.ndarray, atoms: np.ndarray, sparsity: float) -> SparseCodes:
    """Solve with SPAMS's homotopy method, which is faster at as many dimensions as SIFT has."""
    import spams

    signals = np.asfortranarray(descriptors.T, np.float64)
    dictionary = np.asfortranarray(atoms.T, np.float64)
    codes = spams.lasso(signals, D=dictionary, lambda1=sparsity / 2, numThreads=1)
    counts = np.diff(codes.indptr)
    is_used = np.arange(counts.max(initial=0)) < counts[:, None]
    indices = np.zeros(is_used.shape, np.int32)
    values = np.zeros(is_used.shape, np.float32)
    indices[is_used] = codes.indices
    values[is_used] = codes.data
    return SparseCodes(indices, values)


def compute_lasso_objective(
    descriptors: np.ndarray, atoms: np.ndarray, codes: SparseCodes, sparsity: float
) -> np.ndarray:
    residuals = descriptors - codes.to_dense(len(atoms)) @ atoms
    return np.einsum("ij,ij->i", residuals, residuals) + sparsity * np.abs(codes.values).sum(axis=1)


@compile_vector_kernel
def _find_most_violated(quantised_atoms: np.ndarray, residual: np.ndarray, bound: float) -> int:
    """Return argmax_k |d_k . r|, or -1 if none exceeds `bound`. `quantised_atoms` is D transposed."""
    best = np.int32(-1)
    limit = np.float32(bound * (1 + _TOLERANCE))
    for atom in range(quantised_atoms.shape[1]):
        product = np.float32(0)
        for i in range(_DIMENSION_COUNT):
            product += np.float32(quantised_atoms[i, atom]) * residual[i]
        bit_pattern = np.float32(abs(product) - limit).view(np.int32)
        best = max(best, np.int32(bit_pattern & -MAX_ATOM_COUNT | atom))
    return -1 if best < 0 else best & (MAX_ATOM_COUNT - 1)


@compile_vector_kernel
def _solve_active_set(
    rows: np.ndarray, atoms: np.ndarray, quantised_atoms: np.ndarray, quantisation_scale: float, bound: float
) -> tuple[np.ndarray, np.ndarray]:
    """Add the most violated constraint to the active set, dropping any whose multiplier reaches zero.

    Return the indices and values of `SparseCodes`. `quantised_atoms` is `atoms.T / quantisation_scale`.
    """
    n = _DIMENSION_COUNT
    indices = np.zeros((len(rows), n), np.int32)
    values = np.zeros((len(rows), n), np.float32)
    active = np.empty(n + 1, np.int64)
    signs = np.empty(n + 1)
    codes = np.empty(n + 1)
    # The pseudo-inverse of the active atoms. Adding or dropping an atom is a rank-one update.
    pseudo_inverse = np.empty((n + 1, n))
    coefficients = np.empty(n + 1)
    orthogonal_part = np.empty(n)
    residual = np.empty(n)
    residual_float32 = np.empty(n, np.float32)
    dropped_row = np.empty(n)
    for row in range(len(rows)):
        for i in range(n):
            residual_float32[i] = residual[i] = rows[row, i]
        active_count = 0
        for _ in range(50 * n):
            entering = _find_most_violated(quantised_atoms, residual_float32, bound / quantisation_scale)
            if entering < 0:
                break
            product = 0.0
            for i in range(n):
                product += atoms[entering, i] * residual[i]
            sign = np.sign(product)
            violation = abs(product) - bound
            code = 0.0
            if violation <= bound * _TOLERANCE / 2:
                break
            # Decompose the entering atom into coefficients . active atoms + orthogonal_part.
            for j in range(active_count):
                coefficient = 0.0
                for i in range(n):
                    coefficient += pseudo_inverse[j, i] * atoms[entering, i]
                coefficients[j] = coefficient
            for i in range(n):
                orthogonal_part[i] = atoms[entering, i]
            for j in range(active_count):
                coefficient = coefficients[j]
                atom = np.uint64(active[j])
                for i in range(n):
                    orthogonal_part[i] -= coefficient * atoms[atom, i]
            while True:
                squared_norm = 0.0
                for i in range(n):
                    squared_norm += orthogonal_part[i] * orthogonal_part[i]
                step = violation / squared_norm if squared_norm > 1e-12 and active_count < n else np.inf
                leaving = -1
                for j in range(active_count):
                    rate = sign * signs[j] * coefficients[j]
                    if rate > 0 and abs(codes[j]) < step * rate:
                        step = abs(codes[j]) / rate
                        leaving = j
                if step == np.inf:
                    break
                for i in range(n):
                    residual[i] -= sign * step * orthogonal_part[i]
                for j in range(active_count):
                    codes[j] -= sign * step * coefficients[j]
                code += sign * step
                violation -= step * squared_norm
                if leaving < 0:
                    for j in range(active_count):
                        coefficient = coefficients[j] / squared_norm
                        for i in range(n):
                            pseudo_inverse[j, i] -= coefficient * orthogonal_part[i]
                    for i in range(n):
                        pseudo_inverse[active_count, i] = orthogonal_part[i] / squared_norm
                    active[active_count] = entering
                    signs[active_count] = sign
                    codes[active_count] = code
                    active_count += 1
                    break
                active_count -= 1
                squared_norm = 0.0
                dropped_coefficient = coefficients[leaving]
                for i in range(n):
                    dropped_row[i] = pseudo_inverse[leaving, i]
                    pseudo_inverse[leaving, i] = pseudo_inverse[active_count, i]
                    squared_norm += dropped_row[i] * dropped_row[i]
                active[leaving] = active[active_count]
                signs[leaving] = signs[active_count]
                codes[leaving] = codes[active_count]
                coefficients[leaving] = coefficients[active_count]
                for j in range(active_count):
                    overlap = 0.0
                    for i in range(n):
                        overlap += pseudo_inverse[j, i] * dropped_row[i]
                    overlap /= squared_norm
                    coefficients[j] -= overlap * dropped_coefficient
                    for i in range(n):
                        pseudo_inverse[j, i] -= overlap * dropped_row[i]
                for i in range(n):
                    orthogonal_part[i] += dropped_coefficient / squared_norm * dropped_row[i]
            for i in range(n):
                residual_float32[i] = residual[i]
        for j in range(active_count):
            indices[row, j] = active[j]
            values[row, j] = codes[j]
    return indices, values
