"""Decide which codes of a yes/no column mark the event. A coding that could be reversed is refused."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from morphoslide.core.errors import InputError
from morphoslide.core.problems import MAX_LISTED_COUNT, abbreviate_list
from morphoslide.core.sheets import (
    BOOLEAN_WORDS,
    Sheet,
    is_missing,
    normalise_code,
    normalise_column_name,
    parse_number,
)
from morphoslide.statistics.clinical.sentinels import describe_missing_code_setting, is_sentinel_candidate

_EVENT_WORDS = (
    *("dead", "deceased", "died", "death", "event", "responder"),
    *("recurred/progressed", "recurred", "progressed", "progression", "relapsed"),
)
_NO_EVENT_WORDS = ("alive", "living", "censored", "diseasefree", "nonresponder")
_IS_EVENT_BY_WORD = dict.fromkeys(_EVENT_WORDS, True) | dict.fromkeys(_NO_EVENT_WORDS, False)
_LABELLED_CODE = re.compile(r"(\d+)\s*:(.*)")  # cBioPortal's 1:DECEASED

# A column name implies that 1 is the event only if it consists of `_EVENT_TOKENS` and `_NEUTRAL_TOKENS`, with
# at least one of `_EVENT_TOKENS`.
_EVENT_TOKENS = (
    "events?|dead|deaths?|died|deceased|mortality|relapsed?|recur(red|rence)?|progress(ed|ion)?"
    "|metasta(sis|ses|sised|sized|tic)|fail(ed|ure)|respon(se|ded|der)"
)
_NEUTRAL_TOKENS = (
    "os|dss|dfs|pfs|rfs|efs|dfi|pfi|overall|survival|free(?=(survival)?event)|disease|cancer|tumou?r|specific"
    "|local|distant|allcause|any|patient|is|has|had|of|or|at|by|within|flag|indicator|ind|observed|occurred"
    r"|yn|yesno|\d(d|days?|m|months?|y|yrs?|years?)?"
)
_EVENT_NAME = re.compile(rf"(?=.*({_EVENT_TOKENS}))({_EVENT_TOKENS}|{_NEUTRAL_TOKENS})+")
_MAX_EVENT_NAME_LENGTH = 64  # bounds the pattern's backtracking

# These patterns are searched for anywhere in the normalised column name, so they match OScensored, StillAlive
# and censor1.
_EVENT_STEMS = "event|dead|death|died|deceased|mortality|relaps|recur|progress|metasta|fail|respon"
_ABSENCE_NAME_PATTERN = re.compile(
    rf"cens(?![eu])|censur|cnsr|alive|living|surviv(ed|or|ing)|free(?!.*event)|(no[nt]?|never|without)({_EVENT_STEMS})"
)
_GENERIC_NAME_PATTERN = re.compile(
    r"status|vital|outcome|result|class|label|target|group|cod(e|ing)|category|type|sex|gender|survival"
    r"|^(y|arm|state|os|dss|dfs|pfs|rfs|efs)$"
)
_CBIOPORTAL_STATUS = re.compile(r"(os|dss|dfs|pfs|rfs|efs|survival|free)status")
_LEGEND = re.compile(r"\d\s*[=:]|[=:]\s*\d|(?<!\d)0(?!\d)")  # as in the header "status (0 = dead)"


@dataclass(frozen=True)
class EventCoding:
    """The config's keys and codes for one binary column."""

    positive_key: str
    negative_key: str
    positive_codes: Sequence[str]
    negative_codes: Sequence[str]
    format_setting: Callable[[dict[str, Any]], str]  # the config text that sets these keys


def is_event_name(column: str) -> bool:
    """Return whether the name `column` implies that 1 or yes is the event, as `died` does.

    Any unknown token, as in `relapse_negative` or `death_status`, could reverse the meaning.
    """
    key = re.sub(r"\W", "", normalise_column_name(column))
    is_known_name = len(key) <= _MAX_EVENT_NAME_LENGTH and bool(_EVENT_NAME.fullmatch(key))
    return is_known_name and _is_default_coding_safe(column)


def is_outcome_name(column: str) -> bool:
    """Return whether `column` names what 1 or yes stands for, as `mutated` does and `status` does not."""
    return is_event_name(column) or (
        _is_default_coding_safe(column) and not _GENERIC_NAME_PATTERN.search(normalise_column_name(column))
    )


def is_absence_name(column: str) -> bool:
    return bool(_ABSENCE_NAME_PATTERN.search(normalise_column_name(column)))


def _is_default_coding_safe(column: str) -> bool:
    return not (is_absence_name(column) or _LEGEND.search(column))


