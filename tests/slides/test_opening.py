import copy
import struct
import zlib

import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image, ImageCms

from morphoslide.core.errors import SlideError
from morphoslide.core.grid import ScanArea, View
from morphoslide.slides.detection import detect_tissue
from morphoslide.slides.files import list_slide_files
from morphoslide.slides.reader import open_slide
from morphoslide.synthetic.aperio import write_aperio
from slide_files import (
    APERIO_DESCRIPTION,
    drop_tile,
    generate_pattern,
    overwrite_tags,
    write_leica,
    write_pages,
    write_tiled,
    write_ventana,
)

RGB = generate_pattern()
PLANES = np.moveaxis(RGB, 2, 0)
RESOLUTION_TAGS = {"resolution": (20000, 20000), "resolutionunit": "centimeter"}
OME_METADATA = {
    "PhysicalSizeX": 500,
    "PhysicalSizeY": 500,
    "PhysicalSizeXUnit": "nm",
    "PhysicalSizeYUnit": "nm",
}


def read_full_image(slide, downsample=1):
    view = View(slide.area, downsample)
    return slide.read_region(view, view.box).rgb


WRITERS = {
    "aperio": lambda path: write_aperio(path, RGB, 0.5, lossless=True),
    "uncompressed aperio": lambda path: write_tiled(
        path, RGB, tile=(240, 240), compression=None, description=APERIO_DESCRIPTION.format(0.5)
    ),
    "tiled": lambda path: write_tiled(path, RGB, **RESOLUTION_TAGS),
    "tiled planes": lambda path: write_tiled(path, PLANES, planarconfig="separate", **RESOLUTION_TAGS),
    "strips": lambda path: write_tiled(path, RGB, tile=None, compression="lzw", **RESOLUTION_TAGS),
    "strips of planes": lambda path: write_tiled(
        path, PLANES, tile=None, planarconfig="separate", **RESOLUTION_TAGS
    ),
    "ome": lambda path: write_tiled(path, RGB, ome=True, metadata=dict(OME_METADATA)),
    "ome channels": lambda path: write_tiled(
        path, PLANES, ome=True, photometric="minisblack", metadata=OME_METADATA | {"axes": "CYX"}
    ),
    "imagej": lambda path: tifffile.imwrite(
        path, RGB, imagej=True, resolution=(2, 2), metadata={"unit": "um"}
    ),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_open_slide_reads_pixels_and_mpp_of_tiff(tmp_path, kind):
    WRITERS[kind](tmp_path / "b {c} (2).tif")
    slide = open_slide(tmp_path / "b {c} (2).tif", None)
    assert slide.area == ScanArea(0, 0, 700, 500, pytest.approx(0.5))
    np.testing.assert_array_equal(read_full_image(slide), RGB)


@pytest.mark.parametrize(("suffix", "error"), [("png", 0), ("jpg", 3)])
def test_open_slide_ignores_dpi_of_png_and_jpeg(tmp_path, suffix, error):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(RGB).save(path, dpi=(50800, 50800), quality=95)
    with pytest.raises(SlideError, match=r"does not state its scale.*`mpp` column"):
        open_slide(path, None)
    assert np.abs(read_full_image(open_slide(path, 0.5)).astype(int) - RGB).mean() <= error


def test_open_slide_uses_ome_pyramid_and_ignores_label(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        tiff.write(np.zeros((900, 900, 3), np.uint8), metadata={"Name": "label image"})
        tiff.write(RGB, tile=(128, 128), subifds=1, metadata=dict(OME_METADATA))
        tiff.write(np.full((125, 175, 3), 77, np.uint8), tile=(128, 128), subfiletype=1)
    slide = open_slide(tmp_path / "a.ome.tif", None)
    np.testing.assert_array_equal(read_full_image(slide), RGB)
    assert (read_full_image(slide, 4) == 77).all()


def test_overview_excludes_aperio_label_and_macro(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.svs") as tiff:
        tiff.write(RGB | 64, tile=(128, 128), description=APERIO_DESCRIPTION.format(0.5), metadata=None)
        for name in ("thumbnail", "label", "macro"):
            black_image = np.zeros((125, 175, 3), np.uint8)
            tiff.write(
                black_image, description=f"Aperio Image Library\r\n{name}", metadata=None, subfiletype=1
            )
    slide = open_slide(tmp_path / "a.svs", None)
    assert detect_tissue(slide).overview.min() > 0
    assert read_full_image(slide, 4).min() > 0


def test_open_slide_uses_scan_bounds_as_area(tmp_path):
    slide = open_slide(write_leica(tmp_path / "a.scn", RGB, (1001, 300)), None)
    assert slide.area == ScanArea(1001, 300, 700, 500, 0.5)
    np.testing.assert_array_equal(read_full_image(slide), RGB)


def test_icc_profile_is_ignored_in_regions_and_overview(tmp_path):
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    red = profile.index(b"rXYZ")
    blue = profile.index(b"bXYZ")
    profile[red], profile[blue] = profile[blue], profile[red]  # applying it would swap the two
    path = write_tiled(
        tmp_path / "a.svs", RGB, description=APERIO_DESCRIPTION.format(0.5), iccprofile=bytes(profile)
    )
    slide = open_slide(path, None)
    np.testing.assert_array_equal(read_full_image(slide), RGB)
    np.testing.assert_array_equal(detect_tissue(slide).overview, RGB)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"description": "Aperio Image Library\r\n|AppMag = 20"}, "does not state its scale"),
        ({}, "does not state its scale"),
        ({"resolution": (72, 72), "resolutionunit": "inch"}, "352.8 um per pixel, which is implausible"),
        ({"description": APERIO_DESCRIPTION.format(0.025)}, "implausibly fine"),
        ({"description": APERIO_DESCRIPTION.format(4)}, "too coarse"),
        ({"description": APERIO_DESCRIPTION.format(0)}, "implausibl"),
        (
            {"resolution": (20000, 40000), "resolutionunit": "centimeter"},
            "0.5 x 0.25 um, which are not square",
        ),
    ],
)
def test_open_slide_requires_mpp_if_file_value_is_unusable(tmp_path, options, reason):
    path = write_tiled(tmp_path / "a.tif", RGB, **options)
    with pytest.raises(SlideError, match=f"{reason}.*`mpp` column"):
        open_slide(path, None)
    assert open_slide(path, 0.25).area.mpp == 0.25
    with pytest.raises(SlideError, match=r"`mpp` given .* is 20"):
        open_slide(path, 20)


