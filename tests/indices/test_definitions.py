import numpy as np
import pandas as pd
import pytest

from morphoslide.annotations.labels import assign_dominant_class, require_every_class, sum_class_usage
from morphoslide.core.classes import UNFAMILIAR, ClassRoles
from morphoslide.core.errors import InputError
from morphoslide.indices.definitions import (
    INDICES,
    IndexScope,
    compute_indices,
    find_index,
    list_index_columns,
    select_index_columns,
)
from morphoslide.indices.totals import UNCLASSIFIED, CountedNuclei, Totals
from morphoslide.planning.location import WORKFLOW
from morphoslide.quality.rule import IndexBasis

TYPES = ["lymphocyte", "epithelial"]


def compute_defined_indices(slides, classes, withheld=IndexBasis.NOTHING):
    values = compute_indices(Totals.from_parts(slides), IndexScope(classes), withheld)
    return {name: value for name, value in values.items() if not np.isnan(value)}


def make_totals(*squares):
    """Build totals from `squares`, each of which is (label, tissue_mm2, nuclear sizes)."""
    labels, areas, sizes = zip(*squares, strict=True)
    square_indices = np.repeat(np.arange(len(sizes)), list(map(len, sizes)))
    # Small nuclei are lymphocytes.
    nuclei = CountedNuclei(
        np.concatenate(sizes), square_indices, (np.concatenate(sizes) > 15).astype(int), TYPES
    )
    return Totals.from_squares(pd.DataFrame({"label": labels, "zone": 0, "tissue_mm2": areas}), nuclei)


def test_fractions_are_area_weighted_and_exclude_unfamiliar_tissue():
    slide = make_totals(
        ("a", 0.25, [10, 30]),
        ("b", 0.05, []),
        ("b", 0.2, [50]),
        (UNFAMILIAR, 0.5, [70]),
        (UNCLASSIFIED, 0.01, []),
    )
    values = compute_defined_indices([slide], ["a", "b", "c"])
    assert values == pytest.approx(
        {
            "tissue_mm2": 1.01,
            "n_nuclei": 4,
            "entropy": 1,
            "nuclear_density": 4 / 1.01,
            "median_nuclear_size": 40,
        }
        | {"fraction_a": 0.5, "fraction_b": 0.5, "fraction_c": 0, "fraction_unfamiliar": 0.5}
        | {"min_fraction_a": 0.25, "min_fraction_b": 0.25, "min_fraction_c": 0}
        | {"max_fraction_a": 0.75, "max_fraction_b": 0.75, "max_fraction_c": 0.5}
        | {
            "area_mm2_a": 0.25,
            "area_mm2_b": 0.25,
            "area_mm2_c": 0,
            "nuclear_density_a": 8,
            "nuclear_density_b": 4,
        }
        | {"median_nuclear_size_a": 20, "median_nuclear_size_b": 50}
    )


def test_patient_indices_pool_areas_and_nuclei():
    values = compute_defined_indices(
        [make_totals(("a", 9, [10, 10, 10, 12])), make_totals(("b", 1, [90]))], ["a", "b"]
    )
    assert (values["fraction_a"], values["median_nuclear_size"]) == (0.9, 10)


def test_entirely_unfamiliar_slide_has_no_fractions():
    values = compute_defined_indices([make_totals((UNFAMILIAR, 1, [5]))], ["a"])
    assert values["fraction_unfamiliar"] == 1
    assert not {"fraction_a", "entropy"} & set(values)


def test_assign_dominant_class_skips_unannotated_squares():
    squares = pd.DataFrame({"row": 0, "column": [0, 1], "tissue_mm2": 10.0})
    areas = pd.DataFrame({"row": 0, "column": 0, "label": ["a", "b", "a"], "area_mm2": [3.0, 4.0, 2.0]})
    assert assign_dominant_class(areas, squares)[["column", "label", "share"]].to_numpy().tolist() == [
        [0, "a", 0.5]
    ]


