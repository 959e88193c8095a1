"""The patches of the `fine` extractor, which a nuclei cache stores in its group fine/.

rows, columns, tissue, values   as in `PatchStatistics`, in row-major order
nuclei                          from `sum_nuclei`
near_glass                      from `measure_near_glass`. Format 1 lacks it, and is read as having none.
images/                         a row for the slide, or for each example image: its grid, and its `first_row`.
                                Images lie one below another, too far apart to be each other's context.
"""

import math
from collections.abc import Iterator, Sequence

import cv2
import h5py
import numpy as np
import pandas as pd

from morphoslide.core import hdf5
from morphoslide.core.grid import Grid, ScanArea, View
from morphoslide.extraction.extractors import Chunk
from morphoslide.extraction.feature_batch import FeatureBatch
from morphoslide.extraction.neighbourhoods import (
    BAND_ROWS,
    COLUMN_COUNT,
    CONTEXT_RADIUS,
    NUCLEI_SUM_COUNT,
    ROW_ALIGNMENT,
    SIGMAS,
    describe_neighbourhoods,
)
from morphoslide.extraction.nuclei_cache import read_points
from morphoslide.extraction.patch_statistics import PatchStatistics, compute_patch_keys, join_patches
from morphoslide.slides.masks import apply_morphology
from morphoslide.slides.tissue_map import TissueMap

DescribedPatches = tuple[PatchStatistics, np.ndarray]  # with the result of `sum_nuclei`
# Tissue within this many tissue map pixels (30 um) of glass is near it. The tissue network's receptive field
# extends 22 um, and the map is accurate to 10 um.
_GLASS_RADIUS_PX = 3
# Narrower gaps, such as lumina and alveoli, do not count as glass: they help to distinguish the classes.
_MIN_GLASS_WIDTH_PX = 15
# Wide glass includes the notches of a ragged edge, to this depth.
_NOTCH_DEPTH_PX = 8


def measure_near_glass(tissue_map: TissueMap, grid: Grid) -> np.ndarray:
    """Return the fraction of each `grid` square's tissue that is near wide glass, as uint8 of 255."""
    tissue = tissue_map.tissue
    glass = tissue_map.bare_glass
    glass &= apply_morphology(
        apply_morphology(glass, cv2.MORPH_OPEN, _MIN_GLASS_WIDTH_PX),
        cv2.MORPH_DILATE,
        2 * _NOTCH_DEPTH_PX + 1,
    )
    edge = tissue & apply_morphology(glass, cv2.MORPH_DILATE, 2 * _GLASS_RADIUS_PX + 1)
    fractions = grid.compute_areas_mm2(edge, tissue_map.view)
    fractions /= grid.compute_areas_mm2(tissue, tissue_map.view).clip(1e-12)
    return np.rint(255 * fractions).astype(np.uint8)


