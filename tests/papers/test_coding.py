import numpy as np
import pytest
import spams
from sklearn.metrics import pairwise_distances_argmin

from morphoslide.papers.coding import (
    average_codes,
    learn_centres,
    learn_sparse_dictionary,
    pool_pyramid,
    quantise_descriptors,
    split_by_sign,
)
from morphoslide.papers.lasso import SparseCodes, compute_lasso_objective, solve_lasso


def make_lasso_problem(dimensions, size, seed=0):
    rng = np.random.default_rng(seed)
    mixing = rng.normal(size=(dimensions, dimensions)) / np.arange(1, dimensions + 1)[:, None]
    rows = rng.standard_t(3, (300 + size, dimensions)) @ mixing
    atoms = rows[300:] / np.linalg.norm(rows[300:], axis=1, keepdims=True)
    return rows[:300].astype(np.float32), atoms.astype(np.float32)


@pytest.mark.parametrize(
    ("dimensions", "size", "sparsity"),
    [(15, 1024, 0.15), (15, 256, 2), (16, 64, 0.01), (15, 3, 0.15), (128, 256, 1)],
)
def test_lasso_objective_matches_spams(dimensions, size, sparsity):
    rows, atoms = make_lasso_problem(dimensions, size)
    codes = solve_lasso(rows, atoms, sparsity)
    x = np.asfortranarray(rows.T, float)
    d = np.asfortranarray(atoms.T, float)
    z = spams.lasso(x, D=d, lambda1=sparsity / 2, numThreads=1).toarray()
    expected = ((x - d @ z) ** 2).sum(axis=0) + sparsity * np.abs(z).sum(axis=0)
    assert compute_lasso_objective(rows, atoms, codes, sparsity) == pytest.approx(expected, rel=1e-4)
    correlations = (rows - codes.to_dense(size) @ atoms) @ atoms.T
    assert np.abs(correlations).max() == pytest.approx(sparsity / 2, rel=1e-3, abs=1e-4)


def test_lasso_handles_duplicate_atoms_zero_atoms_and_zero_rows():
    rows, atoms = make_lasso_problem(15, 40)
    rows[0] = 0
    degenerate_atoms = np.vstack([atoms, -atoms, atoms, np.zeros((1, 15), np.float32)])
    expected, actual = (
        compute_lasso_objective(rows, dictionary, solve_lasso(rows, dictionary, 0.15), 0.15)
        for dictionary in (atoms, degenerate_atoms)
    )
    assert actual == pytest.approx(expected, rel=1e-4)
    assert not solve_lasso(rows, degenerate_atoms, 0.15).values[0].any()


def test_learned_dictionary_is_reproducible_and_lowers_objective():
    rows, initial_atoms = make_lasso_problem(15, 32)
    atoms = learn_sparse_dictionary(rows, 32, 0.15, seed=1)
    assert np.array_equal(atoms, learn_sparse_dictionary(rows, 32, 0.15, seed=1))
    assert np.linalg.norm(atoms, axis=1).max() <= 1 + 1e-6
    before, after = (
        compute_lasso_objective(rows, dictionary, solve_lasso(rows, dictionary, 0.15), 0.15).mean()
        for dictionary in (initial_atoms, atoms)
    )
    assert after < 0.98 * before


def test_quantisation_picks_the_nearest_centre():
    rows, _ = make_lasso_problem(15, 1)
    centres = learn_centres(rows, 20, seed=0)
    assert (
        quantise_descriptors(rows, centres).indices[:, 0].tolist()
        == pairwise_distances_argmin(rows, centres).tolist()
    )


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ("max", lambda z: np.abs(z).max(axis=0)),
        ("abs", lambda z: np.abs(z).mean(axis=0)),
        ("sqrt", lambda z: np.sqrt((z**2).mean(axis=0))),
    ],
)
def test_the_pyramid_follows_the_papers_formulas(pooling, pool):
    rows, atoms = make_lasso_problem(15, 20)
    codes = solve_lasso(rows[:40], atoms, 0.15)
    positions = np.random.default_rng(0).random((40, 2))
    bins = [
        codes.to_dense(20)[(np.floor(positions * side) == (column, row)).all(axis=1)]
        for side in (1, 2, 4)
        for row, column in np.ndindex(side, side)
    ]
    expected = np.concatenate(
        [pool(spatial_bin) if len(spatial_bin) else np.zeros(20) for spatial_bin in bins]
    )
    empty, full = pool_pyramid(codes, positions, np.array([0, 0, 40]), 20, pooling)
    assert full == pytest.approx(expected / np.linalg.norm(expected), abs=1e-6)
    assert not empty.any()


def test_the_histogram_weights_its_levels_and_sums_to_one():
    codes = SparseCodes(np.int32([[0], [1]]), np.ones((2, 1), np.float32))
    bins = pool_pyramid(codes, np.array([[0.1, 0.1], [1.0, 0.3]]), np.array([0, 2]), 2, "histogram").reshape(
        21, 2
    )
    actual = {
        (spatial_bin, atom): bins[spatial_bin, atom] for spatial_bin, atom in np.argwhere(bins).tolist()
    }
    assert actual == {
        (0, 0): 1 / 8,
        (0, 1): 1 / 8,
        (1, 0): 1 / 8,
        (2, 1): 1 / 8,
        (5, 0): 1 / 4,
        (12, 1): 1 / 4,
    }


def test_split_by_sign_separates_positive_and_negative_codes():
    codes = SparseCodes(np.int32([[1], [1]]), np.float32([[2], [-4]]))
    assert average_codes(split_by_sign(codes, 2), np.array([0, 2]), 4).tolist() == [[0, 1, 0, 2]]
