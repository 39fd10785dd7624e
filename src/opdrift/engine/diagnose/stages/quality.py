"""How much of each output is left after each stage, and whether exposing the intermediate tensors changed that."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from opdrift.core.report import MAX_SQNR, Deviation, OutputQuality, Stage, StageQuality
from opdrift.core.thresholds import ABOUT_EQUAL_DB
from opdrift.engine.diagnose import metrics
from opdrift.engine.diagnose.case import Fault, Mismatch


@dataclass(frozen=True)
class _Worst:
    sqnr_db: float
    sample: int
    output: int
    mismatch: Mismatch
    stage: Stage
    """The stage that took the most."""


class Quality:
    def __init__(self) -> None:
        self.stages: dict[Stage, list[float]] = {}
        """Each output against PyTorch."""
        self._own: dict[Stage, float] = {}
        self._worst: _Worst | None = None

    def add(self, index: int, pytorch: list[Any], outputs: Mapping[Stage, list[Any]]) -> None:
        before, figures = pytorch, {}
        for stage, after in outputs.items():
            figures[stage] = list(map(metrics.sqnr, pytorch, after))
            self.stages[stage] = list(map(min, self.stages.get(stage, figures[stage]), figures[stage]))
            self._own[stage] = min(self._own.get(stage, MAX_SQNR), metrics.worst_sqnr(before, after))
            before = after
        for number, sqnr in enumerate(figures[stage]):
            if self._worst is None or sqnr < self._worst.sqnr_db:
                # The first stage that left the output about as bad as it ends.
                first = next(stage for stage in figures if figures[stage][number] <= sqnr + ABOUT_EQUAL_DB)
                mismatch = Mismatch(metrics.as_tensor(pytorch[number]), metrics.as_tensor(before[number]))
                self._worst = _Worst(sqnr, index, number, mismatch, first)

    def outputs(self) -> tuple[OutputQuality, ...]:
        final, quantized = list(self.stages.values())[-1], self.stages.get("quantize")
        return tuple(OutputQuality(n, sqnr, quantized[n] if quantized else None) for n, sqnr in enumerate(final))

    def by_stage(self) -> tuple[StageQuality, ...]:
        return tuple(StageQuality(s, min(each, default=MAX_SQNR), self._own[s]) for s, each in self.stages.items())

    def unlocated(self, min_sqnr: float) -> list[Fault]:
        """For an output that is wrong although no operator is."""
        worst = self._worst
        if worst is None or worst.sqnr_db >= min_sqnr:
            return []
        summary = f"Output {worst.output} keeps {worst.sqnr_db:.1f} dB, though no operator that was compared is wrong."
        evidence = ("Either small errors add up, or the fault lies where nothing could be compared.",)
        deviation = Deviation("relative", None, worst.sqnr_db)
        if worst.mismatch.expected.shape == worst.mismatch.actual.shape:
            deviation = metrics.distance(worst.mismatch.expected, worst.mismatch.actual)
        return [Fault(worst.stage, (), summary, deviation, worst.sample, worst.mismatch, evidence=evidence)]


class Watching:
    def __init__(self) -> None:
        self.sqnr_db: float | None = None
        """Of a plain run's outputs against the watched run's; None until one was compared."""

    def saw(self, sqnr_db: float) -> None:
        self.sqnr_db = sqnr_db if self.sqnr_db is None else min(sqnr_db, self.sqnr_db)

    @property
    def state(self) -> Literal["unchanged", "changed", "not-checked"]:
        if self.sqnr_db is None:
            return "not-checked"
        return "unchanged" if self.sqnr_db == MAX_SQNR else "changed"

    @property
    def notes(self) -> tuple[str, ...]:
        if self.state != "changed":
            return ()
        return (f"Exposing the intermediate tensors changed the result: a plain run agrees to {self.sqnr_db:.1f} dB.",)
