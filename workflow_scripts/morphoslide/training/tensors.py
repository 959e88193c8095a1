"""Select the device and precision, sample augmentation parameters, and apply dihedral transforms.

A batch of images is a float tensor (crops, channels, height, width). A parameter has one value for each crop,
and broadcasts against the batch. Tensors are on the GPU if there is one.
"""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ORIENTATION_COUNT = 8  # the dihedral group of a square: four rotations, with and without a flip


@cache
def get_constant(*values: Any) -> Tensor:
    """Return `values` as a cached float32 tensor on DEVICE."""
    return torch.tensor(values, dtype=torch.float32, device=DEVICE)


def sample_uniform(batch: Tensor, low: float = 0, high: float = 1, channel_count: int = 1) -> Tensor:
    """Sample `channel_count` values for each crop of `batch`."""
    return torch.empty((len(batch), channel_count, 1, 1), device=DEVICE).uniform_(low, high)


def sample_log_uniform(batch: Tensor, low: float, high: float) -> Tensor:
    return sample_uniform(batch, math.log(low), math.log(high)).exp()


def sample_bernoulli(batch: Tensor, probability: float) -> Tensor:
    return sample_uniform(batch) < probability


def sample_colours(batch: Tensor, low: tuple[float, ...], high: tuple[float, ...]) -> Tensor:
    """Sample a colour for each crop of `batch`, with each channel uniform between `low` and `high`."""
    weights = sample_uniform(batch, channel_count=3)
    return get_constant(*low)[:, None, None].lerp(get_constant(*high)[:, None, None], weights)


def sample_palette(batch: Tensor, palette: tuple[tuple[float, ...], ...]) -> Tensor:
    """Sample one of the colours in `palette` for each crop of `batch`."""
    indices = torch.randint(len(palette), (len(batch),), device=DEVICE)
    return get_constant(*palette)[indices, :, None, None]


def sample_indices(batch: Tensor, probability: float) -> Tensor:
    """Select each crop of `batch` with `probability`, for augmentations that are too slow to apply to all."""
    return (torch.rand(len(batch)) < probability).nonzero()[:, 0].to(DEVICE)


def sample_noise(batch: Tensor, *scales_px: float) -> Tensor:
    """Sample smooth value noise of about unit variance for each crop, at a random one of `scales_px`."""
    side = batch.shape[-1]
    scale_px = scales_px[int(torch.randint(len(scales_px), ()))]
    knot_count = math.ceil(side / scale_px) + 1
    knots = torch.randn((len(batch), 1, knot_count, knot_count), device=DEVICE)
    return functional.interpolate(knots, (side, side), mode="bicubic", align_corners=True)


def sample_orientation() -> int:
    return int(torch.randint(ORIENTATION_COUNT, ()))


def apply_dihedral(images: Tensor, orientation: int) -> Tensor:
    """Flip `images` if `orientation` is 4 to 7, then rotate them by `orientation` right angles."""
    flipped = images.flip(2) if orientation >= 4 else images
    return flipped.rot90(orientation, (2, 3))


def invert_dihedral(images: Tensor, orientation: int) -> Tensor:
    return apply_dihedral(images, orientation) if orientation >= 4 else images.rot90(-orientation, (2, 3))


def use_mixed_precision() -> torch.autocast:
    """Return an autocast context for bfloat16, which is enabled only on hardware that supports it.

    It is several times faster than float32 there, and far slower elsewhere.
    """
    is_supported = DEVICE.type == "cuda" or torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=is_supported)
