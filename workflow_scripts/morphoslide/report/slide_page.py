"""One slide's page of the report, with its maps and crops."""

import base64
import io
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd

from morphoslide.annotations.labels import SlideLabels, assign_dominant_class, select_filled_squares
from morphoslide.core.classes import (
    UNFAMILIAR,
    UNFAMILIAR_COLOUR,
    assign_cell_type_colours,
    assign_class_colours,
    normalise_class_name,
)
from morphoslide.core.errors import UnreadableRegionError
from morphoslide.core.grid import Box, Grid
from morphoslide.extraction.extractors import Cache
from morphoslide.extraction.nuclei_cache import OutlineIndex, read_view
from morphoslide.indices.definitions import select_index_columns
from morphoslide.indices.summary import SlideSummary
from morphoslide.quality.rule import IndexBasis
from morphoslide.report import maps
from morphoslide.report.findings import FLAGS, list_quality_flags
from morphoslide.report.pictures import (
    CROP_UM,
    OutlinePainter,
    centre_window,
    downscale_image,
    save_indexed_png,
    save_jpeg,
    save_picture,
)
from morphoslide.report.rendering import append_caption, render_template, round_length
from morphoslide.slides.reader import Slide
from morphoslide.slides.tissue_map import TissueMap
from morphoslide.tissue.class_map import ClassMap
from morphoslide.tissue.suggestions import find_slide_suggestions

CROPS_PER_GROUP = 4
_THUMBNAIL_PX = 112
_FIGURE_PX = 1200
# A block or patch is sampled for a crop only if it has this fraction of the largest tissue area in its group.
_MIN_TISSUE_FRACTION = 0.6


@dataclass(frozen=True)
class SlidePageData:
    """The inputs of one slide's page."""

    slide_id: str
    stem: str
    slide: Slide
    tissue_map: TissueMap
    cache: Cache
    block_px: int
    summary: SlideSummary
    types: np.ndarray  # from `read_type_indices`
    class_map: ClassMap | None
    held_out: ClassMap | None
    labels: SlideLabels | None
    unit: str  # what is classified


def render_excluded_page(slide_id: str, stem: str, reason: str) -> str:
    return render_template("excluded.html", slide_id=slide_id, stem=stem, reason=reason)


def render_slide_page(directory: Path, data: SlidePageData) -> str:
    """Return the page's HTML. Write its pictures, and crops.json for the model page, to `directory`."""
    tissue_map = data.tissue_map
    summary = data.summary
    class_map = data.class_map
    classes = list(summary.scope.classes)
    type_names = summary.scope.cell_types
    colours = dict(zip(classes, assign_class_colours(classes), strict=True))
    cell_types = dict(zip(type_names, assign_cell_type_colours(type_names), strict=True))
    annotation_codes = None
    if class_map and data.labels:
        annotation_codes = maps.encode_annotation_labels(
            class_map.grid, _label_annotated_squares(data.labels.areas, class_map), colours
        )
    squares = data.cache.squares
    has_nuclei = bool(cell_types) and IndexBasis.NUCLEI not in summary.quality_result.withheld
    blocks = squares[squares["classifiable"] & has_nuclei]

    layers = list(_build_layers(data, colours, annotation_codes, blocks))
    for layer in layers:
        save_indexed_png(directory / f"{layer.name}.png", layer.codes, layer.colours)
    save_jpeg(directory / "overview.jpg", tissue_map.overview)
    save_jpeg(directory / "thumbnail.jpg", downscale_image(tissue_map.overview, _THUMBNAIL_PX))
    samples = sample_class_squares(class_map) if class_map else sample_density_blocks(blocks)
    nuclei = (
        OutlinePainter(OutlineIndex(data.cache.file), data.types, [*cell_types.values()])
        if cell_types
        else None
    )
    crops = list(_save_crops(directory, data, nuclei, samples, annotation_codes))
    (directory / "crops.json").write_text(json.dumps(crops))
    if class_map and summary.quality["is_he"] and IndexBasis.SCALE not in summary.quality_result.withheld:
        suggestions = find_slide_suggestions(
            class_map, by_uncertainty=True, annotated_squares=data.labels.areas if data.labels else None
        )
        save_suggestions(directory, suggestions, tissue_map)

    metrics = summary.quality | summary.indices | {"reason": summary.quality_result.reason}
    (directory / "map.svg").write_text(_render_map_figure(directory, data, layers[0], metrics), "utf-8")
    primary_indices = select_index_columns(list(metrics), summary.scope.roles)
    return render_template(
        "slide.html",
        slide_id=data.slide_id,
        stem=data.stem,
        metrics=metrics,
        overall_indices=[name for name in primary_indices if not name.startswith("fraction_")],
        cell_types=cell_types,
        flags={flag: FLAGS[flag] for flag in list_quality_flags(metrics)},
        colours=colours,
        layers=layers,
        crops=crops,
        viewer=_build_viewer_data(data, colours, layers, annotation_codes, crops),
        unit=data.unit,
    )


