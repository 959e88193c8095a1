"""Helpers that edit and run small synthetic studies."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from morphoslide.core.tables import read_table, write_table
from morphoslide.planning.location import WORKFLOW

SLIDES = ("synthetic01", "synthetic02", "synthetic03")
ANNOTATED = SLIDES[:2]
UNANNOTATED = SLIDES[2]


def wait_until(condition, process):
    """Poll `condition` until it holds. Fail if `process` exits first."""
    while not condition():
        assert process.poll() is None, "The process exited before the condition held."
        time.sleep(0.001)


def list_messages(text):
    """Return the lines of the terminal's `text`, without Snakemake's preamble and the progress lines."""
    routine = r"Using |Complete log|\w+: (done|\d+ of \d+ slides)$"
    return [line for line in text.splitlines() if not re.match(routine, line)]


@dataclass
class Run:
    status: int
    text: str  # the terminal's output
    jobs: set[tuple[str, str | None]]  # the rule and slide of each job that started, or would in a dry run

    @property
    def rules(self):
        return {rule for rule, _ in self.jobs}

    def list_slides(self, rule):
        return {slide for job_rule, slide in self.jobs if job_rule == rule}


def parse_logged_jobs(log):
    """Return the rule and slide of each job that Snakemake's `log` describes, except for the targets."""
    jobs = set()
    for rule, description in re.findall(r"^(?:local)?rule (\w+):\n((?:    .*\n)+)", log, re.MULTILINE):
        if "output:" in description:
            slide_match = re.search(r"wildcards: .*slide=([^,\n]+)", description)
            jobs.add((rule, slide_match[1] if slide_match else None))
    return jobs


def format_overrides(config):
    return [f"{key}={value}" for key, value in config.items()]


@dataclass
class StudyDirectory:
    path: Path

    def __truediv__(self, name):
        return self.path / name

    def try_run(self, *arguments, cores=2, **config):
        """Run the workflow in this process. `arguments` are targets, `--dry-run` and `--forceall`."""
        from in_process import run_workflow  # Snakemake takes a second to import

        return Run(*run_workflow(self.path, list(map(str, arguments)), format_overrides(config), cores))

    def run(self, *arguments, **config):
        run = self.try_run(*arguments, **config)
        assert run.status == 0, run.text
        return run

    def plan_run(self, *arguments, **config):
        return self.run(*arguments, "--dry-run", **config)

    def expect_refusal(self, *arguments, **config):
        """Return a run that must fail with a message and no traceback."""
        run = self.try_run(*arguments, **config)
        assert run.status != 0, run.text
        assert "Traceback" not in run.text, run.text
        return run

    def copy(self, destination):
        shutil.copytree(self.path, destination)
        return StudyDirectory(destination)

    def read_slides(self):
        return read_table(self / "results/slides.tsv").set_index("slide_id")

    def read_sheet(self):
        sheet = pd.read_csv(self / "config/slides.tsv", sep="\t", dtype=str, keep_default_na=False)
        return sheet.set_index("slide_id")

    def edit_sheet(self, slide_id, **cells):
        sheet = self.read_sheet()
        for column, value in cells.items():
            sheet.loc[slide_id, column] = value
        write_table(self / "config/slides.tsv", sheet.reset_index())

    def edit_annotation(self, slide_id):
        """Remove one region, which changes the model and so every slide's map."""
        path = self / f"annotations/{slide_id}.geojson"
        annotation = json.loads(path.read_text())
        path.write_text(json.dumps(annotation | {"features": annotation["features"][1:]}))

    def hash_results(self):
        """Return the checksum of each result and cache. Hidden files and fingerprints are left out."""
        return {
            path: checksum
            for path, checksum in self.hash_files("results/**/*").items()
            if not any(part.startswith(".") or part in ("stamps", "UNFINISHED.txt") for part in path.parts)
        }

    def hash_files(self, pattern):
        return {
            path.relative_to(self.path): hashlib.sha256(path.read_bytes()).hexdigest()
            for path in self.path.glob(pattern)
            if path.is_file()
        }


class SubprocessStudy(StudyDirectory):
    """A study that is run by the `snakemake` command. Each run takes seconds more than one in process."""

    def build_command(self, *arguments, cores=2, **config):
        overrides = ["--config", *format_overrides(config)] if config else []
        return [
            *(sys.executable, "-m", "snakemake", *map(str, arguments), "--cores", str(cores)),
            *("--snakefile", str(WORKFLOW / "Snakefile"), "--directory", str(self.path), *overrides),
        ]

    def try_run(self, *arguments, env=None, **config):
        process = subprocess.run(
            self.build_command(*arguments, **config),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | (env or {}),
        )
        log_match = re.search(r"^Complete log\(s\): (.*)", process.stdout, re.MULTILINE)
        log = Path(log_match[1]).read_text() if log_match else process.stdout
        return Run(process.returncode, process.stdout, parse_logged_jobs(log))

    def start(self, *arguments, env=None, **config):
        """Start Snakemake in a new process group, with its standard error in a pipe."""
        return subprocess.Popen(
            self.build_command(*arguments, **config),
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | (env or {}),
            start_new_session=True,
        )
