"""How planning, the cohort steps and one huge slide scale.

    python benchmarks/scale.py STUDY SCRATCH

STUDY is a finished study with a model, such as the demo. SCRATCH must not exist yet.
"""

import argparse
import contextlib
import json
import os
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile

from morphoslide.core.tables import read_table
from morphoslide.synthetic.render import render_field
from runs import measure_cost, read_stage_costs, run_snakemake

TILE_PX = 512


def write_study(directory: Path, slides: list[Path]) -> Path:
    (directory / "config").mkdir(parents=True)
    # One patient, because the slides are copies.
    rows = "".join(f"s{index}\t{path}\tP1\n" for index, path in enumerate(slides))
    (directory / "config/slides.tsv").write_text(f"slide_id\tpath\tpatient_id\n{rows}")
    (directory / "config/config.yaml").write_text("slides: config/slides.tsv\n")
    return directory


def time_dry_run(study: Path, scratch: Path) -> None:
    slide = study / read_table(study / "config/slides.tsv")["path"][0]
    directory = write_study(scratch / "thousand", [slide] * 1000)
    first, again = (
        run_snakemake(directory, "--dry-run", model=study / "results/model.h5").wall for _ in range(2)
    )
    print(f"dry run of 1,000 slides: {first:.1f} s, and {again:.1f} s the next time")


def measure_cohort_steps(study: Path, scratch: Path) -> None:
    """Measure the study's tabulate and report jobs, with its first slide repeated."""
    os.chdir(study)
    for count in (50, 500):
        output = scratch / f"cohort{count}"
        fingerprints = (
            next(Path("results/work/stamps", name).glob("?" * 20 + ".json"))
            for name in ("tabulate", "report")
        )
        tabulate, report = (json.loads(fingerprint.read_text()) for fingerprint in fingerprints)
        job = tabulate["job"]
        ids = [f"s{index}" for index in range(count)]
        job |= {
            "rows": [job["rows"][0] | {"slide_id": name, "patient_id": name} for name in ids],
            "summaries": dict.fromkeys(ids, str(study / next(iter(job["summaries"].values())))),
            "model": str(study / job["model"]),
        }
        page = output / "results/report/slides/s"
        page.parent.mkdir(parents=True)
        page.symlink_to(study / report["job"]["pages"][0])
        unused = {"survival": [], "evaluation": [], "pictures": None, "training": None}
        report["job"] |= {"pages": [str(page)] * count, "model": job["model"], **unused}
        for content in (tabulate, report):
            (output / "job.json").write_text(json.dumps(content))
            with contextlib.chdir(output):
                # Through a shell, since a process's peak memory starts at its parent's.
                shell = "sh", "-c", '"$@"; exit $?', "sh"
                measure_cost(
                    *shell, sys.executable, "-m", "morphoslide.workflow", "job.json", "--log", "job.log"
                )
            print(f"{content['step']} of {count} slides: {(output / 'job.log').read_text().splitlines()[-1]}")


def measure_huge_slide(scratch: Path) -> None:
    """Analyse 100,000 x 80,000 pixels at 40x in a single level: synthetic tumour with a border of glass."""
    height = 80_000
    width = 100_000
    mpp = 0.25
    tissue, glass = (
        imagecodecs.jpeg8_encode(
            np.ascontiguousarray(render_field(kind, size_um=TILE_PX * mpp, mpp=mpp)[0]), 70
        )
        for kind in ("tumour", "glass")
    )
    rows = -(-height // TILE_PX)
    columns = -(-width // TILE_PX)
    tiles = (
        tissue if abs(row / rows - 0.5) < 0.45 and abs(column / columns - 0.5) < 0.45 else glass
        for row, column in np.ndindex(rows, columns)
    )
    path = scratch / "huge.svs"
    tifffile.imwrite(
        path,
        tiles,
        shape=(height, width, 3),
        dtype=np.uint8,
        tile=(TILE_PX, TILE_PX),
        compression="jpeg",
        description=f"Aperio synthetic|MPP = {mpp}",
        metadata=None,
        bigtiff=True,
    )
    directory = write_study(scratch / "huge", [path])
    run_snakemake(directory)
    nuclei = read_table(directory / "results/slides.tsv")["n_nuclei"][0]
    print(f"huge slide: {nuclei:,} nuclei, at most {read_stage_costs(directory)[1]} MB on two cores")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", type=Path)
    parser.add_argument("scratch", type=Path)
    arguments = parser.parse_args()
    study = arguments.study.resolve()
    scratch = arguments.scratch.resolve()
    time_dry_run(study, scratch)
    measure_cohort_steps(study, scratch)
    measure_huge_slide(scratch)
