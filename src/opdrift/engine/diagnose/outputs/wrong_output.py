"""An output that is wrong, and the test that any explanation of it must pass."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opdrift.core.board import Exchange
from opdrift.core.thresholds import CONVINCING_DB
from opdrift.core.words import decibels
from opdrift.engine.execute import encoding
from opdrift.engine.execute.encoding import RawOutput
from opdrift.engine.graph import metrics


@dataclass(frozen=True)
class Observed:
    """One sample."""

    inputs: Sequence[Any]
    pytorch: Sequence[Any]
    buffers: dict[int, RawOutput]


@dataclass(frozen=True)
class Explanation:
    cause: str
    summary: str
    evidence: tuple[str, ...] = ()
    covers: int | None = None
    """Another output whose fault this is too."""


@dataclass(frozen=True)
class WrongOutput:
    number: int
    worst: int
    """The sample on which it is furthest off."""
    samples: int
    observe: Callable[[int], Observed]
    exchange: Exchange
    limit: float
    rerun: Callable[[Sequence[Any]], Sequence[Any] | None]
    """PyTorch's outputs on other inputs, if it can give them."""

    def each(self) -> Iterator[Observed]:
        """The worst sample first, since most experiments end there."""
        return map(self.observe, (self.worst, *(index for index in range(self.samples) if index != self.worst)))

    def expected(self, seen: Observed) -> torch.Tensor:
        return metrics.as_tensor(seen.pytorch[self.number])

    def read(self, seen: Observed, source: int | None = None) -> torch.Tensor | None:
        """This output, from its own file or another output's."""
        source = self.number if source is None else source
        return encoding.decoded(seen.buffers[source], self.exchange.outputs[self.number], self.expected(seen).shape)

    def matches(self, expected: Any, actual: Any) -> float | None:
        sqnr = -math.inf if expected is None or actual is None else metrics.sqnr(expected, actual)
        return sqnr if sqnr >= max(self.limit, CONVINCING_DB) else None

    def confirmed(self, pair: Callable[[Observed], tuple[Any, Any]]) -> str | None:
        """If the two tensors match on every sample, how well."""
        worst, values = math.inf, 0
        for seen in self.each():
            expected, actual = pair(seen)
            if (sqnr := self.matches(expected, actual)) is None:
                return None
            worst, values = min(worst, sqnr), values + actual.numel()
        return decibels(worst) if values > 1 else None

    def mended(self, reading: Callable[[Observed], torch.Tensor | None]) -> str | None:
        return self.confirmed(lambda seen: (self.expected(seen), reading(seen)))
