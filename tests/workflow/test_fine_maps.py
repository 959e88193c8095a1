"""The default method, with the model of the small synthetic study."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import morphoslide
from morphoslide.annotations.labels import SlideLabels
from morphoslide.extraction import block_processor, fine_cache
from morphoslide.extraction.caches import FINE_EXTRACTOR, open_cache
from morphoslide.synthetic.render import render_field, render_scene
from morphoslide.synthetic.scene import (
    CLASS_CODES,
    REGION_MPP,
    generate_curved_regions,
    generate_uniform_regions,
    make_scene,
)
from morphoslide.tissue.dataset import AnnotatedSlide


@pytest.fixture(scope="module")
def model(finished_study):
    return morphoslide.Model.load(finished_study / "results/model.h5")


@pytest.fixture(scope="module")
def core():
    regions = generate_curved_regions(650, necrosis=0.2, tumour=0.5, seed=5)
    regions[np.hypot(*np.indices(regions.shape) - len(regions) / 2) * REGION_MPP > 300] = CLASS_CODES["glass"]
    return regions, render_scene(make_scene(regions, seed=5), 0.5)[0]


def compute_fraction_errors(result, regions):
    true_fractions = {
        name: (regions == code).sum() / (regions > 0).sum() for name, code in CLASS_CODES.items() if code
    }
    return [abs(result.indices[f"fraction_{name}"] - fraction) for name, fraction in true_fractions.items()]


def test_small_foci_get_their_area_fraction(model):
    regions = generate_uniform_regions("tumour", 740)
    y, x = np.indices(regions.shape) * REGION_MPP % 370
    regions[np.hypot(x - 185, y - 185) < 75] = CLASS_CODES["necrosis"]
    result = morphoslide.analyse(render_scene(make_scene(regions, seed=1), 0.5)[0], model, mpp=0.5)
    assert max(compute_fraction_errors(result, regions)) < 0.03
    assert result.indices["fraction_unfamiliar"] < 0.02


def test_core_fractions_are_rotation_invariant(model, core):
    regions, rgb = core
    upright, rotated = (morphoslide.analyse(image, model, mpp=0.5) for image in (rgb, np.rot90(rgb)))
    assert max(compute_fraction_errors(upright, regions)) < 0.03
    assert rotated.indices["fraction_tumour"] == pytest.approx(upright.indices["fraction_tumour"], abs=0.01)


@pytest.mark.parametrize("block_px", [320, 250])
def test_map_is_independent_of_block_and_band_size(model, core, block_px, monkeypatch):
    def compute_map(side_px):
        metadata = replace(model.metadata, block_px=side_px)
        return morphoslide.analyse(core[1], replace(model, metadata=metadata), mpp=0.5).map

    untiled_map = compute_map(4000)
    monkeypatch.setattr(fine_cache, "BAND_ROWS", 5)
    monkeypatch.setattr(block_processor, "_BLOCKS_PER_WRITE", 2)
    tiled_map = compute_map(block_px)
    np.testing.assert_allclose(tiled_map.tissue_mm2, untiled_map.tissue_mm2, atol=1e-6)
    np.testing.assert_allclose(tiled_map.probabilities, untiled_map.probabilities, atol=0.01)


def test_example_image_features_are_independent_of_previous_image(model, tmp_path):
    for name in ("tumour", "stroma"):
        Image.fromarray(render_field(name, size_um=100, mpp=0.5)[0]).save(tmp_path / f"{name}.png")
    vectors = []
    for names in (["stroma"], ["tumour", "stroma"]):
        images = [(tmp_path / f"{name}.png", 0.5) for name in names]
        block_processor.segment_examples(tmp_path / "cache.h5", images, model.metadata.segmentation, 1000)
        with open_cache(tmp_path / "cache.h5", FINE_EXTRACTOR) as cache:
            rows = np.flatnonzero(cache.squares["image"] == len(names) - 1)
            vectors.append(next(cache.read_batches(rows)).appearance)
    np.testing.assert_allclose(*vectors, atol=1e-4)


def test_subsample_patches_keeps_every_class_and_its_area():
    row, column = np.indices((300, 300)).reshape(2, -1)
    squares = pd.DataFrame({"row": row, "column": column, "tissue_mm2": 4e-4})
    areas = squares[["row", "column"]].assign(
        label=np.where(row + column < 3, "rare", "common"), area_mm2=3e-4, is_model_output=False
    )
    subsampled = AnnotatedSlide(
        "a", None, "", "", SlideLabels(areas, None, [], [], None), squares, None
    ).subsample_patches(100)
    by_class = subsampled.labels.areas.groupby("label")["area_mm2"]
    assert (len(subsampled.squares), by_class.size().to_dict()) == (100, {"common": 94, "rare": 6})
    assert by_class.sum().to_dict() == pytest.approx(areas.groupby("label")["area_mm2"].sum().to_dict())


def test_saved_model_contains_both_networks(model, tmp_path):
    segmentation = model.metadata.segmentation
    network = replace(
        segmentation.network, content=segmentation.network.content + b"\x32\x01x"
    )  # a doc_string
    metadata = replace(model.metadata, segmentation=replace(segmentation, network=network))
    replace(model, metadata=metadata).save(tmp_path / "a.h5")
    stored = morphoslide.Model.load(tmp_path / "a.h5").metadata.segmentation
    assert (stored.weights, stored.network) == (segmentation.weights, network)
