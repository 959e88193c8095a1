import numpy as np
import pytest

from morphoslide.slides.resampling import resample_image, warp_image


@pytest.mark.parametrize("shape", [(90, 120, 3), (90, 120)])
@pytest.mark.parametrize("scale", [0.5, 122 / 128, 1.125, 1.75])
def test_resample_image_matches_warp_image(shape, scale):
    image = np.random.default_rng(0).integers(60, 196, shape, np.uint8)
    expected = warp_image(image, (3.25, 4.5), scale, 60, 40)
    assert np.abs(resample_image(image, (3.25, 4.5), scale, 60, 40) - expected.astype(int)).max() <= 3


@pytest.mark.parametrize("grey", [0, 131, 255])
def test_resample_image_preserves_constant_image(grey):
    assert (resample_image(np.full((5, 1, 3), grey, np.uint8), (-0.4, -0.4), 0.3, 4, 18) == grey).all()
