"""How the scanner's pixel size moves counts, sizes and shares of the same tissue.

    python benchmarks/pixel_size.py IMAGE... --mpp MPP --model MODEL

Each finely scanned image is resampled, and saved as a JPEG slide, at each pixel size.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from PIL import Image

import morphoslide
from morphoslide.synthetic.aperio import write_aperio

SCALES = (0.25, 0.23, 0.263, 0.3756, 0.46, 0.526)


def analyse_at_scale(image: Image.Image, mpp: float, scale: float, model: Path) -> dict[str, float]:
    size = [round(side * mpp / scale) for side in image.size]
    with TemporaryDirectory() as directory:
        write_aperio(
            path := Path(directory, "slide.svs"), np.asarray(image.resize(size, Image.LANCZOS)), scale
        )
        return morphoslide.analyse(path, model).indices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", type=Path, nargs="+")
    parser.add_argument("--mpp", type=float, required=True)
    parser.add_argument("--model", type=Path, required=True)
    args = parser.parse_args()
    for path in args.images:
        image = Image.open(path).convert("RGB")
        table = pd.DataFrame(
            {scale: analyse_at_scale(image, args.mpp, scale, args.model) for scale in SCALES}
        ).T
        fractions = table.filter(regex="^(fraction|share)_[a-z]+$")
        amounts = table[["n_nuclei", "median_nuclear_size"]]
        changes = (amounts / amounts.iloc[0] - 1).join(fractions - fractions.iloc[0])
        print(
            f"{path.name}, per cent or points from {SCALES[0]} um:",
            (100 * changes.iloc[1:]).round(1).to_string(),
            sep="\n",
        )


if __name__ == "__main__":
    main()
