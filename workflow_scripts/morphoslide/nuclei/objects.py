"""Operations on label images: locating objects, filling their holes, and resizing."""

from dataclasses import dataclass

import numpy as np

from morphoslide.core.compiled import compile_kernel

# Step codes 0 to 3 move right, down, left and up.
STEP_X = (1, 0, -1, 0)
STEP_Y = (0, 1, 0, -1)


@dataclass(frozen=True)
class Objects:
    ids: np.ndarray
    sizes: np.ndarray  # pixels
    centroids: np.ndarray  # x, y; the first pixel's centre is (0.5, 0.5)
    boxes: np.ndarray  # left, top, right, bottom; the last two exclusive

    def __len__(self) -> int:
        return len(self.ids)

    def select_objects(self, selection: np.ndarray) -> Objects:
        return Objects(
            self.ids[selection], self.sizes[selection], self.centroids[selection], self.boxes[selection]
        )


def find_objects(labels: np.ndarray) -> Objects:
    """Return the objects of the int32 image `labels`, by increasing id. Memory grows with the largest id."""
    sums, boxes = _sum_runs(labels, int(labels.max(initial=0)))
    ids = np.flatnonzero(sums[1:, 0]) + 1
    return Objects(ids, sums[ids, 0], sums[ids, 1:] / (2 * sums[ids, :1]), boxes[ids])


@compile_kernel
def _sum_runs(labels: np.ndarray, max_id: int) -> tuple[np.ndarray, np.ndarray]:
    """Return, per id, the pixel count with twice the sums of the centres' x and y, and the bounding box."""
    height, width = labels.shape
    sums = np.zeros((max_id + 1, 3), np.int64)
    boxes = np.zeros((max_id + 1, 4), np.int64)
    run_starts = np.zeros(width + 1, np.uint32)
    for y in range(height):
        row = labels[y]
        run_count = np.uint64(1)
        # Branchless, because run boundaries defeat branch prediction.
        for x in range(1, width):
            run_starts[run_count] = x
            run_count += np.uint64(row[np.uint64(x)] != row[np.uint64(x - 1)])
        run_starts[run_count] = width
        for run in range(np.int64(run_count)):
            start = np.int64(run_starts[run])
            end = np.int64(run_starts[run + 1])
            label = np.uint64(max(0, row[run_starts[run]]))
            if sums[label, 0] == 0:
                boxes[label, 0] = start
                boxes[label, 1] = y
            boxes[label, 0] = min(boxes[label, 0], start)
            boxes[label, 2] = max(boxes[label, 2], end)
            boxes[label, 3] = y + 1
            sums[label, 0] += end - start
            sums[label, 1] += (end - start) * (start + end)
            sums[label, 2] += (end - start) * (2 * y + 1)
    return sums, boxes


@compile_kernel
def fill_holes(labels: np.ndarray, ids: np.ndarray, boxes: np.ndarray) -> None:
    """Fill the holes of the objects `ids` in place: pixels not 4-connected to the outside of their box."""
    for index, label in enumerate(ids):
        box = labels[boxes[index, 1] : boxes[index, 3], boxes[index, 0] : boxes[index, 2]]
        if not _has_hole_candidate(box, label):
            continue
        height, width = box.shape
        outside = np.zeros((height + 2, width + 2), np.bool_)
        pending = [(0, 0)]
        while pending:
            x, y = pending.pop()
            for step in range(4):
                column = x + STEP_X[step]
                row = y + STEP_Y[step]
                if not (0 <= row < height + 2 and 0 <= column < width + 2) or outside[row, column]:
                    continue
                if not (0 < row <= height and 0 < column <= width and box[row - 1, column - 1] == label):
                    outside[row, column] = True
                    pending.append((column, row))
        for y in range(height):
            for x in range(width):
                if not outside[y + 1, x + 1]:
                    box[y, x] = label


@compile_kernel
def _has_hole_candidate(box: np.ndarray, label: int) -> bool:
    """Return whether `box` has a pixel that could be the first of a hole in the object `label`.

    Such a pixel has the object directly above and to its left, and somewhere to its right and below.
    """
    for y in range(1, box.shape[0] - 1):
        above = box[y - 1]
        row = box[y]
        for x in range(1, box.shape[1] - 1):
            is_corner = (row[x] != label) & (row[x - 1] == label) & (above[x] == label)
            if is_corner and label in row[x + 1 :] and label in box[y + 1 :, x]:
                return True
    return False


def resize_labels(labels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize `labels` to int32 labels of `shape` (height, width), by a weighted vote of source pixels.

    Upsampling smooths the staircase of the source pixels, which would otherwise count as curvature.
    Downsampling takes the id that covers most of a pixel, so an object of a pixel or two can vanish.
    """
    labels = np.ascontiguousarray(labels, np.int32)
    if labels.shape == tuple(shape[:2]):
        return labels
    rows, columns = (
        compute_vote_weights(np.arange(target_length), source_length / target_length, source_length)
        for source_length, target_length in zip(labels.shape, shape, strict=False)
    )
    return vote_labels(labels, *rows, *columns)


def compute_vote_weights(
    target_indices: np.ndarray, step: float, source_length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the source pixels that vote on each of `target_indices` along one axis, and their weights.

    A target pixel is `step` source pixels long.
    """
    radius = 2.0 if step < 1 else step / 2 + 0.5
    centres = (target_indices[:, None] + 0.5) * step - 0.5
    source_indices = np.floor(centres - radius + 1).astype(np.int64) + np.arange(int(np.ceil(2 * radius)))
    distance = np.abs(source_indices - centres)
    if step < 1:  # the cubic B-spline
        weights = np.maximum(2 - distance, 0) ** 3 - 4 * np.maximum(1 - distance, 0) ** 3
    else:  # the overlap of the two pixels
        weights = np.clip(step / 2 + 0.5 - distance, 0, 1)
    return np.clip(source_indices, 0, source_length - 1), weights


@compile_kernel
def vote_labels(
    labels: np.ndarray,
    rows: np.ndarray,
    row_weights: np.ndarray,
    columns: np.ndarray,
    column_weights: np.ndarray,
) -> np.ndarray:
    """Set out[y, x] to the id with the largest sum of row_weights[y, i] * column_weights[x, j].

    The sum is over the source pixels (rows[y, i], columns[x, j]) that have that id.
    """
    out = np.empty((len(rows), len(columns)), np.int32)
    ids = np.empty(rows.shape[1] * columns.shape[1], np.int32)
    votes = np.empty(len(ids))
    for y in range(len(rows)):
        for x in range(len(columns)):
            count = 0
            for i in range(rows.shape[1]):
                for j in range(columns.shape[1]):
                    label = labels[rows[y, i], columns[x, j]]
                    slot = 0
                    while slot < count and ids[slot] != label:
                        slot += 1
                    if slot == count:
                        ids[slot] = label
                        votes[slot] = 0.0
                        count += 1
                    votes[slot] += row_weights[y, i] * column_weights[x, j]
            best = 0
            for slot in range(1, count):
                if votes[slot] > votes[best]:
                    best = slot
            out[y, x] = ids[best]
    return out
