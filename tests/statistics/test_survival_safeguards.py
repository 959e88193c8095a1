"""The survival job on synthetic patient tables: sites, training patients, gaps and the headline."""

import hashlib
import html
import json
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from statsmodels.stats.multitest import multipletests

from morphoslide.core.classes import ClassRoles
from morphoslide.core.errors import InputError
from morphoslide.core.tables import read_table, write_table
from morphoslide.model import file
from morphoslide.report.cohort_page import write_report
from morphoslide.report.findings import describe_caveats, describe_results
from morphoslide.report.outcome_section import read_outcomes
from morphoslide.statistics.headline import find_exploratory_indices, select_findings
from morphoslide.study import paths
from morphoslide.study.settings import Settings
from morphoslide.synthetic.cohorts import simulate_site_study
from morphoslide.workflow.fingerprints import JobContext
from morphoslide.workflow.jobs import survival
from morphoslide.workflow.study_config import load_study

RESULTS = Path(paths.SURVIVAL)
RELAPSE = {"endpoints": {"relapse": {"time": "relapse_time", "event": "relapsed"}}}
ALL_OUTCOMES = RELAPSE | {"outcome": "responded", "groups": ["grade"]}


@pytest.fixture(autouse=True)
def study_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def prepare_job(patients, clinical, slides=None, **config):
    """Write a study with one slide per patient. `slides` has more columns of the sheet and slides.tsv."""
    defaults = {"slide_id": patients["patient_id"], "status": "ok", "reason": "", "in_patient_indices": True}
    table = patients.filter(["patient_id", "site"]).assign(**defaults)
    table = table.assign(path=table["slide_id"] + ".svs").assign(**(slides or {}))
    for path in map(Path, table["path"]):
        path.write_text(f"The content of {path}")
    write_table(Path("sheet.tsv"), table.drop(columns=["status", "reason", "in_patient_indices"]))
    write_table(Path(paths.SLIDES), table)
    write_table(Path(paths.PATIENTS), patients)
    write_table(Path("clinical.tsv"), clinical)
    return survival.Job.from_study(load_study({"slides": "sheet.tsv", "clinical": "clinical.tsv"} | config))


def run_job(*arguments, **config):
    prepare_job(*arguments, **config).run(JobContext())


def read_result(name):
    return read_table(RESULTS / f"{name}.tsv", text=["note"])


def read_headline():
    outcomes = read_outcomes(RESULTS, {})
    findings = (describe_results([], {}, outcomes), describe_caveats([], {}, None, outcomes))
    return [" ".join(finding.text for finding in part) for part in findings]


def read_report_text():
    write_report(Path("report"), Settings(), None, None, RESULTS)
    page = Path("report/index.html").read_text()
    text = html.unescape(re.sub(r"<[^>]*>", " ", re.sub(r"(?s)<(style|script).*?</\1>", "", page)))
    assert not re.search(r"\b(nan|None)\b", text)
    return " ".join(text.split())


def fit_risk_score(patients, clinical):
    run_job(patients, clinical)
    return str((RESULTS / "risk_score.json").rename("score.json"))


def simulate_small_study(seed=0, **options):
    return simulate_site_study(seed, **{"patient_count": 100, "site_count": 1, "index_count": 3} | options)


def test_training_patients_are_excluded_whatever_their_id_and_follow_up():
    patients, clinical = simulate_small_study()
    score = fit_risk_score(patients[:60], clinical)
    slide_paths = patients["patient_id"] + ".svs"
    patients["patient_id"] = clinical["patient_id"] = "renamed " + patients["patient_id"]
    clinical["time"] /= 30.4
    patients.loc[95:, "used_in_training"] = True
    run_job(patients, clinical, {"path": slide_paths}, risk_score=score, survival=RELAPSE)
    for directory in ("", "endpoints/relapse/"):
        assert set(read_result(f"{directory}risk_patients")["patient_id"]) == set(
            patients["patient_id"][60:95]
        )
        note = read_result(f"{directory}risk")["note"][0]
        assert "60 patients that the score was fitted on" in note
        assert "5 patients who trained the tissue model" in note


