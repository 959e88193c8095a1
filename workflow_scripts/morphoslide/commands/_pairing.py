"""Pair annotation files with slides by name."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import NamedTuple

from morphoslide.core.problems import Problem
from morphoslide.slides.ids import get_base_name, read_barcode


class PairingTarget(NamedTuple):
    """A row of the slide sheet. Several, such as the cores of a tissue microarray, may share a path."""

    path: Path
    slide_id: str = ""


def pair_annotations(
    targets: Iterable[PairingTarget], annotations: Sequence[Path]
) -> tuple[dict[PairingTarget, Path], list[Problem]]:
    """Return the annotation of each target that has exactly one, and a problem for each other annotation."""
    targets_by_name: defaultdict[str, set[PairingTarget]] = defaultdict(set)
    targets_by_id: defaultdict[str, set[PairingTarget]] = defaultdict(set)
    for target in targets:
        targets_by_id[_normalise_name(target.slide_id)].add(target)
        for name in _list_names(target.path):
            targets_by_name[_normalise_name(name)].add(target)
    annotations_by_target: defaultdict[PairingTarget, list[Path]] = defaultdict(list)
    problems = []
    for annotation in annotations:
        name = _normalise_name(get_base_name(annotation))
        matches = targets_by_name[name] or targets_by_id[name]
        if len(closest := _select_by_directory(matches, annotation)) == 1:
            annotations_by_target[closest[0]].append(annotation)
        else:
            reason = "several slides have its name" if matches else "no slide has its name"
            problems.append(describe_unpaired(annotation, reason))
    pairs = {}
    for target, paths in annotations_by_target.items():
        if len(paths) == 1:
            pairs[target] = paths[0]
        else:
            problems += [
                describe_unpaired(path, "another annotation has the same slide's name") for path in paths
            ]
    return pairs, problems


def describe_unpaired(annotation: Path, reason: str) -> Problem:
    return Problem(reason, annotation.name, f"Not paired: {annotation}: {reason}.")


def _list_names(slide: Path) -> list[str]:
    """List the name with and without its suffix, and a TCGA barcode without the UUID that the GDC adds."""
    barcode = slide.name.partition(".")[0]
    return [slide.name, get_base_name(slide), *([barcode] if read_barcode(barcode).preparation else [])]


def _normalise_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _select_by_directory(targets: Collection[PairingTarget], annotation: Path) -> list[PairingTarget]:
    """Select the `targets` whose innermost directories have the most names in common with `annotation`'s."""
    directories = annotation.parent.parts[::-1]
    depths = {
        target: sum(takewhile(bool, map(eq, target.path.parent.parts[::-1], directories, strict=False)))
        for target in targets
    }
    max_depth = max(depths.values(), default=0)
    return [target for target in targets if depths[target] == max_depth]
