"""Build a slide's training data for cell types from its point annotations."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from morphoslide.annotations.points import PointAnnotations
from morphoslide.cells.features import NucleusDescriber
from morphoslide.cells.matching import match_points
from morphoslide.cells.names import resolve_type_names
from morphoslide.core.errors import InputError
from morphoslide.core.networks import Weights
from morphoslide.extraction.nuclei_cache import open_nuclei_cache, read_feature, read_points, read_view
from morphoslide.nuclei.columns import CELL_TYPES

_UNLABELLED_SAMPLE_SIZE = 1000
# Annotation is exhaustive if at least `_MIN_EXHAUSTIVE_FRACTION` of the labelled nuclei's `_NEIGHBOUR_COUNT`
# nearest neighbours are labelled too.
_NEIGHBOUR_COUNT = 8
_MIN_EXHAUSTIVE_FRACTION = 0.5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CellTypeTrainingData:
    """The labelled nuclei of one slide, and a random sample of the unlabelled ones."""

    group: str  # the patient, or else the slide
    names: np.ndarray  # the cell type of each row of `descriptions`
    descriptions: np.ndarray
    unlabelled_descriptions: np.ndarray
    # Whether most neighbours of labelled nuclei are labelled too, so that the labels have the tissue's
    # proportions of cell types.
    is_exhaustive: bool = True
    unlabelled_weight: float = 1.0  # the number of nuclei that each unlabelled row represents
    is_model_output: np.ndarray | bool = False  # per point: an exported nucleus whose type is unchanged

    @classmethod
    def from_points(
        cls,
        cache_path: Path,
        annotation_path: Path,
        annotations: PointAnnotations,
        group: str,
        renaming: Mapping[str, str],
        qupath_crops: bool | None,
        base_weights: Weights | None = None,
    ) -> CellTypeTrainingData:
        """Match `annotations`, which were read from `annotation_path`, to the nuclei in `cache_path`.

        Raise InputError if points that are named as cell types miss the nuclei.
        """
        type_names = resolve_type_names(annotations.names, renaming)
        names = np.array([type_names[name] for name in annotations.names], object)
        is_used = names != ""
        points = annotations.points[is_used]
        names = names[is_used]
        with open_nuclei_cache(cache_path) as file:
            centroids = read_points(file, slice(None))
            radii_um = np.sqrt(read_feature(file, "size") / np.pi)
            area = read_view(file).area
            try:
                matches = match_points(points, centroids, radii_um, area, qupath_crops)
            except InputError as error:
                # Points may have another purpose, unless they are named as cell types.
                if set(names) & {*CELL_TYPES, *resolve_type_names(list(renaming), renaming).values()}:
                    raise InputError(f"{annotation_path}: {error}") from None
                log.warning("%s: %s They are not used.", annotation_path, error)
                matches = np.full(len(points), -1)
            labelled_rows, point_indices = _select_last_points(matches)
            unlabelled_rows = np.setdiff1d(np.arange(len(centroids)), labelled_rows)
            shuffled_rows = np.random.default_rng(0).permutation(unlabelled_rows)
            sampled_rows = np.sort(shuffled_rows[:_UNLABELLED_SAMPLE_SIZE])
            descriptions, unlabelled_descriptions = _describe_rows(
                NucleusDescriber(file, base_weights), labelled_rows, sampled_rows
            )
        match_count = np.count_nonzero(matches >= 0)
        log.info("%s: %d of %d points lie on a nucleus.", annotation_path, match_count, len(points))
        return cls(
            group,
            names[point_indices],
            descriptions,
            unlabelled_descriptions,
            is_exhaustive=_is_exhaustive(centroids, labelled_rows),
            unlabelled_weight=len(unlabelled_rows) / max(1, len(sampled_rows)),
            is_model_output=annotations.is_model_output[is_used][point_indices],
        )


def _select_last_points(matches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted rows of the nuclei in `matches`, and the index of the last point on each."""
    rows, reversed_indices = np.unique(matches[::-1], return_index=True)
    is_nucleus = rows >= 0
    return rows[is_nucleus], len(matches) - 1 - reversed_indices[is_nucleus]


def _describe_rows(describer: NucleusDescriber, *row_sets: np.ndarray) -> list[np.ndarray]:
    """Return the descriptions of each of the sorted `row_sets`, holding one batch in memory at a time."""
    parts_by_set: list[list[np.ndarray]] = [[] for _ in row_sets]
    for batch in describer.batches:
        descriptions = describer.describe_nuclei(batch)
        for parts, rows in zip(parts_by_set, row_sets, strict=True):
            batch_rows = rows[(rows >= batch.start) & (rows < batch.stop)]
            parts.append(descriptions[batch_rows - batch.start])
    return [np.concatenate(parts) for parts in parts_by_set]


def _is_exhaustive(centroids: np.ndarray, labelled_rows: np.ndarray) -> bool:
    if not len(labelled_rows):
        return True
    _, nearest = KDTree(centroids).query(centroids[labelled_rows], _NEIGHBOUR_COUNT + 1)
    neighbours = nearest[:, 1:]
    return bool(np.isin(neighbours, labelled_rows).mean() >= _MIN_EXHAUSTIVE_FRACTION)
