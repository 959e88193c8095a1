"""A study whose names look like markup and formulas, and serving a study's report."""

import fcntl
import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely

from morphoslide.core.grid import View
from morphoslide.slides.reader import open_slide
from morphoslide.synthetic.aperio import write_aperio
from studies import StudyDirectory

MARKUP = '<u>&"'
FORMULA = "=1+1"
SCRIPT = "</script><u>$x$"
CLASSES = sorted([MARKUP, FORMULA, SCRIPT])
UNSAFE_SLIDE_ID = f"{FORMULA}/{MARKUP}"


def add_edge_cases(study):
    """Add a missing slide, a patient's second slide with ink, a mislabelled region and a binary outcome."""
    slide = open_slide(study / "slides/synthetic03.svs", None)
    view = View.from_area(slide.area, 0.5)
    rgb = slide.read_region(view, view.box).rgb
    rgb[:, 600:1000] = rgb[:, 600:1000] * np.array([0.15, 0.5, 0.3])
    write_aperio(study / "slides/inked.svs", rgb, 0.5)
    path = study / "annotations/synthetic02.geojson"
    annotation = json.loads(path.read_text())
    first_region = annotation["features"][0]
    other_class_region = next(
        feature for feature in annotation["features"] if feature["properties"] != first_region["properties"]
    )
    mislabelled_centre = shapely.maximum_inscribed_circle(
        shapely.geometry.shape(first_region["geometry"])
    ).coords[0]
    annotation["features"].append(
        other_class_region
        | {"geometry": shapely.geometry.mapping(shapely.Point(mislabelled_centre).buffer(80))}
    )
    path.write_text(json.dumps(annotation))
    sheet = study.read_sheet().reset_index().assign(site=[MARKUP, FORMULA, FORMULA])
    sheet.loc[2, "slide_id"] = UNSAFE_SLIDE_ID
    sheet.loc[3, ["slide_id", "path", "patient_id", "site"]] = ["lost", f"{MARKUP}.svs", MARKUP, "Leeds"]
    sheet.loc[4, ["slide_id", "path", "patient_id", "site"]] = ["inked", "slides/inked.svs", "P03", "York"]
    sheet.to_csv(study / "config/slides.tsv", sep="\t", index=False)
    clinical = pd.read_csv(study / "config/clinical.tsv", sep="\t")
    clinical.assign(responded=[1, 0, 1]).to_csv(study / "config/clinical.tsv", sep="\t", index=False)
    config = study / "config/config.yaml"
    names = f"classes: {{tumour: '{MARKUP}', stroma: '{FORMULA}', necrosis: '{SCRIPT}'}}\n"
    config.write_text(config.read_text().replace("survival:\n", "survival:\n  outcome: responded\n") + names)


@pytest.fixture(scope="session")
def report(finished_study):
    """The report's directory, built once for all workers. Tests must not modify it."""
    study = StudyDirectory(finished_study.path.with_name("edge case study"))
    with study.path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not study.path.exists():
            add_edge_cases(finished_study.copy(study.path))
            study.run()
    return study / "results/report"


@contextmanager
def serve_report(study):
    """Run `morphoslide view` in `study`, and yield the URL of the report's directory."""
    command = [Path(sys.executable).with_name("morphoslide"), "view"]
    with subprocess.Popen(command, cwd=study, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip().removesuffix("index.html")
        finally:
            server.terminate()
