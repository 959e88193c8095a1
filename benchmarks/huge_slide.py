"""Peak memory of surveying a 100,000 x 80,000 slide with one level, made of one repeated synthetic tile.

python benchmarks/huge_slide.py --mpp 0.25
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile

from morphoslide.synthetic.render import render_field

SHAPE = (80_000, 100_000, 3)
TILE_PX = 512
SURVEY = """
import pathlib, sys
from morphoslide.slides.reader import open_slide
from morphoslide.slides.detection import detect_tissue
slide = open_slide(pathlib.Path(sys.argv[1]), float(sys.argv[2]))
print("tissue fraction", detect_tissue(slide).tissue.mean())
"""


def write_slide(path: Path, mpp: float) -> None:
    """Write a disc of tissue on glass. All tissue tiles point at the same bytes, so the file is small."""
    tissue = render_field("tumour", size_um=TILE_PX * mpp, mpp=mpp, seed=0)[0]
    rows, columns = np.indices([-(-side // TILE_PX) for side in SHAPE[:2]])
    kinds = (np.hypot(rows - rows.mean(), columns - columns.mean()) < 0.4 * len(rows)).ravel().astype(int)
    tiles = [imagecodecs.jpeg8_encode(tile, 70) for tile in (np.full_like(tissue, 243), tissue)]
    stored = iter(tiles + [b""] * (len(kinds) - 2))
    tifffile.imwrite(path, stored, shape=SHAPE, dtype=np.uint8, tile=(TILE_PX, TILE_PX), compression="jpeg")
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        for name in ("TileOffsets", "TileByteCounts"):
            tag = tiff.pages.first.tags[name]
            tag.overwrite(np.take(tag.value, kinds).tolist())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mpp", type=float, default=0.25)
    mpp = parser.parse_args().mpp
    with tempfile.TemporaryDirectory() as directory:
        write_slide(Path(directory, "huge.tif"), mpp)
        subprocess.run([sys.executable, "-c", SURVEY, Path(directory, "huge.tif"), str(mpp)], check=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"peak {usage.ru_maxrss / 1024:.0f} MB, {usage.ru_utime + usage.ru_stime:.0f} CPU-seconds")
