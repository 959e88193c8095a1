"""Figures in matplotlib: one slide's map, and the comparison of methods."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar
from PIL.ImageColor import getrgb

from morphoslide.core.atomic import write_atomically
from morphoslide.core.classes import UNFAMILIAR, assign_class_colours
from morphoslide.report import maps
from morphoslide.report.formatting import format_percent
from morphoslide.report.rendering import round_length
from morphoslide.slides.tissue_map import TissueMap
from morphoslide.tissue.class_map import ClassMap

_SPLITS = {"random": "Random split (optimistic)", "patient": "Held-out patients"}


def plot_slide(
    tissue_map: TissueMap, class_map: ClassMap | None, indices: dict[str, float], note: str
) -> Figure:
    """Plot the tissue beside its classes, or its artefacts if `class_map` is None, in level-0 pixels."""
    area = tissue_map.area
    layer = maps.build_artefact_layer(tissue_map)
    names = [name for name, _ in layer.legend]
    if class_map:
        colours = dict(zip(class_map.classes, assign_class_colours(class_map.classes), strict=True))
        layer = maps.build_class_layer("", "", class_map, tissue_map, colours)
        fractions = {name: indices[f"fraction_{name}"] for name in (*colours, UNFAMILIAR)}
        names = [
            name if math.isnan(fraction) else f"{name}, {format_percent(fraction)}"
            for name, fraction in fractions.items()
        ]
    figure = Figure(figsize=(11, np.clip(4.5 * area.height / area.width, 2, 9) + 0.5), layout="constrained")
    extent = area.x, area.x + area.width, area.y + area.height, area.y
    tissue_panel, map_panel = figure.subplots(1, 2, sharex=True, sharey=True)
    for panel in (tissue_panel, map_panel):
        panel.imshow(tissue_map.overview, extent=extent)
        panel.set_axis_off()
    palette = np.array([(0, 0, 0, 0), *((*getrgb(colour), 153) for colour in layer.colours)], np.uint8)
    height, width = np.multiply(layer.codes.shape, layer.step)
    layer_extent = area.x, area.x + width, area.y + height, area.y
    map_panel.imshow(palette[layer.codes], extent=layer_extent, interpolation="nearest")
    map_panel.set(xlim=extent[:2], ylim=extent[2:])
    bar_um = round_length(area.width * area.mpp / 4)
    bar_label = f"{bar_um / 1000:g} mm" if bar_um >= 1000 else f"{bar_um:g} µm"
    tissue_panel.add_artist(
        AnchoredSizeBar(tissue_panel.transData, bar_um / area.mpp, bar_label, "lower left")
    )
    handles = [Patch(color=colour) for colour in layer.colours]
    legend = figure.legend(handles, names, loc="outside right center", frameon=False)
    for text in (*legend.get_texts(), figure.suptitle(note, fontsize="medium", wrap=True)):
        text.set_parse_math(False)
    return figure


def plot_methods(summary: pd.DataFrame, path: Path) -> None:
    """Plot accuracy against training size to `path`, with a panel per split and dictionary size."""
    splits = [split for split in _SPLITS if split in set(summary["split"])]
    sizes = sorted(set(summary["dictionary_size"]))
    methods = sorted(set(summary["method"]))
    colours = dict(zip(methods, assign_class_colours(methods), strict=True))
    figure = Figure(figsize=(3.8 * len(sizes) + 1.5, 2.8 * len(splits) + 0.4), layout="constrained")
    panels = figure.subplots(len(splits), len(sizes), sharex=True, sharey=True, squeeze=False)
    lines = {}
    for (split, size, method), rows in summary.groupby(["split", "dictionary_size", "method"]):
        panel = panels[splits.index(split), sizes.index(size)]
        points = rows["training_size"], rows["balanced_accuracy"], rows["balanced_accuracy_sd"].fillna(0)
        lines[method] = panel.errorbar(*points, color=colours[method], marker="o", markersize=4, capsize=2)
        panel.set(title=f"{_SPLITS[split]}, {size} atoms", xticks=rows["training_size"])
    figure.supxlabel("Training fields per class")
    figure.supylabel("Balanced accuracy (mean, SD)")
    figure.legend(lines.values(), lines, loc="outside right center", frameon=False)
    with write_atomically(path) as temporary:
        figure.savefig(temporary, metadata={"Date": None})
