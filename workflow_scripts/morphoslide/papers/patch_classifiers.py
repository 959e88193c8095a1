"""Paper B's six classifiers, tuned and fitted in time and memory that do not grow with the annotations."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.papers.coding import learn_sparse_dictionary
from morphoslide.papers.lasso import solve_lasso
from morphoslide.papers.pyramid_svm import fit_linear
from morphoslide.papers.scorers import (
    DictionaryScorer,
    Kernel,
    KernelScorer,
    LinearScorer,
    ScaledScorer,
    StandardScorer,
    append_constant,
)
from morphoslide.tissue.training_set import FitResult, TrainingSet

MAX_SUPPORT_VECTOR_COUNT = 3000
MAX_LANDMARK_COUNT = 800
MAX_TUNING_ROW_COUNT = 1500
MAX_SIGNALS_PER_CLASS = 1500
ATOMS_PER_CLASS = 64
# Multiples of the median squared distance. The smoothest is first, so that it wins a tie.
RBF_SIGMA_FACTORS = (4, 1, 0.25)
KDA_COMPONENT_COUNTS = (20, 50, 100, 200)
# The mixup rows added per training patch, and the range of the majority class's fraction in each.
MIXUP_ROWS_PER_PATCH = 0.3
MIXUP_FRACTION_RANGE = (0.5, 0.8)
INCOHERENCE_ROUND_COUNT = 5
REMOVED_ATOM_FRACTION = 0.05
# The reconstruction error grows with the number of patches, so the penalty's weight must too.
ETA_PER_PATCH = 0.0005

FitFunction = Callable[[TrainingSet], StandardScorer]
TuneFunction = Callable[[TrainingSet, Hyperparameters], FitFunction]


def fit_patches(training: TrainingSet, hyperparameters: Hyperparameters, *, tune: TuneFunction) -> FitResult:
    """Fit a patch classifier. `tune` runs once on the folds of `training`, and every fit reuses it."""
    vectors = training.vectors.astype(np.float64)
    mean = vectors.mean(axis=0)
    standard_deviation = vectors.std(axis=0)
    scale = np.where(standard_deviation > 0, standard_deviation, 1)

    def standardise_vectors(subset: TrainingSet) -> TrainingSet:
        return replace(subset, vectors=(subset.vectors - mean) / scale)

    fit_tuned = tune(standardise_vectors(training), hyperparameters)

    def fit_rows(rows: np.ndarray | slice) -> ScaledScorer:
        augmented = _add_mixup_rows(training.select_rows(rows), hyperparameters.seed)
        return ScaledScorer(mean, scale, fit_tuned(standardise_vectors(augmented)))

    def score_held_out() -> tuple[np.ndarray, np.ndarray]:
        return training.predict_out_of_fold(fit_rows, training.vectors), training.classes

    return FitResult(fit_rows(slice(None)), score_held_out)


def tune_sparse(training: TrainingSet, hyperparameters: Hyperparameters) -> FitFunction:
    return partial(_fit_dictionaries, hyperparameters=hyperparameters)


def tune_linear(training: TrainingSet, hyperparameters: Hyperparameters) -> FitFunction:
    return lambda subset: fit_linear(subset.vectors, subset.classes, subset.compute_weights())


def tune_polynomial(training: TrainingSet, hyperparameters: Hyperparameters, *, degree: int) -> FitFunction:
    return partial(
        _fit_svm, kernel=Kernel(degree, sigma=training.vectors.shape[1]), seed=hyperparameters.seed
    )


def tune_rbf(training: TrainingSet, hyperparameters: Hyperparameters) -> FitFunction:
    seed = hyperparameters.seed
    sample = training.sample_rows(MAX_TUNING_ROW_COUNT, seed)
    candidates = [partial(_fit_svm, kernel=kernel, seed=seed) for kernel in _list_rbf_kernels(sample)]
    return max(candidates, key=lambda fit: _compute_held_out_accuracy(sample, fit))


def _list_rbf_kernels(sample: TrainingSet) -> list[Kernel]:
    from scipy.spatial.distance import pdist

    median = float(np.median(pdist(sample.vectors, "sqeuclidean"))) or 1
    return [Kernel(degree=0, sigma=factor * median) for factor in RBF_SIGMA_FACTORS]


def tune_kda(training: TrainingSet, hyperparameters: Hyperparameters) -> FitFunction:
    seed = hyperparameters.seed
    sample = training.sample_rows(MAX_TUNING_ROW_COUNT, seed)
    # LDA needs several rows for each dimension, and a few dimensions for each class.
    max_component_count = max(2 * len(np.unique(sample.classes)), len(sample.classes) // 5)
    component_counts = sorted({min(count, max_component_count) for count in KDA_COMPONENT_COUNTS})
    landmarks = sample.sample_rows(MAX_LANDMARK_COUNT, seed).vectors
    accuracies = {}
    for kernel in _list_rbf_kernels(sample):
        # Kernel PCA uses no labels, so the tuning folds can share it.
        projected = _fit_kernel_pca(landmarks, kernel, component_counts[-1]).compute_scores(sample.vectors)
        for count in component_counts:
            truncated = replace(sample, vectors=projected[:, :count])
            accuracies[kernel, count] = _compute_held_out_accuracy(truncated, _fit_lda)
    best_kernel, best_count = max(accuracies, key=accuracies.__getitem__)

    def fit_tuned(subset: TrainingSet) -> KernelScorer:
        subset_landmarks = subset.sample_rows(MAX_LANDMARK_COUNT, seed).vectors
        return fit_kda(subset.vectors, subset.classes, subset_landmarks, best_kernel, best_count)

    return fit_tuned


def _fit_lda(training: TrainingSet) -> LinearScorer:
    weights, bias = _solve_lda(training.vectors, training.classes)
    return LinearScorer(weights.T, bias)


def _fit_svm(training: TrainingSet, kernel: Kernel, seed: int) -> KernelScorer:
    sample = training.sample_rows(MAX_SUPPORT_VECTOR_COUNT, seed)
    return fit_kernel_svm(sample.vectors, sample.classes, sample.compute_weights(), kernel)


def _fit_dictionaries(training: TrainingSet, hyperparameters: Hyperparameters) -> DictionaryScorer:
    seed = hyperparameters.seed
    sparsity = hyperparameters.sparsity
    classes = np.unique(training.classes)
    sample = training.sample_rows(MAX_SIGNALS_PER_CLASS * len(classes), seed)
    signals = [append_constant(sample.vectors[sample.classes == class_index]) for class_index in classes]
    # All dictionaries have one size, since a class with more atoms would reconstruct everything better.
    atom_count = min(ATOMS_PER_CLASS, *map(len, signals))
    dictionaries = [learn_sparse_dictionary(rows, atom_count, sparsity, seed) for rows in signals]
    reduce_coherence = (
        remove_shared_atoms if hyperparameters.incoherence == "removal" else penalise_shared_atoms
    )
    return DictionaryScorer(reduce_coherence(dictionaries, signals, sparsity), sparsity)


def _compute_held_out_accuracy(training: TrainingSet, fit: FitFunction) -> float:
    scores = training.predict_out_of_fold(lambda rows: fit(training.select_rows(rows)), training.vectors)
    return float(np.average(scores.argmax(axis=1) == training.classes, weights=training.compute_weights()))


def mix_patch_statistics(first: np.ndarray, second: np.ndarray, first_fractions: np.ndarray) -> np.ndarray:
    """Return the features of patches that take `first_fractions` of their pixels from `first`.

    The remaining pixels come from `second`. The columns are alternating means and variances.
    """
    fractions = first_fractions[:, None]
    mixed = fractions * first + (1 - fractions) * second
    mixed[:, 1::2] += fractions * (1 - fractions) * (first[:, ::2] - second[:, ::2]) ** 2
    return mixed


def _add_mixup_rows(training: TrainingSet, seed: int) -> TrainingSet:
    """Return `training`, plus mixtures of rows of different classes that are labelled by the majority class.

    A patch on a border between classes has more variance than the average of its parts. Without these rows
    it is assigned to the more textured class, and small foci of a smooth class shrink.
    """
    rng = np.random.default_rng(seed)
    majority = training.sample_rows(round(MIXUP_ROWS_PER_PATCH * len(training.classes)), seed)
    minority_rows = np.empty(len(majority.classes), np.int64)
    weights = training.compute_weights()
    for class_index in np.unique(majority.classes):
        is_in_class = majority.classes == class_index
        other_weights = weights * (training.classes != class_index)
        probabilities = other_weights / other_weights.sum()
        minority_rows[is_in_class] = rng.choice(len(probabilities), is_in_class.sum(), p=probabilities)
    majority_fractions = rng.uniform(*MIXUP_FRACTION_RANGE, len(minority_rows))
    mixed = mix_patch_statistics(majority.vectors, training.vectors[minority_rows], majority_fractions)
    return TrainingSet(
        np.concatenate([training.vectors, mixed]),
        np.concatenate([training.classes, majority.classes]),
        np.concatenate([training.tissue_mm2, majority.tissue_mm2]),
        np.concatenate([training.folds, majority.folds]),
    )


def _fit_kernel_pca(landmarks: np.ndarray, kernel: Kernel, component_count: int) -> KernelScorer:
    """Return a scorer whose scores are the projections onto the leading kernel principal components."""
    from sklearn.decomposition import KernelPCA

    gram = kernel(landmarks, landmarks)
    pca = KernelPCA(component_count, kernel="precomputed", eigen_solver="dense", remove_zero_eig=True).fit(
        gram
    )
    # Each axis sums to zero, so centring the kernel reduces to a bias from the Gram matrix's column means.
    axes = pca.eigenvectors_ / np.sqrt(pca.eigenvalues_)
    return KernelScorer(kernel, landmarks, axes, -gram.mean(axis=0) @ axes)


def _solve_lda(rows: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights (features, classes) and biases of linear discriminant analysis with equal priors."""
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    class_count = len(np.unique(classes))
    lda = LinearDiscriminantAnalysis("lsqr", priors=np.full(class_count, 1 / class_count)).fit(rows, classes)
    # For two classes, scikit-learn gives a single discriminant.
    signs = np.array([-0.5, 0.5]) if class_count == 2 else 1
    return lda.coef_.T * signs, lda.intercept_ * signs


