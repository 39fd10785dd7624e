"""The user's goal as a test of simulated outputs on the calibration data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opdrift.bundle import goals, measures
from opdrift.bundle.measures import Measures, Outputs
from opdrift.core.errors import BadInput
from opdrift.core.job import Settings
from opdrift.core.recipe import Goal
from opdrift.core.report import MAX_SQNR, Report
from opdrift.engine.diagnose.artifact_writer import numpy_typed
from opdrift.engine.diagnose.noise.quant_sim import FloatReference, Score

# A share of a few predictions moves in large steps, so a measure must hold with this much more noise.
_MARGIN_DB = 1.0


@dataclass(frozen=True)
class Objective:
    min_sqnr: float | None
    goal: Goal | None
    means: Measures
    samples: int
    """How many the proof has."""
    least_mean_db: float = -MAX_SQNR
    """It rises when a build that passed in simulation fails its proof."""

    @staticmethod
    def of(settings: Settings, means: Measures, before: Report) -> "Objective":
        """Labels and sample numbers belong to the samples, so limits that need them are put in other terms."""
        goal = settings.goal
        # With other outputs beside the one that the goal measures, the search holds them all to the SQNR.
        min_sqnr = (
            settings.tolerances.min_sqnr
            if goal is None or not all(goal.judges(o.index) for o in before.outputs)
            else None
        )
        for limit in before.goal:
            if goal and limit.measure.pytorch is not None:  # each changed prediction may be one that was right
                kept = min(1.0, 1 - (limit.measure.pytorch - limit.bound))
                goal = replace(goal, min_agreement=max(kept, goal.min_agreement or 0), top_k=1)
        function = means.function if means.function and not measures.needs_sample(means.function) else None
        return Objective(min_sqnr, goal, Measures(function=function), before.samples)

    def is_met(self, float_reference: FloatReference, outputs: Sequence[Sequence[Any]], score: Score) -> bool:
        # Of 16 calibration samples, the second worst is about as bad as the worst of 6 others will be.
        worst = score.by_sample[max(0, (len(score.by_sample) + 1) // (self.samples + 1) - 1)]
        if score.mean_db < self.least_mean_db or (self.min_sqnr is not None and worst < self.min_sqnr):
            return False

        def pairs() -> Iterator[tuple[Outputs, Outputs]]:
            for expected, actual in zip(float_reference.expected, outputs, strict=True):
                sides = [(e, a) for e, a in zip(expected, actual, strict=True) if isinstance(e, torch.Tensor)]
                yield _arrays(_louder(e, a) for e, a in sides), _arrays(e for e, _ in sides)

        try:
            found = goals.limits(self.goal, self.means, pairs) if self.goal else ()
        except BadInput:  # the user's function may need more than the calibration data gives it
            return False
        return not isinstance(found, str) and all(limit.met for limit in found)


def _louder(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    """The output with its noise raised by the margin."""
    if not expected.is_floating_point() or expected.shape != actual.shape:
        return actual
    return torch.where(expected.isfinite(), expected + (actual - expected) * 10 ** (_MARGIN_DB / 20), actual)


def _arrays(tensors: Iterator[torch.Tensor]) -> Outputs:
    return tuple(numpy_typed(tensor).numpy() for tensor in tensors)
