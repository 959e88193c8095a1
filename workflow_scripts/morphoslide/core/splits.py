"""Cross-validation folds that keep each group, such as a patient, on one side of every split."""

import numpy as np


def assign_grouped_folds(
    labels: np.ndarray, groups: np.ndarray, seed: int, max_fold_count: int = 5
) -> np.ndarray:
    """Return each row's fold index, stratified by `labels`. Rows with equal `groups` share a fold.

    Groups are assigned in descending order of size, each to the fold with the smallest fraction so far of
    that group's classes.
    """
    group_indices = np.unique(groups, return_inverse=True)[1]
    class_indices = np.unique(labels, return_inverse=True)[1]
    counts = np.zeros((group_indices.max() + 1, class_indices.max() + 1))
    np.add.at(counts, (group_indices, class_indices), 1)
    group_fractions = counts / counts.sum(axis=0)
    group_count, class_count = counts.shape
    # The jitter lets seeds differ even where no two groups have the same size.
    jitter = np.random.default_rng(seed).uniform(0.5, 1, group_count)
    fold_fractions = np.zeros((min(max_fold_count, group_count), class_count))
    group_folds = np.empty(group_count, np.int64)
    for group in np.argsort(-group_fractions.max(axis=1) * jitter):
        overlaps = fold_fractions @ group_fractions[group]
        fold = np.lexsort((fold_fractions.sum(axis=1), overlaps))[0]
        group_folds[group] = fold
        fold_fractions[fold] += group_fractions[group]
    return group_folds[group_indices]


def assign_tuning_folds(labels: np.ndarray, groups: np.ndarray, seed: int) -> np.ndarray:
    """Return folds for tuning and calibration, each of which leaves every class to train on.

    A class that would lie in a single fold, as when one patient has all of it, is distributed row by row.
    """
    folds = assign_grouped_folds(labels, groups, seed)
    single_fold_labels = [label for label in np.unique(labels) if np.ptp(folds[labels == label]) == 0]
    for label in single_fold_labels:
        rows = np.flatnonzero(labels == label)
        folds[rows] = np.arange(len(rows)) % max(3, folds.max() + 1)
    return folds


def order_round_robin(keys: np.ndarray) -> np.ndarray:
    """Return the indices that take every key's first row, then every key's second, and so on."""
    order = np.argsort(keys, kind="stable")
    ranks = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return order[np.argsort(ranks, kind="stable")]


def sample_stratified(
    strata: np.ndarray, weights: np.ndarray, max_count: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted indices of at most `max_count` rows, and weights that preserve each stratum's sum.

    Each stratum gets an equal number of rows, or all its rows if it has fewer, so a rare one is not lost.
    """
    rng = np.random.default_rng(seed)
    samples = [np.zeros(0, np.intp)]
    new_weights = np.zeros(len(strata))
    rows_by_stratum = sorted((np.flatnonzero(strata == stratum) for stratum in np.unique(strata)), key=len)
    for index, rows in enumerate(rows_by_stratum):
        quota = (max_count - sum(map(len, samples))) // (len(rows_by_stratum) - index)
        sample = rng.permutation(rows)[:quota]
        new_weights[sample] = weights[sample] * weights[rows].sum() / weights[sample].sum()
        samples.append(sample)
    indices = np.sort(np.concatenate(samples))
    return indices, new_weights[indices]
