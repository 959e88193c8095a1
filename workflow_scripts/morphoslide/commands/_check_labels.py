"""Count what each class and cell type has to train on, and check that it is enough."""

from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from tqdm import tqdm

from morphoslide.annotations.labels import MIN_CLASS_FRACTION
from morphoslide.annotations.points import read_point_annotations
from morphoslide.cells.names import resolve_type_names
from morphoslide.commands._check_slides import (
    CheckedSlide,
    count_nuclei,
    count_required_nuclei,
    tabulate_cache_squares,
)
from morphoslide.commands._findings import Findings
from morphoslide.core.classes import require_known_classes
from morphoslide.core.errors import InputError
from morphoslide.core.grid import View
from morphoslide.core.problems import Problem, group_problems
from morphoslide.nuclei.segmenters import IMPORTED
from morphoslide.papers.encoders import require_descriptors
from morphoslide.papers.patch_extraction import describe_example
from morphoslide.slides.examples import build_even_grid, detect_example_tissue, open_example
from morphoslide.study.slide_sheet import ExampleRow
from morphoslide.tissue.dataset import AnnotatedSlide, ExampleImages, TrainingDataset
from morphoslide.tissue.grids import require_field_size
from morphoslide.workflow.study_config import StudyConfig


def check_labels(study: StudyConfig, slides: list[CheckedSlide], findings: Findings) -> float:
    """Add the labels' counts and problems to `findings`. Return the example images' area in mm^2."""
    if not study.classifies and not study.has_labels:
        findings.notes.append(
            "With no annotated regions, examples or model, the run finds nuclei and patterns, "
            "but no composition."
        )
    if study.settings.model and study.region_slides:
        findings.notes.append("`model` is set, so nothing is trained, and the annotations only score it.")
    if point_counts := _count_points(study):
        counts_text = ", ".join(f"{name} {count}" for name, count in point_counts.items())
        findings.summary.append(f"Cell type points: {counts_text}.")
    examples, nucleus_count = _check_examples(study, sum(slide.nucleus_count for slide in slides), findings)
    annotated_slides = [slide.annotated for slide in slides if slide.annotated]
    if annotated_slides or examples:
        image_count = len(examples.images) if examples else 0
        is_complete = len(annotated_slides) == len(study.region_slides) and image_count == len(study.examples)
        # Labels that another error has removed would cause spurious errors here, so those are discarded.
        label_findings = findings if is_complete else Findings(findings.summary, findings.notes)
        with label_findings.collect_errors():
            _check_training(study, annotated_slides, examples, label_findings)
        with label_findings.collect_errors():
            require_descriptors(nucleus_count, count_required_nuclei(study))
    return float(examples.squares["tissue_mm2"].sum()) if examples else 0.0


def _count_points(study: StudyConfig) -> Counter[str]:
    spellings = [
        spelling
        for row in study.point_slides.values()
        if row.annotation
        for spelling in read_point_annotations(row.annotation).names
    ]
    names = resolve_type_names(spellings, study.settings.cell_types)
    return Counter(filter(None, map(names.get, spellings)))


def _check_examples(
    study: StudyConfig, nucleus_count: int, findings: Findings
) -> tuple[ExampleImages | None, int]:
    """Return the usable example images, and `nucleus_count` plus the nuclei that were counted in them."""
    images: list[tuple[Path, str, str, str]] = []
    tables = []
    problems = []
    for row in tqdm(study.examples, desc="Checking", unit="image", disable=None, leave=False):
        try:
            squares, counted = _check_example(study, row, count_required_nuclei(study) - nucleus_count)
        except InputError as error:
            problems.append(Problem(str(error).replace(str(row.path), ""), row.path.name, str(error)))
            continue
        nucleus_count += counted
        tables.append(squares.assign(image=len(images)))
        images.append((row.path, row.label, row.patient_id, row.site))
    findings.errors += group_problems(problems)
    if study.examples:
        findings.summary.append(f"Example images: {len(study.examples)}.")
    if not images:
        return None, nucleus_count
    return ExampleImages.from_rows(images, pd.concat(tables, ignore_index=True), Path()), nucleus_count


def _check_example(
    study: StudyConfig, row: ExampleRow, missing_nucleus_count: int
) -> tuple[pd.DataFrame, int]:
    """Return the image's table of squares, and its nuclei, counted only up to `missing_nucleus_count`."""
    if not study.segmenter:
        return describe_example(row.path, row.mpp)[0], 0
    slide = open_example(row.path, row.mpp)
    tissue_map = detect_example_tissue(row.path, slide)
    blocks = build_even_grid(View.from_area(slide.area, study.settings.mpp), study.settings.block_px)
    nucleus_count = 0
    if study.segmenter != IMPORTED and missing_nucleus_count > 0:
        nucleus_count = count_nuclei(study, slide, tissue_map, blocks, missing_nucleus_count)
    return tabulate_cache_squares(study, tissue_map, blocks), nucleus_count


def _check_training(
    study: StudyConfig, slides: list[AnnotatedSlide], examples: ExampleImages | None, findings: Findings
) -> None:
    settings = study.settings
    grid = study.method.grid
    segmentation = study.get_segmentation(study.segmenter)
    spellings = [row.label for row in study.all_examples]
    spellings += [spelling for slide in slides for spelling in slide.labels.spellings]
    spellings += study.model_metadata.classes if study.model_metadata else []
    with findings.collect_errors():
        require_known_classes(settings.classes, spellings)
    dataset = TrainingDataset.from_annotations(
        slides, examples, settings.classes, grid, segmentation, settings.block_px
    )
    if settings.model:
        return
    settings.roles.resolve_names(sorted(set(dataset.table["label"])))
    counts = _tabulate_class_counts(dataset)
    findings.summary += ["", counts.to_string()]
    if grid.policy.is_area_weighted and slides:
        findings.summary.append(
            "`patches` is the annotated area in whole patches. training.tsv also counts partly covered ones."
        )
    findings.summary += dataset.describe_usage()
    findings.notes += [
        f"All of {name} comes from one patient, so no held-out patient can test it. Label it on others."
        for name in counts.index[counts["patients"] == 1]
    ]
    try:
        rows = dataset.sample_training_rows(settings.seed)
    except InputError as error:
        raise InputError(str(error).splitlines()[0]) from None  # the other lines are in the summary
    if study.slides and study.trains:
        require_field_size(dataset.compute_field_px(rows), dataset.side_px)


def _tabulate_class_counts(dataset: TrainingDataset) -> pd.DataFrame:
    """Count the annotated squares, images and patients of each class."""
    grid = dataset.grid
    rows = dataset.table[(dataset.table["share"] >= MIN_CLASS_FRACTION) | grid.policy.is_area_weighted]
    is_example = rows["image"] != ""
    counts = {
        grid.plural: np.ceil(rows[~is_example].groupby("label")["weight"].sum().round(2)),
        "images": rows[is_example].groupby("label")["image"].nunique(),
        "patients": rows.groupby("label")["group"].nunique(),
    }
    classes = sorted({*rows["label"], *dataset.usage.index.unique("label")})
    return (
        pd.DataFrame(counts).reindex(classes).fillna(0).astype(int).rename_axis(index=None, columns="class")
    )
