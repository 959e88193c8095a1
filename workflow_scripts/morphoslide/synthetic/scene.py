"""Generate scenes: regions, nuclei and stains, in microns so that they can be rendered at any resolution."""

from dataclasses import dataclass

import cv2
import numpy as np
import pandas as pd
from scipy.spatial import KDTree

REGION_MPP = 2.0
CLASSES = ("tumour", "necrosis", "stroma")
CLASS_CODES = {name: code for code, name in enumerate(("glass", *CLASSES))}


def generate_uniform_regions(label: str, size_um: float) -> np.ndarray:
    """Return a square map at REGION_MPP that is filled with the code of `label`, a class or "glass"."""
    side = round(size_um / REGION_MPP)
    return np.full((side, side), CLASS_CODES[label], np.uint8)


def generate_curved_regions(size_um: float, *, necrosis: float, tumour: float, seed: int) -> np.ndarray:
    """Return a map of a rounded section on glass. `necrosis` and `tumour` are fractions, the rest stroma."""
    rng = np.random.default_rng(seed)
    regions = generate_uniform_regions("glass", size_um)
    axis = np.abs(np.linspace(-1, 1, len(regions)))
    radius = (axis[:, None] ** 4 + axis**4) ** 0.25
    tissue = radius + 0.03 * np.tanh(generate_smooth_field(regions.shape, 7, rng)) < 0.92
    # The two random fields are correlated, so that necrosis tends to lie within tumour.
    necrosis_field = generate_smooth_field(regions.shape, 3, rng) + 0.2 * generate_smooth_field(
        regions.shape, 8, rng
    )
    tumour_field = necrosis_field + 0.8 * generate_smooth_field(regions.shape, 4, rng)
    regions[tissue] = CLASS_CODES["stroma"]
    for label, fraction, field in (("necrosis", necrosis, necrosis_field), ("tumour", tumour, tumour_field)):
        stroma_pixels = np.flatnonzero(regions == CLASS_CODES["stroma"])
        highest = np.argsort(-field.flat[stroma_pixels])[: round(fraction * tissue.sum())]
        regions.flat[stroma_pixels[highest]] = CLASS_CODES[label]
    return regions


