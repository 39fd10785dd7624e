"""How each scale's values lie in its range: the range itself, the clipped share, and a histogram."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch

from opdrift.core.report import Histogram
from opdrift.engine.diagnose.noise.quant_sim import QuantSim
from opdrift.engine.graph import operators
from opdrift.engine.record.data import ScaleGroup

_BINS = 64


class RangeUsage(NamedTuple):
    range: tuple[float, float] | None
    clipped: float
    histogram: Histogram | None


def of_scales(sim: QuantSim, plotted: Collection[int]) -> dict[int, RangeUsage]:
    spans = {index: _span(torch.stack(ends)) for index, ends in sim.extremes(plotted).items()}
    bins = {index: torch.zeros(_BINS, dtype=torch.float64) for index in spans}
    outside, counts = Counter[int](), Counter[int]()
    for index, value in _tensors(sim):
        outside[index] += _clipped(value, sim.scales[index])
        counts[index] += value.numel()
        if index in spans:
            bins[index] += value.double().histc(_BINS, *spans[index])
    histograms = {index: Histogram(*spans[index], tuple(map(int, bins[index]))) for index in spans}
    return {
        index: RangeUsage(_range(group), float(f"{outside[index] / max(counts[index], 1):.3g}"), histograms.get(index))
        for index, group in sim.scales.items()
    }


def _tensors(sim: QuantSim) -> Iterator[tuple[int, torch.Tensor]]:
    """In float, on each sample. A weight counts once, and a tensor that only moves another's values not at all."""
    for number, values in enumerate(sim.runs({})):
        for index, (first, *others) in sim.members.items():
            if not (number and index in sim.weights):
                computed = (m for m in others if operators.kind(sim.graph.nodes[m.reads[0]].target) != "move")
                yield from ((index, values[member.name]) for member in (first, *computed))


def _span(ends: torch.Tensor) -> tuple[float, float]:
    """It holds zero, as every range does."""
    low, high = min(0.0, float(ends.min())), max(0.0, float(ends.max()))
    return low, high if high > low else 1.0


def _clipped(value: torch.Tensor, group: ScaleGroup) -> int:
    if group.dynamic or not value.numel():
        return 0
    rows = (
        group.in_channels(value).movedim(group.axis or 0, 0).reshape(group.scale.numel(), -1) if value.dim() else value
    )
    steps = (rows / group.scale.reshape(-1, 1)).round_() + group.zero_point.reshape(-1, 1)
    # A symmetric range reaches half a step beyond its last integer.
    return int(((steps < group.low - 1) | (steps > group.high + 1)).sum())


def _range(group: ScaleGroup) -> tuple[float, float] | None:
    ends = ((end - group.zero_point) * group.scale.double() for end in (group.low, group.high))
    low, high = (float(f"{float(pick(end)):.4g}") for pick, end in zip((torch.min, torch.max), ends, strict=True))
    return None if group.dynamic or not abs(low) + abs(high) < float("inf") else (low, high)
