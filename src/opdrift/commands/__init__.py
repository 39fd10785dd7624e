"""The command line: it parses arguments, calls the driver and prints. It imports no torch."""

import io
import os
import signal
import sys
from collections.abc import Sequence

from opdrift.commands import output, usage
from opdrift.core.errors import NO_ROOM, BadInput, Interrupted


def main(argv: Sequence[str] | None = None) -> int:
    arguments = usage.parse(list(sys.argv[1:] if argv is None else argv))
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
