"""Event codes, sentinels and dates. Each refusal is one line, and the settings that it suggests work."""

import re
from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest
import yaml

from morphoslide.core.errors import InputError
from morphoslide.statistics.clinical.reader import read_endpoints
from morphoslide.statistics.settings import SurvivalSettings

PATIENT_COUNT = 300


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "patient_id": [f"P{index}" for index in range(PATIENT_COUNT)],
            "time": rng.integers(1, 3000, PATIENT_COUNT),
            "event": (rng.random(PATIENT_COUNT) < 0.3).astype(int),
            "age": rng.integers(30, 86, PATIENT_COUNT),
            "grade": rng.integers(1, 5, PATIENT_COUNT),
            "stage": rng.choice(["I", "II", "III"], PATIENT_COUNT),
            "score": rng.normal(0, 1, PATIENT_COUNT).round(2),
        }
    )


@pytest.fixture
def load_clinical(tmp_path):
    def read_table(table, endpoint="", **settings):
        table.to_csv(tmp_path / "clinical.csv", index=False)
        return read_endpoints(tmp_path / "clinical.csv", SurvivalSettings(**settings))[endpoint]

    return read_table


@pytest.fixture
def get_suggestions(load_clinical):
    def get_suggested_settings(table, **settings):
        with pytest.raises(InputError) as error:
            load_clinical(table, **settings)
        (message,) = str(error.value).splitlines()
        return [yaml.safe_load(text)["survival"] for text in re.findall(r"`(survival: .*?)`", message)]

    return get_suggested_settings


@pytest.mark.parametrize(
    ("column", "codes"),
    [
        *(
            (name, (0, 1))
            for name in ("PUF_VITAL_STATUS", "status", "OS_STATUS", "OS", "Disease Free Status")
        ),
        *((name, (0, 1)) for name in ("dead (0 = yes)", "no_recurrence", "relapse_free", "estado")),
        ("vital_status", ("no", "yes")),
        ("status", (False, True)),
        ("status", (1, 2)),
        ("died", (1, 2)),
        ("status", ("0:Dead of disease", "1:Alive")),
        ("status", ("A", "D")),
    ],
)
def test_reversible_coding_is_refused_until_configured(table, load_clinical, get_suggestions, column, codes):
    coded = table.drop(columns="event").assign(**{column: np.where(table["event"], *codes)})
    settings = {"time": "time", "event": column}
    first, second, _ = get_suggestions(coded, **settings)
    assert load_clinical(coded, **settings, **first).outcomes["event"].tolist() == table["event"].tolist()
    assert (
        load_clinical(coded, **settings, **second).outcomes["event"].tolist() == (1 - table["event"]).tolist()
    )


def test_one_configured_code_determines_binary_column(table, load_clinical):
    coded = table.assign(status=np.where(table["event"], "No", "Yes"))
    settings = yaml.safe_load("{time: time, event: status, event_codes: no}")
    assert load_clinical(coded, **settings).outcomes["event"].tolist() == table["event"].tolist()


@pytest.mark.parametrize(
    ("codes", "settings", "message"),
    [
        ([1, 9], {"event_codes": 1}, "missing_codes"),
        ([0, 1, 2], {"event_codes": 1}, "List every code"),
        (["dead", "other"], {"event_codes": "other"}, "either could"),
        ([0, 1], {"event_codes": 1, "censored_codes": [0, 1]}, "in both"),
    ],
)
def test_incomplete_codes_are_refused(table, load_clinical, codes, settings, message):
    with pytest.raises(InputError, match=message):
        load_clinical(table.assign(event=np.resize(codes, PATIENT_COUNT)), **settings)


def test_competing_event_is_censored_or_counted(table, load_clinical, get_suggestions):
    table["event"] = np.resize([0, 1, 2], PATIENT_COUNT)
    censored, counted, _ = get_suggestions(table)
    assert load_clinical(table, **censored).outcomes["event"].sum() == 100
    assert load_clinical(table, **counted).outcomes["event"].sum() == 200
    assert load_clinical(table, missing_codes={"event": 2}).outcomes["event"].isna().sum() == 100


def test_secondary_endpoint_has_separate_codes(table, load_clinical, get_suggestions):
    table["status"] = 1 - table["event"]
    columns = {"time": "time", "event": "status"}
    suggestion = get_suggestions(table, endpoints={"relapse": columns})[0]
    endpoints = {"relapse": columns | suggestion["endpoints"]["relapse"]}
    assert (
        load_clinical(table, "relapse", endpoints=endpoints).outcomes["event"].tolist()
        == table["event"].tolist()
    )


