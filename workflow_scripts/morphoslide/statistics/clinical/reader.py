"""Clinical tables: TCGA-CDR, cBioPortal and GDC as downloaded, and any other by naming its columns."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from morphoslide.core.errors import InputError, raise_problems
from morphoslide.core.problems import abbreviate_list
from morphoslide.core.sheets import (
    BOOLEAN_WORDS,
    Row,
    RowError,
    Sheet,
    is_footer,
    is_formula_error,
    is_missing,
    normalise_column_name,
    read_sheet,
    unify_spellings,
)
from morphoslide.statistics.clinical.columns import (
    KNOWN_COLUMNS,
    EndpointColumns,
    find_column,
    find_default_covariates,
    find_endpoint_columns,
    find_gdc_patient_column,
    find_patient_column,
    is_cdr_endpoint,
    is_download_time,
    require_column,
)
from morphoslide.statistics.clinical.dates import is_date_column, read_dates
from morphoslide.statistics.clinical.event_codes import (
    EventCoding,
    is_absence_name,
    is_event_name,
    is_outcome_name,
    resolve_codes,
)
from morphoslide.statistics.clinical.sentinels import (
    blank_missing_codes,
    describe_missing_code_setting,
    find_date_sentinels,
    find_numeric_sentinels,
    refuse_sentinels,
)
from morphoslide.statistics.settings import EndpointSettings, SurvivalSettings, format_survival_setting

# The most distinct values that a numeric column under `survival.groups` may have.
MAX_NUMERIC_GROUP_COUNT = 12
_NUMBER_PATTERN = re.compile(r"[+\-\N{MINUS SIGN}]?[\d.,]+([eE][+-]?\d+)?")

type _Value = float | str | None
type _CellParser = Callable[[Row], _Value]


@dataclass(frozen=True)
class ClinicalTable:
    """One endpoint's tables, with one row per patient, indexed by id. Missing values are NaN."""

    outcomes: pd.DataFrame  # time and event, outcome, or all three; event and outcome are 1 or 0
    covariates: pd.DataFrame  # a column of numbers or of category names for each
    columns: dict[str, str]  # the file's name for each column of `outcomes`
    repeated_rows: int
    # Further columns that the config names, each for the same patients.
    strata: pd.DataFrame
    groups: pd.DataFrame
    own_indices: pd.DataFrame
    sheet_strata: tuple[str, ...] = ()  # strata that only the slide sheet has, in the sheet's spelling


@dataclass(frozen=True)
class _ColumnLayout:
    """The columns that one endpoint's analyses use."""

    patient: str
    endpoint: EndpointColumns | None
    outcome: str | None
    roles: dict[str, list[str]]  # covariates, strata, groups and own_indices
    dtypes: dict[str, type]  # of the columns in `roles`: float or object


class _Record(NamedTuple):
    """The parsed values of one row."""

    line: int
    values: dict[str, _Value]  # by the file's name for each column
    primary: bool | None  # in a GDC download, whether the row is of the disease that was studied


def read_clinical(path: Path, **settings: Any) -> ClinicalTable:
    """Read the main endpoint. `settings` are keys of the config's `survival` section."""
    return read_endpoints(path, SurvivalSettings(**settings))[""]


def read_endpoints(
    path: Path, settings: SurvivalSettings, sheet_columns: Collection[str] = ()
) -> dict[str, ClinicalTable]:
    """Read the main endpoint (key "") and each secondary one (by name), parsing `path` once.

    A stratum that is in `sheet_columns` (the slide sheet's) and not in the table goes to `sheet_strata`.
    Raise one InputError with a line for each problem.
    """
    sheet = read_sheet(path, expected=[*KNOWN_COLUMNS, *settings.column_names])
    sheet = blank_missing_codes(sheet, _resolve_column_keys(sheet, settings.missing_codes))
    sheet_spellings = {normalise_column_name(column): column for column in sheet_columns}
    sheet_strata = {
        name: sheet_spellings[normalise_column_name(name)]
        for name in settings.strata or ()
        if normalise_column_name(name) in sheet_spellings and not find_column(sheet, [name])
    }
    table_strata = [name for name in settings.strata or () if name not in sheet_strata]
    valid_values = _resolve_column_keys(sheet, settings.valid_values)
    main = settings.model_copy(update={"strata": table_strata, "valid_values": valid_values})
    endpoints: dict[str, ClinicalTable] = {}
    problems: list[str] = []
    for name in ("", *settings.endpoints):
        try:
            endpoint_settings = _merge_endpoint(sheet, main, settings.endpoints[name]) if name else main
            clinical = _read_endpoint(sheet, endpoint_settings, name)
            if name and not endpoint_settings.event and "" in endpoints:
                _refuse_main_event(name, clinical, endpoints[""])
            endpoints[name] = replace(clinical, sheet_strata=tuple(sheet_strata.values()))
        except InputError as error:
            problems += str(error).splitlines()
    raise_problems(list(dict.fromkeys(problems)))
    return endpoints


