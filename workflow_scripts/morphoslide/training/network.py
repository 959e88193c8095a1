"""The architectures of the three networks, which the PyTorch module and the ONNX graph share."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from morphoslide.core.networks import OUTPUT_STRIDE
from morphoslide.extraction import tissue_network
from morphoslide.nuclei import unet
from morphoslide.slides import overview_network
from morphoslide.training.tensors import DEVICE, use_mixed_precision


class Layer(NamedTuple):
    in_channels: int
    out_channels: int
    kernel_size: int
    stride: int = 1

    @property
    def padding(self) -> int:
        return (self.kernel_size - self.stride + 1) // 2


class Architecture(NamedTuple):
    format: str
    layers: dict[str, Layer]
    output_names: tuple[str, ...] = ("head",)  # the layers that are outputs of the ONNX graph


def _build_level(depth: int, outer_channels: int, channels: int) -> dict[str, Layer]:
    """Return a U-Net level at half the resolution of its parent. Its names end in `depth` primes."""
    layers = {
        "down": Layer(outer_channels, channels, 2, 2),
        "coarse1": Layer(channels, channels, 3),
        "coarse2": Layer(channels, channels, 3),
        "up": Layer(channels, outer_channels, 1),
    }
    suffix = "'" * depth
    return {name + suffix: layer for name, layer in layers.items()}


# No layer runs at full resolution, which makes the networks fast: the stem has a stride of OUTPUT_STRIDE, and
# the head's output is pixel-shuffled. Every layer but the head ends in a ReLU.
NUCLEI = Architecture(
    unet.FORMAT,
    {
        "stem": Layer(3, 48, 2 * OUTPUT_STRIDE, OUTPUT_STRIDE),
        "fine": Layer(48, 48, 3),
        **_build_level(0, 48, 64),
        "down": Layer(48, 64, 3, 2),
        "joint1": Layer(48, 48, 3),
        "joint2": Layer(48, 48, 3),
        "head": Layer(48, unet.MAPS * OUTPUT_STRIDE**2, 1),
    },
)
TISSUE = Architecture(
    tissue_network.FORMAT,
    {
        "stem": Layer(3, 32, 2 * OUTPUT_STRIDE, OUTPUT_STRIDE),
        "fine": Layer(32, 64, 3),
        **_build_level(0, 64, 80),
        "joint1": Layer(64, 80, 1),
        "joint2": Layer(80, tissue_network.ACTIVATION_COUNT, 1),
        "head": Layer(tissue_network.ACTIVATION_COUNT, tissue_network.EMBEDDING_CHANNELS.stop, 1),
    },
    ("head", "joint2"),
)
OVERVIEW = Architecture(
    overview_network.FORMAT,
    {
        "stem": Layer(3, 32, 2 * OUTPUT_STRIDE, OUTPUT_STRIDE),
        "fine": Layer(32, 32, 3),
        **_build_level(0, 32, 32),
        **_build_level(1, 32, 48),
        **_build_level(2, 48, 64),
        "joint1": Layer(32, 32, 3),
        "joint2": Layer(32, 32, 1),
        "head": Layer(32, len(overview_network.MATERIALS) * overview_network.SPLIT**2, 1),
    },
)


def traverse_layers[Tensor](
    layers: Collection[str],
    image: Tensor,
    apply_layer: Callable[[str, Tensor], Tensor],
    add_skip: Callable[[str, Tensor, Tensor], Tensor],
) -> Tensor:
    """Traverse the U-Net that has `layers` in execution order, from `image` to the head's output.

    `apply_layer(name, input)` runs a layer. `add_skip(name, fine, coarse)` upsamples `coarse` by two, and
    adds it to `fine`.
    """

    def apply_level(fine: Tensor, suffix: str) -> Tensor:
        if f"down{suffix}" not in layers:
            return fine
        coarse = apply_layer(f"coarse1{suffix}", apply_layer(f"down{suffix}", fine))
        coarse = apply_level(coarse, suffix + "'")
        coarse = apply_layer(f"up{suffix}", apply_layer(f"coarse2{suffix}", coarse))
        return add_skip(f"join{suffix}", fine, coarse)

    joined = apply_level(apply_layer("fine", apply_layer("stem", image)), "")
    return apply_layer("head", apply_layer("joint2", apply_layer("joint1", joined)))


# For each layer, its kernel and bias with batch normalisation folded in.
Parameters = dict[str, tuple[np.ndarray, np.ndarray]]
INPUT_ZERO_POINT = 128
INPUT_SCALE = 1 / 64


class Network(nn.Module):
    """A network that is initialised randomly, with batch normalisation.

    If `weights` are given, it has their values and channel counts instead, and no batch normalisation.
    """

    def __init__(self, architecture: Architecture, weights: Parameters | None = None) -> None:
        super().__init__()
        layers = architecture.layers | {
            name: Layer(kernel.shape[1], len(kernel), kernel.shape[2], architecture.layers[name].stride)
            for name, (kernel, _) in (weights or {}).items()
        }
        self.architecture = architecture._replace(layers=layers)
        self.convolutions = {name: nn.Conv2d(*layer, layer.padding) for name, layer in layers.items()}
        self.norms = {
            name: nn.BatchNorm2d(layer.out_channels)
            for name, layer in layers.items()
            if weights is None and name != "head"
        }
        # Registers the layers' parameters with the module.
        self.layers = nn.ModuleList([*self.convolutions.values(), *self.norms.values()])
        for name, (kernel, bias) in (weights or {}).items():
            self.convolutions[name].load_state_dict(
                {"weight": torch.tensor(kernel), "bias": torch.tensor(bias)}
            )
        self.to(DEVICE, memory_format=torch.channels_last)

    def forward(self, rgb: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return the output of every layer and skip connection. `rgb` is (n, 3, height, width), 0 to 255."""
        outputs = {}

        def apply_layer(name: str, values: torch.Tensor) -> torch.Tensor:
            values = self.convolutions[name](values)
            if name in self.norms:
                values = self.norms[name](values)
            outputs[name] = values if name == "head" else functional.relu(values, inplace=True)
            return outputs[name]

        def add_skip(name: str, fine: torch.Tensor, coarse: torch.Tensor) -> torch.Tensor:
            outputs[name] = fine + functional.interpolate(coarse, scale_factor=2.0).to(fine.dtype)
            return outputs[name]

        image = ((rgb - INPUT_ZERO_POINT) * INPUT_SCALE).contiguous(memory_format=torch.channels_last)
        with use_mixed_precision() if self.training else torch.autocast(DEVICE.type, enabled=False):
            traverse_layers(self.architecture.layers, image, apply_layer, add_skip)
        return outputs

    def get_hidden_kernels(self) -> list[torch.Tensor]:
        return [layer.weight for name, layer in self.convolutions.items() if name != "head"]

    def export_weights(self) -> Parameters:
        """Switch to evaluation mode, and return the weights with batch normalisation folded in."""
        self.eval()
        folded = {
            name: nn.utils.fuse_conv_bn_eval(layer, self.norms[name]) if name in self.norms else layer
            for name, layer in self.convolutions.items()
        }
        return {
            name: (layer.weight.numpy(force=True), layer.bias.numpy(force=True))
            for name, layer in folded.items()
        }
