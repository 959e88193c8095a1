"""The patch classifiers' figures in docs/patches.md.

python benchmarks/patches.py table OUT DATA/tissue/osteosarcoma/examples.tsv [--classes viable necrotic]
python benchmarks/patches.py maps OUT DATA/regions/bcss
python benchmarks/patches.py foci OUT
python benchmarks/patches.py coherence DATA/tissue/osteosarcoma/examples.tsv
"""

import argparse
import json
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.core.networks import Weights
from morphoslide.core.tables import read_table, write_table
from morphoslide.extraction.feature_batch import FeatureBatch
from morphoslide.model.bundle import Model
from morphoslide.model.methods import METHODS, PATCHES
from morphoslide.nuclei.segmenters import SegmentationSettings
from morphoslide.papers.coding import learn_sparse_dictionary
from morphoslide.papers.patch_classifiers import (
    ATOMS_PER_CLASS,
    MAX_SIGNALS_PER_CLASS,
    compute_coherences,
    penalise_shared_atoms,
    remove_shared_atoms,
)
from morphoslide.papers.patch_extraction import describe_example
from morphoslide.papers.patch_features import PATCH_MPP, PATCH_PX
from morphoslide.papers.scorers import append_constant
from morphoslide.study.slide_sheet import read_example_sheet
from morphoslide.synthetic.aperio import write_aperio
from morphoslide.synthetic.render import render_scene
from morphoslide.synthetic.scene import compute_class_fractions, generate_necrotic_foci, make_scene
from morphoslide.synthetic.study import write_study
from morphoslide.tissue.dataset import MemorySource, TrainingDataset
from morphoslide.tissue.scores import compute_balanced_accuracy
from runs import run_snakemake

BCSS_MPP = 0.29
PATCH_METHODS = [name for name, method in METHODS.items() if method.grid is PATCHES]


def run_table(args: argparse.Namespace) -> pd.DataFrame:
    config = {"examples": str(args.examples.resolve()), "experiments": {"patch_classes": args.classes}}
    (args.out / "config").mkdir(parents=True, exist_ok=True)
    (args.out / "config/config.yaml").write_text(json.dumps(config))
    run_snakemake(args.out, "results/experiments/patches.tsv", cores=1)
    return read_table(args.out / "results/experiments/patches.tsv")


def run_maps(args: argparse.Namespace) -> pd.DataFrame:
    """Map each region's tumour with a model of the other regions. A patch takes its majority class."""
    tables, parts = zip(*map(read_labelled_patches, sorted(args.regions.glob("images/*.jpg"))), strict=True)
    patches = pd.concat(tables, ignore_index=True)
    vectors = np.concatenate(parts)
    results = []
    source = MemorySource(
        patches.index.to_numpy(), FeatureBatch.from_vectors(vectors, patches["tissue_mm2"].to_numpy())
    )
    dataset = TrainingDataset(
        patches, source, PATCHES, SegmentationSettings("", Weights(), PATCH_MPP), PATCH_PX
    )
    args.out.mkdir(parents=True, exist_ok=True)
    for image, test_patches in patches.groupby("image"):
        area = test_patches["tissue_mm2"].to_numpy()
        truth = test_patches["label"].eq("tumour").to_numpy()
        panels = [
            paint_patches(image, test_patches, is_tumour) for is_tumour in (np.zeros_like(truth), truth)
        ]
        for method in PATCH_METHODS:
            model = Model.fit(dataset.select_rows(patches["image"] != image), Hyperparameters(method))
            prediction = model.predict(dataset.source.read_batches(test_patches))
            predicted = prediction.probabilities.argmax(axis=1) == model.classes.index("tumour")
            panels.append(paint_patches(image, test_patches, predicted))
            results.append(
                {
                    "region": Path(image).stem,
                    "method": method,
                    "balanced_accuracy": compute_balanced_accuracy(truth, predicted),
                    "dice": 2 * area[truth & predicted].sum() / (area[truth].sum() + area[predicted].sum()),
                    "true_share": np.average(truth, weights=area),
                    "found_share": np.average(predicted, weights=area),
                    "unfamiliar": np.average(prediction.unfamiliar, weights=area),
                }
            )
        cv2.imwrite(
            str(args.out / f"{Path(image).stem}.jpg"),
            np.vstack([np.hstack(panels[:4]), np.hstack(panels[4:])]),
        )
    return pd.DataFrame(results)


