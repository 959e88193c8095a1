"""The model page: held-out scores, confident errors, influential nuclei, and regions to annotate."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from morphoslide.annotations.labels import MIN_CLASS_FRACTION
from morphoslide.core.atomic import write_atomically
from morphoslide.core.classes import UNFAMILIAR, assign_class_colours
from morphoslide.core.errors import UnreadableRegionError
from morphoslide.core.grid import Box
from morphoslide.core.tables import read_table
from morphoslide.extraction.feature_batch import FeatureBatch
from morphoslide.model.bundle import Model
from morphoslide.model.metadata import ModelMetadata
from morphoslide.nuclei.columns import FEATURES
from morphoslide.papers.calibrated_classifier import CalibratedClassifier
from morphoslide.papers.influential_atoms import find_influential_atoms
from morphoslide.papers.scorers import linearise_scorer
from morphoslide.report.figures import plot_agreement, plot_confusion
from morphoslide.report.formatting import format_count, pluralise_noun
from morphoslide.report.pictures import CROP_UM, centre_window, save_picture
from morphoslide.report.rendering import Figure
from morphoslide.slides.reader import open_slide
from morphoslide.tissue.dataset import TrainingDataset
from morphoslide.tissue.scores import SCORE_TEXT_COLUMNS, describe_worst_patient

MAX_TARGET_COUNT = 8
# A crop is suggested as uncertain only if its predicted class has a lower probability than this.
MIN_CONFIDENT_PROBABILITY = 0.9
_MAX_ERROR_COUNT = 12
_MAX_ERRORS_PER_SOURCE = 3
# The training blocks of each class that are searched for influential nuclei.
_FIELDS_PER_CLASS = 30
_NUCLEUS_WINDOW_UM = 28
_PICTURES_FILE = "pictures.json"

_CAPTIONS = {
    "confusion": "Predicted classes of each true class: fractions of the row, and counts.",
    "calibration": "Accuracy of the predicted class, against its predicted probability.",
    "composition": "Each class's predicted and annotated fraction of each slide's annotated tissue.",
}

Crop = dict[str, Any]


@dataclass(frozen=True)
class EvaluationSection:
    scores: dict[str, Any]  # the first row of scores.tsv
    by_site: list[dict[str, Any]]  # its row with whole sites held out, if any
    class_scores: list[dict[str, Any]]  # the rows of shares.tsv
    figures: dict[str, Figure]

    @property
    def worst_patient(self) -> str:
        return describe_worst_patient(self.scores)


@dataclass(frozen=True)
class ModelPage:
    metadata: ModelMetadata | None  # None for a method that is only evaluated
    colours: dict[str, str]
    unit: str  # what is classified: a block, a patch or an image
    training: dict[str, dict[str, float]]  # rows of training.tsv, by class
    evaluation: EvaluationSection | None
    pictures: dict[str, list[dict[str, Any]]]
    annotation_targets: dict[str, list[dict[str, Any]]]
    stems: dict[str, str] = field(default_factory=dict)  # of the slides' pages, by slide_id

    @property
    def figures(self) -> list[Figure]:
        return list(self.evaluation.figures.values()) if self.evaluation else []


def read_model_page(
    directory: Path,
    metadata: ModelMetadata | None,
    unit: str,
    slides: pd.DataFrame | None,
    *,
    training: Path | None,
    evaluation: Path | None,
    pictures: Path | None,
) -> ModelPage:
    """Read the page's data. `directory` is the report's; `slides` is slides.tsv, with each page's `stem`."""
    tables = _read_evaluation_tables(evaluation) if evaluation else {}
    classes = metadata.classes if metadata else sorted(set(tables["confusion"]["label"]))
    colours = dict(zip(classes, assign_class_colours(classes), strict=True))
    annotation_targets = {}
    if metadata and slides is not None:
        annotation_targets = suggest_annotation_targets(_read_crops(directory, slides))
    return ModelPage(
        metadata=metadata,
        colours=colours,
        unit=unit,
        training=read_table(training).set_index("label").to_dict("index") if training else {},
        evaluation=_build_evaluation_section(tables, colours) if tables else None,
        pictures=json.loads((pictures / _PICTURES_FILE).read_text()) if pictures else {},
        annotation_targets=annotation_targets,
        stems={} if slides is None else slides.set_index("slide_id")["stem"].dropna().to_dict(),
    )


