import fcntl

import pytest

from reports import make_odd
from studies import StudyDirectory


@pytest.fixture(scope="session")
def report(finished_study):
    """Made once for all workers. Tests must not change it."""
    study = StudyDirectory(finished_study.path.with_name("odd study"))
    with study.path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not study.path.exists():
            make_odd(finished_study.copy(study.path))
            study.run()
    return study / "results/report"
