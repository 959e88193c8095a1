"""Detect a slide's usable tissue and artefacts, and measure its stain."""

import math
from dataclasses import replace
from typing import Protocol

import cv2
import numpy as np

from morphoslide.core.grid import View
from morphoslide.core.networks import Weights
from morphoslide.slides.glass import MAX_HOLE_AREA_PX, PixelEvidence
from morphoslide.slides.masks import (
    apply_morphology,
    compute_channel_extrema,
    fill_small_holes,
    grow_seeds,
    label_connected_components,
    select_large_components,
)
from morphoslide.slides.overview import Overview, read_overview
from morphoslide.slides.overview_network import find_materials
from morphoslide.slides.reader import Slide
from morphoslide.slides.sample import choose_sample_points, read_patches
from morphoslide.slides.stain import (
    DEFAULT_GLASS,
    choose_reference_glass,
    describe_stain,
    find_glass,
    is_dark_field,
)
from morphoslide.slides.tissue_map import MAP_MPP, Material, TissueMap

OVERVIEW_PX = 2048
_STAIN_MPP = 0.5
_MIN_FLUORESCENCE = 12  # the grey level up to which a dark-field pixel has no signal
# In pixels of the tissue map.
_MIN_TISSUE_AREA_PX = 25
_MIN_ARTEFACT_AREA_PX = 120
_INK_HALO_PX = 25
_MIN_WHOLE_SLIDE_AREA_PX = 100_000
# An image under 300 um square is narrower than a pen stroke, so what looks like pen in it is dark tissue.
_MIN_PEN_IMAGE_AREA_PX = 900
# A margin is the network's tissue logit minus its glass logit. Below _GLASS_MARGIN, only stained pixels are
# tissue; below _MIN_TISSUE_MARGIN, no pixel is.
_CONFIDENT_MARGIN = 4
_GLASS_MARGIN = -2
_MIN_TISSUE_MARGIN = -7
# Tissue must lie in a square of this side around a confident or a stained pixel.
_SUPPORT_SIDE_PX = 41
# A connected component of tissue is kept if its fraction of confident or of stained pixels exceeds these.
_MIN_CONFIDENT_FRACTION = 0.02
_MIN_STAINED_FRACTION = 0.3
# A component of a user's mask counts as traced along the tissue if this fraction of it is not glass.
_MIN_TRACED_FRACTION = 0.8
# A component of pen counts as stained if over this fraction of its pixels is stained, and as surrounded if
# over this fraction of the pixels around it is tissue.
_MIN_CRITERION_FRACTION = 0.75


class TissueMask(Protocol):
    """A user's restriction of the area to analyse."""

    def rasterise_geometry(self, materials: np.ndarray, view: View) -> np.ndarray:
        """Return the boolean mask over `view`. `materials` holds the Material codes detected without it."""
        ...


def detect_tissue(
    slide: Slide, *, mask: TissueMask | None = None, network: Weights | None = None, threads: int = 1
) -> TissueMap:
    """Map the tissue and artefacts of `slide`. A blank slide gets a map without tissue.

    `network` is the overview network's weights; None selects the bundled ones.
    `mask` limits the tissue, and adds any inside it that was missed.
    Raises InputError if the coordinate frame of `mask` is ambiguous.
    """
    view = View.from_area(slide.area, MAP_MPP)
    overview = read_overview(slide, view, threads)
    readable = ~(overview.unscanned | overview.unreadable)
    dark_field = is_dark_field(overview.rgb, readable)
    filler = np.zeros_like(readable) if dark_field else _find_black_filler(overview.rgb)
    missing = ~readable | filler
    filled_rgb = overview.rgb.copy()
    filled_rgb[missing] = 0 if dark_field else 255
    preprocess = _convert_to_brightfield if dark_field else np.asarray
    predicted, margins, rgb = find_materials(slide, view, filled_rgb, missing, preprocess, threads, network)
    if predicted.size < _MIN_PEN_IMAGE_AREA_PX:
        is_pen = predicted == Material.PEN.value
        predicted[is_pen] = Material.TISSUE
        margins[is_pen] = _CONFIDENT_MARGIN

    glass = None if dark_field else find_glass(overview.rgb, ~missing, _find_bare_glass(predicted, margins))
    white_balance = 255 / (np.full(3, DEFAULT_GLASS) if glass is None else glass)
    balanced_rgb = cv2.multiply(rgb, (*white_balance, 1))
    evidence = PixelEvidence.from_overview(balanced_rgb, margins)
    materials = _refine_materials(predicted, margins, evidence)
    materials[filler] = Material.UNSCANNED
    detected = materials == Material.TISSUE.value
    if mask is not None:
        materials = _apply_mask(materials, mask.rasterise_geometry(materials, view), balanced_rgb, evidence)
    materials[overview.unscanned] = Material.UNSCANNED
    materials[overview.unreadable] = Material.UNREADABLE

    tissue = materials == Material.TISSUE.value
    sample_points = choose_sample_points(tissue, view)
    pixels = _sample_pixels(slide, sample_points, tissue, view)
    glass = choose_reference_glass(glass, pixels)
    stain = describe_stain(pixels, glass)
    if dark_field:
        stain = replace(stain, is_he=False)
    thumbnail = _build_thumbnail(slide, view, overview, threads)
    tissue_map = TissueMap(slide.area, materials, thumbnail, glass, stain, sample_points)
    return tissue_map if mask is None else replace(tissue_map, masked_out=detected & ~tissue)


