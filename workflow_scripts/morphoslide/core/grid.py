"""Coordinate frames, and grids of blocks or patches laid over a slide.

Two frames exist. Level 0 is OpenSlide's, used in every output. A view's pixels count from the corner of
the scanned area, at the analysis pixel size. In both, pixel (i, j) spans [i, i + 1) x [j, j + 1).
"""

import itertools
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

# A downsample within this relative error of an integer is rounded to it, because interpolation blurs.
SCALE_TOLERANCE = 0.02
MIN_TISSUE_FRACTION = 0.05  # of a grid square's area, for the square to be classifiable
FINE_PATCH_UM = 20  # the maximum side of a patch of the `fine` method


@dataclass(frozen=True)
class Box:
    """A rectangle of a view's pixels."""

    x: int
    y: int
    width: int
    height: int

    @property
    def right(self) -> int:
        return self.x + self.width

    @property
    def bottom(self) -> int:
        return self.y + self.height

    def to_slices(self, outer: Box) -> tuple[slice, slice]:
        """Return the row and column slices of this box in an array that covers `outer`."""
        rows = slice(self.y - outer.y, self.bottom - outer.y)
        columns = slice(self.x - outer.x, self.right - outer.x)
        return rows, columns


@dataclass(frozen=True)
class ScanArea:
    """The scanned rectangle in level-0 pixels, and their size in microns."""

    x: int
    y: int
    width: int
    height: int
    mpp: float
    # Scenes of a CZI file, which QuPath opens as separate images. Caches do not store the count.
    scene_count: int = field(default=1, compare=False)


