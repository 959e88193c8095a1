"""The fork server, from which local jobs are forked with their libraries and kernels already loaded.

Loading those takes longer than analysing a biopsy. A rule's command is a client: it sends its arguments and
standard streams, and waits for the exit status. If the client is killed, so is its job. Without a server,
the command runs the job itself. Every command imports this module, so its top-level imports are few.
"""

import os
import socket
import sys
from contextlib import suppress

ADDRESS_VARIABLE = "MORPHOSLIDE_FORK_SERVER"
_DIRECTORY_NAME = "morphoslide"
_STARTED_MESSAGE = b"+"
_STANDARD_STREAMS = (0, 1, 2)
_MAX_MESSAGE_BYTES = 2**16
# Otherwise glibc returns each block's arrays to the kernel, and the next block incurs page faults.
_MALLOC_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**27),
    "MALLOC_TOP_PAD_": str(2**24),
}


def run_in_fork_server(address: str, arguments: list[str]) -> int | None:
    """Run a job in the fork server at `address` and return its exit status, or None if it never started."""
    has_started = False
    status = b""
    with socket.socket(socket.AF_UNIX) as connection, suppress(OSError):
        connection.connect(address)
        socket.send_fds(connection, [os.fsencode("\0".join(arguments))], _STANDARD_STREAMS)
        has_started = connection.recv(1) == _STARTED_MESSAGE
        status = connection.recv(1)
    if not has_started:
        return None
    if not status:
        print("morphoslide: The job's process was ended, perhaps for lack of memory.", file=sys.stderr)
    return status[0] if status else 1


def start_fork_server() -> None:
    """Start a server that lives as long as this process. Only this user can connect to its socket."""
    import atexit
    import shutil
    import subprocess
    import tempfile
    from pathlib import Path

    from morphoslide.core.atomic import make_temporary_name, remove_abandoned

    parent_directory = Path(tempfile.gettempdir())
    remove_abandoned(parent_directory, _DIRECTORY_NAME)  # the sockets of killed runs
    directory = make_temporary_name(parent_directory / _DIRECTORY_NAME)
    address = str(directory / "jobs")
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            directory.mkdir(mode=0o700)
            atexit.register(shutil.rmtree, directory, ignore_errors=True)
            listener.bind(address)
        except OSError:  # too long a path, or a file system without sockets: jobs start without a server
            return
        listener.listen(1024)
        server = subprocess.Popen(
            [sys.executable, "-m", __name__, str(listener.fileno())],
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            env=_MALLOC_ENVIRONMENT | dict(os.environ),
        )
    os.environ[ADDRESS_VARIABLE] = address
    atexit.register(server.communicate)


def _serve_jobs(listener: socket.socket) -> None:
    """Fork a job for each connection until standard input closes, as it does whenever Snakemake exits."""
    import select
    import signal

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # before the slow imports
    from morphoslide.workflow.runner import preload_libraries, prepare_process

    prepare_process()
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            message, streams, _, _ = socket.recv_fds(connection, _MAX_MESSAGE_BYTES, len(_STANDARD_STREAMS))
            if message:
                arguments = os.fsdecode(message).split("\0")
                preload_libraries(arguments)
                if not os.fork():
                    listener.close()
                    signal.signal(signal.SIGINT, signal.SIG_DFL)
                    _run_forked_job(connection, arguments, streams)
            for stream in streams:
                os.close(stream)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    # Reap every job, so that its CPU time is attributed to the run.
    with suppress(ChildProcessError):
        while os.wait():
            pass


def _run_forked_job(connection: socket.socket, arguments: list[str], streams: list[int]) -> None:
    """Run the job in the forked process, send its exit status to the client, and exit."""
    import threading

    from morphoslide.workflow.runner import run_job

    def exit_on_disconnect() -> None:
        try:
            connection.recv(1)
        finally:
            os._exit(1)

    status = 1
    try:
        with suppress(OSError):  # the client was killed, and `exit_on_disconnect` ends this process
            connection.send(_STARTED_MESSAGE)
        threading.Thread(target=exit_on_disconnect, daemon=True).start()
        for client_stream, standard_stream in zip(streams, _STANDARD_STREAMS, strict=True):
            os.dup2(client_stream, standard_stream)
        status = run_job(arguments)
        sys.stdout.flush()
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        try:
            connection.send(bytes([status]))
        finally:
            os._exit(status)


if __name__ == "__main__":
    _serve_jobs(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)  # nothing is left to save, and unloading the libraries is slow
