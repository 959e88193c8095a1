"""Read outlines from GeoJSON, HoVer-Net or CellViT. Their vertices are spooled to a temporary file."""

import gzip
import math
import re
import zlib
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, TextIO

import ijson
import numpy as np

from morphoslide.annotations.geojson_features import (
    MAX_NESTING,
    build_nesting_error,
    get_feature_class,
    get_object_kind,
    is_missing_core,
    parse_classification,
    walk_features,
)
from morphoslide.annotations.geometry import GeometryBuilder, repair_polygons
from morphoslide.annotations.regions import Shape
from morphoslide.core.compiled import compile_kernel
from morphoslide.core.errors import InputError
from morphoslide.core.grid import Box, ScanArea, View
from morphoslide.nuclei.columns import MAX_TYPE_COUNT

# Scanners' pixel sizes lie within this factor of 10 um divided by their nominal magnification.
NOMINAL_MPP_TOLERANCE = 1.15
MAX_OBJECT_MEGABYTES = 64
MAX_WIDTH_UM = 64.0  # a wider outline is not a nucleus
_HOVERNET, _CELL_WITHOUT_NUCLEUS, _ANNOTATION, _NUCLEUS, _UNSPECIFIED, _TILE, _CORE = range(7)
_KINDS = {
    "detection": _NUCLEUS,
    "cell": _CELL_WITHOUT_NUCLEUS,
    "annotation": _ANNOTATION,
    "tile": _TILE,
    "tmacore": _CORE,
}
_OBJECT_MEMBERS = ("features", "nuc", "cells", "geometry", "coordinates")
_RING_END = np.full((1, 2), np.nan)
_CHUNK_SIZE = 2**14
_NOT_FINITE = re.compile("NaN|-Infinity|Infinity")
_PARTIAL_TOKENS = ("-", "N", "Na", *("Infinity"[:length] for length in range(1, 8)))


@dataclass(frozen=True)
class Polygons:
    """Vertex v lies at v * scale + shift, in level-0 pixels from the scanned area's corner."""

    vertices: np.ndarray  # rows of (x, y); rings are closed, and a row of NaN follows each
    spans: np.ndarray  # the rows of each nucleus: first, and one past the last
    boxes: np.ndarray  # left, top, right, bottom, already scaled and shifted
    scale: float
    shift: tuple[float, float]
    margin: float  # how far a nucleus extends beyond its polygon, in level-0 pixels
    is_geojson: bool  # if so, the origin is one of the two that QuPath uses
    types: np.ndarray  # each nucleus's index in `type_names`
    type_names: tuple[str, ...]  # "" for nuclei without a type
    regions: tuple[Shape, ...] = ()  # the annotations and TMA cores around the nuclei, before `shift`

    @classmethod
    def from_vertices(
        cls,
        vertices: np.ndarray,
        spans: np.ndarray,
        types: np.ndarray,
        names: list[str],
        scale: float,
        margin: float,
        *,
        is_geojson: bool,
    ) -> Polygons:
        used_indices, types = np.unique(types, return_inverse=True)
        boxes = _compute_bounds(vertices, spans) * scale + np.repeat([-margin, margin], 2)
        return cls(
            vertices,
            spans,
            np.asfortranarray(boxes),
            scale,
            (0.0, 0.0),
            margin,
            is_geojson,
            types.astype(np.uint8),
            tuple(names[index] for index in used_indices),
        )

    def translate_outlines(self, x: float, y: float) -> Polygons:
        boxes = np.asfortranarray(self.boxes + np.array([x, y, x, y]))
        return replace(self, boxes=boxes, shift=(self.shift[0] + x, self.shift[1] + y))

    def select_outlines(self, selection: np.ndarray) -> Polygons:
        return replace(
            self,
            spans=self.spans[selection],
            types=self.types[selection],
            boxes=np.asfortranarray(self.boxes[selection]),
        )

    def find_near_box(self, view: View, box: Box) -> np.ndarray:
        """Return the indices of the nuclei that overlap `box`, in the order of `rasterise_box`'s ids."""
        left, top, right, bottom = np.array([box.x, box.y, box.right, box.bottom]) * view.downsample
        indices = np.flatnonzero((self.boxes[:, 3] > top) & (self.boxes[:, 1] < bottom))
        return indices[(self.boxes[indices, 2] > left) & (self.boxes[indices, 0] < right)]

    def rasterise_box(self, view: View, box: Box) -> np.ndarray:
        """Return int32 ids, from 1, of the pixels of `box` whose centres lie in a nucleus.

        Where two nuclei overlap, the later one is used.
        """
        # A contour through pixel centres omits the outer half of those pixels. Four shifted copies restore
        # it, by dilating the polygon with a diamond of radius `margin`.
        directions = [(1, 0), (-1, 0), (0, 1), (0, -1)] if self.margin else [(1, 0)]
        shifts = self.shift + self.margin * np.array(directions)
        labels = np.zeros((box.height, box.width), np.int32)
        scale = self.scale / view.downsample
        shifts = shifts / view.downsample
        _fill_polygons(
            labels, box.x, box.y, self.vertices, self.spans[self.find_near_box(view, box)], scale, shifts
        )
        return labels


