"""Write files and directories atomically, however many jobs write them concurrently.

Each writer uses a unique temporary name, `.MACHINE-PROCESS-RANDOM.partial.NAME`, and the last to finish wins.
Many cluster file systems have no locks, so the name identifies the writer, to detect abandoned files.
"""

import errno
import os
import re
import shutil
import socket
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from morphoslide.core.failures import is_disk_full, probe_disk

_TEMPORARY_NAME = re.compile(r"\.(?P<machine>[0-9a-f]{8})-(?P<process>\d+)-[0-9a-f]{8}\.partial\.")
# A process on another machine cannot be inspected, but no running job leaves its output idle for this long.
_MAX_IDLE_SECONDS = 7 * 24 * 3600

# Each is called with the complete temporary file or directory and its destination, before the rename.
replacement_hooks: list[Callable[[Path, Path], None]] = []


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` unless the block raises.

    Also removes the temporary files that killed writers left in the same directory.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = make_temporary_name(path)
    try:
        yield temporary
        for hook in replacement_hooks:
            hook(temporary, path)
        if temporary.is_dir():
            _replace_directory(temporary, path)
        else:
            temporary.replace(path)
    except OSError as error:
        # NumPy and Pillow report a short write without an errno, and a failed write names no file.
        disk_error = error if error.errno else probe_disk(path.parent)
        if disk_error and is_disk_full(disk_error):
            raise OSError(disk_error.errno, disk_error.strerror, str(path.parent)) from error
        raise
    finally:
        _remove_path(temporary)
        remove_abandoned(path.parent)


def remove_abandoned(directory: Path, name_pattern: str = "*") -> None:
    """Remove what killed processes left in `directory`, under temporary names for `name_pattern`."""
    for path in directory.glob(f".*.partial.{name_pattern}"):
        # It may have just been renamed or removed by another job, or belong to another user.
        with suppress(OSError):
            if _is_abandoned(path):
                _remove_path(path)


def is_temporary(name: str) -> bool:
    return bool(_TEMPORARY_NAME.match(name))


def make_temporary_name(path: Path) -> Path:
    return path.with_name(f".{_get_machine_id()}-{os.getpid()}-{uuid4().hex[:8]}.partial.{path.name}")


def _get_machine_id() -> str:
    """Return a hash of the scope in which this process's id is valid: a host, or a container on it."""
    namespace = Path("/proc/self/ns/pid")
    namespace_inode = namespace.stat().st_ino if namespace.exists() else None
    scope = (socket.gethostname(), namespace_inode)
    return f"{zlib.crc32(repr(scope).encode()):08x}"


def _replace_directory(source: Path, destination: Path) -> None:
    """Rename the directory `source` to `destination`.

    A rename cannot replace a non-empty directory, so the existing one is first renamed away. That is repeated
    if a concurrent writer recreates it.
    """
    displaced_paths = []
    while True:
        try:
            source.replace(destination)
            break
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                raise
        with suppress(FileNotFoundError):
            displaced_paths.append(destination.replace(make_temporary_name(destination)))
    for path in displaced_paths:
        _remove_path(path)


def _is_abandoned(path: Path) -> bool:
    match = _TEMPORARY_NAME.match(path.name)
    if not match:
        return False
    if match["machine"] == _get_machine_id() and _has_exited(int(match["process"])):
        return True
    # Not st_mtime, which a result keeps when it is moved to a temporary name.
    return time.time() - path.lstat().st_ctime > _MAX_IDLE_SECONDS


def _has_exited(process_id: int) -> bool:
    import psutil

    try:
        # Containers often have no init process to reap killed processes.
        return bool(psutil.Process(process_id).status() == psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        # NFS keeps a file while it is open. What remains is removed later, as abandoned.
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
