"""Recognise slides and patients across studies, without storing anything derived from a private id."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from pathlib import Path

from morphoslide.core.errors import InputError
from morphoslide.core.grid import ScanArea
from morphoslide.slides.ids import read_barcode

# Two masks on one file select the same tissue if their overlap exceeds this fraction of the smaller one.
# Loose outlines of neighbouring TMA cores overlap by less.
MAX_DISTINCT_OVERLAP = 0.2


@dataclass(frozen=True)
class SlideIdentity:
    """The tissue of one row of a slide sheet, or of one example image."""

    keys: list[str]  # from `compute_slide_keys`; empty if the file cannot be read
    region: str = ""  # the mask as WKT, or "" for the whole file
    barcode_key: str = ""  # from `hash_barcode`

    def has_same_tissue(self, other: SlideIdentity) -> bool:
        if set(self.keys).isdisjoint(other.keys):
            return False
        if not (self.region and other.region):
            return True
        import shapely

        first, second = shapely.from_wkt([self.region, other.region])
        return bool(first.intersection(second).area > MAX_DISTINCT_OVERLAP * min(first.area, second.area))


@dataclass(frozen=True)
class TrainingIdentities:
    """The slides and patients that a model or a risk score was fitted on."""

    slides: list[SlideIdentity] = field(default_factory=list)
    related_slides: list[SlideIdentity] = field(default_factory=list)  # other slides of the same patients
    patient_keys: list[str] = field(default_factory=list)  # from `hash_barcode`

    @classmethod
    def from_slides(
        cls, slides: Iterable[SlideIdentity], related_slides: Iterable[SlideIdentity] = ()
    ) -> TrainingIdentities:
        """Sort the slides by content, so that their order reveals nothing of the sheet or of outcomes."""
        sort_key = attrgetter("keys", "region")
        slides = sorted(slides, key=sort_key)
        related_slides = sorted(related_slides, key=sort_key)
        patient_keys = {slide.barcode_key for slide in slides + related_slides} - {""}
        return cls(slides, related_slides, sorted(patient_keys))

    def contains_slide(self, slide: SlideIdentity) -> bool:
        """Return whether the tissue of `slide` was itself used."""
        return _has_match(self._slides_by_key, slide)

    def contains_patient(self, slides: Iterable[SlideIdentity]) -> bool:
        """Return whether the patient who has `slides` contributed any tissue."""
        return any(
            self.contains_slide(slide)
            or _has_match(self._related_slides_by_key, slide)
            or slide.barcode_key in self._patient_key_set
            for slide in slides
        )

    def find_patients(self, slides: Iterable[tuple[str, SlideIdentity]]) -> set[str]:
        """Return the ids of the patients who contributed, from pairs of a patient's id and a slide."""
        return {patient_id for patient_id, slide in slides if self.contains_patient([slide])}

    @cached_property
    def _slides_by_key(self) -> dict[str, list[SlideIdentity]]:
        return _index_by_key(self.slides)

    @cached_property
    def _related_slides_by_key(self) -> dict[str, list[SlideIdentity]]:
        return _index_by_key(self.related_slides)

    @cached_property
    def _patient_key_set(self) -> set[str]:
        return set(self.patient_keys)


def _index_by_key(slides: Iterable[SlideIdentity]) -> dict[str, list[SlideIdentity]]:
    slides_by_key = defaultdict(list)
    for slide in slides:
        for key in slide.keys:
            slides_by_key[key].append(slide)
    return dict(slides_by_key)


def _has_match(slides_by_key: dict[str, list[SlideIdentity]], slide: SlideIdentity) -> bool:
    return any(slide.has_same_tissue(other) for key in slide.keys for other in slides_by_key.get(key, ()))


def hash_barcode(*texts: str) -> str:
    """Return the key of the TCGA patient named in `texts`, or "". Other ids are private, and get no key."""
    patient_id = read_barcode(*texts).patient_id
    return hashlib.sha256(f"patient {patient_id}".encode()).hexdigest()[:16] if patient_id else ""


def read_mask_region(path: Path | None) -> str:
    """Return the mask at `path` as simplified WKT in the file's coordinates, or "" if there is none."""
    if not path:
        return ""
    import shapely

    from morphoslide.annotations.reader import read_mask

    try:
        geometry = read_mask(path, ScanArea(0, 0, 1, 1, 1.0), qupath_crops=False).geometry
    except InputError:
        return ""  # the job that applies the mask reports the error
    simplified = shapely.set_precision(geometry.simplify(geometry.area**0.5 / 100), 1.0)
    return str(simplified.normalize().wkt)
