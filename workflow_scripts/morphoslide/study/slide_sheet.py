"""The slide sheet and the table of examples: a row per slide or image. Reading them opens neither."""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from morphoslide.core.errors import InputError
from morphoslide.core.sheets import (
    Row,
    RowError,
    Sheet,
    is_blank,
    is_footer,
    is_formula_error,
    normalise_column_name,
    read_sheet,
    unify_spellings,
)
from morphoslide.slides.ids import FileNameAllocator, read_barcode

COLUMNS = (
    *("slide_id", "path", "patient_id", "annotation", "mpp", "mask", "nuclei", "exclude", "trusted"),
    *("site", "sample_type", "preparation", "export_region"),
)
EXAMPLE_COLUMNS = ("path", "label", "mpp", "patient_id", "site")
SAMPLE_KINDS = {"sample_type": ("tumour", "normal", "control"), "preparation": ("fixed", "frozen")}
_NO_WORDS = ("no", "n", "false", "f", "0", "0.0")
_YES_WORDS = ("yes", "y", "true", "t", "1", "1.0", "x")
# Pooling a patient's slides depends on these kinds, so their usual spellings (GDC's among them) are unified.
# Ambiguous words need `sample_words`: "benign" may be a tumour, "N" a node, and "FF" either formalin-fixed or
# fresh-frozen.
_SPELLINGS = {
    "tumour": r"(primary)?(solid)?tumou?r(tissue)?|01",
    "normal": r"(adjacent|matched|solidtissue)?(normal|nontumou?r(al)?)(adjacent)?(tissue)?|nat|11",
    "control": r"control",
    "fixed": r"(formalin)?fixed(paraffinembedded)?|ffpe|paraffin|dx|diagnosticslide",
    "frozen": r"(fresh|snap|flash)?frozen(section|tissue)?|oct|cryo(section)?|ts|bs|ms|tissueslide",
}


@dataclass(frozen=True)
class SlideRow:
    slide_id: str
    stem: str  # names the slide's result files; the id itself wherever that is safe
    path: Path
    patient_id: str
    patient_known: bool  # if not, patient_id is the slide's id
    annotation: Path | None
    mpp: float | None
    mask: Path | None
    nuclei: Path | None
    export_region: Path | None
    exclude: str  # the reason, or "" for a slide that is included
    trusted: bool  # bypasses the quality check of its stain, nuclei and tissue
    site: str
    sample_type: str  # tumour, normal, control, another word of the sheet, or ""
    preparation: str  # fixed, frozen, another word of the sheet, or ""
    extra: dict[str, str]


@dataclass(frozen=True)
class ExampleRow:
    path: Path
    label: str
    mpp: float
    patient_id: str  # "" if unknown
    site: str


def read_slide_sheet(path: Path, words: Mapping[str, str] | None = None) -> list[SlideRow]:
    """Read the slides, with paths as written. One InputError lists every invalid row.

    `words` is the config's `sample_words`, which maps other words to tumour, normal, fixed or frozen.
    """
    sheet = read_sheet(path, expected=COLUMNS)
    sheet.require_columns("path")
    _reject_misspelled_columns(sheet, ("patient_id", "annotation", "mpp", "mask", "exclude"))
    kind_by_word = {normalise_column_name(word): kind for word, kind in (words or {}).items()}
    names = FileNameAllocator()
    id_lines: dict[str, int] = {}
    path_lines: dict[Path, int] = {}

    def parse_row(row: Row) -> SlideRow:
        if (slide := row.parse_path("path")) is None:
            raise InputError("path is empty. Name the slide's file, or delete the row.")
        if is_footer(str(slide)):
            raise RowError(f"path is '{slide}', which is not a slide. Delete the row.", "not a slide", slide)
        first_line = path_lines.setdefault(slide, row.line)
        if not (slide_id := row.get("slide_id", "")) and first_line != row.line:
            raise RowError(
                f"{slide} is also on line {first_line}. Delete one of the rows.", "repeated path", slide
            )
        stem = names.allocate_for_id(slide_id) if slide_id else names.allocate_for_file(slide)
        slide_id = slide_id or stem
        if (first_line := id_lines.setdefault(slide_id, row.line)) != row.line:
            raise RowError(
                f"'{slide_id}' is also the slide_id of line {first_line}. Give each slide a distinct id.",
                "repeated id",
                slide_id,
            )
        return _parse_slide_row(row, slide_id, stem, slide, kind_by_word)

    rows = sheet.parse_rows(parse_row)
    sites = unify_spellings(row.site for row in rows)  # `b` and `B` are one site
    return [replace(row, site=sites[row.site]) for row in rows]


def list_group_columns(rows: Iterable[SlideRow]) -> list[str]:
    """List the slide sheet's columns that can group patients: `site`, the kinds, and the extra ones."""
    return ["site", *SAMPLE_KINDS, *dict.fromkeys(column for row in rows for column in row.extra)]


