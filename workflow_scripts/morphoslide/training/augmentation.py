"""Stain and scanner augmentations of a batch of crops. Stains are additive in optical density."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from morphoslide.nuclei import stain_normalisation
from morphoslide.nuclei.unet import NETWORK_MPP
from morphoslide.slides.stain import DEFAULT_GLASS
from morphoslide.training.crops import Batch
from morphoslide.training.fields import BLACK_OFFSET, CORE, DISTRACTOR_TARGET, GLASS_LEVEL, NUCLEUS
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

# The columns are the optical densities of haematoxylin, eosin and the residual.
_STAIN_VECTORS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.64, 0.0, -0.77]]).T
_MIXING = torch.tensor(_STAIN_VECTORS, dtype=torch.float32, device=DEVICE)
_UNMIXING = torch.tensor(np.linalg.inv(_STAIN_VECTORS), dtype=torch.float32, device=DEVICE)
_NORMALISER_UNMIXING = torch.tensor(stain_normalisation.UNMIXING_MATRIX.T, dtype=torch.float32, device=DEVICE)
# Optical densities of carbon, black ink, haemosiderin, melanin, and green, three blue and orange margin inks.
_PIGMENTS = (
    (1, 1, 1),
    (1, 1.05, 1),
    (0.4, 0.7, 1.2),
    (0.65, 0.9, 1.15),
    (1.2, 0.55, 0.8),
    (1.3, 0.7, 0.4),
    (1.3, 0.95, 0.7),
    (1.3, 0.85, 0.6),
    (0.1, 0.6, 1.3),
)
# The largest blur sigma at which nuclei must be segmented: slightly above that of any analysed tissue.
_MAX_MILD_BLUR_UM = 1.0

_RGB_TO_YCBCR = torch.tensor(
    [[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], device=DEVICE
)
_YCBCR_TO_RGB = _RGB_TO_YCBCR.inverse()
_DCT_FREQUENCIES = torch.arange(8.0, device=DEVICE)
_DCT_BASIS = functional.normalize((math.pi / 8 * _DCT_FREQUENCIES[:, None] * (_DCT_FREQUENCIES + 0.5)).cos())


def convert_to_density(rgb: Tensor) -> Tensor:
    return (GLASS_LEVEL / (rgb + BLACK_OFFSET)).log()


def apply_colour_matrix(matrix: Tensor, images: Tensor) -> Tensor:
    return (matrix @ images.flatten(2)).view(images.shape)


def augment_tissue(batch: Batch, mild_probability: float = 0) -> tuple[Tensor, Tensor]:
    """Augment the stains, nuclei and pigments of `batch`, and return its optical density and target maps.

    With `mild_probability`, a crop stays close to its original stain.
    """
    maps = batch.maps
    original = _simulate_vesicular_nuclei(convert_to_density(batch.rgb), maps[:, CORE, None])
    restained = randomise_stains(original, maps[:, NUCLEUS, None])
    original_weight = sample_bernoulli(original, mild_probability) * sample_uniform(original, 0.6, 1)
    density = restained.lerp(original, original_weight)

    distractor_target = get_constant(*DISTRACTOR_TARGET)[:, None, None] / 255
    is_necrotic = sample_bernoulli(density, 0.015)
    density = torch.where(is_necrotic, _simulate_necrosis(density), density)
    maps = torch.where(is_necrotic, distractor_target, maps)
    density, pigment_alpha = _add_pigment(density, maps[:, NUCLEUS, None])
    # Pixels with a pigment opacity above 0.6 are labelled as distractors.
    return density, torch.where(pigment_alpha > 0.6, distractor_target, maps)


def jitter_stains(density: Tensor, max_gain: float, hue_sigma: float) -> Tensor:
    """Multiply or divide each stain by up to `max_gain`, and add noise of `hue_sigma` to its stain vector."""
    gains = sample_uniform(density, -math.log(max_gain), math.log(max_gain), 3).exp().view(-1, 1, 3)
    mixing = _MIXING + hue_sigma * torch.randn((len(density), 3, 3), device=DEVICE)
    return apply_colour_matrix(mixing * gains @ _UNMIXING, density)


def randomise_stains(density: Tensor, nucleus_map: Tensor) -> Tensor:
    """Apply strong stain augmentation: from faded to very dark, and often with other shades of H&E."""
    # Pixels with a mean optical density of at most 0.06 count as glass.
    tissue_map = (1 - nucleus_map) * (density.mean(1, keepdim=True) > 0.06)
    tissue_colour = _compute_mean_colour(density, tissue_map, get_constant(0.05, 0.23, 0.04)[:, None, None])
    nuclear_colour = _compute_mean_colour(density, nucleus_map, tissue_colour + _MIXING[:, :1, None])
    recoloured = apply_colour_matrix(_sample_colour_transfer(nuclear_colour, tissue_colour), density)
    density = density.lerp(recoloured, sample_bernoulli(density, 0.45) * sample_uniform(density, 0.4, 1))
    density = jitter_stains(density, 1.45, 0.05)

    # Raising the contrast bleaches thin tissue to glass, as in a torn or frozen section.
    contrast = 1 + sample_bernoulli(density, 0.35) * sample_uniform(density, 0, 0.9)
    pivot = _compute_mean_colour(density, tissue_map, tissue_colour) * sample_uniform(density, 0.5, 1.3)
    density = contrast * density + (1 - contrast) * pivot

    # The gain moves the nuclei's mean optical density towards a random target of 0.35 to 2.0, so only dark
    # crops fade strongly.
    nuclear_colour = _compute_mean_colour(density, nucleus_map, torch.ones_like(tissue_colour))
    nuclear_density = nuclear_colour.mean(1, keepdim=True).clamp(min=0.25)
    full_gain = sample_log_uniform(density, 0.35, 2.0) / nuclear_density
    return density * full_gain ** (sample_bernoulli(density, 0.6) * sample_uniform(density))


def _compute_mean_colour(density: Tensor, weights: Tensor, prior: Tensor) -> Tensor:
    """Return each crop's weighted mean of `density`, shrunk towards `prior`, which counts as 20 pixels."""
    total = (density * weights).sum((2, 3), keepdim=True) + 20 * prior
    return total / (weights.sum((2, 3), keepdim=True) + 20)


