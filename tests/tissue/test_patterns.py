import numpy as np
import pandas as pd

from morphoslide.extraction.neighbourhoods import FEATURE_WEIGHTS, TYPE_FRACTIONS
from morphoslide.model.patterns import find_patterns
from morphoslide.nuclei.segmenters import SegmentationSettings, load_weights


def compute_purity(features, truth):
    rows = features[:, None].repeat(len(FEATURE_WEIGHTS), 1).astype(np.float32)
    model = find_patterns(rows, SegmentationSettings("unet", load_weights("unet"), 0.5), 1000, 0)
    counts = pd.crosstab(model.classifier.predict(rows).probabilities.argmax(axis=1), truth)
    return counts.max(axis=1).sum() / len(rows)


def test_find_patterns_separates_by_cell_type_despite_larger_variation():
    rng = np.random.default_rng(0)
    epithelial = rng.random(2000) < 0.5
    features = rng.normal(size=(2000, 40)) @ rng.normal(size=(40, FEATURE_WEIGHTS.shape[1]))
    signal = 6 * epithelial + rng.normal(size=2000)
    with_type_signal, with_other_signal = (features.copy() for _ in range(2))
    with_type_signal[:, TYPE_FRACTIONS[1]] = with_other_signal[:, 0] = signal
    assert compute_purity(with_type_signal, epithelial) > 0.95
    assert compute_purity(with_other_signal, epithelial) < 0.7
