"""Operations on boolean maps."""

import cv2
import numpy as np


def apply_morphology(mask: np.ndarray, operation: int, width: int) -> np.ndarray:
    """Apply OpenCV's morphological `operation` to `mask`, with a disc of odd `width` pixels."""
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (width, width))
    return cv2.morphologyEx(mask.view(np.uint8), operation, disc).view(bool)


def label_connected_components(mask: np.ndarray, connectivity: int = 8) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's component id, and each id's area. Id 0, outside `mask`, has area 0."""
    _, ids, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=connectivity)
    areas = statistics[:, cv2.CC_STAT_AREA].copy()
    areas[0] = 0
    return ids, areas


def select_large_components(mask: np.ndarray, min_area: float) -> np.ndarray:
    if not mask.any():
        return mask
    ids, areas = label_connected_components(mask)
    return (areas >= min_area)[ids]


def fill_small_holes(mask: np.ndarray, max_area: float) -> np.ndarray:
    ids, areas = label_connected_components(~mask, connectivity=4)
    # On average, half of a hole that touches the border lies outside the image.
    areas[np.unique(np.concatenate([ids[0], ids[-1], ids[:, 0], ids[:, -1]]))] *= 2
    return (areas <= max_area)[ids]


def grow_seeds(seeds: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the union of `seeds` and the connected components of `mask` that touch them."""
    if not seeds.any():
        return seeds
    ids, areas = label_connected_components(mask | seeds)
    is_seeded = np.zeros(len(areas), bool)
    is_seeded[ids[seeds]] = True
    return is_seeded[ids]


def compute_channel_extrema(rgb: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's minimum and maximum channel, much faster than NumPy's reduction on that axis."""
    red = rgb[..., 0]
    green = rgb[..., 1]
    blue = rgb[..., 2]
    return np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)
