"""The caches that the pixel passes write, and the extractors that read them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

from morphoslide.core import hdf5
from morphoslide.core.errors import require_mostly_readable
from morphoslide.core.grid import compute_fine_patch_px
from morphoslide.extraction import nuclei_cache
from morphoslide.extraction.extractors import Cache, Chunk, Extractor
from morphoslide.extraction.feature_batch import FeatureBatch
from morphoslide.extraction.fine_cache import FineCache
from morphoslide.extraction.neighbourhoods import (
    COLUMN_COUNT,
    FEATURE_WEIGHTS,
    NOVELTY_FEATURE_WEIGHTS,
    SIGMAS,
)
from morphoslide.nuclei.columns import FEATURES, FEATURES_VERSION
from morphoslide.nuclei.protocol import StainLimit

PATCHES_KIND = "vectors"
_BLOCKS_PER_BATCH = 32
_PATCHES_PER_BATCH = 4096


class _StoredFeatureCache(ABC):
    """A cache whose features are read as they are stored, `_batch_size` rows of `squares` at a time."""

    _batch_size: int

    def read_batches(self, rows: np.ndarray) -> Iterator[FeatureBatch]:
        return map(self._read_batch, self._split_rows(rows))

    def read_chunks(self, rows: np.ndarray) -> Iterator[Chunk]:
        return ([(batch_rows, self._read_batch(batch_rows))] for batch_rows in self._split_rows(rows))

    def _split_rows(self, rows: np.ndarray) -> list[np.ndarray]:
        return np.split(rows, np.flatnonzero(np.diff(rows // self._batch_size)) + 1) if len(rows) else []

    @abstractmethod
    def _read_batch(self, rows: np.ndarray) -> FeatureBatch: ...


class BlockCache(_StoredFeatureCache):
    """A nuclei cache, read by block."""

    _batch_size = _BLOCKS_PER_BATCH

    def __init__(self, file: h5py.File) -> None:
        self.file = file
        self.squares = nuclei_cache.read_blocks(file).assign(on_edge=False)

    def locate_nuclei(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.squares)), self.squares["n_nuclei"])

    def _read_batch(self, rows: np.ndarray) -> FeatureBatch:
        blocks = self.squares.iloc[rows]
        counts = blocks["n_nuclei"].to_numpy()
        starts = blocks["first_nucleus"].to_numpy()
        offsets = np.append(0, np.cumsum(counts))
        span = slice(starts[0], starts[-1] + counts[-1])
        block_indices = np.repeat(np.arange(len(blocks)), counts)
        span_indices = np.arange(offsets[-1]) + (starts - starts[0] - offsets[:-1])[block_indices]
        scan_mpp = blocks[["scan_mpp"]].to_numpy()
        centroids = nuclei_cache.read_points(self.file, span)[span_indices]
        positions_px = centroids - blocks[["x", "y"]].to_numpy()[block_indices]
        return FeatureBatch(
            descriptors=nuclei_cache.read_features(self.file, span)[span_indices],
            positions=(positions_px * scan_mpp[block_indices]).astype(np.float32),
            offsets=offsets,
            size_um=blocks[["width", "height"]].to_numpy() * scan_mpp,
            tissue_mm2=blocks["tissue_mm2"].to_numpy(),
            appearance=hdf5.read_rows(self.file, "appearance", blocks.index.to_numpy()),
        )


class PatchCache(_StoredFeatureCache):
    """A cache of one stored vector per patch, as paper B's methods use."""

    _batch_size = _PATCHES_PER_BATCH

    def __init__(self, file: h5py.File) -> None:
        self.file = file
        self.squares = pd.DataFrame(hdf5.read_value(file, "cells"))

    def locate_nuclei(self) -> np.ndarray:
        return np.empty(0, np.intp)

    def _read_batch(self, rows: np.ndarray) -> FeatureBatch:
        vectors = hdf5.read_rows(self.file, "vectors", slice(rows[0], rows[-1] + 1))
        return FeatureBatch.from_vectors(vectors[rows - rows[0]], self.squares["tissue_mm2"].to_numpy()[rows])


def write_patches(file: h5py.File, patches: pd.DataFrame, vectors: np.ndarray) -> None:
    """Write what `PatchCache` reads: `patches`, a table of squares, and a row of `vectors` for each."""
    hdf5.write_value(file, "vectors", vectors)
    hdf5.write_value(file, "cells", patches)


BLOCK_EXTRACTOR = Extractor(
    key="blocks",
    get_grid_spacing=lambda mpp, block_px: (mpp, block_px),
    channel_count=len(FEATURES),
    open_cache=BlockCache,
    pools_blocks=True,
)
FINE_EXTRACTOR = Extractor(
    key="fine",
    get_grid_spacing=lambda mpp, _: (mpp, compute_fine_patch_px(mpp)),
    channel_count=COLUMN_COUNT,
    open_cache=FineCache,
    is_dense=True,
    feature_weights=FEATURE_WEIGHTS,
    novelty_weights=NOVELTY_FEATURE_WEIGHTS,
    scale_sigmas=SIGMAS,
    local_scales=slice(0, 2),
)


@contextmanager
def open_cache(path: Path, extractor: Extractor | None = None) -> Iterator[Cache]:
    """Open the cache at `path` as `extractor` reads it; by default, by the squares that the file lists."""

    with hdf5.open_file(hdf5.require_analysed(path)) as file:
        if extractor:
            yield extractor.open_cache(file)
        else:
            yield PatchCache(file) if "vectors" in file else BlockCache(file)


def read_squares(path: Path, extractor: Extractor | None = None) -> pd.DataFrame:
    with open_cache(path, extractor) as cache:
        return cache.squares


def find_classifiable_rows(cache: Cache) -> np.ndarray:
    return np.flatnonzero(cache.squares["classifiable"])


def write_provenance(file: h5py.File, mpp: float, segmenter: str = "", weights_sha256: str = "") -> None:
    provenance = {"segmenter": segmenter, "segmenter_hash": weights_sha256, "mpp": mpp}
    hdf5.write_value(file, "provenance", provenance | {"features_version": FEATURES_VERSION})


def write_stain_limit(file: h5py.File, stain_limit: StainLimit) -> None:
    hdf5.write_value(file, "stain_limit", int(stain_limit))


def read_stain_limit(file: h5py.File) -> StainLimit:
    """Return the limit that a slide's segmenter reached. Caches of format 1, and of patches, record none."""
    return StainLimit(hdf5.read_value(file, "stain_limit") if "stain_limit" in file.attrs else 0)


def write_unreadable_area(file: h5py.File, squares: pd.DataFrame, readable: pd.DataFrame) -> None:
    """Record the tissue area of the `squares` that are not `readable`.

    Raise SlideError if it is excessive.
    """
    unreadable_mm2 = float(squares["tissue_mm2"].drop(readable.index).sum())
    require_mostly_readable(unreadable_mm2, squares["tissue_mm2"].sum())
    hdf5.write_value(file, "unreadable_mm2", unreadable_mm2)


def read_unreadable_mm2(file: h5py.File) -> float:
    return float(hdf5.read_value(file, "unreadable_mm2"))
