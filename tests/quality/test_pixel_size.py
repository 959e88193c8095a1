from dataclasses import replace

import numpy as np
import pytest

from morphoslide.quality.pixel_size import check_pixel_size
from morphoslide.slides.detection import detect_tissue
from morphoslide.slides.reader import open_array
from morphoslide.synthetic import scene
from morphoslide.synthetic.render import render_field


def check_rendered_field(
    label="tumour", *, true_mpp=0.5, file_mpp=None, sheet_mpp=None, size_um=300, nuclei=True
):
    rgb = render_field(label, size_um=size_um, mpp=true_mpp, nuclei=nuclei)[0]
    slide = replace(open_array(rgb, sheet_mpp or file_mpp or true_mpp), file_mpp=file_mpp or true_mpp)
    tissue_map = detect_tissue(slide)
    assert tissue_map.stain.is_he
    return check_pixel_size(slide, tissue_map)


@pytest.mark.parametrize("label", ["tumour", "stroma", "necrosis"])
@pytest.mark.parametrize("true_mpp", [0.25, 0.5, 1.0])
def test_true_scale_is_accepted(label, true_mpp):
    assert check_rendered_field(label, true_mpp=true_mpp, size_um=400) == ""


@pytest.mark.parametrize(("radius_um", "per_mm2"), [(2.0, 60000), (6.0, 6000)])
def test_very_small_and_very_large_nuclei_are_accepted(monkeypatch, radius_um, per_mm2):
    nuclei = replace(scene.POPULATIONS[0], radius_um=radius_um, attempts_per_mm2=per_mm2)
    monkeypatch.setattr(scene, "POPULATIONS", [nuclei])
    assert check_rendered_field() == ""


def test_tissue_without_nuclei_gives_no_evidence():
    assert check_rendered_field("stroma", nuclei=False) == ""


@pytest.mark.parametrize(
    ("file_mpp", "sheet_mpp"), [(0.5, 0.25), (0.5, 0.33), (0.5, 0.75), (0.5, 1.0), (2.0, 0.5)]
)
def test_sheet_that_contradicts_file_requires_trusted_without_evidence(file_mpp, sheet_mpp):
    assert "`trusted`" in check_rendered_field("stroma", nuclei=False, file_mpp=file_mpp, sheet_mpp=sheet_mpp)


def test_sheet_that_nearly_agrees_with_file_requires_no_evidence():
    assert check_rendered_field("stroma", nuclei=False, sheet_mpp=0.4) == ""


def test_sheet_that_contradicts_file_requires_trusted_if_both_scales_fit(monkeypatch):
    """Small nuclei at twice their size resemble ordinary ones."""
    nuclei = replace(scene.POPULATIONS[0], radius_um=2.0, attempts_per_mm2=30000)
    monkeypatch.setattr(scene, "POPULATIONS", [nuclei])
    assert "`trusted`" in check_rendered_field(true_mpp=0.25, sheet_mpp=0.4)
    assert "`trusted`" in check_rendered_field(true_mpp=0.25, sheet_mpp=0.5)


def test_blank_slide_gives_no_evidence():
    slide = open_array(np.full((600, 600, 3), 243, np.uint8), 0.5)
    assert check_pixel_size(slide, detect_tissue(slide)) == ""


@pytest.mark.parametrize(
    ("label", "true_mpp", "direction"), [("stroma", 1.0, "larger"), ("tumour", 0.25, "smaller")]
)
def test_resized_image_with_stale_scale_is_reported(label, true_mpp, direction):
    reason = check_rendered_field(label, true_mpp=true_mpp, file_mpp=0.5)
    assert "impossible size" in reason
    assert f"probably {direction}" in reason


@pytest.mark.parametrize(("true_mpp", "sheet_mpp"), [(0.25, 0.5), (0.5, 0.25), (0.25, 1.0)])
def test_sheet_that_overrides_true_scale_is_reported(true_mpp, sheet_mpp):
    assert f"the file states another scale, {true_mpp} um" in check_rendered_field(
        true_mpp=true_mpp, sheet_mpp=sheet_mpp
    )


@pytest.mark.parametrize(("true_mpp", "file_mpp"), [(1.0, 0.5), (0.25, 0.5), (0.5, 0.25), (0.5, 352.8)])
def test_sheet_that_corrects_file_is_accepted(true_mpp, file_mpp):
    assert check_rendered_field("stroma", true_mpp=true_mpp, file_mpp=file_mpp, sheet_mpp=true_mpp) == ""