def test_barcode_identifies_training_patient_and_private_id_does_not():
    patients, clinical = simulate_small_study()
    barcodes = [f"TCGA-AA-{number:04d}" for number in range(40)]
    patients.loc[:39, "patient_id"] = clinical.loc[:39, "patient_id"] = barcodes
    score = fit_risk_score(patients, clinical)
    run_job(patients, clinical, {"path": "other " + patients["patient_id"] + ".svs"}, risk_score=score)
    assert set(read_result("risk_patients")["patient_id"]) == set(patients["patient_id"][40:])


def test_saved_identities_depend_on_neither_private_ids_nor_outcomes():
    patients, clinical = simulate_small_study()
    slides = {"path": patients["patient_id"] + ".svs"}
    run_job(patients, clinical, slides)
    text = (RESULTS / "risk_score.json").read_text()
    for row in clinical.itertuples():
        assert row.patient_id not in text
        assert (
            hashlib.sha256(f"{row.patient_id} {row.time:g} {row.event:g}".encode()).hexdigest()[:16]
            not in text
        )
    patients["patient_id"] = "other " + patients["patient_id"].to_numpy()[::-1]
    run_job(patients, clinical.assign(patient_id=patients["patient_id"], event=1 - clinical["event"]), slides)
    fitted_on = json.loads(text)["fitted_on"]
    assert len(fitted_on["slides"]) == 100
    assert json.loads((RESULTS / "risk_score.json").read_text())["fitted_on"] == fitted_on


@pytest.mark.parametrize("key", ["pool_normal", "pool_frozen"])
def test_risk_score_checks_pooling_settings(key):
    patients, clinical = simulate_small_study()
    score = fit_risk_score(patients, clinical)
    with pytest.raises(InputError, match=f"`{key}` as 'false'"):
        prepare_job(patients, clinical, risk_score=score, **{key: True})


def test_results_do_not_depend_on_row_order():
    patients, clinical = simulate_small_study(effect=0.5, site_count=3)
    contents = []
    for seed in range(2):
        shuffled = [table.sample(frac=1, random_state=seed) for table in (patients, clinical)]
        run_job(*shuffled, survival={"outcome": "responded", "groups": ["grade"]})
        contents.append({path.name: path.read_text() for path in RESULTS.iterdir()})
    assert "risk_score.json" in contents[0]
    assert contents[0] == contents[1]


def simulate_confounded_study():
    """Simulate a study in which the first index and the hazard are associated only through the site."""
    patients, clinical = simulate_small_study(patient_count=150)
    site_numbers = np.arange(150) % 3
    patients["site"] = [f"S{number}" for number in site_numbers]
    patients["fraction_class0"] += 0.2 * (site_numbers - 1)
    clinical["time"] *= 4.0 ** (2 - site_numbers) / 2
    return patients, clinical


def test_site_is_default_stratum_with_unstratified_result_beside_it():
    run_job(*simulate_confounded_study(), survival={"outcome": "responded", "groups": ["grade"]})
    row = read_result("cox").query("in_headline").iloc[0]
    assert row["q"] > 0.05 > 0.001 > row["unstratified_q"]
    risk = read_result("risk").iloc[0]
    assert risk["q"] > 0.05
    assert "unstratified_concordance" in risk
    results, caveats = read_headline()
    assert (
        "No index is associated with “event” (q < 0.05; 3 tested), after adjusting for the covariates, "
        "within strata of" in results
    )
    assert "only without stratification, so may be confounded by site: Share of class0." in caveats
    text = read_report_text()
    assert f"{row['unstratified_hazard_ratio']:.2f}" in text
    assert "Unstratified p" in text


def test_empty_strata_means_none():
    run_job(*simulate_confounded_study(), survival={"strata": []})
    table = read_result("cox")
    assert "unstratified_p" not in table
    assert select_findings(table)["index"].tolist() == ["fraction_class0"]


def test_strata_can_name_sheet_and_clinical_columns():
    patients, clinical = simulate_confounded_study()
    scanners = patients.pop("site")
    run_job(patients, clinical, {"Scanner": scanners}, survival={"strata": ["scanner", "grade"]})
    assert read_result("patients")["stratum"].nunique() == 9
    assert select_findings(read_result("cox")).empty


