"""Tissue composition of H&E whole slides from nuclear morphometry."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from morphoslide.api.images import measure, segment
    from morphoslide.api.slide import Result, analyse
    from morphoslide.api.study import Study
    from morphoslide.api.training import TrainedModel, train_model
    from morphoslide.core.errors import InputError
    from morphoslide.extraction.nuclei_cache import read_nuclei, read_outlines
    from morphoslide.model.bundle import Model

# ONNX Runtime sends telemetry unless this is set when it loads. Slides are patient data.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "InputError",
    "Model",
    "Result",
    "Study",
    "TrainedModel",
    "analyse",
    "measure",
    "read_nuclei",
    "read_outlines",
    "segment",
    "train_model",
]

_MODULE_BY_NAME = {
    "InputError": "core.errors",
    "Model": "model.bundle",
    "Result": "api.slide",
    "Study": "api.study",
    "TrainedModel": "api.training",
    "analyse": "api.slide",
    "measure": "api.images",
    "read_nuclei": "extraction.nuclei_cache",
    "read_outlines": "extraction.nuclei_cache",
    "segment": "api.images",
    "train_model": "api.training",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that the command line and Snakemake's parsing do not wait for NumPy and pandas.
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'morphoslide' has no attribute {name!r}")
    return getattr(import_module(f"morphoslide.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
