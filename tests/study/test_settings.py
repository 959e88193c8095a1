import re
import shutil

import h5py
import pytest
import yaml

from morphoslide.annotations.labels import label_squares
from morphoslide.core.errors import InputError
from morphoslide.model.methods import METHODS
from morphoslide.planning.location import WORKFLOW
from morphoslide.slides.tissue_map import TissueMap
from morphoslide.study.settings import Settings, read_settings
from morphoslide.workflow.study_config import load_study


def test_config_file_documents_every_setting_with_its_default():
    lines = re.findall(
        r"^# ((?:\w+|  +[\w ]+):(?: \S+| [\[{].*[\]}])?)$",
        (WORKFLOW / "config/config.yaml").read_text(),
        re.MULTILINE,
    )
    documented_config = yaml.safe_load("\n".join(lines))
    assert set(documented_config) == set(Settings.model_fields)
    keys_without_default = {
        "slides",
        "examples",
        "model",
        "clinical",
        "survival",
        "segmenter_file",
        "classes",
    }
    keys_without_default |= {"sample_words", "qupath_crops", "risk_score"}
    keys_without_default |= {"tumour_class", "stroma_class", "cell_types"}
    assert read_settings(documented_config, METHODS).model_dump(
        exclude=keys_without_default
    ) == Settings().model_dump(exclude=keys_without_default)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"dictionary-size": 8}, "Did you mean `dictionary_size`"),
        ({"survival": {"covariate": []}}, "`survival`.*Did you mean `covariates`"),
        ({"method": "SMLSPM"}, "`method`.*Did you mean `smlspm`"),
        ({"mpp": 20}, "`mpp`.*not 20"),
        ({"mpp": True}, "`mpp`.*number"),
        ({"block_px": "big", "seed": -1}, "`block_px`.*\n.*`seed`"),
        ({"slides": "nowhere.tsv"}, "`slides`: there is no file nowhere.tsv"),
        ({"classes": {"Tumour": "a", "tumour": "b"}}, "two meanings"),
        ({"experiments": {"methods": ["fine"]}}, "`experiments.methods`: fine is not"),
        ({}, "no slides"),
    ],
)
def test_load_study_reports_invalid_key(config, message):
    with pytest.raises(InputError, match=message):
        load_study(config)


@pytest.fixture
def frozen_config(finished_study, tmp_path, monkeypatch):
    monkeypatch.chdir(finished_study.path)
    shutil.copy(finished_study / "results/model.h5", tmp_path)
    return {"slides": str(finished_study / "config/slides.tsv"), "model": str(tmp_path / "model.h5")}


def test_frozen_model_settings_replace_defaults(frozen_config):
    assert load_study(frozen_config).settings.block_px == 200
    assert load_study(frozen_config | {"block_px": 400, "mpp": 0.5}).settings.block_px == 400


@pytest.mark.parametrize(
    "change",
    [
        {"segmenter": "srcd"},
        {"mpp": 0.25},
        {"method": "mkspm"},
        {"classes": {"Tumour": "Ignore*"}},
        {"segmenter_file": __file__},
    ],
)
def test_frozen_model_rejects_conflicting_setting(frozen_config, change):
    with pytest.raises(InputError, match=f"`{next(iter(change))}"):
        load_study(frozen_config | change)


def test_model_of_newer_format_is_refused(frozen_config):
    with h5py.File(frozen_config["model"], "r+") as file:
        file.attrs["format_version"] = 99
    with pytest.raises(InputError, match=r"model\.h5 has format version 99"):
        load_study(frozen_config)


def test_class_renamed_with_asterisk_is_dropped(finished_study):
    tissue_map = TissueMap.load(finished_study / "results/work/tissue/synthetic01.h5")
    annotation = finished_study / "annotations/synthetic01.geojson"
    all_areas = label_squares(annotation, tissue_map, 0.5, 200, {}).areas
    labels = label_squares(annotation, tissue_map, 0.5, 200, {"Stroma": "Ignore*"})
    assert labels.areas.equals(all_areas[all_areas["label"] != "stroma"])
    assert set(labels.usage["label"]) == {"necrosis", "tumour"}


def test_annotation_under_results_is_refused(study, monkeypatch):
    study.edit_sheet("synthetic01", annotation="results/qupath/synthetic01.geojson")
    monkeypatch.chdir(study.path)
    with pytest.raises(InputError, match="which a run overwrites"):
        load_study({"slides": "config/slides.tsv"})
