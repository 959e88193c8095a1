import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from openslide import OpenSlide

import morphoslide
from morphoslide.core.tables import read_table
from studies import UNANNOTATED


def test_analyse_matches_pipeline(finished_study, result):
    row = read_table(finished_study / "results/slides.tsv").set_index("slide_id").loc[UNANNOTATED]
    actual = result.indices | result.quality
    assert actual == pytest.approx(row[list(actual)].to_dict(), rel=1e-6, nan_ok=True)
    cached_nuclei = morphoslide.read_nuclei(finished_study / f"results/nuclei/unet/{UNANNOTATED}.h5")
    assert result.nuclei[cached_nuclei.columns].equals(cached_nuclei)
    predictions = read_table(finished_study / f"results/predictions/{UNANNOTATED}.tsv")
    pd.testing.assert_frame_equal(result.map.by_block(), predictions, check_dtype=False, rtol=1e-4)


def test_nucleus_tissue_class_matches_class_map(result):
    nuclei = result.nuclei.dropna(subset="tissue_class")
    class_map = result.map
    rows = np.searchsorted(class_map.y_edges, nuclei.y, "right") - 1
    columns = np.searchsorted(class_map.x_edges, nuclei.x, "right") - 1
    class_names = np.array(class_map.classes)[class_map.labels[rows, columns]]
    expected = np.where(class_map.unfamiliar[rows, columns], "unfamiliar", class_names)
    assert nuclei["tissue_class"].tolist() == expected.tolist()
    assert len(nuclei) > 0.99 * len(result.nuclei)


def test_analyse_accepts_array_without_model(finished_study, result):
    slide = OpenSlide(finished_study / f"slides/{UNANNOTATED}.svs")
    array_result = morphoslide.analyse(np.asarray(slide.read_region((0, 0), 0, slide.dimensions)), mpp=0.5)
    assert array_result.map is None
    expected = {name: result.indices[name] for name in array_result.indices}
    assert array_result.indices == pytest.approx(expected, rel=0.02)
    assert [text.get_text() for text in array_result.plot().legends[0].get_texts()] == ["Analysed tissue"]


def test_plot_legend_shows_class_fractions(result):
    texts = [text.get_text() for text in result.plot().legends[0].get_texts()]
    assert texts[2].startswith(f"tumour, {100 * result.indices['fraction_tumour']:.1f}")


@pytest.mark.parametrize(
    ("slide", "options", "message"),
    [
        (np.zeros((9, 9, 3), np.uint8), {}, "mpp is None"),
        (np.full((99, 99, 3), 243, np.uint8), {"mpp": 0.5}, "blank"),
        ("absent.svs", {"trusted": "no"}, "True or False"),
        ("absent.svs", {}, "does not exist"),
        ("absent.svs", {"model": __file__}, "not HDF5"),
    ],
)
def test_analyse_reports_invalid_input(slide, options, message):
    with pytest.raises(morphoslide.InputError, match=message):
        morphoslide.analyse(slide, **options)


def test_onnx_runtime_writes_no_telemetry(tmp_path):
    code = "import morphoslide, numpy; morphoslide.segment(numpy.zeros((64, 64, 3), 'uint8'), mpp=0.5)"
    subprocess.run(
        [sys.executable, "-c", code], env={"HOME": str(tmp_path), "PATH": os.environ["PATH"]}, check=True
    )
    assert not list(tmp_path.rglob("*onnxruntime*"))
