"""Pseudo-label nuclei with test-time augmentation of a network, and filter them by colour."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import cv2
import numpy as np

from morphoslide.nuclei.stain_normalisation import StainNormaliser
from morphoslide.nuclei.unet import (
    NETWORK_MPP,
    PROBABILITIES,
    Thresholds,
    find_nuclei,
    label_maps,
    predict_maps,
)
from morphoslide.training.fields import (
    BLACK_OFFSET,
    DISTRACTOR_TARGET,
    GLASS_LEVEL,
    GLASS_RGB,
    LOSS_WEIGHT,
    SEGMENTATION,
    Field,
    attach_shared_gains,
    build_instance_field,
    compute_optical_density,
    find_distractors,
)

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

# The mean of several dihedral views is smoother than one, so a lower `prominence` separates two nuclei.
THRESHOLDS = Thresholds(nucleus=0.48, core=0.52, prominence=0.17, min_area_um2=3.0)
# Haematoxylin is boosted linearly as the nuclei's median red optical density falls from normal to faded.
_NORMAL_RED_DENSITY = 0.8
_FADED_RED_DENSITY = 0.5
_MAX_HAEMATOXYLIN_BOOST = 3.0
# A nucleus's pixels get no loss weight where their blue / red optical density ratio exceeds this. On a very
# pink slide, both red blood cells and nuclei exceed it, so it cannot separate them.
_MAX_CONFIDENT_BLUE_RED_RATIO = 1.3


def segment_with_augmentation(network: InferenceSession, rgb: np.ndarray) -> np.ndarray:
    """Return instance labels from the mean of eight dihedral views, which is better than any single view."""
    nucleus, core = np.moveaxis(_average_logits([network], rgb), 2, 0).copy()
    return label_maps(nucleus, core, NETWORK_MPP, THRESHOLDS)


def _average_logits(networks: Sequence[InferenceSession], rgb: np.ndarray) -> np.ndarray:
    """Return the mean uint8 logits of eight dihedral views, which are assigned to `networks` round-robin."""
    total = np.zeros((*rgb.shape[:2], 2), np.uint16)
    for orientation in range(8):
        row_step = 1 if orientation < 4 else -1
        network = networks[orientation % len(networks)]
        maps = np.dstack(predict_maps(network, np.rot90(rgb[::row_step], orientation), NETWORK_MPP))
        total += np.rot90(maps, -orientation)[::row_step]
    return ((total + 4) // 8).astype(np.uint8)


def relabel_with_ensemble(networks: Sequence[InferenceSession], field: Field) -> Field:
    """Replace the segmentation targets of `field`, except distractors, with soft labels from `networks`."""
    normalised_rgb = StainNormaliser(np.array(field.gains), GLASS_RGB)(field.rgb)
    logits = _average_logits(networks, normalised_rgb)
    maps = field.maps.copy()
    maps[..., SEGMENTATION] = np.rint(255 * PROBABILITIES)[logits]
    maps[..., LOSS_WEIGHT] = 255
    maps[find_distractors(field.maps)] = DISTRACTOR_TARGET
    return field._replace(maps=maps)


def build_pseudo_labelled_fields(network: InferenceSession, images: list[np.ndarray]) -> list[Field]:
    """Pseudo-label `images` of one slide. Green, black and very red objects become distractors."""
    densities = [compute_optical_density(rgb) for rgb in images]
    # The slide's colour statistics use every nth image: at least 40, or all if there are fewer.
    sample = list(zip(images, densities, strict=True))[:: max(1, len(images) // 40)]
    nuclear_pixels = [density[find_nuclei(network, rgb, NETWORK_MPP) > 0] for rgb, density in sample]
    red, _, blue = np.concatenate(nuclear_pixels).T
    # Blood's blue / red density ratio must exceed both 1.15 and 1.45 times the nuclei's median ratio.
    max_blue_red_ratio = max(1.15, 1.45 * float(np.median(blue / red.clip(0.05))))
    boost = np.interp(np.median(red), (_FADED_RED_DENSITY, _NORMAL_RED_DENSITY), (_MAX_HAEMATOXYLIN_BOOST, 0))
    # A pixel is stained if its green optical density exceeds 0.15.
    stained_pixels = np.concatenate([density[density[..., 1] > 0.15] for _, density in sample])
    # The 20th percentile of the red / green density ratio represents the pinkest tissue.
    min_red_green_ratio, median_ratio = np.percentile(stained_pixels[:, 0] / stained_pixels[:, 1], (20, 50))
    fields = []
    for rgb, density in zip(images, densities, strict=True):
        # Haematoxylin is estimated as the red density more than 0.02 above that of the median hue.
        excess_red = density[..., 0] - median_ratio * density[..., 1] - 0.02
        haematoxylin = cv2.GaussianBlur(excess_red, (0, 0), 0.7).clip(0)
        # (1, 1.1, 0.5) is the added haematoxylin's relative optical density in red, green and blue.
        boosted = (
            GLASS_LEVEL * np.exp(-density - boost * haematoxylin[..., None] * (1, 1.1, 0.5)) - BLACK_OFFSET
        )
        labels = segment_with_augmentation(network, boosted.clip(0, 255).round().astype(np.uint8))
        smoothed = cv2.blur(density, (3, 3))
        fields.append(_filter_by_colour(rgb, smoothed, labels, max_blue_red_ratio, min_red_green_ratio))
    return attach_shared_gains(fields)


def _filter_by_colour(
    rgb: np.ndarray,
    density: np.ndarray,
    labels: np.ndarray,
    max_blue_red_ratio: float,
    min_red_green_ratio: float,
) -> Field:
    """Build a field from the instances in `labels` whose optical `density` is that of a nucleus."""
    red, green, blue = cv2.split(density)
    # In optical density: blood absorbs green strongly, and much more blue than red.
    is_blood = (blue > max_blue_red_ratio * red + 0.1) & (green > 0.6)
    # Green and black ink absorb red strongly, and lack the green absorption peak of H&E.
    is_ink = (red > 0.7) & (green < 0.57 * (red + blue))
    is_distractor = is_blood | is_ink
    areas = np.bincount(labels.ravel()).clip(1)
    distractor_fractions, mean_red, mean_green = (
        np.bincount(labels.ravel(), values.ravel()) / areas for values in (is_distractor, red, green)
    )
    # An instance is rejected if 20 % or more of it is blood or ink, if its red / green ratio (haematoxylin)
    # is no higher than the pinkest tissue's, or if it is almost unstained (red density of at most 0.2).
    is_nucleus = (
        (distractor_fractions < 0.2) & (mean_red > min_red_green_ratio * mean_green) & (mean_red > 0.2)
    )
    field = build_instance_field(rgb, labels * is_nucleus[labels], NETWORK_MPP)
    # The loss ignores nuclei that are over 5 % blood or ink, and nuclear pixels that may be blood.
    is_ambiguous = (distractor_fractions > 0.05)[labels] | (blue > _MAX_CONFIDENT_BLUE_RED_RATIO * red)
    field.maps[is_ambiguous & is_nucleus[labels] & (labels > 0), LOSS_WEIGHT] = 0
    field.maps[is_distractor | ((distractor_fractions >= 0.2)[labels] & (labels > 0))] = DISTRACTOR_TARGET
    return field
