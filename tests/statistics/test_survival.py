import numpy as np
import pandas as pd
import pytest
from statsmodels.discrete.conditional_models import ConditionalLogit
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.duration.survfunc import SurvfuncRight

from morphoslide.core.errors import InputError
from morphoslide.statistics.curves import compare_curves, compute_median_split_curves
from morphoslide.statistics.matching import match_patients, select_followed_patients
from morphoslide.statistics.outcomes import (
    COX,
    LOGISTIC,
    compute_index_steps,
    fit_covariate_model,
    fit_index_models,
)


def simulate_cohort(size=120, seed=0):
    """Simulate a hazard ratio of 1.5 per 0.1 of fraction_a. Times are rounded, so many are tied."""
    rng = np.random.default_rng(seed)
    fraction = rng.uniform(0, 0.6, size)
    indices = pd.DataFrame({"fraction_a": fraction, "density": rng.normal(3000, 700, size)})
    time = np.ceil(40 * rng.exponential(size=size) / 1.5 ** (10 * fraction))
    outcomes = pd.DataFrame({"time": time, "event": (rng.random(size) < 0.8) * 1.0})
    covariates = pd.DataFrame({"age": rng.normal(60, 9, size), "stage": rng.choice(["i", "ii", "iii"], size)})
    return indices, outcomes, covariates


def fit_models(indices, outcomes, covariates=None, regression=COX):
    covariates = indices[[]] if covariates is None else covariates
    return fit_index_models(regression, indices, outcomes, covariates, compute_index_steps(indices))


def test_cox_agrees_with_statsmodels_per_ten_points_and_per_deviation():
    indices, outcomes, covariates = simulate_cohort()
    covariates.loc[:4, "stage"] = None
    table = fit_models(indices, outcomes, covariates).set_index(["index", "adjusted"])
    for name, step in (("fraction_a", 0.1), ("density", indices["density"].std())):
        covariate_terms = pd.get_dummies(covariates.dropna(), drop_first=True, dtype=float)
        index_term = indices[[name]] / step
        for adjusted, terms in ((False, index_term), (True, index_term.join(covariate_terms, how="inner"))):
            model_outcomes = outcomes.loc[terms.index]
            reference = PHReg(model_outcomes["time"], terms, model_outcomes["event"], ties="efron").fit()
            row = table.loc[name, adjusted]
            expected = [*np.exp([reference.params[0], *reference.conf_int()[0]]), reference.pvalues[0]]
            np.testing.assert_allclose(
                list(row[["hazard_ratio", "ci_low", "ci_high", "p"]]), expected, rtol=1e-3
            )
            assert (row["n"], row["events"]) == (len(model_outcomes), model_outcomes["event"].sum())
    true_effect = table.loc["fraction_a", False]
    assert 1 < true_effect["ci_low"] < 1.5 < true_effect["ci_high"]
    assert true_effect["concordance"] > 0.6


def test_proportional_hazards_test_detects_crossing_hazards():
    indices, outcomes, covariates = simulate_cohort(200)
    assert (fit_models(indices[["fraction_a"]], outcomes, covariates)["ph_p"] > 0.05).all()
    shape = np.where(indices["fraction_a"] > 0.3, 3, 0.5)
    outcomes["time"] = np.random.default_rng(1).weibull(shape)
    assert (fit_models(indices[["fraction_a"]], outcomes, covariates)["ph_p"] < 0.001).all()


def test_eventless_category_and_collinear_covariate_do_not_bias_estimate():
    indices, outcomes, covariates = simulate_cohort()
    outcomes.loc[covariates["stage"] == "i", "event"] = 0
    has_events = covariates["stage"] != "i"
    expected = fit_models(indices[["fraction_a"]][has_events], outcomes[has_events], covariates[has_events])[
        "hazard_ratio"
    ][1]
    redundant = covariates.assign(months=covariates["age"] * 12, cancer="gbm")
    assert fit_models(indices[["fraction_a"]], outcomes, redundant)["hazard_ratio"][1] == pytest.approx(
        expected, 1e-3
    )


