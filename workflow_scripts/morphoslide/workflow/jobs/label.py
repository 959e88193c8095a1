"""Measure the tissue area that an annotation assigns to each class, in each block or patch."""

from dataclasses import dataclass
from pathlib import Path

from morphoslide.model.methods import GRIDS
from morphoslide.study import paths
from morphoslide.workflow.fingerprints import BaseJob, JobContext, UserFile
from morphoslide.workflow.study_config import StudyConfig


@dataclass(frozen=True)
class Job(BaseJob):
    slide_id: str
    annotation: UserFile
    tissue: Path
    trusted: bool
    mpp: float
    side_px: int
    grid: str
    classes: dict[str, str]
    qupath_crops: bool | None
    labels: Path

    @classmethod
    def from_study(cls, study: StudyConfig, grid: str, slide: str) -> Job:
        row = study.slides[slide]
        settings = study.settings
        mpp, side_px = GRIDS[grid].get_grid_spacing(settings.mpp, settings.block_px)
        return cls(
            slide_id=row.slide_id,
            annotation=UserFile.from_path(row.annotation or ""),
            tissue=paths.format_path(paths.TISSUE, slide=slide),
            trusted=row.trusted,
            mpp=mpp,
            side_px=side_px,
            grid=grid,
            classes=dict(sorted(settings.classes.items())),
            qupath_crops=settings.qupath_crops,
            labels=paths.format_path(paths.LABELS, grid=grid, slide=slide),
        )

    def run(self, context: JobContext) -> None:
        from morphoslide.fitting import label_slide

        labels = label_slide(
            self.slide_id,
            self.annotation.path,
            self.tissue,
            GRIDS[self.grid],
            mpp=self.mpp,
            side_px=self.side_px,
            classes=self.classes,
            trusted=self.trusted,
            qupath_crops=self.qupath_crops,
        )
        labels.save(self.labels)
