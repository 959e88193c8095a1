"""Paper A's Tables 3 to 7 on a study's labels: train on a few fields of each class, and test on the rest."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, product
from typing import Any, Protocol

import numpy as np
import pandas as pd

from morphoslide.core.errors import InputError
from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.core.parallel import map_in_order, track_progress
from morphoslide.core.splits import assign_grouped_folds
from morphoslide.papers.encoders import Encoder, SparsePyramid
from morphoslide.papers.settings import ExperimentSettings
from morphoslide.tissue.classifier import Classifier
from morphoslide.tissue.dataset import TrainingDataset
from morphoslide.tissue.grids import Describer
from morphoslide.tissue.scores import compute_balanced_accuracy
from morphoslide.tissue.training_set import (
    MIN_ROWS_PER_CLASS,
    describe_untested_classes,
    find_trainable_classes,
)

_TRAINING_FRACTION = 2 / 3
_SPLIT_ATTEMPT_COUNT = 20
_KEY_COLUMNS = ["table", "split", "method", "segmenter", "pooling", "dictionary_size", "training_size"]
_RANDOM_SPLIT_NOTE = "Optimistic: fields of one patient are on both sides of the split."

log = logging.getLogger(__name__)


class BlockMethod(Protocol):
    """The parts of a `Method` that the experiments use."""

    @property
    def describer(self) -> Describer: ...

    @property
    def encoder(self) -> type[Encoder] | None: ...

    def fit_encoder(self, descriptors: np.ndarray, hyperparameters: Hyperparameters) -> Encoder: ...


class FittedModel(Protocol):
    """The parts of a `Model` that the experiments use."""

    @property
    def classes(self) -> list[str]: ...

    @property
    def classifier(self) -> Classifier: ...


FitModel = Callable[..., FittedModel]  # with the signature of `Model.fit`


@dataclass(frozen=True)
class Trial:
    method: BlockMethod
    segmenter: str  # "" for the baselines
    hyperparameters: Hyperparameters

    @property
    def feature_key(self) -> tuple[Describer, str]:
        """Trials with equal keys share their descriptors."""
        return self.method.describer, self.segmenter


@dataclass(frozen=True)
class RandomSplit:
    """One repeat. A smaller training set is a subset of each larger one."""

    split: str  # "random" or "patient"
    seed: int
    ranks: np.ndarray  # each field's position in the random order of its class; infinite if it never trains
    test_mask: np.ndarray | None  # the fields of the held-out patients; None to test all that do not train
    note: str

    def get_training_indices(self, size: int) -> np.ndarray:
        """Return the indices of the fields that train, at `size` fields per class."""
        return np.flatnonzero(self.ranks < size)

    def get_test_indices(self, size: int) -> np.ndarray:
        return np.flatnonzero(self.ranks >= size if self.test_mask is None else self.test_mask)


def scale_training_sizes(sizes: list[int], labels: np.ndarray) -> list[int]:
    """Scale `sizes` down by one factor, so that a third of the smallest class in `labels` remains to test."""
    max_size = int(_TRAINING_FRACTION * np.unique(labels, return_counts=True)[1].min())
    if max_size < MIN_ROWS_PER_CLASS:
        raise InputError(
            "The experiments need at least 5 labelled blocks or images of each class. Draw more."
        )
    factor = min(1, max_size / max(sizes))
    return sorted({max(MIN_ROWS_PER_CLASS, round(size * factor)) for size in sizes})


def generate_splits(blocks: pd.DataFrame, repeat_count: int, seed: int) -> Iterator[RandomSplit]:
    """Yield random splits of `blocks` and, if patients are known and enough, splits that hold out a third."""
    labels = blocks["label"].to_numpy(str)
    groups = blocks["group"].to_numpy(str)
    for repeat_seed in range(seed, seed + repeat_count):
        shuffled = blocks["label"].reset_index(drop=True).sample(frac=1, random_state=repeat_seed)
        ranks = _rank_within_classes(shuffled, len(blocks))
        yield RandomSplit("random", repeat_seed, ranks, None, _RANDOM_SPLIT_NOTE)
        if (blocks["patient_id"] == "").any():
            continue
        held_out, tested = _hold_out_patients(labels, groups, repeat_seed)
        # Recall of a single class would favour a method that always predicts it.
        if len(tested) > 1:
            is_training = ~held_out & np.isin(labels, find_trainable_classes(labels[~held_out]))
            ranks = _rank_within_classes(shuffled[is_training[shuffled.index]], len(blocks))
            note = describe_untested_classes(set(labels) - set(tested), "patient")
            yield RandomSplit("patient", repeat_seed, ranks, held_out & np.isin(labels, tested), note)


def _hold_out_patients(labels: np.ndarray, groups: np.ndarray, seed: int) -> tuple[np.ndarray, list[str]]:
    """Return a mask of a third of `groups` that tests as many classes as possible, and those classes."""
    attempts = []
    class_count = len(set(labels))
    for attempt in range(_SPLIT_ATTEMPT_COUNT):
        held_out = assign_grouped_folds(labels, groups, seed * _SPLIT_ATTEMPT_COUNT + attempt, 3) == seed % 3
        tested = sorted(set(labels[held_out]).intersection(find_trainable_classes(labels[~held_out])))
        attempts.append((held_out, tested))
        if len(tested) == class_count:
            break
    return max(attempts, key=lambda attempt: len(attempt[1]))


def _rank_within_classes(shuffled_labels: pd.Series, row_count: int) -> np.ndarray:
    """Return the rank in its class of each of `row_count` rows; infinite if not in `shuffled_labels`."""
    ranks = shuffled_labels.groupby(shuffled_labels).cumcount().astype(float)
    return np.asarray(ranks.reindex(range(row_count), fill_value=np.inf))


def compare_methods(
    datasets: Mapping[str, TrainingDataset],
    study_segmenter: str,
    hyperparameters: Hyperparameters,
    settings: ExperimentSettings,
    threads: int,
    *,
    methods: Mapping[str, BlockMethod],
    fit_model: FitModel,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Run the experiments that `settings` lists, and return each repeat's scores and their summary.

    `datasets` has the study's labels for each segmenter. `methods` is the table of methods.
    """

    seed = hyperparameters.seed
    blocks = datasets[study_segmenter].drop_model_output().limit_pixel_count(seed).table
    sizes = scale_training_sizes(settings.training_sizes, blocks["label"].to_numpy(str))
    splits = list(generate_splits(blocks, settings.repeats, seed))
    if all(split.split == "random" for split in splits):
        log.warning(
            "Patients are unknown or too few to hold out, so only the optimistic random split is run."
        )
    trials_by_table = _plan_trials(methods, hyperparameters, settings, study_segmenter)
    trials = list(dict.fromkeys(chain(*trials_by_table.values())))
    rows = []
    for describer, segmenter in dict.fromkeys(trial.feature_key for trial in trials):
        dataset = _select_blocks(datasets[segmenter or study_segmenter], blocks)
        dataset = dataset.load_features(describer, threads)
        for trial in (trial for trial in trials if trial.feature_key == (describer, segmenter)):
            scored_sizes = sizes if trial in trials_by_table["methods"] else sizes[-1:]
            run_split = partial(_run_split, trial, dataset, sizes[0], scored_sizes, fit_model)
            trial_rows = _run_trial(trial, run_split, splits, threads)
            rows += [
                row | {"table": name}
                for name, row in product(trials_by_table, trial_rows)
                if trial in trials_by_table[name]
                and (name == "methods" or row["training_size"] == max(sizes))
            ]
    if not rows:
        raise InputError("No dictionary could be learned. Lower `dictionary_sizes` under `experiments`.")
    runs = pd.DataFrame(rows)
    summary = runs.groupby(_KEY_COLUMNS, as_index=False).agg(
        repeats=("seed", "size"),
        n_training=("n_training", "mean"),
        balanced_accuracy=("balanced_accuracy", "mean"),
        balanced_accuracy_sd=("balanced_accuracy", "std"),
        accuracy=("accuracy", "mean"),
        accuracy_sd=("accuracy", "std"),
        note=("note", lambda notes: " ".join(filter(None, notes.unique()))),
    )
    return runs[[*_KEY_COLUMNS, *runs.columns.difference([*_KEY_COLUMNS, "note"]), "note"]], summary


