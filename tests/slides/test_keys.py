"""The keys by which a stored model recognises its training slides."""

import hashlib

import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from morphoslide.slides.files import compute_file_keys, compute_pixel_key, compute_slide_keys
from slide_files import APERIO_DESCRIPTION, write_dicom, write_pages, write_tiled


def generate_noise(seed=0):
    """Return 500 x 700 RGB pixels that do not depend on any library's version."""
    data = hashlib.shake_128(bytes([seed])).digest(500 * 700 * 3)
    return np.frombuffer(data, np.uint8).reshape(500, 700, 3)


def write_png(path, rgb, comment):
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Comment", comment)
    Image.fromarray(rgb).save(path, "PNG", pnginfo=metadata)


# The length of `comment` changes the offset of the pixel data.
WRITERS = {
    "jpeg tiles": lambda path, rgb, comment: write_tiled(path, rgb, compression="jpeg", description=comment),
    "raw tiles": lambda path, rgb, comment: write_tiled(path, rgb, compression=None, description=comment),
    "one strip": lambda path, rgb, comment: tifffile.imwrite(path, rgb, description=comment),
    "png": write_png,
    "jpeg": lambda path, rgb, comment: Image.fromarray(rgb).save(path, "JPEG", comment=comment),
    "dicom": lambda path, rgb, comment: write_dicom(path, [rgb], mpp=1 / len(comment)),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_pixel_key_depends_on_pixels_and_not_on_header(tmp_path, kind):
    WRITERS[kind](tmp_path / "original", generate_noise(), "Patient Jane Doe, born 1950-01-01")
    WRITERS[kind](tmp_path / "edited", generate_noise(), "none")
    WRITERS[kind](tmp_path / "other", generate_noise(seed=1), "none")
    original, edited, other = (
        set(compute_slide_keys(tmp_path / name)) for name in ("original", "edited", "other")
    )
    assert original & edited == {compute_pixel_key(tmp_path / "original")}
    assert not other & (original | edited)


def test_pixel_key_survives_deidentification(tmp_path):
    rgb = generate_noise()
    description = APERIO_DESCRIPTION.format(0.5)
    path = write_pages(tmp_path / "a.svs", [rgb, rgb[:99, :99]], [f"{description}|User = Doe", "label"])
    file_key, pixel_key = compute_slide_keys(path)
    tifffile.tiffcomment(path, f"{description}|User = removed by de-identification")
    assert compute_file_keys(path) != [file_key]
    assert compute_pixel_key(path) == pixel_key
    assert compute_pixel_key(write_pages(tmp_path / "b.svs", [rgb], [description])) == pixel_key


def test_pixel_keys_keep_their_stored_values(tmp_path):
    (tmp_path / "a.dcm").write_bytes(generate_noise().tobytes())
    assert compute_pixel_key(tmp_path / "a.dcm") == "a0abedcea8d2f890"
    tiff_path = write_tiled(tmp_path / "a.tif", generate_noise(), compression=None)
    assert compute_pixel_key(tiff_path) == "67981b940ee5e04d"


@pytest.mark.parametrize("kind", WRITERS)
def test_blank_slide_has_no_pixel_key(tmp_path, kind):
    WRITERS[kind](tmp_path / "blank", np.full((1500, 1700, 3), (243, 238, 241), np.uint8), "none")
    assert compute_slide_keys(tmp_path / "blank") == compute_file_keys(tmp_path / "blank")


@pytest.mark.parametrize(
    "content", [b"", b"text", b"II*\0", b"II*\0" + bytes(99), b"II+\0\x08\0\0\0" + b"\xff" * 99]
)
def test_malformed_file_has_only_a_file_key(tmp_path, content):
    (tmp_path / "a.svs").write_bytes(content)
    assert compute_pixel_key(tmp_path / "a.svs") == ""
    assert len(compute_slide_keys(tmp_path / "a.svs")) == 1


def test_corrupt_tiff_header_does_not_raise(tmp_path):
    content = write_tiled(tmp_path / "valid.tif", generate_noise()[:200, :200]).read_bytes()
    for offset in range(4, 260, 5):
        for value in (b"\0", b"\x07", b"\xff"):
            (tmp_path / "corrupt.tif").write_bytes(content[:offset] + value + content[offset + 1 :])
            assert len(compute_pixel_key(tmp_path / "corrupt.tif")) in (0, 16)


def test_missing_slide_has_no_keys(tmp_path):
    assert compute_slide_keys(tmp_path / "missing.svs") == []
