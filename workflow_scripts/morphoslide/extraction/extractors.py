"""The extractor interface: a grid of squares, their features, and how their cache is opened."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import h5py
import numpy as np
import pandas as pd

from morphoslide.extraction.feature_batch import FeatureBatch

# Pairs of row indices into `Cache.squares` and the features of those rows, in any order.
Chunk = Iterable[tuple[np.ndarray, FeatureBatch]]


class Cache(Protocol):
    """An open cache file, as one extractor reads it."""

    file: h5py.File
    # The columns of `Grid.tabulate_squares`, with `scan_mpp`, `image` (0 for a slide) and `on_edge`.
    squares: pd.DataFrame

    def read_batches(self, rows: np.ndarray) -> Iterator[FeatureBatch]:
        """Yield the features at increasing `rows` of `squares`, in order, in batches of bounded size."""

    def read_chunks(self, rows: np.ndarray) -> Iterator[Chunk]:
        """Yield the same features in consecutive chunks, each of which another thread may iterate over."""

    def locate_nuclei(self) -> np.ndarray:
        """Return the row of `squares` that contains each nucleus."""


@dataclass(frozen=True)
class Extractor:
    key: str  # in the paths of labels, and in stored class maps
    # From the study's `mpp` and `block_px`, returns the grid's microns per pixel and square side in pixels.
    get_grid_spacing: Callable[[float, int], tuple[float, int]]
    # A square's vector may describe several neighbourhood sizes, which are called scales.
    channel_count: int  # of one scale of a square's vector, or of one local descriptor
    open_cache: Callable[[h5py.File], Cache]
    # If True, the squares are blocks, so their features depend on `block_px` and on an image's size.
    pools_blocks: bool = False
    # If True, every square with any tissue is classified, and its feature vector is not stored: each read
    # computes it from the cached statistics of the square and of its neighbours.
    is_dense: bool = False
    # (scales, channels): the relative reliability of each value. None if all are equally reliable.
    feature_weights: np.ndarray | None = field(default=None, compare=False, repr=False)
    # (channels,): the same for novelty detection.
    novelty_weights: np.ndarray | None = field(default=None, compare=False, repr=False)
    # The Gaussian standard deviation of each scale's neighbourhood, in squares. None for a single scale.
    scale_sigmas: Sequence[float] | None = field(default=None, compare=False)
    # The scales that describe a square itself rather than its surroundings.
    local_scales: slice = field(default=slice(None), compare=False)
