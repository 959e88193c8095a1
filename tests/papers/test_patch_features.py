import numpy as np
import pytest
from scipy.ndimage import gaussian_laplace

from morphoslide.core.grid import Grid, View
from morphoslide.papers.patch_extraction import PatchDescriber, group_by_region, restore_patch_order
from morphoslide.papers.patch_features import PATCH_FEATURES, describe_patches
from morphoslide.slides.reader import open_array
from morphoslide.synthetic.render import render_field


def compute_reference_features(rgb):
    """Filter the whole of `rgb` with SciPy, then split it into patches."""
    red, green, blue = np.moveaxis(rgb.astype(float), 2, 0)
    ratio = blue / np.maximum(red + green, 1)
    planes = [red, green, blue, *(gaussian_laplace(ratio, sigma) for sigma in (1, 2, 3, 4))]
    return np.array(
        [
            [
                [moment(plane[y : y + 40, x : x + 40]) for plane in planes for moment in (np.mean, np.var)]
                for x in range(0, rgb.shape[1], 40)
            ]
            for y in range(0, rgb.shape[0], 40)
        ]
    )


def assert_same_features(actual, expected):
    assert actual.shape == expected.shape
    # The means of the filter responses are near zero, where single precision leaves an absolute error.
    np.testing.assert_allclose(actual[..., 6::2], expected[..., 6::2], rtol=1e-4, atol=2e-7)
    other_columns = [0, 1, 2, 3, 4, 5, 7, 9, 11, 13]
    np.testing.assert_allclose(
        actual[..., other_columns], expected[..., other_columns], rtol=1e-4, atol=1e-12
    )


@pytest.mark.parametrize("shape", [(80, 120), (93, 47), (5, 200), (1, 1)])
def test_features_match_scipy_including_clipped_patches(shape):
    rgb = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    actual = describe_patches(rgb, (slice(0, shape[0]), slice(0, shape[1])))
    assert actual.shape[2] == len(PATCH_FEATURES) == 14
    assert_same_features(actual, compute_reference_features(rgb))


def test_features_by_region_match_whole_image_on_tissue():
    rgb = render_field("tumour", size_um=1010, mpp=1)[0][:530]
    slide = open_array(rgb, 1.0)
    view = View.from_area(slide.area, 1.0)
    tissue = np.ones(rgb.shape[:2], bool)
    tissue[:90, :610] = tissue[200:300, 430:560] = False
    patches = Grid(view, 40, 40).tabulate_squares(tissue, view)
    regions = group_by_region(patches)
    assert len(regions) == 6
    actual = restore_patch_order(regions, map(PatchDescriber(slide, view, view.box, patches), regions))
    assert_same_features(actual, compute_reference_features(rgb)[patches.row, patches.column])


@pytest.mark.parametrize("colour", [(0, 0, 0), (255, 255, 255), (0, 0, 255)])
def test_flat_colours_have_their_mean_and_no_variance(colour):
    features = describe_patches(np.full((40, 40, 3), colour, np.uint8), (slice(0, 40), slice(0, 40)))[0, 0]
    assert np.isfinite(features).all()
    assert tuple(features[:6:2]) == colour
    assert features[1::2] == pytest.approx(0, abs=1e-9)
