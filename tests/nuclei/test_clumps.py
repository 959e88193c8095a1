import itertools

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial import Delaunay

from morphoslide.nuclei.classical.clumps import clean_mask, split_clumps
from morphoslide.nuclei.classical.cuts import find_notches, is_delaunay_edge
from morphoslide.nuclei.objects import fill_holes, find_objects

Y, X = np.mgrid[:160, :160] - 80.3
# Centres, in units of the distance between neighbours.
CLUMPS = {
    "pair": [(-0.5, 0), (0.5, 0)],
    "chain": [(-1, 0), (0, 0), (1, 0)],
    "triangle": [(-0.5, -0.29), (0.5, -0.29), (0, 0.58)],
    "square": list(itertools.product((-0.5, 0.5), repeat=2)),
}


def rotate_coordinates(angle):
    return X * np.cos(angle) + Y * np.sin(angle), Y * np.cos(angle) - X * np.sin(angle)


def render_discs(centres, radius, angle=0.0):
    x, y = rotate_coordinates(angle)
    return np.array([np.hypot(x - 1.6 * radius * a, y - 1.6 * radius * b) <= radius for a, b in centres])


def generate_random_mask(seed):
    noise = np.random.default_rng(seed).normal(size=(200, 200))
    return (ndimage.gaussian_filter(noise, 3) > 0.01).astype(np.uint8)


@pytest.mark.parametrize("mpp", [0.5, 0.25])
@pytest.mark.parametrize("clump", CLUMPS)
def test_split_clumps_separates_touching_discs(clump, mpp):
    for radius_um, angle in itertools.product((3, 4, 5), np.linspace(0, 1.5, 7)):
        truth = render_discs(CLUMPS[clump], radius_um / mpp, angle)
        labels = split_clumps(clean_mask(truth.any(axis=0).astype(np.uint8), mpp), mpp)
        assert len(find_objects(labels)) == len(truth)
        for disc in truth:
            component = labels == np.bincount(labels[disc]).argmax()
            assert (component & disc).sum() / (component | disc).sum() > 0.7


def test_split_clumps_preserves_ellipse():
    for major, angle in itertools.product((6, 12, 24), np.linspace(0, 3, 13)):
        x, y = rotate_coordinates(angle)
        mask = (np.hypot(x / major, y / 5) <= 1).astype(np.uint8)
        np.testing.assert_array_equal(split_clumps(mask, 0.5), mask)


def test_find_notches_locates_circle_intersections():
    notches = find_notches(render_discs(CLUMPS["pair"], 10).any(axis=0).astype(np.uint8), 0.5)
    np.testing.assert_allclose(notches.x, 80.8, atol=1)
    np.testing.assert_allclose(notches.y, [74.8, 86.8], atol=1)
    np.testing.assert_allclose(notches.normal_y, [1, -1], atol=0.1)


def test_split_clumps_separates_ring_of_nuclei():
    angles = np.arange(10) * np.pi / 5
    centres = np.c_[np.cos(angles), np.sin(angles)] / (2 * np.sin(np.pi / 10))
    mask = clean_mask(render_discs(centres, 9).any(axis=0).astype(np.uint8), 0.5)
    assert not mask[80, 80]
    assert len(find_objects(split_clumps(mask, 0.5))) == 10


def test_clean_mask_fills_hole_and_removes_thin_line():
    disc = np.hypot(X, Y) <= 10
    mask = disc & (np.hypot(X, Y) > 4) | (np.abs(Y - 40) < 1)
    np.testing.assert_array_equal(clean_mask(mask.astype(np.uint8), 0.5), disc)


def test_clean_mask_commutes_with_transpose():
    mask = generate_random_mask(0)
    np.testing.assert_array_equal(clean_mask(mask.T.copy(), 0.5).T, clean_mask(mask, 0.5))


def test_delaunay_edges_match_scipy():
    points = np.random.default_rng(0).uniform(0, 50, (40, 2))
    points = points[np.argsort(points[:, 1])]
    expected = {
        edge for corners in Delaunay(points).simplices for edge in itertools.combinations(sorted(corners), 2)
    }
    x, y = np.ascontiguousarray(points.T)
    assert {
        edge for edge in itertools.combinations(range(40), 2) if is_delaunay_edge(x, y, *edge, 100.0)
    } == expected


@pytest.mark.parametrize("seed", range(3))
def test_split_clumps_gives_connected_labels_inside_mask(seed):
    mask = clean_mask(generate_random_mask(seed), 0.5)
    labels = split_clumps(mask, 0.5)
    assert len(find_objects(labels)) > ndimage.label(mask)[1]
    assert not labels[mask == 0].any()
    assert (labels > 0).sum() > 0.98 * mask.sum()
    assert all(ndimage.label(labels == label)[1] == 1 for label in find_objects(labels).ids)


def test_fill_holes_matches_scipy():
    for seed in range(5):
        labels = (np.random.default_rng(seed).random((20, 20)) < 0.6).astype(np.int32)
        expected = ndimage.binary_fill_holes(labels)
        objects = find_objects(labels)
        fill_holes(labels, objects.ids, objects.boxes)
        np.testing.assert_array_equal(labels, expected)
