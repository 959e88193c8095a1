import numpy as np
import pytest
import shapely
from scipy import ndimage
from skimage import draw
from skimage.measure import find_contours, regionprops

import morphoslide
from morphoslide.core.errors import InputError
from morphoslide.nuclei.columns import FEATURES
from morphoslide.nuclei.objects import find_objects
from morphoslide.nuclei.outlines import trace_outlines
from morphoslide.nuclei.voronoi import compute_voronoi_sizes


def measure_mask(mask, mpp=0.5):
    rgb = np.dstack([np.where(mask, 60, 200).astype(np.uint8)] * 3)
    return morphoslide.measure(rgb, mask.astype(int), mpp=mpp).iloc[0]


def render_ellipse(radius_x, radius_y, angle=0.0, side=201):
    mask = np.zeros((side, side), bool)
    mask[draw.ellipse(side // 2, side // 2, radius_y, radius_x, rotation=angle)] = True
    return mask


@pytest.fixture(scope="module")
def blobs():
    rng = np.random.default_rng(0)
    noise = ndimage.gaussian_filter(rng.normal(size=(220, 300)), 4)
    labels, _ = ndimage.label(ndimage.binary_fill_holes(noise > 0.06), np.ones((3, 3)))
    grey = rng.integers(0, 256, labels.shape, np.uint8)
    return grey, labels, morphoslide.measure(grey, labels, mpp=0.5)


@pytest.mark.parametrize("mpp", [0.25, 0.5])
def test_disc_features_match_analytic_values(mpp):
    row = measure_mask(render_ellipse(8.2 / mpp, 8.2 / mpp), mpp)
    assert (row.x, row.y) == (100.5, 100.5)
    assert row["size"] == pytest.approx(np.pi * 8.2**2, rel=0.02)
    assert (row.major_axis, row.minor_axis) == pytest.approx((16.4, 16.4), rel=0.01)
    assert row.bending_energy == pytest.approx(1 / 8.2**2, rel=0.15)
    assert (row.intensity_mean, row.intensity_std, row.background_mean, row.background_std) == (60, 0, 200, 0)


@pytest.mark.parametrize("degrees", [20, 90, 135])
def test_ellipse_features_match_analytic_values(degrees):
    row = measure_mask(render_ellipse(48, 20, np.radians(degrees)), mpp=0.25)
    assert (row.major_axis, row.minor_axis, row.aspect_ratio) == pytest.approx((24, 10, 2.4), rel=0.02)
    assert np.degrees(row.rotation) == pytest.approx(degrees, abs=1)
    assert row.curvature_max == pytest.approx(12 / 5**2, rel=0.15)


def test_shape_and_intensity_match_scikit_image(blobs):
    grey, labels, table = blobs
    gradient = ndimage.gaussian_gradient_magnitude(grey.astype(float), 1) / 0.5
    regions = regionprops(labels, np.dstack([grey, gradient]))
    assert len(regions) == len(table) > 30
    for region in regions:
        row = table.loc[region.label]
        assert (row.y - 0.5, row.x - 0.5) == pytest.approx(region.centroid)
        assert row["size"] == region.area / 4
        assert row.major_axis == pytest.approx(region.axis_major_length / 2, abs=1e-4)
        assert row.minor_axis == pytest.approx(region.axis_minor_length / 2, abs=1e-4)
        assert (row.intensity_mean, row.gradient_mean) == pytest.approx(region.intensity_mean, rel=1e-3)
        assert (row.intensity_std, row.gradient_std) == pytest.approx(
            region.intensity_std, rel=1e-3, abs=0.02
        )
        if row.aspect_ratio > 1.1:
            assert np.sin(row.rotation - region.orientation - np.pi / 2) == pytest.approx(0, abs=1e-4)
        if (background := grey[region.slice][~region.image]).size:
            assert (row.background_mean, row.background_std) == pytest.approx(
                (background.mean(), background.std())
            )


def test_curvature_matches_scipy_on_scikit_image_contours(blobs):
    _, labels, table = blobs
    for label, row in table[table["size"] > 10].iterrows():
        contour = max(find_contours(np.pad(labels == label, 1), 0.5, fully_connected="high"), key=len)[:-1]
        contour = np.roll(contour, -np.lexsort(contour.T[::-1])[0], axis=0)
        closed = np.vstack([contour, contour[:1]]) - contour.mean(0)
        arc = np.append(0, np.cumsum(np.hypot(*np.diff(closed, axis=0).T)))
        sample_arcs = np.linspace(0, arc[-1], round(arc[-1]), endpoint=False)
        points = np.array([np.interp(sample_arcs, arc, axis) for axis in closed.T])
        (dy, dx), (ddy, ddx) = (
            ndimage.gaussian_filter1d(points, 2, order=order, mode="wrap", truncate=6) for order in (1, 2)
        )
        curvature = np.minimum(
            np.abs(dx * ddy - dy * ddx) / (dx**2 + dy**2) ** 1.5 / 0.5, 4
        )  # capped at 4/um
        expected = (np.mean(curvature**2), curvature.std(), curvature.max())
        assert (row.bending_energy, row.curvature_std, row.curvature_max) == pytest.approx(expected, rel=0.01)


def test_outlines_enclose_exactly_the_pixels(blobs):
    labels = blobs[1].astype(np.int32)
    objects = find_objects(labels)
    points, outline_indices = trace_outlines(labels, objects).compute_corners()
    polygons = shapely.polygons(shapely.linearrings(points, indices=outline_indices))
    assert shapely.area(polygons).tolist() == objects.sizes.tolist()
    assert shapely.get_coordinates(shapely.centroid(polygons)) == pytest.approx(objects.centroids)


def test_outline_ignores_stray_pixel():
    mask = render_ellipse(12, 12)
    expected_row = measure_mask(mask)
    mask[3, 3] = True
    assert measure_mask(mask).bending_energy == expected_row.bending_energy


@pytest.mark.parametrize("count", [2, 3, 12, 400])
def test_voronoi_matches_shapely(count):
    centroids = np.random.default_rng(count).uniform(0, (400, 300), (count, 2))
    image = shapely.box(0, 0, 400, 300)
    cells = shapely.get_parts(
        shapely.voronoi_polygons(shapely.multipoints(centroids), ordered=True, extend_to=image)
    )
    discs = shapely.intersection(shapely.buffer(shapely.points(centroids), 100, quad_segs=256), image)
    expected = shapely.area(shapely.intersection(cells, discs)) / 4
    assert compute_voronoi_sizes(centroids, 400, 300, 0.5) == pytest.approx(expected, rel=1e-4)


def test_voronoi_size_of_isolated_nucleus_and_of_lattice():
    assert compute_voronoi_sizes(np.array([[500.0, 500.0]]), 1000, 1000, 0.5) == pytest.approx(np.pi * 50**2)
    lattice = np.mgrid[10:200:20, 10:200:20].reshape(2, -1).T.astype(float)
    assert compute_voronoi_sizes(lattice, 200, 200, 0.5) == pytest.approx(100)


@pytest.mark.parametrize(
    "labels",
    [
        np.zeros((5, 5), int),
        np.ones((1, 1), int),
        np.ones((6, 6), int),
        np.eye(9, dtype=int),
        np.diag([1, 0, 2, 0, 3]),
        np.pad(np.ones((1, 30), int), 2),
        np.arange(1, 37).reshape(6, 6),
        np.array([[0, 2**40], [7, 7]]),
    ],
)
def test_degenerate_objects_are_all_kept_with_finite_features(labels):
    table = morphoslide.measure(np.full(labels.shape, 90, np.uint8), labels, mpp=0.5)
    assert list(table.columns) == ["x", "y", *FEATURES]
    assert table.index.tolist() == sorted(set(labels.ravel()) - {0})
    assert np.isfinite(table.to_numpy()).all()


@pytest.mark.parametrize(
    ("image", "labels", "mpp", "cause"),
    [
        (np.zeros((4, 4, 3)), np.zeros((4, 4), int), 0.5, "uint8"),
        (np.zeros((4, 4, 3), np.uint8), np.zeros((4, 5), int), 0.5, "shape"),
        (np.zeros((4, 4, 3), np.uint8), np.zeros((4, 4), bool), 0.5, "integer id"),
        (np.zeros((4, 4, 3), np.uint8), np.zeros((4, 4), int), 0, "mpp"),
        (np.zeros((4, 4, 3), np.uint8), np.zeros((4, 4), int), None, "mpp"),
        (np.zeros((5, 5, 3), np.uint8), np.diag([255, 0, 255, 0, 255]), 0.5, "like a mask"),
    ],
)
def test_measure_reports_invalid_arguments(image, labels, mpp, cause):
    with pytest.raises(InputError, match=cause):
        morphoslide.measure(image, labels, mpp=mpp)
