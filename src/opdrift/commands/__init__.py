"""The command line: it parses arguments, calls the driver and prints. It imports no torch."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import metadata

from opdrift.commands import (
    check,
    compare,
    compile,
    diff,
    dump,
    kit,
    output,
    pack,
    remedies,
    run,
    show,
    survey,
    sweep,
    target_list,
)
from opdrift.core import targets
from opdrift.core.errors import NO_ROOM, BadInput, Interrupted

_COMMANDS = {
    "check": (check.describe, check.run),
    "run": (run.describe, run.run),
    "compare": (compare.describe, compare.run),
    "sweep": (sweep.describe, sweep.run),
    "survey": (survey.describe, survey.run),
    "reduce": (remedies.describe, remedies.reduce),
    "fix": (remedies.describe_fix, remedies.fix),
    "compile": (compile.describe, compile.run),
    "ingest": (kit.describe, kit.run),
    "dump": (dump.describe, dump.run),
    "show": (show.describe, show.run),
    "diff": (diff.describe, diff.run),
    "pack": (pack.describe, pack.run),
    "targets": (target_list.describe, target_list.run),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="opdrift",
        description="Find the operator and source line that an ExecuTorch lowering got wrong.",
        epilog="Exit status: 0 clean, 1 diverged, 2 bad input or usage, 3 could not lower or run, "
        "4 clean but incomplete (0 with --no-strict).",
    )
    parser.add_argument("--version", action="version", version=f"opdrift {metadata.version('opdrift')}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def add(name: str, summary: str, run: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        # An abbreviation that works today would break when a flag is added.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=run)
        return command

    for name, (describe, function) in _COMMANDS.items():
        describe(add(name, function.__doc__ or "", function))
    for vendor in targets.command_lines():
        vendor.add_commands(add)
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = parser.parse_args(words, argparse.Namespace(words=words))
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    if isinstance(getattr(sys.stdout, "buffer", None), io.RawIOBase):
        # Unbuffered, a write to a full disk would be cut short in silence.
        sys.stdout = open(sys.stdout.fileno(), "w", 1, sys.stdout.encoding, closefd=False)  # noqa: SIM115
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except BadInput as error:
        return output.refuse(error)
    except KeyboardInterrupt as stop:
        return output.interrupted(Interrupted.of(stop).bundles, arguments)
    except BrokenPipeError:
        _drop_output()
        return 141
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        _drop_output()
        place = error.filename or "The output"
        return output.refuse(BadInput(f"{place}: could not be written whole: {error.strerror}. Free some space."))
    except MemoryError:
        return output.refuse(BadInput("There is too little memory for this input. Use a machine with more."))
    return status


def _drop_output() -> None:
    """Python would try to write the rest once more as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
