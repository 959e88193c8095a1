"""The table of results: which of them a study has, and which target builds them.

The targets, the rules' optional outputs, the jobs that read results, and `finish` all use this table.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from morphoslide.core.errors import InputError
from morphoslide.export.exports import EXPORTS
from morphoslide.study import paths
from morphoslide.workflow.study_config import StudyConfig, get_cache_path, get_examples_cache_path


@dataclass(frozen=True)
class Output:
    """Results that exist under one condition."""

    patterns: tuple[str, ...]  # one with `{slide}` stands for a path for each slide
    condition: Callable[[StudyConfig], object]  # true for a study that has these results
    targets: tuple[str, ...] = ("all",)
    # A result whose condition has become false is moved to results/outdated/, unless it is retained.
    is_retained: bool = False
    directory: str = ""  # if given, it holds further files of the same job, and is moved as a whole


def _has_export(name: str, study: StudyConfig) -> bool:
    return name in study.exports


OUTPUTS = (
    Output((paths.REPORT, paths.FIGURES, paths.ASSETS, paths.SLIDE_PAGE), lambda study: True),
    Output((paths.SLIDES, paths.PATIENTS), lambda study: study.slides),
    Output(tuple(paths.ANNDATA.values()), lambda study: study.slides and study.settings.export_anndata),
    Output(
        (paths.COX, paths.FOLLOW_UP, paths.CLINICAL_COLUMNS),
        lambda study: study.slides and study.settings.clinical,
        directory=paths.SURVIVAL,
    ),
    Output(
        (paths.MODEL, paths.TRAINING), lambda study: study.makes_model, ("all", "model"), is_retained=True
    ),
    Output(
        tuple(paths.EVALUATION.values()),
        lambda study: study.has_labels,
        ("all", "evaluate"),
        directory=paths.EVALUATION_DIRECTORY,
    ),
    Output((paths.TYPE_SCORES,), lambda study: study.point_slides, ("all", "evaluate")),
    Output((paths.MODEL_PICTURES,), lambda study: study.has_labels),
    Output((paths.MODEL_PAGE,), lambda study: study.has_labels or study.classifies),
    Output((paths.PREDICTIONS,), lambda study: study.classifies),
    Output((paths.PATTERNS,), lambda study: study.finds_patterns, is_retained=True),
    Output(
        (paths.PATTERNS_PAGE, paths.PATTERN_MAP, paths.PATTERN_PICTURES), lambda study: study.finds_patterns
    ),
    Output((paths.SUGGESTED,), lambda study: study.finds_patterns or (study.slides and study.classifies)),
    *(Output((export.path,), partial(_has_export, name)) for name, export in EXPORTS.items()),
    # `finish` moves an experiment's results when its fingerprint changes.
    Output(
        (paths.EXPERIMENT_SCORES, paths.EXPERIMENT_RUNS, paths.EXPERIMENT_PLOT),
        lambda study: study.settings.experiments.methods,
        ("experiments",),
        is_retained=True,
    ),
    Output(
        (paths.PATCH_EXPERIMENTS,),
        lambda study: study.settings.experiments.patch_methods,
        ("experiments",),
        is_retained=True,
    ),
)
_OUTPUTS_BY_PATTERN = {pattern: output for output in OUTPUTS for pattern in output.patterns}


def select_patterns(study: StudyConfig, *patterns: str) -> list[str]:
    """Return those of `patterns` that `study` has. Each must be in `OUTPUTS`."""
    return [pattern for pattern in patterns if _OUTPUTS_BY_PATTERN[pattern].condition(study)]


def list_output_paths(study: StudyConfig, *patterns: str) -> list[Path]:
    """List the paths of those `patterns` that `study` has, with `{slide}` expanded to every slide."""
    output_paths = []
    for pattern in select_patterns(study, *patterns):
        if "{slide}" in pattern:
            output_paths += [paths.format_path(pattern, slide=stem) for stem in study.slides]
        else:
            output_paths.append(Path(pattern))
    return output_paths


def find_output_path(study: StudyConfig, pattern: str) -> Path | None:
    """Return `pattern`, which has no wildcard, as a path; or None if `study` does not have that result."""
    return Path(pattern) if select_patterns(study, pattern) else None


def list_target_paths(study: StudyConfig, target: str) -> list[Path]:
    """List the files that `target` builds. Raise InputError if `study` lacks the target's inputs.

    `all` lists every result and cache, and not only the final ones, so that a deleted one is rebuilt.
    """
    _require_target_inputs(study, target)
    patterns = [pattern for output in OUTPUTS if target in output.targets for pattern in output.patterns]
    target_paths = list_output_paths(study, *patterns)
    if target == "all":
        target_paths += _list_cache_paths(study, study.segmenter)
    elif target == "nuclei":
        target_paths += _list_cache_paths(study, study.settings.segmenter)
    return target_paths


def list_current_results(study: StudyConfig) -> dict[str, list[str]]:
    """Map glob patterns of results to the paths that `study` has. Any other match is outdated."""
    current_results: dict[str, list[str]] = {}
    for output in OUTPUTS:
        if output.is_retained:
            continue
        if output.directory and not output.condition(study):
            current_results[output.directory] = []
            continue
        for pattern in output.patterns:
            current_results[pattern.format(slide="*")] = list(map(str, list_output_paths(study, pattern)))
    return current_results


def _list_cache_paths(study: StudyConfig, segmenter: str) -> list[Path]:
    example_caches = [get_examples_cache_path(segmenter)] if study.examples else []
    return example_caches + [get_cache_path(segmenter, stem) for stem in study.slides]


def _require_target_inputs(study: StudyConfig, target: str) -> None:
    if target not in ("model", "evaluate", "experiments"):
        return
    if target != "evaluate" and study.settings.model:
        raise InputError(
            f"The target `{target}` trains on labels, but `model` is set to {study.settings.model}. "
            "Remove `model` to train."
        )
    if not (study.has_labels or (target != "experiments" and study.point_slides)):
        raise InputError(
            f"The target `{target}` needs labels: fill the slide sheet's `annotation` column, "
            "or set `examples`."
        )
    if target == "model" and not study.makes_model:
        raise InputError(
            f"`method` is {study.settings.method}, which is for the targets `evaluate` and `experiments` "
            "only. It gives no model."
        )