@pytest.mark.parametrize(
    ("column", "codes"), [("idh_status", (0, 1)), ("responded", (1, 2)), ("alive", ("alive", "dead"))]
)
def test_reversible_outcome_is_refused_until_configured(table, load_clinical, get_suggestions, column, codes):
    table[column] = np.where(table["event"], *codes)
    suggestion = get_suggestions(table, outcome=column)[0]
    assert (
        load_clinical(table, outcome=column, **suggestion).outcomes["outcome"].tolist()
        == table["event"].tolist()
    )


def test_cbioportal_labelled_codes_need_no_settings(table, load_clinical):
    table["DSS_STATUS"] = np.where(table["event"], "1:DEAD WITH TUMOR", "0:ALIVE OR DEAD TUMOR FREE")
    table["RFS_STATUS"] = np.where(table["event"], "1:Recurred", "0:Not Recurred")
    for column in ("DSS_STATUS", "RFS_STATUS"):
        assert (
            load_clinical(table, time="time", event=column).outcomes["event"].tolist()
            == table["event"].tolist()
        )


@pytest.mark.parametrize(
    ("column", "role", "code", "count"),
    [
        *(("age", "covariates", code, 1) for code in (999, 888, 998, -1, -9, 0)),
        ("age", "covariates", 99, 10),
        ("age", "covariates", 200, 2),
        *(("grade", role, 7, 4) for role in ("covariates", "groups", "strata")),
        *(("time", "outcomes", code, 1) for code in (9999, 8888, -1, -9)),
        ("time", "outcomes", 999, 10),
        *(("grade", role, 9, 20) for role in ("covariates", "groups", "strata")),
        ("stage", "covariates", 99, 2),
        *(("score", "own_indices", code, 1) for code in (99, -9, -999, 99.9)),
    ],
)
def test_sentinel_is_refused_until_configured(
    table, load_clinical, get_suggestions, column, role, code, count
):
    table[column] = [code] * count + table[column].tolist()[count:]
    settings = {} if role == "outcomes" else {role: [column]}
    missing, valid = get_suggestions(table, **settings)
    is_missing = getattr(load_clinical(table, **settings, **missing), role)[column].isna()
    assert is_missing.tolist() == (table[column] == code).tolist()
    assert getattr(load_clinical(table, **settings, **valid), role)[column].notna().all()


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("age", [99, 88, 77, *range(40, 75)]),
        ("age", [*range(0, 18)]),
        ("age", [*range(7000, 30_000, 211)]),
        ("age_months", [*range(1, 126)]),
        ("nodes", [0] * 150 + [1] * 60 + [2] * 25 + [3] * 9 + [4] * 3 + [7]),
        ("days", [999, 888, 99, 9, *range(10, 3000, 11)]),
        ("days", [*range(7, 300, 7)] * 7),
        ("gleason", [6, 7, 7, 8, 9, 9, 9, 9] * 30),
        ("copy_number", [-2, -1, -1, -1, 0, 1, 2] * 30),
        ("score", [-1, -2, -0.5, -2.4, 0.3, 1.7]),
        ("percent", [99, 99, 99, 95, 95, 100, 100, *range(0, 95, 5)]),
    ],
)
def test_plausible_values_are_not_sentinels(table, load_clinical, column, values):
    table = table[: len(values)].assign(**{column: values})
    assert load_clinical(table, covariates=[column]).covariates[column].tolist() == values


def test_repeated_rows_of_one_patient_are_no_spike(table, load_clinical):
    table.loc[0, "time"] = 999
    assert load_clinical(pd.concat([table, *[table[:1]] * 20])).outcomes["time"].iloc[0] == 999


def test_negative_day_in_tcga_download_needs_no_settings(table, load_clinical):
    table.loc[0, "time"] = -1
    assert (
        load_clinical(table.rename(columns={"time": "OS.time", "event": "OS"})).outcomes["time"].iloc[0] == -1
    )


def test_missing_codes_of_an_absent_column_are_refused(table, load_clinical):
    with pytest.raises(InputError, match="no column named aeg"):
        load_clinical(table, missing_codes={"aeg": [999]})


DATE_SETTINGS = {"start_date": "diagnosis_date", "time": "end_date", "event": "event"}


def add_dates(table, pattern="%Y-%m-%d"):
    starts = [date(2005, 1, 1) + timedelta(days=3 * index) for index in range(len(table))]
    ends = [start + timedelta(days=days) for start, days in zip(starts, table["time"], strict=True)]
    return table.drop(columns="time").assign(
        diagnosis_date=[f"{start:{pattern}}" for start in starts],
        end_date=[f"{end:{pattern}}" for end in ends],
    )


@pytest.mark.parametrize(
    "pattern",
    [
        *("%Y-%m-%d", "%Y-%m-%dT09:30:00Z", "%Y/%m/%d", "%Y%m%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y 1:05 PM"),
        *("%m/%d/%y", "%d-%b-%y", "%d%b%Y", "%B %d, %Y"),
    ],
)
def test_time_is_the_days_between_two_dates(table, load_clinical, pattern):
    assert (
        load_clinical(add_dates(table, pattern), **DATE_SETTINGS).outcomes["time"].tolist()
        == table["time"].tolist()
    )


