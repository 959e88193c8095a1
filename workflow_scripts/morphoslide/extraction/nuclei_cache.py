"""The HDF5 cache of a slide's nuclei, or of all example images'.

x, y                 centroids in level-0 pixels
features/NAME        one dataset per feature, with a `units` attribute
traits               each nucleus's row of `NetworkOutput.sample_embeddings`
given_types/         for nuclei imported with types: `names`, and each nucleus's index in `codes`
outlines/            starts and lengths of each chain code, in the pixels of `view`; steps, four to a byte
cells/               a row per block, with the columns of `Grid.tabulate_squares`; its `n_nuclei` nuclei
                     follow those of the block before
appearance           a row per block
blur                 each field's grade of blur, and the area that is left out
view, provenance     the scanned area and the scale of analysis; the segmenter and its weights' SHA-256
"""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd

from morphoslide.core import hdf5
from morphoslide.core.grid import Box, ScanArea, View
from morphoslide.core.hdf5 import require_analysed
from morphoslide.nuclei.columns import FEATURES, UNITS
from morphoslide.nuclei.outlines import Outlines

KIND = "nuclei"
_AREA_MEMBERS = ("x", "y", "width", "height", "mpp")
_SHIFTS = np.array([0, 2, 4, 6], np.uint8)
_MAX_EXTENT_UM = 40  # from a nucleus's first corner to its farthest


class NucleiWriter:
    """Appends to an open cache. Voronoi sizes come later than the rest, once all neighbours are known."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file
        self._pending_steps = np.empty(0, np.uint8)

    def add_nuclei(self, points: np.ndarray, features: np.ndarray, outlines: Sequence[Outlines]) -> None:
        hdf5.append_rows(self._file, "x", points[:, 0], compress=True)
        hdf5.append_rows(self._file, "y", points[:, 1], compress=True)
        for name, column in zip(FEATURES, features.T, strict=True):
            if name != "voronoi_size":
                hdf5.append_rows(self._file, f"features/{name}", column, compress=name == "size")
        hdf5.append_rows(
            self._file, "outlines/starts", np.concatenate([part.starts for part in outlines]), compress=True
        )
        hdf5.append_rows(
            self._file, "outlines/lengths", np.concatenate([part.lengths for part in outlines]), compress=True
        )
        self._add_steps(*(part.steps for part in outlines))

    def add_embeddings(
        self, embeddings: Sequence[np.ndarray], imported_types: Sequence[np.ndarray | None]
    ) -> None:
        hdf5.append_rows(self._file, "traits", np.concatenate(embeddings), compress=True)
        if codes := [block_codes for block_codes in imported_types if block_codes is not None]:
            hdf5.append_rows(self._file, "given_types/codes", np.concatenate(codes))

    @property
    def count(self) -> int:
        return len(self._file.get("x", ()))

    def read_points(self, rows: slice) -> np.ndarray:
        return read_points(self._file, rows)

    def add_voronoi_sizes(self, sizes: np.ndarray) -> None:
        hdf5.append_rows(self._file, "features/voronoi_size", sizes.astype(np.float32))

    def write_tables(
        self, blocks: pd.DataFrame, appearance: np.ndarray, type_names: Sequence[str] = ()
    ) -> None:
        if type_names:
            hdf5.write_value(self._file["given_types"], "names", list(type_names))
        self._add_steps(np.zeros(-len(self._pending_steps) % 4, np.uint8))
        hdf5.write_value(self._file, "cells", blocks)
        hdf5.write_value(self._file, "appearance", appearance)
        for name, unit in UNITS.items():
            self._file[f"features/{name}"].attrs["units"] = unit
        self._file["x"].attrs["units"] = self._file["y"].attrs["units"] = "level-0 pixels"

    def _add_steps(self, *parts: np.ndarray) -> None:
        steps = np.concatenate([self._pending_steps, *parts])
        steps, self._pending_steps = np.split(steps, [len(steps) // 4 * 4])
        packed = steps[0::4] | steps[1::4] << 2 | steps[2::4] << 4 | steps[3::4] << 6
        hdf5.append_rows(self._file, "outlines/steps", packed, compress=True)


def open_nuclei_cache(path: str | os.PathLike[str]) -> AbstractContextManager[h5py.File]:
    """Open the cache at `path`. Raise InputError if its slide was excluded, or if the file is damaged."""
    return hdf5.open_file(require_analysed(Path(path)), KIND)


def has_embeddings(file: h5py.File) -> bool:
    """Return whether `file` can give cell types. A cache of paper B's patches cannot."""
    return "traits" in file


