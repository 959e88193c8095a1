import subprocess
import sys

import cv2
import numpy as np
import pytest
import shapely
from scipy.spatial import KDTree

from morphoslide.annotations.placement import Mask
from morphoslide.core.grid import View
from morphoslide.slides.detection import detect_tissue
from morphoslide.slides.reader import open_array, open_slide
from morphoslide.slides.sample import sample_tissue
from morphoslide.slides.stain import describe_stain
from morphoslide.slides.tissue_map import Material, TissueMap
from morphoslide.synthetic.aperio import write_aperio
from morphoslide.synthetic.render import render_field
from slide_files import corrupt_tile, drop_tile, write_leica, write_tiled

# At 1 um a pixel, so that pixels are microns and a pixel of the map is ten of them.
TUMOUR, STROMA, NECROSIS = (
    np.pad(render_field(kind, size_um=250, mpp=1, seed=0)[0], ((0, 750), (0, 750), (0, 0)), "symmetric")
    for kind in ("tumour", "stroma", "necrosis")
)
GLASS = 243
INNER = np.s_[300:1300, 300:1300]


def add_noise(rgb):
    noise = np.random.default_rng(0).normal(0, 1.5, (*rgb.shape[:2], 1))
    return np.clip(rgb + noise, 0, 255).astype(np.uint8)


def render_on_glass(tissue, glass=GLASS):
    rgb = np.empty((1600, 1600, 3), np.float32)
    rgb[:] = glass
    rgb[INNER] *= tissue / GLASS
    return rgb


def scale_stain(tissue, strength):
    return GLASS * (tissue / GLASS) ** strength


def render_discs(background, colour):
    rgb = np.full((1000, 1000, 3), background, np.uint8)
    lattice = np.mgrid[0:1000:7, 0:1000:7].reshape(2, -1).T
    for y, x in lattice + np.random.default_rng(0).integers(-2, 3, (143**2, 2)):
        cv2.circle(rgb, (int(x), int(y)), 3, colour, -1)
    return rgb


def render_fat():
    rgb = np.full((1000, 1000, 3), GLASS, np.uint8)
    for start in (0, 1):
        rgb[start::83] = rgb[:, start::83] = (215, 170, 205)
    return rgb


def detect_with_noise(rgb):
    return detect_tissue(open_array(add_noise(rgb), 1))


def measure_area_mm2(tissue_map, material):
    return (tissue_map.materials == material).sum() / 1e4


TISSUES = {
    "tumour": lambda: TUMOUR,
    "stroma": lambda: STROMA,
    "necrosis": lambda: NECROSIS,
    "very pale": lambda: scale_stain(NECROSIS, 0.12),
    "very dark": lambda: scale_stain(TUMOUR, 3),
    "very pale beside dark": lambda: np.hstack([scale_stain(STROMA, 0.12), scale_stain(TUMOUR, 3)])[
        :, 500:1500
    ],
    "smooth eosin": lambda: np.full((1000, 1000, 3), (235, 170, 205)),
    "smooth and pale": lambda: np.full((1000, 1000, 3), (238, 225, 234)),
    "blood": lambda: render_discs((225, 170, 190), (165, 45, 70)),
    "dense lymphocytes": lambda: render_discs((170, 110, 180), (45, 30, 115)),
    "fat": render_fat,
}


@pytest.mark.parametrize("kind", TISSUES)
def test_detect_tissue_matches_section_without_artefacts(tmp_path, kind):
    path = write_aperio(tmp_path / "a.svs", add_noise(render_on_glass(TISSUES[kind]())), 1)
    tissue_map = detect_tissue(open_slide(path, None))
    assert tissue_map.tissue[30:130, 30:130].mean() > 0.97
    assert tissue_map.tissue.sum() - tissue_map.tissue[30:130, 30:130].sum() < 20
    assert np.bincount(tissue_map.materials.ravel())[Material.PEN :].sum() == 0
    assert tissue_map.stain.is_he


