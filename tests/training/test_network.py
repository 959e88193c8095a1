"""Tests of the nuclei network's export and fine-tuning. They need the `training` extra."""

import numpy as np
import pytest
from PIL import Image
from skimage.segmentation import expand_labels

import morphoslide
from morphoslide.cli import main
from morphoslide.core.bundled import OVERVIEW_NETWORK
from morphoslide.core.networks import OUTPUT_STRIDE
from morphoslide.nuclei import unet
from morphoslide.nuclei.scores import score_labels
from morphoslide.nuclei.segmenters import FORMAT_1_UNET, TISSUE_NETWORK, load_weights
from morphoslide.synthetic.render import render_field

torch = pytest.importorskip("torch")
onnx = pytest.importorskip("onnx")

from morphoslide.training.network import NUCLEI, Network  # noqa: E402
from morphoslide.training.onnx_file import read_weights  # noqa: E402


@pytest.mark.parametrize("file", [None, FORMAT_1_UNET])
def test_dequantised_weights_reproduce_onnx_output(file):
    weights = load_weights("unet", file)
    rgb, _ = render_field("tumour", size_um=100)
    with torch.no_grad():
        packed_logits = Network(NUCLEI, read_weights(weights)).eval()(
            torch.from_numpy(rgb).permute(2, 0, 1)[None].float()
        )["head"]
    probabilities = torch.nn.functional.pixel_shuffle(packed_logits, OUTPUT_STRIDE)[0].sigmoid().numpy()
    quantised_logits = np.stack(unet.predict_maps(unet.open_unet(weights), rgb, 0.5))
    assert np.abs(unet.PROBABILITIES[quantised_logits] - probabilities).mean() < 0.01


@pytest.mark.parametrize("file", [None, TISSUE_NETWORK, OVERVIEW_NETWORK])
def test_quantised_weights_cannot_overflow_16_bits(file):
    tensors = onnx.load_from_string(load_weights("unet", file).content).graph.initializer
    kernels = [onnx.numpy_helper.to_array(tensor) for tensor in tensors if tensor.name.endswith(".kernel")]
    assert 2 * 255 * max(int(np.abs(kernel).max()) for kernel in kernels) < 2**15


def test_fine_tuning_learns_new_outlines_and_is_deterministic(tmp_path):
    def render_dilated_field(seed):
        """Render a field whose labels are dilated by 1 um."""
        rgb, labels = render_field("tumour", size_um=100, seed=seed)
        return rgb, expand_labels(labels, 2)

    rgb, labels = render_dilated_field(1)
    Image.fromarray(rgb).save(tmp_path / "a.png")
    np.save(tmp_path / "a.npy", labels)
    (tmp_path / "index.csv").write_text("image,labels,mpp\na.png,a.npy,0.5")
    for name, steps in (("tuned", 80), ("one", 2), ("other", 2)):
        command = ["train-network", tmp_path / "index.csv", "--steps", steps, "--output", tmp_path / name]
        assert main(list(map(str, command))) == 0
    assert (tmp_path / "one").read_bytes() == (tmp_path / "other").read_bytes()
    rgb, labels = render_dilated_field(2)
    before, after = (
        score_labels(labels, morphoslide.segment(rgb, mpp=0.5, segmenter_file=file))["aji"]
        for file in (None, tmp_path / "tuned")
    )
    assert after > before + 0.1
