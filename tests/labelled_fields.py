"""Synthetic training datasets in memory, for the tests of models."""

import numpy as np
import pandas as pd

from morphoslide.core.networks import Weights
from morphoslide.extraction.feature_batch import FeatureBatch
from morphoslide.model.methods import BLOCKS, PATCHES
from morphoslide.nuclei.segmenters import SegmentationSettings
from morphoslide.tissue.dataset import MemorySource, TrainingDataset


def make_squares(labels, patients, **columns):
    squares = {"label": labels, "patient_id": patients, "group": patients, "slide_id": patients}
    defaults = {"image": "", "site": "", "scored": True, "compared": False, "share": 1.0, "on_edge": False}
    return pd.DataFrame(squares | defaults | {"is_model_output": False} | columns)


def make_dataset_from_fields(fields, squares, grid=BLOCKS):
    table = squares.assign(tissue_mm2=fields.tissue_mm2)
    return TrainingDataset(
        table,
        MemorySource(table.index.to_numpy(), fields),
        grid,
        SegmentationSettings("", Weights(), 0.5),
        200,
    )


def make_patch_dataset(rows, classes, groups):
    squares = make_squares(classes.astype(str), groups.astype(str))
    return make_dataset_from_fields(FeatureBatch.from_vectors(rows, np.ones(len(rows))), squares, PATCHES)
