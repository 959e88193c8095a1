"""Nuclei found by another program: GeoJSON, the JSON of HoVer-Net or CellViT, or a label image."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from skimage.measure import label

from morphoslide.annotations.frames import UNCROPPED_NOTE, describe_ambiguous_frame, describe_crop_setting
from morphoslide.annotations.geometry import subtract_holes, translate_geometry
from morphoslide.annotations.placement import Mask
from morphoslide.annotations.regions import is_ignored_class
from morphoslide.core.errors import InputError, SlideError, UnreadableRegionError
from morphoslide.core.grid import Box, Grid, ScanArea, View
from morphoslide.nuclei.imported.coverage import select_searched_area
from morphoslide.nuclei.imported.label_image import LABEL_SUFFIXES, open_label_image
from morphoslide.nuclei.imported.polygons import MAX_WIDTH_UM, Polygons, read_polygons
from morphoslide.nuclei.objects import compute_vote_weights, vote_labels
from morphoslide.nuclei.protocol import ImportedSegmenter
from morphoslide.slides.reader import Slide
from morphoslide.slides.sample import choose_sample_points
from morphoslide.slides.tissue_map import Material, TissueMap

POLYGON_SUFFIXES = (".geojson", ".json", ".geojson.gz", ".json.gz")
TYPICAL_WIDTH_UM = (3.0, 25.0)  # the accepted range of the outlines' median width
MAX_OUTSIDE_FRACTION = 0.01  # of the nuclei, outside the scanned area
MAX_LABEL_MPP = 1.1  # the largest pixel size of a downsampled label image
# A window with this many connected components per id holds classes, not nuclei.
MAX_COMPONENTS_PER_ID = 20
COMPARISON_OFFSET_UM = 10.0  # each nucleus is compared with the pixels at this offset in x and in y
# In MoNuSeg's validation images, over 80 % of annotated nuclei are darker than the tissue at that offset. Of
# misaligned outlines, about half are.
MIN_DARKER_FRACTION = 0.68
MIN_SAMPLE_SIZE = 50  # the number of outlines needed to reject a file as misaligned
TARGET_SAMPLE_SIZE = 10_000
# The sample of windows on which two coordinate frames are compared.
_FRAME_WINDOW_COUNT = 64
_FRAME_MPP = 0.5
_FRAME_WINDOW_PX = 256
_EXPORT_ADVICE = "Export this slide's nuclei, in full-resolution pixels."
_PLACEMENT_ADVICE = "Check that the file in the `nuclei` column is this slide's, in full-resolution pixels."

log = logging.getLogger(__name__)


def read_imported_nuclei(
    path: Path, slide: Slide, view: View, *, qupath_crops: bool | None = None
) -> ImportedSegmenter:
    """Open the nuclei at `path` as a thread-safe segmenter, which gives int32 labels for any box of `view`.

    Ids are valid only within one box. Raises SlideError, naming the file, if it is invalid or ambiguous. If
    `qupath_crops` is None, the coordinate frame of GeoJSON is inferred from the slide; if that fails, a plain
    InputError asks for the setting.
    """
    if path.suffix.lower() in LABEL_SUFFIXES:
        return ImportedSegmenter(partial(_build_label_rasteriser(path, slide.area), view))
    polygons = _read_aligned_polygons(path, slide, qupath_crops)
    # One class for all, such as "Nucleus", says nothing of their types.
    if len(set(polygons.type_names) - {""}) < 2:
        return ImportedSegmenter(partial(polygons.rasterise_box, view))
    return ImportedSegmenter(
        partial(polygons.rasterise_box, view),
        lambda box: polygons.types[polygons.find_near_box(view, box)],
        polygons.type_names,
    )


def restrict_to_searched_area(
    tissue_map: TissueMap, path: Path, slide: Slide, *, qupath_crops: bool | None = None
) -> TissueMap:
    """Remove from `tissue_map` the tissue outside the area that the nuclei file at `path` says was searched.

    A file that states no such area changes nothing. Raises as `read_imported_nuclei` does.
    """
    if path.suffix.lower() in LABEL_SUFFIXES:
        return tissue_map
    polygons = _read_aligned_polygons(path, slide, qupath_crops)
    regions = [region.geometry for region in polygons.regions if not is_ignored_class(region.label)]
    holes = [region.geometry for region in polygons.regions if is_ignored_class(region.label)]
    centres = (polygons.boxes[:, :2] + polygons.boxes[:, 2:]) / 2 - polygons.shift
    if (searched := select_searched_area(regions, centres, slide.area.mpp)) is None:
        return tissue_map
    [searched] = subtract_holes([searched], holes)
    mask = Mask(path, translate_geometry(searched, *np.add(polygons.shift, (slide.area.x, slide.area.y))))
    tissue = tissue_map.tissue & mask.rasterise_geometry(tissue_map.materials, tissue_map.view)
    if tissue_map.tissue.any() and not tissue.any():
        raise SlideError(f"{path}: the area that was searched for nuclei has no tissue. {_PLACEMENT_ADVICE}")
    log.info("%s: only the annotations that contain its nuclei are analysed.", path)
    materials = tissue_map.materials.copy()
    unsearched = tissue_map.tissue & ~tissue
    materials[unsearched] = Material.GLASS
    return replace(
        tissue_map,
        materials=materials,
        masked_out=tissue_map.masked_out | unsearched,
        sample_points=choose_sample_points(tissue, tissue_map.view),
    )


def _read_aligned_polygons(path: Path, slide: Slide, qupath_crops: bool | None) -> Polygons:
    area = slide.area
    if not path.name.lower().endswith(POLYGON_SUFFIXES):
        suffixes = ", ".join(POLYGON_SUFFIXES + LABEL_SUFFIXES)
        raise SlideError(f"{path} is not a file of nuclei that can be imported: {suffixes}.")
    try:
        polygons = _remove_wide_outlines(read_polygons(path, area, slide.objective), area)
        frames = [polygons]
        if polygons.is_geojson and (area.x or area.y) and not qupath_crops:
            uncropped = polygons.translate_outlines(-area.x, -area.y)
            frames = [polygons, uncropped] if qupath_crops is None else [uncropped]
        plausible_frames = _select_frames_in_scan(frames, area)
    except InputError as error:
        raise SlideError(f"{path}: {error}") from None
    aligned = (
        plausible_frames[0] if len(plausible_frames) == 1 else _choose_frame(path, plausible_frames, slide)
    )
    if aligned is not frames[0]:
        log.info("%s %s", path, UNCROPPED_NOTE)
    return aligned


def check_placement(segmenter: ImportedSegmenter, slide: Slide, view: View, blocks: Sequence[Box]) -> None:
    """Raise SlideError if, in a sample of the tissue `blocks`, the imported outlines miss the real nuclei."""
    shuffled = (blocks[index] for index in np.random.default_rng(0).permutation(len(blocks)))
    is_darker = _sample_contrast(segmenter.rasterise_box, slide, view, shuffled)
    if not len(is_darker):
        raise SlideError(f"None of the imported nuclei lies on tissue. {_PLACEMENT_ADVICE}")
    if len(is_darker) >= MIN_SAMPLE_SIZE and is_darker.mean() < MIN_DARKER_FRACTION:
        raise _build_misalignment_error(is_darker.mean(), slide.area)


def _build_misalignment_error(darker_fraction: float, area: ScanArea) -> SlideError:
    return SlideError(
        f"The imported outlines miss the nuclei: {darker_fraction:.0%} are darker than the tissue nearby, "
        f"and chance gives half. {_PLACEMENT_ADVICE}{describe_crop_setting(area)}"
    )


def _sample_contrast(
    rasterise_box: Callable[[Box], np.ndarray], slide: Slide, view: View, boxes: Iterable[Box]
) -> np.ndarray:
    """Return whether each object is darker than the tissue nearby.

    `boxes` are read in order until TARGET_SAMPLE_SIZE objects have been compared.
    """
    is_darker = np.empty(0, bool)
    for box in boxes:
        if (labels := rasterise_box(box)).any():
            with suppress(UnreadableRegionError):
                inside = labels > 0
                red = np.log(slide.read_region(view, box).rgb[..., 0] + 8.0)  # which haematoxylin absorbs
                contrast = np.roll(red, round(COMPARISON_OFFSET_UM / view.mpp), (0, 1))[inside] - red[inside]
                object_contrasts = np.bincount(labels[inside], contrast)[np.unique(labels[inside])]
                is_darker = np.append(is_darker, object_contrasts > 0)
        if len(is_darker) >= TARGET_SAMPLE_SIZE:
            break
    return is_darker


def _remove_wide_outlines(polygons: Polygons, area: ScanArea) -> Polygons:
    """Remove the `polygons` that are too wide to be nuclei.

    Raises InputError if the median width suggests other units or another magnification.
    """
    widths = (polygons.boxes[:, 2:] - polygons.boxes[:, :2]).max(axis=1) * area.mpp
    if not TYPICAL_WIDTH_UM[0] <= (median_width := np.median(widths)) <= TYPICAL_WIDTH_UM[1]:
        raise InputError(
            f"its typical outline is {median_width:.3g} um wide, which is no nucleus. {_EXPORT_ADVICE}"
        )
    if wide_count := np.count_nonzero(widths > MAX_WIDTH_UM):
        log.warning("%d imported outlines are over %g um wide, and are left out.", wide_count, MAX_WIDTH_UM)
    return polygons.select_outlines(widths <= MAX_WIDTH_UM)


def _select_frames_in_scan(frames: list[Polygons], area: ScanArea) -> list[Polygons]:
    """Return the `frames` in which nearly all nuclei lie in `area`. Raises InputError if there is none."""
    outside_fractions = [
        ((frame.boxes[:, 2:] < 0) | (frame.boxes[:, :2] > (area.width, area.height))).any(axis=1).mean()
        for frame in frames
    ]
    if min(outside_fractions) > MAX_OUTSIDE_FRACTION:
        raise InputError(
            f"{min(outside_fractions):.0%} of its nuclei lie outside the scan. "
            f"{_EXPORT_ADVICE}{describe_crop_setting(area)}"
        )
    return [
        frame
        for frame, fraction in zip(frames, outside_fractions, strict=True)
        if fraction <= MAX_OUTSIDE_FRACTION
    ]


def _choose_frame(path: Path, frames: list[Polygons], slide: Slide) -> Polygons:
    """Return the one of `frames`, cropped and uncropped, whose outlines lie on the slide's real nuclei."""
    area = slide.area
    if math.hypot(area.x, area.y) * area.mpp <= _FRAME_MPP:
        return frames[0]
    grid = Grid(View.from_area(area, _FRAME_MPP), _FRAME_WINDOW_PX, _FRAME_WINDOW_PX)
    samples = [
        _sample_contrast(
            partial(frame.rasterise_box, grid.view), slide, grid.view, _sample_windows(frame, grid)
        )
        for frame in frames
    ]
    fractions = [sample.mean() if len(sample) else 0.0 for sample in samples]
    count = min(map(len, samples))
    best = int(np.argmax(fractions))
    if fractions[best] < MIN_DARKER_FRACTION:
        if count >= MIN_SAMPLE_SIZE:
            raise _build_misalignment_error(fractions[best], area)
    # The difference of two fractions has a standard error of at most sqrt(0.5 / count).
    elif (fractions[best] - fractions[1 - best]) * math.sqrt(2 * count) >= 3:
        return frames[best]
    evidence = (
        f"{fractions[0]:.0%} of {count} outlines are darker than the tissue nearby if QuPath cropped the "
        f"slide, and {fractions[1]:.0%} if not"
    )
    raise InputError(f"{path}: {describe_ambiguous_frame(area, evidence)}")


