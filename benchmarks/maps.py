"""Accuracy of the default method's maps and class fractions, on real tissue that the model has not seen.

    python benchmarks/maps.py DATA SCRATCH [--only lung changes breast picture images patterns]

DATA is laid out as in docs/public-data.md. `changes` follows `lung`, and `picture` follows `breast`.
"""

import argparse
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
import tifffile
from matplotlib.figure import Figure
from matplotlib.patches import Patch, PathPatch
from matplotlib.path import Path as Outline
from openslide import OpenSlide
from PIL import Image

import morphoslide
from classifiers import SETS, restain_image
from map_study import build_map_study, score_map_study
from morphoslide.core.classes import assign_class_colours
from morphoslide.core.tables import read_table, write_table
from morphoslide.export.qupath import write_regions
from morphoslide.tissue.class_map import ClassMap
from runs import run_snakemake

MPP = 0.5


def read_pixels(path: Path) -> np.ndarray:
    slide = OpenSlide(path)
    return np.asarray(slide.read_region((0, 0), 0, slide.dimensions).convert("RGB"))


def read_regions(path: Path) -> list[tuple[str, shapely.Geometry]]:
    return [
        (
            feature["properties"]["classification"]["name"],
            shapely.geometry.shape(feature["geometry"]),
        )
        for feature in json.loads(path.read_text())["features"]
    ]


