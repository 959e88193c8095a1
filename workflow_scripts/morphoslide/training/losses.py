"""The augmented views that each network is trained on, and its loss."""

import numpy as np
import simplejpeg
import torch
from torch import Tensor, nn
from torch.nn import functional

from morphoslide.core.networks import OUTPUT_STRIDE
from morphoslide.extraction import tissue_network
from morphoslide.nuclei.unet import NETWORK_MPP
from morphoslide.slides import overview_network
from morphoslide.slides.tissue_map import Material
from morphoslide.training.augmentation import (
    augment_tissue,
    convert_to_density,
    jitter_stains,
    measure_stains,
    normalise_stains,
    sample_mild_blur_px,
    simulate_scanner,
)
from morphoslide.training.crops import Batch, PackedImages
from morphoslide.training.fields import LOSS_WEIGHT, NUCLEUS, SEGMENTATION, TYPES
from morphoslide.training.network import Network
from morphoslide.training.tensors import (
    DEVICE,
    apply_dihedral,
    get_constant,
    invert_dihedral,
    sample_bernoulli,
    sample_orientation,
    sample_uniform,
)

# The number of projected DINOv2 features, and the step of their uint8 quantisation.
DISTILLED_FEATURE_COUNT = 48
DISTILLED_FEATURE_SCALE = 1 / 16
_STRONG_BLUR_RANGE_UM = 3.5

# The weights of the loss terms.
_SEGMENTATION_CONSISTENCY_WEIGHT = 1.0
_AUXILIARY_NUCLEUS_WEIGHT = 1.0
_DISTILLATION_WEIGHT = 2.0
_EMBEDDING_CONSISTENCY_WEIGHT = 0.5
_TYPE_CONSISTENCY_WEIGHT = 2.0
_BLUR_WEIGHT = 1.0
_JPEG_SHIFT_WEIGHT = 20.0


