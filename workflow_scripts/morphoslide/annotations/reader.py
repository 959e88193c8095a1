"""Read regions and tissue masks from QuPath, ASAP, ImageScope and HALO, in OpenSlide's level-0 pixels."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import shapely

from morphoslide.annotations.exclusions import is_exclusion_name
from morphoslide.annotations.frames import resolve_geojson_origin
from morphoslide.annotations.geojson import parse_geojson
from morphoslide.annotations.geometry import (
    build_degenerate_geometry_error,
    drop_collapsed_parts,
    translate_geometry,
)
from morphoslide.annotations.placement import Mask
from morphoslide.annotations.regions import AnnotatedRegions, translate_shapes
from morphoslide.annotations.xml_formats import parse_xml_regions
from morphoslide.core.errors import InputError
from morphoslide.core.grid import ScanArea

ANNOTATION_SUFFIXES = (".geojson", ".json", ".xml", ".annotations")
MAX_MEGABYTES = 64
_ZIP_AND_GZIP_SIGNATURES = (b"PK", b"\x1f\x8b")


def read_regions(path: Path, area: ScanArea, *, qupath_crops: bool | None = None) -> AnnotatedRegions:
    """Read the classified regions at `path`, which may overlap.

    Unless `qupath_crops` is False, GeoJSON's origin is taken to be the corner of the scanned `area`.
    Raises InputError, which names the file and the cause.
    """
    with read_annotation_bytes(path) as data:
        if is_xml(data):
            return parse_xml_regions(data)
        regions = parse_geojson(data).build_regions()
        origin = resolve_geojson_origin(area, qupath_crops)
    shapes = translate_shapes(regions.shapes, *origin)
    return replace(regions, shapes=shapes, assumes_crop=qupath_crops is None)


def read_mask(path: Path, area: ScanArea, *, qupath_crops: bool | None = None) -> Mask:
    """Read the union of the GeoJSON annotations and TMA cores at `path`, minus those of class Ignore*.

    `area` and `qupath_crops` are as in `read_regions`. If `qupath_crops` is None, the mask infers its frame
    from the tissue when it is applied.
    """
    with read_annotation_bytes(path) as data:
        if is_xml(data):
            raise InputError("a mask must be GeoJSON, and this is XML.")
        shapes = parse_geojson(data).build_mask_shapes()
        for shape in shapes:
            if is_exclusion_name(shape.label):
                raise InputError(
                    f"the mask has a region named '{shape.label}', which may be meant as a hole. Give it the "
                    "class Ignore* to cut it out, or rename it to include it."
                )
        union = drop_collapsed_parts(shapely.union_all([shape.geometry for shape in shapes]))
        if union.is_empty:
            raise InputError(
                "the mask has no annotation that encloses an area, and no TMA core that is not missing."
            )
        origin = resolve_geojson_origin(area, qupath_crops)
    return Mask(path, translate_geometry(union, *origin), assumes_crop=qupath_crops is None)


@contextmanager
def read_annotation_bytes(path: Path) -> Iterator[bytes]:
    """Yield the bytes at `path`, and prefix `path` to any InputError that the `with` block raises."""
    try:
        megabytes = path.stat().st_size / 1e6
        if megabytes > MAX_MEGABYTES:
            raise InputError(
                f"its size, {megabytes:.0f} MB, exceeds the limit of {MAX_MEGABYTES} MB. "
                "Export the annotations alone, without detections or measurements."
            )
        data = path.read_bytes()
        if not data.strip():
            raise InputError("the file is empty.")
        if data.startswith(_ZIP_AND_GZIP_SIGNATURES):
            raise InputError("the file is compressed. Decompress it, or export it without compression.")
        yield data
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except shapely.errors.GEOSException as error:
        raise InputError(f"{path}: {build_degenerate_geometry_error(str(error))}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def is_xml(data: bytes) -> bool:
    """Return whether `data`, in UTF-8 or UTF-16, starts with a tag."""
    return data[:1000].lstrip(codecs.BOM_UTF8 + codecs.BOM_UTF16 + b"\0 \t\r\n").startswith(b"<")
