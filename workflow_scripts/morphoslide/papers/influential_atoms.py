"""Find the dictionary atoms that contribute most to each class's score, and representative nuclei."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from morphoslide.extraction.feature_batch import FeatureBatch
from morphoslide.papers.encoders import Encoder
from morphoslide.papers.scorers import LinearScorer

ATOMS_PER_CLASS = 3
NUCLEI_PER_ATOM = 10
_MAX_CANDIDATE_COUNT = 4000


@dataclass(frozen=True)
class InfluentialAtom:
    class_index: int
    nuclei: np.ndarray  # rows of the fields' descriptors


def find_influential_atoms(
    encoder: Encoder, scorer: LinearScorer, fields: FeatureBatch, classes: np.ndarray
) -> Iterator[InfluentialAtom]:
    """Yield each class's most influential atoms, among those that it uses more than the other classes do.

    `classes` has the class index of each of `fields`. An atom's contribution is its weight, times the
    difference in pooled code between the class's fields and the rest. The weight alone would favour atoms
    that almost no nucleus uses.
    """
    if not len(fields.descriptors):
        return
    atom_count = encoder.code_count
    pooled = encoder.transform(fields)[:, : encoder.BINS * atom_count]
    features = scorer.map_features(pooled)
    weights = (scorer.weights - scorer.weights.mean(axis=0))[:, : features.shape[1]]
    for class_index, class_weights in enumerate(weights):
        is_in_class = classes == class_index
        excess_usage = _subtract_class_means(pooled, is_in_class).reshape(-1, atom_count).sum(axis=0)
        feature_contributions = class_weights * _subtract_class_means(features, is_in_class)
        contributions = np.where(
            excess_usage > 0, feature_contributions.reshape(-1, atom_count).sum(axis=0), 0
        )
        top_atoms = [atom for atom in np.argsort(-contributions)[:ATOMS_PER_CLASS] if contributions[atom] > 0]
        if not top_atoms:
            continue
        class_nuclei = np.flatnonzero(np.repeat(is_in_class, fields.counts))
        candidates = np.random.default_rng(0).permutation(class_nuclei)[:_MAX_CANDIDATE_COUNT]
        activations = encoder.compute_activations(fields.descriptors[candidates])
        for atom in top_atoms:
            yield InfluentialAtom(class_index, candidates[_select_representative_rows(activations, atom)])


def _subtract_class_means(values: np.ndarray, is_in_class: np.ndarray) -> np.ndarray:
    """Return the mean row of `values` within the class, minus the mean row outside it."""
    return np.asarray(values[is_in_class].mean(axis=0) - values[~is_in_class].mean(axis=0))


def _select_representative_rows(activations: np.ndarray, atom: int) -> np.ndarray:
    """Select the rows where `atom` has the largest fraction of the code; raw magnitude favours debris."""
    active_rows = np.flatnonzero(activations[:, atom])
    fractions = activations[active_rows, atom] / activations[active_rows].sum(axis=1)
    return np.asarray(active_rows[np.argsort(-fractions, kind="stable")[:NUCLEI_PER_ATOM]])
