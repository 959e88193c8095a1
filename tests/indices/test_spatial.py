"""Spatial indices of shapes with known answers, through the code that summarises a slide."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from morphoslide.analysis import _measure_tumour_shape
from morphoslide.core.classes import ClassRoles
from morphoslide.core.grid import Grid, ScanArea, View
from morphoslide.indices.definitions import IndexScope, compute_indices
from morphoslide.indices.spatial import compute_hot_spot_density
from morphoslide.indices.totals import CountedNuclei, Totals
from morphoslide.tissue.class_map import ClassMap

CLASSES = ["fat", "stroma", "tumour"]
TYPES = ["lymphocyte", "epithelial"]
GLASS, FAT, STROMA, TUMOUR, UNFAMILIAR = range(-1, 4)
SCOPE = IndexScope(CLASSES, TYPES, ClassRoles("tumour", "stroma"))
# The centres of 20 um squares, in microns from the centre of a section 3 mm wide.
Y, X = np.mgrid[-1490:1500:20, -1490:1500:20]
RADIUS = np.hypot(X, Y)


def make_totals(labels, lymphocytes=0, margin_um=100):
    """Build totals from a grid of class `labels`, with a count of `lymphocytes` in each square."""
    grid = Grid(View(ScanArea(0, 0, *(40 * side for side in labels.shape[::-1]), 0.5), 1), 40, 40)
    class_map = ClassMap(
        grid, CLASSES, np.eye(3)[labels % 3], labels == UNFAMILIAR, (labels >= 0) * 0.02**2, 1000
    )
    row, column = np.nonzero(labels >= 0)
    squares = pd.DataFrame({"row": row, "column": column, "tissue_mm2": 0.02**2})
    zones, borders, nests = _measure_tumour_shape(class_map, "tumour", margin_um)
    squares = squares.assign(label=class_map.get_class_names(squares), zone=zones[row, column])
    square_indices = np.repeat(np.arange(len(row)), np.broadcast_to(lymphocytes, labels.shape)[row, column])
    nuclei = CountedNuclei(
        np.full(len(square_indices), 20.0), square_indices, np.zeros(len(square_indices), int), TYPES
    )
    return replace(Totals.from_squares(squares, nuclei), borders=borders, nests=nests)


def compute_map_indices(*arguments, **options):
    return compute_indices(make_totals(*arguments, **options), SCOPE)


def make_disc(radius, outside=STROMA):
    return np.where(radius > RADIUS, TUMOUR, outside)


@pytest.mark.parametrize("radius", [200, 500, 1000])
def test_disc_indices_match_analytic_values(radius):
    values = compute_map_indices(make_disc(radius))
    area = np.pi * radius**2
    assert values["tumour_stroma_ratio"] == pytest.approx(area / 3000**2, rel=0.01)
    assert values["tumour_border_density"] == pytest.approx(2000 / radius, rel=0.02)
    assert values["tumour_nest_mm2"] == pytest.approx(area / 1e6, rel=0.01)
    ring = np.pi * (radius + 100) ** 2 - area
    assert values["near_tumour_stroma"] == pytest.approx(ring / (3000**2 - area), rel=0.03)


@pytest.mark.parametrize("degrees", [0, 10, 22, 30, 45, 70])
def test_border_length_and_margin_are_rotation_invariant(degrees):
    signed_distance = X * np.cos(np.radians(degrees)) + Y * np.sin(np.radians(degrees)) - 1
    totals = make_totals(np.where(RADIUS < 1450, np.where(signed_distance < 0, TUMOUR, STROMA), GLASS))
    assert totals.borders["mm"].sum() == pytest.approx(2.9, rel=0.03)
    assert totals.sum_area(zones=[2, 3]) == pytest.approx(2.9 * 0.2, rel=0.03)


def test_lymphocytes_are_counted_in_the_core_and_in_each_margin():
    lymphocytes = np.select([X < -200, X < 0, X < 200], [1, 2, 4], 3)
    values = compute_map_indices(np.where(X < 0, TUMOUR, STROMA), lymphocytes, margin_um=200)
    densities = [values[f"lymphocytes_{zone}"] for zone in ("tumour_core", "inner_margin", "outer_margin")]
    assert densities == pytest.approx([2500, 5000, 10000])
    assert values["lymphocytes_near_tumour"] == pytest.approx((13 + 4 + 8) / (13 + 4 + 8 + 39))


@pytest.mark.parametrize("gap", [GLASS, UNFAMILIAR])
def test_thin_gap_of_glass_or_unfamiliar_tissue_is_not_a_border(gap):
    values = compute_map_indices(np.select([X < 0, X < 20], [TUMOUR, gap], STROMA), 1)
    assert (values["tumour_border_density"], values["near_tumour_stroma"]) == (0, 0)
    assert np.isnan([values["lymphocytes_inner_margin"], values["lymphocytes_outer_margin"]]).all()
    assert values["lymphocytes_tumour_core"] == pytest.approx(2500)


def test_margin_stays_within_connected_component():
    values = compute_map_indices(np.select([X < 0, X < 20, X < 40], [TUMOUR, STROMA, GLASS], FAT))
    assert (values["near_tumour_stroma"], values["near_tumour_fat"]) == (1, 0)


def test_nest_size_is_area_weighted_median():
    labels = make_disc(400)
    labels[:30:3, ::3] = TUMOUR
    assert compute_map_indices(labels)["tumour_nest_mm2"] == pytest.approx(np.pi * 0.4**2, rel=0.01)


def test_patient_indices_pool_borders_and_areas():
    values = compute_indices(
        Totals.from_parts([make_totals(make_disc(200)), make_totals(make_disc(1000))]), SCOPE
    )
    assert values["tumour_border_density"] == pytest.approx(2 * 1.2 / (0.2**2 + 1), rel=0.02)
    assert values["tumour_nest_mm2"] == pytest.approx(np.pi, rel=0.01)


@pytest.mark.parametrize("radius", [0, 60])
def test_tumour_indices_are_nan_below_minimum_area(radius):
    values = compute_map_indices(make_disc(radius), 1)
    tumour_columns = [name for name in values if "tumour" in name or "margin" in name]
    defined = {name for name in tumour_columns if not np.isnan(values[name])}
    assert defined - {
        "nuclear_density_tumour",
        "median_nuclear_size_tumour",
        "share_lymphocyte_in_tumour",
        "share_epithelial_in_tumour",
    } == {
        "fraction_tumour",
        "min_fraction_tumour",
        "max_fraction_tumour",
        "area_mm2_tumour",
        "tumour_stroma_ratio",
    }


def test_hot_spot_density_is_per_tissue_area_and_needs_minimum_tissue():
    tissue = np.ones((300, 300), bool)
    points = np.mgrid[0.5:300:2, 0.5:300:2].reshape(2, -1).T
    assert compute_hot_spot_density(points, tissue, 10) == pytest.approx(2500)
    cluster = np.full((500, 2), 150.0)
    assert compute_hot_spot_density(np.vstack([points, cluster]), tissue, 10) == pytest.approx(
        2500 + 500 / (np.pi * 0.25**2), rel=0.01
    )
    tissue[:, 100:] = False
    assert compute_hot_spot_density(points[points[:, 0] < 100], tissue, 10) == pytest.approx(2500)
    tissue[:, 10:] = False
    assert np.isnan(compute_hot_spot_density(points[points[:, 0] < 10], tissue, 10))
