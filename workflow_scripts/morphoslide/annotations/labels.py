"""Label the blocks or patches of a slide from its annotated regions, and select those for training."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from morphoslide.annotations.exclusions import apply_exclusions
from morphoslide.annotations.frames import UNCROPPED_NOTE
from morphoslide.annotations.placement import is_cropped_frame
from morphoslide.annotations.provenance import find_map_outlines
from morphoslide.annotations.rasterisation import measure_annotated_areas, split_polygons
from morphoslide.annotations.reader import read_regions
from morphoslide.annotations.regions import Shape, translate_shapes
from morphoslide.core import hdf5
from morphoslide.core.classes import resolve_trainable_class_names
from morphoslide.core.errors import InputError
from morphoslide.core.grid import Grid, View
from morphoslide.slides.tissue_map import TissueMap

# Except on a fine grid, a square is used for training if one class covers this fraction of its tissue.
MIN_CLASS_FRACTION = 0.7
_MIN_SUGGESTED_BLOCK_PX = 100  # the smallest `block_px` that a message suggests
_MIN_SUGGESTED_AREA_RATIO = 1.5  # a suggested `block_px` must increase the used area by more than this factor
_OUTLINE_TOLERANCE_UM = 1.0  # the tolerance for simplifying the outlines in the report

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SlideLabels:
    """The training labels from one slide's annotated regions."""

    # row, column, label and area_mm2: the annotated tissue of each square and class. `is_model_output` flags
    # the rows that come from an exported map, on which no model may be scored.
    areas: pd.DataFrame
    # label, drawn_mm2, used_mm2 and block_px: each class's annotated area and the area used for training, at
    # the configured square size and at smaller ones.
    usage: pd.DataFrame
    spellings: list[str]  # the class names in the file, before `classes` renames or drops any
    notes: list[str]  # sentences: what was skipped, and the frame if it is not the default
    outlines: pd.DataFrame  # label, ring, and level-0 x and y: the regions' vertices, for the report

    def save(self, path: Path) -> None:
        """Write an HDF5 file at `path`. The keys below are the file format: never rename them."""
        stored = {
            "areas": self.areas,
            "usage": self.usage,
            "spellings": self.spellings,
            "notes": self.notes,
            "outlines": self.outlines,
        }
        hdf5.save_values(path, "labels", {"labels": stored})

    @classmethod
    def load(cls, path: Path) -> SlideLabels:
        stored = hdf5.load_value(path, "labels", "labels")
        return cls(
            areas=pd.DataFrame(stored["areas"]),
            usage=pd.DataFrame(stored["usage"]),
            spellings=stored["spellings"],
            notes=stored["notes"],
            outlines=pd.DataFrame(stored["outlines"]),
        )