def _resolve_column_keys(sheet: Sheet, codes: Mapping[str, list[str]]) -> dict[str, list[str]]:
    return {require_column(sheet, name): column_codes for name, column_codes in codes.items()}


def _merge_endpoint(sheet: Sheet, main: SurvivalSettings, endpoint: EndpointSettings) -> SurvivalSettings:
    """Return the settings of a secondary `endpoint`. If its times are dates, it inherits `start_date`."""
    update: dict[str, Any] = endpoint.model_dump() | {"outcome": None, "groups": []}
    if (
        not endpoint.start_date
        and endpoint.time
        and is_date_column(sheet, require_column(sheet, endpoint.time))
    ):
        update["start_date"] = main.start_date
    return main.model_copy(update=update)


def _refuse_main_event(name: str, secondary: ClinicalTable, main: ClinicalTable) -> None:
    if secondary.columns["event"] == main.columns.get("event"):
        raise InputError(
            f"The endpoint '{name}' names only a time, whose event is the main endpoint's, "
            f"{main.columns['event']}. Set {format_survival_setting({'event': 'NAME'}, name)}."
        )


def _read_endpoint(sheet: Sheet, settings: SurvivalSettings, name: str) -> ClinicalTable:
    layout = _find_layout(sheet, settings, name)
    sheet.parse_rows(partial(_refuse_footer, column=layout.patient))  # before its totals are read as codes
    table = _join_rows(sheet, layout, _make_parsers(sheet, layout, settings, name))
    outcomes = pd.DataFrame(index=table.index)
    columns = {}
    if endpoint := layout.endpoint:
        outcomes["time"] = _compute_times(sheet, table, endpoint)
        outcomes["event"] = table[endpoint.event].astype(float)
        time_label = " or ".join(endpoint.times)
        if endpoint.start_date:
            time_label = f"days from {endpoint.start_date} to {time_label}"
        columns = {"time": time_label, "event": endpoint.event}
    if layout.outcome:
        outcomes["outcome"] = table[layout.outcome].astype(float)
        columns["outcome"] = layout.outcome
    table = table[list(layout.dtypes)].astype(layout.dtypes)
    for column in layout.roles["groups"]:
        if (count := table[column].nunique()) > MAX_NUMERIC_GROUP_COUNT and _is_numeric_column(
            sheet.rows, column
        ):
            raise InputError(
                f"{sheet.path}: {column} has {count} different numbers, too many for survival: groups. "
                "Add a column that puts them in classes."
            )
    return ClinicalTable(
        outcomes=outcomes,
        covariates=table[layout.roles["covariates"]],
        columns=columns,
        repeated_rows=len(sheet.rows) - len(table),
        strata=_convert_to_categories(table[layout.roles["strata"]]),
        groups=_convert_to_categories(table[layout.roles["groups"]]),
        own_indices=table[layout.roles["own_indices"]],
    )


def _refuse_footer(row: Row, column: str) -> None:
    if row.parse_name(column) and is_footer(row[column]):
        raise RowError(f"{column} is '{row[column]}', which is not a patient. Delete the row.", "footer")