def _build_layers(
    data: SlidePageData, colours: dict[str, str], annotation_codes: np.ndarray | None, blocks: pd.DataFrame
) -> Iterator[maps.Layer]:
    tissue_map = data.tissue_map
    if data.class_map:
        yield maps.build_class_layer("classes", "Classes", data.class_map, tissue_map, colours)
        if data.held_out:
            yield maps.build_class_layer("held_out", "Classes, held out", data.held_out, tissue_map, colours)
        if annotation_codes is not None:
            yield maps.build_annotation_layer(data.class_map.grid, annotation_codes, tissue_map, colours)
    if len(blocks):
        grid = Grid(read_view(data.cache.file), data.block_px, data.block_px)
        yield maps.build_density_layer(grid, blocks, tissue_map)
    yield maps.build_artefact_layer(tissue_map)


def _build_viewer_data(
    data: SlidePageData,
    colours: dict[str, str],
    layers: list[maps.Layer],
    annotation_codes: np.ndarray | None,
    crops: list[dict[str, Any]],
) -> dict[str, Any]:
    """Return the data that templates/viewer.js and readout.js read."""
    class_map = data.class_map
    annotation_outlines = []
    if data.labels:
        colours_by_key = {normalise_class_name(label): colour for label, colour in colours.items()}
        for label, vertices in data.labels.outlines.groupby("label"):
            rings = np.split(vertices[["x", "y"]].to_numpy(), np.flatnonzero(np.diff(vertices["ring"])) + 1)
            colour = colours_by_key.get(normalise_class_name(str(label)), UNFAMILIAR_COLOUR)
            annotation_outlines.append({"colour": colour, "rings": [ring.tolist() for ring in rings]})
    return {
        "area": asdict(data.tissue_map.area),
        "steps": {layer.name: layer.step for layer in layers},
        "crops": [crop["picture"] for crop in crops],
        "annotations": annotation_outlines,
        "colours": list(colours.items()),
        "squares": class_map
        and {
            "xs": class_map.x_edges.tolist(),
            "ys": class_map.y_edges.tolist(),
            "final": maps.pack_probabilities(class_map),
            "heldOut": data.held_out and maps.pack_probabilities(data.held_out),
            "annotated": None if annotation_codes is None else maps.pack_codes(annotation_codes),
        },
    }


def _render_map_figure(
    directory: Path, data: SlidePageData, layer: maps.Layer, metrics: dict[str, Any]
) -> str:
    """Render the tissue beside its map, as one self-contained SVG for publication."""
    area = data.tissue_map.area
    picture = io.BytesIO()
    save_jpeg(picture, downscale_image(data.tissue_map.overview, _FIGURE_PX))
    svg = render_template(
        "map.svg",
        area=area,
        layer=layer,
        metrics=metrics,
        overview=base64.b64encode(picture.getvalue()).decode(),
        codes=base64.b64encode((directory / f"{layer.name}.png").read_bytes()).decode(),
        scale_um=round_length(area.width * area.mpp / 4),
    )
    description = layer.title
    if layer.name == "classes":
        description = (
            f"The most probable class of each {data.unit}, and its fraction of the classified tissue"
        )
    return append_caption(
        svg,
        f"Slide {data.slide_id}. Left: the tissue. "
        f"Right: {description[0].lower()}{description[1:]}. {metrics['reason']}",
    )


def save_suggestions(
    directory: Path, suggestions: list[dict[str, Any]], tissue_map: TissueMap, **extra_fields: object
) -> None:
    """Write the slide's suggested regions for annotation to places.json in `directory`."""
    corner = tissue_map.area.x, tissue_map.area.y
    (directory / "places.json").write_text(
        json.dumps({"places": suggestions, "corner": corner, **extra_fields})
    )


