"""The exact minimum cut of an 8-connected pixel grid, and geodesic weights for its links."""

import numpy as np
from scipy.sparse import csgraph, csr_array

from morphoslide.core.compiled import compile_kernel

# links[k, y, x] joins pixel (x, y) to the one at this offset.
OFFSET_X = (1, 0, 1, -1)
OFFSET_Y = (0, 1, 1, 1)
_FIXING_ITERATIONS = 4
_BACKGROUND = 0
_FOREGROUND = 1
_UNDECIDED = 2


@compile_kernel
def compute_geodesic_links(dx: np.ndarray, dy: np.ndarray, flatness: np.ndarray, scale: float) -> np.ndarray:
    """Return Boykov and Kolmogorov's weights times `scale`, as int16, averaged over each link's two ends.

    w = pi / (8 |e|) * g / (g + (1 - g) cos^2)^1.5, where g is `flatness` and the angle is between the offset
    e and the gradient (dx, dy), so links across an edge are cheap. Links out of the image are 0.
    """
    height, width = flatness.shape
    links = np.zeros((4, height, width), np.int16)
    row_weights = np.empty((2, width), np.float32)  # this row and the one above
    for k in range(4):
        e_x = OFFSET_X[k]
        e_y = OFFSET_Y[k]
        length = np.hypot(e_x, e_y)
        half_scale = np.float32(scale * np.pi / (8 * length) / 2)
        first = max(0, -e_x)
        last = width - max(0, e_x)
        for y in range(height):
            _compute_row_weights(
                dx[y],
                dy[y],
                flatness[y],
                np.float32(e_x / length),
                np.float32(e_y / length),
                row_weights[y % 2],
            )
            if y >= e_y:
                start_weights = row_weights[(y - e_y) % 2, first:last]
                end_weights = row_weights[y % 2, first + e_x : last + e_x]
                row = links[k, y - e_y, first:last]
                for x in range(len(row)):
                    row[x] = np.int32(half_scale * (start_weights[x] + end_weights[x]) + np.float32(0.5))
    return links


@compile_kernel
def _compute_row_weights(
    dx: np.ndarray,
    dy: np.ndarray,
    flatness: np.ndarray,
    unit_x: np.float32,
    unit_y: np.float32,
    out: np.ndarray,
) -> None:
    for x in range(len(out)):
        g = flatness[x]
        projection = dx[x] * unit_x + dy[x] * unit_y
        metric = g + (np.float32(1) - g) * projection * projection / (
            dx[x] * dx[x] + dy[x] * dy[x] + np.float32(1e-6)
        )
        out[x] = g / (metric * np.sqrt(metric))


def solve_minimum_cut(gains: np.ndarray, links: np.ndarray) -> np.ndarray:
    """Return the smallest 0/1 mask that maximises the sum of its integer `gains` minus the cut `links`."""
    state, pixels, undecided_gains = _fix_pixels(gains, links)
    if len(pixels):
        state.ravel()[pixels] = _find_source_side(
            undecided_gains, *_list_undecided_links(state, pixels, links)
        )
    return state


def _find_source_side(
    gains: np.ndarray, first: np.ndarray, second: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return a mask of the nodes that the source reaches after a maximum flow: the smallest optimal set.

    Links of `weights` join the nodes `first` and `second`. Positive `gains` are capacities from the source,
    and negative ones to the sink.
    """
    nodes = np.arange(len(gains))
    source = len(gains)
    sink = source + 1
    tails = np.concatenate([first, second, np.where(gains > 0, source, nodes)], dtype=np.int32)
    heads = np.concatenate([second, first, np.where(gains > 0, nodes, sink)], dtype=np.int32)
    capacities = np.concatenate([weights, weights, np.abs(gains)], dtype=np.int32)
    graph = csr_array((capacities, (tails, heads)), shape=(sink + 1, sink + 1))
    unsaturated = graph > csgraph.maximum_flow(graph, source, sink).flow
    return np.isin(nodes, csgraph.breadth_first_order(unsaturated, source, return_predecessors=False))


@compile_kernel
def _fix_pixels(gains: np.ndarray, links: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Decide each pixel whose gain outweighs its links to undecided pixels; all optima agree on it.

    A link to a decided pixel is added to the gain, which decides more pixels in the next iteration. Returns
    the states, and the flat indices and gains of the undecided pixels.
    """
    width = gains.shape[1]
    size = gains.size
    flat_gains = gains.ravel()
    flat_links = links.reshape(4, size)
    strides = [OFFSET_Y[k] * width + OFFSET_X[k] for k in range(4)]
    totals = np.zeros(size, np.int32)
    for k in range(4):
        _accumulate_weights(totals, flat_links[k])
        _accumulate_weights(totals[strides[k] :], flat_links[k])
    state = np.empty(size, np.uint8)
    for pixel in range(size):
        state[pixel] = _decide_state(flat_gains[pixel], totals[pixel])

    pixels = np.flatnonzero(state == _UNDECIDED)
    undecided_gains = np.empty(len(pixels), np.int64)
    count = len(pixels)
    for remaining in range(_FIXING_ITERATIONS, -1, -1):
        previous_count = count
        count = 0
        for pixel in pixels[:previous_count]:
            gain = int(flat_gains[pixel])
            total = 0
            for k in range(4):
                for link, neighbour in (
                    (pixel, pixel + strides[k]),
                    (pixel - strides[k], pixel - strides[k]),
                ):
                    if 0 <= neighbour < size:
                        total += flat_links[k, link] * (0, 0, 1)[state[neighbour]]
                        gain += flat_links[k, link] * (-1, 1, 0)[state[neighbour]]
            if remaining:  # the last iteration only reads, so its gains count every decided neighbour
                state[pixel] = _decide_state(gain, total)
            if state[pixel] == _UNDECIDED:
                pixels[count] = pixel
                undecided_gains[count] = gain
                count += 1
    return state.reshape(gains.shape), pixels[:count], undecided_gains[:count]


@compile_kernel
def _accumulate_weights(totals: np.ndarray, values: np.ndarray) -> None:
    for i in range(len(totals)):
        totals[i] += values[i]


@compile_kernel
def _decide_state(gain: int, undecided_weight: int) -> int:
    return _FOREGROUND if gain > undecided_weight else _BACKGROUND if gain < -undecided_weight else _UNDECIDED


@compile_kernel
def _list_undecided_links(
    state: np.ndarray, pixels: np.ndarray, links: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the links between undecided pixels: both ends, as indices into `pixels`, and the weight."""
    width = state.shape[1]
    flat_state = state.ravel()
    flat_links = links.reshape(4, state.size)
    node_indices = np.empty(state.size, np.int32)
    for index, pixel in enumerate(pixels):
        node_indices[pixel] = index
    edges = np.empty((3, 4 * len(pixels)), np.int64)
    count = 0
    for index, pixel in enumerate(pixels):
        for k in range(4):
            neighbour = pixel + OFFSET_Y[k] * width + OFFSET_X[k]
            if flat_links[k, pixel] and flat_state[neighbour] == _UNDECIDED:
                edges[0, count] = index
                edges[1, count] = node_indices[neighbour]
                edges[2, count] = flat_links[k, pixel]
                count += 1
    return edges[0, :count], edges[1, :count], edges[2, :count]
