import os
import runpy
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numba
import pytest

from morphoslide.core.compiled import create_private_cache_directory

KERNEL_MODULE_SOURCE = """
from morphoslide.core.compiled import compile_kernel

@compile_kernel
def double(number):
    return 2 * number
"""


@pytest.fixture
def load_kernel(tmp_path, monkeypatch):
    """A function that loads a kernel as a new job does, with its module's and home directories unwritable."""
    (tmp_path / "module.py").write_text(KERNEL_MODULE_SOURCE)
    # Files block the cache directories, since permissions do not restrict root.
    for name in ("__pycache__", "home"):
        (tmp_path / name).touch()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def import_kernel():
        monkeypatch.setattr(numba.config, "CACHE_DIR", "")
        return runpy.run_path(str(tmp_path / "module.py"))["double"]

    return import_kernel


def test_kernel_is_cached_without_writable_installation_or_home(load_kernel):
    for expected_hit_count in (0, 1):
        double = load_kernel()
        assert double(2) == 4
        assert double._compiled.stats.cache_hits.total() == expected_hit_count


def test_concurrent_first_calls_share_one_dispatcher(load_kernel):
    double = load_kernel()
    barrier = threading.Barrier(4)

    def get_dispatcher(_):
        barrier.wait()
        return double._compiled

    with ThreadPoolExecutor(barrier.parties) as pool:
        assert len(set(pool.map(get_dispatcher, range(barrier.parties)))) == 1


@pytest.mark.parametrize("defect", ["world-writable", "symlink", "other owner"])
def test_kernel_does_not_use_cache_directory_that_is_not_private(load_kernel, tmp_path, monkeypatch, defect):
    if defect == "other owner":
        other_user_id = os.geteuid() + 1
        monkeypatch.setattr(os, "geteuid", lambda: other_user_id)
    else:
        directory = create_private_cache_directory()
        if defect == "symlink":
            directory.symlink_to(directory.rename(tmp_path / "target"))
        else:
            directory.chmod(0o777)
    assert load_kernel()(2) == 4
    assert not list(tmp_path.rglob("*.nbi"))
