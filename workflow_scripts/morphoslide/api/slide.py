"""Analyse one slide or image."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from morphoslide import analysis
from morphoslide.api import ANALYSIS_MPP, PathLike, convert_optional_path
from morphoslide.api.images import convert_colour_image
from morphoslide.core.classes import MARGIN_UM, IndexSettings
from morphoslide.core.errors import InputError
from morphoslide.extraction.caches import open_cache
from morphoslide.extraction.focus import apply_blur_mask
from morphoslide.model.bundle import Model
from morphoslide.model.methods import METHODS
from morphoslide.nuclei.segmenters import IMPORTED, SegmentationSettings, load_weights
from morphoslide.slides.reader import open_array, open_slide
from morphoslide.slides.tissue_map import TissueMap
from morphoslide.study.settings import read_settings
from morphoslide.tissue.class_map import ClassMap

if TYPE_CHECKING:
    from anndata import AnnData
    from matplotlib.figure import Figure

_ARRAY_SLIDE_ID = "image"


@dataclass(frozen=True, eq=False)
class Result:
    """The result of `analyse`. Coordinates are OpenSlide's level-0 pixels, or an array's pixels.

    >>> result = morphoslide.analyse("slide.svs")
    >>> result.slide_id, result.quality["mpp"], result.map
    ('slide', 0.5, None)
    """

    indices: dict[str, float]  # by the names in slides.tsv; NaN where undefined or withheld
    reason: str  # why any were withheld, or ""
    quality: dict[str, Any]  # mpp, is_he and the artefacts' areas, as in slides.tsv
    # x, y, the 15 features, cell_type, p_TYPE and, with classes, tissue_class. None under a `patch-*` model.
    nuclei: pd.DataFrame | None = field(repr=False)
    map: ClassMap | None = field(repr=False)  # None without a model
    tissue: TissueMap = field(repr=False)
    slide_id: str = _ARRAY_SLIDE_ID  # the file's name without its suffix

    def plot(self) -> Figure:
        """Plot the tissue beside its class map, with a legend and a scale bar, in a matplotlib figure.

        >>> morphoslide.analyse("slide.svs").plot().savefig("slide.png")
        """
        from morphoslide.report.plots import plot_slide

        return plot_slide(self.tissue, self.map, self.indices, self.reason)

    def to_anndata(self) -> AnnData:
        """Convert the nuclei for scanpy and squidpy, with obsm["spatial"] in microns.

        This requires the `anndata` extra.

        >>> morphoslide.analyse("slide.svs").to_anndata().obsm["spatial"].shape[1]
        2
        """
        from morphoslide.export.anndata import build_nuclei_anndata

        if self.nuclei is None:
            raise InputError("A `patch-*` model finds no nuclei.")
        return build_nuclei_anndata(self.nuclei, self.tissue.area.mpp, self.slide_id)


def analyse(
    slide: PathLike | np.ndarray,
    model: Model | PathLike | None = None,
    *,
    mpp: float | None = None,
    mask: PathLike | None = None,
    nuclei: PathLike | None = None,
    qupath_crops: bool | None = None,
    trusted: bool = False,
    tumour_class: str = "",
    stroma_class: str = "",
    margin_um: float = MARGIN_UM,
    cell_types: dict[str, str] | None = None,
    threads: int = 1,
) -> Result:
    """Find a slide's tissue and nuclei and, with a `model`, its classes. The numbers are the pipeline's.

    `slide` is a file, or a uint8 RGB array with its `mpp`. `mpp`, `mask`, `nuclei` (to import) and `trusted`
    are as in the slide sheet, and the other options as in the config. Pixels are streamed through a
    temporary file, so the memory that grows with a slide is that of the result: about 100 bytes a nucleus.
    Invalid input, or a slide that the pipeline would exclude, raises InputError, a ValueError.

    >>> model = morphoslide.Model.load("results/model.h5")
    >>> result = morphoslide.analyse("slide.svs", model=model)
    >>> round(sum(result.indices[f"fraction_{name}"] for name in model.classes), 6)
    1.0
    >>> len(result.nuclei) == result.indices["n_nuclei"]
    True
    """
    if not isinstance(trusted, bool | np.bool_):
        raise InputError(f"`trusted` is {trusted!r}. Give True or False.")
    if model is not None and not isinstance(model, Model):
        model = Model.load(model)
    metadata = model.metadata if model else None
    config = {
        "tumour_class": tumour_class,
        "stroma_class": stroma_class,
        "margin_um": margin_um,
        "cell_types": cell_types,
    }
    settings = read_settings(config, METHODS)
    roles = settings.roles.resolve_names(model.classes if model else [])
    index_settings = IndexSettings(roles, settings.margin_um, settings.cell_types)
    nuclei_path = convert_optional_path(nuclei)
    segmentation = _choose_segmentation(model, nuclei_path)
    block_px = metadata.block_px if metadata else settings.block_px
    if isinstance(slide, str | os.PathLike):
        reader = open_slide(Path(slide), mpp)
        slide_id = Path(slide).stem
    else:
        reader = open_array(convert_colour_image(slide, mpp), mpp or 0)
        slide_id = _ARRAY_SLIDE_ID
    tissue_map = analysis.find_tissue(
        reader,
        convert_optional_path(mask),
        imported=nuclei_path,
        network=metadata.overview_network if metadata else None,
        qupath_crops=qupath_crops,
        threads=threads,
    )
    with TemporaryDirectory(prefix="morphoslide-") as directory:
        cache = Path(directory, "slide.h5")
        analysis.extract_features(
            cache,
            reader,
            tissue_map,
            segmentation,
            block_px,
            imported=nuclei_path,
            qupath_crops=qupath_crops,
            threads=threads,
        )
        class_map = None
        if model and model.classes:
            class_map = analysis.classify_tissue(cache, model, tissue_map, block_px, threads=threads)
        predicted_types = analysis.classify_nuclei(cache, metadata, index_settings)
        summary = analysis.summarise_slide(
            cache, tissue_map, class_map, predicted_types, index_settings, trusted=trusted
        )
        table = analysis.build_nuclei_table(cache, class_map, predicted_types) if predicted_types else None
        with open_cache(cache) as opened_cache:
            tissue_map = apply_blur_mask(tissue_map, opened_cache.file)
    return Result(
        indices=summary.indices,
        reason=summary.quality_result.reason,
        quality=summary.quality,
        nuclei=table,
        map=class_map,
        tissue=tissue_map,
        slide_id=slide_id,
    )


def _choose_segmentation(model: Model | None, nuclei_path: Path | None) -> SegmentationSettings:
    if not model:
        segmenter = IMPORTED if nuclei_path else "unet"
        return SegmentationSettings(segmenter, load_weights(segmenter), ANALYSIS_MPP)
    segmentation = model.metadata.attach_segmenter_weights(None).segmentation
    if bool(nuclei_path) != (segmentation.segmenter == IMPORTED):
        value = f"'{nuclei_path}'" if nuclei_path else None
        raise InputError(
            f"`nuclei` is {value}, but the model's segmenter is {segmentation.segmenter!r}. "
            "Give `nuclei` if and only if the model was trained on imported nuclei."
        )
    return segmentation
