import json

import numpy as np
import pandas as pd
import pytest
import shapely

from morphoslide.annotations.geometry import translate_geometry
from morphoslide.annotations.labels import SlideLabels, assign_dominant_class, label_squares
from morphoslide.annotations.rasterisation import measure_annotated_areas
from morphoslide.annotations.reader import read_mask, read_regions
from morphoslide.annotations.regions import Shape
from morphoslide.core import hdf5
from morphoslide.core.errors import InputError
from morphoslide.core.grid import Grid, ScanArea, View
from morphoslide.export.qupath import write_nuclei, write_regions
from morphoslide.nuclei.columns import FEATURES
from morphoslide.slides.tissue_map import MAP_MPP, Material, Stain, TissueMap
from morphoslide.tissue.class_map import ClassMap
from morphoslide.tissue.classifier import Prediction

AREA = ScanArea(0, 0, 4000, 4000, 0.5)
OFFSET_AREA = ScanArea(5003, 7001, 6007, 4513, 0.2341)


def build_tissue_map(area, fill_materials):
    view = View.from_area(area, MAP_MPP)
    materials = np.zeros((view.height, view.width), np.uint8)
    fill_materials(materials)
    return TissueMap(
        area,
        materials,
        np.zeros((1, 1, 3)),
        np.zeros(3),
        Stain(np.zeros(3), np.zeros(3), True),
        np.zeros((0, 2)),
    )


def build_solid_map(area=AREA, tissue_slice=np.s_[:]):
    return build_tissue_map(area, lambda materials: materials[tissue_slice].fill(Material.TISSUE))


def build_random_map(area):
    return build_tissue_map(
        area, lambda materials: np.copyto(materials, np.random.default_rng(0).random(materials.shape) < 0.7)
    )


def tabulate_squares(tissue_map, side_px=1000, mpp=0.5):
    grid = Grid(View.from_area(tissue_map.area, mpp), side_px, side_px)
    return grid.tabulate_squares(tissue_map.tissue, tissue_map.view)


def measure_class_totals(shapes, tissue_map):
    areas = measure_annotated_areas(shapes, tissue_map, tabulate_squares(tissue_map))
    return areas.groupby("label")["area_mm2"].sum().to_dict()


def read_strict_json(path):
    return json.loads(path.read_text("utf-8"), parse_constant=pytest.fail)


@pytest.mark.parametrize("side_px", [80, 1000])
def test_measured_areas_match_exact_intersections(side_px):
    tissue_map = build_solid_map(OFFSET_AREA, np.s_[10:, 17:])
    step = tissue_map.view.downsample
    tissue = shapely.box(OFFSET_AREA.x + 17 * step, OFFSET_AREA.y + 10 * step, 1e6, 1e6)
    ring = shapely.Point(7500, 9000).buffer(1900).difference(shapely.Point(7000, 9100).buffer(500))
    geometry = ring | shapely.Polygon([(9800, 7500), (10900, 7900), (10100, 11000)])
    squares = tabulate_squares(tissue_map, side_px)
    areas = measure_annotated_areas([Shape("a", geometry)], tissue_map, squares)
    areas = squares.merge(areas, how="left").fillna({"area_mm2": 0})
    boxes = shapely.box(squares.x, squares.y, squares.x + squares.width, squares.y + squares.height)
    expected_mm2 = (
        shapely.area(shapely.intersection(boxes, geometry & tissue)) * (OFFSET_AREA.mpp / 1000) ** 2
    )
    square_mm2 = squares["tissue_mm2"].max()
    np.testing.assert_allclose(
        areas["area_mm2"], expected_mm2, atol=square_mm2 * (0.03 if side_px == 80 else 0.001)
    )
    assert areas["area_mm2"].sum() == pytest.approx(expected_mm2.sum(), rel=1e-3)


@pytest.mark.parametrize("order", [1, -1])
def test_inner_region_takes_precedence_and_unannotated_tissue_has_no_label(order):
    # The necrosis has a larger total area than the tumour that contains one of its polygons.
    necrosis = shapely.box(200, 200, 1800, 1800) | shapely.box(2000, 2400, 4000, 4000)
    shapes = [Shape("tumour", shapely.box(0, 0, 2000, 2000)), Shape("necrosis", necrosis)]
    shapes.append(Shape("tumour", shapely.box(400, 400, 600, 600)))
    assert measure_class_totals(shapes[::order], build_solid_map()) == pytest.approx(
        {"tumour": 0.37, "necrosis": 1.43}
    )


