from dataclasses import astuple

import numpy as np
import pytest

from morphoslide.core.splits import sample_stratified
from morphoslide.extraction.extractors import Extractor
from morphoslide.extraction.fine_cache import FineCache
from morphoslide.extraction.neighbourhoods import COLUMN_COUNT, SIGMAS
from morphoslide.tissue import ensemble

PROTOTYPES = np.random.default_rng(0).normal(0, 1, (4, 1, COLUMN_COUNT))


def make_vectors(fractions, seed):
    """Return noisy vectors that mix the four `PROTOTYPES` in the given `fractions`."""
    noise = np.random.default_rng(seed).normal(0, 0.3, (len(fractions), len(SIGMAS), COLUMN_COUNT))
    return (np.tensordot(fractions, PROTOTYPES, 1) + noise).astype(np.float32)


@pytest.fixture(scope="module")
def classifier():
    classes = np.repeat([0, 1, 2], [500, 300, 20])
    return ensemble.fit_ensemble(
        make_vectors(np.eye(4)[classes], 1), classes, np.ones(820), np.arange(820) % 2
    )


def test_stored_classifier_predicts_known_classes_even_if_rare(classifier):
    classes = np.arange(90) % 3
    probabilities, unfamiliar = astuple(
        ensemble.EnsembleClassifier.from_tree(classifier.to_tree()).predict(
            make_vectors(np.eye(4)[classes], 2)
        )
    )
    assert np.array_equal(probabilities.argmax(axis=1), classes)
    assert probabilities.sum(axis=1) == pytest.approx(1, abs=1e-5)
    assert not unfamiliar.any()


def test_mixture_is_familiar_and_new_prototype_is_unfamiliar(classifier):
    fraction = np.linspace(0, 1, 100)[:, None]
    probabilities, unfamiliar = astuple(
        classifier.predict(make_vectors(fraction * [1, 0, 0, 0] + (1 - fraction) * [0, 1, 0, 0], 3))
    )
    assert not unfamiliar.any()
    assert np.bincount(probabilities.argmax(axis=1), minlength=3) == pytest.approx([50, 50, 0], abs=5)
    assert classifier.predict(make_vectors(np.eye(4)[[3] * 20], 4)).unfamiliar.all()


def test_small_focus_keeps_its_class(classifier):
    rows = make_vectors(np.eye(4)[[1] * 20], 5)
    rows[:, 2:] = make_vectors(np.tile([0.8, 0.2, 0, 0], (20, 1)), 6)[:, 2:]
    assert (classifier.predict(rows).probabilities.argmax(axis=1) == 1).all()


def test_inseparable_classes_are_predicted_in_proportion_to_area():
    classes = np.arange(4000) % 2
    identical = np.eye(4)[[0] * 4000]
    classifier = ensemble.fit_ensemble(
        make_vectors(identical, 7), classes, np.where(classes, 0.25, 1), np.arange(4000) // 2000
    )
    assert classifier.predict(make_vectors(identical[:500], 8)).probabilities.argmax(
        axis=1
    ).mean() == pytest.approx(0.2, abs=0.06)


def test_each_class_may_come_from_one_patient():
    classes = np.repeat([0, 1], 30)
    classifier = ensemble.fit_ensemble(make_vectors(np.eye(4)[classes], 9), classes, np.ones(60), classes)
    assert np.array_equal(
        classifier.predict(make_vectors(np.eye(4)[classes], 10)).probabilities.argmax(axis=1), classes
    )


def test_sample_stratified_keeps_rare_classes_and_weight_sums():
    classes = np.repeat([0, 1, 2], [5000, 7, 900])
    weights = np.random.default_rng(0).random(5907)
    indices, sample_weights = sample_stratified(classes, weights, 207, seed=0)
    assert np.bincount(classes[indices]).tolist() == [100, 7, 100]
    assert np.bincount(classes[indices], sample_weights) == pytest.approx(np.bincount(classes, weights))


@pytest.mark.parametrize("scale_count", [1, 3])
def test_ensemble_fits_vectors_of_another_extractor(scale_count):
    rng = np.random.default_rng(0)
    classes = np.arange(400) % 2
    vectors = rng.normal(size=(400, scale_count, 8)).astype(np.float32)
    vectors[:, :, 0] += 6 * classes[:, None]
    extractor = Extractor("other", lambda mpp, _: (mpp, 80), 8, FineCache)
    groups = np.arange(300) // 100
    classifier = ensemble.fit_ensemble(
        vectors[:300], classes[:300], np.ones(300), groups, extractor=extractor
    )
    assert np.mean(classifier.predict_classes(vectors[300:]) == classes[300:]) > 0.95
    assert classifier.predict(vectors[300:] + 50).unfamiliar.all()
