import json
import math

import pytest
import shapely

from morphoslide.annotations import geometry, reader
from morphoslide.annotations.points import read_point_annotations
from morphoslide.annotations.reader import read_mask, read_regions
from morphoslide.annotations.regions import SKIPPED_NOT_AN_AREA
from morphoslide.core.errors import InputError
from morphoslide.core.grid import ScanArea

AREA = ScanArea(0, 0, 1000, 1000, 0.5)
OFFSET_AREA = ScanArea(5000, 7000, 1000, 1000, 0.5)


def build_square(start, end):
    return [[start, start], [end, start], [end, end], [start, end]]


def build_feature(*rings, kind="Polygon", **properties):
    return {
        "type": "Feature",
        "geometry": {"type": kind, "coordinates": list(rings)},
        "properties": properties,
    }


def format_asap(*annotations):
    body = "".join(
        f'<Annotation Name="a" Type="{kind}" PartOfGroup="{group}"><Coordinates>'
        + "".join(
            sorted(f'<Coordinate X="{x}" Y="{y}" Order="{index}"/>' for index, (x, y) in enumerate(points))
        )
        + "</Coordinates></Annotation>"
        for kind, group, points in annotations
    )
    return f"<ASAP_Annotations><Annotations>{body}</Annotations></ASAP_Annotations>"


def format_region(points, attributes=""):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in points)
    return f"<Region {attributes}><Vertices>{vertices}</Vertices></Region>"


def format_layer(attributes, *regions, inner_xml=""):
    return f"<Annotation {attributes}>{inner_xml}<Regions>{''.join(regions)}</Regions></Annotation>"


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, encoding="utf-8"):
        path = tmp_path / "annotation"
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding)
        return path

    return write_content


def list_areas(annotated):
    assert all(shape.geometry.is_valid for shape in annotated.shapes)
    return [(shape.label, shape.geometry.area) for shape in annotated.shapes]


@pytest.mark.parametrize(
    "wrap_feature", [lambda item: item, lambda item: [item], lambda item: {"features": [item]}]
)
@pytest.mark.parametrize(
    "classification",
    [
        "Tumor: High",
        {"name": "Tumor: High"},
        {"names": ["Tumor", "High"]},
        ["Tumor", "High"],
        {"parentClass": {"name": "Tumor", "colorRGB": -1}, "name": "High"},
        {"parentClass": {"parentClass": {}, "name": "Tumor"}, "name": "High"},
        "{'name': 'Tumor: High', 'color': [200, 0, 0]}",
        '{ "name": null, "names": [ "Tumor", "High" ] }',
        "['Tumor', 'High']",
    ],
)
def test_read_regions_accepts_every_geojson_container_and_classification(
    write_file, wrap_feature, classification
):
    annotated = read_regions(
        write_file(
            wrap_feature(
                build_feature(build_square(0, 10), build_square(2, 4), classification=classification)
            )
        ),
        AREA,
    )
    assert list_areas(annotated) == [("Tumor: High", 96)]


def test_read_regions_counts_skipped_objects_by_reason(write_file):
    ring = build_square(0, 10)
    objects = [
        build_feature(ring, classification="Tumor"),
        build_feature(ring, name="look here"),
        build_feature(ring, classification="Region*"),
        build_feature(3, 4, kind="Point"),
        build_feature(3, 4, kind="Point", classification="lymphocyte"),  # trains cell types, so not counted
        build_feature(*ring, kind="LineString", classification="Tumor"),
        build_feature([[0, 0], [5, 5], [9, 9]], classification="Tumor"),
        build_feature(ring, classification="Tumor", objectType="cell"),
        build_feature(ring, classification="Tumor", object_type="detection"),
        build_feature(ring, classification="Tumor") | {"id": "PathTileObject"},
    ]
    annotated = read_regions(write_file(objects), AREA)
    assert list_areas(annotated) == [("Tumor", 100)]
    assert annotated.skipped == {
        "without a class": 1,
        "of class Region*": 1,
        "points or lines": 2,
        "without area": 1,
        "detections": 3,
    }


