"""Run paper A's comparison of methods, segmenters and poolings on the study's labels."""

from dataclasses import dataclass
from pathlib import Path

from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.papers.settings import ExperimentSettings
from morphoslide.study import paths
from morphoslide.workflow.fingerprints import BaseJob, JobContext
from morphoslide.workflow.inputs import TrainingFiles
from morphoslide.workflow.study_config import StudyConfig


@dataclass(frozen=True)
class Job(BaseJob):
    FEEDS_REPORT = False
    EXTRA_SOURCES = ("report/*.py",)  # the plot uses no template

    training_files: dict[str, TrainingFiles]  # by segmenter, starting with the configured one
    hyperparameters: Hyperparameters
    experiments: ExperimentSettings
    scores: Path
    runs: Path
    plot: Path

    @classmethod
    def from_study(cls, study: StudyConfig) -> Job:
        settings = study.settings
        experiments = settings.experiments.model_copy(update={"patch_methods": [], "patch_classes": []})
        training_files = {
            name: TrainingFiles.from_study(study, name)
            for name in (settings.segmenter, *experiments.segmenters)
        }
        return cls(
            training_files=training_files,
            hyperparameters=settings.hyperparameters,
            experiments=experiments,
            scores=Path(paths.EXPERIMENT_SCORES),
            runs=Path(paths.EXPERIMENT_RUNS),
            plot=Path(paths.EXPERIMENT_PLOT),
        )

    def run(self, context: JobContext) -> None:
        from morphoslide.core.tables import write_table
        from morphoslide.model.bundle import Model
        from morphoslide.model.methods import METHODS
        from morphoslide.papers.experiments import compare_methods
        from morphoslide.report.plots import plot_methods

        datasets = {segmenter: files.read_dataset() for segmenter, files in self.training_files.items()}
        runs, scores = compare_methods(
            datasets,
            next(iter(datasets)),
            self.hyperparameters,
            self.experiments,
            context.threads,
            methods=METHODS,
            fit_model=Model.fit,
        )
        write_table(self.runs, runs)
        plot_methods(scores[scores["table"] == "methods"], self.plot)
        write_table(self.scores, scores)
