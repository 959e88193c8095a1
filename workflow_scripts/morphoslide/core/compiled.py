"""Compile Numba kernels lazily and once per installation. They release the GIL, for use in threads."""

import os
import stat
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any, cast


class _Kernel:
    """A kernel that imports Numba at its first call, which saves 0.3 s in every job that calls none."""

    def __init__(self, function: Callable[..., object], **options: Any) -> None:
        update_wrapper(self, function)
        self._function = function
        self._options = options
        self._dispatcher: Any = None
        self._dispatcher_lock = threading.Lock()
        _kernels.append(self)

    @property
    def _compiled(self) -> Any:
        """The dispatcher that all threads share, so that the kernel is compiled and cached once."""
        if self._dispatcher is None:
            with self._dispatcher_lock:
                if self._dispatcher is None:
                    self._dispatcher = self._create_dispatcher()
        return self._dispatcher

    def _create_dispatcher(self) -> Any:
        import numba

        jit = partial(numba.njit, self._function, nogil=True, error_model="numpy", **self._options)
        # Raised if Numba cannot write a cache in NUMBA_CACHE_DIR, the installation or the home directory.
        with suppress(RuntimeError):
            return jit(cache=True)
        with suppress(RuntimeError, OSError):
            vars(numba.config)["CACHE_DIR"] = str(create_private_cache_directory())
            return jit(cache=True)
        return jit(cache=False)

    @property
    def _numba_type_(self) -> Any:
        """The type that Numba looks up on a global, which lets one kernel call another."""
        return self._compiled._numba_type_

    def __call__(self, *arguments: object) -> Any:
        return self._compiled(*arguments)


_kernels: list[_Kernel] = []


def load_cached_kernels() -> None:
    """Load the kernels of the imported modules, for every signature that earlier runs compiled."""
    for kernel in _kernels:
        # Numba has no public list of cached signatures. Without one, a kernel simply loads at its first call.
        with suppress(AttributeError):
            for signature, *_ in kernel._compiled._cache._cache_file._load_index():
                kernel._compiled.compile(signature)


def create_private_cache_directory() -> Path:
    """Create a persistent cache directory under the system's temporary directory, and return it.

    Raises OSError unless only this user has access: cached code is executed without verification, so anyone
    with write access could act as this user.
    """
    directory = Path(tempfile.gettempdir(), f"morphoslide-cache-{os.geteuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    status = directory.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise PermissionError(f"{directory} is not a directory that only this user can access.")
    return directory


def compile_kernel[Function: Callable[..., object]](function: Function) -> Function:
    return cast(Function, _Kernel(function))


def compile_vector_kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Compile `function` with floating-point reordering allowed, which lets its loops use SIMD."""
    return cast(Function, _Kernel(function, fastmath={"reassoc", "contract", "nsz", "arcp"}))
