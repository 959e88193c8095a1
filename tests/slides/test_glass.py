"""Glass is never tissue, with or without a mask. Images are at 1 um a pixel, and the map at 10."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import shapely
from scipy.spatial import KDTree

from morphoslide.annotations.placement import Mask
from morphoslide.slides.detection import detect_tissue
from morphoslide.slides.reader import open_array
from morphoslide.slides.tissue_map import Material
from morphoslide.synthetic.render import render_field

GLASS = 243
SIDE_UM = 1600
SECTION = shapely.box(300, 300, 1300, 1300)
LOOSE_OUTLINE = shapely.box(50, 50, 1550, 1550)
TUMOUR = np.pad(
    render_field("tumour", size_um=200, mpp=1, seed=0)[0], ((0, 1400), (0, 1400), (0, 0)), "symmetric"
)


def rasterise_geometry(geometry):
    y, x = np.indices((SIDE_UM, SIDE_UM)) + 0.5
    shapely.prepare(geometry)
    return shapely.contains_xy(geometry, x, y)


def render_section(geometry, tissue=TUMOUR):
    return np.where(rasterise_geometry(geometry)[..., None], tissue, float(GLASS))


def render_fat(membrane_colour):
    centres = np.random.default_rng(0).uniform(0, SIDE_UM, (560, 2))
    distances = KDTree(centres).query(np.indices((SIDE_UM, SIDE_UM)).T, 2)[0]
    return np.where(np.diff(distances) < 2, membrane_colour, GLASS)


def detect_with_noise(rgb, outline=None, noise=1.5):
    noisy = rgb + np.random.default_rng(0).normal(0, noise, rgb.shape)
    slide = open_array(noisy.round().clip(0, 255).astype(np.uint8), 1)
    return detect_tissue(slide, mask=outline and Mask(Path("mask.geojson"), outline))


def measure_area_um2(tissue_map):
    return tissue_map.compute_area_mm2(Material.TISSUE) * 1e6


@pytest.mark.parametrize("noise", [0, 4])
@pytest.mark.parametrize("width_um", [40, 55])
def test_glass_in_the_bend_of_a_strip_is_not_tissue(noise, width_um):
    x = np.linspace(40, 860)
    strip = shapely.linestrings(x, 470 - 400 * np.sin((x - 40) / 820 * np.pi)).buffer(width_um / 2)
    tissue_map = detect_with_noise(render_section(strip)[:550, :900] * 240 / GLASS, noise=noise)
    assert measure_area_um2(tissue_map) == pytest.approx(strip.area, rel=0.1)


@pytest.mark.parametrize("noise", [0, 4])
def test_glass_inside_a_ring_is_not_tissue(noise):
    ring = shapely.Point(250, 250).buffer(150).exterior.buffer(28)
    tissue_map = detect_with_noise(render_section(ring)[:500, :500], noise=noise)
    assert measure_area_um2(tissue_map) == pytest.approx(ring.area, rel=0.1)


@pytest.mark.parametrize(
    "gap",
    [
        shapely.LineString([(700, 200), (900, 800), (750, 1400)]).buffer(30),
        shapely.LineString([(650, 700), (800, 760), (900, 700)]).buffer(25),
    ],
    ids=["between fragments", "enclosed tear"],
)
def test_gap_is_not_tissue(gap):
    tissue_map = detect_with_noise(render_section(SECTION - gap))
    assert not tissue_map.tissue[rasterise_geometry(gap.buffer(-10))[5::10, 5::10]].any()
    assert measure_area_um2(tissue_map) == pytest.approx((SECTION - gap).area, rel=0.01)


def test_scattered_fat_cells_and_pale_mucus_stay_tissue():
    cells = shapely.union_all([shapely.Point(x, 500).buffer(x / 20) for x in range(450, 1200, 170)])
    rgb = render_section(SECTION - cells)
    rgb[800:860, 600:900] = (226, 224, 238)
    assert detect_with_noise(rgb).tissue[31:129, 31:129].all()


@pytest.mark.parametrize("tint", [(1, 1, 1), (0.97, 0.93, 0.82)])
def test_loose_mask_counts_only_the_tissue_inside_it(tint):
    rgb = render_section(SECTION)
    # Dust and a shadow on the glass.
    for x, y in np.random.default_rng(0).integers((60, 60), (240, 1500), (40, 2)).tolist():
        cv2.circle(rgb, (x, y), 3, (150, 150, 150), -1)
    rgb[1400:] *= 0.93
    outline = shapely.box(50, 50, 800, 1550)
    tissue_map = detect_with_noise(rgb * tint, outline)
    assert measure_area_um2(tissue_map) == pytest.approx((SECTION & outline).area, rel=0.01)


def test_traced_mask_does_not_count_a_cavity():
    cavity = shapely.box(600, 600, 900, 900)
    tissue_map = detect_with_noise(render_section(SECTION - cavity), SECTION)
    assert measure_area_um2(tissue_map) == pytest.approx((SECTION - cavity).area, rel=0.01)


def test_mask_on_bare_glass_has_no_tissue():
    assert not detect_with_noise(render_section(SECTION), shapely.box(20, 20, 250, 1500)).tissue.any()


@pytest.mark.parametrize("ink", [(40, 140, 80), (215, 40, 70), (30, 30, 35)])
def test_loose_mask_excludes_pen_and_folds(ink):
    rgb = render_section(SECTION)
    rgb[760:830, 300:1300] *= (TUMOUR[100:170, :1000] / GLASS) * (TUMOUR[700:770, :1000] / GLASS)
    rgb[80:230, 200:1400] = ink
    automatic = detect_with_noise(rgb)
    assert {Material.PEN, Material.FOLD} <= set(np.unique(automatic.materials))
    np.testing.assert_array_equal(detect_with_noise(rgb, LOOSE_OUTLINE).materials, automatic.materials)


def test_traced_mask_excludes_ink_on_glass():
    rgb = render_section(SECTION)
    rgb[150:300, 300:1300] = (40, 140, 80)
    assert not detect_with_noise(rgb, shapely.box(300, 150, 1300, 1300)).tissue[:29].any()


@pytest.mark.parametrize("outline", [SECTION, LOOSE_OUTLINE], ids=["traced", "loose"])
def test_mask_restores_blood_that_was_misclassified_as_pen(outline):
    rgb = render_section(SECTION)
    rgb[650:900, 450:1150] = (215, 40, 70)
    assert detect_with_noise(rgb).compute_area_mm2(Material.PEN) > 0.15
    assert measure_area_um2(detect_with_noise(rgb, outline)) == pytest.approx(SECTION.area, rel=0.01)


def test_traced_mask_restores_pale_fat_that_detection_missed():
    rgb = render_section(SECTION, render_fat((228, 226, 228)))
    assert measure_area_um2(detect_with_noise(rgb)) < 0.5 * SECTION.area
    assert measure_area_um2(detect_with_noise(rgb, SECTION)) > 0.9 * SECTION.area
