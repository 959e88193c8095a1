import doctest
import shutil
import sys

import pytest

import morphoslide
from studies import UNANNOTATED

PUBLIC_NAMES = [name for name in morphoslide.__all__ if name != "InputError"]
MODULE_NAMES = sorted({getattr(morphoslide, name).__module__ for name in PUBLIC_NAMES})


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_public_docstring_has_example(name):
    assert ">>>" in getattr(morphoslide, name).__doc__


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_docstring_examples_pass(module_name, study, monkeypatch):
    monkeypatch.chdir(study.path)
    shutil.copy(f"slides/{UNANNOTATED}.svs", "slide.svs")
    shutil.copy(f"results/nuclei/unet/{UNANNOTATED}.h5", "results/nuclei/unet/slide.h5")
    results = doctest.testmod(
        sys.modules[module_name],
        extraglobs={"morphoslide": morphoslide},
        optionflags=doctest.NORMALIZE_WHITESPACE,
    )
    assert results.attempted
    assert not results.failed
