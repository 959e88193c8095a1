"""A study's settings and sheets, read and validated before any job starts."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from morphoslide.core.atomic import write_atomically
from morphoslide.core.bundled import CELL_TYPE_WEIGHTS, OVERVIEW_NETWORK
from morphoslide.core.classes import IndexSettings, normalise_class_name
from morphoslide.core.errors import InputError, raise_problems
from morphoslide.core.networks import Weights
from morphoslide.core.problems import Problem, group_problems
from morphoslide.export.exports import EXPORTS, Export
from morphoslide.model.metadata import ModelMetadata
from morphoslide.model.methods import BLOCKS, METHODS, PATCHES
from morphoslide.nuclei.segmenters import (
    IMPORTED,
    SEGMENTERS,
    SegmentationSettings,
    is_weights_file_supported,
)
from morphoslide.study import paths
from morphoslide.study.duplicates import find_duplicate_slides
from morphoslide.study.pooling import require_known_sample_kinds
from morphoslide.study.settings import Settings, read_settings
from morphoslide.study.slide_sheet import ExampleRow, SlideRow, read_example_sheet, read_slide_sheet
from morphoslide.study.training import TrainingConfig
from morphoslide.tissue.grids import require_field_size
from morphoslide.workflow.fingerprints import (
    SlideFile,
    UserFile,
    get_cached_slide_keys,
    inspect_annotation_file,
)

# A risk file of `format_version` 1 depends on the weights with these SHA-256 prefixes, but omits them.
_RISK_FORMAT_1_WEIGHTS = {"overview_network": "21b5f1d2b2b8", "base_type_weights": "bf69cc2c0380"}


@dataclass(frozen=True)
class StudyConfig(TrainingConfig):
    """A study as the workflow sees it: with its frozen model, if any, and with cached file reads."""

    model_metadata: ModelMetadata | None = None  # of the model that the config names
    _slide_files: dict[tuple[Path, float | None], SlideFile] = field(default_factory=dict)

    def inspect_annotation(self, path: Path) -> tuple[bool, bool]:
        return inspect_annotation_file(path)

    def read_slide_keys(self, path: Path) -> list[str]:
        # `morphoslide check` must not create results/ in a new study.
        return get_cached_slide_keys(path, use_cache=paths.FINGERPRINTS.exists())

    @property
    def trains(self) -> bool:
        return self.has_labels and self.method.maps_slides and not self.settings.model

    @property
    def classifies(self) -> bool:
        return self.trains or bool(self.model_metadata and self.model_metadata.classes)

    @property
    def finds_patterns(self) -> bool:
        return bool(
            self.slides and self.method.grid.extractor.is_dense and not (self.has_labels or self.classifies)
        )

    @property
    def makes_model(self) -> bool:
        """Whether the study trains a model of tissue classes, of cell types, or of both."""
        return self.trains or bool(self.point_slides and self.method.maps_slides and not self.settings.model)

    @property
    def has_model(self) -> bool:
        return self.makes_model or bool(self.settings.model)

    @property
    def index_settings(self) -> IndexSettings:
        return IndexSettings(
            self.settings.roles, self.settings.margin_um, dict(sorted(self.settings.cell_types.items()))
        )

    @cached_property
    def exports(self) -> dict[str, Export]:
        return {
            name: export
            for name, export in EXPORTS.items()
            if (self.classifies or not export.needs_map) and getattr(self.settings, export.setting, True)
        }

    @property
    def measurement_settings(self) -> dict[str, str]:
        """The settings that the indices' values depend on, besides the model."""
        settings = self.settings
        segmentation = self.get_segmentation(self.segmenter)
        type_weights = (
            self.model_metadata.base_type_weights
            if self.model_metadata
            else Weights.from_path(CELL_TYPE_WEIGHTS)
        )
        return {
            "nuclei": f"{segmentation.segmenter} at {segmentation.mpp:g} um, "
            f"with networks {segmentation.weights.sha256[:12]} and {segmentation.network.sha256[:12]}",
            "overview_network": self._overview_weights.sha256[:12],
            "base_type_weights": type_weights.sha256[:12],
            "pool_normal": str(settings.pool_normal).lower(),
            "pool_frozen": str(settings.pool_frozen).lower(),
            "block_px": "" if self.method.grid.extractor.is_dense else str(self.block_px),
            "margin_um": f"{settings.margin_um:g}",
            "tumour_class": normalise_class_name(settings.tumour_class),
            "stroma_class": normalise_class_name(settings.stroma_class),
            "classes": _format_renaming(settings.classes if self.model_metadata else {}),
            "cell_types": _format_renaming(settings.cell_types if self.segmenter == IMPORTED else {}),
        }

    @cached_property
    def model_file(self) -> Path | UserFile:
        return self.frozen_model or Path(paths.MODEL)

    @cached_property
    def frozen_model(self) -> UserFile | None:
        """The model that the config names; or, if `classes` renames its classes, a renamed copy."""
        if not (self.model_metadata and self.settings.model):
            return None
        file = UserFile.from_path(self.settings.model)
        names = self.model_metadata.resolve_class_names(self.settings.classes)
        if list(names) == list(names.values()):
            return file
        digest = hashlib.sha256(f"{file.fingerprint} {names}".encode()).hexdigest()
        path = paths.WEIGHTS / f"{digest}.h5"
        if not path.exists():
            from morphoslide.model.bundle import Model

            Model.load(file.path).renamed(names).save(path)
        return UserFile.from_path(path)

    def get_segmentation(self, segmenter: str) -> SegmentationSettings:
        if self.model_metadata and self.model_metadata.segmentation.segmenter == segmenter:
            return self.model_metadata.segmentation
        return super().get_segmentation(segmenter)

    @cached_property
    def _overview_weights(self) -> Weights:
        return (
            self.model_metadata.overview_network
            if self.model_metadata
            else Weights.from_path(OVERVIEW_NETWORK)
        )

    @cached_property
    def overview_network(self) -> UserFile:
        return store_weights(self._overview_weights)

    def find_frozen_model_patients(self) -> set[str]:
        """Return the `patient_id` of the sheet's patients who are in the frozen model's training data."""
        if not self.model_metadata:
            return set()
        return self.model_metadata.trained_on.find_patients(
            (row.patient_id, self.identify_slide(row)) for row in self.rows
        )

    def get_slide_file(self, row: SlideRow | ExampleRow) -> SlideFile:
        key = (row.path, row.mpp)
        if key not in self._slide_files:
            self._slide_files[key] = SlideFile(row.path, SlideFile.compute_fingerprint(row.path), row.mpp)
        return self._slide_files[key]


