"""Measure the tissue area of each class in each square of a grid, by scanline rasterisation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import shapely

from morphoslide.annotations.frames import describe_crop_setting
from morphoslide.annotations.geometry import compute_painting_order
from morphoslide.annotations.placement import OutlineFit
from morphoslide.annotations.regions import Shape
from morphoslide.core.compiled import compile_kernel
from morphoslide.core.errors import InputError
from morphoslide.slides.tissue_map import TissueMap

_MIN_REPORTED_FRACTION = 1e-6  # a class gets a row only if it covers more of a square's tissue than this
# The slide is cut into rectangles, called samples, at every grid edge and quarter of a tissue map pixel. Each
# sample thus lies in one square and one map pixel, and an outline that follows the grid is measured exactly.
_SAMPLES_PER_MAP_PIXEL = 4
# The weight of a sample on glass; tissue has 1. It is not zero, so that a square whose only tissue is a
# sliver lost in rounding still gets a class.
_GLASS_WEIGHT = 1e-12


class ClassifiedPolygons(NamedTuple):
    polygons: np.ndarray
    class_indices: np.ndarray  # for each polygon, into `labels`
    labels: np.ndarray  # sorted and unique


@dataclass(frozen=True)
class _SampleAxis:
    """The samples along x or y, in level-0 pixels."""

    centres: np.ndarray
    lengths: np.ndarray
    map_indices: np.ndarray  # the tissue map's column or row
    grid_indices: np.ndarray  # the grid's column or row, or -1 where it has no square

    @classmethod
    def from_squares(
        cls, origin: int, length: int, map_downsample: float, map_size: int, squares: pd.DataFrame
    ) -> _SampleAxis:
        """Divide the `length` level-0 pixels from `origin`, which the map covers with `map_size` pixels.

        The three columns of `squares` are each square's grid index, start and length along this axis.
        """
        unsorted = squares.drop_duplicates().to_numpy(np.int64)
        indices, starts, square_lengths = unsorted[np.argsort(unsorted[:, 1])].T
        ends = starts + square_lengths
        regular_edges = origin + np.arange(0, length, map_downsample / _SAMPLES_PER_MAP_PIXEL)
        edges = np.unique(np.concatenate([regular_edges, starts, ends, [origin + length]]))
        centres = (edges[:-1] + edges[1:]) / 2
        map_indices = np.minimum(((centres - origin) / map_downsample).astype(np.int64), map_size - 1)
        preceding = np.searchsorted(starts, centres) - 1
        in_square = (preceding >= 0) & (centres < ends[preceding])
        return cls(centres, np.diff(edges), map_indices, np.where(in_square, indices[preceding], -1))


def split_polygons(shapes: Sequence[Shape]) -> ClassifiedPolygons:
    """Split the geometries of `shapes` into single polygons, each with its class."""
    geometries = [shape.geometry for shape in shapes]
    polygons, shape_indices = shapely.get_parts(geometries or None, return_index=True)
    shape_labels = np.array([shape.label for shape in shapes], object)
    labels, class_indices = np.unique(shape_labels, return_inverse=True)
    return ClassifiedPolygons(polygons, class_indices[shape_indices], labels)


def measure_annotated_areas(
    shapes: Sequence[Shape], tissue_map: TissueMap, squares: pd.DataFrame
) -> pd.DataFrame:
    """Return the usable tissue of each class of `shapes` in each of `squares`, as in `SlideLabels.areas`.

    `squares` comes from `Grid.tabulate_squares`. Where polygons overlap, the one with the smaller shell takes
    precedence, and then the later one. Unannotated tissue has no row. Raises InputError if `shapes` mostly
    miss the tissue.
    """
    polygons, class_indices, labels = split_polygons(shapes)
    polygon_counts = shapely.get_num_geometries(np.array([shape.geometry for shape in shapes], object))
    is_model_output = np.repeat([bool(shape.is_model_output) for shape in shapes], polygon_counts)
    # Model output is rasterised as a second set of classes.
    codes = np.where(is_model_output, class_indices + len(labels), class_indices)
    code_fractions = np.zeros((len(squares), 2 * len(labels)))
    if len(polygons) and len(squares):
        order = compute_painting_order(polygons)
        measured, annotated = _measure_class_fractions(polygons[order], codes[order], tissue_map, squares)
        _require_plausible_fit(polygons, annotated, tissue_map)
        code_fractions[:, : measured.shape[1]] = measured
    user_fractions, model_fractions = np.hsplit(code_fractions, [len(labels)])
    fractions = user_fractions + model_fractions
    square_indices, label_indices = np.nonzero(fractions > _MIN_REPORTED_FRACTION)
    areas = squares[["row", "column"]].iloc[square_indices].reset_index(drop=True)
    return areas.assign(
        label=labels[label_indices],
        area_mm2=fractions[square_indices, label_indices] * squares["tissue_mm2"].to_numpy()[square_indices],
        is_model_output=model_fractions[square_indices, label_indices] > _MIN_REPORTED_FRACTION,
    )


def _require_plausible_fit(polygons: np.ndarray, annotated: np.ndarray, tissue_map: TissueMap) -> None:
    """Reject `polygons` of another slide or frame, which would silently label the wrong tissue."""
    fit = OutlineFit.from_polygons(polygons, annotated.view(np.uint8), tissue_map.materials, tissue_map.view)
    if fit.is_plausible:
        return
    area = tissue_map.area
    left, top, right, bottom = shapely.total_bounds(polygons)
    raise InputError(
        f"The annotation mostly misses the tissue: {fit.tissue_fraction:.0%} of its area lies on it. "
        f"It spans x {left:.0f} to {right:.0f} and y {top:.0f} to {bottom:.0f}, and the scan "
        f"x {area.x} to {area.x + area.width} and y {area.y} to {area.y + area.height}. "
        f"Check that it was made on this slide, and exported in pixels at full resolution."
        f"{describe_crop_setting(area)} If the tissue is too pale to be detected, give the slide a mask."
    )


def _measure_class_fractions(
    polygons: np.ndarray, class_indices: np.ndarray, tissue_map: TissueMap, squares: pd.DataFrame
) -> tuple[np.ndarray, np.ndarray]:
    """Rasterise `polygons`, each over its predecessors. `class_indices` has their classes, from 0.

    Returns the fraction of each square's tissue in each class, with the shape (squares, classes), and a mask
    of the tissue map's pixels that any polygon touches.
    """
    tissue = tissue_map.tissue
    area = tissue_map.view.area
    downsample = tissue_map.view.downsample
    map_height, map_width = tissue.shape
    x_squares = squares[["column", "x", "width"]]
    y_squares = squares[["row", "y", "height"]]
    x_axis = _SampleAxis.from_squares(area.x, area.width, downsample, map_width, x_squares)
    y_axis = _SampleAxis.from_squares(area.y, area.height, downsample, map_height, y_squares)

    # Index -1 selects an extra row and column without squares, and an extra class for unannotated tissue.
    square_indices = np.full((y_axis.grid_indices.max() + 2, x_axis.grid_indices.max() + 2), -1)
    square_indices[squares["row"].to_numpy(), squares["column"].to_numpy()] = np.arange(len(squares))
    areas = np.zeros((len(squares), class_indices.max() + 2))
    annotated = np.zeros(tissue.shape, bool)

    scanlines, polygon_indices, starts, ends = _compute_spans(polygons, x_axis.centres, y_axis.centres)
    scanline_offsets = np.searchsorted(scanlines, np.arange(len(y_axis.centres) + 1))
    _accumulate_class_areas(
        (scanline_offsets, class_indices[polygon_indices], starts, ends),
        (x_axis.lengths, x_axis.map_indices, x_axis.grid_indices),
        (y_axis.lengths, y_axis.map_indices, y_axis.grid_indices),
        tissue,
        square_indices,
        areas,
        annotated,
    )
    return areas[:, :-1] / areas.sum(axis=1, keepdims=True), annotated


def _compute_spans(
    polygons: np.ndarray, x_centres: np.ndarray, y_centres: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the runs of sample centres inside `polygons`, sorted: scanline, polygon index, start and end."""
    rings, ring_polygons = shapely.get_rings(polygons, return_index=True)
    vertices, vertex_rings = shapely.get_coordinates(rings, return_index=True)
    x, y = vertices.T
    # An edge is identified by the index of its first vertex.
    edges = np.flatnonzero(vertex_rings[:-1] == vertex_rings[1:])
    next_scanlines = np.searchsorted(y_centres, y)
    first_scanlines = np.minimum(next_scanlines[edges], next_scanlines[edges + 1])
    crossing_counts = np.abs(next_scanlines[edges + 1] - next_scanlines[edges])
    crossing_offsets = np.cumsum(crossing_counts) - crossing_counts

    # From here on, each array has one element per crossing of an edge and a scanline.
    tails = np.repeat(edges, crossing_counts)
    heads = tails + 1
    scanlines = np.arange(len(tails)) + np.repeat(first_scanlines - crossing_offsets, crossing_counts)
    crossing_x = x[tails] + (y_centres[scanlines] - y[tails]) / (y[heads] - y[tails]) * (x[heads] - x[tails])
    sample_indices = np.searchsorted(x_centres, crossing_x)
    key_shape = (len(y_centres), len(polygons), len(x_centres) + 1)
    keys = np.ravel_multi_index((scanlines, ring_polygons[vertex_rings[tails]], sample_indices), key_shape)
    # A scanline crosses a polygon's rings an even number of times, alternately entering and leaving.
    keys.sort()
    return *np.unravel_index(keys[0::2], key_shape), keys[1::2] % key_shape[2]


