import numpy as np
import pytest
from scipy import ndimage

from morphoslide.core.grid import Grid, ScanArea, View, compute_fine_patch_px
from morphoslide.core.networks import Weights
from morphoslide.extraction import neighbourhoods, patch_statistics
from morphoslide.extraction.neighbourhoods import (
    COLUMN_COUNT,
    CONTEXT_RADIUS,
    SIGMAS,
    describe_neighbourhoods,
    sum_nuclei,
)
from morphoslide.extraction.patch_statistics import (
    STATISTIC_COUNT,
    PatchStatistics,
    describe_patches,
    join_patches,
)
from morphoslide.extraction.tissue_network import HALO_UM, TissueNetwork
from morphoslide.nuclei.columns import FEATURES
from morphoslide.nuclei.segmenters import TISSUE_NETWORK
from morphoslide.synthetic.render import render_field

NETWORK = TissueNetwork(Weights.from_path(TISSUE_NETWORK))
GLASS = np.full(3, 243)


def describe_in_blocks(rgb, tissue, labels, mpp, side):
    """Return the patches, and the embeddings at every seventh pixel, from blocks of `side` pixels."""
    view = View(ScanArea(0, 0, rgb.shape[1], len(rgb), mpp), 1.0)
    grid = Grid(view, side, side)
    parts = []
    types = np.zeros((*tissue.shape, 22))
    for block_index in np.ndindex(grid.shape):
        box = grid.get_box(*block_index)
        window = view.expand_box(box, round(HALO_UM / mpp))
        slices = box.to_slices(view.box)
        output = NETWORK.run_inference(
            rgb[window.to_slices(view.box)], window, box, compute_fine_patch_px(mpp)
        )
        parts.append(describe_patches(output, tissue[slices], labels[slices], GLASS))
        y, x = np.mgrid[slices].reshape(2, -1)
        is_sampled = (y + x) % 7 == 0
        y = y[is_sampled]
        x = x[is_sampled]
        types[y, x] = output.sample_embeddings(np.column_stack([x, y]) + 0.5)
    return join_patches(parts), types


@pytest.mark.parametrize(("mpp", "side"), [(0.5, 200), (0.5, 173), (0.263, 301), (0.7, 99), (1.0, 77)])
def test_patch_statistics_do_not_depend_on_block_size(mpp, side):
    rgb, labels = render_field("tumour", size_um=210, mpp=mpp)
    tissue = np.hypot(*np.indices(labels.shape)) * mpp < 230
    (untiled, types), (tiled, tiled_types) = (
        describe_in_blocks(rgb, tissue, labels, mpp, size) for size in (10_000, side)
    )
    assert np.array_equal(untiled[:2], tiled[:2])
    assert untiled.tissue.sum() * compute_fine_patch_px(mpp) ** 2 == pytest.approx(tissue.sum(), rel=1e-4)
    assert np.abs(untiled.tissue - tiled.tissue).max() < 1e-3
    assert np.abs(untiled.values - tiled.values).max() <= (0 if side == 200 else 1)
    assert np.array_equal(types, tiled_types)


def test_colour_and_texture_are_rotation_invariant():
    rgb, labels = render_field("stroma", size_um=120)
    tissue = np.ones(labels.shape, bool)
    original, rotated = (
        describe_in_blocks(*(np.rot90(image, turns).copy() for image in (rgb, tissue, labels)), 0.5, 1000)[
            0
        ].values
        for turns in (0, 1)
    )
    change = np.rot90(original.reshape(6, 6, -1)).astype(int) - rotated.reshape(6, 6, -1)
    assert np.abs(change[..., patch_statistics.ACTIVATION_COUNT :]).max() <= 1


def test_block_without_tissue_has_no_patches():
    rgb, labels = render_field("glass", size_um=60)
    patches, _ = describe_in_blocks(rgb, labels < 0, labels, 0.5, 1000)
    assert patches.values.shape == (0, STATISTIC_COUNT)
    nuclei = sum_nuclei(
        patches, 40, np.ones((1, 2)), np.ones((1, len(FEATURES)), np.float32), np.ones((1, 3), np.uint8)
    )
    assert list(describe_neighbourhoods(patches, nuclei)) == []


