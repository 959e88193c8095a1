"""Test a saved risk score on another study, after excluding training patients and checking units."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import permutations

import numpy as np
import pandas as pd

from morphoslide.annotations.identity import SlideIdentity, TrainingIdentities
from morphoslide.core.errors import InputError
from morphoslide.core.sheets import normalise_category
from morphoslide.indices.definitions import find_index
from morphoslide.slides.ids import read_barcode
from morphoslide.statistics.matching import describe_informative_missingness
from morphoslide.statistics.risk_file import RiskFile, SavedCovariateTerm
from morphoslide.statistics.validation import (
    MIN_TEST_EVENT_COUNT,
    FoldPredictions,
    PatientData,
    ValidationResult,
    tabulate_patient_scores,
    tabulate_validation,
)

EXTERNAL = "external"
# The largest fraction of patients who may lack a weighted index, or have a missing or unknown covariate.
MAX_MISSING_FRACTION = 0.5
# A column is taken to be in other units if its mean is over MAX_MEAN_SHIFT training SDs from the training
# mean, or if its root mean square differs from the training one by a factor over MAX_MAGNITUDE_RATIO.
MAX_MEAN_SHIFT = 4
MAX_MAGNITUDE_RATIO = 5
# The unit check for a risk file of `format_version` 1, which has no covariate means: no real covariate has a
# log hazard ratio above this for one SD.
MAX_LOG_HAZARD_PER_SD = 2
# The days in a day, a week, a month (four conventions) and a year (two).
_DAYS_PER_UNIT = (1, 7, 30, 30.4, 30.44, 365.25 / 12, 365, 365.25)


def find_training_patients(
    file: RiskFile, identities: Mapping[str, Sequence[SlideIdentity]], follow_ups: Iterable[pd.DataFrame]
) -> set[str]:
    """Return the ids of the patients that `file` was fitted on.

    `identities` has each patient's slides. `follow_ups`, the outcomes of every endpoint, is used only for a
    file of `format_version` 1.
    """
    if isinstance(file.fitted_on, TrainingIdentities):
        return {name for name, slides in identities.items() if file.fitted_on.contains_patient(slides)}
    keys = set(file.fitted_on)

    def has_key(text: str) -> bool:
        return hashlib.sha256(text.encode()).hexdigest()[:16] in keys

    matches = {name for name in identities if has_key(name) or has_key(read_barcode(name).patient_id)}
    factors = {old / new for old, new in permutations(_DAYS_PER_UNIT, 2) if max(old, new) > 2 * min(old, new)}
    for outcomes in follow_ups:
        for name, time, event in outcomes[["time", "event"]].dropna().itertuples():
            # The same follow-up may since have been converted to another unit.
            times = {
                time,
                *(time * factor for factor in factors),
                *(round(time * days) for days in _DAYS_PER_UNIT),
            }
            if any(has_key(f"{name} {candidate:g} {event:g}") for candidate in times):
                matches.add(name)
    return matches


def validate_risk_score(
    risk_file: RiskFile,
    patients: PatientData,
    seed: int,
    score_training_ids: Iterable[str] = (),
    tissue_training_ids: Iterable[str] = (),
) -> ValidationResult:
    """Test `risk_file`, unchanged, on the `patients` used to train neither it nor the tissue model."""
    score = risk_file.to_score()
    if missing_indices := [name for name in score.scaling.names if name not in patients.indices]:
        raise InputError(
            f"The risk score needs {', '.join(missing_indices)}, which this study lacks. "
            "Name any columns of your own under `survival.own_indices`."
        )
    notes = []
    for patient_ids, description in (
        (score_training_ids, "that the score was fitted on"),
        (tissue_training_ids, "who trained the tissue model"),
    ):
        if (is_training_patient := patients.outcomes.index.isin(list(patient_ids))).any():
            notes.append(f"{is_training_patient.sum()} patients {description} are left out.")
            patients = patients.select_rows(~is_training_patient)
    if risk_file.format_version == 1:
        notes.append(
            "This file is of version 1: it identifies its training patients only by TCGA barcode, or by "
            "their id with its follow-up, and it lacks the covariates' units."
        )
    if patients.event_count >= MIN_TEST_EVENT_COUNT:
        _check_indices(risk_file, patients)
    if not (has_index := patients.indices[score.scaling.names].notna().any(axis=1)).all():
        notes.append(f"{(~has_index).sum()} patients with no weighted index are left out.")
        patients = patients.select_rows(has_index)
    complete_patients, covariate_notes = (
        _match_covariates(risk_file, patients) if score.covariate_coefficients.any() else (None, [])
    )
    notes += covariate_notes
    patients = complete_patients or patients
    if patients.event_count < MIN_TEST_EVENT_COUNT:
        notes.append(
            f"Validation requires {MIN_TEST_EVENT_COUNT} events, and there are {patients.event_count}."
        )
        return ValidationResult.from_refusal(EXTERNAL, patients, " ".join(notes))
    if complete_patients:
        # Excluding patients can leave an index mostly missing among the rest.
        _check_indices(risk_file, patients)
        values = score.predict(patients.indices, patients.covariates)
    else:
        values = score.compute_scores(patients.indices)[:, None]
    is_high = values[:, 0] > score.threshold
    folds = [FoldPredictions(np.arange(len(values)), values)]
    tables = tabulate_validation(
        EXTERNAL, patients, score, folds, is_high, np.random.default_rng(seed), notes
    )
    return ValidationResult(tables | {"risk_patients": tabulate_patient_scores(patients, score, is_high)})


def _check_indices(file: RiskFile, patients: PatientData) -> None:
    """Raise InputError if imputing a weighted index would falsify the test, or its units differ."""
    remedy = "results/slides.tsv says why. Correct or exclude those slides, or remove `risk_score`."
    for weighted in sorted(file.indices, key=lambda weighted: -abs(weighted.weight)):
        values = patients.indices[weighted.index]
        is_missing = values.isna()
        if is_missing.mean() > MAX_MISSING_FRACTION:
            counts = f"{is_missing.sum()} of {len(values)} patients"
        else:
            counts = describe_informative_missingness(is_missing, patients.outcomes["event"])
        if counts:
            raise InputError(
                f"The risk score needs {weighted.index}, which is missing for {counts}. {remedy}"
            )
        if not find_index(weighted.index):
            _check_units(weighted.index, values, weighted.mean, weighted.sd)


def _check_units(name: str, values: pd.Series, mean: float, sd: float) -> None:
    """Raise InputError if `values` are far from a training distribution with this `mean` and `sd`."""
    magnitudes = sorted([np.hypot(mean, sd), np.hypot(values.mean(), values.std(ddof=0))])
    # The root mean squares, smaller first. Each `> 0` skips its test if the root mean square or `sd` is 0.
    is_rescaled = magnitudes[1] > MAX_MAGNITUDE_RATIO * magnitudes[0] > 0
    if is_rescaled or abs(values.mean() - mean) > MAX_MEAN_SHIFT * sd > 0:
        raise InputError(
            f"{name} has a mean of {values.mean():.4g} (SD {values.std():.3g}) here, and had {mean:.4g} "
            f"(SD {sd:.3g}) where the risk score was fitted. Convert it to that study's units. If it is a "
            "covariate in the same units, leave it out of `survival.covariates`."
        )


def _match_covariates(file: RiskFile, patients: PatientData) -> tuple[PatientData | None, list[str]]:
    """Return the patients whose covariates `file` can code, or None if they are too few; and notes."""
    terms_by_column: dict[str, list[SavedCovariateTerm]] = {}
    for term in file.covariates:
        terms_by_column.setdefault(term.column, []).append(term)
    covariates = pd.DataFrame(index=patients.outcomes.index)
    notes = []
    for name, terms in terms_by_column.items():
        column = patients.covariates.get(name)
        if column is None or pd.api.types.is_numeric_dtype(column) != (terms[0].category is None):
            value_type = "numbers" if terms[0].category is None else "categories"
            return None, [
                f"The gain over the covariates is not estimated: this study lacks {name} as {value_type}."
            ]
        if terms[0].category is None:
            _check_covariate_units(terms[0], column)
            covariates[name] = column
        else:
            covariates[name] = _match_categories(column, terms, lists_reference=file.format_version > 1)
            if len(unknown := column[column.notna() & covariates[name].isna()]):
                labels = ", ".join(sorted(set(unknown)))
                notes.append(f"{len(unknown)} patients have a {name} that the score lacks ({labels}).")
    is_complete = covariates.notna().all(axis=1)
    complete = PatientData(patients.indices, covariates, patients.outcomes).select_rows(is_complete)
    if is_complete.all():
        return complete, notes
    incomplete = f"{(~is_complete).sum()} patients with a missing or unknown covariate"
    if is_complete.mean() < 1 - MAX_MISSING_FRACTION or complete.event_count < MIN_TEST_EVENT_COUNT:
        return None, [*notes, f"The gain over the covariates is not estimated: there are {incomplete}."]
    return complete, [*notes, f"The {incomplete} are left out."]


def _check_covariate_units(term: SavedCovariateTerm, values: pd.Series) -> None:
    if term.mean is not None and term.sd is not None:
        _check_units(term.column, values, term.mean, term.sd)
    elif (log_hazard_ratio := abs(term.alone) * values.std()) > MAX_LOG_HAZARD_PER_SD:
        raise InputError(
            f"The risk score gives one SD of {term.column} ({values.std():.3g}) a log hazard ratio of "
            f"{log_hazard_ratio:.3g}, which is implausible. Convert it to the first study's units."
        )


def _match_categories(
    column: pd.Series, terms: list[SavedCovariateTerm], *, lists_reference: bool
) -> pd.Series:
    """Return `column` in the spelling of `terms`, with NaN for the categories that they do not cover."""
    labels = {label: normalise_category(label) for label in column.dropna().unique()}
    spellings = {normalise_category(term.category or ""): term.category for term in terms}
    if not lists_reference:
        # A file of `format_version` 1 omits the reference category, which sorts first. Accept a label as the
        # reference only if no other label sorts before all the saved categories.
        candidates = {key for key in labels.values() if key < min(spellings)}
        if len(candidates) == 1:
            spellings |= {key: key for key in candidates}
    return column.map({label: spellings.get(key) for label, key in labels.items()})
