import itertools

import numpy as np
import pytest
from scipy import optimize, sparse

from morphoslide.nuclei.classical.graph_cut import (
    OFFSET_X,
    OFFSET_Y,
    compute_geodesic_links,
    solve_minimum_cut,
)


def generate_gradient_field(shape, seed):
    rng = np.random.default_rng(seed)
    dx, dy = rng.normal(size=(2, *shape)).astype(np.float32)
    return dx, dy, rng.uniform(0.01, 1, shape).astype(np.float32)


def list_links(links):
    """Return the flat pixel indices of both ends of each link, and its weight."""
    k, y, x = np.nonzero(links)
    width = links.shape[2]
    return y * width + x, (y + np.take(OFFSET_Y, k)) * width + x + np.take(OFFSET_X, k), links[k, y, x]


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (2, 2), (40, 50)])
@pytest.mark.parametrize("scale", [3.0, 10.0, 40.0])
def test_minimum_cut_equals_linear_program_on_whole_grid(shape, scale):
    links = compute_geodesic_links(*generate_gradient_field(shape, 0), scale)
    gains = np.random.default_rng(1).integers(-30, 31, shape).astype(np.int16)
    first, second, weights = list_links(links)
    pixels = sparse.eye_array(gains.size, format="csr")
    differences = pixels[first] - pixels[second]
    cuts = sparse.eye_array(len(weights))
    # The relaxation has an integral optimum. A cost per pixel that totals under 1 selects the smallest.
    costs = np.concatenate([0.5 / gains.size - gains.ravel(), weights])
    constraints = sparse.block_array([[differences, -cuts], [-differences, -cuts]])
    solution = optimize.linprog(costs, constraints, np.zeros(2 * len(weights)), bounds=(0, 1))
    expected = solution.x[: gains.size].round().reshape(shape)
    np.testing.assert_array_equal(solve_minimum_cut(gains, links), expected)


@pytest.mark.parametrize("seed", range(10))
def test_minimum_cut_selects_smallest_of_tied_masks(seed):
    links = compute_geodesic_links(*generate_gradient_field((3, 4), seed), 2.0)
    gains = np.random.default_rng(seed).integers(-2, 3, (3, 4)).astype(np.int16)
    first, second, weights = list_links(links)
    masks = np.array(list(itertools.product((0, 1), repeat=gains.size)))
    scores = masks @ gains.ravel() - (masks[:, first] != masks[:, second]) @ weights
    expected = min(masks[scores == scores.max()], key=np.sum)
    np.testing.assert_array_equal(solve_minimum_cut(gains, links).ravel(), expected)


def test_minimum_cut_assigns_weak_pixel_to_its_neighbours():
    flat = np.zeros((5, 10), np.float32)
    gains = np.where(np.arange(10) < 5, 200, -200).astype(np.int16) * np.ones((5, 1), np.int16)
    expected = gains > 0
    gains[2, 2] = -20
    gains[2, 7] = 20
    np.testing.assert_array_equal(
        solve_minimum_cut(gains, compute_geodesic_links(flat, flat, flat + 1, 100.0)), expected
    )


def test_geodesic_links_match_riemannian_formula():
    dx, dy, flatness = generate_gradient_field((3, 3), 2)
    links = compute_geodesic_links(dx, dy, flatness, 1000.0)

    def compute_weight(x, y, offset):
        unit = np.array([dx[y, x], dy[y, x]]) / np.hypot(dx[y, x], dy[y, x])
        metric = flatness[y, x] * np.eye(2) + (1 - flatness[y, x]) * np.outer(unit, unit)
        return offset @ offset * np.pi / 4 * np.linalg.det(metric) / (2 * (offset @ metric @ offset) ** 1.5)

    for k, offset in enumerate(np.c_[OFFSET_X, OFFSET_Y]):
        expected = 500 * (compute_weight(1, 1, offset) + compute_weight(*(1 + offset), offset))
        assert links[k, 1, 1] == pytest.approx(expected, abs=0.6)
