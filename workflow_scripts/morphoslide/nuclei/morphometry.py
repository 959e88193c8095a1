"""The 15 morphometric features, for all nuclei of an image at once."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from morphoslide.core.compiled import compile_kernel
from morphoslide.core.grid import Box
from morphoslide.nuclei.columns import FEATURES
from morphoslide.nuclei.objects import Objects, find_objects
from morphoslide.nuclei.outlines import (
    Outlines,
    build_gaussian_derivatives,
    compute_outline_curvature,
    trace_outlines,
)

CURVATURE_SIGMA_UM = 1.0
GRADIENT_SIGMA_UM = 0.5


def measure_objects(
    rgb: np.ndarray, labels: np.ndarray, objects: Objects, outlines: Outlines, mpp: float
) -> np.ndarray:
    """Return a float32 row of FEATURES for each of `objects`.

    `voronoi_size` is left NaN, because it depends on all nuclei of the slide.
    """
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    gaussian, derivative, _ = build_gaussian_derivatives(GRADIENT_SIGMA_UM / mpp)
    gradient_x = cv2.sepFilter2D(grey, cv2.CV_32F, derivative, gaussian, borderType=cv2.BORDER_REFLECT)
    gradient_y = cv2.sepFilter2D(grey, cv2.CV_32F, gaussian, derivative, borderType=cv2.BORDER_REFLECT)
    sums = _sum_object_pixels(labels, grey, gradient_x, gradient_y, objects.ids, objects.boxes)
    *moments, grey_sum, grey_square_sum, gradient_sum, gradient_square_sum = sums
    columns = {"size": objects.sizes * mpp**2, "voronoi_size": np.full(len(objects), np.nan)}
    columns |= _fit_ellipses(objects.sizes, *moments, mpp=mpp)
    columns |= _measure_curvature(outlines, mpp)
    columns |= _compute_mean_and_std("intensity", objects.sizes, grey_sum, grey_square_sum)
    columns |= _compute_mean_and_std(
        "gradient", objects.sizes, gradient_sum / mpp, gradient_square_sum / mpp**2
    )
    columns |= _measure_background(grey, objects, grey_sum, grey_square_sum)
    return np.column_stack([columns[name] for name in FEATURES]).astype(np.float32)


def _fit_ellipses(
    count: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    xx: np.ndarray,
    xy: np.ndarray,
    yy: np.ndarray,
    *,
    mpp: float,
) -> dict[str, np.ndarray]:
    """Return the features of the ellipses with the given pixel `count` and sums of x, y, xx, xy and yy.

    Rotation is anticlockwise from the x axis as displayed, in [0, pi).
    """
    variance_x = (count * xx - x * x) / count**2
    covariance = (count * xy - x * y) / count**2
    variance_y = (count * yy - y * y) / count**2
    eigenvalue_gap = np.hypot(variance_x - variance_y, 2 * covariance)
    major, minor = (
        4 * np.sqrt(np.maximum(variance_x + variance_y + sign * eigenvalue_gap, 0) / 2) for sign in (1, -1)
    )
    return {
        "major_axis": major * mpp,
        "minor_axis": minor * mpp,
        "aspect_ratio": np.maximum(major, 1) / np.maximum(minor, 1),
        "rotation": np.arctan2(-2 * covariance, variance_x - variance_y) / 2 % np.pi,
    }


def _measure_curvature(outlines: Outlines, mpp: float) -> dict[str, np.ndarray]:
    curves = compute_outline_curvature(outlines, CURVATURE_SIGMA_UM / mpp)
    curvature = np.abs(curves.curvature) / mpp
    starts = curves.offsets[:-1]
    counts = np.diff(curves.offsets)
    square_sums = np.add.reduceat(curvature**2, starts)
    columns = _compute_mean_and_std("curvature", counts, np.add.reduceat(curvature, starts), square_sums)
    return columns | {
        "bending_energy": square_sums / counts,
        "curvature_max": np.maximum.reduceat(curvature, starts),
    }


def _measure_background(
    grey: np.ndarray, objects: Objects, object_sums: np.ndarray, object_square_sums: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the statistics of `grey` over each bounding box minus its object.

    A box that the object fills is first expanded by one pixel.
    """
    boxes = objects.boxes.copy()
    boxes[_compute_box_areas(boxes) == objects.sizes] += (-1, -1, 1, 1)
    boxes = np.clip(boxes, 0, grey.shape[::-1] * 2)
    sums, square_sums = _sum_boxes(grey, boxes)
    # An object that fills the image is used as its background.
    has_background = _compute_box_areas(boxes) > objects.sizes
    counts = _compute_box_areas(boxes) - np.where(has_background, objects.sizes, 0)
    sums = sums - np.where(has_background, object_sums, 0)
    square_sums = square_sums - np.where(has_background, object_square_sums, 0)
    return _compute_mean_and_std("background", counts, sums, square_sums)


