"""Traverse GeoJSON features and read QuPath's properties, for annotations and for imported nuclei."""

import ast
import json
import math
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from morphoslide.annotations.regions import sanitise_label
from morphoslide.core.errors import InputError

MAX_NESTING = 100
_MISSING_VALUE_TEXTS = ("nan", "None")  # what pandas writes for a missing value in a column cast to text
_SERIALISED_CLASSIFICATION_PREFIXES = ("{", "['", '["', '[ "')
_GEOJSON_KEYS = {"features", "geometry", "coordinates", "geometries"}


def walk_features(node: Any, depth: int = 0) -> Iterator[dict[str, Any]]:
    """Yield the features in `node` and their child objects, depth first.

    `node` is a FeatureCollection, a list, a feature or a bare geometry. `depth` is its nesting level.
    """
    if depth > MAX_NESTING:
        raise build_nesting_error()
    if isinstance(node, list):
        children = node
    elif not isinstance(node, dict) or not node.keys() & _GEOJSON_KEYS:
        raise InputError("this JSON is not GeoJSON. In QuPath, use File > Export objects as GeoJSON.")
    elif "features" in node:
        children = get_member(node, "features", list)
    else:
        yield node if "geometry" in node else {"geometry": node}
        properties = get_member(node, "properties", dict)
        children = get_member(properties, "childObjects", list)
    for child in children:
        yield from walk_features(child, depth + 1)


def get_member(node: dict[str, Any], name: str, expected_type: type) -> Any:
    """Return `node[name]`, or an empty `expected_type` if it is missing or null."""
    value = node.get(name) or expected_type()
    if not isinstance(value, expected_type):
        json_type = "an object" if expected_type is dict else "an array"
        raise InputError(f"'{name}' is of type {type(value).__name__}, but GeoJSON requires {json_type}.")
    return value


def get_object_kind(feature: dict[str, Any]) -> str:
    """Return QuPath's object type of `feature` in lower case, such as "annotation", "cell" or "tmacore".

    QuPath 0.2 wrote it as `id`, 0.3 as `object_type`, and later versions as `objectType`.
    """
    properties = feature.get("properties")
    if not isinstance(properties, dict):
        properties = {}
    kind = properties.get("objectType") or properties.get("object_type") or feature.get("id")
    return str(kind).lower().removeprefix("path").removesuffix("object").replace("_", "")


def is_missing_core(feature: dict[str, Any]) -> bool:
    """Return whether `feature` is a TMA core that is flagged as missing."""
    if get_object_kind(feature) != "tmacore":
        return False
    is_missing = get_member(feature, "properties", dict).get("isMissing")
    # Table libraries such as GeoPandas convert true to 1.0 or to text.
    return str(is_missing).lower() in ("true", "1", "1.0")


def get_feature_class(feature: dict[str, Any]) -> str:
    """Return the sanitised class name of `feature`, or "" if it is unclassified."""
    classification = get_member(feature, "properties", dict).get("classification")
    return sanitise_label(parse_classification(classification))


def parse_classification(value: Any) -> str:
    """Return the class name in `value`, which table libraries may have serialised as JSON or Python text."""
    text = value.strip() if isinstance(value, str) else ""
    if text in _MISSING_VALUE_TEXTS:
        return ""
    if not text.startswith(_SERIALISED_CLASSIFICATION_PREFIXES):
        return parse_class_name(value)
    for deserialise in (json.loads, ast.literal_eval):
        with (
            suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore", category=SyntaxWarning),  # invalid escape sequences
        ):
            return parse_class_name(deserialise(text))
    raise InputError(
        f"its classification is the text {text!r:.80}, not a class. Export it again from QuPath."
    )


def parse_class_name(value: Any, depth: int = 0) -> str:
    """Return the name in the JSON `value`, with the parts of a derived class joined: "Tumor: Positive".

    A derived class has `names`, or before QuPath 0.4 a `parentClass`. `depth` is the nesting level.
    """
    if depth > MAX_NESTING:
        raise build_nesting_error()
    match value:
        case dict():
            parts = value.get("names") or [value.get("parentClass"), value.get("name")]
            return parse_class_name(parts, depth + 1)
        case list():
            return ": ".join(filter(None, (parse_class_name(part, depth + 1) for part in value)))
        case str() | int():
            return str(value).strip()
        case float():
            return "" if math.isnan(value) else str(value).removesuffix(".0")
        case None:
            return ""
    raise InputError(f"its classification is of type {type(value).__name__}, not a name.")


def build_nesting_error() -> InputError:
    return InputError(f"its objects are nested beyond the limit of {MAX_NESTING} levels.")
