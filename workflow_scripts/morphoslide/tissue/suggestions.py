"""Locations to annotate next: typical ones of each pattern, or those where a model is least certain."""

from collections import Counter
from typing import Any

import cv2
import numpy as np
import pandas as pd

from morphoslide.core.classes import UNFAMILIAR
from morphoslide.tissue.class_map import ClassMap

SUGGESTION_UM = 160
MAX_SUGGESTION_COUNT = 48
_MIN_TISSUE_FRACTION = 0.7  # relative to the slide's fullest square
_MIN_CLASS_FRACTION = 0.3  # of a square's tissue
_PATIENT_DISCOUNT = 0.85  # a factor on the score, for each suggestion that its patient already has
COLUMNS = ["label", "score", "x", "y", "width", "height"]


def find_slide_suggestions(
    class_map: ClassMap, *, by_uncertainty: bool, annotated_squares: pd.DataFrame | None = None
) -> list[dict[str, Any]]:
    """Return the best square of each class, with `COLUMNS`, in level-0 pixels.

    None overlaps another, or `annotated_squares`. Its `score` is the fraction of it that has
    the class or, with `by_uncertainty`, the mean uncertainty of its patches.
    """
    grid = class_map.grid
    side = min(max(1, round(SUGGESTION_UM / class_map.square_um)), *grid.shape)

    def average_windows(values: np.ndarray) -> np.ndarray:
        """Return the mean of `values` in the window whose top left corner is at each index."""
        return cv2.blur(
            values.astype(np.float32), (side, side), anchor=(0, 0), borderType=cv2.BORDER_CONSTANT
        )

    fill_fractions = class_map.tissue_mm2 / grid.square_mm2
    tissue = average_windows(fill_fractions)
    is_annotated = np.zeros(grid.shape, bool)
    if annotated_squares is not None:
        is_annotated[annotated_squares["row"], annotated_squares["column"]] = True
    is_available = (tissue >= _MIN_TISSUE_FRACTION * tissue.max()) & (average_windows(is_annotated) < 1e-6)
    is_available[grid.shape[0] - side + 1 :] = False
    is_available[:, grid.shape[1] - side + 1 :] = False
    labels = np.where(class_map.unfamiliar, len(class_map.classes), class_map.labels)
    confidence = np.nan_to_num(class_map.probabilities.max(axis=2))
    uncertainty = average_windows(fill_fractions * np.where(class_map.unfamiliar, 1, 1 - confidence))
    xs = class_map.x_edges.tolist()
    ys = class_map.y_edges.tolist()
    names = [*class_map.classes, UNFAMILIAR] if by_uncertainty else class_map.classes
    suggestions = []
    for index, name in enumerate(names):
        class_fraction = average_windows(fill_fractions * (labels == index))
        is_candidate = is_available & (class_fraction > _MIN_CLASS_FRACTION * tissue)
        scores = np.where(is_candidate, uncertainty if by_uncertainty else class_fraction, -1)
        row, column = np.unravel_index(scores.argmax(), scores.shape)
        score = float(scores[row, column])
        if score >= 0:
            box = (xs[column], ys[row], xs[column + side] - xs[column], ys[row + side] - ys[row])
            suggestions.append(dict(zip(COLUMNS, (name, score, *box), strict=True)))
            is_available[max(0, row - side + 1) : row + side, max(0, column - side + 1) : column + side] = (
                False
            )
    return suggestions


def select_cohort_suggestions(
    candidates: list[dict[str, Any]], max_count: int = MAX_SUGGESTION_COUNT
) -> list[dict[str, Any]]:
    """Select up to `max_count` of `candidates`, which have a `patient_id`, round-robin over the classes.

    Each is the best candidate of the patients who have the fewest selections of that class.
    """
    remaining_by_label: dict[str, list[dict[str, Any]]] = {}
    for candidate in sorted(candidates, key=lambda candidate: candidate["label"]):
        remaining_by_label.setdefault(candidate["label"], []).append(candidate)
    patient_counts = Counter[str]()
    label_patient_counts = Counter[tuple[str, str]]()

    def compute_priority(candidate: dict[str, Any]) -> tuple[int, float]:
        patient_id = candidate["patient_id"]
        discounted_score = candidate["score"] * _PATIENT_DISCOUNT ** patient_counts[patient_id]
        return -label_patient_counts[candidate["label"], patient_id], discounted_score

    selected: list[dict[str, Any]] = []
    while any(remaining_by_label.values()) and len(selected) < max_count:
        for remaining in filter(None, remaining_by_label.values()):
            best = max(remaining, key=compute_priority)
            remaining.remove(best)
            selected.append(best)
            patient_counts[best["patient_id"]] += 1
            label_patient_counts[best["label"], best["patient_id"]] += 1
    return selected[:max_count]
