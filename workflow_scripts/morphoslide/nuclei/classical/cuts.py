"""Cut clumps of nuclei by geometric reasoning over their notches (after Wen, Chang and Parvin 2009)."""

from typing import NamedTuple

import numpy as np

from morphoslide.core.compiled import compile_kernel, compile_vector_kernel
from morphoslide.nuclei.objects import STEP_X, STEP_Y
from morphoslide.nuclei.outlines import build_gaussian_derivatives, trace_outline

SMOOTHING_UM = 1.5
MIN_CONCAVITY_PER_UM = 0.12  # the concave curvature that a notch must exceed
SPACING_UM = 1.5  # a notch is the most concave point within this distance along the boundary


class Notches(NamedTuple):
    """Concave boundary points, in row-major order, so that ties break the same way in every window."""

    x: np.ndarray
    y: np.ndarray
    normal_x: np.ndarray  # the unit vector into the mask
    normal_y: np.ndarray
    concavity: np.ndarray  # 1/pixel


def find_notches(mask: np.ndarray, mpp: float) -> Notches:
    """Return the concave curvature maxima of all boundaries of the 0/1 `mask`, including its holes.

    Curvature is computed per pixel edge. Resampling by arc length would make each notch depend on its entire
    outline, which a window may truncate.
    """
    gaussian, derivative, _ = build_gaussian_derivatives(SMOOTHING_UM / mpp)
    weights = gaussian.astype(np.float32), derivative.astype(np.float32)
    rows = _scan_boundaries(mask, *weights, MIN_CONCAVITY_PER_UM * mpp, max(1, round(SPACING_UM / mpp)))
    return Notches(*np.ascontiguousarray(rows[np.lexsort((rows[:, 0], rows[:, 1]))].T))


@compile_kernel
def _scan_boundaries(
    mask: np.ndarray, gaussian: np.ndarray, derivative: np.ndarray, min_concavity: float, spacing: int
) -> np.ndarray:
    """Return a row of `Notches` fields for each edge whose concavity is a peak above `min_concavity`."""
    height, width = mask.shape
    visited = np.zeros((height, width), np.uint8)  # pixels whose top edge is done
    steps = np.empty(2 * (height + 1) * (width + 1), np.uint8)
    notches = []
    for top in range(height):
        for left in range(width):
            if mask[top, left] <= (mask[top - 1, left] if top else 0) or visited[top, left]:
                continue
            length, _ = trace_outline(mask, 1, left, top, steps)
            dx, dy, concavity = _compute_concavity(steps[:length], gaussian, derivative)
            x = left
            y = top
            for i in range(length):
                step = steps[i]
                if step == 0:
                    visited[y, x] = 1
                if concavity[i] > min_concavity and _is_peak(concavity, i, spacing):
                    middle_x = x + STEP_X[step] / 2
                    middle_y = y + STEP_Y[step] / 2
                    speed = np.hypot(dx[i], dy[i]) + 1e-12
                    notches.append((middle_x, middle_y, -dy[i] / speed, dx[i] / speed, concavity[i]))
                x += STEP_X[step]
                y += STEP_Y[step]
    return np.array(notches) if len(notches) else np.empty((0, 5))


