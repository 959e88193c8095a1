from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
from PIL import Image

import morphoslide
from glass_changes import assert_only_glass_differs, count_glass_as_released
from morphoslide.slides.files import compute_slide_keys
from studies import StudyDirectory

FIXTURES = Path(__file__).with_name("format1")
TISSUE = FIXTURES / "slide.tissue.geojson"
MODELS = sorted(path.name.removesuffix(".model.h5") for path in FIXTURES.glob("*.model.h5"))
SEGMENTER_FILES = {"tuned": FIXTURES / "tuned.onnx", "references": FIXTURES / "references.h5"}


def read_expected(name, **options):
    return pd.read_csv(FIXTURES / name, sep="\t", **options)


def assert_tables_equal(actual, expected):
    pd.testing.assert_frame_equal(
        actual, expected, check_dtype=False, check_index_type=False, rtol=1e-4, atol=1e-4
    )


def test_nuclei_cache_opens_whole():
    nuclei = morphoslide.read_nuclei(FIXTURES / "nuclei.h5")
    nuclei["outline_length"] = shapely.length(morphoslide.read_outlines(FIXTURES / "nuclei.h5"))
    assert_tables_equal(nuclei, read_expected("nuclei.tsv", index_col="id"))


@pytest.mark.parametrize(("name", "method"), [("tuned", "unet"), ("references", "mrgc")])
def test_custom_segmenter_file_finds_released_nuclei(name, method):
    rgb = np.asarray(Image.open(FIXTURES / "field.png"))
    labels = morphoslide.segment(rgb, mpp=0.5, method=method, segmenter_file=SEGMENTER_FILES[name])
    assert_tables_equal(
        morphoslide.measure(rgb, labels, mpp=0.5), read_expected(f"{name}.field.tsv", index_col="id")
    )


@pytest.mark.parametrize("name", MODELS)
def test_model_gives_released_results_before_and_after_saving(name, tmp_path):
    model = morphoslide.Model.load(FIXTURES / f"{name}.model.h5", segmenter_file=SEGMENTER_FILES.get(name))
    model.save(tmp_path / "migrated.h5")
    for applied in (model, tmp_path / "migrated.h5"):
        with count_glass_as_released():
            result = morphoslide.analyse(FIXTURES / "slide.svs", applied, mask=TISSUE)
        assert_tables_equal(result.map.table(), read_expected(f"{name}.predictions.tsv"))
        expected = (
            read_expected("indices.tsv", index_col="model")
            .loc[name, "tissue_mm2":"median_nuclear_size_tumour"]
            .to_dict()
        )
        assert {index_name: result.indices[index_name] for index_name in expected} == pytest.approx(
            expected, rel=1e-5, nan_ok=True
        )
    current = morphoslide.analyse(FIXTURES / "slide.svs", model, mask=TISSUE)
    assert_only_glass_differs(current, result, FIXTURES / "slide.svs")


def test_model_gives_released_classes_with_current_tissue_detection():
    actual = morphoslide.analyse(FIXTURES / "slide.svs", FIXTURES / "context.model.h5").map.table()
    expected = read_expected("context.predictions.tsv")
    # The release counted the glass in the corners as tissue.
    has_similar_area = np.isclose(actual["tissue_mm2"], expected["tissue_mm2"], rtol=0.25)
    assert has_similar_area.sum() >= 12
    assert actual.loc[has_similar_area, "label"].tolist() == expected.loc[has_similar_area, "label"].tolist()


def test_pipeline_applies_model_with_its_segmenter_file(tmp_path):
    (tmp_path / "slides.tsv").write_text(f"path\tmask\n{FIXTURES / 'slide.svs'}\t{TISSUE}\n")
    study = StudyDirectory(tmp_path)
    config = {"slides": "slides.tsv", "model": FIXTURES / "tuned.model.h5"}
    assert "Set `segmenter_file`" in study.expect_refusal(**config).text
    study.run("results/slides.tsv", **config, segmenter_file=SEGMENTER_FILES["tuned"])
    model = morphoslide.Model.load(FIXTURES / "tuned.model.h5", segmenter_file=SEGMENTER_FILES["tuned"])
    expected = morphoslide.analyse(FIXTURES / "slide.svs", model, mask=TISSUE).map.table()
    assert_tables_equal(pd.read_csv(tmp_path / "results/predictions/slide.tsv", sep="\t"), expected)


def test_slide_keys_start_with_released_key():
    assert compute_slide_keys(FIXTURES / "slide.svs") == ["6bf893c570fc6f33", "e846b3d5ba2b7fb6"]
