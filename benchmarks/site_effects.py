"""How often synthetic cohorts with site effects give a headline finding, with and without a true effect.

python benchmarks/site_effects.py [--cohorts 200] [--sites 6]
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd

from morphoslide.core.tables import write_table
from morphoslide.statistics.clinical.reader import read_endpoints
from morphoslide.statistics.headline import SIGNIFICANCE_LEVEL, select_findings
from morphoslide.statistics.settings import EndpointSettings, SurvivalSettings
from morphoslide.statistics.survival import OutcomeSettings, SheetData, analyse_endpoints
from morphoslide.synthetic.cohorts import simulate_site_study

SETTINGS = SurvivalSettings(
    outcome="responded",
    groups=["grade"],
    endpoints={"relapse": EndpointSettings(time="relapse_time", event="relapsed")},
)
PLANTED_EFFECT = 0.5


def find_claims(seed: int, effect: float, site_count: int) -> dict[str, bool]:
    """Return which kinds of headline finding one cohort has."""
    patients, clinical = simulate_site_study(seed, effect=effect, site_count=site_count)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "clinical.tsv")
        write_table(path, clinical)
        endpoints = read_endpoints(path, SETTINGS)
    results = analyse_endpoints(patients, endpoints, OutcomeSettings(), SheetData())
    tables = {
        f"{endpoint or 'main'} {name}": table
        for endpoint, result in results.items()
        for name, table in result.tables.items()
        if "in_headline" in table
    }
    claims = {name: not select_findings(table).empty for name, table in tables.items()}
    tests = pd.concat(tables.values()).query("in_headline")
    return claims | {
        "any finding": any(claims.values()),
        "any finding, unstratified": (tests["unstratified_q"] < SIGNIFICANCE_LEVEL).any(),
        "the first index": "fraction_class0" in set(select_findings(tables["main cox"])["index"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohorts", type=int, default=200, help="with no effect; a tenth as many have one")
    parser.add_argument("--sites", type=int, default=6)
    arguments = parser.parse_args()
    rates = {
        f"{count} cohorts, log hazard ratio {effect}": pd.DataFrame(
            find_claims(seed, effect, arguments.sites) for seed in range(count)
        ).mean()
        for effect, count in ((0, arguments.cohorts), (PLANTED_EFFECT, arguments.cohorts // 10))
    }
    print(pd.DataFrame(rates).round(3).to_string())


if __name__ == "__main__":
    main()
