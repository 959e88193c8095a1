"""How counts of nuclei change as a field is faded or darkened, and when they are withheld.

    python benchmarks/stain_limit.py IMAGE...

Images are fields of tissue at 0.5 um a pixel. The changes multiply their optical density, and are synthetic.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from morphoslide.nuclei.protocol import StainLimit
from morphoslide.nuclei.segmenters import SegmentationSettings, load_weights
from morphoslide.slides.sample import TissueSample
from morphoslide.slides.stain import DEFAULT_GLASS

FACTORS = (1, 0.1, 0.15, 0.2, 0.3, 0.5, 1.5, 2, 3, 4)
MPP = 0.5
JPEG_QUALITY = 85


def count_nuclei(bgr: np.ndarray, factor: float) -> tuple[int, StainLimit]:
    """Return the count and the stain limit of `bgr` with its optical density multiplied by `factor`."""
    changed = ((DEFAULT_GLASS + 1) * ((bgr + 1.0) / (DEFAULT_GLASS + 1)) ** factor - 1).round().clip(0, 255)
    encoded = cv2.imencode(".jpg", changed.astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1]
    rgb = cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB)
    sample = TissueSample([rgb], [np.ones(rgb.shape[:2], bool)], np.full(3, DEFAULT_GLASS))
    finder = SegmentationSettings("unet", load_weights("unet"), MPP).prepare_segmenter(lambda: sample)
    return np.count_nonzero(np.unique(finder.find_nuclei(rgb))), finder.stain_limit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", type=Path, nargs="+")
    rows = []
    for path in parser.parse_args().images:
        bgr = cv2.imread(path)
        results = {factor: count_nuclei(bgr, factor) for factor in FACTORS}
        rows += [
            {"image": path.stem, "factor": factor, "ratio": count / results[1][0], "limit": limit.name}
            for factor, (count, limit) in results.items()
        ]
    table = pd.DataFrame(rows).round(2)
    print(table.pivot(index="image", columns="factor").to_string())
    changed = table[table["factor"] != 1]
    print(changed.groupby("limit")["ratio"].agg(["size", "min", "median", "max"]))


if __name__ == "__main__":
    main()
