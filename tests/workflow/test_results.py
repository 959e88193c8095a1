"""The results of whole runs, against the synthetic ground truth and against each other."""

import json
import shutil

import pandas as pd
import pytest
import shapely
import tifffile
from PIL import Image

import morphoslide
from morphoslide.core.tables import read_table, write_table
from morphoslide.synthetic.render import render_field
from morphoslide.tissue.class_map import ClassMap
from studies import ANNOTATED, SLIDES, UNANNOTATED, StudyDirectory

TABLE = "results/slides.tsv"
CLASSES = ("necrosis", "stroma", "tumour")
FRACTIONS = [f"fraction_{label}" for label in CLASSES]


def compute_max_fraction_error(study):
    truth = read_table(study / "truth.tsv").set_index("slide_id")
    return (study.read_slides().loc[UNANNOTATED, FRACTIONS] - truth.loc[UNANNOTATED, FRACTIONS]).abs().max()


def create_study(directory, slide, config=""):
    (directory / "config").mkdir(parents=True)
    (directory / "config/slides.tsv").write_text(f"path\n{slide}\n")
    (directory / "config/config.yaml").write_text(f"slides: config/slides.tsv\n{config}")
    return StudyDirectory(directory)


def test_unannotated_slide_gets_true_composition(finished_study):
    assert finished_study.read_slides()["used_in_training"].tolist() == [
        slide in ANNOTATED for slide in SLIDES
    ]
    assert compute_max_fraction_error(finished_study) < 0.03


