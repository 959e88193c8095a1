"""After any sequence of a user's edits, a study's tables are those of a fresh run.

For a longer search: EDIT_ROUNDS=20 EDIT_SEED=1 pytest -s tests/workflow/test_edits.py
"""

import json
import os
import random
import shutil

from morphoslide.core.tables import write_table
from morphoslide.synthetic.aperio import write_aperio
from morphoslide.synthetic.render import render_field
from studies import ANNOTATED, StudyDirectory

ROUNDS = int(os.environ.get("EDIT_ROUNDS", 1))
SEED = int(os.environ.get("EDIT_SEED", 0))
METHODS = ["fine", "context", "mkspm", "patch-svm-linear"]
CLASSES = [{}, {"stroma": "other"}, {"stroma": "tumour"}, {"necrosis": "dead", "tumour": "alive"}]


class StudyEditor:
    """Random edits, each of which leaves a valid study. ANNOTATED[0] always keeps its annotation."""

    def __init__(self, study, backup_directory, seed):
        self.study = study
        self.backup_directory = backup_directory
        self.random = random.Random(seed)
        self.config = {"slides": "config/slides.tsv", "block_px": 200, "dictionary_size": 16}
        shutil.copy(study / "results/model.h5", study / "frozen.h5")
        shutil.copytree(study / "annotations", backup_directory / "annotations")
        self.write_config()

    def write_config(self):
        config = self.config
        if "model" in config:
            config = {"slides": config["slides"], "model": "frozen.h5"}
        (self.study / "config/config.yaml").write_text(json.dumps(config))

    def choose_editable_slide(self):
        return self.random.choice(
            [slide for slide in self.study.read_sheet().index if slide != ANNOTATED[0]] or [None]
        )

    def add_slide(self):
        name = f"added{self.random.randrange(2)}"
        tissue_class = self.random.choice(["tumour", "stroma"])
        pixels = render_field(tissue_class, size_um=400, mpp=0.5, seed=self.random.randrange(2**32))[0]
        write_aperio(self.study / f"slides/{name}.svs", pixels, 0.5)
        os.utime(self.study / f"slides/{name}.svs", (1e9, 1e9))
        self.study.edit_sheet(name, path=f"slides/{name}.svs", patient_id=self.random.choice(["P01", "P09"]))

    def swap_slides(self):
        sheet = self.study.read_sheet()
        while len(unannotated_paths := sheet["path"][sheet["annotation"] == ""]) < 2:
            self.add_slide()
            sheet = self.study.read_sheet()
        first, second = (self.study / path for path in self.random.sample(list(unannotated_paths), 2))
        temporary_path = first.rename(self.backup_directory / "swapped")
        second.rename(first)
        temporary_path.rename(second)

    def exclude_or_include_slide(self):
        if slide := self.choose_editable_slide():
            self.study.edit_sheet(
                slide, exclude="" if self.study.read_sheet().loc[slide].get("exclude") else "yes"
            )

    def remove_slide(self):
        if slide := self.choose_editable_slide():
            write_table(self.study / "config/slides.tsv", self.study.read_sheet().drop(slide).reset_index())

    def edit_annotation(self):
        name = f"annotations/{self.random.choice(ANNOTATED)}.geojson"
        features = json.loads((self.backup_directory / name).read_text())["features"]
        classes = ["tumour", "stroma", "necrosis"]
        names = dict(zip(classes, self.random.sample(classes, 3), strict=True))
        for feature in features:
            classification = feature["properties"]["classification"]
            classification["name"] = names[classification["name"]]
        (self.study / name).write_text(json.dumps(features))
        os.utime(self.study / name, (1e9, 1e9))

    def edit_classes(self):
        self.config["classes"] = self.random.choice(CLASSES)

    def switch_method(self):
        self.config["method"] = self.random.choice(METHODS)

    def switch_model(self):
        if self.config.pop("model", None) is None:
            self.config["model"] = True

    def delete_results(self):
        results = sorted(path for path in (self.study / "results").rglob("*") if path.is_file())
        for path in self.random.sample(results, 4):
            path.unlink()

    def delete_snakemake_metadata(self):
        shutil.rmtree(self.study / ".snakemake", ignore_errors=True)

    def plan_run(self):
        self.study.plan_run()

    def build_one_target(self):
        self.study.run(
            self.random.choice(["nuclei", "results/slides.tsv", f"results/predictions/{ANNOTATED[0]}.tsv"])
        )


EDITS = [
    StudyEditor.add_slide,
    StudyEditor.swap_slides,
    StudyEditor.exclude_or_include_slide,
    StudyEditor.remove_slide,
    StudyEditor.edit_annotation,
    StudyEditor.edit_classes,
    StudyEditor.switch_method,
    StudyEditor.switch_model,
    StudyEditor.delete_results,
    StudyEditor.delete_snakemake_metadata,
    StudyEditor.plan_run,
    StudyEditor.build_one_target,
]


def hash_tables(study, has_frozen_model):
    checksums = study.hash_files("results/**/*.tsv") | study.hash_files("results/qupath/*.geojson")
    # The last trained model is retained, with its training.tsv.
    ignored_names = {"outdated", "previous", "edited", *(["training.tsv"] if has_frozen_model else [])}
    return {path: digest for path, digest in checksums.items() if not ignored_names.intersection(path.parts)}


def test_random_edits_give_same_tables_as_fresh_run(study, tmp_path):
    editor = StudyEditor(study, tmp_path, SEED)
    for round_index in range(ROUNDS):
        edits = editor.random.sample(EDITS, len(EDITS) if round_index == 0 else editor.random.randint(1, 5))
        print(round_index, [edit.__name__ for edit in edits], flush=True)
        for edit in edits:
            edit(editor)
            editor.write_config()
        study.run()
        ignore_outputs = shutil.ignore_patterns("results", "logs", ".snakemake")
        fresh = StudyDirectory(
            shutil.copytree(study.path, tmp_path / f"fresh{round_index}", ignore=ignore_outputs)
        )
        fresh.run()
        assert (
            hash_tables(study, "model" in editor.config) == hash_tables(fresh, "model" in editor.config) != {}
        )
        assert not (study / "results/UNFINISHED.txt").exists()
        assert not study.plan_run().jobs