def test_rare_and_mixed_sites_are_pooled_and_unknown_site_is_kept():
    patients, clinical = simulate_small_study(patient_count=30)
    patients["site"] = ["A"] * 10 + ["B"] * 10 + [""] * 6 + ["C", "C", "D", "A+B"]
    run_job(patients, clinical)
    assert sorted(read_result("patients")["stratum"].value_counts()) == [4, 6, 10, 10]
    assert set(read_result("cox")["n"]) == {30}


def withhold_indices(patients, is_withheld, **slide_columns):
    patients.loc[is_withheld, patients.columns.str.startswith("fraction_")] = np.nan
    columns = {"reason": "Its colours are not those of H&E."} | slide_columns
    defaults = {"status": "ok"}
    columns = {name: np.where(is_withheld, value, defaults.get(name, "")) for name, value in columns.items()}
    return columns | {"in_patient_indices": ~is_withheld}


@pytest.mark.parametrize("status", ["ok", "excluded"])
def test_indices_withheld_by_outcome_stop_the_run(status):
    patients, clinical = simulate_small_study(patient_count=200)
    clinical["event"] = 1 * (clinical.index < 120)
    is_withheld = patients.index.isin(patients["fraction_class0"][:120].nlargest(36).index)
    slides = withhold_indices(patients, is_withheld, status=status)
    with pytest.raises(
        InputError, match=r"36 of 120 patients with the event and 0 of 80 .* not those of H&E"
    ):
        run_job(patients, clinical, slides)


def test_scattered_withheld_patients_are_listed_with_true_reason():
    patients, clinical = simulate_small_study()
    run_job(patients, clinical, withhold_indices(patients, patients.index % 10 == 0))
    unmatched = read_result("patients").query("status != 'matched'")
    assert unmatched[["status", "reason"]].value_counts().to_dict() == {
        ("indices withheld", "Its colours are not those of H&E."): 10
    }
    assert "10 patients left out (indices withheld)" in read_report_text()


def test_sheet_exclusions_are_not_checked_against_outcome():
    patients, clinical = simulate_small_study()
    is_excluded = ((clinical["event"] == 1) & (clinical.index < 50)).to_numpy()
    run_job(patients, clinical, withhold_indices(patients, is_excluded, status="excluded", exclude="yes"))
    assert read_result("patients")["status"].str.contains("excluded in the sheet").sum() == is_excluded.sum()


def test_one_index_missing_by_outcome_is_not_tested():
    patients, clinical = simulate_small_study(effect=1)
    patients.loc[clinical.query("event == 1").index[:20], "fraction_class0"] = np.nan
    run_job(patients, clinical)
    table = read_result("cox").set_index("index")
    assert table["p"].isna().tolist() == [True] * 2 + [False] * 4
    assert table.loc["fraction_class0", "note"].str.contains("missing for 20 of").all()
    assert "fraction_class0" not in (RESULTS / "risk_score.json").read_text()
    assert "Not tested: it is missing for 20 of" in read_report_text()


def test_one_quantity_is_tested_once():
    patients, clinical = simulate_small_study(effect=1)
    tumour = patients["fraction_class0"]
    patients = patients[["patient_id", "used_in_training"]].assign(
        fraction_stroma=1 - tumour,
        fraction_tumour=tumour,
        tumour_stroma_ratio=tumour,
        area_mm2_stroma=1.0,
        area_mm2_tumour=1.0,
    )
    run_job(patients, clinical, survival={"groups": ["grade"]})
    for name in ("cox", "groups"):
        assert set(read_result(name).dropna(subset="p")["index"]) == {"fraction_tumour"}
    assert "1 index is associated with “event” (1 tested)" in read_headline()[0]
    assert "the same quantity as fraction_tumour" in read_report_text()


def test_fraction_bounds_are_not_tested():
    patients, clinical = simulate_small_study(patient_count=20)
    patients["min_fraction_class0"] = patients["fraction_class0"] * np.linspace(0.5, 1, 20)
    run_job(patients, clinical, survival={"indices": ["*"]})
    assert set(read_result("cox")["index"]) == {f"fraction_class{number}" for number in range(3)}


