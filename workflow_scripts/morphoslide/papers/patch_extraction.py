"""The pixel pass that describes paper B's patches, and writes them to a cache."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import pandas as pd

from morphoslide.core import hdf5
from morphoslide.core.errors import InputError, UnreadableRegionError
from morphoslide.core.grid import Box, Grid, View, upsample_map
from morphoslide.core.networks import Weights
from morphoslide.core.parallel import map_in_order, track_progress
from morphoslide.extraction.caches import PATCHES_KIND, write_patches, write_provenance, write_unreadable_area
from morphoslide.extraction.focus import find_unsharp_fields, select_blurred_fields, write_blur
from morphoslide.extraction.tissue_network import TissueNetwork, compute_halo_px
from morphoslide.nuclei.segmenters import TISSUE_NETWORK
from morphoslide.papers.patch_features import HALO_PX, PATCH_FEATURES, PATCH_MPP, PATCH_PX, describe_patches
from morphoslide.slides.examples import build_damaged_example_error, detect_example_tissue, open_example
from morphoslide.slides.reader import Slide, read_with_halo
from morphoslide.slides.tissue_map import MAP_MPP, Material, TissueMap

# Patches are filtered in square regions with this many along a side, so that they share a halo.
_REGION_PATCHES = 12
_FOCUS_PATCHES = 3


def tabulate_slide_patches(tissue_map: TissueMap) -> pd.DataFrame:
    """Return the patches with tissue. Those `on_edge` have filters that extend beyond the scanned area."""
    view = View.from_area(tissue_map.area, PATCH_MPP)
    patches = tissue_map.tabulate_squares(Grid(view, PATCH_PX, PATCH_PX))
    corners = patches[["column", "row"]].to_numpy() * PATCH_PX
    on_edge = (corners < HALO_PX) | (corners + PATCH_PX + HALO_PX > (view.width, view.height))
    return patches.assign(scan_mpp=view.area.mpp, on_edge=on_edge.any(axis=1))


def describe_slide(
    path: Path, slide: Slide, tissue_map: TissueMap, threads: int = 1, *, network: Weights | None = None
) -> None:
    """Write the patches of `slide` to `path`. `network` estimates blur; None selects the bundled one."""
    view = View.from_area(slide.area, PATCH_MPP)
    patches = tabulate_slide_patches(tissue_map)
    regions = group_by_region(patches)
    focus_network = TissueNetwork(network or Weights.from_path(TISSUE_NETWORK))
    describer = PatchDescriber(slide, view, view.box, patches, tissue_map, focus_network)
    focus_px = _FOCUS_PATCHES * PATCH_PX
    features = restore_patch_order(
        regions, track_progress(map_in_order(describer, regions, threads), len(regions), path.stem, "region")
    )
    is_readable = ~np.isnan(features[:, 0])
    is_blurred = np.isinf(features[:, 0])
    with hdf5.create_file(path, PATCHES_KIND) as file:
        write_unreadable_area(file, patches, patches[is_readable])
        write_blur(
            file,
            Grid(view, focus_px, focus_px),
            describer.unsharp_fields,
            patches.loc[is_blurred, "tissue_mm2"].sum(),
            patches[is_readable & ~is_blurred],
        )
        write_provenance(file, PATCH_MPP)
        write_patches(file, patches[is_readable & ~is_blurred], features[is_readable & ~is_blurred])


def describe_examples(path: Path, images: Sequence[tuple[Path, float | None]], threads: int = 1) -> None:
    """Write one cache to `path` for all `images`, each a file and its mpp. A patch's `image` is an index."""
    described = map_in_order(lambda image: describe_example(*image), images, threads)
    tables, features = zip(*track_progress(described, len(images), "examples", "image"), strict=True)
    patches = pd.concat(tables).assign(image=np.repeat(np.arange(len(tables)), list(map(len, tables))))
    with hdf5.create_file(path, PATCHES_KIND) as file:
        write_patches(file, patches, np.concatenate(features))