@pytest.mark.parametrize(
    ("fraction", "event", "note"),
    [
        (np.full(12, 0.3), np.ones(12), "same for every patient"),
        (np.linspace(0, 1, 12), np.zeros(12), "No events"),
        (np.linspace(0, 1, 12), np.arange(12) == 5, "Too few events"),
        (np.linspace(0, 1, 12), np.ones(12), "No finite estimate"),
        (np.arange(12) == 0, np.ones(12), "No finite estimate"),
        (np.full(12, np.nan), np.ones(12), "No patient"),
    ],
)
def test_unfittable_model_gives_note_and_no_estimate(fraction, event, note):
    outcomes = pd.DataFrame({"time": np.arange(1.0, 13), "event": event * 1.0})
    row = fit_models(pd.DataFrame({"fraction_a": fraction * 1.0}), outcomes).iloc[0]
    assert note in row["note"]
    assert row[["hazard_ratio", "ci_low", "ci_high", "p", "q"]].isna().all()


def test_few_events_are_noted_for_the_larger_model_only():
    indices, outcomes, covariates = simulate_cohort(25)
    notes = fit_models(indices[["fraction_a"]], outcomes, covariates)["note"]
    assert [note.startswith("Few events") for note in notes] == [False, True]


def test_odds_ratio_of_two_groups_equals_cross_product_ratio():
    indices = pd.DataFrame({"fraction_a": np.repeat([0.2, 0.3], 40)})
    outcomes = pd.DataFrame({"event": np.repeat([1.0, 0, 1, 0], [10, 30, 25, 15])})
    row = fit_models(indices, outcomes, regression=LOGISTIC).iloc[0]
    error = np.sqrt(1 / 10 + 1 / 30 + 1 / 25 + 1 / 15)
    np.testing.assert_allclose([row["odds_ratio"], row["ci_high"]], [5, 5 * np.exp(1.96 * error)], rtol=1e-3)
    assert row["concordance"] == pytest.approx((25 / 35 + 30 / 45) / 2)


@pytest.mark.parametrize("fraction", [np.linspace(0, 1, 20), (np.arange(20) > 16) * 1.0])
def test_separated_outcome_gives_no_odds_ratio(fraction):
    outcomes = pd.DataFrame({"event": np.repeat([0.0, 1], 10)})
    row = fit_models(pd.DataFrame({"fraction_a": fraction}), outcomes, regression=LOGISTIC).iloc[0]
    assert np.isnan(row["odds_ratio"]) and "No finite estimate" in row["note"]


def test_curves_split_at_the_median_and_count_those_at_risk():
    indices = pd.DataFrame({"a": [1.0, 2, 3, 4, 5, 6], "mostly_top": [0.0, 1, 1, 1, 1, 1], "flat": 1.0})
    outcomes = pd.DataFrame({"time": [5.0, 6, 7, 1, 2, 3], "event": [0.0, 0, 1, 1, 0, 1]})
    curves = compute_median_split_curves(indices, outcomes).set_index(["index", "group"]).sort_index()
    high = curves.loc["a", "high"]
    np.testing.assert_allclose(
        high[["time", "at_risk", "survival"]].T, [[0, 1, 2, 3], [3, 3, 2, 1], [1, 2 / 3, 2 / 3, 0]]
    )
    assert curves.loc["mostly_top", "high"]["at_risk"].max() == 5
    assert "flat" not in curves.index


def test_match_patients_gives_every_patient_a_status():
    rows = {"007": (5, 1), "b": (6, 0), "c": (0, 1), "d": (np.nan, 1), "e": (3, np.nan), "f": (1, 1)}
    outcomes = pd.DataFrame.from_dict(rows, "index", columns=["time", "event"])
    matches = match_patients(pd.Index(["007", "7", "b", "c", "d", "e"]), outcomes)
    assert matches.loc[["7", "f"], "status"].tolist() == ["not in the clinical table", "no analysed slide"]
    assert matches.loc[["c", "d", "e"], "follow_up"].str.startswith("dropped").all()
    assert list(select_followed_patients(matches).index) == ["007", "b"]
    with pytest.raises(InputError, match=r"\('7'\).*\('007'"):
        match_patients(pd.Index(["7"]), outcomes)