def _read_evaluation_tables(directory: Path) -> dict[str, pd.DataFrame]:
    text_columns: dict[str, Collection[str]] = {
        "scores": SCORE_TEXT_COLUMNS,
        "confusion": ["predicted"],
        "calibration": [],
        "composition": [],
        "shares": [],
    }
    return {name: read_table(directory / f"{name}.tsv", text=text) for name, text in text_columns.items()}


def _build_evaluation_section(tables: dict[str, pd.DataFrame], colours: dict[str, str]) -> EvaluationSection:
    figures = {}
    if tables["confusion"]["count"].sum():
        counts = tables["confusion"].set_index(["label", "predicted"])["count"].unstack(fill_value=0)
        figures["confusion"] = plot_confusion(
            counts.reindex(index=colours, columns=colours, fill_value=0), colours
        )
    if len(tables["calibration"]):
        axes = ("confidence", "Predicted probability (%)"), ("accuracy", "Accuracy (%)")
        figures["calibration"] = plot_agreement("calibration", tables["calibration"], *axes, {})
    if len(tables["composition"]):
        axes = ("drawn", "Annotated fraction (%)"), ("predicted", "Predicted fraction (%)")
        figures["composition"] = plot_agreement("held_out_composition", tables["composition"], *axes, colours)
    scores, *by_site = tables["scores"].to_dict("records")
    origin = (
        "a pretrained model, scored on this study's annotations"
        if scores["split"] == "frozen"
        else f"cross-validation, with whole {pluralise_noun(str(scores['split']))} held out"
    )
    groups = format_count(
        int(np.nan_to_num(scores["n_groups"])),
        "patient" if scores["patients_known"] else "group",
    )
    figures = {
        key: figure.attach_caption(f"{_CAPTIONS[key]} From {origin}; {groups}. {scores['note']}".strip())
        for key, figure in figures.items()
    }
    return EvaluationSection(scores, by_site, tables["shares"].to_dict("records"), figures)


def _read_crops(directory: Path, slides: pd.DataFrame) -> list[dict[str, Any]]:
    analysed = slides.loc[slides["status"] == "ok", ["slide_id", "stem", "fraction_unfamiliar"]]
    return [
        crop | slide
        for slide in analysed.to_dict("records")
        for crop in json.loads((directory / "slides" / slide["stem"] / "crops.json").read_text())
    ]


def suggest_annotation_targets(crops: list[Crop]) -> dict[str, list[Crop]]:
    """Select the least confident unannotated `crops`, and those of the most unfamiliar slides."""
    unannotated = [crop for crop in crops if not crop["drawn"]]
    unfamiliar = [crop for crop in unannotated if crop["group"] == UNFAMILIAR]
    uncertain = [
        crop
        for crop in unannotated
        if crop["group"] != UNFAMILIAR and crop["probability"] < MIN_CONFIDENT_PROBABILITY
    ]
    return {
        "unsure": _select_round_robin(uncertain, lambda crop: crop["probability"]),
        UNFAMILIAR: _select_round_robin(unfamiliar, lambda crop: -crop["fraction_unfamiliar"]),
    }


def _select_round_robin(crops: list[Crop], sort_key: Callable[[Crop], float]) -> list[Crop]:
    """Select the first `crops` by `sort_key`, taking one from every slide before a second from any."""
    counts_by_slide: Counter[str] = Counter()

    def assign_round(crop: Crop) -> int:
        counts_by_slide[crop["stem"]] += 1
        return counts_by_slide[crop["stem"]]

    return sorted(sorted(sorted(crops, key=sort_key), key=assign_round)[:MAX_TARGET_COUNT], key=sort_key)


