"""The order of one operator's cases: each next one tries the most that is new, among those likely to be delegated."""

import math
import statistics
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence

from opdrift.core.survey import NEIGHBOURS, CaseVerdict, Drawn, Neighbours, Planned

PROMISE: Mapping[Neighbours, float] = {place: 2 / (1 + index / 4) for index, place in enumerate(NEIGHBOURS)}
"""What the first use of these neighbours is worth, where a sample with only new values is worth 1."""
_FAILED_ALONE, _LACKING = 0.05, 0.15
_LEAST = 0.1


class Covering:
    def __init__(self, cases: Iterable[Planned]) -> None:
        self.waiting = {case.id: case for case in cases}
        self._tried = Counter[Hashable]()
        self._passed, self._failed = Counter[Hashable](), Counter[Hashable]()
        """By the number of a sample, and by its suspects."""
        self._best: tuple[float, Planned] | None = None

    def best(self, promise: Mapping[Neighbours, float] = PROMISE) -> tuple[float, Planned]:
        """The next case, after what it is worth."""
        if self._best is None:
            rated = ((self._worth(case, promise[case.neighbours]), case) for case in self.waiting.values())
            self._best = max(rated, key=lambda pair: pair[0])
        return self._best

    def take(self, case: Planned) -> Planned:
        self._best = None
        self._tried.update(_covered(case))
        return self.waiting.pop(case.id)

    def note(self, case: Planned, verdict: CaseVerdict) -> None:
        self._best = None
        traits = [case.drawn.number, *_suspects(case.drawn)]
        idle = verdict in ("refused", "unsupported")
        if verdict in ("right", "lossy"):
            self._passed.update(traits)
        elif idle or case.neighbours == "alone":
            self._failed.update(traits)
        if idle and case.neighbours != "constants":
            self._tried.subtract(_covered(case))

    def _worth(self, case: Planned, promise: float) -> float:
        sample, place = case.drawn, case.neighbours
        values = list(sample.arguments.items())
        own = self._news(values) + self._news([_branch(sample)]) + _LEAST / (1 + self._tried[sample.number])
        beside = self._news([(value, place) for value in values]) or _LEAST
        return (own + promise * beside / (1 + self._tried[place])) * self._chance(case) / sample.rarity

    def _news(self, traits: Sequence[Hashable]) -> float:
        """One new value may bring a fault on, so it is worth half as much as all."""
        new = sum(not self._tried[trait] for trait in traits)
        return new and (1 + new / len(traits)) / 2

    def _chance(self, case: Planned) -> float:
        """That the sample is delegated and right alone. Only then can neighbours tell something."""
        sample = case.drawn
        if self._passed[sample.number]:
            return 1
        # A partitioner may take with constants what it has refused without.
        if self._failed[sample.number] and (case.neighbours != "constants" or self._tried["constants"]):
            return _FAILED_ALONE
        traits = _suspects(sample)
        rates = [(self._passed[each] + 1) / (self._passed[each] + self._failed[each] + 1) for each in traits]
        return math.sqrt(min(rates) * statistics.fmean(rates)) * (_LACKING if sample.lacking else 1)


def _suspects(sample: Drawn) -> list[Hashable]:
    """What a backend may refuse: the operator, the value of an argument, or that an argument is given at all."""
    values = sample.arguments.items()
    return [sample.operator, *values, *((name, value == "None") for name, value in values)]


def _branch(sample: Drawn) -> Hashable:
    """A backend's code branches on which arguments are given, and on its switches and modes."""
    switches = sample.arguments.items()
    return frozenset((name, value) for name, value in switches if value in ("None", "True", "False") or "'" in value)


def _covered(case: Planned) -> list[Hashable]:
    values, place = case.drawn.arguments.items(), case.neighbours
    # Large values hide a small argument, such as an epsilon.
    own = () if place == "large" else (case.drawn.number, _branch(case.drawn), *values)
    return [place, *own, *((value, place) for value in values)]
