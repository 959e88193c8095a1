import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from sklearn.decomposition import KernelPCA, sparse_encode
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, LinearSVC

from labelled_fields import make_patch_dataset
from morphoslide.annotations.labels import sample_training_squares
from morphoslide.core import hdf5
from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.model.bundle import Model
from morphoslide.model.methods import METHODS, PATCHES
from morphoslide.papers import patch_classifiers
from morphoslide.papers.coding import learn_sparse_dictionary
from morphoslide.papers.patch_classifiers import (
    _solve_in_unit_ball,
    compute_coherences,
    fit_kda,
    fit_kernel_svm,
    mix_patch_statistics,
    penalise_shared_atoms,
    remove_shared_atoms,
    update_dictionaries,
)
from morphoslide.papers.patch_experiments import assign_leave_one_out_folds, predict_held_out_classes
from morphoslide.papers.pyramid_svm import fit_linear
from morphoslide.papers.scorers import DictionaryScorer, Kernel, append_constant, deserialise_scorer


def make_blobs(classes=3, rows_per_class=60, separation=1.0, seed=0):
    centres = np.random.default_rng(99).normal(0, separation, (classes, 14))
    labels = np.tile(np.arange(classes), rows_per_class)
    return centres[labels] + np.random.default_rng(seed).normal(size=(len(labels), 14)), labels


PATCH_CLASSIFIERS = [name.removeprefix("patch-") for name in METHODS if METHODS[name].grid is PATCHES]


def round_trip_scorer(scorer, directory):
    hdf5.save_values(directory / "scorer.h5", "test", {"scorer": scorer.to_tree()})
    return deserialise_scorer(hdf5.load_value(directory / "scorer.h5", "test", "scorer"))


