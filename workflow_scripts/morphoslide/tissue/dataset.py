"""The labelled blocks or patches that a model is fitted on, from annotations and example images."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd

from morphoslide.annotations.labels import (
    SlideLabels,
    describe_usage,
    require_every_class,
    sum_class_usage,
)
from morphoslide.core.classes import require_class_limit, resolve_study_class_names
from morphoslide.core.errors import InputError
from morphoslide.core.grid import Box, View
from morphoslide.core.parallel import map_in_order
from morphoslide.core.splits import order_round_robin, sample_stratified
from morphoslide.extraction.caches import open_cache
from morphoslide.extraction.extractors import Extractor
from morphoslide.extraction.feature_batch import FeatureBatch
from morphoslide.extraction.nuclei_cache import read_features
from morphoslide.nuclei.segmenters import SegmentationSettings
from morphoslide.slides.files import compute_file_keys
from morphoslide.slides.reader import open_slide
from morphoslide.tissue.grids import Describer, GridKind, require_field_size
from morphoslide.tissue.row_policies import ANNOTATED_AREA_PREFIX
from morphoslide.tissue.training_set import require_class_counts

DICTIONARY_SAMPLE_SIZE = 200_000
# The most pixels whose descriptors are held in memory. Dense SIFT of one full block takes 4 MB.
MAX_MEGAPIXELS = 600


@dataclass(frozen=True)
class AnnotatedSlide:
    slide_id: str
    path: Path
    patient_id: str  # "" if unknown, as is the site
    site: str
    labels: SlideLabels
    squares: pd.DataFrame  # `Cache.squares` of `cache`
    cache: Path

    def limit_rows(self, grid: GridKind, slide_count: int) -> AnnotatedSlide:
        """Subsample to 1 / `slide_count` of `grid.max_evaluated_count`, if `grid` is area-weighted."""
        if not grid.policy.is_area_weighted:
            return self
        return self.subsample_patches(grid.max_evaluated_count // slide_count)

    def subsample_patches(self, max_count: int) -> AnnotatedSlide:
        """Keep at most `max_count` annotated patches, to bound memory.

        The kept rows' areas are scaled up to preserve the total annotated area.
        """
        squares = self.squares[["row", "column", "tissue_mm2"]].reset_index(names="square_index")
        areas = self.labels.areas.merge(squares)
        areas["share"] = (areas["area_mm2"] / areas.pop("tissue_mm2")).clip(upper=1)
        # A few corrections must not be lost among the rows of the exported map that they correct.
        strata = areas.groupby(["label", "is_model_output"]).ngroup().to_numpy()
        indices, areas_mm2 = sample_stratified(strata, areas["area_mm2"].to_numpy(), max_count, 0)
        areas = areas.iloc[indices].assign(area_mm2=areas_mm2)
        sampled_squares = self.squares.loc[areas.pop("square_index").unique()]
        return replace(self, labels=replace(self.labels, areas=areas), squares=sampled_squares)


@dataclass(frozen=True)
class ExampleImages:
    images: pd.DataFrame  # path, label, patient_id and site
    squares: pd.DataFrame  # `Cache.squares` of `cache`; their `image` is a row index into `images`
    cache: Path

    @classmethod
    def from_rows(
        cls, images: list[tuple[Path, str, str, str]], squares: pd.DataFrame, cache: Path
    ) -> ExampleImages:
        table = pd.DataFrame(images, columns=["path", "label", "patient_id", "site"])
        return cls(table.astype({"path": str}), squares, cache)


def _require_distinct_images(examples: ExampleImages, slides: Sequence[AnnotatedSlide]) -> None:
    """Raise InputError if one of `examples` has a copy, there or in `slides`, that a split could separate."""
    copies_by_content = defaultdict(list)
    for path, patient_id in zip(examples.images["path"], examples.images["patient_id"], strict=True):
        copies_by_content[tuple(compute_file_keys(Path(path)))].append((path, patient_id))
    for slide in slides:
        if (content := tuple(compute_file_keys(slide.path))) in copies_by_content:
            copies_by_content[content].append((f"slide {slide.slide_id}", slide.patient_id))
    duplicates = [
        " and ".join(f"{path} (patient_id {patient_id or 'empty'})" for path, patient_id in copies)
        for copies in copies_by_content.values()
        if len({patient_id or path for path, patient_id in copies}) > 1
    ]
    if duplicates:
        others = f" {len(duplicates) - 1} more images also have such copies." if duplicates[1:] else ""
        raise InputError(
            f"{duplicates[0]} are identical, so a model would be scored on an example image that "
            f"trained it.{others} Delete the copies' rows from `examples`, or give them one patient_id."
        )


class FeatureSource(Protocol):
    def read_batches(self, rows: pd.DataFrame) -> Iterator[FeatureBatch]:
        """Yield the features of `rows`, a subset of the dataset's table in its original order."""

    def sample_descriptors(self, rows: pd.DataFrame, seed: int) -> np.ndarray:
        """Return descriptors to learn a dictionary from, with none from table rows outside `rows`."""


