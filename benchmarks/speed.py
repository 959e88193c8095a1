"""CPU time of whole runs on real slides, against the scikit-image peer; and of each other interface.

    python benchmarks/speed.py DATA SCRATCH SLIDE... [--only PART ...]

DATA is laid out as in docs/public-data.md. SCRATCH keeps the studies between calls. Use a quiet machine.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import psutil

from make_study import build_speed_study
from map_study import build_map_study
from morphoslide.core.tables import read_table
from morphoslide.slides.tissue_map import TissueMap
from morphoslide.viewer.server import TILE_PX
from runs import measure_cost, read_stage_costs, run_snakemake

COMMAND = Path(sys.executable).with_name("morphoslide")
BLOCK_MM2 = 0.25
SMALL_SLIDE_COUNT = 100
DENSE_SIDE = 10


def clear_results(study: Path) -> Path:
    for name in ("results", "logs", ".snakemake"):
        shutil.rmtree(study / name, ignore_errors=True)
    return study


def describe_profile(study: Path, total: float, count: float) -> str:
    """Describe each step's milliseconds, divided by `count`."""
    seconds, peak = read_stage_costs(study)
    seconds["Snakemake and start-up"] = total - seconds.total()
    steps = ", ".join(f"{rule} {1000 * cpu / count:.1f}" for rule, cpu in seconds.most_common())
    return f"  ms: {steps}; largest job {peak} MB"


