"""The pass over full-resolution pixels, which caches each block's nuclei, patches and appearance."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from morphoslide.core import hdf5
from morphoslide.core.errors import UnreadableRegionError
from morphoslide.core.grid import Box, Grid, View, compute_fine_patch_px, upsample_map
from morphoslide.core.parallel import map_in_order, split_batches, track_progress
from morphoslide.extraction.appearance import describe_appearance
from morphoslide.extraction.caches import write_provenance, write_stain_limit, write_unreadable_area
from morphoslide.extraction.fine_cache import DescribedPatches, FineWriter, measure_near_glass
from morphoslide.extraction.focus import clear_fields, find_unsharp_fields, select_blurred_fields, write_blur
from morphoslide.extraction.neighbourhoods import sum_nuclei
from morphoslide.extraction.nuclei_cache import KIND, NucleiWriter, write_view
from morphoslide.extraction.patch_statistics import describe_patches
from morphoslide.extraction.tissue_network import TissueNetwork, compute_halo_px
from morphoslide.nuclei.morphometry import MeasuredNuclei, measure_nuclei, select_owned_objects
from morphoslide.nuclei.protocol import ImportedSegmenter, PreparedSegmenter, StainLimit
from morphoslide.nuclei.segmenters import SegmentationSettings
from morphoslide.nuclei.voronoi import MAX_RADIUS_UM, compute_voronoi_sizes
from morphoslide.slides.examples import (
    build_damaged_example_error,
    build_even_grid,
    detect_example_tissue,
    open_example,
)
from morphoslide.slides.reader import Slide, read_with_halo
from morphoslide.slides.sample import sample_tissue
from morphoslide.slides.source import Region
from morphoslide.slides.tissue_map import TissueMap

# Each HDF5 write has a fixed cost, so blocks are written several at a time.
_BLOCKS_PER_WRITE = 32
_FOCUS_PATCHES = 5  # along the side of a field whose focus is graded
_NUCLEI_PER_BAND = 400_000


@dataclass(frozen=True)
class BlockResult:
    index: int  # its row in the table of blocks
    nuclei: MeasuredNuclei
    embeddings: np.ndarray  # from `NetworkOutput.sample_embeddings`
    imported_types: np.ndarray | None  # type indices, if the nuclei were imported with types
    appearance: np.ndarray
    patches: DescribedPatches
    complete_patch_rows: int  # the number of patch rows entirely above its row of blocks
    unsharp_fields: np.ndarray  # from `find_unsharp_fields`
    sharp_fraction: float  # of its tissue


def segment_slide(
    path: Path,
    slide: Slide,
    tissue_map: TissueMap,
    segmentation: SegmentationSettings,
    grid: Grid,
    *,
    imported: ImportedSegmenter | None = None,
    threads: int = 1,
) -> None:
    """Write the cache of `slide` to `path`, in memory that does not grow with the number of nuclei."""
    squares = tissue_map.tabulate_squares(grid)
    processor = BlockProcessor(slide, tissue_map, grid, segmentation, imported)
    blocks = track_progress(
        map_in_order(processor, squares.itertuples(), threads), len(squares), path.stem, "block"
    )
    with hdf5.create_file(path, KIND) as file:
        writer = NucleiWriter(file)
        patch_writer = FineWriter(file)
        written = _write_blocks(writer, patch_writer, processor, squares, blocks, threads)
        write_unreadable_area(file, squares, written.readable)
        blur_mm2 = written.readable["tissue_mm2"].sum() - written.sharp["tissue_mm2"].sum()
        write_blur(file, processor.focus_grid, written.unsharp_fields, blur_mm2, written.sharp)
        write_stain_limit(file, processor.stain_limit)
        write_view(file, grid.view)
        write_provenance(file, segmentation.mpp, segmentation.segmenter, segmentation.weights.sha256)
        writer.write_tables(
            written.sharp, np.array(written.appearance), imported.type_names if imported else ()
        )
        patch_writer.write_image_table()


def segment_examples(
    path: Path,
    images: Sequence[tuple[Path, float | None]],
    segmentation: SegmentationSettings,
    block_px: int,
    threads: int = 1,
) -> None:
    """Write one cache to `path` for all `images`, each a file and its mpp. A block's `image` is an index."""

    def process_image(
        image: tuple[Path, float | None],
    ) -> tuple[BlockProcessor, pd.DataFrame, list[BlockResult | None]]:
        slide = open_example(*image)
        tissue_map = detect_example_tissue(image[0], slide)
        grid = build_even_grid(View.from_area(slide.area, segmentation.mpp), block_px)
        squares = tissue_map.tabulate_squares(grid)
        # An example image was labelled as it is, whether in focus or not.
        processor = BlockProcessor(slide, tissue_map, grid, segmentation, keep_blurred=True)
        if not all(blocks := list(map(processor, squares.itertuples()))):
            raise build_damaged_example_error(image[0])
        return processor, squares, blocks

    results = track_progress(map_in_order(process_image, images, threads), len(images), "examples", "image")
    tables = []
    appearance = []
    with hdf5.create_file(path, KIND) as file:
        writer = NucleiWriter(file)
        patch_writer = FineWriter(file)
        for index, (processor, squares, blocks) in enumerate(results):
            written = _write_blocks(writer, patch_writer, processor, squares, blocks, 1)
            tables.append(written.sharp.assign(image=index))
            appearance += written.appearance
        write_provenance(file, segmentation.mpp, segmentation.segmenter, segmentation.weights.sha256)
        writer.write_tables(pd.concat(tables), np.array(appearance))
        patch_writer.write_image_table()


