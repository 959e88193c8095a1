"""Detect tissue in every real image and slide of a data directory, none with pen; print what is found.

Then count how often fields are called not H&E when joined, restained, or given other colours.

python benchmarks/tissue_masks.py DATA
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from PIL import Image

from morphoslide.core.errors import SlideError
from morphoslide.slides.detection import detect_tissue
from morphoslide.slides.reader import open_array, open_slide
from morphoslide.slides.tissue_map import Material

FIELDS_PER_SET = 20
MAX_SIDE_PX = 512
# Optical densities, from Ruifrok and Johnston.
HAEMATOXYLIN, EOSIN, DAB = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
BLUE_COUNTERSTAIN = np.array([0.72, 0.62, 0.31])


def describe_materials(path: Path, mpp: float | None) -> dict[str, float]:
    tissue_map = detect_tissue(open_slide(path, mpp))
    fractions = np.bincount(tissue_map.materials.ravel(), minlength=len(Material)) / tissue_map.materials.size
    codes = (Material.TISSUE, Material.PEN, Material.FOLD, Material.EDGE)
    return {code.name.lower(): round(float(fractions[code]), 4) for code in codes} | {
        "is_he": tissue_map.stain.is_he
    }


def recolour_field(rgb: np.ndarray, glass: np.ndarray) -> dict[str, np.ndarray]:
    """Return synthetically restained versions of an H&E field."""
    density = -np.log((rgb + 1.0) / (glass + 1))
    amounts = (density @ np.linalg.pinv([HAEMATOXYLIN, EOSIN])).clip(0)
    nuclei = amounts[..., :1]
    rest = amounts[..., 1:]
    densities = {
        "more haematoxylin": density + 0.25 * nuclei * HAEMATOXYLIN - 0.2 * rest * EOSIN,
        "more eosin": density - 0.2 * nuclei * HAEMATOXYLIN + 0.25 * rest * EOSIN,
    }
    for hue, counterstain in (("blue", BLUE_COUNTERSTAIN), ("purple", HAEMATOXYLIN)):
        for name, mean in (("no", 0), ("weak", 0.15), ("moderate", 0.4), ("strong", 1)):
            brown = mean * rest / max(rest.mean(), 0.05) * DAB
            densities[f"{hue} counterstain, {name} DAB"] = 0.6 * nuclei * counterstain + brown
    images = {name: (glass + 1) * np.exp(-values) - 1 for name, values in densities.items()}
    for order in ("BGR", "GRB", "RBG", "GBR", "BRG", "GGG"):
        images[order] = rgb[..., ["RGB".index(channel) for channel in order]]
    return {
        name: np.ascontiguousarray(image.clip(0, 255).round(), np.uint8) for name, image in images.items()
    }


def classify_stains(images: list[tuple[Path, float]]) -> list[tuple[str, bool]]:
    """Return each version of a sample of `images`, and whether it is classified as not H&E."""
    random = np.random.default_rng(0)
    calls = []
    chosen = [images[index] for index in random.permutation(len(images))[:FIELDS_PER_SET]]
    fields = [np.array(Image.open(path).convert("RGB"))[:MAX_SIDE_PX, :MAX_SIDE_PX] for path, _ in chosen]
    for rgb, (_, mpp) in zip(fields, chosen, strict=True):
        versions = recolour_field(rgb, detect_tissue(open_array(rgb, mpp)).glass)
        others = [cv2.resize(fields[index], rgb.shape[1::-1]) for index in random.choice(len(fields), 3)]
        versions["mosaic of four"] = np.hstack([rgb, *others])
        calls += [
            (name, not detect_tissue(open_array(image, mpp)).stain.is_he) for name, image in versions.items()
        ]
    return calls


def main(data: Path) -> None:
    sets = {}
    for table in sorted([*data.glob("tissue/*/examples.tsv"), *data.glob("*/*/index.tsv")]):
        rows = pd.read_csv(table, sep="\t").rename(columns={"image": "path"})
        sets[table.parent.name] = [(table.parent / row.path, row.mpp) for row in rows.itertuples()]
    print("set\timages\tmean_tissue\tno_tissue\twith_pen\twith_fold\tlost_to_artefacts\tnot_he")
    for name, images in sets.items():
        table = pd.DataFrame([describe_materials(*image) for image in images])
        counts = ((table.tissue == 0).sum(), (table.pen > 0).sum(), (table.fold > 0).sum())
        print(
            name,
            len(table),
            f"{table.tissue.mean():.2f}",
            *counts,
            f"{(table.pen + table.fold + table.edge).sum() / table.tissue.sum():.2%}",
            (~table.is_he).sum(),
            sep="\t",
        )
    for path in sorted((data / "slides").iterdir()):
        try:
            print(path.name, describe_materials(path, None))
        except SlideError as error:
            print(error)
    calls = [call for images in sets.values() for call in classify_stains(images)]
    by_version = pd.DataFrame(calls, columns=["version", "not_he"]).groupby("version", sort=False).not_he
    print(by_version.agg(fields="size", not_he="sum").to_csv(sep="\t"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    main(parser.parse_args().data)
