"""How the task's measures and the program's costs changed from one check to another."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from opdrift.bundle import intervals
from opdrift.core import words
from opdrift.core.errors import BadInput
from opdrift.core.recipe import from_flags
from opdrift.core.report import Measure, Report
from opdrift.core.thresholds import ROUNDING_ERROR

_STANDARD_ERRORS = 1.96
"""Chance moves a figure further than so many in one comparison of 20, and half of those for the better."""


@dataclass(frozen=True)
class Allowed:
    """By how much the second check may be worse. None sets no limit on a cost."""

    max_drop: float | None = None
    max_size_growth: float | None = None
    max_cycles_growth: float | None = None
    """These two are in per cent."""
    max_more_on_cpu: int | None = None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None and not limit >= 0:
                raise BadInput(f"{name} is {limit}. Give a limit of 0 or more.")

    @property
    def of_costs(self) -> tuple[float | None, ...]:
        return self.max_size_growth, self.max_cycles_growth, self.max_more_on_cpu

    @staticmethod
    def of(limits: Mapping[str, Any]) -> "Allowed":
        return from_flags(Allowed, limits, "allowed")


@dataclass(frozen=True)
class FigureChange:
    name: str
    before: float
    after: float
    allowed: float | None
    """How far it may move for the worse. None if that, or which way is worse, is not known."""
    worse: bool
    """Whether it moved further."""


def measures(before: Report, after: Report) -> Iterator[FigureChange]:
    """Those that both checks took, for a goal or not."""
    new, at_most = taken(after), {each.measure.name: each.at_most for each in (*before.goal, *after.goal)}
    for name, old in ((name, old) for name, old in taken(before).items() if name in new):
        falls = at_most.get(name, name in (words.KL, words.PERPLEXITY) if words.is_own(old) else None)
        chance = None if falls is None else _chance(old, new[name])
        if chance is not None:  # figures that hardly vary would fail on a last digit
            chance = max(chance, ROUNDING_ERROR * abs(old.target))
        loss = (new[name].target - old.target) * (1 if falls else -1)
        yield FigureChange(name, old.target, new[name].target, chance, chance is not None and loss > chance)


def taken(report: Report) -> dict[str, Measure]:
    return {each.name: each for each in (*report.measures, *(limit.measure for limit in report.goal))}


def _chance(old: Measure, new: Measure) -> float | None:
    """How far two sets of samples of one kind can make it differ."""
    widths = [(each.interval[1] - each.interval[0]) / 2 for each in (old, new) if each.interval]
    if len(widths) == 2:
        return math.hypot(*widths)
    if not (old.count and new.count and (words.is_share(old) or old.name == words.TOP_TOKEN)):
        # Figures that are all alike, as a perfect score's are, have no interval of their own.
        alike = all(each.count >= intervals.FEWEST and each.worst == each.target for each in (old, new))
        return math.sqrt(2) * widths[0] if widths else 0.0 if alike else None
    share = (old.target * old.count + new.target * new.count) / (old.count + new.count)
    return _STANDARD_ERRORS * math.sqrt(max(share * (1 - share), 0) * (1 / old.count + 1 / new.count))


def costs(before: Report, after: Report, allowed: Allowed) -> Iterator[FigureChange]:
    """Those that both checks know."""
    for (name, old), new, limit in zip(_costs(before).items(), _costs(after).values(), allowed.of_costs, strict=True):
        if old is not None and new is not None:
            most = limit if limit is None or name == ON_CPU else old * limit / 100
            yield FigureChange(name, old, new, most, most is not None and new - old > most)


def unknown_costs(before: Report, after: Report, allowed: Allowed) -> list[str]:
    """Those that have a limit, and that a check does not know."""
    known = {each.name for each in costs(before, after, allowed)}
    return [
        name
        for name, limit in zip(_costs(before), allowed.of_costs, strict=True)
        if limit is not None and name not in known
    ]


SIZE, CYCLES, ON_CPU = "bytes of the .pte", "estimated NPU cycles", "operators on the CPU"


def _costs(report: Report) -> dict[str, float | None]:
    cycles = sum(operator.metrics.get("cycles", 0) for operator in report.operators)
    on_cpu = sum(operator.on_cpu for operator in report.operators) if report.operators else None
    return {SIZE: report.size_bytes, CYCLES: cycles or None, ON_CPU: on_cpu}


def in_words(change: FigureChange) -> str:
    digits = ",.0f" if change.name in (SIZE, CYCLES, ON_CPU) else ".4g"
    if change.before == change.after:
        return f"{change.name} stayed at {change.after:{digits}}"
    return f"{change.name} went from {change.before:{digits}} to {change.after:{digits}}"
