"""Files with several scan regions."""

import json

import cv2
import numpy as np
import pytest
import shapely
import tifffile

from morphoslide.annotations.reader import read_mask, read_regions
from morphoslide.core.errors import InputError, SlideError
from morphoslide.core.grid import View
from morphoslide.slides.detection import detect_tissue
from morphoslide.slides.reader import open_slide
from morphoslide.slides.tissue_map import TissueMap
from slide_files import generate_pattern, write_czi

RGB = generate_pattern(800, 1200)


def write_two_images(path, second_image, *, ome, **second_options):
    with tifffile.TiffWriter(path, ome=ome) as tiff:
        common = {} if ome else {"metadata": None}
        tiff.write(RGB, tile=(128, 128), **common)
        tiff.write(second_image, **common | second_options)
    return path


def read_level0(slide):
    view = View(slide.area, 1)
    return slide.read_region(view, view.box).rgb


@pytest.mark.parametrize("ome", [True, False])
@pytest.mark.parametrize("tile", [(128, 128), None])
@pytest.mark.parametrize("size", [(210, 400), (60, 50), (400, 600), (200, 300), (160, 240), (700, 1200)])
def test_second_scan_region_is_refused_at_any_size_and_shape(tmp_path, ome, tile, size):
    path = write_two_images(tmp_path / "a.tif", generate_pattern(*size, seed=1), ome=ome, tile=tile)
    with pytest.raises(SlideError, match=f"several images: the one of {size[1]} x {size[0]}.*bfconvert"):
        open_slide(path, 0.5)


@pytest.mark.parametrize("ome", [True, False])
@pytest.mark.parametrize("size", [(600, 400), (300, 200), (128, 85)])
def test_unnamed_reduced_copy_is_not_a_scan_region(tmp_path, ome, size):
    thumbnail = cv2.resize(RGB, size, interpolation=cv2.INTER_AREA)
    slide = open_slide(write_two_images(tmp_path / "a.tif", thumbnail, ome=ome), 0.5)
    np.testing.assert_array_equal(read_level0(slide), RGB)


@pytest.mark.parametrize(
    ("ome", "options"),
    [
        (True, {"metadata": {"Name": "macro image"}}),
        (True, {"metadata": {"PhysicalSizeX": 20, "PhysicalSizeY": 20}}),
        (False, {"description": "Label"}),
        (False, {"description": "Scanner\r\nmacro 400x210"}),
        (False, {"subfiletype": 1}),
    ],
)
def test_associated_image_is_not_a_scan_region(tmp_path, ome, options):
    path = write_two_images(tmp_path / "a.tif", generate_pattern(210, 400, seed=1), ome=ome, **options)
    np.testing.assert_array_equal(read_level0(open_slide(path, 0.5)), RGB)


@pytest.fixture
def two_scene_slide(tmp_path):
    scenes = [(0, 0, RGB[:300, :400]), (600, 100, RGB[300:600, :400])]
    return open_slide(write_czi(tmp_path / "a.czi", scenes), None)


@pytest.fixture
def geojson_path(tmp_path):
    geometry = shapely.geometry.mapping(shapely.box(50, 50, 200, 200))
    feature = {"type": "Feature", "geometry": geometry, "properties": {"classification": {"name": "Tumor"}}}
    (tmp_path / "a.geojson").write_text(json.dumps(feature))
    return tmp_path / "a.geojson"


def test_all_czi_scenes_are_read(two_scene_slide):
    rgb = read_level0(two_scene_slide)
    np.testing.assert_array_equal(rgb[:300, :400], RGB[:300, :400])
    np.testing.assert_array_equal(rgb[100:, 600:], RGB[300:600, :400])


@pytest.mark.parametrize("read_geojson", [read_regions, read_mask])
@pytest.mark.parametrize("qupath_crops", [None, True])
def test_geojson_on_several_scenes_is_refused(
    tmp_path, two_scene_slide, geojson_path, read_geojson, qupath_crops
):
    # The workflow's jobs take the area from the stored tissue map.
    detect_tissue(two_scene_slide).save(tmp_path / "tissue.h5")
    with pytest.raises(InputError, match=r"2 scenes.*`qupath_crops: false`"):
        read_geojson(geojson_path, TissueMap.load(tmp_path / "tissue.h5").area, qupath_crops=qupath_crops)


def test_geojson_is_read_on_one_scene_or_in_declared_slide_coordinates(
    tmp_path, two_scene_slide, geojson_path
):
    one_scene_slide = open_slide(write_czi(tmp_path / "b.czi", [(0, 0, RGB)]), None)
    for slide, qupath_crops in ((one_scene_slide, None), (two_scene_slide, False)):
        regions = read_regions(geojson_path, slide.area, qupath_crops=qupath_crops)
        assert regions.shapes[0].geometry.bounds == (50, 50, 200, 200)
