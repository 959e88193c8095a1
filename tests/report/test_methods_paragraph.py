import itertools
import re

import pytest

from morphoslide.model.methods import FINE, METHODS
from morphoslide.nuclei.segmenters import IMPORTED, SEGMENTERS
from morphoslide.report.model_page import ModelPage
from morphoslide.report.rendering import render_template
from morphoslide.study.settings import Settings


@pytest.mark.parametrize(
    ("method", "segmenter"), list(zip(METHODS, itertools.cycle([*SEGMENTERS, IMPORTED])))
)
def test_every_method_is_described_and_each_citation_is_listed(method, segmenter):
    settings = Settings(method=method, segmenter=segmenter, block_px=600, dictionary_size=77)
    model = ModelPage(None, dict.fromkeys("abc"), "block", {}, None, {}, {})
    context = {"settings": settings, "method": METHODS[method], "cohort": None, "outcomes": None}
    text = render_template("methods.html", model=model, version=lambda _: "1.0", **context)
    assert "classified as a, b or c" in text
    assert ("(300 µm)" in text) != method.startswith("patch-")
    assert ("77" in text, "20 µm" in text) == (bool(METHODS[method].encoder), METHODS[method].grid is FINE)
    assert set(re.findall(r"\[(\d)]", text)) == {str(number + 1) for number in range(text.count("<li>"))}
