"""The config's `experiments` section, and the field types that it shares with the main settings."""

from typing import Annotated

from pydantic import AfterValidator, Field, ValidationInfo

from morphoslide.core.settings import (
    NOT_BOOLEAN,
    PositiveCount,
    SettingsSection,
    build_choice_validator,
    require_choice,
)
from morphoslide.nuclei.segmenters import IMPORTED, SEGMENTERS


def _validate_method_name(name: str, info: ValidationInfo) -> str:
    """Check `name` against the validation context's `methods`, since a higher layer defines the methods."""
    return require_choice(name, info.context["methods"]) if info.context else name


MethodName = Annotated[str, AfterValidator(_validate_method_name)]
SegmenterName = Annotated[str, build_choice_validator(*SEGMENTERS, IMPORTED)]
PoolingName = Annotated[str, build_choice_validator("max", "abs", "sqrt")]
DictionarySize = Annotated[int, NOT_BOOLEAN, Field(ge=2, le=4096)]


class ExperimentSettings(SettingsSection):
    """The parameter grid of the papers' method comparisons."""

    methods: list[MethodName] = ["smlspm", "mkspm", "scspm", "kspm", "ctspm"]
    dictionary_sizes: Annotated[list[DictionarySize], Field(min_length=1)] = [256, 512, 1024]
    training_sizes: Annotated[list[PositiveCount], Field(min_length=1)] = [40, 80, 160]
    repeats: PositiveCount = 10
    segmenters: list[SegmenterName] = ["mrgc", "srcd", "otgr"]
    poolings: list[PoolingName] = ["max", "abs", "sqrt"]
    patch_methods: list[MethodName] = [
        f"patch-{name}" for name in ("sparse", "kda", "svm-linear", "svm-quadratic", "svm-rbf", "svm-poly")
    ]
    patch_classes: list[list[str]] = []
