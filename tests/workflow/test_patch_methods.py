import json
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import tifffile

from morphoslide.core.errors import InputError
from morphoslide.core.grid import Grid, View
from morphoslide.core.tables import read_table, write_table
from morphoslide.papers.patch_extraction import (
    PatchDescriber,
    describe_example,
    group_by_region,
    restore_patch_order,
)
from morphoslide.slides.reader import open_slide
from morphoslide.synthetic.aperio import write_aperio
from morphoslide.synthetic.render import render_field, render_scene
from morphoslide.synthetic.scene import CLASSES, compute_class_fractions, generate_necrotic_foci, make_scene
from studies import StudyDirectory, SubprocessStudy


def write_example(path, label, size_um, seed=0):
    cv2.imwrite(str(path), render_field(label, size_um=size_um, seed=seed)[0][..., ::-1])
    return {"path": str(path), "label": label, "mpp": 0.5}


def test_examples_alone_train_patch_method_that_maps_small_foci(tmp_path):
    study = StudyDirectory(tmp_path)
    examples = [
        write_example(tmp_path / f"{label}{seed}.png", label, 200, seed) | {"patient_id": f"P{seed // 2}"}
        for label in CLASSES
        for seed in range(6)
    ]
    write_table(study / "examples.tsv", pd.DataFrame(examples))
    regions, centres = generate_necrotic_foci(3, 150, seed=10)
    write_aperio(study / "foci.svs", render_scene(make_scene(regions, seed=10), 0.5)[0], 0.5)
    write_table(study / "config/slides.tsv", pd.DataFrame({"path": ["foci.svs"]}))
    experiments = {"patch_methods": ["patch-svm-linear"], "patch_classes": [["tumour", "stroma"]]}
    config = {"slides": "config/slides.tsv", "examples": "examples.tsv", "method": "patch-svm-rbf"}
    (study / "config/config.yaml").write_text(json.dumps(config | {"experiments": experiments}))

    targets = "results/slides.tsv", "results/experiments/patches.tsv"
    # The first plan must store every network before Snakemake lists their directory.
    planned_jobs = SubprocessStudy(study.path).plan_run(*targets).jobs
    run = study.run(*targets)

    assert run.jobs == planned_jobs
    assert not any("segment" in rule for rule in run.rules)
    slide = study.read_slides().loc["foci"]
    assert slide["fraction_necrosis"] == pytest.approx(compute_class_fractions(regions)["necrosis"], rel=0.2)
    assert np.isnan(slide["n_nuclei"])
    patches = read_table(study / "results/predictions/foci.tsv").set_index(["x", "y"])
    centre_patches = patches.loc[list(map(tuple, (centres // 40 * 80).astype(int)))]
    assert set(centre_patches["label"]) == {"necrosis"}
    table = read_table(study / "results/experiments/patches.tsv")
    assert table[["classes", "split", "folds"]].to_numpy().tolist() == [
        ["necrosis, stroma, tumour", "image", 18],
        ["necrosis, stroma, tumour", "patient", 3],
        ["stroma, tumour", "image", 12],
        ["stroma, tumour", "patient", 3],
    ]
    assert table["balanced_accuracy"].min() > 0.95


@pytest.mark.parametrize(("size_um", "corners"), [(40, [0]), (112, [32, 112]), (130, [50, 130])])
def test_example_patches_are_whole_and_centred(tmp_path, size_um, corners):
    squares, features = describe_example(
        Path(write_example(tmp_path / "a.png", "tumour", size_um)["path"]), 0.5
    )
    assert sorted(set(squares["x"])) == sorted(set(squares["y"])) == corners
    assert set(squares["width"]) == set(squares["height"]) == {80}
    pixels = cv2.imread(str(tmp_path / "a.png"))[corners[0] :, corners[-1] :][:80, :80, ::-1]
    np.testing.assert_allclose(features[len(corners) - 1, :6:2], pixels.mean(axis=(0, 1)), atol=0.3)


def test_example_smaller_than_patch_is_refused(tmp_path):
    with pytest.raises(InputError, match="smaller than one 40 um patch"):
        describe_example(Path(write_example(tmp_path / "a.png", "tumour", 30)["path"]), 0.5)


def test_damaged_tile_invalidates_only_its_region(tmp_path):
    path = write_aperio(tmp_path / "a.svs", render_field("stroma", size_um=960, mpp=1)[0], 1.0)
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        file.seek(tiff.pages.first.dataoffsets[5])  # in the first region, and in the others' halos
        file.write(bytes(200))
    slide = open_slide(path, None)
    view = View.from_area(slide.area, 1.0)
    squares = Grid(view, 40, 40).tabulate_squares(np.ones((960, 960)), view)
    regions = group_by_region(squares)
    features = restore_patch_order(regions, map(PatchDescriber(slide, view, view.box, squares), regions))
    assert np.array_equal(np.isnan(features).any(axis=1), (squares["row"] < 12) & (squares["column"] < 12))
