"""The analysis of one slide, from pixels to indices, in the steps that the rules and the API both call.

The pixel passes stream to a cache file, and the later steps read it in batches, so memory stays bounded.
A job runs one step, so each step imports the heavy libraries that it needs.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from morphoslide.cells.classifier import CellTypePredictions, predict_cell_types
from morphoslide.core import hdf5
from morphoslide.core.classes import UNFAMILIAR, IndexSettings
from morphoslide.core.errors import SlideError, require_mostly_readable
from morphoslide.core.grid import Grid, View
from morphoslide.core.networks import Weights
from morphoslide.core.parallel import map_in_order
from morphoslide.extraction.caches import find_classifiable_rows, open_cache
from morphoslide.extraction.extractors import Cache, Chunk
from morphoslide.extraction.focus import apply_blur_mask
from morphoslide.extraction.nuclei_cache import has_embeddings, read_feature, read_nuclei, read_points
from morphoslide.indices.definitions import LYMPHOCYTE, IndexScope, compute_indices
from morphoslide.indices.spatial import (
    MAX_SQUARE_UM,
    assign_zones,
    compute_hot_spot_density,
    measure_border_length,
    measure_nests,
)
from morphoslide.indices.summary import SlideSummary
from morphoslide.indices.totals import UNCLASSIFIED, CountedNuclei, Totals
from morphoslide.model.bundle import Model, encode_batch
from morphoslide.model.metadata import ModelMetadata
from morphoslide.model.methods import GRIDS
from morphoslide.nuclei.protocol import ImportedSegmenter
from morphoslide.nuclei.segmenters import SegmentationSettings
from morphoslide.papers.encoders import Encoder
from morphoslide.quality.assessment import check_cached_slide, measure_quality
from morphoslide.quality.rule import IndexBasis, QualityResult
from morphoslide.slides.tissue_map import ARTEFACTS, Material, TissueMap
from morphoslide.tissue.class_map import ClassMap
from morphoslide.tissue.classifier import Prediction

if TYPE_CHECKING:
    from morphoslide.slides.reader import Slide


def find_tissue(
    slide: Slide,
    mask: Path | None = None,
    *,
    network: Weights | None = None,
    imported: Path | None = None,
    qupath_crops: bool | None = None,
    threads: int = 1,
) -> TissueMap:
    """Return the tissue map of `slide`, within `mask` if given. Raise SlideError if no tissue is usable.

    If the `imported` nuclei file states the area that was searched, only tissue in that area is usable.
    """
    from morphoslide.annotations.reader import read_mask
    from morphoslide.quality.pixel_size import check_pixel_size
    from morphoslide.slides.detection import detect_tissue

    mask_regions = read_mask(mask, slide.area, qupath_crops=qupath_crops) if mask else None
    tissue_map = detect_tissue(slide, network=network, mask=mask_regions, threads=threads)
    # What cannot be decoded may all be tissue.
    unreadable_mm2 = tissue_map.compute_area_mm2(Material.UNREADABLE)
    require_mostly_readable(unreadable_mm2, unreadable_mm2 + tissue_map.compute_area_mm2(Material.TISSUE))
    if not tissue_map.tissue.any():
        if mask:
            raise SlideError(f"The mask {mask} covers no scanned tissue.")
        artefact_names = [kind.name.lower() for kind in ARTEFACTS if tissue_map.compute_area_mm2(kind)]
        cause = f"only {', '.join(artefact_names)} areas" if artefact_names else "the slide is blank"
        raise SlideError(f"No usable tissue was found: {cause}.")
    if imported:
        from morphoslide.nuclei.imported.reader import restrict_to_searched_area

        tissue_map = restrict_to_searched_area(tissue_map, imported, slide, qupath_crops=qupath_crops)
    return replace(tissue_map, pixel_size_problem=check_pixel_size(slide, tissue_map))


def extract_features(
    cache: Path,
    slide: Slide,
    tissue_map: TissueMap,
    segmentation: SegmentationSettings,
    block_px: int,
    *,
    imported: Path | None = None,
    qupath_crops: bool | None = None,
    threads: int = 1,
) -> None:
    """Run the pixel pass over `slide`, and write its `cache`.

    It holds nuclei, blocks and fine patches; or paper B's patches if `segmentation` has no segmenter.
    """
    if not segmentation.segmenter:
        from morphoslide.papers.patch_extraction import describe_slide

        describe_slide(cache, slide, tissue_map, threads, network=segmentation.network)
        return
    from morphoslide.extraction.block_processor import segment_slide

    grid = Grid(View.from_area(slide.area, segmentation.mpp), block_px, block_px)
    segmenter = import_nuclei(imported, slide, tissue_map, grid, qupath_crops) if imported else None
    segment_slide(cache, slide, tissue_map, segmentation, grid, imported=segmenter, threads=threads)


def import_nuclei(
    path: Path, slide: Slide, tissue_map: TissueMap, grid: Grid, qupath_crops: bool | None
) -> ImportedSegmenter:
    """Read the nuclei file at `path` onto the view of `grid`.

    Raise SlideError if it does not match `slide`.
    """
    from morphoslide.nuclei.imported.coverage import check_coverage
    from morphoslide.nuclei.imported.reader import check_placement, read_imported_nuclei

    segmenter = read_imported_nuclei(path, slide, grid.view, qupath_crops=qupath_crops)
    blocks = tissue_map.tabulate_squares(grid)
    check_placement(
        segmenter, slide, grid.view, list(map(grid.get_box, blocks["row"], blocks["column"], strict=True))
    )
    check_coverage(segmenter.rasterise_box, slide, tissue_map, grid.view)
    return segmenter


def encode_squares(cache: Path, encoder: Encoder | None, threads: int = 1) -> Iterator[np.ndarray]:
    """Yield the vectors of the classifiable squares of `cache`, in batches."""
    with open_cache(cache) as reader:
        batches = reader.read_batches(find_classifiable_rows(reader))
        yield from map_in_order(partial(encode_batch, encoder), batches, threads)


def classify_tissue(
    cache: Path,
    model: Model,
    tissue_map: TissueMap,
    block_px: int,
    *,
    vectors: Iterable[np.ndarray] | None = None,
    threads: int = 1,
) -> ClassMap:
    """Apply `model` to the classifiable squares of `cache`.

    `vectors`, the result of `encode_squares` in batches of any size, avoids encoding them again.
    """
    extractor = model.method.grid.extractor
    with open_cache(cache, extractor) as reader:
        rows = find_classifiable_rows(reader)
        squares = reader.squares[["row", "column", "tissue_mm2"]].iloc[rows]
        if vectors is None:
            parts = list(map_in_order(partial(_classify_chunk, model), reader.read_chunks(rows), threads))
        else:
            parts = []
            remaining_mm2 = squares["tissue_mm2"].to_numpy()
            for batch in vectors:
                tissue_mm2, remaining_mm2 = np.split(remaining_mm2, [len(batch)])
                parts.append(model.classifier.predict(batch, tissue_mm2))
    mpp, side_px = extractor.get_grid_spacing(model.metadata.segmentation.mpp, block_px)
    grid = Grid(View.from_area(tissue_map.area, mpp), side_px, side_px)
    return ClassMap.from_prediction(
        grid,
        model.classes,
        squares,
        Prediction.from_parts(parts),
        block_px=block_px if extractor.is_dense else 0,
        extractor_key=extractor.key,
    )


def _classify_chunk(model: Model, chunk: Chunk) -> Prediction:
    """Return the predictions for `chunk`, in increasing order of its rows."""
    rows = []
    parts = []
    for batch_rows, batch in chunk:
        rows.append(batch_rows)
        parts.append(model.predict([batch]))
    return Prediction.from_parts(parts).select_rows(np.argsort(np.concatenate(rows)))


def classify_nuclei(
    cache: Path, metadata: ModelMetadata | None, index_settings: IndexSettings
) -> CellTypePredictions | None:
    """Predict cell types, with a model's `metadata` if given. Return None if `cache` has no nuclei."""
    with hdf5.open_file(cache) as file:
        if not has_embeddings(file):
            return None
        if not metadata:
            return predict_cell_types(file, renaming=index_settings.cell_types)
        return predict_cell_types(
            file, metadata.cell_types, index_settings.cell_types, metadata.base_type_weights
        )


