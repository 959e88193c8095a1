"""Local jobs with a fork server, without one, and with one that is killed."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from morphoslide.workflow.fork_server import run_in_fork_server
from studies import UNANNOTATED, wait_until

CACHE = f"results/nuclei/unet/{UNANNOTATED}.h5"


def test_job_gives_same_file_when_socket_path_is_too_long(subprocess_study, tmp_path):
    expected_checksums = subprocess_study.hash_files(CACHE)
    long_directory = tmp_path / ("long" * 30)
    long_directory.mkdir()
    (subprocess_study / CACHE).unlink()
    assert subprocess_study.try_run(CACHE, env={"TMPDIR": str(long_directory)}).list_slides("segment") == {
        UNANNOTATED
    }
    assert subprocess_study.hash_files(CACHE) == expected_checksums


@pytest.mark.system
@pytest.mark.parametrize("killed_process", ["command", "job"])
def test_killed_client_or_job_fails_run_and_leaves_no_process_or_output(subprocess_study, killed_process):
    shutil.rmtree(subprocess_study / "logs")
    (subprocess_study / CACHE).unlink()
    with subprocess_study.start(CACHE) as run:
        wait_until((subprocess_study / f"logs/segment/unet/{UNANNOTATED}.log").exists, run)
        descendants = psutil.Process(run.pid).children(recursive=True)
        server = next(
            process for process in descendants if "morphoslide.workflow.fork_server" in process.cmdline()
        )
        command = next(process for process in descendants if "morphoslide.workflow" in process.cmdline())
        (command if killed_process == "command" else server.children()[0]).kill()
        text = run.communicate()[1]
    assert run.returncode
    assert ("lack of memory" in text) == (killed_process == "job")
    assert (
        f"segment on {UNANNOTATED} failed: {'exit status 1' if killed_process == 'job' else 'Killed'}" in text
    )
    assert [
        process
        for process in descendants
        if process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    ] == []
    assert not (subprocess_study / CACHE).exists()


@pytest.fixture
def socket_directory():
    """A temporary directory whose path is short enough for a socket's address."""
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)


def list_sockets(directory):
    return [path for path in directory.rglob("*") if path.is_socket()]


@pytest.mark.system
def test_jobs_start_without_a_killed_fork_server(subprocess_study, socket_directory):
    expected_results = subprocess_study.hash_results()
    shutil.rmtree(subprocess_study / "logs")
    (subprocess_study / CACHE).unlink()
    targets = CACHE, f"results/predictions/{UNANNOTATED}.tsv"
    with subprocess_study.start(*targets, env={"TMPDIR": str(socket_directory)}) as process:
        wait_until((subprocess_study / f"logs/segment/unet/{UNANNOTATED}.log").exists, process)
        children = psutil.Process(process.pid).children()
        next(child for child in children if "morphoslide.workflow.fork_server" in child.cmdline()).kill()
        text = process.communicate()[1]
    assert process.returncode == 0, text
    assert (subprocess_study / f"logs/classify/{UNANNOTATED}.log").exists()
    assert subprocess_study.hash_results() == expected_results
    assert list_sockets(socket_directory) == []


def test_job_that_the_server_accepted_but_never_forked_counts_as_not_started(socket_directory):
    address = str(socket_directory / "jobs")
    with socket.socket(socket.AF_UNIX) as listener, ThreadPoolExecutor(1) as pool:
        listener.bind(address)
        listener.listen()
        status = pool.submit(run_in_fork_server, address, ["fingerprint"])
        with listener.accept()[0] as connection:
            connection.recv(100)
        assert status.result() is None


def test_start_removes_sockets_of_killed_runs_only(socket_directory):
    def start_run():
        script = (
            "from morphoslide.workflow import fork_server; fork_server.start_fork_server(); print(); input()"
        )
        process = subprocess.Popen(
            [sys.executable, "-u", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"TMPDIR": str(socket_directory)},
            start_new_session=True,
        )
        process.stdout.readline()
        return process

    with start_run() as live_run:
        (live_socket,) = list_sockets(socket_directory)
        with start_run() as killed_run:
            os.killpg(killed_run.pid, signal.SIGKILL)
        assert len(list_sockets(socket_directory)) == 2
        start_run().communicate(b"\n")
        assert list_sockets(socket_directory) == [live_socket]
        live_run.communicate(b"\n")
    assert list(socket_directory.iterdir()) == []
