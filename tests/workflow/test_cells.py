"""Cell types, their indices and their exports, through the workflow."""

import json
from dataclasses import replace

import anndata
import numpy as np
import pandas as pd
import pytest
import shapely

import morphoslide
from morphoslide.core.tables import read_table
from morphoslide.nuclei.columns import CELL_TYPES
from morphoslide.slides.tissue_map import TissueMap
from morphoslide.synthetic.render import render_field
from morphoslide.workflow.inputs import PointTrainingFiles
from morphoslide.workflow.study_config import load_study
from studies import ANNOTATED, SLIDES, UNANNOTATED


def build_point_features(table, names):
    return [
        {
            "type": "Feature",
            "geometry": {"type": "MultiPoint", "coordinates": nuclei[["x", "y"]].to_numpy().tolist()},
            "properties": {"objectType": "annotation", "classification": {"name": name}},
        }
        for name, nuclei in table.groupby(names)
    ]


def classify_by_size(table):
    return np.where(table["size"] > 40, "Large", "Small")


def annotate_by_size(study, slide, *, keep_regions):
    path = study / f"annotations/{slide}.geojson"
    table = morphoslide.read_nuclei(study / f"results/nuclei/unet/{slide}.h5")[::5]
    regions = json.loads(path.read_text())["features"] if keep_regions else []
    path.write_text(json.dumps(regions + build_point_features(table, classify_by_size(table))))


def test_default_run_finds_lymphocytes_and_tests_primary_indices(finished_study):
    slides = finished_study.read_slides()
    truth = read_table(finished_study / "truth.tsv").set_index("slide_id")
    # Necrosis is left out: its shrunken nuclei are often taken for lymphocytes, as docs/cell-types.md says.
    lymphocyte_counts = sum(
        slides[f"density_lymphocyte_in_{name}"] * slides[f"area_mm2_{name}"] for name in ("tumour", "stroma")
    )
    assert (lymphocyte_counts / slides["n_nuclei"]).tolist() == pytest.approx(
        truth["share_lymphocyte"].tolist(), abs=0.02
    )
    assert (slides["density_lymphocyte_in_stroma"] > 1.5 * slides["density_lymphocyte_in_tumour"]).all()
    assert (slides["share_epithelial_in_tumour"] > 0.85).all()
    tested = set(read_table(finished_study / "results/survival/cox.tsv")["index"])
    assert {"tumour_stroma_ratio", "density_lymphocyte_in_tumour", "fraction_necrosis"} <= tested
    assert len(tested) <= 12


def test_point_annotations_retrain_from_cache_and_reach_every_export(study):
    for slide in ANNOTATED:
        annotate_by_size(study, slide, keep_regions=True)
    (study / "region.geojson").write_text(shapely.to_geojson(shapely.box(0, 0, 700, 500)))
    for slide, dose in zip(SLIDES, ("1.5", "", "3"), strict=True):
        export_region = "region.geojson" if slide == UNANNOTATED else ""
        study.edit_sheet(slide, dose=dose, barcode="007", export_region=export_region)
    assert "segment" not in study.run(export_nuclei=True, export_anndata=True).rules
    assert read_table(study / "results/cell_types.tsv")["f1"].min() > 0.8
    assert "Cell types from your point annotations" in (study / "results/report/index.html").read_text()

    slides = study.read_slides()
    result = morphoslide.analyse(study / f"slides/{UNANNOTATED}.svs", study / "results/model.h5")
    assert np.mean(result.nuclei["cell_type"] == np.char.lower(classify_by_size(result.nuclei))) > 0.85
    assert result.indices == pytest.approx(
        slides.loc[UNANNOTATED, list(result.indices)].to_dict(), rel=1e-5, nan_ok=True
    )
    assert "density_lymphocyte" not in slides

    inside = result.nuclei.query("x <= 700 and y <= 500")
    collection = json.loads((study / f"results/qupath/nuclei/{UNANNOTATED}.geojson").read_text())
    exported = [feature["properties"] for feature in collection["features"]]
    assert [nucleus["measurements"]["nucleus_id"] for nucleus in exported] == inside.index.tolist()
    assert [(nucleus["classification"]["name"], nucleus["name"]) for nucleus in exported] == list(
        zip(inside["cell_type"], inside["tissue_class"], strict=True)
    )

    cells = anndata.read_h5ad(study / f"results/anndata/nuclei/{UNANNOTATED}.h5ad")
    pd.testing.assert_frame_equal(cells.obs, result.to_anndata().obs)
    np.testing.assert_allclose(cells.obsm["spatial"], result.nuclei[["x", "y"]] * 0.5)
    for name in ("slides", "patients"):
        cohort = anndata.read_h5ad(study / f"results/anndata/{name}.h5ad")
        np.testing.assert_allclose(cohort.to_df()["share_large"], slides["share_large"], rtol=1e-6)
        np.testing.assert_array_equal(cohort.obs["dose"], [1.5, np.nan, 3])
        assert cohort.obs["barcode"].tolist() == ["007"] * 3


