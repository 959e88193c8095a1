"""Objects that resemble nuclei, and faint nuclei, on synthetic images."""

import cv2
import numpy as np
import pytest
from skimage.measure import label

import morphoslide
from morphoslide.synthetic.render import render_field

STROMA, LABELS = render_field("stroma", size_um=200)


def count_nuclei(rgb):
    return len(np.unique(morphoslide.segment(rgb, mpp=0.5))) - 1


def render_blood():
    """Render about 800 dark red cells, paler in the centre, in a vessel."""
    rgb = np.full((800, 800, 3), (236, 215, 228), np.uint8)
    rng = np.random.default_rng(0)
    for centre in np.mgrid[10:800:28, 10:800:28].reshape(2, -1).T + rng.integers(-5, 6, (29**2, 2)):
        shade = rng.uniform(0.9, 1.15)
        for radius, colour in ((12, (135, 40, 70)), (10, (165, 52, 75)), (4, (180, 70, 90))):
            cv2.circle(rgb, centre.tolist(), radius, (shade * np.array(colour)).tolist(), -1)
    return cv2.resize(cv2.GaussianBlur(rgb, (0, 0), 1), (400, 400), interpolation=cv2.INTER_AREA)


def render_inked_stroma(colour):
    grain = cv2.GaussianBlur(np.random.default_rng(0).normal(0, 1, LABELS.shape), (0, 0), 3)
    opacity = np.clip(3 * (grain / grain.std() - 1), 0, 1)[..., None]
    rgb, _ = render_field("stroma", size_um=200, nuclei=False)
    return (rgb * (1 - opacity) + opacity * colour).astype(np.uint8)


def test_blood_is_tissue_without_nuclei():
    result = morphoslide.analyse(render_blood(), mpp=0.5)
    assert result.indices["tissue_mm2"] == pytest.approx(0.04, rel=0.02)
    assert len(result.nuclei) <= 3


@pytest.mark.parametrize("colour", [(25, 25, 25), (15, 55, 95), (25, 85, 60), (110, 65, 30)])
def test_margin_ink_and_pigment_are_not_nuclei(colour):
    assert count_nuclei(render_inked_stroma(colour)) <= 3


def test_imported_red_cells_are_not_classified_as_lymphocytes(tmp_path):
    np.save(tmp_path / "a.npy", label(render_blood()[..., 1] < 110, connectivity=1))
    types = morphoslide.analyse(render_blood(), mpp=0.5, nuclei=tmp_path / "a.npy").nuclei["cell_type"]
    assert len(types) > 100
    assert (types == "lymphocyte").mean() < 0.05


@pytest.mark.parametrize("strength", [0.25, 2])
def test_faded_and_dark_nuclei_are_found(strength):
    assert count_nuclei((243 * (STROMA / 243) ** strength).astype(np.uint8)) == pytest.approx(
        LABELS.max(), rel=0.1
    )