@dataclass(frozen=True)
class TrainingDataset:
    """Labelled squares: `table` has each classifiable square that is annotated or in an example image.

    Its columns are those of the square; `label`, its largest class, and that class's `share` of its tissue;
    `drawn_mm2_CLASS` for each class; the `path` of its pixels; `slide_id` or `image`, the other being "";
    `patient_id` and `site`; `group`, the unit of every split: the patient, or else the slide or image; and
    `is_model_output`, true where the label is an exported map's prediction.

    An area-weighted policy has a row for each class in a square, and only a sample of those. `weight` is the
    number of squares that a row represents, which is 1 under other policies.
    """

    table: pd.DataFrame
    source: FeatureSource
    grid: GridKind
    segmentation: SegmentationSettings
    block_px: int
    usage: pd.DataFrame = field(default_factory=lambda: sum_class_usage([]))

    @classmethod
    def from_annotations(
        cls,
        slides: Sequence[AnnotatedSlide],
        examples: ExampleImages | None,
        classes: Mapping[str, str],
        grid: GridKind,
        segmentation: SegmentationSettings,
        block_px: int,
    ) -> TrainingDataset:
        """Combine `slides`, each from `AnnotatedSlide.limit_rows`, with `examples`.

        `classes` is the config's mapping from spellings to class names.
        """
        example_labels = [] if examples is None else list(examples.images["label"])
        usage_tables = [slide.labels.usage for slide in slides]
        annotated_labels = [label for usage in usage_tables for label in usage["label"].unique()]
        names, example_names = resolve_study_class_names(annotated_labels, example_labels, classes)
        require_class_limit({*names.values(), *example_names.values()})
        tables = [_tabulate_slide(slide, names, grid) for slide in slides]
        if examples:
            _require_distinct_images(examples, slides)
            tables.append(_tabulate_examples(examples, example_names, grid))
        table = pd.concat(tables).reset_index(names="cache_row").astype({"is_model_output": bool})
        table["weight"] = grid.policy.compute_weights(table)
        table = table.fillna({column: 0.0 for column in table if column.startswith(ANNOTATED_AREA_PREFIX)})
        is_patient_known = table["patient_id"] != ""
        table["group"] = table["patient_id"].where(is_patient_known, table["slide_id"] + table["image"])
        source = CacheSource(table, [slide.cache for slide in slides], examples, grid.extractor)
        total_usage = sum_class_usage(
            [usage.assign(label=usage["label"].map(names)) for usage in usage_tables]
        )
        return cls(table, source, grid, segmentation, block_px, total_usage)

    @property
    def side_px(self) -> int:
        return self.grid.get_grid_spacing(self.segmentation.mpp, self.block_px)[1]

    def select_rows(self, mask: np.ndarray | pd.Series) -> TrainingDataset:
        """Return the rows where `mask` is true. A model fitted on them uses no data of the others."""
        return replace(self, table=self.table[mask], usage=sum_class_usage([]))

    def drop_model_output(self) -> TrainingDataset:
        """Return the rows that an evaluation may use.

        Rows labelled by a model's own predictions cannot test that model. Nor may they train a fold, since
        the predictions were learned from the held-out patients' labels.
        """
        is_model_output = self.table["is_model_output"]
        return self.select_rows(~is_model_output) if is_model_output.any() else self

    def sample_rows(self, seed: int) -> pd.DataFrame:
        return self.grid.policy.sample_rows(self.table, seed)

    def sample_training_rows(self, seed: int) -> pd.DataFrame:
        """Return the rows to fit on. Raise InputError if they cannot give a valid model."""
        rows = self.sample_rows(seed)
        require_every_class(rows, self.usage, self.side_px, self.grid.name)
        require_class_counts(rows["label"].to_numpy(str), f"{self.grid.plural} or images")
        if (rows["slide_id"] != "").any():
            require_field_size(self.compute_field_px(rows), self.side_px)
        return rows

    def compute_field_px(self, rows: pd.DataFrame) -> float:
        """Return the side in pixels of a typical field of `rows`. An example image may be one field."""
        images = rows[rows["image"] != ""]
        if images.empty or not self.grid.extractor.pools_blocks:
            return float(self.side_px)
        return float(np.sqrt(self._count_pixels(images)).median())

    def describe_usage(self) -> list[str]:
        return [describe_usage(self.usage, label, self.side_px) for label in self.usage.index.unique("label")]

    def summarise_classes(self, seed: int) -> pd.DataFrame:
        """Return the table of results/training.tsv."""
        rows = self.sample_training_rows(seed)
        by_class = rows.groupby("label")
        annotated_mm2 = pd.Series(
            {label: self.table[f"{ANNOTATED_AREA_PREFIX}{label}"].sum() for label in by_class.groups}
        )
        used_mm2 = (rows["share"] * rows["tissue_mm2"]).groupby(rows["label"]).sum()
        columns = {
            "cells": by_class.size(),
            "patients": by_class["group"].nunique(),
            "drawn_mm2": annotated_mm2,
            "used_mm2": annotated_mm2 if self.grid.policy.is_area_weighted else used_mm2,
            "patients_known": (rows["patient_id"] != "").groupby(rows["label"]).all(),
        }
        return pd.DataFrame(columns).reset_index(names="label")

    def limit_pixel_count(self, seed: int) -> TrainingDataset:
        """Return training rows, round-robin over the classes, that total at most `MAX_MEGAPIXELS`."""
        shuffled = self.sample_training_rows(seed).sample(frac=1, random_state=seed)
        ordered = shuffled.iloc[order_round_robin(shuffled["label"].to_numpy(str))]
        is_within_limit = self._count_pixels(ordered).cumsum() <= MAX_MEGAPIXELS * 1e6
        return self.select_rows(self.table.index.isin(ordered.index[is_within_limit]))

    def load_features(self, describer: Describer | None = None, threads: int = 1) -> TrainingDataset:
        """Return the dataset with its features in memory. A dictionary is then learned from its rows alone.

        They are computed from pixels if `describer` does that, and otherwise read from `source`.
        """
        if describer and describer.describe_pixels:
            describe_row = partial(_describe_row, describer.describe_pixels, self.segmentation.mpp)
            batches = map_in_order(describe_row, self.table.itertuples(), threads)
        else:
            batches = self.source.read_batches(self.table)
        features = FeatureBatch.from_batches(list(batches))
        return replace(self, source=MemorySource(self.table.index.to_numpy(), features))

    def _count_pixels(self, rows: pd.DataFrame) -> pd.Series:
        return rows["width"] * rows["height"] * (rows["scan_mpp"] / self.segmentation.mpp) ** 2


