"""Find annotations that the other slides contradict: mirrored, shifted, rescaled, misassigned or swapped.

Held-out errors cannot do this, since a faulty annotation also trains the models that score the sound ones.
Here each pair of classes is contrasted within a slide, which cancels its stain, and a linear discriminant
from other patients' contrasts ranks its squares. It is cheap enough to refit without each suspect.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
from sklearn.preprocessing import normalize

from morphoslide.tissue.dataset import TrainingDataset

# The fewest rows that a class needs on a slide to be compared, and the most that are sampled from it.
MIN_ROW_COUNT = 10
MAX_ROW_COUNT = 300
MAX_TOTAL_ROW_COUNT = 30_000
# A contradiction needs two patients whose annotations agree, and a third whose annotation does not.
MIN_PATIENT_COUNT = 3
# The reference is the set of slides that defines the discriminant of a pair of classes. A slide with a lower
# AUC than this is removed from it, provided that a majority of the slides remains.
MIN_SLIDE_AUC = 0.75
# A pair of classes is skipped if the median AUC of its reference slides is below this.
MIN_REFERENCE_AUC = 0.7
# That median is capped here, so that very easy slides do not make a correct but hard one seem contradicted.
MAX_REFERENCE_AUC = 0.8
# Agreement is 1 at the reference's median AUC, 0 at chance, and negative for swapped classes.
# A slide is contradicted if its weighted mean over pairs of classes, or its worst pair, is below these.
MIN_MEAN_AGREEMENT = 0.45
MIN_PAIR_AGREEMENT = -0.5
_RIDGE = 1.0


@dataclass(frozen=True, eq=False)
class _Contrast:
    """The whitened features of two classes on one slide."""

    slide_id: str
    group: str
    first: np.ndarray
    second: np.ndarray
    difference: np.ndarray  # of their means

    def compute_auc(self, reference: Sequence[_Contrast]) -> float:
        """Return how often the other patients of `reference` rank a row of `first` above one of `second`."""
        direction = np.sum([other.difference for other in reference if other.group != self.group], axis=0)
        first_scores = self.first @ direction
        second_scores = np.sort(self.second @ direction)
        ranks = [np.searchsorted(second_scores, first_scores, side) for side in ("left", "right")]
        return float(np.mean(ranks) / len(second_scores))


def find_contradicted_slides(dataset: TrainingDataset, seed: int) -> list[str]:
    """Return the ids of the slides in `dataset` whose annotation the other patients' slides contradict."""
    rows = _sample_rows(dataset.drop_model_output().table, seed)
    if rows["group"].nunique() < MIN_PATIENT_COUNT:
        return []
    features = _read_whitened_features(dataset, rows)
    slide_groups = dict(zip(rows["slide_id"], rows["group"], strict=True))
    contrasts: dict[tuple[str, str], list[_Contrast]] = {}
    for slide_id, indices in rows.groupby("slide_id").indices.items():
        labels = rows["label"].to_numpy()[indices]
        by_class = {label: features[indices[labels == label]] for label in sorted(set(labels))}
        for pair in combinations(by_class, 2):
            first, second = (by_class[label] for label in pair)
            difference = first.mean(axis=0) - second.mean(axis=0)
            contrast = _Contrast(slide_id, slide_groups[slide_id], first, second, difference)
            contrasts.setdefault(pair, []).append(contrast)
    agreements = pd.DataFrame(
        [
            (contrast.slide_id, agreement, min(len(contrast.first), len(contrast.second)))
            for pair_contrasts in contrasts.values()
            for contrast, agreement in _compute_agreements(pair_contrasts).items()
        ],
        columns=["slide_id", "agreement", "row_count"],
    )
    return [
        slide_id
        for slide_id, pairs in agreements.groupby("slide_id")
        if np.average(pairs["agreement"], weights=pairs["row_count"]) < MIN_MEAN_AGREEMENT
        or pairs["agreement"].min() < MIN_PAIR_AGREEMENT
    ]


def describe_contradictions(slide_ids: Collection[str]) -> str:
    """Return the note on the result of `find_contradicted_slides`, or "" if it is empty."""
    if not slide_ids:
        return ""
    return (
        f"The other slides contradict the annotation of {', '.join(slide_ids)}. Check for a mirrored, "
        "shifted or rescaled annotation, another slide's file, or swapped classes. A model that trains on "
        "it is worse on correctly annotated slides too."
    )


def _sample_rows(table: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Return a bounded sample of the squares that are mostly one class, where a slide has enough of it."""
    keys = ["slide_id", "label"]
    filled = table[(table["slide_id"] != "") & (table["share"] > 0.5)]
    filled = filled[filled.groupby(keys)["share"].transform("size") >= MIN_ROW_COUNT]
    by_class = filled.sample(frac=1, random_state=seed).groupby(keys)
    row_count = np.clip(MAX_TOTAL_ROW_COUNT // max(1, by_class.ngroups), MIN_ROW_COUNT, MAX_ROW_COUNT)
    return by_class.head(row_count).sort_index()


def _read_whitened_features(dataset: TrainingDataset, rows: pd.DataFrame) -> np.ndarray:
    """Return the features of `rows`, whitened by their covariance within a class of a slide."""
    extractor = dataset.grid.extractor
    # Wide neighbourhoods are omitted, since they blur the class borders that reveal a shifted annotation.
    scales = extractor.local_scales
    features = np.concatenate([fields.appearance[:, scales] for fields in dataset.source.read_batches(rows)])
    features = features.reshape(len(rows), -1).astype(np.float32)
    deviations = features.std(axis=0)
    features /= deviations + 0.1 * deviations.mean() + 1e-6
    if extractor.feature_weights is not None:
        features *= extractor.feature_weights[scales].ravel()
    strata = rows.groupby(["slide_id", "label"]).ngroup().to_numpy()
    residuals = features - pd.DataFrame(features).groupby(strata).transform("mean").to_numpy()
    variances, axes = np.linalg.eigh(residuals.T @ residuals / len(rows))
    return np.asarray(features @ (axes / np.sqrt(variances + _RIDGE)))


def _compute_agreements(contrasts: list[_Contrast]) -> dict[_Contrast, float]:
    """Return each slide's agreement on one pair of classes, or nothing if no majority agrees on it."""
    if len({contrast.group for contrast in contrasts}) < MIN_PATIENT_COUNT:
        return {}
    reference = contrasts
    while True:
        aucs = [contrast.compute_auc(reference) for contrast in reference]
        # A slide with swapped classes can invert a correct slide's AUC as fully as its own. So among slides
        # with a low AUC, the one whose `difference` is least aligned with the others' is removed.
        directions = normalize([contrast.difference for contrast in reference])
        similarities = directions @ directions.sum(axis=0)
        worst_index = np.argmin(np.where(np.less(aucs, MIN_SLIDE_AUC), similarities, np.inf))
        remaining = [contrast for index, contrast in enumerate(reference) if index != worst_index]
        is_majority = 2 * len(remaining) > len(contrasts) and len({other.group for other in remaining}) > 1
        if min(aucs) >= MIN_SLIDE_AUC or not is_majority:
            break
        reference = remaining
    reference_auc = min(float(np.median(aucs)), MAX_REFERENCE_AUC)
    if reference_auc < MIN_REFERENCE_AUC:
        return {}
    return {
        contrast: (contrast.compute_auc(reference) - 0.5) / (reference_auc - 0.5) for contrast in contrasts
    }
