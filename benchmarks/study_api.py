"""Measure the CPU time in which `morphoslide.Study` reads the typed nuclei and patches of a large slide.

The cache holds random values, in the pipeline's layout and with its compression. No slide exists.

python benchmarks/study_api.py --nuclei 1000000
"""

import argparse
import math
import time
import timeit
from contextlib import chdir
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import morphoslide
from morphoslide.cells.classifier import CellTypePredictions
from morphoslide.core import hdf5
from morphoslide.core.grid import Grid, ScanArea, View
from morphoslide.extraction.nuclei_cache import write_view
from morphoslide.indices.definitions import IndexScope
from morphoslide.indices.summary import SlideSummary
from morphoslide.indices.totals import Totals
from morphoslide.model.methods import FINE
from morphoslide.nuclei.columns import CELL_TYPES, FEATURES
from morphoslide.quality.rule import QualityResult
from morphoslide.study import paths
from morphoslide.tissue.class_map import ClassMap
from morphoslide.workflow.fingerprints import Fingerprint, mark_done
from morphoslide.workflow.jobs import summarise
from morphoslide.workflow.study_config import load_study

SLIDE_ID = "large"
CLASSES = ["necrosis", "stroma", "tumour"]
MPP = 0.5
PATCH_PX = 40
BLOCK_PX = 1000
NUCLEI_PER_PATCH = 2  # 5,000 per mm^2


def write_cache(path: Path, grid: Grid, nucleus_count: int, generator: np.random.Generator) -> None:
    """Write the datasets that `read_nuclei` reads. Every patch of `grid` is full of tissue."""
    points = generator.uniform(0, grid.view.width, (nucleus_count, 2))
    block_columns, block_rows = (points // BLOCK_PX).T
    points = points[np.lexsort((block_columns, block_rows))]
    rows, columns = np.indices(grid.shape, np.int32).reshape(2, -1)
    compressed = {
        "x": points[:, 0],
        "y": points[:, 1],
        "features/size": generator.integers(40, 400, nucleus_count).astype(np.float32) * MPP**2,
        "fine/rows": rows,
        "fine/columns": columns,
        "fine/tissue": np.ones(len(rows), np.float32),
        "fine/near_glass": np.zeros(len(rows), np.uint8),
    }
    image = asdict(grid.view.area) | {"downsample": 1.0, "side": PATCH_PX, "first_row": 0}
    with hdf5.create_file(path, "nuclei") as file:
        for name, values in compressed.items():
            hdf5.append_rows(file, name, values, compress=True)
        for name in FEATURES:
            if name != "size":
                hdf5.append_rows(file, f"features/{name}", generator.random(nucleus_count, np.float32))
        hdf5.write_value(file, "fine/images", pd.DataFrame([image]))
        write_view(file, grid.view)


def write_study(nucleus_count: int) -> None:
    """Write one finished slide's cache, class map and summary under the current directory."""
    generator = np.random.default_rng(0)
    side_px = PATCH_PX * math.ceil(math.sqrt(nucleus_count / NUCLEI_PER_PATCH))
    grid = Grid(View.from_area(ScanArea(0, 0, side_px, side_px, MPP), MPP), PATCH_PX, PATCH_PX)
    Path("slides.csv").write_text(f"path\n{SLIDE_ID}.svs")
    job = summarise.Job.from_study(load_study({"slides": "slides.csv"}), SLIDE_ID)
    class_map_path = paths.format_path(paths.CLASS_MAP, slide=SLIDE_ID)
    job = replace(job, class_map=class_map_path)

    job.tissue.parent.mkdir(parents=True)
    job.tissue.touch()  # only its modification time is read
    write_cache(job.cache, grid, nucleus_count, generator)
    probabilities = generator.dirichlet(np.ones(len(CLASSES)), grid.shape).astype(np.float32)
    is_unfamiliar = generator.random(grid.shape) < 0.05
    tissue_mm2 = np.full(grid.shape, grid.square_mm2)
    class_map = ClassMap(grid, CLASSES, probabilities, is_unfamiliar, tissue_mm2, BLOCK_PX, FINE.key)
    class_map.save(class_map_path)
    type_probabilities = generator.dirichlet(np.ones(len(CELL_TYPES)), nucleus_count).astype(np.float32)
    totals = Totals(pd.DataFrame(), pd.DataFrame())
    summary = SlideSummary(totals, IndexScope(CLASSES, CELL_TYPES), False, QualityResult(), {})
    summary.save(job.summary, CellTypePredictions(list(CELL_TYPES), type_probabilities))

    fingerprint = Fingerprint.from_job(job, slide=SLIDE_ID)
    fingerprint.request_run()
    mark_done(fingerprint.path, job)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nuclei", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with TemporaryDirectory() as directory:
        with chdir(directory):
            write_study(args.nuclei)
        study = morphoslide.Study(directory)
        for read in (study.read_nuclei, study.read_patches):
            timer = timeit.Timer(lambda read=read: read(SLIDE_ID), timer=time.process_time)
            seconds = ", ".join(f"{duration:.2f}" for duration in timer.repeat(args.repeats, number=1))
            print(f"{read.__name__}: {len(read(SLIDE_ID)):,} rows in {seconds} CPU seconds")


if __name__ == "__main__":
    main()
