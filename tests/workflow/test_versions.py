"""A pixel pass reruns only when its VERSION is incremented, so its results must not change otherwise.

If one of these fails and the change is intended, increment VERSION in the job's module. The test's next run
writes the new version's file in golden/; commit it, and delete the old one.
"""

import json
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest
import shapely
from openslide import OpenSlide

from morphoslide.nuclei.segmenters import IMPORTED, SEGMENTERS
from morphoslide.synthetic.aperio import write_aperio
from morphoslide.workflow.fingerprints import JobContext
from morphoslide.workflow.jobs import (
    describe_examples,
    describe_patches,
    detect_tissue,
    segment,
    segment_examples,
)
from morphoslide.workflow.study_config import load_study

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "released/format1"


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    """One slide as it is, resampled, masked, and with pen, blur and a dark edge beside it."""
    study_directory = tmp_path_factory.mktemp("golden")
    rgb = np.asarray(
        OpenSlide(FIXTURE_DIRECTORY / "slide.svs").read_region((0, 0), 0, (800, 800)).convert("RGB")
    )
    with_artefacts = np.hstack([rgb, cv2.GaussianBlur(rgb, (0, 0), 9), np.full_like(rgb, 243)])
    with_artefacts[:, 1700:1950] = (30, 120, 70)
    with_artefacts[:, 2200:2260] = 150
    write_aperio(study_directory / "marked.svs", with_artefacts, 0.5, lossless=True)
    (study_directory / "mask.json").write_text(shapely.to_geojson(shapely.Point(400, 400).buffer(300)))
    centres = np.loadtxt(FIXTURE_DIRECTORY / "nuclei.tsv", skiprows=1, usecols=(1, 2))
    (study_directory / "nuclei.json").write_text(
        f"[{','.join(shapely.to_geojson(shapely.buffer(shapely.points(centres), 6)))}]"
    )
    slide = FIXTURE_DIRECTORY / "slide.svs"
    rows = (
        f"plain,{slide},,,nuclei.json",
        f"masked,{slide},0.44,mask.json,nuclei.json",
        "marked,marked.svs,,,nuclei.json",
    )
    (study_directory / "slides.csv").write_text("\n".join(["slide_id,path,mpp,mask,nuclei", *rows]))
    (study_directory / "examples.csv").write_text(f"path,label,mpp\n{FIXTURE_DIRECTORY / 'field.png'},a,0.6")
    return study_directory


def compute_moments(path):
    """Return the size, weighted mean magnitude and standard deviation of each dataset at `path`."""
    moments = {}

    def add_dataset(name, node):
        if isinstance(node, h5py.Dataset) and node.size:
            values = node[()].astype(float)
            ramp = np.linspace(0.5, 1.5, values.shape[-1]) if values.ndim > 1 else 1  # sensitive to order
            moments[f"{path.stem}/{name}"] = [values.size, (np.abs(values) * ramp).mean(), values.std()]

    with h5py.File(path) as file:
        file.visititems(add_dataset)
    return moments


SLIDE_CASES = [{"slide": slide} for slide in ("plain", "masked", "marked")]
SEGMENTER_CASES = [{"slide": "plain", "segmenter": name} for name in (*SEGMENTERS, IMPORTED)]


@pytest.mark.parametrize(
    ("job_module", "output", "cases"),
    [
        (detect_tissue, "tissue", SLIDE_CASES),
        (segment, "nuclei", [*SEGMENTER_CASES, {"slide": "masked", "segmenter": "unet"}]),
        (describe_patches, "patches", SLIDE_CASES[:2]),
        (segment_examples, "nuclei", [{"segmenter": "unet"}]),
        (describe_examples, "patches", [{}]),
    ],
    ids=lambda value: getattr(value, "__name__", "").rpartition(".")[2],
)
def test_pixel_pass_matches_golden_file_of_its_version(
    study_directory, monkeypatch, job_module, output, cases
):
    monkeypatch.chdir(study_directory)
    study = load_study({"slides": "slides.csv", "examples": "examples.csv", "block_px": 300})
    actual = {}
    for wildcards in cases:
        if "slide" in wildcards:
            tissue_job = detect_tissue.Job.from_study(study, wildcards["slide"])
            if not tissue_job.tissue.exists():
                tissue_job.run(JobContext())
        job = job_module.Job.from_study(study, **wildcards)
        job.run(JobContext())
        moments = compute_moments(getattr(job, output))
        assert moments
        actual |= {f"{wildcards.get('segmenter', '')}/{name}": values for name, values in moments.items()}
    golden = Path(__file__).with_name("golden") / f"{job_module.Job.get_name()}-{job_module.Job.VERSION}.json"
    if not golden.exists():
        lines = (
            f"{json.dumps(name)}: {json.dumps([float(f'{v:.6g}') for v in actual[name]])}" for name in actual
        )
        golden.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        pytest.fail(f"{golden.name} was missing, and has been written.")
    # To a thousandth, which leaves room for other processors' rounding.
    expected = json.loads(golden.read_text())
    assert actual == {name: pytest.approx(values, rel=1e-3, abs=1e-6) for name, values in expected.items()}
