import errno
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from morphoslide.core import hdf5
from morphoslide.core.errors import InputError


def test_nested_values_round_trip(tmp_path):
    table = pd.DataFrame({"label": ["é/组", ""], "area": [1.5, 2.0]})
    parts = {"inner": {"weights": np.eye(2), "names": ["a/b"]}, "table": table, "absent": None}
    hdf5.save_values(tmp_path / "f.h5", "test", {"value": parts})
    value = hdf5.load_value(tmp_path / "f.h5", "test", "value")
    assert pd.DataFrame(value["table"]).equals(table)
    assert value["inner"]["weights"].tolist() == [[1, 0], [0, 1]]
    assert (value["inner"]["names"], value["absent"]) == (["a/b"], None)
    with (
        pytest.raises(InputError, match="not a morphoslide model file"),
        hdf5.open_file(tmp_path / "f.h5", "model"),
    ):
        pass


def append_random_rows(path, seed, step_count):
    """Append and read at random, check each read against arrays in memory, and return those arrays."""
    rng = np.random.default_rng(seed)
    # HDF5 keeps the names of a group of more than eight in a heap, with a record of its free space.
    dataset_types = {f"features/{index}": (np.float32, ()) for index in range(15)}
    dataset_types |= {
        "x": (np.float64, ()),
        "outlines/starts": (np.int32, (2,)),
        "outlines/steps": (np.uint8, ()),
    }
    expected = {name: np.empty((0, *shape), dtype) for name, (dtype, shape) in dataset_types.items()}
    with hdf5.create_file(path, "test") as file:
        for name, rows in expected.items():
            hdf5.append_rows(file, name, rows)
        for name in rng.choice(list(dataset_types), step_count).tolist():
            dtype, shape = dataset_types[name]
            if rng.random() < 0.7:
                rows = rng.integers(256, size=(rng.choice([0, 1, 7, 60, 300]), *shape)).astype(dtype)
                hdf5.append_rows(file, name, rows)
                expected[name] = np.concatenate([expected[name], rows])
            else:
                row_slice = slice(*np.sort(rng.integers(len(expected[name]) + 1, size=2)))
                assert np.array_equal(hdf5.read_rows(file, name, row_slice), expected[name][row_slice])
    return expected


def test_interleaved_appends_and_reads_preserve_every_row(tmp_path):
    expected = append_random_rows(tmp_path / "f.h5", seed=0, step_count=10_000)
    with hdf5.open_file(tmp_path / "f.h5", "test") as file:
        for name, rows in expected.items():
            assert file[name].fletcher32
            assert np.array_equal(hdf5.read_value(file, name), rows)


def test_append_rows_succeeds_at_any_metadata_cache_epoch_length(tmp_path):
    # HDF5 evicts every `epoch_length` accesses, by default 50,000. Only some kinds of access fail.
    for epoch_length in range(100, 160):
        with hdf5.create_file(tmp_path / "f.h5", "test") as file:
            for index in range(15):
                hdf5.append_rows(file, f"features/{index}", np.zeros(1))
            cache = file.id.get_mdc_config()
            cache.epoch_length = epoch_length
            file.id.set_mdc_config(cache)
            for _ in range(20):
                hdf5.append_rows(file, "features/0", np.ones(1))
        with hdf5.open_file(tmp_path / "f.h5") as file:
            assert hdf5.read_value(file, "features/0").tolist() == [0] + [1] * 20


def test_append_rows_writes_deterministic_bytes(tmp_path):
    for name in "ab":
        append_random_rows(tmp_path / name, seed=0, step_count=300)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_read_value_detects_flipped_bit(tmp_path):
    path = tmp_path / "f.h5"
    values = np.arange(100.0)
    with hdf5.create_file(path, "test") as file:
        hdf5.write_value(file, "values", values)
    data = bytearray(path.read_bytes())
    data[data.index(values.tobytes()) + 90] ^= 1
    path.write_bytes(data)
    with pytest.raises(InputError, match="damaged"), hdf5.open_file(path) as file:
        hdf5.read_value(file, "values")


@pytest.mark.parametrize("max_bytes", [0, 3000, 100_000])
def test_failed_hdf5_write_raises_one_error_and_leaves_hdf5_usable(tmp_path, max_bytes):
    script = f"""
import pathlib, resource, numpy
from morphoslide.core import hdf5
path = pathlib.Path("f.h5")
hdf5.save_values(path, "test", {{"value": "old"}})
resource.setrlimit(resource.RLIMIT_FSIZE, ({max_bytes}, -1))
try:
    with hdf5.create_file(path, "test") as file:
        for index in range(200):
            hdf5.append_rows(file, f"columns/{{index % 20}}", numpy.arange(500.0), compress=index % 2)
except OSError as error:
    print(error.errno, hdf5.load_value(path, "test", "value"))
"""
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, f"{errno.EFBIG} old\n", "")
    assert [path.name for path in tmp_path.iterdir()] == ["f.h5"]


@pytest.mark.parametrize(
    "parts", ['["cycle"]', "[" * 100_000, "{", "[1]", 5], ids=lambda parts: str(parts)[:9]
)
def test_load_value_rejects_cyclic_groups_and_malformed_attributes(tmp_path, parts):
    with hdf5.create_file(tmp_path / "f.h5", "test") as file:
        group = file.create_group("value")
        group["cycle"] = group
        group.attrs[".parts"] = parts
    with pytest.raises(InputError, match="is damaged"):
        hdf5.load_value(tmp_path / "f.h5", "test", "value")
