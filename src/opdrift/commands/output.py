"""What several commands print alike."""

import argparse
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from opdrift import bundle
from opdrift.core.errors import BadInput
from opdrift.core.isolation import Progress
from opdrift.core.report import EXIT_STATUS, Report, status_of
from opdrift.core.words import printable
from opdrift.core.worker import WorkerFailed
from opdrift.render import terminal

BAD_INPUT = 2
BEAT_SECONDS = 30.0


@contextmanager
def progress(subject: str) -> Iterator[Progress]:
    """A status line on a terminal's standard error. A log gets a line now and then."""
    console = terminal.console(stderr=True)
    if not console.is_terminal:
        with heartbeat(subject) as told:
            yield told
        return
    with console.status(terminal.line(subject)) as status:
        yield lambda _, doing: status.update(terminal.line(f"{subject}: {doing}"))


@contextmanager
def heartbeat(subject: str) -> Iterator[Progress]:
    """By the clock, since one step, such as a lowering, can take minutes."""
    start, ended, latest = time.monotonic(), threading.Event(), deque(["working"], maxlen=1)

    def beat() -> None:
        while not ended.wait(BEAT_SECONDS):
            terminal.say(f"opdrift: {subject}: {latest[0]} ({time.monotonic() - start:.0f} s so far)", stderr=True)

    (thread := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield lambda _, doing: latest.append(doing)
    finally:
        ended.set()
        thread.join()


def print_json(content: object) -> None:
    sys.stdout.buffer.write(bundle.encode(content))


def reported(report: Report, out: Path, arguments: argparse.Namespace) -> int:
    """Print the report, and return its exit status."""
    if arguments.json:
        print_json(report)
    else:
        terminal.show(terminal.console(), report, str(out))
    return status_of(report, arguments.strict)


def interrupted(bundles: Mapping[Path, Report], arguments: argparse.Namespace) -> int:
    """Print what had been found before Ctrl-C."""
    if bundles and arguments.json:
        several = hasattr(arguments, "script") or len(vars(arguments).get("models", ())) > 1
        print_json(list(bundles.values()) if several else next(iter(bundles.values())))
    for place, report in bundles.items() if bundles and not arguments.json else ():
        print(flush=True)
        terminal.show(terminal.console(), report, str(place))
    kept = f" What had been found is in {', '.join(map(str, bundles))}." if bundles else ""
    print(printable(f"opdrift: interrupted.{kept}"), file=sys.stderr)
    return 130


def done(word: str, summary: str, details: Iterable[str], notes: Iterable[str], *ending: str) -> int:
    """The success of a command that writes no bundle."""
    terminal.say((word, "bold green"), "  ", summary)
    for text in details:
        terminal.say(text)
    for note in notes:
        terminal.say(("Note: ", "yellow"), note)
    for text in ending:
        terminal.say(text)
    return 0


def failed(model: Path, failure: WorkerFailed) -> int:
    """Its failure."""
    terminal.say(("ERROR", "bold yellow"), f"  {model}: {failure}")
    terminal.say(f"The log is {failure.log}. `opdrift check` looks for the operator behind a failure.")
    return EXIT_STATUS["error"]


def refuse(error: BadInput) -> int:
    print(f"opdrift: {printable(str(error))}", file=sys.stderr)
    return BAD_INPUT