def read_polygons(path: Path, area: ScanArea, objective: float | None) -> Polygons:
    """Read the nuclei at `path`, relative to `area`. GeoJSON is assumed to have the same origin.

    `objective` is the slide's nominal magnification, if known. Raises InputError if the file is invalid or
    ambiguous.
    """
    ends = array("q", [0])
    kinds = array("b")
    types = array("i")
    type_indices = dict[str, int]()
    regions = []
    max_width = MAX_WIDTH_UM / area.mpp
    with TemporaryFile() as spool:
        for kind, rings, name in _parse_objects(path, max_width):
            if kind in (_ANNOTATION, _CORE, _UNSPECIFIED) and _measure_width(rings) > max_width:
                regions.append(Shape(name, repair_polygons([GeometryBuilder().build_polygon(rings)])))
            # Each ring is closed, whether or not it was, and separated from the next.
            if parts := [part for ring in rings if len(ring) >= 3 for part in (ring, ring[:1], _RING_END)]:
                vertices = np.concatenate(parts)
                spool.write(vertices.tobytes())
                ends.append(ends[-1] + len(vertices))
                kinds.append(kind)
                types.append(type_indices.setdefault(name, len(type_indices)))
        if set(kinds) <= {_CORE}:
            raise InputError("it holds no outlines. Export the detections or cells, as polygons.")
        spool.flush()
        vertices = np.asarray(np.memmap(spool, np.float64, "r", shape=(ends[-1], 2)))
    nuclear_kinds = _select_nuclear_kinds(Counter(kinds))
    is_nucleus = np.isin(kinds, list(nuclear_kinds))
    spans = np.column_stack([ends[:-1], ends[1:]])[is_nucleus]
    nuclear_types = np.array(types)[is_nucleus]
    type_names = list(type_indices)
    if (type_count := len(np.unique(nuclear_types))) > MAX_TYPE_COUNT:
        raise InputError(
            f"its nuclei have {type_count} classes, and at most {MAX_TYPE_COUNT} can be cell types."
        )
    if _HOVERNET not in nuclear_kinds:
        polygons = Polygons.from_vertices(
            vertices, spans, nuclear_types, type_names, 1.0, 0.0, is_geojson=True
        )
        return replace(polygons, regions=tuple(region for region in regions if not region.geometry.is_empty))
    with _open_json(path) as file:
        scale = _compute_hovernet_scale(
            next(ijson.items(file, "mag", use_float=True), None), objective, area.mpp
        )
    # HoVer-Net's contours join the centres of the outermost pixels, relative to the origin of level 0.
    polygons = Polygons.from_vertices(
        vertices, spans, nuclear_types, type_names, scale, scale / 2, is_geojson=False
    )
    return polygons.translate_outlines(scale / 2 - area.x, scale / 2 - area.y)


def _select_nuclear_kinds(counts: Counter[int]) -> set[int]:
    """Return the object kinds that are nuclei, given the `counts` of each kind in a file.

    Annotations or tiles are nuclei only in a file without detections, as CellViT and HoVer-NeXt write.
    """
    if counts[_CELL_WITHOUT_NUCLEUS] and not counts[_NUCLEUS]:
        raise InputError("its cells have no nucleusGeometry, and a cell's outline is not its nucleus's.")
    return counts.keys() & {_HOVERNET, _NUCLEUS, _UNSPECIFIED} or {
        max(_ANNOTATION, _TILE, key=counts.__getitem__)
    }