def segment_window(
    slide: Slide, view: View, box: Box, segmenter: PreparedSegmenter | ImportedSegmenter
) -> tuple[Box, Region, np.ndarray]:
    """Segment `box` of `view` with its halo, and return that window, its pixels and its label image."""
    window = _compute_window(view, box, segmenter)
    region = read_with_halo(slide, view, box, window)
    return window, region, segmenter.label_window(region.rgb, window)


def _compute_window(
    view: View, box: Box, segmenter: PreparedSegmenter | ImportedSegmenter, min_halo_px: int = 0
) -> Box:
    return view.expand_box(
        box, max(min_halo_px, round(segmenter.halo_um / view.mpp)), multiple=segmenter.alignment
    )


class BlockProcessor:
    """Segments and describes the blocks of `grid`. Threads may share one."""

    def __init__(
        self,
        slide: Slide,
        tissue_map: TissueMap,
        grid: Grid,
        segmentation: SegmentationSettings,
        imported: ImportedSegmenter | None = None,
        *,
        keep_blurred: bool = False,
    ) -> None:
        patch_px = compute_fine_patch_px(segmentation.mpp)
        focus_px = _FOCUS_PATCHES * patch_px
        self.block_grid = grid
        self.patch_grid = Grid(grid.view, patch_px, patch_px)
        self.focus_grid = Grid(grid.view, focus_px, focus_px)
        self._slide = slide
        self._tissue_map = tissue_map
        self._tissue = tissue_map.tissue
        self._mpp = segmentation.mpp
        self._keep_blurred = keep_blurred
        self._segmenter = imported or segmentation.prepare_segmenter(
            lambda: sample_tissue(slide, tissue_map, grid.view)
        )
        self._network = TissueNetwork(segmentation.network)
        self.near_glass = measure_near_glass(tissue_map, self.patch_grid)

    @property
    def stain_limit(self) -> StainLimit:
        return (
            self._segmenter.stain_limit if isinstance(self._segmenter, PreparedSegmenter) else StainLimit.NONE
        )

    def __call__(self, square: Any) -> BlockResult | None:
        """Process `square`, a row of `Grid.tabulate_squares`. Return None if its pixels cannot be decoded."""
        view = self.block_grid.view
        patch_px = self.patch_grid.step_x
        focus_px = self.focus_grid.step_x
        segmenter = self._segmenter
        block = self.block_grid.get_box(square.row, square.column)
        box, tissue = self._crop_to_tissue(block)
        # Focus is graded on whole fields, which may extend beyond the block.
        focus_fields = view.expand_box(block, 0, multiple=focus_px)
        if focus_fields != block and tissue.any():
            focus_box, focus_tissue = self._crop_to_tissue(focus_fields)
        else:
            focus_box = box
            focus_tissue = tissue
        window = _compute_window(view, box, segmenter)
        read_window = _compute_window(view, focus_box, segmenter, compute_halo_px(patch_px))
        try:
            region = read_with_halo(self._slide, view, box, read_window)
        except UnreadableRegionError:
            return None
        if region.scanned is not None:
            tissue &= region.scanned[box.to_slices(read_window)]

        output = self._network.run_inference(region.rgb, read_window, focus_box, patch_px)
        unsharp_fields = find_unsharp_fields(output, focus_tissue, focus_px, view.area.mpp)
        blurred_fields = select_blurred_fields(unsharp_fields)
        sharp_fraction = 1.0
        if len(blurred_fields) and tissue.any() and not self._keep_blurred:
            tissue_px = np.count_nonzero(tissue)
            clear_fields(tissue, box, blurred_fields, focus_px)
            sharp_fraction = np.count_nonzero(tissue) / tissue_px
        output = output.crop_to_box(box)

        rgb = np.ascontiguousarray(region.rgb[window.to_slices(read_window)])
        labels = segmenter.label_window(rgb, window)
        objects = select_owned_objects(labels, window, box, tissue)
        nuclei = measure_nuclei(rgb, labels, objects, window, view.mpp)
        embeddings = output.sample_embeddings(nuclei.centroids)
        imported_types = None
        if isinstance(segmenter, ImportedSegmenter) and segmenter.types:
            imported_types = segmenter.types(window)[objects.ids - 1]

        box_slices = box.to_slices(window)
        glass = self._tissue_map.glass
        patches = describe_patches(output, tissue, labels[box_slices], glass)
        return BlockResult(
            index=square.Index,
            nuclei=nuclei,
            embeddings=embeddings,
            imported_types=imported_types,
            appearance=describe_appearance(rgb[box_slices], tissue, labels[box_slices], glass, self._mpp),
            patches=(patches, sum_nuclei(patches, patch_px, nuclei.centroids, nuclei.features, embeddings)),
            complete_patch_rows=block.y // patch_px,
            unsharp_fields=unsharp_fields,
            sharp_fraction=sharp_fraction,
        )

    def _crop_to_tissue(self, box: Box) -> tuple[Box, np.ndarray]:
        """Return the bounding box of the tissue in `box`, so that glass is not decoded, and its mask."""
        tissue = upsample_map(self._tissue, self._tissue_map.view, self.block_grid.view, box)
        rows = np.flatnonzero(tissue.any(axis=1))
        columns = np.flatnonzero(tissue.any(axis=0))
        left, top, right, bottom = (columns[0], rows[0], columns[-1], rows[-1]) if len(rows) else (0, 0, 0, 0)
        bounds = Box(int(box.x + left), int(box.y + top), int(right + 1 - left), int(bottom + 1 - top))
        return bounds, tissue[bounds.to_slices(box)]


