"""Measure how well polygons fit a slide's tissue, and infer the coordinate frame of QuPath's GeoJSON.

The files do not record their origin (see `frames`), so the polygons are tested in both frames.
"""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import shapely

from morphoslide.annotations.frames import UNCROPPED_NOTE, describe_ambiguous_frame
from morphoslide.annotations.geometry import compute_painting_order, translate_geometry
from morphoslide.core.errors import InputError
from morphoslide.core.grid import ScanArea, View
from morphoslide.slides.masks import label_connected_components
from morphoslide.slides.tissue_map import Material

# A loose outline around whole tissue components is mostly glass, and is still correctly positioned.
_MIN_ENCLOSED_FRACTION = 0.9  # of a component
_MIN_LOOSE_OUTLINE_TISSUE_FRACTION = 0.05  # of the outline's area
# Fractions of the annotated area.
_NEGLIGIBLE_FRACTION = 0.02
_MIN_EVIDENCE_FRACTION = 0.1  # a frame with this much more area off the tissue can be rejected
_DECISIVE_MARGIN = 0.2  # between the two frames' fractions on tissue
# Polygons do not reach this intersection over union with whole tissue components by chance.
_MIN_TRACED_IOU = 0.85
# A polygon with a smaller fraction on tissue is stray: it was probably not meant for that position.
_MIN_POLYGON_TISSUE_FRACTION = 0.25
_SUBPIXEL_BITS = 4

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Mask:
    """The tissue to analyse, in level-0 pixels."""

    path: Path
    geometry: shapely.Geometry
    assumes_crop: bool = False  # the origin is assumed to be the scan's corner; not yet checked on tissue

    def resolve_geometry(self, materials: np.ndarray, view: View) -> shapely.Geometry:
        """Return the geometry in the frame that fits `materials`, the map of `view` made without the mask."""
        geometry = self.geometry
        if self.assumes_crop:
            polygons = shapely.get_parts(geometry)
            class_indices = np.zeros(len(polygons))
            if not is_cropped_frame(self.path, polygons, class_indices, materials, view, is_mask=True):
                log.info("%s %s", self.path, UNCROPPED_NOTE)
                geometry = translate_geometry(geometry, -view.area.x, -view.area.y)
        shapely.prepare(geometry)
        return geometry

    def rasterise_geometry(self, materials: np.ndarray, view: View) -> np.ndarray:
        """Return a boolean image of the pixels of `view` whose centres lie in the resolved geometry."""
        geometry = self.resolve_geometry(materials, view)
        x_centres = view.area.x + (np.arange(view.width) + 0.5) * view.downsample
        y_centres = view.area.y + (np.arange(view.height) + 0.5) * view.downsample
        return np.array([shapely.intersects_xy(geometry, x_centres, y) for y in y_centres])


@dataclass(frozen=True)
class OutlineFit:
    """How well polygons fit the tissue section. Fractions are of the polygons' total area."""

    tissue_fraction: float
    outside_fraction: float  # outside the scanned area
    stray_fraction: float  # outside the scanned area, or in individual polygons that miss the tissue
    iou: float  # intersection over union with the tissue components that the polygons touch
    encloses_components: bool  # the polygons surround whole tissue components

    @classmethod
    def from_polygons(
        cls, polygons: np.ndarray, polygon_ids: np.ndarray, materials: np.ndarray, view: View
    ) -> OutlineFit:
        """Measure level-0 `polygons` against `materials`, the material map of `view`.

        `polygon_ids` has the id, from 1, of the polygon over each pixel of `materials`, and 0 for none.
        """
        scan_box = _build_scan_box(view.area)
        crossing = polygons[~shapely.covers(scan_box, shapely.envelope(polygons))]
        outside_area = shapely.area(shapely.difference(crossing, scan_box)).sum() / view.downsample**2
        section = _select_section(materials)
        annotated = polygon_ids > 0
        overlap = annotated & section
        overlap_area = np.count_nonzero(overlap)
        total_area = np.count_nonzero(annotated) + outside_area
        if not total_area:  # smaller than a pixel of the map
            return cls(1.0, 0.0, 0.0, 0.0, False)

        component_ids, component_areas = label_connected_components(section)
        component_overlaps = np.bincount(component_ids[overlap], minlength=len(component_areas))
        is_enclosed = component_overlaps >= _MIN_ENCLOSED_FRACTION * component_areas
        enclosed_area = component_overlaps[is_enclosed].sum()
        min_overlap_area = min(_MIN_LOOSE_OUTLINE_TISSUE_FRACTION * total_area, component_areas.sum() / 2)
        encloses_components = enclosed_area >= overlap_area / 2 > 0 and overlap_area >= min_overlap_area

        polygon_areas = np.bincount(polygon_ids[annotated])
        polygon_overlaps = np.bincount(polygon_ids[overlap], minlength=len(polygon_areas))
        is_stray = polygon_overlaps < _MIN_POLYGON_TISSUE_FRACTION * polygon_areas
        stray_area = outside_area + polygon_areas[is_stray].sum()
        union_area = total_area + component_areas[component_overlaps > 0].sum() - overlap_area
        return cls(
            tissue_fraction=overlap_area / total_area,
            outside_fraction=outside_area / total_area,
            stray_fraction=stray_area / total_area,
            iou=overlap_area / union_area,
            encloses_components=bool(encloses_components),
        )

    @property
    def is_plausible(self) -> bool:
        return self.tissue_fraction >= 0.5 or (self.encloses_components and self.outside_fraction <= 0.5)

    def is_clearly_better(self, other: OutlineFit) -> bool:
        """Return whether this fit rules out `other`.

        A slightly larger tissue fraction is not enough: a shift can move an imprecise outline onto tissue.
        """
        if self.outside_fraction <= _NEGLIGIBLE_FRACTION and other.outside_fraction > 0.5:
            return True
        if max(self.iou, other.iou) >= _MIN_TRACED_IOU:
            return 1 - other.iou >= 2 * (1 - self.iou) + _NEGLIGIBLE_FRACTION
        margin = self.tissue_fraction - other.tissue_fraction
        if not other.is_plausible:
            return self.is_plausible and (self.encloses_components or margin >= _DECISIVE_MARGIN)
        return (
            self.stray_fraction <= _NEGLIGIBLE_FRACTION
            and min(other.stray_fraction, margin) >= _MIN_EVIDENCE_FRACTION
            and not other.encloses_components
        )


