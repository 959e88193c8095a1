"""A batch of fields, which are blocks, example images or patches, in the form that every method takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

_DESCRIPTORS_PER_BATCH = 50_000


@dataclass(frozen=True)
class FeatureBatch:
    descriptors: np.ndarray  # a row per nucleus or local patch, grouped by field
    positions: np.ndarray  # their x, y in um from their field's corner
    offsets: np.ndarray  # field i has rows offsets[i] to offsets[i + 1]
    size_um: np.ndarray  # each field's width and height
    tissue_mm2: np.ndarray
    appearance: np.ndarray  # a row per field

    @classmethod
    def from_vectors(cls, vectors: np.ndarray, tissue_mm2: np.ndarray) -> FeatureBatch:
        """Build fields, such as patches, that have one row of `vectors` each and no local descriptors."""
        empty = np.empty((0, 2), np.float32)
        count = len(vectors)
        return cls(empty, empty, np.zeros(count + 1, np.int64), np.ones((count, 2)), tissue_mm2, vectors)

    def __len__(self) -> int:
        return len(self.tissue_mm2)

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.offsets)

    def get_descriptor_rows(self, indices: np.ndarray) -> np.ndarray:
        """Return the rows of `descriptors` that belong to the fields at `indices`."""
        counts = self.counts[indices]
        return np.arange(counts.sum()) + np.repeat(self.offsets[indices] - np.cumsum(counts) + counts, counts)

    def select_rows(self, indices: np.ndarray) -> FeatureBatch:
        rows = self.get_descriptor_rows(indices)
        offsets = np.append(0, np.cumsum(self.counts[indices]))
        per_field = self.size_um[indices], self.tissue_mm2[indices], self.appearance[indices]
        return FeatureBatch(self.descriptors[rows], self.positions[rows], offsets, *per_field)

    def split_batches(self, indices: np.ndarray) -> Iterator[FeatureBatch]:
        """Yield the fields at `indices`, in batches that bound the memory needed to encode them."""
        # Each field counts as 50 extra descriptors, which also bounds the number of fields in a batch.
        batch_indices = np.cumsum(self.counts[indices] + 50) // _DESCRIPTORS_PER_BATCH
        return map(self.select_rows, np.split(indices, np.flatnonzero(np.diff(batch_indices)) + 1))

    @classmethod
    def from_batches(cls, parts: Sequence[FeatureBatch]) -> FeatureBatch:
        names = [name for name in cls.__dataclass_fields__ if name != "offsets"]
        joined = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        return cls(offsets=np.append(0, np.cumsum(np.concatenate([part.counts for part in parts]))), **joined)
