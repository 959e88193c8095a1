from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from sklearn.kernel_approximation import AdditiveChi2Sampler
from sklearn.metrics import balanced_accuracy_score
from sklearn.svm import LinearSVC

from labelled_fields import make_dataset_from_fields, make_squares
from morphoslide.core.errors import InputError
from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.core.splits import assign_grouped_folds, assign_tuning_folds
from morphoslide.extraction.feature_batch import FeatureBatch
from morphoslide.model.bundle import Model
from morphoslide.nuclei.columns import FEATURES
from morphoslide.papers import pyramid_svm
from morphoslide.papers.calibrated_classifier import calibrate_scores, fit_inverse_temperature
from morphoslide.papers.encoders import ContextEncoder, SparsePyramid
from morphoslide.papers.experiments import generate_splits, scale_training_sizes
from morphoslide.papers.scorers import apply_chi2_map
from morphoslide.tissue import evaluation
from morphoslide.tissue.scores import compute_accuracy_columns, compute_balanced_accuracy
from morphoslide.tissue.training_set import TrainingSet

BLOCK_METHODS = ["context", "smlspm", "mkspm"]


def make_fields(shifts, seed=0, nuclei=40):
    """Return synthetic fields whose nuclear features and appearance are offset by `shifts`."""
    rng = np.random.default_rng(seed)
    count = len(shifts)
    shifts = np.asarray(shifts, float)
    descriptors = np.exp(0.2 * (rng.normal(size=(count * nuclei, 15)) + np.repeat(shifts, nuclei)[:, None]))
    return FeatureBatch(
        descriptors.astype(np.float32) * 2,
        rng.uniform(0, 100, (count * nuclei, 2)).astype(np.float32),
        np.arange(count + 1) * nuclei,
        np.full((count, 2), 100.0),
        np.full(count, 0.01),
        (rng.normal(size=(count, 20)) + shifts[:, None]).astype(np.float32),
    )


def fit_predictor(fields, squares, method):
    model = Model.fit(make_dataset_from_fields(fields, squares), Hyperparameters(method, 16))
    return lambda new_fields: model.predict([new_fields])


def predict_held_out(fields, squares, split, method):
    dataset = make_dataset_from_fields(fields, squares)
    fit_model = partial(Model.fit, hyperparameters=Hyperparameters(method, 16))
    return evaluation.predict_held_out(dataset, dataset.table, split, fit_model, 1)


def score_held_out(fields, squares, method):
    result = predict_held_out(fields, squares, evaluation.choose_split(squares, 0), method)
    return compute_balanced_accuracy(squares["label"].to_numpy(), result["predicted"].to_numpy())


LABELS = np.tile(["a", "b"], 60)
PATIENTS = np.repeat(list("pqrstu"), 20)


@pytest.mark.parametrize("method", BLOCK_METHODS)
def test_real_difference_is_learned_and_shuffled_labels_score_at_chance(method):
    # Classes on opposite sides of the mean would look alike to smlspm, which pools |z|.
    fields = make_fields(np.tile([0, 2, 0, -2], 30))
    assert score_held_out(fields, make_squares(LABELS, PATIENTS), method) > 0.95
    shuffled = np.random.default_rng(0).permutation(LABELS)
    assert score_held_out(fields, make_squares(shuffled, PATIENTS), method) == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize("method", [*BLOCK_METHODS, "patch-svm-rbf"])
def test_held_out_rows_do_not_affect_fit(method):
    """Changing the other held-out rows' features and labels leaves a held-out row's result as it was."""
    fields = make_fields(LABELS == "b")
    squares = make_squares(LABELS, PATIENTS)
    folds = (np.arange(120) >= 80).astype(int)
    changed = FeatureBatch.from_batches(
        [fields.select_rows(np.arange(81)), make_fields(np.full(39, 5), seed=9)]
    )
    relabelled = squares.assign(label=np.where(np.arange(120) > 80, np.roll(LABELS, 1), LABELS))
    first, second = (
        predict_held_out(*data, evaluation.Split("patient", PATIENTS, folds), method)["p_a"]
        for data in ((fields, squares), (changed, relabelled))
    )
    assert first[80] == second[80]
    assert first[0] != second[0]


def test_context_encoder_is_invariant_to_reflection():
    fields = make_fields([0, 1])
    encoder = ContextEncoder.fit(fields.descriptors, Hyperparameters("context", 16))
    angle = FEATURES.index("rotation")
    rotated = fields.descriptors.copy()
    rotated[:, angle] = (np.pi / 2 - rotated[:, angle]) % np.pi
    mirrored = replace(fields, descriptors=rotated, positions=100 - fields.positions[:, ::-1])
    assert encoder.transform(mirrored) == pytest.approx(encoder.transform(fields), abs=1e-4)


@pytest.mark.parametrize("method", BLOCK_METHODS)
@pytest.mark.parametrize("nuclei", [0, 1, 3])
def test_block_with_few_nuclei_gets_probabilities(method, nuclei):
    predict = fit_predictor(make_fields(LABELS == "b"), make_squares(LABELS, PATIENTS), method)
    assert predict(make_fields([0, 1], nuclei=nuclei)).probabilities.sum(axis=1) == pytest.approx(1)


def test_new_tissue_is_unfamiliar_and_known_or_mixed_tissue_is_not():
    predict = fit_predictor(make_fields(3 * (LABELS == "b")), make_squares(LABELS, PATIENTS), "context")
    assert predict(make_fields(np.tile([0, 3, 1.5], 30), seed=1)).unfamiliar.mean() < 0.1
    assert predict(make_fields(np.full(30, -4), seed=2)).unfamiliar.all()


