"""Find tissue that a slide sheet lists under two patients, which would leak between training and test."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from morphoslide.annotations.identity import SlideIdentity, read_mask_region
from morphoslide.slides.files import compute_pixel_key, compute_slide_keys, find_largest_file
from morphoslide.study.slide_sheet import SlideRow

_MAX_EXAMPLE_COUNT = 5


def find_duplicate_slides(
    rows: Iterable[SlideRow], read_slide_keys: Callable[[Path], list[str]] = compute_slide_keys
) -> list[str]:
    """Return one problem that names the duplicates among `rows`, or none.

    A cached `read_slide_keys` avoids reading every slide at the start of each run.
    """
    rows_by_key = defaultdict(list)
    for row in rows:
        # The last key is that of the pixels if the slide has one, and otherwise that of its largest file.
        if os.access(row.path, os.R_OK) and (keys := read_slide_keys(row.path)):
            rows_by_key[keys[-1]].append(row)
    pairs = [
        pair
        for key, group in rows_by_key.items()
        if len({row.patient_id for row in group}) > 1
        for pair in _find_duplicate_pairs(key, group)
    ]
    if not pairs:
        return []
    examples = "; ".join(f"{row.slide_id} and {copy.slide_id}" for row, copy in pairs[:_MAX_EXAMPLE_COUNT])
    return [
        f"The slide sheet lists the same tissue under different patients, {len(pairs)} time(s): {examples}. "
        "The images are identical, and no `mask` separates them. Delete or `exclude` each copy, or give the "
        "rows one `patient_id` or disjoint masks."
    ]


def _find_duplicate_pairs(key: str, rows: list[SlideRow]) -> Iterator[tuple[SlideRow, SlideRow]]:
    """Yield each of `rows`, which all have `key`, with the first earlier row that it duplicates."""
    earlier: list[tuple[SlideRow, SlideIdentity]] = []
    for row in rows:
        identity = SlideIdentity([key], read_mask_region(row.mask))
        for other_row, other_identity in earlier:
            if (
                row.patient_id != other_row.patient_id
                and identity.has_same_tissue(other_identity)
                and (key == compute_pixel_key(row.path) or _has_same_bytes(row.path, other_row.path))
            ):
                yield other_row, row
                break
        earlier.append((row, identity))


def _has_same_bytes(first: Path, second: Path) -> bool:
    """Compare whole files, since uncompressed images of mostly glass can agree in every sampled byte."""
    first_file = find_largest_file(first) or first
    second_file = find_largest_file(second) or second
    return first_file.samefile(second_file) or filecmp.cmp(first_file, second_file, shallow=False)
