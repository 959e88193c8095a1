"""Fit the base cell-type classifier, which combines the network's types with shape and neighbourhood."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy.spatial import KDTree
from sklearn.linear_model import LogisticRegression

from morphoslide.analysis import extract_features, find_tissue
from morphoslide.cells.features import NucleusDescriber
from morphoslide.cells.matching import MATCH_RADIUS_UM
from morphoslide.extraction.nuclei_cache import open_nuclei_cache, read_points
from morphoslide.nuclei.segmenters import SegmentationSettings, load_weights
from morphoslide.nuclei.unet import NETWORK_MPP
from morphoslide.slides.reader import open_array
from morphoslide.training.public_data import read_point_annotated_images


def fit_type_weights(data_directory: Path) -> np.ndarray:
    """Return weights with a row for each of `NucleusDescriber`'s base features, and a column per type."""
    segmentation = SegmentationSettings("unet", load_weights("unet"), NETWORK_MPP)
    features = []
    targets = []
    with TemporaryDirectory() as directory:
        cache_path = Path(directory, "field.h5")
        for rgb, points_um, type_indices in read_point_annotated_images(data_directory):
            slide = open_array(rgb, NETWORK_MPP)
            extract_features(cache_path, slide, find_tissue(slide), segmentation, 1000)
            with open_nuclei_cache(cache_path) as file:
                distances, nearest = KDTree(points_um).query(read_points(file, slice(None)) * NETWORK_MPP)
                is_matched = distances <= MATCH_RADIUS_UM
                features.append(NucleusDescriber(file).compute_base_features(slice(None))[is_matched])
                targets.append(type_indices[nearest[is_matched]])
    regression = LogisticRegression(fit_intercept=False, max_iter=2000)
    return regression.fit(np.concatenate(features), np.concatenate(targets)).coef_.T
