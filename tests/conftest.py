import fcntl
import os
from pathlib import Path

import pytest

from morphoslide.workflow.runner import limit_library_threads

# As in a job's process, so that results are the same bit for bit and workers do not compete for cores.
limit_library_threads()

from morphoslide.synthetic.study import write_study  # noqa: E402
from studies import ANNOTATED, SLIDES, StudyDirectory, SubprocessStudy  # noqa: E402


@pytest.fixture(scope="session")
def finished_study(tmp_path_factory, worker_id):
    """A small synthetic study after a default run, made once for all workers. Tests must not change it."""
    base_directory = tmp_path_factory.getbasetemp()
    shared_directory = base_directory if worker_id == "master" else base_directory.parent
    study = StudyDirectory(shared_directory / "finished study")
    with (shared_directory / "finished.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not study.path.exists():
            write_study(study.path, slides=len(SLIDES), annotated=len(ANNOTATED), size_um=900)
            # Small blocks hardly affect the default method, and give the block methods enough samples.
            with (study / "config/config.yaml").open("a") as config:
                config.write("block_px: 200\n")
        study.run()
    return study


@pytest.fixture
def study(finished_study, tmp_path):
    """A copy of the finished study, with its modification times."""
    return finished_study.copy(tmp_path / "copy")


@pytest.fixture
def subprocess_study(study):
    """The same copy as `study`, for the few tests that need the real `snakemake` command."""
    return SubprocessStudy(study.path)


@pytest.fixture(scope="session")
def data_directory():
    """The public data of docs/public-data.md. Tests that use it are skipped where it is absent."""
    directory = Path(os.environ.get("MORPHOSLIDE_DATA", Path(__file__).parents[2] / "shared/data"))
    if not directory.is_dir():
        pytest.skip(f"The public data directory {directory} does not exist; set MORPHOSLIDE_DATA.")
    return directory
