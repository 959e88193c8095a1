"""The coloured layers over a slide's overview, and the probabilities for the viewer's readout."""

import base64
import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from morphoslide.core.classes import UNFAMILIAR_COLOUR
from morphoslide.core.grid import Box, Grid, View, upsample_map
from morphoslide.report.rendering import round_length
from morphoslide.slides.tissue_map import MAP_MPP, Material, TissueMap
from morphoslide.tissue.class_map import ClassMap

_MATERIALS = {
    Material.TISSUE: ("Analysed tissue", "#44AA99"),
    Material.PEN: ("Pen", "#332288"),
    Material.FOLD: ("Fold", "#0072B2"),
    Material.BLUR: ("Out of focus", "#E69F00"),
    Material.UNREADABLE: ("Unreadable", "#CC3311"),
    Material.EDGE: ("Coverslip edge", "#882255"),
    Material.UNSCANNED: ("Not scanned", "#BBBBBB"),
}
_DENSITY_COLOURS = ("#440154", "#414487", "#2A788E", "#22A884", "#7AD151", "#FDE725")  # from viridis


@dataclass(frozen=True)
class Layer:
    name: str
    title: str
    # uint8, from the scanned area's corner: 0 is transparent, and 1 is the first entry of `legend`.
    codes: np.ndarray
    step: float  # the side of one element of `codes`, in level-0 pixels
    legend: list[tuple[str, str]]  # name and colour

    @property
    def colours(self) -> list[str]:
        return [colour for _, colour in self.legend]


def _mask_to_tissue(grid: Grid, codes: np.ndarray, tissue_map: TissueMap) -> tuple[np.ndarray, float]:
    """Upsample the `codes` of `grid` and clear them outside the tissue.

    Return them with their pixel size in level-0 pixels, which divides the side of a square.
    """
    subdivision_count = max(1, round(grid.step_x * grid.view.mpp / MAP_MPP))
    view = View(grid.view.area, grid.step_x * grid.view.downsample / subdivision_count)
    box = Box(0, 0, *(math.ceil(side / view.downsample) for side in (view.area.width, view.area.height)))
    upsampled = upsample_map(
        codes.astype(np.uint8), View(view.area, view.downsample * subdivision_count), view, box
    )
    return upsampled * upsample_map(tissue_map.tissue, tissue_map.view, view, box), view.downsample


def _scatter_codes(grid: Grid, squares: pd.DataFrame, values: np.ndarray) -> np.ndarray:
    codes = np.zeros(grid.shape, np.uint8)
    codes[squares["row"], squares["column"]] = values
    return codes


def build_class_layer(
    name: str, title: str, class_map: ClassMap, tissue_map: TissueMap, colours: dict[str, str]
) -> Layer:
    legend = [*colours.items(), ("Unfamiliar", UNFAMILIAR_COLOUR)]
    codes = np.append(pd.Index(colours).get_indexer(class_map.classes) + 1, 0)[class_map.labels]
    codes[class_map.unfamiliar] = len(legend)
    return Layer(name, title, *_mask_to_tissue(class_map.grid, codes, tissue_map), legend)


def encode_annotation_labels(
    grid: Grid, annotated_squares: pd.DataFrame, colours: dict[str, str]
) -> np.ndarray:
    """Return, for each square of `grid`, the 1-based index of its `label` in `colours`, or 0."""
    return _scatter_codes(
        grid, annotated_squares, pd.Index(colours).get_indexer(annotated_squares["label"]) + 1
    )


def build_annotation_layer(
    grid: Grid, codes: np.ndarray, tissue_map: TissueMap, colours: dict[str, str]
) -> Layer:
    return Layer("drawn", "Annotation labels", *_mask_to_tissue(grid, codes, tissue_map), [*colours.items()])


def build_density_layer(grid: Grid, squares: pd.DataFrame, tissue_map: TissueMap) -> Layer:
    density = squares["n_nuclei"] / squares["tissue_mm2"]
    last_band = len(_DENSITY_COLOURS) - 1
    step = round_length(max(density.quantile(0.95), 100) / 3)
    names = [f"{step * band:,.0f} to {step * (band + 1):,.0f}" for band in range(last_band)]
    legend = list(zip([*names, f"over {step * last_band:,.0f}"], _DENSITY_COLOURS, strict=True))
    codes = np.minimum(density.to_numpy() // step, last_band) + 1
    return Layer(
        "density",
        "Nuclei per mm²",
        *_mask_to_tissue(grid, _scatter_codes(grid, squares, codes), tissue_map),
        legend,
    )


def build_artefact_layer(tissue_map: TissueMap) -> Layer:
    present = [material for material in _MATERIALS if (tissue_map.materials == material.value).any()]
    codes = np.zeros(len(Material), np.uint8)
    codes[present] = np.arange(len(present)) + 1
    legend = [_MATERIALS[material] for material in present]
    return Layer(
        "tissue", "Tissue and artefacts", codes[tissue_map.materials], tissue_map.view.downsample, legend
    )


def pack_probabilities(class_map: ClassMap) -> dict[str, Any]:
    """Pack `class_map` for templates/readout.js, as planes of bytes.

    The first plane is 0 for no tissue, 1 if classified or 2 if unfamiliar. Each class's percentage follows.
    """
    percents = np.rint(100 * np.nan_to_num(np.moveaxis(class_map.probabilities, 2, 0)))
    state = (class_map.labels >= 0) * (1 + class_map.unfamiliar)
    return {"classes": class_map.classes, "packed": pack_codes(np.array([state, *percents], np.uint8))}


def pack_codes(codes: np.ndarray) -> str:
    """Compress `codes` with zlib, since a slide can have a million patches, and encode them as base64."""
    return base64.b64encode(zlib.compress(codes.tobytes(), 1)).decode()
