import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image

import morphoslide
from morphoslide import analysis
from morphoslide.api import cache_directory
from morphoslide.core.tables import write_table
from morphoslide.synthetic.aperio import write_aperio
from morphoslide.synthetic.render import render_field
from morphoslide.workflow.fingerprints import JobContext
from morphoslide.workflow.jobs import cross_validate, dictionary, label, score_types, segment_examples, train
from morphoslide.workflow.study_config import load_study
from studies import ANNOTATED

SHEET = "config/slides.tsv"
BLOCK_PX = 200  # that of the finished study


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    """One cache directory for this module. Copies of the study keep their slides' times, and so share it."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def train_in_study(study, shared_cache, monkeypatch):
    monkeypatch.chdir(study.path)

    def train_model(sheet=SHEET, **options):
        return morphoslide.train_model(sheet, block_px=BLOCK_PX, cache_directory=shared_cache, **options)

    return train_model


def read_sheet():
    return pd.read_csv(SHEET, sep="\t")


def load_config(**overrides):
    return load_study(yaml.safe_load(Path("config/config.yaml").read_text()) | overrides)


def run_job(step, config, **wildcards):
    step.Job.from_study(config, **wildcards).run(JobContext())


def assert_matches_pipeline_model(model):
    model.save("api_model.h5")
    assert Path("api_model.h5").read_bytes() == Path("results/model.h5").read_bytes()


def assert_matches_table(table, path):
    write_table(Path("api_table.tsv"), table)
    assert Path("api_table.tsv").read_text() == Path(path).read_text()


def annotate_nuclei_by_size(slide_id, *, keep_regions):
    nuclei = morphoslide.read_nuclei(f"results/nuclei/unet/{slide_id}.h5")[::5]
    points = [
        {
            "type": "Feature",
            "geometry": {"type": "MultiPoint", "coordinates": group[["x", "y"]].to_numpy().tolist()},
            "properties": {"objectType": "annotation", "classification": {"name": name}},
        }
        for name, group in nuclei.groupby(np.where(nuclei["size"] > 40, "Large", "Small"))
    ]
    path = Path(f"annotations/{slide_id}.geojson")
    regions = json.loads(path.read_text())["features"] if keep_regions else []
    path.write_text(json.dumps(regions + points))


def test_model_and_evaluation_match_pipeline(train_in_study):
    model = train_in_study(read_sheet().set_index("slide_id")[::-1])
    assert isinstance(model, morphoslide.Model)
    assert_matches_pipeline_model(model)
    assert set(model.evaluation) == {path.stem for path in Path("results/evaluation").glob("*.tsv")}
    for name, table in model.evaluation.items():
        assert_matches_table(table, f"results/evaluation/{name}.tsv")
    assert model.scores is model.evaluation["scores"]
    assert model.cell_type_scores is None


@pytest.mark.parametrize("keep_regions", [True, False])
def test_model_with_points_matches_pipeline(train_in_study, keep_regions):
    for slide_id in ANNOTATED:
        annotate_nuclei_by_size(slide_id, keep_regions=keep_regions)
    config = load_config(cell_types={"Large": "big"})
    run_job(train, config)
    run_job(score_types, config)
    model = train_in_study(cell_types={"Large": "big"})
    assert model.metadata.cell_types.names == ["big", "small"]
    assert bool(model.classes) == (model.scores is not None) == keep_regions
    assert_matches_pipeline_model(model)
    assert_matches_table(model.cell_type_scores, "results/cell_types.tsv")


def test_dictionary_model_with_examples_matches_pipeline(train_in_study, monkeypatch):
    lines = ["path,label,mpp,patient_id"]
    for seed, class_name in enumerate(["tumour", "stroma"] * 2):
        Image.fromarray(render_field(class_name, size_um=100, mpp=0.5, seed=seed)[0]).save(f"{seed}.png")
        lines.append(f"{seed}.png,{class_name},0.5,example{seed // 2}")
    Path("examples.csv").write_text("\n".join(lines))
    options = {"examples": "examples.csv", "method": "mkspm", "dictionary_size": 16, "seed": 3}
    config = load_config(**options)
    run_job(segment_examples, config, segmenter="unet")
    for slide_id in ANNOTATED:
        run_job(label, config, grid="blocks", slide=slide_id)
    for step in (dictionary, train, cross_validate):
        run_job(step, config)
    model = train_in_study(**options)
    assert_matches_pipeline_model(model)
    assert_matches_table(model.scores, "results/evaluation/scores.tsv")

    monkeypatch.setattr(cache_directory, "segment_examples", lambda *_: pytest.fail("segmented again"))
    assert_matches_pipeline_model(train_in_study(**options, evaluate=False))


def test_cache_directory_spares_unchanged_slides(train_in_study, study, monkeypatch):
    train_in_study(evaluate=False)
    extracted_files = []
    extract_features = analysis.extract_features

    def record_extraction(cache, *arguments, **options):
        extracted_files.append(cache.name)
        extract_features(cache, *arguments, **options)

    monkeypatch.setattr(analysis, "extract_features", record_extraction)
    study.edit_annotation(ANNOTATED[0])
    assert train_in_study(evaluate=False).scores is None
    assert not extracted_files

    os.utime(f"slides/{ANNOTATED[1]}.svs")
    train_in_study(evaluate=False)
    assert [name.partition(".")[0] for name in extracted_files] == [ANNOTATED[1]]


def test_training_without_cache_directory_writes_no_file(finished_study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sheet = pd.DataFrame(
        {
            "path": [finished_study / f"slides/{ANNOTATED[0]}.svs", "unannotated.svs"],
            "annotation": [finished_study / f"annotations/{ANNOTATED[0]}.geojson", None],
            "patient_id": [7, None],
        }
    )
    model = morphoslide.train_model(sheet)
    assert model.classes == ["necrosis", "stroma", "tumour"]
    assert "No patient can be held out" in model.scores.loc[0, "note"]
    assert not list(tmp_path.iterdir())


def test_duplicate_slides_are_refused(train_in_study):
    shutil.copy(f"slides/{ANNOTATED[0]}.svs", f"slides/{ANNOTATED[1]}.svs")
    with pytest.raises(morphoslide.InputError, match="same tissue under different patients"):
        train_in_study()


def test_slide_that_fails_quality_check_is_refused(train_in_study):
    rgb = render_field("tumour", size_um=300, mpp=0.5, seed=0)[0]
    write_aperio(Path(f"slides/{ANNOTATED[0]}.svs"), rgb[..., [1, 2, 0]].copy(), 0.5)
    with pytest.raises(morphoslide.InputError, match=f"Slide {ANNOTATED[0]} .*cannot be used"):
        train_in_study()


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"annotation": None}, {}, "no labels to train on"),
        ({"annotation": "absent.geojson"}, {}, "absent.geojson"),
        ({"path": ["a.svs", "b.svs", "c.svs"]}, {}, f"Slide {ANNOTATED[0]} .*a.svs does not exist"),
        ({"mask": "absent.geojson"}, {}, "absent.geojson cannot be read"),
        ({"mpp": "20x"}, {}, "`sheet`, line 2: mpp is '20x'"),
        ({}, {"method": "fien"}, "Did you mean `fine`"),
        ({}, {"method": "scspm"}, "for experiments only"),
        ({}, {"segmenter": "imported"}, "`nuclei` column of slide"),
        ({}, {"threads": 0}, "`threads` is 0"),
    ],
)
def test_train_model_reports_invalid_input(train_in_study, columns, options, message):
    with pytest.raises(morphoslide.InputError, match=message):
        train_in_study(read_sheet().assign(**columns), **options)
