"""The area of each nucleus's Voronoi region."""

import numpy as np

from morphoslide.core.compiled import compile_kernel
from morphoslide.core.parallel import map_in_order

MAX_RADIUS_UM = 50.0
_BIN_UM = 20.0  # the side of the square bins in which neighbours are searched
_BATCH_SIZE = 20_000


def compute_voronoi_sizes(
    centroids: np.ndarray, width: int, height: int, mpp: float, threads: int = 1
) -> np.ndarray:
    """Return the area in um^2 of the Voronoi region of each of `centroids`, given as (x, y) in pixels.

    Regions are clipped to the `width` x `height` image, and to MAX_RADIUS_UM from their centroid.
    """
    bin_px = _BIN_UM / mpp
    column_count = int(width / bin_px) + 1
    row_count = int(height / bin_px) + 1
    bins = (centroids[:, 1] / bin_px).astype(np.int64) * column_count + (centroids[:, 0] / bin_px).astype(
        np.int64
    )
    order = np.argsort(bins, kind="stable")
    bin_offsets = np.append(0, np.cumsum(np.bincount(bins, minlength=row_count * column_count)))
    points = centroids[order]

    def measure_batch(start: int) -> np.ndarray:
        stop = min(start + _BATCH_SIZE, len(points))
        return _compute_region_areas(
            points,
            start,
            stop,
            bin_offsets,
            column_count,
            bin_px,
            float(width),
            float(height),
            MAX_RADIUS_UM / mpp,
        )

    sizes = np.empty(len(points))
    starts = range(0, len(points), _BATCH_SIZE)
    for start, areas in zip(starts, map_in_order(measure_batch, starts, threads), strict=True):
        sizes[order[start : start + _BATCH_SIZE]] = areas * mpp**2
    return sizes


@compile_kernel
def _compute_region_areas(
    points: np.ndarray,
    start: int,
    stop: int,
    bin_offsets: np.ndarray,
    column_count: int,
    bin_px: float,
    width: float,
    height: float,
    radius: float,
) -> np.ndarray:
    """Clip a square around each point by the bisectors with its neighbours, in expanding rings of bins.

    A neighbour more than twice as far as the region's farthest vertex cannot cut it, which ends the search.
    """
    row_count = (len(bin_offsets) - 1) // column_count
    areas = np.empty(stop - start)
    region = np.empty((2, len(points) + 5, 2))  # the polygon and its working copy, relative to the point
    for index in range(start, stop):
        x = points[index, 0]
        y = points[index, 1]
        row = int(y / bin_px)
        column = int(x / bin_px)
        for corner in range(4):
            region[0, corner, 0] = min(radius, width - x) if corner in (1, 2) else max(-radius, -x)
            region[0, corner, 1] = min(radius, height - y) if corner >= 2 else max(-radius, -y)
        vertex_count = 4
        range_squared = 4 * radius**2
        ring = 0
        margin = min(x - column * bin_px, (column + 1) * bin_px - x, y - row * bin_px, (row + 1) * bin_px - y)
        while ring == 0 or (margin + (ring - 1) * bin_px) ** 2 < range_squared:
            for bin_row in range(max(0, row - ring), min(row_count, row + ring + 1)):
                stride = 1 if abs(bin_row - row) == ring else 2 * ring
                for bin_column in range(column - ring, column + ring + 1, stride):
                    if not 0 <= bin_column < column_count:
                        continue
                    bin_index = bin_row * column_count + bin_column
                    for neighbour in range(bin_offsets[bin_index], bin_offsets[bin_index + 1]):
                        dx = points[neighbour, 0] - x
                        dy = points[neighbour, 1] - y
                        if 0 < dx * dx + dy * dy < range_squared:
                            vertex_count, farthest_squared = _clip_polygon(region, vertex_count, dx, dy)
                            range_squared = 4 * min(farthest_squared, radius**2)
            ring += 1
        area = 0.0
        for i in range(vertex_count):
            j = i + 1 if i + 1 < vertex_count else 0
            area += _measure_clipped_triangle(
                region[0, i, 0], region[0, i, 1], region[0, j, 0], region[0, j, 1], radius
            )
        areas[index - start] = area
    return areas


@compile_kernel
def _clip_polygon(region: np.ndarray, vertex_count: int, dx: float, dy: float) -> tuple[int, float]:
    """Clip region[0] to the half-plane p . d <= |d|^2 / 2. Return its vertex count and largest |p|^2."""
    limit = (dx * dx + dy * dy) / 2
    clipped_count = 0
    ax = region[0, vertex_count - 1, 0]
    ay = region[0, vertex_count - 1, 1]
    start_excess = ax * dx + ay * dy - limit
    for i in range(vertex_count):
        bx = region[0, i, 0]
        by = region[0, i, 1]
        end_excess = bx * dx + by * dy - limit
        if start_excess * end_excess < 0:
            fraction = start_excess / (start_excess - end_excess)
            region[1, clipped_count, 0] = ax + fraction * (bx - ax)
            region[1, clipped_count, 1] = ay + fraction * (by - ay)
            clipped_count += 1
        if end_excess <= 0:
            region[1, clipped_count, 0] = bx
            region[1, clipped_count, 1] = by
            clipped_count += 1
        ax = bx
        ay = by
        start_excess = end_excess
    farthest_squared = 0.0
    for i in range(clipped_count):
        region[0, i, 0] = region[1, i, 0]
        region[0, i, 1] = region[1, i, 1]
        farthest_squared = max(farthest_squared, region[0, i, 0] ** 2 + region[0, i, 1] ** 2)
    return clipped_count, farthest_squared


@compile_kernel
def _measure_clipped_triangle(ax: float, ay: float, bx: float, by: float, radius: float) -> float:
    """Return the area of the triangle (origin, a, b) within `radius` of the origin.

    It consists of a sector, a triangle and another sector.
    """
    cross = ax * by - ay * bx
    dx = bx - ax
    dy = by - ay
    length_squared = dx * dx + dy * dy
    if length_squared == 0 or max(ax * ax + ay * ay, bx * bx + by * by) <= radius**2:
        return cross / 2
    nearest = -(ax * dx + ay * dy) / length_squared
    half_chord = np.sqrt(max(0.0, radius**2 - cross**2 / length_squared) / length_squared)
    entry_fraction = min(1.0, max(0.0, nearest - half_chord))
    exit_fraction = min(1.0, max(0.0, nearest + half_chord))
    first_angle = np.arctan2(
        entry_fraction * cross, ax * (ax + entry_fraction * dx) + ay * (ay + entry_fraction * dy)
    )
    last_angle = np.arctan2(
        (1 - exit_fraction) * cross, bx * (ax + exit_fraction * dx) + by * (ay + exit_fraction * dy)
    )
    return ((first_angle + last_angle) * radius**2 + (exit_fraction - entry_fraction) * cross) / 2
