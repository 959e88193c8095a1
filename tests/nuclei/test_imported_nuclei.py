import gzip
import json
import math
from dataclasses import replace

import cv2
import numpy as np
import pytest
import shapely
import tifffile
from PIL import Image

from morphoslide.annotations.geometry import translate_geometry
from morphoslide.core.errors import InputError, SlideError
from morphoslide.core.grid import Box, ScanArea, View
from morphoslide.nuclei.imported import polygons
from morphoslide.nuclei.imported.reader import (
    check_placement,
    read_imported_nuclei,
    restrict_to_searched_area,
)
from morphoslide.nuclei.objects import find_objects
from morphoslide.nuclei.protocol import ImportedSegmenter
from morphoslide.nuclei.scores import score_labels
from morphoslide.slides.reader import Slide, open_array, open_slide
from morphoslide.slides.tissue_map import Material, TissueMap
from morphoslide.synthetic.render import render_field
from slide_files import write_leica

AREA = ScanArea(0, 0, 400, 400, 0.25)
OFFSET_AREA = replace(AREA, x=1000, y=3000)
RGB, TRUTH = render_field("tumour", size_um=100, mpp=0.25)
SQUARE = shapely.box(20, 40, 50, 60)


def build_feature(geometry, kind="detection", **members):
    shape = shapely.geometry.mapping(geometry)
    return {"type": "Feature", "geometry": shape, "properties": {"objectType": kind}, **members}


def build_hovernet_output(labels, mag, shift=(0, 0)):
    """Return the JSON content that HoVer-Net writes for `labels`, with contours translated by `shift`."""
    nuclei = {}
    for label in np.unique(labels)[1:].tolist():
        mask = (labels == label).astype(np.uint8)
        contours, _ = cv2.findContours(mask, cv2.RETR_TREE, cv2.CHAIN_APPROX_SIMPLE)
        nuclei[label] = {"contour": (contours[0][:, 0] + shift).tolist()}
    return {"nuc": nuclei, "mag": mag}


def import_labels(path, area=AREA, downsample=1.0, box=None, objective=None):
    view = View(area, downsample)
    segmenter = read_imported_nuclei(path, Slide(area, [], objective=objective), view)
    return segmenter.rasterise_box(box or view.box)


@pytest.fixture
def write_json(tmp_path):
    def write_content(content):
        path = tmp_path / "nuclei.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return write_content


@pytest.mark.parametrize("downsample", [1.0, 2.0, 1.7, 0.8])
def test_rasterised_polygons_match_shapely(write_json, downsample):
    ring = shapely.Point(100.3, 80.1).buffer(21).difference(shapely.Point(104.2, 80.6).buffer(9))
    shape = shapely.union(ring, shapely.Point(130.2, 80.3).buffer(5))
    labels = import_labels(write_json([build_feature(shape)]), downsample=downsample)
    y, x = (np.indices(labels.shape) + 0.5) * downsample
    assert np.array_equal(labels, shapely.contains_xy(shape, x, y))


@pytest.mark.parametrize(
    "content",
    [
        build_feature(SQUARE),
        shapely.geometry.mapping(SQUARE),
        [build_feature(SQUARE, "annotation")],
        [
            build_feature(SQUARE.buffer(15), "cell", nucleusGeometry=shapely.geometry.mapping(SQUARE)),
            build_feature(shapely.box(200, 200, 240, 240), "cell"),
        ],
        {
            "features": [
                build_feature(shapely.box(0, 0, 99, 99), "annotation"),
                build_feature(SQUARE),
                build_feature(shapely.Point(9, 9)),
            ]
        },
        [
            build_feature(
                shapely.box(0, 0, 99, 99),
                properties={"objectType": "annotation", "childObjects": [build_feature(SQUARE)]},
            )
        ],
    ],
)
def test_each_geojson_layout_gives_only_the_nucleus(write_json, content):
    assert find_objects(import_labels(write_json(content))).boxes.tolist() == [[20, 40, 50, 60]]


def test_wide_region_among_nuclei_is_removed(write_json):
    content = [build_feature(shape, "annotation") for shape in (SQUARE, SQUARE, shapely.box(0, 0, 400, 400))]
    assert np.count_nonzero(import_labels(write_json(content))) == SQUARE.area


def test_gzipped_geojson_is_read(tmp_path):
    (path := tmp_path / "n.geojson.gz").write_bytes(
        gzip.compress(json.dumps([build_feature(SQUARE)]).encode())
    )
    assert np.count_nonzero(import_labels(path)) == SQUARE.area


def test_coordinates_are_relative_to_scan_bounds(write_json):
    assert find_objects(import_labels(write_json([build_feature(SQUARE)]), OFFSET_AREA)).boxes.tolist() == [
        [20, 40, 50, 60]
    ]
    assert (
        score_labels(
            TRUTH, import_labels(write_json(build_hovernet_output(TRUTH, 40, (1000, 3000))), OFFSET_AREA)
        )["aji"]
        > 0.98
    )
    uncropped = shapely.geometry.mapping(shapely.box(1020, 3040, 1050, 3060))
    assert find_objects(import_labels(write_json([uncropped]), OFFSET_AREA)).boxes.tolist() == [
        [20, 40, 50, 60]
    ]


