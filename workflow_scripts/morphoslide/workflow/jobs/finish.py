"""End a run: move outdated results, print a summary, and fail if no slide was analysed."""

import csv
import logging
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from morphoslide.core.errors import InputError
from morphoslide.study import paths
from morphoslide.workflow.fingerprints import BaseJob, Fingerprint, JobContext, is_done, write_text
from morphoslide.workflow.jobs import compare_methods, compare_patch_methods
from morphoslide.workflow.jobs.cross_validate import describe_score
from morphoslide.workflow.outputs import find_output_path, list_current_results
from morphoslide.workflow.preservation import describe_preserved_files, move_to_outdated
from morphoslide.workflow.study_config import StudyConfig

_MAX_LISTED_SLIDE_COUNT = 20

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job(BaseJob):
    slides: Path | None
    scores: Path | None
    report: Path
    current_results: dict[str, list[str]]  # by glob pattern, the paths that the config produces
    experiment_results: dict[str, list[str]]  # by the path of each experiment's current fingerprint
    summary: Path

    @classmethod
    def from_study(cls, study: StudyConfig) -> Job:
        block_job = compare_methods.Job.from_study(study)
        patch_job = compare_patch_methods.Job.from_study(study)
        block_results = [str(block_job.scores), str(block_job.runs), str(block_job.plot)]
        return cls(
            slides=find_output_path(study, paths.SLIDES),
            scores=find_output_path(study, paths.EVALUATION["scores"]),
            report=Path(paths.REPORT),
            current_results=list_current_results(study),
            experiment_results={
                str(Fingerprint.from_job(block_job).path): block_results,
                str(Fingerprint.from_job(patch_job).path): [str(patch_job.scores)],
            },
            summary=Path(paths.FINISHED),
        )

    def run(self, context: JobContext) -> None:
        current_results = dict(self.current_results)
        for fingerprint_path, result_paths in self.experiment_results.items():
            if not is_done(Path(fingerprint_path)):
                current_results |= {path: [] for path in result_paths}
        _move_outdated_results(current_results)
        paths.UNFINISHED.unlink(missing_ok=True)
        try:
            lines = _describe_slides(self.slides) if self.slides else []
        except InputError as error:
            write_text(self.summary, f"{error}\n")  # the earlier summary describes other tables
            raise
        if self.scores:
            lines.append(describe_score(self.scores))
        text = "\n".join([*lines, *describe_preserved_files(), f"The report is {self.report.absolute()}"])
        write_text(self.summary, text + "\n")
        print(f"\n{text}\n", file=sys.stderr)


def _describe_slides(path: Path) -> list[str]:
    """Return the summary of the slides.tsv at `path`. Raise it as InputError if no slide was analysed."""
    with path.open(encoding="utf-8", newline="") as file:
        slides = list(csv.DictReader(file, delimiter="\t"))
    excluded_slides = [slide for slide in slides if slide["status"] != "ok"]
    flagged_slides = [slide for slide in slides if slide["status"] == "ok" and slide["reason"]]
    analysed_count = len(slides) - len(excluded_slides)
    lines = [
        f"{analysed_count} of {len(slides)} slides analysed, {len(excluded_slides)} excluded; see {path}.",
        *_list_reasons(excluded_slides),
    ]
    if not analysed_count:
        raise InputError("\n".join(lines))
    if flagged_slides:
        lines.append(f"{len(flagged_slides)} set aside, or with some indices withheld:")
        lines += _list_reasons(flagged_slides)
    return lines


def _list_reasons(slides: list[dict[str, str]]) -> list[str]:
    lines = [f"  {slide['slide_id']}: {slide['reason']}" for slide in slides[:_MAX_LISTED_SLIDE_COUNT]]
    if unlisted_count := len(slides) - len(lines):
        lines.append(f"  and {unlisted_count} more")
    return lines


def _move_outdated_results(current_results: Mapping[str, Sequence[str]]) -> None:
    """Move each glob pattern's matches that are not listed, which would be mistaken for this run's."""
    for pattern, current_paths in current_results.items():
        for path in set(Path().glob(pattern)) - set(map(Path, current_paths)):
            if not path.name.startswith("."):  # another job's temporary file
                move_to_outdated(path)
                log.info("%s is out of date, and was moved to %s.", path, paths.OUTDATED)
