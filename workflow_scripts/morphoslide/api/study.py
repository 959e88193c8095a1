"""Read a study's results from its directory, without opening a slide or writing a file.

The record of each completed job says which files it read and wrote, so the config is not consulted: it may
have changed since the run, or have been overridden on the command line.
"""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from morphoslide.analysis import build_nuclei_table
from morphoslide.api import PathLike
from morphoslide.core.errors import InputError
from morphoslide.core.hdf5 import read_exclusion_reason
from morphoslide.core.tables import read_table
from morphoslide.extraction.nuclei_cache import read_outlines
from morphoslide.indices.summary import read_cell_types
from morphoslide.model.bundle import Model
from morphoslide.study import paths
from morphoslide.tissue.class_map import ClassMap
from morphoslide.workflow.fingerprints import BaseJob, UserFile, read_last_completed_job
from morphoslide.workflow.jobs import finish, summarise, tabulate, train


class Study:
    """The results of a finished or partly finished study in `directory`. Access is read-only.

    Every access reads the files anew, so it follows a run in progress. Results that are missing, or older
    than a cache or model that they derive from, raise InputError, a ValueError. Coordinates are OpenSlide's
    level-0 pixels.

    >>> study = morphoslide.Study(".")
    >>> study.slide_ids
    ['synthetic01', 'synthetic02', 'synthetic03']
    """

    def __init__(self, directory: PathLike) -> None:
        self.directory = Path(directory).expanduser().absolute()
        if not (self.directory / paths.FINGERPRINTS).is_dir():
            raise InputError(
                f"`directory` is '{self.directory}', which holds no results of a study. "
                "Name the directory in which `snakemake` ran."
            )

    def __repr__(self) -> str:
        return f"Study({str(self.directory)!r})"

    @property
    def slides(self) -> pd.DataFrame:
        """results/slides.tsv: a row per slide of the sheet, with its status, quality and indices.

        >>> morphoslide.Study(".").slides["status"].tolist()
        ['ok', 'ok', 'ok']
        """
        return read_table(self.directory / self._require_tables_job().slides)

    @property
    def patients(self) -> pd.DataFrame:
        """results/patients.tsv: a row per patient, with the indices of their pooled slides.

        >>> morphoslide.Study(".").patients["n_slides"].tolist()
        [1, 1, 1]
        """
        return read_table(self.directory / self._require_tables_job().patients)

    @property
    def slide_ids(self) -> list[str]:
        """The sorted ids of the slides that can be read now: those that are finished and not excluded.

        >>> len(morphoslide.Study(".").slide_ids)
        3
        """
        tables_job = self._read_tables_job()
        summaries = tables_job.summaries.values() if tables_job else self._list_summaries()
        return sorted(
            job.slide_id
            for job in self._read_summary_jobs(summaries)
            if self._is_summary_current(job) and not read_exclusion_reason(self.directory / job.summary)
        )

    @property
    def model(self) -> Model | None:
        """The model that the study trained or applied, or None if it has none.

        >>> morphoslide.Study(".").model.classes
        ['necrosis', 'stroma', 'tumour']
        """
        job = (
            self._read_tables_job()
            or next(self._read_summary_jobs(self._list_summaries()), None)
            or self._read_job(train.Job)
        )
        if job is None:
            raise self._build_unfinished_error("The model")
        if job.model is None:
            return None
        if isinstance(job.model, Path):
            return Model.load(self.directory / job.model)
        if not job.model.is_unchanged(self.directory):
            raise InputError(
                f"The model {self.directory / job.model.path} is missing, or has changed since the study "
                "applied it. Restore it, or run `snakemake` again."
            )
        return Model.load(self.directory / job.model.path)

    def read_nuclei(self, slide_id: str) -> pd.DataFrame:
        """Read a row per nucleus of `slide_id`, indexed by ids from 1. It equals `analyse(...).nuclei`.

        The columns are `x`, `y`, the 15 features, `cell_type`, `p_TYPE` and, if the study has tissue
        classes, `tissue_class`.

        >>> nuclei = morphoslide.Study(".").read_nuclei("synthetic03")
        >>> nuclei.loc[nuclei["tissue_class"] == "tumour", "cell_type"].value_counts().idxmax()
        'epithelial'
        """
        with self._open_slide_results(slide_id) as job:
            cell_types = read_cell_types(self.directory / job.summary)
            if cell_types is None:
                raise _build_no_nuclei_error(slide_id)
            class_map = ClassMap.load(self.directory / job.class_map) if job.class_map else None
            return build_nuclei_table(self.directory / job.cache, class_map, cell_types)

    def read_outlines(self, slide_id: str, *, rows: slice = slice(None)) -> pd.Series:
        """Read a shapely polygon for each row of `read_nuclei`, or for a slice of its `rows` by position.

        >>> morphoslide.Study(".").read_outlines("synthetic03", rows=slice(3)).index.tolist()
        [1, 2, 3]
        """
        if not isinstance(rows, slice):
            raise InputError(f"`rows` is {rows!r}. It must be a slice, such as slice(0, 1000).")
        with self._open_slide_results(slide_id) as job:
            if read_cell_types(self.directory / job.summary) is None:
                raise _build_no_nuclei_error(slide_id)
            return read_outlines(self.directory / job.cache, rows)

    def read_patches(self, slide_id: str) -> pd.DataFrame:
        """Read a row per classified patch of `slide_id`, or per block if the method classifies blocks.

        `x` and `y` are the top left corner, `label` is the most probable class, and `p_CLASS` are the
        probabilities. `unfamiliar` is true where the tissue is unlike the training data.

        >>> list(morphoslide.Study(".").read_patches("synthetic03"))
        ['x', 'y', 'width', 'height', 'tissue_mm2', 'label',
         'p_necrosis', 'p_stroma', 'p_tumour', 'unfamiliar']
        """
        return self.read_map(slide_id).table()

    def read_map(self, slide_id: str) -> ClassMap:
        """Read the patches of `slide_id` as two-dimensional arrays. It equals `analyse(...).map`.

        >>> class_map = morphoslide.Study(".").read_map("synthetic03")
        >>> class_map.probabilities.shape == (*class_map.labels.shape, len(class_map.classes))
        True
        """
        with self._open_slide_results(slide_id) as job:
            if not job.class_map:
                raise InputError(
                    f"Slide {slide_id!r} has no class map, because the study has no tissue classes. "
                    "Annotate regions, or set `examples` or `model`."
                )
            return ClassMap.load(self.directory / job.class_map)

    @contextmanager
    def _open_slide_results(self, slide_id: str) -> Iterator[summarise.Job]:
        """Yield the job that names the slide's files, and raise if a run replaces one while it is read."""
        job = self._find_summary_job(slide_id)
        files = [job.summary, *_list_sources(job)]
        times = list(map(self._get_modification_time, files))
        if not self._is_summary_current(job):
            raise self._build_unfinished_error(f"Slide {slide_id!r}")
        if reason := read_exclusion_reason(self.directory / job.summary):
            raise _build_excluded_error(slide_id, reason)
        try:
            yield job
        finally:
            if times != list(map(self._get_modification_time, files)):
                raise self._build_unfinished_error(f"Slide {slide_id!r}")

    def _find_summary_job(self, slide_id: str) -> summarise.Job:
        if tables_job := self._read_tables_job():
            rows = {row.slide_id: row for row in tables_job.rows}
            if slide_id not in rows:
                similar_ids = difflib.get_close_matches(str(slide_id), rows, n=1)
                hint = f"Did you mean {similar_ids[0]!r}?" if similar_ids else "See `slide_ids`."
                raise InputError(f"`slide_id` is {slide_id!r}, which is not a slide of this study. {hint}")
            if rows[slide_id].exclude:
                raise _build_excluded_error(slide_id, rows[slide_id].exclude)
            summaries = [tables_job.summaries[slide_id]]
        else:
            # A slide's stem is usually its id.
            summaries = sorted(self._list_summaries(), key=lambda path: path.stem != slide_id)
        for job in self._read_summary_jobs(summaries):
            if job.slide_id == slide_id:
                return job
        raise InputError(
            f"`slide_id` is {slide_id!r}, which is not a finished slide of this study. `slide_ids` lists "
            f"those. To finish the others, run `snakemake` in {self.directory}."
        )

    def _read_tables_job(self) -> tabulate.Job | None:
        """Return the job that wrote slides.tsv and patients.tsv, or None unless they are up to date."""
        job = self._read_job(tabulate.Job)
        if job is None or not self._is_current(job.slides, []):
            return None
        if self._is_finished():
            return job
        summary_jobs = list(self._read_summary_jobs(job.summaries.values()))
        is_current = (
            len(summary_jobs) == len(job.summaries)
            and all(map(self._is_summary_current, summary_jobs))
            and self._is_current(job.slides, job.summaries.values())
        )
        return job if is_current else None

    def _require_tables_job(self) -> tabulate.Job:
        job = self._read_tables_job()
        if job is None or not self._is_current(job.patients, []):
            raise self._build_unfinished_error("The table of slides or patients")
        return job

    def _list_summaries(self) -> list[Path]:
        """List the slides' summary files, newest first."""
        summaries = self.directory.glob(paths.SUMMARY.format(slide="[!.]*"))
        return sorted(summaries, key=lambda path: self._get_modification_time(path) or 0, reverse=True)

    def _read_summary_jobs(self, summaries: Iterable[Path]) -> Iterator[summarise.Job]:
        return filter(None, (self._read_job(summarise.Job, summary.stem) for summary in summaries))

    def _is_summary_current(self, job: summarise.Job) -> bool:
        map_sources = [source for source in _list_sources(job) if source != job.class_map]
        if job.class_map and not self._is_current(job.class_map, map_sources):
            return False
        return self._is_current(job.cache, [job.tissue]) and self._is_current(job.summary, _list_sources(job))

    def _is_current(self, output: Path, sources: Iterable[Path]) -> bool:
        """Return whether `output` and `sources` exist, and `output` was made from those very files.

        That always holds after a finished run, so a copy of it need not preserve modification times.
        """
        output_time = self._get_modification_time(output)
        source_times = list(map(self._get_modification_time, sources))
        if output_time is None or None in source_times:
            return False
        return all(time <= output_time for time in filter(None, source_times)) or self._is_finished()

    def _is_finished(self) -> bool:
        """Return whether a whole run finished, and no job has started since."""
        return self._read_job(finish.Job) is not None

    def _read_job[Job: BaseJob](self, job_class: type[Job], stem: str = "") -> Job | None:
        return read_last_completed_job(job_class, stem, directory=self.directory)

    def _get_modification_time(self, path: Path) -> int | None:
        try:
            return (self.directory / path).stat().st_mtime_ns
        except FileNotFoundError:
            return None

    def _build_unfinished_error(self, subject: str) -> InputError:
        return InputError(
            f"{subject} is unfinished or out of date. Run `snakemake` in {self.directory} until it finishes."
        )


def _list_sources(job: summarise.Job) -> list[Path]:
    """List the pipeline's files that a slide's summary derives from. A frozen model is not among them."""
    files: list[Path | UserFile | None] = [job.tissue, job.cache, job.class_map, job.model]
    return [file for file in files if isinstance(file, Path)]


def _build_excluded_error(slide_id: str, reason: str) -> InputError:
    return InputError(f"Slide {slide_id!r} is excluded, and has no results: {reason}")


def _build_no_nuclei_error(slide_id: str) -> InputError:
    return InputError(f"Slide {slide_id!r} has no nuclei, because a `patch-*` method segments none.")