@pytest.mark.parametrize("missing", [None, math.nan, "nan", "None", {}, "{}"])
def test_missing_classification_values_are_unclassified(write_file, missing):
    objects = [build_feature(build_square(0, 2), classification=name) for name in ("[a]", missing)]
    annotated = read_regions(write_file(objects), AREA)
    assert list_areas(annotated) == [("[a]", 4)]
    assert annotated.skipped == {"without a class": 1}


@pytest.mark.parametrize("kind", [{"objectType": "tmaCore"}, {"object_type": "tma_core"}])
def test_read_mask_includes_tma_cores_unless_missing(write_file, kind):
    objects = [
        build_feature(build_square(0, 10), name="A-1", isMissing=False, **kind),
        build_feature(build_square(20, 30), name="A-2", isMissing=True, **kind),
        build_feature(build_square(40, 42), name="A-3") | {"id": "TMACoreObject"},
        build_feature(build_square(1, 4), classification="Ignore*"),
        build_feature(build_square(5, 8), classification="Tumor"),
    ]
    assert read_mask(write_file(objects), AREA).geometry.area == 100 + 4 - 9
    annotated = read_regions(write_file(objects), AREA)
    assert list_areas(annotated) == [("Tumor", 9)]
    assert annotated.skipped["TMA cores"] == 3


def test_read_regions_uses_names_if_nothing_is_classified(write_file):
    assert list_areas(
        read_regions(
            write_file([build_feature(build_square(0, 2), name="UT"), build_feature(build_square(0, 3))]),
            AREA,
        )
    ) == [("UT", 4)]


def test_ignored_class_is_subtracted_except_from_islands(write_file):
    objects = [
        build_feature(build_square(0, 10), classification="Tumor"),
        build_feature(build_square(2, 8), classification="Ignore*"),
        build_feature(build_square(4, 6), classification="Stroma"),
    ]
    assert list_areas(read_regions(write_file(objects), AREA)) == [("Tumor", 64), ("Stroma", 4)]
    assert read_mask(write_file(objects), AREA).geometry.area == 68


@pytest.mark.parametrize(
    ("polygons", "area"),
    [
        ([[[[0, 0], [10, 10], [10, 0], [0, 10]]]], 50),  # a figure of eight
        (
            [[[*build_square(0, 10), [0, 0], [2, 2], [8, 2], [8, 8], [2, 8], [2, 2]]]],
            100,
        ),  # a second loop inside the first
        ([[build_square(0, 10)], [build_square(5, 15)]], 175),
        ([[build_square(0, 10), build_square(5, 15)]], 75),
    ],
)
def test_self_intersecting_polygons_keep_enclosed_area(write_file, polygons, area):
    annotated = read_regions(
        write_file(build_feature(*polygons, kind="MultiPolygon", classification="a")), AREA
    )
    assert list_areas(annotated) == [("a", pytest.approx(area))]


