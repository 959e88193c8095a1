"""The `morphoslide` command."""

import argparse
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from morphoslide import commands
from morphoslide.core.errors import InputError
from morphoslide.core.failures import ERROR_PREFIX, INTERRUPTED_MESSAGE, describe_disk_full, is_disk_full


def main(arguments: Sequence[str] | None = None) -> int:
    # Ctrl-C reaches forked workers too, and each would print a traceback.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    try:
        exit_status = _run_command(arguments)
        sys.stdout.flush()
        return exit_status
    except KeyboardInterrupt:
        print(INTERRUPTED_MESSAGE, file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except InputError as error:
        print(f"{ERROR_PREFIX}{error}", file=sys.stderr)
    except OSError as error:
        if not is_disk_full(error):
            raise
        print(describe_disk_full(error), file=sys.stderr)
    return 1


def _run_command(arguments: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(
        prog="morphoslide", description="Set up and check a study. `snakemake --cores N` then runs it."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in pkgutil.iter_modules(commands.__path__):
        if module.name.startswith("_"):
            continue
        command = import_module(f"morphoslide.commands.{module.name}")
        description = command.__doc__ or ""
        subparser = subparsers.add_parser(
            module.name.replace("_", "-"), help=description.splitlines()[0], description=description
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run_command=command.run_command)
    args = parser.parse_args(arguments)
    return int(args.run_command(args))
