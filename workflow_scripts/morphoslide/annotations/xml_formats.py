"""Parse the annotation XML of ASAP, Aperio ImageScope and HALO. All use OpenSlide's level-0 pixels."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element, ParseError

import numpy as np
import shapely
from defusedxml import DefusedXmlException, ElementTree

from morphoslide.annotations.geometry import GeometryBuilder, repair_polygons, subtract_holes
from morphoslide.annotations.regions import SKIPPED_AS_HOLE, SKIPPED_NOT_AN_AREA, AnnotatedRegions
from morphoslide.core.errors import InputError

_ASAP_AREA_TYPES = ("polygon", "rectangle", "spline")
# ImageScope numbers its region types and HALO names them. The others are arrows, rulers, pins and counters.
_POLYGON_TYPES = ("0", "polygon")
_RECTANGLE_TYPES = ("1", "rectangle")
_ELLIPSE_TYPES = ("2", "ellipse")
_RESULT_LAYER_TYPE = "3"
_ELLIPSE_VERTEX_COUNT = 256
_COLOUR_NAMES = {
    "00FF00": "green",
    "FFFF00": "yellow",
    "FF0000": "red",
    "00FFFF": "cyan",
    "FF00FF": "magenta",
    "0000FF": "blue",
}


def parse_xml_regions(data: bytes) -> AnnotatedRegions:
    """Parse a file's `data` in the format that its root element identifies. Raises InputError."""
    try:
        root = ElementTree.fromstring(data)
    except DefusedXmlException:
        raise InputError("it declares XML entities, which are not allowed. Export it again.") from None
    except (ParseError, LookupError, ValueError) as error:
        raise InputError(f"this is not valid XML ({error}). Export it again.") from None
    parsers = {"ASAP_Annotations": _parse_asap, "Annotations": _parse_layers}
    if root.tag not in parsers:
        raise InputError(
            f"its root is <{root.tag}>, so this XML is neither ASAP's nor ImageScope's nor HALO's."
        )
    return parsers[root.tag](root)


def _parse_asap(root: Element) -> AnnotatedRegions:
    regions = AnnotatedRegions()
    builder = GeometryBuilder()
    for annotation in root.iterfind("Annotations/Annotation"):
        if annotation.get("Type", "polygon").strip().lower() not in _ASAP_AREA_TYPES:
            regions.skipped[SKIPPED_NOT_AN_AREA] += 1
            continue
        vertices = annotation.findall("Coordinates/Coordinate")
        vertices.sort(key=lambda vertex: _parse_integer(vertex, "Order"))
        points = _parse_vertices(vertices, builder, f"annotation '{annotation.get('Name', '')}'")
        group = annotation.get("PartOfGroup", "").strip()
        regions.add_region("" if group == "None" else group, _build_valid_polygon(points))
    return regions


def _parse_layers(root: Element) -> AnnotatedRegions:
    """Parse the layers of ImageScope or HALO. A negative region is a hole in the same layer only."""
    regions = AnnotatedRegions()
    builder = GeometryBuilder()
    for layer in root.iterfind("Annotation"):
        labels = []
        geometries = []
        holes = []
        for region in layer.iterfind("Regions/Region"):
            if layer.get("Type") == _RESULT_LAYER_TYPE:
                regions.skipped["analysis results"] += 1
            elif _get_region_type(region) not in _POLYGON_TYPES + _RECTANGLE_TYPES + _ELLIPSE_TYPES:
                regions.skipped[SKIPPED_NOT_AN_AREA] += 1
            elif _parse_flag(region, "NegativeROA"):
                holes.append(_parse_region_geometry(region, builder))
                regions.skipped[f"negative regions, {SKIPPED_AS_HOLE}"] += 1
            else:
                labels.append(_resolve_region_label(layer, region))
                geometries.append(_parse_region_geometry(region, builder))
        for label, geometry in zip(labels, subtract_holes(geometries, holes), strict=True):
            regions.add_region(label, geometry)
    return regions


def _get_region_type(region: Element) -> str:
    region_type = region.get("Type", "polygon").strip().lower()
    # HALO writes an open stroke as a polygon with end caps.
    return "line" if region_type == "polygon" and _parse_flag(region, "HasEndcaps") else region_type


def _parse_region_geometry(region: Element, builder: GeometryBuilder) -> shapely.Geometry:
    vertices = region.findall("Vertices/Vertex") or region.findall("Vertices/V")
    points = _parse_vertices(vertices, builder, f"region {region.get('Id', '')}".strip())
    region_type = _get_region_type(region)
    if region_type in _ELLIPSE_TYPES and 2 <= len(points) <= 4:
        # The vertices are corners of the bounding box.
        angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTEX_COUNT, endpoint=False)
        radii = np.ptp(points, axis=0) / 2
        points = points.min(axis=0) + radii * (1 + np.column_stack([np.cos(angles), np.sin(angles)]))
    elif region_type in _RECTANGLE_TYPES and len(points) == 2:
        points = shapely.get_coordinates(shapely.box(*points.ravel()))
    return _build_valid_polygon(points)


def _resolve_region_label(layer: Element, region: Element) -> str:
    """Return the first that is set of: the layer's name and attributes, the region's text and attributes.

    Without any, the label names the layer's line colour, by which the annotator distinguished it.
    """
    candidates = [layer.get("Name", "")]
    for attribute in layer.iterfind("Attributes/Attribute"):
        name = attribute.get("Name", "")
        candidates += [attribute.get("Value", ""), "" if name == "Description" else name]
    candidates.append(region.get("Text", ""))
    candidates += [attribute.get("Value", "") for attribute in region.iterfind("Attributes/Attribute")]
    colour = (_parse_integer(layer, "LineColor") & 0xFFFFFF).to_bytes(3, "little").hex().upper()
    default_label = f"{_COLOUR_NAMES.get(colour, colour)} layer"
    return next((candidate.strip() for candidate in candidates if candidate.strip()), default_label)


def _parse_vertices(vertices: Iterable[Element], builder: GeometryBuilder, description: str) -> np.ndarray:
    """Return `vertices` as rows of (x, y). `description` identifies their region in errors."""
    # These programs write numbers in the computer's locale, so some files have decimal commas.
    pairs = [[vertex.get(axis, "").replace(",", ".") for axis in "XY"] for vertex in vertices]
    try:
        return builder.build_points(pairs)
    except InputError as error:
        raise InputError(f"{description}: {error}") from None


def _build_valid_polygon(points: np.ndarray) -> shapely.Geometry:
    return repair_polygons([shapely.Polygon(points)] if len(points) >= 3 else [])


def _parse_flag(element: Element, attribute: str) -> bool:
    text = element.get(attribute, "").strip().lower()
    return text == "true" if text in ("true", "false") else bool(_parse_integer(element, attribute))


def _parse_integer(element: Element, attribute: str) -> int:
    text = element.get(attribute) or "0"
    try:
        return int(text)
    except ValueError:
        raise InputError(f"{attribute} of a <{element.tag}> is '{text}', not an integer.") from None
