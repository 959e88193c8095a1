import numpy as np
import pandas as pd
import pytest

from morphoslide.core.classes import ClassRoles
from morphoslide.core.tables import read_table, write_table
from morphoslide.report.cohort_page import write_report
from morphoslide.report.outcome_section import read_outcomes
from morphoslide.statistics.settings import SurvivalSettings
from morphoslide.study.settings import Settings
from morphoslide.synthetic.study import HAZARD_RATIO, simulate_outcomes
from morphoslide.workflow.fingerprints import JobContext, UserFile
from morphoslide.workflow.jobs import survival

COLUMNS = {"time": "days", "event": "died"}


@pytest.fixture
def run_survival_job(tmp_path):
    """Run the job on 60 patients with the demo's effect. The first `training_count` trained the model."""

    def run_job(training_count=10, analysed_count=60, **columns):
        rng = np.random.default_rng(0)
        ids = [f"{number:03d}" for number in range(60)]
        necrosis = rng.uniform(0.05, 0.6, len(ids))
        clinical = simulate_outcomes(ids, necrosis, rng).assign(
            responded=1 * (rng.random(60) > 1.5 * necrosis)
        )
        clinical = clinical.assign(
            site=["", *"ab" * 29, "a"],
            weeks=rng.integers(1, 200, 60),
            relapsed=clinical["died"][::-1].to_numpy(),
        )
        clinical["Ki-67 {%}"] = rng.normal(0, 10, 60).round(1)
        necrosis[analysed_count:] = np.nan
        patients = {
            "patient_id": ids,
            "used_in_training": np.arange(60) < training_count,
            "fraction_necrosis": necrosis,
        }
        write_table(tmp_path / "clinical.tsv", clinical)
        write_table(tmp_path / "patients.tsv", pd.DataFrame(patients))
        clinical = UserFile.from_path(tmp_path / "clinical.tsv")
        survival.Job(
            tmp_path / "patients.tsv",
            clinical,
            SurvivalSettings(**columns),
            ClassRoles(),
            0,
            None,
            None,
            {},
            tmp_path / "survival",
        ).run(JobContext())
        return tmp_path / "survival"

    return run_job


def test_simulated_effect_is_detected_with_and_without_training_patients(run_survival_job):
    directory = run_survival_job(**COLUMNS)
    for name, patients in (("cox", 60), ("cox_without_training", 50)):
        table = read_table(directory / f"{name}.tsv")
        assert table[["adjusted", "n"]].to_numpy().tolist() == [[False, patients], [True, patients]]
        assert (table["ci_low"].between(1, HAZARD_RATIO) & (table["ci_high"] > HAZARD_RATIO)).all()


def test_binary_outcome_alone_replaces_earlier_survival_results(run_survival_job):
    run_survival_job(**COLUMNS)
    directory = run_survival_job(training_count=0, outcome="responded")
    assert (read_table(directory / "logistic.tsv")["ci_high"] < 1).all()
    assert [figure.name for figure in read_outcomes(directory, {}).figures] == ["logistic"]


@pytest.mark.parametrize("case", [{"training_count": 60}, {"analysed_count": 0}])
def test_empty_cohort_gives_no_estimates(run_survival_job, case):
    directory = run_survival_job(**case, **COLUMNS, outcome="responded")
    assert read_table(directory / "cox_without_training.tsv")["p"].isna().all()
    assert not read_outcomes(directory, {}).analyses[1].curves


def test_report_shows_secondary_endpoints_strata_groups_and_user_indices(run_survival_job):
    settings = {"strata": ["site"], "groups": ["responded"], "own_indices": ["Ki-67 {%}"]}
    directory = run_survival_job(
        **COLUMNS, **settings, endpoints={"Relapse/any": {"time": "weeks", "event": "relapsed"}}
    )
    outcomes = read_outcomes(directory, {})
    for endpoint in (outcomes, outcomes.secondary["Relapse/any"]):
        cox = read_table(directory / endpoint.subdirectory / "cox.tsv")
        assert (cox["index"].unique().tolist(), set(cox["n"])) == (["fraction_necrosis", "Ki-67 {%}"], {59})
    assert outcomes.risk["score"]["ci_low"] > 0.5 > outcomes.secondary["Relapse/any"].risk["score"]["ci_low"]
    assert outcomes.groups["responded"][0]["effect_size"].iloc[0] < 0
    assert len({figure.name for figure in outcomes.figures}) == len(outcomes.figures)
    write_report(directory.parent, Settings(), None, None, directory)
    page = (directory.parent / "index.html").read_text()
    for text in (
        "Outcome: Relapse/any",
        "By responded",
        "the score ranks outcomes better",
        "stratified by site",
    ):
        assert text in page
