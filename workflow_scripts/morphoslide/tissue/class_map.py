"""A slide's classes and their probabilities, on the grid of the method that predicted them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from morphoslide.core import hdf5
from morphoslide.core.classes import UNFAMILIAR
from morphoslide.core.grid import Grid
from morphoslide.extraction.caches import FINE_EXTRACTOR
from morphoslide.extraction.nuclei_cache import deserialise_view, serialise_view
from morphoslide.tissue.classifier import Prediction, Tree

KIND = "class map"


@dataclass(frozen=True, eq=False)
class ClassMap:
    """The predicted tissue classes of a slide, as arrays with the shape of `grid`.

    Square (i, j) spans `x_edges[j]` to `x_edges[j + 1]` and `y_edges[i]` to `y_edges[i + 1]`, in OpenSlide's
    level-0 pixels.
    """

    grid: Grid
    classes: list[str]
    probabilities: np.ndarray  # (rows, columns, classes); NaN where there is no class
    unfamiliar: np.ndarray
    tissue_mm2: np.ndarray  # 0 where there is no class
    block_px: int = 0  # for a dense map, the side of the blocks that `by_block` aggregates to
    extractor_key: str = ""  # of the extractor whose squares these are; "" for those that the cache lists

    @classmethod
    def from_prediction(
        cls,
        grid: Grid,
        classes: list[str],
        squares: pd.DataFrame,
        prediction: Prediction,
        block_px: int = 0,
        extractor_key: str = "",
    ) -> ClassMap:
        """Build a map with `prediction` at `squares`, which are rows of `Grid.tabulate_squares`."""
        indices = _get_indices(squares)
        probabilities = np.full((*grid.shape, len(classes)), np.nan, prediction.probabilities.dtype)
        probabilities[indices] = prediction.probabilities
        unfamiliar = np.zeros(grid.shape, bool)
        unfamiliar[indices] = prediction.unfamiliar
        tissue_mm2 = np.zeros(grid.shape)
        tissue_mm2[indices] = squares["tissue_mm2"]
        return cls(grid, classes, probabilities, unfamiliar, tissue_mm2, block_px, extractor_key)

    @property
    def is_dense(self) -> bool:
        """Whether the squares are small patches that cover all tissue, as `Extractor.is_dense` states."""
        return bool(self.block_px)

    @property
    def square_um(self) -> float:
        return self.grid.step_x * self.grid.view.mpp

    @cached_property
    def labels(self) -> np.ndarray:
        """The index in `classes` of each square's most probable class, or -1 where it has none."""
        return np.where(self.tissue_mm2 > 0, self.probabilities.argmax(axis=2), -1)

    def get_class_names(self, squares: pd.DataFrame) -> np.ndarray:
        """Return the class name, `UNFAMILIAR` or "" (no class) at each `row` and `column` of `squares`."""
        indices = _get_indices(squares)
        names = np.array([*self.classes, ""], object)[self.labels[indices]]
        return np.where(self.unfamiliar[indices], UNFAMILIAR, names)

    @property
    def x_edges(self) -> np.ndarray:
        return self.grid.level0_edges[0]

    @property
    def y_edges(self) -> np.ndarray:
        return self.grid.level0_edges[1]

    def table(self) -> pd.DataFrame:
        """Return a row for each square that has a class."""
        indices = np.nonzero(self.tissue_mm2)
        return self._build_table(
            self.grid.tabulate_coordinates(*indices),
            self.tissue_mm2[indices],
            self.labels[indices],
            Prediction(self.probabilities[indices], self.unfamiliar[indices]),
        )

    def by_block(self) -> pd.DataFrame:
        """Return the table of results/predictions/.

        A block of a dense map aggregates the patches whose centres lie in it. It has their mean
        probabilities and their largest class, and is `unfamiliar` if most of their area is.
        """
        if not self.is_dense:
            return self.table()
        block_grid = Grid(self.grid.view, self.block_px, self.block_px)
        indices = np.nonzero(self.tissue_mm2)
        block_rows, block_columns = (
            (edges[:-1] + edges[1:]) // (2 * self.block_px)
            for edges in (self.grid.y_edges, self.grid.x_edges)
        )
        block_indices = block_rows[indices[0]] * block_grid.shape[1] + block_columns[indices[1]]
        patch_mm2 = self.tissue_mm2[indices]
        block_mm2 = np.bincount(block_indices, patch_mm2)
        occupied = np.flatnonzero(block_mm2)

        def average_by_block(columns: Iterable[np.ndarray]) -> np.ndarray:
            return np.column_stack(
                [
                    np.bincount(block_indices, patch_mm2 * column)[occupied] / block_mm2[occupied]
                    for column in columns
                ]
            )

        labels = self.labels[indices]
        unfamiliar = self.unfamiliar[indices]
        # Unfamiliar patches decide the class only of a block that has no others.
        votes = np.where(unfamiliar, 1e-9, 1)
        class_fractions = average_by_block((labels == index) * votes for index in range(len(self.classes)))
        return self._build_table(
            block_grid.tabulate_coordinates(*np.divmod(occupied, block_grid.shape[1])),
            block_mm2[occupied],
            class_fractions.argmax(axis=1),
            Prediction(
                average_by_block(self.probabilities[indices].T), average_by_block([unfamiliar])[:, 0] > 0.5
            ),
        )

    def _build_table(
        self, coordinates: pd.DataFrame, tissue_mm2: np.ndarray, labels: np.ndarray, prediction: Prediction
    ) -> pd.DataFrame:
        columns = {
            "tissue_mm2": tissue_mm2,
            "label": np.array(self.classes, object)[labels],
            **{
                f"p_{name}": column
                for name, column in zip(self.classes, prediction.probabilities.T, strict=True)
            },
            UNFAMILIAR: prediction.unfamiliar,
        }
        return coordinates.assign(**columns)[list_prediction_columns(self.classes)]

    def save(self, path: Path) -> None:
        grid: Tree = {
            "view": serialise_view(self.grid.view),
            "step_x": self.grid.step_x,
            "step_y": self.grid.step_y,
        }
        grid["view"]["area"]["scene_count"] = self.grid.view.area.scene_count
        tree = {
            "grid": grid,
            "classes": self.classes,
            "probabilities": self.probabilities,
            "unfamiliar": self.unfamiliar,
            "tissue_mm2": self.tissue_mm2,
            "block_px": self.block_px,
            "extractor": self.extractor_key,
        }
        hdf5.save_values(path, KIND, {"map": tree})

    @classmethod
    def load(cls, path: Path) -> ClassMap:
        tree = hdf5.load_value(path, KIND, "map")
        grid = tree["grid"]
        return cls(
            grid=Grid(deserialise_view(grid["view"]), grid["step_x"], grid["step_y"]),
            classes=tree["classes"],
            probabilities=tree["probabilities"],
            unfamiliar=tree["unfamiliar"],
            tissue_mm2=tree["tissue_mm2"],
            block_px=tree["block_px"],
            # Files without this member were written when only one extractor was dense.
            extractor_key=tree.get("extractor", FINE_EXTRACTOR.key if tree["block_px"] else ""),
        )


def _get_indices(squares: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    return squares["row"].to_numpy(), squares["column"].to_numpy()


def list_prediction_columns(classes: list[str]) -> list[str]:
    probability_columns = [f"p_{name}" for name in classes]
    return ["x", "y", "width", "height", "tissue_mm2", "label", *probability_columns, UNFAMILIAR]
