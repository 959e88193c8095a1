"""Find a clinical table's columns: by the config, or by the names in TCGA-CDR, cBioPortal and GDC."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

from morphoslide.core.errors import InputError
from morphoslide.core.sheets import Sheet, is_missing, normalise_column_name
from morphoslide.statistics.clinical.dates import describe_numeric_dates, is_date_column
from morphoslide.statistics.clinical.sentinels import describe_missing_code_setting
from morphoslide.statistics.settings import SurvivalSettings, format_survival_setting

KNOWN_PATIENT_COLUMNS = ("patient_id", "bcr_patient_barcode", "_PATIENT")
# Time and event column pairs. Overall survival is the default endpoint.
OVERALL_SURVIVAL = (
    ("OS.time", "OS"),
    ("OS_MONTHS", "OS_STATUS"),
    ("Overall Survival (Months)", "Overall Survival Status"),
    ("time", "event"),
    ("days_to_death", "vital_status"),
    ("death_days_to", "vital_status"),
)
CDR_ENDPOINTS = tuple((f"{name}.time", name) for name in ("OS", "DSS", "DFI", "PFI"))
OTHER_ENDPOINTS = (
    *CDR_ENDPOINTS[1:],
    *((f"{name}_MONTHS", f"{name}_STATUS") for name in ("DSS", "DFS", "PFS", "RFS")),
    ("days_to_last_follow_up", "vital_status"),
)
KNOWN_AGE_COLUMNS = (
    *("age_at_initial_pathologic_diagnosis", "age", "Diagnosis Age", "age_at_index", "age_at_diagnosis"),
    *("age_at_initial_diagnosis", "age_at_dx", "age_dx", "age_years", "age (years)"),
)
KNOWN_CANCER_TYPE_COLUMNS = ("type", "CANCER_TYPE_ACRONYM")
# GDC and TCGA store the time of death and the time of last contact in separate columns.
DEATH_TIME_COLUMNS = ("days_to_death", "death_days_to")
LAST_CONTACT_COLUMNS = ("days_to_last_follow_up", "last_contact_days_to", "days_to_follow_up")
GDC_PATIENT_COLUMNS = ("case_submitter_id", "cases.submitter_id")
KNOWN_COLUMNS = (
    *KNOWN_PATIENT_COLUMNS,
    *GDC_PATIENT_COLUMNS,
    *chain(*OVERALL_SURVIVAL, *OTHER_ENDPOINTS),
    *KNOWN_AGE_COLUMNS[:3],
    *KNOWN_CANCER_TYPE_COLUMNS,
)
_GDC_PREFIXES = ("cases.", "demographic.", "diagnoses.", "follow_ups.", "project.")
_DEATH_EVENT_PATTERN = re.compile(r"vital|dead|death|died|deceased|^os(status|event)?$")


@dataclass(frozen=True)
class EndpointColumns:
    time: str
    event: str
    last_contacts: list[str]  # hold the times of censored patients, if `time` does not
    start_date: str | None  # set if the times are dates

    @property
    def times(self) -> list[str]:
        return [self.time, *self.last_contacts]


def find_column(sheet: Sheet, names: Iterable[str]) -> str | None:
    """Return the column for the first of `names` that is present, with or without one of GDC's prefixes."""
    present_columns = {normalise_column_name(column): column for column in sheet.columns}
    for name in names:
        if name in sheet.columns:
            return name
        unprefixed_name = name.partition(".")[2] if name.casefold().startswith(_GDC_PREFIXES) else name
        for key in map(
            normalise_column_name,
            (name, unprefixed_name, *(prefix + unprefixed_name for prefix in _GDC_PREFIXES)),
        ):
            if key in present_columns:
                return present_columns[key]
    return None


def require_column(sheet: Sheet, name: str) -> str:
    """Return the table's spelling of `name`. Raise InputError if `sheet` has no such column."""
    column = find_column(sheet, [name]) or name
    sheet.require_columns(column)
    return column


def find_gdc_patient_column(sheet: Sheet) -> str | None:
    return find_column(sheet, [*GDC_PATIENT_COLUMNS, "submitter_id"])


def find_patient_column(sheet: Sheet, name: str | None) -> str:
    if name:
        return require_column(sheet, name)
    if column := find_column(sheet, KNOWN_PATIENT_COLUMNS) or find_gdc_patient_column(sheet):
        return column
    raise _make_unnamed_column_error(sheet, "patient", "")


