"""Pyramids whose level sizes are padded or rounded."""

import cv2
import numpy as np
import pytest
import tifffile

from morphoslide.core.errors import SlideError
from morphoslide.core.grid import Box, View
from morphoslide.slides.reader import open_slide
from slide_files import (
    APERIO_DESCRIPTION,
    corrupt_tile,
    generate_pattern,
    pad_to_multiple,
    write_dicom,
    write_pages,
    write_philips,
)


def generate_scan(height, width, seed=0):
    """Return textured pixels with a margin of glass."""
    rgb = np.full((height, width, 3), 240, np.uint8)
    rgb[height // 4 :, width // 8 :] = generate_pattern(height, width, seed)[height // 4 :, width // 8 :]
    return rgb


def reduce_image(rgb, factor):
    return cv2.resize(rgb, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)


def write_ome(path, images):
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(images[0], tile=(128, 128), subifds=len(images) - 1)
        for image in images[1:]:
            tiff.write(image, tile=(128, 128), subfiletype=1)
    return path


WRITERS = {
    "dicom": lambda path, images, _: write_dicom(path, images),
    "philips": write_philips,
    "ome": lambda path, images, _: write_ome(path, images),
    "aperio": lambda path, images, _: write_pages(
        path, images, [APERIO_DESCRIPTION.format(0.5)] * len(images), compression="jpeg"
    ),
    "generic": lambda path, images, _: write_pages(path, images, [None] * len(images)),
}


def assert_views_match(slide, rgb, downsamples):
    for downsample in downsamples:
        expected = reduce_image(rgb, downsample)[:-1, :-1]
        actual = slide.read_region(View(slide.area, downsample), Box(0, 0, *expected.shape[1::-1])).rgb
        # JPEG subsamples the colours, so luminance is compared.
        difference = cv2.absdiff(*(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (actual, expected)))
        assert difference.mean() < 3, downsample


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize(
    ("size", "factors", "multiple", "fill"),
    [
        ((1100, 600), (1, 2, 4), 128, 255),
        ((1150, 1150), (1, 2, 4), 128, 0),  # both axes have the same false ratio
        ((768, 768), (1, 4), 128, 255),  # the false ratio is an integer, 3
        ((2048, 1024), (1, 4, 16), 128, 255),  # only the last level is padded
        ((1050, 1300), (1, 2, 4), 16, 0),
    ],
)
def test_padded_levels_are_read_at_true_downsample(tmp_path, kind, size, factors, multiple, fill):
    rgb = generate_scan(*size)
    images = [pad_to_multiple(reduce_image(rgb, factor), multiple, fill) for factor in factors]
    slide = open_slide(WRITERS[kind](tmp_path / "slide", images, factors), 0.5)
    assert_views_match(slide, rgb, factors)
    if kind != "generic":  # tifffile does not take its padded pages for levels
        assert set(factors) <= {level.downsample for level in slide.levels}


@pytest.mark.parametrize("kind", WRITERS)
def test_rounded_size_of_small_level_gives_power_of_two(tmp_path, kind):
    rgb = generate_scan(1270, 1270)
    factors = (1, 4, 16, 64)
    images = [
        reduce_image(rgb[: -(1270 % factor) or None, : -(1270 % factor) or None], factor)
        for factor in factors
    ]
    slide = open_slide(WRITERS[kind](tmp_path / "slide", images, factors), 0.5)
    assert 64 in [level.downsample for level in slide.levels]


def test_fractional_downsample_is_kept(tmp_path):
    rgb = generate_scan(1000, 1500)
    slide = open_slide(write_ome(tmp_path / "slide", [rgb, reduce_image(rgb, 2.5)]), 0.5)
    assert [level.downsample for level in slide.levels] == [1, 2.5]


def test_blank_level_with_unknown_downsample_is_not_used(tmp_path):
    images = [np.full((side, side, 3), 240, np.uint8) for side in (640, 384)]
    assert len(open_slide(write_dicom(tmp_path / "slide", images), None).levels) == 1


def test_corrupt_tiles_are_not_reported_as_another_image(tmp_path):
    rgb = generate_scan(512, 512)
    path = WRITERS["aperio"](tmp_path / "slide", [rgb, reduce_image(rgb, 2)], None)
    for index in range(5, 16):
        corrupt_tile(path, index)
    assert_views_match(open_slide(path, None), rgb, [2])


@pytest.mark.parametrize("kind", ["dicom", "aperio"])
def test_second_scan_region_is_not_read_as_level(tmp_path, kind):
    path = WRITERS[kind](tmp_path / "slide", [generate_scan(900, 700), generate_scan(300, 410, seed=1)], None)
    with pytest.raises(SlideError, match="several images: the one of 410 x 300"):
        open_slide(path, 0.5)
