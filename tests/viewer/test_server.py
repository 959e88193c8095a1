"""`morphoslide view`: access control, the served files, and the alignment of the outlines."""

import http.client
import io
import os
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import cv2
import numpy as np
import psutil
import pytest
from PIL import Image
from scipy import ndimage

from morphoslide import analysis
from morphoslide.cli import main
from morphoslide.core.classes import IndexSettings
from morphoslide.core.grid import Box, View
from morphoslide.nuclei.segmenters import SegmentationSettings, load_weights
from morphoslide.slides.reader import open_array, open_slide
from morphoslide.synthetic.aperio import write_aperio
from morphoslide.synthetic.render import render_field
from morphoslide.viewer.server import TILE_PX, SlideTiles
from reports import serve_report
from slide_files import write_leica

TILE = "slides/synthetic01/tissue/0/1/1"


@pytest.fixture(scope="module")
def study(report, tmp_path_factory):
    return shutil.copytree(report.parents[1], tmp_path_factory.mktemp("served") / "study")


@pytest.fixture(scope="module")
def address(study):
    with serve_report(study) as address:
        yield urlsplit(address)


def send_request(address, path, method="GET", **headers):
    """Send `path` unmodified, relative to the report's directory unless it starts with a slash."""
    connection = http.client.HTTPConnection(address.netloc)
    connection.request(method, path if path.startswith("/") else address.path + path, headers=headers)
    response = connection.getresponse()
    return response.status, response.read()


def test_server_serves_report_and_slide_pixels(address, study):
    assert send_request(address, "index.html") == (200, (study / "results/report/index.html").read_bytes())
    assert send_request(address, address.path.replace("report/", "survival/patients.tsv"))[0] == 200
    slide = open_slide(study / "slides/synthetic01.svs", None)
    expected = slide.read_region(View(slide.area, 1), Box(*[TILE_PX] * 4)).rgb
    assert (
        np.abs(
            np.asarray(Image.open(io.BytesIO(send_request(address, TILE)[1]))) - expected.astype(int)
        ).mean()
        < 4
    )


def test_server_listens_on_loopback_only_with_new_token_per_start(address, study):
    listening = [
        connection.laddr.ip
        for child in psutil.Process().children()
        for connection in child.net_connections()
        if connection.laddr.port == address.port
    ]
    assert set(listening) == {"127.0.0.1"}
    with serve_report(study) as other:
        assert urlsplit(other).path != address.path


@pytest.mark.parametrize("start", ["/", "/report/", "/wrong/report/", "//report/", "/%C3%A9/report/"])
def test_requests_without_the_token_are_refused(address, start):
    assert {send_request(address, start + name)[0] for name in ("index.html", TILE, "")} == {403}


def test_only_local_host_names_are_answered_on_any_port(address):
    for host in ("localhost:9000", "127.0.0.1", "[::1]:80"):
        assert send_request(address, TILE, Host=host)[0] == 200
    for host in (
        "example.test",
        "localhost.example.test",
        "127.0.0.1@example.test",
        "example.test@localhost",
        "[",
        "",
    ):
        assert send_request(address, TILE, Host=host)[0] in (400, 403), host


def test_server_refuses_other_paths_and_methods(address, study, tmp_path):
    (tmp_path / "secret.txt").write_text("secret")
    (study / "results/report/link.txt").symlink_to(tmp_path / "secret.txt")
    paths = [
        "../../config/clinical.tsv",
        "..%2F..%2Fconfig/clinical.tsv",
        "%2e%2e/model.h5",
        "link.txt",
        "a%00",
        "x" * 999,
    ]
    paths += [
        "../../slides/synthetic01.svs",
        "slides/../tissue/0/0/0",
        "slides/lost/tissue/0/0/0",
        "slides/synthetic01/label/0/0/0",
    ]
    paths += [
        "slides/synthetic01/tissue/-99/0/0",
        "slides/synthetic01/nuclei/-8/0/0",
        "slides/synthetic01/tissue/0/-1/0",
    ]
    paths += [
        address.path.replace("report/", name)
        for name in ("model.h5", f"{tmp_path}/secret.txt", f"report/{tmp_path}/secret.txt")
    ]
    assert {path: send_request(address, path)[0] for path in paths} == dict.fromkeys(paths, 404)
    assert send_request(address, "index.html", "POST")[0] == 405


