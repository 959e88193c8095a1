"""Resolve one name and one colour for each class, shared by tables, figures and QuPath exports."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from morphoslide.core.errors import InputError, raise_problems

UNFAMILIAR = "unfamiliar"
MARGIN_UM = 100.0  # on each side of the tumour's border
# Class maps are 8-bit images, and also need codes for unclassified and unfamiliar tissue.
MAX_CLASS_COUNT = 250

# Okabe and Ito's palette without black, then five of Paul Tol's muted colours. Grey is for "unfamiliar".
PALETTE = (
    *("#D55E00", "#0072B2", "#009E73", "#F0E442", "#CC79A7", "#56B4E9", "#E69F00"),
    *("#332288", "#882255", "#117733", "#999933", "#44AA99"),
)
UNFAMILIAR_COLOUR = "#8C8C8C"
# Bright colours that contrast with H&E, on which they outline nuclei.
_CELL_TYPE_COLOURS = {"lymphocyte": "#00E5FF", "epithelial": "#00FF78", "stromal": "#FFE100"}


class ClassRoles(NamedTuple):
    """The names of the tumour class and the stroma class, or "" where there is none."""

    tumour: str = ""
    stroma: str = ""

    def resolve_names(self, classes: Sequence[str]) -> ClassRoles:
        """Return the roles as spelled in `classes`. An unset role defaults to the class of that name."""
        tumour = _resolve_role("tumour_class", self.tumour, ("tumour", "tumor"), classes)
        stroma = _resolve_role("stroma_class", self.stroma, ("stroma",), classes)
        if tumour and tumour == stroma:
            raise InputError(f"'{tumour}' cannot be both `tumour_class` and `stroma_class`.")
        return ClassRoles(tumour, stroma)


@dataclass(frozen=True)
class IndexSettings:
    """The settings that give classes and cell types their meaning in the indices."""

    roles: ClassRoles = ClassRoles()
    margin_um: float = MARGIN_UM
    cell_types: dict[str, str] = field(default_factory=dict)  # renames the cell types of imported nuclei


def _resolve_role(setting: str, value: str, default_keys: Sequence[str], classes: Sequence[str]) -> str:
    """Return the only one of `classes` that matches `value`, or `default_keys` if it is unset; else ""."""
    keys = [normalise_class_name(value)] if value else default_keys
    matches = [name for name in classes if normalise_class_name(name) in keys]
    if classes and value and not matches:
        raise InputError(f"`{setting}` is '{value}', but the classes are {', '.join(classes)}.")
    return matches[0] if len(matches) == 1 else ""


def normalise_class_name(name: str) -> str:
    """Return a key that is equal for names that differ only in letter case, spacing or Unicode form."""
    return _normalise_spelling(unicodedata.normalize("NFKC", name)).casefold()


def _normalise_spelling(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).split())


def is_unmeasured_class(name: str) -> bool:
    """Return whether `name` ends in *, QuPath's convention for a class that is not to be measured."""
    return name.endswith("*")


def resolve_class_names(labels: Iterable[str], mapping: Mapping[str, str]) -> dict[str, str]:
    """Map each spelling in `labels` to its class's display name, independently of their order.

    `mapping` renames classes, and can thus merge them. Any other class takes its most frequent spelling.
    """
    label_counts = Counter(labels)
    spelling_counts: Counter[str] = Counter()
    for label, count in label_counts.items():
        spelling_counts[_normalise_spelling(label)] += count
    configured_names = sorted(map(_normalise_spelling, mapping.values()))
    names_by_frequency = sorted(spelling_counts, key=lambda name: (-spelling_counts[name], name))
    display_names: dict[str, str] = {}
    for name in configured_names + names_by_frequency:
        display_names.setdefault(normalise_class_name(name), name)
    renamed_keys = {normalise_class_name(old): normalise_class_name(new) for old, new in mapping.items()}
    keys = {label: normalise_class_name(label) for label in label_counts}
    return {label: display_names[renamed_keys.get(key, key)] for label, key in keys.items()}


def resolve_trainable_class_names(labels: Iterable[str], mapping: Mapping[str, str]) -> dict[str, str]:
    """Return `resolve_class_names(labels, mapping)` without the classes whose names end in *."""
    names = resolve_class_names(labels, mapping)
    if UNFAMILIAR in names.values():
        raise InputError(f"No class can be named '{UNFAMILIAR}'. Rename it under `classes` in the config.")
    return {label: name for label, name in names.items() if not is_unmeasured_class(name)}


def resolve_study_class_names(
    slide_labels: Iterable[str], example_labels: Sequence[str], mapping: Mapping[str, str]
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the display names for `slide_labels`, and those for `example_labels`.

    `mapping` is applied to `example_labels` only: `label_squares` has already applied it to `slide_labels`.
    """
    example_names = resolve_class_names(example_labels, mapping)
    names = resolve_class_names([*slide_labels, *(example_names[label] for label in example_labels)], {})
    return names, {label: names[name] for label, name in example_names.items()}


def require_class_limit(names: Collection[str]) -> None:
    if len(names) > MAX_CLASS_COUNT:
        raise InputError(
            f"There are {len(names)} tissue classes, such as {', '.join(sorted(names)[:3])}, and the limit "
            f"is {MAX_CLASS_COUNT}. Classify the annotations, or merge classes under `classes` in the config."
        )


def require_known_classes(mapping: Mapping[str, str], spellings: Iterable[str]) -> None:
    """Raise InputError if a key of `mapping` renames a class that is not among `spellings`.

    A misspelt key would silently fail to merge or drop its class.
    """
    names_by_key = {normalise_class_name(name): name for name in spellings}
    known_names = ", ".join(sorted(names_by_key.values()))
    raise_problems(
        [
            f"Config at `classes`: no annotation or example has the class '{old}'. "
            f"Their classes are: {known_names}. Correct the key, or remove it."
            for old, new in mapping.items()
            if normalise_class_name(old) not in names_by_key
            and normalise_class_name(old) != normalise_class_name(new)
        ]
    )


def assign_class_colours(classes: Sequence[str]) -> list[str]:
    """Return a hex colour for each of `classes`, independently of their order."""
    ranks = {name: rank for rank, name in enumerate(sorted(classes))}
    return [_compute_palette_colour(ranks[name]) for name in classes]


def assign_cell_type_colours(cell_types: Sequence[str]) -> list[str]:
    """Return a hex colour for each of `cell_types`. The bundled types have fixed colours."""
    other_types = [name for name in cell_types if name not in _CELL_TYPE_COLOURS]
    colours = _CELL_TYPE_COLOURS | dict(zip(other_types, assign_class_colours(other_types), strict=True))
    return [colours[name] for name in cell_types]


def _compute_palette_colour(rank: int) -> str:
    """Return the colour at `rank` in PALETTE, which repeats, darker in each cycle."""
    cycle, index = divmod(rank, len(PALETTE))
    channels = bytes.fromhex(PALETTE[index][1:])
    return "#" + bytes(round(channel * 0.6**cycle) for channel in channels).hex().upper()
