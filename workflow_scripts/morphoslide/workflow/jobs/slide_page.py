"""Write one slide's page of the report. It has no input from the cohort, so a new slide reruns no other."""

from dataclasses import dataclass
from pathlib import Path

from morphoslide.core.atomic import write_atomically
from morphoslide.study import paths
from morphoslide.workflow.fingerprints import BaseJob, JobContext, SlideFile
from morphoslide.workflow.study_config import StudyConfig, get_cache_path


@dataclass(frozen=True)
class Job(BaseJob):
    EXTRA_SOURCES = ("report/**",)

    slide_id: str
    slide: SlideFile
    tissue: Path
    cache: Path
    summary: Path
    class_map: Path | None
    block_px: int
    labels: Path | None
    held_out: Path | None  # the directory of held-out maps
    unit: str
    output_directory: Path

    @classmethod
    def from_study(cls, study: StudyConfig, slide: str) -> Job:
        row = study.slides[slide]
        grid = study.method.grid
        has_regions = slide in study.region_slides
        labels = paths.format_path(paths.LABELS, grid=grid.key, slide=slide)
        return cls(
            slide_id=row.slide_id,
            slide=study.get_slide_file(row),
            tissue=paths.format_path(paths.TISSUE, slide=slide),
            cache=get_cache_path(study.segmenter, slide),
            summary=paths.format_path(paths.SUMMARY, slide=slide),
            class_map=paths.format_path(paths.CLASS_MAP, slide=slide) if study.classifies else None,
            block_px=study.block_px,
            labels=labels if study.classifies and has_regions else None,
            held_out=Path(paths.HELD_OUT_MAPS) if study.trains and has_regions else None,
            unit=grid.name,
            output_directory=paths.format_path(paths.SLIDE_PAGE, slide=slide),
        )

    def list_output_directories(self) -> list[Path]:
        return [self.output_directory]

    def run(self, context: JobContext) -> None:
        from morphoslide.annotations.labels import SlideLabels
        from morphoslide.core.hdf5 import read_exclusion_reason
        from morphoslide.extraction.caches import open_cache
        from morphoslide.extraction.focus import apply_blur_mask
        from morphoslide.indices.summary import SlideSummary, read_type_indices
        from morphoslide.report.slide_page import SlidePageData, render_excluded_page, render_slide_page
        from morphoslide.slides.reader import open_slide
        from morphoslide.slides.tissue_map import TissueMap
        from morphoslide.tissue.class_map import ClassMap

        with write_atomically(self.output_directory) as directory:
            directory.mkdir()
            if reason := read_exclusion_reason(self.summary):
                page = render_excluded_page(self.slide_id, self.output_directory.name, reason)
            else:
                held_out = self.held_out / self.cache.name if self.held_out else None
                with open_cache(self.cache) as cache:
                    page_data = SlidePageData(
                        slide_id=self.slide_id,
                        stem=self.output_directory.name,
                        slide=open_slide(self.slide.path, self.slide.mpp),
                        tissue_map=apply_blur_mask(TissueMap.load(self.tissue), cache.file),
                        cache=cache,
                        block_px=self.block_px,
                        summary=SlideSummary.load(self.summary),
                        types=read_type_indices(self.summary),
                        class_map=ClassMap.load(self.class_map) if self.class_map else None,
                        held_out=ClassMap.load(held_out) if held_out and held_out.exists() else None,
                        labels=SlideLabels.load(self.labels) if self.labels else None,
                        unit=self.unit,
                    )
                    page = render_slide_page(directory, page_data)
            (directory / "index.html").write_text(page, "utf-8")
