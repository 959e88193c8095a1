"""The report's figures: composition, batch effects, outcomes, and held-out performance."""

import numpy as np
import pandas as pd

from morphoslide.report.formatting import format_count, get_index_class, get_index_title, is_fraction_index
from morphoslide.report.rendering import Axis, Figure, estimate_label_width, render_template
from morphoslide.study.pooling import NON_TUMOUR_SAMPLE_TYPES

_QUARTILES = {"minimum": 0, "lower_quartile": 0.25, "median": 0.5, "upper_quartile": 0.75, "maximum": 1}
_MAX_DOT_COUNT = 200  # box plots of more patients than this omit the individual dots
_PANEL_PX = 250
_PANELS_PER_ROW = 4
_MAX_RATIO = 100  # a forest plot's axis is limited to 1/100 to 100; an interval beyond it ends in an arrow
DEFAULT_COLOUR = "#1F2933"
_LOW_GROUP_COLOUR = "#7B8794"


def plot_composition(slides: pd.DataFrame, colours: dict[str, str]) -> Figure:
    """Plot a stacked bar per slide, sorted by the largest class's fraction and linked to the page `stem`."""
    mean_fractions = {label: slides[f"fraction_{label}"].mean() for label in colours}
    labels = sorted(colours, key=lambda label: -mean_fractions[label])
    columns = [f"fraction_{label}" for label in labels]
    slides = slides.sort_values(columns[0], ascending=False, kind="stable")
    svg = render_template(
        "composition.svg",
        bars=list(zip(slides["slide_id"], slides["stem"], slides[columns].fillna(0).to_numpy(), strict=True)),
        colours={label: colours[label] for label in labels},
        legend_width=estimate_label_width(labels),
        name_height=estimate_label_width(slides["slide_id"].tolist()),
    )
    caption = (
        f"Each class's fraction of the classified tissue, in each of {format_count(len(slides), 'slide')}."
    )
    return Figure("composition", svg, slides[["slide_id", *columns]], caption)


def plot_batch_effects(name: str, slides: pd.DataFrame, groups: pd.Series, indices: list[str]) -> Figure:
    """Plot a box per group and index. A patient's slides in one group are averaged, and so count once."""
    slides = slides.dropna(subset=indices, how="all")
    slides = slides[~slides["sample_type"].isin(NON_TUMOUR_SAMPLE_TYPES) | slides["in_patient_indices"]]
    patients = slides[indices].groupby([groups[slides.index].rename("group"), slides["patient_id"]]).mean()
    return plot_boxes(name, patients)


def plot_boxes(name: str, patients: pd.DataFrame, tests: pd.DataFrame | None = None) -> Figure:
    """Plot a box per group and column of `patients`, whose row index has a `group` level.

    `tests` has the rows of groups.tsv, by index. Without it, uncorrected Kruskal-Wallis p-values are shown.
    """
    groups = sorted(set(patients.index.get_level_values("group")))
    left = estimate_label_width(groups)
    panels = []
    rows = []
    for position, index in enumerate(patients.columns[patients.notna().any()]):
        by_group = {group: values.to_numpy() for group, values in patients[index].dropna().groupby("group")}
        p = _compute_kruskal_wallis_p(list(by_group.values())) if tests is None else tests.loc[index, "q"]
        boxes = {group: np.quantile(values, list(_QUARTILES.values())) for group, values in by_group.items()}
        rows += [
            {"index": index, "group": group, "patients": len(by_group[group])}
            | {"kruskal_wallis_p" if tests is None else "q": p}
            | dict(zip(_QUARTILES, box, strict=True))
            for group, box in boxes.items()
        ]
        scale = 100 if is_fraction_index(index) else 1
        row, column = divmod(position, _PANELS_PER_ROW)
        start = left + column * _PANEL_PX
        axis = Axis(
            min(0, 1.04 * scale * patients[index].min()),
            max(0, 1.04 * scale * patients[index].max()) or 1,
            start,
            start + _PANEL_PX - 56,
        )
        panels.append(
            {
                "index": index,
                "row": row,
                "axis": axis,
                "scale": scale,
                "boxes": boxes,
                "values": by_group,
                "p": p,
            }
        )
    width = left + _PANEL_PX * min(len(panels), _PANELS_PER_ROW)
    return Figure(
        name,
        render_template(
            "batches.svg",
            panels=panels,
            groups=groups,
            has_dots=len(patients) <= _MAX_DOT_COUNT,
            left=left,
            width=width,
            test="Kruskal-Wallis p" if tests is None else "q",
        ),
        pd.DataFrame(rows),
        "Boxes show the median, quartiles and range over the n patients who have that index. "
        + (
            "The p-values are not corrected."
            if tests is None
            else "q is a rank test's p, corrected over all of the study's outcome tests."
        ),
    )


