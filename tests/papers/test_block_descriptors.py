import cv2
import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial import cKDTree

from morphoslide.extraction.appearance import describe_appearance, describe_texture
from morphoslide.extraction.population import find_nearest_neighbours
from morphoslide.papers.baselines import compute_colour_texture, compute_dense_sift
from morphoslide.synthetic.render import render_scene
from morphoslide.synthetic.scene import generate_uniform_regions, make_scene

GLASS = np.full(3, 243.0)


@pytest.fixture(scope="module")
def field():
    rgb, labels = render_scene(
        make_scene(generate_uniform_regions("tumour", 208), seed=1, inflammation=0), 0.5
    )
    return rgb, labels.astype(np.int32)


def test_texture_matches_scipy():
    image = np.random.default_rng(0).integers(0, 256, (26, 32), np.uint8)
    inside = (np.random.default_rng(1).random(image.shape) < 0.8).astype(np.uint8)
    mask = inside[1:-1, 1:-1] > 0
    values = image.astype(float)
    laplacian = ((values - ndimage.uniform_filter(values, 3)) * 9 / 8)[1:-1, 1:-1][mask]
    dy, dx = (ndimage.sobel(values, axis)[1:-1, 1:-1] * mask for axis in (0, 1))
    xx, yy, xy = (part.reshape(4, 6, 5, 6).sum(axis=(1, 3)) for part in (dx * dx, dy * dy, dx * dy))
    ring = [(-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1)]
    denser = np.array([np.roll(image, shift, (0, 1)) > image for shift in ring])[:, 1:-1, 1:-1][:, mask]
    pattern_codes = np.where((denser != np.roll(denser, 1, 0)).sum(0) <= 2, denser.sum(0), 9)
    patterns = np.bincount(pattern_codes, minlength=10) + 0.5
    contrast = np.abs(laplacian).mean() + 0.1
    expected = [
        np.log(contrast),
        np.log(np.sqrt(np.mean(laplacian**2)) / contrast + 0.1),
        np.mean(laplacian * np.abs(laplacian)) / (np.mean(laplacian**2) + 0.1),
        np.hypot(xx - yy, 2 * xy).sum() / (xx + yy).sum(),
        *np.sqrt(patterns / patterns.sum()),
    ]
    assert describe_texture(image, inside) == pytest.approx(expected)


@pytest.mark.parametrize("transform", [np.rot90, np.fliplr])
def test_appearance_is_invariant_to_rotation_and_flip(field, transform):
    rgb, labels = (part[:, :415] for part in field)
    tissue = np.ones(labels.shape, bool)
    transformed = describe_appearance(transform(rgb), transform(tissue), transform(labels), GLASS, 0.5)
    assert transformed == pytest.approx(
        describe_appearance(rgb, tissue, labels, GLASS, 0.5), rel=0.02, abs=0.03
    )


def test_glass_beside_the_tissue_does_not_change_its_appearance(field):
    rgb, labels = field
    tissue = np.ones(labels.shape, bool)
    tissue[:, 256:] = False
    with_glass = rgb.copy()
    with_glass[:, 288:] = GLASS
    assert np.array_equal(
        *(describe_appearance(image, tissue, labels, GLASS, 0.5) for image in (rgb, with_glass))
    )


@pytest.mark.parametrize("shape", [(1, 1), (3, 200), (64, 64)])
@pytest.mark.parametrize(("level", "is_tissue", "label"), [(0, True, 0), (255, False, 0), (128, True, 1)])
def test_flat_and_tiny_blocks_have_a_finite_appearance(shape, level, is_tissue, label):
    rgb = np.full((*shape, 3), level, np.uint8)
    labels = np.full(shape, label, np.int32)
    assert np.isfinite(describe_appearance(rgb, np.full(shape, is_tissue), labels, GLASS, 0.5)).all()


def test_nearest_neighbours_match_scipy():
    points = np.random.default_rng(0).uniform(0, 500, (300, 2)).astype(np.float32)
    distances, indices = (part[:, 1:] for part in cKDTree(points).query(points, 4))
    neighbours = find_nearest_neighbours(points)
    assert neighbours[0].tolist() == indices.tolist()
    assert neighbours[1] == pytest.approx(distances, rel=1e-5)


def test_dense_sift_matches_reference_implementation(field):
    rgb = field[0][:50, :67].copy()
    rgb[:, 40:] = 200 + rgb[:, 40:] // 64
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY) / 255
    y, x = np.mgrid[-2:3, -2:3]
    derivative = x * np.exp(-(x**2 + y**2) / (2 * 0.8**2))
    dx, dy = (
        ndimage.correlate(grey, 2 * k / np.abs(k).sum(), mode="mirror") for k in (derivative, derivative.T)
    )
    angle_differences = np.arctan2(dy, dx)[..., None] - np.arange(8) * np.pi / 4
    channels = np.hypot(dx, dy)[..., None] * np.maximum(np.cos(angle_differences), 0) ** 9
    weights = np.maximum(1 - np.abs(np.arange(16) - (1.5 + 4 * np.arange(4))[:, None]) / 4, 0)
    descriptors, centres = compute_dense_sift(rgb)
    assert len(descriptors) == 5 * 7
    for descriptor, (left, top) in zip(descriptors, (centres - 8).astype(int), strict=True):
        expected = np.einsum(
            "iy,jx,yxa->ija", weights, weights, channels[top : top + 16, left : left + 16]
        ).ravel()
        norm = np.linalg.norm(expected)
        expected = np.minimum(expected / max(norm, 1), 0.2)
        assert descriptor == pytest.approx(
            expected / (np.linalg.norm(expected) if norm >= 1 else 1), abs=1e-5
        )


def test_colour_texture_of_a_ramp_is_its_slope_in_each_direction():
    ramp = np.broadcast_to(np.arange(100, dtype=np.uint8)[None, :, None] * 2, (100, 100, 3))
    descriptors, centres = compute_colour_texture(np.ascontiguousarray(ramp))
    assert centres[12].tolist() == [50, 50]
    slopes = 2 * np.outer([1, 2, 3, 4, 5], [1, 0.5**0.5, 0, 0.5**0.5]).ravel()
    assert descriptors[12] == pytest.approx([*slopes, 99, 99, 99], abs=1e-3)
