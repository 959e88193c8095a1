"""Fitted functions from vectors to class scores. They hold plain arrays, and need no fitting library."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from morphoslide.core.errors import InputError
from morphoslide.papers.lasso import compute_lasso_objective, solve_lasso
from morphoslide.tissue.classifier import Tree
from morphoslide.tissue.training_set import Scorer

# The frequency spacing of the chi-squared feature map. With one non-zero frequency, it gives a histogram a
# similarity to itself of 0.98, where the exact kernel gives 1.
CHI2_SPACING = 0.65


def apply_chi2_map(histograms: np.ndarray, spacing: float = CHI2_SPACING) -> np.ndarray:
    """Return features whose dot product approximates sum 2xy / (x + y) (Vedaldi and Zisserman)."""
    root = np.sqrt(histograms * np.float32(spacing))
    phase = np.float32(spacing) * np.log(np.maximum(histograms, np.float32(1e-30)))
    amplitude = root * np.float32(np.sqrt(2 / np.cosh(np.pi * spacing)))
    return np.hstack([root, amplitude * np.cos(phase), amplitude * np.sin(phase)])


@dataclass(frozen=True)
class LinearScorer:
    weights: np.ndarray  # (classes, features)
    bias: np.ndarray
    chi2_spacing: float = 0  # 0 for no map

    def compute_scores(self, vectors: np.ndarray) -> np.ndarray:
        return np.asarray(self.map_features(vectors) @ self.weights.T + self.bias)

    def map_features(self, vectors: np.ndarray) -> np.ndarray:
        return apply_chi2_map(vectors, self.chi2_spacing) if self.chi2_spacing else vectors

    def to_tree(self) -> Tree:
        return {
            "kind": "linear",
            "weights": self.weights,
            "bias": self.bias,
            "chi2_spacing": self.chi2_spacing,
        }


# Rows are scored this many at a time, so that their kernel matrix stays in the processor's cache.
_CHUNK_ROWS = 64


@dataclass(frozen=True)
class Kernel:
    """exp(-|x - y|^2 / sigma) if `degree` is 0; otherwise (1 + x.y / sigma)^degree."""

    degree: int
    sigma: float = 1.0

    def __call__(self, rows: np.ndarray, centres: np.ndarray) -> np.ndarray:
        products = rows @ centres.T
        if self.degree == 0:
            products -= 0.5 * np.einsum("ij,ij->i", rows, rows)[:, None]
            products -= 0.5 * np.einsum("ij,ij->i", centres, centres)
            products *= 2 / self.sigma
            return np.exp(products, out=products)
        base = 1 + products / self.sigma
        # Far faster than a general power.
        return base ** (self.degree - 1) * base


@dataclass(frozen=True)
class KernelScorer:
    kernel: Kernel
    centres: np.ndarray  # (m, features)
    weights: np.ndarray  # (m, classes)
    bias: np.ndarray  # (classes,)

    def compute_scores(self, vectors: np.ndarray) -> np.ndarray:
        chunks = np.split(vectors, range(_CHUNK_ROWS, len(vectors), _CHUNK_ROWS))
        scores = np.concatenate([self.kernel(chunk, self.centres) @ self.weights for chunk in chunks])
        return np.asarray(scores + self.bias)

    def to_tree(self) -> Tree:
        return {
            "kind": "kernel",
            "degree": self.kernel.degree,
            "sigma": self.kernel.sigma,
            "centres": self.centres,
            "weights": self.weights,
            "bias": self.bias,
        }


# x and -x have the same error under any dictionary, so classes on opposite sides of the mean would look
# alike. A constant feature tells them apart.
CONSTANT_FEATURE = 2.0


def append_constant(rows: np.ndarray, constant: float = CONSTANT_FEATURE) -> np.ndarray:
    return np.column_stack([rows, np.full(len(rows), constant)])


@dataclass(frozen=True)
class DictionaryScorer:
    dictionaries: list[np.ndarray]  # for each class, (atoms, features + 1)
    sparsity: float
    constant: float = CONSTANT_FEATURE

    def compute_scores(self, rows: np.ndarray) -> np.ndarray:
        """Return -log(min |x - zD|^2 + sparsity |z|_1) for each class, so that margins are relative."""
        signals = append_constant(rows, self.constant)
        sparsity = self.sparsity
        errors = [
            compute_lasso_objective(signals, atoms, solve_lasso(signals, atoms, sparsity), sparsity)
            for atoms in self.dictionaries
        ]
        return -np.log(np.column_stack(errors))

    def to_tree(self) -> Tree:
        atoms = {str(index): dictionary for index, dictionary in enumerate(self.dictionaries)}
        return {"kind": "dictionaries", "atoms": atoms, "sparsity": self.sparsity, "constant": self.constant}


StandardScorer = LinearScorer | KernelScorer | DictionaryScorer


@dataclass(frozen=True)
class ScaledScorer:
    mean: np.ndarray
    scale: np.ndarray
    scorer: StandardScorer  # of standardised features

    def compute_scores(self, vectors: np.ndarray) -> np.ndarray:
        return self.scorer.compute_scores((vectors - self.mean) / self.scale)

    def to_tree(self) -> Tree:
        return {"kind": "scaled", "mean": self.mean, "scale": self.scale, "scorer": self.scorer.to_tree()}


def deserialise_scorer(tree: Tree) -> Any:
    """Return the scorer whose `to_tree` gave `tree`. Raise InputError if its kind is unknown."""
    match tree["kind"]:
        case "scaled":
            return ScaledScorer(tree["mean"], tree["scale"], deserialise_scorer(tree["scorer"]))
        case "linear":
            return LinearScorer(tree["weights"], tree["bias"], tree["chi2_spacing"])
        case "kernel":
            kernel = Kernel(tree["degree"], tree["sigma"])
            return KernelScorer(kernel, tree["centres"], tree["weights"], tree["bias"])
        case "dictionaries":
            return DictionaryScorer(list(tree["atoms"].values()), tree["sparsity"], tree["constant"])
    raise InputError(f"The model has a classifier of kind {tree['kind']!r}. Upgrade morphoslide.")


def linearise_scorer(scorer: Scorer) -> LinearScorer:
    """Return a block method's `scorer` as a linear one; for `context`, its gradient at the training mean."""
    if isinstance(scorer, LinearScorer):
        return scorer
    assert isinstance(scorer, ScaledScorer)
    ridge = scorer.scorer
    assert isinstance(ridge, KernelScorer)
    similarities = ridge.kernel(np.zeros_like(ridge.centres[:1]), ridge.centres)
    gradient = (ridge.weights.T * similarities) @ ridge.centres * (2 / ridge.kernel.sigma)
    return LinearScorer(gradient / scorer.scale, ridge.bias)
