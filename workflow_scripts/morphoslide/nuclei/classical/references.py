"""The reference library: statistics of annotated images, in colour ranks and blob responses."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from morphoslide.core import hdf5
from morphoslide.core.compiled import compile_kernel
from morphoslide.core.networks import Weights
from morphoslide.slides.sample import TissueSample


@dataclass(frozen=True)
class Mixture:
    weights: np.ndarray  # (components,)
    means: np.ndarray  # (components, dimensions)
    covariances: np.ndarray  # (components, dimensions, dimensions)

    def compute_log_density(self, points: np.ndarray) -> np.ndarray:
        """Return the log density at each row of `points`."""
        constants = np.log(self.weights) - np.linalg.slogdet(2 * np.pi * self.covariances)[1] / 2
        points = np.ascontiguousarray(points, np.float64)
        return _compute_log_density(points, self.means, np.linalg.inv(self.covariances), constants)


@dataclass(frozen=True)
class Prior:
    """The distributions of one feature in nuclei and in the background."""

    nucleus: Mixture
    background: Mixture

    def compute_log_odds(self, points: np.ndarray) -> np.ndarray:
        return self.nucleus.compute_log_density(points) - self.background.compute_log_density(points)


@compile_kernel
def _compute_log_density(
    points: np.ndarray, means: np.ndarray, precisions: np.ndarray, constants: np.ndarray
) -> np.ndarray:
    """Compute log sum_k exp(constant_k - (x - mean_k)' precision_k (x - mean_k) / 2) for each point x."""
    densities = np.empty(len(points))
    terms = np.empty(len(means))
    for i in range(len(points)):
        max_term = -np.inf
        total = 0.0
        for k in range(len(means)):
            distance = 0.0
            for a in range(means.shape[1]):
                for b in range(means.shape[1]):
                    distance += (
                        (points[i, a] - means[k, a]) * precisions[k, a, b] * (points[i, b] - means[k, b])
                    )
            terms[k] = constants[k] - distance / 2
            max_term = max(max_term, terms[k])
        for k in range(len(means)):
            total += np.exp(terms[k] - max_term)
        densities[i] = max_term + np.log(total)
    return densities


_FILE_KIND = "reference library"


@dataclass(frozen=True)
class Reference:
    """The images of one slide, patient or organ."""

    name: str
    ranks: np.ndarray  # `compute_colour_ranks` of its pixels
    histograms: np.ndarray  # `compute_channel_histograms` of its pixels
    colour: Prior  # of R, G, B
    blob: Prior  # of `compute_blob_response`


def write_references(path: Path, references: list[Reference]) -> None:
    stored = {str(index): _serialise_reference(reference) for index, reference in enumerate(references)}
    hdf5.save_values(path, _FILE_KIND, {"references": stored})


def _serialise_reference(reference: Reference) -> dict[str, Any]:
    def serialise_mixture(mixture: Mixture) -> dict[str, np.ndarray]:
        return {"weights": mixture.weights, "means": mixture.means, "covariances": mixture.covariances}

    priors = {
        name: {"nucleus": serialise_mixture(prior.nucleus), "background": serialise_mixture(prior.background)}
        for name, prior in (("colour", reference.colour), ("blob", reference.blob))
    }
    return {"name": reference.name, "ranks": reference.ranks, "histograms": reference.histograms, **priors}


def _deserialise_reference(stored: dict[str, Any]) -> Reference:
    def deserialise_prior(name: str) -> Prior:
        mixtures = stored[name]["nucleus"], stored[name]["background"]
        return Prior(
            *(Mixture(mixture["weights"], mixture["means"], mixture["covariances"]) for mixture in mixtures)
        )

    return Reference(
        stored["name"],
        stored["ranks"],
        stored["histograms"],
        deserialise_prior("colour"),
        deserialise_prior("blob"),
    )


@lru_cache(maxsize=1)  # called once for each example image
def read_references(library: Weights) -> list[Reference]:
    """Parse the references in `library`. MRGC uses them all, and SRCD the first."""
    with hdf5.open_file(Path(library.name), _FILE_KIND, content=library.content) as file:
        return list(map(_deserialise_reference, hdf5.read_value(file, "references").values()))


def select_tissue_pixels(sample: TissueSample) -> np.ndarray:
    """Return the tissue of `sample` as rows of R, G, B. Artefacts would shift every rank, and are omitted."""
    pairs = zip(sample.patches, sample.tissue, strict=True)
    return np.concatenate([patch.reshape(-1, 3).compress(tissue.ravel(), axis=0) for patch, tissue in pairs])


def compute_optical_density(values: np.ndarray) -> np.ndarray:
    """Convert `values`, from 0 to 255, to optical density. The offset of 8 limits noise in dark pixels."""
    return np.log(263 / (values + 8))


def compute_channel_histograms(pixels: np.ndarray) -> np.ndarray:
    """Return (3, 256) counts of `pixels`, which are uint8 rows of R, G, B."""
    return np.stack([np.bincount(channel, minlength=256) for channel in pixels.T])


def compute_colour_ranks(pixels: np.ndarray) -> np.ndarray:
    """Return (3, 256) mid-ranks, from 0 to 1, of each channel value among the distinct colours of `pixels`.

    Colours count once, however frequent. Matching pixel histograms would force the reference's fraction of
    nuclei onto the image, and so invent nuclei in necrosis.
    """
    is_present = np.zeros(2**24, np.bool_)
    is_present[pixels.astype(np.int32) @ np.array([2**16, 2**8, 1], np.int32)] = True
    # A pseudocount for every value keeps the ranks strictly increasing, so that they can be inverted.
    counts = compute_channel_histograms(np.flatnonzero(is_present)[:, None] >> (16, 8, 0) & 255) + 1e-3
    return (counts.cumsum(axis=1) - counts / 2) / counts.sum(axis=1, keepdims=True)


def build_colour_map(ranks: np.ndarray, reference_ranks: np.ndarray) -> np.ndarray:
    """Return a (3, 256) table that maps each channel value to the reference's value of the same rank."""
    return np.stack(
        [np.interp(ranks[channel], reference_ranks[channel], np.arange(256)) for channel in range(3)]
    )


BLOB_SIGMA_UM = 1.0


def compute_log_blue_ratio(rgb: np.ndarray, colours: np.ndarray) -> np.ndarray:
    """Compute log(1 + 100 B / (1 + R + G) * 256 / (1 + R + G + B)), after the colour map `colours`.

    Without the logarithm, one dark nucleus outweighs all its paler neighbours.
    """
    return cv2.log(_compute_ratio_plus_one(rgb, colours.astype(np.float32)))


def compute_blob_response(image: np.ndarray, mpp: float) -> np.ndarray:
    """Return sigma^2 times the Laplacian of Gaussian of `image`. Bright blobs respond negatively."""
    sigma = BLOB_SIGMA_UM / mpp
    return cv2.Laplacian(cv2.GaussianBlur(image, (0, 0), sigma), cv2.CV_32F, scale=sigma**2)


@compile_kernel
def _compute_ratio_plus_one(rgb: np.ndarray, colours: np.ndarray) -> np.ndarray:
    ratio = np.empty(rgb.shape[:2], np.float32)
    one = np.float32(1)
    for y in range(rgb.shape[0]):
        for x in range(rgb.shape[1]):
            red_green = one + colours[0, rgb[y, x, 0]] + colours[1, rgb[y, x, 1]]
            blue = colours[2, rgb[y, x, 2]]
            ratio[y, x] = one + np.float32(25600) * blue / (red_green * (red_green + blue))
    return ratio
