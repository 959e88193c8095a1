"""Augment clean overviews at 5 um/px with pen, folds, bubbles, coverslip edges and tinted glass.

Each `_add_*` function takes a batch of optical densities and its target maps, and returns both.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from morphoslide.slides.overview_network import MATERIALS
from morphoslide.slides.tissue_map import Material
from morphoslide.training.augmentation import (
    apply_colour_matrix,
    convert_to_density,
    jitter_stains,
    simulate_scanner,
)
from morphoslide.training.tensors import (
    DEVICE,
    get_constant,
    sample_bernoulli,
    sample_colours,
    sample_indices,
    sample_log_uniform,
    sample_noise,
    sample_palette,
    sample_uniform,
)

_TISSUE = MATERIALS.index(Material.TISSUE)
_PEN = MATERIALS.index(Material.PEN)
# Optical densities of black, green, teal, blue, pale blue, two reds, purple, brown and orange pens.
_INKS = (
    (1, 1, 1), (1, 1.1, 0.95), (1.2, 0.4, 0.8), (1.3, 0.33, 0.45), (1.3, 0.9, 0.25), (1.3, 0.55, 0.15),
    (0.09, 1.15, 0.85), (0.15, 1.2, 1.2), (0.1, 1.2, 1), (0.6, 1.25, 0.25), (0.55, 1, 1.2), (0.05, 0.5, 1.3),
)  # fmt: skip


def augment_overviews(rgb: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
    """Add random stains, artefacts and scanner effects to `rgb`, and label the artefacts in `maps`."""
    density = _augment_stains(convert_to_density(rgb), maps)
    maps = maps.clone()
    augmentations = (
        (_add_colloid, 0.05),
        (_add_blood, 0.15),
        (_add_cellular_band, 0.2),
        (_add_fold, 0.25),
        (_add_bubble, 0.3),
        (_add_line, 0.14),
        (_add_dust, 0.4),
        (_add_pen, 0.36),
        (_add_pen, 0.36),
    )
    for augment, probability in augmentations:
        if len(indices := sample_indices(density, probability)):
            density[indices], maps[indices] = augment(density[indices], maps[indices])
    if torch.rand(()) < 0.2:
        # At inference, a small image is reflection-padded to fill the receptive field.
        side = rgb.shape[-1]
        image_side = int(torch.randint(24, 128, ()))
        phase = torch.arange(side, device=DEVICE) % (2 * image_side)
        reflected = side // 3 + (phase + 0.5 - image_side).abs().long()
        density = density[:, :, reflected[:, None], reflected]
        maps = maps[:, :, reflected[:, None], reflected]
    # Slides can be out of focus, and some overviews are upsampled from much coarser pyramid levels.
    blur_px = sample_bernoulli(rgb, 0.3) * sample_log_uniform(rgb, 0.4, 3.5)
    return simulate_scanner(density + _sample_glass_density(density), blur_px, max_tint=0.02), maps


def _augment_stains(density: Tensor, maps: Tensor) -> Tensor:
    """Jitter H&E, and give a few crops other stains, which are still tissue. Real pen keeps its colour."""
    density = density - 0.01
    gain = sample_log_uniform(density, 0.5, 1.7)
    matrix = torch.rand((len(density), 3, 3), device=DEVICE) ** 2 + 0.05
    other_stain = apply_colour_matrix(0.9 * matrix / matrix.sum((1, 2), keepdim=True) * 3, density)
    has_no_pen = maps[:, _PEN, None].amax((2, 3), keepdim=True) == 0
    has_other_stain = sample_bernoulli(density, 0.05) & has_no_pen
    stained = torch.where(has_other_stain, other_stain, jitter_stains(density, 1.5, 0.06))
    return stained * torch.where(has_no_pen, gain, gain**0.4)


def _set_material(maps: Tensor, mask: Tensor, material: Material) -> Tensor:
    one_hot = get_constant(*(float(candidate is material) for candidate in MATERIALS))[:, None, None]
    return torch.where(mask, one_hot, maps)


def _sample_curve_distance(batch: Tensor, max_distortion_px: float) -> Tensor:
    """Return each pixel's signed distance from a random, distorted line, arc or circle through its crop."""
    side = batch.shape[-1]
    axis = torch.arange(side, device=DEVICE)
    angle = sample_uniform(batch, 0, 2 * math.pi)
    radius = sample_log_uniform(batch, 0.2 * side, 25 * side)
    centre_x = sample_uniform(batch, 0, side) + radius * angle.cos()
    centre_y = sample_uniform(batch, 0, side) + radius * angle.sin()
    distortion = sample_uniform(batch, 0, max_distortion_px) * sample_noise(batch, 90, 160)
    return torch.hypot(axis - centre_x, axis[:, None] - centre_y) - radius + distortion


