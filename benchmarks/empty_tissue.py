"""False nuclei per 500 x 500 um block, in tissue that has none.

    python benchmarks/empty_tissue.py DATA

The real crops are model-labelled as empty, from their pictures.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import morphoslide
from morphoslide.nuclei.segmenters import SEGMENTERS
from morphoslide.synthetic.render import render_field
from morphoslide.synthetic.scene import CLASSES

BLOCK_UM2 = 500**2
TILE = (0, 0, 224, 224)
# Kind, file, um per pixel, and the crop's left, top, right and bottom.
CROPS = [
    ("glass", "tissue/osteosarcoma/non_tumour/Case-3-A18-9485-39729_118.jpg", 0.5, (0, 512, 1024, 1024)),
    ("bone", "tissue/osteosarcoma/non_tumour/Case-3-A17-7799-34542_102.jpg", 0.5, (100, 560, 400, 748)),
    ("necrosis", "tissue/osteosarcoma/necrotic/Case-4-C24-13844-15938_112.jpg", 0.5, (0, 0, 448, 448)),
    ("necrosis", "regions/bcss/images/1019.jpg", 0.29, (2600, 0, 3072, 480)),
    ("mucus", "tissue/colorectal/MUC/MUC-TCGA-ACNVECVS_102.jpg", 0.5, TILE),
    ("mucus", "tissue/colorectal/MUC/MUC-TCGA-KQIELCRI_105.jpg", 0.5, TILE),
    ("mucus", "tissue/colorectal/MUC/MUC-TCGA-LGPQKMQE_110.jpg", 0.5, TILE),
    ("mucus", "tissue/colorectal/MUC/MUC-TCGA-TCLDSPCR_109.jpg", 0.5, TILE),
    ("fat", "tissue/colorectal/ADI/ADI-TCGA-AYIFLFLY_104.jpg", 0.5, (50, 0, 224, 224)),
    ("fat", "tissue/colorectal/ADI/ADI-TCGA-FVIQDKEG_110.jpg", 0.5, (0, 45, 224, 224)),
]


def read_fields(data: Path) -> Iterator[tuple[str, np.ndarray, float]]:
    for kind, file, mpp, box in CROPS:
        yield kind, np.asarray(Image.open(data / file).crop(box)), mpp
    for kind in ("glass", *CLASSES):
        yield "synthetic", render_field(kind, size_um=500, seed=1, nuclei=False)[0], 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    rows = []
    for kind, rgb, mpp in read_fields(parser.parse_args().data):
        labels_by_method = {method: morphoslide.segment(rgb, mpp=mpp, method=method) for method in SEGMENTERS}
        counts = {method: np.count_nonzero(np.unique(labels)) for method, labels in labels_by_method.items()}
        rows.append({"kind": kind, "blocks": rgb[..., 0].size * mpp**2 / BLOCK_UM2, **counts})
    totals = pd.DataFrame(rows).groupby("kind", sort=False).sum()
    totals.loc["all real"] = totals.drop("synthetic").sum()
    totals[list(SEGMENTERS)] = totals[list(SEGMENTERS)].div(totals["blocks"], axis=0).round()
    print(totals.round(2).to_string())


if __name__ == "__main__":
    main()
