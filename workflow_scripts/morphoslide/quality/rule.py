"""The one rule that decides which of a slide's indices are withheld."""

from dataclasses import dataclass
from enum import Flag, auto

from morphoslide.core.errors import build_annotated_slide_error
from morphoslide.nuclei.protocol import StainLimit
from morphoslide.slides.tissue_map import Material, TissueMap

MAX_UNFAMILIAR_FRACTION = 0.5
MAX_BLURRED_FRACTION = 0.5
# The largest fraction of a slide's stain that may lie in blurred tissue. Blur is hardly detectable in fat or
# mucus, so on a blurred scan only those pale tissues remain, and they do not represent the slide.
MAX_BLURRED_STAIN_FRACTION = 0.6
# In coarser scans, small nuclei are missed: docs/trust.md has the measurements.
MAX_NUCLEAR_MPP = 0.65


class IndexBasis(Flag):
    """The measurements that an index depends on."""

    NOTHING = 0
    SCALE = auto()
    CLASSES = auto()
    NUCLEI = auto()


@dataclass(frozen=True)
class QualityResult:
    reason: str = ""
    withheld: IndexBasis = IndexBasis.NOTHING  # an index that depends on any of these is withheld

    @property
    def is_rejected(self) -> bool:
        """Whether the slide may neither train a model nor count towards its patient."""
        return IndexBasis.CLASSES in self.withheld


def check_slide_quality(
    tissue_map: TissueMap,
    *,
    fraction_unfamiliar: float = 0,
    has_nuclei: bool = False,
    stain_limit: StainLimit = StainLimit.NONE,
) -> QualityResult:
    """Return which indices of the slide with `tissue_map` are withheld, and why.

    `fraction_unfamiliar` is the fraction of its classified tissue that is unfamiliar. The scan's resolution
    and `stain_limit` matter only with `has_nuclei`.
    """
    if not tissue_map.stain.is_he:
        return QualityResult("Its colours are not those of H&E.", IndexBasis.CLASSES | IndexBasis.NUCLEI)
    if tissue_map.pixel_size_problem:
        return QualityResult(
            tissue_map.pixel_size_problem, IndexBasis.SCALE | IndexBasis.CLASSES | IndexBasis.NUCLEI
        )
    blurred_mm2 = tissue_map.compute_area_mm2(Material.BLUR)
    total_mm2 = blurred_mm2 + tissue_map.compute_area_mm2(Material.TISSUE)
    if blurred_mm2 > MAX_BLURRED_FRACTION * total_mm2:
        return QualityResult(
            f"{blurred_mm2 / total_mm2:.0%} of its tissue is out of focus.",
            IndexBasis.CLASSES | IndexBasis.NUCLEI,
        )
    if blurred_mm2 and (fraction := tissue_map.blurred_stain_fraction) > MAX_BLURRED_STAIN_FRACTION:
        reason = f"Tissue with {fraction:.0%} of its stain is out of focus, and the rest is mostly pale."
        return QualityResult(reason, IndexBasis.CLASSES | IndexBasis.NUCLEI)
    reasons = []
    withheld = IndexBasis.NOTHING
    if fraction_unfamiliar > MAX_UNFAMILIAR_FRACTION:
        reasons.append(f"{fraction_unfamiliar:.0%} of its tissue is unfamiliar: unlike anything in training.")
        withheld |= IndexBasis.CLASSES
    if has_nuclei and tissue_map.area.mpp > MAX_NUCLEAR_MPP:
        reasons.append(f"At {tissue_map.area.mpp:.2f} um a pixel, its scan is too coarse to count nuclei.")
        withheld |= IndexBasis.NUCLEI
    if has_nuclei and stain_limit is not StainLimit.NONE:
        reasons.append(
            f"Its stain is too {stain_limit.name.lower()} to normalise, so nuclei would be missed."
        )
        withheld |= IndexBasis.NUCLEI
    return QualityResult(" ".join(reasons), withheld)


def require_trainable_slide(slide_id: str, tissue_map: TissueMap, *, trusted: bool) -> None:
    """Raise InputError if `tissue_map` alone shows that the slide may not train a model."""
    if not trusted:
        require_no_withheld_indices(slide_id, check_slide_quality(tissue_map))


def require_no_withheld_indices(slide_id: str, quality: QualityResult) -> None:
    """Raise InputError, for an annotated slide, if `quality` withholds any index."""
    if quality.withheld:
        raise build_annotated_slide_error(
            slide_id, f"{quality.reason} If it is sound, write yes in a `trusted` column."
        )
