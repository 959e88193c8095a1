import cv2
import numpy as np
import pytest

import morphoslide
from morphoslide.synthetic.render import render_field

GLASS = 243
TUMOUR = render_field("tumour", size_um=250, mpp=0.5, seed=0)[0]


def scale_stain(factor):
    rgb = cv2.convertScaleAbs(GLASS * (TUMOUR / GLASS) ** factor)
    return np.pad(rgb, ((200, 200), (200, 200), (0, 0)), constant_values=GLASS)


@pytest.mark.parametrize(
    ("factor", "expected_reason"), [(0.15, "too pale"), (0.2, "too pale"), (5, "too dark")]
)
def test_nuclear_indices_are_withheld_beyond_stain_normalisation_unless_trusted(factor, expected_reason):
    result = morphoslide.analyse(scale_stain(factor), mpp=0.5)
    assert expected_reason in result.reason
    assert np.isnan(result.indices["nuclear_density"])
    assert result.indices["tissue_mm2"] > 0.05
    trusted = morphoslide.analyse(scale_stain(factor), mpp=0.5, trusted=True)
    assert trusted.reason == ""
    assert trusted.indices["n_nuclei"] == len(trusted.nuclei)


@pytest.mark.parametrize("factor", [0.4, 1.8])
def test_nucleus_count_is_stable_within_stain_normalisation(factor):
    expected = morphoslide.analyse(scale_stain(1), mpp=0.5).indices["n_nuclei"]
    assert morphoslide.analyse(scale_stain(factor), mpp=0.5).indices["n_nuclei"] == pytest.approx(
        expected, rel=0.1
    )


def test_tissue_without_nuclei_is_not_reported_as_pale():
    rgb = render_field("necrosis", size_um=250, mpp=0.5, seed=1, nuclei=False)[0]
    assert morphoslide.analyse(rgb, mpp=0.5).reason == ""