def _sample_colour_transfer(nuclear_colour: Tensor, tissue_colour: Tensor) -> Tensor:
    """Return the least-squares matrices that map `nuclear_colour` and `tissue_colour` to random H&E ones."""
    haematoxylin = sample_colours(nuclear_colour, (0.55, 1, 0.4), (1, 1, 0.7))
    eosin = sample_colours(nuclear_colour, (0.08, 1, 0.35), (0.4, 1, 0.8))
    new_tissue = haematoxylin * sample_log_uniform(nuclear_colour, 0.04, 1.1)
    new_tissue += eosin * sample_log_uniform(nuclear_colour, 0.1, 1.1)
    new_nuclear = new_tissue * sample_uniform(nuclear_colour, 0.6, 1.2)
    new_nuclear += haematoxylin * sample_log_uniform(nuclear_colour, 0.4, 1.5)
    source = torch.cat((nuclear_colour, tissue_colour), 2)[..., 0]
    target = torch.cat((new_nuclear, new_tissue), 2)[..., 0]
    source_energy = source.square().sum((1, 2), keepdim=True)
    target_energy = target.square().sum((1, 2), keepdim=True)
    # The ridge limits the amplification of noise when the two source colours are nearly collinear.
    ridge = (0.004 * source_energy + 1e-4) * torch.eye(3, device=DEVICE)
    scale = (target_energy / source_energy.clamp(min=0.09)).sqrt()
    return (target @ source.mT + ridge * scale) @ torch.linalg.inv_ex(source @ source.mT + ridge)[0]


def measure_stains(density: Tensor, nucleus_map: Tensor) -> Tensor:
    """Return positive concentrations (crops, 3): haematoxylin in the nuclei, and the other stains outside."""
    concentrations = apply_colour_matrix(_NORMALISER_UNMIXING, density)
    prior = get_constant(*stain_normalisation.STANDARD_AMOUNTS)[:, None, None]
    inside = _compute_mean_colour(concentrations, nucleus_map, prior)[..., 0, 0]
    outside = _compute_mean_colour(concentrations, 1 - nucleus_map, prior)[..., 0, 0]
    return torch.cat([inside[:, :1], outside[:, 1:]], 1).clamp(min=0.04)


def normalise_stains(rgb: Tensor, gains: Tensor) -> Tensor:
    """Normalise `rgb` as `StainNormaliser` does, for `gains` (crops, 3) and the default glass colour."""
    min_gains = get_constant(*stain_normalisation.MIN_GAINS)
    max_gains = get_constant(*stain_normalisation.MAX_GAINS)
    matrix = (
        _NORMALISER_UNMIXING.inverse() * gains.clamp(min_gains, max_gains)[:, None] @ _NORMALISER_UNMIXING
    )
    density = apply_colour_matrix(matrix, ((DEFAULT_GLASS + 1) / (rgb + 1)).log())
    return ((stain_normalisation.STANDARD_GLASS + 1) * (-density).exp() - 1).clamp(0, 255).round()


def _simulate_vesicular_nuclei(density: Tensor, core_map: Tensor) -> Tensor:
    """Make the nuclei of some crops vesicular: pale and speckled within a dark membrane."""
    strength = sample_bernoulli(density, 0.15) * sample_uniform(density, 0.3, 1)
    variation = (0.6 + 0.25 * sample_noise(density, 20)).clamp(0.2, 1)
    speckle = 1 + 0.35 * sample_noise(density, 2, 3)
    return density * (1 - (strength * variation * core_map * speckle).clamp(0, 0.9))


def _simulate_necrosis(density: Tensor) -> Tensor:
    """Restain in eosin alone, like dead cells that keep their shape and have no nuclei."""
    grey = density.mean(1, keepdim=True)
    mean_grey = grey.mean((2, 3), keepdim=True).clamp(min=0.2)
    concentration = grey * sample_log_uniform(density, 0.3, 1.3) / mean_grey
    return concentration * sample_colours(density, (0.04, 1, 0.25), (0.25, 1, 0.75))


