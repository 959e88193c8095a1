"""Numerical functions that several classifiers share."""

import numpy as np


def compute_softmax(logits: np.ndarray, *, min_log_ratio: float | None = None) -> np.ndarray:
    """Return the float32 softmax of each row of `logits`.

    With `min_log_ratio`, no probability is below exp(`min_log_ratio`) times the largest of its row.
    """
    log_ratios = logits - logits.max(axis=1, keepdims=True)
    if min_log_ratio is not None:
        log_ratios = np.maximum(log_ratios, min_log_ratio)
    ratios = np.exp(log_ratios, dtype=np.float32)
    return np.asarray(ratios / ratios.sum(axis=1, keepdims=True))