def read_headline_tests():
    names = ("cox", "logistic", "groups", "risk", "endpoints/relapse/cox", "endpoints/relapse/risk")
    return pd.concat([read_result(name).assign(table=name) for name in names], ignore_index=True)


def test_one_correction_covers_all_headline_tests():
    run_job(*simulate_small_study(effect=0.7, site_count=3), survival=ALL_OUTCOMES)
    tests = read_headline_tests().query("in_headline")
    assert tests["table"].value_counts(sort=False).tolist() == [3, 3, 3, 2, 3, 2]
    np.testing.assert_allclose(tests["q"], multipletests(tests["p"], method="fdr_bh")[1], rtol=1e-5)


def test_site_effects_give_no_headline_finding_and_true_effect_does():
    """benchmarks/site_effects.py does this with 200 cohorts."""
    finding_counts = []
    confounded_counts = []
    for seed in range(6):
        run_job(*simulate_site_study(seed, index_count=5), survival=ALL_OUTCOMES)
        tests = read_headline_tests()
        finding_counts.append(len(select_findings(tests)))
        confounded_counts.append((tests.query("in_headline")["unstratified_q"] < 0.05).sum())
    assert np.count_nonzero(finding_counts) <= 1 < np.count_nonzero(confounded_counts)
    run_job(*simulate_site_study(0, index_count=5, effect=0.7), survival=ALL_OUTCOMES)
    results, _ = read_headline()
    assert "within strata of site: Share of class0" in results
    assert "and is better than chance" in results


def test_unknown_patients_qualify_outcome_results():
    run_job(*simulate_small_study(patient_count=20))
    (caveat,) = describe_caveats([], {}, None, read_outcomes(RESULTS, {}), patients_known=False)[-1:]
    assert "not held out by patient" in caveat.text


def run_job_with_class_counts(monkeypatch, counts, is_pattern_model=False):
    classes = ["class0", "class1", "class2"]
    metadata = SimpleNamespace(
        classes=classes, class_patient_counts=counts, is_pattern_model=is_pattern_model
    )
    monkeypatch.setattr(file, "read_metadata", lambda _: metadata)
    Path("model.h5").touch()
    job = prepare_job(*simulate_small_study(effect=1), survival={"groups": ["grade"]})
    replace(job, model=Path("model.h5")).run(JobContext())
    return read_headline()


def test_class_annotated_on_few_patients_is_exploratory(monkeypatch):
    results, caveats = run_job_with_class_counts(monkeypatch, [4, 5, 9])
    table = read_result("cox").query("adjusted")
    assert table["q"].iloc[0] < 0.05
    assert table["exploratory"].tolist() == (~table["in_headline"]).tolist() == [True, False, False]
    assert "class0" not in results + (RESULTS / "risk_score.json").read_text()
    assert "under 5 patients: class0 (4)." in caveats
    assert "Share of class0 (exploratory)" in read_report_text()


@pytest.mark.parametrize("is_pattern_model", [False, True])
def test_unknown_class_counts_qualify_headline_unless_classes_are_patterns(monkeypatch, is_pattern_model):
    results, caveats = run_job_with_class_counts(monkeypatch, None, is_pattern_model)
    assert "Share of class0" in results
    assert ("does not record on how many patients" in caveats) != is_pattern_model


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"tumour": 9, "stroma": 9, "necrosis": 2}, {"fraction_necrosis", "near_tumour_necrosis", "entropy"}),
        ({"tumour": 9, "stroma": 2, "necrosis": 9}, {"tumour_stroma_ratio", "entropy"}),
        (
            {"tumour": 2, "stroma": 9, "necrosis": 9},
            {"fraction_tumour", "near_tumour_necrosis", "entropy", "tumour_stroma_ratio"}
            | {"tumour_border_density", "density_lymphocyte_in_tumour"},
        ),
    ],
)
def test_find_exploratory_indices_follows_class_dependencies(counts, expected):
    columns = ["fraction_tumour", "fraction_necrosis", "near_tumour_necrosis", "entropy", "nuclear_density"]
    columns += ["tumour_stroma_ratio", "tumour_border_density", "density_lymphocyte_in_tumour", "ki67"]
    assert find_exploratory_indices(columns, counts, ClassRoles("tumour", "stroma")) == expected