@pytest.mark.parametrize(
    "kind", ["tumour", "very pale", "very dark", "smooth eosin", "dense lymphocytes", "fat"]
)
@pytest.mark.parametrize("side", [112, 1000])
def test_detect_tissue_keeps_image_without_glass_and_uses_default_glass(kind, side):
    tissue_map = detect_with_noise(TISSUES[kind]()[:side, :side])
    assert tissue_map.tissue.mean() > 0.96
    np.testing.assert_allclose(tissue_map.glass, GLASS, atol=2)


@pytest.mark.parametrize(
    "glass",
    [(255, 255, 255), (228, 222, 230), (236, 240, 218), (150, 146, 148), (236, 226, 198), (233, 219, 233)],
)
def test_detect_tissue_measures_glass_colour(glass):
    tissue_map = detect_with_noise(render_on_glass(STROMA, glass))
    assert measure_area_mm2(tissue_map, Material.TISSUE) == pytest.approx(1, abs=0.02)
    np.testing.assert_allclose(tissue_map.glass, np.minimum(glass, GLASS), atol=2)


def test_detect_tissue_excludes_pink_glass_of_whole_slide():
    rgb = np.full((1800, 1800, 3), (238, 222, 236), np.uint8)
    rgb[:500, :500] = TUMOUR[::2, ::2]
    assert measure_area_mm2(detect_tissue(open_array(rgb, 2)), Material.TISSUE) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("filler", "material"), [(255, Material.GLASS), (0, Material.UNSCANNED)])
def test_detect_tissue_ignores_white_and_black_filler(filler, material):
    rgb = add_noise(render_on_glass(STROMA, (232, 226, 232)))
    rgb[:240] = rgb[:, :240] = filler
    tissue_map = detect_tissue(open_array(rgb, 1))
    assert (tissue_map.materials[:20] == material).all()
    assert measure_area_mm2(tissue_map, Material.TISSUE) == pytest.approx(1, abs=0.02)
    np.testing.assert_allclose(tissue_map.glass, (232, 226, 232), atol=2)


def test_detect_tissue_excludes_wide_lumen_and_dust():
    rgb = render_on_glass(TUMOUR)
    disc = np.zeros((1600, 1600), np.uint8)
    cv2.circle(disc, (803, 797), 490, 1, -1)
    cv2.circle(disc, (803, 797), 150, 0, -1)
    rgb[disc == 0] = GLASS
    rgb[100:125, 100:125] = (150, 90, 160)
    tissue_map = detect_with_noise(rgb)
    assert measure_area_mm2(tissue_map, Material.TISSUE) == pytest.approx(disc.sum() / 1e6, rel=0.02)
    assert not tissue_map.tissue[:20].any()


@pytest.mark.parametrize("level", [0, 128, 243, 255])
@pytest.mark.parametrize("shape", [(1, 1), (3, 900), (700, 700)])
def test_flat_image_gives_finite_results_and_full_sample(level, shape):
    slide = open_array(np.full((*shape, 3), level, np.uint8), 0.5)
    tissue_map = detect_tissue(slide)
    assert shape != (700, 700) or not tissue_map.tissue.any()
    assert np.isfinite([tissue_map.glass, tissue_map.stain.dense, tissue_map.stain.pale]).all()
    sample = sample_tissue(slide, tissue_map, View(slide.area, 1))
    assert sum(mask.sum() for mask in sample.tissue) == np.prod(shape)


@pytest.mark.parametrize(
    "ink", [(30, 60, 170), (40, 40, 150), (40, 140, 80), (30, 30, 35), (215, 40, 70), (130, 60, 180)]
)
@pytest.mark.parametrize("opacity", [1, 0.85, None])
def test_detect_tissue_excludes_pen_on_tissue_and_glass(ink, opacity):
    rgb = render_on_glass(TUMOUR)
    stroke = rgb[600:900, 100:1000]
    stroke[:] = stroke * ink / GLASS if opacity is None else opacity * np.array(ink) + (1 - opacity) * stroke
    tissue_map = detect_with_noise(rgb)
    assert measure_area_mm2(tissue_map, Material.PEN) == pytest.approx(0.27, rel=0.15)
    assert measure_area_mm2(tissue_map, Material.TISSUE) == pytest.approx(0.79, abs=0.04)
    assert tissue_map.stain.is_he


