"""Compute single indices from `Totals`. Each formula returns NaN where its index is undefined."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from morphoslide.core.classes import UNFAMILIAR, ClassRoles
from morphoslide.indices.spatial import CORE, DISTANT, INNER_MARGIN, OUTER_MARGIN
from morphoslide.indices.totals import Totals

LYMPHOCYTE = "lymphocyte"
EPITHELIAL = "epithelial"
# An index of cell types or of spatial arrangement is NaN if it is based on less than this.
MIN_AREA_MM2 = 0.02
MIN_NUCLEUS_COUNT = 20
# A factor on those minimums, so that floating-point rounding does not reject a value that equals one.
_ROUNDING_ALLOWANCE = 1 - 1e-6
_TUMOUR_ZONES = (CORE, INNER_MARGIN)


class IndexSubject(NamedTuple):
    """One column's class and cell type, if it has them, and the study's tumour and stroma classes."""

    label: str | None = None
    cell_type: str | None = None
    roles: ClassRoles = ClassRoles()


def _compute_ratio(numerator: float, denominator: float, min_denominator: float = 0) -> float:
    if denominator and denominator >= min_denominator * _ROUNDING_ALLOWANCE:
        return numerator / denominator
    return math.nan


def _compute_quantile(values: np.ndarray, counts: np.ndarray, quantile: float) -> float:
    """Return `np.quantile(np.repeat(values, counts), quantile)` without repeating the values."""
    order = np.argsort(values)
    rank = quantile * (counts.sum() - 1)
    sorted_indices = np.searchsorted(counts[order].cumsum(), [rank // 1, math.ceil(rank)], "right")
    lower, upper = values[order[sorted_indices]]
    return float(lower + (upper - lower) * (rank % 1))


def _has_tumour(totals: Totals) -> bool:
    """Return whether there is enough tumour, on a map that is fine enough to have zones."""
    return totals.sum_area(zones=_TUMOUR_ZONES) >= MIN_AREA_MM2 * _ROUNDING_ALLOWANCE


def _sum_classified_area(totals: Totals) -> float:
    return totals.class_areas.sum() + totals.sum_area(UNFAMILIAR)


def compute_area(totals: Totals, subject: IndexSubject) -> float:
    return totals.sum_area(subject.label)


def count_nuclei(totals: Totals, _: IndexSubject) -> float:
    return totals.count_nuclei() if totals.sum_area(column="counted_mm2") else math.nan


def compute_density(totals: Totals, subject: IndexSubject, zones: Sequence[int] = ()) -> float:
    count = totals.count_nuclei(subject.label, zones, subject.cell_type)
    area_mm2 = totals.sum_area(subject.label, zones, "counted_mm2")
    return _compute_ratio(count, area_mm2, MIN_AREA_MM2 if subject.cell_type else 0)


def compute_class_fraction(totals: Totals, subject: IndexSubject) -> float:
    return _compute_ratio(totals.sum_area(subject.label), totals.class_areas.sum())


def compute_unfamiliar_fraction(totals: Totals, _: IndexSubject) -> float:
    return _compute_ratio(totals.sum_area(UNFAMILIAR), _sum_classified_area(totals))


def compute_min_fraction(totals: Totals, subject: IndexSubject) -> float:
    return _compute_ratio(totals.sum_area(subject.label), _sum_classified_area(totals))


def compute_max_fraction(totals: Totals, subject: IndexSubject) -> float:
    return compute_min_fraction(totals, subject) + compute_unfamiliar_fraction(totals, subject)


def compute_entropy(totals: Totals, _: IndexSubject) -> float:
    fractions = totals.class_areas / totals.class_areas.sum()
    return fractions @ np.log2(1 / fractions) if len(fractions) else math.nan


def compute_median_size(totals: Totals, subject: IndexSubject) -> float:
    sizes, counts = totals.select_nuclei(subject.label)
    return _compute_quantile(sizes, counts, 0.5) if len(sizes) else math.nan


def compute_type_fraction(totals: Totals, subject: IndexSubject) -> float:
    type_count = totals.count_nuclei(subject.label, cell_type=subject.cell_type)
    return _compute_ratio(type_count, totals.count_nuclei(subject.label), MIN_NUCLEUS_COUNT)


def compute_epithelial_size(totals: Totals, subject: IndexSubject, quantile: float = 0.5) -> float:
    sizes, counts = totals.select_nuclei(subject.label, cell_type=EPITHELIAL)
    return _compute_quantile(sizes, counts, quantile) if counts.sum() >= MIN_NUCLEUS_COUNT else math.nan


def compute_pleomorphism(totals: Totals, subject: IndexSubject) -> float:
    lower, median, upper = (
        compute_epithelial_size(totals, subject, quantile) for quantile in (0.25, 0.5, 0.75)
    )
    return (upper - lower) / median


def find_max_hot_spot_density(totals: Totals, _: IndexSubject) -> float:
    return totals.hot_spots["density"].max()


def compute_tumour_stroma_ratio(totals: Totals, subject: IndexSubject) -> float:
    tumour_mm2 = totals.sum_area(subject.roles.tumour)
    return _compute_ratio(tumour_mm2, tumour_mm2 + totals.sum_area(subject.roles.stroma), MIN_AREA_MM2)


def compute_border_density(totals: Totals, _: IndexSubject) -> float:
    return _compute_ratio(totals.borders["mm"].sum(), totals.sum_area(zones=_TUMOUR_ZONES), MIN_AREA_MM2)


def compute_nest_size(totals: Totals, _: IndexSubject) -> float:
    if not _has_tumour(totals):
        return math.nan
    weights = totals.nests["area"].to_numpy()
    return np.quantile(totals.nests["size"], 0.5, weights=weights, method="inverted_cdf")


def compute_zone_lymphocyte_density(totals: Totals, _: IndexSubject, *, zone: int) -> float:
    if not _has_tumour(totals):
        return math.nan
    return compute_density(totals, IndexSubject(cell_type=LYMPHOCYTE), (zone,))


def compute_near_lymphocyte_fraction(totals: Totals, _: IndexSubject) -> float:
    if not _has_tumour(totals):
        return math.nan
    near_count = totals.count_nuclei(zones=(*_TUMOUR_ZONES, OUTER_MARGIN), cell_type=LYMPHOCYTE)
    distant_count = totals.count_nuclei(zones=(DISTANT,), cell_type=LYMPHOCYTE)
    return _compute_ratio(near_count, near_count + distant_count, MIN_NUCLEUS_COUNT)


def compute_near_class_fraction(totals: Totals, subject: IndexSubject) -> float:
    if not _has_tumour(totals):
        return math.nan
    near_mm2 = totals.sum_area(subject.label, (OUTER_MARGIN,))
    return _compute_ratio(near_mm2, totals.sum_area(subject.label), MIN_AREA_MM2)
