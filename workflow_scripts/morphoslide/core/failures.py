"""Failures of the environment, not of the data or the program: a full disk and Ctrl-C."""

import errno
import os
import tempfile
from pathlib import Path

# Starts every error message, on the terminal and in job logs.
ERROR_PREFIX = "morphoslide: "
INTERRUPTED_MESSAGE = f"{ERROR_PREFIX}Interrupted. Earlier results are kept."
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
_PROBE_BYTES = 2**16


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _DISK_FULL_ERRNOS


def find_disk_full_error(text: str) -> OSError | None:
    """Return the disk-full error that `text`, the output of another process or of Snakemake, quotes."""
    codes = (code for code in _DISK_FULL_ERRNOS if os.strerror(code) in text)
    return next((OSError(code, os.strerror(code)) for code in codes), None)


def probe_disk(directory: Path) -> OSError | None:
    """Write a temporary file in `directory`, and return the error if its disk or quota is full."""
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            file.write(os.urandom(_PROBE_BYTES))
    except OSError as error:
        if is_disk_full(error):
            return OSError(error.errno, error.strerror, str(directory))
    return None


def describe_disk_full(error: OSError) -> str:
    location = Path(os.fsdecode(error.filename or ".")).absolute()
    return (
        f"{ERROR_PREFIX}{error.strerror}: cannot write to {location}. "
        "Earlier results are kept. Free some disk space and run the command again."
    )