def _label_annotated_squares(areas: pd.DataFrame, class_map: ClassMap) -> pd.DataFrame:
    """Return the squares that the annotated `areas` assign to one class, in the model's spelling."""
    spelling = {normalise_class_name(label): label for label in class_map.classes}
    areas = areas.assign(
        label=areas["label"].map(
            {label: spelling.get(normalise_class_name(label)) for label in areas["label"].unique()}
        )
    )
    positions = np.nonzero(class_map.tissue_mm2)
    squares = class_map.grid.tabulate_coordinates(*positions).assign(
        tissue_mm2=class_map.tissue_mm2[positions], classifiable=True
    )
    label_squares = assign_dominant_class if class_map.is_dense else select_filled_squares
    return label_squares(areas, squares)


def _save_crops(
    directory: Path,
    data: SlidePageData,
    nuclei: OutlinePainter | None,
    samples: pd.DataFrame,
    annotation_codes: np.ndarray | None,
) -> Iterator[dict[str, Any]]:
    for number, sample in enumerate(samples.to_dict("records")):
        square = Box(sample["x"], sample["y"], sample["width"], sample["height"])
        window = choose_crop_window(square, data.tissue_map)
        try:
            picture = save_picture(directory / f"crop{number}.jpg", data.slide, window, square, nuclei)
        except UnreadableRegionError:
            continue  # the window extends beyond its square into damage, which is already flagged
        is_annotated = annotation_codes is not None and bool(
            annotation_codes[sample["row"], sample["column"]]
        )
        yield sample | {"picture": asdict(picture), "drawn": is_annotated}


def sample_class_squares(class_map: ClassMap) -> pd.DataFrame:
    """Sample the squares of each `group` (a class or UNFAMILIAR), by descending probability."""
    positions = np.nonzero(class_map.tissue_mm2)
    row, column = positions
    names = np.array([*class_map.classes, UNFAMILIAR], object)
    labels = class_map.labels[positions]
    squares = pd.DataFrame(
        {
            "tissue_mm2": class_map.tissue_mm2[positions],
            "probability": class_map.probabilities[row, column, labels],
        }
    )
    groups = pd.Series(np.where(class_map.unfamiliar[positions], len(names) - 1, labels))
    samples = pd.concat(
        _sample_by_rank(group_squares, "probability") for _, group_squares in squares.groupby(groups)
    )
    selected = samples.index.to_numpy()
    return class_map.grid.tabulate_coordinates(row[selected], column[selected]).assign(
        label=names[labels[selected]],
        group=names[groups[selected]],
        probability=samples["probability"].to_numpy(float),
    )


def sample_density_blocks(blocks: pd.DataFrame) -> pd.DataFrame:
    """Sample `blocks` by descending nuclear density, for a study without a model."""
    return _sample_by_rank(
        blocks.assign(group="", density=blocks["n_nuclei"] / blocks["tissue_mm2"]), "density"
    )


def choose_crop_window(square: Box, tissue_map: TissueMap) -> Box:
    """Return a level-0 window of `CROP_UM` microns, centred on `square`.

    If `square` is larger than the window, centre it on the square's tissue that is furthest from an edge.
    """
    side = CROP_UM / tissue_map.area.mpp
    centre = np.array([square.x + square.width / 2, square.y + square.height / 2])
    view = tissue_map.view
    (left, top), (right, bottom) = view.from_level0(
        np.array([(square.x, square.y), (square.right, square.bottom)])
    ).astype(int)
    tissue = tissue_map.tissue[top:bottom, left:right]
    if max(square.width, square.height) > side and tissue.any():
        depth = cv2.distanceTransform(np.pad(tissue, 1).astype(np.uint8), cv2.DIST_L2, 3)
        row, column = np.unravel_index(depth.argmax(), depth.shape)
        centre = view.to_level0(np.array([left + column - 0.5, top + row - 0.5]))
    return centre_window(tissue_map.area, centre[0], centre[1], side, side)


def _sample_by_rank(squares: pd.DataFrame, sort_column: str) -> pd.DataFrame:
    """Sample `squares` at evenly spaced ranks of `sort_column`, so that the page shows its whole range."""
    filled = squares[squares["tissue_mm2"] >= _MIN_TISSUE_FRACTION * squares["tissue_mm2"].max()]
    ranks = np.linspace(0, len(filled) - 1, min(CROPS_PER_GROUP, len(filled))).round().astype(int)
    return filled.sort_values(sort_column, ascending=False, kind="stable").iloc[ranks]
