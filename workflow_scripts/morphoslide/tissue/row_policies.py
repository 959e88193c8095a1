"""The policies by which annotations and example images become training rows.

The Snakefile imports this module, so the annotation code is imported only where it is called.
"""

from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
import pandas as pd

from morphoslide.core.splits import sample_stratified

# A row's `drawn_mm2_CLASS` column is the area in it that is annotated as CLASS.
ANNOTATED_AREA_PREFIX = "drawn_mm2_"
_SQUARE_KEY = ["row", "column"]


class RowPolicy(Protocol):
    """`areas` is a table like `SlideLabels.areas`, and `squares` one like `Cache.squares`."""

    # Whether a square gives a row per class, weighted by annotated area, rather than one unweighted row.
    is_area_weighted: ClassVar[bool]
    area_column: ClassVar[str]  # the column that a classifier gets as the area of each row

    def tabulate_annotations(self, areas: pd.DataFrame, squares: pd.DataFrame) -> pd.DataFrame:
        """Return the rows of one slide, with `label`, `share`, `is_model_output` and the annotated areas."""

    def tabulate_examples(self, squares: pd.DataFrame, max_count_per_image: int) -> pd.DataFrame:
        """Return the rows for `squares` of example images, which have `label` and `image` already."""

    def compute_weights(self, table: pd.DataFrame) -> pd.Series | float:
        """Return the number of squares that each row of the concatenated tables represents."""

    def sample_rows(self, table: pd.DataFrame, seed: int) -> pd.DataFrame:
        """Return the rows of `table` that a model is fitted on."""

    def find_scored_rows(self, table: pd.DataFrame, seed: int) -> np.ndarray:
        """Return a mask of the rows of `table` on which accuracy is measured."""


@dataclass(frozen=True)
class DominantClassPolicy:
    """A square gives one row, labelled with its largest class. Only squares that it fills are fitted on."""

    quota: tuple[int, int]  # the minimum and maximum row count that a class is subsampled to

    is_area_weighted: ClassVar[bool] = False
    area_column: ClassVar[str] = "tissue_mm2"

    def tabulate_annotations(self, areas: pd.DataFrame, squares: pd.DataFrame) -> pd.DataFrame:
        from morphoslide.annotations.labels import assign_dominant_class

        class_areas = areas.groupby([*_SQUARE_KEY, "label"])["area_mm2"].sum().unstack()
        is_model_output = areas.groupby(_SQUARE_KEY)["is_model_output"].any()
        table = assign_dominant_class(areas, squares[squares["classifiable"]])
        table = table.join(class_areas.add_prefix(ANNOTATED_AREA_PREFIX), on=_SQUARE_KEY)
        return table.join(is_model_output, on=_SQUARE_KEY)

    def tabulate_examples(self, squares: pd.DataFrame, max_count_per_image: int) -> pd.DataFrame:
        return _add_annotated_areas(squares, squares["tissue_mm2"])

    def compute_weights(self, table: pd.DataFrame) -> float:
        return 1.0

    def sample_rows(self, table: pd.DataFrame, seed: int) -> pd.DataFrame:
        from morphoslide.annotations.labels import sample_training_squares

        return sample_training_squares(table, self.quota, seed)

    def find_scored_rows(self, table: pd.DataFrame, seed: int) -> np.ndarray:
        return np.asarray(table.index.isin(self.sample_rows(table, seed).index))


@dataclass(frozen=True)
class AnnotatedAreaPolicy:
    """A square gives a row for each class annotated in it, weighted by that class's area."""

    max_row_count: int
    square_mm2: float  # the nominal area of a square, which is the unit of `weight`

    is_area_weighted: ClassVar[bool] = True
    area_column: ClassVar[str] = "weight"

    def tabulate_annotations(self, areas: pd.DataFrame, squares: pd.DataFrame) -> pd.DataFrame:
        table = squares.join(areas.set_index(_SQUARE_KEY), on=_SQUARE_KEY)
        table = table.rename(columns={"area_mm2": "weight"})
        return _add_annotated_areas(table, table["weight"])

    def tabulate_examples(self, squares: pd.DataFrame, max_count_per_image: int) -> pd.DataFrame:
        image_mm2 = squares["tissue_mm2"].groupby(squares["image"]).transform("sum")
        shuffled = squares["image"].sample(frac=1, random_state=0)
        is_sampled = shuffled.groupby(shuffled).cumcount().sort_index() < max_count_per_image
        sample = squares[is_sampled]
        image_fractions = sample["tissue_mm2"] / sample.groupby("image")["tissue_mm2"].transform("sum")
        # A class's image count says nothing of its prevalence, so all classes get the same total weight.
        class_weight = squares["tissue_mm2"].sum() / sample["label"].nunique()
        image_weights = class_weight / sample.groupby("label")["image"].transform("nunique")
        sample = sample.assign(weight=image_fractions * image_weights)
        return _add_annotated_areas(sample, image_fractions * image_mm2[is_sampled])

    def compute_weights(self, table: pd.DataFrame) -> pd.Series:
        return table["weight"] / self.square_mm2

    def sample_rows(self, table: pd.DataFrame, seed: int) -> pd.DataFrame:
        classes = pd.factorize(table["label"], sort=True)[0]
        indices, weights = sample_stratified(classes, table["weight"].to_numpy(), self.max_row_count, seed)
        return table.iloc[indices].assign(weight=weights)

    def find_scored_rows(self, table: pd.DataFrame, seed: int) -> np.ndarray:
        return np.ones(len(table), bool)


def _add_annotated_areas(table: pd.DataFrame, areas_mm2: pd.Series) -> pd.DataFrame:
    """Return `table` with a column per class, which has `areas_mm2` in that class's rows and 0 elsewhere."""
    labels = table["label"].to_numpy(str)
    return table.assign(
        **{
            f"{ANNOTATED_AREA_PREFIX}{name}": areas_mm2.to_numpy() * (labels == name)
            for name in np.unique(labels)
        }
    )