def _compute_kruskal_wallis_p(groups: list[np.ndarray]) -> float:
    from scipy.stats import kruskal  # slow to import, and not needed in a study of one batch

    varies = len(groups) > 1 and np.ptp(np.concatenate(groups)) > 0
    return float(kruskal(*groups).pvalue) if varies else np.nan


def plot_forest(name: str, models: pd.DataFrame, colours: dict[str, str]) -> Figure:
    """Plot the ratios and intervals of `models`, a Cox or logistic table."""
    ratio = "hazard_ratio" if "hazard_ratio" in models else "odds_ratio"
    left = max(estimate_label_width([get_index_title(index) for index in models["index"]]), 190) + 80
    bounds = np.clip(
        [0.5, 2, *models["ci_low"].dropna(), *models["ci_high"].dropna()], 1 / _MAX_RATIO, _MAX_RATIO
    )
    rows = models.assign(
        ratio=models[ratio],
        unstratified_ratio=models.get(f"unstratified_{ratio}"),
        colour=[colours.get(get_index_class(index), DEFAULT_COLOUR) for index in models["index"]],
    )
    svg = render_template(
        "forest.svg",
        groups=[(index, group.to_dict("records")) for index, group in rows.groupby("index", sort=False)],
        axis=Axis(bounds.min(), bounds.max(), left, left + 270, logarithmic=True),
        title=ratio.replace("_", " ").capitalize(),
        is_cox="ph_p" in models,
        is_stratified="unstratified_p" in models,
    )
    return Figure(name, svg, models)


def plot_kaplan_meier(name: str, curves: pd.DataFrame, time_column: str, colours: dict[str, str]) -> Figure:
    """Plot `curves`, the high and the low curve of one index."""
    first = curves.iloc[0]
    x = Axis(0, curves["time"].max() * 1.02, 78, 480)
    y = Axis(0, 1, 270, 58)
    high_colour = colours.get(get_index_class(first["index"]), DEFAULT_COLOUR)
    groups = [
        {
            "name": group,
            "colour": high_colour if group == "high" else _LOW_GROUP_COLOUR,
            "line": _build_step_points(curve["time"], curve["survival"], x, y),
            "band": _build_step_points(curve["time"], curve["ci_high"], x, y)
            + _build_step_points(curve["time"], curve["ci_low"], x, y)[::-1],
            "censored": curve.loc[curve["censored"] > 0, ["time", "survival"]].to_numpy(),
            "at_risk": [count_at_risk(curve, time) for time, _ in x.list_ticks()],
        }
        for group, curve in curves.groupby("group")
    ]
    svg = render_template(
        "kaplan_meier.svg", groups=groups, x=x, y=y, split=first.to_dict(), time_column=time_column
    )
    return Figure(name, svg, curves)


def count_at_risk(curve: pd.DataFrame, time: float) -> int:
    """Count the patients followed until `time` or later."""
    return int(max(curve.loc[curve["time"] >= time, "at_risk"], default=0))


def _build_step_points(times: pd.Series, levels: pd.Series, x: Axis, y: Axis) -> list[str]:
    corners = zip(times.repeat(2).iloc[1:], levels.repeat(2).iloc[:-1], strict=True)
    return [f"{x(time)},{y(level)}" for time, level in corners]


def plot_confusion(counts: pd.DataFrame, colours: dict[str, str]) -> Figure:
    """Plot `counts`, which has a row per true label and a column per predicted label."""
    svg = render_template(
        "confusion.svg",
        rows=list(zip(counts.index, counts.to_numpy(), strict=True)),
        columns=list(counts.columns),
        colours=colours,
        margin=estimate_label_width(list(colours)),
    )
    return Figure("confusion", svg, counts.add_prefix("predicted_").reset_index(names="label"))


def plot_agreement(
    name: str, table: pd.DataFrame, x: tuple[str, str], y: tuple[str, str], colours: dict[str, str]
) -> Figure:
    """Plot two fractions that should be equal. `x` and `y` are (column, title); `colours` is by `label`."""
    point_colours = table["label"].map(colours) if colours else [DEFAULT_COLOUR] * len(table)
    svg = render_template(
        "agreement.svg",
        points=list(zip(100 * table[x[0]], 100 * table[y[0]], point_colours, strict=True)),
        x=Axis(0, 100, 56, 296),
        y=Axis(0, 100, 252, 12),
        titles=(x[1], y[1]),
        colours=colours,
        legend_width=estimate_label_width(list(colours)),
    )
    return Figure(name, svg, table)
