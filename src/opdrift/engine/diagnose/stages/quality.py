"""How much of each output is left after each stage."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from opdrift.core.report import MAX_SQNR, OutputQuality, Stage, StageQuality
from opdrift.core.thresholds import ABOUT_EQUAL_DB
from opdrift.engine.diagnose import metrics
from opdrift.engine.diagnose.case import Fault, Mismatch
from opdrift.engine.diagnose.stages import parts


class Quality:
    def __init__(self, min_sqnr: float) -> None:
        self.stages: dict[Stage, list[float]] = {}
        """Each output against PyTorch."""
        self.worst_samples: dict[int, tuple[float, int]] = {}
        """For each output, its lowest SQNR after the last stage, and the sample that has it."""
        self._min_sqnr = min_sqnr
        self._own: dict[Stage, float] = {}
        self._pool = parts.Pool()
        self._unlike: dict[int, str] = {}
        self._worst: dict[int, tuple[float, Fault]] = {}
        """By output, with the decibels by which it misses its limit."""
        self.waived: Callable[[int], bool] = lambda output: False

    def add(self, index: int, pytorch: list[Any], outputs: Mapping[Stage, list[Any]]) -> None:
        before = pytorch
        for stage, after in outputs.items():
            figures = list(map(metrics.sqnr, pytorch, after))
            self.stages[stage] = list(map(min, self.stages.get(stage, figures), figures))
            self._own[stage] = min(self._own.get(stage, MAX_SQNR), metrics.worst_sqnr(before, after))
            before = after
        for number, expected in enumerate(pytorch if outputs else ()):
            stages = {stage: metrics.as_tensor(after[number]) for stage, after in outputs.items()}
            self._judge(index, number, metrics.as_tensor(expected), stages)

    def _judge(self, index: int, number: int, expected: torch.Tensor, stages: Mapping[Stage, torch.Tensor]) -> None:
        actual = list(stages.values())[-1]
        part, sqnr = parts.whole(expected), metrics.sqnr(expected, actual)
        self.worst_samples[number] = min((sqnr, index), self.worst_samples.get(number, (sqnr, index)))
        pooled = self._pool.lost(number, expected, actual)
        if sqnr >= self._min_sqnr:
            part, sqnr = parts.worst_part(expected, actual, self._min_sqnr, pooled) or (part, sqnr)
        loss = f"keeps {sqnr:.1f} dB"
        if found := sqnr <= -MAX_SQNR and metrics.unlike(expected, actual):
            self._unlike[number] = f"{found.actual} where PyTorch {found.expected}"
            loss = f"has {self._unlike[number]}"
        if (short := part.limit(self._min_sqnr) - sqnr) <= self._worst.get(number, (0,))[0]:
            return
        # The first stage that left it about as bad as it ends.
        stage = next(stage for stage, value in stages.items() if part.sqnr(expected, value) <= sqnr + ABOUT_EQUAL_DB)
        summary = f"{part.name.format(number).capitalize()} {loss}, though no operator that was compared is wrong."
        evidence = ("Either small errors add up, or the fault lies where nothing could be compared.",)
        deviation = replace(metrics.distance(expected, actual), sqnr_db=sqnr)
        fault = Fault(
            stage, (), summary, deviation, index, Mismatch(expected, actual), evidence=() if found else evidence
        )
        self._worst[number] = short, fault

    def outputs(self, method: str) -> tuple[OutputQuality, ...]:
        final, quantized = next(reversed(self.stages.values()), []), self.stages.get("quantize")
        return tuple(
            OutputQuality(
                n, sqnr, quantized[n] if quantized else None, method, self._unlike.get(n), self.worst_samples[n][1]
            )
            for n, sqnr in enumerate(final)
        )

    def by_stage(self) -> tuple[StageQuality, ...]:
        return tuple(StageQuality(s, min(each, default=MAX_SQNR), self._own[s]) for s, each in self.stages.items())

    def unlocated(self) -> list[Fault]:
        """For an output that is wrong although no operator is."""
        left = (each for n, each in self._worst.items() if not (each[1].stage == "quantize" and self.waived(n)))
        return [fault for _, fault in sorted(left, key=lambda each: -each[0])[:1]]
