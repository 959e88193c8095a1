from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
from PIL import Image

import morphoslide
from glass_changes import assert_only_glass_differs, count_glass_as_released
from morphoslide.extraction.caches import FINE_EXTRACTOR, open_cache, read_stain_limit
from morphoslide.nuclei.protocol import StainLimit

FIXTURES = Path(__file__).with_name("format2")
SYNTHETIC_SLIDE = FIXTURES.with_name("format1") / "slide.svs"
SYNTHETIC_FIELD = FIXTURES.with_name("format1") / "field.png"
CLASS_ROLES = {"skin": {"tumour_class": "dense", "stroma_class": "sparse"}}


def read_expected(name, **options):
    return pd.read_csv(FIXTURES / name, sep="\t", **options)


def assert_tables_equal(actual, expected):
    pd.testing.assert_frame_equal(
        actual, expected, check_dtype=False, check_index_type=False, rtol=1e-4, atol=1e-4
    )


def assert_indices_equal(result, model_name, table_name):
    patches = result.map.table()
    mean_probabilities = {
        f"mean_{column}": np.average(patches[column], weights=patches["tissue_mm2"])
        for column in patches.filter(regex="^p_")
    }
    actual = result.indices | mean_probabilities
    expected = read_expected(table_name, index_col=["model", "index"]).loc[model_name, "value"].to_dict()
    assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_nuclei_cache_opens_whole():
    nuclei = morphoslide.read_nuclei(FIXTURES / "nuclei.h5")
    nuclei["outline_length"] = shapely.length(morphoslide.read_outlines(FIXTURES / "nuclei.h5"))
    assert_tables_equal(nuclei, read_expected("nuclei.tsv", index_col="id"))


def test_nuclei_cache_is_read_as_having_no_glass_edges_and_no_stain_limit():
    with open_cache(FIXTURES / "nuclei.h5", FINE_EXTRACTOR) as cache:
        (fields,) = cache.read_batches(np.arange(len(cache.squares)))
        assert read_stain_limit(cache.file) is StainLimit.NONE
    vectors = fields.appearance
    probabilities = (
        morphoslide.Model.load(FIXTURES / "fine.model.h5").classifier.predict(vectors).probabilities
    )
    np.testing.assert_allclose(
        probabilities, read_expected("fine.predictions.tsv").filter(regex="^p_"), atol=1e-4
    )


def test_fine_tuned_network_finds_released_nuclei():
    rgb = np.asarray(Image.open(SYNTHETIC_FIELD))
    labels = morphoslide.segment(rgb, mpp=0.5, segmenter_file=FIXTURES / "tuned.onnx")
    nuclei = morphoslide.measure(rgb, labels, mpp=0.5)
    assert_tables_equal(nuclei, read_expected("tuned.field.tsv", index_col="id"))


@pytest.mark.parametrize("name", ["fine", "points", "patterns"])
def test_model_gives_released_results_before_and_after_saving(name, tmp_path):
    model = morphoslide.Model.load(FIXTURES / f"{name}.model.h5")
    model.save(tmp_path / "migrated.h5")
    for applied in (model, tmp_path / "migrated.h5"):
        with count_glass_as_released():
            result = morphoslide.analyse(SYNTHETIC_SLIDE, applied, trusted=True)
        assert_tables_equal(result.map.table(), read_expected(f"{name}.predictions.tsv"))
        assert_indices_equal(result, name, "synthetic.indices.tsv")
    assert_only_glass_differs(
        morphoslide.analyse(SYNTHETIC_SLIDE, model, trusted=True), result, SYNTHETIC_SLIDE
    )


@pytest.mark.parametrize("name", ["fine", "points", "patterns", "skin"])
def test_model_gives_released_indices_on_real_tissue(name, data_directory):
    slide = data_directory / "slides/CMU-1-Small-Region.svs"
    model = FIXTURES / f"{name}.model.h5"
    options = {"trusted": True} | CLASS_ROLES.get(name, {})
    with count_glass_as_released():
        released = morphoslide.analyse(slide, model, **options)
    assert_indices_equal(released, name, "real.indices.tsv")
    assert_only_glass_differs(morphoslide.analyse(slide, model, **options), released, slide)