def _find_layout(sheet: Sheet, settings: SurvivalSettings, name: str) -> _ColumnLayout:
    def require_columns(names: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(require_column(sheet, name) for name in names))

    patient = find_patient_column(sheet, settings.patient)
    endpoint = find_endpoint_columns(sheet, settings, name)
    outcome = require_column(sheet, settings.outcome) if settings.outcome else None
    covariates = (
        find_default_covariates(sheet)
        if settings.covariates is None
        else require_columns(settings.covariates)
    )
    strata = require_columns(settings.strata or ())
    roles = {
        "covariates": [column for column in covariates if column not in strata],
        "strata": strata,
        "groups": require_columns(settings.groups),
        "own_indices": require_columns(settings.own_indices),
    }
    reserved = [
        patient,
        outcome,
        *([*endpoint.times, endpoint.event, endpoint.start_date] if endpoint else []),
    ]
    if endpoint and endpoint.event in (*endpoint.times, endpoint.start_date):
        raise InputError(f"{endpoint.event} is both the event and a time. Name another column for one.")
    if endpoint and outcome == endpoint.event and (settings.outcome_yes_codes or settings.outcome_no_codes):
        raise InputError(
            f"{outcome} is both `event` and `outcome`, so `event_codes` applies to both. "
            "Remove `outcome_yes_codes` and `outcome_no_codes`, or copy the column."
        )
    for key, columns in roles.items():
        if overlap := [column for column in columns if column in reserved]:
            raise InputError(f"{overlap[0]} is the patient or an outcome. Remove it from survival: {key}.")
    if dates := [column for column in roles["covariates"] if is_date_column(sheet, column)]:
        raise InputError(
            f"{sheet.path}: the covariate {dates[0]} holds dates. Use numbers, such as age or year."
        )
    dtypes: dict[str, type] = dict.fromkeys([*strata, *roles["groups"]], object)
    dtypes |= {column: float if _is_numeric_column(sheet.rows, column) else object for column in covariates}
    dtypes |= dict.fromkeys(roles["own_indices"], float)
    return _ColumnLayout(patient, endpoint, outcome, roles, dtypes)


def _make_parsers(
    sheet: Sheet, layout: _ColumnLayout, settings: SurvivalSettings, name: str
) -> dict[str, _CellParser]:
    """Make a parser for each used column. One InputError names every column whose coding is ambiguous."""
    factories: dict[str, Callable[[], _CellParser]] = {}
    parser_arguments = (sheet, layout.patient, settings)
    format_setting = partial(format_survival_setting, endpoint_name=name)
    if endpoint := layout.endpoint:
        if endpoint.start_date:
            date_columns = [endpoint.start_date, *endpoint.times]
            dates = read_dates(sheet, date_columns, settings.date_order)
            factories = {
                column: partial(_make_date_parser, *parser_arguments, column, dates)
                for column in date_columns
            }
        else:
            factories = {
                column: partial(_make_number_parser, *parser_arguments, column) for column in endpoint.times
            }
        coding = EventCoding(
            "event_codes", "censored_codes", settings.event_codes, settings.censored_codes, format_setting
        )
        trust_flags = is_event_name(endpoint.event) or is_cdr_endpoint(endpoint)
        factories[endpoint.event] = partial(
            _make_code_parser, sheet, endpoint.event, coding, trust_flags=trust_flags
        )
    # A column that is both the event and the outcome has one coding, the event's.
    if layout.outcome and layout.outcome not in factories:
        factories[layout.outcome] = partial(
            _make_code_parser,
            sheet,
            layout.outcome,
            EventCoding(
                "outcome_yes_codes",
                "outcome_no_codes",
                settings.outcome_yes_codes,
                settings.outcome_no_codes,
                format_setting,
            ),
            trust_flags=is_outcome_name(layout.outcome),
            trust_words=not is_absence_name(layout.outcome),  # or the odds of `alive` would be those of death
        )
    for column, dtype in layout.dtypes.items():
        make_parser = _make_number_parser if dtype is float else _make_category_parser
        factories[column] = partial(make_parser, *parser_arguments, column)
    parsers = {}
    problems = []
    for column, factory in factories.items():
        try:
            parsers[column] = factory()
        except InputError as error:
            problems.append(str(error))
    raise_problems(problems)
    return parsers


