"""The quality rule applied to a processed slide, with its inputs read from the slide's cache."""

from pathlib import Path

import h5py

from morphoslide.core import hdf5
from morphoslide.core.errors import build_annotated_slide_error
from morphoslide.extraction.caches import read_stain_limit, read_unreadable_mm2
from morphoslide.extraction.focus import SOFT, apply_blur_mask, read_blur_mm2
from morphoslide.quality.rule import QualityResult, check_slide_quality, require_no_withheld_indices
from morphoslide.slides.tissue_map import ARTEFACTS, Material, TissueMap


def check_cached_slide(
    tissue_map: TissueMap, file: h5py.File, *, fraction_unfamiliar: float = 0, has_nuclei: bool = False
) -> QualityResult:
    """Run `check_slide_quality` with the focus and stain limit that the open cache `file` records."""
    return check_slide_quality(
        apply_blur_mask(tissue_map, file, SOFT),
        fraction_unfamiliar=fraction_unfamiliar,
        has_nuclei=has_nuclei,
        stain_limit=read_stain_limit(file),
    )


def measure_quality(tissue_map: TissueMap, file: h5py.File) -> dict[str, float]:
    """Return the quality columns of slides.tsv, from `tissue_map` and the open cache `file`."""
    artefacts_mm2 = {f"{kind.name.lower()}_mm2": tissue_map.compute_area_mm2(kind) for kind in ARTEFACTS}
    return {
        "mpp": tissue_map.area.mpp,
        "is_he": tissue_map.stain.is_he,
        **artefacts_mm2,
        "blur_mm2": read_blur_mm2(file),
        "unreadable_mm2": tissue_map.compute_area_mm2(Material.UNREADABLE) + read_unreadable_mm2(file),
    }


def require_training_quality(
    slide_id: str, tissue: Path, cache: Path, *, trusted: bool, needs_nuclei: bool = False
) -> None:
    """Raise InputError if the slide's annotations may not train or score a model.

    `tissue` is the path of its tissue map. With `needs_nuclei`, as for point annotations, a slide whose
    nuclear indices are withheld is rejected too.
    """
    if reason := hdf5.read_exclusion_reason(cache):
        raise build_annotated_slide_error(slide_id, reason)
    if trusted:
        return
    with hdf5.open_file(cache) as file:
        quality = check_cached_slide(TissueMap.load(tissue), file, has_nuclei=needs_nuclei)
    require_no_withheld_indices(slide_id, quality)
