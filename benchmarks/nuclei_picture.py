"""The picture in docs/nuclei.md: each segmenter's outlines on one field of a CC0 region.

python benchmarks/nuclei_picture.py DATA docs/segmenters.jpg
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from skimage.segmentation import find_boundaries

import morphoslide
from morphoslide.nuclei.segmenters import SEGMENTERS

REGION = "regions/bcss/images/1015.jpg"
MPP = 0.29
FIELD = np.s_[520:980, 230:690]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    rgb = np.asarray(Image.open(args.data / REGION))
    panels = []
    for method in SEGMENTERS:
        panel = rgb[FIELD].copy()
        panel[find_boundaries(morphoslide.segment(rgb, mpp=MPP, method=method)[FIELD], mode="inner")] = (
            255,
            255,
            0,
        )
        panel = np.pad(panel, ((30, 4), (4, 4), (0, 0)), constant_values=255)
        panels.append(
            cv2.putText(panel, method, (4, 22), cv2.FONT_HERSHEY_SIMPLEX, 0.7, (0, 0, 0), 1, cv2.LINE_AA)
        )
    picture = np.vstack([np.hstack(panels[:2]), np.hstack(panels[2:])])
    Image.fromarray(picture).save(args.output, quality=60, optimize=True, subsampling=0)


if __name__ == "__main__":
    main()
