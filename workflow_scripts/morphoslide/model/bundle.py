"""A trained model, with one interface to fit, apply, save and load any method."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from morphoslide.annotations.identity import TrainingIdentities
from morphoslide.cells.classifier import CellTypeClassifier
from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.core.splits import assign_tuning_folds
from morphoslide.extraction.feature_batch import FeatureBatch
from morphoslide.model.file import read_model, write_model
from morphoslide.model.metadata import ModelMetadata
from morphoslide.model.methods import METHODS, Method
from morphoslide.nuclei.segmenters import SegmentationSettings
from morphoslide.papers.encoders import Encoder
from morphoslide.tissue.classifier import Classifier, Prediction, SupportsClassMerging
from morphoslide.tissue.grids import is_field_size_compatible
from morphoslide.tissue.training_set import TrainingSet

if TYPE_CHECKING:
    from morphoslide.tissue.dataset import TrainingDataset


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """Everything needed to classify tissue, from the segmenter's weights to the calibration.

    >>> model = morphoslide.Model.load("results/model.h5")
    >>> model.classes
    ['necrosis', 'stroma', 'tumour']
    """

    metadata: ModelMetadata
    encoder: Encoder | None
    tissue_classifier: Classifier | None  # None in a model of cell types alone

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, segmenter_file: str | os.PathLike[str] | None = None
    ) -> Model:
        """Read a model file of any released format.

        Raise InputError if it is damaged, or from a newer release.

        `segmenter_file` is needed only to apply a format 1 model that was trained with a custom network or
        reference library. Saving such a model then gives a file that includes them.
        """
        metadata, encoder, classifier = read_model(Path(path))
        if segmenter_file:
            metadata = metadata.attach_segmenter_weights(Path(segmenter_file))
        return cls(metadata, encoder, classifier)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_model(Path(path), self.metadata, self.encoder, self.tissue_classifier)

    @classmethod
    def fit(
        cls,
        dataset: TrainingDataset,
        hyperparameters: Hyperparameters,
        *,
        encoder: Encoder | None = None,
        calibrate: bool = True,
    ) -> Model:
        """Fit a model on `dataset`. Tuning, calibration and novelty detection hold out whole patients.

        An `encoder` that is given is used instead of learning one. Without `calibrate`, only the most
        probable class of a prediction is meaningful.
        """
        method = METHODS[hyperparameters.method]
        seed = hyperparameters.seed
        rows = dataset.sample_training_rows(seed)
        if method.encoder and not encoder:
            encoder = method.fit_encoder(
                dataset.source.sample_descriptors(dataset.table, seed), hyperparameters
            )
        names, classes, counts = np.unique(
            rows["label"].to_numpy(str), return_inverse=True, return_counts=True
        )
        groups = rows["group"].to_numpy(str)
        training = TrainingSet(
            vectors=np.concatenate(
                [encode_batch(encoder, batch) for batch in dataset.source.read_batches(rows)]
            ),
            classes=classes,
            tissue_mm2=rows[method.grid.policy.area_column].to_numpy(),
            folds=assign_tuning_folds(classes, groups, seed),
            groups=groups,
            extractor=method.grid.extractor,
        )
        if encoder:
            training = replace(
                training, code_count=encoder.code_count, novelty_columns=encoder.novelty_columns
            )
        classifier = method.classifier.fit(training, hyperparameters, calibrate=calibrate)
        field_px = dataset.compute_field_px(rows)
        block_px = dataset.block_px
        if method.grid.extractor.pools_blocks and not is_field_size_compatible(field_px, block_px):
            block_px = round(field_px)
        metadata = ModelMetadata(
            hyperparameters=hyperparameters,
            classes=names.tolist(),
            class_counts=counts.tolist(),
            segmentation=dataset.segmentation,
            weights_sha256=dataset.segmentation.weights.sha256,
            field_px=field_px,
            block_px=block_px,
            class_patient_counts=rows.groupby("label")["group"].nunique()[names].tolist(),
            morphoslide_version=version("morphoslide"),
        )
        return cls(metadata, encoder, classifier)

    @classmethod
    def from_segmentation(
        cls, hyperparameters: Hyperparameters, segmentation: SegmentationSettings, block_px: int
    ) -> Model:
        """Return a model with no tissue classes, which only specifies how nuclei are segmented."""
        metadata = ModelMetadata(
            hyperparameters=hyperparameters,
            classes=[],
            class_counts=[],
            segmentation=segmentation,
            weights_sha256=segmentation.weights.sha256,
            field_px=METHODS[hyperparameters.method].grid.get_grid_spacing(segmentation.mpp, block_px)[1],
            block_px=block_px,
            morphoslide_version=version("morphoslide"),
        )
        return cls(metadata, None, None)

    def renamed(self, names: Mapping[str, str]) -> Model:
        """Return a copy whose classes are renamed by `names`. Classes that get the same name are merged.

        Raise InputError if the method's classifier cannot merge classes; that of `fine` can.
        """
        new_names = list(self.metadata.resolve_class_names(names).values())
        if new_names == self.classes:
            return self
        classes = sorted(set(new_names))
        matrix = np.equal.outer(new_names, classes).astype(np.float32)
        class_counts = (self.metadata.class_counts @ matrix).astype(int).tolist()
        patient_counts = self.metadata.class_patient_counts
        if patient_counts:
            # The merged classes may share their patients, so only the largest count is certain.
            patient_counts = (matrix.T * patient_counts).max(axis=1).astype(int).tolist()
        metadata = replace(
            self.metadata, classes=classes, class_counts=class_counts, class_patient_counts=patient_counts
        )
        classifier = cast(SupportsClassMerging, self.classifier).merge_classes(matrix)
        return Model(metadata, self.encoder, classifier)

    def attach_cell_types(self, types: CellTypeClassifier | None) -> Model:
        return replace(self, metadata=replace(self.metadata, cell_types=types))

    def attach_training_identities(self, identities: TrainingIdentities) -> Model:
        return replace(self, metadata=replace(self.metadata, trained_on=identities))

    def encode_fields(self, fields: FeatureBatch) -> np.ndarray:
        return encode_batch(self.encoder, fields)

    def predict(self, batches: Iterable[FeatureBatch]) -> Prediction:
        """Return each field's probabilities of `classes`, and whether it is unfamiliar."""
        parts = [self.classifier.predict(self.encode_fields(fields), fields.tissue_mm2) for fields in batches]
        return Prediction.from_parts(parts)

    @property
    def classifier(self) -> Classifier:
        assert self.tissue_classifier
        return self.tissue_classifier

    @property
    def classes(self) -> list[str]:
        return self.metadata.classes

    @property
    def method(self) -> Method:
        return METHODS[self.metadata.hyperparameters.method]

    def __repr__(self) -> str:
        return f"Model(method={self.metadata.hyperparameters.method!r}, classes={self.classes})"


def fit_encoder(descriptors: np.ndarray, hyperparameters: Hyperparameters) -> Encoder:
    return METHODS[hyperparameters.method].fit_encoder(descriptors, hyperparameters)


def encode_batch(encoder: Encoder | None, fields: FeatureBatch) -> np.ndarray:
    """Return a classifier's input for `fields`: their encoding, or without `encoder` their vectors."""
    return encoder.transform(fields) if encoder else fields.appearance
