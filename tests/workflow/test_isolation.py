"""Which failures in the child process exclude a slide, and which fail the job."""

import errno
import faulthandler
import os
import signal

import pytest

from morphoslide.core.errors import SlideError
from morphoslide.core.hdf5 import read_exclusion_reason
from morphoslide.synthetic.aperio import write_aperio
from morphoslide.synthetic.render import render_field
from morphoslide.workflow import isolation
from morphoslide.workflow.fingerprints import JobContext, SlideFile


@pytest.fixture
def arguments(tmp_path):
    """The arguments of `analyse_or_exclude` that follow the function."""
    write_aperio(tmp_path / "s.svs", render_field("stroma", size_um=100, mpp=0.5)[0], 0.5)
    return "s", SlideFile.from_path(tmp_path / "s.svs"), tmp_path / "out.h5", JobContext()


def make_killed_analysis(signal_number):
    def analyse(*_):
        faulthandler.disable()
        os.kill(os.getpid(), signal_number)

    return analyse


def make_failing_analysis(error):
    def analyse(_):
        raise error

    return analyse


def test_slide_error_excludes_slide(arguments):
    isolation.analyse_or_exclude(make_failing_analysis(SlideError("It is torn.")), *arguments)
    assert read_exclusion_reason(arguments[2]) == "It is torn."


def test_decoder_crash_excludes_slide(arguments, monkeypatch):
    monkeypatch.setattr(isolation.Slide, "read_region", make_killed_analysis(signal.SIGSEGV))
    isolation.analyse_or_exclude(make_killed_analysis(signal.SIGSEGV), *arguments)
    assert "decoder crashes" in read_exclusion_reason(arguments[2])


@pytest.mark.parametrize(
    ("analyse", "error"),
    [
        (make_failing_analysis(KeyError("bug")), KeyError),
        (make_failing_analysis(MemoryError()), MemoryError),
        (make_failing_analysis(OSError(errno.ENOSPC, "No space left on device")), OSError),
        (make_killed_analysis(signal.SIGKILL), RuntimeError),
        (make_killed_analysis(signal.SIGSEGV), RuntimeError),
    ],
)
def test_other_errors_fail_job(arguments, analyse, error):
    with pytest.raises(error):
        isolation.analyse_or_exclude(analyse, *arguments)
    assert not arguments[2].exists()
