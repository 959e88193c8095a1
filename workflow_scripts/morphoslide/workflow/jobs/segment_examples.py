"""Segment and measure every example image, in one job."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from morphoslide.workflow.fingerprints import BaseJob, JobContext, SlideFile
from morphoslide.workflow.inputs import SegmentationFiles
from morphoslide.workflow.jobs import detect_tissue, segment
from morphoslide.workflow.study_config import StudyConfig, get_examples_cache_path


@dataclass(frozen=True)
class Job(BaseJob):
    VERSION = detect_tissue.Job.VERSION + segment.Job.VERSION

    images: list[SlideFile]
    segmentation: Annotated[SegmentationFiles, Field(alias="segmenting")]
    block_px: int
    nuclei: Path

    @classmethod
    def from_study(cls, study: StudyConfig, segmenter: str) -> Job:
        return cls(
            images=list(map(study.get_slide_file, study.examples)),
            segmentation=SegmentationFiles.from_study(study, segmenter),
            block_px=study.settings.block_px,
            nuclei=get_examples_cache_path(segmenter),
        )

    def run(self, context: JobContext) -> None:
        from morphoslide.extraction.block_processor import segment_examples

        images = [(image.path, image.mpp) for image in self.images]
        segment_examples(
            self.nuclei, images, self.segmentation.read_settings(), self.block_px, context.threads
        )