@dataclass(frozen=True)
class View:
    """The scanned area at one resolution: each pixel spans `downsample` level-0 pixels."""

    area: ScanArea
    downsample: float

    @classmethod
    def from_area(cls, area: ScanArea, mpp: float) -> View:
        """Return the view of `area` with approximately `mpp` microns per pixel."""
        downsample = mpp / area.mpp
        if abs(round(downsample) / downsample - 1) <= SCALE_TOLERANCE:
            return cls(area, float(round(downsample)))
        # Floats represent 128ths exactly, so a pixel is interpolated identically in every window.
        unit = max(1, int(downsample)) / 128
        return cls(area, max(1, round(downsample / unit)) * unit)

    @property
    def mpp(self) -> float:
        """The true pixel size, which every measurement uses."""
        return self.area.mpp * self.downsample

    @property
    def width(self) -> int:
        """The number of whole pixels; a fractional remainder is excluded."""
        return max(1, int(self.area.width / self.downsample + 1e-6))

    @property
    def height(self) -> int:
        return max(1, int(self.area.height / self.downsample + 1e-6))

    @property
    def box(self) -> Box:
        return Box(0, 0, self.width, self.height)

    def expand_box(self, box: Box, halo: int, *, multiple: int = 1) -> Box:
        """Expand `box` by `halo` pixels, align it outwards to `multiple`, and clip it to the view."""
        x = max(0, (box.x - halo) // multiple * multiple)
        y = max(0, (box.y - halo) // multiple * multiple)
        right = _divide_rounding_up(box.right + halo, multiple) * multiple
        bottom = _divide_rounding_up(box.bottom + halo, multiple) * multiple
        return Box(x, y, min(right, self.width) - x, min(bottom, self.height) - y)

    def to_level0(self, points: np.ndarray) -> np.ndarray:
        """Convert `points`, rows of (x, y), from this view's pixels to level-0 pixels."""
        return points * self.downsample + (self.area.x, self.area.y)

    def from_level0(self, points: np.ndarray) -> np.ndarray:
        """Convert `points`, rows of (x, y), from level-0 pixels to this view's pixels."""
        return (points - (self.area.x, self.area.y)) / self.downsample


@dataclass(frozen=True)
class Grid:
    """Squares of `step_x` x `step_y` view pixels, from the view's corner; the last are clipped."""

    view: View
    step_x: int
    step_y: int

    @property
    def x_edges(self) -> np.ndarray:
        return np.append(np.arange(0, self.view.width, self.step_x), self.view.width)

    @property
    def y_edges(self) -> np.ndarray:
        return np.append(np.arange(0, self.view.height, self.step_y), self.view.height)

    @property
    def level0_edges(self) -> tuple[np.ndarray, np.ndarray]:
        """The edges along x and along y, rounded to level-0 pixels."""
        x_offsets = np.rint(self.x_edges * self.view.downsample).astype(np.int64)
        y_offsets = np.rint(self.y_edges * self.view.downsample).astype(np.int64)
        return x_offsets + self.view.area.x, y_offsets + self.view.area.y

    @property
    def shape(self) -> tuple[int, int]:
        row_count = _divide_rounding_up(self.view.height, self.step_y)
        column_count = _divide_rounding_up(self.view.width, self.step_x)
        return row_count, column_count

    def get_box(self, row: int, column: int) -> Box:
        x = int(column) * self.step_x
        y = int(row) * self.step_y
        return Box(x, y, min(self.step_x, self.view.width - x), min(self.step_y, self.view.height - y))

    def compute_areas_mm2(self, coverage: np.ndarray, coverage_view: View) -> np.ndarray:
        """Return the covered area of each square, with the shape (rows, columns).

        `coverage` is a coarse map of `coverage_view`, with fractions from 0 to 1. A map pixel that straddles
        squares is divided exactly. The map's last pixels extend to the view's edge.
        """
        scale = self.view.downsample / coverage_view.downsample
        row_sums = _sum_between_edges(coverage, self.y_edges * scale)
        return _sum_between_edges(row_sums.T, self.x_edges * scale).T * (coverage_view.mpp / 1000) ** 2

    def tabulate_squares(self, tissue: np.ndarray, tissue_view: View) -> pd.DataFrame:
        """Tabulate the squares that contain any of `tissue`, a map of `tissue_view`, in row-major order.

        The columns are those of `tabulate_coordinates` and `add_tissue_columns`.
        """
        areas = self.compute_areas_mm2(tissue, tissue_view)
        rows, columns = np.nonzero(areas > 1e-10)
        return self.add_tissue_columns(self.tabulate_coordinates(rows, columns), areas[rows, columns])

    def add_tissue_columns(self, squares: pd.DataFrame, tissue_mm2: np.ndarray) -> pd.DataFrame:
        """Return the `squares` that contain tissue, with the columns tissue_mm2 and classifiable.

        A square is classifiable if at least MIN_TISSUE_FRACTION of it is tissue. If no square has that much,
        those with the most tissue are classifiable.
        """
        min_tissue_mm2 = min(MIN_TISSUE_FRACTION * self.square_mm2, tissue_mm2.max(initial=0))
        squares = squares.assign(tissue_mm2=tissue_mm2, classifiable=tissue_mm2 >= min_tissue_mm2)
        return squares[tissue_mm2 > 0]

    @property
    def square_mm2(self) -> float:
        return self.step_x * self.step_y * (self.view.mpp / 1000) ** 2

    def tabulate_coordinates(self, rows: np.ndarray, columns: np.ndarray) -> pd.DataFrame:
        """Tabulate row, column, and level-0 x, y, width and height of the squares at `rows` and `columns`."""
        x_edges, y_edges = self.level0_edges
        coordinates = {
            "row": rows,
            "column": columns,
            "x": x_edges[columns],
            "y": y_edges[rows],
            "width": np.diff(x_edges)[columns],
            "height": np.diff(y_edges)[rows],
        }
        return pd.DataFrame(coordinates, copy=False)


def compute_fine_patch_px(mpp: float) -> int:
    """Return the side, in pixels of `mpp` microns, of the largest patch that is at most FINE_PATCH_UM."""
    return int(FINE_PATCH_UM / mpp + 1e-6)


def upsample_map(coarse: np.ndarray, coarse_view: View, view: View, box: Box) -> np.ndarray:
    """Sample `coarse`, a map of `coarse_view`, at the centre of each pixel of `box` in `view`."""
    scale = view.downsample / coarse_view.downsample

    def find_nearest_indices(start: int, end: int, size: int) -> np.ndarray:
        return np.minimum(((np.arange(start, end) + 0.5) * scale).astype(np.int64), size - 1)

    rows = find_nearest_indices(box.y, box.bottom, coarse.shape[0])
    columns = find_nearest_indices(box.x, box.right, coarse.shape[1])
    return coarse[rows[0] : rows[-1] + 1].take(columns, axis=1)[rows - rows[0]]


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _sum_between_edges(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Sum the rows of `values` between consecutive fractional `edges`. The last row repeats past the end."""
    sums = np.empty((len(edges) - 1, values.shape[1]))
    for index, (start, end) in enumerate(itertools.pairwise(edges)):
        rows = np.arange(int(start), int(np.ceil(end)))
        overlap = np.minimum(rows + 1, end) - np.maximum(rows, start)
        sums[index] = overlap @ values[np.minimum(rows, len(values) - 1)]
    return sums