def test_measured_areas_exclude_pen_and_glass():
    def fill_materials(materials):
        materials[:] = Material.TISSUE
        materials[:25] = Material.PEN
        materials[25:40] = Material.GLASS

    assert measure_class_totals(
        [Shape("a", shapely.box(0, 0, 2000, 2000))], build_tissue_map(AREA, fill_materials)
    ) == pytest.approx({"a": 0.6})


def write_annotation(path, outlines, corner=(0, 0)):
    """Write `outlines`, pairs of a class and a geometry, translated by `corner`."""
    features = [
        {
            "geometry": shapely.geometry.mapping(translate_geometry(geometry, *corner)),
            "properties": {"classification": {"name": label}},
        }
        for label, geometry in outlines
    ]
    path.write_text(json.dumps(features))
    return path


def test_label_squares_records_spellings_and_skipped_objects(tmp_path):
    names = ["Tumour", "tumor", "Region*", "Ignore*", "fat", ""]
    outlines = [
        (name, shapely.box(500 * index, 0, 500 * index + 400, 400)) for index, name in enumerate(names)
    ]
    path = write_annotation(tmp_path / "a.geojson", outlines)
    labels = label_squares(path, build_solid_map(), 0.5, 200, {"Tumour": "tumor", "fat": "Ignore*"})
    assert set(labels.areas["label"]) == set(labels.usage["label"]) == {"tumor"}
    assert labels.spellings == ["Ignore*", "Region*", "Tumour", "fat", "tumor"]
    [note] = labels.notes
    assert "of class Region*: 1" in note
    assert "without a class: 1" in note


def test_slide_labels_round_trip_under_stable_stored_names(tmp_path):
    path = write_annotation(tmp_path / "a.geojson", [("a", shapely.box(0, 0, 900, 900))])
    labels = label_squares(path, build_solid_map(), 0.5, 200, {})
    labels.save(tmp_path / "labels.h5")
    stored = hdf5.load_value(tmp_path / "labels.h5", "labels", "labels")
    assert list(stored) == ["areas", "usage", "spellings", "notes", "outlines"]
    loaded = SlideLabels.load(tmp_path / "labels.h5")
    assert (loaded.spellings, loaded.notes) == (["a"], [])
    for name in ("areas", "usage", "outlines"):
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(labels, name))


def build_section_map(corner):
    """Build the map of a square scan of 8000 pixels at `corner`, with tissue from 2000 to 6000."""
    return build_solid_map(ScanArea(*corner, 8000, 8000, 0.5), np.s_[100:300, 100:300])


INNER = [("a", shapely.box(3600, 3600, 4400, 4400))]
WHOLE = [("a", shapely.box(2000, 2000, 6000, 6000))]
LOOSE = [("a", shapely.box(1000, 1000, 7000, 7000))]
CORNERS = [("a", shapely.box(2100, 2100, 2700, 2700)), ("b", shapely.box(4000, 4000, 5000, 5000))]


@pytest.mark.parametrize(
    ("outlines", "corner", "crops"),
    [
        *((INNER, corner, crops) for corner in [(20000, 9000), (2500, 0)] for crops in (True, False)),
        *((WHOLE, (256, 256), crops) for crops in (True, False)),
        *((LOOSE, (3000, 3000), crops) for crops in (True, False)),
        (LOOSE, (500, 500), True),  # the shift changes no label
        (INNER, (4, 4), True),
        (CORNERS, (800, 800), True),  # most of it is on tissue either way, but one outline is not
    ],
)
def test_label_squares_infers_frame_from_tissue(tmp_path, outlines, corner, crops):
    tissue_map = build_section_map(corner)
    path = write_annotation(tmp_path / "a.geojson", outlines, (0, 0) if crops else corner)
    labels = label_squares(path, tissue_map, 0.5, 1000, {})
    shapes = [Shape(label, translate_geometry(geometry, *corner)) for label, geometry in outlines]
    pd.testing.assert_frame_equal(
        labels.areas, measure_annotated_areas(shapes, tissue_map, tabulate_squares(tissue_map))
    )
    assert ["did not crop" in note for note in labels.notes] == ([] if crops else [True])