@pytest.mark.parametrize("crops", [True, False])
def test_coordinate_frame_is_inferred_from_real_nuclei(tmp_path, write_json, crops):
    rgb, truth = render_field("tumour", size_um=200)
    rgb = np.pad(rgb, [(60, 60), (60, 60), (0, 0)], "edge")
    truth = np.pad(truth, 60)
    slide = open_slide(write_leica(tmp_path / "a.scn", rgb, (30, 50)), None)
    view = View(slide.area, 1.0)
    nuclei = build_hovernet_output(truth, None, (0.5, 0.5) if crops else (30.5, 50.5))["nuc"].values()
    outlines = [
        build_feature(shapely.Polygon(nucleus["contour"]).buffer(0.5))
        for nucleus in nuclei
        if len(nucleus["contour"]) > 3
    ]

    def compute_aji(features, **setting):
        segmenter = read_imported_nuclei(write_json(features), slide, view, **setting)
        return score_labels(truth, segmenter.rasterise_box(view.box))["aji"]

    assert compute_aji(outlines) == compute_aji(outlines, qupath_crops=crops) > 0.9
    assert compute_aji(outlines, qupath_crops=not crops) < 0.4
    with pytest.raises(InputError, match="Set `qupath_crops") as raised:
        compute_aji(outlines[100:103])
    assert not isinstance(raised.value, SlideError)  # a SlideError would only exclude the slide


@pytest.mark.parametrize(("mag", "objective", "left"), [(20, 20.0, 100), (40, 20.0, 50), (20, 40.0, 200)])
@pytest.mark.parametrize("mpp", [0.2425, 0.35])
def test_hovernet_magnification_is_relative_to_objective(write_json, mag, objective, left, mpp):
    content = {"mag": mag, "nuc": {"1": {"contour": [[100, 100], [129, 100], [129, 129], [100, 129]]}}}
    labels = import_labels(write_json(content), replace(AREA, mpp=mpp), objective=objective)
    assert find_objects(labels).boxes.tolist() == [[left, left, left * 1.3, left * 1.3]]


