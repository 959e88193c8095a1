"""A model's metadata: how it measures tissue, and what it was trained on."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from morphoslide.annotations.identity import TrainingIdentities
from morphoslide.core.bundled import CELL_TYPE_WEIGHTS, OVERVIEW_NETWORK
from morphoslide.core.classes import UNFAMILIAR, normalise_class_name, resolve_class_names
from morphoslide.core.errors import InputError
from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.core.networks import Weights
from morphoslide.model.methods import METHODS
from morphoslide.nuclei.segmenters import SegmentationSettings
from morphoslide.tissue.classifier import SupportsClassMerging

if TYPE_CHECKING:
    from morphoslide.cells.classifier import CellTypeClassifier

_PATTERN_NAME = re.compile(r"pattern ?\d+(-\w+)?")


@dataclass(frozen=True)
class ModelMetadata:
    hyperparameters: Hyperparameters
    classes: list[str]  # none, in a model of cell types alone
    class_counts: list[int]  # training fields of each class
    segmentation: SegmentationSettings  # with no segmenter, for a method that finds no nuclei
    weights_sha256: str  # known even where a file of format 1 does not hold the weights
    field_px: float  # the side of a typical training field
    block_px: int  # used to apply the model, unless the user sets it
    morphoslide_version: str
    cell_types: CellTypeClassifier | None = None  # if they were learned from point annotations
    is_pattern_model: bool = False  # its classes are clusters, and no labels trained it
    trained_on: TrainingIdentities = field(default_factory=TrainingIdentities)
    # The annotated patients of each class. None for patterns, and for formats 1 and 2, which omit them.
    class_patient_counts: list[int] | None = None
    # False for a format 2 file with cell types, whose `trained_on` omits slides with only point annotations.
    records_point_slides: bool = True
    overview_network: Weights = field(default_factory=lambda: Weights.from_path(OVERVIEW_NETWORK))
    base_type_weights: Weights = field(default_factory=lambda: Weights.from_path(CELL_TYPE_WEIGHTS))

    def resolve_class_names(self, mapping: Mapping[str, str]) -> dict[str, str]:
        """Return each class's new name under `mapping`, the config's `classes`.

        Raise InputError if `mapping` cannot apply to this model.
        """
        names = resolve_class_names(self.classes, mapping)
        class_keys = set(map(normalise_class_name, self.classes))
        for old in mapping:
            key = normalise_class_name(old)
            if _PATTERN_NAME.fullmatch(key) and key not in class_keys:
                raise InputError(
                    f"Config at `classes`: the model has no {old}. Patterns get new names whenever they are "
                    "found again, so set `model` to the copy whose patterns you named."
                )
        renamed = [old for old, new in names.items() if old != new]
        if renamed and not _supports_renaming(self.hyperparameters.method):
            raise InputError(
                f"Config at `classes`: a model's classes ({', '.join(renamed)}) keep their names, "
                f"unless its method is {' or '.join(filter(_supports_renaming, METHODS))}."
            )
        for old, new in names.items():
            if new.endswith("*") or normalise_class_name(new) == UNFAMILIAR:
                raise InputError(
                    f"Config at `classes`: a model's class ({old}) cannot be dropped. Name it 'other'."
                )
        return names

    def attach_segmenter_weights(self, file: Path | None) -> ModelMetadata:
        """Return a copy with the segmenter weights in `file`, or by default the stored ones.

        Raise InputError unless they are those that the model was trained with.
        """
        weights = Weights.from_path(file) if file else self.segmentation.weights
        if self.segmentation.segmenter and weights.sha256 != self.weights_sha256:
            has_weights = bool(self.segmentation.weights.content)
            remedy = "Leave `segmenter_file` out." if has_weights else "Set `segmenter_file` to that file."
            raise InputError(
                f"The model was trained with other {self.segmentation.segmenter} weights or references "
                f"(SHA-256 {self.weights_sha256[:12] or 'none'}). {remedy}"
            )
        return replace(self, segmentation=replace(self.segmentation, weights=weights))


def _supports_renaming(method: str) -> bool:
    return issubclass(METHODS[method].classifier.classifier_type, SupportsClassMerging)
