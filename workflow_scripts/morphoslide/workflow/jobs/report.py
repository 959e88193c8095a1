"""Write the report's cohort and model pages, with their figures."""

from dataclasses import dataclass
from pathlib import Path

from morphoslide.model.methods import METHODS, PATCHES
from morphoslide.papers.settings import ExperimentSettings
from morphoslide.study import paths
from morphoslide.study.settings import Settings
from morphoslide.workflow.fingerprints import BaseJob, JobContext, UserFile
from morphoslide.workflow.inputs import get_file_path
from morphoslide.workflow.outputs import find_output_path, list_output_paths
from morphoslide.workflow.study_config import StudyConfig


@dataclass(frozen=True)
class Job(BaseJob):
    EXTRA_SOURCES = ("report/**",)

    settings: Settings
    slides: Path | None
    pages: list[Path | None]  # for each row of the sheet
    survival: list[Path]
    model: Path | UserFile | None
    training: Path | None
    evaluation: list[Path]
    patterns: list[Path]
    type_scores: Path | None
    pictures: Path | None
    figures: Path
    patients_known: bool

    @classmethod
    def from_study(cls, study: StudyConfig) -> Job:
        return cls(
            settings=study.settings.model_copy(update={"experiments": ExperimentSettings()}),
            slides=find_output_path(study, paths.SLIDES),
            pages=[
                None if row.exclude else paths.format_path(paths.SLIDE_PAGE, slide=row.stem)
                for row in study.rows
            ],
            survival=list_output_paths(study, paths.COX, paths.FOLLOW_UP, paths.CLINICAL_COLUMNS),
            model=study.model_file if study.has_model else None,
            training=Path(paths.TRAINING) if study.trains else None,
            evaluation=list_output_paths(study, *paths.EVALUATION.values()),
            patterns=list_output_paths(study, paths.PATTERN_PICTURES),
            type_scores=find_output_path(study, paths.TYPE_SCORES),
            pictures=find_output_path(study, paths.MODEL_PICTURES),
            figures=Path(paths.FIGURES),
            patients_known=all(row.patient_known for row in study.slides.values()),
        )

    def list_output_directories(self) -> list[Path]:
        return [self.figures, Path(paths.ASSETS)]

    def run(self, context: JobContext) -> None:
        from morphoslide.core.tables import read_table
        from morphoslide.model.file import read_metadata
        from morphoslide.report.cohort_page import write_report
        from morphoslide.report.model_page import read_model_page
        from morphoslide.report.patterns_page import read_patterns

        report_directory = self.figures.parent
        grid = METHODS[self.settings.method].grid
        slides = None
        model_page = None
        if self.slides:
            slides = read_table(self.slides).assign(stem=[page and page.name for page in self.pages])
        metadata = read_metadata(get_file_path(self.model)) if self.model else None
        if (metadata and metadata.classes) or self.evaluation:
            model_page = read_model_page(
                report_directory,
                metadata if metadata and metadata.classes else None,
                grid.name if self.slides or grid is PATCHES else "image",
                slides,
                training=self.training,
                evaluation=self.evaluation[0].parent if self.evaluation else None,
                pictures=self.pictures,
            )
        type_scores = read_table(self.type_scores, text=["cell_type", "note"]) if self.type_scores else None
        patterns = read_patterns(self.patterns[0].parent, slides) if self.patterns else None
        survival = self.survival[0].parent if self.survival else None
        write_report(
            report_directory,
            self.settings,
            slides,
            model_page,
            survival,
            bool(metadata and metadata.cell_types),
            type_scores,
            patterns,
            self.patients_known,
        )
