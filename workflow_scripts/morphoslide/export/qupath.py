"""Export GeoJSON for QuPath. Coordinates are level-0 pixels relative to `origin`, QuPath's (0, 0)."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from morphoslide.annotations.provenance import NUCLEUS_ID, UNFAMILIAR_CLASS, build_region_metadata
from morphoslide.core.atomic import write_atomically
from morphoslide.core.classes import (
    UNFAMILIAR,
    UNFAMILIAR_COLOUR,
    assign_cell_type_colours,
    assign_class_colours,
)
from morphoslide.export.regions import merge_squares
from morphoslide.extraction.nuclei_cache import read_outlines
from morphoslide.nuclei.columns import UNITS
from morphoslide.tissue.class_map import ClassMap

_NUCLEUS_BATCH_SIZE = 20_000


def write_regions(path: Path, class_map: ClassMap | None, origin: tuple[int, int]) -> None:
    """Write each class's squares as annotations, and the unfamiliar ones under a class that QuPath ignores.

    A dense map has one annotation per class. Other maps have one per connected component: splitting an
    annotation discards its metadata, without which their outlines cannot be distinguished from a user's.
    """
    if class_map is None:
        _write_feature_collection(path, [])
        return
    classes = class_map.classes
    colours = assign_class_colours(classes)
    codes = np.where(class_map.unfamiliar & (class_map.labels >= 0), len(classes), class_map.labels)
    features = []
    for code, region in merge_squares(codes, class_map.x_edges, class_map.y_edges, smooth=class_map.is_dense):
        if code < len(classes):
            properties = _build_class_properties(classes[code], colours[code])
        else:
            properties = _build_class_properties(UNFAMILIAR_CLASS, UNFAMILIAR_COLOUR) | {"name": UNFAMILIAR}
        metadata = build_region_metadata([*classes, UNFAMILIAR][code], classes)
        properties_json = json.dumps({"objectType": "annotation", **properties, "metadata": metadata})
        parts = np.array([region]) if class_map.is_dense else shapely.get_parts(region)
        for geometry_json in _format_geometries(parts, origin):
            features.append(_format_feature(geometry_json, properties_json))
    _write_feature_collection(path, features)


def write_suggestions(path: Path, suggestions: pd.DataFrame, origin: tuple[int, int]) -> None:
    """Write a box for each row of `suggestions`, which has a label and level-0 x, y, width and height.

    The boxes' class ends in *, so they label nothing if they are exported again with the user's annotations.
    """
    left = suggestions["x"]
    top = suggestions["y"]
    boxes = shapely.box(left, top, left + suggestions["width"], top + suggestions["height"])
    geometries = _format_geometries(np.asarray(boxes), origin)
    common = {"objectType": "annotation", **_build_class_properties("Suggested*", "#000000")}
    properties = (json.dumps(common | {"name": f"Draw here: {label}?"}) for label in suggestions["label"])
    _write_feature_collection(path, map(_format_feature, geometries, properties, strict=True))


def write_nuclei(
    path: Path,
    table: pd.DataFrame | None,
    cache: Path,
    region: shapely.Geometry | None,
    origin: tuple[int, int],
) -> None:
    """Write a detection for each nucleus of `table` whose centroid is in `region`, or for all if it is None.

    `table` comes from `build_nuclei_table`, and the outlines are read from `cache` in batches. A detection's
    class is its cell type, and its name is its tissue class. Its measurements are its features, the
    probabilities of the types, and its id as `nucleus_id`.
    """
    _write_feature_collection(path, () if table is None else _format_detections(table, cache, region, origin))


def _format_detections(
    table: pd.DataFrame, cache: Path, region: shapely.Geometry | None, origin: tuple[int, int]
) -> Iterator[str]:
    for start in range(0, len(table), _NUCLEUS_BATCH_SIZE):
        rows = slice(start, start + _NUCLEUS_BATCH_SIZE)
        batch = table.iloc[rows]
        if region is None:
            in_region = np.full(len(batch), True)
        else:
            in_region = shapely.intersects_xy(region, batch["x"], batch["y"])
        if in_region.any():
            geometries = _format_geometries(read_outlines(cache, rows).to_numpy()[in_region], origin)
            properties = _format_detection_properties(batch[in_region])
            yield from map(_format_feature, geometries, properties, strict=True)


def _format_detection_properties(nuclei: pd.DataFrame) -> Iterator[str]:
    """Yield the JSON properties of each of `nuclei`, assembled from preformatted members for speed."""
    cell_types = list(nuclei["cell_type"].cat.categories)
    class_members = [
        json.dumps(_build_class_properties(name, colour))[1:-1]
        for name, colour in zip(cell_types, assign_cell_type_colours(cell_types), strict=True)
    ]
    if "tissue_class" in nuclei:
        name_members = [f'"name":{json.dumps(name)},' for name in nuclei["tissue_class"].cat.categories]
        tissue_codes = nuclei["tissue_class"].cat.codes
    else:
        name_members = []
        tissue_codes = [-1] * len(nuclei)
    name_members.append("")  # for code -1: no tissue class

    measurement_names = {name: name if unit == "1" else f"{name} ({unit})" for name, unit in UNITS.items()}
    measurement_names |= {f"p_{name}": f"p_{name}" for name in cell_types}
    measurements = nuclei[list(measurement_names)].rename(columns=measurement_names)
    records = measurements.reset_index(names=NUCLEUS_ID).to_json(
        orient="records", lines=True, double_precision=6
    )
    for type_code, tissue_code, record in zip(
        nuclei["cell_type"].cat.codes, tissue_codes, records.strip().splitlines(), strict=True
    ):
        members = name_members[tissue_code] + class_members[type_code]
        yield f'{{"objectType":"detection",{members},"measurements":{record}}}'


def _build_class_properties(name: str, colour: str) -> dict[str, object]:
    """Return the properties of an object of the class `name`, with the hex `colour`."""
    rgb = list(bytes.fromhex(colour[1:]))
    # The object has the colour too, because QuPath ignores the colour of a class that it already has.
    return {"classification": {"name": name, "color": rgb}, "color": rgb}


def _format_geometries(geometries: np.ndarray, origin: tuple[int, int]) -> np.ndarray:
    """Return level-0 `geometries` as GeoJSON text, relative to `origin` and rounded to 0.01 pixels."""
    shifted = shapely.transform(geometries, lambda points: (points - origin).round(2))
    return shapely.to_geojson(shifted)


def _format_feature(geometry_json: str, properties_json: str) -> str:
    return f'{{"type":"Feature","geometry":{geometry_json},"properties":{properties_json}}}'


def _write_feature_collection(path: Path, features: Iterable[str]) -> None:
    with write_atomically(path) as temporary, temporary.open("w", encoding="utf-8") as file:
        file.write('{"type":"FeatureCollection","features":[')
        file.writelines(f"{',' if index else ''}\n{feature}" for index, feature in enumerate(features))
        file.write("\n]}\n")
