"""Recognise immunostains and special stains by a slide's file name, without opening it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from morphoslide.slides.ids import get_base_name, remove_barcodes

# A name such as P16 is read as an id, not a stain, if an id with its prefix has a number within this of 16.
MAX_ID_DISTANCE = 10
_GAP = r"[-_. ]?"
_STAINS = (
    rf"ihc|immuno(stain\w*|histochem\w*)|h?dab|ki{_GAP}67|mib{_GAP}1|pd{_GAP}l{_GAP}[12]|foxp3|phh3|sox{_GAP}10"
    rf"|ttf{_GAP}1|cdx{_GAP}2|gata{_GAP}3|pax{_GAP}[58]|hmb{_GAP}45|melan{_GAP}a|gfap|olig{_GAP}2|amacr|bcl{_GAP}[26]"
    rf"|pan{_GAP}ck|ae1{_GAP}ae3|(pan{_GAP})?cytokeratin|vimentin|desmin|synaptophysin|chromogranin|calretinin"
    rf"|e{_GAP}cad(herin)?|napsin({_GAP}a)?|mlh1|msh[26]|pms2|dapi"
    rf"|trichrome?|massons?|giemsa|retic(ulin)?|congo{_GAP}red|(picro)?{_GAP}sirius({_GAP}red)?|alcian({_GAP}blue)?"
    rf"|grocott|ziehl|perls|prussian{_GAP}blue|van{_GAP}gieson|verhoeff|movat|mucicarmine|toluidine|luxol"
)
# These also serve as patient ids, initials, or names of cohorts.
_AMBIGUOUS_STAINS = (
    rf"cd{_GAP}(1a|3|4|5|8a?|10|11[bc]|15|20|21|23|30|31|34|44|45(ro)?|56|68|79a|99|117|138|163)"
    rf"|ck{_GAP}(5|7|8|14|18|19|20)|p16|p40|p53|p63|s100|her{_GAP}2(neu)?|erbb2|pd{_GAP}1|wt1|alk|egfr|atrx"
    r"|er|pg?r|a?sma|ema|d?pas[dm]?|gms|evg|afb"
)
# A stain followed by a result, as in HER2pos or ER+, describes the cohort.
_RESULT = rf"(?!{_GAP}(pos|neg|low|high|amp|mut|enriched|status|cohort|study|trial)|[+]|-(?![a-z0-9]))"
_NAMED_STAIN = re.compile(rf"(?<![a-z])(?:({_STAINS})|(?<!\d)({_AMBIGUOUS_STAINS}))(?![a-z0-9]){_RESULT}")
_HE = re.compile(rf"(?<![a-z])(h{_GAP}(&|n|and|[+])?{_GAP}es?|ha?ematoxylin\w*)(?![a-z])")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_NUMBERED = re.compile(rf"(?<![a-z0-9])([a-z]+){_GAP}(\d{{1,9}})")


def find_other_stains(slides: Sequence[Path]) -> dict[Path, str]:
    """Return the stain of each of `slides` whose name says that it is not H&E."""
    names = {slide: _UUID.sub("", remove_barcodes(get_base_name(slide)).lower()) for slide in slides}
    # P16 among P15 and P17 is a patient.
    id_numbers = defaultdict(set)
    for name in names.values():
        for match in _NUMBERED.finditer(name):
            if not re.fullmatch(_AMBIGUOUS_STAINS, match[0]):
                id_numbers[_get_series(name, match.start(), match[1])].add(int(match[2]))
    he_names = {tuple(_split_tokens(_HE.sub("", name))) for name in names.values() if _HE.search(name)}
    stains = {}
    for slide, name in names.items():
        if not _HE.search(name) and (stain := next(_iterate_stains(name, id_numbers, he_names), None)):
            stains[slide] = stain.strip("-_. ").upper()
    return stains


def _iterate_stains(
    name: str, id_numbers: Mapping[tuple[int, str], set[int]], he_names: set[tuple[str, ...]]
) -> Iterator[str]:
    for match in _NAMED_STAIN.finditer(name):
        before = name[: match.start()]
        after = name[match.end() :]
        numbered = _NUMBERED.match(match[0])
        if match[1] or tuple(_split_tokens(before + after)) in he_names:
            yield match[0]
        elif numbered and any(
            abs(number - int(numbered[2])) <= MAX_ID_DISTANCE
            for number in id_numbers.get(_get_series(name, match.start(), numbered[1]), ())
        ):
            continue
        elif (
            re.search(r"\d", before)
            or (before and not after)
            or (match[0].startswith(("cd", "ck")) and after)
        ):
            yield match[0]  # it follows the slide's id, or is an antigen that no cohort is named after


def _get_series(name: str, offset: int, prefix: str) -> tuple[int, str]:
    """Identify a series of ids by its token index in `name` and its letters."""
    return len(_split_tokens(name[:offset])), prefix


def _split_tokens(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name)
