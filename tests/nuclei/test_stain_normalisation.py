import cv2
import numpy as np
import pytest

import morphoslide
from morphoslide.nuclei.stain_normalisation import (
    STAINS,
    STANDARD_GLASS,
    UNMIXING_MATRIX,
    StainNormaliser,
    estimate_stain_gains,
)
from morphoslide.synthetic.render import render_field

GLASS = np.array([243.0, 238, 241])


def restain_image(rgb, gains, glass=GLASS, white=GLASS):
    density = np.log((glass + 1) / (rgb + 1.0)) @ UNMIXING_MATRIX * gains @ STAINS
    return np.clip((white + 1) * np.exp(-density) - 1, 0, 255).round().astype(np.uint8)


@pytest.mark.parametrize("gains", [(1, 1, 1), (3.5, 0.15, 0.7), (0.25, 3.5, 3.5)])
def test_normaliser_tables_match_formula(gains):
    rgb = np.random.default_rng(0).integers(0, 256, (200, 300, 3), np.uint8)[::-1]
    expected = restain_image(rgb, gains, white=STANDARD_GLASS).astype(int)
    assert np.abs(StainNormaliser(np.array(gains), GLASS)(rgb) - expected).max() <= 2


def test_gains_invert_stain_change():
    rgb, truth = render_field("tumour", size_um=150)
    before, after = (
        estimate_stain_gains([image], [truth > 0], truth.size, GLASS, 0.5)
        for image in (rgb, restain_image(rgb, (0.6, 1.3, 1)))
    )
    assert after * (0.6, 1.3, 1) == pytest.approx(before, rel=0.02)


def test_haematoxylin_gain_is_robust_to_slight_defocus():
    rgb, truth = render_field("stroma", size_um=200)
    sharp, blurred = (
        estimate_stain_gains([image], [truth > 0], truth.size, GLASS, 0.5)[0]
        for image in (rgb, cv2.GaussianBlur(rgb, (0, 0), 1.2))
    )
    assert blurred == pytest.approx(sharp, rel=0.08)


@pytest.mark.parametrize("shade", [(0, 0, -0.3), (0, -0.15, -0.15)])
def test_dark_bluish_section_is_not_bleached(shade):
    rgb = render_field("tumour", size_um=200)[0]
    amounts = np.log((GLASS + 1) / (rgb + 1.0)) @ UNMIXING_MATRIX * (1.6, 0.6, 0)
    bluish = (GLASS * np.exp(-(amounts + amounts[..., :1] * shade) @ STAINS)).clip(0, 255).astype(np.uint8)
    expected_labels, labels = (morphoslide.segment(image, mpp=0.5) for image in (rgb, bluish))
    assert labels.max() == pytest.approx(expected_labels.max(), rel=0.05)
    gains = estimate_stain_gains([bluish], [expected_labels > 0], expected_labels.size, GLASS, 0.5)
    assert StainNormaliser(gains, GLASS)(bluish)[expected_labels > 0, :2].mean() < 0.75 * STANDARD_GLASS


@pytest.mark.parametrize(("count", "tissue_px"), [(0, 10**4), (3, 10**4), (10, 10**6)])
def test_few_nuclei_give_unit_gains(count, tissue_px):
    specks = np.zeros((100, 100), bool)
    specks[5, : 2 * count : 2] = True
    rgb = np.full((100, 100, 3), 220, np.uint8)
    assert estimate_stain_gains([rgb], [specks], tissue_px, GLASS, 0.5).tolist() == [1, 1, 1]


def test_faded_section_gives_same_nuclei():
    rgb = render_field("stroma", size_um=300)[0]
    expected_labels, faded = (
        morphoslide.segment(image, mpp=0.5) for image in (rgb, restain_image(rgb, (0.35, 1, 1)))
    )
    assert faded.max() == pytest.approx(expected_labels.max(), rel=0.03)
    assert np.count_nonzero(faded) == pytest.approx(np.count_nonzero(expected_labels), rel=0.03)