def test_missing_or_changed_slide_or_stale_cache_gives_message_and_no_tiles(address, study):
    def get_problem():
        text = send_request(address, "slides/synthetic02/problem")[1].decode()
        assert send_request(address, "slides/synthetic02/nuclei/0/0/0")[0] == (409 if text else 200)
        return text

    slide = study / "slides/synthetic02.svs"
    assert get_problem() == ""
    slide.rename(study / "away")
    assert "is missing" in get_problem()
    shutil.copy(study / "slides/synthetic03.svs", slide)
    assert "has changed" in get_problem()
    (study / "away").rename(slide)
    assert get_problem() == ""
    os.utime(study / "results/nuclei/unet/synthetic02.h5")
    assert "out of date" in get_problem()


def test_view_reports_missing_report_and_occupied_port(study, tmp_path, capsys):
    assert main(["view", str(tmp_path)]) == 1
    assert "no report" in capsys.readouterr().err
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        assert main(["view", str(study), "--port", str(occupied_socket.getsockname()[1])]) == 1
    assert "cannot be used" in capsys.readouterr().err


def analyse_slide(slide, directory):
    """Write the slide's nuclei cache and summary to `directory`, and return their paths."""
    cache = directory / "cache.h5"
    summary = directory / "summary.h5"
    tissue = analysis.find_tissue(slide)
    analysis.extract_features(
        cache, slide, tissue, SegmentationSettings("unet", load_weights("unet"), 0.5), 200
    )
    cell_types = analysis.classify_nuclei(cache, None, IndexSettings())
    analysis.summarise_slide(cache, tissue, None, cell_types, IndexSettings()).save(summary, cell_types)
    return cache, summary


def test_concurrent_first_requests_all_receive_outlines(tmp_path):
    slide = open_array(render_field("stroma", size_um=200, mpp=0.5)[0], 0.5)
    paths = analyse_slide(slide, tmp_path)
    barrier = threading.Barrier(4)

    def render_tile(tiles):
        barrier.wait()
        tiles.render_nuclei_tile(file := io.BytesIO(), 0, 0, 0)
        return file.getvalue()

    SlideTiles(slide, *paths).render_nuclei_tile(expected := io.BytesIO(), 0, 0, 0)
    with ThreadPoolExecutor(barrier.parties) as pool:
        for _ in range(10):
            assert set(pool.map(render_tile, [SlideTiles(slide, *paths)] * barrier.parties)) == {
                expected.getvalue()
            }


@pytest.mark.parametrize(("mpp", "corner"), [(0.5, None), (0.25, None), (0.263, None), (0.5, (700, 300))])
def test_outlines_align_with_nuclei_across_tiles_and_blocks(tmp_path, mpp, corner):
    rgb, truth = render_field("stroma", size_um=300, mpp=mpp)
    path = tmp_path / ("slide.scn" if corner else "slide.svs")
    if corner:
        write_leica(path, rgb, corner)
    else:
        write_aperio(path, rgb, mpp)
    slide = open_slide(path, mpp)
    assert (slide.area.x, slide.area.y) == (corner or (0, 0))
    tiles = SlideTiles(slide, *analyse_slide(slide, tmp_path))

    def read_outline_tile(*tile_address):
        tiles.render_nuclei_tile(file := io.BytesIO(), *tile_address)
        return np.asarray(Image.open(file))

    def stitch_tiles(read_tile, count):
        return np.vstack(
            [np.hstack([read_tile(column, row) for column in range(count)]) for row in range(count)]
        )

    rendered = stitch_tiles(lambda *position: tiles.render_tissue_tile(0, *position), 3)[
        : len(rgb), : len(rgb)
    ]
    assert np.abs(rendered.astype(int) - rgb).mean() < 5
    filled_outlines = ndimage.binary_fill_holes(
        stitch_tiles(lambda *position: read_outline_tile(1, *position), 5)
    )[: 2 * len(rgb), : 2 * len(rgb)]
    actual_mask = cv2.resize(filled_outlines.astype(np.float32), truth.shape)
    expected_mask = (truth > 0).astype(np.float32)
    assert (actual_mask * expected_mask).sum() > 0.85 * expected_mask.sum()
    assert np.abs(cv2.phaseCorrelate(actual_mask, expected_mask)[0]).max() * mpp < 0.2
