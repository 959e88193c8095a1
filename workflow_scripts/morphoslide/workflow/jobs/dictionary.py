"""Fit the feature scaling and the dictionary.

This job is separate from `train`, so that editing an annotation does not encode the slides again.
"""

from dataclasses import dataclass
from pathlib import Path

from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.study import paths
from morphoslide.workflow.fingerprints import BaseJob, JobContext
from morphoslide.workflow.study_config import StudyConfig, get_cache_path, get_examples_cache_path


@dataclass(frozen=True)
class Job(BaseJob):
    slides: list[Path]
    examples: Path | None
    hyperparameters: Hyperparameters
    dictionary: Path

    @classmethod
    def from_study(cls, study: StudyConfig) -> Job:
        examples = get_examples_cache_path(study.segmenter) if study.examples else None
        slides = [get_cache_path(study.segmenter, stem) for stem in study.region_slides]
        return cls(slides, examples, study.settings.hyperparameters, Path(paths.DICTIONARY))

    def run(self, context: JobContext) -> None:
        from morphoslide.fitting import fit_dictionary
        from morphoslide.model.file import write_dictionary

        write_dictionary(self.dictionary, fit_dictionary(self.slides, self.examples, self.hyperparameters))
