"""The path of every file that the rules write, relative to the study. `{slide}` is a slide's stem."""

from pathlib import Path

RESULTS = Path("results")
CACHES = (RESULTS / "work", RESULTS / "nuclei", RESULTS / "patches")
PREVIOUS = Path("results/previous")
EDITED = Path("results/edited")
CHECKSUMS = Path("results/.checksums")
VERSION = Path("results/version.txt")
FINGERPRINTS = Path("results/work/stamps")
WEIGHTS = Path("results/work/weights")
OUTDATED = Path("results/outdated")
UNFINISHED = Path("results/UNFINISHED.txt")

TISSUE = "results/work/tissue/{slide}.h5"
NUCLEI = "results/nuclei/{segmenter}/{slide}.h5"
PATCHES = "results/patches/{slide}.h5"
LABELS = "results/work/labels/{grid}/{slide}.h5"
EXAMPLE_NUCLEI = "results/work/examples/nuclei/{segmenter}.h5"
EXAMPLE_PATCHES = "results/work/examples/patches.h5"

DICTIONARY = "results/work/dictionary.h5"
ENCODED = "results/work/encoded/{slide}.h5"
MODEL = "results/model.h5"
TRAINING = "results/training.tsv"
EVALUATION_DIRECTORY = "results/evaluation"
EVALUATION = {
    name: f"{EVALUATION_DIRECTORY}/{name}.tsv"
    for name in ("scores", "held_out", "recall", "confusion", "calibration", "composition", "shares")
}
TYPE_SCORES = "results/cell_types.tsv"
HELD_OUT_MAPS = "results/work/held_out"
EXPERIMENT_SCORES = "results/experiments/scores.tsv"
EXPERIMENT_RUNS = "results/experiments/runs.tsv"
EXPERIMENT_PLOT = "results/experiments/methods.svg"
PATCH_EXPERIMENTS = "results/experiments/patches.tsv"

PATTERNS = "results/patterns.h5"
PATTERN_MAP = "results/patterns/{slide}.ome.tif"
SUGGESTED = "results/qupath/suggested"

CLASS_MAP = "results/work/maps/{slide}.h5"
PREDICTIONS = "results/predictions/{slide}.tsv"
SUMMARY = "results/work/summaries/{slide}.h5"
SLIDES = "results/slides.tsv"
PATIENTS = "results/patients.tsv"
ANNDATA = {name: f"results/anndata/{name}.h5ad" for name in ("slides", "patients")}
SURVIVAL = "results/survival"
COX = f"{SURVIVAL}/cox.tsv"
FOLLOW_UP = f"{SURVIVAL}/patients.tsv"
CLINICAL_COLUMNS = f"{SURVIVAL}/columns.json"

SLIDE_PAGE = "results/report/slides/{slide}"
MODEL_PICTURES = "results/report/model"
PATTERN_PICTURES = "results/report/patterns/{slide}"
PATTERNS_PAGE = "results/report/patterns.html"
FIGURES = "results/report/figures"
ASSETS = "results/report/assets"
MODEL_PAGE = "results/report/model.html"
REPORT = "results/report/index.html"
FINISHED = "results/summary.txt"


def format_path(pattern: str, **wildcards: str) -> Path:
    return Path(pattern.format(**wildcards))
