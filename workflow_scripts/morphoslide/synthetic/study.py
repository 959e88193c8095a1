"""Write a synthetic study: slides, annotations, ground truth, and outcomes with a known effect."""

import json
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from morphoslide.core.tables import write_table
from morphoslide.synthetic.aperio import write_aperio
from morphoslide.synthetic.render import render_scene
from morphoslide.synthetic.scene import (
    CLASS_CODES,
    CLASSES,
    REGION_MPP,
    compute_class_fractions,
    generate_curved_regions,
    make_scene,
)

HAZARD_RATIO = 2.5  # per ten percentage points of necrosis
FOLLOW_UP_DAYS = 3650

CONFIG = """\
# A synthetic study: see README.txt.
slides: config/slides.tsv
"""
CLINICAL_CONFIG = """\
clinical: config/clinical.tsv
survival:
  patient: patient_id
  time: days
  event: died
  covariates: [age]
"""
README = f"""\
This study is synthetic. A program drew every slide and made up every patient and outcome.
It shows how morphoslide works. It says nothing about accuracy on real tissue, which is much harder.

truth.tsv has each slide's true share of tumour, necrosis and stroma, and of lymphocytes among its nuclei.
Where there is a clinical table, ten points more necrosis multiply the hazard of death by {HAZARD_RATIO}.
"""


def write_study(
    directory: Path,
    *,
    slides: int = 14,
    annotated: int = 5,
    size_um: float = 1600,
    clinical: bool = True,
    seed: int = 0,
) -> pd.DataFrame:
    """Write a study that is ready to run, and return its truth.tsv.

    Each slide is one patient's. The first `annotated` have annotations; every third is scanned at 40x.
    """
    rng = np.random.default_rng(seed)
    # The annotated slides get intermediate fractions, so that each of them contains every class.
    necrosis_fractions = sorted(np.linspace(0.06, 0.6, slides), key=lambda fraction: abs(fraction - 0.32))
    sheet = []
    truth_rows = []
    for index, necrosis in enumerate(necrosis_fractions):
        slide_id = f"synthetic{index + 1:02d}"
        mpp = 0.25 if index % 3 == 1 else 0.5
        tumour = (1 - necrosis) * rng.uniform(0.38, 0.66)
        slide_seed = int(rng.integers(2**31))
        regions = generate_curved_regions(size_um, necrosis=necrosis, tumour=tumour, seed=slide_seed)
        path = f"slides/{slide_id}.svs"
        annotation_path = f"annotations/{slide_id}.geojson" if index < annotated else ""
        scene = make_scene(regions, seed=slide_seed, inflammation=0.5 + slide_seed % 100 / 40)
        write_aperio(directory / path, render_scene(scene, mpp)[0], mpp)
        if annotation_path:
            write_annotation(directory / annotation_path, regions, mpp)
        sheet.append(
            {
                "slide_id": slide_id,
                "path": path,
                "patient_id": f"P{index + 1:02d}",
                "annotation": annotation_path,
            }
        )
        fractions = {
            f"fraction_{label}": fraction for label, fraction in compute_class_fractions(regions).items()
        }
        fractions["share_lymphocyte"] = (scene.nuclei["cell_type"] == "lymphocyte").mean()
        truth_rows.append({"slide_id": slide_id, "annotated": bool(annotation_path)} | fractions)
    truth = pd.DataFrame(truth_rows)
    config = CONFIG
    write_table(directory / "config/slides.tsv", pd.DataFrame(sheet))
    write_table(directory / "truth.tsv", truth)
    if clinical:
        patients = [row["patient_id"] for row in sheet]
        write_table(
            directory / "config/clinical.tsv", simulate_outcomes(patients, np.array(necrosis_fractions), rng)
        )
        config += CLINICAL_CONFIG
    (directory / "config/config.yaml").write_text(config)
    (directory / "README.txt").write_text(README)
    return truth


def simulate_outcomes(patients: list[str], necrosis: np.ndarray, rng: np.random.Generator) -> pd.DataFrame:
    """Simulate Weibull survival times whose hazard rises with the `necrosis` fraction. Age has no effect."""
    hazard = HAZARD_RATIO ** (10 * (necrosis - 0.3))
    days = np.ceil(1100 * np.sqrt(rng.exponential(size=len(patients)) / hazard)).astype(int)
    return pd.DataFrame(
        {
            "patient_id": patients,
            "age": rng.integers(45, 80, len(patients)),
            "days": np.minimum(days, FOLLOW_UP_DAYS),
            "died": (days <= FOLLOW_UP_DAYS).astype(int),
        }
    )


MIN_POLYGON_UM2 = 400  # smaller polygons and holes are omitted from annotations


def write_annotation(path: Path, regions: np.ndarray, mpp: float) -> Path:
    """Write `regions` to `path` as GeoJSON polygons with holes, in the pixels of a slide at `mpp`."""
    features = [
        {
            "type": "Feature",
            "geometry": {
                "type": "Polygon",
                "coordinates": [_convert_to_ring(contour, mpp) for contour in polygon],
            },
            "properties": {"objectType": "annotation", "classification": {"name": label}},
        }
        for label in CLASSES
        for polygon in _trace_polygons(regions == CLASS_CODES[label])
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def _trace_polygons(mask: np.ndarray) -> list[list[np.ndarray]]:
    contours, hierarchy = cv2.findContours(mask.view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    parent = {
        index: hierarchy[0, index, 3]
        for index, contour in enumerate(contours)
        if cv2.contourArea(contour) * REGION_MPP**2 >= MIN_POLYGON_UM2
    }
    return [
        [contours[outer], *(contours[hole] for hole in parent if parent[hole] == outer)]
        for outer in parent
        if parent[outer] < 0
    ]


def _convert_to_ring(contour: np.ndarray, mpp: float) -> list[list[float]]:
    points = (cv2.approxPolyDP(contour, 0.75, closed=True)[:, 0] + 0.5) * REGION_MPP / mpp
    return [*points.tolist(), points[0].tolist()]
