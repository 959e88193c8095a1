"""Cluster the cohort's patches into tissue patterns, for a study that has no labels and no model."""

import logging
from dataclasses import dataclass
from pathlib import Path

from morphoslide.core.errors import InputError
from morphoslide.study import paths
from morphoslide.workflow.fingerprints import BaseJob, JobContext
from morphoslide.workflow.inputs import SegmentationFiles
from morphoslide.workflow.study_config import StudyConfig, get_cache_path

_MAX_SLIDE_COUNT = 200  # in a larger cohort, patches come from a random sample of this many slides

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job(BaseJob):
    caches: list[Path]
    summaries: list[Path]
    segmentation: SegmentationFiles
    block_px: int
    seed: int
    patterns: Path

    @classmethod
    def from_study(cls, study: StudyConfig) -> Job:
        slides = sorted(study.slides)
        return cls(
            caches=[get_cache_path(study.segmenter, slide) for slide in slides],
            summaries=[paths.format_path(paths.SUMMARY, slide=slide) for slide in slides],
            segmentation=SegmentationFiles.from_study(study, study.segmenter),
            block_px=study.block_px,
            seed=study.settings.seed,
            patterns=Path(paths.PATTERNS),
        )

    def run(self, context: JobContext) -> None:
        import numpy as np

        from morphoslide.core.hdf5 import write_exclusion
        from morphoslide.indices.summary import read_rejection_reason
        from morphoslide.model.patterns import find_patterns
        from morphoslide.tissue.patterns import sample_patches

        accepted_caches = [
            cache
            for cache, summary in zip(self.caches, self.summaries, strict=True)
            if not read_rejection_reason(summary)
        ]
        permutation = np.random.default_rng(self.seed).permutation(len(accepted_caches))
        sampled_indices = np.sort(permutation[:_MAX_SLIDE_COUNT])
        rows = sample_patches([accepted_caches[index] for index in sampled_indices], self.seed)
        try:
            find_patterns(rows, self.segmentation.read_settings(), self.block_px, self.seed).save(
                self.patterns
            )
        except InputError as error:
            log.info(error)
            write_exclusion(self.patterns, str(error))
