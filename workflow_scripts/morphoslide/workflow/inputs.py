"""Job fields that several rules share: the segmentation settings, and the files of the training data."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from morphoslide.core.networks import Weights
from morphoslide.model.methods import BLOCKS, GRIDS, PATCHES
from morphoslide.nuclei.segmenters import SegmentationSettings
from morphoslide.papers.patch_features import PATCH_PX
from morphoslide.study import paths
from morphoslide.workflow.fingerprints import SlideFile, UserFile
from morphoslide.workflow.study_config import (
    StudyConfig,
    get_cache_path,
    get_examples_cache_path,
    store_weights,
)

if TYPE_CHECKING:
    from morphoslide.cells.dataset import CellTypeTrainingData
    from morphoslide.model.metadata import ModelMetadata
    from morphoslide.tissue.dataset import TrainingDataset


def get_file_path(file: Path | UserFile) -> Path:
    return file.path if isinstance(file, UserFile) else file


@dataclass(frozen=True)
class SegmentationFiles:
    """`SegmentationSettings` with its weights as files.

    The attribute names are part of the pixel passes' fingerprints: renaming one reruns those passes.
    """

    segmenter: str
    mpp: float
    weights: UserFile | None
    network: UserFile

    @classmethod
    def from_study(cls, study: StudyConfig, segmenter: str) -> SegmentationFiles:
        settings = study.get_segmentation(segmenter)
        weights = store_weights(settings.weights) if settings.weights.content else None
        return cls(segmenter, settings.mpp, weights, store_weights(settings.network))

    def read_settings(self) -> SegmentationSettings:
        weights = (
            Weights(self.weights.path.read_bytes(), "The `segmenter_file`") if self.weights else Weights()
        )
        network = Weights(self.network.path.read_bytes(), "The tissue network")
        return SegmentationSettings(self.segmenter, weights, self.mpp, network)


@dataclass(frozen=True)
class AnnotatedSlideFiles:
    slide_id: str
    slide: SlideFile
    annotation: UserFile
    patient_id: str
    site: str
    trusted: bool
    tissue: Path
    labels: Path
    cache: Path


@dataclass(frozen=True)
class PointSlideFiles:
    slide_id: str
    annotation: UserFile
    group: str
    trusted: bool
    tissue: Path
    cache: Path


@dataclass(frozen=True)
class PointTrainingFiles:
    slides: list[PointSlideFiles]
    renaming: dict[str, str]
    qupath_crops: bool | None

    @classmethod
    def from_study(cls, study: StudyConfig) -> PointTrainingFiles:
        slides = [
            PointSlideFiles(
                slide_id=row.slide_id,
                annotation=UserFile.from_path(row.annotation or ""),
                group=row.patient_id,
                trusted=row.trusted,
                tissue=paths.format_path(paths.TISSUE, slide=stem),
                cache=get_cache_path(study.segmenter, stem),
            )
            for stem, row in study.point_slides.items()
        ]
        return cls(
            slides,
            study.index_settings.cell_types if slides else {},
            study.settings.qupath_crops if slides else None,
        )

    def read_training_data(self, frozen_metadata: ModelMetadata | None = None) -> list[CellTypeTrainingData]:
        """Match the points to nuclei. `frozen_metadata` describes the frozen model to evaluate, if any."""
        from morphoslide.fitting import PointSlide, build_cell_type_data

        slides = [
            PointSlide(
                slide.slide_id, slide.annotation.path, slide.group, slide.trusted, slide.tissue, slide.cache
            )
            for slide in self.slides
        ]
        return build_cell_type_data(
            slides, renaming=self.renaming, qupath_crops=self.qupath_crops, frozen_metadata=frozen_metadata
        )


@dataclass(frozen=True)
class ExampleFile:
    image: SlideFile
    label: str
    patient_id: str
    site: str


@dataclass(frozen=True)
class TrainingFiles:
    grid: str
    block_px: int
    segmenting: SegmentationFiles
    classes: dict[str, str]
    slides: list[AnnotatedSlideFiles]
    examples: list[ExampleFile]
    examples_cache: Path | None
    # The labels of all examples and of a frozen model, before `classes` renames or drops any.
    other_labels: list[str]

    @classmethod
    def from_study(cls, study: StudyConfig, segmenter: str | None = None) -> TrainingFiles:
        """List the files for `segmenter`'s blocks. None selects the study's method, and "" patches."""
        if segmenter is None:
            grid = study.method.grid
            segmenter = study.segmenter
        else:
            grid = BLOCKS if segmenter else PATCHES
        settings = study.settings
        frozen_classes = study.model_metadata.classes if study.model_metadata else []
        slides = [
            AnnotatedSlideFiles(
                slide_id=row.slide_id,
                slide=study.get_slide_file(row),
                annotation=UserFile.from_path(row.annotation or ""),
                patient_id=row.patient_id if row.patient_known else "",
                site=row.site,
                trusted=row.trusted,
                tissue=paths.format_path(paths.TISSUE, slide=stem),
                labels=paths.format_path(paths.LABELS, grid=grid.key, slide=stem),
                cache=get_cache_path(segmenter, stem),
            )
            for stem, row in study.region_slides.items()
        ]
        return cls(
            grid=grid.key,
            block_px=settings.block_px if segmenter else PATCH_PX,
            segmenting=SegmentationFiles.from_study(study, segmenter),
            classes=dict(sorted(settings.classes.items())),
            slides=slides,
            examples=[
                ExampleFile(study.get_slide_file(row), row.label, row.patient_id, row.site)
                for row in study.examples
            ],
            examples_cache=get_examples_cache_path(segmenter) if study.examples else None,
            other_labels=sorted({*(row.label for row in study.all_examples), *frozen_classes}),
        )

    def read_dataset(self) -> TrainingDataset:
        from morphoslide.annotations.labels import SlideLabels
        from morphoslide.fitting import ExampleSet, RegionSlide, build_tissue_dataset

        slides = [
            RegionSlide(
                slide_id=files.slide_id,
                path=files.slide.path,
                patient_id=files.patient_id,
                site=files.site,
                trusted=files.trusted,
                tissue=files.tissue,
                cache=files.cache,
                load_labels=partial(SlideLabels.load, files.labels),
            )
            for files in self.slides
        ]
        images = [(file.image.path, file.label, file.patient_id, file.site) for file in self.examples]
        return build_tissue_dataset(
            slides,
            ExampleSet(images, self.examples_cache) if self.examples_cache else None,
            grid=GRIDS[self.grid],
            segmentation=self.segmenting.read_settings(),
            block_px=self.block_px,
            classes=self.classes,
            other_labels=self.other_labels,
        )
