"""The tables of results/survival/: each index's models, groups and the risk score, for every endpoint."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd

from morphoslide.annotations.identity import SlideIdentity, hash_barcode
from morphoslide.core.classes import ClassRoles
from morphoslide.core.errors import InputError
from morphoslide.indices.definitions import PRIMARY, find_index, select_index_columns
from morphoslide.statistics.clinical.reader import ClinicalTable
from morphoslide.statistics.curves import compute_median_split_curves
from morphoslide.statistics.external_validation import find_training_patients, validate_risk_score
from morphoslide.statistics.groups import compare_groups
from morphoslide.statistics.headline import (
    WITHOUT_TRAINING,
    correct_p_values,
    find_duplicate_indices,
    find_exploratory_indices,
    label_tests,
)
from morphoslide.statistics.matching import (
    MATCHED,
    describe_index_gaps,
    describe_informative_missingness,
    match_patients,
    select_binary_outcomes,
    select_followed_patients,
)
from morphoslide.statistics.outcomes import (
    COX,
    LOGISTIC,
    compute_index_steps,
    fit_covariate_model,
    fit_index_models,
)
from morphoslide.statistics.risk_file import RiskFile
from morphoslide.statistics.strata import SITE, Strata
from morphoslide.statistics.validation import PatientData, ValidationResult, cross_validate_score


@dataclass(frozen=True)
class OutcomeSettings:
    """Which indices to test, and how."""

    patterns: Sequence[str] = (PRIMARY,)
    roles: ClassRoles = ClassRoles()
    seed: int = 0
    risk_file: RiskFile | None = None  # to validate, instead of making a score
    stratifies_by_site: bool = True  # if there are several; False where the config has `strata`
    class_patient_counts: Mapping[str, int] = field(default_factory=dict)  # of annotated classes, if known


@dataclass(frozen=True)
class SheetData:
    """What the slide sheet and slides.tsv add to patients.tsv."""

    identities: Mapping[str, Sequence[SlideIdentity]] = field(default_factory=dict)  # by patient
    slides: pd.DataFrame | None = None  # as `describe_index_gaps` takes them
    values: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # by further column and patient

    def list_identities(self, patient_id: str) -> list[SlideIdentity]:
        slides = list(self.identities.get(patient_id, ()))
        barcode_key = hash_barcode(patient_id)
        if barcode_key and all(slide.barcode_key != barcode_key for slide in slides):
            slides.append(SlideIdentity([], barcode_key=barcode_key))
        return slides


@dataclass(frozen=True)
class EndpointResults:
    tables: dict[str, pd.DataFrame]  # by file name
    risk: ValidationResult | None
    strata: Strata


def build_outcome_tables(
    patients: pd.DataFrame, clinical: ClinicalTable, settings: OutcomeSettings
) -> tuple[dict[str, pd.DataFrame], ValidationResult | None]:
    """Return the tables and the risk score of a study with one endpoint."""
    results = analyse_endpoints(patients, {"": clinical}, settings, SheetData())[""]
    return results.tables, results.risk


def analyse_endpoints(
    patients: pd.DataFrame,
    endpoints: Mapping[str, ClinicalTable],
    settings: OutcomeSettings,
    sheet: SheetData,
) -> dict[str, EndpointResults]:
    """Test patients.tsv against each of `endpoints`, and correct the p-values of them all together."""
    # Folds and resamples are assigned by position, so sort to be independent of the sheet's order.
    patients = patients.set_index("patient_id").sort_index()
    score_training_ids: set[str] = set()
    if settings.risk_file:
        score_training_ids = find_training_patients(
            settings.risk_file,
            {patient_id: sheet.list_identities(patient_id) for patient_id in patients.index},
            [clinical.outcomes for clinical in endpoints.values() if "time" in clinical.outcomes],
        )
    results = {
        name: _analyse_endpoint(patients, clinical, settings, sheet, score_training_ids)
        for name, clinical in endpoints.items()
    }
    correct_p_values([endpoint.tables for endpoint in results.values()])
    return results


@dataclass(frozen=True)
class _TestedIndices:
    values: pd.DataFrame  # of the matched patients
    steps: pd.Series  # each index's increment for its hazard or odds ratio, the same in every regression
    duplicates: dict[str, str]  # by duplicate index, the note on why it is not tested
    exploratory: set[str]

    def find_untested(self, event: pd.Series) -> dict[str, str]:
        """Return a note for each index that is a duplicate, or whose missingness follows `event`."""
        notes = {}
        for name, is_missing in self.values.loc[event.index].isna().items():
            if counts := describe_informative_missingness(is_missing, event):
                notes[name] = f"Not tested: it is missing for {counts}."
        return notes | self.duplicates

    def label_tests(self, table: pd.DataFrame) -> pd.DataFrame:
        return label_tests(table, table["index"].isin(self.exploratory))


def _analyse_endpoint(
    patients: pd.DataFrame,
    clinical: ClinicalTable,
    settings: OutcomeSettings,
    sheet: SheetData,
    score_training_ids: Collection[str],
) -> EndpointResults:
    """Run one endpoint's tests. Repeat each model without the training patients, if there are any."""
    classes = [name.removeprefix("area_mm2_") for name in patients if name.startswith("area_mm2_")]
    roles = settings.roles.resolve_names(classes or list(settings.class_patient_counts))
    selected_columns = select_index_columns(list(patients), roles, settings.patterns)
    if reserved_names := [name for name in clinical.own_indices if find_index(name)]:
        raise InputError(
            f"{reserved_names[0]} in survival: own_indices is the name of one of morphoslide's. "
            "Rename that column."
        )
    all_indices = (
        patients[[name for name in patients if find_index(name)]]
        .astype(float)
        .dropna(how="all")
        .join(clinical.own_indices)
    )
    index_gaps = describe_index_gaps(
        patients.index[patients[selected_columns].isna().all(axis=1)], sheet.slides
    )
    matches = match_patients(
        all_indices.index,
        clinical.outcomes.sort_index(),
        clinical.covariates.join(clinical.strata),
        index_gaps,
    )
    indices = all_indices[[*selected_columns, *clinical.own_indices]].dropna(how="all", axis=1)
    indices = indices.loc[matches.index[matches["status"] == MATCHED]]
    exploratory = find_exploratory_indices(all_indices, settings.class_patient_counts, roles)
    duplicates = find_duplicate_indices(indices, preferred=[f"fraction_{roles.tumour}"])
    exploratory |= {original for name, original in duplicates.items() if name in exploratory}
    tested = _TestedIndices(
        indices,
        compute_index_steps(indices),
        {
            name: f"Not tested: it is the same quantity as {original}."
            for name, original in duplicates.items()
        },
        exploratory,
    )
    sheet_values = patients.loc[indices.index].filter([SITE, *set(clinical.sheet_strata) - {SITE}])
    for name, values_by_patient in sheet.values.items():
        sheet_values[name] = [values_by_patient.get(patient_id, "") for patient_id in sheet_values.index]
    strata = Strata.from_columns(clinical, sheet_values, use_default=settings.stratifies_by_site)

    training_ids = patients.index[patients["used_in_training"].astype(bool)]
    patient_table = matches.assign(used_in_training=matches.index.isin(training_ids))
    if strata.codes is not None:
        patient_table["stratum"] = strata.codes.astype("Int64")
    tables = {"patients": patient_table.reset_index()}
    subsets = {"": matches}
    if len(training_ids):
        subsets[WITHOUT_TRAINING] = matches.drop(training_ids, errors="ignore")
    for suffix, subset in subsets.items():
        tables |= {name + suffix: table for name, table in _fit_models(subset, tested, clinical, strata)}
    if len(clinical.groups.columns):
        values = indices if strata.codes is None else indices.loc[strata.codes.index]
        groups = clinical.groups.loc[values.index]
        tables["groups"] = tested.label_tests(compare_groups(values, groups, strata.codes, tested.duplicates))
        tables["group_values"] = groups.add_prefix("group_").join(values).reset_index(names="patient_id")
    if "time" not in matches:
        if settings.risk_file:
            raise InputError(
                "`risk_score` is set, but the clinical table has no time and event to test it on."
            )
        return EndpointResults(tables, None, strata)

    outcomes = strata.join_codes(select_followed_patients(matches))
    covariates = clinical.covariates.loc[outcomes.index]
    if file := settings.risk_file:
        cohort = PatientData(all_indices.loc[outcomes.index], covariates, outcomes)
        risk = validate_risk_score(file, cohort, settings.seed, score_training_ids, training_ids)
        is_exploratory = any(weighted.index in exploratory for weighted in file.indices)
    else:
        excluded_indices = exploratory.union(tested.find_untested(outcomes["event"]))
        predictors = indices.loc[outcomes.index, ~indices.columns.isin(excluded_indices)]
        risk = cross_validate_score(
            PatientData(predictors, covariates, outcomes), settings.seed, training_ids
        )
        is_exploratory = False
    tables |= risk.tables | {"risk": label_tests(risk.tables["risk"], is_exploratory)}
    return EndpointResults(tables, risk, strata)


def _fit_models(
    matches: pd.DataFrame, tested: _TestedIndices, clinical: ClinicalTable, strata: Strata
) -> Iterator[tuple[str, pd.DataFrame]]:
    models = {}
    if "time" in matches:
        models["cox"] = COX, strata.join_codes(select_followed_patients(matches))
    else:
        yield "cox", tested.label_tests(pd.DataFrame(columns=COX.columns))
    if "outcome" in matches:
        models["logistic"] = LOGISTIC, strata.join_codes(select_binary_outcomes(matches))
    for name, (regression, outcomes) in models.items():
        indices = tested.values.loc[outcomes.index]
        covariates = clinical.covariates.loc[outcomes.index]
        untested = tested.find_untested(outcomes["event"])
        table = fit_index_models(regression, indices, outcomes, covariates, tested.steps, untested)
        yield name, tested.label_tests(table)
        if len(covariates.columns):
            yield f"{name}_covariates", fit_covariate_model(regression, outcomes, covariates)
        if regression is COX:
            curves = compute_median_split_curves(indices.drop(columns=list(untested)), outcomes)
            yield "kaplan_meier", curves.assign(exploratory=curves["index"].isin(tested.exploratory))
