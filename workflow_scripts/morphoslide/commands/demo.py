"""Write a small synthetic study to try the pipeline on.

Unless the current directory has a Snakefile, it gets one and its profile, for `snakemake --directory`.
"""

import argparse
import os
import shlex
from pathlib import Path

from morphoslide.commands.init import write_workflow
from morphoslide.core.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, help="a new or empty directory")


def run_command(args: argparse.Namespace) -> int:
    from snakemake.common import SNAKEFILE_CHOICES

    from morphoslide.synthetic.study import write_study

    directory: Path = args.directory
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise InputError(f"{directory} exists and is not an empty directory. Name a new one for the demo.")
    truth = write_study(directory)
    write_workflow(directory)
    # With --directory, Snakemake still looks for a Snakefile and its profile in the current directory alone.
    if os.access(".", os.W_OK) and not any(choice.exists() for choice in SNAKEFILE_CHOICES):
        write_workflow(Path(), profile_pattern="default")
    annotated_count = truth["annotated"].sum()
    print(f"Wrote {len(truth)} synthetic slides to {directory}, {annotated_count} of them with annotations.")
    print("No real tissue or patient is in it, and its results say nothing about accuracy on real slides.")
    print(f"Next: cd {shlex.quote(str(directory))} && snakemake --cores 2")
    return 0
