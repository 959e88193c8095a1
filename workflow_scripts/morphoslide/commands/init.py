"""Start a study from a directory of slides, or add slides and annotations to one.

Writes the slide sheet, the config, the profiles and a Snakefile. Of the files that exist, only the slide
sheet's empty `annotation` cells are changed.
"""

import argparse
import csv
import io
import itertools
import json
import os
import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import yaml

from morphoslide.commands._pairing import PairingTarget, describe_unpaired, pair_annotations
from morphoslide.commands._slide_search import find_files, find_slides, is_writable_to_sheet, walk_files
from morphoslide.core.atomic import write_atomically
from morphoslide.core.errors import InputError
from morphoslide.core.problems import group_problems
from morphoslide.core.sheets import read_sheet
from morphoslide.planning.location import WORKFLOW
from morphoslide.slides.files import SLIDE_SUFFIXES, list_slide_files
from morphoslide.slides.ids import FileNameAllocator, read_barcode
from morphoslide.study.sheet_editing import SheetNotEditable, fill_column
from morphoslide.study.slide_sheet import COLUMNS, SlideRow, read_slide_sheet
from morphoslide.study.stain_names import find_other_stains

SHEET_PATH = "config/slides.tsv"
CONFIG_PATH = "config/config.yaml"
_NEW_SHEET_COLUMNS = [
    *("slide_id", "path", "patient_id", "annotation", "mpp", "exclude"),
    *("site", "sample_type", "preparation"),
]
# A plain `include:` would drop the workflow's default target.
SNAKEFILE = """\
from morphoslide.planning.location import WORKFLOW

workflow.include(WORKFLOW / "Snakefile", overwrite_default_target=True)
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "study", type=_parse_absolute_path, help="the study's directory, which is created if missing"
    )
    parser.add_argument(
        "--slides",
        type=_parse_absolute_path,
        metavar="DIR",
        help="searched at any depth; required for a new study",
    )
    parser.add_argument(
        "--annotations",
        type=_parse_absolute_path,
        metavar="DIR",
        help="annotation files, named like their slides",
    )
    parser.add_argument(
        "--clinical", type=_parse_absolute_path, metavar="FILE", help="a table with a row per patient"
    )
    parser.add_argument(
        "--all-stains", action="store_true", help="also list slides that are named as stains other than H&E"
    )


def run_command(args: argparse.Namespace) -> int:
    study: Path = args.study
    if args.clinical and not args.clinical.is_file():
        raise InputError(f"There is no file {args.clinical}.")
    sheet_path = _find_sheet(study)
    if not (args.slides or sheet_path):
        raise InputError(f"{study} has no slide sheet yet, so `--slides DIR` is required.")
    rows = read_slide_sheet(sheet_path) if sheet_path else []
    row_targets = [PairingTarget(study / row.path, row.slide_id) for row in rows]
    listed_paths = {target.path.resolve() for target in row_targets}
    new_slides = (
        _find_new_slides(args.slides, study, listed_paths, all_stains=args.all_stains) if args.slides else []
    )
    annotations = {}
    if args.annotations:
        annotations = _find_annotations(
            args.annotations, study, rows, [*row_targets, *map(PairingTarget, new_slides)]
        )

    if sheet_path:
        if args.annotations:
            _fill_annotations(study, sheet_path, rows, [annotations.get(target) for target in row_targets])
        if args.slides:
            print(f"Slides that {sheet_path} lacks: {len(new_slides)}.")
    if new_slides:
        path = _choose_unused_path(study, "new_slides") if sheet_path else study / SHEET_PATH
        _write_unless_present(path, _format_sheet(study, new_slides, annotations, rows))
        annotated_count = sum(PairingTarget(slide) in annotations for slide in new_slides)
        print(f"Its rows: {len(new_slides)}. With an annotation: {annotated_count}.")
        if sheet_path:
            print(f"Copy its rows to the end of {sheet_path}.")
    if args.clinical and (study / CONFIG_PATH).exists():
        setting = _format_setting("clinical", args.clinical, study)
        print(f"To use the clinical table, put this in {CONFIG_PATH}: {setting}")
    _write_unless_present(study / CONFIG_PATH, _format_config(study, args.clinical))
    write_workflow(study)

    are_patients_known = all(row.patient_known for row in rows) and all(
        read_barcode(slide.name).patient_id for slide in new_slides
    )
    if not are_patients_known:
        print("Fill in patient_id in the slide sheet: splits and statistics go by patient.")
    print(f"Next: cd {shlex.quote(str(study))} && morphoslide check && snakemake --cores 2")
    return 0


def write_workflow(study: Path, profile_pattern: str = "*") -> None:
    """Write the Snakefile and the profiles that match `profile_pattern` to the directory `study`."""
    _write_unless_present(study / "Snakefile", SNAKEFILE)
    for profile in sorted(WORKFLOW.glob(f"profiles/{profile_pattern}/*.yaml")):
        _write_unless_present(study / profile.relative_to(WORKFLOW), profile.read_text("utf-8"))


def _parse_absolute_path(text: str) -> Path:
    """Make `text` absolute, but keep links: cluster nodes may know a file only by its link's name."""
    return Path(os.path.normpath(Path(text).expanduser().absolute()))


