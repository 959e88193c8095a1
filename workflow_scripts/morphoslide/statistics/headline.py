"""Select the tests of the report's headline, and correct them together for multiple testing."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
from scipy import stats

from morphoslide.core.classes import ClassRoles
from morphoslide.indices.definitions import Requirement, find_index

SIGNIFICANCE_LEVEL = 0.05
# An index is exploratory if it depends on a class that was annotated on fewer patients than this.
MIN_ANNOTATED_PATIENT_COUNT = 5
WITHOUT_TRAINING = "_without_training"
# Among fewer patients, two different quantities may have the same ranks by chance.
MIN_RANKED_PATIENT_COUNT = 10


def find_exploratory_indices(
    columns: Iterable[str], class_patient_counts: Mapping[str, int], roles: ClassRoles
) -> set[str]:
    """Return the `columns` that depend on a class that was annotated on too few patients."""
    rare_classes = {
        label for label, count in class_patient_counts.items() if count < MIN_ANNOTATED_PATIENT_COUNT
    }
    exploratory = set()
    for column in columns:
        if not rare_classes or not (match := find_index(column)):
            continue
        index, subject = match
        classes = {subject.label}
        if Requirement.TUMOUR in index.requirements:
            classes.add(roles.tumour)
        if Requirement.STROMA in index.requirements:
            classes.add(roles.stroma)
        # If every other class is rare, this class is defined by the rare ones, so it is exploratory too.
        is_complement = subject.label is not None and set(class_patient_counts) - rare_classes == {
            subject.label
        }
        if classes & rare_classes or is_complement or Requirement.CLASSES in index.requirements:
            exploratory.add(column)
    return exploratory


def find_duplicate_indices(indices: pd.DataFrame, preferred: Collection[str] = ()) -> dict[str, str]:
    """Map each index that is a monotone function of another to that one, which is `preferred` or earlier."""
    is_duplicate = indices.corr("spearman", MIN_RANKED_PATIENT_COUNT).abs() > 1 - 1e-5
    is_duplicate |= indices.corr("pearson", 3).abs() > 1 - 1e-9
    has_value = indices.notna()
    distinct: list[str] = []
    duplicates = {}
    for name in sorted(indices, key=lambda name: (-has_value[name].sum(), name not in preferred)):
        if original := next((other for other in distinct if is_duplicate.loc[name, other]), None):
            duplicates[name] = original
        else:
            distinct.append(name)
    return duplicates


def select_reported_tests(table: pd.DataFrame) -> pd.Series:
    """Return a mask of the tests that represent `table`: the adjusted models, if any could be fitted."""
    is_tested = table["p"].notna()
    if "adjusted" in table:
        return is_tested & (table["adjusted"] == table.loc[is_tested, "adjusted"].any())
    return is_tested & table["model"].isin(["score", "gain"]) if "model" in table else is_tested


def label_tests(table: pd.DataFrame, is_exploratory: pd.Series | bool) -> pd.DataFrame:
    """Return a table of tests with `exploratory` and `in_headline`, ready for `correct_p_values`."""
    table = table.assign(q=np.nan)
    if "unstratified_p" in table:
        table["unstratified_q"] = np.nan
    table["exploratory"] = is_exploratory
    return table.assign(in_headline=select_reported_tests(table) & ~table["exploratory"])


def correct_p_values(endpoints: Sequence[Mapping[str, pd.DataFrame]]) -> None:
    """Fill `q` in each endpoint's tables, by one Benjamini-Hochberg correction over the headline's tests.

    A sensitivity analysis (not adjusted, not stratified, or without the training patients) is corrected in
    the same family, instead of the tests that it repeats, so that its q is comparable.
    """

    def list_tables(*names: str) -> list[pd.DataFrame]:
        return [tables[name] for tables in endpoints for name in names if name in tables]

    shared_tests = [(table, select_reported_tests(table)) for table in list_tables("groups", "risk")]
    # The last family is the headline's, and overwrites the rows that it shares with the others.
    for suffix in (WITHOUT_TRAINING, ""):
        models = list_tables(f"cox{suffix}", f"logistic{suffix}")
        unadjusted_tests = [(table, ~table["adjusted"].astype(bool)) for table in models]
        reported_tests = [(table, select_reported_tests(table)) for table in models]
        for model_tests in (unadjusted_tests, reported_tests):
            family = [*model_tests, *shared_tests]
            # Exploratory tests are corrected together with the others, but do not affect their q.
            confirmatory = [(table, mask & ~table["exploratory"]) for table, mask in family]
            for members in (family, confirmatory):
                _correct_family(members, "p", "q")
                _correct_family(members, "unstratified_p", "unstratified_q")


def _correct_family(members: Sequence[tuple[pd.DataFrame, pd.Series]], p_column: str, q_column: str) -> None:
    """Correct the masked rows of all tables together. A table without `p_column` contributes its `p`."""
    p_values = [table.get(p_column, table["p"])[mask].dropna() for table, mask in members]
    counts = [len(values) for values in p_values]
    if not sum(counts):
        return
    q_values = stats.false_discovery_control(np.concatenate(p_values).astype(float))
    for (table, _), values, table_q_values in zip(
        members, p_values, np.split(q_values, np.cumsum(counts)), strict=False
    ):
        if q_column in table:
            table.loc[values.index, q_column] = table_q_values


def select_findings(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of a table of tests that the headline claims, from the smallest p."""
    return table[table["in_headline"] & (table["q"] < SIGNIFICANCE_LEVEL)].sort_values("p")
