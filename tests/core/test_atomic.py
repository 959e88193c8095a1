import errno
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from morphoslide.core.atomic import write_atomically

WRITER_SCRIPT = """
import pathlib, sys
from morphoslide.core.atomic import write_atomically
with write_atomically(pathlib.Path(sys.argv[1])) as temporary:
    if sys.argv[2] == "directory":
        temporary.mkdir()
        temporary /= "other"
    temporary.write_text("other")
    print(flush=True)
    input()
"""
for_file_and_directory = pytest.mark.parametrize("kind", ["file", "directory"])


def start_writer(path, kind):
    """Start a process that pauses while writing `path`, until it reads a line from its standard input."""
    command = [sys.executable, "-c", WRITER_SCRIPT, path, kind]
    writer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    writer.stdout.readline()
    return writer


def write_output(path, kind, text):
    with write_atomically(path) as temporary:
        if kind == "directory":
            temporary.mkdir()
            temporary /= text
        temporary.write_text(text)


def list_names_and_contents(directory):
    """Return the names in `directory`, and the contents of all files below it."""
    contents = [path.read_text() for path in directory.rglob("*") if path.is_file()]
    return [path.name for path in directory.iterdir()], contents


@for_file_and_directory
@pytest.mark.parametrize("is_other_host", [False, True])
def test_concurrent_writers_both_succeed_and_last_wins(tmp_path, monkeypatch, kind, is_other_host):
    with start_writer(tmp_path / "out", kind) as writer:
        if is_other_host:
            monkeypatch.setattr(socket, "gethostname", lambda: "another node")
        write_output(tmp_path / "out", kind, "current")
        writer.communicate(b"\n")
    assert writer.returncode == 0
    assert list_names_and_contents(tmp_path) == (["out"], ["other"])


@for_file_and_directory
def test_racing_writers_leave_one_complete_output(tmp_path, kind):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: write_output(tmp_path / "out", kind, str(index)), range(300)))
    names, contents = list_names_and_contents(tmp_path)
    assert (names, len(contents)) == (["out"], 1)


def test_directory_recreated_by_concurrent_writer_is_replaced(tmp_path, monkeypatch):
    write_output(tmp_path / "out", "directory", "old")
    rename = Path.replace

    def rename_then_write_concurrently(source, target):
        renamed = rename(source, target)
        monkeypatch.undo()
        write_output(tmp_path / "out", "directory", "concurrent")
        return renamed

    monkeypatch.setattr(Path, "replace", rename_then_write_concurrently)
    write_output(tmp_path / "out", "directory", "current")
    assert list_names_and_contents(tmp_path) == (["out"], ["current"])


@for_file_and_directory
@pytest.mark.parametrize("is_reaped", [False, True])
def test_temporary_file_of_killed_writer_is_removed(tmp_path, kind, is_reaped):
    with start_writer(tmp_path / "out", kind) as writer:
        writer.kill()
        os.waitid(os.P_PID, writer.pid, os.WEXITED | (0 if is_reaped else os.WNOWAIT))
        write_output(tmp_path / "out", kind, "current")
        assert list_names_and_contents(tmp_path) == (["out"], ["current"])


def test_temporary_file_of_other_host_is_removed_only_when_old(tmp_path, monkeypatch):
    with start_writer(tmp_path / "out", "file") as writer:
        writer.kill()
    (tmp_path / ".notes.partial.txt").write_text("the user's")
    monkeypatch.setattr(socket, "gethostname", lambda: "another node")
    write_output(tmp_path / "out", "file", "current")
    assert sorted(list_names_and_contents(tmp_path)[1]) == ["current", "other", "the user's"]
    future_time = time.time() + 8 * 24 * 3600
    monkeypatch.setattr(time, "time", lambda: future_time)
    write_output(tmp_path / "out", "file", "current")
    assert sorted(list_names_and_contents(tmp_path)[1]) == ["current", "the user's"]


def test_failed_write_leaves_only_previous_file(tmp_path):
    path = tmp_path / "table.tsv"
    path.write_text("old")
    with pytest.raises(OSError, match="No space"), write_atomically(path) as temporary:
        temporary.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("table.tsv", "old")]
