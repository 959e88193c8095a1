"""Check a study's config, sheets, patients and clinical table, so that no error hides another."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from snakemake.common.configfile import load_configfile
from snakemake_interface_common.exceptions import WorkflowError

from morphoslide.commands._findings import Findings, abbreviate_names
from morphoslide.commands.init import CONFIG_PATH
from morphoslide.core.classes import resolve_trainable_class_names
from morphoslide.core.sheets import InvalidRowsError
from morphoslide.model.methods import METHODS
from morphoslide.statistics.clinical.reader import read_endpoints
from morphoslide.statistics.matching import MATCHED, match_patients
from morphoslide.study.pooling import NON_TUMOUR_SAMPLE_TYPES
from morphoslide.study.settings import Settings, find_repeated_keys, read_settings
from morphoslide.study.slide_sheet import list_group_columns, read_example_sheet, read_slide_sheet
from morphoslide.workflow.study_config import StudyConfig, load_study


def check_study(findings: Findings) -> StudyConfig:
    """Load the study without its invalid settings and rows, and add those to `findings`."""
    config = {}
    if Path(CONFIG_PATH).exists():
        try:
            config = load_configfile(CONFIG_PATH)
        except WorkflowError as error:
            findings.errors.append(f"{CONFIG_PATH}: {' '.join(str(error.__context__ or error).split())}")
            return StudyConfig(Settings(), [], [])
        findings.errors += find_repeated_keys(Path(CONFIG_PATH))
    valid_config: dict[str, Any] = {}
    for key, value in config.items():
        with findings.collect_errors():
            read_settings({key: value}, METHODS)
            valid_config[key] = value
    if "survival" in config.keys() - valid_config.keys():
        valid_config.pop("clinical", None)  # without its column names, it would cause spurious errors
    with findings.collect_errors():
        return load_study(valid_config)
    settings = read_settings(valid_config, METHODS)
    slides = _read_valid_rows(
        partial(read_slide_sheet, words=settings.sample_words), settings.slides, findings
    )
    examples = [] if settings.model else _read_valid_rows(read_example_sheet, settings.examples, findings)
    with findings.collect_errors():
        resolve_trainable_class_names((example.label for example in examples), settings.classes)
        return StudyConfig(settings, slides, examples)
    return StudyConfig(settings, slides, [])


def _read_valid_rows[Row](
    read: Callable[[Path], list[Row]], path: str | None, findings: Findings
) -> list[Row]:
    rows: list[Row] = []
    if path and Path(path).is_file():
        with findings.collect_errors():
            try:
                rows = read(Path(path))
            except InvalidRowsError as error:
                rows = error.valid_rows
                raise
    return rows


def check_patients(study: StudyConfig, findings: Findings) -> None:
    slides = list(study.slides.values())
    if slides:
        findings.summary.append(f"Patients with slides: {len({row.patient_id for row in slides})}.")
    names_without_patient = [row.slide_id for row in slides if not row.patient_known]
    names_without_patient += [example.path.name for example in study.examples if not example.patient_id]
    if names_without_patient:
        findings.notes.append(
            "Without a patient_id, each of these counts as a separate patient: "
            f"{abbreviate_names(names_without_patient)}. "
            "If some share a patient, scores and p-values will be optimistic."
        )
    findings.notes += [
        f"These slides are the same file: {abbreviate_names(ids)}."
        for ids in _find_key_collisions((row.path.resolve(), row.slide_id) for row in slides)
    ]
    findings.notes += [
        f"Patient ids that differ in letter case or leading zeros count as different: "
        f"{abbreviate_names(ids)}."
        for ids in _find_key_collisions(
            (row.patient_id.casefold().lstrip("0"), row.patient_id) for row in slides
        )
    ]
    normal_ids = [row.slide_id for row in slides if row.sample_type == "normal"]
    if normal_ids and not study.settings.pool_normal:
        findings.notes.append(
            f"Normal tissue stays out of patients' indices (`pool_normal`): {abbreviate_names(normal_ids)}."
        )
    if {"fixed", "frozen"} <= {row.preparation for row in slides} and not study.settings.pool_frozen:
        findings.notes.append("The study has fixed and frozen slides, which are not pooled (`pool_frozen`).")


def _find_key_collisions(pairs: Iterable[tuple[Hashable, str]]) -> list[list[str]]:
    """Return each group of different names that share a key, given `pairs` of a key and a name."""
    groups = defaultdict(set)
    for key, name in pairs:
        groups[key].add(name)
    return [sorted(names) for names in groups.values() if len(names) > 1]


def check_clinical(study: StudyConfig, findings: Findings) -> None:
    if not study.settings.clinical or not Path(study.settings.clinical).is_file():
        return
    with findings.collect_errors():
        sheet_columns = list_group_columns(study.slides.values())
        endpoints = read_endpoints(Path(study.settings.clinical), study.settings.survival, sheet_columns)
        pooled_rows = [
            row
            for row in study.slides.values()
            if study.settings.pool_normal or row.sample_type not in NON_TUMOUR_SAMPLE_TYPES
        ]
        patient_ids = pd.Index([row.patient_id for row in pooled_rows]).unique()
        # Every endpoint is matched, since each can raise. Only the main one is reported.
        matches, *_ = [
            match_patients(patient_ids, endpoint.outcomes, endpoint.covariates.join(endpoint.strata))
            for endpoint in endpoints.values()
        ]
        matched = matches[matches["status"] == MATCHED]
        counts = [f"Patients in the clinical table too: {len(matched)}"]
        if "follow_up" in matched:
            counts += [
                f"{follow_up}: {count}" for follow_up, count in matched["follow_up"].value_counts().items()
            ]
        findings.summary.append(f"{'; '.join(counts)}.")
        findings.notes += [
            f"Patients left out of the outcome models ({status}): {abbreviate_names(list(patients.index))}."
            for status, patients in matches.drop(matched.index).groupby("status")
        ]
