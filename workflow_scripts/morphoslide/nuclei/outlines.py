"""Outlines as chain codes along pixel edges, which enclose exactly an object, and their curvature."""

from dataclasses import dataclass

import numpy as np

from morphoslide.core.compiled import compile_kernel, compile_vector_kernel
from morphoslide.nuclei.objects import STEP_X, STEP_Y, Objects


@dataclass(frozen=True)
class Outlines:
    """Closed chain codes, clockwise as displayed, with one step code per pixel edge."""

    starts: np.ndarray  # x, y of each outline's first pixel corner
    lengths: np.ndarray  # steps in each outline
    steps: np.ndarray  # uint8, concatenated over the outlines

    def compute_corners(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the (x, y) of every corner, and the index of its outline."""
        outline_indices = np.repeat(np.arange(len(self.lengths)), self.lengths)
        moves = np.array([STEP_X, STEP_Y]).T[self.steps]
        # Each outline returns to its start, so one running sum serves them all.
        points = np.cumsum(moves, axis=0) - moves + self.starts[outline_indices]
        is_corner = self.steps != np.roll(self.steps, 1)
        is_corner[np.cumsum(self.lengths) - self.lengths] = True
        return points[is_corner], outline_indices[is_corner]


# From a pixel corner, the pixel ahead and to the left of each step. The next entry is the one to its right.
_AHEAD_X = (0, 0, -1, -1)
_AHEAD_Y = (-1, 0, 0, -1)


def trace_outlines(labels: np.ndarray, objects: Objects) -> Outlines:
    """Trace the outer boundary of each of `objects`, or of its largest connected component."""
    return Outlines(*_trace_objects(labels, objects.ids, objects.sizes, objects.boxes))


@compile_kernel
def _has_label(labels: np.ndarray, label: int, x: int, y: int) -> bool:
    return 0 <= y < labels.shape[0] and 0 <= x < labels.shape[1] and labels[y, x] == label


@compile_kernel
def trace_outline(
    labels: np.ndarray, label: int, start_x: int, start_y: int, steps: np.ndarray
) -> tuple[int, int]:
    """Trace the boundary of `label` from the top left corner of pixel (`start_x`, `start_y`).

    The pixel above must be outside the object, which stays on the right. Diagonal pixels are connected. Fills
    `steps`, and returns the step count and the signed enclosed area.
    """
    x = start_x
    y = start_y
    step = 0
    length = 0
    area = 0
    while True:
        steps[length] = step
        length += 1
        area += x * STEP_Y[step]
        x += STEP_X[step]
        y += STEP_Y[step]
        right = (step + 1) & 3
        if _has_label(labels, label, x + _AHEAD_X[step], y + _AHEAD_Y[step]):
            step = (step + 3) & 3
        elif not _has_label(labels, label, x + _AHEAD_X[right], y + _AHEAD_Y[right]):
            step = right
        if x == start_x and y == start_y and step == 0:
            return length, area


@compile_kernel
def _trace_objects(
    labels: np.ndarray, ids: np.ndarray, sizes: np.ndarray, boxes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    starts = np.zeros((len(ids), 2), np.int32)
    lengths = np.zeros(len(ids), np.int32)
    steps = np.empty(4 * sizes.sum(), np.uint8)
    offset = 0
    for index in range(len(ids)):
        label = ids[index]
        max_area = 0
        area = 0
        for y in range(boxes[index, 1], boxes[index, 3]):
            for x in range(boxes[index, 0], boxes[index, 2]):
                if 2 * max_area >= sizes[index]:
                    break
                if labels[y, x] == label and not _has_label(labels, label, x, y - 1):
                    length, area = trace_outline(labels, label, x, y, steps[offset:])
                    if area > max_area:
                        max_area = area
                        lengths[index] = length
                        starts[index, 0] = x
                        starts[index, 1] = y
        if area < max_area:
            trace_outline(labels, label, int(starts[index, 0]), int(starts[index, 1]), steps[offset:])
        offset += lengths[index]
    return starts, lengths, steps[:offset].copy()


@dataclass(frozen=True)
class Curves:
    """Outlines resampled at about one point per pixel. Outline i is rows offsets[i] to offsets[i + 1]."""

    offsets: np.ndarray
    points: np.ndarray  # x, y from the outline's start
    velocity: np.ndarray  # the smoothed x', y'
    curvature: np.ndarray  # 1/pixel; positive where convex


def compute_outline_curvature(outlines: Outlines, sigma: float) -> Curves:
    """Compute k = (x'y" - y'x") / (x'^2 + y'^2)^1.5 on the polygon through the pixel edges' midpoints.

    The derivatives are smoothed by a Gaussian of `sigma` pixels.
    """
    offsets, points = _resample_outlines(outlines.lengths, outlines.steps)
    _, first_derivative, second_derivative = build_gaussian_derivatives(sigma)
    # Smoothing turns the tip of a thin spike into a cusp, whose curvature would be unbounded.
    return Curves(
        offsets,
        points,
        *_differentiate_curves(offsets, points, first_derivative, second_derivative, 4 / sigma),
    )


def build_gaussian_derivatives(sigma: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return correlation weights of a Gaussian and its first two derivatives, out to 4 `sigma` pixels."""
    radius = max(1, round(4 * sigma))
    offsets = np.arange(-radius, radius + 1)
    gaussian = np.exp(-0.5 * (offsets / sigma) ** 2)
    gaussian /= gaussian.sum()
    variance = gaussian @ offsets**2
    # Sampled moments replace sigma^2, so that a constant gives 0 and a ramp or parabola its exact derivative.
    second = (offsets**2 - variance) * gaussian
    return gaussian, offsets * gaussian / variance, 2 * second / (second @ offsets**2)


@compile_kernel
def _resample_outlines(lengths: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return offsets and points at equal arc lengths along each outline.

    Edge midpoints are 1 apart along a straight run, and sqrt(1/2) apart around a corner.
    """
    offsets = np.zeros(len(lengths) + 1, np.int64)
    points = np.empty((len(steps), 2))
    step_offset = 0
    point_offset = 0
    for index, length in enumerate(lengths):
        chain = steps[step_offset : step_offset + length]
        step_offset += length
        turn_count = int(chain[0] != chain[-1])
        for i in range(1, length):
            turn_count += chain[i] != chain[i - 1]
        perimeter = length - turn_count * (1 - np.sqrt(0.5))
        count = round(perimeter)
        spacing = perimeter / count
        x = 0.5
        y = 0.0
        arc = 0.0
        point_index = 0
        for i in range(length):
            step = chain[i]
            next_step = chain[i + 1] if i + 1 < length else chain[0]
            dx = (STEP_X[step] + STEP_X[next_step]) / 2
            dy = (STEP_Y[step] + STEP_Y[next_step]) / 2
            segment_length = 1.0 if step == next_step else np.sqrt(0.5)
            while point_index < count and point_index * spacing < arc + segment_length:
                distance = point_index * spacing - arc
                points[point_offset + point_index, 0] = x + dx * distance / segment_length
                points[point_offset + point_index, 1] = y + dy * distance / segment_length
                point_index += 1
            x += dx
            y += dy
            arc += segment_length
        point_offset += count
        offsets[index + 1] = point_offset
    return offsets, points[:point_offset]


@compile_vector_kernel
def _differentiate_curves(
    offsets: np.ndarray,
    points: np.ndarray,
    first_derivative: np.ndarray,
    second_derivative: np.ndarray,
    max_curvature: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the velocity, and the curvature clipped to +-`max_curvature`, by periodic correlation."""
    velocity = np.empty_like(points)
    curvature = np.empty(len(points))
    tap_count = len(first_derivative)
    xs = np.empty(len(points) + tap_count)
    ys = np.empty(len(points) + tap_count)
    for index in range(len(offsets) - 1):
        start = offsets[index]
        count = offsets[index + 1] - offsets[index]
        source = -(tap_count // 2) % count
        for i in range(count + tap_count - 1):
            xs[i] = points[start + source, 0]
            ys[i] = points[start + source, 1]
            source = source + 1 if source + 1 < count else 0
        for i in range(count):
            dx = dy = ddx = ddy = 0.0
            for tap in range(tap_count):
                x = xs[np.uint64(i + tap)]
                y = ys[np.uint64(i + tap)]
                dx += first_derivative[tap] * x
                dy += first_derivative[tap] * y
                ddx += second_derivative[tap] * x
                ddy += second_derivative[tap] * y
            speed_squared = dx * dx + dy * dy + 1e-30
            value = (dx * ddy - dy * ddx) / (speed_squared * np.sqrt(speed_squared))
            velocity[start + i, 0] = dx
            velocity[start + i, 1] = dy
            curvature[start + i] = min(max_curvature, max(-max_curvature, value))
    return velocity, curvature
