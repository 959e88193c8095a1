from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from morphoslide.core.errors import InputError
from morphoslide.core.tables import read_table
from morphoslide.statistics.clinical.reader import read_endpoints
from morphoslide.statistics.risk_file import RiskFile
from morphoslide.statistics.settings import SurvivalSettings
from morphoslide.statistics.survival import (
    OutcomeSettings,
    SheetData,
    analyse_endpoints,
    build_outcome_tables,
)

FIXTURES = Path(__file__).with_name("format2")


def read_cohort(cohort):
    settings = SurvivalSettings(patient="patient_id", time="days", event="died", covariates=["age"])
    clinical = read_endpoints(FIXTURES / f"{cohort}.clinical.tsv", settings)[""]
    patients = read_table(FIXTURES / f"{cohort}.patients.tsv")
    return patients, clinical, OutcomeSettings(risk_file=RiskFile.from_path(FIXTURES / "risk_score.json"))


def validate_risk_score(cohort):
    return build_outcome_tables(*read_cohort(cohort))[0]


@pytest.mark.parametrize(
    ("table", "columns"),
    [
        ("risk", ["model", "concordance", "n", "events"]),
        ("risk_patients", ["patient_id", "score", "risk_group"]),
    ],
)
def test_risk_score_gives_released_results(table, columns):
    expected = read_table(FIXTURES / f"validation.{table}.tsv")[columns]
    actual = validate_risk_score("validation")[table][columns]
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=1e-5)


def test_risk_score_excludes_its_training_patients():
    assert validate_risk_score("training")["risk"]["n"].tolist() == [0]


@pytest.mark.parametrize("days_per_unit", [30, 30.4375, 365.25])
def test_risk_score_excludes_its_training_patients_in_other_units_and_endpoints(days_per_unit):
    patients, clinical, outcome_settings = read_cohort("training")
    outcomes = clinical.outcomes
    endpoints = {
        "": replace(clinical, outcomes=outcomes.assign(time=(outcomes["time"] / days_per_unit).round(3))),
        "relapse": replace(clinical, outcomes=outcomes.assign(time=outcomes["time"] / 2 + 3)),
    }
    results = analyse_endpoints(patients, endpoints, outcome_settings, SheetData())
    assert [result.tables["risk"]["n"].tolist() for result in results.values()] == [[0], [0]]


def test_risk_score_refuses_age_in_days():
    patients, clinical, outcome_settings = read_cohort("validation")
    with pytest.raises(InputError, match="units"):
        build_outcome_tables(
            patients, replace(clinical, covariates=clinical.covariates * 365.25), outcome_settings
        )