@dataclass(frozen=True)
class Benchmark:
    data: Path
    scratch: Path

    def build_study(self, name: str, table: Path, *, strokes: bool = False) -> Path:
        if not (self.scratch / name / "config").exists():
            build_map_study(table, self.scratch / name, strokes=strokes)
        return self.scratch / name

    def run_lung(self) -> None:
        table = self.data / "regions/luad/index.tsv"
        study = self.build_study("luad", table)
        strokes = self.build_study("luad-strokes", table, strokes=True)
        sheet = read_table(study / "config/slides.tsv", text=["annotation"])
        # The same slides with other annotations, so that they are segmented once.
        annotations = [path and str(strokes / path) for path in sheet["annotation"]]
        write_table(study / "config/strokes.tsv", sheet.assign(annotation=annotations))
        for name in ("strokes", "slides"):
            run_snakemake(study, "results/slides.tsv", slides=f"config/{name}.tsv")
            print(f"lung, {name}.tsv:", score_map_study(study), flush=True)

    def run_changes(self) -> None:
        """Measure the tumour fraction of the test slides, after changes that should not matter."""
        study = self.scratch / "luad"
        rows = []
        model = morphoslide.Model.load(study / "results/model.h5")
        for slide in sorted(study.glob("slides/test*.svs")):
            rgb = read_pixels(slide)
            mask = slide.with_suffix(".mask.json")
            (height, width) = rgb.shape[:2]
            ((_, tissue),) = read_regions(mask)
            versions = {
                "plain": (rgb, tissue),
                "more haematoxylin": (restain_image(rgb), tissue),
                "more eosin": (restain_image(rgb, 0.8, 1.25), tissue),
                "flipped": (rgb[::-1], shapely.affinity.affine_transform(tissue, [1, 0, 0, -1, 0, height])),
                "turned": (np.rot90(rgb), shapely.affinity.affine_transform(tissue, [0, 1, -1, 0, 0, width])),
            }
            rows.append({})
            for name, (changed, outline) in versions.items():
                (mask := self.scratch / "mask.json").write_text(shapely.to_geojson(outline))
                result = morphoslide.analyse(changed, model, mpp=MPP, mask=mask, threads=2)
                rows[-1][name] = result.indices["fraction_tumour"]
        fractions = pd.DataFrame(rows)
        shifts = fractions.drop(columns="plain").sub(fractions["plain"], axis=0)
        print(pd.DataFrame({"mean shift": shifts.mean(skipna=False), "largest": shifts.abs().max()}).round(3))

    def run_breast(self) -> None:
        """Hold each of the three patients out in turn. Unfamiliar area counts as wrong."""
        directory = self.data / "regions/bcss"
        fields = pd.read_csv(directory / "index.tsv", sep="\t")
        files = {name: [directory / path for path in fields[name]] for name in ("image", "mask")}
        write_table(
            table := self.scratch / "index.tsv",
            fields.assign(split="train", patient_id=fields.index, **files),
        )
        shutil.copy(directory / "classes.tsv", self.scratch)
        run_snakemake(study := self.build_study("bcss", table), "evaluate")
        held_out = read_table(study / "results/evaluation/held_out.tsv", text=["predicted"])
        correct_weight = held_out["weight"] * (
            (held_out["label"] == held_out["predicted"]) & ~held_out["unfamiliar"]
        )
        accuracy = (
            correct_weight.groupby(held_out["slide_id"]).sum() / held_out.groupby("slide_id")["weight"].sum()
        )
        print(f"breast: mean accuracy {accuracy.mean():.3f}", accuracy.round(3).tolist())
        print(read_table(study / "results/evaluation/composition.tsv").query("label == 'tumour'").round(3))

    def run_picture(self) -> None:
        """Plot docs/images/maps.jpg: every patient, with their publishers' labels and their held-out map."""
        study = self.scratch / "bcss"
        figure = Figure(figsize=(10, 7.4), layout="constrained")
        titles = "Breast cancer (TCGA)", "The publishers' labels", "Map, from the other two patients"
        for slide, panels in zip(
            sorted(study.glob("slides/*.svs")),
            figure.subplots(3, 3, height_ratios=(7.2, 5, 8.3)),
            strict=True,
        ):
            class_map = ClassMap.load(study / f"results/work/held_out/{slide.stem}.h5")
            write_regions(self.scratch / "map.json", class_map, (0, 0))
            colours = dict(zip(class_map.classes, assign_class_colours(class_map.classes), strict=True)) | {
                "Unfamiliar*": "grey"
            }
            left, top, right, bottom = read_regions(slide.with_suffix(".mask.json"))[0][1].bounds
            layers = [], read_regions(slide.with_suffix(".geojson")), read_regions(self.scratch / "map.json")
            for panel, layer, title in zip(panels, layers, titles, strict=True):
                panel.imshow(read_pixels(slide))
                panel.set(xlim=(left, right), ylim=(bottom, top), title=title, xticks=[], yticks=[])
                for label, region in layer:
                    rings = shapely.get_rings(shapely.get_parts(shapely.orient_polygons(region)))
                    outline = Outline.make_compound_path(
                        *(Outline(ring.coords, closed=True) for ring in rings)
                    )
                    panel.add_patch(PathPatch(outline, color=colours[label], alpha=0.5, linewidth=0))
            panels[0].set_xlabel(f"{(right - left) * MPP:.0f} µm")
            titles = "", "", ""
        handles = [Patch(color=colour, alpha=0.5) for colour in colours.values()]
        figure.legend(handles, colours, loc="outside lower center", ncols=len(colours), frameon=False)
        figure.savefig(self.scratch / "maps.jpg", dpi=100)

    def run_patterns(self) -> None:
        """Find patterns in all the lung fields, and name each after its majority class."""
        study = self.build_study("luad", self.data / "regions/luad/index.tsv")
        pairs = []
        sheet = read_table(study / "config/slides.tsv").drop(columns="annotation")
        write_table(study / "config/bare.tsv", sheet)
        run_snakemake(study, slides="config/bare.tsv")
        for name in sheet["slide_id"]:
            codes = tifffile.imread(study / f"results/patterns/{name}.ome.tif")
            annotation = study / f"slides/{name}.geojson"
            y, x = (np.indices(np.multiply(codes.shape, 4)) + 0.5) * 10
            if annotation.exists():
                truth = np.zeros(x.shape, int)
                classes = json.loads((study / "truth.json").read_text())["classes"]
                for label, region in read_regions(annotation):
                    truth[shapely.contains_xy(region, x, y)] = classes.index(label) + 1
            else:
                image = np.asarray(Image.open(study / f"slides/{name}.truth.png"))
                step = OpenSlide(study / f"slides/{name}.svs").dimensions[0] / image.shape[1]
                truth = image[
                    (y / step).astype(int).clip(max=len(image) - 1),
                    (x / step).astype(int).clip(max=image.shape[1] - 1),
                ]
            pairs.append(np.column_stack([codes.repeat(4, 0).repeat(4, 1)[truth > 0], truth[truth > 0]]))
        counts = pd.crosstab(*np.concatenate(pairs).T)
        print(f"patterns: {counts.loc[1:12].max(axis=1).sum() / counts.to_numpy().sum():.3f} of the area")

    def run_images(self) -> None:
        for name in SETS:
            run_snakemake(
                self.scratch / name, "evaluate", examples=self.data / "tissue" / name / "examples.tsv"
            )
            row = read_table(self.scratch / name / "results/evaluation/scores.tsv").iloc[0]
            print(
                f"{name}: {row['balanced_accuracy']:.3f}, unfamiliar {row['fraction_unfamiliar']:.1%}",
                flush=True,
            )


if __name__ == "__main__":
    parts = ["lung", "changes", "breast", "picture", "images", "patterns"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    for part in arguments.only:
        getattr(Benchmark(arguments.data.resolve(), arguments.scratch.resolve()), f"run_{part}")()
