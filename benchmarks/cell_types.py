"""How well the cell types agree with dots that pathologists placed, before and after retraining from dots.

    python benchmarks/cell_types.py DATA SCRATCH [--split validation]

Dots and nuclei are matched one to one within 3 um and counts are pooled, so each F1 includes detection.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import morphoslide
from classifiers import restain_image
from morphoslide.core.tables import write_table
from morphoslide.nuclei.columns import CELL_TYPES
from runs import run_snakemake

MATCH_UM = 3


def read_fields(index: Path, split: str) -> list[dict]:
    fields = pd.read_csv(index, sep="\t").query("split == @split").to_dict("records")
    for field in fields:
        field["image"] = (index.parent / field["image"]).absolute()
        field["dots"] = pd.read_csv(index.parent / field["points"], sep="\t").replace({"other": "stromal"})
    return fields


def score_types(fields: list[dict], model: Path | None = None) -> dict[str, float]:
    pairs = []
    true_types = []
    predicted_types = []
    errors = []
    for field in fields:
        points = field["dots"]
        nuclei = morphoslide.analyse(field["image"], model, mpp=field["mpp"]).nuclei
        distance = cdist(points[["x", "y"]], nuclei[["x", "y"]]) * field["mpp"]
        point_indices, nucleus_indices = linear_sum_assignment(np.where(distance <= MATCH_UM, distance, 1e4))
        is_matched = distance[point_indices, nucleus_indices] <= MATCH_UM
        pairs += zip(
            points["type"].iloc[point_indices[is_matched]],
            nuclei["cell_type"].iloc[nucleus_indices[is_matched]],
            strict=True,
        )
        true_types = [*true_types, *points["type"]]
        predicted_types = [*predicted_types, *nuclei["cell_type"]]
        errors.append(
            abs((points["type"] == "lymphocyte").mean() - (nuclei["cell_type"] == "lymphocyte").mean())
        )
    f1 = {
        name: 2 * pairs.count((name, name)) / (true_types.count(name) + predicted_types.count(name))
        for name in CELL_TYPES
    }
    detection = 2 * len(pairs) / (len(true_types) + len(predicted_types))
    return f1 | {"mean": np.mean([*f1.values()]), "detection": detection, "share error": np.mean(errors)}


def measure_restaining(fields: list[dict]) -> dict[str, float]:
    """Return the largest change in any type's fraction of all the fields' nuclei."""
    counts = np.zeros((3, len(CELL_TYPES)))
    for field in fields:
        rgb = np.asarray(Image.open(field["image"]))
        for row, version in zip(
            counts, (rgb, restain_image(rgb), restain_image(rgb, 0.8, 1.25)), strict=True
        ):
            row += (
                morphoslide.analyse(version, mpp=field["mpp"])
                .nuclei["cell_type"]
                .value_counts(sort=False)
                .to_numpy()
            )
    fractions = counts / counts.sum(axis=1, keepdims=True)
    return {"restaining": np.abs(fractions - fractions[0]).max()}


def train_on_points(fields: list[dict], study: Path) -> Path:
    """Return the model of a study that is annotated with the points of `fields`."""
    study.mkdir(parents=True, exist_ok=True)
    for field in fields:
        features = [
            {
                "type": "Feature",
                "geometry": {"type": "MultiPoint", "coordinates": points[["x", "y"]].to_numpy().tolist()},
                "properties": {"objectType": "annotation", "classification": {"name": name}},
            }
            for name, points in field["dots"].groupby("type")
        ]
        (study / f"{field['image'].stem}.geojson").write_text(json.dumps(features))
    rows = [
        {"path": field["image"], "mpp": field["mpp"], "annotation": f"{field['image'].stem}.geojson"}
        for field in fields
    ]
    write_table(study / "slides.tsv", pd.DataFrame(rows))
    run_snakemake(study, "model", "evaluate", slides="slides.tsv")
    return study / "results/model.h5"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--split", default="test", help="of BRCA-M2C")
    arguments = parser.parse_args()
    breast = read_fields(arguments.data / "cells/brca_m2c/index.tsv", arguments.split)
    colon = read_fields(arguments.data / "cells/consep/index.tsv", "validation")
    rows = {
        f"BRCA-M2C {arguments.split}": score_types(breast) | measure_restaining(breast),
        "CoNSeP": score_types(colon) | measure_restaining(colon),
        "Half of CoNSeP": score_types(colon[1::2]),
        "The same, retrained on the other half": score_types(
            colon[1::2], train_on_points(colon[::2], arguments.scratch)
        ),
    }
    print(pd.DataFrame(rows).T.to_string(float_format="{:.3f}".format, na_rep=""))


if __name__ == "__main__":
    main()
