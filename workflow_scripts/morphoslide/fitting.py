"""Build the training data from cached slides, and fit a model to them.

The rules and `morphoslide.train_model` both call these functions. `fit_model` reads no file if
its dataset holds its features in memory; see `TrainingDataset.load_features`.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from morphoslide.annotations.identity import TrainingIdentities
from morphoslide.annotations.labels import SlideLabels, label_squares
from morphoslide.annotations.points import read_point_annotations
from morphoslide.cells.names import add_qupath_synonyms
from morphoslide.core.classes import require_known_classes
from morphoslide.core.errors import build_annotated_slide_error
from morphoslide.core.hdf5 import read_exclusion_reason
from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.extraction.caches import read_squares
from morphoslide.model.bundle import Model, fit_encoder
from morphoslide.model.metadata import ModelMetadata
from morphoslide.nuclei.segmenters import SegmentationSettings
from morphoslide.papers.encoders import Encoder
from morphoslide.quality.assessment import require_training_quality
from morphoslide.quality.rule import require_trainable_slide
from morphoslide.slides.tissue_map import TissueMap
from morphoslide.tissue.dataset import AnnotatedSlide, ExampleImages, TrainingDataset, sample_nuclei
from morphoslide.tissue.grids import GridKind

# The cell type modules load SciPy, so they are imported only if a study has points.
if TYPE_CHECKING:
    import pandas as pd

    from morphoslide.cells.dataset import CellTypeTrainingData

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RegionSlide:
    """A cached slide whose annotated regions label tissue classes."""

    slide_id: str
    path: Path
    patient_id: str  # "" if unknown, as is the site
    site: str
    trusted: bool
    tissue: Path
    cache: Path
    load_labels: Callable[[], SlideLabels]  # deferred, so that one slide's full labels are in memory at once


@dataclass(frozen=True)
class PointSlide:
    """A cached slide whose annotated points label cell types."""

    slide_id: str
    annotation: Path
    group: str  # the unit of every split: the patient, or else the slide
    trusted: bool
    tissue: Path
    cache: Path


@dataclass(frozen=True)
class ExampleSet:
    """Labelled example images, and the one cache that holds them all."""

    images: list[tuple[Path, str, str, str]]  # path, label, patient_id and site, in the cache's order
    cache: Path


def label_slide(
    slide_id: str,
    annotation: Path,
    tissue: Path,
    grid: GridKind,
    *,
    mpp: float,
    side_px: int,
    classes: Mapping[str, str],
    trusted: bool,
    qupath_crops: bool | None,
) -> SlideLabels:
    """Measure each class's annotated area in each square of `side_px` pixels at `mpp` microns per pixel.

    `tissue` is the slide's stored tissue map. Raise InputError if the slide may not train a model.
    """
    if reason := read_exclusion_reason(tissue):
        raise build_annotated_slide_error(slide_id, reason)
    tissue_map = TissueMap.load(tissue)
    require_trainable_slide(slide_id, tissue_map, trusted=trusted)
    return label_squares(
        annotation,
        tissue_map,
        mpp,
        side_px,
        classes,
        area_weighted=grid.policy.is_area_weighted,
        qupath_crops=qupath_crops,
    )


def build_tissue_dataset(
    slides: Sequence[RegionSlide],
    examples: ExampleSet | None,
    *,
    grid: GridKind,
    segmentation: SegmentationSettings,
    block_px: int,
    classes: Mapping[str, str],
    other_labels: Sequence[str] = (),
) -> TrainingDataset:
    """Join the labelled squares of `slides` and `examples` into one dataset.

    `classes` is the config's renaming, whose keys must occur in the annotations or in `other_labels`.
    Raise InputError if a slide fails the quality check, or if an example image has a duplicate.
    """
    annotated_slides = []
    for slide in slides:
        require_training_quality(slide.slide_id, slide.tissue, slide.cache, trusted=slide.trusted)
        labels = slide.load_labels()
        squares = read_squares(slide.cache, grid.extractor)
        annotated = AnnotatedSlide(
            slide.slide_id, slide.path, slide.patient_id, slide.site, labels, squares, slide.cache
        )
        annotated_slides.append(annotated.limit_rows(grid, len(slides)))
    spellings = [spelling for slide in annotated_slides for spelling in slide.labels.spellings]
    require_known_classes(classes, [*other_labels, *spellings])
    example_images = None
    if examples:
        squares = read_squares(examples.cache, grid.extractor)
        example_images = ExampleImages.from_rows(examples.images, squares, examples.cache)
    return TrainingDataset.from_annotations(
        annotated_slides, example_images, classes, grid, segmentation, block_px
    )


def build_cell_type_data(
    slides: Sequence[PointSlide],
    *,
    renaming: Mapping[str, str],
    qupath_crops: bool | None,
    frozen_metadata: ModelMetadata | None = None,
) -> list[CellTypeTrainingData]:
    """Match the points of `slides` to their nuclei. Raise InputError if a slide fails the quality check.

    `renaming` is the config's `cell_types`. `frozen_metadata` describes the frozen model to evaluate.
    """
    if not slides:
        return []
    from morphoslide.cells.dataset import CellTypeTrainingData

    for slide in slides:
        require_training_quality(
            slide.slide_id, slide.tissue, slide.cache, trusted=slide.trusted, needs_nuclei=True
        )
    points_by_slide = [read_point_annotations(slide.annotation) for slide in slides]
    frozen_types = frozen_metadata.cell_types if frozen_metadata else None
    renaming = add_qupath_synonyms(
        (name for points in points_by_slide for name in points.names),
        renaming,
        frozen_types.names if frozen_types else (),
    )
    base_weights = frozen_metadata.base_type_weights if frozen_metadata else None
    return [
        CellTypeTrainingData.from_points(
            slide.cache, slide.annotation, points, slide.group, renaming, qupath_crops, base_weights
        )
        for slide, points in zip(slides, points_by_slide, strict=True)
    ]


def fit_dictionary(
    slide_caches: Sequence[Path], examples_cache: Path | None, hyperparameters: Hyperparameters
) -> Encoder:
    """Learn the feature scaling and the dictionary from a sample of all nuclei in the caches."""
    return fit_encoder(sample_nuclei(slide_caches, examples_cache, hyperparameters.seed), hyperparameters)


def fit_model(
    dataset: TrainingDataset | None,
    cell_type_data: Sequence[CellTypeTrainingData],
    hyperparameters: Hyperparameters,
    *,
    segmentation: SegmentationSettings,
    block_px: int,
    identities: TrainingIdentities,
    encoder: Encoder | None = None,
) -> Model:
    """Fit the tissue classes to `dataset` and the cell types to `cell_type_data`. Either may be absent.

    `segmentation` and `block_px` describe a model without a `dataset`. `encoder` is from `fit_dictionary`,
    for a method that has one. The model records `identities`, so that other studies can recognise them.
    """
    if dataset is None:
        model = Model.from_segmentation(hyperparameters, segmentation, block_px)
    else:
        for line in dataset.describe_usage():
            log.info(line)
        model = Model.fit(dataset, hyperparameters, encoder=encoder)
    if cell_type_data:
        from morphoslide.cells.training import (
            describe_type_changes,
            fit_cell_type_classifier,
            list_learnable_types,
        )

        if names := list_learnable_types(cell_type_data):
            classifier = fit_cell_type_classifier(cell_type_data, names, hyperparameters.seed)
            # Warnings reach the terminal.
            log.warning(describe_type_changes(cell_type_data, classifier))
            model = model.attach_cell_types(classifier)
    return model.attach_training_identities(identities)


def cross_validate_cell_types(
    cell_type_data: Sequence[CellTypeTrainingData], seed: int, *, are_patients_known: bool
) -> pd.DataFrame:
    """Return results/cell_types.tsv: each annotated type's scores on held-out patients."""
    from morphoslide.cells.evaluation import score_held_out_types

    scores = score_held_out_types(cell_type_data, seed)
    if not are_patients_known:
        caveat = "Slides without a `patient_id` are held out by slide, and counted as patients."
        scores["note"] = [f"{note} {caveat}".strip() for note in scores["note"]]
    return scores
