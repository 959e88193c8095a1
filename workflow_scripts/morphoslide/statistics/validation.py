"""Cross-validate a risk score, and estimate its concordance on held-out patients."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from morphoslide.statistics.concordance import RankedScores
from morphoslide.statistics.cox import RiskSets, get_stratum_codes
from morphoslide.statistics.curves import compare_curves
from morphoslide.statistics.risk_score import IndexScaler, RiskScore, split_folds

MIN_TRAINING_EVENT_COUNT = 20
MIN_TEST_EVENT_COUNT = 10
REPEAT_COUNT = 5
RESAMPLE_COUNT = 500
# In cross-validation each patient also trains the models that score the others. The bootstrap does not refit
# those models, and so gives about half of the true variance. Standard errors are multiplied by this.
_CROSS_VALIDATION_ERROR_INFLATION = 2**0.5
RISK_SCORE = "risk score"
CROSS_VALIDATION = "cross-validation"
COLUMNS = [
    "validation",
    "model",
    "concordance",
    "ci_low",
    "ci_high",
    "p",
    "q",
    "n",
    "events",
    "imputed",
    "note",
]


@dataclass(frozen=True)
class PatientData:
    """The tables of the patients with a follow-up, in the same row order."""

    indices: pd.DataFrame
    covariates: pd.DataFrame
    outcomes: pd.DataFrame  # time, event and, if there are strata, stratum

    def select_rows(self, mask: np.ndarray | pd.Series) -> PatientData:
        return PatientData(self.indices[mask], self.covariates[mask], self.outcomes[mask])

    @property
    def event_count(self) -> int:
        return int(self.outcomes["event"].sum())


@dataclass(frozen=True)
class ValidationResult:
    tables: dict[str, pd.DataFrame]  # by file name
    score: RiskScore | None = None
    fitted_on: tuple[str, ...] = ()  # patient ids

    @classmethod
    def from_refusal(cls, method: str, patients: PatientData, reason: str) -> ValidationResult:
        row = {
            "validation": method,
            "model": "score",
            "n": len(patients.outcomes),
            "events": patients.event_count,
            "note": reason,
        }
        return cls({"risk": pd.DataFrame([row], columns=COLUMNS)})


@dataclass(frozen=True)
class FoldPredictions:
    """One fold's predictions for its test patients."""

    rows: np.ndarray  # positions among the patients
    values: np.ndarray  # a column for the score, and optionally for the covariates and for both


def cross_validate_score(
    patients: PatientData, seed: int, tissue_training_ids: pd.Index | None = None
) -> ValidationResult:
    """Fit a risk score on `patients`, and test it by repeated nested cross-validation.

    No held-out patient takes part in the scaling, model selection or fitting of the model that scores them.
    The patients in `tissue_training_ids` trained the tissue model: they are used to fit, and never to test.
    """
    patients = patients.select_rows(patients.covariates.notna().all(axis=1))
    if patients.event_count < MIN_TRAINING_EVENT_COUNT:
        return ValidationResult.from_refusal(
            CROSS_VALIDATION,
            patients,
            f"A score takes {MIN_TRAINING_EVENT_COUNT} events among patients with every covariate, "
            f"and there are {patients.event_count}.",
        )
    if not IndexScaler.fit(patients.indices).names:
        return ValidationResult.from_refusal(
            CROSS_VALIDATION, patients, "No tested index that is not exploratory varies among the patients."
        )
    rng = np.random.default_rng(seed)
    score = RiskScore.fit(patients.indices, patients.covariates, patients.outcomes, rng)
    patient_ids = patients.outcomes.index
    is_tested = ~patient_ids.isin([] if tissue_training_ids is None else tissue_training_ids)
    tested = patients.select_rows(is_tested)
    notes = []
    if not is_tested.all():
        notes.append(
            f"{(~is_tested).sum()} patients who trained the tissue model helped to fit the score, "
            "and are left out of its test."
        )
    if tested.event_count < MIN_TEST_EVENT_COUNT:
        notes.append(f"A test takes {MIN_TEST_EVENT_COUNT} events, and there are {tested.event_count}.")
        refusal = ValidationResult.from_refusal(CROSS_VALIDATION, tested, " ".join(notes))
        return ValidationResult(refusal.tables, score, tuple(patient_ids))

    event = patients.outcomes["event"].to_numpy(bool)
    strata = get_stratum_codes(patients.outcomes)
    tested_rows = np.cumsum(is_tested) - 1
    model_count = 3 if score.covariate_coefficients.any() else 1
    high_counts = np.zeros(len(event))
    folds = []
    for _ in range(REPEAT_COUNT):
        for test_mask in split_folds(event, strata, rng):
            training = patients.select_rows(~test_mask)
            fold_score = RiskScore.fit(training.indices, training.covariates, training.outcomes, rng)
            values = fold_score.predict(patients.indices[test_mask], patients.covariates[test_mask])
            high_counts[test_mask] += values[:, 0] > fold_score.threshold
            folds.append(
                FoldPredictions(
                    tested_rows[test_mask & is_tested], values[is_tested[test_mask], :model_count]
                )
            )
    is_high = high_counts > REPEAT_COUNT / 2
    tables = tabulate_validation(CROSS_VALIDATION, tested, score, folds, is_high[is_tested], rng, notes)
    tables["risk_patients"] = tabulate_patient_scores(patients, score, is_high)
    return ValidationResult(tables, score, tuple(patient_ids))


