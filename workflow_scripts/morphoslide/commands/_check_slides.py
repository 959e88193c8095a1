"""Run the pipeline's checks on a study's slides, without the full pixel pass."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from tqdm import tqdm

from morphoslide.analysis import find_tissue, import_nuclei
from morphoslide.annotations.labels import label_squares
from morphoslide.commands._findings import Findings, group_slide_findings
from morphoslide.core.errors import InputError, SlideError, build_annotated_slide_error
from morphoslide.core.grid import Grid, ScanArea, View
from morphoslide.extraction.block_processor import BlockProcessor
from morphoslide.nuclei.protocol import ImportedSegmenter
from morphoslide.nuclei.segmenters import IMPORTED
from morphoslide.papers.patch_extraction import tabulate_slide_patches
from morphoslide.quality.rule import check_slide_quality, require_trainable_slide
from morphoslide.slides.reader import Slide, open_slide
from morphoslide.slides.tissue_map import Material, TissueMap
from morphoslide.study.slide_sheet import SlideRow
from morphoslide.tissue.dataset import AnnotatedSlide
from morphoslide.workflow.study_config import StudyConfig, find_slide_file_problems

type SlideMessages = list[tuple[SlideRow, str]]

_worker_study: StudyConfig


@dataclass
class CheckedSlide:
    """What the check learned about a slide before its first error."""

    row: SlideRow
    area: ScanArea | None = None
    tissue_mm2: float | None = None  # None unless tissue detection ran
    annotated: AnnotatedSlide | None = None
    nucleus_count: int = 0  # counted only until the dictionary has enough
    quality_warning: str = ""
    notes: list[str] = field(default_factory=list)
    error: InputError | None = None


def check_slides(study: StudyConfig, sample_count: int, findings: Findings) -> list[CheckedSlide]:
    """Open every slide, and return those that can be analysed.

    Tissue is detected on the slides with an annotation or a mask, and on `sample_count` of the others.
    """
    checked_slides = _check_in_worker(study, _select_detection_stems(study, sample_count))
    _record_findings(study, checked_slides, findings)
    with findings.collect_errors():
        findings.errors += find_slide_file_problems(study)
    usable_slides = [slide for slide in checked_slides if not isinstance(slide.error, SlideError)]
    if study.rows:
        purpose = "test" if study.settings.model else "train"
        findings.summary.append(
            f"Slides: {len(study.rows)} in the sheet, {len(study.rows) - len(study.slides)} excluded there, "
            f"{len(usable_slides)} usable, {len(study.region_slides)} with annotated regions to {purpose} on."
        )
    if study.slides and not usable_slides:
        findings.errors.append("No slide can be analysed.")
    return usable_slides


def _select_detection_stems(study: StudyConfig, sample_count: int) -> set[str]:
    optional_stems = [
        stem for stem, row in study.slides.items() if stem not in study.region_slides and not row.mask
    ]
    sample_count = min(sample_count, len(optional_stems))
    indices = np.linspace(0, len(optional_stems) - 1, sample_count).round().astype(int)
    return set(study.slides).difference(optional_stems).union(optional_stems[index] for index in indices)


def _check_in_worker(study: StudyConfig, detection_stems: set[str]) -> list[CheckedSlide]:
    checked_slides = []
    worker = _start_worker(study)
    missing_nucleus_count = count_required_nuclei(study)
    for stem, row in tqdm(study.slides.items(), desc="Checking", unit="slide", disable=None, leave=False):
        try:
            slide = worker.submit(_check_slide, row, stem in detection_stems, missing_nucleus_count).result()
        except BrokenProcessPool:
            slide = CheckedSlide(row, error=SlideError(f"Reading {row.path} crashed, or ran out of memory."))
            worker = _start_worker(study)
        missing_nucleus_count -= slide.nucleus_count
        checked_slides.append(slide)
    worker.shutdown()
    return checked_slides


def _record_findings(study: StudyConfig, checked_slides: list[CheckedSlide], findings: Findings) -> None:
    notes: SlideMessages = []
    warnings: SlideMessages = []
    errors: SlideMessages = []
    exclusions: SlideMessages = []
    for slide in checked_slides:
        row = slide.row
        subject = f"Slide {row.slide_id}"
        message = str(slide.error)
        notes += [(row, f"{subject}: {note}") for note in slide.notes]
        if slide.quality_warning:
            warnings.append((row, f"{subject}: {slide.quality_warning}"))
        if isinstance(slide.error, SlideError) and row.stem in study.region_slides:
            errors.append((row, str(build_annotated_slide_error(row.slide_id, message))))
        elif isinstance(slide.error, SlideError):
            exclusions.append((row, f"{subject}: {message}"))
        elif slide.error and not _is_already_reported(slide, findings):
            errors.append((row, message if message.startswith(f"{subject} ") else f"{subject}: {message}"))
    findings.notes += group_slide_findings(notes)
    findings.warnings += group_slide_findings(warnings)
    findings.errors += group_slide_findings(errors)
    findings.exclusions += group_slide_findings(exclusions)


def count_required_nuclei(study: StudyConfig) -> int:
    """Return the minimum number of nuclei that the study's dictionary needs, or 0 if it learns none."""
    learns_dictionary = study.has_labels and study.method.encoder and not study.settings.model
    return study.settings.dictionary_size if learns_dictionary and study.method.describer.uses_nuclei else 0


