"""The risk score on synthetic cohorts: its false positive rate and its power.

python benchmarks/risk_score.py [--cohorts 200]
"""

import argparse

import pandas as pd

from morphoslide.statistics.external_validation import validate_risk_score
from morphoslide.statistics.risk_file import RiskFile
from morphoslide.statistics.validation import cross_validate_score
from morphoslide.synthetic.cohorts import simulate_patients


def run_trial(seed: int, effect: float) -> dict[str, float]:
    """Validate a score within one cohort and on a second. With an odd `seed`, age has an effect too."""
    first, second = (
        simulate_patients(cohort_seed, effect=effect, age_effect=0.4 * (seed % 2))
        for cohort_seed in (seed, seed + 10**6)
    )
    internal = cross_validate_score(first, 0)
    saved = RiskFile.from_score(internal.score, {}, "event", []).model_dump_json()
    external = validate_risk_score(RiskFile.model_validate_json(saved), second, 0)
    row = {}
    for name, validation in (("held out", internal), ("second cohort", external)):
        table = validation.tables["risk"].set_index("model")
        row[f"{name}: concordance"] = table.loc["score", "concordance"]
        row[f"{name}: better than chance"] = float(table.loc["score", "ci_low"] > 0.5)
        row[f"{name}: gain claimed"] = float(table.loc["gain", "ci_low"] > 0)
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohorts", type=int, default=200, help="with no effect; a tenth as many have one")
    count = parser.parse_args().cohorts
    means = {
        name: pd.DataFrame(run_trial(seed, effect) for seed in range(cohorts)).mean()
        for name, effect, cohorts in (("no effect", 0, count), ("hazard ratio 2.2", 0.8, count // 10))
    }
    print(pd.DataFrame(means).round(3).to_string())
