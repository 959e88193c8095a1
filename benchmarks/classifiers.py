"""The block classifiers' held-out scores, and their robustness to changes that should not matter.

    python benchmarks/classifiers.py DATA SCRATCH [--only scores robustness slides unfamiliar]

DATA is laid out as in docs/public-data.md.
"""

import argparse
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from make_study import build_cohort_study
from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.core.splits import assign_grouped_folds
from morphoslide.core.tables import read_table, write_table
from morphoslide.extraction.caches import open_cache
from morphoslide.extraction.feature_batch import FeatureBatch
from morphoslide.model.bundle import Model
from morphoslide.model.methods import METHODS
from morphoslide.tissue.dataset import MemorySource, TrainingDataset
from morphoslide.tissue.scores import compute_balanced_accuracy
from morphoslide.workflow.inputs import TrainingFiles
from morphoslide.workflow.study_config import load_study
from runs import run_snakemake

SETS = ("ucsb_breast", "lung", "osteosarcoma", "colorectal")
BLOCK_METHODS = [name for name in METHODS if METHODS[name].encoder]
STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])


def restain_image(
    rgb: np.ndarray, haematoxylin: float = 1.25, eosin: float = 0.8, stains: np.ndarray = STAINS
) -> np.ndarray:
    density = -np.log((rgb + 1.0) / 256) @ np.linalg.inv(stains) * (haematoxylin, eosin, 1) @ stains
    return np.clip(256 * np.exp(-density) - 1, 0, 255).round().astype(np.uint8)


CHANGES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "flip": np.fliplr,
    "turn": np.rot90,
    "stain": restain_image,
}


def predict_held_out_classes(versions: list[TrainingDataset], method: str) -> np.ndarray:
    """Return each version's predicted classes, from models of the other patients' first version."""
    table = versions[0].table
    folds = assign_grouped_folds(table["label"].to_numpy(str), table["group"].to_numpy(str), 0)
    predicted = np.empty((len(versions), len(table)), int)
    for fold in np.unique(folds):
        model = Model.fit(versions[0].select_rows(folds != fold), Hyperparameters(method))
        is_test = folds == fold
        predictions = [
            model.predict(version.source.read_batches(version.table[is_test])) for version in versions
        ]
        predicted[:, is_test] = [prediction.probabilities.argmax(axis=1) for prediction in predictions]
    return predicted


@dataclass(frozen=True)
class Benchmark:
    data: Path
    scratch: Path
    methods: list[str]

    def get_table(self, name: str) -> Path:
        return self.data / "tissue" / name / "examples.tsv"

    def write_changed_table(self, name: str, change: str) -> Path:
        path = self.scratch / f"{name}-{change}/examples.tsv"
        examples = read_table(self.get_table(name))
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            for index, source in enumerate(examples["path"]):
                rgb = CHANGES[change](
                    np.asarray(Image.open(self.get_table(name).parent / source).convert("RGB"))
                )
                Image.fromarray(rgb).save(path.with_name(f"{index}.png"), compress_level=1)
            write_table(path, examples.assign(path=[f"{index}.png" for index in examples.index]))
        return path

    def load_dataset(self, table: Path, method: str = "context") -> TrainingDataset:
        study = self.scratch / table.parent.name
        run_snakemake(study, "nuclei", examples=table)
        with contextlib.chdir(study):
            dataset = TrainingFiles.from_study(load_study({"examples": str(table)}), "unet").read_dataset()
            return dataset.load_features(METHODS[method].describer, 2)

    def measure_scores(self) -> None:
        for name in SETS:
            for method in (name for name in self.methods if METHODS[name].describer.uses_nuclei):
                rows = []
                for seed in range(5):
                    run_snakemake(
                        self.scratch / name,
                        "evaluate",
                        examples=self.get_table(name),
                        method=method,
                        seed=seed,
                    )
                    rows.append(read_table(self.scratch / name / "results/evaluation/scores.tsv").iloc[0])
                scores = pd.DataFrame(rows)
                score = scores["balanced_accuracy"]
                unfamiliar = scores["fraction_unfamiliar"].mean()
                print(
                    f"{name} {method}: {score.mean():.3f} (SD {score.std():.3f}) unfamiliar {unfamiliar:.1%}",
                    flush=True,
                )

    def measure_robustness(self) -> None:
        for name in SETS:
            changed = [self.write_changed_table(name, change) for change in CHANGES]
            for method in self.methods if name == "lung" else ["context"]:
                tables = [self.get_table(name), *(changed if method == "context" else changed[-1:])]
                versions = [self.load_dataset(table, method) for table in tables]
                original, *rotated, stained = predict_held_out_classes(versions, method)
                truth = np.unique(versions[0].table["label"], return_inverse=True)[1]
                before, after = (
                    compute_balanced_accuracy(truth, predicted) for predicted in (original, stained)
                )
                rotation_summary = (
                    f"; flips and turns change {np.sum(rotated != original)} of {np.size(rotated)}"
                    if rotated
                    else ""
                )
                print(f"{name} {method}: {before:.3f}, restained {after:.3f}{rotation_summary}", flush=True)

    def measure_slides(self) -> None:
        """Compare the same fields as images and inside slides at 20x and 40x."""
        study = self.scratch / "cohort"
        if not study.exists():
            build_cohort_study(self.get_table("ucsb_breast"), study)
        run_snakemake(study, "nuclei")
        parts: list[FeatureBatch] = []
        for slide, blocks in read_table(study / "truth.tsv").groupby("slide_id"):
            with open_cache(study / f"results/nuclei/unet/{slide}.h5") as cache:
                parts += cache.read_batches(cache.squares.reset_index().merge(blocks)["index"].to_numpy())
        images = self.load_dataset(self.get_table("ucsb_breast"))
        in_slides = FeatureBatch.from_batches(parts).select_rows(
            np.argsort(np.argsort(images.table["patient_id"].to_numpy(str), kind="stable"))
        )
        as_images, as_blocks = predict_held_out_classes(
            [images, replace(images, source=MemorySource(images.table.index.to_numpy(), in_slides))],
            "context",
        )
        print(f"same label as image and inside a slide: {np.sum(as_images == as_blocks)} of {len(as_images)}")

    def measure_unfamiliar(self) -> None:
        dataset = self.load_dataset(self.get_table("colorectal"))
        for label in sorted(set(dataset.table["label"])):
            is_withheld = (dataset.table["label"] == label).to_numpy()
            model = Model.fit(dataset.select_rows(~is_withheld), Hyperparameters("context"))
            prediction = model.predict(dataset.source.read_batches(dataset.table[is_withheld]))
            print(f"{label} withheld: {prediction.unfamiliar.sum()} of {is_withheld.sum()} unfamiliar")


if __name__ == "__main__":
    parts = ["scores", "robustness", "slides", "unfamiliar"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--methods", nargs="+", choices=BLOCK_METHODS, default=BLOCK_METHODS)
    arguments = parser.parse_args()
    for part in arguments.only:
        getattr(
            Benchmark(arguments.data.resolve(), arguments.scratch.resolve(), arguments.methods),
            f"measure_{part}",
        )()
