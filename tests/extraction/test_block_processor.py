import numpy as np
import pytest
from openslide import OpenSlide
from scipy.spatial import cKDTree

import morphoslide
from morphoslide import analysis
from morphoslide.core import hdf5
from morphoslide.core.errors import SlideError
from morphoslide.extraction import block_processor
from morphoslide.nuclei.columns import FEATURES
from morphoslide.nuclei.segmenters import SEGMENTERS, SegmentationSettings, load_weights
from morphoslide.slides.reader import open_slide
from morphoslide.slides.tissue_map import Material, TissueMap
from morphoslide.synthetic.aperio import write_aperio
from morphoslide.synthetic.render import render_field, render_scene
from morphoslide.synthetic.scene import generate_curved_regions, make_scene
from slide_files import corrupt_tile


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    """Scanned at a scale that is no whole multiple of the analysis's, so that it is resampled."""
    path = tmp_path_factory.mktemp("blocks") / "slide.svs"
    regions = generate_curved_regions(700, necrosis=0.1, tumour=0.7, seed=3)
    write_aperio(path, render_scene(make_scene(regions, seed=3), 0.44)[0], 0.44)
    return path


def segment_slide(path, segmenter, block_px, threads, mpp=0.5, **options):
    slide = open_slide(path, None)
    cache = path.with_name(f"{path.stem}-{segmenter}-{block_px}-{threads}.h5")
    tissue_map = analysis.find_tissue(slide)
    tissue_map.save(path.with_name("tissue.h5"))
    segmentation = SegmentationSettings(segmenter, load_weights(segmenter), mpp)
    analysis.extract_features(cache, slide, tissue_map, segmentation, block_px, threads=threads, **options)
    return cache


@pytest.mark.parametrize("segmenter", SEGMENTERS)
def test_nuclei_do_not_depend_on_block_size_or_thread_count(slide, segmenter):
    reference = morphoslide.read_nuclei(segment_slide(slide, segmenter, 2000, 1))
    serial_cache, parallel_cache = (segment_slide(slide, segmenter, 333, threads) for threads in (1, 4))
    assert serial_cache.read_bytes() == parallel_cache.read_bytes()
    tiled = morphoslide.read_nuclei(serial_cache)
    assert len(reference) > 500
    assert len(tiled) == pytest.approx(len(reference), rel=0.005)
    tree = cKDTree(tiled[["x", "y"]])
    assert not tree.query_pairs(1)
    matches = tiled.iloc[tree.query(reference[["x", "y"]])[1]]
    assert (
        np.isclose(matches[list(FEATURES)], reference[list(FEATURES)], rtol=0.01).all(axis=1).mean() >= 0.99
    )


@pytest.fixture
def field(tmp_path):
    """6 x 6 tiles of 240 pixels, and their true nuclei."""
    rgb, labels = render_field("tumour", size_um=720, mpp=0.5, seed=1)
    write_aperio(tmp_path / "field.svs", rgb, 0.5)
    return tmp_path / "field.svs", labels


def test_corrupt_tile_excludes_its_block_and_many_exclude_the_slide(field):
    path, _ = field
    reference = morphoslide.read_nuclei(segment_slide(path, "otgr", 240, 1))
    corrupt_tile(path, 7)
    cache = segment_slide(path, "otgr", 240, 1)
    with hdf5.open_file(cache) as file:
        unreadable_mm2 = hdf5.read_value(file, "unreadable_mm2")
    unreadable_mm2 += (
        np.count_nonzero(TissueMap.load(path.with_name("tissue.h5")).materials == Material.UNREADABLE) * 1e-4
    )
    assert unreadable_mm2 == pytest.approx(0.12**2)
    is_readable = ~(reference.x.between(240, 480) & reference.y.between(240, 480))
    assert len(morphoslide.read_nuclei(cache)) == pytest.approx(is_readable.sum(), rel=0.01)
    for index in range(8, 18):
        corrupt_tile(path, index)
    with pytest.raises(SlideError, match="cannot be decoded"):
        segment_slide(path, "otgr", 240, 1)


def test_imported_nuclei_match_measure(field):
    path, labels = field
    np.save(path.with_suffix(".npy"), labels)
    actual = morphoslide.read_nuclei(
        segment_slide(path, "imported", 333, 2, imported=path.with_suffix(".npy"))
    )
    pixels = np.asarray(OpenSlide(path).read_region((0, 0), 0, labels.shape))
    expected = morphoslide.measure(pixels, labels, mpp=0.5)
    assert actual.sort_values(["x", "y"]).to_numpy() == pytest.approx(
        expected.sort_values(["x", "y"]).to_numpy(), rel=1e-4
    )


def test_voronoi_sizes_do_not_depend_on_band_size(field, monkeypatch):
    expected = morphoslide.read_nuclei(segment_slide(field[0], "otgr", 100, 1))
    monkeypatch.setattr(block_processor, "_NUCLEI_PER_BAND", 300)
    assert morphoslide.read_nuclei(segment_slide(field[0], "otgr", 100, 2)).equals(expected)
    assert len(expected) > 3 * 300


def test_tissue_without_nuclei_gives_an_empty_cache(tmp_path):
    write_aperio(tmp_path / "s.svs", render_field("stroma", size_um=300, mpp=0.5, nuclei=False)[0], 0.5)
    cache = segment_slide(tmp_path / "s.svs", "unet", 200, 1)
    assert len(morphoslide.read_nuclei(cache)) == len(morphoslide.read_outlines(cache)) == 0


def test_texture_does_not_depend_on_scan_resolution(tmp_path):
    """At mpp 0.4, these scans' native scales lie on either side of 2.5 pixels to a micron."""
    scene = make_scene(generate_curved_regions(300, necrosis=0.3, tumour=0.4, seed=1), seed=1)
    appearances = []
    for mpp in (0.2456, 0.25):
        path = write_aperio(tmp_path / f"{mpp}.svs", render_scene(scene, mpp)[0], mpp, lossless=True)
        appearances.append(hdf5.load_value(segment_slide(path, "otgr", 1000, 1, mpp=0.4), None, "appearance"))
    assert np.abs(appearances[0] - appearances[1])[0, 17:].max() < 0.06
