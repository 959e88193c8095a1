"""The coordinate frame of QuPath's GeoJSON, and the messages about it.

On a slide with scan bounds, QuPath's origin is the corner of the scanned area, or that of level 0 if its
preference to crop is off. Its files do not record which. `placement` infers the frame from the tissue.
"""

from morphoslide.core.errors import InputError
from morphoslide.core.grid import ScanArea

UNCROPPED_NOTE = "was read in level-0 pixels, which fit the tissue: QuPath did not crop to the scan bounds."


def resolve_geojson_origin(area: ScanArea, qupath_crops: bool | None) -> tuple[int, int]:
    """Return the level-0 (x, y) of GeoJSON's origin: the corner of `area`, unless `qupath_crops` is False."""
    require_slide_coordinates(area, qupath_crops)
    return (0, 0) if qupath_crops is False else (area.x, area.y)


def require_slide_coordinates(area: ScanArea, qupath_crops: bool | None) -> None:
    """Raise InputError if GeoJSON for `area` may be relative to the corner of one scene of a CZI file.

    The tissue cannot identify the frame: an annotation of one section usually lies on tissue in the others.
    """
    if area.scene_count > 1 and qupath_crops is not False:
        raise InputError(
            f"the slide has {area.scene_count} scenes. QuPath opens each scene as a separate image, and its "
            "GeoJSON does not identify the scene, so the coordinates are ambiguous. Export each scene as "
            "OME-TIFF, and give it a row of the sheet with that scene's GeoJSON. If the file was made on the "
            "whole slide (QuPath's image provider 'OpenSlide builder'), set `qupath_crops: false`."
        )


def describe_ambiguous_frame(area: ScanArea, evidence: str) -> str:
    """Return the error message for a file that fits both frames. `evidence` says how well it fits each."""
    return (
        f"the scan starts at ({area.x}, {area.y}), and it is unclear which corner this file counts from: "
        f"{evidence}. Set `qupath_crops: true` in the config if QuPath's preference 'Crop to OpenSlide "
        "bounds' was on, as it is by default, and `qupath_crops: false` if it was off."
    )


def describe_crop_setting(area: ScanArea) -> str:
    """Return a sentence for errors about misplaced outlines, or "" if `area` starts at level 0's origin."""
    return " If `qupath_crops` is set, check that too." if area.x or area.y else ""
