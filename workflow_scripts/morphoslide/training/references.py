"""Fit the reference library from annotated images."""

from collections import defaultdict
from collections.abc import Iterable

import cv2
import numpy as np
from sklearn.mixture import GaussianMixture

from morphoslide.core.errors import InputError
from morphoslide.nuclei.classical.references import (
    Mixture,
    Prior,
    Reference,
    compute_blob_response,
    compute_channel_histograms,
    compute_colour_ranks,
    compute_log_blue_ratio,
)
from morphoslide.training.annotated_images import AnnotatedImage

FITTING_MPP = 0.5
COLOUR_COMPONENT_COUNT = 4
BLOB_COMPONENT_COUNT = 3
# The most pixels that one Gaussian mixture is fitted on.
MAX_PIXEL_COUNT = 10_000
# The fewest nuclear pixels, and the fewest background pixels, that a reference needs.
MIN_PIXEL_COUNT = 500
_IDENTITY_COLOUR_MAP = np.tile(np.arange(256, dtype=np.float32), (3, 1))


def fit_references(images: Iterable[AnnotatedImage]) -> list[Reference]:
    """Fit one reference for each group of `images`, in the order that the groups first appear."""
    groups = defaultdict(list)
    for image in images:
        groups[image.group or image.name].append(_extract_pixel_features(image))
    return [
        _fit_reference(name, *map(np.concatenate, zip(*parts, strict=True))) for name, parts in groups.items()
    ]


def _extract_pixel_features(image: AnnotatedImage) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the colour, blob response and nuclear label of each pixel of `image`, at FITTING_MPP."""
    height, width = (max(1, round(side * image.mpp / FITTING_MPP)) for side in image.labels.shape)
    rgb = cv2.resize(image.rgb, (width, height), interpolation=cv2.INTER_AREA)
    nuclear = cv2.resize((image.labels > 0).astype(np.float32), (width, height), interpolation=cv2.INTER_AREA)
    response = compute_blob_response(compute_log_blue_ratio(rgb, _IDENTITY_COLOUR_MAP), FITTING_MPP)
    return rgb.reshape(-1, 3), response.reshape(-1, 1), nuclear.ravel() > 0.5


def _fit_reference(name: str, pixels: np.ndarray, responses: np.ndarray, nuclear: np.ndarray) -> Reference:
    if min(nuclear.sum(), (~nuclear).sum()) < MIN_PIXEL_COUNT:
        raise InputError(
            f"Reference {name!r} has {nuclear.sum() * FITTING_MPP**2:.0f} um^2 of nuclei and "
            f"{(~nuclear).sum() * FITTING_MPP**2:.0f} of background; each needs "
            f"{MIN_PIXEL_COUNT * FITTING_MPP**2:.0f}. Outline more, or give several images one `group`."
        )
    if pixels[nuclear, 0].mean() >= pixels[~nuclear, 0].mean():
        raise InputError(
            f"The nuclei of reference {name!r} are no darker in red than the rest. Do its labels belong to "
            "its images, and is 0 the background?"
        )

    def fit_prior(values: np.ndarray, component_count: int, min_variance: float) -> Prior:
        return Prior(
            *(_fit_mixture(values[mask], component_count, min_variance) for mask in (nuclear, ~nuclear))
        )

    return Reference(
        name,
        compute_colour_ranks(pixels),
        compute_channel_histograms(pixels),
        fit_prior(pixels, COLOUR_COMPONENT_COUNT, 4.0),
        fit_prior(responses, BLOB_COMPONENT_COUNT, 1e-5),
    )


def _fit_mixture(values: np.ndarray, component_count: int, min_variance: float) -> Mixture:
    sample = np.random.default_rng(0).choice(values, min(len(values), MAX_PIXEL_COUNT), replace=False)
    model = GaussianMixture(component_count, reg_covar=min_variance, init_params="k-means++", random_state=0)
    model.fit(sample.astype(np.float64))
    return Mixture(model.weights_, model.means_, model.covariances_)
