"""Build a study from fields with pixel masks, and score its maps and class fractions on the test slides.

    python benchmarks/map_study.py build DATA/regions/luad/index.tsv STUDY [--strokes]
    snakemake --cores 2 --directory STUDY
    python benchmarks/map_study.py score STUDY

`build` puts the fields side by side, four to an Aperio slide, with their labelled pixels as its `mask`.
Slides of the `train` split get an annotation of every labelled pixel or, with --strokes, of three brush
strokes of 40 x 200 um per field. `score` prints one JSON line:

    accuracy      labelled area with its true class; unfamiliar or unclassified area counts as wrong
    iou           each class's intersection over union, pooled over the fields
    field_error   mean absolute error of the first class's fraction in each field, from the map
    slide_error   the same for each slide, from slides.tsv; a missing fraction counts as 1
"""

import argparse
import json
import math
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import shapely
from scipy import ndimage

from make_study import BLOCK_UM, GLASS_VALUE, read_rgb, write_annotations, write_config, write_slide

MPP = 0.5
BLOCK_PX = round(BLOCK_UM / MPP)
GAP_PX = 240
FIELDS_PER_SLIDE = 4
STROKES_PER_FIELD = 3
SCORE_STEP_PX = 4
MAX_GAP_UM = 10
UNKNOWN_CODE = 255