def test_only_geojson_is_relative_to_scan_bounds(write_file):
    item = build_feature(build_square(0, 10), classification="a")
    assert read_regions(write_file(item), OFFSET_AREA).shapes[0].geometry.bounds == (5000, 7000, 5010, 7010)
    assert read_mask(write_file(item["geometry"]), OFFSET_AREA).geometry.equals(
        shapely.box(5000, 7000, 5010, 7010)
    )
    assert (
        read_regions(write_file(format_asap(("Polygon", "a", build_square(0, 10)))), OFFSET_AREA)
        .shapes[0]
        .geometry.bounds[0]
        == 0
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_regions_parses_asap(write_file, encoding):
    text = format_asap(
        ("Polygon", "Tumör", build_square("0,5", "10,5")),
        ("Rectangle", "b", build_square(0, 2)),
        ("Polygon", "None", build_square(0, 2)),
        ("PointSet", "b", build_square(0, 2)),
    )
    annotated = read_regions(write_file(text, encoding), AREA)
    assert list_areas(annotated) == [("Tumör", 100), ("b", 4)]
    assert annotated.skipped == {"without a class": 1, "points or lines": 1}


def test_read_regions_parses_imagescope(write_file):
    layers = [
        format_layer(
            'Name="Tumor"',
            format_region(build_square(0, 10), 'Text="note"'),
            format_region(build_square(2, 4), 'NegativeROA="1"'),
        ),
        format_layer(
            "",
            format_region(build_square(0, 5)),
            inner_xml='<Attributes><Attribute Name="CaP" Value=""/></Attributes>',
        ),
        format_layer(
            'LineColor="255"',
            format_region([[0, 0], [20, 10]], 'Type="2"'),
            format_region([[0, 0], [9, 9]], 'Type="4"'),
        ),
        format_layer("", format_region([[3, 3], [0, 0]], 'Type="1" Text="Stroma"')),
        format_layer('Type="3" Name="Markup"', format_region(build_square(0, 10))),
    ]
    annotated = read_regions(write_file(f"<Annotations>{''.join(layers)}</Annotations>"), AREA)
    ellipse = pytest.approx(50 * math.pi, rel=1e-3)
    assert list_areas(annotated) == [("Tumor", 96), ("CaP", 25), ("red layer", ellipse), ("Stroma", 9)]
    assert annotated.skipped.total() == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ('{"features": [', "valid UTF-8 JSON"),
        (
            build_feature(build_square(0, 1), classification="{'name': 'a', 'color': array([1])}"),
            "is the text",
        ),
        (build_feature(build_square(0, 1), classification="{'a', 'b'}"), "is the text"),
        ({"slides": 3}, "not GeoJSON"),
        (
            [build_feature(build_square(0, 1)), build_feature(build_square(0, math.nan))],
            "object 2: .* finite",
        ),
        (build_feature([[0, 0], [1], [2, 3]]), "not pairs of numbers"),
        (build_feature(*build_square(0, 1)), "not pairs"),
        ({"geometry": {"type": "Polygon"}}, "coordinates"),
        ("[" * 101 + "[]" + "]" * 101, "nested"),
        ("[" * 100_000, "nested"),
        ("<Annotations><Annotation>", "not valid XML"),
        ("<svg/>", "neither ASAP's nor ImageScope's"),
        ('<!DOCTYPE a [<!ENTITY name "text">]><Annotations>&name;</Annotations>', "entities"),
        (format_asap(("Polygon", "a", build_square(0, "ten"))), "annotation 'a': .* not pairs of numbers"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_read_regions_error_names_file_and_cause(write_file, content, message):
    with pytest.raises(InputError, match=f"annotation: .*{message}"):
        read_regions(write_file(content), AREA)


def test_read_regions_enforces_vertex_and_size_limits(write_file, monkeypatch):
    path = write_file([build_feature(build_square(0, 1))] * 3)
    monkeypatch.setattr(geometry, "MAX_VERTEX_COUNT", 11)
    with pytest.raises(InputError, match="limit of 11 vertices"):
        read_regions(path, AREA)
    with path.open("ab") as stream:
        stream.truncate(reader.MAX_MEGABYTES * 10**6 + 1)
    with pytest.raises(InputError, match="without detections"):
        read_regions(path, AREA)


def test_read_mask_rejects_empty_xml_and_missing_files(write_file, tmp_path):
    with pytest.raises(InputError, match="no annotation"):
        read_mask(write_file([]), AREA)
    with pytest.raises(InputError, match="must be GeoJSON"):
        read_mask(write_file(format_asap()), AREA)
    with pytest.raises(InputError, match="No such file"):
        read_mask(tmp_path / "absent.geojson", AREA)


def test_read_regions_parses_halo_shapes_and_holes(write_file):
    def build_halo_region(kind, points, is_negative=0):
        attributes = f'Type="{kind}" HasEndcaps="0" NegativeROA="{is_negative}"'
        return format_region(points, attributes).replace("<Vertex ", "<V ")

    tumour = format_layer(
        'Name="Tumour"',
        build_halo_region("Polygon", build_square(0, 100)),
        build_halo_region("Rectangle", [(30, 30), (10, 10)], 1),
        build_halo_region("Ellipse", [(50, 50), (90, 70)], 1),
        build_halo_region("Pin", [(5, 5)]),
        build_halo_region("Polygon", build_square(200, 300)).replace('HasEndcaps="0"', 'HasEndcaps="1"'),
        build_halo_region("Ruler", [(0, 0), (9, 0), (9, 9)]),
    )
    stroma = format_layer('Name="Stroma"', build_halo_region("Rectangle", [(0, 0), (40, 40)]))
    annotated = read_regions(write_file(f"<Annotations>{tumour}{stroma}</Annotations>"), OFFSET_AREA)
    assert dict(list_areas(annotated)) == pytest.approx(
        {"Tumour": 9600 - 200 * math.pi, "Stroma": 1600}, rel=1e-4
    )
    assert annotated.skipped[SKIPPED_NOT_AN_AREA] == 3
    assert ".annotations" in reader.ANNOTATION_SUFFIXES


@pytest.mark.parametrize("holes_are_one_object", [False, True])
def test_subtracting_holes_handles_a_linear_number_of_vertices(write_file, monkeypatch, holes_are_one_object):
    region_count = 200
    regions = [
        build_feature(build_square(20 * index, 20 * index + 10), classification="a")
        for index in range(region_count)
    ]
    rings = [build_square(20 * index + 2, 20 * index + 4) for index in range(region_count)]
    holes = [build_feature(ring, classification="Ignore*") for ring in rings]
    if holes_are_one_object:
        holes = [build_feature(*([ring] for ring in rings), kind="MultiPolygon", classification="Ignore*")]
    vertex_counts = []

    def count_vertices(function):
        def record_call(geometries):
            vertex_counts.append(shapely.get_num_coordinates(geometries).sum())
            return function(geometries)

        return record_call

    for name in ("STRtree", "union_all"):
        monkeypatch.setattr(shapely, name, count_vertices(getattr(shapely, name)))
    assert list_areas(read_regions(write_file(regions + holes), AREA)) == [("a", 96)] * region_count
    assert sum(vertex_counts) <= 20 * region_count


def test_every_reader_reports_invalid_point(write_file):
    region = build_feature(build_square(0, 10), classification="Tumor")
    point = build_feature(1, "two", kind="Point", classification="lymphocyte")
    path = write_file([region, point])
    with pytest.raises(InputError, match=r"object 2: .*not pairs of numbers"):
        read_point_annotations(path)
    for read_file in (read_regions, read_mask):
        with pytest.raises(InputError, match=r"object 2: .*not pairs of numbers"):
            read_file(path, AREA)


def test_detections_do_not_count_towards_vertex_limit(write_file, monkeypatch):
    detection = build_feature(build_square(0, 2), classification="lymphocyte", objectType="detection")
    path = write_file([detection] * 3 + [build_feature(build_square(0, 10), classification="Tumor")])
    monkeypatch.setattr(geometry, "MAX_VERTEX_COUNT", 5)
    assert list_areas(read_regions(path, AREA)) == [("Tumor", 100)]
    assert read_point_annotations(path).points.tolist() == [[1, 1]] * 3


def test_parts_that_collapse_to_lines_are_dropped(write_file):
    region = [[1e-160, -1e-200], [2, 1], [2, 1e-300], [1e-300, 0.1627154674861232]]
    hole = [[-9.9e8, 1e-9], [9.9e8, 0.4079563635541632], [2, -1e-200], [5e-324, 5e-324], [5e-324, 1]]
    path = write_file(
        [build_feature(region, classification="a"), build_feature(hole, classification="Ignore*")]
    )
    [shape] = read_regions(path, AREA).shapes
    assert shape.geometry.geom_type == "MultiPolygon"
    assert read_mask(path, AREA).geometry.area == pytest.approx(shape.geometry.area)


@pytest.mark.parametrize("operation", ["make_valid", "union_all"])
def test_failed_geometry_operation_is_input_error(write_file, monkeypatch, operation):
    def raise_topology_error(*arguments, **options):
        raise shapely.errors.GEOSException("TopologyException")

    monkeypatch.setattr(shapely, operation, raise_topology_error)
    figure_of_eight = build_feature([[0, 0], [10, 10], [10, 0], [0, 10]])
    with pytest.raises(InputError, match=r"annotation: an outline .*TopologyException"):
        read_mask(write_file(figure_of_eight), AREA)


def test_probability_out_of_range_is_ignored(write_file):
    measurements = {"nucleus_id": 1, "p_a": 0.5, "p_b": 10**400}
    path = write_file(build_feature(1, 2, kind="Point", classification="a", measurements=measurements))
    assert read_point_annotations(path).is_model_output.tolist() == [True]