def generate_necrotic_foci(per_side: int, diameter_um: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a map of tumour with `per_side`^2 discs of necrosis, and their centres (x, y) in microns."""
    spacing = 2.5 * diameter_um
    regions = generate_uniform_regions("tumour", per_side * spacing)
    shifts = np.random.default_rng(seed).uniform(0.4, 0.6, (per_side**2, 2))
    centres = (np.indices((per_side, per_side)).reshape(2, -1).T + shifts) * spacing
    y, x = (np.indices(regions.shape) + 0.5) * REGION_MPP
    for centre_x, centre_y in centres:
        regions[np.hypot(x - centre_x, y - centre_y) < diameter_um / 2] = CLASS_CODES["necrosis"]
    return regions, centres


def compute_class_fractions(regions: np.ndarray) -> dict[str, float]:
    """Return each class's fraction of the tissue in `regions`."""
    return {
        label: float(np.sum(regions == CLASS_CODES[label]) / np.count_nonzero(regions)) for label in CLASSES
    }


def generate_smooth_field(shape: tuple[int, ...], knot_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return standard normal values on a square grid of `knot_count`, interpolated bicubically to `shape`."""
    values = rng.standard_normal((knot_count, knot_count), np.float32)
    return cv2.resize(values, (shape[1], shape[0]), interpolation=cv2.INTER_CUBIC)


HAEMATOXYLIN = (0.65, 0.70, 0.29)
EOSIN = (0.14, 0.93, 0.33)
# An outline departs from its ellipse by up to this fraction of the radius.
LOBE_AMPLITUDE = 0.06


@dataclass(frozen=True)
class Population:
    """The distribution of one cell type's nuclei in one tissue class."""

    label: str
    cell_type: str
    attempts_per_mm2: int  # those that would overlap an earlier nucleus are dropped
    radius_um: float
    elongation: tuple[float, float]
    haematoxylin: float
    angle_sigma: float  # the standard deviation of orientations around the fibre angle, in radians


POPULATIONS = (
    Population("tumour", "epithelial", 16000, 4.1, (1.0, 1.5), 1.15, 3.0),
    Population("necrosis", "epithelial", 700, 2.2, (1.0, 1.3), 1.6, 3.0),
    Population("stroma", "stromal", 1100, 3.0, (2.0, 3.2), 1.25, 0.2),
    Population("tumour", "lymphocyte", 400, 2.6, (1.0, 1.15), 2.0, 3.0),
    Population("stroma", "lymphocyte", 400, 2.6, (1.0, 1.15), 2.0, 3.0),
)


@dataclass(frozen=True)
class Scene:
    regions: np.ndarray
    # Row i has label i + 1: x, y, semi-axes major and minor (um), angle, haematoxylin, phase of the lobes,
    # and cell_type.
    nuclei: pd.DataFrame
    stains: np.ndarray  # optical density in R, G and B of a unit of haematoxylin and of eosin
    glass: np.ndarray
    fibre_angle: float
    seed: int


def make_scene(regions: np.ndarray, *, seed: int = 0, nuclei: bool = True, inflammation: float = 1) -> Scene:
    """Fill a map of regions with nuclei that never overlap, and stain it as one laboratory might.

    `inflammation` multiplies the number of lymphocytes.
    """
    rng = np.random.default_rng(seed)
    hues = np.array([HAEMATOXYLIN, EOSIN]) + rng.uniform(-0.03, 0.03, (2, 3))
    stains = hues * rng.uniform(0.88, 1.12, (2, 1))
    glass = rng.uniform(240, 246, 3)
    fibre_angle = rng.uniform(0, np.pi)
    candidates = pd.concat(
        _sample_candidates(
            regions, population, inflammation if population.cell_type == "lymphocyte" else 1, fibre_angle, rng
        )
        for population in POPULATIONS
    )
    selected = candidates[_select_non_overlapping(candidates) & nuclei].reset_index(drop=True)
    return Scene(regions, selected, stains, glass, fibre_angle, seed)


def _sample_candidates(
    regions: np.ndarray,
    population: Population,
    density_factor: float,
    fibre_angle: float,
    rng: np.random.Generator,
) -> pd.DataFrame:
    # Nuclei stay inside their region, or it would appear larger than in the ground truth.
    disc = cv2.getStructuringElement(
        cv2.MORPH_ELLIPSE, (2 * round(population.radius_um / REGION_MPP) + 1,) * 2
    )
    pixels = np.flatnonzero(cv2.erode((regions == CLASS_CODES[population.label]).view(np.uint8), disc))
    count = round(density_factor * population.attempts_per_mm2 * len(pixels) * (REGION_MPP / 1000) ** 2)
    row, column = np.divmod(rng.choice(pixels, count), regions.shape[1])
    radius = population.radius_um * rng.uniform(0.82, 1.22, count)
    stretch = np.sqrt(rng.uniform(*population.elongation, count))
    return pd.DataFrame(
        {
            "x": (column + rng.random(count)) * REGION_MPP,
            "y": (row + rng.random(count)) * REGION_MPP,
            "major": radius * stretch,
            "minor": radius / stretch,
            "angle": rng.normal(fibre_angle, population.angle_sigma, count),
            "haematoxylin": population.haematoxylin * rng.uniform(0.85, 1.2, count),
            "phase": rng.uniform(0, 2 * np.pi, count),
            "cell_type": population.cell_type,
        }
    )


def _select_non_overlapping(nuclei: pd.DataFrame) -> np.ndarray:
    """Return the mask of a greedy selection, which drops nuclei that could touch an earlier selected one."""
    centres = nuclei[["x", "y"]].to_numpy()
    radii = nuclei["major"].to_numpy() * (1 + LOBE_AMPLITUDE)
    earlier, later = KDTree(centres).query_pairs(2 * radii.max(initial=0), output_type="ndarray").T
    touching = np.linalg.norm(centres[earlier] - centres[later], axis=1) < radii[earlier] + radii[later]
    is_selected = np.ones(len(nuclei), bool)
    while True:
        is_unblocked = np.bincount(later[touching & is_selected[earlier]], minlength=len(nuclei)) == 0
        if np.array_equal(is_unblocked, is_selected):
            return is_selected
        is_selected = is_unblocked
