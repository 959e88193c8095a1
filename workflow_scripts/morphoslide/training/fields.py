"""Build training fields at 0.5 um/px: from instance labels, from points, by copy-paste, and synthetically."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd
from scipy import ndimage
from scipy.spatial import KDTree

from morphoslide.nuclei.columns import CELL_TYPES
from morphoslide.nuclei.stain_normalisation import estimate_stain_gains
from morphoslide.nuclei.unet import NETWORK_MPP
from morphoslide.slides.stain import DEFAULT_GLASS
from morphoslide.synthetic.render import render_scene
from morphoslide.synthetic.scene import generate_curved_regions, make_scene

GLASS_LEVEL = 250
GLASS_RGB = np.full(3, DEFAULT_GLASS)
# Added to every grey level before its logarithm is taken, so that black has a finite optical density.
BLACK_OFFSET = 4

# The channels of a field's target maps: two for segmentation, their loss weight, and each cell type's weight.
NUCLEUS, CORE, LOSS_WEIGHT = range(3)
SEGMENTATION_CHANNEL_COUNT = 2
SEGMENTATION = slice(0, SEGMENTATION_CHANNEL_COUNT)
TYPES = slice(3, 3 + len(CELL_TYPES))
# The targets for blood, ink and pigment.
DISTRACTOR_TARGET = (0, 0, 255, *(76 if name == "stromal" else 0 for name in CELL_TYPES))

# The core target rises from 0 to 1 between these fractions of a nucleus's maximum distance from its border.
_CORE_RAMP_START = 0.15
_CORE_RAMP_END = 0.65
# A point gives its type to its nucleus and, with less weight, to the surrounding cytoplasm or matrix.
_NUCLEUS_RADIUS_UM = 3.0
_SURROUND_RADIUS_UM = 9.0
SURROUND_WEIGHT = 0.15
# Around a point without an outline, pixels are nuclear within the first radius and ignored within the second.
_POINT_RADIUS_UM = 1.3
_IGNORE_RADIUS_UM = 6.0
# A nucleus is pasted only if less than this fraction of its area overlaps existing nuclei.
_MAX_PASTE_OVERLAP = 0.15
_MAX_PASTE_SHIFT_UM = 25
_SYNTHETIC_SIZE_UM = 120
_SYNTHETIC_MPP = 0.25


class Field(NamedTuple):
    """A training field: an RGB image, and its per-pixel target maps."""

    rgb: np.ndarray
    maps: np.ndarray  # uint8 targets (height, width, channels), in which 255 represents 1
    gains: tuple[float, ...] = (1, 1, 1)  # the stain normalisation gains of its slide


def attach_shared_gains(fields: Sequence[Field]) -> list[Field]:
    """Estimate one set of stain gains for `fields`, which come from one slide."""
    images = [field.rgb for field in fields]
    masks = [field.maps[..., NUCLEUS] > 127 for field in fields]
    gains = estimate_stain_gains(images, masks, sum(mask.size for mask in masks), GLASS_RGB, NETWORK_MPP)
    return [field._replace(gains=tuple(gains)) for field in fields]


def attach_individual_gains(fields: Sequence[Field]) -> list[Field]:
    return [attach_shared_gains([field])[0] for field in fields]


def find_distractors(maps: np.ndarray) -> np.ndarray:
    """Return the mask of the pixels of `maps` that are labelled as blood, ink or pigment."""
    return np.asarray((maps == DISTRACTOR_TARGET).all(axis=2))


def compute_optical_density(rgb: np.ndarray) -> np.ndarray:
    return cv2.LUT(rgb, np.log(GLASS_LEVEL / (np.arange(256, dtype=np.float32) + BLACK_OFFSET)))


def resize_image(image: np.ndarray, zoom: float) -> np.ndarray:
    size = [max(1, round(side * zoom)) for side in image.shape[1::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_LINEAR)


def build_instance_field(rgb: np.ndarray, labels: np.ndarray, mpp: float) -> Field:
    """Build a field without cell types from `rgb` at `mpp`. `labels` has a small id for every nucleus."""
    rgb = resize_image(rgb, mpp / NETWORK_MPP)
    # Targets are built at twice the resolution, so that a shared border removes little from either nucleus.
    upsampled_size = [2 * side for side in rgb.shape[1::-1]]
    float_ids = cv2.resize(labels.astype(np.float32), upsampled_size, interpolation=cv2.INTER_NEAREST_EXACT)
    ids = float_ids.astype(np.intp)
    is_nucleus = ids > 0
    footprint = np.ones((3, 3), np.uint8)
    is_interior = (cv2.erode(float_ids, footprint) == cv2.dilate(float_ids, footprint)) & is_nucleus
    distances = cv2.distanceTransform(is_interior.view(np.uint8), cv2.DIST_L2, 3) + 0.5
    max_distances = np.zeros(ids.max() + 1, np.float32)
    np.maximum.at(max_distances, ids.ravel(), distances.ravel())
    ramp = (distances / max_distances[ids] - _CORE_RAMP_START) / (_CORE_RAMP_END - _CORE_RAMP_START)
    core = np.clip(ramp, 0, 1) * is_nucleus
    maps = np.zeros((*rgb.shape[:2], TYPES.stop), np.uint8)
    maps[..., SEGMENTATION] = resize_image(np.dstack([is_nucleus, core]), 0.5) * 255 + 0.5
    maps[..., LOSS_WEIGHT] = 255
    return Field(rgb, maps)


def add_type_targets(field: Field, points_um: np.ndarray, type_indices: np.ndarray) -> Field:
    """Return `field` with the cell types of `points_um`, rows of (x, y). `type_indices` index CELL_TYPES."""
    distances, nearest = _find_nearest_points(field, points_um, _SURROUND_RADIUS_UM)
    weights = np.where(distances <= _NUCLEUS_RADIUS_UM, 255, round(255 * SURROUND_WEIGHT))
    pixel_types = np.append(type_indices, -1)[nearest]
    maps = field.maps.copy()
    maps[..., TYPES] = weights[..., None] * (pixel_types[..., None] == np.arange(len(CELL_TYPES)))
    return field._replace(maps=maps)


def _find_nearest_points(
    field: Field, points_um: np.ndarray, max_distance_um: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's distance to its nearest point, and that point's index, as `KDTree.query` does."""
    pixel_centres_um = (np.moveaxis(np.indices(field.rgb.shape[:2])[::-1], 0, 2) + 0.5) * NETWORK_MPP
    return KDTree(points_um.reshape(-1, 2)).query(pixel_centres_um, distance_upper_bound=max_distance_um)


