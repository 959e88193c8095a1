import numpy as np
import pytest
from scipy import stats
from statsmodels.duration.hazard_regression import PHReg

from morphoslide.statistics.concordance import RankedScores
from morphoslide.statistics.cox import (
    RiskSets,
    compute_log_likelihoods,
    compute_proportional_hazards_p,
    find_max_penalty,
    fit_cox,
    fit_cox_path,
)

RANDOM = np.random.default_rng(0)
TERMS = RANDOM.normal(size=(150, 5))
STRATA = RANDOM.integers(4, size=150)
TIME = np.ceil(8 * RANDOM.exponential(np.exp(STRATA / 2 - TERMS[:, 0] + TERMS[:, 1] / 2)))  # many ties
EVENT = RANDOM.random(150) < 0.7
RISK_SETS = RiskSets.from_arrays(TIME, EVENT, STRATA)
ORACLE = PHReg(TIME, TERMS, EVENT, strata=STRATA, ties="efron")


def test_fit_cox_agrees_with_statsmodels():
    expected = ORACLE.fit()
    fit = fit_cox(TERMS, RISK_SETS, ridge=0)
    np.testing.assert_allclose(fit.coefficients, expected.params, atol=1e-6)
    np.testing.assert_allclose(fit.covariance, expected.cov_params(), atol=1e-7)
    assert compute_log_likelihoods(TERMS @ expected.params[:, None], RISK_SETS) == pytest.approx(
        [expected.llf]
    )


def test_fit_cox_path_satisfies_optimality_conditions():
    l1_ratio = 0.2
    penalties = find_max_penalty(TERMS, RISK_SETS, l1_ratio) * np.array([1, 0.99, 0.3, 0.01])
    path = fit_cox_path(TERMS, RISK_SETS, penalties, l1_ratio)
    assert np.count_nonzero(path, axis=0)[[0, 1, 3]].tolist() == [0, 1, 5]
    for penalty, coefficients in zip(penalties, path.T, strict=True):
        slopes = ORACLE.score(coefficients) / len(TIME) - penalty * (1 - l1_ratio) * coefficients
        is_active = coefficients != 0
        lasso = penalty * l1_ratio
        np.testing.assert_allclose(slopes[is_active], lasso * np.sign(coefficients[is_active]), atol=1e-5)
        assert (np.abs(slopes[~is_active]) <= lasso + 1e-9).all()


def test_proportional_hazards_p_is_uniform_under_proportional_hazards():
    random = np.random.default_rng(0)
    p_values = []
    for _ in range(200):
        time = random.exponential(np.exp(STRATA - TERMS[:, 0] / 2))
        risk_sets = RiskSets.from_arrays(time, EVENT, STRATA)
        event_ranks = stats.rankdata(time)[risk_sets.order][risk_sets.event]
        p_values.append(compute_proportional_hazards_p(fit_cox(TERMS[:, :2], risk_sets, 0), event_ranks)[0])
    assert stats.kstest(p_values, "uniform").pvalue > 0.01


def test_concordance_equals_weighted_count_of_all_pairs():
    scores = TERMS[:, 0].round(1)
    weights = np.random.default_rng(0).integers(3, size=150)
    outlives = np.less.outer(TIME, TIME) | (np.equal.outer(TIME, TIME) & ~EVENT)
    pair_weights = np.outer(weights * EVENT, weights) * outlives * np.equal.outer(STRATA, STRATA)
    expected = np.average((1 + np.sign(np.subtract.outer(scores, scores))) / 2, weights=pair_weights)
    assert RankedScores.from_scores(scores, RISK_SETS).compute_concordance(weights) == pytest.approx(expected)
