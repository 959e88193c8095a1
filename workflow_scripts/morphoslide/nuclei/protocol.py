"""The interface that all segmenters share."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

    from morphoslide.core.grid import Box


class StainLimit(IntEnum):
    """Which limit of stain normalisation a slide reaches. The values are stored in caches."""

    NONE = 0
    PALE = 1
    DARK = 2


@dataclass(frozen=True)
class PreparedSegmenter:
    """A segmenter that is calibrated for one slide.

    A block gets the same nuclei from any window that extends `halo_um` beyond it and starts at a multiple of
    `alignment` pixels.
    """

    find_nuclei: Callable[[np.ndarray], np.ndarray]  # from a window's RGB to its int32 labels
    halo_um: float
    alignment: int = 1
    stain_limit: StainLimit = StainLimit.NONE

    def label_window(self, rgb: np.ndarray, window: Box) -> np.ndarray:
        return self.find_nuclei(rgb)


@dataclass(frozen=True)
class ImportedSegmenter:
    """The counterpart of PreparedSegmenter for nuclei that another program segmented."""

    rasterise_box: Callable[[Box], np.ndarray]
    # If the file has cell types: maps a window to the index in `type_names` of each id, starting at id 1.
    types: Callable[[Box], np.ndarray] | None = None
    type_names: tuple[str, ...] = ()
    halo_um: float = 32
    alignment: int = 1

    def label_window(self, rgb: np.ndarray, window: Box) -> np.ndarray:
        return self.rasterise_box(window)
