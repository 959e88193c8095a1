"""Build, repair and combine the polygons of annotations and of imported nuclei."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import shapely

from morphoslide.core.errors import InputError

MAX_VERTEX_COUNT = 2_000_000
MAX_COORDINATE = 1e9


class GeometryBuilder:
    """Validates the coordinates of one file, and limits its total number of vertices."""

    def __init__(self) -> None:
        self._vertex_count = 0

    def build_points(self, coordinates: Any) -> np.ndarray:
        """Convert `coordinates`, numbers or their text, to rows of (x, y). A third coordinate is dropped."""
        try:
            points = np.array(coordinates, dtype=np.float64)
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"its coordinates are not pairs of numbers ({str(error)[:80]}).") from None
        if points.shape == (0,):
            return points.reshape(0, 2)
        if points.ndim != 2 or points.shape[1] < 2 or not (np.abs(points) < MAX_COORDINATE).all():
            raise InputError("its coordinates are not pairs of finite numbers of pixels.")
        self._vertex_count += len(points)
        if self._vertex_count > MAX_VERTEX_COUNT:
            raise InputError(
                f"the file exceeds the limit of {MAX_VERTEX_COUNT:,} vertices. Simplify its outlines."
            )
        return points[:, :2]

    def build_polygon(self, rings: Sequence[Any]) -> shapely.Polygon:
        """Build a polygon from `rings`: its shell, then its holes. Open rings are closed.

        The result may be invalid; see `repair_polygons`.
        """
        shell, *holes = [self.build_points(ring) for ring in rings or [[]]]
        if len(shell) < 3:
            return shapely.Polygon()
        return shapely.Polygon(shell, [hole for hole in holes if len(hole) >= 3])


def repair_polygons(polygons: Sequence[shapely.Polygon]) -> shapely.Geometry:
    """Return a valid geometry of all that the shells of `polygons` enclose, minus their holes.

    Both lobes of a self-intersecting figure of eight are included.
    """
    multipolygon = shapely.MultiPolygon(list(polygons))
    if multipolygon.is_valid:
        return multipolygon
    try:
        repaired = shapely.make_valid(multipolygon, method="structure", keep_collapsed=False)
    except shapely.errors.GEOSException as error:
        raise build_degenerate_geometry_error(str(error)) from None
    repaired = drop_collapsed_parts(repaired)
    if not repaired.is_valid:
        raise build_degenerate_geometry_error(shapely.is_valid_reason(repaired))
    return repaired


def drop_collapsed_parts(geometry: shapely.Geometry) -> shapely.Geometry:
    """Return `geometry` without the lines and points to which an overlay can collapse very thin polygons."""
    if isinstance(geometry, shapely.Polygon | shapely.MultiPolygon):
        return geometry
    # A collection's members may be multipolygons.
    parts = shapely.get_parts(shapely.get_parts(geometry))
    return shapely.MultiPolygon([part for part in parts if isinstance(part, shapely.Polygon)])


def build_degenerate_geometry_error(reason: str) -> InputError:
    return InputError(
        f"an outline is too thin or self-intersecting to be repaired ({reason.strip()}). "
        "Simplify or delete it."
    )


def subtract_holes(
    geometries: Sequence[shapely.Geometry], holes: Sequence[shapely.Geometry]
) -> list[shapely.Geometry]:
    """Subtract `holes` from each of `geometries`. A polygon inside a hole is an island, and is kept."""
    if not holes:
        return list(geometries)
    tree = shapely.STRtree(shapely.get_parts(holes))
    shapely.prepare(tree.geometries)

    def subtract_from_polygon(polygon: shapely.Polygon) -> shapely.Geometry:
        candidates = tree.geometries[tree.query(polygon)]
        touching = candidates[shapely.intersects(candidates, polygon)]
        is_island = shapely.covers(touching, polygon)
        is_island[is_island] = ~shapely.covers(polygon, touching[is_island])
        if is_island.all():
            return polygon
        union = drop_collapsed_parts(shapely.union_all(touching[~is_island]))
        return drop_collapsed_parts(polygon.difference(union))

    remainders = (list(map(subtract_from_polygon, shapely.get_parts(geometry))) for geometry in geometries)
    # Rounding can leave a remainder invalid.
    return [repair_polygons(list(shapely.get_parts(polygons or None))) for polygons in remainders]


def compute_painting_order(polygons: np.ndarray) -> np.ndarray:
    """Return the indices that sort `polygons` by the area of their shells, descending and stably.

    When they are rasterised in this order, the smaller polygon takes precedence, and then the later one.
    """
    shell_areas = shapely.area(shapely.polygons(shapely.get_exterior_ring(polygons)))
    return np.argsort(-shell_areas, kind="stable")


def translate_geometry(geometry: Any, x: float, y: float) -> Any:
    """Add (`x`, `y`) to the coordinates of `geometry`, or of an array of geometries."""
    return shapely.transform(geometry, lambda points: points + np.array([x, y]))
