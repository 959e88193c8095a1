"""The classified regions that the parser of every annotation format produces."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import shapely

from morphoslide.annotations.geometry import translate_geometry

IGNORED_CLASS = "Ignore*"
# Reasons for which an object is skipped, as they are shown to the user.
SKIPPED_UNCLASSIFIED = "without a class"
SKIPPED_NOT_AN_AREA = "points or lines"
SKIPPED_AS_HOLE = "cut out of other regions"


@dataclass(frozen=True)
class Shape:
    """One region and its class."""

    label: str
    geometry: shapely.Geometry  # a valid polygon or multipolygon
    is_model_output: bool | None = None  # None unless the object has the metadata of an export


@dataclass(frozen=True)
class AnnotatedRegions:
    """The classified regions of one file, and the number of other objects by the reason for skipping them."""

    shapes: list[Shape] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    spellings: set[str] = field(default_factory=set)  # the class names of all regions, skipped or not
    assumes_crop: bool = False  # the origin is assumed to be the scan's corner; not yet checked on tissue

    def add_region(self, label: str, geometry: shapely.Geometry, is_model_output: bool | None = None) -> None:
        """Append a shape, or count it as skipped if `geometry` or `label` is empty."""
        label = self.record_class(label)
        if geometry.is_empty:
            self.skipped["without area"] += 1
        elif not label:
            self.skipped[SKIPPED_UNCLASSIFIED] += 1
        else:
            self.shapes.append(Shape(label, geometry, is_model_output))

    def record_class(self, label: str) -> str:
        """Add the sanitised `label` to `spellings`, and return it."""
        if label := sanitise_label(label):
            self.spellings.add(label)
        return label


def sanitise_label(label: str) -> str:
    """Replace each run of whitespace, control characters and surrogates in `label` by a space, and strip."""
    return re.sub(r"[\s\0-\x1f\ud800-\udfff]+", " ", label).strip()


def is_ignored_class(label: str) -> bool:
    return label.casefold() == IGNORED_CLASS.casefold()


def translate_shapes(shapes: Iterable[Shape], x: float, y: float) -> list[Shape]:
    return [replace(shape, geometry=translate_geometry(shape.geometry, x, y)) for shape in shapes]