def _plan_trials(
    methods: Mapping[str, BlockMethod],
    hyperparameters: Hyperparameters,
    settings: ExperimentSettings,
    study_segmenter: str,
) -> dict[str, list[Trial]]:
    """Return the trials of each table. As in the paper, only "methods" varies the dictionary size."""
    nuclear_methods = [name for name in settings.methods if methods[name].describer.uses_nuclei]
    segmenters = [study_segmenter, *settings.segmenters] if settings.segmenters else []
    largest = replace(hyperparameters, dictionary_size=max(settings.dictionary_sizes))

    def build_trial(name: str, segmenter: str, **changes: Any) -> Trial:
        used_segmenter = segmenter if name in nuclear_methods else ""
        return Trial(methods[name], used_segmenter, replace(largest, method=name, **changes))

    return {
        "methods": [
            build_trial(name, study_segmenter, dictionary_size=size)
            for name, size in product(settings.methods, settings.dictionary_sizes)
        ],
        "segmenters": [
            build_trial(name, segmenter) for name, segmenter in product(nuclear_methods, segmenters)
        ],
        "poolings": [
            build_trial(name, study_segmenter, pooling=pooling)
            for name, pooling in product(nuclear_methods, settings.poolings)
            if methods[name].encoder is SparsePyramid
        ],
    }


