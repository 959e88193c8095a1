"""The page of a cohort's tissue patterns: their examples, fractions of each slide, and outliers."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd

from morphoslide.core.classes import UNFAMILIAR, UNFAMILIAR_COLOUR, assign_class_colours
from morphoslide.core.errors import UnreadableRegionError
from morphoslide.core.grid import Box
from morphoslide.report.figures import plot_composition
from morphoslide.report.findings import UNFAMILIAR_FLAG_FRACTION
from morphoslide.report.pictures import downscale_image, save_indexed_png, save_picture
from morphoslide.report.rendering import Figure
from morphoslide.report.slide_page import save_suggestions
from morphoslide.slides.reader import Slide
from morphoslide.slides.tissue_map import TissueMap
from morphoslide.tissue.class_map import ClassMap
from morphoslide.tissue.suggestions import find_slide_suggestions, select_cohort_suggestions

EXAMPLES_PER_PATTERN = 6
# A pattern gets a warning if one slide, or one site, has more than this fraction of the pattern's total. The
# total gives each slide, or each site, equal weight.
MAX_SLIDE_FRACTION = 0.7
MAX_SITE_FRACTION = 0.85
# A slide is an outlier if the other slides' patterns account for less of its tissue than this.
MIN_MATCHED_FRACTION = 0.5
_MAP_PX = 600


def save_patterns(directory: Path, slide: Slide, tissue_map: TissueMap, class_map: ClassMap) -> None:
    """Write one slide's map, pattern pictures, and places.json (with its fractions) to `directory`."""
    names = [*class_map.classes, UNFAMILIAR]
    codes = np.where(class_map.unfamiliar, len(names), class_map.labels + 1).astype(np.uint8)
    areas = np.bincount(codes.ravel(), class_map.tissue_mm2.ravel(), len(names) + 1)[1:]
    colours = [*assign_class_colours(class_map.classes), UNFAMILIAR_COLOUR]
    save_indexed_png(directory / "map.png", downscale_image(codes, _MAP_PX, cv2.INTER_NEAREST_EXACT), colours)
    suggestions = []
    for number, suggestion in enumerate(find_slide_suggestions(class_map, by_uncertainty=False)):
        box = Box(suggestion["x"], suggestion["y"], suggestion["width"], suggestion["height"])
        try:
            picture = save_picture(directory / f"{number}.jpg", slide, box, box, None)
        except UnreadableRegionError:
            continue
        suggestions.append(suggestion | {"picture": asdict(picture)})
    save_suggestions(
        directory, suggestions, tissue_map, shares=dict(zip(names, areas / areas.sum(), strict=True))
    )


@dataclass(frozen=True)
class Pattern:
    name: str
    colour: str
    mean_fraction: float  # over the slides
    warning: str
    examples: list[dict[str, Any]]


@dataclass(frozen=True)
class PatternsPage:
    patterns: list[Pattern]
    slides: list[dict[str, Any]]  # slide_id, stem, and `is_outlier`
    composition: Figure | None

    @property
    def figures(self) -> list[Figure]:
        return [self.composition] if self.composition else []


def read_patterns(directory: Path, slides: pd.DataFrame) -> PatternsPage:
    """Read each slide's subdirectory of `directory`. `slides` is slides.tsv, with `stem`."""
    paths = {row: directory / stem / "places.json" for row, stem in slides["stem"].dropna().items()}
    contents = {row: json.loads(path.read_text()) for row, path in paths.items() if path.exists()}
    if not contents:
        return PatternsPage([], [], None)
    slides = slides.loc[list(contents)]
    fractions = pd.DataFrame({row: content["shares"] for row, content in contents.items()}).T
    suggestions = [
        suggestion | slides.loc[row, ["slide_id", "patient_id", "stem"]].to_dict()
        for row, content in contents.items()
        for suggestion in content["places"]
    ]
    names = list(fractions.columns.drop(UNFAMILIAR))
    colours = dict(zip(names, assign_class_colours(names), strict=True))
    warnings = find_pattern_warnings(fractions[names], slides)
    patterns = []
    for name, colour in colours.items():
        candidates = [suggestion for suggestion in suggestions if suggestion["label"] == name]
        examples = select_cohort_suggestions(candidates, EXAMPLES_PER_PATTERN)
        patterns.append(Pattern(name, colour, fractions[name].mean(), warnings.get(name, ""), examples))
    pages = slides[["slide_id", "stem"]]
    figure = plot_composition(
        pages.join(fractions.add_prefix("fraction_")), colours | {UNFAMILIAR: UNFAMILIAR_COLOUR}
    )
    pages = pages.assign(is_outlier=find_outlier_slides(fractions))
    return PatternsPage(
        patterns,
        pages.sort_values("is_outlier", ascending=False, kind="stable").to_dict("records"),
        replace(figure, name="patterns", caption="Each pattern's fraction of each slide's tissue."),
    )


def find_pattern_warnings(fractions: pd.DataFrame, slides: pd.DataFrame) -> dict[str, str]:
    """Return a warning for each pattern that may be a batch effect. `fractions` has a row per slide."""
    warnings = {}
    by_site = fractions[slides["site"] != ""].groupby(slides["site"]).mean()
    for name, by_slide in fractions.items():
        if len(by_slide) > 2 and by_slide.max() > MAX_SLIDE_FRACTION * by_slide.sum():
            warnings[name] = f"Mostly on one slide, {slides.loc[by_slide.idxmax(), 'slide_id']}."
        elif len(by_site) > 1 and by_site[name].max() > MAX_SITE_FRACTION * by_site[name].sum():
            warnings[name] = f"Mostly from one site, {by_site[name].idxmax()}."
    return warnings


def find_outlier_slides(fractions: pd.DataFrame) -> np.ndarray:
    """Return a mask of the slides with much unfamiliar tissue, or with patterns that the others lack."""
    values = fractions.drop(columns=UNFAMILIAR).to_numpy()
    is_unfamiliar = fractions[UNFAMILIAR].to_numpy() > UNFAMILIAR_FLAG_FRACTION
    if len(values) < 3:
        return is_unfamiliar
    # Clipping at each pattern's second largest fraction affects only the slide with the largest.
    matched_fractions = np.minimum(values, np.sort(values, axis=0)[-2]).sum(axis=1)
    return np.asarray(is_unfamiliar | (matched_fractions < MIN_MATCHED_FRACTION))