@pytest.mark.parametrize("crops", [True, False])
@pytest.mark.parametrize("outlines", [INNER, [("a", shapely.box(1700, 3000, 2900, 4000))]])
def test_annotation_that_fits_both_frames_requires_qupath_crops(tmp_path, outlines, crops):
    tissue_map = build_section_map(corner := (250, 600))
    path = write_annotation(tmp_path / "a.geojson", outlines, (0, 0) if crops else corner)
    with pytest.raises(InputError, match=r"a\.geojson: .*Set `qupath_crops"):
        label_squares(path, tissue_map, 0.5, 1000, {})
    shapes = [Shape(label, translate_geometry(geometry, *corner)) for label, geometry in outlines]
    pd.testing.assert_frame_equal(
        label_squares(path, tissue_map, 0.5, 1000, {}, qupath_crops=crops).areas,
        measure_annotated_areas(shapes, tissue_map, tabulate_squares(tissue_map)),
    )


def test_label_squares_does_not_override_wrong_qupath_crops(tmp_path):
    path = write_annotation(tmp_path / "a.geojson", INNER)
    with pytest.raises(InputError, match=r"mostly misses.*qupath_crops"):
        label_squares(path, build_section_map((20000, 9000)), 0.5, 1000, {}, qupath_crops=False)


def rasterise_mask(path, tissue_map, **options):
    mask = read_mask(path, tissue_map.area, **options)
    return mask.rasterise_geometry(tissue_map.materials, tissue_map.view)