@pytest.mark.parametrize("red", [(190, 55, 80), (215, 85, 120)])
def test_detect_tissue_includes_blood_vessel(red):
    rgb = render_on_glass(STROMA)
    vessel = np.zeros((1600, 1600), np.uint8)
    cv2.ellipse(vessel, ((800, 800), (700, 300), 30), 1, -1)
    grain = cv2.resize(np.random.default_rng(0).normal(1, 0.08, (100, 100)), (1600, 1600))
    rgb[vessel > 0] = scale_stain(np.array(red), grain[vessel > 0, None])
    tissue_map = detect_with_noise(rgb)
    assert measure_area_mm2(tissue_map, Material.PEN) == 0
    assert measure_area_mm2(tissue_map, Material.TISSUE) == pytest.approx(1, abs=0.03)


def test_pen_and_coverslip_edge_alone_give_no_tissue():
    rgb = render_on_glass(GLASS)
    cv2.circle(rgb, (700, 800), 450, (40, 140, 80), 200)
    rgb[:, 1500:1530] = 150
    assert set(np.unique(detect_with_noise(rgb).materials)) == {Material.GLASS, Material.PEN, Material.EDGE}


@pytest.mark.parametrize("x", [1300, 1450])
def test_detect_tissue_excludes_coverslip_edge(x):
    rgb = render_on_glass(STROMA)
    rgb[:, x : x + 60] *= 0.6
    tissue_map = detect_with_noise(rgb)
    assert measure_area_mm2(tissue_map, Material.EDGE) == pytest.approx(0.096, rel=0.15)
    assert measure_area_mm2(tissue_map, Material.TISSUE) == pytest.approx(1, abs=0.02)


def test_detect_tissue_excludes_fold_and_keeps_adjacent_tissue():
    tissue = TUMOUR.astype(float)
    tissue[460:530] *= (TUMOUR[100:170] / GLASS) * (TUMOUR[700:770] / GLASS)
    tissue_map = detect_with_noise(render_on_glass(tissue))
    assert (tissue_map.materials[77:82, 30:130] == Material.FOLD).mean() > 0.85
    assert measure_area_mm2(tissue_map, Material.TISSUE) == pytest.approx(0.93, abs=0.03)


def test_detect_tissue_excludes_dry_glass_and_bubble():
    rgb = render_on_glass(GLASS)
    rgb[:400] *= (0.93, 0.935, 0.95)
    cv2.circle(rgb, (900, 1100), 350, (222, 222, 222), -1)
    cv2.circle(rgb, (900, 1100), 350, (70, 70, 70), 12)
    assert not detect_with_noise(rgb).tissue.any()


def test_detect_tissue_includes_pale_fat_but_not_its_cavity():
    centres = np.random.default_rng(0).uniform(0, 1000, (220, 2))
    distances, _ = KDTree(centres).query(np.indices((1000, 1000)).T, 2)
    tissue = np.where(np.diff(distances) < 2, (226, 205, 222), GLASS)
    tissue[300:700, 300:700] = GLASS
    tissue_map = detect_with_noise(render_on_glass(tissue))
    # The cells along the outside and the cavity are cut open, and are indistinguishable from glass.
    closed = np.zeros((160, 160), bool)
    closed[37:123, 37:123] = True
    closed[53:107, 53:107] = False
    assert tissue_map.tissue[closed].mean() > 0.9
    assert not tissue_map.tissue[68:92, 68:92].any()


