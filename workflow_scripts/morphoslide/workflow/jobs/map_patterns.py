"""Map the cohort's patterns on one slide, and save a typical crop of each."""

from dataclasses import dataclass
from pathlib import Path

from morphoslide.core.atomic import write_atomically
from morphoslide.study import paths
from morphoslide.workflow.fingerprints import BaseJob, JobContext, SlideFile
from morphoslide.workflow.study_config import StudyConfig, get_cache_path


@dataclass(frozen=True)
class Job(BaseJob):
    EXTRA_SOURCES = ("report/**", "export/**")

    slide: SlideFile
    tissue: Path
    cache: Path
    summary: Path
    patterns: Path
    block_px: int
    map: Path
    output_directory: Path

    @classmethod
    def from_study(cls, study: StudyConfig, slide: str) -> Job:
        return cls(
            slide=study.get_slide_file(study.slides[slide]),
            tissue=paths.format_path(paths.TISSUE, slide=slide),
            cache=get_cache_path(study.segmenter, slide),
            summary=paths.format_path(paths.SUMMARY, slide=slide),
            patterns=Path(paths.PATTERNS),
            block_px=study.block_px,
            map=paths.format_path(paths.PATTERN_MAP, slide=slide),
            output_directory=paths.format_path(paths.PATTERN_PICTURES, slide=slide),
        )

    def list_output_directories(self) -> list[Path]:
        return [self.output_directory]

    def run(self, context: JobContext) -> None:
        from morphoslide.analysis import classify_tissue
        from morphoslide.core.hdf5 import read_exclusion_reason
        from morphoslide.export.ome import write_map
        from morphoslide.indices.summary import read_rejection_reason
        from morphoslide.model.bundle import Model
        from morphoslide.report.patterns_page import save_patterns
        from morphoslide.slides.reader import open_slide
        from morphoslide.slides.tissue_map import TissueMap

        class_map = None
        with write_atomically(self.output_directory) as directory:
            directory.mkdir()
            if not (read_exclusion_reason(self.patterns) or read_rejection_reason(self.summary)):
                tissue_map = TissueMap.load(self.tissue)
                class_map = classify_tissue(self.cache, Model.load(self.patterns), tissue_map, self.block_px)
                save_patterns(directory, open_slide(self.slide.path, self.slide.mpp), tissue_map, class_map)
        write_map(self.map, class_map)
