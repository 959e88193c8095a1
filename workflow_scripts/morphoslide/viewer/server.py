"""The report over HTTP, for one user on this machine, with tiles of the slides and of their nuclei."""

import io
import math
import secrets
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from flask import Flask, Response, abort, redirect, request, send_file
from werkzeug.wrappers import Response as AnyResponse

from morphoslide.core import hdf5
from morphoslide.core.classes import assign_cell_type_colours
from morphoslide.core.errors import InputError, UnreadableRegionError
from morphoslide.core.grid import Box, View
from morphoslide.extraction.nuclei_cache import OutlineIndex
from morphoslide.indices.summary import SlideSummary, read_type_indices
from morphoslide.report.pictures import OutlinePainter, save_jpeg
from morphoslide.slides.reader import Slide

TILE_PX = 512
# At zoom z, one tile pixel spans 2^-z level-0 pixels.
MIN_ZOOM = -8
MAX_ZOOM = 5
MAX_OUTLINE_MPP = 3.0  # tiles with more microns per pixel have no nuclear outlines
# Any port, since a tunnel may use another.
_ALLOWED_HOSTS = ("127.0.0.1", "localhost", "::1")
# Within results/, the tables that the pages link to.
_LINKED_FILES = ("slides.tsv", "patients.tsv", "evaluation/scores.tsv", "qupath/suggested/places.tsv")
_LINKED_SURVIVAL_FILES = ("patients.tsv", "risk_score.json")
_TILE_ROUTE = "<any(tissue, nuclei):kind>/<int(signed=True):zoom>/<int:column>/<int:row>"
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self' 'unsafe-inline' data:; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class SlideTiles:
    """Renders one slide's tiles. It is thread-safe."""

    def __init__(self, slide: Slide, cache: Path, summary: Path) -> None:
        self.slide = slide
        self._cache = cache
        self._summary = summary
        # The nuclei cache stays open for the lifetime of this object.
        self._open_files = ExitStack()
        self._painter_lock = threading.Lock()
        self._painter: OutlinePainter | None = None

    def render_tissue_tile(self, zoom: int, column: int, row: int) -> np.ndarray:
        """Return an RGB tile, white beyond the scanned area and grey if it cannot be decoded."""
        view = View(self.slide.area, 2.0**-zoom)
        rgb = np.full((TILE_PX, TILE_PX, 3), 255, np.uint8)
        x = column * TILE_PX
        y = row * TILE_PX
        box = Box(x, y, min(TILE_PX, view.width - x), min(TILE_PX, view.height - y))
        if box.width > 0 and box.height > 0:
            try:
                rgb[: box.height, : box.width] = self.slide.read_region(view, box).rgb
            except UnreadableRegionError:
                rgb[:] = 160
        return rgb

    def render_nuclei_tile(self, file: io.BytesIO, zoom: int, column: int, row: int) -> None:
        area = self.slide.area
        side = math.ceil(TILE_PX * 2.0**-zoom)
        mpp = area.mpp * 2.0**-zoom
        if mpp > MAX_OUTLINE_MPP or not (painter := self._get_painter()):
            abort(404)
        box = Box(area.x + column * side, area.y + row * side, side, side)
        painter.save(file, box, 2.0**zoom, thickness=1 if mpp > 0.3 else 2)

    def _get_painter(self) -> OutlinePainter | None:
        """Return the painter, which the first caller creates; None if the slide has no nuclei."""
        with self._painter_lock:
            if self._painter is None and (names := SlideSummary.load(self._summary).scope.cell_types):
                index = OutlineIndex(self._open_files.enter_context(hdf5.open_file(self._cache)))
                self._painter = OutlinePainter(
                    index, read_type_indices(self._summary), assign_cell_type_colours(names)
                )
            return self._painter


def create_report_app(results: Path, token: str, open_tiles: Callable[[str], SlideTiles]) -> Flask:
    """Create the app that serves the report in the directory `results`.

    `open_tiles` takes the stem of a slide's page, and raises InputError if the slide cannot be shown. `token`
    is the first component of every path: a cookie would also be sent to other users' ports on this machine.
    """
    app = Flask(__name__, static_folder=None)
    results = results.resolve()
    app.url_map.merge_slashes = False
    report = (results / "report").resolve()

    @app.before_request
    def check_host_and_token() -> None:
        request_token = request.path.split("/")[1].encode()
        is_local_host = urlsplit(f"//{request.host}").hostname in _ALLOWED_HOSTS
        if not is_local_host or not secrets.compare_digest(request_token, token.encode()):
            abort(403, "Open the address that `morphoslide view` printed.")

    @app.after_request
    def add_security_headers(response: Response) -> Response:
        response.headers.update(_SECURITY_HEADERS)
        return response

    def get_slide_tiles(stem: str) -> SlideTiles:
        if stem.startswith(".") or not (report / "slides" / stem / "overview.jpg").is_file():
            abort(404)
        return open_tiles(stem)

    @app.errorhandler(InputError)
    def report_input_error(error: InputError) -> Response:
        return Response(str(error), 409, mimetype="text/plain")

    @app.get(f"/{token}/")
    def redirect_to_index() -> AnyResponse:
        return redirect(f"/{token}/report/index.html")

    @app.get(f"/{token}/report/assets/served.js")
    def serve_mode_script() -> Response:
        return Response("const SERVED = true;\n", mimetype="text/javascript")

    @app.get(f"/{token}/report/slides/<stem>/problem")
    def describe_slide_problem(stem: str) -> Response:
        try:
            get_slide_tiles(stem)
        except InputError as error:
            return Response(str(error), mimetype="text/plain")
        return Response("", mimetype="text/plain")

    @app.get(f"/{token}/report/slides/<stem>/{_TILE_ROUTE}")
    def serve_tile(stem: str, kind: str, zoom: int, column: int, row: int) -> Response:
        if not MIN_ZOOM <= zoom <= (0 if kind == "tissue" else MAX_ZOOM) or max(column, row) >= 2**20:
            abort(404)
        slide_tiles = get_slide_tiles(stem)
        file = io.BytesIO()
        if kind == "tissue":
            save_jpeg(file, slide_tiles.render_tissue_tile(zoom, column, row))
        else:
            slide_tiles.render_nuclei_tile(file, zoom, column, row)
        return Response(file.getvalue(), mimetype="image/jpeg" if kind == "tissue" else "image/png")

    @app.get(f"/{token}/<path:name>")
    def serve_file(name: str) -> Response:
        if "\0" in name or len(name) > 250:
            abort(404)
        path = report / name.removeprefix("report/") if name.startswith("report/") else results / name
        if name.endswith("/"):
            path /= "index.html"
        path = path.resolve()
        if not path.is_file():
            abort(404)
        is_linked = path in [results / linked_file for linked_file in _LINKED_FILES] or (
            path.is_relative_to(results / "survival") and path.name in _LINKED_SURVIVAL_FILES
        )
        return send_file(path) if is_linked or path.is_relative_to(report) else abort(404)

    return app
