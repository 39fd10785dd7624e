"""What the worker says while it works: what it is about to do, how far a pass over the samples is, and its findings."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from opdrift.core import words
from opdrift.core.report import Finding, Stage

T = TypeVar("T")

_SECONDS_BETWEEN = 0.5
_MOST_TOLD = 3

Progress = Callable[[Stage, str], None]
"""Says what is about to be done, or passes on a `Remark`. Each call gives the worker a new time limit."""


class Remark(str):
    """It is no activity, so a failure is not put down to it."""


class Status(Remark):
    """How far a pass has got. It is shown in place of the activities, until an empty one comes."""


class Found(Remark):
    """A finding, as far as it is known."""


def quietly(stage: Stage, doing: str) -> None:
    """A `Progress` that tells no one."""


def tell(progress: Progress, findings: Sequence[Finding]) -> None:
    for finding in findings[:_MOST_TOLD]:
        where = f" ({words.place(finding.source[0])})" if finding.source else ""
        progress(finding.stage, Found(f"{finding.stage} stage, {words.title(finding)}{where}: {finding.summary}"))


class Pace:
    """The status of one pass over samples: how many are done, the time left, and a figure so far."""

    def __init__(self, progress: Progress, stage: Stage, doing: str, total: int, unit: str = "samples") -> None:
        """A `total` of 0 is not known."""
        self._progress, self._stage, self._doing, self._total, self._unit = progress, stage, doing, total, unit

    def over(self, items: Iterable[T], figure: Callable[[], str] = str) -> Iterator[T]:
        """An item counts as done when the next is asked for."""
        start = said = time.monotonic()
        try:
            for done, item in enumerate(items, 1):
                yield item
                if done < self._total and (now := time.monotonic()) - said >= _SECONDS_BETWEEN:
                    left = (now - start) / done * (self._total - done)
                    said, count = now, f"{done:,} of {self._total:,} {self._unit}"
                    parts = f"{self._doing}: {count}", f"about {_span(left)} left", figure()
                    self._progress(self._stage, Status(", ".join(filter(None, parts))))
        finally:
            if said != start:
                self._progress(self._stage, Status())


def _span(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
