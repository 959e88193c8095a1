"""Serve a study's report, with its slides at full resolution, to a browser on this machine.

From another machine, make a tunnel with `ssh -L PORT:127.0.0.1:PORT THIS_MACHINE`, and open the same address.
"""

import argparse
import logging
import os
import secrets
import socket
import threading
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from morphoslide.core.errors import InputError

if TYPE_CHECKING:
    from morphoslide.viewer.server import SlideTiles
    from morphoslide.workflow.fingerprints import SlideFile

_MAX_OPEN_SLIDE_COUNT = 3
_THREAD_COUNT = 4
# `lru_cache` lets concurrent misses each open the slide.
_OPEN_LOCK = threading.Lock()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", type=Path, nargs="?", default=Path(), help="default: the current directory")
    parser.add_argument("--port", type=int, default=0, help="default: any free one")


def run_command(args: argparse.Namespace) -> int:
    from morphoslide.study import paths

    if not (args.study / paths.REPORT).is_file():
        raise InputError(
            f"There is no report in {args.study.absolute()}. Run `snakemake --cores N` there first."
        )
    try:
        listener = socket.create_server(("127.0.0.1", args.port))
    except (OSError, OverflowError) as error:
        raise InputError(
            f"Port {args.port} cannot be used ({error}). Choose another, or leave --port out."
        ) from None
    os.chdir(args.study)

    import waitress

    from morphoslide.viewer.server import create_report_app

    token = secrets.token_urlsafe(24)
    port = listener.getsockname()[1]
    app = create_report_app(Path("results"), token, open_slide_tiles)
    print(f"http://127.0.0.1:{port}/{token}/report/index.html")
    print(f"From another machine, first run: ssh -L {port}:127.0.0.1:{port} {socket.gethostname()}")
    print("Whoever has the address can see the slides. Ctrl-C stops the server.", flush=True)
    if paths.UNFINISHED.exists():
        print(paths.UNFINISHED.read_text(), flush=True)
    # The tile requests of one screen always queue, so that warning is noise.
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    waitress.serve(app, sockets=[listener], threads=_THREAD_COUNT, max_request_body_size=1024, _quiet=True)
    return 0


def open_slide_tiles(stem: str) -> SlideTiles:
    """Open the slide `stem` from the files that its page was made from, even if the config has changed."""
    from morphoslide.study import paths
    from morphoslide.workflow.fingerprints import read_last_completed_job
    from morphoslide.workflow.jobs import slide_page

    job = read_last_completed_job(slide_page.Job, stem)
    page_time = (paths.format_path(paths.SLIDE_PAGE, slide=stem) / "index.html").stat().st_mtime
    if not job or any(
        not path.exists() or path.stat().st_mtime > page_time for path in (job.cache, job.summary)
    ):
        raise InputError("This page is out of date. Run `snakemake` in the study, and load it again.")
    path = job.slide.path
    if not os.access(path, os.R_OK):
        raise InputError(
            f"{path} is missing or may not be read. Mount or restore it, and load this page again."
        )
    with _OPEN_LOCK:
        return _open_cached_tiles(job.slide, path.stat().st_ctime_ns, job.cache, job.summary, page_time)


@lru_cache(_MAX_OPEN_SLIDE_COUNT)
def _open_cached_tiles(
    file: SlideFile, change_time: int, cache: Path, summary: Path, page_time: float
) -> SlideTiles:
    """Open the tiles. `change_time` and `page_time` serve only as keys of the LRU cache."""
    from morphoslide.slides.reader import open_slide
    from morphoslide.viewer.server import SlideTiles

    if file.compute_fingerprint(file.path) != file.fingerprint:
        raise InputError(f"{file.path} has changed since it was analysed. Run `snakemake` in the study.")
    return SlideTiles(open_slide(file.path, file.mpp), cache, summary)
