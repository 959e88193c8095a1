"""Distinguish glass from the empty spaces that belong to tissue, such as fat cells.

The overview network predicts from context, so it fills the gaps between fragments and the bend of a thin
strip. These rules use local pixel values. Sizes are in pixels of the tissue map, and `rgb` is an overview in
which glass is white.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from morphoslide.slides.masks import (
    apply_morphology,
    compute_channel_extrema,
    label_connected_components,
    select_large_components,
)

# Fat cells and small lumina, up to 160 um across, belong to the tissue.
MAX_HOLE_AREA_PX = 200
_MAX_HOLE_WIDTH_PX = 17
# Compactness is 1 for a disc, and 0.8 for an ellipse twice as long as wide. Clefts and tears have less.
_MIN_HOLE_COMPACTNESS = 0.8
_MIN_GAP_AREA_PX = 8
# An image under 200 um square shows few whole fat cells, so it keeps all its small holes.
_MIN_IMAGE_AREA_PX = 400
# Pinkness is min(red, blue) - green, in grey levels. A pixel is stained if it and its 5 x 5 median reach the
# first limit, or if it alone reaches the second.
_MIN_AREA_PINKNESS = 4
_MIN_PIXEL_PINKNESS = 7
# Contrast is 255 minus a pixel's grey level.
_MAX_GLASS_CONTRAST = 6
_MAX_FLARE_CONTRAST = 16
_MAX_SHADING_CONTRAST = 40
_FLARE_FRACTION = 0.2  # flare has at most this fraction of the highest contrast within 2 pixels
# Differences between neighbouring pixels, in grey levels.
_MAX_GLASS_GRADIENT = 2
_MIN_MEMBRANE_CONTRAST = 2
_MEMBRANE_SIGMA_PX = 5
_MIN_MEMBRANE_DENSITY = 0.05  # in fat, the local mean of the pixels' votes for a membrane exceeds this
# Solid tissue counts against fat, so that ragged edges and debris in a gap are not read as membranes.
_SOLID_VOTE = -0.25
# Fat needs this margin (tissue logit minus glass logit). Dusty glass has as many specks as pale fat, but a
# lower margin.
_MIN_FAT_MARGIN = -4
_MIN_FAT_AREA_PX = 100
_FAT_DILATION_PX = 17
# An outer pixel of tissue is removed if its darkness is below this fraction of the local maximum.
_MIN_RIM_FRACTION = 0.35
_SQUARE = np.ones((3, 3), np.uint8)


@dataclass(frozen=True)
class PixelEvidence:
    """Per-pixel features of an overview. All but `darkness` are boolean masks."""

    darkness: np.ndarray  # grey levels of the darkest channel below white
    stained: np.ndarray
    blank: np.ndarray
    fat: np.ndarray
    gaps: np.ndarray

    @classmethod
    def from_overview(cls, rgb: np.ndarray, margins: np.ndarray) -> PixelEvidence:
        """Compute the features of `rgb`. `margins` holds each pixel's tissue logit minus its glass logit."""
        stained = _find_stained(rgb)
        blank = _find_blank(rgb, stained, margins < 0)
        fat = _find_fat(rgb, blank, margins >= _MIN_FAT_MARGIN)
        return cls(255 - compute_channel_extrema(rgb)[0], stained, blank, fat, _find_gaps(blank, fat))

    def remove_glass(self, tissue: np.ndarray) -> np.ndarray:
        """Return the mask `tissue` without gaps, and without outer pixels that are under about half full."""
        tissue = tissue & ~self.gaps
        for radius, scale in ((4, 0.25), (3, 0.25), (1, 1), (2, 0.25)):
            local_maximum = cv2.dilate(self.darkness, _SQUARE, iterations=radius)
            is_faint = self.darkness < cv2.convertScaleAbs(local_maximum, alpha=scale * _MIN_RIM_FRACTION)
            tissue &= ~is_faint | cv2.erode(tissue.view(np.uint8), _SQUARE).view(bool)
        return np.asarray(tissue)


def _find_stained(rgb: np.ndarray) -> np.ndarray:
    """Return the mask of pixels that have the colour of H&E, however faint."""
    red, green, blue = cv2.split(rgb)
    pinkness = cv2.subtract(cv2.min(red, blue), green)
    is_faint = np.minimum(cv2.medianBlur(pinkness, 5), pinkness) >= _MIN_AREA_PINKNESS
    return np.asarray(is_faint | (pinkness >= _MIN_PIXEL_PINKNESS))


