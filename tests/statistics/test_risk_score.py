import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from statsmodels.duration.hazard_regression import PHReg

from morphoslide.core.errors import InputError
from morphoslide.statistics.external_validation import validate_risk_score
from morphoslide.statistics.risk_file import RiskFile
from morphoslide.statistics.risk_score import RiskScore
from morphoslide.statistics.validation import cross_validate_score
from morphoslide.synthetic.cohorts import simulate_patients


@pytest.fixture(scope="module")
def cross_validation():
    return cross_validate_score(simulate_patients(0, effect=1), 0)


@pytest.fixture
def risk_file(cross_validation, tmp_path):
    (tmp_path / "a.json").write_text(
        RiskFile.from_score(cross_validation.score, {}, "OS", []).model_dump_json()
    )
    return RiskFile.from_path(tmp_path / "a.json")


def compute_concordance(time, predicted_time, event):
    """Count every pair of patients, whose times are all different."""
    time, predicted_time, event = map(np.asarray, (time, predicted_time, event))
    is_comparable = np.less.outer(time, time) & (event[:, None] == 1)
    return np.less.outer(predicted_time, predicted_time)[is_comparable].mean()


def get_risk_table(validation):
    return validation.tables["risk"].set_index("model")


def test_simulated_effect_is_detected_and_validates_externally(cross_validation, risk_file):
    assert get_risk_table(cross_validation).loc["score", "ci_low"] > 0.55
    assert max(risk_file.indices, key=lambda weighted: abs(weighted.weight)).index == "index0"
    external_patients = simulate_patients(1, effect=1, size=300)
    second = validate_risk_score(risk_file, external_patients, 0)
    assert get_risk_table(second).loc["gain", "ci_low"] > 0
    scores = second.tables["risk_patients"]["score"]
    np.testing.assert_allclose(scores, cross_validation.score.compute_scores(external_patients.indices))
    expected = compute_concordance(
        external_patients.outcomes["time"], -scores, external_patients.outcomes["event"]
    )
    assert get_risk_table(second).loc["score", "concordance"] == pytest.approx(expected)
    assert second.tables["risk_kaplan_meier"]["logrank_p"].iloc[0] < 0.001


def test_score_fitted_to_noise_is_not_significant():
    patients = simulate_patients(0, effect=0, size=60, indices=200)
    cross_validation = cross_validate_score(patients, 0)
    fitted = compute_concordance(
        patients.outcomes["time"],
        -cross_validation.score.compute_scores(patients.indices),
        patients.outcomes["event"],
    )
    assert fitted > 0.6
    assert get_risk_table(cross_validation).loc["score", "ci_low"] < 0.5
    assert get_risk_table(cross_validation).loc["gain", "ci_low"] < 0


def test_missing_covariate_omits_gain_and_missing_index_is_refused(risk_file):
    external_patients = simulate_patients(1, effect=1)
    del external_patients.covariates["age"]
    assert get_risk_table(validate_risk_score(risk_file, external_patients, 0)).index.tolist() == ["score"]
    del external_patients.indices["index0"]
    with pytest.raises(InputError, match="needs index0"):
        validate_risk_score(risk_file, external_patients, 0)


def test_too_few_events_give_a_reason_and_no_score():
    cross_validation = cross_validate_score(simulate_patients(0, effect=1, size=20), 0)
    assert cross_validation.score is None
    assert "takes 20 events" in get_risk_table(cross_validation).loc["score", "note"]


def test_missing_values_constant_columns_and_rare_category_give_finite_results():
    patients = simulate_patients(0, effect=1, size=60, indices=3)
    patients.indices.iloc[::4, 1] = patients.indices.iloc[5:, 2] = np.nan
    patients.indices["constant"] = 1.0
    patients.covariates["stage"] = ["iv"] + ["i"] * 59
    cross_validation = cross_validate_score(patients, 0)
    assert cross_validation.score.scaling.names == ["index0", "index1"]
    assert np.isfinite(get_risk_table(cross_validation)[["concordance", "ci_low", "ci_high"]]).all(axis=None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "newer"),
        ({"format_version": 1}, "fitted_on"),
        ({"indices": [{"index": "a", "log_offset": None, "mean": 0, "sd": 0, "weight": 1}]}, "indices.0.sd"),
        ({"indices": [{"index": "a", "log_offset": -1, "mean": 0, "sd": 1, "weight": 1}]}, "log_offset"),
        ({"indices": [{"index": "a", "log_offset": None, "mean": 0, "sd": 1, "weight": 1}] * 2}, "twice"),
        ({"fitted_on": {"slides": [{"keys": ["a"], "region": "POLYGON (("}]}}, "region"),
        ({"cut": None}, "damaged"),
        ({"format": "x"}, "damaged"),
    ],
)
def test_invalid_risk_file_is_refused(risk_file, tmp_path, change, message):
    (tmp_path / "a.json").write_text(json.dumps(risk_file.model_dump() | change))
    with pytest.raises(InputError, match=message):
        RiskFile.from_path(tmp_path / "a.json")


