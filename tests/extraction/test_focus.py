from itertools import product

import cv2
import numpy as np
import pytest

import morphoslide
from morphoslide.analysis import extract_features
from morphoslide.core.networks import Weights
from morphoslide.extraction.caches import open_cache
from morphoslide.extraction.focus import read_blur_mm2
from morphoslide.nuclei.segmenters import SegmentationSettings, load_weights
from morphoslide.slides.detection import detect_tissue
from morphoslide.slides.reader import open_array
from morphoslide.slides.tissue_map import Material
from morphoslide.synthetic.render import render_field

SHARP = render_field("tumour", size_um=400)[0]


def blur_left_part(sigma_um, width_px, rgb=SHARP):
    return np.hstack([cv2.GaussianBlur(rgb, (0, 0), 2 * sigma_um)[:, :width_px], rgb[:, width_px:]])


@pytest.mark.parametrize(("sigma_um", "strength"), [*product([0.5, 1, 1.6, 3, 5], [1, 0.35]), (10, 1)])
def test_blur_is_excluded_or_preserves_nuclear_density(sigma_um, strength):
    rgb = (243 * (SHARP / 243) ** strength).astype(np.uint8)
    sharp, result = (
        morphoslide.analyse(image, mpp=0.5) for image in (rgb, blur_left_part(sigma_um, 200, rgb))
    )
    assert sharp.quality["blur_mm2"] == 0
    assert result.indices["nuclear_density"] == pytest.approx(sharp.indices["nuclear_density"], rel=0.04)
    assert result.quality["blur_mm2"] + result.indices["tissue_mm2"] == pytest.approx(0.16, abs=0.002)
    if sigma_um != 1:
        assert result.quality["blur_mm2"] == pytest.approx(0.04 * (sigma_um > 1), abs=0.002)
        assert result.tissue.compute_area_mm2(Material.BLUR) == pytest.approx(result.quality["blur_mm2"])
        assert (result.nuclei["x"].min() >= 200) == (sigma_um > 1)


def test_mostly_blurred_slide_is_rejected_and_fully_blurred_slide_raises():
    result = morphoslide.analyse(blur_left_part(2, 600), mpp=0.5)
    assert result.reason == "75% of its tissue is out of focus."
    assert np.isnan(result.indices["nuclear_density"])
    with pytest.raises(morphoslide.InputError, match="all of it is out of focus"):
        morphoslide.analyse(blur_left_part(2, 800), mpp=0.5)


@pytest.mark.parametrize("sigma_um", np.arange(0.45, 0.8, 0.025).round(3))
def test_uniformly_soft_scan_is_kept_whole_or_rejected(sigma_um):
    rgb = np.hstack([SHARP[:400], render_field("stroma", size_um=400)[0][:400]])
    try:
        result = morphoslide.analyse(blur_left_part(sigma_um, 1600, rgb), mpp=0.5)
    except morphoslide.InputError:
        assert sigma_um > 0.6
    else:
        assert result.quality["blur_mm2"] == 0 or "out of focus" in result.reason
        assert sigma_um < 0.7 or "out of focus" in result.reason


def test_soft_tissue_is_kept_but_counts_towards_rejection():
    partly_soft, mostly_soft = (
        morphoslide.analyse(blur_left_part(0.65, width), mpp=0.5) for width in (200, 600)
    )
    assert (partly_soft.quality["blur_mm2"], partly_soft.reason) == (0, "")
    assert mostly_soft.quality["blur_mm2"] == 0
    assert "out of focus" in mostly_soft.reason


def test_slide_whose_only_sharp_tissue_is_pale_is_rejected():
    rgb = blur_left_part(2, 200)
    assert not morphoslide.analyse(rgb, mpp=0.5).reason
    rgb = (
        (243 * (rgb / 243) ** np.where(np.arange(800) < 200, 2, 0.35)[:, None]).clip(0, 255).astype(np.uint8)
    )
    result = morphoslide.analyse(rgb, mpp=0.5)
    assert result.quality["blur_mm2"] < result.indices["tissue_mm2"]
    assert "of its stain is out of focus" in result.reason
    assert np.isnan(result.indices["nuclear_density"])


def test_coarse_scan_is_not_out_of_focus():
    coarse = cv2.resize(SHARP, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
    assert morphoslide.analyse(coarse, mpp=2).quality["blur_mm2"] == 0


@pytest.mark.parametrize(
    ("segmenter", "block_px", "expected"), [("unet", 1000, 0.04), ("unet", 170, 0.04), ("", 40, 0.048)]
)
def test_blurred_area_does_not_depend_on_block_size_or_extractor(tmp_path, segmenter, block_px, expected):
    slide = open_array(blur_left_part(2, 230), 0.5)
    segmentation = SegmentationSettings(segmenter, load_weights(segmenter) if segmenter else Weights(), 0.5)
    extract_features(tmp_path / "a.h5", slide, detect_tissue(slide), segmentation, block_px)
    with open_cache(tmp_path / "a.h5") as cache:
        assert read_blur_mm2(cache.file) == pytest.approx(expected)
        assert cache.squares["tissue_mm2"].sum() == pytest.approx(0.16 - expected)