def is_cropped_frame(
    path: Path,
    polygons: np.ndarray,
    class_indices: np.ndarray,
    materials: np.ndarray,
    view: View,
    *,
    is_mask: bool = False,
) -> bool:
    """Return whether `polygons`, read from `path` as if QuPath cropped, are correctly positioned.

    `class_indices` has each polygon's class, from 0, and `materials` is the material map of `view`.
    Regions that fit neither frame give True. Raises InputError if the frame is ambiguous.
    """
    area = view.area
    if math.hypot(area.x, area.y) < view.downsample:
        return True
    order = compute_painting_order(polygons)
    cropped_polygons = polygons[order]
    uncropped_polygons = translate_geometry(cropped_polygons, -area.x, -area.y)
    cropped_ids = _rasterise_polygon_ids(cropped_polygons, view)
    uncropped_ids = _rasterise_polygon_ids(uncropped_polygons, view)
    cropped = OutlineFit.from_polygons(cropped_polygons, cropped_ids, materials, view)
    uncropped = OutlineFit.from_polygons(uncropped_polygons, uncropped_ids, materials, view)

    # A mask defines tissue wherever it lies, but regions label only the tissue that was detected.
    compared = (cropped_ids > 0) | (uncropped_ids > 0)
    if not is_mask:
        compared &= _select_section(materials)
    class_by_id = np.append(-1, class_indices[order])
    class_differs = class_by_id[cropped_ids[compared]] != class_by_id[uncropped_ids[compared]]
    frames_agree = np.count_nonzero(class_differs) <= _NEGLIGIBLE_FRACTION * len(class_differs)
    if frames_agree or cropped.is_clearly_better(uncropped):
        return True
    if uncropped.is_clearly_better(cropped):
        # Masks exist for tissue that is too pale to detect, and QuPath crops by default. So a mask is not
        # moved for lying on glass, and nothing is moved for a few stray polygons.
        if cropped.outside_fraction > _NEGLIGIBLE_FRACTION or uncropped.iou >= _MIN_TRACED_IOU:
            return False
        if not cropped.is_plausible and (uncropped.encloses_components or not is_mask):
            return False
    if not (is_mask or cropped.is_plausible or uncropped.is_plausible):
        return True
    evidence = (
        f"{cropped.tissue_fraction:.0%} of its area lies on tissue if QuPath cropped the slide, and "
        f"{uncropped.tissue_fraction:.0%} if not"
    )
    raise InputError(f"{path}: {describe_ambiguous_frame(area, evidence)}")


def _select_section(materials: np.ndarray) -> np.ndarray:
    """Return a mask of the tissue section in `materials`, including its artefacts."""
    return ~np.isin(materials, (Material.GLASS, Material.UNSCANNED, Material.EDGE))


def _build_scan_box(area: ScanArea) -> shapely.Polygon:
    return shapely.box(area.x, area.y, area.x + area.width, area.y + area.height)


def _rasterise_polygon_ids(polygons: np.ndarray, view: View) -> np.ndarray:
    """Return the id, from 1, of the last of the level-0 `polygons` over each pixel of `view`."""
    area = view.area
    polygon_ids = np.zeros((view.height, view.width), np.int32)
    clipped = shapely.intersection(polygons, _build_scan_box(area))
    parts, polygon_indices = shapely.get_parts(clipped, return_index=True)
    for part, polygon_index in zip(parts, polygon_indices, strict=True):
        rings = [
            (shapely.get_coordinates(ring) - (area.x, area.y)) / view.downsample - 0.5
            for ring in shapely.get_rings(part)
        ]
        if rings:
            fixed_point_rings = [np.round(ring * 2**_SUBPIXEL_BITS).astype(np.int32) for ring in rings]
            cv2.fillPoly(polygon_ids, fixed_point_rings, (int(polygon_index) + 1,), shift=_SUBPIXEL_BITS)
    return polygon_ids