def average_squares(values, side):
    return values.reshape(len(values) // side, side, -1, side, *values.shape[2:]).mean(axis=(1, 3))


def test_kernels_match_numpy():
    rng = np.random.default_rng(0)
    image = rng.integers(0, 40, (42, 62), np.uint8)
    weights = rng.random((40, 60), np.float32)
    grey = image.astype(float)
    inner = np.s_[1:-1, 1:-1]
    laplacian = (9 * (grey - ndimage.uniform_filter(grey)) / 8)[inner]
    gradient = ((ndimage.sobel(grey, 1) + 1j * ndimage.sobel(grey, 0)) / 8)[inner]
    gap = np.kron(np.sqrt(np.abs(average_squares(gradient**2, 5))), np.ones((5, 5)))
    ring = [(0, 0), (0, 1), (0, 2), (1, 2), (2, 2), (2, 1), (2, 0), (1, 0)]
    codes = sum((image[y : y + 40, x : x + 60] > image[inner]) << bit for bit, (y, x) in enumerate(ring))
    maps = [abs(laplacian), laplacian.clip(0) ** 2, laplacian.clip(None, 0) ** 2, abs(gradient), gap]
    maps += [patch_statistics._KINDS[codes] == kind for kind in range(7)]
    expected = average_squares(np.dstack(maps) * weights[..., None], 10)
    np.testing.assert_allclose(
        patch_statistics._sum_texture(image, weights, 10), expected, rtol=1e-4, atol=1e-6
    )

    red, green = rng.integers(0, 40, (2, 40, 60), np.uint8)
    n = weights * (rng.random((40, 60)) < 0.3)
    s = weights - n
    r = red.astype(float)
    g = green.astype(float)
    pale = green <= 12
    maps = [n, s * pale, n * r, n * g, s * r, s * g, s * (g - r).clip(0), s * ~pale * r / (r + g + 1)]
    np.testing.assert_allclose(
        patch_statistics._sum_colours(red, green, weights, n), average_squares(np.dstack(maps), 20), 1e-4
    )

    activations = rng.integers(0, 256, (40, 60, patch_statistics.ACTIVATION_COUNT), np.uint8)
    expected = average_squares(activations * weights[..., None], 5)
    np.testing.assert_allclose(patch_statistics._sum_activations(activations, weights), expected, rtol=1e-4)


def collect_neighbourhoods(patches, selected=None):
    rows = np.full((len(patches.rows), len(SIGMAS), COLUMN_COUNT), np.nan, np.float32)
    nuclei = np.zeros((len(rows), neighbourhoods.NUCLEI_SUM_COUNT), np.float32)
    for indices, batch in describe_neighbourhoods(patches, nuclei, selected):
        rows[indices] = batch
    return rows


def test_neighbourhoods_are_tissue_weighted_gaussian_means_in_any_band():
    rng = np.random.default_rng(0)
    tissue = rng.random((150, 45), np.float32) * (rng.random((150, 45)) < 0.8)
    y, x = np.nonzero(tissue)
    level = (128 + 100 * np.sin(np.arange(150) / 9)[:, None] * np.cos(np.arange(45) / 7)).astype(np.uint8)
    patches = PatchStatistics(y, x + 100, tissue[y, x], level[y, x, None].repeat(STATISTIC_COUNT, 1))
    rows = collect_neighbourhoods(patches)
    for scale, sigma in enumerate(SIGMAS):
        sums, weights = (
            ndimage.gaussian_filter(m, sigma, mode="constant")[y, x] for m in (level * tissue, tissue)
        )
        assert np.abs(32 * rows[:, scale, 0] - sums / weights).max() < 5
    near = (y >= 60 - CONTEXT_RADIUS) & (y < 70 + CONTEXT_RADIUS)
    selected = np.flatnonzero((y[near] >= 60) & (y[near] < 70))
    band = collect_neighbourhoods(PatchStatistics(*(column[near] for column in patches)), selected)
    np.testing.assert_allclose(band[selected], rows[near][selected], rtol=1e-5, atol=1e-6)


def test_sum_nuclei_assigns_by_centroid_and_skips_empty_patches():
    patches = PatchStatistics(
        np.array([0, 2]), np.array([1, 0]), np.ones(2, np.float32), np.zeros((2, STATISTIC_COUNT), np.uint8)
    )
    centroids = np.array([[40.0, 39.9], [79, 0], [5, 85], [5, 5], [500, 500]])
    features = np.full((5, len(FEATURES)), 2, np.float32)
    features[:, FEATURES.index("size")] = np.exp(3.4 + 0.7 * np.array([1, 2, 9, 0, 0]))
    features[:, FEATURES.index("rotation")] = 0, np.pi / 2, 0, 0, 0
    embeddings = np.tile(np.uint8([128, 128, 228]), (len(features), 1))
    sums = sum_nuclei(patches, 40, centroids, features, embeddings)
    np.testing.assert_allclose(
        sums[:, [0, 1, 15, -3, -1]], [[2, 3, 3, 0, 0.5], [1, 4, 15, 0.5, 0.25]], atol=0.01
    )
    np.testing.assert_allclose(sums[:, -6:-3], [[0, 0, 6], [0, 0, 3]], atol=0.03)


@pytest.mark.parametrize("channel_count", [3, 100])
def test_sum_activations_takes_channel_count_from_its_input(channel_count):
    activations = np.random.default_rng(0).integers(0, 256, (10, 15, channel_count), np.uint8)
    sums = patch_statistics._sum_activations(activations, np.ones((10, 15), np.float32))
    np.testing.assert_allclose(sums, average_squares(activations, 5), rtol=1e-4)