def read_example_sheet(path: Path) -> list[ExampleRow]:
    """Read the images, with paths joined to the table's directory. One InputError lists every invalid row."""
    sheet = read_sheet(path, expected=EXAMPLE_COLUMNS)
    sheet.require_columns("path", "label", "mpp")
    _reject_misspelled_columns(sheet, ("patient_id",))
    lines: dict[Path, int] = {}

    def parse_row(row: Row) -> ExampleRow:
        image = row.parse_path("path")
        label = row["label"]
        mpp = row.parse_positive_number("mpp")
        if image is None or not label or mpp is None:
            raise InputError("path, label and mpp (microns per pixel) all need a value.")
        if is_formula_error(label):
            raise RowError(
                f"label is {label}, a formula's error. Correct the formula.", "formula error", label
            )
        if (first_line := lines.setdefault(image, row.line)) != row.line:
            # The same image on both sides of a split would inflate every score.
            raise RowError(
                f"{image} is also on line {first_line}. Delete one of the rows.", "repeated path", image
            )
        barcode = read_barcode(image.name, row.get("patient_id", ""))
        patient_id = row.parse_name("patient_id") or barcode.patient_id
        site = row.parse_name("site") or barcode.site
        return ExampleRow(path.parent / image, label, mpp, patient_id, site)

    rows = sheet.parse_rows(parse_row)
    labels = unify_spellings(row.label for row in rows)
    sites = unify_spellings(row.site for row in rows)
    return [replace(row, label=labels[row.label], site=sites[row.site]) for row in rows]


def _reject_misspelled_columns(sheet: Sheet, optional: tuple[str, ...]) -> None:
    """Raise InputError if `sheet` lacks one of the `optional` columns, but has a similarly named one.

    Otherwise a column named `patient` would pass as an extra column, and patients would count as unknown.
    """
    other_columns = {
        normalise_column_name(column): column for column in sheet.columns if column not in optional
    }
    problems = [
        f"{sheet.path}: rename the column '{other_columns[match]}' to {name}, or to another word if it means "
        "something else."
        for name in optional
        if name not in sheet.columns
        for match in difflib.get_close_matches(normalise_column_name(name), other_columns, n=1, cutoff=0.86)
    ]
    if problems:
        raise InputError("\n".join(problems))


def _parse_slide_row(
    row: Row, slide_id: str, stem: str, path: Path, kind_by_word: Mapping[str, str]
) -> SlideRow:
    barcode = read_barcode(slide_id, path.name, row.get("patient_id", ""))
    patient_id = row.parse_name("patient_id") or barcode.patient_id
    sample_type, preparation = _parse_kinds(row, kind_by_word)
    return SlideRow(
        slide_id=slide_id,
        stem=stem,
        path=path,
        patient_id=patient_id or slide_id,
        patient_known=bool(patient_id),
        annotation=row.parse_path("annotation"),
        mpp=row.parse_positive_number("mpp"),
        mask=row.parse_path("mask"),
        nuclei=row.parse_path("nuclei"),
        export_region=row.parse_path("export_region"),
        exclude=_parse_exclusion(row.get("exclude", "")),
        trusted=_parse_trusted(row.get("trusted", "")),
        site=row.parse_name("site") or barcode.site,
        sample_type=sample_type or barcode.sample_type,
        preparation=preparation or barcode.preparation,
        extra={column: text for column, text in row.items() if column not in COLUMNS},
    )


def _parse_trusted(text: str) -> bool:
    if not is_blank(text) and text.lower() not in _YES_WORDS + _NO_WORDS:
        raise RowError(f"trusted is '{text}'. Write yes, or leave it empty.", "trusted", text)
    return text.lower() in _YES_WORDS


def _parse_exclusion(text: str) -> str:
    if is_blank(text) or text.lower() in _NO_WORDS:
        return ""
    return "Excluded in the slide sheet" + ("." if text.lower() in _YES_WORDS else f": {text}")


def _parse_kinds(row: Row, kind_by_word: Mapping[str, str]) -> tuple[str, str]:
    """Parse the sample type and the preparation. Sheets with only one of these columns use it for both."""
    sample_type, preparation = (_parse_kind(row.get(column, ""), kind_by_word) for column in SAMPLE_KINDS)
    if sample_type in SAMPLE_KINDS["preparation"] and preparation == sample_type:
        return "", preparation
    if sample_type in SAMPLE_KINDS["preparation"] and not preparation:
        return "", sample_type
    if preparation in SAMPLE_KINDS["sample_type"] and not sample_type:
        return preparation, ""
    return sample_type, preparation


def _parse_kind(text: str, kind_by_word: Mapping[str, str]) -> str:
    if is_blank(text):
        return ""
    key = normalise_column_name(text)
    matching_kinds = (kind for kind, spellings in _SPELLINGS.items() if re.fullmatch(spellings, key))
    return kind_by_word.get(key) or next(matching_kinds, text)