def find_endpoint_columns(
    sheet: Sheet, settings: SurvivalSettings, endpoint_name: str
) -> EndpointColumns | None:
    """Find the time and event columns. A column named in `settings` is paired only with its counterpart.

    Return None if there are none, and `settings.outcome` or `settings.groups` makes them optional.
    """
    time = require_column(sheet, settings.time) if settings.time else None
    event = require_column(sheet, settings.event) if settings.event else None
    if not (time and event):
        for pair in OVERALL_SURVIVAL + (OTHER_ENDPOINTS if time or event else ()):
            known_time, known_event = (find_column(sheet, [name]) for name in pair)
            if known_time and known_event and time in (None, known_time) and event in (None, known_event):
                time = known_time
                event = known_event
                break
    # A column named "time" is paired with the configured event only for the main endpoint, and only if no
    # column is named "event".
    if event and not time and not endpoint_name and not find_column(sheet, ["event"]):
        time = find_column(sheet, ["time"])
    if not (time or event) and (settings.outcome or settings.groups):
        return None
    if not time:
        raise _make_unnamed_column_error(sheet, "time", endpoint_name)
    if not (settings.start_date or settings.time_is_duration):
        _require_durations(sheet, time, event, endpoint_name)
        if settings.last_contact:
            _require_durations(sheet, require_column(sheet, settings.last_contact), event, endpoint_name)
    if not event:
        raise _make_unnamed_column_error(sheet, "event", endpoint_name)
    start_date = require_column(sheet, settings.start_date) if settings.start_date else None
    if settings.last_contact:
        return EndpointColumns(time, event, [require_column(sheet, settings.last_contact)], start_date)
    death_column = find_column(sheet, DEATH_TIME_COLUMNS)
    contact_columns = [column for name in LAST_CONTACT_COLUMNS if (column := find_column(sheet, [name]))]
    is_death_event = bool(_DEATH_EVENT_PATTERN.search(normalise_column_name(event)))
    is_survival_time = time == death_column or (time in contact_columns and is_death_event)
    if death_column and contact_columns and is_survival_time:
        return EndpointColumns(death_column, event, contact_columns, start_date)
    return EndpointColumns(time, event, [], start_date)


def _require_durations(sheet: Sheet, column: str, event: str | None, endpoint_name: str) -> None:
    """Raise InputError if the times in `column` are dates, or are numbers that may be dates."""
    setting = format_survival_setting(
        {"start_date": "NAME", "time": column, "event": event or "NAME"}, endpoint_name
    )
    remedy = f"the time needs a start date, such as that of diagnosis. Name its column, as in {setting}."
    if is_date_column(sheet, column):
        raise InputError(f"{sheet.path}: {column} holds dates, so {remedy} {_describe_header(sheet)}")
    if evidence := describe_numeric_dates(sheet, column):
        override = format_survival_setting({"time_is_duration": True}, endpoint_name)
        raise InputError(
            f"{sheet.path}: {column} {evidence}. If it holds dates, write them as in 2020-01-31; {remedy} "
            f"If it holds durations, set {override}. {describe_missing_code_setting(column)}"
        )


def is_cdr_endpoint(columns: EndpointColumns) -> bool:
    """Return whether `columns` are a pair of TCGA-CDR's, in which 1 is defined as the event."""
    keys = (normalise_column_name(columns.time), normalise_column_name(columns.event))
    return keys in [
        (normalise_column_name(time), normalise_column_name(event)) for time, event in CDR_ENDPOINTS
    ]


def is_download_time(sheet: Sheet, column: str) -> bool:
    """Return whether `column` is a time of TCGA-CDR, cBioPortal or GDC, which have true negative values."""
    names = [
        *(time for time, _ in OVERALL_SURVIVAL + OTHER_ENDPOINTS if time != "time"),
        *LAST_CONTACT_COLUMNS,
    ]
    return any(find_column(sheet, [name]) == column for name in names)


def find_default_covariates(sheet: Sheet) -> list[str]:
    """Find age and cancer type. A GDC download has every column, whether or not its project filled it."""
    cancer_types = [*KNOWN_CANCER_TYPE_COLUMNS, *(["project_id"] if find_gdc_patient_column(sheet) else [])]
    covariates = []
    for names in (KNOWN_AGE_COLUMNS, cancer_types):
        present_columns = filter(None, (find_column(sheet, [name]) for name in names))
        populated_columns = [
            column for column in present_columns if not all(is_missing(row[column]) for row in sheet.rows)
        ]
        covariates += populated_columns[:1]
    return covariates


def _make_unnamed_column_error(sheet: Sheet, role: str, endpoint_name: str) -> InputError:
    remedy = f"Name it in the config, as {format_survival_setting({role: 'NAME'}, endpoint_name)}."
    if role == "time" and any(is_date_column(sheet, column) for column in sheet.columns):
        keys = dict.fromkeys(("start_date", "time", "event"), "NAME")
        remedy += (
            " For the days between two dates, name the start date too, as in "
            f"{format_survival_setting(keys, endpoint_name)}."
        )
    return InputError(f"{sheet.path}: which is the {role} column? {remedy} {_describe_header(sheet)}")


def _describe_header(sheet: Sheet) -> str:
    return f"The header has: {', '.join(sheet.columns)[:500]}."
