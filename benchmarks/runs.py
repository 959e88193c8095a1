"""Run commands and Snakemake for the benchmarks."""

import os
import re
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from morphoslide.planning.location import WORKFLOW


@dataclass(frozen=True)
class Cost:
    cpu: float
    wall: float
    output: str


def measure_cost(*command: object, **variables: str) -> Cost:
    """Run `command` with the environment `variables`. CPU time includes all child processes."""
    before = os.times()
    start = time.perf_counter()
    process = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=os.environ | variables
    )
    if process.returncode:
        sys.exit(process.stdout + process.stderr)
    after = os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return Cost(cpu, time.perf_counter() - start, process.stdout)


def run_snakemake(study: Path, *targets: str, cores: int = 2, **config: object) -> Cost:
    overrides = ["--config", *(f"{key}={value}" for key, value in config.items())] if config else []
    locations = ["--snakefile", WORKFLOW / "Snakefile", "--directory", study]
    return measure_cost(sys.executable, "-m", "snakemake", *targets, "--cores", cores, *locations, *overrides)


def read_stage_costs(study: Path) -> tuple[Counter[str], int]:
    """Return CPU seconds by rule, and the largest job's megabytes, from the jobs' logs."""
    seconds = Counter[str]()
    peak_mb = 0
    for log in (study / "logs").rglob("*.log"):
        if match := re.search(r"Done in (\S+) CPU seconds and (\d+) MB", log.read_text()):
            seconds[log.relative_to(study / "logs").parts[0].removesuffix(".log")] += float(match[1])
            peak_mb = max(peak_mb, int(match[2]))
    return seconds, peak_mb
