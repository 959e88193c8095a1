"""Other programs' file layouts, and the area in the denominator of densities, tested through `analyse`."""

import json

import numpy as np
import pytest
import shapely
from skimage.measure import regionprops

import morphoslide
from morphoslide.commands._check_slides import check_slides
from morphoslide.commands._findings import Findings
from morphoslide.synthetic.aperio import write_aperio
from morphoslide.synthetic.render import render_field
from morphoslide.workflow.study_config import load_study

MPP = 0.5
RGB, TRUTH = render_field("tumour", size_um=300, mpp=MPP)
OUTLINES = np.array(
    [
        shapely.MultiPoint(region.coords[:, ::-1] + 0.5).convex_hull.buffer(0.5, quad_segs=1)
        for region in regionprops(TRUTH)
        if region.area > 20
    ]
)
TYPE_CODES = {"Neoplastic": 1, "Connective": 3}
TYPES = np.where(np.arange(len(OUTLINES)) % 3, "Neoplastic", "Connective")
SEARCHED = shapely.box(40, 80, 340, 400)
SEARCHED_MM2 = SEARCHED.area * (MPP / 1000) ** 2


def build_feature(geometry, kind="detection", **properties):
    return {"geometry": shapely.geometry.mapping(geometry), "properties": {"objectType": kind, **properties}}


def build_detections(region):
    outlines = OUTLINES[shapely.intersects(region, shapely.centroid(OUTLINES))]
    return list(map(build_feature, outlines))


@pytest.fixture
def analyse(tmp_path):
    def analyse_content(content, **options):
        (path := tmp_path / "nuclei.json").write_text(json.dumps(content), "utf-8-sig")
        return morphoslide.analyse(RGB, mpp=MPP, nuclei=path, trusted=True, **options)

    return analyse_content


def test_cellvit_and_hovernext_give_the_nuclei_of_detections(analyse):
    pairs = list(zip(OUTLINES, TYPES, strict=True))
    cells = [
        {"contour": shapely.get_coordinates(outline)[:-1].tolist(), "type": TYPE_CODES[name]}
        for outline, name in pairs
    ]
    layouts = [
        [build_feature(outline, "tile", classification=name.lower()) for outline, name in pairs],
        {"wsi_metadata": {"magnification": 20}, "type_map": TYPE_CODES, "cells": cells},
        {"cells": cells, "type_map": {code: name for name, code in TYPE_CODES.items()}},
        *(
            [
                build_feature(shapely.multipolygons(OUTLINES[name == TYPES]), kind, classification=name)
                for name in TYPE_CODES
            ]
            for kind in ("annotation", "detection")
        ),
    ]
    expected = analyse([build_feature(outline, classification=name) for outline, name in pairs]).nuclei
    for content in layouts:
        assert (
            analyse(content).nuclei["cell_type"].value_counts().equals(expected["cell_type"].value_counts())
        )


DETECTIONS = build_detections(SEARCHED)
PARENT = build_feature(SEARCHED, "annotation")


@pytest.mark.parametrize(
    "content",
    [
        [PARENT, *DETECTIONS],
        [build_feature(SEARCHED, "annotation", childObjects=DETECTIONS)],
        [*DETECTIONS, build_feature(SEARCHED, "tmaCore")],
        [PARENT, *DETECTIONS, build_feature(shapely.box(0, 0, 600, 600), "annotation")],
        [PARENT, *DETECTIONS, build_feature(shapely.box(340, 80, 600, 400), "annotation")],
        [PARENT, *DETECTIONS, build_feature(shapely.box(40, 80, 200, 400), "annotation")],
    ],
    ids=["flat", "hierarchy", "core", "unsearched parent", "unsearched neighbour", "inner annotation"],
)
def test_denominator_is_the_annotation_that_was_searched(analyse, content):
    indices = analyse(content).indices
    assert indices["tissue_mm2"] == pytest.approx(SEARCHED_MM2)
    assert indices["n_nuclei"] == pytest.approx(len(DETECTIONS), rel=0.03)


def test_unsearched_tissue_is_not_treated_as_glass(analyse):
    assert not analyse([PARENT, *DETECTIONS]).tissue.bare_glass.any()


def test_searched_area_is_intersected_with_the_mask(analyse, tmp_path):
    mask = shapely.box(200, 0, 600, 600)
    (path := tmp_path / "mask.geojson").write_text(json.dumps(build_feature(mask, "annotation")))
    expected = SEARCHED_MM2 * (SEARCHED & mask).area / SEARCHED.area
    assert analyse([PARENT, *DETECTIONS], mask=path).indices["tissue_mm2"] == pytest.approx(expected)


def test_annotation_does_not_restrict_nuclei_that_cover_the_slide(analyse):
    indices = analyse([PARENT, *map(build_feature, OUTLINES)]).indices
    assert indices["tissue_mm2"] == pytest.approx(0.09)


def test_partial_coverage_without_a_searched_area_requires_a_mask(analyse, tmp_path):
    with pytest.raises(morphoslide.InputError, match=r"cover only part of the tissue.*`mask`"):
        analyse(DETECTIONS)
    (path := tmp_path / "mask.geojson").write_text(json.dumps(PARENT))
    assert analyse(DETECTIONS, mask=path).indices["tissue_mm2"] == pytest.approx(SEARCHED_MM2)


def test_partial_label_image_is_refused(tmp_path):
    np.save(path := tmp_path / "ids.npy", np.where(np.arange(600) < 300, TRUTH, 0))
    with pytest.raises(morphoslide.InputError, match="cover only part of the tissue"):
        morphoslide.analyse(RGB, mpp=MPP, nuclei=path)


def test_tissue_without_nuclei_counts_as_searched(tmp_path):
    is_cellular = np.arange(600) < 300
    eosin = np.median(RGB[TRUTH == 0], axis=0) + np.random.default_rng(0).normal(0, 4, RGB.shape)
    rgb = np.where(is_cellular[:, None], RGB, eosin.clip(0, 255)).astype(np.uint8)
    np.save(path := tmp_path / "ids.npy", np.where(is_cellular, TRUTH, 0))
    indices = morphoslide.analyse(rgb, mpp=MPP, nuclei=path, trusted=True).indices
    assert indices["tissue_mm2"] == pytest.approx(0.09, rel=0.05)


def test_check_agrees_with_the_run_on_every_slide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = ["slide_id,path,nuclei"]
    for slide_id, content in {"stated": [PARENT, *DETECTIONS], "unstated": DETECTIONS}.items():
        write_aperio(tmp_path / f"{slide_id}.svs", RGB - np.uint8(len(rows)) * (RGB > 9), MPP)
        (tmp_path / f"{slide_id}.json").write_text(json.dumps(content))
        rows.append(f"{slide_id},{slide_id}.svs,{slide_id}.json")
    (tmp_path / "slides.csv").write_text("\n".join(rows))
    findings = Findings()
    [usable] = check_slides(load_study({"slides": "slides.csv", "segmenter": "imported"}), 0, findings)
    assert usable.tissue_mm2 == pytest.approx(SEARCHED_MM2)
    [exclusion] = findings.exclusions
    assert exclusion.startswith("Slide unstated: The imported nuclei cover only part of the tissue")
