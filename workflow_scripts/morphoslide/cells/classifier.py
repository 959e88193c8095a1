"""Assign a cell type to each nucleus: the imported type, a trained model's, or the base classifier's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import h5py
import numpy as np

from morphoslide.cells.features import BASE_TYPE_COUNT, NucleusDescriber
from morphoslide.cells.names import UNTYPED, resolve_type_names, sort_type_names
from morphoslide.core.networks import Weights
from morphoslide.core.numerics import compute_softmax
from morphoslide.extraction.nuclei_cache import read_imported_types
from morphoslide.nuclei.columns import CELL_TYPES


class CellTypePredictions(NamedTuple):
    names: list[str]
    probabilities: np.ndarray  # float32 (nuclei, names)
    are_imported: bool = False

    @property
    def type_indices(self) -> np.ndarray:
        return self.probabilities.argmax(axis=1)


@dataclass(frozen=True, eq=False)
class CellTypeClassifier:
    """A multinomial logistic regression on the rows of `NucleusDescriber.describe_nuclei`."""

    names: list[str]
    weights: np.ndarray
    bias: np.ndarray
    # Bundled types without enough points. They exchange no nucleus with another bundled type.
    fixed_names: list[str] = field(default_factory=list)

    def predict_probabilities(self, descriptions: np.ndarray) -> np.ndarray:
        probabilities = compute_softmax(descriptions @ self.weights + self.bias)
        if not self.fixed_names:
            return probabilities
        base_probabilities = compute_softmax(descriptions[:, :BASE_TYPE_COUNT])
        base_types = base_probabilities.argmax(axis=1)
        predicted_types = probabilities.argmax(axis=1)
        is_fixed = np.isin(self.names, self.fixed_names)
        is_reverted = (predicted_types < BASE_TYPE_COUNT) & (is_fixed[base_types] | is_fixed[predicted_types])
        probabilities[is_reverted] = 0
        probabilities[is_reverted, :BASE_TYPE_COUNT] = base_probabilities[is_reverted]
        return probabilities


def predict_cell_types(
    file: h5py.File,
    model: CellTypeClassifier | None = None,
    renaming: Mapping[str, str] | None = None,
    base_weights: Weights | None = None,
) -> CellTypePredictions:
    """Predict the type of every nucleus in the open cache `file`.

    Imported types take precedence, after `renaming`. Otherwise `model` is used or, if it is None, the base
    classifier with `base_weights`.
    """
    if imported := read_imported_types(file):
        raw_names, codes = imported
        return _encode_imported_types(raw_names, codes, renaming or {})
    describer = NucleusDescriber(file, base_weights)
    if not model:
        batches = [compute_softmax(describer.compute_base_logits(rows)) for rows in describer.batches]
        return CellTypePredictions(list(CELL_TYPES), np.concatenate(batches))
    batches = [model.predict_probabilities(describer.describe_nuclei(rows)) for rows in describer.batches]
    return CellTypePredictions(model.names, np.concatenate(batches))


def _encode_imported_types(
    raw_names: list[str], codes: np.ndarray, renaming: Mapping[str, str]
) -> CellTypePredictions:
    """Return one-hot probabilities. `codes` has each nucleus's index in `raw_names`."""
    resolved_names = resolve_type_names(raw_names, renaming)
    names_by_code = [resolved_names[name] or UNTYPED for name in raw_names]
    names = sort_type_names(set(names_by_code))
    one_hot_by_code = np.equal.outer(names_by_code, names).astype(np.float32)
    return CellTypePredictions(names, one_hot_by_code[codes], are_imported=True)