def _measure_width(rings: list[np.ndarray]) -> float:
    vertices = np.concatenate([np.empty((0, 2)), *rings])
    return float(np.ptp(vertices, axis=0).max()) if len(vertices) else 0.0


def _compute_hovernet_scale(magnification: Any, objective: float | None, mpp: float) -> float:
    """Return level-0 pixels per HoVer-Net pixel. `magnification` is None if it ran on a plain image."""
    if magnification is None:
        return 1.0
    if type(magnification) not in (int, float) or not 5 <= magnification <= 100:
        raise InputError(f"its magnification, mag, is {magnification!r:.40}, not a number such as 40.")
    if objective:  # HoVer-Net takes this for level 0's magnification, whatever the size of its pixels
        return objective / magnification
    nominal = 10 * 2.0 ** round(-math.log2(mpp))
    if not 1 / NOMINAL_MPP_TOLERANCE < nominal * mpp / 10 < NOMINAL_MPP_TOLERANCE:
        raise InputError(
            f"its coordinates are at {magnification:g}x, and a scan of {mpp:g} um/px that names no objective "
            'has no certain magnification. Convert them to level-0 pixels, and set "mag" to null.'
        )
    return nominal / magnification


def _parse_objects(path: Path, max_width: float) -> Iterator[tuple[int, list[np.ndarray], str]]:
    """Yield each object's kind, rings and class. HoVer-Net's types are numbers, of which 0 means none."""
    type_names: dict[str, str] | None = None
    for number, (member, value) in enumerate(_stream_values(path), 1):
        try:
            if member not in ("nuc", "cells"):
                for feature in walk_features(value):
                    yield from _parse_feature(feature, max_width)
                continue
            if not isinstance(value, dict) or "contour" not in value:
                raise InputError("it has no contour, so there are no outlines to import.")
            rings = [GeometryBuilder().build_points(value["contour"])]
            code = parse_classification(value.get("type"))
            if member == "nuc":
                yield _HOVERNET, rings, "" if code == "0" else code
            else:
                type_names = _read_type_map(path) if type_names is None else type_names
                yield _NUCLEUS, rings, type_names.get(code, code)
        except InputError as error:
            raise InputError(f"object {number}: {error}") from None


def _read_type_map(path: Path) -> dict[str, str]:
    """Return the name of each type code in CellViT's `type_map`, which its versions write in either order."""
    with _open_json(path) as file:
        type_map = next(ijson.items(file, "type_map", use_float=True), None) or {}
    if not isinstance(type_map, dict):
        raise InputError("the file's `type_map` is not a mapping between names and codes.")
    pairs = ((parse_classification(key), parse_classification(value)) for key, value in type_map.items())
    return dict((key, value) if key.isdecimal() else (value, key) for key, value in pairs)


def _parse_feature(feature: dict[str, Any], max_width: float) -> Iterator[tuple[int, list[np.ndarray], str]]:
    """Yield the objects of `feature`.

    A MultiPolygon gives one object per polygon if it is an annotation or is wider than `max_width` pixels,
    and otherwise a single object.
    """
    name = get_object_kind(feature)
    nucleus = feature.get("nucleusGeometry")
    if name == "root" or is_missing_core(feature):
        return
    kind = _NUCLEUS if nucleus else _KINDS.get(name, _UNSPECIFIED)
    match nucleus or feature["geometry"]:
        case {"type": "Polygon", "coordinates": list(rings)}:
            parts = [rings]
        case {"type": "MultiPolygon", "coordinates": list(parts)} if all(
            type(part) is list for part in parts
        ):
            pass
        case None | {"type": "Point" | "MultiPoint" | "LineString" | "MultiLineString"}:
            return
        case _:
            raise InputError("its geometry is not a GeoJSON Polygon or MultiPolygon.")
    polygons = [[GeometryBuilder().build_points(ring) for ring in part] for part in parts]
    if len(polygons) > 1 and kind != _ANNOTATION:
        all_rings = [ring for polygon in polygons for ring in polygon]
        polygons = [all_rings] if _measure_width(all_rings) <= max_width else polygons
    label = get_feature_class(feature)
    for polygon in polygons:
        yield kind, polygon, label