def read_field(directory: Path, row: pd.Series, mask_values: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return a field's pixels at `MPP`, and their class codes from 1, with 0 for unlabelled."""
    rgb = read_rgb(directory / row["image"], row["mpp"] / MPP)
    mask = cv2.imread(str(directory / row["mask"]), cv2.IMREAD_GRAYSCALE)
    mask = cv2.resize(mask, rgb.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    codes = np.select([mask == value for value in mask_values], range(1, len(mask_values) + 1))
    return rgb, codes.astype(np.uint8)


def trace_mask(mask: np.ndarray) -> shapely.Geometry:
    contours, hierarchy = cv2.findContours(mask.astype(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    rings = {index: contour[:, 0] + 0.5 for index, contour in enumerate(contours) if len(contour) > 2}
    parents = {index: hierarchy[0, index, 3] for index in rings}
    polygons = [
        shapely.Polygon(ring, [rings[hole] for hole in rings if parents[hole] == index]).buffer(0)
        for index, ring in rings.items()
        if parents[index] < 0
    ]
    return shapely.union_all(polygons).simplify(1)


def paint_strokes(shape: tuple[int, ...], boxes: list[list[int]], random: np.random.Generator) -> np.ndarray:
    strokes = np.zeros(shape, np.uint8)
    for x, y, width, height in boxes * STROKES_PER_FIELD:
        centre = random.uniform((x, y), (x + width, y + height))
        angle = random.uniform(0, np.pi)
        offset = np.array([np.cos(angle), np.sin(angle)]) * 80 / MPP
        start, end = np.int32([centre - offset, centre + offset]).tolist()
        cv2.line(strokes, start, end, 1, round(40 / MPP))
    return strokes > 0


def write_field_slide(
    path: Path, fields: list[tuple[np.ndarray, np.ndarray]]
) -> tuple[np.ndarray, list[list[int]]]:
    """Write `fields` side by side. Return the class codes, and each field's x, y, width and height."""
    lefts = np.cumsum([GAP_PX] + [rgb.shape[1] + GAP_PX for rgb, _ in fields]).tolist()
    row_count = math.ceil((max(len(rgb) for rgb, _ in fields) + 2 * GAP_PX) / BLOCK_PX)
    column_count = math.ceil(lefts[-1] / BLOCK_PX)
    pixels = np.full((row_count * BLOCK_PX, column_count * BLOCK_PX, 3), GLASS_VALUE, np.uint8)
    codes = np.zeros(pixels.shape[:2], np.uint8)
    boxes = []
    for left, (rgb, field_codes) in zip(lefts[:-1], fields, strict=True):
        height, width = field_codes.shape
        boxes.append([left, GAP_PX, width, height])
        window = np.s_[GAP_PX : GAP_PX + height, left : left + width]
        pixels[window] = rgb
        codes[window] = field_codes

    def get_block(row: int, column: int) -> np.ndarray:
        return pixels[row * BLOCK_PX :, column * BLOCK_PX :][:BLOCK_PX, :BLOCK_PX]

    write_slide(path, get_block, row_count, column_count, MPP)
    return codes, boxes


def build_map_study(table: Path, study: Path, *, strokes: bool = False) -> None:
    index = pd.read_csv(table, sep="\t", dtype={"patient_id": str})
    classes = pd.read_csv(table.with_name("classes.tsv"), sep="\t")
    random = np.random.default_rng(0)
    sheet_rows = []
    test_boxes = {}
    # A known patient's fields get separate slides.
    has_patients = "patient_id" in index
    groups = index.groupby(["split", "patient_id"] if has_patients else ["split"])
    for group_index, ((split, *_), group) in enumerate(groups):
        for start in range(0, len(group), FIELDS_PER_SLIDE):
            slide_id = f"{split}{len(sheet_rows):02d}"
            path = study / f"slides/{slide_id}.svs"
            rows = group[start : start + FIELDS_PER_SLIDE]
            fields = [read_field(table.parent, row, list(classes["value"])) for _, row in rows.iterrows()]
            codes, boxes = write_field_slide(path, fields)
            write_annotations(path.with_suffix(".mask.json"), [("tissue", trace_mask(codes > 0))])
            if split == "train":
                if strokes:
                    codes = codes * paint_strokes(codes.shape, boxes, random)
                regions = [
                    (label, trace_mask(codes == code)) for code, label in enumerate(classes["label"], 1)
                ]
                write_annotations(path.with_suffix(".geojson"), regions)
            else:
                cv2.imwrite(str(path.with_suffix(".truth.png")), codes[::SCORE_STEP_PX, ::SCORE_STEP_PX])
                test_boxes[slide_id] = boxes
            sheet_rows.append(
                {
                    "slide_id": slide_id,
                    "path": f"slides/{slide_id}.svs",
                    "patient_id": f"p{group_index}" if has_patients else slide_id,
                    "mask": f"slides/{slide_id}.mask.json",
                    "annotation": f"slides/{slide_id}.geojson" if split == "train" else "",
                }
            )
    write_config(study, sheet_rows)
    (study / "truth.json").write_text(json.dumps({"classes": list(classes["label"]), "fields": test_boxes}))


def rasterise_export(path: Path, shape: tuple[int, ...], classes: list[str]) -> np.ndarray:
    """Return class codes from 1. Gaps between smoothed outlines take the nearest region's class."""
    codes = np.zeros(shape, np.uint8)
    y, x = np.indices(shape) * SCORE_STEP_PX + 0.5
    for feature in json.loads(path.read_text())["features"]:
        label = feature["properties"].get("classification", {}).get("name")
        region = shapely.geometry.shape(feature["geometry"])
        shapely.prepare(region)
        codes[shapely.contains_xy(region, x, y)] = (
            classes.index(label) + 1 if label in classes else UNKNOWN_CODE
        )
    distance_um, nearest = ndimage.distance_transform_edt(
        codes == 0, MPP * SCORE_STEP_PX, return_indices=True
    )
    codes = codes[tuple(nearest)]
    return np.where((distance_um <= MAX_GAP_UM) & (codes != UNKNOWN_CODE), codes, 0)


def score_map_study(study: Path) -> dict:
    truth = json.loads((study / "truth.json").read_text())
    classes = truth["classes"]
    code_count = len(classes) + 1
    slides = pd.read_csv(study / "results/slides.tsv", sep="\t", index_col="slide_id")
    confusions = []
    slide_errors = []
    for slide_id, boxes in truth["fields"].items():
        expected = cv2.imread(str(study / f"slides/{slide_id}.truth.png"), cv2.IMREAD_GRAYSCALE)
        predicted = rasterise_export(study / f"results/qupath/{slide_id}.geojson", expected.shape, classes)
        for x, y, width, height in np.array(boxes) // SCORE_STEP_PX:
            pairs = (expected * code_count + predicted)[y : y + height, x : x + width]
            counts = np.bincount(pairs.ravel(), minlength=code_count**2)
            confusions.append(counts.reshape(code_count, code_count)[1:])
        expected_fraction = (expected == 1).sum() / (expected > 0).sum()
        error = abs(slides.loc[slide_id, f"fraction_{classes[0]}"] - expected_fraction)
        slide_errors.append(np.nan_to_num(error, nan=1))
    field_errors = [
        abs(matrix[0].sum() - matrix[:, 1].sum()) / matrix.sum() for matrix in confusions if matrix.any()
    ]
    pooled = np.sum(confusions, axis=0)
    correct = pooled[:, 1:].diagonal()
    iou = correct / np.maximum(1, pooled.sum(axis=1) + pooled[:, 1:].sum(axis=0) - correct)
    return {
        "accuracy": round(float(correct.sum() / pooled.sum()), 3),
        "iou": dict(zip(classes, iou.round(3).tolist(), strict=True)),
        "field_error": round(float(np.mean(field_errors)), 3),
        "slide_error": round(float(np.mean(slide_errors)), 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    actions = parser.add_subparsers(dest="action", required=True)
    build_parser = actions.add_parser("build")
    build_parser.add_argument("table", type=Path)
    build_parser.add_argument("study", type=Path)
    build_parser.add_argument("--strokes", action="store_true")
    actions.add_parser("score").add_argument("study", type=Path)
    arguments = parser.parse_args()
    if arguments.action == "build":
        build_map_study(arguments.table, arguments.study, strokes=arguments.strokes)
    else:
        print(json.dumps(score_map_study(arguments.study)))


if __name__ == "__main__":
    main()
