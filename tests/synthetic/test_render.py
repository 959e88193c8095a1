import numpy as np
import openslide
import pytest
from skimage.measure import regionprops_table

from morphoslide.synthetic.aperio import write_aperio
from morphoslide.synthetic.render import render_field, render_scene
from morphoslide.synthetic.scene import (
    CLASSES,
    compute_class_fractions,
    generate_curved_regions,
    generate_uniform_regions,
    make_scene,
)


@pytest.mark.parametrize("label", CLASSES)
@pytest.mark.parametrize("mpp", [0.25, 0.46])
def test_labels_match_scene_centroids_and_areas(label, mpp):
    scene = make_scene(generate_uniform_regions(label, 184), seed=1)
    rgb, labels = render_scene(scene, mpp)
    properties_table = regionprops_table(labels, properties=("label", "centroid", "area"))
    nuclei = scene.nuclei.iloc[properties_table["label"] - 1]
    is_interior = (nuclei[["x", "y"]].sub(92).abs().max(axis=1) < 82).to_numpy()
    assert is_interior.sum() > 10
    np.testing.assert_allclose(
        ((properties_table["centroid-1"] + 0.5) * mpp)[is_interior], nuclei.x[is_interior], atol=0.25
    )
    np.testing.assert_allclose(
        ((properties_table["centroid-0"] + 0.5) * mpp)[is_interior], nuclei.y[is_interior], atol=0.25
    )
    pixels, ellipse = (
        properties_table["area"][is_interior],
        (np.pi * nuclei.major * nuclei.minor / mpp**2)[is_interior],
    )
    # Counting pixels errs along the outline only, and without bias.
    assert (np.abs(pixels - ellipse) < np.sqrt(ellipse)).all()
    assert pixels.sum() == pytest.approx(ellipse.sum(), rel=0.01)
    assert rgb[labels > 0, 0].mean() < rgb[labels == 0, 0].mean() - 60


def test_rendering_is_consistent_across_scales():
    coarse, fine = (render_field("tumour", size_um=100, mpp=mpp)[0].astype(float) for mpp in (0.5, 0.25))
    assert np.abs(fine.reshape(200, 2, 200, 2, 3).mean(axis=(1, 3)) - coarse).mean() < 3


def test_seed_determines_image():
    first, repeated, other = (render_field("stroma", size_um=60, seed=seed)[0] for seed in (1, 1, 2))
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)


def test_fields_without_nuclei_have_empty_labels():
    rgb, labels = render_field("necrosis", size_um=100, nuclei=False)
    assert not labels.any() and rgb[..., 1].mean() < 180
    rgb, labels = render_field("glass", size_um=100)
    assert not labels.any() and rgb.min() > 230


def test_regions_have_requested_fractions():
    fractions = compute_class_fractions(generate_curved_regions(800, necrosis=0.2, tumour=0.5, seed=3))
    assert fractions == pytest.approx({"necrosis": 0.2, "tumour": 0.5, "stroma": 0.3}, abs=1e-4)


def test_openslide_reads_back_a_lossless_slide_exactly(tmp_path):
    rgb = render_field("tumour", size_um=260)[0][:501]
    with openslide.OpenSlide(write_aperio(tmp_path / "a.svs", rgb, 0.5, lossless=True)) as slide:
        assert float(slide.properties["openslide.mpp-x"]) == 0.5
        assert slide.level_dimensions == ((520, 501), (130, 125))
        assert np.array_equal(np.array(slide.read_region((0, 0), 0, (520, 501)))[..., :3], rgb)
