"""Ctrl-C and a full disk each give one message and lose no result. tests/system fills a real disk."""

import errno
import os
import shutil
import signal

import pytest

from morphoslide import cli
from morphoslide.commands import demo
from morphoslide.core.failures import INTERRUPTED_MESSAGE
from studies import list_messages, wait_until

# Python runs this in every process. From then on, each write to an HDF5 file goes to a full device.
FULL_DISK_SITECUSTOMIZE = """
import os, sys

def redirect_hdf5_output(event, arguments):
    if event == "open" and ".partial." in str(arguments[0]) and str(arguments[0]).endswith(".h5"):
        if not os.path.lexists(arguments[0]):
            os.symlink("/dev/full", arguments[0])

sys.addaudithook(redirect_hdf5_output)
"""


@pytest.mark.system
def test_ctrl_c_prints_one_message_and_keeps_results(subprocess_study):
    expected_results = subprocess_study.hash_results()
    shutil.rmtree(subprocess_study / "logs")
    with subprocess_study.start("--forcerun", "segment", "--set-threads", "segment=1") as process:
        wait_until(lambda: len(list(subprocess_study.path.glob("logs/segment/*/*.log"))) >= 2, process)
        os.killpg(process.pid, signal.SIGINT)
        text = process.communicate()[1]
    assert process.returncode != 0
    assert list_messages(text) == [INTERRUPTED_MESSAGE]
    assert subprocess_study.hash_results() == expected_results
    assert "segment" in subprocess_study.plan_run().rules


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="This system has no /dev/full.")  # noqa: PTH110
def test_full_disk_prints_one_message_and_keeps_results(subprocess_study, tmp_path):
    expected_results = subprocess_study.hash_results()
    (tmp_path / "sitecustomize.py").write_text(FULL_DISK_SITECUSTOMIZE)
    search_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    run = subprocess_study.expect_refusal(
        "--forcerun", "segment", "--set-threads", "segment=1", env={"PYTHONPATH": search_path}
    )
    (message,) = list_messages(run.text)
    assert message.startswith(
        f"morphoslide: No space left on device: cannot write to {subprocess_study / 'results'}"
    )
    assert subprocess_study.hash_results() == expected_results


@pytest.mark.parametrize(
    ("error", "expected_status", "expected_text"),
    [
        (KeyboardInterrupt(), 130, "Interrupted"),
        (OSError(errno.EDQUOT, os.strerror(errno.EDQUOT), "study"), 1, "Free some disk space"),
    ],
)
def test_command_prints_one_message(monkeypatch, capsys, error, expected_status, expected_text):
    def raise_error(arguments):
        raise error

    monkeypatch.setattr(demo, "run_command", raise_error)
    assert cli.main(["demo", "study"]) == expected_status
    (message,) = capsys.readouterr().err.splitlines()
    assert expected_text in message
