"""Convert a mask of nuclear pixels to one label per nucleus, by cleaning, splitting and filtering."""

import cv2
import numpy as np

from morphoslide.core.compiled import compile_kernel
from morphoslide.nuclei.classical.cuts import cut_clumps
from morphoslide.nuclei.classical.references import compute_optical_density
from morphoslide.nuclei.objects import STEP_X, STEP_Y, fill_holes, find_objects

# A smaller hole is pale chromatin; a larger one is the space between nuclei.
MAX_HOLE_AREA_UM2 = 25.0
OPENING_RADIUS_UM = 1.2
MIN_COMPONENT_AREA_UM2 = 6.0
REGROWTH_UM = 2.0  # how far labels expand over cut lines and small fragments


def clean_mask(mask: np.ndarray, mpp: float) -> np.ndarray:
    """Fill the small holes of the 0/1 `mask`, and remove its thin lines and specks by opening."""
    count, holes = cv2.connectedComponents(mask ^ 1, connectivity=4)
    filled = _fill_small_holes(holes, _count_label_pixels(holes, count), MAX_HOLE_AREA_UM2 / mpp**2)
    return cv2.morphologyEx(filled, cv2.MORPH_OPEN, _build_disc(OPENING_RADIUS_UM / mpp))


def _build_disc(radius: float) -> np.ndarray:
    """Return a disc of `radius` pixels. OpenCV's is wider than tall, which would favour horizontal nuclei."""
    offsets = np.arange(-int(radius), int(radius) + 1)
    return (np.hypot(offsets[:, None], offsets) <= radius).astype(np.uint8)


def split_clumps(mask: np.ndarray, mpp: float) -> np.ndarray:
    """Split the 0/1 `mask` into int32 labels. Cut lines and small fragments join the nearest component."""
    count, labels = cv2.connectedComponents(cut_clumps(mask, mpp), connectivity=4)
    _expand_labels(
        labels,
        mask,
        _count_label_pixels(labels, count) >= MIN_COMPONENT_AREA_UM2 / mpp**2,
        round(REGROWTH_UM / mpp),
    )
    return labels


@compile_kernel
def _count_label_pixels(labels: np.ndarray, label_count: int) -> np.ndarray:
    """Compute np.bincount(labels) from run lengths, with a count of 0 for label 0."""
    sizes = np.zeros(label_count, np.int64)
    run_label = 0
    run_length = 0
    for label in labels.ravel():
        if label != run_label:
            sizes[run_label] += run_length
            run_label = label
            run_length = 0
        run_length += 1
    sizes[run_label] += run_length
    sizes[0] = 0
    return sizes


@compile_kernel
def _fill_small_holes(holes: np.ndarray, sizes: np.ndarray, max_area: float) -> np.ndarray:
    is_small = (sizes <= max_area).astype(np.uint8)
    flat = holes.ravel()
    filled = np.empty(len(flat), np.uint8)
    for i in range(len(flat)):
        filled[i] = is_small[np.uint32(flat[i])]
    return filled.reshape(holes.shape)


@compile_kernel
def _expand_labels(labels: np.ndarray, mask: np.ndarray, is_seed: np.ndarray, iteration_count: int) -> None:
    """Expand the labels with `is_seed` over the rest of `mask` in place, by one pixel per iteration."""
    height, width = labels.shape
    unassigned = []
    for y in range(height):
        for x in range(width):
            if mask[y, x] and not is_seed[labels[y, x]]:
                labels[y, x] = 0
                unassigned.append((x, y))
    new_labels = np.zeros(len(unassigned), np.int32)
    for _ in range(iteration_count):
        for index, (x, y) in enumerate(unassigned):
            for step in range(4):
                column = x + STEP_X[step]
                row = y + STEP_Y[step]
                if not new_labels[index] and 0 <= row < height and 0 <= column < width:
                    new_labels[index] = labels[row, column]
        for index, (x, y) in enumerate(unassigned):
            labels[y, x] = new_labels[index]


