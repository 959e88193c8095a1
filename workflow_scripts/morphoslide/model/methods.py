"""The table of methods. Each combines a grid, a describer, an optional encoder and a classifier.

The Snakefile reads it, so the modules that it names import SciPy and scikit-learn only when they fit.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from morphoslide.core.grid import FINE_PATCH_UM
from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.extraction.caches import BLOCK_EXTRACTOR, FINE_EXTRACTOR, PatchCache
from morphoslide.extraction.extractors import Extractor
from morphoslide.papers import patch_classifiers as patch
from morphoslide.papers.baselines import compute_colour_texture, compute_dense_sift
from morphoslide.papers.calibrated_classifier import CalibratedClassifier, FitScorer
from morphoslide.papers.context import fit_context
from morphoslide.papers.encoders import ContextEncoder, Encoder, HistogramPyramid, SparsePyramid
from morphoslide.papers.patch_features import PATCH_FEATURES, PATCH_MPP, PATCH_PX
from morphoslide.papers.pyramid_svm import fit_pyramid_svm
from morphoslide.tissue.classifier import Classifier
from morphoslide.tissue.ensemble import MAX_ROW_COUNT, EnsembleClassifier
from morphoslide.tissue.grids import Describer, GridKind
from morphoslide.tissue.row_policies import AnnotatedAreaPolicy, DominantClassPolicy
from morphoslide.tissue.training_set import TrainingSet

PATCH_EXTRACTOR = Extractor(
    key="patches",
    get_grid_spacing=lambda *_: (PATCH_MPP, PATCH_PX),
    channel_count=len(PATCH_FEATURES),
    open_cache=PatchCache,
)

BLOCKS = GridKind(
    BLOCK_EXTRACTOR, DominantClassPolicy(quota=(3000, 3000)), "block", "blocks", max_evaluated_count=6000
)
PATCHES = GridKind(
    PATCH_EXTRACTOR, DominantClassPolicy(quota=(1000, 5000)), "patch", "patches", max_evaluated_count=100_000
)
FINE = GridKind(
    FINE_EXTRACTOR,
    AnnotatedAreaPolicy(MAX_ROW_COUNT, square_mm2=(FINE_PATCH_UM / 1000) ** 2),
    "patch",
    "patches",
    max_evaluated_count=80_000,
)
GRIDS = {grid.key: grid for grid in (BLOCKS, PATCHES, FINE)}


NUCLEI = Describer("These features")
# SIFT is already normalised, in a way that keeps the descriptors of flat regions small.
SIFT = Describer("Dense SIFT descriptors", describe_pixels=compute_dense_sift, standardise=False)
COLOUR_TEXTURE = Describer("Colour and texture descriptors", describe_pixels=compute_colour_texture)
NEIGHBOURHOODS = Describer(
    "its nuclei, its colour and texture, and the activations of a second small network, each also averaged "
    "over Gaussian neighbourhoods of 20, 60 and 160 µm"
)
PATCH_STATISTICS = Describer("14 statistics of colour and of Laplacian-of-Gaussian responses", segments=False)


@dataclass(frozen=True)
class Learner:
    """A classifier class, with the options that its `fit` takes."""

    phrase: str  # for the report's Methods
    classifier_type: type[Classifier]
    options: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @classmethod
    def from_scorer(cls, phrase: str, fit_scorer: FitScorer) -> Learner:
        return cls(phrase, CalibratedClassifier, {"fit_scorer": fit_scorer})

    def fit(self, training: TrainingSet, hyperparameters: Hyperparameters, *, calibrate: bool) -> Classifier:
        return self.classifier_type.fit(training, hyperparameters, calibrate=calibrate, **self.options)


@dataclass(frozen=True)
class Method:
    grid: GridKind
    describer: Describer
    encoder: type[Encoder] | None
    classifier: Learner

    @property
    def maps_slides(self) -> bool:
        return not self.describer.describe_pixels

    def fit_encoder(self, descriptors: np.ndarray, hyperparameters: Hyperparameters) -> Encoder:
        assert self.encoder
        return self.encoder.fit(descriptors, hyperparameters, standardise=self.describer.standardise)


def _build_patch_method(phrase: str, tune: patch.TuneFunction) -> Method:
    return Method(
        PATCHES, PATCH_STATISTICS, None, Learner.from_scorer(phrase, partial(patch.fit_patches, tune=tune))
    )


def _build_patch_svm_method(kernel_name: str, tune: patch.TuneFunction) -> Method:
    return _build_patch_method(f"a support vector machine with a {kernel_name} kernel", tune)


_ENSEMBLE = Learner("the mean of a perceptron and a linear discriminant", EnsembleClassifier)
_RIDGE = Learner.from_scorer("kernel ridge regression with a radial basis kernel", fit_context)
_LINEAR = Learner.from_scorer("a linear support vector machine", fit_pyramid_svm)
_CHI2 = Learner.from_scorer(
    f"{_LINEAR.phrase} on a chi-squared kernel map", partial(fit_pyramid_svm, chi2=True)
)

METHODS = {
    "fine": Method(FINE, NEIGHBOURHOODS, None, _ENSEMBLE),
    "context": Method(BLOCKS, NUCLEI, ContextEncoder, _RIDGE),
    "smlspm": Method(BLOCKS, NUCLEI, SparsePyramid, _LINEAR),
    "mkspm": Method(BLOCKS, NUCLEI, HistogramPyramid, _CHI2),
    "scspm": Method(BLOCKS, SIFT, SparsePyramid, _LINEAR),
    "kspm": Method(BLOCKS, SIFT, HistogramPyramid, _CHI2),
    "ctspm": Method(BLOCKS, COLOUR_TEXTURE, HistogramPyramid, _CHI2),
    "patch-sparse": _build_patch_method(
        "the least reconstruction error under a dictionary per class", patch.tune_sparse
    ),
    "patch-kda": _build_patch_method("kernel discriminant analysis", patch.tune_kda),
    "patch-svm-linear": _build_patch_svm_method("linear", patch.tune_linear),
    "patch-svm-quadratic": _build_patch_svm_method("quadratic", partial(patch.tune_polynomial, degree=2)),
    "patch-svm-rbf": _build_patch_svm_method("radial basis", patch.tune_rbf),
    "patch-svm-poly": _build_patch_svm_method("polynomial", partial(patch.tune_polynomial, degree=3)),
}


# The classes that can read a stored classifier, by its kind.
CLASSIFIERS = {
    method.classifier.classifier_type.KIND: method.classifier.classifier_type for method in METHODS.values()
}