def summarise_slide(
    cache: Path,
    tissue_map: TissueMap,
    class_map: ClassMap | None,
    cell_types: CellTypePredictions | None,
    index_settings: IndexSettings,
    *,
    trusted: bool = False,
) -> SlideSummary:
    """Aggregate a slide's classes and nuclei, and check its quality. `trusted` skips that check."""
    classes = class_map.classes if class_map else []
    type_names = cell_types.names if cell_types else []
    scope = IndexScope(classes, type_names, index_settings.roles.resolve_names(classes))
    spatial_tables = {}
    with _open_map_cache(cache, class_map) as reader:
        squares = reader.squares[["row", "column", "tissue_mm2"]].assign(label=UNCLASSIFIED, zone=0)
        nuclei = None
        if cell_types:
            sizes = read_feature(reader.file, "size")
            nuclei = CountedNuclei(sizes, reader.locate_nuclei(), cell_types.type_indices, type_names)
            is_lymphocyte = np.equal(type_names, LYMPHOCYTE)[nuclei.types]
            spatial_tables["hot_spots"] = _measure_hot_spot(reader, tissue_map, is_lymphocyte)
        if class_map:
            squares["label"] = class_map.get_class_names(squares)
            if scope.roles.tumour and class_map.square_um <= MAX_SQUARE_UM:
                zones, spatial_tables["borders"], spatial_tables["nests"] = _measure_tumour_shape(
                    class_map, scope.roles.tumour, index_settings.margin_um
                )
                squares["zone"] = zones[squares["row"], squares["column"]]
        totals = replace(Totals.from_squares(squares, nuclei), **spatial_tables)
        quality = QualityResult()
        if not trusted:
            fraction_unfamiliar = compute_indices(totals, IndexScope(classes)).get(
                f"fraction_{UNFAMILIAR}", 0
            )
            quality = check_cached_slide(
                tissue_map, reader.file, fraction_unfamiliar=fraction_unfamiliar, has_nuclei=bool(cell_types)
            )
        quality_columns = measure_quality(tissue_map, reader.file)
    if IndexBasis.NUCLEI in quality.withheld:
        totals = totals.drop_nuclei()
    return SlideSummary(totals, scope, bool(cell_types and cell_types.are_imported), quality, quality_columns)


