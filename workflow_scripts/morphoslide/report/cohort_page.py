"""Write the cohort page from tables alone: no slide is opened."""

import shutil
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
from xstatic.pkg import leaflet

from morphoslide.core.atomic import write_atomically
from morphoslide.core.classes import ClassRoles
from morphoslide.indices.definitions import find_index, select_index_columns
from morphoslide.model.methods import METHODS
from morphoslide.report.figures import plot_batch_effects, plot_composition
from morphoslide.report.findings import FLAGS, describe_caveats, describe_results, list_quality_flags
from morphoslide.report.model_page import ModelPage
from morphoslide.report.outcome_section import read_outcomes
from morphoslide.report.patterns_page import PatternsPage
from morphoslide.report.rendering import Figure, render_template
from morphoslide.study.settings import Settings

_NUCLEAR_INDICES = ("nuclear_density", "median_nuclear_size")


@dataclass(frozen=True)
class CohortPage:
    analysed: list[dict[str, Any]]  # rows of slides.tsv, with `flags` and the `stem` of the slide's page
    excluded: list[dict[str, Any]]
    withheld: list[dict[str, Any]]  # analysed, but with some or all of their indices withheld
    totals: dict[str, float]
    cell_types: list[str]
    quartiles: dict[str, list[float]]  # by primary cell or spatial index: the slide count, then quartiles
    indices: list[str]  # those that the table and the batch figures show
    composition: Figure | None
    batches: dict[str, Figure]  # by batch factor

    @property
    def figures(self) -> list[Figure]:
        return [figure for figure in (self.composition, *self.batches.values()) if figure]


def describe_cohort(
    slides: pd.DataFrame, colours: dict[str, str], roles: ClassRoles = ClassRoles()
) -> CohortPage:
    """Summarise `slides`, which is slides.tsv with the `stem` of each slide's page."""
    analysed = slides[slides["status"] == "ok"]
    fraction_columns = [f"fraction_{label}" for label in colours]
    indices = [name for name in (*fraction_columns, *_NUCLEAR_INDICES) if analysed[name].notna().any()]
    is_withheld = analysed["reason"] != ""
    plotted = analysed[
        ~is_withheld | analysed[fraction_columns or list(_NUCLEAR_INDICES)].notna().any(axis=1)
    ]
    factors = {
        "site": plotted["site"],
        "preparation": plotted["preparation"],
        "scan resolution": plotted["mpp"].map("{:.2f} µm/px".format),
    }
    index_columns = list(slides.loc[:, :"is_he"])
    cell_types = [
        subject.cell_type
        for index, subject in filter(None, map(find_index, index_columns))
        if index.name == "share_{cell_type}" and subject.cell_type
    ]
    quartiles = {}
    for name in select_index_columns(index_columns, roles.resolve_names(list(colours))):
        if name not in (*indices, "entropy") and (values := analysed[name].astype(float)).count():
            quartiles[name] = [values.count(), *values.quantile([0.25, 0.5, 0.75])]
    return CohortPage(
        analysed=[row | {"flags": list_quality_flags(row)} for row in analysed.to_dict("records")],
        excluded=slides.drop(analysed.index).to_dict("records"),
        withheld=analysed[is_withheld].to_dict("records"),
        totals={"patients": analysed["patient_id"].nunique()}
        | analysed[["tissue_mm2", "n_nuclei"]].sum().to_dict(),
        cell_types=cell_types,
        quartiles=quartiles,
        indices=indices,
        composition=plot_composition(plotted, colours) if set(fraction_columns) & set(indices) else None,
        batches={
            factor: _plot_batch_factor(factor, plotted, groups.replace("", "not given"), indices)
            for factor, groups in factors.items()
            if indices and groups.nunique() > 1
        },
    )


def _plot_batch_factor(factor: str, slides: pd.DataFrame, groups: pd.Series, indices: list[str]) -> Figure:
    figure = plot_batch_effects(f"by_{factor.split()[-1]}", slides, groups, indices)
    return figure.attach_caption(f"Indices by {factor}. {figure.caption}")


def _list_slide_records(cohort: CohortPage) -> list[dict[str, Any]]:
    """Return the records for templates/slide_list.js, since a slide's page is rendered without the cohort."""
    sortable_columns = [
        "slide_id",
        "patient_id",
        "site",
        "tissue_mm2",
        *cohort.indices,
        "fraction_unfamiliar",
    ]
    detail_columns = [
        "stem",
        "status",
        "sample_type",
        "preparation",
        "used_in_training",
        "in_patient_indices",
    ]
    return [
        {name: None if pd.isna(row.get(name)) else row[name] for name in (*sortable_columns, *detail_columns)}
        | {"flags": row.get("flags", [])}
        for row in (*cohort.analysed, *cohort.excluded)
    ]


def _write_assets(directory: Path, cohort: CohortPage | None) -> None:
    """Write the scripts and styles that all slide pages load."""
    shutil.copy(Path(leaflet.BASE_DIR, "leaflet.js"), directory)
    shutil.copy(Path(leaflet.BASE_DIR, "leaflet.css"), directory)
    (directory / "served.js").write_text("const SERVED = false;\n")
    (directory / "slides.js").write_text(
        render_template("slide_list.js", slides=_list_slide_records(cohort) if cohort else [])
    )


def write_report(
    directory: Path,
    settings: Settings,
    slides: pd.DataFrame | None,
    model: ModelPage | None,
    survival: Path | None,
    learnt_types: bool = False,
    type_scores: pd.DataFrame | None = None,
    patterns: PatternsPage | None = None,
    patients_known: bool = True,
) -> None:
    """Write the cohort's pages, figures/ and assets/ to `directory`.

    `slides` is slides.tsv, with the `stem` of each page. `patients_known` is False if some slide has no
    `patient_id`, and so counts as a separate patient.
    """
    colours = model.colours if model and model.metadata else {}
    cohort = None if slides is None else describe_cohort(slides, colours, settings.roles)
    outcomes = read_outcomes(survival, colours) if survival else None
    with write_atomically(directory / "figures") as figures:
        figures.mkdir()
        for section in (cohort, outcomes, model, patterns):
            for figure in section.figures if section else ():
                figure.save(figures)
    with write_atomically(directory / "assets") as assets:
        assets.mkdir()
        _write_assets(assets, cohort)
    context: dict[str, Any] = {
        "model": model,
        "settings": settings,
        "method": METHODS[settings.method],
        "learnt_types": learnt_types,
        "type_scores": [] if type_scores is None else type_scores.to_dict("records"),
    }
    pages = {"model.html": render_template("model.html", **context)} if model else {}
    if patterns:
        pages["patterns.html"] = render_template("patterns.html", page=patterns)
    caveats = []
    if cohort:
        caveats = describe_caveats(cohort.analysed, cohort.batches, model, outcomes, patients_known)
    pages["index.html"] = render_template(
        "cohort.html",
        patterns=patterns,
        cohort=cohort,
        outcomes=outcomes,
        colours=colours,
        version=version,
        flags=FLAGS,
        patients_known=patients_known,
        results=describe_results(cohort.analysed if cohort else [], colours, outcomes),
        caveats=caveats,
        **context,
    )
    for name, page in pages.items():
        with write_atomically(directory / name) as temporary:
            temporary.write_text(page, "utf-8")
