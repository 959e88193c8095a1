import pytest

import morphoslide
from studies import UNANNOTATED


@pytest.fixture(scope="session")
def result(finished_study):
    """The analysis of the unannotated slide, with the finished study's model."""
    return morphoslide.analyse(
        finished_study / f"slides/{UNANNOTATED}.svs", finished_study / "results/model.h5", threads=2
    )
