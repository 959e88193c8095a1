"""The cohort page's section on outcomes, from the tables of results/survival/."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from morphoslide.core.tables import read_table
from morphoslide.report.figures import plot_boxes, plot_forest, plot_kaplan_meier
from morphoslide.report.formatting import format_p_value, get_index_title
from morphoslide.report.rendering import Figure
from morphoslide.slides.ids import FileNameAllocator
from morphoslide.statistics.headline import WITHOUT_TRAINING

_SUBSET_TITLES = {"": "All patients", WITHOUT_TRAINING: "Without the patients used in training"}
_TEXT_COLUMNS = ("follow_up", "note", "index", "column", "groups", "covariate", "category", "against")
Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class SubsetAnalysis:
    """One endpoint's models, on all patients or on those not used in training."""

    title: str
    patients: dict[str, list[str]]  # ids by follow-up or matching status
    forests: dict[str, Figure]  # by model: cox, logistic
    curves: dict[str, Figure]  # by index
    covariates: dict[str, Rows]  # by model


@dataclass(frozen=True)
class OutcomeSection:
    """One endpoint's results."""

    subdirectory: str  # of its tables, within survival/
    columns: dict[str, Any]  # the content of columns.json
    analyses: list[SubsetAnalysis]
    risk: dict[str, dict[str, Any]]  # the rows of risk.tsv, by model
    risk_curves: Figure | None
    weights: Rows  # of the risk score, by descending magnitude
    groups: dict[str, tuple[pd.DataFrame, Figure | None]]  # by clinical column
    secondary: dict[str, OutcomeSection]  # the other endpoints, by name

    @property
    def figures(self) -> list[Figure]:
        figures: list[Figure] = []
        for analysis in self.analyses:
            figures += [*analysis.forests.values(), *analysis.curves.values()]
        figures += filter(None, [self.risk_curves, *(figure for _, figure in self.groups.values())])
        for endpoint in self.secondary.values():
            figures += endpoint.figures
        return figures


def read_outcomes(survival: Path, colours: dict[str, str], subdirectory: str = "") -> OutcomeSection:
    """Read the endpoint in `subdirectory` of the directory `survival`, and its secondary endpoints."""
    directory = survival / subdirectory
    columns = json.loads((directory / "columns.json").read_text())
    prefix = f"{Path(subdirectory).name}_" if subdirectory else ""
    reader = _EndpointReader(directory, columns, prefix, colours)
    risk_curves = None
    if len(curves := reader.read_table("risk_kaplan_meier")):
        description = "Each patient is scored by a model that was not trained on them"
        risk_curves = reader.plot_curves("risk_groups", curves, description)
    score_path = directory / "risk_score.json"
    weights = json.loads(score_path.read_bytes())["indices"] if score_path.exists() else []
    return OutcomeSection(
        subdirectory=subdirectory,
        columns=columns,
        analyses=[
            reader.read_analysis(suffix, title)
            for suffix, title in _SUBSET_TITLES.items()
            if (directory / f"cox{suffix}.tsv").exists()
        ],
        risk={row["model"]: row for row in reader.read_table("risk").to_dict("records")},
        risk_curves=risk_curves,
        weights=sorted(weights, key=lambda row: -abs(row["weight"])),
        groups=reader.read_group_comparisons(),
        secondary={
            name: read_outcomes(survival, colours, path) for name, path in columns["endpoints"].items()
        },
    )