def write_model_pictures(path: Path, dataset: TrainingDataset, held_out: Path, model: Model | None) -> None:
    """Write the most confident held-out errors and `model`'s influential nuclei to the directory `path`."""
    with write_atomically(path) as directory:
        directory.mkdir()
        pictures = {
            "errors": list(_save_error_pictures(directory, dataset, held_out)),
            "atoms": list(_save_atom_pictures(directory, dataset, model)) if model else [],
        }
        (directory / _PICTURES_FILE).write_text(json.dumps(pictures))


def _save_error_pictures(
    directory: Path, dataset: TrainingDataset, held_out: Path
) -> Iterator[dict[str, Any]]:
    location_columns = ["slide_id", "image", "x", "y"]
    source_columns = ["slide_id", "image"]
    squares = read_table(held_out, text=["image", "predicted"]).query(
        f"label != predicted and share >= {MIN_CLASS_FRACTION}"
    )
    errors = squares.assign(probability=squares.filter(regex="^p_").max(axis=1)).merge(
        dataset.table[[*source_columns, "path", "scan_mpp"]].drop_duplicates()
    )
    # Neighbouring patches would give the same picture.
    side = np.maximum(errors["width"], 2 * CROP_UM / errors["scan_mpp"])
    errors = errors.assign(bin_x=errors["x"] // side, bin_y=errors["y"] // side)
    most_confident = errors.sort_values("probability", ascending=False, kind="stable").drop_duplicates(
        [*source_columns, "bin_x", "bin_y"]
    )
    for row in (
        most_confident.groupby(source_columns)
        .head(_MAX_ERRORS_PER_SOURCE)
        .head(_MAX_ERROR_COUNT)
        .itertuples()
    ):
        slide = open_slide(Path(row.path), row.scan_mpp)
        sides = np.maximum([row.width, row.height], CROP_UM / slide.area.mpp)
        window = centre_window(slide.area, row.x + row.width / 2, row.y + row.height / 2, *sides)
        with suppress(UnreadableRegionError):  # the window may extend beyond its square
            square = Box(row.x, row.y, row.width, row.height)
            picture = save_picture(directory / f"error{row.Index}.jpg", slide, window, square, None)
            details = {
                name: getattr(row, name) for name in (*location_columns, "label", "predicted", "probability")
            }
            yield details | {"picture": asdict(picture)}


def _save_atom_pictures(directory: Path, dataset: TrainingDataset, model: Model) -> Iterator[dict[str, Any]]:
    assert model.encoder and isinstance(model.classifier, CalibratedClassifier)
    shuffled = dataset.sample_training_rows(model.metadata.hyperparameters.seed).sample(
        frac=1, random_state=0
    )
    rows = shuffled.groupby("label").head(_FIELDS_PER_CLASS).sort_index()
    fields = FeatureBatch.from_batches(list(dataset.source.read_batches(rows)))
    squares = list(rows.itertuples())
    square_indices = np.repeat(np.arange(len(rows)), fields.counts)
    nuclei = pd.DataFrame(fields.descriptors, columns=FEATURES)
    classes = pd.Index(model.classes).get_indexer(rows["label"])
    atoms = find_influential_atoms(model.encoder, linearise_scorer(model.classifier.scorer), fields, classes)
    for atom_number, atom in enumerate(atoms):
        pictures = []
        for nucleus_index in atom.nuclei:
            square = squares[square_indices[nucleus_index]]
            slide = open_slide(Path(square.path), square.scan_mpp)
            x, y = (square.x, square.y) + fields.positions[nucleus_index] / slide.area.mpp
            window_px = _NUCLEUS_WINDOW_UM / slide.area.mpp
            nucleus_px = min(nuclei["major_axis"][nucleus_index] + 5, _NUCLEUS_WINDOW_UM) / slide.area.mpp
            window = centre_window(slide.area, x, y, window_px, window_px)
            nucleus_box = centre_window(slide.area, x, y, nucleus_px, nucleus_px)
            with suppress(UnreadableRegionError):
                path = directory / f"atom{atom_number}-{nucleus_index}.jpg"
                pictures.append(asdict(save_picture(path, slide, window, nucleus_box, None)))
        if pictures:
            typical = nuclei.iloc[atom.nuclei].median().to_dict()
            yield {
                "label": model.classes[atom.class_index],
                "typical": typical,
                "pictures": pictures,
            }
