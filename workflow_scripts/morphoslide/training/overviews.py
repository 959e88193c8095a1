"""Label training overviews for tissue detection, by heuristics that are valid for these images only.

The slides are clean, and are read at a higher resolution than the network's. The thumbnails are coarse, and
their pen is black, blue or green. Ambiguous pixels stay unlabelled.
"""

import cv2
import numpy as np

from morphoslide.slides.masks import (
    apply_morphology,
    compute_channel_extrema,
    fill_small_holes,
    grow_seeds,
    label_connected_components,
    select_large_components,
)
from morphoslide.slides.overview_network import MATERIALS, NETWORK_MPP
from morphoslide.slides.tissue_map import Material
from morphoslide.synthetic.render import render_scene
from morphoslide.synthetic.scene import REGION_MPP, generate_curved_regions, make_scene
from morphoslide.training.fields import Field, compute_optical_density, resize_image

DETAIL_MPP = 2.0
THUMBNAIL_MPP = 24.0
# Fat cells and small lumina, up to 160 um across, belong to the tissue. From 260 um, a hole is a cavity.
_MAX_HOLE_UM2 = 20_000
_MIN_CAVITY_UM2 = 53_000
# The widths of the morphological closings that bridge cracks in tissue, and gaps in the walls of fat cells.
_MAX_CRACK_UM = 22
_MAX_FAT_GAP_UM = 110
_MIN_COMPONENT_UM2 = 2_500
_BLOOD_CROP_PX = 100


def label_clean_overview(rgb: np.ndarray, glass_rgb: np.ndarray) -> Field:
    """Label tissue and glass in `rgb`, an image at DETAIL_MPP that has only tissue and dust."""
    white_balanced = cv2.multiply(cv2.blur(rgb, (2, 2)), (*(250 / glass_rgb), 1))
    channel_min, channel_max = compute_channel_extrema(white_balanced)
    # Thresholds are grey levels, with glass at 250. A fibre is 9 or more darker than its surroundings.
    fibres = cv2.morphologyEx(channel_min, cv2.MORPH_BLACKHAT, np.ones((7, 7), np.uint8)) >= 9
    coloured = (channel_min <= 238) & (channel_max - channel_min >= 7)
    stained = select_large_components(coloured | fibres | (channel_min <= 200), 12)
    tissue, ambiguous = _segment_tissue(stained, DETAIL_MPP)

    # The walls of fat cells are often torn, so fat needs a wider closing.
    # True where under 110 / 255 of a window of 41 x 41 pixels is stained.
    sparsely_stained = cv2.blur(stained * np.uint8(255), (41, 41)) < 110
    closing_px = round(_MAX_FAT_GAP_UM / DETAIL_MPP) | 1
    closed = apply_morphology(select_large_components(stained, 60), cv2.MORPH_CLOSE, closing_px)
    filled = fill_small_holes(closed, _MIN_CAVITY_UM2 / DETAIL_MPP**2)
    fat = select_large_components(apply_morphology(filled, cv2.MORPH_OPEN, 101), 1e5)
    tissue |= fat & closed & sparsely_stained
    tissue = fill_small_holes(tissue, _MAX_HOLE_UM2 / DETAIL_MPP**2)

    component_ids, areas = label_connected_components(tissue)
    coloured_areas = np.bincount(component_ids[coloured], minlength=len(areas))
    # A component with under 2 % of coloured pixels is labelled as glass.
    grey = (coloured_areas < 0.02 * areas)[component_ids]
    masks = {Material.TISSUE: tissue & ~grey, Material.GLASS: ~(tissue | ambiguous | fat) | grey}
    return _build_field(rgb, masks, DETAIL_MPP / NETWORK_MPP)


