"""Exported maps and nuclei, edited as QuPath edits them and read as annotations."""

import json

import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
from scipy.ndimage import gaussian_filter

from morphoslide.annotations.labels import label_squares
from morphoslide.annotations.points import read_point_annotations
from morphoslide.core.classes import assign_cell_type_colours, assign_class_colours
from morphoslide.core.grid import Grid, ScanArea, View
from morphoslide.export.ome import write_map
from morphoslide.export.qupath import write_nuclei, write_regions
from morphoslide.nuclei.columns import FEATURES
from morphoslide.slides.tissue_map import MAP_MPP, Material, Stain, TissueMap
from morphoslide.tissue.class_map import ClassMap
from morphoslide.tissue.classifier import Prediction

AREA = ScanArea(300, 700, 4000, 4000, 0.2341)
CLASSES = ["stroma", "tumour"]
PATCH_PX = 40
MAP_VIEW = View.from_area(AREA, MAP_MPP)
TISSUE_MAP = TissueMap(
    AREA,
    np.full((MAP_VIEW.height, MAP_VIEW.width), Material.TISSUE, np.uint8),
    np.zeros((1, 1, 3)),
    np.zeros(3),
    Stain(np.zeros(3), np.zeros(3), True),
    np.zeros((0, 2)),
)
GRID = Grid(View.from_area(AREA, 0.5), PATCH_PX, PATCH_PX)


def build_class_map(labels, classes, *, area_weighted=True):
    """Build a map whose first ten rows are unfamiliar."""
    squares = TISSUE_MAP.tabulate_squares(GRID)
    probabilities = np.eye(len(classes))[labels[squares["row"], squares["column"]]]
    prediction = Prediction(probabilities, squares["row"].to_numpy() < 10)
    return ClassMap.from_prediction(GRID, classes, squares, prediction, 1000 if area_weighted else 0)


def export_features(tmp_path, *, area_weighted=True):
    noise = gaussian_filter(np.random.default_rng(0).normal(size=GRID.shape), 3)
    path = tmp_path / "export.geojson"
    write_regions(
        path, build_class_map((noise > 0).astype(int), CLASSES, area_weighted=area_weighted), (AREA.x, AREA.y)
    )
    return json.loads(path.read_text())["features"]


def read_areas(tmp_path, features, *, area_weighted=True):
    path = tmp_path / "edited.geojson"
    path.write_text(json.dumps(features))
    return label_squares(
        path, TISSUE_MAP, 0.5, PATCH_PX, {}, area_weighted=area_weighted, qupath_crops=True
    ).areas


def build_feature(geometry, label):
    properties = {"objectType": "annotation", "classification": {"name": label}}
    return {"geometry": shapely.geometry.mapping(geometry), "properties": properties}


def get_label(feature):
    return feature["properties"]["classification"]["name"]


def round_and_reverse_vertices(feature, decimals):
    geometry = shapely.reverse(shapely.geometry.shape(feature["geometry"]))
    return shapely.transform(geometry, lambda vertices: vertices.round(decimals))


@pytest.mark.parametrize("area_weighted", [True, False])
def test_unfamiliar_tissue_is_unlabelled_and_other_regions_are_model_output(tmp_path, area_weighted):
    features = export_features(tmp_path, area_weighted=area_weighted)
    for feature in features:
        feature["geometry"] = shapely.geometry.mapping(round_and_reverse_vertices(feature, 0))
    areas = read_areas(tmp_path, features, area_weighted=area_weighted)
    assert set(areas["label"]) == set(CLASSES)
    assert areas["row"].min() >= 9  # smoothing moves a border by under one patch
    assert areas["is_model_output"].all()


@pytest.mark.parametrize("decimals", [0, 2])
def test_split_and_reshaped_regions_without_metadata_are_model_output(tmp_path, decimals):
    brush = shapely.Point(2000, 2000).buffer(150, quad_segs=200)
    features = [
        build_feature(polygon.difference(brush), get_label(feature))
        for feature in export_features(tmp_path)
        for polygon in shapely.get_parts(round_and_reverse_vertices(feature, decimals))
    ]
    areas = read_areas(tmp_path, [*features, build_feature(brush, "necrosis")])
    assert areas["is_model_output"].tolist() == (areas["label"] != "necrosis").tolist()
    assert set(areas["label"]) == {*CLASSES, "necrosis"}