def _find_bare_glass(predicted: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """Return the mask of pixels that the network confidently predicts as glass."""
    # A small pink image without detected tissue is more likely pale tissue than tinted glass.
    is_slide = (
        predicted.size >= _MIN_WHOLE_SLIDE_AREA_PX or (predicted == Material.TISSUE.value).mean() > 0.002
    )
    return np.asarray((predicted == Material.GLASS.value) & (margins < _GLASS_MARGIN) & is_slide)


def _convert_to_brightfield(rgb: np.ndarray) -> np.ndarray:
    """Render the fluorescence image `rgb` as a violet stain on glass."""
    signal = np.sqrt(np.maximum(np.arange(256) - _MIN_FLUORESCENCE, 0) / 255)
    colour_table = (DEFAULT_GLASS * np.exp(-np.outer(signal, (1, 1.6, 0.7)))).astype(np.uint8)
    _, brightest = compute_channel_extrema(rgb)
    return colour_table[brightest]


def _refine_materials(predicted: np.ndarray, margins: np.ndarray, evidence: PixelEvidence) -> np.ndarray:
    """Return the network's `predicted` materials, with the tissue boundary refined by `evidence`.

    Pale fat and dry glass are both nearly blank, so their `margins` are small. Only tissue contains stain.
    """
    materials = _clean_artefacts(predicted)
    is_artefact = materials > 0
    is_ink_free = ~_find_ink_halo(materials == Material.PEN.value)
    # The opening removes the thin uncertain line along every edge, and keeps the broad areas of fat.
    is_uncertain = apply_morphology((margins < 0) & (margins >= _GLASS_MARGIN), cv2.MORPH_OPEN, 3)
    is_plausible = is_uncertain | (evidence.stained & (margins >= _MIN_TISSUE_MARGIN))
    tissue = ~is_artefact & ((margins >= 0) | (is_ink_free & is_plausible))

    confident = tissue & is_ink_free & (margins >= _CONFIDENT_MARGIN)
    stained = tissue & is_ink_free & evidence.stained
    square = np.ones((_SUPPORT_SIDE_PX, _SUPPORT_SIDE_PX), np.uint8)
    tissue &= cv2.dilate((confident | stained).view(np.uint8), square).view(bool)
    ids, areas = label_connected_components(tissue)
    is_confident = np.bincount(ids[confident], minlength=len(areas)) > _MIN_CONFIDENT_FRACTION * areas
    is_stained = np.bincount(ids[stained], minlength=len(areas)) > _MIN_STAINED_FRACTION * areas
    tissue &= (is_confident | is_stained)[ids]
    if tissue.any():
        tissue = evidence.remove_glass(fill_small_holes(tissue, MAX_HOLE_AREA_PX)) & ~is_artefact
        min_area = min(_MIN_TISSUE_AREA_PX, predicted.size / 4)
        materials[select_large_components(tissue, min_area)] = Material.TISSUE
    return materials


def _apply_mask(
    materials: np.ndarray, inside: np.ndarray, rgb: np.ndarray, evidence: PixelEvidence
) -> np.ndarray:
    """Return `materials` with tissue only `inside` a mask, including tissue that detection missed.

    A connected component of the mask with little glass was traced along the tissue, so its other pixels are
    tissue, except obvious ink. Any other component adds only stained pixels, and fat that adjoins tissue.
    """
    inside = inside & (materials != Material.UNSCANNED.value)
    # Users add masks where the network is wrong, so the network's margins are ignored here.
    neutral_evidence = PixelEvidence.from_overview(rgb, np.zeros(inside.shape, np.int8))
    occupied = neutral_evidence.remove_glass(np.ones_like(inside))
    ids, areas = label_connected_components(inside)
    occupied_areas = np.bincount(ids[occupied], minlength=len(areas))
    traced = inside & occupied & (occupied_areas >= _MIN_TRACED_FRACTION * areas)[ids]

    detected = materials == Material.TISSUE.value
    pen = materials == Material.PEN.value
    false_pen = _find_false_pen(pen, detected, traced, evidence.stained)
    is_ink_free = ~_find_ink_halo(pen & ~false_pen)
    is_artefact_free = is_ink_free & (materials <= Material.TISSUE.value)
    stained = apply_morphology(evidence.stained & ~evidence.blank, cv2.MORPH_OPEN, 3)
    missed = select_large_components(
        (stained | grow_seeds(detected, evidence.fat)) & is_artefact_free & ~detected, _MIN_TISSUE_AREA_PX
    )
    added = evidence.remove_glass(fill_small_holes(detected | missed, MAX_HOLE_AREA_PX)) & is_artefact_free

    masked = np.where(detected, Material.GLASS, materials).astype(np.uint8)
    masked[inside & (detected | added | is_ink_free & traced | false_pen & occupied)] = Material.TISSUE
    return masked


def _find_false_pen(
    pen: np.ndarray, tissue: np.ndarray, traced: np.ndarray, stained: np.ndarray
) -> np.ndarray:
    """Return the connected components of `pen` that are blood, bone or pigment.

    A component must meet two of three criteria: it is `traced`, it is `stained` like H&E, and `tissue`
    surrounds it.
    """
    if not pen.any():
        return pen
    dilated = apply_morphology(pen, cv2.MORPH_DILATE, 7)
    ids, areas = label_connected_components(dilated)
    is_stained, is_surrounded = (
        np.bincount(ids[pixels], condition[pixels] - _MIN_CRITERION_FRACTION, len(areas)) > 0
        for pixels, condition in ((pen, stained), (dilated & ~pen, tissue))
    )
    return np.asarray(pen & ((is_stained & is_surrounded)[ids] | traced & (is_stained | is_surrounded)[ids]))


def _find_ink_halo(pen: np.ndarray) -> np.ndarray:
    """Return `pen` and its surroundings, where ink fades out in paler colours."""
    return apply_morphology(pen, cv2.MORPH_DILATE, _INK_HALO_PX)


def _clean_artefacts(predicted: np.ndarray) -> np.ndarray:
    """Return the artefact codes of `predicted`, with small components removed and small holes closed.

    Each connected component takes its majority material. Other pixels are 0.
    """
    is_artefact = (predicted != Material.GLASS.value) & (predicted != Material.TISSUE.value)
    ids, areas = label_connected_components(apply_morphology(is_artefact, cv2.MORPH_CLOSE, 5))
    votes = np.zeros((len(areas), len(Material)), np.int32)
    np.add.at(votes, (ids[is_artefact], predicted[is_artefact]), 1)
    is_large = votes.sum(axis=1) >= min(_MIN_ARTEFACT_AREA_PX, predicted.size / 4)
    artefacts = (votes.argmax(axis=1) * is_large).astype(np.uint8)[ids]
    # Tissue adjacent to an artefact is partly covered by it.
    return np.where(
        predicted == Material.TISSUE.value, cv2.dilate(artefacts, np.ones((3, 3), np.uint8)), artefacts
    )


def _find_black_filler(rgb: np.ndarray) -> np.ndarray:
    """Return the mask of pure black areas that touch the border of `rgb`.

    Converters that drop transparency leave unscanned areas like this.
    """
    black = apply_morphology(compute_channel_extrema(rgb)[1] <= 1, cv2.MORPH_OPEN, 3)
    border_seeds = black.copy()
    border_seeds[1:-1, 1:-1] = False
    return apply_morphology(grow_seeds(border_seeds, black), cv2.MORPH_DILATE, 3)


def _sample_pixels(slide: Slide, points: np.ndarray, tissue: np.ndarray, tissue_view: View) -> np.ndarray:
    """Return rows of RGB, sampled from the `tissue` around the level-0 `points`."""
    view = View(slide.area, max(1, round(_STAIN_MPP / slide.area.mpp)))
    patches = read_patches(slide, view, points, tissue, tissue_view)
    return np.concatenate(
        [np.empty((0, 3), np.uint8), *(rgb[::4, ::4][mask[::4, ::4]] for rgb, mask in patches)]
    )


def _build_thumbnail(slide: Slide, view: View, overview: Overview, threads: int) -> np.ndarray:
    """Return an overview for display, with a longer side of at most OVERVIEW_PX."""
    longer_side = max(view.width, view.height)
    if longer_side > OVERVIEW_PX:
        size = [max(1, round(side * OVERVIEW_PX / longer_side)) for side in (view.width, view.height)]
        return cv2.resize(overview.rgb, size, interpolation=cv2.INTER_AREA)
    if longer_side > OVERVIEW_PX / 3:
        return overview.rgb
    halving_count = math.ceil(math.log2(max(slide.area.width, slide.area.height) / OVERVIEW_PX))
    return read_overview(slide, View(slide.area, 2.0 ** max(0, halving_count)), threads).rgb
