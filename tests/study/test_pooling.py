import subprocess
import sys

import pytest

from morphoslide.core.errors import InputError
from morphoslide.study.pooling import require_known_sample_kinds, select_pooled_slides
from morphoslide.study.slide_sheet import read_slide_sheet

DEFAULT_POOLING = {"pool_normal": False, "pool_frozen": False}
POOL_ALL = {"pool_normal": True, "pool_frozen": True}


@pytest.fixture
def parse_rows(tmp_path):
    def write_and_read(*rows, words=None):
        lines = [f"{number}.svs,{row}" for number, row in enumerate(rows)]
        (tmp_path / "s.csv").write_text(
            "\n".join(["path,patient_id,sample_type,preparation,exclude", *lines])
        )
        return read_slide_sheet(tmp_path / "s.csv", words)

    return write_and_read


def check_and_select(rows, options=DEFAULT_POOLING):
    require_known_sample_kinds(rows, **options)
    return select_pooled_slides(rows, [row.slide_id for row in rows if not row.exclude], **options)


def test_normal_and_frozen_slides_are_pooled_only_if_configured(parse_rows):
    rows = parse_rows(
        "p,tumour,fixed", "p,tumour,frozen", "p,normal,fixed", "q,tumour,fixed", "q,tumour,frozen"
    )
    assert select_pooled_slides(rows, set("0124"), **DEFAULT_POOLING) == set("04")
    assert select_pooled_slides(rows, set("0124"), **POOL_ALL) == set("0124")


def test_synonyms_of_normal_and_frozen_are_not_pooled_with_fixed_tumour(parse_rows):
    normal = [f"p,{word},FFPE" for word in ("NAT", "Normal adjacent", "non-tumour", "Control")]
    frozen = [f"p,Tumor,{word}" for word in ("Frozen section", "OCT", "fresh-frozen", "cryo")]
    one_column = ["p,Snap frozen,", "p,,Adjacent normal"]
    assert check_and_select(parse_rows("p,tumour,FFPE", "p,,", *normal, *frozen, *one_column)) == {"0", "1"}


def test_unknown_word_beside_another_kind_requires_sample_words(parse_rows):
    lines = "p,tumour,FFPE", "p,benign,FFPE", "p,tumour,FF", "q,,", "q,Benign,", "q,Met,"
    with pytest.raises(InputError) as error:
        check_and_select(parse_rows(*lines))
    for word, line in zip(("benign", "Met", "FF"), str(error.value).splitlines(), strict=True):
        assert f"sample_words: {{'{word}'" in line
    assert select_pooled_slides(parse_rows(*lines), set("012345"), **DEFAULT_POOLING) == set("03")
    assert check_and_select(
        parse_rows(*lines, words={"BENIGN": "normal", "met": "tumour", "FF": "frozen"})
    ) == set("035")
    assert check_and_select(parse_rows(*lines), POOL_ALL) == set("012345")


def test_unknown_word_is_accepted_if_it_does_not_affect_pooling(parse_rows):
    rows = parse_rows("p,biopsy,", "p,Biopsy,", "q,tumour,fixed", "q,benign,,yes", "q,normal,PAXgene")
    assert check_and_select(rows) == set("012")


def test_pooling_imports_neither_numpy_nor_pandas():
    code = "import sys, morphoslide.study.pooling; print({'numpy', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