def store_weights(weights: Weights) -> UserFile:
    """Write `weights` under their hash, so that a model's copy and the package's give one fingerprint."""
    path = paths.WEIGHTS / weights.sha256
    if not path.exists():
        with write_atomically(path) as temporary:
            temporary.write_bytes(weights.content)
    return UserFile.from_path(path)


def get_cache_path(segmenter: str, slide: str) -> Path:
    """Return the path of the nuclei cache of `slide`, a stem; or its patch cache if `segmenter` is empty."""
    return paths.format_path(paths.NUCLEI if segmenter else paths.PATCHES, segmenter=segmenter, slide=slide)


def get_examples_cache_path(segmenter: str) -> Path:
    return paths.format_path(
        paths.EXAMPLE_NUCLEI if segmenter else paths.EXAMPLE_PATCHES, segmenter=segmenter
    )


def load_study(config: Mapping[str, Any]) -> StudyConfig:
    """Read the study that `config` describes. Relative paths start at the working directory.

    Raise one InputError that names each invalid key or row.
    """
    settings = read_settings(config, METHODS)
    metadata = None
    raise_problems(_find_config_problems(settings))
    if settings.model:
        settings, metadata = _apply_model_settings(settings, Path(settings.model))
    rows = read_slide_sheet(Path(settings.slides), settings.sample_words) if settings.slides else []
    examples = read_example_sheet(Path(settings.examples)) if settings.examples and not metadata else []
    study = StudyConfig(settings, rows, examples, metadata)
    raise_problems(_find_study_problems(study))
    if settings.risk_score:
        _require_compatible_risk_score(study, Path(settings.risk_score))
    return study