def _compute_box_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def _compute_mean_and_std(
    name: str, counts: np.ndarray, sums: np.ndarray, square_sums: np.ndarray
) -> dict[str, np.ndarray]:
    mean = sums / counts
    return {f"{name}_mean": mean, f"{name}_std": np.sqrt(np.maximum(square_sums / counts - mean**2, 0))}


@compile_kernel
def _sum_object_pixels(
    labels: np.ndarray,
    grey: np.ndarray,
    gradient_x: np.ndarray,
    gradient_y: np.ndarray,
    ids: np.ndarray,
    boxes: np.ndarray,
) -> np.ndarray:
    """Sum x, y, xx, xy, yy, grey, grey^2, |gradient| and |gradient|^2 over each object's pixels.

    x and y are relative to the bounding box, so that the features do not depend on the object's position.
    """
    sums = np.empty((9, len(ids)))
    for index in range(len(ids)):
        left = boxes[index, 0]
        top = boxes[index, 1]
        sum_x = sum_y = sum_xx = sum_xy = sum_yy = 0
        grey_sum = grey_square_sum = np.int64(0)
        gradient_sum = gradient_square_sum = 0.0
        for y in range(boxes[index, 3] - top):
            for x in range(boxes[index, 2] - left):
                row = np.uint64(top + y)
                column = np.uint64(left + x)
                if labels[row, column] == ids[index]:
                    sum_x += x
                    sum_y += y
                    sum_xx += x * x
                    sum_xy += x * y
                    sum_yy += y * y
                    value = np.int64(grey[row, column])
                    grey_sum += value
                    grey_square_sum += value * value
                    squared_gradient = gradient_x[row, column] ** 2 + gradient_y[row, column] ** 2
                    gradient_sum += np.sqrt(squared_gradient)
                    gradient_square_sum += squared_gradient
        sums[:5, index] = sum_x, sum_y, sum_xx, sum_xy, sum_yy
        sums[5, index] = grey_sum
        sums[6, index] = grey_square_sum
        sums[7, index] = gradient_sum
        sums[8, index] = gradient_square_sum
    return sums


@compile_kernel
def _sum_boxes(grey: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Sum `grey` and its square over each of `boxes`."""
    sums = np.empty((2, len(boxes)))
    for index in range(len(boxes)):
        grey_sum = grey_square_sum = np.int64(0)
        for y in range(boxes[index, 1], boxes[index, 3]):
            for x in range(boxes[index, 0], boxes[index, 2]):
                value = np.int64(grey[np.uint64(y), np.uint64(x)])
                grey_sum += value
                grey_square_sum += value * value
        sums[0, index] = grey_sum
        sums[1, index] = grey_square_sum
    return sums


@dataclass(frozen=True)
class MeasuredNuclei:
    """Measured nuclei, in the pixels of a view."""

    centroids: np.ndarray
    features: np.ndarray
    outlines: Outlines


def select_owned_objects(
    labels: np.ndarray, window: Box, box: Box, tissue: np.ndarray | None = None
) -> Objects:
    """Return the objects in `labels`, which covers `window`, whose centroids lie in `box` and on `tissue`.

    Disjoint boxes therefore never select the same object. `tissue` is a mask over `box`.
    """
    objects = find_objects(labels)
    column, row = (objects.centroids.astype(np.int64) + (window.x - box.x, window.y - box.y)).T
    owned = (column >= 0) & (column < box.width) & (row >= 0) & (row < box.height)
    if tissue is not None:
        owned[owned] = tissue[row[owned], column[owned]]
    return objects.select_objects(owned)


def measure_nuclei(
    rgb: np.ndarray, labels: np.ndarray, objects: Objects, window: Box, mpp: float
) -> MeasuredNuclei:
    """Measure `objects` in `rgb` and `labels`, which cover `window`. Coordinates are those of the view."""
    outlines = trace_outlines(labels, objects)
    corner = np.array([window.x, window.y], np.int32)
    features = measure_objects(rgb, labels, objects, outlines, mpp)
    return MeasuredNuclei(
        objects.centroids + corner, features, replace(outlines, starts=outlines.starts + corner)
    )
