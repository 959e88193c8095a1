"""Train the pipeline's model from Python."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from morphoslide import fitting
from morphoslide.api import PathLike, convert_optional_path
from morphoslide.api.cache_directory import CacheDirectory, SlideCache
from morphoslide.core.errors import InputError, raise_problems
from morphoslide.core.parallel import track_progress
from morphoslide.model.bundle import Model
from morphoslide.model.evaluation import cross_validate
from morphoslide.model.methods import METHODS
from morphoslide.nuclei.segmenters import IMPORTED
from morphoslide.papers.encoders import Encoder
from morphoslide.study.duplicates import find_duplicate_slides
from morphoslide.study.settings import read_settings
from morphoslide.study.slide_sheet import SlideRow, read_example_sheet, read_slide_sheet
from morphoslide.study.training import TrainingConfig
from morphoslide.tissue.dataset import TrainingDataset


@dataclass(frozen=True, repr=False, eq=False)
class TrainedModel(Model):
    """A `Model` from `train_model`, with its held-out scores. `save` writes the model without them.

    >>> model = morphoslide.train_model("config/slides.tsv", cache_directory="cache")
    >>> model.evaluation["recall"]["label"].tolist()
    ['necrosis', 'stroma', 'tumour']
    """

    # The tables of results/evaluation/, by name. Empty without tissue classes, or with `evaluate=False`.
    evaluation: dict[str, pd.DataFrame] = field(default_factory=dict)
    # results/cell_types.tsv. None without points, or with `evaluate=False`.
    cell_type_scores: pd.DataFrame | None = None

    @property
    def scores(self) -> pd.DataFrame | None:
        """results/evaluation/scores.tsv: a row per held-out split. None if `evaluation` is empty."""
        return self.evaluation.get("scores")


def train_model(
    sheet: pd.DataFrame | PathLike | None = None,
    *,
    examples: PathLike | None = None,
    classes: Mapping[str, str] | None = None,
    cell_types: Mapping[str, str] | None = None,
    qupath_crops: bool | None = None,
    method: str | None = None,
    segmenter: str | None = None,
    segmenter_file: PathLike | None = None,
    mpp: float | None = None,
    block_px: int | None = None,
    dictionary_size: int | None = None,
    pooling: str | None = None,
    sparsity: float | None = None,
    incoherence: str | None = None,
    seed: int | None = None,
    evaluate: bool = True,
    cache_directory: PathLike | None = None,
    threads: int = 1,
) -> TrainedModel:
    """Train the model that the pipeline would, and score it on held-out patients.

    `sheet` is a DataFrame or a file with the slide sheet's columns; its relative paths start at the current
    directory. Only its annotated slides are segmented. Their regions train the tissue classes, and their
    points the cell types. `examples` is a table file of labelled images, used with or without `sheet`.

    The options from `examples` to `seed` are the config's keys, and None selects a key's default. `mpp` is
    the analysis resolution in microns per pixel, not a slide's. `evaluate=False` skips the cross-validation.
    `cache_directory` keeps each slide's features, so that another call segments only new or changed slides.
    Invalid input, or an annotated slide that fails the quality check, raises InputError, a ValueError.

    >>> sheet = pd.read_csv("config/slides.tsv", sep="\\t", dtype=str)
    >>> model = morphoslide.train_model(sheet, cache_directory="cache")
    >>> model.classes
    ['necrosis', 'stroma', 'tumour']
    >>> model.scores.loc[0, "split"], float(model.scores.loc[0, "balanced_accuracy"]) > 0.8
    ('patient', True)
    >>> model.save("model.h5")
    """
    options = {
        "classes": classes,
        "cell_types": cell_types,
        "qupath_crops": qupath_crops,
        "method": method,
        "segmenter": segmenter,
        "segmenter_file": segmenter_file and str(Path(segmenter_file)),
        "mpp": mpp,
        "block_px": block_px,
        "dictionary_size": dictionary_size,
        "pooling": pooling,
        "sparsity": sparsity,
        "incoherence": incoherence,
        "seed": seed,
    }
    if not isinstance(threads, int) or threads < 1:
        raise InputError(f"`threads` is {threads!r}; it must be an integer of at least 1.")
    config = TrainingConfig(
        read_settings(options, METHODS),
        [] if sheet is None else _read_rows(sheet),
        read_example_sheet(Path(examples)) if examples else [],
    )
    raise_problems(list(_find_problems(config)))
    with _open_directory(convert_optional_path(cache_directory)) as directory:
        segmentation = config.get_segmentation(config.segmenter)
        cache = CacheDirectory(
            directory, segmentation, config.block_px, config.settings.qupath_crops, threads
        )
        return _train_from_cache(config, cache, evaluate=evaluate)


def _read_rows(sheet: pd.DataFrame | PathLike) -> list[SlideRow]:
    """Parse `sheet`. A DataFrame goes through a file, so that it gets exactly a file's validation."""
    if not isinstance(sheet, pd.DataFrame):
        return read_slide_sheet(Path(sheet))
    has_named_index = any(name is not None and name not in sheet.columns for name in sheet.index.names)
    with TemporaryDirectory(prefix="morphoslide-") as directory:
        path = Path(directory, "sheet.csv")
        # Without the conversion, the id 7 in a column with missing values would become 7.0.
        sheet.convert_dtypes().to_csv(path, index=has_named_index)
        try:
            return read_slide_sheet(path)
        except InputError as error:
            raise InputError(str(error).replace(str(path), "`sheet`")) from None