def count_nuclei(file: h5py.File) -> int:
    return len(file["x"])


def read_embeddings(file: h5py.File, rows: slice) -> np.ndarray:
    """Return the uint8 rows of `NetworkOutput.sample_embeddings` for the nuclei at `rows`."""
    return hdf5.read_rows(file, "traits", rows)


def read_imported_types(file: h5py.File) -> tuple[list[str], np.ndarray] | None:
    """Return the imported type names and each nucleus's index into them, or None if there are none."""
    if "given_types" not in file:
        return None
    return hdf5.read_value(file["given_types"], "names"), hdf5.read_value(file["given_types"], "codes")


def read_feature(file: h5py.File, name: str) -> np.ndarray:
    """Return the feature `name`, one of `FEATURES`, of every nucleus."""
    return hdf5.read_rows(file, f"features/{name}", slice(None))


def read_features(file: h5py.File, rows: slice) -> np.ndarray:
    """Return the `FEATURES`, a column each, of the nuclei at `rows`."""
    return np.column_stack([hdf5.read_rows(file, f"features/{name}", rows) for name in FEATURES])


def read_points(file: h5py.File, rows: slice) -> np.ndarray:
    """Return the centroids (x, y), in level-0 pixels, of the nuclei at `rows`."""
    return np.column_stack([hdf5.read_rows(file, axis, rows) for axis in "xy"])


def read_blocks(file: h5py.File) -> pd.DataFrame:
    """Return the table of blocks. A block's nuclei are the `n_nuclei` rows from `first_nucleus`."""
    blocks = pd.DataFrame(hdf5.read_value(file, "cells"))
    return blocks.assign(first_nucleus=blocks["n_nuclei"].cumsum() - blocks["n_nuclei"])


def serialise_view(view: View) -> dict[str, Any]:
    area = {name: getattr(view.area, name) for name in _AREA_MEMBERS}
    return {"area": area, "downsample": view.downsample}


def deserialise_view(tree: dict[str, Any]) -> View:
    area = {name: tree["area"][name] for name in _AREA_MEMBERS}
    return View(ScanArea(**area, scene_count=tree["area"].get("scene_count", 1)), tree["downsample"])


def write_view(file: h5py.File, view: View) -> None:
    hdf5.write_value(file, "view", serialise_view(view))


def read_view(file: h5py.File) -> View:
    return deserialise_view(hdf5.read_value(file, "view"))


def read_nuclei(path: str | os.PathLike[str], rows: slice = slice(None)) -> pd.DataFrame:
    """Read a slide's nuclei, or a slice `rows` of them, with the columns of `measure` and ids from 1.

    `x` and `y` are OpenSlide level-0 pixels. Raise InputError if the slide was excluded or `path` is damaged.

    >>> table = morphoslide.read_nuclei("results/nuclei/unet/slide.h5")
    >>> list(table.columns[:3])
    ['x', 'y', 'size']
    """
    with open_nuclei_cache(path) as file:
        columns = (*read_points(file, rows).T, *read_features(file, rows).T)
        ids = _get_ids(file)[rows]
    return pd.DataFrame(dict(zip(("x", "y", *FEATURES), columns, strict=True)), index=ids)


def _get_ids(file: h5py.File) -> pd.RangeIndex:
    return pd.RangeIndex(1, count_nuclei(file) + 1, name="id")


