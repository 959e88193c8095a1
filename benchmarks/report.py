"""The cost of the cohort page for a large study, made by repeating the slides of a finished one.

python benchmarks/report.py demo SCRATCH

It needs Chromium on PATH, and a study with a model.
"""

import argparse
import resource
import shutil
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from morphoslide.core.classes import ClassRoles
from morphoslide.core.tables import read_table, write_table
from morphoslide.statistics.settings import SurvivalSettings
from morphoslide.study.settings import Settings
from morphoslide.synthetic.study import simulate_outcomes
from morphoslide.workflow.fingerprints import JobContext, UserFile
from morphoslide.workflow.jobs import report, survival

SLIDE_COUNT = 1000
SITE_COUNT = 25


def enlarge_study(results: Path, scratch: Path) -> report.Job:
    """Return the report job of `SLIDE_COUNT` patients, with synthetic sites and outcomes."""
    rng = np.random.default_rng(0)
    ids = [f"slide{index:04d}" for index in range(SLIDE_COUNT)]
    slides = (
        read_table(results / "slides.tsv")
        .query("status == 'ok'")
        .sample(SLIDE_COUNT, replace=True, random_state=0)
    )
    pages = [scratch / "report/slides" / name for name in ids]
    pages[0].parent.mkdir(parents=True)
    for page, original in zip(pages, slides["slide_id"], strict=True):
        page.symlink_to((results / "report/slides" / original).resolve())
    slides = slides.assign(slide_id=ids, patient_id=ids, site=rng.integers(SITE_COUNT, size=SLIDE_COUNT))
    write_table(scratch / "slides.tsv", slides)
    fractions = slides.filter(like="fraction_").iloc[:, 0].fillna(0).to_numpy()
    write_table(scratch / "clinical.tsv", simulate_outcomes(ids, fractions, rng))
    clinical = UserFile.from_path(scratch / "clinical.tsv")
    columns = SurvivalSettings(time="days", event="died")
    survival.Job(
        patients=scratch / "slides.tsv",
        clinical=clinical,
        survival=columns,
        roles=ClassRoles(),
        seed=0,
        risk_score=None,
        model=None,
        measurement_settings={},
        output_directory=scratch / "survival",
    ).run(JobContext())
    return report.Job(
        settings=Settings(),
        slides=scratch / "slides.tsv",
        pages=pages,
        survival=[scratch / "survival/cox.tsv"],
        model=results / "model.h5",
        training=None,
        evaluation=[],
        patterns=[],
        type_scores=None,
        pictures=None,
        figures=scratch / "report/figures",
        patients_known=True,
    )


def time_page_load(path: Path) -> float:
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        start = time.perf_counter()
        page.goto(path.resolve().as_uri())
        page.evaluate("new Promise(painted => requestAnimationFrame(() => setTimeout(painted)))")
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("scratch", type=Path, help="a directory that does not exist yet")
    arguments = parser.parse_args()
    job = enlarge_study(arguments.study / "results", arguments.scratch)
    start = time.process_time()
    job.run(JobContext())
    page = job.figures.with_name("index.html")
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    cpu_seconds = time.process_time() - start
    print(f"{SLIDE_COUNT} slides: written in {cpu_seconds:.1f} CPU-seconds, within {peak_mb:.0f} MB")
    print(f"{page.stat().st_size / 1e6:.1f} MB, opened in {time_page_load(page):.2f} s")


if __name__ == "__main__":
    main()