@dataclass(frozen=True)
class MemorySource:
    """Features in memory: field i of `features` belongs to the table row labelled `index[i]`."""

    index: np.ndarray  # increasing. Not a pandas index, whose first lookup is not safe among threads.
    features: FeatureBatch

    def read_batches(self, rows: pd.DataFrame) -> Iterator[FeatureBatch]:
        return self.features.split_batches(np.searchsorted(self.index, rows.index))

    def sample_descriptors(self, rows: pd.DataFrame, seed: int) -> np.ndarray:
        descriptor_rows = self.features.get_descriptor_rows(np.searchsorted(self.index, rows.index))
        shuffled = np.random.default_rng(seed).permutation(descriptor_rows)
        return self.features.descriptors[shuffled[:DICTIONARY_SAMPLE_SIZE]]


@dataclass(frozen=True)
class CacheSource:
    """Features in the caches of `slides` and `examples`, for any subset of the rows of `table`."""

    table: pd.DataFrame
    slides: list[Path]
    examples: ExampleImages | None
    extractor: Extractor

    def read_batches(self, rows: pd.DataFrame) -> Iterator[FeatureBatch]:
        if not rows.index.is_monotonic_increasing:
            raise ValueError("`rows` must be in the order of the dataset's table.")
        for path, cache_rows in rows.groupby("cache", sort=False):
            with open_cache(Path(path), self.extractor) as cache:
                yield from cache.read_batches(cache_rows["cache_row"].to_numpy())

    def sample_descriptors(self, rows: pd.DataFrame, seed: int) -> np.ndarray:
        withheld = {
            Path(path): cache_rows["cache_row"]
            for path, cache_rows in self.table.drop(rows.index).groupby("cache")
        }
        caches = set(map(Path, rows["cache"].unique()))
        slides = [path for path in self.slides if path in caches]
        if not self.examples or self.examples.cache not in caches:
            return sample_nuclei(slides, None, seed, withheld)
        # The table lacks a withheld image's unclassifiable blocks, whose nuclei must be withheld too.
        images = self.examples.squares["image"].map(self.examples.images["path"])
        is_withheld = ~images.isin(rows["image"]) | images.index.isin(withheld.get(self.examples.cache, []))
        withheld[self.examples.cache] = images.index[is_withheld].to_series()
        return sample_nuclei(slides, self.examples.cache, seed, withheld)