def compute_segmentation_loss(logits: Tensor, maps: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(
        logits, maps[:, SEGMENTATION], maps[:, LOSS_WEIGHT, None]
    )


def compute_soft_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the mean cross-entropy with `targets`, whose sum over classes is each pixel's weight."""
    return -(targets * logits.log_softmax(1)).sum() / (targets.sum() + 1)


def downsample_by_two(rgb: Tensor) -> Tensor:
    return functional.avg_pool2d(rgb, 2).round()


def build_nuclei_views(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Return two views of `batch` with different stains and scanners, and the target maps.

    Each view is stain-normalised, with about the error that a slide's normalisation has.
    """
    density, maps = augment_tissue(batch, mild_probability=0.6)
    nucleus_map = batch.maps[:, NUCLEUS, None]
    target_stains = batch.gains * measure_stains(convert_to_density(batch.rgb), nucleus_map)
    # At inference, a slide with very few nuclei is not normalised.
    skips_normalisation = sample_bernoulli(density, 0.08)[..., 0, 0]

    def render_view(view_density: Tensor) -> Tensor:
        gains = torch.where(skips_normalisation, 1, target_stains / measure_stains(view_density, nucleus_map))
        blur_px = sample_mild_blur_px(view_density)
        rgb = simulate_scanner(view_density, blur_px, max_tint=0.008, dim_probability=0)
        gain_errors = sample_uniform(view_density, -0.25, 0.25, 3).exp()[..., 0, 0]
        return normalise_stains(rgb, gains * gain_errors)

    first = render_view(density)
    jittered = jitter_stains(density, 1.25, 0.05)
    second = render_view(density.lerp(jittered, sample_bernoulli(density, 0.4).float()))
    return first, second, maps


def compute_nuclei_loss(network: Network, first: Tensor, second: Tensor, maps: Tensor) -> Tensor:
    """Return the segmentation loss of both views, plus a consistency loss with `second` randomly oriented."""
    orientation = sample_orientation()
    packed_logits = network(torch.cat([first, apply_dihedral(second, orientation)]))["head"]
    first_logits, second_logits = functional.pixel_shuffle(packed_logits, OUTPUT_STRIDE).float().chunk(2)
    second_logits = invert_dihedral(second_logits, orientation)
    consistency_loss = functional.mse_loss(first_logits.sigmoid(), second_logits.sigmoid())
    first_loss = compute_segmentation_loss(first_logits, maps)
    second_loss = compute_segmentation_loss(second_logits, maps)
    return (first_loss + second_loss) / 2 + _SEGMENTATION_CONSISTENCY_WEIGHT * consistency_loss


def compute_overview_loss(network: Network, rgb: Tensor, maps: Tensor) -> Tensor:
    logits = functional.pixel_shuffle(network(rgb)["head"], overview_network.SPLIT).float().contiguous()
    # Folds and edges are thin, and would otherwise be too rare to learn.
    thin_materials = (Material.FOLD, Material.EDGE)
    class_weights = get_constant(
        *(2.0 if material in thin_materials else 1.0 for material in overview_network.MATERIALS)
    )
    targets = functional.avg_pool2d(maps, OUTPUT_STRIDE // overview_network.SPLIT)
    return compute_soft_cross_entropy(logits, targets * class_weights[:, None, None])


class TissueLoss(nn.Module):
    """The tissue network's multi-task loss, with the two auxiliary heads that only training needs.

    Its terms are for cell types, nuclei, blur, distillation of `teacher_features`, and the consistency of
    types and embeddings between two stainings.
    """

    def __init__(self, teacher_features: PackedImages) -> None:
        super().__init__()
        self._teacher_features = teacher_features
        self.nucleus_head = nn.Conv2d(
            tissue_network.ACTIVATION_COUNT, tissue_network.SUBPIXEL_FACTOR**2, 1, device=DEVICE
        )
        self.distillation_head = nn.Conv2d(
            tissue_network.ACTIVATION_COUNT, DISTILLED_FEATURE_COUNT, 1, device=DEVICE
        )

    def build_views(self, batch: Batch) -> tuple[Tensor, ...]:
        """Return the arguments of `forward` after `network`.

        They are two stainings of each crop, strongly blurred views that train only the blur output, the blur
        sigma of all three, and the target maps and teacher features of the first two.
        """
        density, maps = augment_tissue(batch)
        mild = convert_to_density(batch.rgb).lerp(density, sample_uniform(density, 0, 0.6))
        first = torch.where(sample_bernoulli(density, 0.5), jitter_stains(density, 1.4, 0), mild)
        pairs = torch.cat([first, density])
        blurred = mild[: len(density) // 2]
        pair_blur_um = sample_bernoulli(pairs, 0.35) * sample_uniform(pairs, 0.1, 1)
        strong_blur_um = 0.4 + _STRONG_BLUR_RANGE_UM * sample_uniform(blurred) ** 1.5
        blur_um = torch.cat([pair_blur_um, strong_blur_um])
        rgb = downsample_by_two(simulate_scanner(torch.cat([pairs, blurred]), blur_um / NETWORK_MPP))

        grid = functional.avg_pool2d(batch.grid.permute(0, 3, 1, 2), 4 * OUTPUT_STRIDE).permute(0, 2, 3, 1)
        quantised_features = self._teacher_features.interpolate_pixels(batch.field_indices, grid)
        features = (quantised_features - 128) * DISTILLED_FEATURE_SCALE
        maps = functional.avg_pool2d(maps, 2 * OUTPUT_STRIDE // tissue_network.SUBPIXEL_FACTOR)
        return *rgb.split(len(density)), blur_um, maps.repeat(2, 1, 1, 1), features.repeat(2, 1, 1, 1)

    def forward(self, network: Network, *views: Tensor) -> Tensor:
        first, second, blurred, blur_um, maps, teacher_features = views
        batch_size = len(first)
        orientation = sample_orientation()
        outputs = network(torch.cat([first, apply_dihedral(second, orientation), blurred]))
        head = outputs["head"].float()
        hidden = outputs["joint2"][: 2 * batch_size].float()

        def align_views(values: Tensor) -> Tensor:
            """Return (2, crops, ...), with the second view back in the orientation of the first."""
            return torch.stack([values[:batch_size], invert_dihedral(values[batch_size:], orientation)])

        packed_type_logits = head[: 2 * batch_size, tissue_network.TYPE_CHANNELS]
        type_logits = align_views(
            functional.pixel_shuffle(packed_type_logits, tissue_network.SUBPIXEL_FACTOR)
        )
        nucleus_logits = align_views(
            functional.pixel_shuffle(self.nucleus_head(hidden), tissue_network.SUBPIXEL_FACTOR)
        )
        embeddings = align_views(functional.avg_pool2d(hidden, 2))

        first_pooled, second_pooled = (functional.avg_pool2d(view, 2) for view in embeddings)
        squared_difference = (first_pooled - second_pooled).square().mean((0, 2, 3))
        variance = first_pooled.var((0, 2, 3)) + second_pooled.var((0, 2, 3)) + 1e-4
        embedding_inconsistency = squared_difference / variance
        type_probabilities = type_logits.softmax(2)
        nucleus_map = maps[:batch_size, NUCLEUS, None]
        predicted_blur_um = head[:, tissue_network.BLUR_CHANNEL, None] * tissue_network.BLUR_UNIT_UM

        loss = compute_soft_cross_entropy(type_logits.flatten(0, 1), maps[:, TYPES])
        type_inconsistency = ((type_probabilities[0] - type_probabilities[1]).square() * nucleus_map).sum()
        loss = loss + _TYPE_CONSISTENCY_WEIGHT * type_inconsistency / (3 * nucleus_map.sum() + 1)
        loss = loss + _AUXILIARY_NUCLEUS_WEIGHT * functional.binary_cross_entropy_with_logits(
            nucleus_logits.flatten(0, 1), maps[:, NUCLEUS, None]
        )
        student_features = self.distillation_head(embeddings.flatten(0, 1))
        loss = loss + _DISTILLATION_WEIGHT * functional.mse_loss(student_features, teacher_features)
        loss = loss + _EMBEDDING_CONSISTENCY_WEIGHT * embedding_inconsistency.mean()
        target_blur_um = blur_um.clamp(max=2).expand_as(predicted_blur_um)
        return loss + _BLUR_WEIGHT * functional.smooth_l1_loss(predicted_blur_um, target_blur_um, beta=0.5)


def build_jpeg_views(batch: Batch) -> tuple[Tensor, Tensor]:
    """Return augmented crops before and after JPEG compression."""
    density, _ = augment_tissue(batch, mild_probability=0.6)
    blur_px = sample_bernoulli(density, 0.2) * 3 / NETWORK_MPP * sample_uniform(density) ** 2
    rgb = simulate_scanner(density, blur_px, jpeg_probability=0)
    # A real codec is used, since its chroma quantisation tables cause most of the error.
    decoded_crops = []
    for crop in rgb.byte().permute(0, 2, 3, 1).contiguous().numpy(force=True):
        quality = int(torch.randint(65, 93, ()))
        decoded_crops.append(
            simplejpeg.decode_jpeg(simplejpeg.encode_jpeg(crop, quality, colorsubsampling="420"))
        )
    compressed = torch.tensor(np.array(decoded_crops), device=DEVICE).permute(0, 3, 1, 2).float()
    return downsample_by_two(rgb), downsample_by_two(compressed)


def compute_jpeg_loss(
    student: Network, teacher: Network, activation_scales: Tensor, original: Tensor, compressed: Tensor
) -> Tensor:
    """Return the self-distillation loss of `student` on both views against `teacher` on `original`.

    Hidden activations are divided by `activation_scales`. A difference between the views that extends over
    several patches has the highest weight, since neighbourhood averaging does not remove it.
    """
    with torch.no_grad():
        targets = teacher(original)
    outputs = student(torch.cat([original, compressed]))
    hidden_error = outputs["joint2"].float() - targets["joint2"].repeat(2, 1, 1, 1)
    head_error = outputs["head"].float() - targets["head"].repeat(2, 1, 1, 1)
    original_bias, compressed_bias = functional.avg_pool2d(hidden_error / activation_scales, 8).chunk(2)
    shift_loss = functional.mse_loss(compressed_bias, original_bias)
    hidden_loss = (hidden_error / activation_scales).square().mean()
    return 2 * hidden_loss + head_error.square().mean() + _JPEG_SHIFT_WEIGHT * shift_loss