@pytest.mark.parametrize("slide", SLIDES[1:])
def test_slide_row_agrees_with_map_and_nuclei(finished_study, slide):
    row = finished_study.read_slides().loc[slide]
    blocks = read_table(finished_study / f"results/predictions/{slide}.tsv")
    nuclei = morphoslide.read_nuclei(finished_study / f"results/nuclei/unet/{slide}.h5")
    class_map = ClassMap.load(finished_study / f"results/work/maps/{slide}.h5")
    assert blocks[[f"p_{label}" for label in CLASSES]].sum(axis=1).to_numpy() == pytest.approx(1, abs=1e-5)
    assert blocks["tissue_mm2"].sum() == pytest.approx(row.tissue_mm2)
    assert (row.n_nuclei, row.median_nuclear_size) == pytest.approx((len(nuclei), nuclei["size"].median()))
    with tifffile.TiffFile(finished_study / f"results/maps/{slide}.ome.tif") as file:
        codes = file.asarray()
        image = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]
    assert json.loads(image["Description"]) == dict(zip("1234", [*CLASSES, "unfamiliar"], strict=True))
    assert image["Pixels"]["PhysicalSizeX"] == 20
    nucleus_codes = codes[(nuclei.y * row.mpp // 20).astype(int), (nuclei.x * row.mpp // 20).astype(int)]
    for code, label in enumerate(CLASSES, 1):
        area = class_map.tissue_mm2[codes == code].sum()
        inside = nucleus_codes == code
        assert row[f"fraction_{label}"] == pytest.approx(
            area / class_map.tissue_mm2[codes < 4].sum(), rel=1e-5
        )
        assert row[f"nuclear_density_{label}"] == pytest.approx(inside.sum() / area, rel=1e-5)
        assert row[f"median_nuclear_size_{label}"] == pytest.approx(nuclei["size"][inside].median())


def test_outlines_and_features_share_ids_and_coordinates(finished_study):
    path = finished_study / f"results/nuclei/unet/{SLIDES[1]}.h5"
    mpp = 0.25
    nuclei = morphoslide.read_nuclei(path)
    outlines = morphoslide.read_outlines(path)
    assert shapely.area(outlines[nuclei.index].to_numpy()) * mpp**2 == pytest.approx(
        nuclei["size"].to_numpy()
    )
    assert shapely.get_coordinates(shapely.centroid(outlines)) == pytest.approx(nuclei[["x", "y"]].to_numpy())
    assert shapely.equals(morphoslide.read_outlines(path, slice(101, 203)), outlines[101:203]).all()
    assert morphoslide.read_nuclei(path, slice(101, 203)).equals(nuclei.iloc[101:203])


@pytest.mark.parametrize(
    ("method", "segmenter", "target"),
    [
        ("smlspm", "mrgc", "all"),
        ("context", "unet", "all"),
        ("mkspm", "unet", TABLE),
        ("patch-svm-linear", "unet", TABLE),
    ],
)
def test_other_methods_find_the_composition(study, method, segmenter, target):
    study.run(target, method=method, segmenter=segmenter, dictionary_size=32)
    assert compute_max_fraction_error(study) < 0.1
    squares = read_table(study / f"results/predictions/{UNANNOTATED}.tsv").query("not unfamiliar")
    areas = squares.groupby("label")["tissue_mm2"].sum()
    assert study.read_slides().loc[UNANNOTATED, FRACTIONS].tolist() == pytest.approx(
        (areas / areas.sum()).tolist(), rel=1e-5
    )


def test_frozen_model_gives_same_predictions_in_other_study_on_one_core(finished_study, tmp_path):
    other_study = create_study(
        tmp_path, finished_study / f"slides/{UNANNOTATED}.svs", "model: frozen.h5\nexport_nuclei: true"
    )
    shutil.copy(finished_study / "results/model.h5", other_study / "frozen.h5")
    assert not other_study.run(cores=1).rules & {"dictionary", "train", "label"}
    for pattern in (f"results/predictions/{UNANNOTATED}.tsv", f"results/nuclei/unet/{UNANNOTATED}.h5"):
        assert other_study.hash_files(pattern) == finished_study.hash_files(pattern) != {}
    exported = (other_study / f"results/qupath/nuclei/{UNANNOTATED}.geojson").read_text()
    assert exported.count('"detection"') == other_study.read_slides().loc[UNANNOTATED, "n_nuclei"]


def test_study_without_labels_has_nuclear_indices_and_report(finished_study, tmp_path):
    study = create_study(tmp_path, finished_study / f"slides/{UNANNOTATED}.svs")
    study.run()
    row = study.read_slides().loc[UNANNOTATED]
    reference_row = finished_study.read_slides().loc[UNANNOTATED]
    assert row.n_nuclei == pytest.approx(reference_row.n_nuclei, rel=0.005)
    assert row.tissue_mm2 == pytest.approx(reference_row.tissue_mm2)
    assert (study / "results/report/index.html").exists()
    assert "needs labels" in study.expect_refusal("model").text


def test_example_images_train_model_that_requires_matching_block_size(study):
    rows = []
    (study / "images").mkdir()
    for seed, label in enumerate(CLASSES * 8):
        Image.fromarray(render_field(label, size_um=100, mpp=0.5, seed=seed)[0]).save(
            study / f"images/{seed}.png"
        )
        rows.append({"path": f"{seed}.png", "label": label, "mpp": 0.5, "patient_id": f"E{seed // 3}"})
    write_table(study / "images/examples.tsv", pd.DataFrame(rows))
    write_table(study / "config/slides.tsv", study.read_sheet().loc[[UNANNOTATED]].reset_index())
    run = study.run(TABLE, "evaluate", examples="images/examples.tsv")
    assert [job for job in run.jobs if "segment" in job[0]] == [("segment_examples", None)]
    assert compute_max_fraction_error(study) < 0.1
    held_out = read_table(study / "results/evaluation/held_out.tsv", text=["predicted"])
    assert (len(held_out), set(held_out["width"])) == (len(rows), {200})
    assert held_out["predicted"].tolist() == held_out["label"].tolist()
    study.run(TABLE, examples="images/examples.tsv", method="context")
    assert compute_max_fraction_error(study) < 0.1
    refusal = study.expect_refusal(examples="images/examples.tsv", block_px=1000, method="context")
    assert "Set `block_px: 200`" in refusal.text
    assert not refusal.jobs
    assert "Set `block_px: 200`" in study.expect_refusal(model="results/model.h5", block_px=1000).text


def test_default_run_is_scored_on_held_out_patients(finished_study):
    scores = read_table(finished_study / "results/evaluation/scores.tsv")
    assert scores[["method", "segmenter", "split"]].to_numpy().tolist() == [["fine", "unet", "patient"]]
    assert scores["balanced_accuracy"][0] > 0.9
    assert scores["share_error"][0] < 0.03
    # Each fold has seen a single patient, whose stain is not the other's.
    assert scores["fraction_unfamiliar"][0] < 0.02
    assert (finished_study / f"results/report/slides/{ANNOTATED[0]}/held_out.png").exists()
    assert (
        'value="held_out"'
        in (finished_study / f"results/report/slides/{ANNOTATED[0]}/index.html").read_text()
    )
    held_out = read_table(finished_study / "results/evaluation/held_out.tsv")
    assert held_out.groupby("patient_id")["fold"].nunique().tolist() == [1, 1]


def test_experiments_compare_methods_segmenters_and_poolings(study):
    grid = (
        "{dictionary_sizes: [16], training_sizes: [5, 10], repeats: 2, segmenters: [otgr], patch_methods: []}"
    )
    with (study / "config/config.yaml").open("a") as config:
        config.write(f"experiments: {grid}\n")
    study.run("experiments")
    scores = read_table(study / "results/experiments/scores.tsv")
    assert scores.groupby("table").size().to_dict() == {
        "methods": 5 * 2 * 2,
        "segmenters": 2 * 2 * 2,
        "poolings": 3 * 2,
    }
    assert scores.groupby("method")["balanced_accuracy"].max().min() > 0.7
    assert (study / "results/experiments/methods.svg").exists()
