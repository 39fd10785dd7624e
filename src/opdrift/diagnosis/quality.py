"""How much of each output is left after each stage, on the worst sample."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opdrift.diagnosis import metrics
from opdrift.diagnosis.case import Fault, Mismatch
from opdrift.report import MAX_SQNR, Deviation, OutputQuality, Stage, StageQuality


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
                first = next(stage for stage in figures if figures[stage][number] <= sqnr + 3)
                mismatch = Mismatch(metrics.as_tensor(pytorch[number]), metrics.as_tensor(before[number]))
                self._worst = _Worst(sqnr, index, number, mismatch, first)

    def outputs(self) -> tuple[OutputQuality, ...]:
        final, quantized = list(self.stages.values())[-1], self.stages.get("quantize")
        return tuple(OutputQuality(n, sqnr, quantized[n] if quantized else None) for n, sqnr in enumerate(final))

    def by_stage(self, export_db: float | None) -> tuple[StageQuality, ...]:
        later = [StageQuality(s, min(figures, default=MAX_SQNR), self._own[s]) for s, figures in self.stages.items()]
        return (*([] if export_db is None else [StageQuality("export", export_db, export_db)]), *later)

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
