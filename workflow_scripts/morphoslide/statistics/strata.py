"""Each patient's stratum, from the slide sheet's site by default."""

from dataclasses import dataclass

import pandas as pd

from morphoslide.statistics.clinical.reader import ClinicalTable

SITE = "site"
# A stratum of one patient adds nothing to a test, and one of a few adds little.
MIN_SHEET_STRATUM_SIZE = 5


@dataclass(frozen=True)
class Strata:
    columns: list[str]  # empty if the analysis is not stratified
    codes: pd.Series | None  # by patient, without those who lack a clinical column's value
    pooled_count: int = 0  # patients whose value in a sheet column is rare

    @classmethod
    def from_columns(cls, clinical: ClinicalTable, sheet: pd.DataFrame, *, use_default: bool) -> Strata:
        """Build the strata from `clinical` and `sheet`, the analysed patients' slide sheet values as text.

        An empty value is a separate level, and so is a combination such as "A+B". Rare levels are pooled.
        """
        names = list(clinical.sheet_strata)
        if use_default and SITE in sheet and len(set(sheet[SITE]) - {""}) > 1:
            names = [SITE]
        levels = clinical.strata.loc[sheet.index]
        is_pooled = pd.Series(False, sheet.index)
        for name in names:
            is_rare = sheet.groupby(name)[name].transform("size") < MIN_SHEET_STRATUM_SIZE
            codes = sheet.groupby(name).ngroup().mask(is_rare, -1)
            if codes.nunique() > 1:
                levels[name] = codes
                is_pooled |= is_rare
        if not len(levels.columns):
            return cls([], None)
        levels = levels.dropna()
        return cls(
            list(levels), levels.groupby(list(levels)).ngroup().rename("stratum"), int(is_pooled.sum())
        )

    def join_codes(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return `table` with `stratum`, if there are strata, and without the patients who lack theirs."""
        return table if self.codes is None else table.join(self.codes, how="inner")
