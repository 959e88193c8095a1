"""Process isolation for jobs that decode a slide: bad data excludes it, and other errors fail the job."""

import logging
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from morphoslide.core.errors import SlideError, UnreadableRegionError, build_annotated_slide_error
from morphoslide.core.grid import Grid, View
from morphoslide.core.hdf5 import read_exclusion_reason, write_exclusion
from morphoslide.slides.reader import Slide, open_slide
from morphoslide.slides.tissue_map import MAP_MPP
from morphoslide.workflow.fingerprints import JobContext, SlideFile

_CRASH_SIGNALS = {signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}

log = logging.getLogger(__name__)


class _CrashError(RuntimeError):
    """A child process was terminated by one of `_CRASH_SIGNALS`."""


def analyse_or_exclude(
    analyse: Callable[[Slide], None],
    slide_id: str,
    file: SlideFile,
    output: Path,
    context: JobContext,
    tissue: Path | None = None,
) -> None:
    """Call `analyse` on the slide in `file`, or write an exclusion to `output` if the slide is unusable.

    An exclusion in the tissue map at `tissue` is passed on. An annotated slide raises InputError instead.
    """
    reason = read_exclusion_reason(tissue) if tissue else ""
    if not reason:
        reason = try_analysis(analyse, file.path, file.mpp)
        if reason:
            log.info("Slide %s cannot be analysed: %s", slide_id, reason)
    if reason and context.is_slide_annotated:
        raise build_annotated_slide_error(slide_id, reason)
    if reason:
        write_exclusion(output, reason)


def try_analysis(analyse: Callable[[Slide], None], path: Path, mpp: float | None) -> str:
    """Call `analyse` on the slide in a child process. Return why the slide is unusable, or "" on success."""
    try:
        _call_in_child(lambda: analyse(open_slide(path, mpp)))
    except SlideError as error:
        return str(error)
    except _CrashError:
        # The slide is the cause only if decoding it, without any analysis, also crashes.
        try:
            _call_in_child(lambda: _decode_all_scales(open_slide(path, mpp)))
        except _CrashError:
            return f"The image decoder crashes on {path}; the file is probably damaged."
        raise
    return ""


def _decode_all_scales(slide: Slide) -> None:
    for mpp, side_px in ((MAP_MPP, 100), (2, 500), (1, 1000), (0.5, 2000), (slide.area.mpp, 2000)):
        grid = Grid(View.from_area(slide.area, mpp), side_px, side_px)
        for row, column in np.ndindex(grid.shape):
            with suppress(UnreadableRegionError):
                slide.read_region(grid.view, grid.get_box(row, column))


def _call_in_child(function: Callable[[], None]) -> None:
    """Call `function` in a forked process, which a decoder may crash, and re-raise its exception."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_send_exception, args=(function, sender))
    child.start()
    sender.close()
    try:
        error = receiver.recv()
    except EOFError:
        child.join()
        exit_code = child.exitcode or 0
        if -exit_code in _CRASH_SIGNALS:
            raise _CrashError(f"The process crashed: {signal.strsignal(-exit_code)}.") from None
        raise RuntimeError(
            f"The process was ended (status {exit_code}), perhaps for lack of memory."
        ) from None
    child.join()
    if error:
        raise error


def _send_exception(function: Callable[[], None], sender: Connection) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        function()
    except Exception as error:
        error.add_note(traceback.format_exc())
        sender.send(error)
    else:
        sender.send(None)


def _exit_with_parent() -> None:
    """Exit when the parent does, so that a killed job leaves no orphan that still writes its output."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