def resolve_codes(
    sheet: Sheet, column: str, coding: EventCoding, *, trust_flags: bool, trust_words: bool = True
) -> dict[str, bool]:
    """Map each text of `column` that is not missing to whether it marks the event.

    If `coding` lists no codes, 1 and yes mark it only with `trust_flags`, and words such as dead only with
    `trust_words`. Raise one InputError for all codes whose meaning is unknown.
    """
    configured_codes = dict.fromkeys(map(_get_code_key, coding.positive_codes), True)
    if overlap := [code for code in coding.negative_codes if _get_code_key(code) in configured_codes]:
        raise InputError(
            f"Config: the code {overlap[0]} is in both `{coding.positive_key}` and `{coding.negative_key}`."
        )
    configured_codes |= dict.fromkeys(map(_get_code_key, coding.negative_codes), False)
    texts = Counter(row[column] for row in sheet.rows)
    counts = {
        text: count
        for text, count in texts.items()
        if _get_code_key(text) in configured_codes or not is_missing(text)
    }
    if configured_codes:
        configured_codes |= _infer_last_code(configured_codes, list(counts))
        is_event_by_text = {text: configured_codes.get(_get_code_key(text)) for text in counts}
    else:
        is_event_by_text = {
            text: _parse_default_code(text, column, trust_flags, trust_words) for text in counts
        }
    known_codes = {text: is_event for text, is_event in is_event_by_text.items() if is_event is not None}
    if len(known_codes) < len(counts):
        raise InputError(_describe_unknown_codes(sheet, column, coding, counts, known_codes))
    return known_codes


def _get_code_key(text: str) -> float | str:
    labelled = _LABELLED_CODE.fullmatch(text)
    return normalise_code(labelled[1] if labelled else text)


def _infer_last_code(configured_codes: dict[float | str, bool], texts: list[str]) -> dict[float | str, bool]:
    """Infer that the only unlisted code is the opposite of the listed ones, if those are all of one kind."""
    unlisted = {_get_code_key(text): text for text in texts if _get_code_key(text) not in configured_codes}
    if len(unlisted) != 1 or len(set(configured_codes.values())) != 1:
        return {}
    ((key, text),) = unlisted.items()
    is_event = not any(configured_codes.values())
    may_be_sentinel = isinstance(key, float) and is_sentinel_candidate(key)
    contradicts_word = _read_leading_word(text) not in (None, is_event)
    if may_be_sentinel or contradicts_word:
        return {}
    return {key: is_event}


def _read_leading_word(text: str) -> bool | None:
    label = normalise_column_name(text.rpartition(":")[2])
    return next((is_event for word, is_event in _IS_EVENT_BY_WORD.items() if label.startswith(word)), None)


def _parse_default_code(text: str, column: str, trust_flags: bool, trust_words: bool) -> bool | None:
    if labelled := _LABELLED_CODE.fullmatch(text):
        is_event = {"1": True, "0": False}.get(labelled[1])
        is_event_word = _read_leading_word(text)
        if is_event_word is not None:
            return is_event if trust_words and is_event_word == is_event else None
        return is_event if trust_flags or _CBIOPORTAL_STATUS.search(normalise_column_name(column)) else None
    key = normalise_column_name(text)
    if key in _IS_EVENT_BY_WORD:
        return _IS_EVENT_BY_WORD[key] if trust_words else None
    if not trust_flags:
        return None
    number = parse_number(text)
    return bool(number) if number in (0, 1) else BOOLEAN_WORDS.get(key)


def _describe_unknown_codes(
    sheet: Sheet, column: str, coding: EventCoding, counts: dict[str, int], known_codes: dict[str, bool]
) -> str:
    def format_codes(positive: list[str], negative: list[str]) -> str:
        return coding.format_setting({coding.positive_key: positive, coding.negative_key: negative})

    codes = sorted(counts)
    unknown_codes = [code for code in codes if code not in known_codes]
    positive = [code for code in codes if known_codes.get(code)]
    negative = [code for code in codes if known_codes.get(code) is False]
    if positive and negative and len(unknown_codes) <= MAX_LISTED_COUNT:
        cause = f"the meaning of {', '.join(unknown_codes)} is unknown"
        remedy = (
            f"For no event, set {format_codes(positive, negative + unknown_codes)}; "
            f"for an event, set {format_codes(positive + unknown_codes, negative)}."
        )
    elif len(codes) == 2:
        cause = "either could mark the event"
        remedy = (
            f"If {codes[0]} does, set {format_codes(codes[:1], codes[1:])}; "
            f"if {codes[1]} does, set {format_codes(codes[1:], codes[:1])}."
        )
    else:
        cause = "it is unknown which mark the event"
        remedy = f"List every code, as in {format_codes(['CODE'], ['CODE', 'CODE'])}."
    frequencies = abbreviate_list([f"'{code}' (rows: {counts[code]})" for code in codes])
    return (
        f"{sheet.path}: {column} has the codes {frequencies}, and {cause}. {remedy} "
        f"{describe_missing_code_setting(column)}"
    )