@compile_vector_kernel
def _compute_concavity(
    chain: np.ndarray, gaussian: np.ndarray, derivative: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the smoothed x' and y' of a closed `chain`, and its concavity.

    The concavity is (y'x" - x'y") / (x'^2 + y'^2)^1.5.
    """
    length = len(chain)
    tap_count = len(gaussian)
    step_x = np.empty(length + tap_count, np.float32)
    step_y = np.empty(length + tap_count, np.float32)
    source = -(tap_count // 2) % length
    for i in range(length + tap_count):
        step_x[i] = STEP_X[chain[source]]
        step_y[i] = STEP_Y[chain[source]]
        source = source + 1 if source + 1 < length else 0
    result = np.empty((3, length))
    for i in range(length):
        dx = dy = ddx = ddy = np.float32(0)
        for tap in range(tap_count):
            x = step_x[np.uint64(i + tap)]
            y = step_y[np.uint64(i + tap)]
            dx += gaussian[tap] * x
            dy += gaussian[tap] * y
            ddx += derivative[tap] * x
            ddy += derivative[tap] * y
        speed_squared = dx * dx + dy * dy + np.float32(1e-12)
        result[0, i] = dx
        result[1, i] = dy
        result[2, i] = (dy * ddx - dx * ddy) / (speed_squared * np.sqrt(speed_squared))
    return result[0], result[1], result[2]


@compile_kernel
def _is_peak(values: np.ndarray, index: int, spacing: int) -> bool:
    """Return whether values[index] is the first maximum within `spacing` in the circular array `values`."""
    for distance in range(1, spacing + 1):
        after = values[(index + distance) % len(values)]
        before = values[(index - distance) % len(values)]
        if after > values[index] or before >= values[index]:
            return False
    return True


# Each rule looks only at nearby notches, so a clump that a window truncates is cut the same way.
MAX_CUT_UM = 15.0
# The minimum cosine between a cut and each notch's normal, and the maximum cosine between the two normals.
MIN_ALIGNMENT = 0.3
MAX_NORMAL_COSINE = 0.3
# An unpaired notch is cut along its normal if its concavity exceeds the first limit, and the opposite
# boundary is within the second.
MIN_UNPAIRED_CONCAVITY_PER_UM = 0.5
MAX_UNPAIRED_CUT_UM = 4.0


def cut_clumps(mask: np.ndarray, mpp: float) -> np.ndarray:
    """Return a copy of the 0/1 `mask` with lines erased between touching nuclei, which are 4-connected."""
    notches = find_notches(mask, mpp)
    pairs, costs = _find_candidate_cuts(mask, notches, MAX_CUT_UM / mpp, MIN_ALIGNMENT, MAX_NORMAL_COSINE)
    cut = mask.copy()
    is_used = np.zeros(len(notches.x), np.bool_)
    _cut_junctions(cut, notches, pairs, is_used)
    _cut_pairs(cut, notches, pairs[np.argsort(costs, kind="stable")], is_used)
    unpaired = np.flatnonzero(~is_used & (notches.concavity > MIN_UNPAIRED_CONCAVITY_PER_UM * mpp))
    _cut_unpaired(cut, notches, unpaired, round(MAX_UNPAIRED_CUT_UM / mpp))
    return cut


@compile_kernel
def _find_candidate_cuts(
    mask: np.ndarray, notches: Notches, max_length: float, min_alignment: float, max_normal_cosine: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the Delaunay edges (i < j, sorted) in `mask` that join opposing notches, and their costs.

    An edge costs its length times 3 - cos(a) - cos(b), where a and b are its angles to the two normals.
    """
    x, y, normal_x, normal_y, _ = notches
    pairs = []
    costs = []
    for i in range(len(x)):
        for j in range(i + 1, len(x)):
            dx = x[j] - x[i]
            dy = y[j] - y[i]
            if dy > max_length:
                break
            if not 0 < dx * dx + dy * dy <= max_length * max_length:
                continue
            length = np.sqrt(dx * dx + dy * dy)
            alignment_i = (normal_x[i] * dx + normal_y[i] * dy) / length
            alignment_j = -(normal_x[j] * dx + normal_y[j] * dy) / length
            if (
                min(alignment_i, alignment_j) >= min_alignment
                and normal_x[i] * normal_x[j] + normal_y[i] * normal_y[j] <= max_normal_cosine
                and not _find_exit_distance(mask, x[i], y[i], dx / length, dy / length, int(length) - 2)
                and is_delaunay_edge(x, y, i, j, max_length)
            ):
                pairs.append((i, j))
                costs.append(length * (3 - alignment_i - alignment_j))
    return (np.array(pairs), np.array(costs)) if len(pairs) else (np.empty((0, 2), np.int64), np.empty(0))


@compile_kernel
def is_delaunay_edge(x: np.ndarray, y: np.ndarray, i: int, j: int, radius: float) -> bool:
    """Return whether some circle through points `i` and `j` contains no other point within `radius`.

    That holds if the widest angles that the edge subtends on its two sides sum to at most 180 degrees. `y`
    must be sorted.
    """
    dx = x[j] - x[i]
    dy = y[j] - y[i]
    # The cotangents of the widest angle on each side of the edge.
    left = np.inf
    right = np.inf
    for k in range(np.searchsorted(y, y[i] - radius), np.searchsorted(y, y[i] + radius, side="right")):
        offset_x = x[k] - x[i]
        offset_y = y[k] - y[i]
        if abs(offset_x) <= radius:
            cross = dx * offset_y - dy * offset_x
            dot = offset_x * (offset_x - dx) + offset_y * (offset_y - dy)
            if cross > 0:
                left = min(left, dot / cross)
            elif cross < 0:
                right = min(right, -dot / cross)
            elif dot < 0:
                return False
    return left + right >= 0


@compile_kernel
def _find_junctions(pairs: np.ndarray, notch_count: int) -> tuple[list[tuple[int, int, int]], list[int]]:
    """Return the triangles that the edges `pairs` form, and a junction id shared by adjacent triangles."""
    edge_offsets = np.searchsorted(pairs[:, 0].copy(), np.arange(notch_count + 1))
    parent = np.arange(len(pairs))
    triangles = []
    sides = []
    for ij in range(len(pairs)):
        i = pairs[ij, 0]
        j = pairs[ij, 1]
        for ik in range(ij + 1, edge_offsets[i + 1]):
            for jk in range(edge_offsets[j], edge_offsets[j + 1]):
                if pairs[ik, 1] == pairs[jk, 1]:
                    triangles.append((i, j, pairs[ik, 1]))
                    sides.append(ij)
                    parent[_find_root(parent, ik)] = _find_root(parent, ij)
                    parent[_find_root(parent, jk)] = _find_root(parent, ij)
    return triangles, [_find_root(parent, side) for side in sides]


@compile_kernel
def _find_root(parent: np.ndarray, edge: int) -> int:
    while parent[edge] != edge:
        edge = parent[edge]
    return edge


@compile_kernel
def _cut_junctions(cut: np.ndarray, notches: Notches, pairs: np.ndarray, is_used: np.ndarray) -> None:
    """Cut from the corners of each junction to their mean. At a junction, three or more nuclei meet."""
    triangles, junctions = _find_junctions(pairs, len(is_used))
    sums = np.zeros((len(pairs), 3))
    for index, junction in enumerate(junctions):
        for corner in triangles[index]:
            sums[junction] += np.array((notches.x[corner], notches.y[corner], 1.0))
    for index, junction in enumerate(junctions):
        sum_x, sum_y, count = sums[junction]
        for corner in triangles[index]:
            x = notches.x[corner]
            y = notches.y[corner]
            _erase_line(cut, x, y, (sum_x - count * x) / count, (sum_y - count * y) / count)
            is_used[corner] = True


@compile_kernel
def _cut_pairs(cut: np.ndarray, notches: Notches, pairs: np.ndarray, is_used: np.ndarray) -> None:
    """Cut along each edge of `pairs` in order, unless one of its notches is already used."""
    for edge in range(len(pairs)):
        i = pairs[edge, 0]
        j = pairs[edge, 1]
        if not (is_used[i] or is_used[j]):
            _erase_line(
                cut, notches.x[i], notches.y[i], notches.x[j] - notches.x[i], notches.y[j] - notches.y[i]
            )
            is_used[i] = is_used[j] = True


@compile_kernel
def _cut_unpaired(cut: np.ndarray, notches: Notches, unpaired: np.ndarray, max_length: int) -> None:
    """Cut from each `unpaired` notch along its normal, to the boundary or an earlier cut."""
    x, y, normal_x, normal_y, _ = notches
    lengths = [_find_exit_distance(cut, x[i], y[i], normal_x[i], normal_y[i], max_length) for i in unpaired]
    for index, i in enumerate(unpaired):
        if lengths[index]:
            _erase_line(cut, x[i], y[i], lengths[index] * normal_x[i], lengths[index] * normal_y[i])


@compile_kernel
def _floor_sum(start: float, offset: float) -> int:
    """Return floor(start + offset), with rounding that does not depend on the window's origin."""
    integer_part = np.floor(start)
    return int(integer_part + np.floor(start - integer_part + offset))


@compile_kernel
def _find_exit_distance(
    mask: np.ndarray, x: float, y: float, unit_x: float, unit_y: float, max_length: int
) -> int:
    """Return the first distance from 2 to `max_length` pixels at which a ray is outside `mask`, or 0."""
    for distance in range(2, max_length + 1):
        column = _floor_sum(x, distance * unit_x)
        row = _floor_sum(y, distance * unit_y)
        if not (0 <= row < mask.shape[0] and 0 <= column < mask.shape[1] and mask[row, column]):
            return distance
    return 0


@compile_kernel
def _erase_line(mask: np.ndarray, x: float, y: float, dx: float, dy: float) -> None:
    """Clear an 8-connected line from (x, y) to (x + dx, y + dy), and one pixel beyond each end."""
    span = max(abs(dx), abs(dy), 1.0)
    # The step along the longer axis is exactly 1, so no pixel is skipped.
    dx = dx / span
    dy = dy / span
    for step in range(-1, int(np.ceil(span)) + 2):
        column = _floor_sum(x, step * dx)
        row = _floor_sum(y, step * dy)
        if 0 <= row < mask.shape[0] and 0 <= column < mask.shape[1]:
            mask[row, column] = 0
