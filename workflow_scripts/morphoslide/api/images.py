"""Segment and measure the nuclei of an image that is held in memory."""

from numbers import Real

import cv2
import numpy as np
import pandas as pd

from morphoslide.api import ANALYSIS_MPP, PathLike, convert_optional_path
from morphoslide.core.errors import InputError
from morphoslide.core.grid import Grid, View
from morphoslide.extraction.block_processor import segment_window
from morphoslide.nuclei.columns import FEATURES
from morphoslide.nuclei.morphometry import measure_objects, select_owned_objects
from morphoslide.nuclei.objects import find_objects, resize_labels
from morphoslide.nuclei.outlines import trace_outlines
from morphoslide.nuclei.segmenters import (
    SEGMENTERS,
    SegmentationSettings,
    is_weights_file_supported,
    load_weights,
)
from morphoslide.nuclei.voronoi import compute_voronoi_sizes
from morphoslide.slides.detection import detect_tissue
from morphoslide.slides.reader import USABLE_MPP, open_array
from morphoslide.slides.sample import sample_tissue

_BLOCK_PX = 2048


def segment(
    rgb: np.ndarray, *, mpp: float, method: str = "unet", segmenter_file: PathLike | None = None
) -> np.ndarray:
    """Segment the nuclei of an H&E image, which is analysed at 0.5 um per pixel.

    `rgb` is uint8, (height, width, 3), or RGBA whose transparent parts count as glass. `mpp` is its pixel
    size in microns. `method` is unet, mrgc, srcd or otgr; `segmenter_file` replaces its bundled weights or
    references. Return int32 ids from 1, with 0 for background, of the image's height and width.
    Invalid input raises InputError, a ValueError.

    >>> from morphoslide.synthetic.render import render_field
    >>> rgb, _ = render_field("tumour", size_um=100, mpp=0.25)
    >>> morphoslide.segment(rgb, mpp=0.25).shape
    (400, 400)
    """
    if method not in SEGMENTERS:
        raise InputError(f"method is {method!r}; it must be one of {', '.join(SEGMENTERS)}.")
    rgb = convert_colour_image(rgb, mpp)
    slide = open_array(rgb, mpp)
    view = View.from_area(slide.area, ANALYSIS_MPP)
    weights_path = convert_optional_path(segmenter_file) if is_weights_file_supported(method) else None
    segmentation = SegmentationSettings(method, load_weights(method, weights_path), ANALYSIS_MPP)
    segmenter = segmentation.prepare_segmenter(lambda: sample_tissue(slide, detect_tissue(slide), view))
    grid = Grid(view, _BLOCK_PX, _BLOCK_PX)
    labels = np.zeros((view.height, view.width), np.int32)
    nucleus_count = 0
    for row, column in np.ndindex(grid.shape):
        box = grid.get_box(row, column)
        window, _, window_labels = segment_window(slide, view, box, segmenter)
        owned_ids = select_owned_objects(window_labels, window, box).ids
        new_ids = np.zeros(window_labels.max() + 1, np.int32)
        new_ids[owned_ids] = nucleus_count + 1 + np.arange(len(owned_ids))
        nucleus_count += len(owned_ids)
        target = labels[window.to_slices(view.box)]
        np.maximum(target, new_ids[window_labels], out=target)
    # The view holds whole pixels only, so it may stop just short of the image's far edges.
    height = min(round(view.height * view.downsample), rgb.shape[0])
    width = min(round(view.width * view.downsample), rgb.shape[1])
    labels = resize_labels(labels, (height, width))
    return np.pad(labels, ((0, rgb.shape[0] - height), (0, rgb.shape[1] - width)), mode="edge")


def measure(rgb: np.ndarray, labels: np.ndarray, *, mpp: float) -> pd.DataFrame:
    """Measure the centroid and 15 features of each object in `labels`, in a table indexed by its id.

    `rgb` is uint8 RGB, RGBA or grey, measured at its native pixel size of `mpp` microns. `labels` holds an
    integer id per pixel, 0 for background. `x` and `y` are pixels from the image's top left corner, so the
    first pixel's centre is (0.5, 0.5). Lengths are in um, areas in um^2 and `rotation` in radians.

    >>> labels = np.zeros((20, 20), int)
    >>> labels[4:8, 10:20] = 7
    >>> morphoslide.measure(np.zeros((20, 20, 3), np.uint8), labels, mpp=0.5)[["x", "y", "size"]]
           x    y  size
    id
    7   15.0  6.0  10.0
    """
    rgb = _convert_to_rgb(rgb, mpp)
    labels = np.asarray(labels)
    if labels.shape != rgb.shape[:2]:
        raise InputError(
            f"labels has shape {labels.shape}, but the image's height and width are {rgb.shape[:2]}."
        )
    if labels.dtype.kind not in "iu" or labels.min() < 0:
        raise InputError(
            f"labels must hold an integer id per nucleus, and none below 0; it is {labels.dtype}."
        )
    original_ids = None
    if labels.max() > labels.size:  # renumber, since the kernels allocate a slot per id
        original_ids = np.union1d(np.zeros(1, labels.dtype), labels)
        labels = np.searchsorted(original_ids, labels)
    labels = np.ascontiguousarray(labels, np.int32)
    objects = find_objects(labels)
    if len(objects) == 1:
        component_count = cv2.connectedComponents((labels > 0).view(np.uint8))[0] - 1
        if component_count > 2:
            raise InputError(
                f"labels gives {component_count} separate objects one id, like a mask. "
                "Give each nucleus a distinct id."
            )
    features = measure_objects(rgb, labels, objects, trace_outlines(labels, objects), mpp)
    features[:, FEATURES.index("voronoi_size")] = compute_voronoi_sizes(
        objects.centroids, rgb.shape[1], rgb.shape[0], mpp
    )
    index = pd.Index(objects.ids if original_ids is None else original_ids[objects.ids], name="id")
    columns = dict(zip(("x", "y", *FEATURES), (*objects.centroids.T, *features.T), strict=True))
    return pd.DataFrame(columns, index=index)


def convert_colour_image(image: np.ndarray, mpp: float | None) -> np.ndarray:
    """Validate `image` and `mpp`, and return contiguous RGB. A grey `image` is an InputError."""
    if np.ndim(image) == 2:
        raise InputError("The image is grey. Nuclei are found by their stain, so this needs RGB.")
    return _convert_to_rgb(image, mpp)


def _convert_to_rgb(image: np.ndarray, mpp: float | None) -> np.ndarray:
    image = np.asarray(image)
    min_mpp, max_mpp = USABLE_MPP
    if not isinstance(mpp, Real) or not min_mpp <= mpp <= max_mpp:
        raise InputError(
            f"mpp is {mpp!r}; it must be the pixel size in microns, from {min_mpp} to {max_mpp}. "
            "A 20x scan has about 0.5, and a 40x scan 0.25."
        )
    if image.dtype != np.uint8:
        raise InputError(f"The image is {image.dtype}; it must be uint8, with values from 0 to 255.")
    if image.ndim == 2:
        image = np.dstack([image] * 3)
    if image.ndim != 3 or image.shape[2] not in (3, 4) or not image.size:
        raise InputError(
            f"The image has shape {image.shape}; it must be (height, width, 3), or 4 with alpha."
        )
    if image.shape[2] == 4:  # composite over white
        alpha = image[..., 3:].astype(np.uint16)
        image = 255 - ((255 - image[..., :3]) * alpha // 255).astype(np.uint8)
    return np.ascontiguousarray(image)