def hash_model_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _format_renaming(renaming: Mapping[str, str]) -> str:
    pairs = [f"{normalise_class_name(old)}: {normalise_class_name(new)}" for old, new in renaming.items()]
    return ", ".join(sorted(pairs))


def _require_compatible_risk_score(study: StudyConfig, path: Path) -> None:
    """Raise InputError unless the risk score at `path` was fitted under this study's model and settings.

    Under another model, an index of the same name has other values, and the score would be meaningless.
    """
    from morphoslide.statistics.risk_file import RiskFile

    settings = study.settings
    expected = RiskFile.from_path(path).measured_by
    if not settings.clinical or path.resolve().is_relative_to(Path("results").resolve()):
        raise InputError(
            "`risk_score` needs `clinical`, and must lie outside results/, which a run overwrites."
        )
    model_digest = hash_model_file(Path(settings.model)) if settings.model else ""
    actual = study.measurement_settings | {"model": model_digest}
    if study.makes_model or model_digest != expected.get("model"):
        remedy = (
            "Set `model` to the model.h5 of the study that made it"
            if expected.get("model")
            else "Remove the model and the annotations"
        )
        raise InputError(
            f"The risk score {path} belongs to another tissue model than this study's. {remedy}."
        )
    if "overview_network" not in expected:
        expected = expected | _RISK_FORMAT_1_WEIGHTS
    raise_problems(
        [
            f"The risk score {path} was made with `{key}` as '{value}', and here it is '{actual.get(key)}'."
            for key, value in expected.items()
            if actual.get(key) != value
        ]
    )


def find_slide_file_problems(study: StudyConfig) -> list[str]:
    """Check the slides' files. This reads them, so a run does it once, and not in each cluster job."""
    return _find_missing_slides(study) + find_duplicate_slides(study.slides.values(), study.read_slide_keys)


def _find_missing_slides(study: StudyConfig) -> list[str]:
    """Return a problem for each analysed slide that is now unreadable, which a run would exclude."""
    return group_problems(
        Problem(
            "lost",
            f"slide {row.slide_id}",
            f"Slide {row.slide_id} was analysed before, but {row.path} is now missing or may not be read. "
            "Its results are kept. Mount or restore it, correct its path, or give a reason in the sheet's "
            "`exclude` column.",
        )
        for stem, row in study.slides.items()
        if not os.access(row.path, os.R_OK) and _has_valid_cache(stem)
    )


def _has_valid_cache(stem: str) -> bool:
    from morphoslide.core.hdf5 import read_exclusion_reason

    caches = [get_cache_path(segmenter, stem) for segmenter in (*SEGMENTERS, IMPORTED, "")]
    return any(path.exists() and not read_exclusion_reason(path) for path in caches)


def _find_config_problems(settings: Settings) -> list[str]:
    problems = [
        f"Config at `{key}`: there is no file {path}. Relative paths start at {Path.cwd()}."
        for key in ("slides", "examples", "model", "clinical", "risk_score", "segmenter_file")
        if (path := getattr(settings, key)) and not Path(path).is_file()
    ]
    for key, grid in (("methods", BLOCKS), ("patch_methods", PATCHES)):
        problems += [
            f"Config at `experiments.{key}`: {name} is not a method of that paper's {grid.plural}."
            for name in getattr(settings.experiments, key)
            if METHODS[name].grid is not grid
        ]
    if not settings.slides and (settings.model or not settings.examples):
        problems.append(
            f"There are no slides to analyse. Set `slides` in {Path.cwd() / 'config/config.yaml'}, "
            "or start a study with `morphoslide init`."
        )
    return problems


