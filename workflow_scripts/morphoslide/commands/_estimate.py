"""Estimate the CPU time and disk space of a study's first run on this machine."""

import time
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
import simplejpeg

from morphoslide.commands._check_slides import CheckedSlide
from morphoslide.core.grid import Box
from morphoslide.extraction.tissue_network import TissueNetwork
from morphoslide.nuclei import unet
from morphoslide.nuclei.segmenters import SegmentationSettings
from morphoslide.workflow.study_config import StudyConfig

# All times are CPU seconds on the reference processor of docs/benchmarks.md. PROBE_SECONDS is its time to
# decode the JPEG in `_probe_processor`.
PROBE_SECONDS = 0.0100
# By segmenter, for each million pixels of tissue at the analysis resolution, without network inference.
SECONDS_PER_MEGAPIXEL = {"unet": 0.06, "mrgc": 0.17, "srcd": 0.09, "otgr": 0.09, "imported": 0.08, "": 0.045}
# For each million pixels at the scan's resolution.
SECONDS_PER_SCANNED_MEGAPIXEL = 0.004
SECONDS_PER_SLIDE = 2  # its jobs' overhead
SECONDS_PER_STUDY = 5  # Snakemake and the cohort's steps
SECONDS_TO_TRAIN = 12  # including the evaluation
# The ragged edge of a section of A mm^2 costs as much as EDGE_FACTOR * sqrt(A) mm^2.
EDGE_FACTOR = 1.5
MEGABYTES_PER_MM2 = 1.2
MEGABYTES_PER_SLIDE = 4
# Used if no tissue was detected on any slide.
DEFAULT_TISSUE_FRACTION = 0.3
_PROBE_PX = 1000
_PROBE_MM2 = 0.25  # the area of a square of `_PROBE_PX` at 0.5 microns per pixel


def estimate_cost(study: StudyConfig, slides: list[CheckedSlide], examples_mm2: float) -> list[str]:
    """Return the summary's lines. A slide without tissue detection gets the others' fraction of tissue."""
    areas = [slide.area for slide in slides if slide.area]
    scan_mpp = np.array([area.mpp for area in areas])
    scanned_mm2 = np.array([area.width * area.height * (area.mpp / 1000) ** 2 for area in areas])
    detected_mm2 = np.array([slide.tissue_mm2 or 0.0 for slide in slides if slide.area])
    is_detected = detected_mm2 > 0
    tissue_fraction = DEFAULT_TISSUE_FRACTION
    if is_detected.any():
        tissue_fraction = detected_mm2.sum() / scanned_mm2[is_detected].sum()
    tissue_mm2 = np.where(is_detected, detected_mm2, tissue_fraction * scanned_mm2)
    processed_mm2 = tissue_mm2 + np.minimum(EDGE_FACTOR * np.sqrt(tissue_mm2), tissue_mm2)
    total_tissue_mm2 = examples_mm2 + tissue_mm2.sum()
    total_processed_mm2 = examples_mm2 + processed_mm2.sum()

    mpp = study.method.grid.get_grid_spacing(study.settings.mpp, 0)[0]
    reference_seconds = SECONDS_PER_MEGAPIXEL[study.segmenter] * total_processed_mm2 / mpp**2
    reference_seconds += SECONDS_PER_SCANNED_MEGAPIXEL * (processed_mm2 / scan_mpp**2).sum()
    reference_seconds += SECONDS_PER_SLIDE * len(slides) + SECONDS_PER_STUDY
    reference_seconds += SECONDS_TO_TRAIN if study.trains else 0
    slowdown, network_seconds = _probe_processor(study.get_segmentation(study.segmenter))
    seconds = slowdown * reference_seconds + network_seconds * total_processed_mm2 / _PROBE_MM2
    megabytes = MEGABYTES_PER_MM2 * total_tissue_mm2 + MEGABYTES_PER_SLIDE * (len(slides) + 1)

    duration = f"{seconds / 3600:.1f} CPU hours" if seconds > 7200 else f"{seconds / 60:.1f} CPU minutes"
    disk_space = f"{megabytes / 1000:.1f} GB" if megabytes > 1000 else f"{megabytes:.0f} MB"
    basis = ""
    if is_detected.sum() < len(slides):
        basis = f", extrapolated from {is_detected.sum()} of {len(slides)} slides (--all measures each)"
    return [
        "",
        f"Tissue: {total_tissue_mm2:,.1f} mm^2{basis}.",
        f"Estimate for a first run: {duration}, shared among the cores, and {disk_space} of disk.",
    ]


def _probe_processor(segmentation: SegmentationSettings) -> tuple[float, float]:
    """Return this processor's slowdown against the reference, and its networks' seconds for `_PROBE_MM2`.

    The two are timed separately, since a processor without VNNI is slower only at the networks.
    """
    window_px = _PROBE_PX + 96
    box = Box(0, 0, _PROBE_PX, _PROBE_PX)
    window = Box(0, 0, window_px, window_px)
    rgb = np.random.default_rng(0).integers(160, 200, (window_px, window_px, 3), np.uint8)
    tissue_network = TissueNetwork(segmentation.network)
    network_seconds = _time_call(partial(tissue_network.run_inference, rgb, window, box, 40))
    if segmentation.segmenter == "unet":
        session = unet.open_unet(segmentation.weights)
        network_seconds += _time_call(partial(session.run, None, {"rgb": rgb[None]}))
    decode_seconds = _time_call(partial(simplejpeg.decode_jpeg, simplejpeg.encode_jpeg(rgb)))
    return decode_seconds / PROBE_SECONDS, network_seconds


def _time_call(function: Callable[[], object]) -> float:
    return min(timeit.repeat(function, timer=time.thread_time, number=1, repeat=4))
