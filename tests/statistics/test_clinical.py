import re

import numpy as np
import pytest

from morphoslide.core.errors import InputError
from morphoslide.statistics.clinical.reader import read_clinical, read_endpoints
from morphoslide.statistics.settings import SurvivalSettings
from morphoslide.study.settings import read_settings

CDR = """\
bcr_patient_barcode\ttype\tage_at_initial_pathologic_diagnosis\tstage\tOS\tOS.time\tPFI\tPFI.time
TCGA-AA-0001\tGBM\t44\tStage I\t1\t358\t1\t137
TCGA-AA-0002\tGBM\t[Not Available]\tSTAGE I\t0\t0\t#N/A\t#N/A
TCGA-AA-0003\tGBM\t59\t[Discrepancy]\t#N/A\t-4\t0\t20
"""
CBIOPORTAL = """\
#Patient Identifier\tDiagnosis Age\tOverall Survival Status\tOverall Survival (Months)
#Identifier\tAge\tStatus\tMonths
#STRING\tNUMBER\tSTRING\tNUMBER
#1\t1\t1\t1
PATIENT_ID\tAGE\tOS_STATUS\tOS_MONTHS
007\t61\t1:DECEASED\t11.125
7\t48\t0:LIVING\t30
NA\t50\t\t[Not Available]
"""
# A row for each diagnosis and treatment. b had an earlier cancer, and d's day of death is not known.
GDC = """\
project.project_id,cases.submitter_id,demographic.age_at_index,demographic.vital_status,\
demographic.days_to_death,diagnoses.days_to_last_follow_up,diagnoses.diagnosis_is_primary_disease,\
diagnoses.ajcc_pathologic_stage,treatments.treatment_type
LUAD,a,61,Dead,1224,300,true,Stage I,Radiation
LUAD,a,61,Dead,1224,300,true,Stage I,Drugs
LUAD,b,70,Alive,'--,'--,false,Stage IV,'--
LUAD,b,70,Alive,'--,815,true,Stage II,Drugs
LUAD,b,70,Alive,'--,400,false,Stage III,Drugs
LUAD,c,'--,Not Reported,'--,20,'--,Not Reported,'--
LUAD,d,55,Dead,'--,90,true,'--,'--
"""
OLDER_GDC = re.sub(r"[a-z]+\.|'", "", GDC.replace("cases.", "case_"))


@pytest.fixture
def load_clinical(tmp_path):
    def read_text(text, **columns):
        (tmp_path / "clinical.txt").write_text(text)
        return read_clinical(tmp_path / "clinical.txt", **columns)

    return read_text


def test_read_clinical_detects_tcga_cdr_columns(load_clinical):
    clinical = load_clinical(CDR)
    np.testing.assert_equal(clinical.outcomes.to_numpy(), [[358, 1], [0, 0], [-4, np.nan]])
    assert list(clinical.covariates) == ["age_at_initial_pathologic_diagnosis", "type"]
    np.testing.assert_equal(clinical.covariates.iloc[:, 0].to_numpy(), [44, np.nan, 59])


def test_read_clinical_detects_cbioportal_columns_and_reads_ids_as_text(load_clinical):
    clinical = load_clinical(CBIOPORTAL)
    assert list(clinical.outcomes.index) == ["007", "7", "NA"]
    np.testing.assert_equal(clinical.outcomes.to_numpy(), [[11.125, 1], [30, 0], [np.nan, np.nan]])


@pytest.mark.parametrize("column_settings", [{"time": "PFI.time"}, {"event": "PFI"}])
def test_named_endpoint_is_not_paired_with_overall_survival(load_clinical, column_settings):
    assert load_clinical(CDR, **column_settings).columns == {"time": "PFI.time", "event": "PFI"}


def test_time_column_is_found_for_main_event_only(load_clinical):
    text = "patient_id,time,died,relapsed\na,5,1,0\n"
    assert load_clinical(text, event="died").columns == {"time": "time", "event": "died"}
    with pytest.raises(InputError, match="which is the time column"):
        load_clinical(text, event="died", endpoints=["relapsed"])
    with pytest.raises(InputError, match="which is the time column"):
        load_clinical(text.replace("died", "event"), event="relapsed")


def test_tcga_endpoint_needs_no_codes_in_any_letter_case(load_clinical):
    np.testing.assert_equal(load_clinical(CDR, event="pfi").outcomes["event"].to_numpy(), [1, np.nan, 0])