def _open_map_cache(cache: Path, class_map: ClassMap | None) -> AbstractContextManager[Cache]:
    """Open `cache` by the squares of `class_map`, or without a map by the squares that the file lists."""
    key = class_map.extractor_key if class_map else ""
    return open_cache(cache, GRIDS[key].extractor if key else None)


def _measure_hot_spot(reader: Cache, tissue_map: TissueMap, is_lymphocyte: np.ndarray) -> pd.DataFrame:
    """Return the table of the highest lymphocyte density in the tissue that is in focus."""
    view = tissue_map.view
    tissue = apply_blur_mask(tissue_map, reader.file).tissue
    centroids = view.from_level0(read_points(reader.file, slice(None)))
    return pd.DataFrame({"density": [compute_hot_spot_density(centroids[is_lymphocyte], tissue, view.mpp)]})


def _measure_tumour_shape(
    class_map: ClassMap, label: str, margin_um: float
) -> tuple[np.ndarray, pd.DataFrame, pd.DataFrame]:
    """Return each square's zone, and the tables of borders and nests, for the tumour class `label`."""
    section = class_map.labels >= 0
    classified = section & ~class_map.unfamiliar
    side_um = class_map.square_um
    tumour = classified & (class_map.labels == class_map.classes.index(label))
    border_length = measure_border_length(
        tumour, classified * class_map.tissue_mm2 / class_map.grid.square_mm2
    )
    return (
        assign_zones(tumour, classified, section, margin_um / side_um),
        pd.DataFrame({"mm": [border_length * side_um / 1000]}),
        measure_nests(tumour, class_map.tissue_mm2),
    )


def build_nuclei_table(
    cache: Path, class_map: ClassMap | None, cell_types: CellTypePredictions
) -> pd.DataFrame:
    """Return `read_nuclei` with cell_type, each type's probability p_TYPE and, given a map, tissue_class."""
    table = read_nuclei(cache)
    table["cell_type"] = pd.Categorical.from_codes(cell_types.type_indices, pd.Index(cell_types.names))
    table[[f"p_{name}" for name in cell_types.names]] = cell_types.probabilities
    if not class_map:
        return table
    classes = pd.Index([*class_map.classes, UNFAMILIAR])
    if class_map.is_dense:
        with _open_map_cache(cache, class_map) as reader:
            codes = classes.get_indexer(class_map.get_class_names(reader.squares))[reader.locate_nuclei()]
    else:
        grid = class_map.grid
        indices = grid.view.from_level0(table[["x", "y"]].to_numpy()) // grid.step_x
        indices = np.minimum(indices, np.subtract(grid.shape[::-1], 1)).astype(int)
        squares = pd.DataFrame(indices, columns=["column", "row"])
        codes = classes.get_indexer(class_map.get_class_names(squares))
    table["tissue_class"] = pd.Categorical.from_codes(codes, classes)
    return table
