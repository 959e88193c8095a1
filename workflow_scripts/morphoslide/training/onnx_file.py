"""Export a network to ONNX with 8-bit post-training quantisation, and read its weights back."""

from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from morphoslide.core.atomic import write_atomically
from morphoslide.core.networks import LOGIT_SCALE, LOGIT_ZERO_POINT, OUTPUT_STRIDE, Weights
from morphoslide.nuclei.unet import open_unet
from morphoslide.training.network import (
    INPUT_SCALE,
    INPUT_ZERO_POINT,
    NUCLEI,
    Architecture,
    Layer,
    Network,
    Parameters,
    traverse_layers,
)

# Without VNNI, x86 adds pairs of uint8 x int8 products in 16 bits: 2 * 255 * 63 is safely below 32,768.
MAX_QUANTISED_WEIGHT = 63
# The fraction of each layer's calibration activations that lie above its quantisation range.
CLIPPED_FRACTION = 1e-5


def write_network(path: Path, network: Network, calibration_images: torch.Tensor) -> None:
    """Quantise `network` and write it to `path`. `calibration_images` set each activation's range."""
    weights = network.export_weights()
    with torch.no_grad():
        activations = network(calibration_images)
    scales = {
        name: np.quantile(values.numpy(force=True), 1 - CLIPPED_FRACTION) / 255
        for name, values in activations.items()
    }
    scales |= {"image": INPUT_SCALE, "head": LOGIT_SCALE}
    zero_points = dict.fromkeys(scales, 0) | {"image": INPUT_ZERO_POINT, "head": LOGIT_ZERO_POINT}
    constants = {"kernel.zero": np.array(0, np.int8)}
    for name in scales:
        constants[f"{name}.step"] = np.array(scales[name], np.float32)
        constants[f"{name}.zero"] = np.array(zero_points[name], np.uint8)
    for name, input_name in _map_layer_inputs(network.architecture).items():
        kernel, bias = weights[name]
        kernel_scales = np.maximum(np.abs(kernel).max(axis=(1, 2, 3)), 1e-4) / MAX_QUANTISED_WEIGHT
        constants[f"{name}.kernel"] = np.rint(kernel / kernel_scales[:, None, None, None]).astype(np.int8)
        constants[f"{name}.kernel.step"] = kernel_scales
        constants[f"{name}.bias"] = np.rint(bias / kernel_scales / scales[input_name]).astype(np.int32)
    with write_atomically(path) as temporary:
        temporary.write_bytes(build_onnx_model(constants, network.architecture).SerializeToString())


def read_weights(file: Weights) -> Parameters:
    """Dequantise the weights of the nuclei network in `file`, which `write_network` wrote."""
    open_unet(file)  # raises InputError for any other file
    tensors = onnx.load_from_string(file.content).graph.initializer
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in tensors}
    weights = {}
    for name, input_name in _map_layer_inputs(NUCLEI).items():
        kernel_scales = constants[f"{name}.kernel.step"]
        bias = constants[f"{name}.bias"] * kernel_scales * constants[f"{input_name}.step"]
        kernel = constants[f"{name}.kernel"] * kernel_scales[:, None, None, None]
        weights[name] = kernel, bias.astype(np.float32)
    return weights


def _map_layer_inputs(architecture: Architecture) -> dict[str, str]:
    """Map each layer to its input tensor, on whose scale the quantisation of its bias depends."""
    input_names = {}

    def record_input(name: str, input_name: str) -> str:
        input_names[name] = input_name
        return name

    traverse_layers(architecture.layers, "image", record_input, lambda name, fine, coarse: name)
    return input_names


_SHAPES = {
    "rgb.grouped": [1, 0, -1, 3 * OUTPUT_STRIDE],
    "rgb.margins": [0, 0, NUCLEI.layers["stem"].padding, 0] * 2,
    "stem.grouped": [0, 0, -1, 3 * OUTPUT_STRIDE],
}


