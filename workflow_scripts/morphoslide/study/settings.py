"""The validated config. config/config.yaml explains each key."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, Field, ValidationError

from morphoslide.core.classes import MARGIN_UM, ClassRoles, normalise_class_name
from morphoslide.core.errors import InputError
from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.core.settings import NOT_BOOLEAN, SettingsSection, build_choice_validator
from morphoslide.papers.settings import (
    DictionarySize,
    ExperimentSettings,
    MethodName,
    PoolingName,
    SegmenterName,
)
from morphoslide.statistics.settings import SurvivalSettings


def _reject_conflicting_names(mapping: dict[str, str]) -> dict[str, str]:
    """Raise ValueError if two spellings of one key map to different names."""
    first_spellings: dict[str, str] = {}
    for key, value in mapping.items():
        first_spelling = first_spellings.setdefault(normalise_class_name(key), key)
        if normalise_class_name(mapping[first_spelling]) != normalise_class_name(value):
            raise ValueError(f"'{first_spelling}' and '{key}' are one name, with two meanings. Keep one.")
    return mapping


_NO_CONFLICTING_NAMES = AfterValidator(_reject_conflicting_names)
SampleKind = Annotated[str, build_choice_validator("tumour", "normal", "fixed", "frozen")]


class Settings(SettingsSection):
    """The top level of the config."""

    slides: str | None = None
    examples: str | None = None
    model: str | None = None
    clinical: str | None = None
    risk_score: str | None = None
    segmenter: SegmenterName = "unet"
    segmenter_file: str | None = None
    mpp: Annotated[float, NOT_BOOLEAN, Field(ge=0.1, le=1.0)] = 0.5
    block_px: Annotated[int, NOT_BOOLEAN, Field(ge=64, le=4000)] = 1000
    method: MethodName = "fine"
    dictionary_size: DictionarySize = Hyperparameters.dictionary_size
    pooling: PoolingName = Hyperparameters.pooling
    sparsity: Annotated[float, NOT_BOOLEAN, Field(gt=0, le=10)] = Hyperparameters.sparsity
    incoherence: Literal["removal", "penalty"] = "removal"
    seed: Annotated[int, NOT_BOOLEAN, Field(ge=0, lt=2**31)] = Hyperparameters.seed
    classes: Annotated[dict[str, str], _NO_CONFLICTING_NAMES] = {}
    tumour_class: str = ""
    stroma_class: str = ""
    margin_um: Annotated[float, NOT_BOOLEAN, Field(ge=20, le=2000)] = MARGIN_UM
    cell_types: Annotated[dict[str, str], _NO_CONFLICTING_NAMES] = {}
    sample_words: Annotated[dict[str, SampleKind], _NO_CONFLICTING_NAMES] = {}
    pool_normal: bool = False
    pool_frozen: bool = False
    qupath_crops: bool | None = None
    export_nuclei: bool = False
    export_anndata: bool = False
    survival: SurvivalSettings = SurvivalSettings()
    experiments: ExperimentSettings = ExperimentSettings()

    @property
    def roles(self) -> ClassRoles:
        return ClassRoles(self.tumour_class, self.stroma_class)

    @property
    def hyperparameters(self) -> Hyperparameters:
        return Hyperparameters(**{field.name: getattr(self, field.name) for field in fields(Hyperparameters)})


def read_settings(config: Mapping[str, Any], methods: Collection[str]) -> Settings:
    """Validate `config`, given the names of the available `methods`. One InputError names every bad key."""
    try:
        return Settings.model_validate(config, context={"methods": methods})
    except ValidationError as error:
        raise InputError("\n".join(map(_format_validation_error, error.errors()))) from None


def _format_validation_error(error: Mapping[str, Any]) -> str:
    key_path = ".".join(map(str, error["loc"]))
    prefix = f"Config at `{key_path}`" if error["loc"] else "Config"
    if error["type"] == "value_error":
        return f"{prefix}: {error['ctx']['error']}"
    return f"{prefix}: {error['msg']}, not {error['input']!r}."


def find_repeated_keys(path: Path) -> list[str]:
    """Return a message for each key that the config file repeats. YAML would silently keep the last."""

    def find_in_node(node: yaml.Node | None) -> Iterator[str]:
        if not isinstance(node, yaml.MappingNode):
            return
        line_numbers: dict[str, int] = {}
        for key, value in node.value:
            line_number = key.start_mark.line + 1
            previous_line_number = line_numbers.get(str(key.value))
            if previous_line_number and key.value != "<<":
                yield (
                    f"{path}, line {line_number}: `{key.value}` is given twice, "
                    f"also on line {previous_line_number}. Keep one."
                )
            line_numbers[str(key.value)] = line_number
            yield from find_in_node(value)

    try:
        return list(find_in_node(yaml.compose(path.read_bytes(), yaml.SafeLoader)))
    except yaml.YAMLError:
        return []  # Snakemake, which also reads JSON, reports syntax errors
