"""Knowledge distillation from DINOv2, which is far too slow to run on slides.

Fine-tuned, it gives soft labels of nuclei and types for every training field. Pretrained, it gives the target
features of the tissue network.
"""

import math
from collections.abc import Sequence
from itertools import batched, product

import numpy as np
import scipy.linalg
import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import tqdm

from morphoslide.nuclei.columns import CELL_TYPES
from morphoslide.nuclei.unet import NETWORK_MPP
from morphoslide.training.augmentation import (
    augment_tissue,
    convert_to_density,
    jitter_stains,
    randomise_stains,
    sample_mild_blur_px,
    simulate_scanner,
)
from morphoslide.training.crops import CropSampler
from morphoslide.training.fields import (
    DISTRACTOR_TARGET,
    NUCLEUS,
    SEGMENTATION,
    SEGMENTATION_CHANNEL_COUNT,
    SURROUND_WEIGHT,
    TYPES,
    Field,
    find_distractors,
)
from morphoslide.training.losses import (
    DISTILLED_FEATURE_COUNT,
    DISTILLED_FEATURE_SCALE,
    compute_segmentation_loss,
    compute_soft_cross_entropy,
)
from morphoslide.training.optimisation import run_training_loop
from morphoslide.training.tensors import (
    DEVICE,
    ORIENTATION_COUNT,
    apply_dihedral,
    get_constant,
    invert_dihedral,
    use_mixed_precision,
)

BACKBONE_NAME = "facebook/dinov2-small"
_BACKBONE_PATCH_PX = 14
_BACKBONE_HIDDEN_SIZE = 384
# The side, in input pixels, of the area that one of the teacher's tokens covers.
_TEACHER_TOKEN_PX = 8
_TEACHER_TYPE_LOSS_WEIGHT = 0.15
_WINDOW_PX = 192
_MAX_WINDOW_STRIDE_PX = 160
_WINDOW_BATCH_SIZE = 9
# The side of the area that one token covers in the tissue network's target features.
_FEATURE_TOKEN_UM = 10.0
_TYPE_LOGITS = slice(SEGMENTATION_CHANNEL_COUNT, None)  # of the teacher's output channels


def load_backbone() -> nn.Module:
    from transformers import AutoModel

    return AutoModel.from_pretrained(BACKBONE_NAME, use_kernels=False).to(DEVICE)


def _extract_token_maps(backbone: nn.Module, rgb: Tensor, token_px: float) -> list[Tensor]:
    """Return the patch tokens of three layers as feature maps, with `token_px` pixels of `rgb` per token."""
    row_count, column_count = (round(side / token_px) for side in rgb.shape[2:])
    size = _BACKBONE_PATCH_PX * row_count, _BACKBONE_PATCH_PX * column_count
    is_downsampled = token_px > _BACKBONE_PATCH_PX
    pixels = functional.interpolate(_normalise_input(rgb), size, mode="bilinear", antialias=is_downsampled)
    with use_mixed_precision():
        outputs = backbone(pixels, output_hidden_states=True)
    layers = [outputs.hidden_states[4], outputs.hidden_states[8], outputs.last_hidden_state]
    return [layer[:, 1:].view(len(rgb), row_count, column_count, -1).permute(0, 3, 1, 2) for layer in layers]


def _normalise_input(rgb: Tensor) -> Tensor:
    """Standardise `rgb` with the ImageNet statistics."""
    return (rgb / 255 - get_constant(0.485, 0.456, 0.406)[:, None, None]) / 0.226