def read_labelled_patches(image: Path) -> tuple[pd.DataFrame, np.ndarray]:
    patches, vectors = describe_example(image, BCSS_MPP)
    mask = cv2.imread(str(image.parents[1] / f"masks/{image.stem}.png"), cv2.IMREAD_GRAYSCALE) > 127
    tumour = np.array(
        [
            mask[patch.y : patch.y + patch.height, patch.x : patch.x + patch.width].mean()
            for patch in patches.itertuples()
        ]
    )
    patches = patches.assign(
        label=np.where(tumour > 0.5, "tumour", "other"),
        share=np.maximum(tumour, 1 - tumour),
        image=str(image),
        group=str(image),
        slide_id="",
        patient_id="",
    )
    return patches[patches["classifiable"]], vectors[patches["classifiable"]]


def paint_patches(image: str, patches: pd.DataFrame, is_selected: np.ndarray) -> np.ndarray:
    picture = cv2.imread(image)
    for patch in patches[is_selected].itertuples():
        picture[patch.y : patch.y + patch.height, patch.x : patch.x + patch.width, [0, 2]] //= 3
    scale = 400 / picture.shape[1]
    return cv2.resize(picture, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)


def run_foci(args: argparse.Namespace) -> pd.DataFrame:
    """Train on four annotated synthetic slides, then map two with 16 foci of 150 um, at 20x and at 40x."""
    write_study(args.out, slides=4, annotated=4, size_um=1200, clinical=False, seed=args.seed)
    sheet = read_table(args.out / "config/slides.tsv")
    truths = {}
    results = []
    for seed, (name, mpp) in enumerate({"foci20": 0.5, "foci40": 0.25}.items(), start=2 * args.seed):
        regions, centres = generate_necrotic_foci(4, 150, seed)
        write_aperio(
            args.out / f"slides/{name}.svs", render_scene(make_scene(regions, seed=seed), mpp)[0], mpp
        )
        sheet.loc[len(sheet)] = {"slide_id": name, "path": f"slides/{name}.svs", "patient_id": name}
        truths[name] = compute_class_fractions(regions)["necrosis"], centres / mpp
    write_table(args.out / "config/slides.tsv", sheet)
    for method in args.methods:
        run_snakemake(args.out, "results/slides.tsv", cores=1, method=method)
        slides = read_table(args.out / "results/slides.tsv").set_index("slide_id")
        for name, (fraction, centres) in truths.items():
            patches = read_table(args.out / f"results/predictions/{name}.tsv").query(
                "label == 'necrosis' and not unfamiliar"
            )
            offsets = centres[:, None] - patches[["x", "y"]].to_numpy()
            covered = ((offsets >= 0) & (offsets < patches[["width", "height"]].to_numpy())).all(axis=2)
            results.append(
                {
                    "method": method,
                    "slide": name,
                    "foci_found": covered.any(axis=1).sum(),
                    "area_error": slides.loc[name, "fraction_necrosis"] / fraction - 1,
                    "unfamiliar": slides.loc[name, "fraction_unfamiliar"],
                }
            )
    return pd.DataFrame(results)


def run_coherence(args: argparse.Namespace) -> pd.DataFrame:
    examples = read_example_sheet(args.examples)
    sparsity = Hyperparameters("patch-sparse").sparsity
    parts = [describe_example(row.path, row.mpp)[1] for row in examples]
    labels = np.repeat([row.label for row in examples], list(map(len, parts)))
    vectors = np.concatenate(parts)
    rows = append_constant((vectors - vectors.mean(axis=0)) / vectors.std(axis=0))
    rng = np.random.default_rng(0)
    signals = [rng.permutation(rows[labels == label])[:MAX_SIGNALS_PER_CLASS] for label in np.unique(labels)]
    separate = [learn_sparse_dictionary(values, ATOMS_PER_CLASS, sparsity, 0) for values in signals]
    variants = {
        "none": separate,
        "removal": remove_shared_atoms(separate, signals, sparsity),
        "penalty": penalise_shared_atoms(separate, signals, sparsity),
    }
    cosines = {
        name: np.concatenate(compute_coherences(dictionaries)) for name, dictionaries in variants.items()
    }
    return pd.DataFrame(
        {"incoherence": name, "mean": values.mean(), "over_0.95": np.mean(values > 0.95)}
        for name, values in cosines.items()
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    subparsers = {}
    for measure, paths in (
        (run_table, ["out", "examples"]),
        (run_maps, ["out", "regions"]),
        (run_foci, ["out"]),
        (run_coherence, ["examples"]),
    ):
        subparsers[measure] = commands.add_parser(measure.__name__.removeprefix("run_"))
        subparsers[measure].set_defaults(measure=measure)
        for name in paths:
            subparsers[measure].add_argument(name, type=Path)
    subparsers[run_table].add_argument(
        "--classes", nargs="+", action="append", default=[], help="a subset to compare too"
    )
    subparsers[run_foci].add_argument("--methods", nargs="+", default=PATCH_METHODS)
    subparsers[run_foci].add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(arguments.measure(arguments).round(3).to_string(index=False))