def test_require_every_class_suggests_smaller_block_size():
    usage = pd.DataFrame(
        {
            "label": ["a", "b", "b"],
            "block_px": [1000, 1000, 250],
            "drawn_mm2": 2.0,
            "used_mm2": [2.0, 0.0, 1.5],
        }
    )
    with pytest.raises(InputError, match=r"b: 0 of the 2 mm.*`block_px: 250` would use 1\.5"):
        require_every_class(pd.DataFrame({"label": ["a"]}), sum_class_usage([usage]), 1000, "block")


def test_slide_with_withheld_nuclei_affects_fractions_but_not_density():
    values = compute_defined_indices(
        [make_totals(("a", 1, [10, 20])), make_totals(("b", 3, [90])).drop_nuclei()], ["a", "b"]
    )
    assert (values["fraction_b"], values["nuclear_density"], values["median_nuclear_size"]) == (0.75, 2, 15)
    assert "nuclear_density_b" not in values


def test_index_with_withheld_basis_is_nan():
    slide = [make_totals(("a", 1, [10]))]
    class_independent = {
        "tissue_mm2",
        "fraction_unfamiliar",
        "n_nuclei",
        "nuclear_density",
        "median_nuclear_size",
    }
    assert set(compute_defined_indices(slide, ["a"], IndexBasis.CLASSES)) == class_independent
    assert set(compute_defined_indices(slide, ["a"], ~IndexBasis.NOTHING)) == {"fraction_unfamiliar"}


def test_cell_type_indices_are_pooled_and_need_minimum_area_and_count():
    sizes = np.random.default_rng(0).integers(20, 90, 130)
    slides = [
        make_totals(("a", 1, [10] * 30 + [*sizes[:30]]), ("b", 0.01, [10] * 5)),
        make_totals(("a", 3, sizes[30:])),
    ]
    values = compute_indices(Totals.from_parts(slides), IndexScope(["a", "b"], TYPES))
    low, median, high = np.percentile(sizes, [25, 50, 75])
    expected = {
        "density_lymphocyte": 35 / 4.01,
        "density_lymphocyte_in_a": 7.5,
        "share_epithelial_in_a": 130 / 160,
    }
    expected |= {"epithelial_size": median, "pleomorphism_in_a": (high - low) / median}
    assert {name: values[name] for name in expected} == pytest.approx(expected)
    assert np.isnan(
        [values[f"{name}_in_b"] for name in ("density_lymphocyte", "share_lymphocyte", "pleomorphism")]
    ).all()


def test_select_index_columns_matches_patterns():
    roles = ClassRoles().resolve_names(["Stroma", "Tumor"])
    columns = ["n_slides", *list_index_columns(IndexScope(["Stroma", "Tumor"], TYPES, roles))]
    primary = select_index_columns(columns, roles)
    assert {"fraction_Tumor", "density_lymphocyte_in_Stroma", "pleomorphism_in_Tumor"} < set(primary)
    assert set(select_index_columns(columns, roles, ["primary", "*_margin", "fraction_*"])) - set(
        primary
    ) == {
        "lymphocytes_inner_margin",
        "lymphocytes_outer_margin",
    }
    with pytest.raises(InputError, match="no index named 'n_slides'"):
        select_index_columns(columns, roles, ["n_slides"])


def test_every_column_is_parsed_and_every_index_is_documented():
    scope = IndexScope(["a_b", "{}", "size", "in_situ"], [*TYPES, "plasma_cell"], ClassRoles("a_b", "size"))
    columns = list_index_columns(scope)
    assert {index for index, _ in columns.values()} == set(INDICES)
    for column, (index, subject) in columns.items():
        assert find_index(column) == (index, subject._replace(roles=ClassRoles()))
    manual = (WORKFLOW / "docs/indices.md").read_text()
    for index in INDICES:
        name = index.name.format(label="CLASS", cell_type="TYPE")
        unit = index.unit.replace("%", "0 to 1")
        assert f"| {name} | {unit} | {index.description} |" in manual


def test_bounds_of_fractions_are_never_tested():
    columns = list(list_index_columns(IndexScope(["a", "b"])))
    assert "min_fraction_a" in columns
    assert select_index_columns(columns, ClassRoles(), ["*fraction_a"]) == ["fraction_a"]