def test_pairs_are_compared_within_strata_only(risk_file):
    external_patients = simulate_patients(1, effect=0, size=200)
    external_patients.outcomes["stratum"] = stratum = pd.Series(
        np.arange(200) % 2, external_patients.outcomes.index
    )
    external_patients.outcomes["time"] /= 1 + 50 * stratum
    external_patients.indices["index0"] += 5 * stratum
    assert get_risk_table(validate_risk_score(risk_file, external_patients, 0)).loc[
        "score", "concordance"
    ] == pytest.approx(0.5, abs=0.07)


def simulate_two_hospitals(seed, effect):
    """Simulate two strata. The second has older patients, far longer survival, and a higher index1."""
    patients = simulate_patients(seed, effect=effect, size=200, age_effect=0.8)
    patients.outcomes["stratum"] = second = pd.Series(np.arange(200) % 2, patients.outcomes.index)
    patients.outcomes["time"] *= 1 + 20 * second
    patients.indices["index1"] += 4 * second
    patients.covariates["age"] += 25 * second
    return patients


def test_between_stratum_differences_get_little_weight():
    patients = simulate_two_hospitals(0, effect=1)
    score = cross_validate_score(patients, 0).score
    assert abs(score.weights[1]) < 0.2 * score.weights[0]
    time, event, stratum = (patients.outcomes[name] for name in ("time", "event", "stratum"))
    stratified = PHReg(time, patients.covariates, event, strata=stratum).fit().params
    assert score.covariate_coefficients == pytest.approx(stratified, rel=0.1)


def test_stratum_confounded_covariate_gives_no_spurious_gain():
    patients = simulate_two_hospitals(0, effect=0)
    patients.indices["index0"] += (patients.covariates["age"] - 25 * patients.outcomes["stratum"]) / 5
    table = get_risk_table(cross_validate_score(patients, 0))
    assert table.loc["covariates", "concordance"] > 0.65
    assert table.loc["gain", "ci_low"] < 0


def test_read_refuses_oversized_and_deeply_nested_files(tmp_path):
    path = tmp_path / "risk_score.json"
    path.write_text('{"format": "morphoslide risk score", "format_version": 2, "x": ' + "[" * 10**6)
    with pytest.raises(InputError, match="damaged"):
        RiskFile.from_path(path)
    with path.open("wb") as file:
        file.truncate(3 * 10**9)
    with pytest.raises(InputError, match=r"3,000 MB.*64 MB at most"):
        RiskFile.from_path(path)


def test_many_small_strata_do_not_shrink_coefficients():
    patients = simulate_patients(0, effect=0, size=200, indices=2, age_effect=0.7)
    patients.outcomes["stratum"] = strata = np.arange(200) % 30
    patients.outcomes["time"] *= np.exp(np.random.default_rng(0).normal(size=30))[strata]
    score = RiskScore.fit(patients.indices, patients.covariates, patients.outcomes, np.random.default_rng(0))
    expected = PHReg(
        patients.outcomes["time"], patients.covariates, patients.outcomes["event"], strata=strata
    )
    assert score.covariate_coefficients == pytest.approx(expected.fit().params, rel=0.03)


def test_cross_validation_finds_effect_within_many_small_strata():
    patients = simulate_patients(0, effect=0.8, size=200, indices=5)
    patients.outcomes["stratum"] = np.arange(200) % 40
    assert get_risk_table(cross_validate_score(patients, 0)).loc["score", "p"] < 0.01