@pytest.mark.parametrize(
    ("mag", "mpp", "downsample"), [(40, 0.25, 2), (None, 0.25, 2), (40, 0.5, 1), (20, 0.25, 2)]
)
def test_hovernet_nuclei_keep_position_and_area(write_json, mag, mpp, downsample):
    source_labels = render_field("tumour", size_um=100, mpp=10 / (mag or 40))[1]
    area = ScanArea(0, 0, round(100 / mpp), round(100 / mpp), mpp)
    labels = import_labels(write_json(build_hovernet_output(source_labels, mag)), area, downsample)
    assert score_labels(render_field("tumour", size_um=100)[1], labels)["aji"] > 0.88
    assert np.mean(labels > 0) == pytest.approx(np.mean(source_labels > 0), rel=0.015)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not valid JSON"),
        (json.dumps([build_feature(SQUARE)] * 2)[:-1], "cut short"),
        (json.dumps(build_feature(SQUARE)) * 2, "not valid JSON"),
        ("[" * 100_000, "nested"),
        ({"cells": [1]}, "no outlines"),
        ([], "no outlines"),
        ([build_feature(SQUARE, "cell")], "no nucleusGeometry"),
        ([build_feature(shapely.box(0, 0, 300, 300))], "no nucleus"),
        ([build_feature(shapely.box(0, 0, 0.03, 0.03))], "no nucleus"),
        (
            [build_feature(SQUARE), build_feature(shapely.box(500, 0, 530, 30))],
            "50% of its nuclei lie outside",
        ),
        ([{"geometry": {"type": "Polygon", "coordinates": [[["a", 1]]]}}], "object 1: its coordinates"),
        ({"nuc": {"1": {}}}, "no contour"),
        (build_hovernet_output(TRUTH[:60, :60], "high"), "not a number"),
        (json.dumps([build_feature(SQUARE)]).replace("50.0", "NaN"), "finite"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_json_is_rejected(write_json, content, message):
    with pytest.raises(SlideError, match=message):
        import_labels(write_json(content))


def test_ambiguous_magnification_is_rejected(write_json):
    with pytest.raises(SlideError, match="no certain magnification"):
        import_labels(write_json(build_hovernet_output(TRUTH, 40)), replace(AREA, mpp=0.35))


@pytest.mark.parametrize("chunk", range(1, 12))
def test_non_finite_measurements_are_accepted(write_json, monkeypatch, chunk):
    monkeypatch.setattr(polygons, "_CHUNK_SIZE", chunk)
    measured = {"measurements": {"Nucleus: I-NaN": math.nan, "b": -math.inf, "c": math.inf, "d": -1}}
    content = {"features": [build_feature(SQUARE, properties=measured)]}
    assert np.count_nonzero(import_labels(write_json(content))) == SQUARE.area


def test_size_limit_applies_per_object(write_json, monkeypatch):
    monkeypatch.setattr(polygons, "MAX_OBJECT_MEGABYTES", 0.05)
    nuclei = [build_feature(SQUARE)] * 500
    assert np.count_nonzero(import_labels(write_json(nuclei))) == SQUARE.area
    with pytest.raises(SlideError, match="passes the limit"):
        import_labels(write_json([build_feature(SQUARE, properties={"childObjects": nuclei})]))


WRITERS = {
    "ids.png": lambda path, ids: Image.fromarray(ids.astype(np.uint16)).save(path),
    "ids.npy": lambda path, ids: np.save(path, ids * np.int64(2**33)),
    "float.tif": lambda path, ids: tifffile.imwrite(path, ids.astype(np.float32)),
    "strips.tif": lambda path, ids: tifffile.imwrite(path, ids, rowsperstrip=7, compression="zlib"),
    "tiles.ome.tif": lambda path, ids: tifffile.imwrite(path, ids, tile=(48, 96), compression="lzw"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_label_images_give_their_nuclei_in_any_window(tmp_path, name):
    WRITERS[name](path := tmp_path / name, TRUTH)
    assert score_labels(TRUTH, import_labels(path))["aji"] == 1
    box = Box(37, 90, 163, 101)
    full_labels = import_labels(path, downsample=2.0)
    assert score_labels(render_field("tumour", size_um=100)[1], full_labels)["aji"] > 0.9
    assert score_labels(full_labels[90:191, 37:], import_labels(path, downsample=2.0, box=box))["aji"] > 0.999


def test_downsampled_label_image_may_reuse_ids(tmp_path):
    reduced = render_field("tumour", size_um=100)[1]
    np.save(path := tmp_path / "ids.npy", np.where(reduced > 0, reduced % 40 + 1, 0))
    assert score_labels(reduced, import_labels(path, downsample=2.0))["aji"] > 0.99


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (TRUTH > 0, "not a mask of classes"),
        (TRUTH[:300], "cover exactly"),
        (TRUTH[:396, :396], "cover exactly"),
        (TRUTH[::8, ::8], "too coarse"),
        (TRUTH / 7, "fractional"),
        (-TRUTH, "negative"),
        (RGB, "colours are not ids"),
    ],
)
def test_invalid_label_image_is_rejected(tmp_path, array, message):
    np.save(path := tmp_path / "ids.npy", array)
    with pytest.raises(SlideError, match=message):
        import_labels(path)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("retained_fraction", [0, 0.01, 0.6])
def test_truncated_label_image_is_rejected(tmp_path, name, retained_fraction):
    WRITERS[name](path := tmp_path / name, TRUTH)
    path.write_bytes(path.read_bytes()[: round(retained_fraction * path.stat().st_size)])
    with pytest.raises(SlideError, match="damaged"):
        import_labels(path)


def test_check_placement_rejects_misaligned_outlines():
    def check_labels(labels):
        slide = open_array(RGB, 0.25)
        view = View(AREA, 1.0)
        blocks = [Box(0, 0, 400, 200), Box(0, 200, 400, 200)]
        check_placement(ImportedSegmenter(lambda box: labels[box.to_slices(view.box)]), slide, view, blocks)

    check_labels(TRUTH)
    with pytest.raises(SlideError, match="miss the nuclei"):
        check_labels(TRUTH.T)
    with pytest.raises(SlideError, match="None of"):
        check_labels(0 * TRUTH)


@pytest.mark.parametrize("corner", [(0, 0), (1000, 3000)], ids=["cropped", "uncropped"])
def test_searched_area_takes_the_frame_of_its_nuclei(write_json, corner):
    content = [
        build_feature(translate_geometry(shapely.box(0, 0, 280, 200), *corner), "annotation"),
        build_feature(
            translate_geometry(shapely.box(200, 120, 480, 400), *corner),
            properties={"classification": "Ignore*"},
        ),
        *[build_feature(translate_geometry(SQUARE, *corner))] * 2,
    ]
    materials = np.full((10, 10), Material.TISSUE, np.uint8)
    tissue_map = TissueMap(OFFSET_AREA, materials, RGB, np.zeros(3), None, np.zeros((0, 2)))
    expected = np.zeros((10, 10), bool)
    expected[:5, :7] = True
    expected[3:, 5:] = False
    restricted = restrict_to_searched_area(tissue_map, write_json(content), Slide(OFFSET_AREA, []))
    np.testing.assert_array_equal(restricted.tissue, expected)


@pytest.mark.parametrize("convert", [int, float, str])
def test_type_codes_are_independent_of_json_type(write_json, convert):
    contour = shapely.get_coordinates(SQUARE).tolist()
    cells = [{"contour": contour, "type": convert(code)} for code in range(3)]
    type_map = {"a": convert(0), "b": 1, "c": 2.0}

    def read_type_names(content):
        return read_imported_nuclei(write_json(content), Slide(AREA, []), View(AREA, 1.0)).type_names

    assert read_type_names({"nuc": dict(enumerate(cells))}) == ("", "1", "2")
    assert read_type_names({"cells": cells, "type_map": type_map}) == ("a", "b", "c")
