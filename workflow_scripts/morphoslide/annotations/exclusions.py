"""Classes whose names suggest holes rather than tissue, and how the config's `classes` resolves them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from morphoslide.annotations.geometry import subtract_holes
from morphoslide.annotations.regions import IGNORED_CLASS, Shape, is_ignored_class
from morphoslide.core.classes import is_unmeasured_class, normalise_class_name, resolve_class_names
from morphoslide.core.errors import InputError

# These suggest a hole anywhere in a name, as in "tumor_exclusion".
_EXCLUSION_WORDS = {"exclusion", "exclude", "ignore", "ignored", "subtract", "cutout"}
# These suggest one only as the whole name: "Tumor: Negative" and "immune excluded" are classes.
_EXCLUSION_NAMES = {"negative", "neg", "excluded", "excl", "hole", "cut out", "omit", "remove", "removed"}
_GENERIC_WORDS = {"annotation", "area", "group", "layer", "pen", "region", "roa", "roi", "zone"}
_CAMELYON_EXCLUSION_GROUP = "_2"


def is_exclusion_name(label: str) -> bool:
    """Return whether the class name `label` may mean "not part of the surrounding region"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", label)
    words = [word.removesuffix("s") for word in re.findall(r"[^\W\d_]+", normalise_class_name(spaced))]
    specific_words = [word for word in words if word not in _GENERIC_WORDS]
    return not is_unmeasured_class(label) and (
        label == _CAMELYON_EXCLUSION_GROUP
        or not _EXCLUSION_WORDS.isdisjoint(words)
        or " ".join(specific_words) in _EXCLUSION_NAMES
    )


def apply_exclusions(shapes: Sequence[Shape], classes: Mapping[str, str]) -> list[Shape]:
    """Subtract the `shapes` that `classes` maps to Ignore* from the others, and return all that remain.

    Raises InputError for a class that has an exclusion name and no entry in `classes`.
    """
    names = resolve_class_names((shape.label for shape in shapes), classes)
    configured_keys = set(map(normalise_class_name, classes))
    for label in sorted(names):
        if is_exclusion_name(label) and normalise_class_name(label) not in configured_keys:
            raise InputError(
                f"The annotation class '{label}' may mean holes or a kind of tissue. Under `classes` in the "
                f"config, add `{label!r}: {IGNORED_CLASS}` to cut it out of the other regions, or "
                f"`{label!r}: {label!r}` (or another class name) to train on it."
            )
    holes = [shape for shape in shapes if is_ignored_class(names[shape.label])]
    regions = [shape for shape in shapes if not is_ignored_class(names[shape.label])]
    geometries = subtract_holes([shape.geometry for shape in regions], [hole.geometry for hole in holes])
    return holes + [
        replace(shape, geometry=geometry)
        for shape, geometry in zip(regions, geometries, strict=True)
        if not geometry.is_empty
    ]
