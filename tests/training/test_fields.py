import numpy as np
import pytest
from scipy import ndimage

from morphoslide.cli import main
from morphoslide.synthetic.render import render_field
from morphoslide.training.fields import (
    DISTRACTOR_TARGET,
    LOSS_WEIGHT,
    NUCLEUS,
    SEGMENTATION,
    build_copy_paste_field,
    build_instance_field,
    build_point_supervised_field,
    compute_optical_density,
)
from morphoslide.training.pseudo_labels import _filter_by_colour


def test_touching_nuclei_have_separate_cores():
    labels = np.zeros((40, 60), np.int32)
    labels[9:30, 10:30] = 1
    labels[9:30, 30:50] = 2
    nucleus, core = (
        build_instance_field(np.zeros((40, 60, 3), np.uint8), labels, 0.25)
        .maps[..., SEGMENTATION]
        .transpose(2, 0, 1)
    )
    assert nucleus == pytest.approx(255 * (labels > 0).reshape(20, 2, 30, 2).mean(axis=(1, 3)), abs=1)
    assert (ndimage.label(nucleus > 127)[1], ndimage.label(core > 127)[1]) == (1, 2)


def test_copy_paste_adds_labelled_nuclei_and_preserves_originals():
    rgb, labels = render_field("stroma", size_um=100)
    field = build_copy_paste_field(rgb, labels, 0.5, np.random.default_rng(0))
    original_mask = labels > 0
    augmented_mask = field.maps[..., NUCLEUS] > 127
    assert np.array_equal(field.rgb[original_mask], rgb[original_mask])
    assert augmented_mask[original_mask].all()
    assert augmented_mask.sum() > 2 * original_mask.sum()
    assert field.rgb[augmented_mask & ~original_mask].mean() == pytest.approx(
        rgb[original_mask].mean(), rel=0.15
    )


def test_pseudo_labels_are_filtered_by_points_and_by_colour():
    rgb = np.full((40, 200, 3), (230, 190, 215), np.uint8)
    predicted_labels = np.zeros((40, 200), np.int32)
    for label in (1, 2, 3):
        predicted_labels[14:26, 40 * label - 26 : 40 * label - 14] = label
    maps = build_point_supervised_field(rgb, predicted_labels, np.array([[10.0, 10], [70, 10]])).maps
    assert maps[20, [20, 60, 140, 147, 180]][:, [NUCLEUS, LOSS_WEIGHT]].tolist() == [
        [255, 255],
        [255, 0],
        [255, 255],
        [0, 0],
        [0, 255],
    ]
    rgb[predicted_labels > 0] = (70, 40, 120)
    rgb[predicted_labels == 3] = (165, 50, 75)
    field = _filter_by_colour(rgb, compute_optical_density(rgb), predicted_labels, 1.15, 0.3)
    assert (field.maps[20, 20, NUCLEUS], tuple(field.maps[20, 100])) == (255, DISTRACTOR_TARGET)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either"),
        (["a.tsv", "--network", "tissue"], "cannot be fine-tuned"),
        (["a.tsv", "--steps", "0"], "at least 1"),
        (["--public-data", "d", "--split", "a"], "do not go"),
    ],
)
def test_train_network_rejects_conflicting_arguments(tmp_path, capsys, arguments, message):
    assert main(["train-network", *arguments, "--output", str(tmp_path / "n.onnx")]) == 1
    assert message in capsys.readouterr().err