def fit_kda(
    rows: np.ndarray, classes: np.ndarray, landmarks: np.ndarray, kernel: Kernel, component_count: int
) -> KernelScorer:
    """Fit kernel discriminant analysis: kernel PCA of `landmarks`, then LDA of the projected `rows`."""
    pca = _fit_kernel_pca(landmarks, kernel, component_count)
    weights, bias = _solve_lda(pca.compute_scores(rows), classes)
    return KernelScorer(kernel, landmarks, pca.weights @ weights, pca.bias @ weights + bias)


def fit_kernel_svm(
    rows: np.ndarray, classes: np.ndarray, row_weights: np.ndarray, kernel: Kernel
) -> KernelScorer:
    """Fit one-vs-rest SVMs with C = 1. The whole Gram matrix is in memory, so callers must limit `rows`."""
    from sklearn.svm import SVC

    gram = kernel(rows, rows)
    svms = [
        SVC(kernel="precomputed").fit(gram, classes == class_index, row_weights)
        for class_index in np.unique(classes)
    ]
    weights = np.zeros((len(rows), len(svms)))
    for column, svm in enumerate(svms):
        weights[svm.support_, column] = svm.dual_coef_[0]
    is_support_vector = weights.any(axis=1)
    bias = np.concatenate([svm.intercept_ for svm in svms])
    return KernelScorer(kernel, rows[is_support_vector], weights[is_support_vector], bias)


