"""The Python API, which runs the same code as the pipeline. The top-level package exports its names."""

import os
from pathlib import Path

ANALYSIS_MPP = 0.5  # microns per pixel at which an image is analysed if no model is given

type PathLike = str | os.PathLike[str]


def convert_optional_path(path: PathLike | None) -> Path | None:
    return Path(path) if path else None
