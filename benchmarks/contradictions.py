"""How often a faulty annotation is named, and a sound one blamed.

    python benchmarks/contradictions.py STUDY

STUDY has been run with `method: fine` and sound GeoJSON annotations. Each is corrupted in turn, in each way.
False alarms are also counted among sets of three sound slides, the fewest that can be judged.
"""

import argparse
import json
import os
import random
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import shapely
import yaml
from shapely.affinity import affine_transform

from morphoslide.annotations.labels import label_squares
from morphoslide.core.errors import InputError
from morphoslide.core.grid import ScanArea
from morphoslide.model.methods import FINE
from morphoslide.slides.tissue_map import TissueMap
from morphoslide.tissue.contradictions import find_contradicted_slides
from morphoslide.workflow.inputs import TrainingFiles
from morphoslide.workflow.study_config import load_study

MAX_TRIPLE_COUNT = 60


def read_features(path: Path) -> list[dict]:
    content = json.loads(path.read_text())
    return content["features"] if isinstance(content, dict) else content


def corrupt_features(features: list[dict], area: ScanArea) -> dict[str, list[dict]]:
    """Return faulty copies of the GeoJSON `features` of a slide that covers `area`, by fault."""
    geometries = [shapely.geometry.shape(feature["geometry"]) for feature in features]
    left, top, right, bottom = shapely.total_bounds(geometries)
    shift_px = 50 / area.mpp / 2**0.5
    matrices = {
        "y from the bottom": [1, 0, 0, -1, 0, area.height],
        "mirrored in place, x": [-1, 0, 0, 1, left + right, 0],
        "mirrored in place, y": [1, 0, 0, -1, 0, top + bottom],
        "shifted by 50 um": [1, 0, 0, 1, shift_px, shift_px],
        "shifted by 200 um": [1, 0, 0, 1, 4 * shift_px, 4 * shift_px],
        "halved": [0.5, 0, 0, 0.5, 0, 0],
    }
    copies = {
        fault: [
            feature | {"geometry": affine_transform(geometry, matrix).__geo_interface__}
            for feature, geometry in zip(features, geometries, strict=True)
        ]
        for fault, matrix in matrices.items()
    }
    labels = [feature["properties"]["classification"]["name"] for feature in features]
    largest = list(pd.Series(shapely.area(geometries)).groupby(labels).sum().nlargest(2).index)
    swapped = dict(zip(largest, largest[::-1], strict=True))
    copies["two classes swapped"] = [
        feature | {"properties": {"classification": {"name": swapped.get(label, label)}}}
        for feature, label in zip(features, labels, strict=True)
    ]
    return copies


def count_detections(files: TrainingFiles, directory: Path) -> pd.DataFrame:
    """Return the outcomes of each fault. Corrupted annotations are written to `directory`."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    annotation_path = directory / "annotation.geojson"
    labels_path = directory / "labels.h5"
    scale = FINE.get_grid_spacing(files.segmenting.mpp, files.block_px)
    for index, slide in enumerate(files.slides):
        tissue_map = TissueMap.load(slide.tissue)
        copies = corrupt_features(read_features(slide.annotation.path), tissue_map.area)
        copies["another slide's file"] = read_features(files.slides[index - 1].annotation.path)
        slides = [replace(other, labels=labels_path) if other is slide else other for other in files.slides]
        for fault, features in copies.items():
            annotation_path.write_text(json.dumps(features))
            try:
                label_squares(annotation_path, tissue_map, *scale, files.classes, area_weighted=True).save(
                    labels_path
                )
            except InputError:
                counts[fault]["refused"] += 1
                continue
            named = set(find_contradicted_slides(replace(files, slides=slides).read_dataset(), 0))
            counts[fault]["named" if slide.slide_id in named else "missed"] += 1
            counts[fault]["sound slides blamed"] += len(named - {slide.slide_id})
    table = pd.DataFrame(counts).reindex(["refused", "named", "missed", "sound slides blamed"]).T
    table.loc["all"] = table.sum()
    return table.fillna(0).astype(int)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", type=Path)
    os.chdir(parser.parse_args().study)
    files = TrainingFiles.from_study(load_study(yaml.safe_load(Path("config/config.yaml").read_text())))
    labelled = files.read_dataset()
    print(f"Named among all {len(files.slides)} sound slides: {find_contradicted_slides(labelled, 0)}")
    triples = list(combinations([slide.slide_id for slide in files.slides], 3))
    triples = random.Random(0).sample(triples, min(len(triples), MAX_TRIPLE_COUNT))
    alarm_count = sum(
        bool(find_contradicted_slides(labelled.select_rows(labelled.table["slide_id"].isin(triple)), 0))
        for triple in triples
    )
    print(f"False alarms in sets of three sound slides: {alarm_count} of {len(triples)}")
    with TemporaryDirectory() as directory:
        print(count_detections(files, Path(directory)).to_string())


if __name__ == "__main__":
    main()