def fit_model(rows, classes, method):
    return Model.fit(
        make_patch_dataset(rows, classes, np.arange(len(rows)) * 4 // len(rows)), Hyperparameters(method)
    )


@pytest.mark.parametrize(
    ("kernel", "svm"),
    [
        (Kernel(0, 20), SVC(gamma=1 / 20)),
        (Kernel(2, 14), SVC(kernel="poly", degree=2, gamma=1 / 14, coef0=1)),
        (Kernel(3, 14), SVC(kernel="poly", degree=3, gamma=1 / 14, coef0=1)),
    ],
)
def test_stored_kernel_svm_matches_scikit_learn(kernel, svm, tmp_path):
    rows, classes = make_blobs(separation=0.4)
    test_rows, _ = make_blobs(separation=0.4, seed=1)
    scorer = round_trip_scorer(fit_kernel_svm(rows, classes, np.ones(len(rows)), kernel), tmp_path)
    expected = OneVsRestClassifier(svm).fit(rows, classes)
    np.testing.assert_allclose(
        scorer.compute_scores(test_rows), expected.decision_function(test_rows), atol=5e-3
    )
    assert np.array_equal(scorer.compute_scores(test_rows).argmax(axis=1), expected.predict(test_rows))


@pytest.mark.parametrize("count", [2, 4])
def test_stored_kda_matches_scikit_learn(count, tmp_path):
    rows, classes = make_blobs(count, separation=0.4)
    test_rows, _ = make_blobs(count, separation=0.4, seed=1)
    scorer = round_trip_scorer(fit_kda(rows, classes, rows, Kernel(0, 30), 20), tmp_path)
    expected = make_pipeline(KernelPCA(20, kernel="rbf", gamma=1 / 30), LinearDiscriminantAnalysis("lsqr"))
    odds = np.exp(scorer.compute_scores(test_rows))
    np.testing.assert_allclose(
        odds / odds.sum(axis=1, keepdims=True),
        expected.fit(rows, classes).predict_proba(test_rows),
        atol=1e-6,
    )


def test_dictionary_scores_match_minimum_lasso_objective():
    rows, _ = make_blobs(rows_per_class=10)
    rng = np.random.default_rng(0)
    dictionaries = [
        atoms / np.linalg.norm(atoms, axis=1, keepdims=True) for atoms in rng.normal(size=(2, 30, 15))
    ]
    errors = np.exp(-DictionaryScorer(dictionaries, 0.15).compute_scores(rows))
    for actual, atoms in zip(errors.T, dictionaries, strict=True):
        codes = sparse_encode(append_constant(rows), atoms, algorithm="lasso_lars", alpha=0.075)
        expected = np.square(append_constant(rows) - codes @ atoms).sum(axis=1) + 0.15 * np.abs(codes).sum(
            axis=1
        )
        np.testing.assert_allclose(actual, expected, rtol=1e-3)


@pytest.fixture(scope="module")
def similar_classes():
    """Three classes whose features, as real ones do, vary mostly in a few shared directions."""
    rows, classes = make_blobs(rows_per_class=300)
    signals = [append_constant(rows[classes == index] * 2 * 0.6 ** np.arange(14)) for index in range(3)]
    return signals, [learn_sparse_dictionary(class_rows, 32, 0.15, 0) for class_rows in signals]


@pytest.mark.parametrize("reduce_coherence", [remove_shared_atoms, penalise_shared_atoms])
def test_incoherence_lowers_coherence_more_than_plain_retraining(similar_classes, reduce_coherence):
    signals, baseline = similar_classes
    after = np.concatenate(compute_coherences(reduce_coherence(baseline, signals, 0.15))).mean()
    for _ in range(5):
        baseline = update_dictionaries(baseline, signals, 0.15, eta=0)
    assert after < np.concatenate(compute_coherences(baseline)).mean() - 0.02


def test_update_dictionaries_lowers_objective(similar_classes):
    signals, dictionaries = similar_classes

    def compute_objective(dictionaries):
        errors = [
            np.exp(-DictionaryScorer([atoms], 0.15).compute_scores(rows[:, :-1]))
            for atoms, rows in zip(dictionaries, signals, strict=True)
        ]
        incoherence = sum(np.square(a @ b.T).sum() for a in dictionaries for b in dictionaries if a is not b)
        return np.sum(errors) + incoherence

    values = [compute_objective(dictionaries)]
    for _ in range(3):
        dictionaries = update_dictionaries(dictionaries, signals, 0.15, eta=1)
        values.append(compute_objective(dictionaries))
    assert (np.diff(values) < 0).all()


@pytest.mark.parametrize("size", [0.1, 10])
def test_an_atoms_update_is_the_constrained_minimum(size):
    rng = np.random.default_rng(0)
    diagonal = rng.uniform(1, 5, 6)
    target = rng.normal(0, size, 6)
    ball = {"type": "ineq", "fun": lambda d: 1 - d @ d}
    best = minimize(lambda d: d @ (diagonal * d) - 2 * target @ d, np.zeros(6), constraints=ball, tol=1e-10)
    np.testing.assert_allclose(_solve_in_unit_ball(diagonal, target), best.x, atol=1e-4)


def test_mixed_patch_has_moments_of_pooled_pixels():
    rng = np.random.default_rng(0)
    first = rng.normal(3, 2, 70)
    second = rng.normal(9, 1, 30)
    moments = [np.array([[part.mean(), part.var()]]) for part in (first, second, np.append(first, second))]
    np.testing.assert_allclose(mix_patch_statistics(*moments[:2], np.array([0.7])), moments[2])


@pytest.mark.parametrize("name", PATCH_CLASSIFIERS)
def test_each_classifier_separates_opposite_classes_after_being_stored(name, tmp_path):
    rows, classes = make_blobs(2, separation=1.5)
    test_rows, truth = make_blobs(2, separation=1.5, seed=1)
    fit_model(rows, classes, f"patch-{name}").save(tmp_path / "model.h5")
    classifier = Model.load(tmp_path / "model.h5").classifier
    assert (
        np.mean(classifier.predict(test_rows, np.ones(len(test_rows))).probabilities.argmax(axis=1) == truth)
        > 0.95
    )
    script = """
import sys, numpy, morphoslide
morphoslide.Model.load(sys.argv[1]).classifier.predict(numpy.ones((2, 14)), numpy.ones(2))
assert not {"sklearn", "spams"} & set(sys.modules)
"""
    if name in ("sparse", "kda"):
        subprocess.run([sys.executable, "-c", script, tmp_path / "model.h5"], check=True)


@pytest.mark.parametrize("name", PATCH_CLASSIFIERS)
def test_fit_handles_three_patches_per_class_and_constant_feature(name):
    rows, classes = make_blobs(2, rows_per_class=3, separation=5)
    rows[:, 3] = 7
    actual = fit_model(rows, classes, f"patch-{name}").classifier.predict(rows, np.ones(6))
    assert np.array_equal(actual.probabilities.argmax(axis=1), classes)


@pytest.mark.parametrize("name", ["kda", "svm-rbf"])
def test_kernel_model_size_is_bounded(name, monkeypatch):
    for limit in ("MAX_SUPPORT_VECTOR_COUNT", "MAX_LANDMARK_COUNT", "MAX_TUNING_ROW_COUNT"):
        monkeypatch.setattr(patch_classifiers, limit, 90)
    assert (
        len(
            fit_model(
                *make_blobs(rows_per_class=400, separation=0.1), f"patch-{name}"
            ).classifier.scorer.scorer.centres
        )
        <= 90
    )


def test_leave_one_image_out_prevents_leakage():
    """Each image is a separate cluster with an arbitrary class, so only leakage could beat chance."""
    rows, images = make_blobs(classes=24, rows_per_class=10, separation=3)
    classes = images % 2
    folds = assign_leave_one_out_folds(classes, images, 0)
    assert len(set(zip(folds, images, strict=True))) == len(set(folds)) == 24
    leaky_folds = np.arange(len(rows)) // 48
    grouped_accuracy, leaky_accuracy = (
        np.mean(
            predict_held_out_classes(
                make_patch_dataset(rows, classes, fold_ids),
                fold_ids,
                Hyperparameters("patch-svm-poly"),
                1,
                fit_model=Model.fit,
            )
            == classes.astype(str)
        )
        for fold_ids in (folds, leaky_folds)
    )
    assert grouped_accuracy < 0.75 and leaky_accuracy > 0.95
    assert assign_leave_one_out_folds(images == 0, images, 0) is None


def test_training_patches_are_balanced_over_classes_and_slides_and_avoid_edges():
    counts = {("tumour", "a"): 6000, ("tumour", "b"): 900, ("necrosis", "a"): 1500}
    annotated = pd.DataFrame(
        [key for key, count in counts.items() for _ in range(count)], columns=["label", "slide_id"]
    )
    sampled = sample_training_squares(
        annotated.assign(image="", share=1.0, on_edge=annotated.index % 5 == 0), PATCHES.policy.quota, 0
    )
    assert not sampled["on_edge"].any()
    expected = {("tumour", "a"): 600, ("tumour", "b"): 600, ("necrosis", "a"): 1200}
    assert sampled.groupby(["label", "slide_id"]).size().to_dict() == expected


@pytest.mark.parametrize("count", [2, 4])
def test_stored_linear_svm_matches_scikit_learn(count, tmp_path):
    rows, classes = make_blobs(count, separation=0.4)
    test_rows, _ = make_blobs(count, separation=0.4, seed=1)
    scorer = round_trip_scorer(fit_linear(rows, classes, np.ones(len(rows))), tmp_path)
    assert np.array_equal(
        scorer.compute_scores(test_rows).argmax(axis=1),
        LinearSVC(dual=False).fit(rows, classes).predict(test_rows),
    )
