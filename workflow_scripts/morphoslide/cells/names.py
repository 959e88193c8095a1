"""Normalise and order the names of cell types."""

from collections.abc import Iterable, Mapping

from morphoslide.core.classes import normalise_class_name, resolve_class_names
from morphoslide.nuclei.columns import CELL_TYPES

UNTYPED = "unclassified"
_QUPATH_SYNONYMS = {
    **dict.fromkeys(("tumor", "tumour", "tumor cells", "tumour cells", "epithelium"), "epithelial"),
    **dict.fromkeys(("immune cells", "immune cell", "immune"), "lymphocyte"),
    **dict.fromkeys(("stroma", "stromal cells"), "stromal"),
}


def resolve_type_names(raw_names: list[str], renaming: Mapping[str, str]) -> dict[str, str]:
    """Map each of `raw_names` to its cell type, after the config's `renaming`.

    A name that ends in * is ignored, as in QuPath, and maps to "".
    """
    bundled_names = {name + suffix: name for name in CELL_TYPES for suffix in ("", "s")}
    type_names = {}
    for raw_name, class_name in resolve_class_names(raw_names, renaming).items():
        normalised = normalise_class_name(class_name)
        type_names[raw_name] = "" if class_name.endswith("*") else bundled_names.get(normalised, normalised)
    return type_names


def sort_type_names(names: set[str]) -> list[str]:
    """Return the bundled types among `names` in their fixed order, then the others alphabetically."""
    return [name for name in CELL_TYPES if name in names] + sorted(names.difference(CELL_TYPES))


def add_qupath_synonyms(
    raw_names: Iterable[str], renaming: Mapping[str, str], model_names: Iterable[str] = ()
) -> dict[str, str]:
    """Return `renaming`, extended so that QuPath's default classes mean the bundled types.

    A class stays a separate type if `renaming` or `model_names` has it, or if its bundled type is also among
    `raw_names`.
    """
    names = set(resolve_type_names(list(raw_names), renaming).values())
    reserved_names = {*map(normalise_class_name, [*renaming, *renaming.values()]), *model_names}
    synonyms = {
        name: _QUPATH_SYNONYMS[name]
        for name in sorted(names - reserved_names)
        if name in _QUPATH_SYNONYMS and _QUPATH_SYNONYMS[name] not in names
    }
    return synonyms | dict(renaming)
