"""How slides that fail the quality checks appear in the tables, and that they do not train."""

import cv2
import numpy as np
import pytest

from morphoslide.core.tables import read_table
from morphoslide.synthetic.aperio import write_aperio
from morphoslide.synthetic.render import render_field
from studies import ANNOTATED, UNANNOTATED

COMPOSITION_COLUMNS = ["fraction_tumour", "entropy", "area_mm2_tumour", "nuclear_density_tumour"]
NUCLEAR_COLUMNS = ["n_nuclei", "nuclear_density", "median_nuclear_size"]


def simulate_dab_stain(rgb):
    """Recolour the tissue in `rgb` as if it were stained with DAB."""
    density = -np.log((rgb[..., 1:2] + 1.0) / 244).clip(None, 0)
    return (243 * np.exp(-density * (0.45, 0.95, 1.3))).astype(np.uint8)


@pytest.fixture(scope="module")
def flagged_study(finished_study, tmp_path_factory):
    study = finished_study.copy(tmp_path_factory.mktemp("quality") / "study")
    tumour = render_field("tumour", size_um=400, mpp=0.5, seed=3)[0]
    noise = np.random.default_rng(0).integers(80, size=(*tumour.shape[:2], 1), dtype=np.uint8)
    slides = {
        "dab": (simulate_dab_stain(tumour), 0.5),
        "strange": (cv2.blur(np.uint8([150, 40, 130]) + noise, (2, 2)), 0.5),
        "misscaled": (render_field("tumour", size_um=400, mpp=0.25, seed=3)[0], 0.25),
        "coarse": (render_field("tumour", size_um=400, mpp=0.8, seed=3)[0], 0.8),
    }
    for name, (rgb, mpp) in slides.items():
        write_aperio(study / f"slides/{name}.svs", rgb, mpp)
        study.edit_sheet(
            name, path=f"slides/{name}.svs", patient_id="P03" if name != "coarse" else "P04", site="far"
        )
    study.edit_sheet("misscaled", mpp="1.0")
    write_aperio(study / "slides/overridden.svs", simulate_dab_stain(tumour[::-1]), 0.5)
    study.edit_sheet("overridden", path="slides/overridden.svs", patient_id="P05", trusted="yes")
    return study, study.run().text


@pytest.mark.parametrize(
    ("slide", "expected_reason", "withheld_columns"),
    [
        ("dab", "not those of H&E", COMPOSITION_COLUMNS + NUCLEAR_COLUMNS),
        ("strange", "unfamiliar", COMPOSITION_COLUMNS),
        ("misscaled", "0.25", [*COMPOSITION_COLUMNS, *NUCLEAR_COLUMNS, "tissue_mm2"]),
    ],
)
def test_flagged_slide_has_reason_and_no_composition(flagged_study, slide, expected_reason, withheld_columns):
    study, terminal = flagged_study
    row = study.read_slides().loc[slide]
    assert row[withheld_columns].isna().all()
    assert expected_reason in row["reason"]
    assert not row["in_patient_indices"]
    assert f"{slide}: {row['reason']}" in terminal
    assert slide not in (study / "results/report/figures/composition.tsv").read_text()


def test_patient_indices_exclude_flagged_slides(flagged_study, finished_study):
    patient = read_table(flagged_study[0] / "results/patients.tsv").set_index("patient_id").loc["P03"]
    assert patient["n_slides"] == 1
    assert (
        patient[COMPOSITION_COLUMNS + NUCLEAR_COLUMNS].tolist()
        == finished_study.read_slides().loc[UNANNOTATED, COMPOSITION_COLUMNS + NUCLEAR_COLUMNS].tolist()
    )


def test_coarse_scan_has_no_nuclear_indices_and_trusted_slide_keeps_all(flagged_study):
    slides = flagged_study[0].read_slides()
    assert slides.loc["coarse", NUCLEAR_COLUMNS].isna().all()
    assert "too coarse" in slides.loc["coarse", "reason"]
    assert slides.loc["overridden", ["reason", "is_he", "in_patient_indices"]].tolist() == ["", False, True]


def test_flagged_slide_cannot_train(study):
    study.edit_sheet(ANNOTATED[1], mpp="1.0")
    text = study.expect_refusal(f"results/work/labels/fine/{ANNOTATED[1]}.h5").text
    assert f"{ANNOTATED[1]} has an annotation but cannot be used" in text
