"""Derive result file names from slide ids, and parse TCGA barcodes."""

import hashlib
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

MAX_LENGTH = 120  # leaves room for suffixes and temporary names within a file system's 255 bytes
_SAFE_NAME = re.compile(rf"[A-Za-z0-9][A-Za-z0-9._-]{{0,{MAX_LENGTH - 1}}}")
_BARCODE = re.compile(
    r"(?<![A-Z0-9])(?P<patient>TCGA-(?P<site>[A-Z0-9]{2})-[A-Z0-9]{4})"
    r"(?:-(?P<sample>\d\d)[A-Z]?(?:-\d\d[A-Z]?-(?P<slide>DX|TS|BS|MS)[A-Z0-9]*)?)?(?![A-Z0-9])"
)
_SAMPLE_TYPES = {"0": "tumour", "1": "normal", "2": "control"}  # by the sample code's first digit
_PREPARATIONS = {"DX": "fixed", "TS": "frozen", "BS": "frozen", "MS": "frozen"}


def get_base_name(path: Path) -> str:
    """Return the name of `path` without its format suffix: a.1.svs gives a.1, and a.ome.tif gives a."""
    return re.sub(r"(\.ome)?\.([a-z][a-z0-9]{1,7}|annotations)$", "", path.name, flags=re.IGNORECASE)


class FileNameAllocator:
    """An allocator of safe file names that are unique even on a case-insensitive file system.

    A name depends only on earlier allocations, so rows appended to a slide sheet rename nothing.
    """

    def __init__(self) -> None:
        self._allocated_names: set[str] = set()

    def allocate_for_id(self, slide_id: str) -> str:
        """Return `slide_id` if it is safe and unused, and otherwise its ASCII form with a digest appended."""
        return self._reserve_name(slide_id, slide_id)

    def allocate_for_file(self, path: Path) -> str:
        """Return the base name of `path` in ASCII.

        A digest of `path` is appended if the name is already allocated, or if the conversion dropped letters.
        """
        name = get_base_name(path)
        ascii_name = _sanitise_name(name)
        keeps_letters = sum(map(str.isalnum, ascii_name)) >= sum(map(str.isalnum, name))
        return self._reserve_name(ascii_name if keeps_letters else name, str(path))

    def _reserve_name(self, name: str, identity: str) -> str:
        while not _SAFE_NAME.fullmatch(name) or name.lower() in self._allocated_names:
            identity = hashlib.sha256(identity.encode(errors="surrogateescape")).hexdigest()
            name = f"{_sanitise_name(name)[: MAX_LENGTH - 9] or 'slide'}-{identity[:8]}"
        self._allocated_names.add(name.lower())
        return name


def _sanitise_name(text: str) -> str:
    if _SAFE_NAME.fullmatch(text):
        return text
    ascii_text = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9.-]+", "_", ascii_text).strip("._-")


@dataclass(frozen=True)
class Barcode:
    """The fields of a TCGA barcode. An absent field is an empty string."""

    patient_id: str = ""
    site: str = ""
    sample_type: str = ""
    preparation: str = ""


def read_barcode(*texts: str) -> Barcode:
    """Parse the longest barcode in any of `texts`. Return an empty Barcode if there is none."""
    matches = [match for text in texts if (match := _BARCODE.search(text.upper()))]
    if not matches:
        return Barcode()
    parts = max(matches, key=lambda match: len(match[0])).groupdict("")
    sample_type = _SAMPLE_TYPES.get(parts["sample"][:1], "")
    return Barcode(parts["patient"], parts["site"], sample_type, _PREPARATIONS.get(parts["slide"], ""))


def remove_barcodes(text: str) -> str:
    """Replace each TCGA barcode in `text` by 0, which is still an id but holds no letters."""
    return re.sub(_BARCODE.pattern, "0", text, flags=re.IGNORECASE)
