"""List a study's problems, count its labels, and estimate time and disk.

Writes nothing. The exit status is 1 if anything would stop the run or exclude a slide.
"""

import argparse
import contextlib
from pathlib import Path

from morphoslide.core.errors import InputError

SAMPLED_SLIDE_COUNT = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "study", type=Path, nargs="?", default=Path(), help="by default, the current directory"
    )
    parser.add_argument(
        "--all",
        action="store_true",
        help=f"detect tissue on all slides, not only annotated or masked ones "
        f"and {SAMPLED_SLIDE_COUNT} others",
    )


def run_command(args: argparse.Namespace) -> int:
    from morphoslide.commands._check_labels import check_labels
    from morphoslide.commands._check_slides import check_slides
    from morphoslide.commands._check_study import check_clinical, check_patients, check_study
    from morphoslide.commands._estimate import estimate_cost
    from morphoslide.commands._findings import Findings

    if not args.study.is_dir():
        raise InputError(f"There is no directory {args.study}. Start a study with `morphoslide init`.")
    findings = Findings()
    with contextlib.chdir(args.study):
        study = check_study(findings)
        slides = check_slides(study, len(study.slides) if args.all else SAMPLED_SLIDE_COUNT, findings)
        check_patients(study, findings)
        check_clinical(study, findings)
        examples_mm2 = check_labels(study, slides, findings)
        if slides or examples_mm2:
            with contextlib.suppress(InputError):  # an invalid `segmenter_file` is already a finding
                findings.summary += estimate_cost(study, slides, examples_mm2)
    print(findings)
    return 1 if findings.errors or findings.exclusions else 0
