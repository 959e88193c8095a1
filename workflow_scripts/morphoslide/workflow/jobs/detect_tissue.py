"""Find a slide's usable tissue, artefacts and stain, and check its pixel size."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from morphoslide.core.networks import Weights
from morphoslide.nuclei.segmenters import IMPORTED
from morphoslide.study import paths
from morphoslide.workflow.fingerprints import BaseJob, JobContext, SlideFile, UserFile
from morphoslide.workflow.study_config import StudyConfig

if TYPE_CHECKING:
    from morphoslide.slides.reader import Slide


@dataclass(frozen=True)
class Job(BaseJob):
    VERSION = 5

    slide_id: str
    slide: SlideFile
    network: UserFile
    mask: UserFile | None
    imported: UserFile | None  # imported nuclei, whose file may state the area that was segmented
    qupath_crops: bool | None
    tissue: Path

    @classmethod
    def from_study(cls, study: StudyConfig, slide: str) -> Job:
        row = study.slides[slide]
        mask = UserFile.from_path(row.mask) if row.mask else None
        imported = UserFile.from_path(row.nuclei) if study.segmenter == IMPORTED and row.nuclei else None
        return cls(
            slide_id=row.slide_id,
            slide=study.get_slide_file(row),
            network=study.overview_network,
            mask=mask,
            imported=imported,
            qupath_crops=study.settings.qupath_crops if mask or imported else None,
            tissue=paths.format_path(paths.TISSUE, slide=slide),
        )

    def run(self, context: JobContext) -> None:
        from morphoslide.analysis import find_tissue
        from morphoslide.workflow.isolation import analyse_or_exclude

        def write_tissue_map(slide: Slide) -> None:
            mask = self.mask.path if self.mask else None
            network = Weights.from_path(self.network.path)
            tissue_map = find_tissue(
                slide,
                mask,
                network=network,
                imported=self.imported.path if self.imported else None,
                qupath_crops=self.qupath_crops,
                threads=context.threads,
            )
            tissue_map.save(self.tissue)

        analyse_or_exclude(write_tissue_map, self.slide_id, self.slide, self.tissue, context)
