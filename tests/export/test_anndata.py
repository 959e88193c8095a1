import anndata
import numpy as np
import pandas as pd
import pytest

from morphoslide.export.anndata import build_cohort_anndata, build_nuclei_anndata, write_anndata
from morphoslide.nuclei.columns import CELL_TYPES, FEATURES


def round_trip_anndata(path, data):
    write_anndata(path, data)
    return anndata.read_h5ad(path)


def export_column(tmp_path, values):
    table = pd.DataFrame({"slide_id": ["1E2", "10E1"], "tissue_mm2": [1.0, 2.0], "extra": values})
    data = round_trip_anndata(tmp_path / "slides.h5ad", build_cohort_anndata(table, {"tissue_mm2": "mm^2"}))
    assert data.obs_names.tolist() == ["1E2", "10E1"]
    return data.obs["extra"]


@pytest.mark.parametrize("dtype", [object, "str"])
@pytest.mark.parametrize(
    "texts",
    [
        ["20240000000000001", "20240000000000002"],
        ["1E2", "10E1"],
        ["1.1", "1.10"],
        ["007", "8"],
        ["inf", "nan"],
        ["-", "1"],
    ],
    ids=str,
)
def test_text_that_floats_would_change_stays_text(tmp_path, texts, dtype):
    assert export_column(tmp_path, pd.Series(texts, dtype=dtype)).tolist() == texts


@pytest.mark.parametrize(
    ("values", "expected"),
    [(["-0.5", ""], [-0.5, np.nan]), (["", ""], [np.nan, np.nan]), ([True, None], [1, np.nan])],
)
def test_plain_numbers_become_floats(tmp_path, values, expected):
    np.testing.assert_array_equal(export_column(tmp_path, values).to_numpy(float), expected)


@pytest.mark.filterwarnings("error:Observation names are not unique")
def test_nuclei_of_several_slides_concatenate(tmp_path):
    nuclei = pd.DataFrame(1.0, pd.RangeIndex(1, 3, name="id"), ["x", "y", *FEATURES]).assign(
        cell_type=pd.Categorical(CELL_TYPES[:2], CELL_TYPES),
        p_lymphocyte=0.5,
        tissue_class=pd.Categorical(["1E2", "10E1"]),
    )
    files = [
        round_trip_anndata(tmp_path / f"{slide_id}.h5ad", build_nuclei_anndata(table, 0.5, slide_id))
        for slide_id, table in {"1E2": nuclei, "excluded": None, "10E1": nuclei}.items()
    ]
    cohort = round_trip_anndata(tmp_path / "cohort.h5ad", anndata.concat(files, join="outer", merge="same"))
    assert cohort.obs_names.tolist() == ["1E2:1", "1E2:2", "10E1:1", "10E1:2"]
    assert cohort.obs["slide_id"].tolist() == ["1E2", "1E2", "10E1", "10E1"]
    assert cohort.obs["nucleus_id"].tolist() == [1, 2, 1, 2]
    assert cohort.obs["p_lymphocyte"].tolist() == [0.5] * 4
    assert cohort.obs["cell_type"].dtype == "category"
    assert cohort.obsm["spatial"].shape == (4, 2)
    assert anndata.concat(files).obs["tissue_class"].tolist() == ["1E2", "10E1"] * 2