def test_workbook_date_cells_give_the_days(table, tmp_path):
    dated = add_dates(table).astype({"diagnosis_date": "datetime64[s]", "end_date": "datetime64[s]"})
    dated.to_excel(tmp_path / "clinical.xlsx", index=False)
    clinical = read_endpoints(tmp_path / "clinical.xlsx", SurvivalSettings(**DATE_SETTINGS))[""]
    assert clinical.outcomes["time"].tolist() == table["time"].tolist()


@pytest.mark.parametrize("settings", [{}, {"time": "end_date"}, {"time": "end_date", "event": "event"}])
@pytest.mark.parametrize("pattern", ["%Y-%m-%d", "%Y%m%d"])
def test_dates_without_a_start_date_are_one_error(table, get_suggestions, settings, pattern):
    assert "start_date" in get_suggestions(add_dates(table, pattern), **settings)[-1]


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("last_contact_date", range(100, 400)),
        ("year_of_last_contact", range(1, 21)),
        ("end", range(16_200, 22_000, 20)),
        ("end", range(201_001, 201_013)),
        ("end", [1_052_014, 31_052_014]),
        ("end", range(2005, 2020)),
    ],
)
def test_numeric_dates_are_refused_unless_declared_durations(
    table, load_clinical, get_suggestions, column, values
):
    table[column] = np.resize(values, PATIENT_COUNT)
    settings = {"time": column, "event": "event"}
    as_dates, as_durations, _ = get_suggestions(table, **settings)
    assert "start_date" in as_dates
    assert (
        load_clinical(table, **settings, **as_durations).outcomes["time"].tolist() == table[column].tolist()
    )


def test_duration_named_after_a_date_needs_no_settings(table, load_clinical):
    table["days_from_index_date"] = table["time"]
    clinical = load_clinical(table, time="days_from_index_date", event="event")
    assert clinical.outcomes["time"].tolist() == table["time"].tolist()


def test_serial_numbers_of_dates_are_not_times(table, get_suggestions):
    serials = table.assign(end_date=40_000 + table["time"])
    assert "start_date" in get_suggestions(serials, time="end_date", event="event")[0]


def test_ambiguous_date_order_is_refused_until_configured(table, load_clinical, get_suggestions):
    dated = table[:1].assign(diagnosis_date="01/02/2020", end_date="01/03/2020")
    day_first, month_first = get_suggestions(dated, **DATE_SETTINGS)
    assert load_clinical(dated, **DATE_SETTINGS, **day_first).outcomes["time"].tolist() == [29]
    assert load_clinical(dated, **DATE_SETTINGS, **month_first).outcomes["time"].tolist() == [1]


@pytest.mark.parametrize("placeholder", ["9999-12-31", "1900-01-01"])
def test_placeholder_date_is_refused_until_declared_missing(
    table, load_clinical, get_suggestions, placeholder
):
    dated = add_dates(table)
    dated.loc[0, "end_date"] = placeholder
    missing = get_suggestions(dated, **DATE_SETTINGS)[0]
    assert load_clinical(dated, **DATE_SETTINGS, **missing).outcomes["time"].isna().sum() == 1


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["13/01/2020", "14/01/2020", "01/15/2020"], "line 4: end_date is '01/15/2020', which is not a date"),
        (["2020-01-13", "2020-03"], "line 3: end_date is '2020-03', which is not a date"),
        (["2004-12-01"], r"end_date \(2004-12-01\) is before diagnosis_date \(2005-01-01\) for P0"),
        (["13/01/2020", *(f"2020-0{month}-01" for month in range(1, 7))], "swaps day and month"),
    ],
)
def test_invalid_dates_are_refused(table, load_clinical, cells, message):
    with pytest.raises(InputError, match=message):
        load_clinical(add_dates(table[: len(cells)]).assign(end_date=cells), **DATE_SETTINGS)


def test_secondary_endpoint_uses_last_contact_and_inherits_start_date(table, load_clinical):
    dated = add_dates(table).assign(weeks=5)
    dated["relapse_date"] = dated["end_date"].where(dated["event"] == 1)
    dated["contact_date"] = dated["end_date"].where(dated["event"] == 0, dated["diagnosis_date"])
    endpoints = {
        "relapse": {"time": "relapse_date", "last_contact": "contact_date", "event": "event"},
        "numeric": {"time": "weeks", "event": "event"},
    }
    relapse = load_clinical(dated, "relapse", **DATE_SETTINGS, endpoints=endpoints)
    assert relapse.outcomes["time"].tolist() == table["time"].tolist()
    assert set(load_clinical(dated, "numeric", **DATE_SETTINGS, endpoints=endpoints).outcomes["time"]) == {5}