def build_point_supervised_field(
    rgb: np.ndarray, predicted_labels: np.ndarray, points_um: np.ndarray
) -> Field:
    """Build a field from the instances in `predicted_labels` that contain exactly one of `points_um`.

    Other instances are ignored by the loss. Each other point labels only the centre of its nucleus.
    """
    field = build_instance_field(rgb, predicted_labels, NETWORK_MPP)
    max_coordinates = np.subtract(predicted_labels.shape[::-1], 1)
    x, y = np.clip(points_um // NETWORK_MPP, 0, max_coordinates).astype(int).T
    point_labels = predicted_labels[y, x]
    is_confirmed = np.bincount(point_labels, minlength=predicted_labels.max() + 1) == 1
    is_confirmed[0] = False
    confirmed_mask = is_confirmed[predicted_labels]
    distances, _ = _find_nearest_points(field, points_um[~is_confirmed[point_labels]], _IGNORE_RADIUS_UM)
    is_ignored = ndimage.binary_dilation((predicted_labels > 0) & ~confirmed_mask, iterations=3)
    is_ignored |= np.isfinite(distances)
    field.maps[is_ignored & ~confirmed_mask, LOSS_WEIGHT] = 0
    field.maps[distances <= _POINT_RADIUS_UM, : LOSS_WEIGHT + 1] = 255
    return field


def build_copy_paste_field(
    rgb: np.ndarray, labels: np.ndarray, mpp: float, rng: np.random.Generator
) -> Field:
    """Build a crowded field by copy-paste augmentation.

    The image is shifted several times, and each whole nucleus that lands mostly on background is pasted.
    """
    areas = np.bincount(labels.ravel())
    border_ids = np.r_[0, labels[0], labels[-1], labels[:, 0], labels[:, -1]]
    is_whole = ~np.isin(np.arange(len(areas)), border_ids)
    output_rgb = rgb
    output_labels = labels
    for copy_index in range(1, rng.integers(3, 14)):
        shift = np.rint(rng.uniform(-1, 1, 2) * _MAX_PASTE_SHIFT_UM / mpp).astype(int)
        shifted_labels = np.roll(labels, shift, (0, 1))
        overlaps = np.bincount(shifted_labels[output_labels > 0], minlength=len(areas))
        is_pasteable = is_whole & (overlaps < _MAX_PASTE_OVERLAP * areas)
        paste_mask = is_pasteable[shifted_labels] & (output_labels == 0)
        output_labels = np.where(paste_mask, shifted_labels + copy_index * len(areas), output_labels)
        # The alpha ramp lies just outside the outline, so that the copy keeps its membrane.
        alpha = cv2.GaussianBlur(cv2.dilate(paste_mask.astype(np.float32), np.ones((3, 3))), (0, 0), 1)
        alpha[(output_labels > 0) & ~paste_mask] = 0
        output_rgb = cv2.blendLinear(np.roll(rgb, shift, (0, 1)), output_rgb, alpha, 1 - alpha)
    return build_instance_field(output_rgb, output_labels, mpp)


def generate_synthetic_fields(count: int, rng: np.random.Generator) -> list[Field]:
    """Generate `count` fields. Of each four, one has no nuclei, two have typed nuclei, and one is crowded."""
    fields = []
    for index, seed in enumerate(rng.integers(2**31, size=count).tolist()):
        necrosis, tumour, _ = rng.dirichlet([1, 1, 1])
        regions = generate_curved_regions(_SYNTHETIC_SIZE_UM, necrosis=necrosis, tumour=tumour, seed=seed)
        scene = make_scene(regions, seed=seed, nuclei=index % 4 > 0, inflammation=rng.uniform(0, 5))
        is_crowded = index % 4 == 3
        if is_crowded:
            scene = replace(scene, nuclei=_generate_touching_nuclei(rng))
        field = build_instance_field(*render_scene(scene, _SYNTHETIC_MPP), _SYNTHETIC_MPP)
        if not is_crowded:
            type_indices = scene.nuclei["cell_type"].map(CELL_TYPES.index).to_numpy(int)
            field = add_type_targets(field, scene.nuclei[["x", "y"]].to_numpy(), type_indices)
        fields.append(field)
    return fields


def _generate_touching_nuclei(rng: np.random.Generator) -> pd.DataFrame:
    """Return `Scene.nuclei` on a jittered hexagonal lattice with gaps, of lymphocyte to carcinoma size."""
    radius = 2.0 * 2.4 ** rng.random()
    spacing = radius * rng.uniform(1.9, 2.4)
    row_count = round(1.2 * _SYNTHETIC_SIZE_UM / spacing)
    row, column = np.indices((row_count, row_count)).reshape(2, -1)
    lattice = rng.permutation(spacing * np.column_stack([column + row % 2 / 2, row * 0.866]))
    count = round(len(lattice) * rng.uniform(0.5, 1))
    x, y = np.clip(lattice[:count] + rng.normal(0, 0.25 * radius, (count, 2)), 0, _SYNTHETIC_SIZE_UM).T
    radii = radius * rng.uniform(0.75, 1.15, count)
    stretch = np.sqrt(rng.uniform(1, rng.uniform(1.2, 2), count))
    return pd.DataFrame(
        {
            "x": x,
            "y": y,
            "major": radii * stretch,
            "minor": radii / stretch,
            "angle": rng.normal(0, 1, count),
            "haematoxylin": rng.uniform(0.8, 2) * rng.uniform(0.75, 1.25, count),
            "phase": rng.uniform(0, 7, count),
            "cell_type": "",
        }
    )
