"""Property tests: valid files round-trip, and any other input gives a result or an InputError."""

import json
from contextlib import suppress
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from morphoslide.annotations.points import read_point_annotations
from morphoslide.annotations.reader import read_mask, read_regions
from morphoslide.core.errors import InputError
from morphoslide.core.grid import ScanArea

AREA = ScanArea(0, 0, 1000, 1000, 0.5)
seeded_settings = settings(derandomize=True, database=None, deadline=None, max_examples=25)


class LabelledBox(NamedTuple):
    label: str
    x: float
    y: float
    width: int
    height: int

    @property
    def geometry(self):
        return shapely.box(self.x, self.y, self.x + self.width, self.y + self.height)

    @property
    def vertices(self):
        return shapely.get_coordinates(self.geometry).tolist()


def format_geojson(boxes):
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [box.vertices]},
            "properties": {"objectType": "annotation", "classification": {"name": box.label}},
        }
        for box in boxes
    ]
    return json.dumps({"type": "FeatureCollection", "features": features}).encode()


def format_asap(boxes):
    root = Element("ASAP_Annotations")
    annotations = SubElement(root, "Annotations")
    for box in boxes:
        annotation = SubElement(annotations, "Annotation", Type="Polygon", PartOfGroup=box.label)
        coordinates = SubElement(annotation, "Coordinates")
        for index, (x, y) in enumerate(box.vertices):
            SubElement(coordinates, "Coordinate", Order=str(index), X=str(x), Y=str(y))
    return tostring(root, "utf-8")


def format_layers(boxes, region_type, vertex_tag):
    root = Element("Annotations")
    for box in boxes:
        layer = SubElement(root, "Annotation", Name=box.label)
        region = SubElement(SubElement(layer, "Regions"), "Region", Type=region_type, NegativeROA="0")
        vertices = SubElement(region, "Vertices")
        for x, y in box.vertices:
            SubElement(vertices, vertex_tag, X=str(x), Y=str(y))
    return tostring(root, "utf-8")


def format_imagescope(boxes):
    return format_layers(boxes, "0", "Vertex")


def format_halo(boxes):
    return format_layers(boxes, "Polygon", "V")


def build_elements(tag, attributes, children=None, max_child_count=3):
    """Return a strategy for `tag` elements with any subset of `attributes`, and some `children`."""

    def build_element(attribute_values, child_elements):
        element = Element(tag, attribute_values)
        element.extend(child_elements)
        return element

    child_lists = st.just([]) if children is None else st.lists(children, max_size=max_child_count)
    return st.builds(build_element, st.fixed_dictionaries({}, optional=attributes), child_lists)


def build_objects(**members):
    """Return a strategy for JSON objects with any subset of `members`."""
    return st.fixed_dictionaries({}, optional=members)


FORMATTERS = [format_geojson, format_asap, format_imagescope, format_halo]

valid_labels = st.text("aZé组<&\"'1", min_size=1, max_size=6)
valid_coordinates = st.floats(-1e6, 1e6)
valid_sizes = st.integers(1, 10_000)
valid_boxes = st.lists(
    st.builds(LabelledBox, valid_labels, valid_coordinates, valid_coordinates, valid_sizes, valid_sizes),
    max_size=4,
)

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(10**400) | st.floats() | st.text(max_size=4),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(max_size=3), values, max_size=2),
    max_leaves=4,
)
# Small integers make touching, collinear and self-intersecting rings likely.
coordinates = st.integers(0, 4) | st.floats(-1e8, 1e8)
positions = st.lists(coordinates, min_size=2, max_size=2)
rings = st.lists(st.lists(positions, min_size=2, max_size=6), min_size=1, max_size=3)
geometries = st.one_of(
    st.fixed_dictionaries({"type": st.just(geometry_type), "coordinates": values})
    for geometry_type, values in [
        ("Polygon", rings),
        ("Polygon", rings | json_values),
        ("MultiPolygon", st.lists(rings | json_values, max_size=2)),
        ("Point", positions | json_values),
        ("MultiPoint", st.lists(positions, max_size=2) | json_values),
    ]
)
class_names = st.sampled_from(["a", "b", "Ignore*", "hole", "unfamiliar", "{'name': 'a'}", "['\\d']", "{"])
properties = build_objects(
    objectType=st.sampled_from(["annotation", "detection", "cell", "tmaCore"]),
    classification=class_names | build_objects(name=json_values, names=json_values),
    name=class_names | json_values,
    measurements=build_objects(nucleus_id=json_values, p_a=json_values, p_b=json_values) | json_values,
    metadata=build_objects(morphoslide_class=json_values, morphoslide_classes=json_values),
)
features = st.fixed_dictionaries({"geometry": geometries, "properties": properties})
arbitrary_geojson = st.lists(features, min_size=1, max_size=3).map(lambda value: json.dumps(value).encode())