def test_categories_keep_their_most_frequent_spelling(load_clinical):
    stages = ["ii", "II", "II", "Stage  I", "III", "NA"]
    table = "patient_id,time,event,stage\n" + "".join(
        f"p{index},5,1,{stage}\n" for index, stage in enumerate(stages)
    )
    expected = ["II", "II", "II", "Stage I", "III", None]
    assert load_clinical(table, covariates=["stage"]).covariates["stage"].tolist() == expected
    assert load_clinical(table, groups=["stage"]).groups["stage"].dropna().tolist() == expected[:-1]


def test_none_and_minus_can_be_categories(load_clinical):
    table = "patient_id,time,event,drug,er\na,1,1,None,+\nb,1,1,-,-\nc,1,1,tmz,NA\n"
    covariates = load_clinical(table, covariates=["drug", "er"]).covariates
    assert covariates.to_dict("list") == {"drug": ["None", None, "tmz"], "er": ["+", "-", None]}


def test_identical_rows_are_one_patient(load_clinical):
    clinical = load_clinical("patient_id;time;event\na;1,5;dead\na;1,5;1\nb;2;Alive\n")
    assert clinical.outcomes.to_numpy().tolist() == [[1.5, 1], [2, 0]]
    assert clinical.repeated_rows == 1


def test_binary_outcome_needs_no_times(load_clinical):
    clinical = load_clinical("id,response\na,yes\nb,No\nc,\n", patient="id", outcome="response")
    np.testing.assert_equal(clinical.outcomes.to_dict("list"), {"outcome": [1, 0, np.nan]})


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("patient_id,time,event\na,1,1\nb,2,2\n", {}, "either could mark the event"),
        ("patient_id,time,event\na,1,1:LIVING\n", {}, "unknown which mark the event"),
        ("patient_id,time,event\na,1,1\na,2,1\n", {}, "line 3: a is also on line 2"),
        ("patient_id,time,event\n,1,1\n", {}, "patient_id is empty"),
        ("patient_id,time,event\na,soon,1\n", {}, "time is 'soon'"),
        ("patient_id,time,event,age\na,1,1,50\nb,1,1,60\nc,1,1,>89\n", {}, "line 4: age is '>89'"),
        ("patient_id,time,censored\na,1,1\n", {"time": "time", "event": "censored"}, "event_codes"),
        ("patient_id,days,OS\na,1,1\n", {"time": "days"}, "which is the event column"),
        ("who,time,event\na,1,1\n", {}, "which is the patient column"),
        ("patient_id,time,event\nNA,1,1\nNA,1,1\n", {}, "line 3: patient_id is 'NA'"),
        ("patient_id,time,event\na,388,1\nb,1.123,1\n", {}, "line 3: time is '1.123'"),
        ("patient_id,time,alive\na,1,dead\nb,1,1\n", {"time": "time", "event": "alive"}, "event_codes"),
        (GDC, {"covariates": ["treatments.treatment_type"]}, "line 3: a is also on line 2"),
        (GDC + "LUAD,d,55,Alive,'--,90,true,'--,'--", {}, "another demographic.vital_status"),
        (GDC + "LUAD,e,55,Alive,70,90,true,'--,'--", {}, "line 9: .* is 'Alive', but"),
        ("patient_id,time,event\na,1,1\nb,2,1\nTotal,3,2\n", {}, "line 4: patient_id is 'Total'"),
        ("patient_id,time,event,type\na,1,1,#REF!\n", {}, "type has formula errors"),
        ("patient_id,time,event,born\na,1,1,1950-03-04\n", {"covariates": ["born"]}, "born holds dates"),
        (CDR, {"covariates": ["grade"]}, "no column named grade"),
        (CDR, {"covariates": ["OS.time"]}, "Remove it"),
    ],
)
def test_read_clinical_reports_invalid_table(load_clinical, text, columns, message):
    with pytest.raises(InputError, match=message):
        load_clinical(text, **columns)


@pytest.mark.parametrize("text", [GDC, OLDER_GDC])
@pytest.mark.parametrize(
    "column_settings",
    [
        {},
        {"time": "days_to_death"},
        {"time": "demographic.days_to_death", "event": "demographic.vital_status"},
        {"time": "days_to_last_follow_up", "event": "vital_status"},
    ],
)
def test_gdc_time_is_death_or_last_contact(load_clinical, text, column_settings):
    clinical = load_clinical(text, **column_settings)
    assert list(clinical.outcomes.index) == list("abcd")
    np.testing.assert_equal(clinical.outcomes.to_numpy(), [[1224, 1], [815, 0], [20, np.nan], [np.nan, 1]])
    np.testing.assert_equal(clinical.covariates.iloc[:, 0].to_numpy(), [61, 70, np.nan, 55])
    assert clinical.covariates.iloc[:, 1].tolist() == ["LUAD"] * 4
    assert clinical.repeated_rows == 3