def _build_double_convolution(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
        nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


class Teacher(nn.Module):
    """A U-Net with `backbone` as its bottleneck. It returns the logits of nucleus, core and each type."""

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone
        token_channels = 3 * _BACKBONE_HIDDEN_SIZE
        encoder_shapes = [(3, 32, 1), (32, 64, 2), (64, 96, 2)]
        decoder_shapes = [(128 + 96, 128), (128 + 64, 64), (64 + 32, 32)]
        self.unet = nn.ModuleDict(
            {
                "encoder": nn.ModuleList(_build_double_convolution(*shape) for shape in encoder_shapes),
                "tokens": nn.Sequential(
                    nn.BatchNorm2d(token_channels), nn.Conv2d(token_channels, 4 * 128, 1), nn.PixelShuffle(2)
                ),
                "decoder": nn.ModuleList(_build_double_convolution(*shape) for shape in decoder_shapes),
                "segmentation": nn.Conv2d(32, SEGMENTATION_CHANNEL_COUNT, 1),
                "types": nn.Conv2d(128, len(CELL_TYPES), 1),
            }
        ).to(DEVICE, memory_format=torch.channels_last)

    def forward(self, rgb: Tensor) -> Tensor:
        tokens = torch.cat(_extract_token_maps(self.backbone, rgb, _TEACHER_TOKEN_PX), 1)
        with use_mixed_precision():
            encoded = [_normalise_input(rgb).contiguous(memory_format=torch.channels_last)]
            for block in self.unet["encoder"].children():
                encoded.append(block(encoded[-1]))
            decoded = [self.unet["tokens"](tokens)]
            for block in self.unet["decoder"].children():
                skip = encoded.pop()
                upsampled = functional.interpolate(decoded[-1], skip.shape[2:]).to(skip.dtype)
                decoded.append(block(torch.cat([upsampled, skip], 1)))
            segmentation_logits = self.unet["segmentation"](decoded[-1])
            type_logits = self.unet["types"](decoded[1])
        type_logits = functional.interpolate(type_logits.float(), rgb.shape[2:], mode="bilinear")
        return torch.cat([segmentation_logits.float(), type_logits], 1)


def train_teacher(teacher: Teacher, sampler: CropSampler, step_count: int, batch_size: int) -> None:
    def compute_batch_loss() -> Tensor:
        density, maps = augment_tissue(sampler.sample_batch(batch_size, _WINDOW_PX))
        logits = teacher(simulate_scanner(density, 0.7 * sample_mild_blur_px(density)))
        segmentation_loss = compute_segmentation_loss(logits[:, SEGMENTATION], maps)
        type_loss = compute_soft_cross_entropy(logits[:, _TYPE_LOGITS], maps[:, TYPES])
        return segmentation_loss + _TEACHER_TYPE_LOSS_WEIGHT * type_loss

    parameter_groups = [
        {"params": teacher.unet.parameters(), "lr": 2e-3},
        {"params": teacher.backbone.parameters(), "lr": 4e-5},
    ]
    optimiser = torch.optim.AdamW(parameter_groups, weight_decay=0.05, fused=True)
    teacher.train()
    run_training_loop(
        [optimiser], compute_batch_loss, step_count, lambda: nn.utils.clip_grad_norm_(teacher.parameters(), 1)
    )
    teacher.eval()


def _convert_to_batch(field: Field) -> Tensor:
    return torch.tensor(field.rgb, device=DEVICE).permute(2, 0, 1)[None].float()


@torch.no_grad()
def relabel_with_teacher(teacher: Teacher, field: Field) -> Field:
    """Replace the targets of `field`, except distractors, with soft labels from `teacher`.

    Inference uses overlapping windows, each with eight dihedral views.
    """
    height, width = field.rgb.shape[:2]
    padding = (0, max(0, _WINDOW_PX - width), 0, max(0, _WINDOW_PX - height))
    rgb = functional.pad(_convert_to_batch(field), padding, "replicate")
    # The last channel accumulates the blending weights.
    total = torch.zeros((SEGMENTATION_CHANNEL_COUNT + len(CELL_TYPES) + 1, *rgb.shape[2:]), device=DEVICE)
    taper = torch.hann_window(_WINDOW_PX, device=DEVICE).clamp(0.01, 0.5)
    starts_by_axis = (
        np.linspace(0, side - _WINDOW_PX, math.ceil((side - _WINDOW_PX) / _MAX_WINDOW_STRIDE_PX) + 1).astype(
            int
        )
        for side in rgb.shape[2:]
    )
    windows = [np.s_[..., y : y + _WINDOW_PX, x : x + _WINDOW_PX] for y, x in product(*starts_by_axis)]
    for batch_windows in batched(windows, _WINDOW_BATCH_SIZE, strict=False):
        crops = torch.cat([rgb[window] for window in batch_windows])
        views = torch.cat([apply_dihedral(crops, orientation) for orientation in range(ORIENTATION_COUNT)])
        view_logits = teacher(views).chunk(ORIENTATION_COUNT)
        aligned = [invert_dihedral(logits, orientation) for orientation, logits in enumerate(view_logits)]
        logits = torch.stack(aligned).mean(0)
        channels = [
            logits[:, SEGMENTATION].sigmoid(),
            logits[:, _TYPE_LOGITS].softmax(1),
            torch.ones_like(logits[:, :1]),
        ]
        tapered = torch.cat(channels, 1) * taper * taper[:, None]
        for window, values in zip(batch_windows, tapered, strict=True):
            total[window] += values
    probabilities = (total[:-1] / total[-1])[:, :height, :width]
    segmentation, types = probabilities.tensor_split([SEGMENTATION_CHANNEL_COUNT])
    type_weight = SURROUND_WEIGHT + (1 - SURROUND_WEIGHT) * segmentation[NUCLEUS]
    targets = torch.cat([segmentation, torch.ones_like(segmentation[:1]), types * type_weight])
    maps = (255 * targets).round().byte().permute(1, 2, 0).contiguous().numpy(force=True)
    maps[find_distractors(field.maps)] = DISTRACTOR_TARGET
    return field._replace(maps=maps)


@torch.no_grad()
def extract_target_features(backbone: nn.Module, fields: Sequence[Field]) -> list[np.ndarray]:
    """Return uint8 (rows, columns, DISTILLED_FEATURE_COUNT) for each of `fields`.

    The tokens of `backbone` are projected onto the directions that depend least on stain and scanner.
    """
    mean_token_maps = []
    noise_covariance = torch.zeros((_BACKBONE_HIDDEN_SIZE, _BACKBONE_HIDDEN_SIZE), device=DEVICE)
    for field in tqdm(fields, desc="Features", unit="field", mininterval=15):
        tokens = _extract_view_tokens(backbone, field)
        mean_tokens = tokens[:-1].mean(0).permute(1, 2, 0)
        mean_token_maps.append(mean_tokens)
        differences = (tokens[-1].permute(1, 2, 0) - mean_tokens).flatten(0, 1)
        noise_covariance += differences.T @ differences / len(differences) / len(fields)
    rows = torch.cat([tokens.flatten(0, 1) for tokens in mean_token_maps])
    directions = find_invariant_directions(rows.T.cov().numpy(force=True), noise_covariance.numpy(force=True))
    projection = torch.from_numpy(directions).to(DEVICE) / DISTILLED_FEATURE_SCALE
    mean = rows.mean(0)
    return [
        ((tokens - mean) @ projection + 128.5).clamp(0, 255).byte().numpy(force=True)
        for tokens in mean_token_maps
    ]


def _extract_view_tokens(backbone: nn.Module, field: Field) -> Tensor:
    """Return aligned token maps of eight mildly augmented views of `field`, then one strongly restained."""
    # `simulate_scanner` needs a square image whose side is a multiple of the 8-pixel JPEG block.
    side = (max(field.rgb.shape[:2]) + 7) // 8 * 8
    density = convert_to_density(
        functional.interpolate(_convert_to_batch(field), (side, side), mode="bilinear")
    )
    nucleus_map = torch.tensor(field.maps[None, None, ..., NUCLEUS], device=DEVICE) / 255
    restained = randomise_stains(density, functional.interpolate(nucleus_map, (side, side)))
    jittered = jitter_stains(density.expand(ORIENTATION_COUNT, -1, -1, -1), 1.15, 0)
    densities = torch.cat([jittered, restained])
    views = simulate_scanner(densities, torch.zeros_like(densities[:, :1, :1, :1]))
    views = torch.cat(
        [apply_dihedral(view[None], index % ORIENTATION_COUNT) for index, view in enumerate(views)]
    )
    tokens = _extract_token_maps(backbone, views, _FEATURE_TOKEN_UM / NETWORK_MPP)[-1].float()
    return torch.cat(
        [invert_dihedral(view[None], index % ORIENTATION_COUNT) for index, view in enumerate(tokens)]
    )


def find_invariant_directions(signal_covariance: np.ndarray, noise_covariance: np.ndarray) -> np.ndarray:
    """Return the generalised eigenvectors of highest signal-to-noise ratio, with a mean variance of 1."""
    ridge = 0.2 * noise_covariance.diagonal().mean() * np.eye(len(noise_covariance))
    eigenvalues, eigenvectors = scipy.linalg.eigh(signal_covariance, noise_covariance + ridge)
    ratios = eigenvalues[-DISTILLED_FEATURE_COUNT:]
    directions = eigenvectors[:, -DISTILLED_FEATURE_COUNT:]
    # Partial whitening keeps the leading directions from dominating the loss.
    return np.asarray(directions / ratios**0.25 / np.sqrt(np.sqrt(ratios).mean()), np.float32)
