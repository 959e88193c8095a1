"""How restaining and blur move nuclear density and size, and how much blurred tissue is left out.

    python benchmarks/robustness.py SLIDE...

Each slide gives a few fields of 500 um from all over its tissue. The changes to them are synthetic.
"""

import argparse
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

import morphoslide
from classifiers import restain_image
from morphoslide.core.grid import Box, View
from morphoslide.slides.detection import detect_tissue
from morphoslide.slides.reader import open_slide

FIELD_COUNT = 2
SIDE_PX = 1000
MPP = 0.5
# Other shades of H&E than those that the segmenter balances.
SHADES = np.array([[0.56, 0.72, 0.41], [0.22, 0.80, 0.56], [0.23, -0.7, 0.68]])
CHANGES = {
    "none": np.asarray,
    "more haematoxylin": restain_image,
    "more eosin": lambda rgb: restain_image(rgb, 0.8, 1.25),
    "more haematoxylin, other shades": partial(restain_image, stains=SHADES),
    "more eosin, other shades": lambda rgb: restain_image(rgb, 0.8, 1.25, SHADES),
    **{
        f"blur of {um} um": partial(cv2.GaussianBlur, ksize=(0, 0), sigmaX=um / MPP)
        for um in (0.4, 0.5, 0.6, 0.7, 1, 2, 3)
    },
}


def analyse_field(rgb: np.ndarray) -> morphoslide.Result | None:
    """Analyse `rgb`. Return None if it is excluded, or rejected as out of focus."""
    try:
        result = morphoslide.analyse(rgb, mpp=MPP)
    except morphoslide.InputError:
        return None
    return None if "focus" in result.reason else result


def measure_changes(path: Path) -> dict[tuple[str, str], float]:
    slide = open_slide(path, None)
    view = View.from_area(slide.area, MPP)
    points = detect_tissue(slide).sample_points
    centres = view.from_level0(
        points[len(points) // (2 * FIELD_COUNT) :: len(points) // FIELD_COUNT][:FIELD_COUNT]
    )
    corners = (
        np.clip(centres - SIDE_PX / 2, 0, (view.width - SIDE_PX, view.height - SIDE_PX)).astype(int).tolist()
    )
    rgb = np.hstack([slide.read_region(view, Box(x, y, SIDE_PX, SIDE_PX)).rgb for x, y in corners])
    results = {name: analyse_field(change(rgb)) for name, change in CHANGES.items()}
    row = {}
    original = results["none"]
    for name, result in results.items():
        row[name, "left out"] = 1.0
        if result and original:
            blur = result.quality["blur_mm2"]
            row[name, "left out"] = blur / (blur + result.indices["tissue_mm2"])
            for short, index in (("density", "nuclear_density"), ("size", "median_nuclear_size")):
                row[name, short] = result.indices[index] / original.indices[index] - 1
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("slides", type=Path, nargs="+")
    table = 100 * pd.DataFrame({path.stem: measure_changes(path) for path in parser.parse_args().slides})
    table["median"] = table.median(axis=1)
    print("Per cent:", table.to_string(float_format="{:.1f}".format, na_rep=""), sep="\n")


if __name__ == "__main__":
    main()