def _find_sheet(study: Path) -> Path | None:
    """Return the study's slide sheet, if it exists: the one that its config names, or the default."""
    config = None
    if (study / CONFIG_PATH).is_file():
        try:
            config = yaml.safe_load((study / CONFIG_PATH).read_bytes())
        except yaml.YAMLError as error:
            raise InputError(
                f"{study / CONFIG_PATH} is not valid YAML: {' '.join(str(error).split())}"
            ) from None
    names = [config.get("slides") if isinstance(config, dict) else None, SHEET_PATH]
    return next((study / str(name) for name in names if name and (study / str(name)).is_file()), None)


def _find_new_slides(
    directory: Path, study: Path, listed_paths: Collection[Path], *, all_stains: bool
) -> list[Path]:
    """Find the slides under `directory` that are not in `listed_paths`, and print those that are left out."""
    slides, previews = find_slides(directory, excluded_directory=study / "results")
    if not slides:
        raise InputError(f"There are no slides under {directory}. Slides end in {' '.join(SLIDE_SUFFIXES)}.")
    print(f"Slides found: {len(slides)}.")
    if previews:
        print(f"Images left out as previews of slides: {len(previews)}, such as {previews[0]}.")
    stains = {} if all_stains else find_other_stains(slides)
    unlisted = [slide for slide in slides if slide.resolve() not in listed_paths]
    new_slides = [slide for slide in unlisted if slide not in stains]
    if omitted := [slide for slide in unlisted if slide in stains]:
        print(f"Left out, since their names say that they are not H&E: {len(omitted)}.")
        print("\n".join(f"- {slide} ({stains[slide]})" for slide in omitted))
        print("To add one, give it a row in the slide sheet. To add all, run this again with --all-stains.")
    if not (new_slides or listed_paths):
        raise InputError(
            f"Every slide under {directory} is named as a stain other than H&E. See --all-stains."
        )
    return new_slides


def _find_annotations(
    directory: Path, study: Path, rows: list[SlideRow], targets: list[PairingTarget]
) -> dict[PairingTarget, Path]:
    """Pair the files under `directory` that `rows` do not use yet, and print those that stay unpaired."""
    from morphoslide.annotations.reader import ANNOTATION_SUFFIXES

    used_paths = {
        (study / path).resolve()
        for row in rows
        for path in (row.annotation, row.mask, row.nuclei, row.export_region)
        if path
    }
    candidates = find_files(directory, ANNOTATION_SUFFIXES, excluded_directory=study / "results")
    pairs, problems = pair_annotations(
        targets, [path for path in candidates if path.resolve() not in used_paths]
    )
    for row, target in zip(rows, targets, strict=False):
        if row.annotation and target in pairs:
            problems.append(describe_unpaired(pairs.pop(target), "its slide's row has another annotation"))
    slide_parts = {part for target in targets for part in list_slide_files(target.path)}
    study_files = [study / name for name in ("config", "profiles", "logs", "Snakefile")]
    problems += [
        describe_unpaired(path, f"its suffix is none of {' '.join(ANNOTATION_SUFFIXES)}")
        for path in walk_files(directory, excluded_directory=study / "results")
        if path.suffix.lower() not in (*ANNOTATION_SUFFIXES, *SLIDE_SUFFIXES)
        and path not in slide_parts
        and not any(map(path.is_relative_to, study_files))
        and is_writable_to_sheet(path)
    ]
    if problems:
        print("\n".join(group_problems(problems)))
        print("To use an unpaired annotation, put its path in the slide sheet's annotation column.")
    return pairs


