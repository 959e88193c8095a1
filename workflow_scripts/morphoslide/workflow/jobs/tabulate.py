"""Write slides.tsv and patients.tsv from the slides' summaries."""

from dataclasses import dataclass
from pathlib import Path

from morphoslide.annotations.identity import SlideIdentity, TrainingIdentities
from morphoslide.core.classes import ClassRoles
from morphoslide.study import paths
from morphoslide.study.slide_sheet import SlideRow
from morphoslide.workflow.fingerprints import BaseJob, JobContext, UserFile
from morphoslide.workflow.inputs import get_file_path
from morphoslide.workflow.outputs import select_patterns
from morphoslide.workflow.study_config import StudyConfig


@dataclass(frozen=True)
class Job(BaseJob):
    EXTRA_SOURCES = ("export/**",)

    rows: list[SlideRow]
    summaries: dict[str, Path]  # by slide_id
    model: Path | UserFile | None
    identities: dict[str, SlideIdentity]  # by slide_id
    roles: ClassRoles
    pool_normal: bool
    pool_frozen: bool
    slides: Path
    patients: Path
    anndata: dict[str, Path]

    @classmethod
    def from_study(cls, study: StudyConfig) -> Job:
        return cls(
            rows=study.rows,
            summaries={
                row.slide_id: paths.format_path(paths.SUMMARY, slide=stem)
                for stem, row in study.slides.items()
            },
            model=study.model_file if study.has_model else None,
            identities={row.slide_id: study.identify_slide(row) for row in study.rows if study.has_model},
            roles=study.settings.roles,
            pool_normal=study.settings.pool_normal,
            pool_frozen=study.settings.pool_frozen,
            slides=Path(paths.SLIDES),
            patients=Path(paths.PATIENTS),
            anndata={
                name: Path(path) for name, path in paths.ANNDATA.items() if select_patterns(study, path)
            },
        )

    def run(self, context: JobContext) -> None:
        from morphoslide.core.hdf5 import read_exclusion_reason
        from morphoslide.core.tables import write_table
        from morphoslide.indices.definitions import IndexScope, find_index
        from morphoslide.indices.summary import SlideSummary
        from morphoslide.model.file import read_metadata
        from morphoslide.study.tables import build_cohort_tables, join_sheet_columns

        def read_summary(row: SlideRow) -> SlideSummary | str:
            """Return the summary of the slide in `row`, or the reason for its exclusion."""
            path = self.summaries.get(row.slide_id, Path())
            return row.exclude or read_exclusion_reason(path) or SlideSummary.load(path)

        metadata = read_metadata(get_file_path(self.model)) if self.model else None
        classes = metadata.classes if metadata else []
        trained_on = metadata.trained_on if metadata else TrainingIdentities()
        identified_rows = [(row, self.identities[row.slide_id]) for row in self.rows if metadata]
        slides, patients = build_cohort_tables(
            self.rows,
            read_summary,
            IndexScope(classes, roles=self.roles.resolve_names(classes)),
            trained_slides={
                row.slide_id for row, slide in identified_rows if trained_on.contains_slide(slide)
            },
            trained_patients=trained_on.find_patients(
                (row.patient_id, slide) for row, slide in identified_rows
            ),
            pool_normal=self.pool_normal,
            pool_frozen=self.pool_frozen,
        )
        write_table(self.slides, slides)
        write_table(self.patients, patients)
        if self.anndata:
            from morphoslide.export.anndata import build_cohort_anndata, write_anndata

            units = {
                name: match[0].unit.replace("%", "share") for name in patients if (match := find_index(name))
            }
            for name, table in (
                ("slides", slides),
                ("patients", join_sheet_columns(patients, slides, self.rows)),
            ):
                write_anndata(self.anndata[name], build_cohort_anndata(table, units))
