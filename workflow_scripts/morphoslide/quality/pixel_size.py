"""A check that a slide's nuclei are consistent with its scale, which here means its microns per pixel.

Healthy and malignant nuclei differ more than fourfold in area, so size alone cannot reveal a scale that is
wrong by a factor of two. But a network is also less confident about nuclei that appear too large or too
small. So a few patches are segmented at the slide's scale and at an alternative one, and the results are
compared. docs/trust.md has the measured rates.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnxruntime

from morphoslide.core.grid import View
from morphoslide.core.networks import Weights
from morphoslide.nuclei import unet
from morphoslide.nuclei.segmenters import FORMAT_1_UNET
from morphoslide.slides.reader import PLAUSIBLE_MPP, Slide
from morphoslide.slides.sample import read_patches
from morphoslide.slides.tissue_map import TissueMap

# An assumed scale's score is `_CONFIDENCE_WEIGHT` * mean nucleus probability - `_SIZE_WEIGHT` * log(median
# area / `_TYPICAL_UM2`)^2. The weights are from a logistic regression that separates real images at their
# true scale from the same images at half and double that scale.
_TYPICAL_UM2 = 28
_SIZE_WEIGHT = 2
_CONFIDENCE_WEIGHT = 83
# Finding no nuclei gets a moderate score, since enlarged red cells resemble nuclei and must not outscore it.
_NO_NUCLEI_SCORE = 65
# The log odds by which the sheet's mpp must outscore the file's, if it is the finer or the coarser one.
_FINER_SHEET_LOG_ODDS = 2
_COARSER_SHEET_LOG_ODDS = 3.5
# The log odds by which half or double the mpp in use must outscore that mpp.
_UNSTATED_SCALE_LOG_ODDS = 3.5
# A file that states a scale outside this range, such as 72 dpi, has a program's default and no calibration.
_CALIBRATED_MPP = (PLAUSIBLE_MPP[0], 10)
# The plausible range of the median nuclear area, from crowded lymphocytes to pleomorphic tumours.
_MIN_MEDIAN_UM2 = 10.5
_MAX_MEDIAN_UM2 = 150
# Two scales whose ratio is below this cannot be distinguished by their nuclei.
_MIN_SCALE_RATIO = 1.5
# The fewest nuclei that can support a scale, and the fewest for which a median area is computed.
_MIN_EVIDENCE_NUCLEUS_COUNT = 50
_MIN_MEDIAN_NUCLEUS_COUNT = 5


@dataclass(frozen=True)
class _ScaleEvidence:
    """The nuclei that the network finds under one assumed pixel size."""

    count: int
    median_um2: float = math.nan
    score: float = _NO_NUCLEI_SCORE  # the difference between two is the log odds that the first is true

    def is_better_than(self, other: _ScaleEvidence, log_odds: float) -> bool:
        return self.count >= _MIN_EVIDENCE_NUCLEUS_COUNT and self.score - other.score > log_odds


def check_pixel_size(slide: Slide, tissue_map: TissueMap) -> str:
    """Return why the scale of `slide` is implausible, with a remedy, or "" if it is plausible.

    A slide that is not H&E is not checked. One with few nuclei gives no evidence against its scale, and none
    for a sheet that contradicts the file.
    """
    if not tissue_map.stain.is_he:
        return ""
    measure_evidence = partial(
        _measure_evidence, unet.open_unet(Weights.from_path(FORMAT_1_UNET)), slide, tissue_map
    )
    mpp = slide.area.mpp
    stated_mpp = slide.file_mpp
    evidence = measure_evidence(mpp)

    is_calibrated = stated_mpp and _CALIBRATED_MPP[0] <= stated_mpp <= _CALIBRATED_MPP[1]
    if (
        stated_mpp
        and is_calibrated
        and (ratio := max(stated_mpp / mpp, mpp / stated_mpp)) >= _MIN_SCALE_RATIO
    ):
        if mpp < stated_mpp:
            is_confirmed = evidence.is_better_than(measure_evidence(stated_mpp), _FINER_SHEET_LOG_ODDS)
        else:
            # Lymphocytes fit well when enlarged, so the file's scale must also give an impossible size.
            is_file_impossible = evidence.median_um2 / ratio**2 < _MIN_MEDIAN_UM2
            is_confirmed = is_file_impossible and evidence.is_better_than(
                measure_evidence(stated_mpp), _COARSER_SHEET_LOG_ODDS
            )
        if not is_confirmed:
            return (
                f"The sheet's `mpp` is {mpp:.4g}, but the file states another scale, {stated_mpp:.4g} um per "
                "pixel, and the nuclei do not clearly support the sheet. Areas differ by a factor of "
                f"{ratio**2:.1f} between the two. Empty this slide's `mpp` if the file is right, or set its "
                "`trusted` to `yes` if the sheet is."
            )

    are_tiny = evidence.count >= _MIN_EVIDENCE_NUCLEUS_COUNT and evidence.median_um2 < _MIN_MEDIAN_UM2
    if are_tiny and measure_evidence(2 * mpp).is_better_than(evidence, _UNSTATED_SCALE_LOG_ODDS):
        return _describe_impossible_size(mpp, evidence.median_um2, "larger")
    # The network breaks up nuclei that it sees far too large, so these are measured at the halved scale.
    halved_evidence = measure_evidence(mpp / 2)
    if 4 * halved_evidence.median_um2 > _MAX_MEDIAN_UM2 and halved_evidence.is_better_than(
        evidence, _UNSTATED_SCALE_LOG_ODDS
    ):
        return _describe_impossible_size(mpp, 4 * halved_evidence.median_um2, "smaller")
    return ""


def _describe_impossible_size(mpp: float, median_um2: float, direction: str) -> str:
    return (
        f"At a scale of {mpp:.4g} um per pixel its nuclei have an impossible size (a median of "
        f"{median_um2:.0f} um², where 15 to 70 is usual), so its pixels are probably {direction} than that, "
        "as when an image is resized and keeps its old scale. Give the true microns per pixel in the "
        "sheet's `mpp` column."
    )


def _measure_evidence(
    network: onnxruntime.InferenceSession, slide: Slide, tissue_map: TissueMap, mpp: float
) -> _ScaleEvidence:
    """Segment the tissue at every second sample point, assuming that the slide's pixel size is `mpp`."""
    view = View.from_area(slide.area, unet.NETWORK_MPP * slide.area.mpp / mpp)
    view_mpp = view.downsample * mpp
    areas: list[float] = []
    confidences: list[float] = []
    for rgb, tissue in read_patches(
        slide, view, tissue_map.sample_points[::2], tissue_map.tissue, tissue_map.view
    ):
        nucleus, core = unet.predict_maps(network, rgb, view_mpp)
        labels = unet.label_maps(nucleus, core, view_mpp, unet.THRESHOLDS[unet.FORMAT_1])
        inside = (labels > 0) & tissue
        pixel_counts = np.bincount(labels[inside])
        is_present = pixel_counts > 0
        areas.extend(pixel_counts[is_present] * view_mpp**2)
        confidences.extend(
            np.bincount(labels[inside], unet.PROBABILITIES[nucleus[inside]])[is_present]
            / pixel_counts[is_present]
        )
    if len(areas) < _MIN_MEDIAN_NUCLEUS_COUNT:
        return _ScaleEvidence(len(areas))
    median = float(np.median(areas))
    score = _CONFIDENCE_WEIGHT * np.mean(confidences) - _SIZE_WEIGHT * math.log(median / _TYPICAL_UM2) ** 2
    return _ScaleEvidence(len(areas), median, float(score))