@pytest.mark.parametrize("crops", [True, False])
@pytest.mark.parametrize(
    ("box", "corner"),
    [
        ((2000, 2000, 6000, 6000), (256, 256)),
        ((3000, 3000, 4000, 4000), (20000, 9000)),
        ((200, 200, 1200, 1200), (20000, 9000)),  # tissue too pale to be detected
    ],
)
def test_mask_infers_frame_from_tissue(tmp_path, box, corner, crops):
    path = write_annotation(tmp_path / "a.geojson", [("", shapely.box(*box))], (0, 0) if crops else corner)
    expected = np.zeros((400, 400), bool)
    expected[box[1] // 20 : box[3] // 20, box[0] // 20 : box[2] // 20] = True
    np.testing.assert_array_equal(rasterise_mask(path, build_section_map(corner)), expected)


def test_mask_of_pale_tissue_is_not_moved_onto_dark_tissue(tmp_path):
    tissue_map = build_section_map((2000, 2000))
    path = write_annotation(tmp_path / "a.geojson", [("", shapely.box(6400, 6400, 7400, 7400))])
    with pytest.raises(InputError, match="Set `qupath_crops"):
        rasterise_mask(path, tissue_map)
    assert rasterise_mask(path, tissue_map, qupath_crops=True)[320:370, 320:370].all()
    assert rasterise_mask(path, tissue_map, qupath_crops=False)[220:270, 220:270].all()


def test_measured_areas_are_empty_without_shapes():
    assert measure_annotated_areas([], build_solid_map(), tabulate_squares(build_solid_map())).empty


@pytest.mark.parametrize(
    "box", [(2500, 2500, 3500, 3500), (1700, 0, 3700, 2000), (9000, 9000, 9900, 9900), (0, 0, 16000, 16000)]
)
def test_annotation_that_misses_tissue_is_rejected(box):
    tissue_map = build_solid_map(tissue_slice=np.s_[:100, :100])
    tissue_map.materials[150, 150] = Material.TISSUE
    with pytest.raises(InputError, match="mostly misses the tissue"):
        measure_class_totals([Shape("a", shapely.box(*box))], tissue_map)


def test_loose_outline_around_biopsy_is_accepted():
    tissue_map = build_solid_map(tissue_slice=np.s_[20:80, 40:50])
    tissue_map.materials[120:] = Material.TISSUE
    assert measure_class_totals([Shape("a", shapely.box(200, 200, 1800, 1800))], tissue_map) == pytest.approx(
        {"a": 0.06}
    )


@pytest.mark.parametrize(
    ("tissue_map", "side_px", "mpp"),
    [
        (build_random_map(AREA), 250, 0.5),
        (build_random_map(OFFSET_AREA), 333, 0.5),
        (build_random_map(OFFSET_AREA), 40, 1.0),
        (build_solid_map(OFFSET_AREA, np.s_[48:53, 10:90]), 1000, 0.5),
    ],
    ids=["blocks", "scan bounds", "patches", "thin biopsy"],
)
def test_exported_regions_read_back_as_the_same_labels(tmp_path, tissue_map, side_px, mpp):
    classes = ["=1+1", '<b>&"', "Nécrose", "never predicted"]
    rng = np.random.default_rng(1)
    squares = tabulate_squares(tissue_map, side_px, mpp)
    predictions = squares.assign(
        label=rng.choice(classes[:3], len(squares)), unfamiliar=rng.random(len(squares)) < 0.1
    )
    probabilities = np.eye(len(classes))[pd.Index(classes).get_indexer(predictions["label"])]
    area = tissue_map.area
    grid = Grid(View.from_area(area, mpp), side_px, side_px)
    class_map = ClassMap.from_prediction(
        grid, classes, squares, Prediction(probabilities, predictions["unfamiliar"].to_numpy())
    )
    write_regions(path := tmp_path / "slide.geojson", class_map, (area.x, area.y))

    areas = measure_annotated_areas(read_regions(path, area).shapes, tissue_map, squares)
    read_back = assign_dominant_class(areas, squares)
    assert read_back["label"].tolist() == predictions.loc[~predictions["unfamiliar"], "label"].tolist()
    np.testing.assert_allclose(read_back["share"], 1)

    features = read_strict_json(path)["features"]
    assert {feature["geometry"]["type"] for feature in features} == {"Polygon"}
    regions = shapely.from_geojson([json.dumps(feature) for feature in features])  # rejects open rings
    assert shapely.is_valid(regions).all()
    assert shapely.total_bounds(regions)[0] == squares["x"].min() - tissue_map.area.x


def test_exported_nuclei_have_ids_and_qupath_coordinates(tmp_path, monkeypatch):
    table = pd.DataFrame(np.arange(45.0).reshape(3, 15), pd.RangeIndex(1, 4, name="id"), FEATURES)
    outlines = shapely.box(5013 + np.arange(3), 7021, 5020, 7030.004)
    monkeypatch.setattr("morphoslide.export.qupath._NUCLEUS_BATCH_SIZE", 2)
    monkeypatch.setattr("morphoslide.export.qupath.read_outlines", lambda _, rows: pd.Series(outlines[rows]))
    table = table.assign(cell_type=pd.Categorical(["a"] * 3), p_a=1.0)
    write_nuclei(path := tmp_path / "nuclei.geojson", table, tmp_path, None, (OFFSET_AREA.x, OFFSET_AREA.y))
    features = read_strict_json(path)["features"]
    records = [feature["properties"]["measurements"] for feature in features]
    assert [(record["nucleus_id"], record["size (um^2)"]) for record in records] == [(1, 0), (2, 15), (3, 30)]
    assert shapely.geometry.shape(features[2]["geometry"]).bounds == (12, 20, 17, 29)
    assert read_regions(path, OFFSET_AREA).skipped == {"detections": 3}


def test_excluded_slide_exports_empty_collection(tmp_path):
    write_regions(path := tmp_path / "slide.geojson", None, (0, 0))
    assert read_strict_json(path) == {"type": "FeatureCollection", "features": []}


TUMOUR_WITH_OVERLAP = shapely.box(0, 0, 1000, 1000), shapely.box(500, 0, 3000, 1000)


@pytest.mark.parametrize(
    "name", ["negative", "Exclusion", "Negative ROI 2", "tumor_exclusions", "ExcludedArea", "holes", "_2"]
)
def test_exclusion_name_requires_an_entry_in_classes(tmp_path, name):
    path = write_annotation(tmp_path / "a.geojson", zip(["tumour", name], TUMOUR_WITH_OVERLAP, strict=True))

    def measure_classes(classes):
        areas = label_squares(path, build_solid_map(), 0.5, 200, classes).areas
        return areas.groupby("label")["area_mm2"].sum().to_dict()

    with pytest.raises(InputError, match=f"'{name}': Ignore"):
        measure_classes({})
    assert measure_classes({name: "Ignore*"}) == pytest.approx({"tumour": 0.125})
    assert measure_classes({name: name}) == pytest.approx({"tumour": 0.25, name: 0.5})
    with pytest.raises(InputError, match="may be meant as a hole"):
        read_mask(path, AREA)


@pytest.mark.parametrize("name", ["Tumor: Negative", "immune excluded", "negative margin", "2", "Negative*"])
def test_other_class_names_need_no_entry_in_classes(tmp_path, name):
    path = write_annotation(tmp_path / "a.geojson", zip(["tumour", name], TUMOUR_WITH_OVERLAP, strict=True))
    assert name in label_squares(path, build_solid_map(), 0.5, 200, {}).spellings
