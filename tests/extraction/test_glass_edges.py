"""Glass does not change how the tissue beside it is described."""

from pathlib import Path

import numpy as np
import pytest
import shapely

from morphoslide.analysis import extract_features
from morphoslide.annotations.placement import Mask
from morphoslide.extraction.caches import FINE_EXTRACTOR, open_cache
from morphoslide.extraction.tissue_network import ACTIVATION_COUNT
from morphoslide.nuclei.segmenters import SegmentationSettings, load_weights
from morphoslide.papers.patch_features import PATCH_FEATURES
from morphoslide.slides.detection import detect_tissue
from morphoslide.slides.reader import open_array
from morphoslide.synthetic.render import render_field

GLASS = 243
EDGE_PX = 440
STROMA = np.pad(
    render_field("stroma", size_um=200, mpp=0.5, seed=0)[0], ((0, 400), (0, 400), (0, 0)), "symmetric"
)
CUT_STROMA = np.where(np.arange(800)[:, None] < EDGE_PX, STROMA, GLASS).astype(np.uint8)


def describe_squares(cache_path, rgb, segmenter="unet", mask=None):
    slide = open_array(rgb, 0.5)
    segmentation = SegmentationSettings(segmenter, load_weights(segmenter), 0.5)
    extract_features(cache_path, slide, detect_tissue(slide, mask=mask), segmentation, 1000)
    with open_cache(cache_path, FINE_EXTRACTOR if segmenter else None) as cache:
        (fields,) = cache.read_batches(np.arange(len(cache.squares)))
        return cache.squares["x"].to_numpy(), fields.appearance


def test_patches_beside_glass_are_described_like_the_same_tissue_inside_a_section(tmp_path):
    uncut_x, uncut = describe_squares(tmp_path / "whole.h5", STROMA)
    cut_x, cut = describe_squares(tmp_path / "cut.h5", CUT_STROMA)
    assert cut_x.max() == EDGE_PX - 40
    activations = uncut[:, 0, :ACTIVATION_COUNT]
    edge_mean = cut[cut_x == cut_x.max(), 0, :ACTIVATION_COUNT].mean(axis=0)
    shift = np.linalg.norm(edge_mean - activations.mean(axis=0))
    column_shifts = [
        np.linalg.norm(activations[uncut_x == x].mean(axis=0) - activations.mean(axis=0))
        for x in np.unique(uncut_x)
    ]
    assert shift < max(column_shifts)


def test_mask_that_cuts_through_tissue_makes_no_glass_edge(tmp_path):
    mask = Mask(Path("mask.geojson"), shapely.box(0, 0, EDGE_PX, 800))
    uncut_x, uncut = describe_squares(tmp_path / "whole.h5", STROMA)
    _, masked = describe_squares(tmp_path / "masked.h5", STROMA, mask=mask)
    np.testing.assert_allclose(
        masked[:, 0, :ACTIVATION_COUNT], uncut[uncut_x < EDGE_PX, 0, :ACTIVATION_COUNT], atol=0.04
    )


def test_patch_features_exclude_glass_in_partly_filled_patch(tmp_path):
    x, features = describe_squares(tmp_path / "cut.h5", CUT_STROMA, segmenter="")
    assert x.max() == 400
    green_mean = features[x == 400, PATCH_FEATURES.index("green_mean")].mean()
    assert green_mean == pytest.approx(STROMA[:, 400:EDGE_PX, 1].mean(), abs=1)
