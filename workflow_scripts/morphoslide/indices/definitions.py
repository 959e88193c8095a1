"""Define the indices and their columns. docs/indices.md has a line for each."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from fnmatch import fnmatchcase
from functools import cache, partial

from morphoslide.core.classes import UNFAMILIAR, ClassRoles
from morphoslide.core.errors import InputError
from morphoslide.indices import formulas
from morphoslide.indices.formulas import EPITHELIAL
from morphoslide.indices.formulas import LYMPHOCYTE as LYMPHOCYTE
from morphoslide.indices.formulas import IndexSubject as IndexSubject
from morphoslide.indices.spatial import CORE, HOT_SPOT_DIAMETER_UM, INNER_MARGIN, OUTER_MARGIN
from morphoslide.indices.totals import Totals
from morphoslide.quality.rule import IndexBasis

PRIMARY = "primary"  # the pattern that selects the default indices to test


class Requirement(Flag):
    """What a study must have for an index to be a column of its tables."""

    NOTHING = 0
    CLASSES = auto()
    TUMOUR = auto()
    STROMA = auto()
    LYMPHOCYTES = auto()
    EPITHELIUM = auto()


@dataclass(frozen=True)
class IndexScope:
    """The classes, cell types and class roles for which a study has indices."""

    classes: Sequence[str] = ()
    cell_types: Sequence[str] = ()
    roles: ClassRoles = ClassRoles()

    @property
    def met_requirements(self) -> Requirement:
        evidence = {
            Requirement.CLASSES: self.classes,
            Requirement.TUMOUR: self.roles.tumour,
            Requirement.STROMA: self.roles.stroma,
            Requirement.LYMPHOCYTES: LYMPHOCYTE in self.cell_types,
            Requirement.EPITHELIUM: EPITHELIAL in self.cell_types,
        }
        return Requirement(sum(requirement.value for requirement, is_met in evidence.items() if is_met))


@dataclass(frozen=True)
class Index:
    name: str  # a template of column names, with a column for each {label} and each {cell_type}
    title: str
    unit: str  # "%" for a fraction, which tables give from 0 to 1
    description: str
    compute: Callable[[Totals, IndexSubject], float]  # NaN if undefined
    basis: IndexBasis
    requirements: Requirement = Requirement.NOTHING
    is_bound: bool = False  # it qualifies another index, and is never tested itself

    def list_subjects(self, scope: IndexScope) -> list[IndexSubject]:
        """List the subject of each column that this index has in `scope`."""
        if self.requirements not in scope.met_requirements:
            return []
        is_relative_to_tumour = Requirement.TUMOUR in self.requirements
        labels = [
            label for label in scope.classes if not (is_relative_to_tumour and label == scope.roles.tumour)
        ]
        return [
            IndexSubject(label, cell_type, scope.roles)
            for cell_type in (scope.cell_types if "{cell_type}" in self.name else [None])
            for label in (labels if "{label}" in self.name else [None])
        ]


_CLASSES_AND_NUCLEI = IndexBasis.CLASSES | IndexBasis.NUCLEI
_TUMOUR_AND_LYMPHOCYTES = Requirement.TUMOUR | Requirement.LYMPHOCYTES
_PER_CLASS_DESCRIPTION = "The same within a class"
# fmt: off
INDICES = (
    Index("tissue_mm2", "Tissue", "mm²",
          "Usable tissue: without glass, artefacts and what cannot be decoded",
          formulas.compute_area, IndexBasis.SCALE),
    Index("n_nuclei", "Nuclei", "", "Nuclei whose centroid lies on usable tissue",
          formulas.count_nuclei, IndexBasis.NUCLEI),
    Index("fraction_{label}", "Share of {label}", "%",
          "The class's area over that of all classes",
          formulas.compute_class_fraction, IndexBasis.CLASSES),
    Index(f"fraction_{UNFAMILIAR}", "Unfamiliar", "%",
          "The share of classified tissue that is unlike anything in training",
          formulas.compute_unfamiliar_fraction, IndexBasis.NOTHING, Requirement.CLASSES),
    Index("min_fraction_{label}", "Share of {label}, at least", "%",
          "The class's share if none of the unfamiliar tissue belongs to it",
          formulas.compute_min_fraction, IndexBasis.CLASSES, is_bound=True),
    Index("max_fraction_{label}", "Share of {label}, at most", "%",
          "The class's share if all of the unfamiliar tissue belongs to it",
          formulas.compute_max_fraction, IndexBasis.CLASSES, is_bound=True),
    Index("entropy", "Mixing of classes", "",
          "The entropy of the classes' shares, in bits",
          formulas.compute_entropy, IndexBasis.CLASSES, Requirement.CLASSES),
    Index("area_mm2_{label}", "Area of {label}", "mm²",
          "Familiar tissue whose most probable class this is",
          formulas.compute_area, IndexBasis.CLASSES),
    Index("nuclear_density", "Nuclear density", "/mm²",
          "Nuclei for each mm² of tissue",
          formulas.compute_density, IndexBasis.NUCLEI),
    Index("nuclear_density_{label}", "Nuclear density in {label}", "/mm²",
          _PER_CLASS_DESCRIPTION,
          formulas.compute_density, _CLASSES_AND_NUCLEI),
    Index("median_nuclear_size", "Median nuclear size", "µm²",
          "The median area of a nucleus",
          formulas.compute_median_size, IndexBasis.NUCLEI),
    Index("median_nuclear_size_{label}", "Median nuclear size in {label}", "µm²",
          _PER_CLASS_DESCRIPTION,
          formulas.compute_median_size, _CLASSES_AND_NUCLEI),

    Index("density_{cell_type}", "Density of {cell_type} cells", "/mm²",
          "Nuclei of this type for each mm² of tissue",
          formulas.compute_density, IndexBasis.NUCLEI),
    Index("density_{cell_type}_in_{label}", "Density of {cell_type} cells in {label}", "/mm²",
          _PER_CLASS_DESCRIPTION,
          formulas.compute_density, _CLASSES_AND_NUCLEI),
    Index("share_{cell_type}", "Share of {cell_type} cells", "%",
          "Nuclei of this type over all nuclei",
          formulas.compute_type_fraction, IndexBasis.NUCLEI),
    Index("share_{cell_type}_in_{label}", "Share of {cell_type} cells in {label}", "%",
          _PER_CLASS_DESCRIPTION,
          formulas.compute_type_fraction, _CLASSES_AND_NUCLEI),
    Index("epithelial_size", "Epithelial nuclear size", "µm²",
          "The median area of an epithelial nucleus",
          formulas.compute_epithelial_size, IndexBasis.NUCLEI, Requirement.EPITHELIUM),
    Index("epithelial_size_in_{label}", "Epithelial nuclear size in {label}", "µm²",
          _PER_CLASS_DESCRIPTION,
          formulas.compute_epithelial_size, _CLASSES_AND_NUCLEI, Requirement.EPITHELIUM),
    Index("pleomorphism", "Pleomorphism", "",
          "The interquartile range of the epithelial nuclei's areas, over their median",
          formulas.compute_pleomorphism, IndexBasis.NUCLEI, Requirement.EPITHELIUM),
    Index("pleomorphism_in_{label}", "Pleomorphism in {label}", "",
          _PER_CLASS_DESCRIPTION,
          formulas.compute_pleomorphism, _CLASSES_AND_NUCLEI, Requirement.EPITHELIUM),
    Index("lymphocyte_hot_spot", "Lymphocyte hot spot", "/mm²",
          f"The highest lymphocyte density in a circle {HOT_SPOT_DIAMETER_UM} µm across that is at least "
          "half tissue",
          formulas.find_max_hot_spot_density, IndexBasis.NUCLEI, Requirement.LYMPHOCYTES),

    Index("tumour_stroma_ratio", "Tumour's share of tumour and stroma", "%",
          "The area of tumour over that of tumour and stroma",
          formulas.compute_tumour_stroma_ratio, IndexBasis.CLASSES, Requirement.TUMOUR | Requirement.STROMA),
    Index("tumour_border_density", "Tumour border for its area", "mm/mm²",
          "The length of the tumour's border, over its area",
          formulas.compute_border_density, IndexBasis.CLASSES, Requirement.TUMOUR),
    Index("tumour_nest_mm2", "Typical nest size", "mm²",
          "Half of the tumour lies in connected pieces of at most this area",
          formulas.compute_nest_size, IndexBasis.CLASSES, Requirement.TUMOUR),
    Index("lymphocytes_tumour_core", "Lymphocytes in the tumour's core", "/mm²",
          "Lymphocyte density in tumour further than the margin from its border",
          partial(formulas.compute_zone_lymphocyte_density, zone=CORE),
          _CLASSES_AND_NUCLEI, _TUMOUR_AND_LYMPHOCYTES),
    Index("lymphocytes_inner_margin", "Lymphocytes in the inner margin", "/mm²",
          "Lymphocyte density in tumour within the margin of its border",
          partial(formulas.compute_zone_lymphocyte_density, zone=INNER_MARGIN),
          _CLASSES_AND_NUCLEI, _TUMOUR_AND_LYMPHOCYTES),
    Index("lymphocytes_outer_margin", "Lymphocytes in the outer margin", "/mm²",
          "Lymphocyte density in other classes within the margin of the tumour's border",
          partial(formulas.compute_zone_lymphocyte_density, zone=OUTER_MARGIN),
          _CLASSES_AND_NUCLEI, _TUMOUR_AND_LYMPHOCYTES),
    Index("lymphocytes_near_tumour", "Lymphocytes in or near tumour", "%",
          "Lymphocytes in tumour or its outer margin, over those in all classes",
          formulas.compute_near_lymphocyte_fraction, _CLASSES_AND_NUCLEI, _TUMOUR_AND_LYMPHOCYTES),
    Index("near_tumour_{label}", "Share of {label} that is near tumour", "%",
          "The share of another class's area that lies in the outer margin",
          formulas.compute_near_class_fraction, IndexBasis.CLASSES, Requirement.TUMOUR),
)
# fmt: on


def list_index_columns(scope: IndexScope) -> dict[str, tuple[Index, IndexSubject]]:
    """Map each index column of `scope` to its index and subject, in table order."""
    return {
        index.name.format(**subject._asdict()): (index, subject)
        for index in INDICES
        for subject in index.list_subjects(scope)
    }


@cache
def find_index(column: str) -> tuple[Index, IndexSubject] | None:
    """Parse `column` into its index and subject, or return None if it is not an index column.

    A cell type that contains "_in_" or ends in "_in" is misread as a shorter type within a class. Use
    `list_index_columns` where the study's `IndexScope` is known.
    """
    # Fixed names take precedence over templates, and longer templates over shorter ones.
    for index in sorted(INDICES, key=lambda index: ("{" in index.name, -len(index.name))):
        pattern = index.name.format(label="(?P<label>.+)", cell_type="(?P<cell_type>.+?)")
        if match := re.fullmatch(pattern, column):
            return index, IndexSubject(match.groupdict().get("label"), match.groupdict().get("cell_type"))
    return None


def compute_indices(
    totals: Totals, scope: IndexScope, withheld: IndexBasis = IndexBasis.NOTHING
) -> dict[str, float]:
    """Compute every index column of `scope`. It is NaN if undefined, or if its basis overlaps `withheld`."""
    return {
        column: math.nan if index.basis & withheld else float(index.compute(totals, subject))
        for column, (index, subject) in list_index_columns(scope).items()
    }


def select_index_columns(
    columns: Sequence[str], roles: ClassRoles, patterns: Sequence[str] = (PRIMARY,)
) -> list[str]:
    """Select the index columns among `columns` that match one of the glob `patterns`, or PRIMARY.

    A wildcard never matches `fraction_unfamiliar`, which describes the model and not the tissue.
    """
    indices = {}
    for column in columns:
        if (parsed := find_index(column)) and not parsed[0].is_bound:
            indices[column] = parsed[0]
    selected = set()
    for pattern in patterns:
        if pattern == PRIMARY:
            matches = _list_primary_columns(indices, roles)
        else:
            matches = [
                column
                for column, index in indices.items()
                if column == pattern or (fnmatchcase(column, pattern) and index.basis)
            ]
        if not matches:
            raise InputError(f"Config at `survival.indices`: patients.tsv has no index named '{pattern}'.")
        selected.update(matches)
    return [column for column in indices if column in selected]


def _list_primary_columns(indices: dict[str, Index], roles: ClassRoles) -> list[str]:
    # Lymphocyte density is given separately for tumour and stroma, if the study has those classes.
    lymphocyte_columns = [f"density_{LYMPHOCYTE}_in_{label}" for label in roles if label]
    return [
        *(column for column, index in indices.items() if index.name == "fraction_{label}"),
        "entropy",
        "nuclear_density",
        "median_nuclear_size",
        "tumour_stroma_ratio",
        "tumour_border_density",
        *(lymphocyte_columns or [f"density_{LYMPHOCYTE}"]),
        f"pleomorphism_in_{roles.tumour}" if roles.tumour else "pleomorphism",
    ]