def _sample_end_distance(batch: Tensor, endless_probability: float) -> Tensor:
    """Return the distance beyond the end of a stroke or fold. It is all 0 with `endless_probability`."""
    is_endless = sample_bernoulli(batch, endless_probability)
    return torch.where(is_endless, 0, _sample_curve_distance(batch, 10).clamp(min=0))


def _sample_grey(batch: Tensor) -> Tensor:
    return sample_colours(batch, (0.9, 0.9, 0.8), (1.1, 1.05, 1.1))


def _add_pen(density: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
    """Add a stroke or dot. Ink lies on the coverslip, so it is smooth and translucent, with streaks."""
    half_width = sample_log_uniform(density, 6, 110)
    is_dot = sample_bernoulli(density, 0.25)
    across = _sample_curve_distance(density, 18)
    along = torch.where(is_dot, _sample_curve_distance(density, 4), _sample_end_distance(density, 0.5))
    depth = half_width * (1 + 0.1 * sample_noise(density, 25, 60)) - torch.hypot(across, along)
    edge_width = torch.minimum(sample_log_uniform(density, 0.8, 18), half_width / 3)
    alpha = torch.sigmoid(1.7 * depth / edge_width)

    streak_phase = across / half_width * sample_uniform(density, 2, 9) + sample_uniform(density, 0, 7)
    streak_phase += 0.7 * sample_noise(density, 70)
    streaks = sample_uniform(density, 0, 0.45) * streak_phase.sin()
    mottle = sample_uniform(density, 0, 0.35) * sample_noise(density, 20, 50, 100)
    dried_rim = sample_uniform(density, -0.2, 0.7) * (-depth.clamp(min=0) / (0.25 * half_width)).exp()
    concentration = alpha * sample_log_uniform(density, 0.55, 3.2) * (streaks + mottle + dried_rim).exp()

    colour = sample_palette(density, _INKS)
    smear_strength = sample_bernoulli(density, 0.4) * sample_uniform(density, 0.03, 0.2)
    smear = smear_strength * torch.sigmoid(depth / sample_uniform(density, 4, 20) + 2)
    density = density + (concentration + smear) * colour * sample_uniform(density, 0.8, 1.25, 3)
    is_pen = ((alpha > 0.4) & (concentration > 0.15)) | (concentration > 0.35)
    return density, _set_material(maps, is_pen, Material.PEN)


def _add_colloid(density: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
    """Add colloid, serum or hyaline: tissue that is as smooth as ink, and differs from it only in colour."""
    concentration = sample_log_uniform(density, 0.06, 0.9)
    fills_crop = sample_bernoulli(density, 0.2) & (concentration > 0.3)
    mask = (_sample_curve_distance(density, 25) < 0) | fills_crop
    colour = sample_colours(density, (0.04, 1, 0.3), (0.3, 1, 0.58))
    texture = 1 + sample_uniform(density, 0, 0.1) * sample_noise(density, 5, 40)
    colloid = concentration * colour * texture + 0.012
    return torch.where(mask, colloid, density), _set_material(maps, mask, Material.TISSUE)


def _add_blood(density: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
    """Add pools of blood. Unlike red pen, they are grainy, cracked and opaque, with sharp borders."""
    level = sample_noise(density, 25, 45, 90) + sample_uniform(density, 0, 0.12) * sample_noise(
        density, 5, 10
    )
    is_tissue = functional.avg_pool2d(maps, 9, 1, 4)[:, _TISSUE, None] > 0.5
    mask = (level > sample_uniform(density, 0, 1.5)) & is_tissue
    grain = sample_uniform(density, 0.03, 0.18) * sample_noise(density, 1.5, 3, 5)
    grain += 0.1 * sample_noise(density, 15, 40)
    crack_level = sample_noise(density, 4, 9) + 0.5 * sample_noise(density, 50)
    cracks = (crack_level - sample_uniform(density, 1, 3)).clamp(0, 1)
    concentration = sample_log_uniform(density, 0.6, 2) * grain.exp() * (1 - cracks)
    blood = concentration * sample_colours(density, (0.1, 1, 0.55), (0.3, 1, 0.9))
    return torch.where(mask, blood, density), _set_material(maps, mask, Material.TISSUE)


def _add_cellular_band(density: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
    """Add epithelium or a cuff of lymphocytes: a dark band like a fold, but bluer than adjacent tissue."""
    half_width = sample_log_uniform(density, 3, 18) * (1 + 0.4 * sample_noise(density, 12, 30))
    depth = half_width - _sample_curve_distance(density, 14).abs()
    alpha = (depth / sample_uniform(density, 1, 4)).clamp(0, 1) * maps[:, _TISSUE, None]
    colour = sample_colours(density, (0.6, 1, 0.45), (0.85, 1, 0.65)) * sample_uniform(density, 0.7, 1.7)
    texture = 1 + 0.15 * sample_noise(density, 1.5, 2.5)
    return density.lerp(colour * texture, alpha), maps


def _add_fold(density: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
    """Add a fold: three layers of the section, of which the upper two are displaced and blurred."""
    half_width = sample_log_uniform(density, 2.5, 14) * (1 + 0.2 * sample_noise(density, 30, 60))
    half_width -= 0.15 * _sample_end_distance(density, 0.4)
    distance = _sample_curve_distance(density, 8)
    alpha = ((half_width - distance.abs()) / sample_uniform(density, 0.5, 1.5)).clamp(0, 1)
    upper_layers = functional.avg_pool2d(
        density.roll((5, 3), (2, 3)) + density.roll((-2, 6), (2, 3)), 3, 1, 1
    )
    pleats = 1 + sample_uniform(density, 0, 0.35) * (distance * sample_uniform(density, 0.5, 1.5)).cos()
    fold = (alpha * pleats * sample_uniform(density, 0.5, 1) * upper_layers).clamp(min=0)
    fold *= maps[:, _TISSUE, None]
    is_fold = (alpha > 0.5) & (fold.mean(1, keepdim=True) > 0.25)
    return density + fold, _set_material(maps, is_fold, Material.FOLD)


def _add_bubble(density: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
    """Add an area without mountant, which is grey and speckled, and often has a dark rim."""
    distance = _sample_curve_distance(density, 14) - 1000 * sample_bernoulli(density, 0.15)
    speck_strength = sample_uniform(density, 0, 0.12)
    specks = speck_strength * (sample_noise(density, 1.5, 2, 4) - sample_uniform(density, 0.5, 2)).clamp(
        min=0
    )
    mottle = sample_uniform(density, 0, 0.012, 3) * sample_noise(density, 2, 4, 8)
    mottle += sample_uniform(density, 0, 0.02) * sample_noise(density, 8, 30)
    interior = (distance < 0) * (sample_uniform(density, 0.02, 0.22) + specks + mottle)
    rim_profile = (-((distance / sample_log_uniform(density, 0.6, 4)) ** 2)).exp()
    rim = rim_profile * sample_log_uniform(density, 0.3, 2.5) * sample_bernoulli(density, 0.7)
    return density + (interior + rim) * _sample_grey(density), _set_material(maps, rim > 0.25, Material.EDGE)


def _add_line(density: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
    """Add the edge of a coverslip, a hair, or the dark border of a scan."""
    distance = _sample_curve_distance(density, 1.5)
    half_width = sample_log_uniform(density, 0.6, 9)
    alpha = ((half_width - distance.abs()) / (0.5 + 0.4 * half_width) + 0.5).clamp(0, 1)
    ridges = 1 + sample_uniform(density, 0, 0.6) * (distance * sample_uniform(density, 0.5, 2)).cos()
    line = alpha * ridges * sample_log_uniform(density, 0.12, 2) * (0.25 * sample_noise(density, 4, 15)).exp()
    is_edge = line > 0.1 + 0.3 * maps[:, _TISSUE, None]
    return density + line * _sample_grey(density), _set_material(maps, is_edge, Material.EDGE)


def _add_dust(density: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
    """Add sharp or defocused dust, which is too small to change the targets."""
    speck_level = sample_noise(density, 3, 6, 14) + 0.4 * sample_noise(density, 80)
    specks = (speck_level - sample_uniform(density, 2, 3)).clamp(0, 0.6)
    smudges = sample_bernoulli(density, 0.4) * 0.3 * (sample_noise(density, 12, 25) - 1.5).clamp(0, 1)
    return density + (specks * sample_log_uniform(density, 0.2, 2) + smudges) * _sample_grey(density), maps


def _sample_glass_density(batch: Tensor) -> Tensor:
    """Return the optical density of a tint, shading, and the stripes of a line scanner."""
    tint = sample_bernoulli(batch, 0.25) * sample_uniform(batch, 0, 0.2, 3)
    columns = torch.arange(batch.shape[-1], device=DEVICE)
    sawtooth = (columns / sample_uniform(batch, 50, 250) + sample_uniform(batch)) % 1
    stripes = sawtooth * sample_uniform(batch, 0, 0.03, 3)
    is_uneven = sample_bernoulli(batch, 0.3)
    shading = sample_uniform(batch, 0, 0.02) * sample_noise(batch, 100, 200)
    return tint + is_uneven * (stripes + shading)
