"""Select regions to annotate from all the slides' candidates, and export them for QuPath."""

import json
from dataclasses import dataclass
from pathlib import Path

from morphoslide.core.atomic import write_atomically
from morphoslide.study import paths
from morphoslide.workflow.fingerprints import BaseJob, JobContext
from morphoslide.workflow.study_config import StudyConfig


@dataclass(frozen=True)
class SlideCandidates:
    slide_id: str
    patient_id: str
    directory: Path  # in the report; it has places.json unless the slide failed the quality checks


@dataclass(frozen=True)
class Job(BaseJob):
    FEEDS_REPORT = False
    EXTRA_SOURCES = ("export/**",)

    slides: list[SlideCandidates]
    qupath_crops: bool
    output_directory: Path

    @classmethod
    def from_study(cls, study: StudyConfig) -> Job:
        directory_pattern = paths.PATTERN_PICTURES if study.finds_patterns else paths.SLIDE_PAGE
        slides = [
            SlideCandidates(row.slide_id, row.patient_id, paths.format_path(directory_pattern, slide=stem))
            for stem, row in sorted(study.slides.items())
        ]
        return cls(slides, study.settings.qupath_crops is not False, Path(paths.SUGGESTED))

    def list_output_directories(self) -> list[Path]:
        return [self.output_directory]

    def run(self, context: JobContext) -> None:
        import pandas as pd

        from morphoslide.core.tables import write_table
        from morphoslide.export.qupath import write_suggestions
        from morphoslide.tissue.suggestions import COLUMNS, select_cohort_suggestions

        candidates = []
        origins = {}
        for slide in self.slides:
            path = slide.directory / "places.json"
            if path.exists():
                content = json.loads(path.read_text())
                stem = slide.directory.name
                identifiers = {"slide_id": slide.slide_id, "patient_id": slide.patient_id, "stem": stem}
                candidates += [candidate | identifiers for candidate in content["places"]]
                origins[stem] = content["corner"] if self.qupath_crops else (0, 0)
        table = pd.DataFrame(
            select_cohort_suggestions(candidates), columns=["slide_id", "patient_id", *COLUMNS, "stem"]
        )
        with write_atomically(self.output_directory) as directory:
            write_table(directory / "places.tsv", table.drop(columns="stem"))
            for stem, suggestions in table.groupby("stem"):
                write_suggestions(directory / f"{stem}.geojson", suggestions, origins[stem])
