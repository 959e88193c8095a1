"""A model whose classes are tissue patterns, which is applied like any other."""

from dataclasses import replace

import numpy as np

from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.model.bundle import Model
from morphoslide.nuclei.segmenters import SegmentationSettings
from morphoslide.tissue.patterns import cluster_patches


def find_patterns(vectors: np.ndarray, segmentation: SegmentationSettings, block_px: int, seed: int) -> Model:
    """Return a model of the clusters of `vectors`, from `sample_patches`. Raise InputError if too few."""
    patterns = cluster_patches(vectors, seed)
    metadata = replace(
        Model.from_segmentation(Hyperparameters("fine", seed=seed), segmentation, block_px).metadata,
        is_pattern_model=True,
        classes=patterns.names,
        class_counts=patterns.patch_counts,
    )
    return Model(metadata, None, patterns.classifier)
