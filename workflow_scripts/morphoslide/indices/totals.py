"""Aggregate a slide's tissue and nuclei into the totals for its indices. Totals are additive."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from morphoslide.core.classes import UNFAMILIAR

UNCLASSIFIED = ""


class CountedNuclei(NamedTuple):
    """The area in um^2, grid square and cell type of each nucleus of a slide."""

    sizes: np.ndarray
    square_indices: np.ndarray  # the row of the table of squares that each lies in
    types: np.ndarray  # indices into `type_names`
    type_names: list[str]


def _create_empty_table(**columns: type) -> pd.DataFrame:
    return pd.DataFrame({name: np.empty(0, dtype) for name, dtype in columns.items()})


@dataclass(frozen=True)
class Totals:
    """Tissue and nuclei by `label`, which is a class, UNFAMILIAR or UNCLASSIFIED; and by `zone`, or 0."""

    areas: pd.DataFrame  # label, zone, tissue_mm2, and counted_mm2: that part whose nuclei are in `sizes`
    sizes: pd.DataFrame  # label, zone, cell_type, size, count
    # Both are empty unless the map is fine enough, and has a tumour class.
    borders: pd.DataFrame = field(default_factory=lambda: _create_empty_table(mm=float))
    nests: pd.DataFrame = field(default_factory=lambda: _create_empty_table(size=float, area=float))
    hot_spots: pd.DataFrame = field(default_factory=lambda: _create_empty_table(density=float))

    @classmethod
    def from_squares(cls, squares: pd.DataFrame, nuclei: CountedNuclei | None) -> Totals:
        """Aggregate `squares`, which has the columns label, zone and tissue_mm2, and the `nuclei` in them."""
        groups = squares.groupby(["label", "zone"], as_index=False, observed=True)
        areas = groups["tissue_mm2"].sum().astype({"label": object})
        areas["counted_mm2"] = areas["tissue_mm2"] * (nuclei is not None)
        if nuclei is None:
            nuclei = CountedNuclei(np.empty(0), np.empty(0, int), np.empty(0, int), [""])
        group_indices = groups.ngroup().to_numpy()[nuclei.square_indices]
        rows = pd.DataFrame({"group": group_indices, "cell_type": nuclei.types, "size": nuclei.sizes})
        # Sizes are whole numbers of pixels, so a histogram keeps medians exact in little space.
        histogram = rows.value_counts(sort=False).reset_index()
        histogram["cell_type"] = np.array(nuclei.type_names, object)[histogram["cell_type"]]
        keys = areas[["label", "zone"]].iloc[histogram.pop("group")].reset_index(drop=True)
        return cls(areas, keys.join(histogram))

    @classmethod
    def from_parts(cls, parts: Sequence[Totals]) -> Totals:
        """Pool the totals of several slides."""
        return cls(*(pd.concat([getattr(part, table.name) for part in parts]) for table in fields(cls)))

    def drop_nuclei(self) -> Totals:
        areas = self.areas.assign(counted_mm2=0.0)
        return replace(self, areas=areas, sizes=self.sizes[:0], hot_spots=self.hot_spots[:0])

    def sum_area(
        self, label: str | None = None, zones: Sequence[int] = (), column: str = "tissue_mm2"
    ) -> float:
        """Sum `column` of `areas`, in mm^2, over `label` and `zones`. Each defaults to all."""
        return float(self._area_columns[column][_match_rows(self._area_columns, label, zones)].sum())

    def select_nuclei(
        self, label: str | None = None, zones: Sequence[int] = (), cell_type: str | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the sizes, which may repeat, and counts of the matching nuclei. Filters default to all."""
        groups, group_indices, sizes, counts = self._grouped_sizes
        is_matching_type = cell_type is None or groups["cell_type"] == cell_type
        is_selected = (_match_rows(groups, label, zones) & is_matching_type)[group_indices]
        return sizes[is_selected], counts[is_selected]

    def count_nuclei(
        self, label: str | None = None, zones: Sequence[int] = (), cell_type: str | None = None
    ) -> float:
        _, counts = self.select_nuclei(label, zones, cell_type)
        return counts.sum()

    @cached_property
    def class_areas(self) -> pd.Series:
        by_label = self.areas.groupby("label")["tissue_mm2"].sum()
        return by_label.drop([UNFAMILIAR, UNCLASSIFIED], errors="ignore")

    # Cached as NumPy arrays for speed, since a cohort needs a hundred indices of each of a thousand slides.
    @cached_property
    def _area_columns(self) -> dict[str, np.ndarray]:
        return {name: column.to_numpy() for name, column in self.areas.items()}

    @cached_property
    def _grouped_sizes(self) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray, np.ndarray]:
        keys = ["label", "zone", "cell_type"]
        group_indices = self.sizes.groupby(keys, sort=False).ngroup().to_numpy()
        first_rows = np.unique(group_indices, return_index=True)[1]
        groups = {key: self.sizes[key].to_numpy()[first_rows] for key in keys}
        return groups, group_indices, self.sizes["size"].to_numpy(float), self.sizes["count"].to_numpy()


def _match_rows(table: dict[str, np.ndarray], label: str | None, zones: Sequence[int]) -> np.ndarray:
    in_zones = np.isin(table["zone"], zones) if zones else np.ones(len(table["zone"]), bool)
    return np.asarray(in_zones & (label is None or table["label"] == label))
