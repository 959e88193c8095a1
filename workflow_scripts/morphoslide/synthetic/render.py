"""Render a synthetic scene as an H&E image with instance labels."""

import cv2
import numpy as np

from morphoslide.core.compiled import compile_kernel
from morphoslide.synthetic.scene import (
    CLASS_CODES,
    LOBE_AMPLITUDE,
    REGION_MPP,
    Scene,
    generate_smooth_field,
    generate_uniform_regions,
    make_scene,
)

EDGE_UM = 0.7
NUCLEAR_EOSIN = 0.25
SENSOR_NOISE = 1.5  # the standard deviation, in 8-bit intensity levels
NOISE_TILE_PX = 251


def render_field(
    label: str, *, size_um: float = 250, mpp: float = 0.5, seed: int = 0, nuclei: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Return `render_scene` of a square image filled with `label`: tumour, necrosis, stroma or glass."""
    return render_scene(make_scene(generate_uniform_regions(label, size_um), seed=seed, nuclei=nuclei), mpp)


def render_scene(scene: Scene, mpp: float) -> tuple[np.ndarray, np.ndarray]:
    """Return a uint8 RGB image at `mpp`, and int32 labels in which row i of `scene.nuclei` has id i + 1."""
    rng = np.random.default_rng(scene.seed)
    height, width = (round(side * REGION_MPP / mpp) for side in scene.regions.shape)
    interpolation = cv2.INTER_AREA if mpp > TEXTURE_MPP else cv2.INTER_LINEAR
    concentrations = cv2.resize(render_background(scene, rng), (width, height), interpolation=interpolation)
    labels = np.zeros((height, width), np.int32)
    chromatin = 0.13 * generate_grain(rng, 0.45, 0.45) + 0.08 * generate_grain(rng, 1.0, 1.0)
    nuclei = np.array(scene.nuclei.drop(columns="cell_type"), float, order="C")
    _rasterise_nuclei(concentrations, labels, nuclei, chromatin, float(mpp))
    transmission = np.exp(-np.arange(256)[:, None] / 100 * scene.stains[:, None])
    noise = rng.normal(0, SENSOR_NOISE, (NOISE_TILE_PX, NOISE_TILE_PX, 3))
    return _apply_beer_lambert(concentrations, scene.glass * transmission[0], transmission[1], noise), labels


@compile_kernel
def _rasterise_nuclei(
    concentrations: np.ndarray, labels: np.ndarray, nuclei: np.ndarray, chromatin: np.ndarray, mpp: float
) -> None:
    """Rasterise `nuclei` into `concentrations` and `labels`, in place.

    A nucleus is r < 1 + LOBE_AMPLITUDE cos(3t + phase), in polar coordinates that make its ellipse a unit
    circle. Its stain fades out over EDGE_UM, and is densest at the membrane.
    """
    for index in range(len(nuclei)):
        x, y, major, minor, angle, haematoxylin, phase = nuclei[index]
        cos = np.cos(angle)
        sin = np.sin(angle)
        lobe_cos = np.cos(phase)
        lobe_sin = np.sin(phase)
        radius = major * (1 + LOBE_AMPLITUDE + EDGE_UM / minor / 2)
        left = max(0, int((x - radius) / mpp))
        right = min(labels.shape[1], int((x + radius) / mpp) + 1)
        top = max(0, int((y - radius) / mpp))
        bottom = min(labels.shape[0], int((y + radius) / mpp) + 1)
        for row in range(top, bottom):
            for column in range(left, right):
                pixel_x = (column + 0.5) * mpp
                pixel_y = (row + 0.5) * mpp
                u = ((pixel_x - x) * cos + (pixel_y - y) * sin) / major
                v = ((pixel_y - y) * cos - (pixel_x - x) * sin) / minor
                r = np.sqrt(u * u + v * v) + 1e-9
                lobes = (lobe_cos * u * (u * u - 3 * v * v) - lobe_sin * v * (3 * u * u - v * v)) / r**3
                depth = (1 + LOBE_AMPLITUDE * lobes - r) * minor
                if depth < -EDGE_UM / 2:
                    continue
                if depth > 0:
                    labels[row, column] = index + 1
                alpha = min(1.0, 0.5 + depth / EDGE_UM)
                clumps = chromatin[
                    int(pixel_y / TEXTURE_MPP) % len(chromatin), int(pixel_x / TEXTURE_MPP) % len(chromatin)
                ]
                density = min(2.55, haematoxylin * (0.88 + clumps + 0.22 * max(0.0, 1 - depth / 1.5)))
                concentrations[row, column, 0] = (1 - alpha) * concentrations[
                    row, column, 0
                ] + alpha * 100 * density
                concentrations[row, column, 1] = (1 - alpha) * concentrations[
                    row, column, 1
                ] + alpha * 100 * NUCLEAR_EOSIN


@compile_kernel
def _apply_beer_lambert(
    concentrations: np.ndarray, haematoxylin: np.ndarray, eosin: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """Return RGB: the product of the `haematoxylin` and `eosin` transmission tables, plus tiled `noise`."""
    rgb = np.empty((concentrations.shape[0], concentrations.shape[1], 3), np.uint8)
    for row in range(concentrations.shape[0]):
        for column in range(concentrations.shape[1]):
            haematoxylin_level = concentrations[row, column, 0]
            eosin_level = concentrations[row, column, 1]
            for channel in range(3):
                intensity = haematoxylin[haematoxylin_level, channel] * eosin[eosin_level, channel]
                intensity += noise[row % NOISE_TILE_PX, column % NOISE_TILE_PX, channel]
                rgb[row, column, channel] = min(255.0, max(0.0, intensity + 0.5))
    return rgb


TEXTURE_MPP = 0.5
TILE_PX = 256
WARP_WAVELENGTH_UM = 60


def generate_grain(rng: np.random.Generator, sigma_x_um: float, sigma_y_um: float) -> np.ndarray:
    """Return a periodic tile of unit-variance noise, smoothed with `sigma_x_um` and `sigma_y_um`."""
    y_frequencies = np.fft.fftfreq(TILE_PX, TEXTURE_MPP)[:, None]
    x_frequencies = np.fft.rfftfreq(TILE_PX, TEXTURE_MPP)
    gain = np.exp(-2 * np.pi**2 * ((x_frequencies * sigma_x_um) ** 2 + (y_frequencies * sigma_y_um) ** 2))
    noise = np.fft.irfft2(np.fft.rfft2(rng.standard_normal((TILE_PX, TILE_PX))) * gain)
    return ((noise - noise.mean()) / noise.std()).astype(np.float32)


def render_background(scene: Scene, rng: np.random.Generator) -> np.ndarray:
    """Return the haematoxylin and eosin concentrations of `scene` without nuclei, x 100, at TEXTURE_MPP."""
    zoom = REGION_MPP / TEXTURE_MPP
    codes = cv2.resize(scene.regions, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_NEAREST)
    coordinates = cv2.resize(_compute_texture_coordinates(scene, rng), None, fx=zoom, fy=zoom)
    concentrations = np.zeros((*codes.shape, 2), np.uint8)
    for label, generate_texture in (
        ("tumour", _generate_cytoplasm),
        ("necrosis", _generate_debris),
        ("stroma", _generate_collagen),
    ):
        tile = np.clip(100 * np.dstack(generate_texture(rng)), 0, 255).astype(np.uint8)
        mask = codes == CLASS_CODES[label]
        if mask.any():
            warped = cv2.remap(tile, coordinates, np.empty(0), cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)
            cv2.copyTo(warped, mask.view(np.uint8), concentrations)
    return concentrations


def _compute_texture_coordinates(scene: Scene, rng: np.random.Generator) -> np.ndarray:
    """Return each region pixel's texture coordinates, warped to bend the fibres and hide the tiling."""
    shape = scene.regions.shape
    y, x = np.indices(shape, np.float32) * REGION_MPP
    cos = float(np.cos(scene.fibre_angle))
    sin = float(np.sin(scene.fibre_angle))
    knot_count = max(2, round(max(shape) * REGION_MPP / WARP_WAVELENGTH_UM))
    x_warp, y_warp = (
        0.12 * WARP_WAVELENGTH_UM * generate_smooth_field(shape, knot_count, rng) for _ in range(2)
    )
    return np.dstack([x * cos + y * sin + x_warp, y * cos - x * sin + y_warp]) / TEXTURE_MPP


def _generate_cytoplasm(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    clefts = np.exp(-((generate_grain(rng, 5, 5) / 0.18) ** 2))
    density = (1 - 0.4 * clefts) * (
        1 + 0.1 * generate_grain(rng, 2.5, 2.5) + 0.09 * generate_grain(rng, 0.5, 0.5)
    )
    return 0.24 * density, 0.36 * density


def _generate_debris(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    ghosts = np.tanh(generate_grain(rng, 2.2, 2.2) + 0.7)
    density = 0.86 + 0.26 * ghosts + 0.15 * generate_grain(rng, 0.6, 0.6)
    dust = np.maximum(generate_grain(rng, 0.5, 0.5) - 2.5, 0)
    return 0.09 * density + 0.6 * dust, 0.62 * density


def _generate_collagen(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    bundles = np.tanh(1.2 * generate_grain(rng, 12, 1.1) + 0.6)
    density = 0.85 + 0.4 * bundles + 0.13 * generate_grain(rng, 4, 0.4) + 0.05 * generate_grain(rng, 0.5, 0.5)
    return 0.07 * density, 0.42 * density
