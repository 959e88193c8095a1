"""Fit a reference library for mrgc and srcd from images whose nuclei are outlined."""

import argparse
from pathlib import Path

from morphoslide.core.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "tables",
        type=Path,
        nargs="+",
        help="tables with the columns image, labels and mpp; images of one `group` make one reference",
    )
    parser.add_argument("--split", help="use only the rows with this value in the `split` column")
    parser.add_argument("--output", type=Path, required=True, help="the file to name as segmenter_file")


def run_command(args: argparse.Namespace) -> int:
    from morphoslide.nuclei.classical.references import write_references
    from morphoslide.training.annotated_images import read_annotated_images
    from morphoslide.training.references import fit_references

    references = fit_references(
        image for table in args.tables for image in read_annotated_images(table, args.split)
    )
    if not references:
        raise InputError("The tables list no images to fit on. Check them, and --split.")
    write_references(args.output, references)
    print(
        f"Wrote {len(references)} references to {args.output}. srcd uses the first, {references[0].name!r}."
    )
    return 0
