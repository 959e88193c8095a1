"""Parse QuPath's GeoJSON into regions, TMA cores and typed points, in one traversal.

Coordinates stay in the file's frame. `reader` and `points` provide views of the result.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import shapely

from morphoslide.annotations.geojson_features import (
    MAX_NESTING,
    build_nesting_error,
    get_feature_class,
    get_member,
    get_object_kind,
    is_missing_core,
    parse_class_name,
    walk_features,
)
from morphoslide.annotations.geometry import GeometryBuilder, repair_polygons, subtract_holes
from morphoslide.annotations.provenance import (
    UNFAMILIAR_CLASS,
    is_predicted_nucleus,
    is_predicted_region,
    is_unfamiliar_guess,
)
from morphoslide.annotations.regions import (
    SKIPPED_AS_HOLE,
    SKIPPED_NOT_AN_AREA,
    AnnotatedRegions,
    Shape,
    is_ignored_class,
)
from morphoslide.core.classes import is_unmeasured_class
from morphoslide.core.errors import InputError

_POINT_TYPES = ("Point", "MultiPoint")
_LINE_TYPES = ("LineString", "MultiLineString")


class AreaObject(NamedTuple):
    """An annotation or a TMA core that has polygons."""

    polygons: list[shapely.Polygon]  # not yet repaired, which readers of the points do not need
    classification: str
    name: str
    is_model_output: bool | None
    is_tma_core: bool


class PointObject(NamedTuple):
    """A classified point, multipoint or detection."""

    coordinates: np.ndarray  # rows of (x, y)
    cell_type: str
    is_model_output: bool


@dataclass(frozen=True)
class GeoJsonContents:
    """The objects of one file, in file order."""

    areas: list[AreaObject] = field(default_factory=list)
    points: list[PointObject] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)  # objects other than regions and typed points

    @property
    def annotations(self) -> list[AreaObject]:
        return [area for area in self.areas if not area.is_tma_core]

    @property
    def has_regions(self) -> bool:
        """Whether any annotation labels tissue. A named box in which nuclei were detected does not."""
        measured = [area for area in self.annotations if not is_unmeasured_class(area.classification)]
        is_classified = any(area.classification for area in measured)
        is_named = any(area.name for area in measured)
        return is_classified or (is_named and not self.points)

    def build_regions(self) -> AnnotatedRegions:
        """Label the annotations by classification, or by name if the file classifies none of them."""
        regions = AnnotatedRegions(skipped=self.skipped.copy())
        for area in self.annotations:
            if is_ignored_class(area.classification):
                regions.record_class(area.classification)
        annotations = _subtract_ignored_areas(self.annotations)
        is_classified = any(area.classification for area, _ in annotations)
        for area, geometry in annotations:
            label = regions.record_class(area.classification if is_classified else area.name)
            if is_unmeasured_class(label):
                regions.skipped[f"of class {label}"] += 1
            else:
                regions.add_region(label, geometry, area.is_model_output)
        return regions

    def build_mask_shapes(self) -> list[Shape]:
        """Return the annotations and TMA cores, classified or not, minus those of class Ignore*."""
        return [
            Shape(area.classification or area.name, geometry)
            for area, geometry in _subtract_ignored_areas(self.areas)
        ]


def parse_geojson(data: bytes) -> GeoJsonContents:
    """Parse a file's `data`. Raises InputError, which gives the position of an invalid object, from 1."""
    contents = GeoJsonContents()
    builder = GeometryBuilder()
    for position, feature in enumerate(walk_features(_decode_json(data)), 1):
        try:
            _add_feature(contents, feature, builder)
        except InputError as error:
            raise InputError(f"object {position}: {error}") from None
    return contents


def _decode_json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except RecursionError:
        raise build_nesting_error() from None
    except ValueError as error:
        raise InputError(f"this is neither XML nor valid UTF-8 JSON ({error}). Export it again.") from None


def _add_feature(contents: GeoJsonContents, feature: dict[str, Any], builder: GeometryBuilder) -> None:
    match get_object_kind(feature):
        case "root":
            pass
        case "tile":
            contents.skipped["detections"] += 1
        case "detection" | "cell":
            contents.skipped["detections"] += 1
            geometry = get_member(feature, "nucleusGeometry", dict) or get_member(feature, "geometry", dict)
            if points := _parse_point_object(feature, geometry):
                contents.points.append(points)
        case "tmacore":
            contents.skipped["TMA cores"] += 1
            if not is_missing_core(feature) and (core := _parse_area(feature, builder, is_tma_core=True)):
                contents.areas.append(core)
        case _:
            _add_annotation(contents, feature, builder)


