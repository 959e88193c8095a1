"""What a method classifies: the squares of an extractor, and where their descriptors come from."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from morphoslide.core.errors import InputError
from morphoslide.extraction.extractors import Extractor
from morphoslide.tissue.row_policies import RowPolicy


@dataclass(frozen=True)
class GridKind:
    """An extractor's squares, each of which gets a class, and the policy that makes them training rows."""

    extractor: Extractor
    policy: RowPolicy
    name: str  # of one square, in messages
    plural: str
    max_evaluated_count: int  # the most annotated squares on which held-out composition is compared

    @property
    def key(self) -> str:
        return self.extractor.key

    def get_grid_spacing(self, mpp: float, block_px: int) -> tuple[float, int]:
        """Return the grid's microns per pixel and square side in pixels, given the study's settings."""
        return self.extractor.get_grid_spacing(mpp, block_px)


@dataclass(frozen=True)
class Describer:
    """The source of a square's descriptors."""

    phrase: str  # for the report's Methods
    segments: bool = True  # whether its squares come from the nuclei cache, or from the patch cache
    # Returns descriptors and their positions from pixels. They are not cached, so it cannot map slides.
    describe_pixels: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]] | None = None
    standardise: bool = True

    @property
    def uses_nuclei(self) -> bool:
        return self.segments and not self.describe_pixels


def is_field_size_compatible(field_px: float, block_px: int) -> bool:
    return field_px / 2 <= block_px <= field_px * 2


def require_field_size(field_px: float, block_px: int) -> None:
    """Raise InputError if `field_px` is far from `block_px`, since pooled descriptors depend on size."""
    if not is_field_size_compatible(field_px, block_px):
        raise InputError(
            f"The training fields are about {field_px:.0f} px wide and `block_px` is {block_px}, more than a "
            f"factor of two apart. Set `block_px: {field_px:.0f}`."
        )
