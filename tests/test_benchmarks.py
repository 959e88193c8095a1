"""Every benchmark imports its dependencies and parses its arguments."""

import runpy
import sys
from pathlib import Path

import pytest

BENCHMARK_DIRECTORY = Path(__file__).parents[1] / "benchmarks"
# runs.py is a library for the others.
SCRIPTS = sorted(path.name for path in BENCHMARK_DIRECTORY.glob("*.py") if path.name != "runs.py")


@pytest.mark.parametrize("name", SCRIPTS)
def test_benchmark_starts(name, monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHMARK_DIRECTORY)
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit) as exit_info:
        runpy.run_path(str(BENCHMARK_DIRECTORY / name), run_name="__main__")
    assert exit_info.value.code == 0
    assert capsys.readouterr().out.startswith("usage:")