def render_other_stain(kind):
    nuclei = np.clip((200 - TUMOUR[..., :1].astype(float)) / 100, 0, 1)
    if kind == "fluorescence":
        return np.pad(nuclei * (0, 30, 250), ((300, 300), (300, 300), (0, 0)))
    if kind == "DAB":
        return render_on_glass(
            GLASS * np.exp(-nuclei * (0.65, 0.7, 0.29) - np.array([0.27, 0.57, 0.78]) * 0.6)
        )
    channel_orders = {"BGR": [2, 1, 0], "GRB": [1, 0, 2], "RBG": [0, 2, 1], "grey": [1, 1, 1]}
    return render_on_glass(TUMOUR[..., channel_orders[kind]])


@pytest.mark.parametrize("kind", ["fluorescence", "DAB", "BGR", "GRB", "RBG", "grey"])
def test_other_stains_are_tissue_but_not_he(kind):
    tissue_map = detect_with_noise(render_other_stain(kind))
    assert measure_area_mm2(tissue_map, Material.TISSUE) == pytest.approx(1, abs=0.1)
    assert not tissue_map.stain.is_he


PURPLE, BLUE, EOSIN, DAB = np.array(
    [[0.65, 0.70, 0.29], [0.72, 0.62, 0.31], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]]
)


def generate_stained_pixels(nuclear_density, background_density, count=4000):
    """Return `count` rows of RGB around the given optical densities. A third of them are nuclei."""
    rng = np.random.default_rng(0)
    density = np.where(np.arange(count)[:, None] % 3, background_density, nuclear_density) * rng.uniform(
        0.6, 1.4, (count, 1)
    )
    return np.clip(GLASS * np.exp(-density) + rng.normal(0, 1.5, (count, 3)), 0, 255).astype(np.uint8)


def is_he(*parts):
    return describe_stain(np.concatenate(parts), np.full(3, float(GLASS))).is_he


TYPICAL_HE = generate_stained_pixels(1.5 * PURPLE + 0.3 * EOSIN, 0.2 * PURPLE + 0.5 * EOSIN)
ATYPICAL_HE = {
    "hardly any eosin": [generate_stained_pixels(1.5 * PURPLE, 0.4 * PURPLE + 0.01 * EOSIN)],
    "blue nuclei and little eosin": [generate_stained_pixels(2 * BLUE, 0.4 * BLUE + 0.05 * EOSIN)],
    "nuclei greyer than their violet surroundings": [
        generate_stained_pixels((1.3, 1.6, 0.95), (0.3, 0.45, 0.12))
    ],
    "blue light": [generate_stained_pixels(PURPLE + (0.3, 0.15, 0), 0.15 * EOSIN + (0.3, 0.15, 0))],
    "mostly yellow glass": [
        TYPICAL_HE,
        generate_stained_pixels((0.03, 0.08, 0.25), (0.03, 0.08, 0.25), 8000),
    ],
    "mostly margin ink": [TYPICAL_HE, generate_stained_pixels((2.4, 1.7, 1.3), (0.8, 0.5, 0.35), 8000)],
    "mostly blood": [TYPICAL_HE, generate_stained_pixels((0.5, 2.0, 1.6), (0.3, 1.4, 1.1), 8000)],
    "brown pigment": [TYPICAL_HE, generate_stained_pixels(2 * DAB, DAB)],
    "dark red beside pale blue": [
        generate_stained_pixels((1.4, 2.2, 1.5), (0.6, 1.4, 0.9)),
        generate_stained_pixels((0.7, 0.8, 0.3), (0.25, 0.3, 0.15)),
    ],
}


@pytest.mark.parametrize("kind", ATYPICAL_HE)
def test_describe_stain_accepts_atypical_he(kind):
    assert is_he(*ATYPICAL_HE[kind])


@pytest.mark.parametrize(
    ("counterstain", "dab"), [(BLUE, 0), (BLUE, 0.15), (BLUE, 0.5), (BLUE, 1.5), (PURPLE, 0.5), (PURPLE, 1.5)]
)
def test_describe_stain_rejects_immunostain(counterstain, dab):
    assert not is_he(generate_stained_pixels(counterstain, 0.1 * counterstain + dab * DAB))