def label_squares(
    path: Path,
    tissue_map: TissueMap,
    mpp: float,
    side_px: int,
    classes: Mapping[str, str],
    *,
    area_weighted: bool = False,
    qupath_crops: bool | None = None,
) -> SlideLabels:
    """Measure the regions at `path` on squares of `side_px` pixels of `mpp` microns.

    `classes` renames classes. With `area_weighted`, all annotated tissue is used; otherwise only the squares
    that one class fills. If `qupath_crops` is None, the coordinate frame is inferred from `tissue_map`.
    Raises InputError, which names the file and the cause.
    """
    area = tissue_map.area
    view = View.from_area(area, mpp)
    regions = read_regions(path, area, qupath_crops=qupath_crops)
    shapes = apply_exclusions(regions.shapes, classes)
    class_names = resolve_trainable_class_names((shape.label for shape in shapes), classes)
    if not class_names:
        raise InputError(
            f"{path} has no classified regions. Classify its regions, or remove it from the sheet."
        )

    notes = []
    if regions.skipped:
        counts = "; ".join(f"{reason}: {count}" for reason, count in regions.skipped.items())
        notes.append(f"Skipped in the annotation: {counts}.")
    if regions.assumes_crop:
        polygons, class_indices, _ = split_polygons(shapes)
        if not is_cropped_frame(path, polygons, class_indices, tissue_map.materials, tissue_map.view):
            shapes = translate_shapes(shapes, -area.x, -area.y)
            notes.append(f"The annotation {UNCROPPED_NOTE}")
    if area_weighted:
        shapes = _flag_map_outlines(shapes, Grid(view, side_px, side_px))
    if any(shape.is_model_output for shape in shapes):
        notes.append("Regions from an exported map are used for training, but no model is scored on them.")
    for note in notes:
        log.info("%s: %s", path, note)

    sizes_px = [side_px]
    if not area_weighted:
        sizes_px += [size for size in (side_px // 2, side_px // 4) if size >= _MIN_SUGGESTED_BLOCK_PX]
    areas_by_size = {}
    usage_tables = []
    for size_px in sizes_px:
        squares = Grid(view, size_px, size_px).tabulate_squares(tissue_map.tissue, tissue_map.view)
        try:
            areas = measure_annotated_areas(shapes, tissue_map, squares)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        areas = areas.assign(label=areas["label"].map(class_names)).dropna(subset="label")
        areas_by_size[size_px] = areas
        usage = _tabulate_usage(
            areas, squares, sorted(set(class_names.values())), area_weighted=area_weighted
        )
        usage_tables.append(usage.assign(block_px=size_px))

    renamed_shapes = [
        Shape(class_names[shape.label], shape.geometry) for shape in shapes if shape.label in class_names
    ]
    return SlideLabels(
        areas=areas_by_size[side_px],
        usage=pd.concat(usage_tables).reset_index(names="label"),
        spellings=sorted(regions.spellings),
        notes=notes,
        outlines=_tabulate_outlines(renamed_shapes, area.mpp),
    )


def _flag_map_outlines(shapes: Sequence[Shape], grid: Grid) -> list[Shape]:
    """Split `shapes` into polygons, and decide by its outline whether each without metadata was exported."""
    polygons, shape_indices = shapely.get_parts([shape.geometry for shape in shapes], return_index=True)
    map_outline_mask = find_map_outlines(polygons, grid)
    flagged = []
    for polygon, shape_index, is_map_outline in zip(polygons, shape_indices, map_outline_mask, strict=True):
        shape = shapes[shape_index]
        is_model_output = bool(is_map_outline) if shape.is_model_output is None else shape.is_model_output
        flagged.append(Shape(shape.label, polygon, is_model_output))
    return flagged


def _tabulate_usage(
    areas: pd.DataFrame, squares: pd.DataFrame, labels: list[str], *, area_weighted: bool
) -> pd.DataFrame:
    """Return the annotated area and the area used for training, in mm^2, indexed by `labels`."""
    annotated_mm2 = areas.groupby("label")["area_mm2"].sum()
    if area_weighted:
        used_mm2 = annotated_mm2
    else:
        filled = select_filled_squares(areas, squares)
        used_mm2 = (filled["share"] * filled["tissue_mm2"]).groupby(filled["label"]).sum()
    return pd.DataFrame({"drawn_mm2": annotated_mm2, "used_mm2": used_mm2}, index=labels).fillna(0)


def _tabulate_outlines(shapes: Sequence[Shape], scan_mpp: float) -> pd.DataFrame:
    """Return the simplified rings of `shapes`, as in `SlideLabels.outlines`."""
    polygons, class_indices, labels = split_polygons(shapes)
    simplified = shapely.simplify(polygons, _OUTLINE_TOLERANCE_UM / scan_mpp, preserve_topology=False)
    rings, ring_polygons = shapely.get_rings(simplified, return_index=True)
    vertices, vertex_rings = shapely.get_coordinates(rings, return_index=True)
    vertex_labels = labels[class_indices[ring_polygons][vertex_rings]]
    x, y = np.rint(vertices).astype(np.int32).T
    return pd.DataFrame({"label": vertex_labels, "ring": vertex_rings, "x": x, "y": y})


def assign_dominant_class(areas: pd.DataFrame, squares: pd.DataFrame) -> pd.DataFrame:
    """Return the annotated `squares`, with the largest class as `label` and its tissue fraction as `share`.

    `areas` has the columns row, column, label and area_mm2. The index of `squares` is preserved.
    """
    keys = ["row", "column"]
    class_areas = areas.groupby([*keys, "label"], as_index=False)["area_mm2"].sum()
    largest = class_areas.sort_values("area_mm2", kind="stable").drop_duplicates(keys, keep="last")
    annotated = squares.join(largest.set_index(keys), on=keys).dropna(subset="label")
    fractions = (annotated["area_mm2"] / annotated["tissue_mm2"]).clip(upper=1)
    return annotated.assign(share=fractions).drop(columns="area_mm2")


def select_filled_squares(areas: pd.DataFrame, squares: pd.DataFrame) -> pd.DataFrame:
    """Return the classifiable `squares` that one class fills, with the columns of `assign_dominant_class`."""
    annotated = assign_dominant_class(areas, squares[squares["classifiable"]])
    return annotated[annotated["share"] >= MIN_CLASS_FRACTION]


def sample_training_squares(squares: pd.DataFrame, quota: tuple[int, int], seed: int) -> pd.DataFrame:
    """Sample the annotated `squares` that one class fills, evenly from each slide or image.

    Each class is limited to the size of the smallest class, clipped to `quota` (minimum, maximum). Sample
    weights compensate for the remaining imbalance.
    """
    filled = squares[(squares["share"] >= MIN_CLASS_FRACTION) & ~squares["on_edge"]]
    smallest_class_size = min(filled["label"].value_counts(), default=0)
    max_class_size = np.clip(smallest_class_size, *quota)
    shuffled = filled.iloc[np.random.default_rng(seed).permutation(len(filled))]
    rank_in_source = shuffled.groupby(["label", "slide_id", "image"]).cumcount()
    round_robin = shuffled.iloc[np.argsort(rank_in_source.to_numpy(), kind="stable")]
    return round_robin.groupby("label").head(max_class_size).sort_index()


def sum_class_usage(usage_tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Sum drawn_mm2 and used_mm2 by label and block_px over `usage_tables`, one per slide."""
    empty = pd.DataFrame({"label": "", "block_px": 0, "drawn_mm2": 0.0, "used_mm2": 0.0}, index=[])
    return pd.concat(usage_tables or [empty]).groupby(["label", "block_px"]).sum()


def describe_usage(usage: pd.DataFrame, label: str, block_px: int) -> str:
    """Describe how much of class `label` is used at `block_px`, and which sizes in `usage` would use more."""
    class_usage = usage.loc[label]
    annotated_mm2, used_mm2 = class_usage.loc[block_px, ["drawn_mm2", "used_mm2"]]
    summary = (
        f"{label}: {used_mm2:.3g} of the {annotated_mm2:.3g} mm^2 annotated on tissue is used for training."
    )
    used_by_size = class_usage["used_mm2"]
    alternatives = used_by_size[used_by_size > _MIN_SUGGESTED_AREA_RATIO * used_mm2]
    return summary + "".join(
        f" `block_px: {size_px}` would use {area_mm2:.3g}."
        for size_px, area_mm2 in alternatives.sort_index(ascending=False).items()
    )


def require_every_class(training: pd.DataFrame, usage: pd.DataFrame, block_px: int, unit: str) -> None:
    """Raise InputError if a class in `usage` has no row in `training`. `unit` is "block" or "patch".

    The tissue of such a class would silently be counted as other classes.
    """
    labels = usage.index.unique("label")
    missing_labels = sorted(set(labels) - set(training["label"]))
    off_tissue_labels = [label for label in missing_labels if not usage.loc[label, "drawn_mm2"].any()]
    if off_tissue_labels:
        raise InputError(
            f"All regions of {', '.join(off_tissue_labels)} lie off the tissue. "
            "Annotate the class on tissue, or remove it."
        )
    if missing_labels:
        raise InputError(
            f"No {unit} is {MIN_CLASS_FRACTION:.0%} covered by {', '.join(missing_labels)}. Annotate larger "
            "regions, use smaller blocks or `method: fine`, or remove the class.\n"
            + "\n".join(describe_usage(usage, label, block_px) for label in labels)
        )