def _fill_annotations(
    study: Path, sheet_path: Path, rows: list[SlideRow], annotations: list[Path | None]
) -> None:
    """Write `annotations`, one for each of `rows`, to the sheet; or beside it, if it cannot be edited."""
    sheet = read_sheet(sheet_path, expected=COLUMNS)
    cells = {index: _format_path(path, study) for index, path in enumerate(annotations) if path}
    try:
        if cells:
            values = {sheet.rows[index].line: text for index, text in cells.items()}
            fill_column(sheet, "annotation", values, expected=COLUMNS)
    except SheetNotEditable as error:
        print(f"Kept {sheet_path} unchanged: {error}.")
        records = [[_format_path(study / rows[index].path, study), text] for index, text in cells.items()]
        _write_unless_present(
            _choose_unused_path(study, "new_annotations"), _format_tsv([["path", "annotation"], *records])
        )
        print(f"Copy its annotations ({len(cells)}) to the sheet's annotation column.")
    else:
        existing_count = sum(bool(row.annotation) for row in rows)
        print(
            f"Annotation cells filled in {sheet_path}: {len(cells)}. "
            f"Already filled, and kept: {existing_count}."
        )


def _choose_unused_path(study: Path, stem: str) -> Path:
    paths = (study / f"config/{stem}_{number}.tsv" for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


def _format_sheet(
    study: Path, slides: list[Path], annotations: dict[PairingTarget, Path], existing_rows: list[SlideRow]
) -> str:
    names = FileNameAllocator()
    for row in existing_rows:
        names.allocate_for_id(row.slide_id)
    records = [_NEW_SHEET_COLUMNS]
    for slide in slides:
        path = _format_path(slide, study)
        barcode = read_barcode(slide.name)
        annotation = (
            _format_path(annotations[PairingTarget(slide)], study)
            if PairingTarget(slide) in annotations
            else ""
        )
        barcode_values = barcode.site, barcode.sample_type, barcode.preparation
        records.append(
            [
                names.allocate_for_file(Path(path)),
                path,
                barcode.patient_id,
                annotation,
                "",
                "",
                *barcode_values,
            ]
        )
    return _format_tsv(records)


def _format_tsv(records: Iterable[Sequence[str]]) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(records)
    return text.getvalue()


def _format_path(path: Path, study: Path) -> str:
    """Format `path`: relative inside `study`, which can then move, and never as a spreadsheet formula."""
    if not path.is_relative_to(study):
        return str(path)
    relative = str(path.relative_to(study))
    return relative if relative[0].isalnum() else f"./{relative}"


def _format_setting(key: str, path: Path, study: Path) -> str:
    return f"{key}: {json.dumps(_format_path(path, study), ensure_ascii=False)}"


def _format_config(study: Path, clinical: Path | None) -> str:
    """Return the bundled config, whose keys are all commented out, with this study's files filled in."""
    text = (WORKFLOW / CONFIG_PATH).read_text("utf-8")
    for key, path in (("slides", study / SHEET_PATH), ("clinical", clinical)):
        if path:
            before, after = re.split(rf"(?m)^# {key}:.*", text)
            text = before + _format_setting(key, path, study) + after
    return text


def _write_unless_present(path: Path, text: str) -> None:
    if path.exists() or path.is_symlink():
        print(f"Kept {path}")
        return
    try:
        with write_atomically(path) as temporary:
            temporary.write_text(text, "utf-8")
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror}. Choose another study directory."
        ) from None
    print(f"Wrote {path}")