@pytest.mark.parametrize("seed", range(8))
def test_single_patient_categories_do_not_change_estimate(seed):
    """A category of one that dies first, outlives all or leaves first says nothing about the index."""
    indices, outcomes, covariates = simulate_cohort(70, seed)
    outcomes["time"] += 1
    outcomes.iloc[:3] = [(0.5, 1), (1e4, 0), (0.1, 0)]
    covariates.loc[:2, "stage"] = ["a", "b", "c"]
    row = fit_models(indices[["fraction_a"]], outcomes, covariates).iloc[1]
    terms = (indices[["fraction_a"]] * 10).join(covariates)[3:]
    terms = pd.get_dummies(terms, drop_first=True, dtype=float)
    reference = PHReg(outcomes["time"][3:], terms, outcomes["event"][3:], ties="efron").fit()
    expected = np.exp([reference.params[0], *reference.conf_int()[0]])
    np.testing.assert_allclose(list(row[["hazard_ratio", "ci_low", "ci_high"]]), expected, rtol=1e-3)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("time", "event"),
    [(np.arange(40), np.ones(40)), (np.arange(40), np.arange(40) < 20), (np.arange(40) // 2, np.ones(40))],
)
def test_index_that_orders_all_events_gives_no_hazard_ratio(time, event, sign):
    indices = pd.DataFrame({"a": sign * np.sort(np.random.default_rng(0).random(40))})
    outcomes = pd.DataFrame({"time": time + 1.0, "event": event * 1.0})
    row = fit_models(indices, outcomes).iloc[0]
    assert np.isnan(row["hazard_ratio"]) and "perfectly" in row["note"]
    indices.iloc[[3, 12]] = indices.iloc[[12, 3]].to_numpy()
    assert np.isfinite(fit_models(indices, outcomes)["hazard_ratio"][0])


@pytest.mark.parametrize("regression", [COX, LOGISTIC])
def test_separation_with_covariate_does_not_affect_unadjusted_model(regression):
    x, age = np.random.default_rng(0).normal(size=(2, 40))
    outcomes = pd.DataFrame({"time": np.exp(-x - age), "event": (x + age > 0) * 1.0})
    table = fit_models(pd.DataFrame({"a": x}), outcomes, pd.DataFrame({"age": age}), regression)
    assert table[regression.ratio].notna().tolist() == [True, False]
    assert "perfectly" in table["note"][1]


def make_cohort_with_gaps(column, rows, value=np.nan):
    """Make 30 patients in time order, of whom the first 12 died, with `value` in `rows` of `column`."""
    table = pd.DataFrame({"time": np.arange(1.0, 31), "event": (np.arange(30) < 12) * 1.0, "age": 60.0})
    table["outcome"] = table["event"]
    table.loc[rows, column] = value
    return table.index, table.drop(columns="age"), table[["age"]]


@pytest.mark.parametrize(
    ("gap", "message"),
    [
        (("time", range(12, 30)), "0 of 12 patients with the event and 18 of 18 without"),
        (("time", range(12, 21)), "9 of 18 without"),
        (("time", range(12, 30), 0), "no time above zero"),
        (("time", range(6)), "6 of 12 patients with the event"),
        (("event", range(12, 30)), "no event for 18 of 30"),
        (("event", range(20, 30)), "no event for 10 of 30"),
        (("outcome", range(12, 30)), "no outcome for 18 of 30"),
        (("age", range(12, 28)), "no age for 0 of 12"),
    ],
)
def test_informative_missingness_is_refused(gap, message):
    with pytest.raises(InputError, match=message):
        match_patients(*make_cohort_with_gaps(*gap))


@pytest.mark.parametrize("column", ["time", "event", "outcome", "age"])
@pytest.mark.parametrize("rows", [[20], [14, 25], range(0, 30, 3)])
def test_random_missingness_drops_only_affected_patients(column, rows):
    matches = match_patients(*make_cohort_with_gaps(column, rows))
    dropped_count = len(rows) if column in ("time", "event") else 0
    assert len(select_followed_patients(matches)) == 30 - dropped_count


def test_missingness_among_unanalysed_patients_is_ignored():
    ids, outcomes, covariates = make_cohort_with_gaps("time", range(15, 30))
    assert len(select_followed_patients(match_patients(ids[:15], outcomes, covariates))) == 15


def test_stratified_index_and_covariate_models_agree_with_statsmodels():
    indices, outcomes, covariates = simulate_cohort()
    outcomes["stratum"] = stratum = np.arange(len(outcomes)) % 3
    outcomes["time"] *= 1 + 2 * stratum
    indices["fraction_a"] += 0.1 * stratum
    reference_level = covariates["stage"].mode()[0]
    covariate_terms = pd.get_dummies(covariates, dtype=float).drop(columns=f"stage_{reference_level}")

    def fit_reference(terms):
        result = PHReg(outcomes["time"], terms, outcomes["event"], strata=stratum, ties="efron").fit()
        return np.column_stack([np.exp(result.params), np.exp(result.conf_int()), result.pvalues])

    columns = ["hazard_ratio", "ci_low", "ci_high", "p"]
    fractions = indices[["fraction_a"]]
    expected = [fit_reference(10 * fractions)[0], fit_reference((10 * fractions).join(covariate_terms))[0]]
    np.testing.assert_allclose(fit_models(fractions, outcomes, covariates)[columns], expected, rtol=2e-3)
    ratios = fit_covariate_model(COX, outcomes, covariates)
    np.testing.assert_allclose(ratios[columns], fit_reference(covariate_terms), rtol=2e-3)
    assert ratios["against"].tolist() == ["", reference_level, reference_level]


def test_collinear_or_separating_index_has_no_stratified_estimate():
    _, outcomes, _ = simulate_cohort()
    outcomes["stratum"] = stratum = np.arange(len(outcomes)) % 2
    indices = pd.DataFrame({"site": stratum * 1.0, "perfect": 30 * stratum - outcomes["time"]})
    table = fit_models(indices, outcomes)
    assert table["p"].isna().all()
    assert "perfectly" in table["note"][1]


def make_confounded_cohort():
    """Make three strata that differ in hazard and in fraction_a, which has no effect within them."""
    random = np.random.default_rng(0)
    stratum = np.arange(300) % 3
    indices = pd.DataFrame({"fraction_a": random.normal(0.3 + 0.1 * stratum, 0.05)})
    time = np.ceil(random.exponential(100 / 3.0**stratum))
    event = 1.0 * (random.random(300) < 0.3 + 0.25 * stratum)
    return indices, pd.DataFrame({"time": time, "event": event, "stratum": stratum})


@pytest.mark.parametrize("regression", [COX, LOGISTIC])
def test_fit_index_models_reports_unstratified_estimate_beside_stratified(regression):
    indices, outcomes = make_confounded_cohort()
    row = fit_models(indices, outcomes, regression=regression).iloc[0]
    pooled = fit_models(indices, outcomes.drop(columns="stratum"), regression=regression).iloc[0]
    assert row["p"] > 0.05 > 0.001 > row["unstratified_p"]
    assert row[f"unstratified_{regression.ratio}"] == pooled[regression.ratio]


@pytest.mark.filterwarnings("ignore:Dropped")
def test_stratified_logistic_model_agrees_with_statsmodels():
    indices, outcomes = make_confounded_cohort()
    outcomes["stratum"] = strata = np.arange(300) % 60
    covariates = pd.DataFrame({"age": np.random.default_rng(1).normal(outcomes["event"])})
    model = ConditionalLogit(outcomes["event"], (10 * indices).join(covariates), groups=strata)
    expected = model.fit(method="newton", disp=False)
    row = fit_models(indices, outcomes, covariates, LOGISTIC).iloc[1]
    assert np.log(row["odds_ratio"]) == pytest.approx(expected.params.iloc[0], abs=1e-4)
    assert row["p"] == pytest.approx(expected.pvalues.iloc[0], rel=1e-3)


def test_separation_within_strata_gives_no_odds_ratio():
    _, outcomes = make_confounded_cohort()
    indices = (outcomes["event"] + 3 * outcomes["stratum"]).to_frame("perfect")
    assert "perfectly" in fit_models(indices, outcomes, regression=LOGISTIC)["note"][0]


def test_logrank_test_is_stratified():
    row = compute_median_split_curves(*make_confounded_cohort()).iloc[0]
    assert row["logrank_p"] > 0.05 > 0.001 > row["unstratified_logrank_p"]


def test_logrank_p_is_missing_when_no_stratum_has_both_groups():
    _, outcomes = make_confounded_cohort()
    assert compare_curves(outcomes, outcomes["stratum"].to_numpy() == 0)["logrank_p"].isna().all()


def test_survival_curve_and_interval_agree_with_statsmodels():
    _, outcomes, _ = simulate_cohort()
    is_high = np.arange(len(outcomes)) > 10
    curve = compare_curves(outcomes, is_high).query("group == 'high' and events > 0 and survival > 0")
    expected = SurvfuncRight(outcomes["time"][is_high], outcomes["event"][is_high])
    survival = expected.surv_prob[: len(curve)]
    log_log_error = expected.surv_prob_se[: len(curve)] / (survival * -np.log(survival))
    np.testing.assert_allclose(curve["survival"], survival)
    np.testing.assert_allclose(curve["ci_low"], survival ** np.exp(1.96 * log_log_error), rtol=1e-3)
    np.testing.assert_allclose(curve["ci_high"], survival ** np.exp(-1.96 * log_log_error), rtol=1e-3)
