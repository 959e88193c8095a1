"""How often a slide's pixel size is rejected, correctly and falsely, and how counts fall in coarse scans.

    python benchmarks/scale_check.py rejections DATA
    python benchmarks/scale_check.py counts DATA

DATA holds real fields, listed with their `mpp` in KIND/SET/index.tsv or KIND/SET/examples.tsv.
Test splits are left out. Each field is resampled and saved as JPEG, to stand for a scan.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

import morphoslide
from morphoslide.quality.pixel_size import check_pixel_size
from morphoslide.slides.detection import detect_tissue
from morphoslide.slides.reader import open_array

SIDE_UM = 320
# Microns per pixel: the truth, the file's, and the one in use, which is the sheet's if they differ.
CASES = {
    "right": (0.5, 0.5, 0.5),
    "right, 10x": (1.0, 1.0, 1.0),
    "sheet rightly doubles": (1.0, 0.5, 1.0),
    "sheet rightly halves": (0.25, 0.5, 0.25),
    "sheet wrongly doubles": (0.25, 0.25, 0.5),
    "sheet wrongly halves": (0.5, 0.5, 0.25),
    "file states double": (0.25, 0.5, 0.5),
    "file states half": (1.0, 0.5, 0.5),
}
COARSE_MPP = (0.6, 0.65, 0.7, 0.8, 0.9, 1.0, 1.2)


def sample_fields(data: Path, count_per_set: int, seed: int) -> Iterator[tuple[str, np.ndarray, float]]:
    """Yield the set, pixels and scale of a sample of each set's fields, cropped to SIDE_UM."""
    for path in sorted([*data.glob("*/*/index.tsv"), *data.glob("*/*/examples.tsv")]):
        table = pd.read_csv(path, sep="\t").rename(columns={"path": "image"})
        table = table[table["split"] != "test"] if "split" in table else table
        # MoNuSeg's TCGA-HE images may not have their stated scale.
        table = table[~table["image"].str.contains("TCGA-HE-")]
        for row in table.sample(min(count_per_set, len(table)), random_state=seed).itertuples():
            side = round(SIDE_UM / row.mpp)
            yield path.parent.name, cv2.imread(str(path.parent / row.image))[:side, :side], row.mpp


def simulate_scan(bgr: np.ndarray, zoom: float) -> np.ndarray:
    method = cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC
    resized = cv2.resize(bgr, None, fx=zoom, fy=zoom, interpolation=method)
    jpeg = cv2.imencode(".jpg", resized, [cv2.IMWRITE_JPEG_QUALITY, 80])[1]
    return cv2.cvtColor(cv2.imdecode(jpeg, cv2.IMREAD_COLOR), cv2.COLOR_BGR2RGB)


def count_rejections(data: Path, count_per_set: int, seed: int) -> pd.DataFrame:
    rows = []
    for name, bgr, mpp in sample_fields(data, count_per_set, seed):
        # A small field is mirrored out, to give as many nuclei as a slide would.
        missing = [(0, round(SIDE_UM / mpp) - side) for side in bgr.shape[:2]]
        padded = np.pad(bgr, [*missing, (0, 0)], "symmetric")
        row: dict[str, object] = {"set": name, "fields": 1}
        for case, (true, stated, used) in CASES.items():
            slide = replace(open_array(simulate_scan(padded, mpp / true), used), file_mpp=stated)
            tissue_map = detect_tissue(slide)
            # Every field is H&E, and one that was taken for another stain would pass untested.
            row[case] = bool(
                check_pixel_size(slide, replace(tissue_map, stain=replace(tissue_map.stain, is_he=True)))
            )
        rows.append(row)
    table = pd.DataFrame(rows).groupby("set").sum()
    return table.T.assign(all=table.sum())


def count_nuclei(data: Path, count_per_set: int, seed: int) -> pd.DataFrame:
    """Count nuclei at each pixel size, relative to 0.5 um, in the fields that are at least that fine."""
    rows = [
        {"set": name}
        | {
            scan_mpp: morphoslide.segment(simulate_scan(bgr, mpp / scan_mpp), mpp=scan_mpp).max()
            for scan_mpp in (0.5, *COARSE_MPP)
        }
        for name, bgr, mpp in sample_fields(data, count_per_set, seed)
        if mpp <= 0.5
    ]
    table = pd.DataFrame(rows).groupby("set").sum()
    table.loc["all"] = table.sum()
    return table[list(COARSE_MPP)].div(table[0.5], axis=0).round(3).assign(nuclei=table[0.5])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["rejections", "counts"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--fields", type=int, default=10, help="of each set")
    parser.add_argument("--seed", type=int, default=4)
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    measure = count_rejections if arguments.measure == "rejections" else count_nuclei
    print(measure(arguments.data, arguments.fields, arguments.seed).to_string())
