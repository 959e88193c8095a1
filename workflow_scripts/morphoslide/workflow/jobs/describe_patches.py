"""Compute paper B's 14 features of every tissue patch of one slide."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from morphoslide.core.networks import Weights
from morphoslide.study import paths
from morphoslide.workflow.fingerprints import BaseJob, JobContext, SlideFile, UserFile
from morphoslide.workflow.study_config import StudyConfig, get_cache_path, store_weights

if TYPE_CHECKING:
    from morphoslide.slides.reader import Slide


@dataclass(frozen=True)
class Job(BaseJob):
    VERSION = 5

    slide_id: str
    slide: SlideFile
    network: UserFile
    tissue: Path
    patches: Path

    @classmethod
    def from_study(cls, study: StudyConfig, slide: str) -> Job:
        row = study.slides[slide]
        return cls(
            slide_id=row.slide_id,
            slide=study.get_slide_file(row),
            network=store_weights(study.get_segmentation("").network),
            tissue=paths.format_path(paths.TISSUE, slide=slide),
            patches=get_cache_path("", slide),
        )

    def run(self, context: JobContext) -> None:
        from morphoslide.papers.patch_extraction import describe_slide
        from morphoslide.slides.tissue_map import TissueMap
        from morphoslide.workflow.isolation import analyse_or_exclude

        def write_patch_cache(slide: Slide) -> None:
            network = Weights.from_path(self.network.path)
            describe_slide(self.patches, slide, TissueMap.load(self.tissue), context.threads, network=network)

        analyse_or_exclude(write_patch_cache, self.slide_id, self.slide, self.patches, context, self.tissue)