@pytest.mark.parametrize(
    ("exported", "edited", "is_model_output"),
    [
        ("tumour", "stroma", False),
        ("Unfamiliar*", "fat", False),
        ("tumour", "TUMOUR", True),
        ("tumour", "Carcinoma", True),
    ],
)
def test_reclassified_region_is_a_correction_unless_only_renamed(tmp_path, exported, edited, is_model_output):
    [feature] = [feature for feature in export_features(tmp_path) if get_label(feature) == exported]
    feature["properties"]["classification"]["name"] = edited
    assert set(read_areas(tmp_path, [feature])["is_model_output"]) == {is_model_output}


def test_user_regions_on_the_patch_grid_are_not_model_output(tmp_path):
    half_patch = PATCH_PX * GRID.view.downsample / 2
    columns, rows = np.nonzero(np.random.default_rng(0).random((40, 40)) < 0.7)
    boxes = shapely.box(*(half_patch * np.array([columns, rows, columns + 1, rows + 1])))
    staircase = shapely.union_all(boxes)
    features = [build_feature(staircase, "a"), build_feature(staircase.simplify(half_patch), "b")]
    assert not read_areas(tmp_path, features)["is_model_output"].any()


def test_unfamiliar_guess_of_an_export_without_metadata_is_unlabelled(tmp_path):
    guess = build_feature(shapely.box(0, 0, 900, 900), "tumour")
    guess["properties"] |= {"name": "unfamiliar", "color": [140, 140, 140]}
    areas = read_areas(tmp_path, [guess, build_feature(shapely.box(1000, 0, 1900, 900), "stroma")])
    assert set(areas["label"]) == {"stroma"}


def test_every_exported_region_has_its_class_colour(tmp_path):
    colours = {get_label(feature): feature["properties"]["color"] for feature in export_features(tmp_path)}
    assert ["#" + bytes(colours[name]).hex().upper() for name in CLASSES] == assign_class_colours(CLASSES)


def test_exported_nuclei_are_model_output_until_reclassified(tmp_path, monkeypatch):
    cell_types = ["lymphocyte", "epithelial"]
    table = pd.DataFrame(np.ones((4, len(FEATURES))), pd.RangeIndex(1, 5, name="id"), FEATURES).assign(
        cell_type=pd.Categorical(["lymphocyte"] * 4, cell_types), p_lymphocyte=0.6, p_epithelial=0.4
    )
    outlines = pd.Series(shapely.box(np.arange(4), 0, 9, 9), table.index)
    monkeypatch.setattr("morphoslide.export.qupath.read_outlines", lambda _, rows: outlines.iloc[rows])
    write_nuclei(path := tmp_path / "nuclei.geojson", table, tmp_path, None, (0, 0))
    features = json.loads(path.read_text())["features"]
    assert (
        "#" + bytes(features[0]["properties"]["color"]).hex().upper()
        == assign_cell_type_colours(cell_types)[0]
    )

    features[1]["geometry"] = {"type": "Point", "coordinates": [4, 4]}
    features[2]["properties"]["classification"]["name"] = "epithelial"
    features[3]["properties"]["classification"]["name"] = "plasma cell"
    path.write_text(
        json.dumps([*features, build_feature(shapely.MultiPoint([(1, 1), (2, 2)]), "lymphocyte")])
    )
    assert read_point_annotations(path).is_model_output.tolist() == [True, True, False, False, False, False]


@pytest.mark.parametrize(("class_count", "dtype"), [(254, np.uint8), (255, np.uint16), (258, np.uint16)])
def test_map_codes_do_not_wrap(tmp_path, class_count, dtype):
    labels = np.arange(np.prod(GRID.shape)).reshape(GRID.shape) % class_count
    classes = [f"class {index}" for index in range(class_count)]
    write_map(path := tmp_path / "map.ome.tif", build_class_map(labels, classes))
    codes = tifffile.imread(path)
    assert codes.dtype == dtype
    assert (codes[:10] == class_count + 1).all()
    np.testing.assert_array_equal(codes[10:], labels[10:] + 1)
