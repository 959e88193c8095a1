"""Fine-tune the unet segmenter on images whose nuclei are outlined, or train a bundled network again."""

import argparse
from importlib.util import find_spec
from pathlib import Path

from morphoslide.core.errors import InputError
from morphoslide.nuclei.segmenters import load_weights

FINE_TUNING_STEPS = 2000
PUBLIC_DATA_STEPS = {"nuclei": 7500, "tissue": 15000, "overview": 5000}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tables", type=Path, nargs="*", help="tables with the columns image, labels and mpp")
    parser.add_argument("--split", help="use only the rows with this value in the `split` column")
    parser.add_argument("--start", type=Path, help="the network to fine-tune (default: the bundled one)")
    parser.add_argument(
        "--public-data", type=Path, help="train a bundled network on this directory, as in docs/model-card.md"
    )
    parser.add_argument(
        "--network", choices=[*PUBLIC_DATA_STEPS, "types"], default="nuclei", help="with --public-data"
    )
    parser.add_argument(
        "--steps", type=int, help=f"default: {FINE_TUNING_STEPS}, or the bundled network's with --public-data"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, required=True, help="the file to name as segmenter_file")


def run_command(args: argparse.Namespace) -> int:
    _validate_arguments(args)
    if args.network == "types":
        _fit_type_weights(args)
    elif args.public_data:
        _train_on_public_data(args)
    else:
        _fine_tune_unet(args)
    hint = " Name it as segmenter_file to use it." if args.network == "nuclei" else ""
    print(f"Wrote {args.output}.{hint}")
    return 0


def _train_on_public_data(args: argparse.Namespace) -> None:
    from morphoslide.training import recipes
    from morphoslide.training.public_data import read_fields, read_overviews

    generator = recipes.set_seed(args.seed)
    step_count = args.steps or PUBLIC_DATA_STEPS[args.network]
    fields = read_fields(args.public_data, generator)
    if args.network == "overview":
        recipes.train_overview(read_overviews(args.public_data, fields, generator), args.output, step_count)
    elif args.network == "tissue":
        relabelled_fields = recipes.relabel_datasets(fields, recipes.make_teacher(fields))
        recipes.train_tissue(relabelled_fields, recipes.describe_tissue(fields), args.output, step_count)
    else:
        recipes.train_nuclei(fields, args.output, step_count)


def _fit_type_weights(args: argparse.Namespace) -> None:
    import numpy as np

    from morphoslide.training.type_weights import fit_type_weights

    np.savetxt(args.output, fit_type_weights(args.public_data), "%.4f")


def _fine_tune_unet(args: argparse.Namespace) -> None:
    from morphoslide.training import recipes
    from morphoslide.training.annotated_images import read_annotated_images
    from morphoslide.training.fields import NUCLEUS, build_instance_field

    start = load_weights("unet", args.start)
    images = (image for table in args.tables for image in read_annotated_images(table, args.split))
    fields = [build_instance_field(image.rgb, image.labels, image.mpp) for image in images]
    if not any(field.maps[..., NUCLEUS].any() for field in fields):
        raise InputError("The label images hold no nuclei, so there is nothing to learn from.")
    print(f"Fine-tuning on {len(fields)} images.")
    recipes.fine_tune(
        fields, start, args.output, args.steps or FINE_TUNING_STEPS, recipes.set_seed(args.seed)
    )


def _validate_arguments(args: argparse.Namespace) -> None:
    if bool(args.tables) == bool(args.public_data):
        raise InputError("Give either tables of annotated images to fine-tune on, or --public-data.")
    if args.public_data and (args.start or args.split):
        raise InputError("--start and --split are for fine-tuning, and do not go with --public-data.")
    if args.network != "nuclei" and not args.public_data:
        raise InputError(f"The {args.network} network cannot be fine-tuned. Give --public-data.")
    if (args.steps is not None and args.steps < 1) or args.seed < 0:
        raise InputError("--steps must be at least 1, and --seed at least 0.")
    if args.output.is_dir():
        raise InputError(f"--output is the directory {args.output}. Name a file, such as tuned.onnx.")
    if args.network != "types" and not (find_spec("torch") and find_spec("onnx")):
        raise InputError("Training needs PyTorch and ONNX. Install morphoslide with its `training` extra.")
    if args.network == "tissue" and not find_spec("transformers"):
        raise InputError("Training the tissue network needs the package `transformers`, for its teacher.")
