import errno
import os
from dataclasses import replace

import cv2
import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile

from morphoslide.core.errors import SlideError, UnreadableRegionError
from morphoslide.core.grid import Box, Grid, ScanArea, View
from morphoslide.core.parallel import map_in_order
from morphoslide.nuclei.imported.label_image import open_label_image
from morphoslide.slides.reader import Slide, open_array, open_slide
from morphoslide.slides.source import Level, Region, open_openslide_source
from morphoslide.synthetic.aperio import write_aperio
from morphoslide.synthetic.render import render_field
from slide_files import (
    APERIO_DESCRIPTION,
    convert_to_ycbcr,
    corrupt_tile,
    drop_tile,
    generate_pattern,
    overwrite_tags,
    write_aperio_rgb_jpeg,
    write_leica,
    write_tiled,
)

FIELD = render_field("tumour", size_um=360, mpp=0.5, seed=0)[0]
JPEG_WRITERS = {
    "RGB with shared tables": lambda path: write_aperio_rgb_jpeg(path, FIELD),
    "YCbCr": lambda path: write_tiled(
        path, FIELD, tile=(240, 240), compression="jpeg", description=APERIO_DESCRIPTION.format(0.5)
    ),
    "plain TIFF": lambda path: write_tiled(path, FIELD, tile=(240, 240), compression="jpeg"),
}


def read_full_image(slide, downsample=1):
    view = View(slide.area, downsample)
    return slide.read_region(view, view.box)


def open_with_both_readers(path):
    """Return the slide at `path` twice: decoded directly, and through OpenSlide."""
    direct = open_slide(path, 0.5)
    return direct, replace(direct, levels=open_openslide_source(path).levels)


@pytest.mark.parametrize("kind", JPEG_WRITERS)
def test_direct_jpeg_decoding_matches_openslide(tmp_path, kind):
    path = JPEG_WRITERS[kind](tmp_path / "a.tif")
    slide = open_slide(path, 0.5)
    assert [level.downsample for level in slide.levels] == [1, 2, 4, 8]
    reference = np.asarray(openslide.OpenSlide(path).read_region((0, 0), 0, (720, 720)))[..., :3]
    assert np.abs(reference.astype(int) - FIELD).mean() < 5
    np.testing.assert_array_equal(read_full_image(slide).rgb, reference)
    for reduction in (2, 4, 8):
        averaged = cv2.resize(
            reference, None, fx=1 / reduction, fy=1 / reduction, interpolation=cv2.INTER_AREA
        )
        error = read_full_image(slide, reduction).rgb.astype(int) - averaged
        assert abs(error.mean()) < 0.3
        assert np.abs(error).mean() < (0.5 if kind.startswith("RGB") else 2.5)


@pytest.mark.parametrize("corruption", ["zeros", "early end"])
@pytest.mark.parametrize("kind", JPEG_WRITERS)
def test_both_readers_report_corrupt_tile_and_stay_usable(tmp_path, kind, corruption):
    path = JPEG_WRITERS[kind](tmp_path / "a.tif")
    expected_rgb = read_full_image(open_slide(path, 0.5)).rgb
    corrupt_tile(path, 4, corruption=corruption)
    for slide in open_with_both_readers(path):
        for downsample in (1, 2, 8):
            with pytest.raises(UnreadableRegionError):
                read_full_image(slide, downsample)
        np.testing.assert_array_equal(
            slide.read_region(View(slide.area, 1), Box(0, 0, 720, 200)).rgb, expected_rgb[:200]
        )


def test_direct_reader_detects_zeroed_tile_end(tmp_path):
    path = JPEG_WRITERS["YCbCr"](tmp_path / "a.tif")
    corrupt_tile(path, 4, corruption="zeroed end")
    with pytest.raises(UnreadableRegionError):
        read_full_image(open_slide(path, 0.5))


def test_padded_tiles_are_not_corrupt(tmp_path):
    tile = imagecodecs.jpeg8_encode(FIELD[:240, :240].copy())[:-2] + bytes(16) + b"\xff\xd9"
    path = write_tiled(
        tmp_path / "a.tif",
        iter([tile]),
        shape=(240, 240, 3),
        dtype=np.uint8,
        tile=(240, 240),
        compression="jpeg",
    )
    np.testing.assert_array_equal(*(read_full_image(slide).rgb for slide in open_with_both_readers(path)))