def _sample_windows(polygons: Polygons, grid: Grid) -> list[Box]:
    """Return the squares of `grid` that contain a random sample of `polygons`."""
    boxes = polygons.boxes[np.random.default_rng(0).permutation(len(polygons.boxes))[:_FRAME_WINDOW_COUNT]]
    centres = (boxes[:, :2] + boxes[:, 2:])[:, ::-1] / 2 / grid.view.downsample
    squares = np.clip(centres // _FRAME_WINDOW_PX, 0, np.array(grid.shape) - 1).astype(int)
    return [grid.get_box(row, column) for row, column in np.unique(squares, axis=0).tolist()]


def _build_label_rasteriser(path: Path, area: ScanArea) -> Callable[[View, Box], np.ndarray]:
    image = open_label_image(path)
    width = image.box.width
    height = image.box.height
    label_downsample = _compute_label_downsample(path, width, height, area)

    def rasterise_box(view: View, box: Box) -> np.ndarray:
        step = view.downsample / label_downsample
        rows, row_weights = compute_vote_weights(np.arange(box.y, box.bottom), step, height)
        columns, column_weights = compute_vote_weights(np.arange(box.x, box.right), step, width)
        left = int(columns.min())
        top = int(rows.min())
        ids = image.read_box(Box(left, top, int(columns.max()) + 1 - left, int(rows.max()) + 1 - top))
        # Components are relabelled, because programs that work in tiles reuse ids.
        components, component_count = label(ids, return_num=True)
        if component_count > MAX_COMPONENTS_PER_ID * len(np.unique(ids[ids > 0])):
            raise SlideError(
                f"{path} gives many separate objects the same value, so touching nuclei cannot be told "
                "apart. Export an image with an id for each nucleus, not a mask of classes."
            )
        return vote_labels(
            components.astype(np.int32), rows - top, row_weights, columns - left, column_weights
        )

    return rasterise_box


def _compute_label_downsample(path: Path, width: int, height: int, area: ScanArea) -> float:
    """Return the size of a label pixel in level-0 pixels. The label image must span `area`."""
    ratio = max(area.width, area.height) / max(width, height)
    sizes = f"{path} is {width} x {height} pixels, and the scan is {area.width} x {area.height}"
    # An integer factor, with the size rounded, has priority. A nearly equal size is a crop, not a rescaling.
    for downsample in (max(1, round(ratio)), ratio if abs(ratio - 1) > 0.05 else 1):
        if max(abs(area.width / downsample - width), abs(area.height / downsample - height)) < 1:
            if downsample > 1 and downsample * area.mpp > MAX_LABEL_MPP:
                raise SlideError(f"{sizes}: too coarse to outline nuclei, or only a part of the slide.")
            return downsample
    raise SlideError(f"{sizes}. A label image must cover exactly the scanned area.")
