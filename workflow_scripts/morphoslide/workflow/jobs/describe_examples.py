"""Compute paper B's features of the patches of every example image, in one job."""

from dataclasses import dataclass
from pathlib import Path

from morphoslide.workflow.fingerprints import BaseJob, JobContext, SlideFile
from morphoslide.workflow.jobs import describe_patches, detect_tissue
from morphoslide.workflow.study_config import StudyConfig, get_examples_cache_path


@dataclass(frozen=True)
class Job(BaseJob):
    VERSION = detect_tissue.Job.VERSION + describe_patches.Job.VERSION

    images: list[SlideFile]
    patches: Path

    @classmethod
    def from_study(cls, study: StudyConfig) -> Job:
        return cls(list(map(study.get_slide_file, study.examples)), get_examples_cache_path(""))

    def run(self, context: JobContext) -> None:
        from morphoslide.papers.patch_extraction import describe_examples

        describe_examples(self.patches, [(image.path, image.mpp) for image in self.images], context.threads)
