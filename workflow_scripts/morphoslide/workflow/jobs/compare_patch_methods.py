"""Run paper B's comparison of its six classifiers on the study's labels."""

from dataclasses import dataclass
from pathlib import Path

from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.study import paths
from morphoslide.workflow.fingerprints import BaseJob, JobContext
from morphoslide.workflow.inputs import TrainingFiles
from morphoslide.workflow.study_config import StudyConfig


@dataclass(frozen=True)
class Job(BaseJob):
    FEEDS_REPORT = False

    training_files: TrainingFiles
    hyperparameters: Hyperparameters
    methods: list[str]
    class_subsets: list[list[str]]
    scores: Path

    @classmethod
    def from_study(cls, study: StudyConfig) -> Job:
        return cls(
            training_files=TrainingFiles.from_study(study, ""),
            hyperparameters=study.settings.hyperparameters,
            methods=study.settings.experiments.patch_methods,
            class_subsets=study.settings.experiments.patch_classes,
            scores=Path(paths.PATCH_EXPERIMENTS),
        )

    def run(self, context: JobContext) -> None:
        from morphoslide.core.tables import write_table
        from morphoslide.model.bundle import Model
        from morphoslide.papers.patch_experiments import compare_patch_methods

        dataset = self.training_files.read_dataset()
        scores = compare_patch_methods(
            dataset,
            self.hyperparameters,
            self.methods,
            self.class_subsets,
            context.threads,
            fit_model=Model.fit,
        )
        write_table(self.scores, scores)
