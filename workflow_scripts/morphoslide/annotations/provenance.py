"""Tag exported predictions, and recognise them when they are read back as annotations.

QuPath keeps an object's metadata and measurements. Splitting or merging annotations creates objects without
them, so the smoothed outlines of a `fine` map are also recognised by their vertices.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import shapely

from morphoslide.core.classes import UNFAMILIAR, UNFAMILIAR_COLOUR, normalise_class_name
from morphoslide.core.grid import Grid

UNFAMILIAR_CLASS = "Unfamiliar*"
NUCLEUS_ID = "nucleus_id"
# The distance by which smoothing moves the midpoint of a grid square's side, as a fraction of that side.
SMOOTHING_OFFSET = 0.12
_PREDICTED_CLASS_KEY = "morphoslide_class"
_MODEL_CLASSES_KEY = "morphoslide_classes"
_ROUNDING_TOLERANCE_PX = 1.0  # the export rounds the grid's edges, and an editor may round the vertices
# The lattice is the set of possible vertices of an exported outline. A polygon follows it if edges between
# lattice points form this fraction of its perimeter.
_MIN_LATTICE_FRACTION = 0.25
_MIN_SMOOTHED_VERTEX_COUNT = 8  # the moved midpoints that a file's polygons must have in total
_MIN_LATTICE_EDGE_COUNT = 6  # the lattice edges that a polygon needs for its moved midpoints to count
_PROBABILITY_TOLERANCE = 1e-5


def build_region_metadata(predicted_class: str, classes: Sequence[str]) -> dict[str, str]:
    """Return the QuPath metadata of a region that a model with `classes` gave `predicted_class`."""
    return {_PREDICTED_CLASS_KEY: predicted_class, _MODEL_CLASSES_KEY: "\n".join(classes)}


def is_predicted_region(properties: Mapping[str, Any], label: str) -> bool | None:
    """Return whether a region of class `label` still has its exported class, or None without metadata.

    A class that the model lacks may be the predicted one renamed, so it does not count as a correction.
    """
    metadata = properties.get("metadata")
    if not isinstance(metadata, dict) or _PREDICTED_CLASS_KEY not in metadata:
        return None
    predicted_key = normalise_class_name(str(metadata[_PREDICTED_CLASS_KEY]))
    if predicted_key == UNFAMILIAR:
        return False
    model_keys = set(map(normalise_class_name, str(metadata.get(_MODEL_CLASSES_KEY)).splitlines()))
    return normalise_class_name(label) not in model_keys - {predicted_key}


def is_unfamiliar_guess(properties: Mapping[str, Any]) -> bool:
    """Return whether `properties` are those of an unfamiliar region in an export without metadata.

    Such a region has the model's guess as its class, and UNFAMILIAR_COLOUR. QuPath clears an object's colour
    when it is reclassified.
    """
    return (
        properties.get("name") == UNFAMILIAR
        and properties.get("color") == list(bytes.fromhex(UNFAMILIAR_COLOUR[1:]))
        and is_predicted_region(properties, "") is None
    )


def is_predicted_nucleus(properties: Mapping[str, Any], cell_type: str) -> bool:
    """Return whether this is an exported nucleus whose most probable type is still `cell_type`."""
    measurements = properties.get("measurements")
    if isinstance(measurements, list):  # before QuPath 0.4
        measurements = {
            str(item.get("name")): item.get("value") for item in measurements if isinstance(item, dict)
        }
    if not isinstance(measurements, dict) or NUCLEUS_ID not in measurements:
        return False
    probabilities = {
        normalise_class_name(name): value
        for name, value in measurements.items()
        if name.startswith("p_") and isinstance(value, int | float) and 0 <= value <= 1
    }
    probability = probabilities.get(normalise_class_name(f"p_{cell_type}"))
    return probability is not None and probability >= max(probabilities.values()) - _PROBABILITY_TOLERANCE


def find_map_outlines(polygons: np.ndarray, grid: Grid) -> np.ndarray:
    """Return a mask of the level-0 `polygons` that follow the smoothed outline of a map on `grid`.

    Such an outline's vertices are corners of squares, midpoints of their sides, or midpoints moved by
    SMOOTHING_OFFSET. Only the last are specific to an export, so `polygons` must include several.
    """
    rings, ring_polygons = shapely.get_rings(polygons, return_index=True)
    vertices, vertex_rings = shapely.get_coordinates(rings, return_index=True)
    vertex_polygons = ring_polygons[vertex_rings]
    positions = grid.view.from_level0(vertices) / grid.step_x
    # Outlines are clipped where the last squares end.
    tolerance = _ROUNDING_TOLERANCE_PX / (grid.step_x * grid.view.downsample)
    grid_end = np.divide((grid.view.width, grid.view.height), grid.step_x)
    positions[np.abs(positions - grid_end) <= tolerance] = 0
    small_offsets, large_offsets = np.sort(np.abs(positions - np.rint(positions)), axis=1).T
    is_midway = large_offsets >= 0.5 - tolerance
    is_smoothed = is_midway & (np.abs(small_offsets - SMOOTHING_OFFSET) <= tolerance)
    is_corner_or_midpoint = (small_offsets <= tolerance) & (is_midway | (large_offsets <= tolerance))
    on_lattice = is_smoothed | is_corner_or_midpoint

    is_lattice_edge = on_lattice[:-1] & on_lattice[1:] & (vertex_rings[:-1] == vertex_rings[1:])
    edge_lengths = np.hypot(*np.diff(vertices, axis=0).T)
    lattice_lengths = np.bincount(vertex_polygons[:-1], edge_lengths * is_lattice_edge, len(polygons))
    follows_lattice = lattice_lengths >= _MIN_LATTICE_FRACTION * shapely.length(polygons)
    # Among thousands of rectangles, a few fit the lattice by chance.
    edge_counts = np.bincount(vertex_polygons[:-1], is_lattice_edge, len(polygons))
    is_evidence = follows_lattice & (edge_counts >= _MIN_LATTICE_EDGE_COUNT)
    smoothed_count = np.count_nonzero(is_smoothed & is_evidence[vertex_polygons])
    return np.asarray(follows_lattice & (smoothed_count >= _MIN_SMOOTHED_VERTEX_COUNT))
