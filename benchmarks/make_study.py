"""Assemble real H&E fields into Aperio slides, as a study directory that the pipeline can run.

    python benchmarks/make_study.py cohort DATA/tissue/ucsb_breast/examples.tsv OUTPUT
    python benchmarks/make_study.py speed DATA/nuclei/monuseg/index.tsv OUTPUT --side 20 --mpp 0.25

`cohort` writes one slide per patient, with one labelled field per 500 um block, alternately at 20x and 40x.
Two patients in three get an annotation, and truth.tsv has every block's label. `speed` writes one slide of
side x side blocks of tissue. The pixels are real, and their arrangement is synthetic.
"""

import argparse
import json
import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import shapely
import tifffile

from morphoslide.core.tables import write_table

BLOCK_UM = 500
TILE_PX = 240
GLASS_VALUE = 243

# The pixels of the block at a row and column, or None for glass.
type BlockSource = Callable[[int, int], np.ndarray | None]


def read_rgb(path: Path, scale: float) -> np.ndarray:
    """Read the image at `path`, resized by the factor `scale`."""
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    return cv2.resize(
        cv2.imread(str(path))[:, :, ::-1], None, fx=scale, fy=scale, interpolation=interpolation
    )


def read_block(path: Path, mpp: float, target_mpp: float) -> np.ndarray:
    """Read an image at `target_mpp`, cropped or mirrored to the size of a block."""
    side = round(BLOCK_UM / target_mpp)
    rgb = read_rgb(path, mpp / target_mpp)[:side, :side]
    return np.pad(rgb, ((0, side - rgb.shape[0]), (0, side - rgb.shape[1]), (0, 0)), mode="symmetric")


def split_tiles(bands: Iterator[np.ndarray], width: int) -> Iterator[np.ndarray]:
    """Yield the TIFF tiles of an image that arrives as horizontal `bands` of any height."""
    strip = np.empty((0, width, 3), np.uint8)
    for band in bands:
        strip = np.vstack([strip, band])
        while len(strip) >= TILE_PX:
            for x in range(0, width, TILE_PX):
                yield np.ascontiguousarray(strip[:TILE_PX, x : x + TILE_PX])
            strip = strip[TILE_PX:]
    for x in range(0, width if len(strip) else 0, TILE_PX):
        yield np.ascontiguousarray(strip[:, x : x + TILE_PX])


def generate_bands(
    get_block: BlockSource, row_count: int, column_count: int, side: int
) -> Iterator[np.ndarray]:
    """Yield each row of blocks, with every block resized to `side` pixels."""
    for row in range(row_count):
        band = np.full((side, column_count * side, 3), GLASS_VALUE, np.uint8)
        for column in range(column_count):
            if (rgb := get_block(row, column)) is not None:
                resized = cv2.resize(rgb, (side, side), interpolation=cv2.INTER_AREA)
                band[:, column * side : (column + 1) * side] = resized
        yield band


def write_slide(path: Path, get_block: BlockSource, row_count: int, column_count: int, mpp: float) -> None:
    """Write an Aperio file of JPEG tiles, with downsamples 1, 4 and 20."""
    block_px = round(BLOCK_UM / mpp)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for side in (block_px, block_px // 4, block_px // 20):
            tiff.write(
                split_tiles(generate_bands(get_block, row_count, column_count, side), column_count * side),
                shape=(row_count * side, column_count * side, 3),
                dtype=np.uint8,
                tile=(TILE_PX, TILE_PX),
                photometric="rgb",
                compression="jpeg",
                compressionargs={"level": 80},
                description=f"Aperio Image Library\r\nmosaic|AppMag = {round(10 / mpp)}|MPP = {mpp}",
                metadata=None,
            )


def write_annotations(path: Path, regions: list[tuple[str, shapely.Geometry]]) -> None:
    """Write pairs of a class and a geometry as QuPath GeoJSON, omitting empty geometries."""
    features = [
        {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(geometry),
            "properties": {"objectType": "annotation", "classification": {"name": label}},
        }
        for label, geometry in regions
        if not geometry.is_empty
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def write_config(study: Path, sheet_rows: list[dict]) -> None:
    write_table(study / "config/slides.tsv", pd.DataFrame(sheet_rows))
    (study / "config/config.yaml").write_text("slides: config/slides.tsv\n")


def build_cohort_study(table: Path, study: Path) -> None:
    examples = pd.read_csv(table, sep="\t", dtype={"patient_id": str})
    sheet_rows = []
    truth_rows = []
    for index, (patient_id, patient_examples) in enumerate(examples.groupby("patient_id")):
        slide_id = f"slide{index:02d}"
        mpp = 0.25 if index % 2 else 0.5
        side = round(BLOCK_UM / mpp)
        column_count = math.ceil(math.sqrt(len(patient_examples)))
        blocks = {}
        regions = []
        is_annotated = index % 3 != 2
        for position, example in enumerate(patient_examples.itertuples()):
            # A border of glass, one block wide, surrounds the fields.
            row = 1 + position // column_count
            column = 1 + position % column_count
            blocks[row, column] = read_block(table.parent / example.path, example.mpp, mpp)
            x = column * side
            y = row * side
            regions.append((example.label, shapely.box(x, y, x + side, y + side)))
            truth_rows.append(
                {"slide_id": slide_id, "annotated": is_annotated, "x": x, "y": y, "label": example.label}
            )
        path = f"slides/{slide_id}.svs"
        write_slide(
            study / path, lambda *key, blocks=blocks: blocks.get(key), column_count + 2, column_count + 2, mpp
        )
        annotation = f"slides/{slide_id}.geojson" if is_annotated else ""
        if annotation:
            write_annotations(study / annotation, regions)
        sheet_rows.append(
            {"slide_id": slide_id, "path": path, "patient_id": patient_id, "annotation": annotation}
        )
    write_config(study, sheet_rows)
    write_table(study / "truth.tsv", pd.DataFrame(truth_rows))


def build_speed_study(table: Path, study: Path, side: int, mpp: float) -> None:
    images = pd.read_csv(table, sep="\t")

    @lru_cache(maxsize=64)
    def read_image(index: int) -> np.ndarray:
        image = images.iloc[index]
        return read_block(table.parent / image["image"], image["mpp"], mpp)

    def get_block(row: int, column: int) -> np.ndarray:
        return read_image((row * side + column) % len(images))

    write_slide(study / "slides/speed.svs", get_block, side, side, mpp)
    write_config(study, [{"slide_id": "speed", "path": "slides/speed.svs"}])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=["cohort", "speed"])
    parser.add_argument("table", type=Path)
    parser.add_argument("study", type=Path)
    parser.add_argument("--side", type=int, default=20, help="speed: blocks along each side")
    parser.add_argument("--mpp", type=float, default=0.5, help="speed: microns per pixel")
    arguments = parser.parse_args()
    if arguments.kind == "cohort":
        build_cohort_study(arguments.table, arguments.study)
    else:
        build_speed_study(arguments.table, arguments.study, arguments.side, arguments.mpp)


if __name__ == "__main__":
    main()
