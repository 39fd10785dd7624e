"""The command line: it imports no torch.

A subcommand is a module here with `describe(parser)` and `run(arguments) -> status`. Its docstring is its help.
"""

import argparse
import importlib
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence
from importlib import metadata

from opdrift.errors import BadInput

BAD_INPUT = 2


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="opdrift",
        description="Find the operator and source line that an ExecuTorch lowering got wrong.",
        epilog="Exit status: 0 clean, 1 diverged, 2 bad input or usage, 3 could not lower or run.",
    )
    parser.add_argument("--version", action="version", version=f"opdrift {metadata.version('opdrift')}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in (found.name for found in pkgutil.iter_modules(__path__)):
        module = importlib.import_module(f"{__name__}.{name}")
        if not hasattr(module, "describe"):
            continue
        # An abbreviation that works today would break when a flag is added.
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.describe(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except BadInput as error:
        return refuse(error)
    except KeyboardInterrupt:
        print("opdrift: interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status


def refuse(error: BadInput) -> int:
    from opdrift.render.words import printable

    print(f"opdrift: {printable(str(error))}", file=sys.stderr)
    return BAD_INPUT