def tabulate_patient_scores(patients: PatientData, score: RiskScore, is_high: np.ndarray) -> pd.DataFrame:
    columns = {
        "score": score.compute_scores(patients.indices),
        "risk_group": np.where(is_high, "high", "low"),
        "imputed": _find_imputed_values(patients, score).sum(axis=1),
    }
    return pd.DataFrame(columns, patients.outcomes.index).reset_index(names="patient_id")


def _find_imputed_values(patients: PatientData, score: RiskScore) -> pd.DataFrame:
    weighted = [name for name, weight in zip(score.scaling.names, score.weights, strict=True) if weight]
    return patients.indices[weighted].isna()


def tabulate_validation(
    method: str,
    patients: PatientData,
    score: RiskScore,
    folds: list[FoldPredictions],
    is_high: np.ndarray,
    rng: np.random.Generator,
    notes: list[str],
) -> dict[str, pd.DataFrame]:
    """Return the concordances of `folds` on the tested `patients`, and the curves of the risk groups."""
    is_imputed = _find_imputed_values(patients, score)
    if imputed_count := int(is_imputed.sum(axis=None)):
        patient_count = is_imputed.any(axis=1).sum()
        notes = [*notes, f"{imputed_count} missing values of {patient_count} patients were set to the mean."]
    error_inflation = _CROSS_VALIDATION_ERROR_INFLATION if method == CROSS_VALIDATION else 1
    table = _estimate_concordances(patients.outcomes, folds, rng, error_inflation)
    if table["concordance"].isna().all():
        notes = [*notes, "No two tested patients of one stratum can be compared."]
    table = table.assign(
        validation=method,
        q=np.nan,
        n=len(patients.outcomes),
        events=patients.event_count,
        imputed=imputed_count,
        note=" ".join(notes),
    )
    tables = {"risk": table[[*COLUMNS, *table.columns.difference(COLUMNS)]]}
    if is_high.any() and not is_high.all():
        curves = compare_curves(patients.outcomes, is_high).assign(index=RISK_SCORE, median=score.threshold)
        if method == CROSS_VALIDATION:
            # The groups were derived from these outcomes, so a log-rank p-value would be invalid.
            curves[curves.columns.intersection(["logrank_p", "unstratified_logrank_p"])] = np.nan
        tables["risk_kaplan_meier"] = curves
    return tables


def _estimate_concordances(
    outcomes: pd.DataFrame, folds: list[FoldPredictions], rng: np.random.Generator, error_inflation: float
) -> pd.DataFrame:
    """Compute Harrell's concordances over the pairs within each fold and stratum, with bootstrap intervals.

    Pairs from different folds were scored by different models, and would bias the concordance below 0.5
    when there is no effect.
    """
    rows = np.concatenate([fold.rows for fold in folds])
    values = np.concatenate([fold.values for fold in folds])
    fold_indices = np.repeat(np.arange(len(folds)), [len(fold.rows) for fold in folds])
    time = outcomes["time"].to_numpy(float)[rows]
    event = outcomes["event"].to_numpy(bool)[rows]

    def rank_models(strata: np.ndarray) -> list[RankedScores]:
        risk_sets = RiskSets.from_arrays(time, event, strata)
        return [RankedScores.from_scores(column, risk_sets) for column in values.T]

    def compute_concordances(models: list[RankedScores], weights: np.ndarray | None = None) -> list[float]:
        concordances = [model.compute_concordance(weights) for model in models]
        gain = [concordances[2] - concordances[1]] if len(models) > 1 else []
        return concordances + gain

    models = rank_models(get_stratum_codes(outcomes)[rows] * len(folds) + fold_indices)
    estimates = np.array(compute_concordances(models))
    probabilities = np.full(len(outcomes), 1 / len(outcomes))
    resamples = [
        compute_concordances(models, rng.multinomial(len(outcomes), probabilities)[rows])
        for _ in range(RESAMPLE_COUNT)
    ]
    errors = error_inflation * pd.DataFrame(resamples).std(ddof=0).to_numpy()
    excess = estimates - np.array([0.5, 0.5, 0.5, 0])[: len(estimates)]
    table = pd.DataFrame(
        {
            "model": ["score", "covariates", "both", "gain"][: len(estimates)],
            "concordance": estimates,
            "ci_low": estimates - 1.96 * errors,
            "ci_high": np.minimum(estimates + 1.96 * errors, 1),
            # Two-sided, like the other tests, but a result worse than chance is never significant.
            "p": np.minimum(2 * stats.norm.sf(excess / np.maximum(errors, 1e-12)), 1),
        }
    )
    if "stratum" in outcomes:
        table["unstratified_concordance"] = compute_concordances(rank_models(fold_indices))
    return table
