"""Score the configured method on held-out patients; or a frozen model on the study's annotations."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from morphoslide.core.atomic import write_atomically
from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.study import paths
from morphoslide.workflow.fingerprints import BaseJob, JobContext, UserFile
from morphoslide.workflow.inputs import TrainingFiles
from morphoslide.workflow.study_config import StudyConfig

if TYPE_CHECKING:
    from morphoslide.model.bundle import Model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job(BaseJob):
    training_files: TrainingFiles
    hyperparameters: Hyperparameters
    trained_slide_ids: list[str]  # the slides whose patients trained the frozen model
    model: UserFile | None  # the frozen model, if any
    tissue: list[Path]  # of each annotated slide, if held-out maps are made
    tables: dict[str, Path]
    maps: Path

    @classmethod
    def from_study(cls, study: StudyConfig) -> Job:
        trained_patients = study.find_frozen_model_patients()
        return cls(
            training_files=TrainingFiles.from_study(study),
            hyperparameters=study.settings.hyperparameters,
            trained_slide_ids=[
                row.slide_id for row in study.region_slides.values() if row.patient_id in trained_patients
            ],
            model=study.frozen_model,
            tissue=[
                paths.format_path(paths.TISSUE, slide=stem) for stem in study.region_slides if study.trains
            ],
            tables={name: Path(path) for name, path in paths.EVALUATION.items()},
            maps=Path(paths.HELD_OUT_MAPS),
        )

    def list_output_directories(self) -> list[Path]:
        return [self.maps]

    def run(self, context: JobContext) -> None:
        from morphoslide.core.tables import write_table
        from morphoslide.model.bundle import Model
        from morphoslide.model.evaluation import cross_validate, score_frozen_model

        dataset = self.training_files.read_dataset()
        models: dict[str, Model] = {}
        if self.model:
            model = Model.load(self.model.path)
            tables = score_frozen_model(dataset, model, self.trained_slide_ids)
        else:
            tables = cross_validate(
                dataset, self.hyperparameters, context.threads, on_slide=models.__setitem__
            )
        self._write_maps(models, context.threads)
        for name, table in tables.items():
            write_table(self.tables[name], table)
        log.info(describe_score(self.tables["scores"]))

    def _write_maps(self, models: dict[str, Model], threads: int) -> None:
        """Classify each annotated slide with the model of its fold. `models` is keyed by `slide_id`."""
        from morphoslide.analysis import classify_tissue
        from morphoslide.slides.tissue_map import TissueMap

        with write_atomically(self.maps) as directory:
            directory.mkdir()
            for slide, tissue in zip(self.training_files.slides, self.tissue, strict=False):
                if model := models.get(slide.slide_id):
                    class_map = classify_tissue(
                        slide.cache,
                        model,
                        TissueMap.load(tissue),
                        self.training_files.block_px,
                        threads=threads,
                    )
                    class_map.save(directory / slide.cache.name)


def describe_score(path: Path) -> str:
    """Return the terminal's summary of the scores.tsv at `path`."""
    from morphoslide.core.tables import read_table
    from morphoslide.tissue.scores import SCORE_TEXT_COLUMNS, describe_worst_patient

    row = read_table(path, text=SCORE_TEXT_COLUMNS).iloc[0]
    if not row["split"]:
        return f"There is no held-out score. {row['note']}"
    context = (
        "On this study's annotations"
        if row["split"] == "frozen"
        else f"With tissue held out by {row['split']}"
    )
    error_clause = (
        f"a class's share is off by {100 * row['share_error']:.1f} points on average, and "
        if row["worst_slide"]
        else ""
    )
    summary = f"{context}, {error_clause}balanced accuracy is {row['balanced_accuracy']:.3f}."
    lines = [summary, describe_worst_patient(row)]
    # A faulty annotation can make a correctly annotated patient the worst, so it is named first.
    lines.insert(0 if row["contradicted_slides"] else len(lines), row["note"])
    return "\n".join(filter(None, lines))
