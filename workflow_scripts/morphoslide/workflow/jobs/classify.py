"""Classify each block or patch of one slide."""

from dataclasses import dataclass
from pathlib import Path

from morphoslide.study import paths
from morphoslide.workflow.fingerprints import BaseJob, JobContext, UserFile
from morphoslide.workflow.inputs import get_file_path
from morphoslide.workflow.study_config import StudyConfig, get_cache_path


@dataclass(frozen=True)
class Job(BaseJob):
    tissue: Path
    cache: Path
    vectors: Path | None
    model: Path | UserFile
    block_px: int
    class_map: Path
    predictions: Path

    @classmethod
    def from_study(cls, study: StudyConfig, slide: str) -> Job:
        return cls(
            tissue=paths.format_path(paths.TISSUE, slide=slide),
            cache=get_cache_path(study.segmenter, slide),
            vectors=paths.format_path(paths.ENCODED, slide=slide) if study.method.encoder else None,
            model=study.model_file,
            block_px=study.block_px,
            class_map=paths.format_path(paths.CLASS_MAP, slide=slide),
            predictions=paths.format_path(paths.PREDICTIONS, slide=slide),
        )

    def run(self, context: JobContext) -> None:
        import pandas as pd

        from morphoslide.analysis import classify_tissue
        from morphoslide.core import hdf5
        from morphoslide.core.tables import write_table
        from morphoslide.model.bundle import Model
        from morphoslide.slides.tissue_map import TissueMap
        from morphoslide.tissue.class_map import list_prediction_columns

        model = Model.load(get_file_path(self.model))
        if reason := hdf5.read_exclusion_reason(self.cache):
            hdf5.write_exclusion(self.class_map, reason)
            write_table(self.predictions, pd.DataFrame(columns=list_prediction_columns(model.classes)))
            return
        vectors = hdf5.read_row_batches(self.vectors, "vectors") if self.vectors else None
        class_map = classify_tissue(
            self.cache,
            model,
            TissueMap.load(self.tissue),
            self.block_px,
            vectors=vectors,
            threads=context.threads,
        )
        class_map.save(self.class_map)
        write_table(self.predictions, class_map.by_block())