def _add_annotation(contents: GeoJsonContents, feature: dict[str, Any], builder: GeometryBuilder) -> None:
    if area := _parse_area(feature, builder, is_tma_core=False):
        contents.areas.append(area)
        if is_ignored_class(area.classification):
            contents.skipped[f"of class Ignore*, {SKIPPED_AS_HOLE}"] += 1
        return
    geometry = get_member(feature, "geometry", dict)
    if geometry.get("type") in _POINT_TYPES and (points := _parse_point_object(feature, geometry)):
        contents.points.append(points)
    else:
        contents.skipped[SKIPPED_NOT_AN_AREA] += 1


def _parse_point_object(feature: dict[str, Any], geometry: dict[str, Any]) -> PointObject | None:
    """Return the points of `geometry` with the class of `feature`, or None if it lacks either."""
    cell_type = get_feature_class(feature)
    if not cell_type or is_unmeasured_class(cell_type):
        return None
    coordinates = _parse_points(geometry)
    if not len(coordinates):
        return None
    is_model_output = is_predicted_nucleus(get_member(feature, "properties", dict), cell_type)
    return PointObject(coordinates, cell_type, is_model_output)


def _parse_points(geometry: dict[str, Any]) -> np.ndarray:
    """Return the points of `geometry` as rows of (x, y), or the centre of its first shell's bounding box."""
    # The file's vertex limit bounds the cost of operations on regions, so points do not count towards it.
    builder = GeometryBuilder()
    match geometry:
        case {"type": "Point", "coordinates": list(point)} if point:
            return builder.build_points([point])
        case {"type": "MultiPoint", "coordinates": list(points)}:
            return builder.build_points(points)
        case {"type": "Polygon", "coordinates": [list(shell), *_]} if shell:
            vertices = builder.build_points(shell)
        case {"type": "MultiPolygon", "coordinates": [[list(shell), *_], *_]} if shell:
            vertices = builder.build_points(shell)
        case _:
            return np.empty((0, 2))
    return np.array([(vertices.min(axis=0) + vertices.max(axis=0)) / 2])


def _parse_area(feature: dict[str, Any], builder: GeometryBuilder, *, is_tma_core: bool) -> AreaObject | None:
    """Return `feature` as an area, or None if it has no polygons."""
    properties = get_member(feature, "properties", dict)
    polygons = list(_parse_polygons(get_member(feature, "geometry", dict), builder))
    if not polygons:
        return None
    classification = get_feature_class(feature)
    if is_unfamiliar_guess(properties) and not is_ignored_class(classification):
        classification = UNFAMILIAR_CLASS
    name = parse_class_name(properties.get("name"))
    is_model_output = is_predicted_region(properties, classification)
    return AreaObject(polygons, classification, name, is_model_output, is_tma_core)


def _parse_polygons(geometry: Any, builder: GeometryBuilder, depth: int = 0) -> Iterator[shapely.Polygon]:
    if depth > MAX_NESTING:
        raise build_nesting_error()
    match geometry:
        case {"type": "Polygon", "coordinates": list(rings)}:
            yield builder.build_polygon(rings)
        case {"type": "MultiPolygon", "coordinates": list(parts)} if all(
            isinstance(part, list) for part in parts
        ):
            yield from map(builder.build_polygon, parts)
        case {"type": "GeometryCollection", "geometries": list(members)}:
            for member in members:
                yield from _parse_polygons(member, builder, depth + 1)
        case {"type": geometry_type} if geometry_type in _POINT_TYPES + _LINE_TYPES:
            pass
        case _ if geometry:
            raise InputError("its geometry lacks a GeoJSON type, or the coordinates that its type requires.")


def _subtract_ignored_areas(areas: Sequence[AreaObject]) -> list[tuple[AreaObject, shapely.Geometry]]:
    """Pair each of `areas` that is not of class Ignore* with its valid geometry, minus those that are."""
    holes = [repair_polygons(area.polygons) for area in areas if is_ignored_class(area.classification)]
    included = [area for area in areas if not is_ignored_class(area.classification)]
    geometries = subtract_holes([repair_polygons(area.polygons) for area in included], holes)
    return list(zip(included, geometries, strict=True))