def _is_already_reported(slide: CheckedSlide, findings: Findings) -> bool:
    """Return whether the slide's error is a missing annotation or mask that `load_study` has reported."""
    missing_paths = [
        str(path) for path in (slide.row.annotation, slide.row.mask) if path and not path.is_file()
    ]
    return any(
        path in str(slide.error) and path in error for path in missing_paths for error in findings.errors
    )


def _start_worker(study: StudyConfig) -> ProcessPoolExecutor:
    """Start a process that isolates decoder crashes. It inherits `study`, which is slow to pickle."""
    global _worker_study
    _worker_study = study
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"))


def _check_slide(row: SlideRow, detects_tissue: bool, missing_nucleus_count: int) -> CheckedSlide:
    checked = CheckedSlide(row)
    try:
        slide = open_slide(row.path, row.mpp)
        checked.area = slide.area
        # Imported nuclei can exclude a slide, or stop the run, for reasons that only the tissue shows.
        if detects_tissue or _worker_study.segmenter == IMPORTED:
            _check_tissue(checked, slide, _worker_study, missing_nucleus_count)
    except InputError as error:
        checked.error = error
    return checked


def _check_tissue(
    checked: CheckedSlide, slide: Slide, study: StudyConfig, missing_nucleus_count: int
) -> None:
    """Detect the tissue of `slide`, check its quality, nuclei and annotation, and fill in `checked`."""
    row = checked.row
    settings = study.settings
    qupath_crops = settings.qupath_crops
    network = study.model_metadata.overview_network if study.model_metadata else None
    nuclei_path = row.nuclei if study.segmenter == IMPORTED else None
    tissue_map = find_tissue(
        slide, row.mask, network=network, imported=nuclei_path, qupath_crops=qupath_crops
    )
    checked.tissue_mm2 = tissue_map.compute_area_mm2(Material.TISSUE)
    grid_kind = study.method.grid
    has_regions = row.stem in study.region_slides
    mpp, side_px = grid_kind.get_grid_spacing(settings.mpp, settings.block_px)
    blocks = Grid(View.from_area(slide.area, mpp), study.block_px, study.block_px)
    if has_regions:
        require_trainable_slide(row.slide_id, tissue_map, trusted=row.trusted)
    if not row.trusted:
        checked.quality_warning = check_slide_quality(tissue_map, has_nuclei=bool(study.segmenter)).reason
    if study.segmenter and (study.segmenter != IMPORTED or row.nuclei):
        imported = (
            import_nuclei(nuclei_path, slide, tissue_map, blocks, qupath_crops) if nuclei_path else None
        )
        target_count = missing_nucleus_count if has_regions else 0
        checked.nucleus_count = count_nuclei(study, slide, tissue_map, blocks, target_count, imported)
    if has_regions and row.annotation:
        labels = label_squares(
            row.annotation,
            tissue_map,
            mpp,
            side_px,
            settings.classes,
            area_weighted=grid_kind.policy.is_area_weighted,
            qupath_crops=qupath_crops,
        )
        checked.notes += labels.notes
        if study.segmenter:
            squares = tabulate_cache_squares(study, tissue_map, blocks)
        else:
            squares = tabulate_slide_patches(tissue_map)
        annotated = AnnotatedSlide(row.slide_id, row.path, row.patient_id, row.site, labels, squares, Path())
        checked.annotated = annotated.limit_rows(grid_kind, len(study.region_slides))


def tabulate_cache_squares(study: StudyConfig, tissue_map: TissueMap, blocks: Grid) -> pd.DataFrame:
    """Return the table of squares that the study's method would read from a nuclei cache."""
    if study.method.grid.extractor.is_dense:
        side_px = study.method.grid.get_grid_spacing(study.settings.mpp, study.settings.block_px)[1]
        squares = tissue_map.tabulate_squares(Grid(blocks.view, side_px, side_px)).assign(classifiable=True)
    else:
        squares = tissue_map.tabulate_squares(blocks)
    return squares.assign(scan_mpp=tissue_map.area.mpp, on_edge=False)


def count_nuclei(
    study: StudyConfig,
    slide: Slide,
    tissue_map: TissueMap,
    blocks: Grid,
    target_count: int,
    imported: ImportedSegmenter | None = None,
) -> int:
    """Segment `blocks`, fullest first, until `target_count` nuclei are found, and return their number.

    With a `target_count` of 0, this still checks that the segmenter's file opens.
    """
    process_block = BlockProcessor(
        slide, tissue_map, blocks, study.get_segmentation(study.segmenter), imported
    )
    nucleus_count = 0
    for square in tissue_map.tabulate_squares(blocks).sort_values("tissue_mm2", ascending=False).itertuples():
        if nucleus_count >= target_count:
            break
        if block := process_block(square):
            nucleus_count += len(block.nuclei.centroids)
    return nucleus_count
