"""Test the chosen indices of the patient table against the clinical table's outcomes."""

import json
import logging
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from morphoslide.annotations.identity import SlideIdentity
from morphoslide.core.atomic import write_atomically
from morphoslide.core.classes import ClassRoles
from morphoslide.core.sheets import is_missing, normalise_category
from morphoslide.slides.ids import FileNameAllocator
from morphoslide.statistics.settings import SurvivalSettings
from morphoslide.study import paths
from morphoslide.study.pooling import NON_TUMOUR_SAMPLE_TYPES
from morphoslide.study.slide_sheet import SlideRow, list_group_columns
from morphoslide.workflow.fingerprints import BaseJob, JobContext, UserFile
from morphoslide.workflow.inputs import get_file_path
from morphoslide.workflow.study_config import StudyConfig, hash_model_file

if TYPE_CHECKING:
    import pandas as pd

    from morphoslide.statistics.survival import SheetData

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job(BaseJob):
    patients: Path
    clinical: UserFile
    survival: SurvivalSettings
    roles: ClassRoles
    seed: int
    risk_score: UserFile | None
    model: Path | UserFile | None
    measurement_settings: dict[
        str, str
    ]  # the settings that the indices depend on, and a frozen model's digest
    output_directory: Path
    slides: Path | None = None
    rows: list[SlideRow] = field(default_factory=list)
    identities: dict[str, SlideIdentity] = field(default_factory=dict)  # by slide id
    pool_normal: bool = False

    @classmethod
    def from_study(cls, study: StudyConfig) -> Job:
        settings = study.settings
        # The digest is of the file as shared, and not of its copy with renamed classes.
        frozen_digest = {"model": hash_model_file(Path(settings.model))} if settings.model else {}
        return cls(
            patients=Path(paths.PATIENTS),
            clinical=UserFile.from_path(settings.clinical or ""),
            survival=settings.survival,
            roles=settings.roles,
            seed=settings.seed,
            risk_score=UserFile.from_path(settings.risk_score) if settings.risk_score else None,
            model=study.model_file if study.has_model else None,
            measurement_settings=study.measurement_settings | frozen_digest,
            output_directory=Path(paths.SURVIVAL),
            slides=Path(paths.SLIDES),
            rows=study.rows,
            identities={row.slide_id: study.identify_slide(row) for row in study.rows},
            pool_normal=settings.pool_normal,
        )

    def list_output_directories(self) -> list[Path]:
        return [self.output_directory]

    def run(self, context: JobContext) -> None:
        from morphoslide.core.tables import read_table, write_table
        from morphoslide.statistics.clinical.reader import read_endpoints
        from morphoslide.statistics.risk_file import RiskFile
        from morphoslide.statistics.survival import OutcomeSettings, analyse_endpoints

        class_patient_counts = self._read_class_patient_counts()
        outcome_settings = OutcomeSettings(
            self.survival.indices,
            self.roles,
            self.seed,
            RiskFile.from_path(self.risk_score.path) if self.risk_score else None,
            stratifies_by_site=self.survival.strata is None,
            class_patient_counts=class_patient_counts or {},
        )
        endpoints = read_endpoints(self.clinical.path, self.survival, list_group_columns(self.rows))
        sheet = self._collect_sheet_data(endpoints[""].sheet_strata)
        results = analyse_endpoints(read_table(self.patients), endpoints, outcome_settings, sheet)
        name_allocator = FileNameAllocator()
        directories = {
            name: f"endpoints/{name_allocator.allocate_for_id(name)}" for name in endpoints if name
        }
        measured_by = {
            "model": hash_model_file(get_file_path(self.model)) if self.model else ""
        } | self.measurement_settings
        with write_atomically(self.output_directory) as output_directory:
            for name, clinical in endpoints.items():
                directory = output_directory / directories.get(name, "")
                result = results[name]
                _log_patient_counts(result.tables["patients"])
                log.info("Strata: %s", ", ".join(result.strata.columns) or "none")
                for table_name, table in result.tables.items():
                    write_table(directory / f"{table_name}.tsv", table)
                used_columns = {
                    key: list(getattr(clinical, key)) for key in ("covariates", "groups", "own_indices")
                }
                details = {
                    "strata": result.strata.columns,
                    "pooled_patients": result.strata.pooled_count,
                    "class_patient_counts": class_patient_counts,
                    "repeated_rows": clinical.repeated_rows,
                    "endpoints": {} if name else directories,
                }
                (directory / "columns.json").write_text(
                    json.dumps(clinical.columns | used_columns | details, indent=1)
                )
                if result.risk and result.risk.score:
                    slides = [
                        slide for patient in result.risk.fitted_on for slide in sheet.list_identities(patient)
                    ]
                    risk_file = RiskFile.from_score(
                        result.risk.score, measured_by, clinical.columns["event"], slides
                    )
                    (directory / "risk_score.json").write_text(risk_file.model_dump_json(indent=1), "utf-8")

    def _read_class_patient_counts(self) -> dict[str, int] | None:
        """Return the annotated patients of each class, or None if the model does not record them."""
        from morphoslide.model.file import read_metadata

        metadata = read_metadata(get_file_path(self.model)) if self.model else None
        if not metadata or not metadata.classes or metadata.is_pattern_model:
            return {}
        if metadata.class_patient_counts is None:
            return None
        return dict(zip(metadata.classes, metadata.class_patient_counts, strict=True))

    def _collect_sheet_data(self, sheet_strata: tuple[str, ...]) -> SheetData:
        from morphoslide.core.tables import read_table
        from morphoslide.statistics.survival import SheetData

        identities = defaultdict(list)
        for row in self.rows:
            identities[row.patient_id].append(self.identities[row.slide_id])
        if not self.slides:
            return SheetData(identities)
        slides = read_table(self.slides)
        eligible_ids = [
            row.slide_id
            for row in self.rows
            if not row.exclude and (self.pool_normal or row.sample_type not in NON_TUMOUR_SAMPLE_TYPES)
        ]
        pooled_ids = set(slides.loc[slides["in_patient_indices"], "slide_id"])
        # patients.tsv has the sheet's fixed columns. Additional columns are joined over the same slides.
        labels: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        for row in self.rows:
            for column in row.extra.keys() & sheet_strata:
                if row.slide_id in pooled_ids and not is_missing(row.extra[column]):
                    labels[column][row.patient_id].add(normalise_category(row.extra[column]))
        values = {
            column: {patient_id: "+".join(sorted(keys)) for patient_id, keys in labels[column].items()}
            for column in sheet_strata
            if column in self.rows[0].extra
        }
        return SheetData(identities, slides.assign(is_eligible=slides["slide_id"].isin(eligible_ids)), values)


def _log_patient_counts(patients: pd.DataFrame) -> None:
    """Log the number of patients with each value of the columns `status` and `follow_up`."""
    for column in patients.columns.intersection(["status", "follow_up"]):
        counts = patients[column].value_counts().drop("", errors="ignore")
        log.info("Patients: %s", "; ".join(f"{count} {value}" for value, count in counts.items()))
