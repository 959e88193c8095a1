from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from defusedxml.ElementTree import fromstring

from morphoslide.report.figures import count_at_risk, plot_batch_effects, plot_composition, plot_forest
from morphoslide.report.findings import describe_caveats, describe_results, list_quality_flags
from morphoslide.report.formatting import format_number, get_index_title
from morphoslide.report.model_page import suggest_annotation_targets
from morphoslide.report.rendering import Axis, Figure


def list_svg_texts(figure):
    return [text.strip() for text in fromstring(figure.svg).itertext()]


def test_composition_bar_heights_match_fractions():
    fractions = {"fraction_a": [0.25, np.nan], "fraction_b": [0.75, np.nan]}
    slides = pd.DataFrame({"slide_id": ["x", "y"], "stem": ["x", "y"]} | fractions)
    bar = fromstring(plot_composition(slides, {"a": "#AAAAAA", "b": "#BBBBBB"}).svg).find("{*}a")
    heights = {rect.get("fill"): float(rect.get("height")) for rect in bar.findall("{*}rect")}
    assert heights["#BBBBBB"] == pytest.approx(3 * heights["#AAAAAA"])


def test_batch_plot_counts_each_patient_once_and_excludes_normal_tissue():
    slides = pd.DataFrame({"patient_id": list("pppqrss"), "fraction_a": [0.8, 0.9, 1, 0.1, 0.2, 0.3, 0]})
    slides = slides.assign(sample_type=[""] * 6 + ["normal"], in_patient_indices=[True] * 6 + [False])
    table = plot_batch_effects("by_site", slides, pd.Series(list("xxxxxyy")), ["fraction_a"]).table
    assert table[["group", "patients", "median"]].to_numpy().tolist() == [["x", 3, 0.2], ["y", 1, 0.3]]


def test_each_box_counts_only_the_patients_who_have_its_index():
    slides = pd.DataFrame(
        {"patient_id": list("pqr"), "fraction_a": [0.1, np.nan, 0.3], "nuclear_density": 5.0}
    )
    slides = slides.assign(sample_type="", in_patient_indices=True)
    figure = plot_batch_effects("by_site", slides, pd.Series(list("xxy")), ["fraction_a", "nuclear_density"])
    assert [text for text in list_svg_texts(figure) if text.startswith("n =")] == [
        "n = 1",
        "n = 1",
        "n = 2",
        "n = 1",
    ]


def test_finding_uses_adjusted_model_and_is_qualified_if_not_replicated_without_training_patients():
    def make_analysis(*q):
        table = pd.DataFrame(
            {"index": ["fraction_a", "fraction_b"] * 2, "adjusted": [False, False, True, True]}
        )
        table = table.assign(q=q, p=q, hazard_ratio=[3, 3, 2, 2], outcome="died", note="", ph_p=0.5)
        table = table.assign(in_headline=table["adjusted"], strata="")
        return SimpleNamespace(forests={"cox": Figure("cox", "", table)})

    analyses = [make_analysis(0.01, 0.01, 0.008, 0.4), make_analysis(0.01, 0.01, 0.13, 0.4)]
    outcomes = SimpleNamespace(
        analyses=analyses,
        secondary={},
        subdirectory="",
        risk={},
        groups={},
        columns={"class_patient_counts": {}},
    )
    (result,) = describe_results([], {}, outcomes)
    (caveat,) = describe_caveats([], {}, None, outcomes)
    assert "1 index is associated with “died” (2 tested)" in result.text
    assert "after adjusting for the covariates: Share of a" in result.text
    assert result.text.endswith("(hazard ratio 2.00 per 10 points, q 0.008).")
    assert caveat.text.endswith("no longer associated with “died”: Share of a.")
    analyses[1] = analyses[0]
    assert describe_caveats([], {}, None, outcomes) == []


def test_forest_plot_shows_each_estimate_or_its_note():
    estimate = {"hazard_ratio": 2.0, "ci_low": 1.25, "ci_high": np.inf, "p": 0.0004, "q": 0.02, "note": ""}
    common = {
        "adjusted": False,
        "n": 30,
        "events": 21,
        "concordance": 0.7,
        "ph_p": 0.5,
        "per": 0.1,
        "exploratory": False,
    }
    models = pd.DataFrame([{"index": "fraction_<b>"} | estimate, {"index": "entropy", "note": "No events."}])
    texts = list_svg_texts(plot_forest("cox", models.assign(**common), {}))
    assert {"Share of <b>", "<0.001", "21 / 30", "No events."} <= set(texts)
    assert any(text.startswith("2.00 (1.25") for text in texts)


def test_numbers_at_risk_include_those_who_leave_at_that_time():
    curve = pd.DataFrame({"time": [0, 4, 10], "at_risk": [5, 5, 2]})
    assert [count_at_risk(curve, time) for time in (0, 4, 5, 10, 11)] == [5, 5, 2, 2, 0]


def test_axes_have_round_ticks_and_ratios_are_symmetric():
    assert [text for _, text in Axis(0, 1, 0, 100).list_ticks()] == ["0", "0.2", "0.4", "0.6", "0.8", "1"]
    assert [Axis(0.25, 4, 0, 100, logarithmic=True)(ratio) for ratio in (0.5, 1, 2, 50)] == [25, 50, 75, 100]


def test_number_and_index_title_formatting():
    assert [format_number(value) for value in (0.01234, 2, 99.99, 12345.6)] == [
        "0.0123",
        "2.00",
        "100",
        "12,346",
    ]
    assert get_index_title("nuclear_density_fraction_x") == "Nuclear density in fraction_x"
    assert get_index_title("fraction_unfamiliar_cells") == "Share of unfamiliar_cells"


def test_quality_flags_apply_only_above_thresholds():
    clean_slide = {
        "reason": "",
        "tissue_mm2": 50,
        "is_he": True,
        "pen_mm2": 1,
        "fold_mm2": 1,
        "blur_mm2": 0,
        "unreadable_mm2": 0,
    }
    assert list_quality_flags(clean_slide | {"nuclear_density": np.nan}) == []
    faults = {"is_he": False, "blur_mm2": 9, "fraction_unfamiliar": 0.3}
    assert list_quality_flags(clean_slide | faults) == ["not H&E", "out of focus", "unfamiliar tissue"]


def test_annotation_targets_skip_annotated_and_confident_crops_and_cover_every_slide():
    def make_crop(stem, probability, is_annotated=False):
        return {"stem": stem, "probability": probability, "drawn": is_annotated, "group": "a"}

    crops = [
        *(make_crop("x", 0.5) for _ in range(10)),
        make_crop("y", 0.7),
        make_crop("z", 0.99),
        make_crop("w", 0.4, is_annotated=True),
    ]
    assert [crop["stem"] for crop in suggest_annotation_targets(crops)["unsure"]] == [*"xxxxxxxy"]
