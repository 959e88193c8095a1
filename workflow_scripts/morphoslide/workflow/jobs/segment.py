"""Read a slide's full-resolution pixels once, and cache its nuclei, patches and blocks."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from morphoslide.core.errors import InputError
from morphoslide.nuclei.segmenters import IMPORTED
from morphoslide.study import paths
from morphoslide.workflow.fingerprints import BaseJob, JobContext, SlideFile, UserFile
from morphoslide.workflow.inputs import SegmentationFiles
from morphoslide.workflow.study_config import StudyConfig, get_cache_path

if TYPE_CHECKING:
    from morphoslide.slides.reader import Slide


@dataclass(frozen=True)
class Job(BaseJob):
    VERSION = 6

    slide_id: str
    slide: SlideFile
    tissue: Path
    segmentation: Annotated[SegmentationFiles, Field(alias="segmenting")]
    block_px: int
    imported: UserFile | None
    qupath_crops: bool | None
    nuclei: Path

    @classmethod
    def from_study(cls, study: StudyConfig, segmenter: str, slide: str) -> Job:
        row = study.slides[slide]
        imported = UserFile.from_path(row.nuclei) if segmenter == IMPORTED and row.nuclei else None
        if segmenter == IMPORTED and not imported:
            raise InputError(f"Slide {row.slide_id} has no file in the sheet's `nuclei` column to import.")
        return cls(
            slide_id=row.slide_id,
            slide=study.get_slide_file(row),
            tissue=paths.format_path(paths.TISSUE, slide=slide),
            segmentation=SegmentationFiles.from_study(study, segmenter),
            block_px=study.settings.block_px,
            imported=imported,
            qupath_crops=study.settings.qupath_crops if imported else None,
            nuclei=get_cache_path(segmenter, slide),
        )

    def run(self, context: JobContext) -> None:
        from morphoslide.analysis import extract_features
        from morphoslide.slides.tissue_map import TissueMap
        from morphoslide.workflow.isolation import analyse_or_exclude

        def write_cache(slide: Slide) -> None:
            extract_features(
                self.nuclei,
                slide,
                TissueMap.load(self.tissue),
                self.segmentation.read_settings(),
                self.block_px,
                imported=self.imported.path if self.imported else None,
                qupath_crops=self.qupath_crops,
                threads=context.threads,
            )

        analyse_or_exclude(write_cache, self.slide_id, self.slide, self.nuclei, context, self.tissue)