class FineWriter:
    """Appends patches to an open cache. One that spans blocks is buffered until all its parts arrive."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file
        self._first_row = 0
        self._pending: list[DescribedPatches] = []
        self._images: list[dict[str, float]] = []

    def start_image(self, near_glass: np.ndarray) -> None:
        """Begin a slide or example image. `near_glass` is from `measure_near_glass`."""
        self._near_glass = near_glass

    def add_patches(self, parts: Sequence[DescribedPatches], complete_row_count: int) -> None:
        """Merge `parts`, and write the first `complete_row_count` rows, to which no later part adds."""
        parts = [*self._pending, *parts]
        patches = join_patches([part for part, _ in parts])
        keys = compute_patch_keys(patches.rows, patches.columns)
        nuclei = np.zeros((len(keys), NUCLEI_SUM_COUNT), np.float32)
        for part, sums in parts:
            nuclei[np.searchsorted(keys, compute_patch_keys(part.rows, part.columns))] += sums
        end = np.searchsorted(patches.rows, complete_row_count)
        self._pending = [(PatchStatistics(*(array[end:] for array in patches)), nuclei[end:])]
        rows, columns, tissue, values = (array[:end] for array in patches)
        arrays = {
            "rows": rows + self._first_row,
            "columns": columns,
            "tissue": tissue,
            "values": np.rint(values).astype(np.uint8),
            "nuclei": nuclei[:end].astype(np.float16),
            "near_glass": self._near_glass[rows, columns],
        }
        for name, array in arrays.items():
            hdf5.append_rows(self._file, f"fine/{name}", array, compress=array.ndim == 1)

    def end_image(self, grid: Grid) -> None:
        """Write the buffered patches of the current image, whose patch grid is `grid`."""
        if self._pending:
            self.add_patches([], grid.shape[0])
        area = {name: getattr(grid.view.area, name) for name in ("x", "y", "width", "height", "mpp")}
        layout = {"downsample": grid.view.downsample, "side": grid.step_x, "first_row": self._first_row}
        self._images.append(area | layout)
        self._pending = []
        self._first_row += math.ceil((grid.shape[0] + CONTEXT_RADIUS) / ROW_ALIGNMENT) * ROW_ALIGNMENT

    def write_image_table(self) -> None:
        hdf5.write_value(self._file, "fine/images", pd.DataFrame(self._images))


class FineCache:
    """A nuclei cache, read by patch. Only one band of rows of its statistics is in memory per thread."""

    def __init__(self, file: h5py.File) -> None:
        self.file = file
        self._rows = hdf5.read_value(file, "fine/rows")
        self._columns = hdf5.read_value(file, "fine/columns")
        self._tissue = hdf5.read_value(file, "fine/tissue")
        if "fine/near_glass" in file:
            self._near_glass = hdf5.read_value(file, "fine/near_glass")
        else:
            self._near_glass = np.zeros(len(self._rows), np.uint8)
        images = pd.DataFrame(hdf5.read_value(file, "fine/images"))
        starts = np.searchsorted(self._rows, [*images["first_row"], np.inf])
        tables = []
        for image, start, end in zip(images.itertuples(), starts, starts[1:], strict=False):
            view = View(ScanArea(image.x, image.y, image.width, image.height, image.mpp), image.downsample)
            self._grid = Grid(view, image.side, image.side)
            image_rows = self._rows[start:end] - image.first_row
            table = self._grid.tabulate_coordinates(image_rows, self._columns[start:end])
            # In place, since a slide has a million rows.
            table["tissue_mm2"] = self._tissue[start:end].astype(float) * self._grid.square_mm2
            table["scan_mpp"] = image.mpp
            table["image"] = image.Index
            table["classifiable"] = True
            table["on_edge"] = False
            tables.append(table)
        self.squares = pd.concat(tables, ignore_index=True) if len(tables) > 1 else tables[0]
        self._tissue_mm2 = self.squares["tissue_mm2"].to_numpy()

    def read_chunks(self, rows: np.ndarray) -> Iterator[Chunk]:
        """Yield a lazy chunk for each band of `BAND_ROWS` grid rows that has any of the increasing `rows`."""
        starts = np.flatnonzero(np.diff(self._rows[rows] // BAND_ROWS)) + 1
        return map(self._describe_band, np.split(rows, starts) if len(rows) else [])

    def _describe_band(self, rows: np.ndarray) -> Chunk:
        grid_rows = self._rows[rows]
        context_limits = [grid_rows.min() - CONTEXT_RADIUS, grid_rows.max() + CONTEXT_RADIUS + 1]
        span = slice(*np.searchsorted(self._rows, context_limits))
        values = hdf5.read_rows(self.file, "fine/values", span)
        nuclei = hdf5.read_rows(self.file, "fine/nuclei", span).astype(np.float32)
        patches = PatchStatistics(self._rows[span], self._columns[span], self._tissue[span], values)
        near_glass = self._near_glass[span] / np.float32(255)
        for indices, vectors in describe_neighbourhoods(patches, nuclei, rows - span.start, near_glass):
            batch_rows = indices + span.start
            yield batch_rows, FeatureBatch.from_vectors(vectors, self._tissue_mm2[batch_rows])

    def read_batches(self, rows: np.ndarray) -> Iterator[FeatureBatch]:
        """Yield one batch for `rows` of `squares`, which may repeat and need not be sorted."""
        unique_rows, inverse = np.unique(rows, return_inverse=True)
        vectors = np.empty((len(unique_rows), len(SIGMAS), COLUMN_COUNT), np.float32)
        for chunk in self.read_chunks(unique_rows):
            for batch_rows, batch in chunk:
                vectors[np.searchsorted(unique_rows, batch_rows)] = batch.appearance
        yield FeatureBatch.from_vectors(vectors[inverse], self._tissue_mm2[rows])

    def locate_nuclei(self) -> np.ndarray:
        """Return the row of `squares` that contains the centroid of each nucleus of a slide."""
        centroids = self._grid.view.from_level0(read_points(self.file, slice(None)))
        columns, rows = (centroids / self._grid.step_x).astype(np.int32).T
        indices = np.full(self._grid.shape, -1, np.int32)
        indices[self._rows, self._columns] = np.arange(len(self._rows))
        # A centroid on the tissue's edge may round into an empty patch. It is assigned to the previous one.
        indices = np.maximum.accumulate(indices.ravel()).reshape(indices.shape)
        return indices[rows, columns].clip(0)
