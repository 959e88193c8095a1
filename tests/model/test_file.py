from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

import morphoslide
from morphoslide.core import bundled
from morphoslide.core.networks import MAX_WEIGHTS_MEGABYTES, Weights
from morphoslide.synthetic.render import render_field

RELEASED = Path(__file__).parents[1] / "released"
FORMAT_2_MODEL = RELEASED / "format2/fine.model.h5"


@pytest.fixture(scope="module")
def field():
    return render_field("tumour", size_um=200)[0]


def test_model_types_nuclei_with_its_stored_weights(field, tmp_path):
    model = morphoslide.Model.load(FORMAT_2_MODEL)
    rolled = np.roll(np.loadtxt(bundled.FORMAT_2_CELL_TYPE_WEIGHTS), 1, axis=1)
    np.savetxt(tmp_path / "rolled.txt", rolled)
    metadata = replace(model.metadata, base_type_weights=Weights.from_path(tmp_path / "rolled.txt"))
    replace(model, metadata=metadata).save(tmp_path / "model.h5")
    before = morphoslide.analyse(field, model, mpp=0.5).indices
    after = morphoslide.analyse(field, tmp_path / "model.h5", mpp=0.5).indices
    assert after["share_stromal"] == before["share_epithelial"] > 0.5


def test_model_finds_tissue_with_its_stored_network(field, tmp_path):
    model = morphoslide.Model.load(FORMAT_2_MODEL)
    replace(model, metadata=replace(model.metadata, overview_network=Weights(b"damaged"))).save(
        tmp_path / "model.h5"
    )
    with pytest.raises(morphoslide.InputError, match=r"overview network in .*model\.h5"):
        morphoslide.analyse(field, tmp_path / "model.h5", mpp=0.5)


@pytest.mark.parametrize("name", ["format1/patch-kda", "format1/context", "format2/fine"])
def test_load_gives_older_model_the_weights_of_its_release(name):
    metadata = morphoslide.Model.load(RELEASED / f"{name}.model.h5").metadata
    weights = metadata.overview_network, metadata.segmentation.network, metadata.base_type_weights
    assert [part.sha256[:12] for part in weights] == ["21b5f1d2b2b8", "70b3e418e637", "bf69cc2c0380"]


def test_segment_rejects_oversized_network(field, tmp_path):
    with (tmp_path / "large.onnx").open("wb") as file:
        file.truncate(3 * 10**9)
    with pytest.raises(morphoslide.InputError, match=f"limit .* is {MAX_WEIGHTS_MEGABYTES} MB"):
        morphoslide.segment(field, mpp=0.5, segmenter_file=tmp_path / "large.onnx")


def test_segment_rejects_deeply_nested_network(field, tmp_path):
    def encode_field(field_number, payload):
        length = bytes(len(payload) >> shift & 127 | 128 for shift in (0, 7, 14)) + b"\0"
        return bytes([field_number << 3 | 2]) + length + payload

    graph = b""
    for _ in range(5000):
        graph = encode_field(
            1, encode_field(5, encode_field(6, graph))
        )  # ONNX's node, attribute and subgraph
    (tmp_path / "nested.onnx").write_bytes(encode_field(7, graph))
    with pytest.raises(morphoslide.InputError, match="is damaged"):
        morphoslide.segment(field, mpp=0.5, segmenter_file=tmp_path / "nested.onnx")


def test_load_rejects_too_many_classes(tmp_path):
    model = morphoslide.Model.load(FORMAT_2_MODEL)
    metadata = replace(
        model.metadata, classes=[f"class{index}" for index in range(258)], class_counts=[1] * 258
    )
    replace(model, metadata=metadata).save(tmp_path / "model.h5")
    with pytest.raises(morphoslide.InputError, match="258 tissue classes"):
        morphoslide.Model.load(tmp_path / "model.h5")


def test_load_reports_unknown_classifier_kind(tmp_path):
    morphoslide.Model.load(FORMAT_2_MODEL).save(tmp_path / "model.h5")
    with h5py.File(tmp_path / "model.h5", "r+") as file:
        file["classifier"].move("fine", "forest")
        file["classifier"].attrs[".parts"] = '["forest"]'
    with pytest.raises(morphoslide.InputError, match=r"kind 'forest'\. Upgrade"):
        morphoslide.Model.load(tmp_path / "model.h5")
