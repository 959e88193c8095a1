"""Sample batches of crops from training fields, with random affine transforms and flips."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from morphoslide.training.fields import Field
from morphoslide.training.tensors import DEVICE, apply_dihedral, sample_orientation

# Interpolation blurs an image, so this fraction of the crops is not resampled, provided that their dataset's
# `scale_range` includes 1.
UNWARPED_FRACTION = 0.25
# On a CPU, augmenting a batch costs more than a training step, so batches are reused from a buffer.
# ECHO_FACTOR is the number of training steps for each newly augmented batch.
ECHO_FACTOR = 4 if DEVICE.type == "cpu" else 1
ECHO_BUFFER_SIZE = 50


class PackedImages:
    """uint8 images of any sizes and one channel count, concatenated in one tensor."""

    def __init__(self, images: Sequence[np.ndarray]) -> None:
        self.sizes = torch.tensor([image.shape[1::-1] for image in images], device=DEVICE)
        pixel_counts = self.sizes.prod(1)
        self._offsets = pixel_counts.cumsum(0) - pixel_counts
        self._pixels = torch.cat([torch.tensor(image, device=DEVICE).flatten(0, 1) for image in images])

    def interpolate_pixels(self, image_indices: Tensor, grid: Tensor) -> Tensor:
        """Sample the images at `image_indices` bilinearly, and return a batch with channels first.

        `grid` is (crops, height, width, 2), with x and y from 0 to 1. Other values are reflected.
        """
        sizes = self.sizes[image_indices][:, None, None]
        offsets = self._offsets[image_indices][:, None, None]
        reflected = 1 - (grid % 2 - 1).abs()
        coordinates = (reflected * sizes - 0.5).clamp(min=0)
        low = coordinates.long()
        high = torch.minimum(low + 1, sizes - 1)
        x_weights, y_weights = (coordinates - low).split(1, 3)

        def interpolate_row(y: Tensor) -> Tensor:
            row_starts = offsets + y * sizes[..., 0]
            left = self._pixels[row_starts + low[..., 0]].float()
            right = self._pixels[row_starts + high[..., 0]].float()
            return left.lerp(right, x_weights)

        pixels = interpolate_row(low[..., 1]).lerp(interpolate_row(high[..., 1]), y_weights)
        return pixels.permute(0, 3, 1, 2).contiguous()


class WeightedDataset(NamedTuple):
    fields: Sequence[Field]
    weight: float  # its fraction of the crops
    scale_range: tuple[float, float] = (0.72, 1.35)  # in field pixels per crop pixel


class Batch(NamedTuple):
    rgb: Tensor  # 0 to 255
    maps: Tensor  # 0 to 1
    field_indices: Tensor  # into the concatenated datasets
    grid: Tensor  # as for `PackedImages.interpolate_pixels`
    gains: Tensor


class CropSampler:
    """Samples crops from a mixture of `datasets`.

    Within a dataset, a field's probability is proportional to its area, times the mean of its first map to
    the power `foreground_exponent`. A crop is stretched along one axis, and shrunk along the other, by a
    factor of up to `max_stretch`.
    """

    def __init__(
        self, datasets: Sequence[WeightedDataset], *, foreground_exponent: float = 0, max_stretch: float = 1.4
    ) -> None:
        fields = [field for dataset in datasets for field in dataset.fields]
        self._images = PackedImages([np.dstack([field.rgb, field.maps]) for field in fields])
        field_weights = []
        for dataset in datasets:
            sizes = np.array([field.rgb.size for field in dataset.fields])
            foreground = np.array([field.maps[..., 0].mean() + 8 for field in dataset.fields])
            importance = sizes * foreground**foreground_exponent
            field_weights.extend(dataset.weight * importance / importance.sum())
        cdf = np.cumsum(field_weights) / sum(field_weights)
        self._cdf = torch.tensor(cdf, dtype=torch.float32, device=DEVICE)
        scale_ranges = [dataset.scale_range for dataset in datasets for _ in dataset.fields]
        self._log_scale_ranges = torch.tensor(scale_ranges, device=DEVICE).log()
        self._gains = torch.tensor([field.gains for field in fields], device=DEVICE).float()
        self._max_log_stretch = math.log(max_stretch)

    def sample_batch(self, batch_size: int, side_px: int) -> Batch:
        uniforms = torch.rand((6, batch_size), device=DEVICE)
        field_quantile, scale_quantile, stretch_quantile, outer_turns, inner_turns, warp_quantile = uniforms
        field_indices = torch.searchsorted(self._cdf, field_quantile).clamp(max=len(self._cdf) - 1)

        min_log_scale, max_log_scale = self._log_scale_ranges[field_indices].T
        is_warped = (warp_quantile > UNWARPED_FRACTION) | (min_log_scale > 0) | (max_log_scale < 0)
        scale = (min_log_scale.lerp(max_log_scale, scale_quantile) * is_warped).exp()
        stretch = (self._max_log_stretch * stretch_quantile**2 * is_warped).exp()
        scaling = torch.diag_embed(torch.stack([scale * stretch, scale / stretch], 1))
        affine = _build_rotation(outer_turns * is_warped) @ scaling @ _build_rotation(inner_turns * is_warped)

        sizes = self._images.sizes[field_indices].float()
        margins = torch.minimum(0.4 * side_px * scale[:, None], sizes / 2)
        centres = margins.lerp(sizes - margins, torch.rand_like(sizes)).round()
        axis = torch.arange(side_px, device=DEVICE) + (1 - side_px) / 2
        x_offsets = affine[:, None, None, :, 0] * axis[:, None]
        y_offsets = affine[:, None, None, :, 1] * axis[:, None, None]
        grid = (x_offsets + y_offsets + centres[:, None, None]) / sizes[:, None, None]
        grid = apply_dihedral(grid.permute(0, 3, 1, 2), sample_orientation()).permute(0, 2, 3, 1)

        pixels = self._images.interpolate_pixels(field_indices, grid)
        return Batch(pixels[:, :3], pixels[:, 3:] / 255, field_indices, grid, self._gains[field_indices])


def _build_rotation(turns: Tensor) -> Tensor:
    """Return a 2 x 2 rotation matrix for each of `turns`, which are fractions of 360 degrees."""
    angles = 2 * math.pi * turns
    cos = angles.cos()
    sin = angles.sin()
    return torch.stack([cos, -sin, sin, cos], 1).view(-1, 2, 2)


def echo_batches(make_batch: Callable[[], tuple[Tensor, ...]]) -> Iterator[tuple[Tensor, ...]]:
    """Yield batches endlessly with data echoing: each new one, then recent ones in random orientations.

    `make_batch` returns spatially aligned tensors, such as images and their targets.
    """
    buffer: deque[tuple[Tensor, ...]] = deque(maxlen=ECHO_BUFFER_SIZE)
    while True:
        buffer.append(make_batch())
        yield buffer[-1]
        for index in torch.randint(len(buffer), (ECHO_FACTOR - 1,)).tolist():
            orientation = sample_orientation()
            yield tuple(apply_dihedral(tensor, orientation) for tensor in buffer[index])