@dataclass(frozen=True)
class Benchmark:
    data: Path
    scratch: Path
    slides: list[Path]

    def build_lung_study(self) -> Path:
        if not ((study := self.scratch / "luad") / "config").exists():
            build_map_study(self.data / "regions/luad/index.tsv", study)
        return study

    def build_dense_study(self, side: int) -> Path:
        if not ((study := self.scratch / f"dense-{side}") / "config").exists():
            build_speed_study(self.data / "nuclei/monuseg/index.tsv", study, side, 0.5)
        return study

    @cached_property
    def model(self) -> Path:
        """A run on a tiny slide then compiles the kernels that only applying it needs."""
        run_snakemake(self.build_lung_study(), "model")
        model = Path(shutil.copy(self.build_lung_study() / "results/model.h5", self.scratch))
        run_snakemake(clear_results(self.build_dense_study(1)), model=model)
        return model

    def write_study(self, name: str, slides: list[Path]) -> Path:
        (config := self.scratch / name / "config").mkdir(parents=True, exist_ok=True)
        # One patient, because `small` repeats a slide.
        (config / "slides.tsv").write_text("path\tpatient_id\n" + "".join(f"{path}\tP1\n" for path in slides))
        (config / "config.yaml").write_text(f"slides: config/slides.tsv\nmodel: {self.model}\n")
        return config.parent

    def time_whole(self) -> None:
        """Time whole runs against the peer, and against `check`'s estimate."""
        for slide in self.slides:
            study = clear_results(self.write_study(slide.stem, [slide]))
            tool = Path(__file__).with_name("peers.py")
            estimate = re.findall(r"first run: (.*?),", measure_cost(COMMAND, "check", study).output)[0]
            peer = measure_cost(
                sys.executable,
                tool,
                "skimage",
                slide,
                "--tissue",
                OMP_NUM_THREADS="1",
                OPENBLAS_NUM_THREADS="1",
            )
            peer_ms = 1000 * json.loads(peer.output)["cpu_s_per_block"]
            run = run_snakemake(study)
            row = read_table(study / "results/slides.tsv").iloc[0]
            run_ms = 1000 * run.cpu / (blocks := row["tissue_mm2"] / BLOCK_MM2)
            print(f"{slide.stem}, {row['mpp']} um, {blocks:.0f} blocks: {run_ms:.0f} ms a block, ", end="")
            print(f"peer {peer_ms:.0f}: {peer_ms / run_ms:.1f} times faster")
            print(describe_profile(study, run.cpu, blocks))
            print(f"  {run.cpu / 60:.2f} CPU minutes, estimated as {estimate}; {run.wall:.0f} s", flush=True)

    def time_viewer(self) -> None:
        """Time a laptop's screen of tiles and outlines, at unvisited positions. It follows `whole`."""
        for slide in self.slides:
            study = self.scratch / slide.stem
            tissue = TissueMap.load(study / f"results/work/tissue/{slide.stem}.h5")
            with subprocess.Popen([COMMAND, "view", study], stdout=subprocess.PIPE, text=True) as server:
                base = server.stdout.readline().strip().replace("index.html", f"slides/{slide.stem}")
                times = {zoom: [] for zoom in (0, -1, -2)}
                for index, point in enumerate(tissue.sample_points[:30] - (tissue.area.x, tissue.area.y)):
                    column, row = (point * 2.0 ** (zoom := -(index % 3)) // TILE_PX).astype(int)
                    tiles = product(("tissue", "nuclei"), range(column, column + 4), range(row, row + 3))
                    start = time.perf_counter()
                    with ThreadPoolExecutor(6) as pool:
                        list(pool.map(fetch_url, [f"{base}/{kind}/{zoom}/{x}/{y}" for kind, x, y in tiles]))
                    times[zoom].append(time.perf_counter() - start)
                megabytes = psutil.Process(server.pid).memory_info().rss / 2**20
                server.terminate()
            spans = [
                f"{tissue.area.mpp / 2**z:.2f} um {np.median(seconds):.2f} s (max {max(seconds):.2f})"
                for z, seconds in times.items()
            ]
            print(f"viewer, {slide.stem}: {', '.join(spans)}; {megabytes:.0f} MB", flush=True)

    def time_small(self) -> None:
        """Time many slides of one block."""
        (directory := self.scratch / "small").mkdir(exist_ok=True)
        one = self.build_dense_study(1) / "slides/speed.svs"
        slides = [Path(shutil.copy(one, directory / f"{index}.svs")) for index in range(SMALL_SLIDE_COUNT)]
        run = run_snakemake(study := clear_results(self.write_study("small", slides)))
        print(
            f"small: {run.cpu / SMALL_SLIDE_COUNT:.2f} CPU s a slide\n"
            f"{describe_profile(study, run.cpu, SMALL_SLIDE_COUNT)}",
            flush=True,
        )

    def time_cores(self) -> None:
        """Measure a dense slide's cache, and time the last slide's pixel pass on one and two threads."""
        run_snakemake(study := clear_results(self.build_dense_study(DENSE_SIDE)), "nuclei")
        size = (study / "results/nuclei/unet/speed.h5").stat().st_size
        print(f"cache: {size / DENSE_SIDE**2 / 1000:.0f} kB a dense block")
        study = self.write_study(name := self.slides[-1].stem, self.slides[-1:])
        run_snakemake(study, "nuclei")
        os.chdir(study)
        job = next(Path().glob(f"results/work/stamps/segment/unet/{name}/" + "?" * 20 + ".json"))
        stage = sys.executable, "-m", "morphoslide.workflow", job, "--log", "logs/cores.txt", "--threads"
        one, two = (measure_cost(*stage, threads).wall for threads in (1, 2))
        print(f"cores: {one:.1f} s on one, {two:.1f} s on two: {one / two:.2f} times as fast", flush=True)

    def time_interfaces(self) -> None:
        """Time each command and target, on the annotated lung fields, and on the slides."""
        (links := self.scratch / "links").mkdir(exist_ok=True)
        for slide in self.slides:
            (links / slide.name).unlink(missing_ok=True)
            (links / slide.name).symlink_to(slide)
        for slides, targets in (
            (self.build_lung_study() / "slides", ("nuclei", "model", "evaluate", "all")),
            (links, ("nuclei", "all")),
        ):
            shutil.rmtree(study := self.scratch / "interfaces", ignore_errors=True)
            annotation_options = ["--annotations", slides] if "model" in targets else []
            costs = {"init": measure_cost(COMMAND, "init", study, "--slides", slides, *annotation_options)}
            costs["check"] = measure_cost(COMMAND, "check", study)
            costs |= {target: run_snakemake(study, target) for target in targets} | {
                "again": run_snakemake(study)
            }
            costs |= {key: run_snakemake(study, **{key: True}) for key in ("export_anndata", "export_nuclei")}
            first = sorted([*slides.glob("*.svs"), *slides.glob("*.tif")])[0]
            costs[f"analyse {first.stem}"] = measure_cost(
                sys.executable,
                "-c",
                "import morphoslide, sys; morphoslide.analyse(*sys.argv[1:], threads=2)",
                first,
                self.model,
            )
            print(
                f"{slides.name}, seconds:",
                ", ".join(f"{name} {cost.wall:.1f}" for name, cost in costs.items()),
                flush=True,
            )


def fetch_url(address: str) -> bytes:
    with urlopen(address) as reply:
        return reply.read()


if __name__ == "__main__":
    parts = ["whole", "viewer", "small", "cores", "interfaces"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("slides", type=Path, nargs="+")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    benchmark = Benchmark(
        arguments.data.resolve(), arguments.scratch.resolve(), [path.absolute() for path in arguments.slides]
    )
    for part in arguments.only:
        getattr(benchmark, f"time_{part}")()
