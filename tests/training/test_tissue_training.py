"""Tests of augmentation, distillation and the tissue and overview recipes. They need the `training` extra."""

import numpy as np
import pytest

from morphoslide.core.grid import Box
from morphoslide.core.networks import Weights
from morphoslide.extraction.tissue_network import TissueNetwork
from morphoslide.slides import overview_network
from morphoslide.slides.detection import detect_tissue
from morphoslide.slides.reader import open_array
from morphoslide.synthetic.render import render_field
from morphoslide.training.fields import NUCLEUS, add_type_targets, build_instance_field
from morphoslide.training.overviews import generate_synthetic_overview

torch = pytest.importorskip("torch")
pytest.importorskip("onnx")

from morphoslide.training import recipes  # noqa: E402
from morphoslide.training.crops import CropSampler, WeightedDataset  # noqa: E402
from morphoslide.training.distillation import find_invariant_directions, relabel_with_teacher  # noqa: E402
from morphoslide.training.losses import DISTILLED_FEATURE_COUNT, build_nuclei_views  # noqa: E402


def make_field(label):
    return build_instance_field(*render_field(label, size_um=100), 0.5)


def test_augmented_targets_stay_aligned_and_are_reproducible():
    def sample_views():
        recipes.set_seed(0)
        return build_nuclei_views(
            CropSampler([WeightedDataset([make_field("tumour")], 1)]).sample_batch(16, 96)
        )

    first, _, maps = sample_views()
    repeated = sample_views()
    assert torch.equal(first, repeated[0])
    pairs = [
        torch.stack([rgb[0].ravel(), targets[NUCLEUS].ravel()])
        for rgb, targets in zip(first, maps, strict=True)
    ]
    assert np.nanmedian([pair.corrcoef()[0, 1] for pair in pairs]) < -0.8


def test_exported_tissue_network_predicts_types_learnt_from_points(tmp_path):
    recipes.set_seed(0)
    points = np.mgrid[10:200:20, 10:200:20].reshape(2, -1).T
    fields = [
        add_type_targets(make_field(label), points / 2, np.full(len(points), type_index))
        for type_index, label in ((1, "tumour"), (2, "stroma"))
    ]
    features = [np.full((10, 10, DISTILLED_FEATURE_COUNT), 128, np.uint8)] * 2 * len(recipes.TISSUE_MIXTURE)
    recipes.train_tissue(
        dict.fromkeys(recipes.TISSUE_MIXTURE, fields), features, tmp_path / "a.onnx", 70, batch_size=4
    )
    network = TissueNetwork(Weights.from_path(tmp_path / "a.onnx"))
    box = Box(0, 0, 200, 200)
    for type_index, label in ((1, "tumour"), (2, "stroma")):
        output = network.run_inference(render_field(label, size_um=100, seed=1)[0], box, box, 40)
        assert output.sample_embeddings(points)[:, :3].mean(axis=0).argmax() == type_index


def test_exported_overview_network_separates_tissue_from_glass(tmp_path, monkeypatch):
    fields = [generate_synthetic_overview(recipes.set_seed(0))]
    monkeypatch.setattr(recipes, "CALIBRATION_CROP_COUNT", 8)
    datasets = dict.fromkeys(("skin", "slides", "synthetic", "fields", "thumbnails"), fields)
    recipes.train_overview(datasets, tmp_path / "a.onnx", 120, batch_size=2)
    monkeypatch.setattr(overview_network, "OVERVIEW_NETWORK", tmp_path / "a.onnx")
    rgb = np.hstack([render_field(label, size_um=600, mpp=2)[0] for label in ("tumour", "glass")])
    tissue = detect_tissue(open_array(rgb, 2)).tissue
    assert tissue[:, :55].mean() > 0.8 > 0.2 > tissue[:, 65:].mean()


def test_teacher_views_and_windows_are_realigned():
    source = build_instance_field(*render_field("tumour", size_um=160), 0.5)
    relabelled = relabel_with_teacher(lambda rgb: (120 - rgb[:, :1]).expand(-1, 5, -1, -1), source)
    assert np.array_equal(relabelled.maps[..., NUCLEUS] > 200, source.rgb[..., 0] < 119)


def test_invariant_directions_suppress_noisy_dimensions():
    basis = find_invariant_directions(
        np.eye(2 * DISTILLED_FEATURE_COUNT), np.diag(np.repeat([0.01, 1], DISTILLED_FEATURE_COUNT))
    )
    assert (
        np.abs(basis[DISTILLED_FEATURE_COUNT:]).mean() < 0.1 * np.abs(basis[:DISTILLED_FEATURE_COUNT]).mean()
    )