@pytest.mark.parametrize(
    ("unit", "pixels"),
    [
        *[
            (unit, 2)
            for unit in ("microns", "Micron", "micrometer", "Micrometres", "\\u00B5m", "\u00b5m", "uM")
        ],
        *[("nm", 0.002), ("millimeters", 2000), ("inch", 50800)],
    ],
)
def test_open_slide_parses_imagej_unit_spellings(tmp_path, unit, pixels):
    # ImageJ writes the micro sign as an escape with one backslash, which tifffile's `metadata` would double.
    description = f"ImageJ=1.54f\nunit={unit}\n".encode("latin-1")
    scale = {"resolution": (pixels, pixels), "resolutionunit": "none"}
    tifffile.imwrite(tmp_path / "a.tif", RGB, description=description, metadata=None, **scale)
    assert description in (tmp_path / "a.tif").read_bytes()
    assert open_slide(tmp_path / "a.tif", None).area.mpp == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("description", "per_inch"),
    [
        ("ImageJ=\nhyperstack=true\nimages=3\nchannels=3\nslices=1\nframes=1", 50800),  # from bfconvert
        ("ImageJ=1.11a\nimages=1\nunit=micron", 50.8),  # from libvips
        ("ImageJ=1.11a\nimages=1\nunit=micron", 50800),  # from libvips, with --xres
        ('{"shape": [500, 700, 3]}', 50800),
    ],
)
def test_open_slide_reads_pyramid_with_copied_description(tmp_path, description, per_inch):
    scale = {"resolution": (per_inch, per_inch), "resolutionunit": "inch", "software": False}
    levels = [RGB, RGB[::8, ::8], RGB[::4, ::4]]
    slide = open_slide(write_pages(tmp_path / "a.tif", levels, [description] * 3, **scale), None)
    assert slide.area.mpp == pytest.approx(0.5)
    np.testing.assert_array_equal(read_full_image(slide), RGB)
    np.testing.assert_array_equal(read_full_image(slide, 4), levels[2])


@pytest.mark.parametrize(
    "options",
    [
        {"description": APERIO_DESCRIPTION.format(0.5)},
        {"description": APERIO_DESCRIPTION.format(0.5), "tile": None},
        {"ome": True, "metadata": OME_METADATA},
    ],
)
def test_open_slide_requires_mpp_if_description_and_tags_conflict(tmp_path, options):
    def write_slide(mpp):
        scale = {"resolution": (1e4 / mpp, 1e4 / mpp), "resolutionunit": "centimeter"}
        return write_tiled(tmp_path / "a.tif", RGB, **copy.deepcopy(options), **scale)

    for tag_mpp in (0.25, 1, 4):
        with pytest.raises(SlideError, match=f"two scales: 0.5 .* and {tag_mpp} in .*`mpp` column"):
            open_slide(write_slide(tag_mpp), None)
        slide = open_slide(write_slide(tag_mpp), 1)
        assert (slide.area.mpp, slide.file_mpp) == (1, None)
    for rounded_or_default in (0.502, 25400 / 72, 25400 / 300):
        assert open_slide(write_slide(rounded_or_default), None).area.mpp == pytest.approx(0.5)


