"""The tables of results/evaluation/: cross-validation of `Model.fit`, or the scores of a frozen model."""

from collections.abc import Callable, Collection

import pandas as pd

from morphoslide.core.classes import normalise_class_name
from morphoslide.core.errors import InputError
from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.model.bundle import Model
from morphoslide.model.methods import METHODS
from morphoslide.tissue.contradictions import describe_contradictions, find_contradicted_slides
from morphoslide.tissue.dataset import TrainingDataset
from morphoslide.tissue.evaluation import (
    Split,
    assign_evaluation_roles,
    choose_split,
    describe_unknown_patients,
    get_split_unit,
    predict_held_out,
    predict_rows,
    split_by_site,
)
from morphoslide.tissue.row_policies import ANNOTATED_AREA_PREFIX
from morphoslide.tissue.scores import build_score_tables, summarise_scores
from morphoslide.tissue.training_set import describe_untested_classes, find_testable_rows

_SCORE_COLUMNS = [
    *("method", "segmenter", "split", "share_error", "balanced_accuracy", "ci_low", "ci_high", "accuracy"),
    *("fraction_unfamiliar", "n", "n_groups", "folds", "note"),
    *("patients_known", "untested_classes", "contradicted_slides", "worst_patient", "worst_slide"),
    *("worst_label", "worst_share_error", "worst_drawn", "worst_predicted", "worst_accuracy"),
]


def cross_validate(
    dataset: TrainingDataset,
    hyperparameters: Hyperparameters,
    threads: int = 1,
    *,
    on_slide: Callable[[str, Model], None] | None = None,
) -> dict[str, pd.DataFrame]:
    """Cross-validate `Model.fit` on `dataset`, and return the tables of results/evaluation/ by name.

    `on_slide` is called with each slide's id and the model that held it out.
    """
    describer = METHODS[hyperparameters.method].describer
    seed = hyperparameters.seed
    dataset.sample_training_rows(seed)  # raises InputError if the labels can give no model
    classes = sorted(set(dataset.table["label"]))
    notes = [_describe_model_output(dataset.table)]
    contradicted = find_contradicted_slides(dataset, seed)
    if describer.describe_pixels:
        dataset = dataset.limit_pixel_count(seed)
    dataset = dataset.drop_model_output()
    # Features that no cache stores are loaded into memory, so that all folds share one computation.
    if len(dataset.table) and (describer.describe_pixels or dataset.grid.extractor.is_dense):
        dataset = dataset.load_features(describer, threads)
    squares = assign_evaluation_roles(dataset, seed, compare_composition=not describer.describe_pixels)

    def fit_model(training: TrainingDataset) -> Model:
        return Model.fit(training, hyperparameters)

    held_out = _build_empty_predictions(squares, classes)
    rows = []
    try:
        if not (split := choose_split(squares, seed)):
            raise InputError(
                f"No {get_split_unit(squares)} can be held out, since the others would not have its classes "
                "to train on. Annotate each class on at least two patients."
            )
        held_out = predict_held_out(dataset, squares, split, fit_model, threads, on_slide)
        rows.append(_summarise_split(held_out, squares, split, classes, seed))
        if site_split := split_by_site(squares, seed):
            site_held_out = predict_held_out(dataset, squares, site_split, fit_model, threads)
            rows.append(_summarise_split(site_held_out, squares, site_split, classes, seed))
    except InputError as error:
        # A dataset that is too small to split may still be enough to train on.
        rows.append({"note": str(error)})
    scores = _build_scores(rows, notes, contradicted, dataset, hyperparameters.method)
    return build_score_tables(held_out, classes) | {"scores": scores}


def _summarise_split(
    held_out: pd.DataFrame, squares: pd.DataFrame, split: Split, classes: list[str], seed: int
) -> dict[str, object]:
    """Return the row of scores.tsv for `held_out`, with a note on the `squares` that `split` cannot test."""
    tested = set(held_out.loc[held_out["scored"], "label"])
    untested = sorted(set(classes) - tested)
    notes = [split.note, describe_untested_classes(untested, split.name)]
    is_scored = squares["scored"].to_numpy()
    labels = squares["label"].to_numpy(str)[is_scored]
    if partly_tested := tested.intersection(labels[~find_testable_rows(labels, split.folds[is_scored])]):
        notes.append(
            f"Tested only in part, since some folds had too little to train on: "
            f"{', '.join(sorted(partly_tested))}."
        )
    return summarise_scores(held_out, classes, seed) | {
        "split": split.name,
        "note": _join_notes(notes),
        "untested_classes": ", ".join(untested),
    }


