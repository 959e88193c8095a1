"""Scores of a predicted instance segmentation against an annotated one."""

import numpy as np

SCORES = ("dice", "aji", "pq", "precision", "recall", "f1")


def score_labels(truth: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """Return the `SCORES` of the label image `predicted` against `truth`, each from 0 to 1.

    Id 0 is background; other ids are arbitrary.

    Dice is of all nuclear pixels. In the aggregated Jaccard index (Kumar et al. 2017) each true nucleus
    takes the prediction with the highest IoU, and unused predictions join the union. The other four count
    matches at IoU > 0.5. A ratio with nothing to count, such as precision without predictions, is 1 if both
    images are empty and otherwise 0.
    """
    if truth.shape != predicted.shape:
        raise ValueError(f"Labels of shapes {truth.shape} and {predicted.shape} cannot be compared.")
    if not truth.any() or not predicted.any():
        return dict.fromkeys(SCORES, float(not truth.any() and not predicted.any()))
    true_ids, true_areas = np.unique(truth[truth != 0], return_counts=True)
    predicted_ids, predicted_areas = np.unique(predicted[predicted != 0], return_counts=True)
    is_overlap = (truth != 0) & (predicted != 0)
    true_pixel_indices = np.searchsorted(true_ids, truth[is_overlap])
    predicted_pixel_indices = np.searchsorted(predicted_ids, predicted[is_overlap])
    pair_keys = true_pixel_indices * len(predicted_ids) + predicted_pixel_indices
    pairs, intersection = np.unique(pair_keys, return_counts=True)
    true_indices, predicted_indices = np.divmod(pairs, len(predicted_ids))
    union = true_areas[true_indices] + predicted_areas[predicted_indices] - intersection
    iou = intersection / union

    by_iou = np.argsort(-iou, kind="stable")
    best = by_iou[np.unique(true_indices[by_iou], return_index=True)[1]]
    unpaired_area = (
        np.delete(true_areas, true_indices[best]).sum()
        + np.delete(predicted_areas, predicted_indices[best]).sum()
    )
    matched_iou = iou[iou > 0.5]
    mean_count = (len(true_ids) + len(predicted_ids)) / 2
    return {
        "dice": float(2 * intersection.sum() / (true_areas.sum() + predicted_areas.sum())),
        "aji": float(intersection[best].sum() / (union[best].sum() + unpaired_area)),
        "pq": float(matched_iou.sum() / mean_count),
        "precision": len(matched_iou) / len(predicted_ids),
        "recall": len(matched_iou) / len(true_ids),
        "f1": len(matched_iou) / mean_count,
    }
