"""The report's summary: each slide's quality flags, the cohort's findings, and their caveats."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from morphoslide.report.formatting import (
    format_count,
    format_number,
    format_p_value,
    format_percent,
    get_index_title,
    is_fraction_index,
)
from morphoslide.report.rendering import Figure
from morphoslide.statistics.headline import MIN_ANNOTATED_PATIENT_COUNT, SIGNIFICANCE_LEVEL, select_findings

if TYPE_CHECKING:
    from morphoslide.report.model_page import ModelPage
    from morphoslide.report.outcome_section import OutcomeSection

ARTEFACT_FLAG_FRACTION = 0.1  # of the usable tissue
UNFAMILIAR_FLAG_FRACTION = 0.2
MIN_TISSUE_MM2 = 1
MIN_NUCLEI_PER_MM2 = 200
_MAX_LISTED_COUNT = 3

_ARTEFACT_NOTE = f"It is always excluded; here it exceeds {ARTEFACT_FLAG_FRACTION:.0%} of the analysed area."
FLAGS = {
    "numbers withheld": "Some of its indices are unreliable, and are left empty.",
    "not H&E": "The stain's colours are not those of haematoxylin and eosin.",
    "pen": f"It has ink on it. {_ARTEFACT_NOTE}",
    "folds": f"Some tissue is folded. {_ARTEFACT_NOTE}",
    "out of focus": f"Some tissue is too blurred to count nuclei in. {_ARTEFACT_NOTE}",
    "partly unreadable": "Part of the file cannot be decoded, and is excluded.",
    "unfamiliar tissue": (
        f"Over {UNFAMILIAR_FLAG_FRACTION:.0%} is unlike the training data, and has no class."
    ),
    "little tissue": f"Under {MIN_TISSUE_MM2} mm² was analysed, which may not represent the tumour.",
    "few nuclei": f"There are under {MIN_NUCLEI_PER_MM2} nuclei per mm². Check the stain and the outlines.",
}


def list_quality_flags(slide: Mapping[str, Any]) -> list[str]:
    """List the keys of `FLAGS` that apply to `slide`, a row of slides.tsv.

    An index that does not apply is NaN or absent.
    """
    tissue = slide["tissue_mm2"]
    conditions = {
        "numbers withheld": bool(slide["reason"]),
        "not H&E": not slide["is_he"],
        "pen": slide["pen_mm2"] > ARTEFACT_FLAG_FRACTION * tissue,
        "folds": slide["fold_mm2"] > ARTEFACT_FLAG_FRACTION * tissue,
        "out of focus": slide["blur_mm2"] > ARTEFACT_FLAG_FRACTION * tissue,
        "partly unreadable": slide["unreadable_mm2"] > 0,
        "unfamiliar tissue": slide.get("fraction_unfamiliar", 0) > UNFAMILIAR_FLAG_FRACTION,
        "little tissue": tissue < MIN_TISSUE_MM2,
        "few nuclei": slide.get("nuclear_density", MIN_NUCLEI_PER_MM2) < MIN_NUCLEI_PER_MM2,
    }
    return [flag for flag, applies in conditions.items() if applies]


class Finding(NamedTuple):
    text: str
    link: str  # to its evidence


def describe_results(
    slides: list[dict[str, Any]], colours: dict[str, str], outcomes: OutcomeSection | None
) -> list[Finding]:
    """Describe the mean composition of `slides`, the analysed rows of slides.tsv, and the outcome tests."""
    findings = []
    table = pd.DataFrame(slides, columns=[f"fraction_{label}" for label in colours])
    if len(fractions := table.mean().set_axis(list(colours)).dropna().nlargest(2 * _MAX_LISTED_COUNT)):
        parts = ", ".join(f"{format_percent(fraction, 0)} {label}" for label, fraction in fractions.items())
        findings.append(Finding(f"The mean composition is {parts}.", "#composition"))
    for endpoint in _list_endpoints(outcomes):
        for model, figure in endpoint.analyses[0].forests.items():
            findings.append(Finding(_describe_tests(model, figure.table), f"#outcome{endpoint.subdirectory}"))
        for column, (tests, _) in endpoint.groups.items():
            if tests["in_headline"].any():
                findings.append(Finding(_describe_group_tests(column, tests), "#groups"))
        if endpoint.risk and endpoint.risk["score"]["in_headline"]:
            findings.append(Finding(_describe_risk_score(endpoint), f"#outcome{endpoint.subdirectory}"))
    return findings


def _describe_risk_score(outcomes: OutcomeSection) -> str:
    score = outcomes.risk["score"]
    verdict = "is" if score["q"] < SIGNIFICANCE_LEVEL else "is not significantly"
    text = (
        f"The risk score for “{outcomes.columns['event']}” has a concordance of {score['concordance']:.2f} "
        f"({score['ci_low']:.2f} to {score['ci_high']:.2f}) on {format_count(score['n'], 'patient')} "
        f"held out from its training, and {verdict} better than chance"
    )
    if gain := outcomes.risk.get("gain"):
        verb = "improves" if gain["q"] < SIGNIFICANCE_LEVEL else "does not significantly improve"
        text += f". It {verb} on the covariates"
    return f"{text}."


def _describe_group_tests(column: str, tests: pd.DataFrame) -> str:
    test_count = tests["in_headline"].sum()
    if (significant := select_findings(tests)).empty:
        return f"No index differs by “{column}” (q < {SIGNIFICANCE_LEVEL}; {test_count} tested)."
    names = [
        f"{get_index_title(row['index'])} (q {format_p_value(row['q'])})" for _, row in significant.iterrows()
    ]
    subject = "1 index differs" if len(names) == 1 else f"{len(names)} indices differ"
    return f"{subject} by “{column}” ({test_count} tested): {_join_names(names)}."


def _join_names(names: list[str]) -> str:
    remainder = [f"and {len(names) - _MAX_LISTED_COUNT} more"] if len(names) > _MAX_LISTED_COUNT else []
    return "; ".join([*names[:_MAX_LISTED_COUNT], *remainder])


def _list_endpoints(outcomes: OutcomeSection | None) -> list[OutcomeSection]:
    return [outcomes, *outcomes.secondary.values()] if outcomes else []


def _quote_outcome(table: pd.DataFrame) -> str:
    return f"“{table['outcome'].iloc[0]}”"


def _describe_tests(model: str, table: pd.DataFrame) -> str:
    tests = table[table["in_headline"]]
    outcome = _quote_outcome(table)
    if tests.empty and table["p"].notna().any():
        return f"Only exploratory indices could be tested against {outcome}."
    if tests.empty:
        return f"No index could be tested against {outcome}. {table['note'].iloc[0]}"
    adjustment = "after adjusting for the covariates" if tests["adjusted"].any() else "with no covariates"
    if strata := table["strata"].iloc[0]:
        adjustment += f", within strata of {strata}"
    if (significant := select_findings(table)).empty:
        criterion = f"q < {SIGNIFICANCE_LEVEL}; {len(tests)} tested"
        return f"No index is associated with {outcome} ({criterion}), {adjustment}."
    ratio = "hazard_ratio" if model == "cox" else "odds_ratio"
    names = [
        f"{get_index_title(row['index'])} ({ratio.replace('_', ' ')} {format_number(row[ratio])} "
        f"per {'10 points' if is_fraction_index(row['index']) else 'SD'}, q {format_p_value(row['q'])})"
        for _, row in significant.iterrows()
    ]
    subject = "1 index is" if len(names) == 1 else f"{len(names)} indices are"
    return f"{subject} associated with {outcome} ({len(tests)} tested), {adjustment}: {_join_names(names)}."


def describe_caveats(
    slides: list[dict[str, Any]],
    batches: dict[str, Figure],
    model: ModelPage | None,
    outcomes: OutcomeSection | None,
    patients_known: bool = True,
) -> list[Finding]:
    findings = [
        finding for endpoint in _list_endpoints(outcomes) for finding in _describe_test_caveats(endpoint)
    ]
    if outcomes and (text := _describe_annotation_counts(outcomes.columns["class_patient_counts"])):
        findings.append(Finding(text, "#outcome"))
    if outcomes and not patients_known:
        text = (
            "Slides without a patient_id each count as a patient. If some share one, p-values are too small, "
            "and the risk score is not held out by patient."
        )
        findings.append(Finding(text, "#outcome"))
    if model and model.metadata and slides:
        scores = model.evaluation.scores if model.evaluation else {}
        if pd.isna(scores.get("balanced_accuracy")):
            text = f"The tissue classes have not been validated in this study. {scores.get('note', '')}"
            findings.append(Finding(text.strip(), "model.html"))
        elif scores["note"]:
            findings.append(Finding(scores["note"], "model.html"))
    for factor, figure in batches.items():
        if (
            differing_indices := figure.table.query(f"kruskal_wallis_p < {SIGNIFICANCE_LEVEL}")["index"]
            .unique()
            .tolist()
        ):
            titles = _join_titles(differing_indices)
            text = f"These indices differ by {factor}, which may be a batch effect: {titles}."
            findings.append(Finding(text, "#batches"))
    if flagged_count := sum(bool(slide["flags"]) for slide in slides):
        text = f"Review the quality flags of {format_count(flagged_count, 'slide')}."
        findings.append(Finding(text, "?flagged=1#slides"))
    return findings


def _describe_annotation_counts(class_patient_counts: dict[str, int] | None) -> str:
    if class_patient_counts is None:
        return (
            "The tissue model does not record on how many patients each class was annotated. Results for a "
            f"class with under {MIN_ANNOTATED_PATIENT_COUNT} are exploratory, but could not be identified."
        )
    rare = [
        f"{label} ({count})"
        for label, count in class_patient_counts.items()
        if count < MIN_ANNOTATED_PATIENT_COUNT
    ]
    if not rare:
        return ""
    return (
        f"These classes were annotated on under {MIN_ANNOTATED_PATIENT_COUNT} patients: {', '.join(rare)}. "
        "Results that depend on them are exploratory, and are excluded from the findings."
    )


def _describe_test_caveats(outcomes: OutcomeSection) -> Iterator[Finding]:
    main_analysis, *sensitivity_analyses = outcomes.analyses
    texts = []
    for model, figure in main_analysis.forests.items():
        tests = figure.table[figure.table["in_headline"]].set_index("index")
        outcome = _quote_outcome(figure.table)
        if tests["note"].str.startswith("Few events").any():
            texts.append(f"The models of {outcome} have few events, so their estimates are unstable.")
        significant = select_findings(tests)
        if "ph_p" in significant:
            titles = _join_titles(significant.index[significant["ph_p"] < SIGNIFICANCE_LEVEL])
            if titles:
                texts.append(f"The hazards are not proportional over time for: {titles}.")
        if "unstratified_q" in tests:
            unstratified = tests.index[tests["unstratified_q"] < SIGNIFICANCE_LEVEL]
            if titles := _join_titles(unstratified.difference(significant.index, sort=False)):
                texts.append(
                    f"These indices are associated with {outcome} only without stratification, so may be "
                    f"confounded by {', '.join(outcomes.columns['strata'])}: {titles}."
                )
        for analysis in sensitivity_analyses:
            replicated = select_findings(analysis.forests[model].table)["index"]
            if titles := _join_titles(significant.index.difference(replicated, sort=False)):
                texts.append(
                    "Without the patients used in training, these indices are no longer associated with "
                    f"{outcome}: {titles}."
                )
    return (Finding(text, f"#outcome{outcomes.subdirectory}") for text in texts)


def _join_titles(columns: Iterable[str]) -> str:
    return ", ".join(map(get_index_title, columns))
