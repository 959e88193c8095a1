"""Paths of the weights that every model file embeds, other than the segmenter's weights."""

from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
OVERVIEW_NETWORK = _PACKAGE_DIRECTORY / "slides/data/overview.onnx"
# One row per column of `NucleusDescriber.compute_base_features`.
# Trained by `morphoslide train-network --network types`.
CELL_TYPE_WEIGHTS = _PACKAGE_DIRECTORY / "nuclei/data/cell-types.txt"

# Model files of formats 1 and 2 use these files without embedding them, so these files never change.
FORMAT_2_OVERVIEW_NETWORK = _PACKAGE_DIRECTORY / "model/data/format2/overview.onnx"
FORMAT_2_TISSUE_NETWORK = _PACKAGE_DIRECTORY / "model/data/format2/tissue.onnx"
FORMAT_2_CELL_TYPE_WEIGHTS = _PACKAGE_DIRECTORY / "model/data/format2/cell-types.txt"
