"""Vectorise a class map into polygons that share their borders exactly.

Borders are traced in grid units, in which square (row, column) spans [column, column + 1] x [row, row + 1].
"""

from collections.abc import Iterator

import cv2
import numpy as np
import shapely

from morphoslide.annotations.provenance import SMOOTHING_OFFSET

# In grid units. Smoothed borders stay 0.27 from every square's centre, so simplified ones do not cross.
_SIMPLIFY_TOLERANCE = 0.26
# Smoothing would only shrink a border with this many sides or fewer.
_MAX_UNSMOOTHED_SIDE_COUNT = 8


def merge_squares(
    codes: np.ndarray, x_edges: np.ndarray, y_edges: np.ndarray, *, smooth: bool = False
) -> Iterator[tuple[int, shapely.Geometry]]:
    """Yield each class code in the map `codes`, with its squares as one valid multipolygon.

    Code -1 is no class. `x_edges` and `y_edges` are the coordinates of the grid lines. `smooth` replaces
    stepped borders by smooth ones. Only the sides between different codes are traced, which is much faster
    than a union of rectangles.
    """
    borders = _trace_sides(codes)
    if smooth and len(borders):
        borders = _smooth_borders(borders)
    faces = shapely.get_parts(shapely.polygonize(borders))
    rows, columns = _find_component_representatives(codes)
    centres = shapely.STRtree(shapely.points(columns + 0.5, rows + 0.5))
    face_indices, centre_indices = centres.query(faces, predicate="contains")
    face_codes = codes[rows, columns][centre_indices]

    transform_faces = _scale_faces if smooth else _map_faces_to_edges
    for code in np.unique(face_codes):
        polygons = transform_faces(faces[face_indices[face_codes == code]], x_edges, y_edges)
        yield int(code), shapely.multipolygons(polygons)


def _trace_sides(codes: np.ndarray) -> np.ndarray:
    """Return a line of unit length for each side between squares with different `codes`."""
    # In the padded map, square (row, column) lies between grid lines row - 1 and row.
    padded = np.pad(codes, 1, constant_values=-1)
    x, rows = np.nonzero((padded[:, :-1] != padded[:, 1:]).T)
    vertical = np.column_stack([x, rows - 1, x, rows])
    y, columns = np.nonzero(padded[:-1] != padded[1:])
    horizontal = np.column_stack([columns - 1, y, columns, y])
    endpoints = np.concatenate([vertical, horizontal]).reshape(-1, 2, 2)
    return np.asarray(shapely.linestrings(endpoints.astype(float)))


def _map_faces_to_edges(faces: np.ndarray, x_edges: np.ndarray, y_edges: np.ndarray) -> np.ndarray:
    """Replace the integer coordinates of `faces` by those of the grid lines that they index."""

    def look_up_edges(vertices: np.ndarray) -> np.ndarray:
        x_indices, y_indices = vertices.astype(int).T
        return np.column_stack([x_edges[x_indices], y_edges[y_indices]])

    return shapely.transform(faces, look_up_edges)


def _scale_faces(faces: np.ndarray, x_edges: np.ndarray, y_edges: np.ndarray) -> np.ndarray:
    """Scale `faces` linearly, so that diagonal borders do not cross, and clip them to the last grid lines."""
    steps = [_compute_grid_step(x_edges), _compute_grid_step(y_edges)]
    origin = (x_edges[0], y_edges[0])
    end = (x_edges[-1], y_edges[-1])
    scaled = shapely.transform(faces, lambda vertices: vertices * steps + origin)
    needs_clipping = (shapely.bounds(scaled)[:, 2:] > end).any(axis=1)
    clipped = shapely.get_parts(shapely.intersection(scaled[needs_clipping], shapely.box(*origin, *end)))
    return np.concatenate([scaled[~needs_clipping], clipped[shapely.area(clipped) > 0]])


def _compute_grid_step(edges: np.ndarray) -> float:
    """Return the mean spacing of `edges` without the last square, which may be clipped."""
    return float((edges[-2] - edges[0]) / (len(edges) - 2) if len(edges) > 2 else np.ptp(edges))


def _smooth_borders(sides: np.ndarray) -> np.ndarray:
    """Join `sides` into borders between junctions, route each through its sides' midpoints, and simplify."""
    borders = shapely.get_parts(shapely.line_merge(shapely.multilinestrings(sides)))
    corners, border_indices = shapely.get_coordinates(borders, return_index=True)
    first_indices = np.flatnonzero(np.diff(border_indices, prepend=-1))
    last_indices = np.append(first_indices[1:], len(border_indices)) - 1
    next_corners = np.roll(corners, -1, axis=0)
    midpoints = (corners + next_corners) / 2
    midpoints[last_indices] = corners[last_indices]

    # A midpoint moves perpendicularly to its side, towards the mean of its neighbours.
    is_long_border = last_indices - first_indices > _MAX_UNSMOOTHED_SIDE_COUNT
    is_movable = (corners == next_corners) & is_long_border[border_indices, None]
    is_movable[np.concatenate([first_indices, last_indices - 1, last_indices])] = False
    offsets = (np.roll(midpoints, 1, axis=0) + np.roll(midpoints, -1, axis=0)) / 2 - midpoints
    midpoints += np.where(is_movable, np.clip(offsets / 2, -SMOOTHING_OFFSET, SMOOTHING_OFFSET), 0)

    vertices = np.insert(midpoints, first_indices, corners[first_indices], axis=0)
    vertex_borders = np.insert(border_indices, first_indices, border_indices[first_indices])
    smoothed = shapely.linestrings(vertices, indices=vertex_borders)
    return np.asarray(shapely.simplify(smoothed, _SIMPLIFY_TOLERANCE, preserve_topology=False))


def _find_component_representatives(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and column of one square in each 4-connected component of each class in `codes`."""
    flat_indices = [np.empty(0, np.intp)]
    for code in range(codes.max() + 1):
        id_count, component_ids = cv2.connectedComponents((codes == code).view(np.uint8), connectivity=4)
        class_squares = np.flatnonzero(component_ids)
        representatives = np.empty(id_count, np.intp)
        representatives[component_ids.ravel()[class_squares]] = class_squares
        flat_indices.append(representatives[1:])
    rows, columns = np.divmod(np.concatenate(flat_indices), codes.shape[1])
    return rows, columns