def _find_blank(rgb: np.ndarray, stained: np.ndarray, is_unlikely: np.ndarray) -> np.ndarray:
    """Return the mask of pixels that look like empty glass.

    `is_unlikely` marks the pixels whose tissue logit is below their glass logit.
    """
    contrast = 255 - cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    is_white = (contrast <= _MAX_GLASS_CONTRAST) & ~stained

    # Flare and JPEG chroma subsampling colour a narrow gap like the tissue beside it, unlike a broad area.
    nearby_contrast = cv2.dilate(contrast, _SQUARE, iterations=2)
    max_flare = cv2.min(cv2.convertScaleAbs(nearby_contrast, alpha=_FLARE_FRACTION), _MAX_FLARE_CONTRAST)
    is_pale = stained & (contrast > _MAX_GLASS_CONTRAST) & (contrast <= 2 * _MAX_FLARE_CONTRAST)
    is_ridge = cv2.subtract(contrast, _open_2x2(contrast)) > _MAX_GLASS_CONTRAST / 2
    is_flare = (contrast <= max_flare) & ~is_ridge & ~apply_morphology(is_pale, cv2.MORPH_OPEN, 5)

    # Shading and dry mountant tint glass smoothly. Both stains let more blue through than green.
    darkest, brightest = compute_channel_extrema(rgb)
    is_flat = (
        cv2.medianBlur(cv2.morphologyEx(contrast, cv2.MORPH_GRADIENT, _SQUARE), 5) <= _MAX_GLASS_GRADIENT
    )
    is_grey = (brightest - darkest < _MIN_PIXEL_PINKNESS) & (contrast <= _MAX_SHADING_CONTRAST)
    is_tinted = is_unlikely & (cv2.subtract(rgb[..., 2], rgb[..., 1]) < _MIN_PIXEL_PINKNESS)
    return np.asarray(is_white | is_flare | is_flat & (is_grey | is_tinted))


def _find_fat(rgb: np.ndarray, blank: np.ndarray, is_plausible: np.ndarray) -> np.ndarray:
    """Return the mask of areas in which thin membranes divide the `blank` pixels into small spaces."""
    solid = cv2.morphologyEx((~blank).view(np.uint8), cv2.MORPH_OPEN, _SQUARE)
    is_open = cv2.dilate(solid, _SQUARE) == 0
    green = np.ascontiguousarray(rgb[..., 1])
    median = cv2.medianBlur(green, 5)
    is_darker = cv2.subtract(median, green) >= _MIN_MEMBRANE_CONTRAST
    is_brighter = cv2.subtract(green, median) >= _MIN_MEMBRANE_CONTRAST
    # Noise makes as many pixels brighter as darker, so it cancels.
    votes = is_darker.astype(np.int8) + ~blank - is_brighter
    density = np.where(is_open, votes, np.float32(_SOLID_VOTE))
    cv2.GaussianBlur(density, (0, 0), _MEMBRANE_SIGMA_PX, dst=density)
    # One membrane, or a thin strip of tissue, encloses nothing.
    is_enclosed = apply_morphology(is_darker | ~blank, cv2.MORPH_CLOSE, _MAX_HOLE_WIDTH_PX)
    is_meshed = is_plausible & is_open & is_enclosed & (density > _MIN_MEMBRANE_DENSITY)
    cores = select_large_components(is_meshed, min(_MIN_FAT_AREA_PX, blank.size / 8))
    return np.asarray(apply_morphology(cores, cv2.MORPH_DILATE, _FAT_DILATION_PX) & is_enclosed)


def _find_gaps(blank: np.ndarray, fat: np.ndarray) -> np.ndarray:
    """Return the `blank` pixels that are glass: at least 20 um wide, and not `fat`.

    Small round holes that lie in a group count as tissue.
    """
    gaps = _open_2x2((blank & ~fat).view(np.uint8)).view(bool)
    ids, areas = label_connected_components(gaps, connectivity=4)
    is_small = (areas <= MAX_HOLE_AREA_PX) & (areas > 0)
    coordinates = np.nonzero(is_small[ids])
    component_ids = ids[coordinates]
    moments = areas / 6  # a pixel's second moment about its own centre is 1/6
    for values in coordinates:
        centres = np.bincount(component_ids, values, len(areas)) / areas.clip(1)
        moments += np.bincount(component_ids, (values - centres[component_ids]) ** 2, len(areas))
    is_round = is_small & (areas.astype(float) ** 2 >= _MIN_HOLE_COMPACTNESS * 2 * np.pi * moments)
    # Fat cells and glands come in groups. An isolated hole is a tear.
    holes = is_round[ids]
    group_ids, group_areas = label_connected_components(
        apply_morphology(holes, cv2.MORPH_DILATE, _MAX_HOLE_WIDTH_PX)
    )
    groups = np.zeros(len(areas), np.int32)
    groups[ids[holes]] = group_ids[holes]
    is_round &= np.bincount(groups[is_round], minlength=len(group_areas))[groups] > 1
    is_tissue = is_small if blank.size < _MIN_IMAGE_AREA_PX else is_round
    return np.asarray((~is_tissue & (areas >= _MIN_GAP_AREA_PX))[ids])


def _open_2x2(image: np.ndarray) -> np.ndarray:
    """Open `image` with a 2 x 2 square. cv2.MORPH_OPEN shifts the image when the side is even."""
    square = np.ones((2, 2), np.uint8)
    return cv2.dilate(cv2.erode(image, square, anchor=(0, 0)), square, anchor=(1, 1))
