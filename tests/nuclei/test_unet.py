from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

import morphoslide
from morphoslide.core.errors import InputError
from morphoslide.nuclei import unet
from morphoslide.nuclei.objects import find_objects
from morphoslide.nuclei.scores import score_labels
from morphoslide.nuclei.segmenters import load_weights
from morphoslide.slides.sample import TissueSample
from morphoslide.synthetic.render import render_field, render_scene
from morphoslide.synthetic.scene import generate_uniform_regions, make_scene


@cache
def render_cached_field(kind, mpp=0.5, nuclei=True):
    return render_field(kind, size_um=200, mpp=mpp, nuclei=nuclei)


def segment_image(rgb, mpp=0.5, sample_rgb=None):
    sample_rgb = rgb if sample_rgb is None else sample_rgb
    sample = TissueSample([sample_rgb], [np.ones(sample_rgb.shape[:2], bool)], np.full(3, 243.0))
    return unet.prepare_unet(lambda: sample, mpp, load_weights("unet")).find_nuclei(rgb)


def test_weights_are_under_one_megabyte():
    assert len(load_weights("unet").content) < 1e6


@pytest.mark.parametrize("kind", ["tumour", "stroma", "necrosis"])
def test_unet_finds_synthetic_nuclei(kind):
    rgb, truth = render_cached_field(kind, 0.25)
    scores = score_labels(truth, morphoslide.segment(rgb, mpp=0.25))
    assert scores["f1"] > 0.9
    assert scores["aji"] > 0.75


def test_unet_separates_packed_lymphocytes():
    x, y = (4 + 5.5 * np.indices((17, 17))).reshape(2, -1)
    lymphocytes = pd.DataFrame({"x": x, "y": y}).assign(
        major=2.7, minor=2.5, angle=x * y, haematoxylin=1.9, phase=x, cell_type="lymphocyte"
    )
    rgb, truth = render_scene(
        replace(make_scene(generate_uniform_regions("stroma", 96)), nuclei=lymphocytes), 0.5
    )
    assert score_labels(truth, segment_image(rgb))["f1"] > 0.95


@pytest.mark.parametrize("kind", ["tumour", "stroma", "necrosis", "glass"])
def test_unet_finds_no_nuclei_in_acellular_tissue(kind):
    assert segment_image(render_cached_field(kind, nuclei=False)[0]).max() <= 1


@pytest.mark.parametrize("colour", [(0, 0, 0), (255, 255, 255), (60, 30, 110), (230, 120, 180)])
def test_unet_finds_no_nuclei_in_noisy_flat_colour(colour):
    noisy = np.random.default_rng(0).normal(colour, 4, (200, 200, 3))
    assert not segment_image(np.clip(noisy, 0, 255).astype(np.uint8)).any()


@pytest.mark.parametrize("mpp", [0.25, 0.35, 0.75, 1.0])
def test_nuclei_are_independent_of_mpp(mpp):
    rgb, truth = render_cached_field("tumour", mpp)
    labels = segment_image(rgb, mpp)
    assert len(find_objects(labels)) == pytest.approx(
        len(find_objects(segment_image(render_cached_field("tumour")[0]))), rel=0.05
    )
    assert score_labels(truth, labels)["f1"] > 0.9


@pytest.mark.parametrize("mpp", [0.25, 0.5])
def test_window_gives_same_labels_inside_halo(mpp):
    rgb, _ = render_cached_field("tumour", mpp)
    halo = round(unet.HALO_UM / mpp)
    window = np.s_[48:357, 80:391]
    inner = np.s_[halo:-halo, halo:-halo]
    assert (
        score_labels(segment_image(rgb, mpp)[window][inner], segment_image(rgb[window], mpp, rgb)[inner])[
            "aji"
        ]
        > 0.999
    )


def test_nuclei_are_connected_and_have_no_holes():
    noise = np.random.default_rng(0).normal(size=(2, 150, 150))
    nucleus, core = np.clip(140 + 200 * ndimage.gaussian_filter(noise, (0, 1, 3)), 0, 255).astype(np.uint8)
    labels = unet.label_maps(nucleus, core, 0.5, unet.THRESHOLDS[unet.FORMAT])
    ids = find_objects(labels).ids
    assert len(ids) > 20
    for label in ids:
        assert ndimage.label(labels == label)[1] == 1
        assert np.array_equal(ndimage.binary_fill_holes(labels == label), labels == label)


@pytest.mark.parametrize("slices", [np.s_[:1, :1], np.s_[:3, :50], np.s_[90:9:-1, ::2]])
def test_unet_accepts_tiny_and_non_contiguous_arrays(slices):
    rgb = render_cached_field("tumour")[0][slices]
    assert segment_image(rgb).shape == rgb.shape[:2]
    assert np.array_equal(segment_image(rgb), segment_image(rgb.copy()))


def test_open_unet_rejects_invalid_files(tmp_path):
    path = tmp_path / "custom.onnx"
    valid_content = load_weights("unet").content
    with pytest.raises(InputError, match="does not exist"):
        unet.open_unet(load_weights("unet", path))
    foreign_content = valid_content.replace(unet.FORMAT.encode(), unet.FORMAT.upper().encode())
    for data, message in (
        (b"", "damaged"),
        (b"text", "damaged"),
        (valid_content[:5000], "damaged"),
        (foreign_content, "another kind"),
    ):
        path.write_bytes(data)
        with pytest.raises(InputError, match=message):
            unet.open_unet(load_weights("unet", path))
