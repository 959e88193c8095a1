"""Train the tissue classifier on labelled tissue and the cell type classifier on points; save one model."""

from dataclasses import dataclass
from pathlib import Path

from morphoslide.annotations.identity import TrainingIdentities
from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.study import paths
from morphoslide.workflow.fingerprints import BaseJob, JobContext
from morphoslide.workflow.inputs import PointTrainingFiles, TrainingFiles
from morphoslide.workflow.study_config import StudyConfig


@dataclass(frozen=True)
class Job(BaseJob):
    training_files: TrainingFiles  # has no slides and no examples if the study has only points
    point_files: PointTrainingFiles
    dictionary: Path | None
    identities: TrainingIdentities
    hyperparameters: Hyperparameters
    model: Path
    training: Path

    @classmethod
    def from_study(cls, study: StudyConfig) -> Job:
        return cls(
            training_files=TrainingFiles.from_study(study),
            point_files=PointTrainingFiles.from_study(study),
            dictionary=Path(paths.DICTIONARY) if study.trains and study.method.encoder else None,
            identities=study.collect_training_identities(),
            hyperparameters=study.settings.hyperparameters,
            model=Path(paths.MODEL),
            training=Path(paths.TRAINING),
        )

    def run(self, context: JobContext) -> None:
        import pandas as pd

        from morphoslide.core.tables import write_table
        from morphoslide.fitting import fit_model
        from morphoslide.model.file import read_dictionary

        files = self.training_files
        dataset = files.read_dataset() if files.slides or files.examples else None
        model = fit_model(
            dataset,
            self.point_files.read_training_data(),
            self.hyperparameters,
            segmentation=files.segmenting.read_settings(),
            block_px=files.block_px,
            identities=self.identities,
            encoder=read_dictionary(self.dictionary, self.hyperparameters.method)
            if self.dictionary
            else None,
        )
        class_summary = pd.DataFrame(columns=["label"])
        if dataset is not None:
            class_summary = dataset.summarise_classes(self.hyperparameters.seed)
        model.save(self.model)
        write_table(self.training, class_summary)
