from itertools import permutations

from morphoslide.core.classes import UNFAMILIAR_COLOUR, assign_class_colours, resolve_class_names


def test_resolve_class_names_uses_most_frequent_spelling_in_any_order():
    for labels in permutations(["Tumor", "tumor ", " tumor", "Stroma", "STROMA"]):
        names = resolve_class_names(labels, {})
        assert [names[label] for label in ("Tumor", " tumor", "Stroma")] == ["tumor", "tumor", "STROMA"]


def test_resolve_class_names_merges_spellings_under_mapped_name():
    names = resolve_class_names(
        ["TUMOUR", "tumor", "tumor", "Ne\u0301crose", "n\u00e9crose"], {"tumour ": "Tumor"}
    )
    assert names["TUMOUR"] == names["tumor"] == "Tumor"
    assert set(names.values()) == {"Tumor", "N\u00e9crose"}


def test_assign_class_colours_is_unique_and_independent_of_order():
    classes = [f"class {index}" for index in range(30)]
    colours = assign_class_colours(classes)
    assert len({*colours, UNFAMILIAR_COLOUR}) == 31
    assert assign_class_colours(classes[::-1]) == colours[::-1]