def test_point_annotations_alone_train_model_that_another_study_applies(study):
    for slide in ANNOTATED:
        annotate_by_size(study, slide, keep_regions=False)
    assert "before and after training on points: lymphocyte" in study.run().text
    trained = study.read_slides()
    assert "fraction_tumour" not in trained
    assert trained.index[trained["used_in_training"]].tolist() == list(ANNOTATED)
    (study / "results/model.h5").rename(study / "types.h5")
    study.run("results/slides.tsv", "evaluate", model="types.h5")
    assert study.read_slides()["share_large"].tolist() == trained["share_large"].tolist()
    scores = read_table(study / "results/cell_types.tsv", text=["note"])
    assert scores["f1"].isna().all()
    assert scores["note"].str.contains("patients who trained the model").all()


def test_points_on_slide_that_fails_quality_checks_are_refused(study, monkeypatch):
    monkeypatch.chdir(study.path)
    annotate_by_size(study, ANNOTATED[0], keep_regions=False)
    path = study / f"results/work/tissue/{ANNOTATED[0]}.h5"
    replace(TissueMap.load(path), pixel_size_problem="Its scale is wrong.").save(path)
    with pytest.raises(ValueError, match=f"(?s){ANNOTATED[0]}.*Its scale is wrong"):
        PointTrainingFiles.from_study(load_study({"slides": "config/slides.tsv"})).read_training_data()
    study.edit_sheet(ANNOTATED[0], trusted="yes")
    point_files = PointTrainingFiles.from_study(load_study({"slides": "config/slides.tsv"}))
    assert len(point_files.read_training_data()[0].names) > 100


@pytest.mark.parametrize(
    ("classes", "expected"),
    [(("TIL", "Tumor", None), ["lymphocyte", "tumor", "unclassified"]), (("Nucleus",) * 3, list(CELL_TYPES))],
)
def test_imported_nuclei_keep_their_cell_types(tmp_path, classes, expected):
    rgb, labels = render_field("tumour", size_um=200)
    table = morphoslide.measure(rgb, labels, mpp=0.5).query("10 < x < 390 and 10 < y < 390")
    features = [
        {
            "geometry": shapely.Point(nucleus.x, nucleus.y).buffer(5).__geo_interface__,
            "properties": {"objectType": "detection", "classification": classes[int(nucleus.x // 134)]},
        }
        for nucleus in table.itertuples()
    ]
    (tmp_path / "a.geojson").write_text(json.dumps(features))
    result = morphoslide.analyse(
        rgb, mpp=0.5, nuclei=tmp_path / "a.geojson", cell_types={"til": "lymphocyte"}
    )
    assert result.nuclei["cell_type"].cat.categories.tolist() == expected
    if "tumor" in expected:
        assert np.mean(result.nuclei["cell_type"].cat.codes == result.nuclei["x"] // 134) > 0.99
        assert "pleomorphism" not in result.indices


def test_tumour_class_is_configurable_and_must_exist(finished_study):
    model = finished_study / "results/model.h5"
    rgb = render_field("necrosis")[0]
    result = morphoslide.analyse(rgb, model, mpp=0.5, tumour_class="Necrosis")
    assert result.indices["tumour_stroma_ratio"] > 0.95
    with pytest.raises(ValueError, match="`tumour_class` is 'cancer', but the classes are necrosis"):
        morphoslide.analyse(rgb, model, mpp=0.5, tumour_class="cancer")
