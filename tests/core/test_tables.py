import pandas as pd
import pytest

from morphoslide.core.tables import read_table, write_table


def test_write_table_preserves_text_and_escapes_formulas(tmp_path):
    ids = ["007", "1e5", "NA", "=1+1", "'=x", "@a", "-b", "-1.5", '<b>&"', "a\tb", ""]
    table = pd.DataFrame({"slide_id": ids, "=value": -1.0})
    write_table(tmp_path / "t.tsv", table)
    assert read_table(tmp_path / "t.tsv").to_dict() == table.to_dict()
    raw = pd.read_csv(tmp_path / "t.tsv", sep="\t", header=None, dtype=str, keep_default_na=False)
    formula_like_cells = {cell for cell in raw.to_numpy().ravel() if cell.startswith(("=", "+", "-", "@"))}
    assert formula_like_cells == {"-1", "-1.5"}


@pytest.mark.filterwarnings("error")
def test_read_table_reads_empty_text_column_as_text(tmp_path):
    table = pd.DataFrame({"slide_id": ["a", "b"], "reason": "", "note": "", "value": float("nan")})
    write_table(tmp_path / "t.tsv", table)
    pd.testing.assert_frame_equal(read_table(tmp_path / "t.tsv", text=["note"]), table)
