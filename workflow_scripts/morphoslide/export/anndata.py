"""Export AnnData, for scanpy and squidpy. Requires the `anndata` extra."""

from collections.abc import Sequence
from pathlib import Path

import anndata
import numpy as np
import pandas as pd

from morphoslide.annotations.provenance import NUCLEUS_ID
from morphoslide.core.classes import UNFAMILIAR
from morphoslide.core.hdf5 import create_hdf5
from morphoslide.core.tables import TEXT_COLUMNS
from morphoslide.nuclei.columns import CELL_TYPES, FEATURES, UNITS

_DECIMAL_PATTERN = r"[+-]?(0|[1-9]\d*)?(\.\d+)?"
_MAX_EXACT_DIGIT_COUNT = 15


def build_cohort_anndata(table: pd.DataFrame, units: dict[str, str]) -> anndata.AnnData:
    """Convert `table`, slides.tsv or patients.tsv, with a variable for each index in `units`."""
    table = table.set_index(table.columns[0])
    return _build_anndata(table, list(units), list(units.values()), np.float64)


def build_nuclei_anndata(
    nuclei: pd.DataFrame | None, scan_mpp: float, slide_id: str = "image"
) -> anndata.AnnData:
    """Convert `nuclei`, or None for an excluded slide, with the 15 features as the variables.

    obsm["spatial"] has x and y in microns, from the level-0 pixel size `scan_mpp`. Observations are named
    SLIDE_ID:NUCLEUS_ID, so that they stay unique when slides are concatenated.
    """
    if nuclei is None:
        nuclei = pd.DataFrame(columns=["x", "y", *FEATURES], index=pd.RangeIndex(0), dtype=float)
        # anndata.concat drops the columns that one file lacks.
        nuclei = nuclei.assign(
            cell_type=pd.Categorical([], CELL_TYPES), tissue_class=pd.Categorical([], [UNFAMILIAR])
        )
    identifiers = {"slide_id": pd.Categorical([slide_id]).repeat(len(nuclei)), NUCLEUS_ID: nuclei.index}
    observation_names = (f"{slide_id}:" + nuclei.index.astype(str)).rename(None)
    table = nuclei.assign(**identifiers).set_axis(observation_names)
    data = _build_anndata(table, FEATURES, list(UNITS.values()), np.float32)
    data.obsm["spatial"] = nuclei[["x", "y"]].to_numpy(float) * scan_mpp
    return data


def _is_losslessly_numeric(texts: pd.Series) -> bool:
    """Return whether `texts` are plain decimals that floats keep exact and distinct, unlike 007 or 1E2."""
    return bool(
        texts.str.fullmatch(_DECIMAL_PATTERN).all()
        and texts.str.count(r"\d").between(1, _MAX_EXACT_DIGIT_COUNT).all()
        and texts.nunique() == texts.astype(float).nunique()
    )


def _build_anndata(
    table: pd.DataFrame, variables: Sequence[str], units: list[str], dtype: type
) -> anndata.AnnData:
    """Store the `variables` columns of `table` in X, as `dtype`, and its other columns in `obs`."""
    obs = table.drop(columns=list(variables)).set_axis(table.index.astype(str))
    for name in obs.select_dtypes([object, "str"]):
        column = obs[name].replace("", None)
        texts = column.dropna().astype(str)
        # The sheet's columns are text. Others contain numbers or booleans, with gaps for excluded slides.
        is_text = pd.api.types.infer_dtype(column) == "string"
        if name in TEXT_COLUMNS or (is_text and not _is_losslessly_numeric(texts)):
            obs[name] = pd.Categorical(texts.reindex(column.index))
        else:
            obs[name] = column.astype(float)
    # HDF5 would interpret a slash as a group separator.
    obs.columns = obs.columns.str.replace("/", "|")
    values = table[list(variables)].to_numpy(dtype, na_value=np.nan)
    return anndata.AnnData(values, obs, pd.DataFrame({"unit": units}, index=list(variables)))


def write_anndata(path: Path, data: anndata.AnnData) -> None:
    # `write_h5ad` crashes the interpreter when the disk is full.
    data.strings_to_categoricals()
    with create_hdf5(path) as file:
        anndata.io.write_elem(file, "/", data)