class _WrittenBlocks(NamedTuple):
    readable: pd.DataFrame  # the blocks that could be decoded
    sharp: pd.DataFrame  # those that have tissue in focus, with its area and their nuclei
    appearance: list[np.ndarray]  # of each block in `sharp`
    unsharp_fields: list[np.ndarray]


def _write_blocks(
    writer: NucleiWriter,
    patch_writer: FineWriter,
    processor: BlockProcessor,
    squares: pd.DataFrame,
    blocks: Iterable[BlockResult | None],
    threads: int,
) -> _WrittenBlocks:
    """Write the results `blocks` of one image as they arrive. `squares` is its table of blocks."""
    view = processor.block_grid.view
    first_nucleus = writer.count
    appearance = []
    unsharp_fields = []
    counts_and_fractions: dict[int, tuple[int, float]] = {}
    patch_writer.start_image(processor.near_glass)
    for batch in split_batches(filter(None, blocks), _BLOCKS_PER_WRITE):
        centroids = np.concatenate([block.nuclei.centroids for block in batch])
        features = np.concatenate([block.nuclei.features for block in batch])
        writer.add_nuclei(view.to_level0(centroids), features, [block.nuclei.outlines for block in batch])
        writer.add_embeddings(
            [block.embeddings for block in batch], [block.imported_types for block in batch]
        )
        counts_and_fractions |= {
            block.index: (len(block.nuclei.centroids), block.sharp_fraction) for block in batch
        }
        appearance += [block.appearance for block in batch if block.sharp_fraction]
        unsharp_fields += [block.unsharp_fields for block in batch]
        patch_writer.add_patches([block.patches for block in batch], batch[-1].complete_patch_rows)
    patch_writer.end_image(processor.patch_grid)
    readable = squares.loc[list(counts_and_fractions)]
    counts, sharp_fractions = np.reshape(list(counts_and_fractions.values()), (-1, 2)).T
    sharp = readable.assign(n_nuclei=counts.astype(int), scan_mpp=view.area.mpp)
    sharp = processor.block_grid.add_tissue_columns(
        sharp, readable["tissue_mm2"].to_numpy() * sharp_fractions
    )
    _write_voronoi_sizes(writer, first_nucleus, view, sharp, threads)
    return _WrittenBlocks(readable, sharp, appearance, unsharp_fields)


def _write_voronoi_sizes(
    writer: NucleiWriter, first_nucleus: int, view: View, squares: pd.DataFrame, threads: int
) -> None:
    """Compute the Voronoi sizes of the nuclei in `squares`, whose first is row `first_nucleus` of the cache.

    They are computed in bands of block rows, each with its neighbours read back, so that memory stays
    bounded.
    """
    rows = squares.groupby("row").agg(top=("y", "first"), height=("height", "first"), n=("n_nuclei", "sum"))
    rows = rows.assign(bottom=rows["top"] + rows["height"], stop=first_nucleus + rows["n"].cumsum())
    rows = rows.assign(start=rows["stop"] - rows["n"])
    margin_px = 2 * MAX_RADIUS_UM / view.area.mpp + 1
    for _, band in rows.groupby((rows["start"] - first_nucleus) // _NUCLEI_PER_BAND):
        top = band["top"].min() - margin_px
        bottom = band["bottom"].max() + margin_px
        context = rows[(rows["bottom"] > top) & (rows["top"] < bottom)]
        indices = np.arange(context["start"].min(), context["stop"].max())
        points = writer.read_points(slice(context["start"].min(), context["stop"].max()))
        is_in_context = (points[:, 1] > top) & (points[:, 1] < bottom)
        sizes = compute_voronoi_sizes(
            view.from_level0(points[is_in_context]), view.width, view.height, view.mpp, threads
        )
        writer.add_voronoi_sizes(
            sizes[
                (indices[is_in_context] >= band["start"].min())
                & (indices[is_in_context] < band["stop"].max())
            ]
        )