def test_cross_validation_does_not_test_tissue_training_patients():
    patients = simulate_patients(0, effect=1, size=60, indices=3)
    patient_ids = patients.outcomes.index
    row = get_risk_table(cross_validate_score(patients, 0, patient_ids[:15])).loc["score"]
    assert (row["n"], row["events"]) == (45, patients.outcomes["event"][15:].sum())
    assert "15 patients who trained the tissue model" in row["note"]
    untested = cross_validate_score(patients, 0, patient_ids)
    assert untested.score and get_risk_table(untested)["concordance"].isna().all()


def test_mostly_missing_weighted_index_is_refused_and_imputed_values_are_counted(risk_file):
    external_patients = simulate_patients(1, effect=1)
    external_patients.indices.loc[external_patients.indices.index[:20], "index0"] = np.nan
    validation = validate_risk_score(risk_file, external_patients, 0)
    assert (
        get_risk_table(validation).loc["score", "imputed"]
        == validation.tables["risk_patients"]["imputed"].sum()
        == 20
    )
    assert "20 missing values of 20 patients" in get_risk_table(validation).loc["score", "note"]
    external_patients.indices.loc[external_patients.indices.index[:60], "index0"] = np.nan
    with pytest.raises(InputError, match="index0, which is missing for 60 of 100"):
        validate_risk_score(risk_file, external_patients, 0)


def test_weighted_index_that_is_missing_by_outcome_is_refused(risk_file):
    external_patients = simulate_patients(1, effect=1)
    external_patients.indices.loc[external_patients.outcomes.query("event == 1").index[:25], "index0"] = (
        np.nan
    )
    with pytest.raises(InputError, match=r"missing for 25 of .* with the event and 0 of"):
        validate_risk_score(risk_file, external_patients, 0)


@pytest.mark.parametrize("factor", [365.25, 12, 2.2, 0.1])
def test_covariate_in_other_units_is_refused(risk_file, factor):
    external_patients = simulate_patients(1, effect=1)
    external_patients.covariates["age"] += 12
    assert "gain" in get_risk_table(validate_risk_score(risk_file, external_patients, 0)).index
    external_patients.covariates["age"] = (external_patients.covariates["age"] - 12) * factor
    with pytest.raises(InputError, match=r"age has a mean of .* units"):
        validate_risk_score(risk_file, external_patients, 0)


def test_user_index_in_other_units_is_refused(risk_file):
    external_patients = simulate_patients(1, effect=1)
    external_patients.indices["index0"] *= 100
    with pytest.raises(InputError, match="index0 has a mean of"):
        validate_risk_score(risk_file, external_patients, 0)


@pytest.fixture(scope="module")
def staged_file():
    patients = simulate_patients(0, effect=1, indices=3)
    patients.covariates["stage"] = ["Rare"] * 2 + ["I", "II"] * 49
    score = RiskScore.fit(patients.indices, patients.covariates, patients.outcomes, np.random.default_rng(0))
    return RiskFile.from_score(score, {}, "OS", [])


def test_file_omits_category_of_few_patients(staged_file):
    assert [term.category for term in staged_file.covariates] == [None, "I", "II"]


@pytest.mark.parametrize("version", [1, 2])
def test_unknown_category_is_excluded_and_known_ones_match_in_any_case(staged_file, version):
    file = staged_file
    if version == 1:
        age, _, second = file.covariates
        file = file.model_copy(update={"format_version": 1, "fitted_on": [], "covariates": [age, second]})
    external_patients = simulate_patients(1, effect=1, size=120, indices=3)
    external_patients.covariates["stage"] = ["i", "ii", "IV"] * 40
    row = get_risk_table(validate_risk_score(file, external_patients, 0)).loc["gain"]
    assert row["n"] == 80
    assert "40 patients have a stage that the score lacks (IV)" in row["note"]
    external_patients.covariates["stage"] = ["i", "III", "IV"] * 40
    table = get_risk_table(validate_risk_score(file, external_patients, 0))
    assert table["n"].to_dict() == {"score": 120}


def test_external_validation_memory_grows_linearly(risk_file):
    validate_risk_score(risk_file, simulate_patients(1, effect=1), 0)
    patients = simulate_patients(1, effect=1, size=10_000)
    tracemalloc.start()
    try:
        validate_risk_score(risk_file, patients, 0)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 3000 * 10_000  # a matrix of pairs would need 6,000 bytes a patient, even as booleans
