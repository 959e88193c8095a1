"""Read tables of images with instance labels: `image`, `labels`, `mpp`, and optionally `group`, `split`."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from morphoslide.core.errors import InputError
from morphoslide.core.grid import View
from morphoslide.core.sheets import Row, read_sheet
from morphoslide.nuclei.imported.label_image import open_label_image
from morphoslide.slides.reader import open_slide


class AnnotatedImage(NamedTuple):
    rgb: np.ndarray
    labels: np.ndarray  # int32 ids from 1, in the order of the file's; 0 is background
    mpp: float
    group: str  # the image's name, if the table gives none
    name: str


class _Entry(NamedTuple):
    image: Path
    labels: Path
    mpp: float
    group: str
    split: str


def read_annotated_images(table_path: Path, split: str | None = None) -> Iterator[AnnotatedImage]:
    """Lazily read the images of `split`, or all. Paths are relative to the directory of `table_path`."""
    sheet = read_sheet(table_path, expected=_Entry._fields)
    sheet.require_columns("image", "labels", "mpp")
    entries = sheet.parse_rows(lambda row: _parse_entry(row, table_path.parent))
    selected = [entry for entry in entries if split is None or entry.split.casefold() == split.casefold()]
    if not selected:
        splits = ", ".join(sorted({entry.split for entry in entries} - {""})) or "none"
        raise InputError(f"{table_path} has no row whose split is '{split}'. Its splits are: {splits}.")
    return map(_load_image, selected)


def _parse_entry(row: Row, directory: Path) -> _Entry:
    image = row.parse_path("image")
    labels = row.parse_path("labels")
    mpp = row.parse_positive_number("mpp")
    if image is None or labels is None or mpp is None:
        raise InputError("image, labels and mpp (microns per pixel) all need a value.")
    return _Entry(
        directory / image,
        directory / labels,
        mpp,
        row.parse_name("group") or image.stem,
        row.get("split", ""),
    )


def _load_image(entry: _Entry) -> AnnotatedImage:
    slide = open_slide(entry.image, entry.mpp)
    label_image = open_label_image(entry.labels)
    view = View(slide.area, 1.0)
    if label_image.box != view.box:
        raise InputError(
            f"{entry.labels} is {label_image.box.width} x {label_image.box.height} pixels, but "
            f"{entry.image} is {view.width} x {view.height}. They must be the same size."
        )
    ids = label_image.read_box(label_image.box)
    labels = np.searchsorted(np.union1d(0, ids), ids).astype(np.int32)
    return AnnotatedImage(
        slide.read_region(view, view.box).rgb, labels, entry.mpp, entry.group, entry.image.stem
    )