@pytest.mark.parametrize("steps", [(1,), (1, 4)])
def test_open_slide_selects_focused_plane(tmp_path, steps):
    def write_slide(offsets):
        images = [(RGB // 2 if offset else RGB)[::step, ::step] for offset in offsets for step in steps]
        descriptions = [
            f"{APERIO_DESCRIPTION.format(0.5)}|OffsetZ = {offset}" for offset in offsets for _ in steps
        ]
        return write_pages(tmp_path / "a.svs", images, descriptions)

    slide = open_slide(write_slide([-4, 0, 4]), None)
    assert (slide.file_mpp, slide.objective) == (0.5, 20)
    for step in steps:
        np.testing.assert_array_equal(read_full_image(slide, step), RGB[::step, ::step])
    with pytest.raises(SlideError, match="2 focal planes"):
        open_slide(write_slide([-2, 2]), None)


def test_open_slide_reports_imagej_stack(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([RGB] * 3), imagej=True, metadata={"axes": "ZYXS"})
    with pytest.raises(SlideError, match="3 focal planes"):
        open_slide(tmp_path / "a.tif", 0.5)


def test_sparse_tiff_area_matches_openslide(tmp_path):
    path = write_tiled(tmp_path / "a.tif", RGB, tile=(256, 256), **RESOLUTION_TAGS)
    for index in (0, 1, 2, 3):
        drop_tile(path, index)
    slide = open_slide(path, None)
    assert slide.area == ScanArea(256, 256, 444, 244, 0.5)
    np.testing.assert_array_equal(read_full_image(slide), RGB[256:, 256:])


def test_open_slide_reports_unsupported_file_as_not_damaged(tmp_path, monkeypatch):
    def assert_unsupported(name, cause):
        with pytest.raises(
            SlideError, match=f"not in a supported format.*{cause}.*(Convert|Export) it"
        ) as error:
            open_slide(tmp_path / name, 0.5)
        assert "damaged" not in str(error.value).replace(str(tmp_path), "")

    write_ventana(tmp_path / "a.bif", RGB)
    assert_unsupported("a.bif", "LEFT")
    write_tiled(tmp_path / "a.vsi", RGB)
    assert_unsupported("a.vsi", "Olympus")
    overwrite_tags(write_tiled(tmp_path / "a.tif", RGB), Compression=34661)
    assert_unsupported("a.tif", "JBIG")
    for name, vendor in (("a.iSyntax", "Philips"), ("a.kfb", "KFBIO")):
        (tmp_path / name).write_bytes(b"pixels")
        assert_unsupported(name, vendor)

    def raise_jpeg_xr_error(path):
        raise openslide.OpenSlideError("JPEG XR compression is not supported")

    (tmp_path / "a.czi").write_bytes(b"ZISRAWFILE".ljust(999, b"\0"))
    monkeypatch.setattr(openslide.OpenSlide, "__init__", lambda _, path: raise_jpeg_xr_error(path))
    assert_unsupported("a.czi", "JPEG XR")


def test_open_slide_reports_truncated_vendor_file(tmp_path):
    path = write_ventana(tmp_path / "a.bif", RGB)
    path.write_bytes(path.read_bytes()[:-999])
    (tmp_path / "a.czi").write_bytes(b"ZISRAWFILE".ljust(40, b"\0"))
    for name in ("a.bif", "a.czi"):
        with pytest.raises(SlideError, match="truncated"):
            open_slide(tmp_path / name, 0.5)


def test_open_slide_raises_os_error_if_file_disappears(tmp_path, monkeypatch):
    path = write_leica(tmp_path / "a.scn", RGB, (0, 0))
    monkeypatch.setattr(openslide.OpenSlide, "detect_format", lambda _: path.unlink() or "leica")
    with pytest.raises(FileNotFoundError):
        open_slide(path, None)


def test_open_slide_ignores_objective_for_mpp(tmp_path):
    path = write_tiled(tmp_path / "a.svs", RGB, description=APERIO_DESCRIPTION.format(0.23))
    assert open_slide(path, None).area.mpp == pytest.approx(0.23)


def test_open_slide_reports_specific_reason_for_unusable_file(tmp_path):
    (tmp_path / "empty.svs").touch()
    (tmp_path / "text.svs").write_text("<html>Not found</html>")
    (tmp_path / "zeros.svs").write_bytes(bytes(1000))
    (tmp_path / "directory").mkdir()
    (tmp_path / "scan.dcm").write_bytes(bytes(128) + b"DICM" + bytes(99))
    Image.fromarray(RGB).save(tmp_path / "lone.mrxs", "JPEG")
    Image.fromarray(RGB[..., 0]).save(tmp_path / "grey.png")
    write_tiled(tmp_path / "deep.tif", RGB.astype(np.uint16))
    write_tiled(tmp_path / "stack.tif", np.stack([RGB] * 2), ome=True, metadata={"axes": "ZYXS"})
    with tifffile.TiffWriter(tmp_path / "scenes.ome.tif") as tiff:
        tiff.write(RGB)
        tiff.write(RGB[:400])
    reasons = {
        "missing.svs": "does not exist",
        "empty.svs": "is empty",
        "text.svs": "not in a supported format",
        "zeros.svs": "truncated or damaged",
        "directory": "directory with 0 DICOM slides",
        "scan.dcm": "is DICOM, but",
        "lone.mrxs": "MIRAX slide without its data",
        "grey.png": "8-bit RGB.*grey",
        "deep.tif": "8-bit RGB.*uint16",
        "stack.tif": "holds 2 focal planes",
        "scenes.ome.tif": "several images",
    }
    for name, reason in reasons.items():
        with pytest.raises(SlideError, match=reason):
            open_slide(tmp_path / name, 0.5)


@pytest.mark.parametrize("retained_fraction", [0.0001, 0.1, 0.6, 0.99])
@pytest.mark.parametrize("kind", ["aperio", "tiled", "strips", "ome", "png", "jpeg"])
def test_open_slide_reports_truncated_file(tmp_path, kind, retained_fraction):
    path = tmp_path / "a"
    WRITERS.get(kind, lambda path: Image.fromarray(RGB).save(path, kind))(path)
    data = path.read_bytes()
    path.write_bytes(data[: max(6, int(len(data) * retained_fraction))])
    with pytest.raises(SlideError, match="truncated"):
        open_slide(path, 0.5)


def test_corrupt_header_raises_only_slide_error(tmp_path):
    rng = np.random.default_rng(0)
    rejection_count = 0
    for kind in ("aperio", "tiled", "strips", "ome"):
        WRITERS[kind](tmp_path / "good")
        for _ in range(40):
            data = bytearray((tmp_path / "good").read_bytes())
            data[rng.integers(4, 260)] = rng.choice([0, 1, 7, 255])
            (tmp_path / "bad").write_bytes(data)
            try:
                slide = open_slide(tmp_path / "bad", 0.5)
                slide.read_region(View(slide.area, 1), View(ScanArea(0, 0, 1, 1, 0.5), 1).box)
            except SlideError:
                rejection_count += 1
    assert rejection_count > 10


@pytest.mark.parametrize("side", [13_100, 100_000])
def test_open_slide_rejects_huge_untiled_image_from_header(tmp_path, side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    png = b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + zlib.crc32(header).to_bytes(4) + b"\0\0\0\0IDAT"
    (tmp_path / "a.png").write_bytes(png)
    write_tiled(tmp_path / "a.tif", RGB, tile=None)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+b") as tiff:
        for tag in ("ImageWidth", "ImageLength"):
            tiff.pages[0].tags[tag].overwrite(side)
    for name in ("a.png", "a.tif"):
        with pytest.raises(SlideError, match=r"170 million pixels.*tiled"):
            open_slide(tmp_path / name, 0.5)


def test_xml_entities_in_ome_metadata_are_not_expanded(tmp_path):
    write_tiled(tmp_path / "a.tif", RGB, ome=True, metadata=dict(OME_METADATA))
    xml = tifffile.tiffcomment(tmp_path / "a.tif").replace("?>", '?><!DOCTYPE OME [<!ENTITY a "b">]>', 1)
    tifffile.tiffcomment(tmp_path / "a.tif", xml.encode())
    with pytest.raises(SlideError, match="Entities"):
        open_slide(tmp_path / "a.tif", None)


def test_list_slide_files_finds_companions(tmp_path):
    names = (
        "m.mrxs m/Slidedat.ini m/Data0.dat d/1.dcm d/2.DCM d/notes.txt v.vms v(1,0).jpg v.opt v2.jpg a.svs"
    )
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def list_relative_paths(name):
        return [str(file.relative_to(tmp_path)) for file in list_slide_files(tmp_path / name)]

    assert list_relative_paths("m.mrxs") == ["m.mrxs", "m/Data0.dat", "m/Slidedat.ini"]
    assert list_relative_paths("d/2.DCM") == ["d/2.DCM", "d/1.dcm"]
    assert list_relative_paths("d") == ["d", "d/1.dcm", "d/2.DCM", "d/notes.txt"]
    assert list_relative_paths("v.vms") == ["v.vms", "v(1,0).jpg", "v.opt"]
    assert list_relative_paths("a.svs") == ["a.svs"]
    assert list_relative_paths("gone/x.mrxs") == ["gone/x.mrxs"]
