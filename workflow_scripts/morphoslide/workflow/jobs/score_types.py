"""Evaluate the cell type classifier on the point annotations of patients held out from its training."""

from dataclasses import dataclass
from pathlib import Path

from morphoslide.study import paths
from morphoslide.workflow.fingerprints import BaseJob, JobContext, UserFile
from morphoslide.workflow.inputs import PointTrainingFiles
from morphoslide.workflow.study_config import StudyConfig


@dataclass(frozen=True)
class Job(BaseJob):
    point_files: PointTrainingFiles
    model: UserFile | None  # the frozen model, if any
    trained_patient_ids: list[str]  # the patients who trained the frozen model
    are_patients_known: bool
    seed: int
    scores: Path

    @classmethod
    def from_study(cls, study: StudyConfig) -> Job:
        return cls(
            point_files=PointTrainingFiles.from_study(study),
            model=study.frozen_model,
            trained_patient_ids=sorted(study.find_frozen_model_patients()),
            are_patients_known=all(row.patient_known for row in study.point_slides.values()),
            seed=study.settings.seed,
            scores=Path(paths.TYPE_SCORES),
        )

    def run(self, context: JobContext) -> None:
        from morphoslide.cells.evaluation import score_frozen_types
        from morphoslide.core.tables import write_table
        from morphoslide.fitting import cross_validate_cell_types
        from morphoslide.model.file import read_metadata

        metadata = read_metadata(self.model.path) if self.model else None
        slides = self.point_files.read_training_data(metadata)
        if metadata:
            # A model without cell types uses the bundled classifier, which was not trained on its patients.
            trained_groups = self.trained_patient_ids if metadata.cell_types else []
            table = score_frozen_types(slides, metadata.cell_types, trained_groups)
            if not metadata.records_point_slides:
                caveat = "This model does not record slides that had points alone; they may have trained it."
                table["note"] = [f"{note} {caveat}".strip() for note in table["note"]]
        else:
            table = cross_validate_cell_types(slides, self.seed, are_patients_known=self.are_patients_known)
        write_table(self.scores, table)
