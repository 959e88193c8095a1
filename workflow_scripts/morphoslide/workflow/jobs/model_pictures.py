"""Save the model page's images: the worst held-out errors, and each class's most influential nuclei."""

from dataclasses import dataclass
from pathlib import Path

from morphoslide.study import paths
from morphoslide.workflow.fingerprints import BaseJob, JobContext
from morphoslide.workflow.inputs import TrainingFiles
from morphoslide.workflow.study_config import StudyConfig


@dataclass(frozen=True)
class Job(BaseJob):
    EXTRA_SOURCES = ("report/**",)

    training_files: TrainingFiles
    held_out: Path
    model: Path | None
    output_directory: Path

    @classmethod
    def from_study(cls, study: StudyConfig) -> Job:
        return cls(
            training_files=TrainingFiles.from_study(study),
            held_out=Path(paths.EVALUATION["held_out"]),
            model=Path(paths.MODEL) if study.trains and study.method.encoder else None,
            output_directory=Path(paths.MODEL_PICTURES),
        )

    def list_output_directories(self) -> list[Path]:
        return [self.output_directory]

    def run(self, context: JobContext) -> None:
        from morphoslide.model.bundle import Model
        from morphoslide.report.model_page import write_model_pictures

        model = Model.load(self.model) if self.model else None
        write_model_pictures(self.output_directory, self.training_files.read_dataset(), self.held_out, model)