# Wider objects are sheets of nuclei that could not be split. This bound also keeps the halo small.
MAX_WIDTH_UM = 36.0
SURROUND_UM = 1.5  # the margin around an object's bounding box in which its background is measured
# Darkening is an object's optical density minus its background's. This is the minimum in red, which
# haematoxylin absorbs and eosin hardly does.
MIN_DARKENING = 0.12
# MIN_CONTRAST_UM and MIN_BLUENESS_UM are limits on a value times the square root of the object's area in
# um^2, as a larger object is better evidence.
# Contrast is the darkening in red, divided by the standard deviation of the background's density in red.
MIN_CONTRAST_UM = 8.0
# Blueness is RED_WEIGHT x the darkening in red, minus the darkening in blue. Thick eosin, blood and dust
# darken blue as much as red.
RED_WEIGHT = 0.85
MIN_BLUENESS_UM = 0.08


def label_nuclei(mask: np.ndarray, rgb: np.ndarray, mpp: float) -> np.ndarray:
    """Convert the 0/1 `mask` to int32 labels. This is the last stage of every classical segmenter.

    Each object is compared with its local background in the original colours `rgb`: normalisation would
    stretch nucleus-free tissue until its darkest parts looked like nuclei.
    """
    labels = split_clumps(clean_mask(mask, mpp), mpp)
    objects = find_objects(labels)
    is_narrow = (objects.boxes[:, 2:] - objects.boxes[:, :2]).max(axis=1) <= MAX_WIDTH_UM / mpp
    ids = objects.ids[is_narrow]
    boxes = objects.boxes[is_narrow]
    fill_holes(labels, ids, boxes)
    object_sums, background_sums = _sum_colours(labels, rgb, ids, boxes, max(1, round(SURROUND_UM / mpp)))
    is_rejected = ~is_narrow
    is_rejected[is_narrow] = _flag_non_nuclei(object_sums, background_sums, mpp)
    _erase_objects(labels, objects.ids[is_rejected], objects.boxes[is_rejected])
    return labels


def _flag_non_nuclei(object_sums: np.ndarray, background_sums: np.ndarray, mpp: float) -> np.ndarray:
    """Flag objects that are too faint or not blue enough, from the results of `_sum_colours`.

    An object with no background nearby is compared with black, and is flagged.
    """
    root_area = np.sqrt(object_sums[:, 0]) * mpp
    _, red, blue, _ = object_sums.T / np.maximum(object_sums[:, 0], 1)
    _, background_red, background_blue, mean_square = background_sums.T / np.maximum(background_sums[:, 0], 1)
    darkening = compute_optical_density(red) - compute_optical_density(background_red)
    blueness = RED_WEIGHT * darkening - (
        compute_optical_density(blue) - compute_optical_density(background_blue)
    )
    deviation = np.sqrt(np.maximum(mean_square - background_red**2, 0))
    variation = compute_optical_density(background_red) - compute_optical_density(background_red + deviation)
    return (
        (darkening < MIN_DARKENING)
        | (darkening * root_area < MIN_CONTRAST_UM * variation)
        | (blueness * root_area < MIN_BLUENESS_UM)
    )


@compile_kernel
def _sum_colours(
    labels: np.ndarray, rgb: np.ndarray, ids: np.ndarray, boxes: np.ndarray, margin: int
) -> np.ndarray:
    """Sum 1, R, B and R^2 over each object, and over the background within `margin` pixels of its box."""
    sums = np.zeros((2, len(ids), 4), np.int64)
    for index, label in enumerate(ids):
        rows = slice(max(0, boxes[index, 1] - margin), boxes[index, 3] + margin)
        columns = slice(max(0, boxes[index, 0] - margin), boxes[index, 2] + margin)
        box = labels[rows, columns]
        colours = rgb[rows, columns]
        for side, target_label in enumerate((label, 0)):
            count = red_sum = blue_sum = red_square_sum = 0
            for y in range(box.shape[0]):
                for x in range(box.shape[1]):
                    is_target = int(box[y, x] == target_label)
                    red = is_target * colours[y, x, 0]
                    count += is_target
                    red_sum += red
                    red_square_sum += red * red
                    blue_sum += is_target * colours[y, x, 2]
            sums[side, index] = count, red_sum, blue_sum, red_square_sum
    return sums


@compile_kernel
def _erase_objects(labels: np.ndarray, ids: np.ndarray, boxes: np.ndarray) -> None:
    for index, label in enumerate(ids):
        for y in range(boxes[index, 1], boxes[index, 3]):
            for x in range(boxes[index, 0], boxes[index, 2]):
                if labels[y, x] == label:
                    labels[y, x] = 0