def compute_coherences(dictionaries: list[np.ndarray]) -> list[np.ndarray]:
    """Return, for each of `dictionaries`, each atom's largest absolute cosine with an atom of another."""
    normalised = [
        atoms / np.maximum(np.linalg.norm(atoms, axis=1, keepdims=True), 1e-12) for atoms in dictionaries
    ]
    return [
        np.abs(atoms @ _stack_other_atoms(normalised, class_index).T).max(axis=1)
        for class_index, atoms in enumerate(normalised)
    ]


def remove_shared_atoms(
    dictionaries: list[np.ndarray], signals: list[np.ndarray], sparsity: float
) -> list[np.ndarray]:
    """Repeatedly remove each class's most coherent atoms, and update the rest on that class's `signals`."""
    for _ in range(INCOHERENCE_ROUND_COUNT):
        pruned = [
            atoms[np.argsort(coherences)[: len(atoms) - round(REMOVED_ATOM_FRACTION * len(atoms))]]
            for atoms, coherences in zip(dictionaries, compute_coherences(dictionaries), strict=True)
        ]
        dictionaries = update_dictionaries(pruned, signals, sparsity, eta=0)
    return dictionaries


def penalise_shared_atoms(
    dictionaries: list[np.ndarray], signals: list[np.ndarray], sparsity: float
) -> list[np.ndarray]:
    eta = ETA_PER_PATCH * min(map(len, signals))
    for _ in range(INCOHERENCE_ROUND_COUNT):
        dictionaries = update_dictionaries(dictionaries, signals, sparsity, eta)
    return dictionaries


def update_dictionaries(
    dictionaries: list[np.ndarray], signals: list[np.ndarray], sparsity: float, eta: float
) -> list[np.ndarray]:
    """Run one pass of block coordinate descent, over the codes and then each atom, on paper B's Eq. 2:

    sum_i (|X_i - A_i D_i|^2 + sparsity |A_i|_1) + eta sum_{i != j} |D_i D_j'|^2
    """
    updated = [atoms.astype(np.float64) for atoms in dictionaries]
    for class_index, atoms in enumerate(updated):
        codes = solve_lasso(signals[class_index], atoms, sparsity).to_dense(len(atoms)).astype(np.float64)
        code_gram = codes.T @ codes
        correlations = codes.T @ signals[class_index]
        other_atoms = _stack_other_atoms(updated, class_index)
        # The factor is 2 because every pair of classes is counted twice.
        penalties, axes = np.linalg.eigh(2 * eta * other_atoms.T @ other_atoms)
        for k in np.flatnonzero(np.diag(code_gram)):
            target = correlations[k] - code_gram[k] @ atoms + code_gram[k, k] * atoms[k]
            atoms[k] = axes @ _solve_in_unit_ball(code_gram[k, k] + np.maximum(penalties, 0), target @ axes)
    return updated


def _solve_in_unit_ball(diagonal: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return `target / (diagonal + mu)`, for the smallest mu >= 0 that gives a norm of at most 1."""
    from scipy.optimize import brentq

    def compute_slack(mu: float) -> float:
        return float(1 / np.sqrt(np.square(target / (diagonal + mu)).sum() + 1e-24) - 1)

    mu = 0 if compute_slack(0) >= 0 else brentq(compute_slack, 0, 2 * np.linalg.norm(target))
    return target / (diagonal + mu)


def _stack_other_atoms(dictionaries: list[np.ndarray], class_index: int) -> np.ndarray:
    return np.concatenate(dictionaries[:class_index] + dictionaries[class_index + 1 :])
