"""A slide's summary: its additive totals, its quality and its nuclei's types, and the file that holds them.

The file's layout is written out here, so that renaming a field does not change it.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from morphoslide.cells.classifier import CellTypePredictions
from morphoslide.core import hdf5
from morphoslide.core.classes import ClassRoles
from morphoslide.indices.definitions import IndexScope, compute_indices
from morphoslide.indices.totals import Totals
from morphoslide.quality.rule import IndexBasis, QualityResult

_FILE_KIND = "summary"


@dataclass(frozen=True)
class SlideSummary:
    totals: Totals
    scope: IndexScope
    has_imported_types: bool
    quality_result: QualityResult
    quality: dict[str, Any]  # mpp, is_he, and the area of each artefact

    @property
    def indices(self) -> dict[str, float]:
        return compute_indices(self.totals, self.scope, self.quality_result.withheld)

    def save(self, path: Path, cell_types: CellTypePredictions | None) -> None:
        """Write the summary, with `cell_types` for `read_type_indices` and `read_cell_types`."""
        summary = {
            "totals": {
                "areas": self.totals.areas,
                "sizes": self.totals.sizes,
                "borders": self.totals.borders,
                "nests": self.totals.nests,
                "hot_spots": self.totals.hot_spots,
            },
            "classes": list(self.scope.classes),
            "cell_types": list(self.scope.cell_types),
            "tumour_class": self.scope.roles.tumour,
            "stroma_class": self.scope.roles.stroma,
            "has_imported_types": self.has_imported_types,
            "reason": self.quality_result.reason,
            "withheld": self.quality_result.withheld.value,
            "quality": self.quality,
        }
        content: dict[str, Any] = {"summary": summary, "types": np.empty(0, np.uint16)}
        if cell_types:
            content["types"] = cell_types.type_indices.astype(np.uint16)
            content["type_probabilities"] = cell_types.probabilities
        hdf5.save_values(path, _FILE_KIND, content)

    @classmethod
    def load(cls, path: Path) -> SlideSummary:
        stored = hdf5.load_value(path, _FILE_KIND, "summary")
        tables = {name: pd.DataFrame(columns) for name, columns in stored["totals"].items()}
        roles = ClassRoles(stored["tumour_class"], stored["stroma_class"])
        return cls(
            totals=Totals(
                tables["areas"], tables["sizes"], tables["borders"], tables["nests"], tables["hot_spots"]
            ),
            scope=IndexScope(stored["classes"], stored["cell_types"], roles),
            has_imported_types=stored["has_imported_types"],
            quality_result=QualityResult(stored["reason"], IndexBasis(stored["withheld"])),
            quality=stored["quality"],
        )


def read_type_indices(summary_path: Path) -> np.ndarray:
    """Read, for each nucleus of the slide's cache, the index of its type in `IndexScope.cell_types`."""
    return np.asarray(hdf5.load_value(summary_path, _FILE_KIND, "types"))


def read_cell_types(summary_path: Path) -> CellTypePredictions | None:
    """Read the predictions that the summary counted, or return None if the method uses no nuclei."""
    with hdf5.open_file(summary_path, _FILE_KIND) as file:
        if "type_probabilities" not in file:
            return None
        return CellTypePredictions(
            hdf5.read_value(file["summary"], "cell_types"),
            hdf5.read_value(file, "type_probabilities"),
            hdf5.read_value(file["summary"], "has_imported_types"),
        )


def read_rejection_reason(summary_path: Path) -> str:
    """Read why the slide was excluded or failed the quality check, or return "" if it is usable."""
    if reason := hdf5.read_exclusion_reason(summary_path):
        return reason
    quality_result = SlideSummary.load(summary_path).quality_result
    return quality_result.reason if quality_result.is_rejected else ""
