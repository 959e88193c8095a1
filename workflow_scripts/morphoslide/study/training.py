"""Which slides and examples of a study train its model, and how their nuclei are found.

The Snakefile imports this module, so annotation parsers are imported only when a file is read.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from morphoslide.annotations.identity import SlideIdentity, TrainingIdentities, hash_barcode, read_mask_region
from morphoslide.core.classes import resolve_trainable_class_names
from morphoslide.core.networks import Weights
from morphoslide.model.methods import METHODS, Method
from morphoslide.nuclei.segmenters import SegmentationSettings, load_weights
from morphoslide.papers.patch_features import PATCH_MPP, PATCH_PX
from morphoslide.slides.files import compute_slide_keys
from morphoslide.study.settings import Settings
from morphoslide.study.slide_sheet import ExampleRow, SlideRow


def read_annotation_uses(path: Path) -> tuple[bool, bool]:
    """Return whether the annotation at `path` labels tissue classes, and whether it labels cell types.

    A file with neither counts as labelling tissue, since that step reports what is wrong with it.
    """
    from morphoslide.annotations.points import read_point_annotations

    points = read_point_annotations(path)
    return points.has_regions or not points.names, bool(points.names)


@dataclass(frozen=True)
class TrainingConfig:
    """A study's settings and sheets. Subclasses may cache `inspect_annotation` and `read_slide_keys`."""

    settings: Settings
    rows: list[SlideRow]  # the whole sheet
    all_examples: list[ExampleRow]

    def inspect_annotation(self, path: Path) -> tuple[bool, bool]:
        return read_annotation_uses(path)

    def read_slide_keys(self, path: Path) -> list[str]:
        """Return the content keys of the slide at `path`, or none if it cannot be read."""
        try:
            return compute_slide_keys(path)
        except FileNotFoundError, NotADirectoryError, PermissionError:
            return []

    @cached_property
    def slides(self) -> dict[str, SlideRow]:
        """The slides that the sheet does not exclude, by stem."""
        return {row.stem: row for row in self.rows if not row.exclude}

    @cached_property
    def region_slides(self) -> dict[str, SlideRow]:
        """The slides whose annotated regions train or evaluate the tissue classifier, sorted by stem."""
        return {
            stem: self.slides[stem] for stem, (has_regions, _) in self._annotation_uses.items() if has_regions
        }

    @cached_property
    def point_slides(self) -> dict[str, SlideRow]:
        """The slides whose point annotations train or evaluate the cell type classifier, sorted by stem."""
        if not self.segmenter:
            return {}
        return {
            stem: self.slides[stem] for stem, (_, has_points) in self._annotation_uses.items() if has_points
        }

    @cached_property
    def _annotation_uses(self) -> dict[str, tuple[bool, bool]]:
        return {
            stem: self.inspect_annotation(row.annotation)
            for stem, row in sorted(self.slides.items())
            if row.annotation
        }

    @cached_property
    def examples(self) -> list[ExampleRow]:
        """The examples whose class the config does not drop."""
        labels = (example.label for example in self.all_examples)
        trainable_labels = resolve_trainable_class_names(labels, self.settings.classes)
        return [example for example in self.all_examples if example.label in trainable_labels]

    @property
    def has_labels(self) -> bool:
        """Whether anything labels tissue classes."""
        return bool(self.region_slides or self.examples)

    @property
    def method(self) -> Method:
        return METHODS[self.settings.method]

    @property
    def segmenter(self) -> str:
        """The segmenter of the method's cache, or "" if that cache holds paper B's patches."""
        return self.settings.segmenter if self.method.describer.segments else ""

    @property
    def block_px(self) -> int:
        """The side in pixels of the blocks in the method's cache, or of paper B's patches."""
        return self.settings.block_px if self.segmenter else PATCH_PX

    def get_segmentation(self, segmenter: str) -> SegmentationSettings:
        """Return the pixel pass's settings for `segmenter`, or for paper B's patches if it is empty."""
        if not segmenter:
            return SegmentationSettings("", Weights(), PATCH_MPP)
        weights = self._segmenter_weights if segmenter == self.settings.segmenter else load_weights(segmenter)
        return SegmentationSettings(segmenter, weights, self.settings.mpp)

    @cached_property
    def _segmenter_weights(self) -> Weights:
        file = self.settings.segmenter_file
        return load_weights(self.settings.segmenter, Path(file) if file else None)

    def identify_slide(self, row: SlideRow) -> SlideIdentity:
        barcode_key = hash_barcode(row.slide_id, row.path.name, row.patient_id)
        return SlideIdentity(self.read_slide_keys(row.path), read_mask_region(row.mask), barcode_key)

    def identify_example(self, row: ExampleRow) -> SlideIdentity:
        barcode_key = hash_barcode(row.path.name, row.patient_id)
        return SlideIdentity(self.read_slide_keys(row.path), barcode_key=barcode_key)

    def collect_training_identities(self) -> TrainingIdentities:
        """Return the slides and images whose labels train the model, and their patients' other slides."""
        rows = self.region_slides | self.point_slides
        patient_ids = {row.patient_id for row in rows.values()} | {row.patient_id for row in self.examples}
        related_rows = [row for row in self.rows if row.patient_id in patient_ids and row.stem not in rows]
        return TrainingIdentities.from_slides(
            [*map(self.identify_slide, rows.values()), *map(self.identify_example, self.examples)],
            map(self.identify_slide, related_rows),
        )
