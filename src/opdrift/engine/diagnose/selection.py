"""Which samples of a large set are watched and replayed: those that can show most, whatever their order."""

import math
import statistics
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from opdrift.core.thresholds import ALL_WATCHED, CLEARLY_BETTER_DB, SAME_GRAPH_DB, STANDS_OUT
from opdrift.engine.graph import metrics
from opdrift.engine.graph.ir import Sample

T = TypeVar("T")


@dataclass(frozen=True)
class Summary:
    """The little that is kept of each sample."""

    index: int
    digest: bytes
    """It decides a tie, so that the order of the samples does not."""
    form: tuple[Any, ...]
    """The inputs' number of elements, and then their shapes and strides."""
    branches: frozenset[int]
    extremes: tuple[float, ...]
    """For each input its highest value, and its lowest with the other sign."""
    qualities: tuple[float, ...] = ()
    """For each output two figures in dB, higher for the better: its SQNR, and one of its largest error."""


def form_of(sample: Sample) -> tuple[Any, ...]:
    tensors = [value for value in sample if isinstance(value, torch.Tensor)]
    return sum(each.numel() for each in tensors), *((tuple(each.shape), each.stride()) for each in tensors)


def extremes_of(sample: Sample) -> tuple[float, ...]:
    found: list[float] = []
    for value in (value for value in sample if isinstance(value, torch.Tensor) and not value.is_complex()):
        low, high = map(float, value.float().aminmax()) if value.numel() else (0, 0)
        found += (math.inf, math.inf) if math.isnan(high) else (high, -low)
    return tuple(found)


def qualities_of(model: Sequence[Any], outputs: Sequence[Any]) -> tuple[float, ...]:
    """A few wrong elements of a large output leave its SQNR as it is, and show in the largest error."""
    found: list[float] = []
    for expected, actual in zip(map(metrics.as_tensor, model), map(metrics.as_tensor, outputs), strict=True):
        comparable = expected.shape == actual.shape and expected.numel() and not expected.is_complex()
        peak = float(metrics.difference(expected, actual, torch.float32).max()) if comparable else 0
        found += metrics.sqnr(expected, actual), -20 * math.log10(min(max(peak, 1e-30), 1e30))
    return tuple(found)


def chosen(samples: Sequence[Summary], needed: Collection[int], at_least: int) -> set[int]:
    """The indices of the samples to watch, with the `needed` ones.

    Each kind of reason adds at most `ALL_WATCHED`, spread over all that it applies to.
    """
    ranked = sorted(samples, key=lambda each: each.digest)
    picked = {each.index: each for each in ranked if each.index in needed}

    def add(groups: Iterable[Sequence[Summary]]) -> None:
        """One sample of each group, if none of it is there yet."""
        for group in groups:
            if group and not any(each.index in picked for each in group):
                picked[group[0].index] = group[0]

    if ranked[0].qualities:
        add([_best(ranked, lambda each: -min(each.qualities[::2]))])
    add([each] for each in _spread(list(_standing_out(ranked))))
    branches = sorted({branch for each in ranked for branch in each.branches})
    add([each for each in ranked if branch in each.branches] for branch in branches)
    add([each for each in ranked if each.form == form] for form in _spread(sorted({each.form for each in ranked})))
    places = _spread(range(len(ranked[0].extremes)))
    add(_best(ranked, lambda each, place=place: each.extremes[place]) for place in places)  # type: ignore[misc]
    add([_best(ranked, lambda each: -sum(each.extremes[:2]))])
    others = [each.index for each in ranked if each.index not in picked]
    return {*picked, *others[: max(at_least - len(picked), 0)]}


def _best(samples: Sequence[Summary], figure: Callable[[Summary], float]) -> list[Summary]:
    most = max(map(figure, samples))
    return [each for each in samples if figure(each) == most]


def _standing_out(samples: Sequence[Summary]) -> Iterator[Summary]:
    """Those with an output that is far worse than in most samples, the worst first."""
    short = [0.0] * len(samples)
    for column in zip(*(each.qualities for each in samples), strict=True):
        usual = statistics.median(column)
        margin = max(CLEARLY_BETTER_DB, STANDS_OUT * statistics.median(abs(figure - usual) for figure in column))
        short = [max(so_far, usual - margin - figure) for so_far, figure in zip(short, column, strict=True)]
    for by, each in sorted(zip(short, samples, strict=True), key=lambda pair: -pair[0]):
        # Beside exact outputs, a last bit stands out too.
        if by > 0 and min(each.qualities[::2]) < SAME_GRAPH_DB:
            yield each


def _spread(items: Sequence[T]) -> Sequence[T]:
    """At even steps, from the first to the last."""
    if len(items) <= ALL_WATCHED:
        return items
    return [items[step * (len(items) - 1) // (ALL_WATCHED - 1)] for step in range(ALL_WATCHED)]