attribute_texts = st.sampled_from(["", "0", "1", "-1", "1,5", "true", "nan", "1e999", "None", "a"])
xml_coordinates = {"X": coordinates.map(str), "Y": coordinates.map(str)}
xml_vertices = st.builds(
    Element, st.sampled_from(["Coordinate", "Vertex", "V"]), st.fixed_dictionaries(xml_coordinates)
)
asap_annotations = build_elements(
    "Annotation",
    {"Type": st.sampled_from(["Polygon", "Spline", "Dot"]), "PartOfGroup": attribute_texts},
    build_elements("Coordinates", {}, xml_vertices, max_child_count=15),
)
layer_regions = build_elements(
    "Region",
    {"Type": st.sampled_from(["0", "1", "2", "Polygon", "Ellipse", "Pin"]), "NegativeROA": attribute_texts},
    build_elements("Vertices", {}, xml_vertices, max_child_count=15),
)
layers = build_elements(
    "Annotation",
    {"Name": attribute_texts, "LineColor": attribute_texts},
    build_elements("Regions", {}, layer_regions),
)
arbitrary_xml = st.one_of(
    build_elements("ASAP_Annotations", {}, build_elements("Annotations", {}, asap_annotations)),
    build_elements("Annotations", {}, layers),
).map(tostring)


@st.composite
def corrupt_valid_file(draw):
    """Draw a valid file of any format, with a short range replaced by arbitrary bytes."""
    data = draw(st.sampled_from(FORMATTERS))(draw(valid_boxes))
    start = draw(st.integers(0, len(data)))
    end = start + draw(st.integers(0, 8))
    return data[:start] + draw(st.binary(max_size=4)) + data[end:]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("properties") / "annotation"


@pytest.mark.parametrize("format_file", FORMATTERS)
@seeded_settings
@given(boxes=valid_boxes)
def test_regions_round_trip(path, format_file, boxes):
    path.write_bytes(format_file(boxes))
    regions = read_regions(path, AREA)
    assert not regions.skipped
    for shape, box in zip(regions.shapes, boxes, strict=True):
        assert shape.label == box.label
        assert shapely.get_coordinates(shape.geometry).tolist() == box.vertices


@seeded_settings
@given(boxes=valid_boxes, points=st.lists(st.tuples(valid_labels, valid_coordinates, valid_coordinates)))
def test_points_round_trip_alongside_regions(path, boxes, points):
    collection = json.loads(format_geojson(boxes))
    collection["features"] += [
        {"geometry": {"type": "Point", "coordinates": [x, y]}, "properties": {"classification": label}}
        for label, x, y in points
    ]
    path.write_text(json.dumps(collection))
    result = read_point_annotations(path)
    assert list(zip(result.names, *result.points.T, strict=True)) == points
    assert result.has_regions == bool(boxes)
    assert len(read_regions(path, AREA).shapes) == len(boxes)


@pytest.mark.parametrize(
    "contents",
    [arbitrary_geojson, arbitrary_xml, corrupt_valid_file(), st.binary()],
    ids=["geojson", "xml", "corrupted", "bytes"],
)
@seeded_settings
@given(data=st.data())
def test_any_file_gives_valid_result_or_input_error(path, contents, data):
    path.write_bytes(data.draw(contents))
    with suppress(InputError):
        for shape in read_regions(path, AREA).shapes:
            assert shape.label
            assert shape.geometry.geom_type in ("Polygon", "MultiPolygon")
            assert shape.geometry.is_valid
    with suppress(InputError):
        assert read_mask(path, AREA).geometry.geom_type in ("Polygon", "MultiPolygon")
    with suppress(InputError):
        result = read_point_annotations(path)
        assert len(result.points) == len(result.names) == len(result.is_model_output)
        assert np.isfinite(result.points).all()
