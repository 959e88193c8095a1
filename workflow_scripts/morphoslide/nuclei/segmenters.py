"""The table of segmenters. The Snakefile reads it, so each one's libraries load only when it is used."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from morphoslide.core.errors import InputError
from morphoslide.core.networks import Weights
from morphoslide.nuclei.protocol import PreparedSegmenter

if TYPE_CHECKING:
    from morphoslide.slides.sample import TissueSample

IMPORTED = "imported"
_DATA_DIRECTORY = Path(__file__).with_name("data")
TISSUE_NETWORK = _DATA_DIRECTORY / "tissue.onnx"
# Models of format 1 name this network but do not contain it. The pixel size check is calibrated on it.
FORMAT_1_UNET = _DATA_DIRECTORY / "unet-format1.onnx"


def _prepare_unet(read_sample: Callable[[], TissueSample], mpp: float, weights: Weights) -> PreparedSegmenter:
    from morphoslide.nuclei.unet import prepare_unet

    return prepare_unet(read_sample, mpp, weights)


def _prepare_mrgc(read_sample: Callable[[], TissueSample], mpp: float, weights: Weights) -> PreparedSegmenter:
    from morphoslide.nuclei.classical.mrgc import prepare_mrgc

    return prepare_mrgc(read_sample(), mpp, weights)


def _prepare_srcd(read_sample: Callable[[], TissueSample], mpp: float, weights: Weights) -> PreparedSegmenter:
    from morphoslide.nuclei.classical.thresholds import prepare_srcd

    return prepare_srcd(read_sample(), mpp, weights)


def _prepare_otgr(read_sample: Callable[[], TissueSample], mpp: float, weights: Weights) -> PreparedSegmenter:
    from morphoslide.nuclei.classical.thresholds import prepare_otgr

    return prepare_otgr(read_sample(), mpp)


@dataclass(frozen=True)
class Segmenter:
    # Takes a function that samples the slide's tissue, the analysis mpp, and the weights.
    prepare_segmenter: Callable[[Callable[[], TissueSample], float, Weights], PreparedSegmenter]
    bundled_path: Path | None  # its network or reference library, if it takes one


SEGMENTERS = {
    "unet": Segmenter(_prepare_unet, _DATA_DIRECTORY / "unet.onnx"),
    "mrgc": Segmenter(_prepare_mrgc, _DATA_DIRECTORY / "references.h5"),
    "srcd": Segmenter(_prepare_srcd, _DATA_DIRECTORY / "references.h5"),
    "otgr": Segmenter(_prepare_otgr, None),
}


def is_weights_file_supported(segmenter: str) -> bool:
    return segmenter in SEGMENTERS and SEGMENTERS[segmenter].bundled_path is not None


def load_weights(segmenter: str, file: Path | None = None) -> Weights:
    """Load `file`, or the bundled weights of `segmenter`. They are empty if it takes no weights."""
    if not is_weights_file_supported(segmenter):
        if file:
            raise InputError(f"The segmenter {segmenter} takes no `segmenter_file`.")
        return Weights()
    path = file or SEGMENTERS[segmenter].bundled_path
    assert path
    return Weights.from_path(path)


@dataclass(frozen=True)
class SegmentationSettings:
    """The segmentation of a study. A model applies only to nuclei segmented with its training settings."""

    segmenter: str
    weights: Weights
    mpp: float
    # The tissue network, which runs beside every segmenter.
    network: Weights = field(default_factory=lambda: Weights.from_path(TISSUE_NETWORK))

    def prepare_segmenter(self, read_sample: Callable[[], TissueSample]) -> PreparedSegmenter:
        # Uses the configured mpp, not the view's true mpp, so that all scans get filters of the same size.
        return SEGMENTERS[self.segmenter].prepare_segmenter(read_sample, self.mpp, self.weights)