def _list_patient_cells(sheet: Sheet, patient: str, column: str) -> list[str]:
    """List the non-missing cells of `column`, without those that repeat a value for a patient."""
    pairs = {(row[patient], row[column]) for row in sheet.rows}
    return [text for _, text in pairs if not is_missing(text)]


def _make_code_parser(sheet: Sheet, column: str, coding: EventCoding, **options: bool) -> _CellParser:
    is_event_by_text = resolve_codes(sheet, column, coding, **options)
    return lambda row: is_event_by_text.get(row[column])


def _make_number_parser(sheet: Sheet, patient: str, settings: SurvivalSettings, column: str) -> _CellParser:
    sentinels = find_numeric_sentinels(
        column, _list_patient_cells(sheet, patient, column), is_categorical=False
    )
    if is_download_time(sheet, column):
        # These downloads have real negative times, so values between -10 and 0 are not codes.
        sentinels = {code: count for code, count in sentinels.items() if not -10 < float(code) < 0}
    refuse_sentinels(sheet, column, sentinels, settings.valid_values.get(column, ()))
    remedy = f" Correct it. {describe_missing_code_setting(column)}"
    return lambda row: row.parse_number(column, remedy)


def _make_date_parser(
    sheet: Sheet, patient: str, settings: SurvivalSettings, column: str, dates: Mapping[str, date]
) -> _CellParser:
    sentinels = find_date_sentinels(_list_patient_cells(sheet, patient, column), dates)
    refuse_sentinels(sheet, column, sentinels, settings.valid_values.get(column, ()))
    order = f" with `date_order: {settings.date_order}`" if settings.date_order else " like the others"
    remedy = (
        "With `start_date`, times must be complete dates, such as 2020-01-31 or a spreadsheet's date cells. "
        f"{describe_missing_code_setting(column)}"
    )

    def parse_day(row: Row) -> int | None:
        text = row[column]
        if text in dates:
            return dates[text].toordinal()
        if is_missing(text):
            return None
        raise RowError(f"{column} is '{text}', which is not a date{order}. {remedy}", "date", text)

    return parse_day


def _make_category_parser(sheet: Sheet, patient: str, settings: SurvivalSettings, column: str) -> _CellParser:
    """Make a parser that maps spellings differing only in case or spacing to the most frequent one."""
    sentinels = find_numeric_sentinels(
        column, _list_patient_cells(sheet, patient, column), is_categorical=True
    )
    refuse_sentinels(sheet, column, sentinels, settings.valid_values.get(column, ()))
    texts = [row[column] for row in sheet.rows]
    if errors := sorted(set(filter(is_formula_error, texts))):
        raise InputError(
            f"{sheet.path}: {column} has formula errors ({', '.join(errors)}). Correct them. "
            f"{describe_missing_code_setting(column)}"
        )
    # A treatment of "none" is a category, and so is "-" in a column that has "+".
    categories = {"none", *(["-"] if "+" in texts else [])}
    labels = unify_spellings(text for text in texts if not is_missing(text) or text.lower() in categories)
    return lambda row: labels.get(row[column])


def _join_rows(sheet: Sheet, layout: _ColumnLayout, parsers: Mapping[str, _CellParser]) -> pd.DataFrame:
    """Parse the rows and merge them into one per patient. Raise InputError if they contradict each other."""
    endpoint = layout.endpoint
    is_gdc = bool(find_gdc_patient_column(sheet))
    primary = find_column(sheet, ["diagnosis_is_primary_disease"])
    contacts = endpoint.last_contacts if endpoint else []
    records: dict[str, list[_Record]] = defaultdict(list)

    def add_row(row: Row) -> None:
        values = {column: parse_cell(row) for column, parse_cell in parsers.items()}
        if endpoint and contacts:
            _refuse_survivor_with_death_time(row, endpoint, values[endpoint.time])
        patient_id = row[layout.patient]
        if not patient_id or (not row.parse_name(layout.patient) and patient_id in records):
            id_text = repr(patient_id) if patient_id else "empty"
            raise InputError(f"{layout.patient} is {id_text}. Name the patient, or delete the row.")
        record = _Record(row.line, values, BOOLEAN_WORDS.get(row[primary].lower()) if primary else None)
        for other in records[patient_id]:
            # GDC has a row for each diagnosis, and another disease has other covariates.
            is_same_disease = not is_gdc or (record.primary == other.primary and record.primary is not False)
            ignored = [*contacts, *(() if is_same_disease else layout.dtypes)]
            if column := _find_contradiction(record, other, ignored):
                raise RowError(
                    f"{patient_id} is also on line {other.line}, with another {column}. Keep one row.",
                    "contradiction",
                    patient_id,
                )
        if all(record[1:] != other[1:] for other in records[patient_id]):
            records[patient_id].append(record)

    sheet.parse_rows(add_row)
    patients = {
        patient_id: _merge_records(rows, contacts, layout.dtypes) for patient_id, rows in records.items()
    }
    return pd.DataFrame.from_dict(patients, "index", dtype=object).rename_axis("patient_id")


