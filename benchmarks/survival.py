"""Check the Cox models: against statsmodels on real patients and with rare categories, and with no effect.

python benchmarks/survival.py tcga_cdr_gbm_kirc.tsv
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.base.model import LikelihoodModel
from statsmodels.duration.hazard_regression import PHReg

from morphoslide.indices.definitions import IndexScope, compute_indices
from morphoslide.indices.totals import Totals
from morphoslide.statistics.clinical.reader import read_clinical
from morphoslide.statistics.matching import match_patients, select_followed_patients
from morphoslide.statistics.outcomes import COX, compute_index_steps, fit_index_models

CLASSES = ["necrosis", "tumour"]
PATIENT_COUNT = 40


def compare_age_in_gbm(path: Path) -> None:
    clinical = read_clinical(path)
    age, cancer = (column for _, column in clinical.covariates.items())
    outcomes = select_followed_patients(
        match_patients(age.index[cancer.str.lower() == "gbm"], clinical.outcomes)
    )
    years = age[outcomes.index].to_frame("age")
    ours = fit_index_models(COX, years, outcomes, years[[]], pd.Series({"age": 10})).iloc[0]
    reference = PHReg(outcomes["time"], years / 10, outcomes["event"], ties="efron").fit()
    print(f"Ten years of age in GBM ({ours['n']} patients, {ours['events']} deaths)")
    print("  morphoslide  {:.5f} ({:.5f} to {:.5f})".format(*ours[["hazard_ratio", "ci_low", "ci_high"]]))
    print(
        "  statsmodels  {:.5f} ({:.5f} to {:.5f})".format(
            *np.exp([*reference.params, *reference.conf_int()[0]])
        )
    )


def simulate_null_p(rng: np.random.Generator) -> float:
    """Return the p-value of a cohort whose patients have two to five similar slides, and no true effect."""
    rows = []
    for patient_mean in rng.beta(2, 5, PATIENT_COUNT):
        fractions = rng.beta(30 * patient_mean, 30 * (1 - patient_mean), rng.integers(2, 6))
        areas = np.column_stack([fractions, 1 - fractions]) * rng.uniform(20, 300, (len(fractions), 1))
        slides = [
            Totals.from_squares(pd.DataFrame({"label": CLASSES, "zone": 0, "tissue_mm2": slide_areas}), None)
            for slide_areas in areas
        ]
        rows.append(compute_indices(Totals.from_parts(slides), IndexScope(CLASSES)))
    necrosis = pd.DataFrame(rows)[["fraction_necrosis"]]
    death = rng.exponential(1, PATIENT_COUNT)
    censoring = rng.exponential(3, PATIENT_COUNT)
    outcomes = pd.DataFrame({"time": np.minimum(death, censoring), "event": death < censoring})
    return float(
        fit_index_models(COX, necrosis, outcomes, necrosis[[]], compute_index_steps(necrosis))["p"][0]
    )


def simulate_rare_categories(rng: np.random.Generator) -> pd.DataFrame:
    """Simulate two common stages and up to five rare ones, with early, absent or censored events."""
    size = rng.integers(60, 130)
    stage = rng.choice(["iii", "iv"], size, p=[0.8, 0.2]).astype(object)
    x = rng.random(size)
    death = rng.exponential(1000 * np.exp(0.5 * x))
    censoring = rng.exponential(2500, size)
    for index in range(rng.integers(1, 6)):
        rows = slice(2 * index, 2 * index + rng.integers(1, 3))
        stage[rows] = f"rare {index}"
        death[rows] *= rng.choice([0.002, 0.05, 1, 100])
        censoring[rows] *= rng.choice([0.001, 1, 1, 1])
    time = np.ceil(np.minimum(death, censoring))
    return pd.DataFrame({"x": x, "stage": stage, "time": time, "event": (death < censoring) * 1.0})


def compare_rare_categories(rng: np.random.Generator) -> np.ndarray:
    """Return the differences from statsmodels' BFGS fit in the log hazard ratio and its standard error."""
    cohort = simulate_rare_categories(rng)
    ours = fit_index_models(
        COX, cohort[["x"]], cohort[["time", "event"]], cohort[["stage"]], pd.Series({"x": 1})
    )
    ratio, high = np.log(ours.loc[1, ["hazard_ratio", "ci_high"]].to_numpy(float))
    terms = pd.get_dummies(cohort[["x", "stage"]], drop_first=True, dtype=float)
    model = PHReg(cohort["time"], terms, cohort["event"], ties="efron")
    # PHReg.fit inverts the Hessian, which is singular if a category left before the first death.
    reference = LikelihoodModel.fit(
        model, method="bfgs", gtol=1e-7, maxiter=1000, disp=False, skip_hessian=True
    ).params
    error = np.sqrt(np.linalg.pinv(-model.hessian(reference), 1e-10)[0, 0])
    return np.abs([ratio - reference[0], (high - ratio) / stats.norm.ppf(0.975) - error])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clinical", type=Path, help="the TCGA Clinical Data Resource, or its GBM rows")
    parser.add_argument("--cohorts", type=int, default=1000)
    arguments = parser.parse_args()
    compare_age_in_gbm(arguments.clinical)
    rng = np.random.default_rng(0)
    differences = np.array([compare_rare_categories(rng) for _ in range(200)])
    print("200 cohorts with rare categories, largest differences from statsmodels (nan if one is not fitted)")
    print("  log hazard ratio {:.5f}, standard error {:.5f}".format(*differences.max(axis=0)))
    rng = np.random.default_rng(0)
    p = np.array([simulate_null_p(rng) for _ in range(arguments.cohorts)])
    print(f"{len(p)} null cohorts: {(p < 0.05).mean():.1%} at p < 0.05, {np.isnan(p).sum()} not fitted")


if __name__ == "__main__":
    main()
