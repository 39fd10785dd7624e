"""What several commands print alike."""

import argparse
import math
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console, Group

from opdrift import bundle
from opdrift.core.errors import BadInput
from opdrift.core.progress import Found, Progress, Status
from opdrift.core.report import EXIT_STATUS, Report, Stage, status_of
from opdrift.core.words import printable
from opdrift.core.worker import WorkerFailed
from opdrift.render import summary, terminal

BAD_INPUT = 2
BEAT_SECONDS = 30.0
FOUND_SECONDS = 2.0
_MOST_WEIGHED = 15


@contextmanager
def progress(subject: str) -> Iterator[Progress]:
    """A status line on a terminal's standard error. A log gets a line now and then."""
    console = terminal.console(stderr=True)
    if not console.is_terminal:
        with heartbeat(subject) as told:
            yield told
        return
    heard = _Ticker(subject, console, math.inf)
    with console.status(terminal.line(subject)) as status:

        def show(stage: Stage, doing: str) -> None:
            """What was found goes with the status, so that the report is all that stays on the screen."""
            heard.hear(stage, doing)
            found = (terminal.line(f"Found so far: {text}") for text in heard.found)
            status.update(Group(terminal.line(f"{subject}: {heard.latest}"), *found))

        yield show


@contextmanager
def heartbeat(subject: str) -> Iterator[Progress]:
    with _Ticker(subject, terminal.console(stderr=True), BEAT_SECONDS) as ticker:
        yield ticker.hear


class _Ticker:
    """Prints by the clock, since one step, such as a lowering, can take minutes."""

    def __init__(self, subject: str, console: Console, beat: float) -> None:
        self._subject, self._console, self._beat = subject, console, beat
        self._doing, self._status = "working", ""
        self.found: dict[str, float] = {}
        self._ended, self._thread = threading.Event(), threading.Thread(target=self._tick, daemon=True)

    def __enter__(self) -> "_Ticker":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()

    @property
    def latest(self) -> str:
        return self._status or self._doing

    def hear(self, stage: Stage, doing: str) -> None:
        if isinstance(doing, Found):
            self.found.setdefault(doing, time.monotonic())
        elif isinstance(doing, Status):
            self._status = doing
        else:
            self._doing = doing

    def _tick(self) -> None:
        start = last = time.monotonic()
        told, estimated = 0, ""
        while not self._ended.wait(min(self._beat, FOUND_SECONDS / 4)):
            now, status = time.monotonic(), self._status
            # If the report follows at once, it says the same.
            for text in [text for text, at in list(self.found.items())[told:] if now - at >= FOUND_SECONDS]:
                told += 1
                self._say(f"found so far: {text}")
            # The first estimate of a pass does not wait for the whole beat.
            early = status and status.partition(":")[0] != estimated and now - last >= self._beat / 6
            if early or now - last >= self._beat:
                last, estimated = now, status.partition(":")[0]
                self._say(f"{self.latest} ({now - start:.0f} s so far)")

    def _say(self, text: str) -> None:
        self._console.print(terminal.line(f"opdrift: {self._subject}: {text}"))


def print_json(content: object) -> None:
    sys.stdout.buffer.write(bundle.encode(content))


def show(report: Report, bundle: Path, arguments: argparse.Namespace, named: bool = False) -> None:
    console = terminal.console()
    (terminal.show if vars(arguments).get("verbose") else summary.show)(console, report, str(bundle), named)
    if vars(arguments).get("sensitivity") and (report.sensitivity or report.harm):
        terminal.show_sensitivity(console, report, _MOST_WEIGHED)


def reported(report: Report, out: Path, arguments: argparse.Namespace) -> int:
    """Print the report, and return its exit status."""
    if arguments.json:
        print_json(report)
    else:
        show(report, out, arguments)
    return status_of(report, arguments.strict)


def interrupted(bundles: Mapping[Path, Report], arguments: argparse.Namespace) -> int:
    """Print what had been found before Ctrl-C."""
    if bundles and arguments.json:
        several = hasattr(arguments, "script") or len(vars(arguments).get("models", ())) > 1
        print_json(list(bundles.values()) if several else next(iter(bundles.values())))
    for place, report in bundles.items() if bundles and not arguments.json else ():
        print(flush=True)
        show(report, place, arguments)
    kept = f" What had been found is in {', '.join(map(str, bundles))}." if bundles else ""
    print(printable(f"opdrift: interrupted.{kept}"), file=sys.stderr)
    return 130


def done(word: str, headline: str, details: Iterable[str], notes: Iterable[str], *ending: str) -> int:
    """The success of a command that writes no bundle."""
    terminal.say((word, "bold green"), "  ", headline)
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
