"""The base class and the field types of the config's sections."""

import difflib
from collections.abc import Collection, Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def suggest_choice(value: str, choices: Collection[str]) -> str:
    """Return a sentence that names the choice most similar to `value`, or else lists all `choices`."""
    matches = difflib.get_close_matches(value.lower(), list(choices), n=1)
    return f"Did you mean `{matches[0]}`?" if matches else f"The choices are {', '.join(choices)}."


def require_choice(value: str, choices: Collection[str]) -> str:
    """Return `value`, or raise ValueError with a suggestion if it is not in `choices`."""
    if value not in choices:
        raise ValueError(f"'{value}' is not known. {suggest_choice(value, choices)}")
    return value


def build_choice_validator(*choices: str) -> AfterValidator:
    return AfterValidator(lambda value: require_choice(value, choices))


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


# YAML parses yes and no as booleans, which pydantic would convert to 1 and 0.
NOT_BOOLEAN = BeforeValidator(_reject_boolean)
PositiveCount = Annotated[int, NOT_BOOLEAN, Field(ge=1)]


class SettingsSection(BaseModel):
    """An immutable section of the config. Unknown keys are errors, and empty values select the default."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, section: Any) -> Any:
        if not isinstance(section, Mapping):
            return section
        known_keys = list(cls.model_fields)
        if unknown_keys := [str(key) for key in section if key not in known_keys]:
            raise ValueError(
                " ".join(
                    f"`{key}` is not a setting. {suggest_choice(key, known_keys)}" for key in unknown_keys
                )
            )
        return {key: value for key, value in section.items() if value not in (None, "")}