def _apply_model_settings(settings: Settings, path: Path) -> tuple[Settings, ModelMetadata]:
    """Return `settings` with the values of the model at `path` as defaults, and the model's metadata."""
    from morphoslide.model.file import read_metadata

    metadata = read_metadata(path)
    model_settings = asdict(metadata.hyperparameters)
    if metadata.segmentation.segmenter:
        model_settings |= {"segmenter": metadata.segmentation.segmenter, "mpp": metadata.segmentation.mpp}
    raise_problems(
        [
            f"Config at `{key}`: it is {getattr(settings, key)}, but the model {path} was trained with "
            f"`{key}: {value}`. Remove `{key}` from the config."
            for key, value in model_settings.items()
            if key in settings.model_fields_set and getattr(settings, key) != value
        ]
    )
    settings.roles.resolve_names(sorted(set(metadata.resolve_class_names(settings.classes).values())))
    grid = METHODS[metadata.hyperparameters.method].grid
    if "block_px" not in settings.model_fields_set and metadata.segmentation.segmenter:
        model_settings["block_px"] = metadata.block_px
    settings = settings.model_copy(update=model_settings)
    require_field_size(metadata.field_px, grid.get_grid_spacing(settings.mpp, settings.block_px)[1])
    return settings, metadata.attach_segmenter_weights(
        Path(settings.segmenter_file) if settings.segmenter_file else None
    )


def _find_study_problems(study: StudyConfig) -> list[str]:
    settings = study.settings
    problems = []
    needs_nuclei = study.segmenter or any(export.needs_nuclei for export in study.exports.values())
    imports_nuclei = settings.segmenter == IMPORTED and bool(needs_nuclei)
    if settings.slides and not study.slides:
        problems.append(f"{settings.slides} lists no slides, or excludes them all.")
    if settings.segmenter_file and not is_weights_file_supported(settings.segmenter):
        problems.append(f"Config at `segmenter_file`: the segmenter {settings.segmenter} takes no file.")
    if settings.export_anndata and not find_spec("anndata"):
        problems.append("Config at `export_anndata`: install morphoslide with its `anndata` extra.")
    if study.model_metadata and not study.model_metadata.classes and study.region_slides:
        problems.append(
            f"The model {settings.model} has cell types but no tissue classes, so annotated regions cannot "
            "score it. Remove `model` to train, or remove those annotations from the sheet."
        )
    if study.segmenter == IMPORTED and study.examples:
        problems.append("Config at `segmenter`: example images have no imported nuclei. Choose a segmenter.")
    problems += group_problems(_find_row_problems(study, imports_nuclei=imports_nuclei))
    if missing := [example.path for example in study.examples if not example.path.is_file()]:
        problems.append(
            f"{settings.examples}: {len(missing)} of its images do not exist, such as {missing[0]}."
        )
    try:
        require_known_sample_kinds(
            study.rows, pool_normal=settings.pool_normal, pool_frozen=settings.pool_frozen
        )
    except InputError as error:
        problems.append(str(error))
    return problems


def _find_row_problems(study: StudyConfig, *, imports_nuclei: bool) -> Iterator[Problem]:
    results_directory = Path("results").resolve()
    for stem, row in study.slides.items():
        subject = f"slide {row.slide_id}"
        prefix = f"{study.settings.slides}, {subject}:"
        if imports_nuclei and not row.nuclei:
            message = f"{prefix} the `nuclei` column is empty, but `segmenter` is imported."
            yield Problem("no nuclei", subject, message)
        required_columns = {
            "annotation": stem in study.region_slides,
            "mask": True,
            "export_region": True,
            "nuclei": imports_nuclei,
        }
        for column, is_required in required_columns.items():
            if not (path := getattr(row, column)):
                continue
            description = f"{prefix} its {column} file {path}"
            if is_required and not path.is_file():
                yield Problem(("missing", column), subject, f"{description} does not exist.")
            if path.resolve().is_relative_to(results_directory):
                message = f"{description} lies under results/, which a run overwrites. Move it out."
                yield Problem(("under results", column), subject, message)