def build_onnx_model(constants: dict[str, np.ndarray], architecture: Architecture) -> onnx.ModelProto:
    """Build the quantised ONNX model of `architecture`.

    `constants` has each tensor's scale (NAME.step) and zero point (NAME.zero), and each layer's NAME.kernel,
    NAME.kernel.step and NAME.bias.
    """
    builder = _GraphBuilder(architecture.layers)
    traverse_layers(architecture.layers, "image", builder.add_convolution, builder.add_skip)
    outputs = {
        builder.transpose_to_nhwc(name, f"{name}.packs"): architecture.layers[name]
        for name in architecture.output_names
    }
    constants = constants | {name: np.array(shape, np.int64) for name, shape in _SHAPES.items()}
    uint8 = onnx.TensorProto.UINT8
    graph = helper.make_graph(
        builder.nodes,
        architecture.format,
        [helper.make_tensor_value_info("rgb", uint8, [1, "height", "width", 3])],
        [
            helper.make_tensor_value_info(name, uint8, [1, "rows", "columns", layer.out_channels])
            for name, layer in outputs.items()
        ],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


class _GraphBuilder:
    """Collects ONNX nodes. ONNX needs NCHW, but ONNX Runtime computes in NHWC and cancels the transposes."""

    def __init__(self, layers: dict[str, Layer]) -> None:
        self.layers = layers
        self.nodes: list[onnx.NodeProto] = []

    def add_node(self, operator: str, inputs: list[str], output: str = "", **attributes: object) -> str:
        output = output or f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], output, **attributes))
        return output

    def transpose_to_nchw(self, input_name: str, output: str = "") -> str:
        return self.add_node("Transpose", [input_name], output, perm=[0, 3, 1, 2])

    def transpose_to_nhwc(self, input_name: str, output: str = "") -> str:
        return self.add_node("Transpose", [input_name], output, perm=[0, 2, 3, 1])

    def add_convolution(self, name: str, input_name: str) -> str:
        """Add the layer `name`. A zero point of 0 clips negative outputs, which implements the ReLU."""
        layer = self.layers[name]
        kernel = f"{name}.kernel"
        strides = [layer.stride] * 2
        pads = [layer.padding] * 4
        if name == "stem":
            # The fast integer routines need more than 3 channels, so each OUTPUT_STRIDE adjacent
            # pixels of a row are reshaped into one.
            padded = self.add_node("Pad", ["rgb", "rgb.margins", "image.zero"])
            self.transpose_to_nchw(self.add_node("Reshape", [padded, "rgb.grouped"]), input_name)
            kernel = self.transpose_to_nchw(
                self.add_node("Reshape", [self.transpose_to_nhwc(kernel), "stem.grouped"])
            )
            strides = [OUTPUT_STRIDE, 1]
            pads = [layer.padding, 0] * 2
        inputs = [
            input_name,
            *_list_quantisation_inputs(input_name),
            kernel,
            f"{name}.kernel.step",
            "kernel.zero",
            *_list_quantisation_inputs(name),
        ]
        return self.add_node("QLinearConv", [*inputs, f"{name}.bias"], name, strides=strides, pads=pads)

    def add_skip(self, name: str, fine: str, coarse: str) -> str:
        """Add upsampled `coarse` to `fine`. Concat and Reshape are several times faster than Resize."""
        skip = self.transpose_to_nhwc(fine)
        upsampled = self.transpose_to_nhwc(coarse)
        for axis in (3, 2):
            upsampled = self.add_node("Concat", [upsampled, upsampled], axis=axis)
        upsampled = self.add_node("Reshape", [upsampled, self.add_node("Shape", [skip])])
        terms = [
            self.add_node("DequantizeLinear", [values, *_list_quantisation_inputs(input_name)])
            for values, input_name in ((skip, fine), (upsampled, coarse))
        ]
        total = self.add_node(
            "QuantizeLinear", [self.add_node("Add", terms), *_list_quantisation_inputs(name)]
        )
        return self.transpose_to_nchw(total, name)


def _list_quantisation_inputs(name: str) -> list[str]:
    return [f"{name}.step", f"{name}.zero"]
