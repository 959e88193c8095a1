"""The config's `survival` section."""

import math
import re
from collections.abc import Mapping
from datetime import date
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, BeforeValidator, Field

from morphoslide.core.settings import SettingsSection, build_choice_validator


def _normalise_codes(codes: Any) -> Any:
    """Accept one code for a list of them, and undo YAML's parsing of yes, no, numbers and dates."""
    code_list = codes if isinstance(codes, list) else [codes]
    return [str(code) if isinstance(code, int | float | date) else code for code in code_list]


Codes = Annotated[list[str], BeforeValidator(_normalise_codes)]


class EndpointSettings(SettingsSection):
    """The clinical table's columns and event codes that define one time-to-event endpoint."""

    time: str | None = None
    event: str | None = None
    start_date: str | None = None
    last_contact: str | None = None
    time_is_duration: bool = False  # skip the check that numeric times are not dates
    event_codes: Codes = []
    censored_codes: Codes = []


def _require_endpoint_columns(endpoints: dict[str, EndpointSettings]) -> dict[str, EndpointSettings]:
    for name, endpoint in endpoints.items():
        if not name:
            raise ValueError("an endpoint's name is empty.")
        if not (endpoint.time or endpoint.event):
            setting = format_survival_setting({"time": "NAME", "event": "NAME"}, name)
            raise ValueError(
                f"the endpoint '{name}' has neither `time` nor `event`. Set them, as in {setting}."
            )
    return endpoints


def _expand_endpoint_list(endpoints: Any) -> Any:
    """Convert a list of event columns to a mapping of endpoints, each named after its column."""
    if isinstance(endpoints, list):
        return {str(name): {"event": name} for name in endpoints}
    return endpoints


class SurvivalSettings(EndpointSettings):
    """The main endpoint, and the settings that all endpoints share."""

    patient: str | None = None
    covariates: list[str] | None = None
    outcome: str | None = None
    outcome_yes_codes: Codes = []
    outcome_no_codes: Codes = []
    missing_codes: dict[str, Codes] = {}
    valid_values: dict[str, Codes] = {}
    date_order: Annotated[str, build_choice_validator("dmy", "mdy", "ymd")] | None = None
    indices: Annotated[list[str], Field(min_length=1)] = ["primary"]
    own_indices: list[str] = []
    strata: list[str] | None = None  # None: the slide sheet's site; []: no strata
    groups: list[str] = []
    endpoints: Annotated[
        dict[str, EndpointSettings],
        BeforeValidator(_expand_endpoint_list),
        AfterValidator(_require_endpoint_columns),
    ] = {}

    @property
    def column_names(self) -> list[str]:
        """The names of the clinical table's columns that are set here."""
        names = [self.patient, self.outcome, *(self.covariates or ()), *(self.strata or ())]
        names += [*self.groups, *self.own_indices]
        for endpoint in (self, *self.endpoints.values()):
            names += [endpoint.time, endpoint.event, endpoint.start_date, endpoint.last_contact]
        return [name for name in names if name]


def format_survival_setting(keys: Mapping[str, Any], endpoint_name: str = "") -> str:
    """Format `keys` of the `survival` section, or of its endpoint `endpoint_name`, as YAML for a message."""

    def unquote_integers(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: unquote_integers(item) for key, item in value.items()}
        if isinstance(value, list):
            return [int(code) if re.fullmatch(r"-?[0-9]{1,15}", code) else code for code in value]
        return value

    section = unquote_integers({"endpoints": {endpoint_name: keys}} if endpoint_name else keys)
    text = yaml.safe_dump(
        section, default_flow_style=True, sort_keys=False, allow_unicode=True, width=math.inf
    )
    return f"`survival: {text.strip()}`"