@pytest.mark.parametrize("method", BLOCK_METHODS)
def test_rare_class_from_one_patient_is_recognised(method):
    labels = np.repeat(["a", "b"], [400, 4])
    patients = np.repeat(list("pqrs"), 101)
    predict = fit_predictor(make_fields(1.5 * (labels == "b")), make_squares(labels, patients), method)
    result = predict(make_fields(np.repeat([0, 1.5], 30), seed=1)).probabilities.argmax(axis=1)
    assert compute_balanced_accuracy(np.repeat([0, 1], 30), result) > 0.9


@pytest.mark.parametrize(
    ("labels", "advice"), [("aaaaaa", "Only one class.*Draw"), ("aaaabb", "b has 2. Draw more")]
)
def test_fit_reports_too_few_labels_with_remedy(labels, advice):
    with pytest.raises(InputError, match=advice):
        fit_predictor(make_fields([0] * 6), make_squares(list(labels), list("pqrstu")), "context")


def test_encoder_reports_fewer_nuclei_than_atoms():
    with pytest.raises(InputError, match=r"40 nuclei.*`dictionary_size`"):
        SparsePyramid.fit(make_fields([0]).descriptors, Hyperparameters("smlspm"))


def test_sites_are_held_out_whole_where_known():
    sites = np.repeat(["x", "y", "z"], 40)
    assert evaluation.split_by_site(make_squares(LABELS, PATIENTS), 0) is None
    folds = evaluation.split_by_site(make_squares(LABELS, PATIENTS, site=sites), 0).folds
    assert len(set(zip(sites, folds, strict=True))) == len(set(folds)) == 3


@pytest.mark.parametrize("seed", range(20))
def test_folds_keep_groups_whole_and_tuning_folds_keep_every_class(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(0, rng.integers(1, 12), 60)
    labels = np.concatenate([[0] * 3, [1] * 3, [2] * 3, (groups[9:] + (rng.random(51) < 0.1)) % 3])
    folds = assign_grouped_folds(labels, groups, seed)
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))
    assert len(set(folds)) == min(5, len(set(groups)))
    tuning_folds = assign_tuning_folds(labels, groups, seed)
    assert all(set(labels[tuning_folds != fold]) == {0, 1, 2} for fold in set(tuning_folds))


def test_chi2_map_matches_scikit_learn():
    histograms = np.random.default_rng(0).dirichlet(np.ones(8), 5).astype(np.float32) * (np.arange(8) > 0)
    expected = AdditiveChi2Sampler(sample_steps=2, sample_interval=0.65).fit_transform(histograms)
    assert apply_chi2_map(histograms) == pytest.approx(expected, abs=1e-6)


def test_svm_on_gram_factor_matches_svm_on_vectors(monkeypatch):
    rng = np.random.default_rng(0)
    classes = np.arange(60) % 3
    vectors = (rng.normal(size=(60, 500)) + classes[:, None] * rng.normal(size=500)) / 30
    new = rng.normal(size=(9, 500)) / 30
    monkeypatch.setattr(pyramid_svm, "COSTS", (1,))
    scorer = pyramid_svm.fit_pyramid_svm(
        TrainingSet(vectors, classes, np.ones(60), np.arange(60) % 2), Hyperparameters("smlspm")
    ).scorer
    reference = LinearSVC(dual=False).fit(vectors - vectors.mean(axis=0), classes)
    assert scorer.compute_scores(new) == pytest.approx(
        reference.decision_function(new - vectors.mean(axis=0)), abs=5e-3
    )


def test_calibration_recovers_the_true_temperature():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(6000, 3))
    classes = (calibrate_scores(scores, 2.5).cumsum(axis=1) < rng.random((6000, 1))).sum(axis=1)
    assert fit_inverse_temperature(scores, classes)[0] == pytest.approx(2.5, rel=0.06)


def test_accuracy_interval_resamples_groups():
    predicted = np.where(np.isin(PATIENTS, ["p", "q"]), np.roll(LABELS, 1), LABELS)
    assert compute_balanced_accuracy(LABELS, predicted) == pytest.approx(
        balanced_accuracy_score(LABELS, predicted)
    )
    by_patient, by_block = (
        compute_accuracy_columns(LABELS, predicted, groups, 0) for groups in (PATIENTS, np.arange(120))
    )
    assert (by_patient["ci_low"], by_patient["ci_high"]) == pytest.approx((1 / 3, 1))
    assert (by_block["ci_low"], by_block["ci_high"]) == pytest.approx((0.58, 0.75), abs=0.02)
    assert by_patient["balanced_accuracy"] == pytest.approx(compute_balanced_accuracy(LABELS, predicted))


def test_experiments_scale_sizes_and_keep_test_rows_out_of_training():
    assert scale_training_sizes([40, 80, 160], LABELS) == [10, 20, 40]
    splits = list(generate_splits(make_squares(LABELS, PATIENTS), 3, 0))
    assert [split.split for split in splits] == ["random", "patient"] * 3
    for split in splits:
        training = split.get_training_indices(20)
        test = split.get_test_indices(20)
        assert sorted(LABELS[training]) == ["a"] * 20 + ["b"] * 20
        assert set(split.get_training_indices(10)) < set(training)
        assert not set(training) & set(test)
        assert bool(set(PATIENTS[training]) & set(PATIENTS[test])) == (split.split == "random")