def _stream_values(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the objects of the JSON file one at a time, each after the name of its top-level member."""
    with _open_json(path) as file:
        for member, event, _ in ijson.parse(file):
            if member in _OBJECT_MEMBERS or (member, event) == ("", "start_array"):
                break
        else:
            return
    with _open_json(path, MAX_OBJECT_MEGABYTES) as file:
        if member in ("geometry", "coordinates"):  # the file is one feature or geometry
            values = ijson.items(file, "", use_float=True)
        elif event == "start_array":
            values = ijson.items(file, f"{member}.item".lstrip("."), use_float=True)
        else:
            values = (value for _, value in ijson.kvitems(file, member, use_float=True))
        for value in values:
            file.object_size = 0
            yield member, value


@dataclass
class _StrictJson:
    """A file adapter for ijson that replaces NaN and Infinity, which QuPath up to 0.4 and Python write."""

    file: TextIO
    max_megabytes: float
    object_size: int = 0  # the characters read since the last object ended

    def read(self, size: int) -> bytes:
        text = self.file.read(min(size, _CHUNK_SIZE))
        while text.endswith(_PARTIAL_TOKENS) and (character := self.file.read(1)):
            text += character
        self.object_size += len(text)
        if self.object_size > self.max_megabytes * 1e6:
            raise InputError(
                f"one of its objects passes the limit of {self.max_megabytes} MB. Export the nuclei as a "
                "plain list, not as the children of an annotation or as one MultiPolygon. From CellViT, "
                "use cells.json."
            )
        # ijson's memory grows with the square of the depth. A child object lies three brackets deeper.
        if sum(map(text.count, "[{")) - sum(map(text.count, "]}")) > 4 * MAX_NESTING:
            raise build_nesting_error()
        return _NOT_FINITE.sub("null", text).encode()


@contextmanager
def _open_json(path: Path, max_megabytes: float = math.inf) -> Iterator[_StrictJson]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield _StrictJson(file, max_megabytes)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"it cannot be read: {error.strerror}.") from None
    except (EOFError, UnicodeDecodeError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"it is damaged, or is not UTF-8 text ({error}). Export it again.") from None
    except ijson.JSONError as error:
        cause = str(error).partition("\n")[0][:80]
        raise InputError(f"this is not valid JSON, or it is cut short ({cause}). Export it again.") from None


@compile_kernel
def _compute_bounds(vertices: np.ndarray, spans: np.ndarray) -> np.ndarray:
    boxes = np.empty((len(spans), 4))
    for index in range(len(spans)):
        for axis in range(2):
            values = vertices[spans[index, 0] : spans[index, 1], axis]
            boxes[index, axis] = np.nanmin(values)
            boxes[index, 2 + axis] = np.nanmax(values)
    return boxes


@compile_kernel
def _fill_polygons(
    labels: np.ndarray,
    left: int,
    top: int,
    vertices: np.ndarray,
    spans: np.ndarray,
    scale: float,
    shifts: np.ndarray,
) -> None:
    """Rasterise the polygons into `labels`, whose origin is (`left`, `top`), by the even-odd rule."""
    for index in range(len(spans)):
        crossings = np.empty(spans[index, 1] - spans[index, 0])
        for shift in shifts:
            x = vertices[spans[index, 0] : spans[index, 1], 0] * scale + shift[0] - 0.5
            y = vertices[spans[index, 0] : spans[index, 1], 1] * scale + shift[1] - 0.5
            for row in range(max(top, int(np.nanmin(y))), min(top + len(labels), int(np.nanmax(y)) + 1)):
                count = 0
                for i in range(len(x) - 1):
                    if y[i] <= row < y[i + 1] or y[i + 1] <= row < y[i]:
                        crossings[count] = x[i] + (row - y[i]) / (y[i + 1] - y[i]) * (x[i + 1] - x[i])
                        count += 1
                crossings[:count].sort()
                for i in range(0, count, 2):
                    start = int(np.ceil(crossings[i])) - left
                    end = int(np.ceil(crossings[i + 1])) - left
                    labels[row - top, max(0, start) : max(0, end)] = index + 1