def describe_example(path: Path, mpp: float | None) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the patches with tissue in the centre of the image at `path`, and their features."""
    slide = open_example(path, mpp)
    tissue_map = detect_example_tissue(path, slide)
    area = slide.area
    view = View.from_area(area, PATCH_MPP)
    if min(view.width, view.height) < PATCH_PX:
        raise InputError(
            f"Example image {path} is {view.width * view.mpp:.0f} x {view.height * view.mpp:.0f} um, "
            f"smaller than one {PATCH_PX * PATCH_MPP:.0f} um patch. Check its `mpp`, or remove it."
        )
    frame = _compute_central_box(view)
    x, y, width, height = (round(length * view.downsample) for length in astuple(frame))
    frame_view = View(replace(area, x=area.x + x, y=area.y + y, width=width, height=height), view.downsample)
    tissue = upsample_map(tissue_map.tissue, tissue_map.view, view, frame)
    # As with a whole image, a labelled centre in which no tissue was found counts entirely as tissue.
    if not tissue.any():
        tissue = ~tissue
        tissue_map = replace(tissue_map, materials=np.full_like(tissue_map.materials, Material.TISSUE))
    patches = Grid(frame_view, PATCH_PX, PATCH_PX).tabulate_squares(tissue, frame_view)
    regions = group_by_region(patches)
    features = restore_patch_order(
        regions, map(PatchDescriber(slide, view, frame, patches, tissue_map), regions)
    )
    if np.isnan(features).any():
        raise build_damaged_example_error(path)
    return patches.assign(scan_mpp=area.mpp, on_edge=False), features


def _compute_central_box(view: View) -> Box:
    """Return the box of as many whole patches as fit in `view` with their filters, and at least one."""
    width, height = (
        max(1, (side - 2 * HALO_PX) // PATCH_PX) * PATCH_PX for side in (view.width, view.height)
    )
    return Box((view.width - width) // 2, (view.height - height) // 2, width, height)


def group_by_region(patches: pd.DataFrame) -> list[np.ndarray]:
    """Return, for each region, the row positions of its patches in `patches`."""
    return list(
        patches.groupby(
            [patches["row"] // _REGION_PATCHES, patches["column"] // _REGION_PATCHES]
        ).indices.values()
    )


class PatchDescriber:
    """Describes `patches` of the patch grid that tiles `frame`, a box of `view`.

    With a `tissue_map`, glass is excluded from the features. With a `focus_network`, focus is graded too, and
    the results are collected in `unsharp_fields`.
    """

    def __init__(
        self,
        slide: Slide,
        view: View,
        frame: Box,
        patches: pd.DataFrame,
        tissue_map: TissueMap | None = None,
        focus_network: TissueNetwork | None = None,
    ) -> None:
        self._slide = slide
        self._view = view
        self._frame = frame
        self._focus_network = focus_network
        self._masks = tissue_map and (tissue_map.tissue, tissue_map.bare_glass)
        self._grid_indices = patches[["row", "column"]].to_numpy()
        self.unsharp_fields: list[np.ndarray] = []

    def __call__(self, region: np.ndarray) -> np.ndarray:
        """Return the features of the patches of `region`: NaN if undecodable, infinite if blurred."""
        grid_indices = self._grid_indices[region]
        frame = self._frame
        first = grid_indices.min(axis=0)
        last = grid_indices.max(axis=0)
        top, left = (first * PATCH_PX + (frame.y, frame.x)).tolist()
        bottom, right = ((last + 1) * PATCH_PX + (frame.y, frame.x)).tolist()
        box = Box(left, top, min(right, frame.right) - left, min(bottom, frame.bottom) - top)
        window = self._view.expand_box(box, max(HALO_PX, compute_halo_px(PATCH_PX // 2)))
        try:
            rgb = read_with_halo(self._slide, self._view, box, window).rgb
        except UnreadableRegionError:
            return np.full((len(region), len(PATCH_FEATURES)), np.nan, np.float32)
        tissue = np.ones((box.height, box.width), bool)
        glass = None
        if self._masks:
            map_view = View.from_area(self._view.area, MAP_MPP)
            tissue, glass = (upsample_map(mask, map_view, self._view, box) for mask in self._masks)
        features = describe_patches(rgb, box.to_slices(window), glass)[tuple((grid_indices - first).T)]
        if self._focus_network:
            output = self._focus_network.run_inference(rgb, window, box, PATCH_PX // 2)
            side = _FOCUS_PATCHES * PATCH_PX
            fields = find_unsharp_fields(output, tissue, side, self._view.area.mpp)
            self.unsharp_fields.append(fields)
            field_indices = grid_indices[:, None] // _FOCUS_PATCHES
            is_blurred = (field_indices == select_blurred_fields(fields)).all(axis=2).any(axis=1)
            features[is_blurred] = np.inf
        return features


def restore_patch_order(regions: list[np.ndarray], features: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate(list(features))[np.argsort(np.concatenate(regions))]