@dataclass(frozen=True)
class _EndpointReader:
    directory: Path
    columns: dict[str, Any]  # the content of columns.json
    prefix: str  # of the figures' file names
    colours: dict[str, str]

    def read_table(self, name: str) -> pd.DataFrame:
        """Read `name`.tsv, or return an empty table if the endpoint has none."""
        path = self.directory / f"{name}.tsv"
        text_columns = [*_TEXT_COLUMNS, *(f"group_{column}" for column in self.columns["groups"])]
        return read_table(path, text=text_columns) if path.exists() else pd.DataFrame()

    def read_analysis(self, suffix: str, title: str) -> SubsetAnalysis:
        patients = self.read_table("patients")
        if suffix:
            patients = patients[~patients["used_in_training"]]
        statuses = patients["status"]
        if "follow_up" in patients:
            statuses = patients["follow_up"].mask(patients["follow_up"] == "", statuses)
        forests = {}
        covariates = {}
        for model in ("cox", "logistic"):
            if len(table := self.read_table(f"{model}{suffix}")):
                forests[model] = plot_forest(
                    f"{self.prefix}{model}{suffix}", table, self.colours
                ).attach_caption(
                    f"{self._describe_models(model)} {title}.",
                    patients=title,
                    outcome=self.columns["event" if model == "cox" else "outcome"],
                    covariates=", ".join(self.columns["covariates"]),
                    strata=", ".join(self.columns["strata"]),
                )
                covariates[model] = self.read_table(f"{model}_covariates{suffix}").to_dict("records")
        curves = {}
        if len(table := self.read_table(f"kaplan_meier{suffix}")):
            file_names = FileNameAllocator()
            for index, rows in table.groupby("index", sort=False):
                name = f"kaplan_meier{suffix}_{file_names.allocate_for_id(index)}"
                curves[index] = self.plot_curves(name, rows, title)
        patient_ids = patients.groupby(statuses)["patient_id"].agg(list).to_dict()
        return SubsetAnalysis(title, patient_ids, forests, curves, covariates)

    def plot_curves(self, name: str, curves: pd.DataFrame, patient_description: str) -> Figure:
        event = self.columns["event"]
        caption = (
            f"Kaplan-Meier estimates of “{event}”, with 95 % bands; ticks mark censoring. "
            f"Not adjusted for covariates. {patient_description}."
        )
        if self.columns["strata"] and curves["logrank_p"].notna().any():
            unstratified_p = format_p_value(curves["unstratified_logrank_p"].iloc[0])
            strata = ", ".join(self.columns["strata"])
            caption += f" The test is within strata of {strata}; without them, p is {unstratified_p}."
        figure = plot_kaplan_meier(self.prefix + name, curves, self.columns["time"], self.colours)
        return figure.attach_caption(caption, patients=patient_description, outcome=event)

    def read_group_comparisons(self) -> dict[str, tuple[pd.DataFrame, Figure | None]]:
        """Return the tests and the box plots of each clinical column under `groups`."""
        all_tests = self.read_table("groups")
        if not len(all_tests):
            return {}
        values = self.read_table("group_values")
        file_names = FileNameAllocator()
        comparisons = {}
        for column in self.columns["groups"]:
            tests = all_tests[all_tests["column"] == column].set_index("index")
            groups = values[f"group_{column}"].rename("group")
            patients = values[tests.index].set_axis(groups)[(groups != "").to_numpy()]
            figure = None
            if patients.notna().any(axis=None):
                figure = plot_boxes(f"groups_{file_names.allocate_for_id(column)}", patients, tests)
                caption = f"Indices by {column}, in all patients. {figure.caption}"
                if exploratory := ", ".join(map(get_index_title, tests.index[tests["exploratory"]])):
                    caption += f" Exploratory: {exploratory}."
                figure = figure.attach_caption(caption, column=column)
            comparisons[column] = (tests.reset_index().sort_values("p"), figure)
        return comparisons

    def _describe_models(self, model: str) -> str:
        columns = self.columns
        if model == "cox":
            text = f"Hazard ratios of “{columns['event']}” over “{columns['time']}”, from a Cox model"
        else:
            text = f"Odds ratios of “{columns['outcome']}”, from a logistic model"
        text += " for each index"
        if columns["strata"]:
            text += f" within strata of {', '.join(columns['strata'])}"
        if columns["covariates"]:
            text += f", alone and adjusted for {', '.join(columns['covariates'])}."
        else:
            text += ", with no covariates."
        return f"{text} q is p corrected over all of the study's outcome tests."
