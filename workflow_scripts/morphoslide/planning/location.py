"""The directories of the package and of its workflow files."""

from pathlib import Path

PACKAGE = Path(__file__).parents[1]
# A wheel carries the Snakefile, rules/, config/ and profiles/ inside the package; a checkout, at its root.
WORKFLOW = PACKAGE / "workflow" if (PACKAGE / "workflow/Snakefile").is_file() else PACKAGE.parents[1]