@pytest.mark.parametrize("compression", ["jpeg", "zlib"])
def test_corrupt_tile_does_not_affect_other_threads(tmp_path, compression):
    path = write_tiled(tmp_path / "a.tif", FIELD, tile=(240, 240), compression=compression)
    corrupt_tile(path, 4)
    for slide in open_with_both_readers(path):

        def try_read_tile(index, slide=slide):
            try:
                return slide.read_region(
                    View(slide.area, 1), Box(index % 3 * 240 + 9, index // 3 * 240 + 9, 99, 99)
                )
            except UnreadableRegionError:
                return None

        results = map_in_order(try_read_tile, list(range(9)) * 5, 4)
        assert [region is None for region in results] == [index == 4 for index in range(9)] * 5


@pytest.mark.parametrize("downsample", [1, 2, 2.5])
@pytest.mark.parametrize("compression", ["jpeg", "zlib"])
def test_unscanned_tiles_are_white_and_masked(tmp_path, compression, downsample):
    path = write_tiled(tmp_path / "a.tif", FIELD, tile=(240, 240), compression=compression)
    drop_tile(path, 1)
    side = round(240 / downsample)
    expected = np.ones((3 * side, 3 * side), bool)
    expected[:side, side : 2 * side] = False
    for slide in open_with_both_readers(path):
        region = read_full_image(slide, downsample)
        np.testing.assert_array_equal(region.scanned, expected)
        assert (region.rgb[~expected] == 255).all()
        assert slide.read_region(View(slide.area, downsample), Box(0, 0, 50, 50)).scanned is None


def write_jpeg(path, rgb, photometric, colour_space, **options):
    subsampling = options.pop("subsampling", (1, 1))
    codec = {"compression": "jpeg", "compressionargs": {"outcolorspace": colour_space, "level": 95}}
    return overwrite_tags(
        write_tiled(path, rgb, subsampling=subsampling, **codec, **options),
        PhotometricInterpretation=photometric,
    )


def write_planes(path, pixels):
    planes = np.moveaxis(pixels, 2, 0).copy()
    tiles = (imagecodecs.jpeg8_encode(plane, 95) for plane in planes)
    layout = {"shape": planes.shape, "dtype": np.uint8, "tile": planes.shape[1:], "planarconfig": "separate"}
    return overwrite_tags(write_tiled(path, tiles, compression="jpeg", **layout), PhotometricInterpretation=6)


COLOUR_WRITERS = {
    "YCbCr JPEG tagged RGB": lambda path, rgb: write_jpeg(path, rgb, 2, "ycbcr"),
    "subsampled JPEG tagged RGB": lambda path, rgb: write_jpeg(path, rgb, 2, "ycbcr", subsampling=(2, 2)),
    "YCbCr JPEG strips tagged RGB": lambda path, rgb: write_jpeg(
        path, rgb, 2, "ycbcr", tile=None, rowsperstrip=64
    ),
    "Aperio YCbCr JPEG tagged RGB": lambda path, rgb: write_jpeg(
        path, rgb, 2, "ycbcr", description=APERIO_DESCRIPTION.format(0.5)
    ),
    "OME YCbCr JPEG tagged RGB": lambda path, rgb: write_jpeg(path, rgb, 2, "ycbcr", ome=True, metadata={}),
    "RGB JPEG tagged YCbCr": lambda path, rgb: write_jpeg(path, rgb, 6, "rgb"),
    "RGB planes tagged YCbCr": write_planes,
    "YCbCr planes": lambda path, rgb: write_planes(path, convert_to_ycbcr(rgb)),
    "YCbCr without JPEG": lambda path, rgb: write_tiled(
        path, convert_to_ycbcr(rgb), photometric="ycbcr", subsampling=(1, 1)
    ),
    "RGB in 33003": lambda path, rgb: write_tiled(path, rgb, compression=33003),
    "RGB in 33004": lambda path, rgb: write_tiled(path, rgb, compression=33004),
    "YCbCr in 33003": lambda path, rgb: write_tiled(path, convert_to_ycbcr(rgb), compression=33003),
    "RGB in 33004 as Aperio": lambda path, rgb: write_tiled(
        path, rgb, compression=33004, description=APERIO_DESCRIPTION.format(0.5)
    ),
    "planes from Bio-Formats": lambda path, rgb: overwrite_tags(
        write_planes(path, rgb), Software="OME Bio-Formats 7.3.1"
    ),
}


@pytest.mark.parametrize("brightness", [1, 0.6])
@pytest.mark.parametrize("kind", COLOUR_WRITERS)
def test_colours_are_correct_despite_wrong_tags(tmp_path, kind, brightness):
    rgb = (FIELD[:272, :304] * brightness).astype(np.uint8)
    slide = open_slide(COLOUR_WRITERS[kind](tmp_path / "a.tif", rgb), 0.5)
    for reduction in (1, 2, 4):
        expected = cv2.resize(rgb, None, fx=1 / reduction, fy=1 / reduction, interpolation=cv2.INTER_AREA)
        assert np.abs(read_full_image(slide, reduction).rgb.astype(int) - expected).mean() < 3


@pytest.mark.parametrize("description", ["", APERIO_DESCRIPTION.format(0.5)])
def test_open_slide_rejects_libvips_jpeg_2000(tmp_path, description):
    path = write_tiled(
        tmp_path / "a.tif", convert_to_ycbcr(FIELD[:256, :256]), compression=33004, description=description
    )
    with pytest.raises(SlideError, match=r"libvips.*false colours.*--compression jpeg"):
        open_slide(path, 0.5)


@pytest.mark.parametrize(("compression", "encode"), [("jpeg", "jpeg8_encode"), ("png", "png_encode")])
def test_cropped_edge_tiles_are_decoded(tmp_path, compression, encode):
    rgb = generate_pattern(200, 300)
    parts = (rgb[y : y + 128, x : x + 128].copy() for y in (0, 128) for x in (0, 128, 256))
    tiles = map(getattr(imagecodecs, encode), parts)
    path = write_tiled(tmp_path / "a.tif", tiles, shape=rgb.shape, dtype=np.uint8, compression=compression)
    slide = open_slide(path, 0.5)
    assert np.abs(read_full_image(slide).rgb.astype(int) - rgb).mean() < 4
    assert np.abs(read_full_image(slide, 2).rgb.astype(int) - cv2.resize(rgb, (150, 100))).mean() < 6


def build_failing_function(error_number):
    def raise_error(*_, **__):
        raise OSError(error_number, os.strerror(error_number))

    return raise_error


@pytest.mark.parametrize("compression", ["jpeg", "zlib"])
def test_disk_failure_in_slide_raises_os_error(tmp_path, monkeypatch, compression):
    path = write_tiled(tmp_path / "a.tif", FIELD, compression=compression)
    slide = open_slide(path, 0.5)
    os.truncate(path, 2000)
    with pytest.raises(OSError, match="shrank"):
        read_full_image(slide)
    monkeypatch.setattr(os, "pread", build_failing_function(errno.ESTALE))
    with pytest.raises(OSError, match="Stale"):
        read_full_image(slide)


def test_disk_failure_in_label_image_raises_os_error(tmp_path, monkeypatch):
    path = write_tiled(tmp_path / "a.tif", FIELD[..., 0], photometric="minisblack")
    image = open_label_image(path)
    monkeypatch.setattr(os, "pread", build_failing_function(errno.EIO))
    monkeypatch.setattr(tifffile.TiffFile, "__init__", build_failing_function(errno.EIO))
    for operation in (lambda: image.read_box(image.box), lambda: open_label_image(path)):
        with pytest.raises(OSError, match="Input/output"):
            operation()


@pytest.mark.parametrize("has_open_handle", [False, True])
@pytest.mark.parametrize("fault", ["deleted", "emptied", "halved", "denied"])
def test_openslide_file_failure_raises_os_error(tmp_path, monkeypatch, fault, has_open_handle):
    path = write_leica(tmp_path / "a.scn", FIELD, (0, 0))
    slide = open_slide(path, None)
    if has_open_handle:
        slide.read_region(View(slide.area, 1), Box(0, 0, 9, 9))
    os.truncate(path, path.stat().st_size // 2 if fault == "halved" else 0)  # so that open handles fail too
    if fault == "deleted":
        path.unlink()
    elif fault == "denied":
        monkeypatch.setattr(type(path), "open", build_failing_function(errno.EACCES))
    message = {"deleted": "No such", "denied": "denied"}.get(fault, "shrank|no longer opens")
    with pytest.raises(OSError, match=message):
        read_full_image(slide)


def test_transparent_pixels_are_unscanned():
    rgba = np.dstack([FIELD, np.full((720, 720), 255, np.uint8)])
    rgba[:100] = 0
    region = read_full_image(open_array(rgba, 0.5))
    assert (region.rgb[:100] == 255).all()
    assert region.scanned.sum() == 620 * 720


@pytest.mark.parametrize("downsample", [1, 2, 3, 4, 8, 0.91, 1.1, 2.2, 5.5])
@pytest.mark.parametrize("lossless", [False, True])
def test_pixel_values_do_not_depend_on_box(tmp_path, lossless, downsample):
    slide = open_slide(write_aperio(tmp_path / "a.svs", FIELD[:717, :703], 0.125, lossless=lossless), None)
    grid = Grid(View(slide.area, downsample), 97, 61)
    full_image = read_full_image(slide, downsample).rgb
    for index in np.ndindex(grid.shape):
        box = grid.get_box(*index)
        rgb = slide.read_region(grid.view, box).rgb
        assert rgb.flags.c_contiguous
        error = np.abs(rgb.astype(int) - full_image[box.to_slices(grid.view.box)])
        assert error.max() <= (0 if downsample == int(downsample) else 1)


@pytest.mark.parametrize("downsample", [0.5, 0.91, 1.1, 1.7, 2, 2.2, 7.3])
def test_resampled_pixels_match_view_coordinates(downsample):
    ys, xs = np.mgrid[:400, :400] + 0.5
    blob = np.exp(-((xs - 331.3) ** 2 + (ys - 207.9) ** 2) / (2 * 12**2))
    rgb = np.dstack([np.rint(250 * blob).astype(np.uint8)] * 3)
    moments = cv2.moments(read_full_image(open_array(rgb, 0.5), downsample).rgb[..., 0])
    centre = np.array([moments["m10"], moments["m01"]]) / moments["m00"] + 0.5
    np.testing.assert_allclose(centre, np.divide((331.3, 207.9), downsample), atol=0.05)


def test_downsample_near_four_is_rounded(tmp_path):
    rgb = generate_pattern(1003, 2003)
    path = write_aperio(tmp_path / "a.svs", rgb, 0.5)
    assert openslide.OpenSlide(path).level_downsamples[1] > 4.005
    corrupt_tile(path, 0)  # level 0 is not needed
    expected = cv2.resize(rgb[:1000, :2000], (500, 250), interpolation=cv2.INTER_AREA)
    for slide, max_error in zip(open_with_both_readers(path), (9, 11), strict=True):
        actual = slide.read_region(View(slide.area, 4), Box(400, 150, 99, 99)).rgb
        assert np.abs(actual.astype(int) - expected[150:249, 400:499]).mean() < max_error
        assert read_full_image(slide, 4).scanned is None


def test_scene_gives_same_pixels_at_two_scan_resolutions(tmp_path):
    fine = render_field("tumour", size_um=200, mpp=0.25, seed=0)[0]
    coarse = cv2.resize(fine, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    slide = open_slide(write_aperio_rgb_jpeg(tmp_path / "a.svs", fine, mpp=0.25), None)
    view = View.from_area(slide.area, 0.5)
    assert np.abs(slide.read_region(view, view.box).rgb.astype(int) - coarse).mean() < 1.5


def test_large_single_level_is_read_in_bounded_chunks():
    sizes = []

    def read_box(box):
        sizes.append(box.width * box.height)
        rgb = np.zeros((box.height, box.width, 3), np.uint8)
        rgb[max(0, 3000 - box.y) :, max(0, 5000 - box.x) :] = 200
        return Region(rgb)

    rgb = read_full_image(Slide(ScanArea(0, 0, 8000, 4000, 0.25), [Level(8000, 4000, 1, read_box)]), 40).rgb
    assert max(sizes) <= 6_000_000
    assert (rgb[75:, 125:] == 200).all()
    assert np.count_nonzero(rgb[..., 0]) == 25 * 75


def test_scan_bounds_are_clipped_to_level0(tmp_path):
    area = open_slide(write_leica(tmp_path / "a.scn", FIELD, (3600, 1000)), None).area
    assert (area.x, area.width, area.height) == (3600, 400, len(FIELD))