@pytest.mark.parametrize("text", [GDC, OLDER_GDC])
def test_gdc_covariates_are_those_of_the_primary_disease(load_clinical, text):
    stages = load_clinical(text, covariates=["ajcc_pathologic_stage"]).covariates.iloc[:, 0]
    assert stages.tolist() == ["Stage I", "Stage II", None, None]


def test_death_time_is_not_used_for_other_events(load_clinical):
    text = "patient_id,days_to_death,days_to_last_follow_up,relapse\na,900,300,1\n"
    assert load_clinical(text, time="days_to_last_follow_up", event="relapse").outcomes["time"].tolist() == [
        300
    ]


@pytest.mark.parametrize("name", ["OScensored", "StillAlive", "censor1", "OSCENS", "isLiving", "event_free"])
def test_censoring_column_name_is_refused_in_any_spelling(load_clinical, name):
    with pytest.raises(InputError, match="either could mark the event"):
        load_clinical(f"patient_id,time,{name}\na,1,1\nb,2,0\n", time="time", event=name)
    words = load_clinical(f"patient_id,time,{name}\na,1,dead\nb,2,alive\nc,3,\n", time="time", event=name)
    np.testing.assert_equal(words.outcomes["event"].to_numpy(), [1, 0, np.nan])


@pytest.mark.parametrize(
    "name",
    [
        *("relapse_negative", "relapse_neg", "relapse_none", "recurrence_absent", "unrelapsed", "Death_N"),
        *("relapsefrei", "event_status", "death_status", "death_code", "cause_of_death", "escaped_death"),
    ],
)
def test_event_name_with_unknown_token_needs_codes(load_clinical, name):
    text = f"patient_id,time,{name}\na,1,1\nb,2,0\n"
    with pytest.raises(InputError, match="event_codes"):
        load_clinical(text, time="time", event=name)
    assert load_clinical(text, time="time", event=name, event_codes=[0]).outcomes["event"].tolist() == [0, 1]


@pytest.mark.parametrize(
    "name",
    ["os_event", "OSevent", "progression_free_event", "death_30d", "died", "hasRelapsed", "death_flag"],
)
def test_event_column_names_need_no_codes(load_clinical, name):
    assert load_clinical(f"patient_id,time,{name}\na,1,1\n", time="time", event=name).columns["event"] == name


def test_empty_cells_of_repeated_rows_contradict_nothing(load_clinical):
    clinical = load_clinical("patient_id,time,event,age\na,,,\na,10,1,\na,,,50\nb,20,0,60\nb,,,\n")
    assert clinical.outcomes.join(clinical.covariates).to_numpy().tolist() == [[10, 1, 50], [20, 0, 60]]
    with pytest.raises(InputError, match="line 4: a is also on line 3, with another time"):
        load_clinical("patient_id,time,event\na,,\na,10,1\na,11,\n")


def test_contradictions_of_many_patients_are_one_error(load_clinical):
    rows = "".join(f"p{index},{time},1\n" for index in range(300) for time in (10, 20))
    with pytest.raises(InputError, match="The same applies to 299 more") as error:
        load_clinical(f"patient_id,time,event\n{rows}")
    assert len(str(error.value).splitlines()) == 1


@pytest.mark.parametrize("column", ["AGE_AT_DIAGNOSIS", "Age at diagnosis", "AGE_AT_DX"])
def test_age_is_found_in_cbioportal_layout(load_clinical, column):
    covariates = load_clinical(CBIOPORTAL.replace("\tAGE\t", f"\t{column}\t")).covariates
    assert covariates.to_dict("list") == {column: [61, 48, 50]}


def test_endpoint_without_columns_is_refused(load_clinical):
    with pytest.raises(InputError, match="'relapse' has neither `time` nor `event`"):
        read_settings({"survival": {"endpoints": {"relapse": {}}}}, [])
    with pytest.raises(InputError, match="'relapse' names only a time"):
        load_clinical(CDR, endpoints={"relapse": {"time": "OS.time"}})


def test_read_endpoints_leaves_slide_sheet_strata_to_the_caller(tmp_path):
    path = tmp_path / "clinical.csv"
    path.write_text("patient_id,time,event,centre\na,1,1,north\n")
    settings = SurvivalSettings(strata=["centre", "Site"])
    clinical = read_endpoints(path, settings, sheet_columns=["site", "centre"])[""]
    assert list(clinical.strata) == ["centre"]
    assert clinical.sheet_strata == ("site",)
    with pytest.raises(InputError, match="no column named Site"):
        read_endpoints(path, settings)
