"""Encoders from a field's local descriptors to one vector: scaling, coding against a dictionary, pooling."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from morphoslide.core.errors import InputError
from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.extraction.feature_batch import FeatureBatch
from morphoslide.extraction.population import describe_population, transform_features
from morphoslide.papers import coding
from morphoslide.papers.lasso import SparseCodes, solve_lasso


@dataclass(frozen=True)
class Encoder(ABC):
    mean: np.ndarray
    scale: np.ndarray
    atoms: np.ndarray  # (atoms, descriptor length)
    sparsity: float
    pooling: str

    BINS: ClassVar[int] = coding.PYRAMID_BIN_COUNT  # how many times a vector holds the pooled codes
    SPARSITY: ClassVar[float | None] = None  # overrides `Hyperparameters.sparsity`
    IS_SPARSE: ClassVar[bool] = True
    PHRASE: ClassVar[str]  # for the report's Methods

    @classmethod
    def fit(
        cls, descriptors: np.ndarray, hyperparameters: Hyperparameters, *, standardise: bool = True
    ) -> Self:
        size = hyperparameters.dictionary_size
        sparsity = cls.SPARSITY or hyperparameters.sparsity
        require_descriptors(len(descriptors), size)
        rows = cls._preprocess_descriptors(descriptors)
        mean = rows.mean(axis=0, dtype=float).astype(np.float32)
        scale = rows.std(axis=0, dtype=float).astype(np.float32)
        scale[scale < 1e-6] = 1
        if not standardise:
            mean[:] = 0
            scale[:] = 1
        rows = (rows - mean) / scale
        if cls.IS_SPARSE:
            atoms = coding.learn_sparse_dictionary(rows, size, sparsity, hyperparameters.seed)
        else:
            atoms = coding.learn_centres(rows, size, hyperparameters.seed)
        return cls(mean, scale, atoms, sparsity, hyperparameters.pooling)

    @abstractmethod
    def transform(self, fields: FeatureBatch) -> np.ndarray:
        """Return a float32 row for each of `fields`. It starts with the pooled codes of the whole field."""

    @property
    def code_count(self) -> int:
        return len(self.atoms)

    @property
    def novelty_columns(self) -> slice:
        """The columns that are stable enough for novelty detection, unlike the pyramid's small bins."""
        return slice(0, self.code_count)

    def compute_activations(self, descriptors: np.ndarray) -> np.ndarray:
        """Return the contribution of each of `descriptors` to each pooled code."""
        return np.abs(
            self._compute_codes(self._standardise_descriptors(descriptors)).to_dense(self.code_count)
        )

    @staticmethod
    def _preprocess_descriptors(descriptors: np.ndarray) -> np.ndarray:
        return descriptors.astype(np.float32, copy=False)

    def _standardise_descriptors(self, descriptors: np.ndarray) -> np.ndarray:
        return (self._preprocess_descriptors(descriptors) - self.mean) / self.scale

    def _compute_codes(self, standardised: np.ndarray) -> SparseCodes:
        return solve_lasso(standardised, self.atoms, self.sparsity)

    def _pool_pyramid(self, fields: FeatureBatch, pooling: str) -> np.ndarray:
        relative_positions = fields.positions / np.repeat(fields.size_um, fields.counts, axis=0)
        codes = self._compute_codes(self._standardise_descriptors(fields.descriptors))
        return coding.pool_pyramid(codes, relative_positions, fields.offsets, self.code_count, pooling)


class SparsePyramid(Encoder):
    PHRASE = "pooled ({pooling}) over a spatial pyramid"

    def transform(self, fields: FeatureBatch) -> np.ndarray:
        return self._pool_pyramid(fields, self.pooling)


class HistogramPyramid(Encoder):
    IS_SPARSE = False
    PHRASE = "counted over a spatial pyramid"

    def transform(self, fields: FeatureBatch) -> np.ndarray:
        return self._pool_pyramid(fields, "histogram")

    def _compute_codes(self, standardised: np.ndarray) -> SparseCodes:
        return coding.quantise_descriptors(standardised, self.atoms)


class ContextEncoder(Encoder):
    """Concatenates the mean codes of each sign, the population features, and the block's appearance."""

    BINS = 1
    # This penalty gives few non-zero codes per nucleus, which classifies as well as the paper's 13 or so, and
    # is several times faster.
    SPARSITY = 2.0
    PHRASE = (
        "pooled without regard to position or orientation, and joined with statistics of the nuclei and "
        "their arrangement, and of colour and texture"
    )

    def transform(self, fields: FeatureBatch) -> np.ndarray:
        standardised = self._standardise_descriptors(fields.descriptors)
        spans = map(slice, fields.offsets[:-1], fields.offsets[1:], strict=True)
        populations = [
            describe_population(fields.descriptors[span], standardised[span], fields.positions[span], area)
            for span, area in zip(spans, fields.tissue_mm2, strict=True)
        ]
        pooled = np.sqrt(
            coding.average_codes(self._compute_codes(standardised), fields.offsets, self.code_count)
        )
        return np.hstack([pooled, populations, fields.appearance]).astype(np.float32)

    @property
    def code_count(self) -> int:
        return 2 * len(self.atoms)

    @property
    def novelty_columns(self) -> slice:
        return slice(self.code_count, None)

    @staticmethod
    def _preprocess_descriptors(descriptors: np.ndarray) -> np.ndarray:
        return transform_features(descriptors.astype(np.float32, copy=False))

    def _compute_codes(self, standardised: np.ndarray) -> SparseCodes:
        return coding.split_by_sign(super()._compute_codes(standardised), len(self.atoms))


def require_descriptors(descriptor_count: int, atom_count: int) -> None:
    if descriptor_count < atom_count:
        raise InputError(
            f"The labelled tissue gives {descriptor_count} nuclei or other descriptors, too few for "
            f"{atom_count} atoms. "
            "Label more slides or images, lower `dictionary_size`, or use a `patch-*` method."
        )