@compile_kernel
def _accumulate_class_areas(
    spans: tuple[np.ndarray, ...],
    x_axis: tuple[np.ndarray, ...],
    y_axis: tuple[np.ndarray, ...],
    tissue: np.ndarray,
    square_indices: np.ndarray,
    areas: np.ndarray,
    annotated: np.ndarray,
) -> None:
    """Add each sample's tissue area to `areas[square, class]`, for the class of the last span over it.

    Also sets the pixels of the tissue map that any span touches in `annotated`.
    """
    scanline_offsets, span_classes, starts, ends = spans
    widths, map_columns, grid_columns = x_axis
    heights, map_rows, grid_rows = y_axis
    sample_classes = np.empty(len(widths), np.int64)
    for scanline in range(len(heights)):
        sample_classes[:] = -1
        for span in range(scanline_offsets[scanline], scanline_offsets[scanline + 1]):
            sample_classes[starts[span] : ends[span]] = span_classes[span]
        for sample in range(len(widths)):
            if sample_classes[sample] >= 0:
                annotated[map_rows[scanline], map_columns[sample]] = True
            square = square_indices[grid_rows[scanline], grid_columns[sample]]
            if square >= 0:
                weight = 1.0 if tissue[map_rows[scanline], map_columns[sample]] else _GLASS_WEIGHT
                areas[square, sample_classes[sample]] += weight * widths[sample] * heights[scanline]
