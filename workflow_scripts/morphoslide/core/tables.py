"""Write and read the tab-separated tables under results/."""

from collections.abc import Collection
from pathlib import Path

import pandas as pd

from morphoslide.core.atomic import write_atomically
from morphoslide.core.errors import InputError

TEXT_COLUMNS = ("slide_id", "patient_id", "label", "status", "reason", "site", "sample_type", "preparation")
# A spreadsheet evaluates a cell that starts with = + - or @, unless it is a number. An apostrophe escapes it.
_FORMULA_START = r"^(?='*[=+\-@\t\r])(?![+\-]\d*\.?\d+(?:[eE][+\-]?\d+)?$)"
_ESCAPE_PREFIX = r"^'(?='*[=+\-@\t\r])"


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Write `table` without its index, with missing values as empty cells.

    Text that a spreadsheet would evaluate as a formula is escaped with a leading apostrophe.
    """
    escaped = _replace_in_text(table, _FORMULA_START, "'")
    with write_atomically(path) as temporary:
        escaped.to_csv(temporary, sep="\t", index=False, float_format="%.7g", lineterminator="\n")


def read_table(path: Path, *, text: Collection[str] = ()) -> pd.DataFrame:
    """Read what `write_table` wrote. TEXT_COLUMNS and the `text` columns stay text, with "" where empty."""
    text_columns = (*TEXT_COLUMNS, *text)
    dtypes = dict.fromkeys(text_columns, "str")
    try:
        table = pd.read_csv(path, sep="\t", dtype=dtypes, keep_default_na=False, na_values=[""])
    except (pd.errors.EmptyDataError, pd.errors.ParserError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path} is damaged or is not a tab-separated UTF-8 table ({str(error).strip()}). "
            "If this study made it, delete it and run again."
        ) from None
    return _replace_in_text(table.fillna(dict.fromkeys(text_columns, "")), _ESCAPE_PREFIX, "")


def _replace_in_text(table: pd.DataFrame, pattern: str, replacement: str) -> pd.DataFrame:
    """Return a copy of `table` with the first match of `pattern` replaced in each text cell and header."""
    replaced = table.copy()
    for name in table.columns:
        if pd.api.types.infer_dtype(table[name]) == "string":
            replaced[name] = table[name].str.replace(pattern, replacement, n=1, regex=True)
    replaced.columns = table.columns.astype(str).str.replace(pattern, replacement, n=1, regex=True)
    return replaced