def generate_synthetic_overview(rng: np.random.Generator) -> Field:
    """Render a synthetic overview with exact labels."""
    necrosis, tumour, _ = rng.dirichlet([1, 1, 1])
    seed = int(rng.integers(2**31))
    regions = generate_curved_regions(1000, necrosis=necrosis, tumour=tumour, seed=seed)
    regions[:, : rng.integers(len(regions) // 2)] = 0
    rgb, _ = render_scene(make_scene(regions, seed=seed), 1)
    masks = {Material.TISSUE: regions > 0, Material.GLASS: regions == 0}
    return _build_field(resize_image(rgb, 1 / REGION_MPP), masks, REGION_MPP / NETWORK_MPP)


def label_pen_thumbnail(rgb: np.ndarray) -> Field:
    """Label pen, tissue and glass in the thumbnail `rgb`, without resizing it."""
    red, green, blue = cv2.split(compute_optical_density(rgb))
    # Thresholds are optical densities. Ink absorbs red, and lacks the green absorption peak of H&E.
    ink = ((red > 0.7) & (green < 0.6 * (red + blue))) | ((red > 0.35) & (green < 0.8 * red))
    ink = select_large_components(apply_morphology(ink, cv2.MORPH_OPEN, 3), 150)
    # `smoothed_red` is in hundredths of a unit of optical density. Component sizes are in pixels.
    smoothed_red = cv2.medianBlur(cv2.convertScaleAbs(red, alpha=100), 7)
    dark = cv2.morphologyEx(smoothed_red, cv2.MORPH_TOPHAT, np.ones((61, 61), np.uint8)) > 30
    # Over tissue, ink takes on the tissue's colour, so it is found by region growing along the dark stroke.
    seeds = ink | select_large_components(dark & (smoothed_red > 190), 150)
    ink = grow_seeds(seeds, apply_morphology(dark & (smoothed_red > 130), cv2.MORPH_OPEN, 5))
    near_ink = apply_morphology(ink, cv2.MORPH_DILATE, 7)
    near_ink = near_ink | select_large_components(apply_morphology(dark, cv2.MORPH_DILATE, 5), 400)

    stained = (green - (red + blue) / 2 > 0.018) & (green > 0.05) & (green > red)
    tissue, ambiguous = _segment_tissue(stained & ~near_ink, THUMBNAIL_MPP)
    # Fat and lung are invisible at THUMBNAIL_MPP, so only glass that is far from tissue is labelled.
    filled = fill_small_holes(apply_morphology(tissue | near_ink, cv2.MORPH_CLOSE, 15), 2000)
    near_tissue = apply_morphology(filled, cv2.MORPH_OPEN, 3)
    glass = ~(near_tissue | ambiguous | tissue | near_ink) & (green < 0.07)
    return _build_field(
        rgb, {Material.PEN: ink, Material.TISSUE: tissue & ~near_ink, Material.GLASS: glass}, 1
    )


def crop_blood_regions(thumbnails: list[Field]) -> list[Field]:
    """Crop each thumbnail where it has most deep red tissue, and return the half of the crops with most.

    Such tissue is too rare to be learnt from whole thumbnails.
    """
    radius = _BLOOD_CROP_PX // 2
    scored_crops = []
    for rgb, maps, _ in thumbnails:
        red, green, blue = cv2.split(compute_optical_density(rgb))
        blood = (blue > 2 * red) & (green > 0.7) & (maps[..., MATERIALS.index(Material.TISSUE)] > 0)
        fractions = cv2.blur(apply_morphology(blood, cv2.MORPH_OPEN, 5).astype(np.float32), (radius, radius))
        peak = np.unravel_index(fractions.argmax(), fractions.shape)
        window = tuple(slice(max(0, centre - radius), centre + radius) for centre in peak)
        scored_crops.append((fractions.max(), Field(rgb[window], maps[window])))
    scored_crops.sort(key=lambda scored: scored[0])
    return [crop for _, crop in scored_crops[len(scored_crops) // 2 :]]


def _segment_tissue(stained: np.ndarray, mpp: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks of certain tissue and of ambiguous pixels, from the mask `stained`."""
    closed = apply_morphology(stained, cv2.MORPH_CLOSE, round(_MAX_CRACK_UM / mpp) | 1)
    min_area_px = min(_MIN_COMPONENT_UM2 / mpp**2, stained.size / 4)
    tissue = select_large_components(fill_small_holes(closed, _MAX_HOLE_UM2 / mpp**2), min_area_px)
    possible_tissue = select_large_components(
        fill_small_holes(closed, _MIN_CAVITY_UM2 / mpp**2), min_area_px / 3
    )
    return tissue, possible_tissue & ~tissue


def _build_field(rgb: np.ndarray, masks: dict[Material, np.ndarray], zoom: float) -> Field:
    empty_mask = np.zeros(rgb.shape[:2], bool)
    maps = [resize_image(masks.get(material, empty_mask) * np.uint8(255), zoom) for material in MATERIALS]
    return Field(resize_image(rgb, zoom), np.dstack(maps))
