"""A damaged model file either loads or raises InputError."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from morphoslide.core.errors import InputError
from morphoslide.core.networks import Weights
from morphoslide.model.bundle import Model
from morphoslide.model.file import read_metadata

RELEASED = Path(__file__).parents[1] / "released"
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=15)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(max_size=3), values, max_size=2),
    max_leaves=4,
)
ARRAYS = st.sampled_from([np.zeros(0), np.zeros((2, 3), np.float32), np.float64(1), np.array([b"text"])])


@pytest.fixture(scope="module", params=["format1/patch-kda", "format1/context", "format2/points", "current"])
def model_bytes(request, tmp_path_factory):
    """A released file, or one of the current format whose networks are stubs, so that it is mostly layout."""
    if request.param != "current":
        return (RELEASED / f"{request.param}.model.h5").read_bytes()
    model = Model.load(RELEASED / "format2/points.model.h5")
    stub = Weights(b"network")
    segmentation = replace(model.metadata.segmentation, weights=stub, network=stub)
    metadata = replace(model.metadata, segmentation=segmentation, overview_network=stub)
    path = tmp_path_factory.mktemp("current") / "model.h5"
    replace(model, metadata=metadata).save(path)
    return path.read_bytes()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged") / "model.h5"


def assert_loads_or_raises_input_error(path):
    with suppress(InputError):
        assert isinstance(read_metadata(path).classes, list)
    with suppress(InputError):
        model = Model.load(path)
        assert all(isinstance(name, str) for name in model.classes)
        assert len(model.metadata.class_counts) == len(model.classes)
        assert model.metadata.segmentation.mpp > 0
        assert model.metadata.block_px > 0


def list_members(group):
    """Return (container, name) for every attribute, dataset and subgroup under `group`."""
    members = [(group.attrs, name) for name in group.attrs]
    for name, child in group.items():
        members.append((group, name))
        if isinstance(child, h5py.Group):
            members += list_members(child)
    return members


@SEEDED
@given(fraction=st.floats(0, 0.999))
def test_load_reports_truncated_file(model_bytes, path, fraction):
    path.write_bytes(model_bytes[: int(fraction * len(model_bytes))])
    with pytest.raises(InputError, match="damaged"):
        Model.load(path)


@SEEDED
@given(rng=st.randoms(use_true_random=True), byte_count=st.integers(1, 20))
def test_load_accepts_or_reports_changed_bytes(model_bytes, path, rng, byte_count):
    content = bytearray(model_bytes)
    for _ in range(byte_count):
        content[rng.randrange(len(content))] = rng.randrange(256)
    path.write_bytes(content)
    assert_loads_or_raises_input_error(path)


@SEEDED
@given(rng=st.randoms(use_true_random=True), replacement=st.none() | JSON_VALUES.map(json.dumps) | ARRAYS)
def test_load_accepts_or_reports_missing_or_replaced_member(model_bytes, path, rng, replacement):
    path.write_bytes(model_bytes)
    with h5py.File(path, "r+") as file:
        container, name = rng.choice(list_members(file))
        del container[name]
        if replacement is not None:
            container[name] = replacement
    assert_loads_or_raises_input_error(path)
