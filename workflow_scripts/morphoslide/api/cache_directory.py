"""The pixel passes of `train_model`, cached in files that are named by a hash of their inputs."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from morphoslide import analysis
from morphoslide.core.bundled import OVERVIEW_NETWORK
from morphoslide.core.errors import InputError, SlideError, build_annotated_slide_error
from morphoslide.extraction.block_processor import segment_examples
from morphoslide.nuclei.segmenters import IMPORTED, SegmentationSettings
from morphoslide.papers.patch_extraction import describe_examples
from morphoslide.slides.files import compute_file_keys, list_slide_files
from morphoslide.slides.reader import open_slide
from morphoslide.study.slide_sheet import ExampleRow, SlideRow
from morphoslide.workflow.jobs import describe_patches, detect_tissue, segment


class SlideCache(NamedTuple):
    tissue: Path
    features: Path


@dataclass(frozen=True)
class CacheDirectory:
    """Runs each pixel pass unless `path` holds its output. Annotations are no input of a pixel pass."""

    path: Path
    segmentation: SegmentationSettings
    block_px: int
    qupath_crops: bool | None
    threads: int

    def extract_slide(self, row: SlideRow) -> SlideCache:
        """Return the tissue map's file and the features' file of `row`. InputError if it is unusable."""
        imported = row.nuclei if self.segmentation.segmenter == IMPORTED else None
        qupath_crops = self.qupath_crops if row.mask or imported else None
        try:
            slide = open_slide(row.path, row.mpp)
            user_files = [path and _hash_file(path) for path in (row.mask, imported)]
            key = self._compute_key([_compute_image_fingerprint(row), user_files, qupath_crops])
            cache = SlideCache(self.path / f"{row.stem}.{key}.tissue.h5", self.path / f"{row.stem}.{key}.h5")
            if not all(path.exists() for path in cache):
                tissue_map = analysis.find_tissue(
                    slide, row.mask, imported=imported, qupath_crops=qupath_crops, threads=self.threads
                )
                tissue_map.save(cache.tissue)
                analysis.extract_features(
                    cache.features,
                    slide,
                    tissue_map,
                    self.segmentation,
                    self.block_px,
                    imported=imported,
                    qupath_crops=qupath_crops,
                    threads=self.threads,
                )
        except SlideError as error:
            raise build_annotated_slide_error(row.slide_id, str(error)) from None
        return cache

    def extract_examples(self, rows: list[ExampleRow]) -> Path:
        """Return the one file that holds the features of all `rows`, in their order."""
        key = self._compute_key([_compute_image_fingerprint(row) for row in rows])
        cache = self.path / f"examples.{key}.h5"
        if not cache.exists():
            images = [(row.path, row.mpp) for row in rows]
            if self.segmentation.segmenter:
                segment_examples(cache, images, self.segmentation, self.block_px, self.threads)
            else:
                describe_examples(cache, images, self.threads)
        return cache

    def _compute_key(self, inputs: list[object]) -> str:
        content = {
            "inputs": inputs,
            # These are incremented whenever a pixel pass changes its output.
            "versions": [job.Job.VERSION for job in (detect_tissue, segment, describe_patches)],
            "segmenter": self.segmentation.segmenter,
            "mpp": self.segmentation.mpp,
            "block_px": self.block_px,
            "weights": self.segmentation.weights.sha256,
            "tissue_network": self.segmentation.network.sha256,
            "overview_network": _hash_file(OVERVIEW_NETWORK),
        }
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:20]


def _compute_image_fingerprint(row: SlideRow | ExampleRow) -> list[object]:
    """Identify the pixels of `row`. The keys only sample the bytes, so the modification times count too."""
    times = [file.stat().st_mtime_ns for file in list_slide_files(row.path) if file.is_file()]
    return [compute_file_keys(row.path), times, row.mpp]


def _hash_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