def _refuse_survivor_with_death_time(row: Row, endpoint: EndpointColumns, death_time: _Value) -> None:
    if normalise_column_name(row[endpoint.event]) in ("alive", "living") and float(death_time or 0) > 0:
        raise RowError(
            f"{endpoint.event} is '{row[endpoint.event]}', but {endpoint.time} is {row[endpoint.time]}. "
            "Correct one of them.",
            "survivor with a time of death",
        )


def _find_contradiction(first: _Record, second: _Record, ignored: Collection[str]) -> str | None:
    """Return a column in which two rows have different values. An empty cell contradicts nothing."""
    for column, value in first.values.items():
        if column not in ignored and len({value, second.values[column]} - {None}) > 1:
            return column
    return None


def _merge_records(
    records: list[_Record], contact_columns: list[str], covariates: Iterable[str]
) -> dict[str, object]:
    """Merge one patient's `records`, taking the latest contact and the primary disease's `covariates`."""
    primary_records = [record for record in records if record.primary]
    unspecified_records = [record for record in records if record.primary is None]
    covariate_records = primary_records or unspecified_records or records
    merged: dict[str, object] = {}
    for column in records[0].values:
        sources = covariate_records if column in covariates else records
        values = {value for record in sources if (value := record.values[column]) is not None}
        is_determined = len(values) == 1 or column in contact_columns
        merged[column] = max(values, default=None) if is_determined else None
    return merged


def _compute_times(sheet: Sheet, table: pd.DataFrame, endpoint: EndpointColumns) -> pd.Series:
    times = table[endpoint.times].astype(float)
    if endpoint.start_date:
        times = times.sub(table[endpoint.start_date].astype(float), axis=0)
        is_negative = times < 0
        if is_negative.any(axis=None):
            patient_ids = list(times.index[is_negative.any(axis=1)])
            column = is_negative.loc[patient_ids[0]].idxmax()
            start, end = (
                date.fromordinal(table.at[patient_ids[0], name]) for name in (endpoint.start_date, column)
            )
            raise InputError(
                f"{sheet.path}: {column} ({end}) is before {endpoint.start_date} ({start}) for "
                f"{patient_ids[0]}. Correct the dates. "
                f"Patients affected ({len(patient_ids)}): {abbreviate_list(patient_ids)}."
            )
    event_time = times[endpoint.time]
    if not endpoint.last_contacts:
        return event_time
    # A dead patient's last visit is not the time of death. Some tables give the living a death day of 0.
    has_event_time = (event_time > 0) | (table[endpoint.event].astype(float) == 1)
    return event_time.where(has_event_time, times[endpoint.last_contacts].max(axis=1))


def _convert_to_categories(table: pd.DataFrame) -> pd.DataFrame:
    """Convert the values of `table` to text, so that 2 and 2.0 are one category."""
    labels = table.map(lambda value: re.sub(r"^(\d+)[.,]0+$", r"\1", str(value)), na_action="ignore")
    return labels.astype(object)


def _is_numeric_column(rows: list[Row], column: str) -> bool:
    """Return whether most values are numbers, so that one age of '>89' is an error and not a category."""
    texts = [row[column] for row in rows if not is_missing(row[column])]
    number_count = sum(bool(_NUMBER_PATTERN.fullmatch(text)) for text in texts)
    return 2 * number_count > len(texts)