def _select_blocks(dataset: TrainingDataset, blocks: pd.DataFrame) -> TrainingDataset:
    """Return the rows of any segmenter's `dataset` for `blocks`, so that all methods get the same splits."""
    key = ["slide_id", "image", "row", "column"]
    is_selected = pd.MultiIndex.from_frame(dataset.table[key]).isin(pd.MultiIndex.from_frame(blocks[key]))
    if is_selected.sum() < len(blocks):
        raise InputError("Some labelled blocks could be decoded for one segmenter and not for another.")
    return dataset.select_rows(is_selected)


def _run_trial(
    trial: Trial,
    run_split: Callable[[RandomSplit], list[dict[str, Any]]],
    splits: list[RandomSplit],
    threads: int,
) -> list[dict[str, Any]]:
    """Return the rows of `run_split` for all `splits`; none, with a warning, if `trial` fails to fit."""
    hyperparameters = trial.hyperparameters
    trial_columns = {
        "method": hyperparameters.method,
        "segmenter": trial.segmenter,
        "pooling": hyperparameters.pooling if trial.method.encoder is SparsePyramid else "",
        "dictionary_size": hyperparameters.dictionary_size,
    }
    name = " ".join(str(value) for value in trial_columns.values() if value)
    results = track_progress(map_in_order(run_split, splits, threads), len(splits), name, "split")
    try:
        return [trial_columns | row for rows in results for row in rows]
    except InputError as error:
        log.warning("Left out %s: %s", name, error)
        return []


def _run_split(
    trial: Trial,
    dataset: TrainingDataset,
    dictionary_training_size: int,
    sizes: list[int],
    fit_model: FitModel,
    split: RandomSplit,
) -> list[dict[str, Any]]:
    """Return a row for each of `sizes`. They share one dictionary, learned at `dictionary_training_size`."""
    hyperparameters = replace(trial.hyperparameters, seed=split.seed)
    table = dataset.table
    if split.split == "random":  # as in the paper, tuning ignores patients too
        dataset = replace(dataset, table=table.assign(group=table.index))
    dictionary_rows = table.iloc[split.get_training_indices(dictionary_training_size)]
    descriptors = dataset.source.sample_descriptors(dictionary_rows, split.seed)
    encoder = trial.method.fit_encoder(descriptors, hyperparameters)
    vectors = np.concatenate([encoder.transform(batch) for batch in dataset.source.read_batches(table)])
    rows = []
    for size in sizes:
        training = dataset.select_rows(split.ranks < size)
        model = fit_model(training, hyperparameters, encoder=encoder, calibrate=False)
        test_indices = split.get_test_indices(size)
        truth = table["label"].to_numpy(str)[test_indices]
        predicted = np.array(model.classes)[model.classifier.predict_classes(vectors[test_indices])]
        rows.append(
            {
                "split": split.split,
                "training_size": size,
                "seed": split.seed,
                "note": split.note,
                "n_training": len(training.sample_rows(split.seed)),
                "balanced_accuracy": compute_balanced_accuracy(truth, predicted),
                "accuracy": np.mean(truth == predicted),
            }
        )
    return rows