def score_frozen_model(
    dataset: TrainingDataset, model: Model, trained_slide_ids: Collection[str]
) -> dict[str, pd.DataFrame]:
    """Return the tables of `cross_validate` for an already fitted `model`.

    The slides in `trained_slide_ids`, whose patients trained it, are excluded.
    """
    hyperparameters = model.metadata.hyperparameters
    table = dataset.table
    model_names = {normalise_class_name(name): name for name in model.classes}
    names = {label: model_names.get(normalise_class_name(label)) for label in table["label"].unique()}
    contradicted = find_contradicted_slides(dataset, hyperparameters.seed)
    notes = []
    if excluded := sorted(set(trained_slide_ids) & set(table["slide_id"])):
        notes.append(
            f"Left out, since the model was trained on them or their patients: {', '.join(excluded)}."
        )
    if unknown := sorted(label for label in names if not names[label]):
        notes.append(
            f"Left out, since the model has no such class: {', '.join(unknown)}. `classes` can rename them."
        )
    dataset = dataset.select_rows(~table["slide_id"].isin(excluded) & ~table["label"].isin(unknown))
    notes.append(_describe_model_output(dataset.table))
    dataset = dataset.drop_model_output()
    squares = assign_evaluation_roles(dataset, hyperparameters.seed)
    squares = squares.assign(label=squares["label"].map(names), unit=squares["group"])
    prefix = ANNOTATED_AREA_PREFIX
    squares = squares.rename(columns={prefix + label: prefix + name for label, name in names.items() if name})
    row: dict[str, object] = {"note": "" if any(notes) else f"No {dataset.grid.name} is filled by one class."}
    held_out = _build_empty_predictions(squares, model.classes)
    if squares["scored"].any():
        held_out = predict_rows(model, dataset, squares[squares["scored"] | squares["compared"]]).assign(
            fold=0
        )
        untested = ", ".join(sorted(set(model.classes) - set(squares.loc[squares["scored"], "label"])))
        if untested:
            notes.append(f"Untested, since no scored annotation has them: {untested}.")
        if unknown_patients := describe_unknown_patients(squares):
            notes.append(f"{unknown_patients}. The score is optimistic if some of them trained the model.")
        row = summarise_scores(held_out, model.classes, hyperparameters.seed)
        row |= {"split": "frozen", "note": "", "untested_classes": untested}
    scores = _build_scores([row], notes, contradicted, dataset, hyperparameters.method)
    return build_score_tables(held_out, model.classes) | {"scores": scores}


def _describe_model_output(table: pd.DataFrame) -> str:
    slide_ids = sorted(set(table.loc[table["is_model_output"], "slide_id"]))
    if not slide_ids:
        return ""
    return (
        f"Unchanged regions of an exported map are a model's own output, and were left out of the "
        f"evaluation: {', '.join(slide_ids)}."
    )


def _join_notes(notes: list[str]) -> str:
    return " ".join(filter(None, notes))


def _build_scores(
    rows: list[dict[str, object]],
    notes: list[str],
    contradicted: list[str],
    dataset: TrainingDataset,
    method: str,
) -> pd.DataFrame:
    """Return scores.tsv. `notes` and the `contradicted` slides apply to all `rows`."""
    shared = {
        "method": method,
        "segmenter": dataset.segmentation.segmenter if METHODS[method].describer.uses_nuclei else "",
        "patients_known": not describe_unknown_patients(dataset.table),
        "contradicted_slides": ", ".join(contradicted),
    }
    contradiction = describe_contradictions(contradicted)
    return pd.DataFrame(
        [shared | row | {"note": _join_notes([contradiction, str(row["note"]), *notes])} for row in rows],
        columns=_SCORE_COLUMNS,
    )


def _build_empty_predictions(squares: pd.DataFrame, classes: list[str]) -> pd.DataFrame:
    probabilities = {f"p_{name}": 0.0 for name in classes}
    return squares[:0].assign(fold=0, predicted="", unfamiliar=False, **probabilities)
