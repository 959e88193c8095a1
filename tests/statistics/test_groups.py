import numpy as np
import pandas as pd
import pytest
from scipy.stats import chi2
from statsmodels.stats.nonparametric import rank_compare_2indep
from statsmodels.stats.oneway import anova_oneway

from morphoslide.statistics.groups import compare_groups

RANDOM = np.random.default_rng(0)
GROUPS = pd.DataFrame(
    {"idh": RANDOM.choice(["mutant", "wild"], 150), "grade": RANDOM.choice(list("123"), 150)}
)
INDICES = pd.DataFrame(RANDOM.normal(size=(150, 3)).round(1), columns=list("abc"))
INDICES["a"] += 0.5 * (GROUPS["idh"] == "wild") + 0.3 * GROUPS["grade"].astype(int)


def test_rank_tests_and_effect_sizes_agree_with_statsmodels():
    table = compare_groups(INDICES, GROUPS).set_index(["column", "index"])
    for name, values in INDICES.items():
        idh_row = table.loc["idh", name]
        grade_row = table.loc["grade", name]
        expected = rank_compare_2indep(values[GROUPS["idh"] == "wild"], values[GROUPS["idh"] == "mutant"])
        assert idh_row["effect_size"] == pytest.approx(2 * expected.prob1 - 1)
        # Both statistics are (n - 1) times the fraction of the ranks' variance that lies between groups.
        for row, column, tolerance in ((idh_row, "idh", 0.02), (grade_row, "grade", 1e-9)):
            anova = anova_oneway(values.rank(), GROUPS[column], use_var="equal")
            explained_fraction = 1 / (1 + anova.df_denom / anova.df_num / anova.statistic)
            assert row["p"] == pytest.approx(chi2.sf(149 * explained_fraction, anova.df_num), rel=tolerance)
        assert grade_row["effect_size"] == pytest.approx(explained_fraction)


def test_small_groups_and_missing_values_are_excluded():
    groups = pd.DataFrame({"x": ["a"] * 70 + ["b"] * 70 + ["c"] * 2 + [None] * 8, "y": ["a"] * 149 + ["b"]})
    two_groups, one_group = compare_groups(INDICES[["b"]], groups).to_dict("records")
    assert (two_groups["test"], two_groups["n"], two_groups["note"]) == (
        "Mann-Whitney",
        140,
        "Left out, with under 3 patients: c.",
    )
    assert np.isnan(one_group["p"])


def test_one_stratum_gives_unstratified_result():
    table = compare_groups(INDICES, GROUPS, pd.Series(0, INDICES.index))
    np.testing.assert_allclose(table["effect_size"], table["unstratified_effect_size"])
    np.testing.assert_allclose(table["p"], table["unstratified_p"], rtol=0.02)


def test_stratified_test_removes_confounding_and_keeps_true_difference():
    random = np.random.default_rng(0)
    strata = pd.Series(np.arange(150) % 3)
    is_wild = random.random(150) < 0.15 + 0.35 * strata
    groups = pd.DataFrame({"idh": np.where(is_wild, "wild", "mutant"), "site": strata.astype(str)})
    confounded = random.normal(2 * strata)
    indices = pd.DataFrame({"confounded": confounded, "true": confounded + 1.5 * is_wild})
    table = compare_groups(indices, groups, strata).set_index(["column", "index"])
    assert table.loc[("idh", "confounded"), "p"] > 0.05 > table.loc[("idh", "confounded"), "unstratified_p"]
    assert table.loc[("idh", "true"), "p"] < 0.001
    assert table.loc["site", "p"].isna().all()
    assert (table.loc["site", "unstratified_p"] < 0.001).all()