def _add_pigment(density: Tensor, nucleus_map: Tensor) -> tuple[Tensor, Tensor]:
    """Add pigment or margin ink between the nuclei of some crops, and return the density and its alpha."""
    # Ink adheres to fibres and to the walls of fat cells.
    adhesion = sample_uniform(density, 0, 3) * density.mean(1, keepdim=True).clamp(0, 0.5)
    grains = (
        0.7 * sample_noise(density, 6, 9, 14)
        + 0.35 * sample_noise(density, 2, 3)
        + 0.7 * sample_noise(density, 60)
        + adhesion
    )
    alpha = ((grains - sample_uniform(density, 1, 2.4)) * sample_uniform(density, 1, 4)).clamp(0, 1)
    alpha = alpha * (1 - nucleus_map) * sample_bernoulli(density, 0.3)
    colour = sample_palette(density, _PIGMENTS)
    colour = colour * sample_uniform(density, 0.92, 1.08, 3) * sample_uniform(density, 0.6, 3)
    return density.lerp(colour, alpha), alpha


def sample_mild_blur_px(batch: Tensor) -> Tensor:
    return sample_bernoulli(batch, 0.25) * sample_uniform(batch, 0, _MAX_MILD_BLUR_UM) / NETWORK_MPP


def simulate_scanner(
    density: Tensor,
    blur_px: Tensor,
    *,
    max_tint: float = 0.015,
    dim_probability: float = 0.08,
    jpeg_probability: float = 0.5,
) -> Tensor:
    """Convert `density` to RGB, with random illumination, sharpening, sensor noise and JPEG compression.

    `blur_px` is the standard deviation of each crop's point spread function.
    """
    is_bright = sample_bernoulli(density, 1 - dim_probability)
    brightness = torch.where(is_bright, sample_uniform(density, 232, 262), sample_uniform(density, 140, 232))
    tint = 1 + sample_uniform(density, -max_tint, max_tint, 3) * 1.7
    intensity = brightness * tint * (-density.clamp(min=-0.02)).exp() - BLACK_OFFSET

    side = density.shape[-1]
    y_frequencies = torch.fft.fftfreq(side, device=DEVICE)
    x_frequencies = torch.fft.rfftfreq(side, device=DEVICE)
    # A Gaussian's transfer function is exp(-unit_exponent * sigma^2).
    unit_exponent = 2 * math.pi**2 * (y_frequencies[:, None] ** 2 + x_frequencies**2)
    exponent = unit_exponent * blur_px**2
    # Defocus spreads a point uniformly, so its transfer function rings, unlike a Gaussian's.
    defocus = torch.sinc((6 * exponent).sqrt() / math.pi) / (1 + exponent / 8)
    transfer = torch.where(sample_bernoulli(density, 0.6), (-exponent).exp(), defocus)
    sharpening = sample_bernoulli(density, 0.4) * sample_uniform(density, 0, 1.2)
    high_pass = 1 - (-unit_exponent * sample_uniform(density, 0.3, 2.5)).exp()
    spectrum = torch.fft.rfft2(intensity) * (transfer * (1 + sharpening * high_pass))
    intensity = torch.fft.irfft2(spectrum, (side, side))

    noise_sigma = sample_bernoulli(density, 0.35) * sample_uniform(density) ** 2 * 8
    rgb = (intensity + noise_sigma * torch.randn_like(intensity[:, :1])).clamp(0, 255)
    if len(indices := sample_indices(rgb, jpeg_probability)):
        rgb[indices] = _simulate_jpeg(rgb[indices])
    return rgb.clamp(0, 255).round()


def _simulate_jpeg(rgb: Tensor) -> Tensor:
    """Apply JPEG's chroma subsampling and DCT quantisation, at a quality of about 40 to 95."""
    batch_size, _, side, _ = rgb.shape
    ycbcr = apply_colour_matrix(_RGB_TO_YCBCR, rgb)
    subsampled_chroma = functional.avg_pool2d(ycbcr[:, 1:], 2)
    ycbcr[:, 1:] = functional.interpolate(subsampled_chroma, scale_factor=2.0, mode="bilinear")
    blocks = ycbcr.view(batch_size, 3, side // 8, 8, side // 8, 8)
    quantisation_table = 10 + 8 * (_DCT_FREQUENCIES[:, None] + _DCT_FREQUENCIES)
    steps = sample_log_uniform(rgb, 0.1, 1.2)[..., None, None] * quantisation_table[:, None]
    coefficients = torch.einsum("uy,ncrysx,vx->ncrusv", _DCT_BASIS, blocks, _DCT_BASIS)
    quantised = (coefficients / steps).round() * steps
    blocks = torch.einsum("uy,ncrusv,vx->ncrysx", _DCT_BASIS, quantised, _DCT_BASIS)
    return apply_colour_matrix(_YCBCR_TO_RGB, blocks.reshape(rgb.shape))