def test_unscanned_and_unreadable_tiles_get_distinct_materials(tmp_path):
    path = write_tiled(
        tmp_path / "a.tif", add_noise(render_on_glass(TUMOUR)), tile=(160, 160), compression="jpeg"
    )
    drop_tile(path, 33)
    corrupt_tile(path, 66)
    slide = open_slide(path, 1)
    tissue_map = detect_tissue(slide)
    assert (tissue_map.materials[48:64, 48:64] == Material.UNSCANNED).all()
    assert (tissue_map.materials[96:112, 96:112] == Material.UNREADABLE).all()
    assert measure_area_mm2(tissue_map, Material.UNREADABLE) < 0.1
    assert measure_area_mm2(tissue_map, Material.TISSUE) == pytest.approx(
        1 - 0.0256 - measure_area_mm2(tissue_map, Material.UNREADABLE), abs=0.01
    )
    sample = sample_tissue(slide, tissue_map, View(slide.area, 1))
    assert all(
        (rgb[mask].min(axis=1) < 255).all() for rgb, mask in zip(sample.patches, sample.tissue, strict=True)
    )


def test_corrupt_coarse_level_loses_no_tissue(tmp_path):
    path = write_aperio(tmp_path / "a.svs", add_noise(render_on_glass(TUMOUR)), 1)
    corrupt_tile(path, 0, page=1)
    assert measure_area_mm2(detect_tissue(open_slide(path, None)), Material.TISSUE) == pytest.approx(
        1, abs=0.02
    )


def test_mask_in_level0_pixels_limits_tissue(tmp_path):
    slide = open_slide(
        write_leica(tmp_path / "a.scn", add_noise(render_on_glass(TUMOUR)), (1000, 2000)), None
    )
    mask = shapely.box(1400, 2400, 2000, 2800) - shapely.box(1500, 2500, 1600, 2600)
    expected = np.zeros((80, 80), bool)
    expected[20:40, 20:50] = True
    expected[25:30, 25:30] = False
    np.testing.assert_array_equal(detect_tissue(slide, mask=Mask(tmp_path, mask)).tissue, expected)


def test_tissue_map_is_unchanged_by_threads_and_storage(tmp_path):
    slide = open_slide(write_aperio(tmp_path / "a.svs", add_noise(render_on_glass(TUMOUR)), 1), None)
    detect_tissue(slide, threads=4).save(tmp_path / "a.h5")
    stored_map = TissueMap.load(tmp_path / "a.h5")
    expected = detect_tissue(slide)
    for name in ("materials", "overview", "glass", "sample_points"):
        np.testing.assert_array_equal(getattr(expected, name), getattr(stored_map, name))


def test_sample_tissue_covers_fragments_evenly():
    rgb = np.full((2400, 2400, 3), GLASS, np.uint8)
    rgb[:1000, :1000] = scale_stain(TUMOUR, 3)
    rgb[1400:, 1400:] = scale_stain(STROMA, 0.3)
    slide = open_array(rgb, 1)
    sample = sample_tissue(slide, detect_tissue(slide), View(slide.area, 0.5))
    dark = [patch[mask].mean() < 150 for patch, mask in zip(sample.patches, sample.tissue, strict=True)]
    assert sum(mask.sum() for mask in sample.tissue) > 1.7e6
    assert np.mean(dark) == pytest.approx(0.5, abs=0.07)


def test_detection_imports_no_slow_library():
    script = (
        "import sys, morphoslide.slides.detection; print({'numba', 'scipy', 'skimage'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize("cast", [(0.5, 0.3, 0.4), (0.6, 0.6, 1)])
def test_small_dark_image_is_tissue_and_not_pen(cast):
    tissue_map = detect_tissue(open_array((TUMOUR[:150, :150] * cast).astype(np.uint8), 1))
    assert tissue_map.tissue.all()