def _find_problems(config: TrainingConfig) -> Iterator[str]:
    """Yield what can be known to be wrong before any slide is segmented."""
    if not config.method.maps_slides:
        yield f"`method` is {config.settings.method!r}, which is for experiments only and gives no model."
    if not (config.has_labels or config.point_slides):
        yield "There are no labels to train on. Fill the `annotation` column of `sheet`, or give `examples`."
    if config.segmenter == IMPORTED:
        if config.examples:
            yield "`segmenter` is 'imported', but `examples` have no imported nuclei. Choose a segmenter."
        for row in (config.region_slides | config.point_slides).values():
            if not row.nuclei:
                yield f"`segmenter` is 'imported', but the `nuclei` column of slide {row.slide_id} is empty."
    yield from find_duplicate_slides(config.slides.values(), config.read_slide_keys)


@contextmanager
def _open_directory(cache_directory: Path | None) -> Iterator[Path]:
    """Create and yield `cache_directory`, or without one, a temporary directory."""
    if cache_directory is None:
        with TemporaryDirectory(prefix="morphoslide-") as directory:
            yield Path(directory)
        return
    try:
        cache_directory.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(
            f"`cache_directory` is '{cache_directory}', which cannot be created: {error.strerror}."
        ) from None
    yield cache_directory


def _train_from_cache(config: TrainingConfig, cache: CacheDirectory, *, evaluate: bool) -> TrainedModel:
    settings = config.settings
    rows = config.region_slides | config.point_slides
    slide_caches = {
        stem: cache.extract_slide(row)
        for stem, row in track_progress(rows.items(), len(rows), "slides", "slide")
    }
    examples_cache = cache.extract_examples(config.examples) if config.examples else None

    dataset = None
    encoder: Encoder | None = None
    if config.has_labels:
        dataset = _build_dataset(config, cache, slide_caches, examples_cache)
        if config.method.encoder:
            features = [slide_caches[stem].features for stem in config.region_slides]
            encoder = fitting.fit_dictionary(features, examples_cache, settings.hyperparameters)
    point_slides = [
        fitting.PointSlide(row.slide_id, row.annotation, row.patient_id, row.trusted, *slide_caches[stem])
        for stem, row in config.point_slides.items()
        if row.annotation
    ]
    cell_type_data = fitting.build_cell_type_data(
        point_slides, renaming=dict(sorted(settings.cell_types.items())), qupath_crops=settings.qupath_crops
    )
    model = fitting.fit_model(
        dataset,
        cell_type_data,
        settings.hyperparameters,
        segmentation=cache.segmentation,
        block_px=config.block_px,
        identities=config.collect_training_identities(),
        encoder=encoder,
    )

    attributes: dict[str, Any] = {
        attribute.name: getattr(model, attribute.name) for attribute in fields(Model)
    }
    if evaluate and dataset is not None:
        attributes["evaluation"] = cross_validate(dataset, settings.hyperparameters, cache.threads)
    if evaluate and cell_type_data:
        are_patients_known = all(row.patient_known for row in config.point_slides.values())
        attributes["cell_type_scores"] = fitting.cross_validate_cell_types(
            cell_type_data, settings.seed, are_patients_known=are_patients_known
        )
    return TrainedModel(**attributes)


def _build_dataset(
    config: TrainingConfig,
    cache: CacheDirectory,
    slide_caches: Mapping[str, SlideCache],
    examples_cache: Path | None,
) -> TrainingDataset:
    settings = config.settings
    grid = config.method.grid
    classes = dict(sorted(settings.classes.items()))
    mpp, side_px = grid.get_grid_spacing(settings.mpp, settings.block_px)
    slides = [
        fitting.RegionSlide(
            slide_id=row.slide_id,
            path=row.path,
            patient_id=row.patient_id if row.patient_known else "",
            site=row.site,
            trusted=row.trusted,
            tissue=slide_caches[stem].tissue,
            cache=slide_caches[stem].features,
            load_labels=partial(
                fitting.label_slide,
                row.slide_id,
                row.annotation,
                slide_caches[stem].tissue,
                grid,
                mpp=mpp,
                side_px=side_px,
                classes=classes,
                trusted=row.trusted,
                qupath_crops=settings.qupath_crops,
            ),
        )
        for stem, row in config.region_slides.items()
        if row.annotation
    ]
    images = [(row.path, row.label, row.patient_id, row.site) for row in config.examples]
    return fitting.build_tissue_dataset(
        slides,
        fitting.ExampleSet(images, examples_cache) if examples_cache else None,
        grid=grid,
        segmentation=cache.segmentation,
        block_px=config.block_px,
        classes=classes,
        other_labels=[row.label for row in config.all_examples],
    )