def sample_nuclei(
    slides: Sequence[Path], examples: Path | None, seed: int, withheld: Mapping[Path, pd.Series] | None = None
) -> np.ndarray:
    """Sample nuclear features from the caches `slides` and `examples`, whether annotated there or not.

    `withheld` has the indices of each cache's blocks to exclude. A quota per slide keeps a large one from
    dominating, and the examples get as much as all slides together.
    """
    weights = dict.fromkeys(slides, 1)
    if examples:
        weights[examples] = max(1, len(slides))
    rng = np.random.default_rng(seed)
    samples = []
    for path, weight in weights.items():
        with open_cache(path) as cache:
            is_allowed = ~cache.squares.index.isin((withheld or {}).get(path, []))
            features = read_features(cache.file, slice(None))[
                np.repeat(is_allowed, cache.squares["n_nuclei"])
            ]
        quota = min(len(features), DICTIONARY_SAMPLE_SIZE * weight // sum(weights.values()))
        samples.append(features[rng.choice(len(features), quota, replace=False)])
    return rng.permutation(np.concatenate(samples))


def _tabulate_slide(slide: AnnotatedSlide, names: dict[str, str], grid: GridKind) -> pd.DataFrame:
    areas = slide.labels.areas.assign(label=slide.labels.areas["label"].map(names))
    return grid.policy.tabulate_annotations(areas, slide.squares).assign(
        path=str(slide.path),
        cache=str(slide.cache),
        slide_id=slide.slide_id,
        image="",
        patient_id=slide.patient_id,
        site=slide.site,
    )


def _tabulate_examples(examples: ExampleImages, names: dict[str, str], grid: GridKind) -> pd.DataFrame:
    squares = examples.squares[examples.squares["classifiable"]].join(examples.images, on="image")
    squares = squares.assign(
        label=squares["label"].map(names),
        share=1.0,
        is_model_output=False,
        slide_id="",
        image=squares["path"],
        cache=str(examples.cache),
    )
    max_count_per_image = max(1, grid.max_evaluated_count // len(examples.images))
    return grid.policy.tabulate_examples(squares, max_count_per_image)


def _describe_row(
    describe_pixels: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]], mpp: float, row: Any
) -> FeatureBatch:
    """Read the pixels of a table `row` at `mpp`, and return their descriptors as a batch of one field."""
    slide = open_slide(Path(row.path), row.scan_mpp)
    view = View.from_area(slide.area, mpp)
    corners = np.rint(view.from_level0(np.array([[row.x, row.y], [row.x + row.width, row.y + row.height]])))
    (left, top), (right, bottom) = np.minimum(corners, (view.width, view.height)).astype(int).tolist()
    box = Box(left, top, right - left, bottom - top)
    descriptors, centres = describe_pixels(slide.read_region(view, box).rgb)
    return FeatureBatch(
        descriptors=descriptors.astype(np.float16),
        positions=(centres * view.mpp).astype(np.float32),
        offsets=np.array([0, len(descriptors)]),
        size_um=np.array([[box.width, box.height]]) * view.mpp,
        tissue_mm2=np.array([row.tissue_mm2]),
        appearance=np.empty((1, 0)),
    )