def read_outlines(path: str | os.PathLike[str], rows: slice = slice(None)) -> pd.Series:
    """Read a shapely polygon in level-0 pixels for each row of `read_nuclei`, with the same index.

    >>> outlines = morphoslide.read_outlines("results/nuclei/unet/slide.h5", slice(2))
    >>> outlines.index.tolist(), outlines[1].area > 0
    ([1, 2], True)
    """
    import shapely

    with open_nuclei_cache(path) as file:
        view = read_view(file)
        start, stop, _ = rows.indices(count_nuclei(file))
        ids = _get_ids(file)[rows]
        lengths = hdf5.read_rows(file, "outlines/lengths", slice(0, stop))
        outlines = _read_chain_codes(file, slice(start, stop), int(lengths[:start].sum()))
    if not len(outlines.starts):
        return pd.Series(index=ids, dtype=object, name="outline")
    corners, outline_indices = outlines.compute_corners()
    polygons = shapely.polygons(shapely.linearrings(view.to_level0(corners), indices=outline_indices))
    # An outline touches itself where two pixels meet only at a corner.
    is_invalid = ~shapely.is_valid(polygons)
    polygons[is_invalid] = shapely.make_valid(polygons[is_invalid])
    return pd.Series(polygons[:: rows.step], ids, name="outline")


def _read_chain_codes(file: h5py.File, rows: slice, first_step: int) -> Outlines:
    starts, lengths = (hdf5.read_rows(file, f"outlines/{name}", rows) for name in ("starts", "lengths"))
    count = int(lengths.sum())
    packed = hdf5.read_rows(file, "outlines/steps", slice(first_step // 4, -(-(first_step + count) // 4)))
    return Outlines(starts, lengths, (packed[:, None] >> _SHIFTS & 3).ravel()[first_step % 4 :][:count])


class OutlineIndex:
    """Finds the outlines in any part of a slide, reading only the blocks there."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file
        self._view = read_view(file)
        blocks = read_blocks(file)
        self._top_left = blocks[["x", "y"]].to_numpy()
        self._bottom_right = self._top_left + blocks[["width", "height"]].to_numpy()
        self._first_nuclei = np.append(0, blocks["n_nuclei"].cumsum())
        self._first_steps = np.append(0, hdf5.read_value(file, "outlines/lengths").cumsum())[
            self._first_nuclei
        ]

    def read_near_box(self, box: Box) -> tuple[np.ndarray, np.ndarray]:
        """Return the level-0 outline corners of the nuclei in or near a level-0 `box`, and each one's row."""
        margin_px = _MAX_EXTENT_UM / self._view.area.mpp
        low = np.array([box.x, box.y]) - margin_px
        high = np.array([box.right, box.bottom]) + margin_px
        blocks = np.flatnonzero(((self._top_left < high) & (self._bottom_right > low)).all(axis=1))
        corners = [np.empty((0, 2))]
        nucleus_rows = [np.empty(0, np.intp)]
        for consecutive_blocks in filter(len, np.split(blocks, np.flatnonzero(np.diff(blocks) > 1) + 1)):
            rows = slice(
                self._first_nuclei[consecutive_blocks[0]], self._first_nuclei[consecutive_blocks[-1] + 1]
            )
            outlines = _read_chain_codes(self._file, rows, self._first_steps[consecutive_blocks[0]])
            starts = self._view.to_level0(outlines.starts)
            is_near = ((starts >= low) & (starts < high)).all(axis=1)
            if is_near.any():
                steps = outlines.steps[is_near.repeat(outlines.lengths)]
                points, outline_indices = Outlines(
                    outlines.starts[is_near], outlines.lengths[is_near], steps
                ).compute_corners()
                corners.append(self._view.to_level0(points))
                nucleus_rows.append(rows.start + np.flatnonzero(is_near)[outline_indices])
        return np.concatenate(corners), np.concatenate(nucleus_rows)
