"""The order of a program's calls, and further calls for a model whose samples leave a write to a buffer unread."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import Graph, Sample

FEWEST_CALLS = 3
"""Of a method with state. A delay line hands a write on to a second buffer before an output shows it."""


@dataclass(frozen=True)
class Turn:
    """The place of one call among those of all methods."""

    position: int
    fresh: bool
    """Whether the program was loaded anew for it."""


def in_turn(counts: Mapping[str, int], start: int = 0) -> dict[str, tuple[Turn, ...]]:
    """An order for so many calls of each method, in which every method directly follows every one, itself included.

    The first method begins. If the calls are too few for that, the later pairs are left out.
    """
    names, order = list(counts), list[str]()
    for number, first in enumerate(names):
        order += [first, *(name for second in names[number + 1 :] for name in (first, second))]
    order += names[:1]
    left, turns = dict(counts), {name: list[Turn]() for name in names}
    positions = itertools.count(start)
    for name in (*order, *(each for each in names for _ in range(counts[each]))):
        if left[name]:
            left[name] -= 1
            turns[name].append(Turn(position := next(positions), position == start))
    return {name: tuple(each) for name, each in turns.items()}


def apart(counts: Mapping[str, int]) -> dict[str, tuple[Turn, ...]]:
    """Each method's calls in a row, on a program that is loaded anew."""
    starts = itertools.accumulate(counts.values(), initial=0)
    return {name: in_turn({name: counts[name]}, start)[name] for name, start in zip(counts, starts, strict=False)}


def calls_needed(methods: int) -> int:
    """Of each method, for all pairs of `in_turn`."""
    return max(FEWEST_CALLS, methods + 1)


def padded(graph: Graph, samples: Sequence[Sample], count: int) -> list[Sample]:
    """The samples, and variations of them up to `count` calls in all, as far as the model can make those in a row."""
    calls = list(samples)
    try:
        for index in range(count):
            sample = calls[index] if index < len(samples) else _varied(samples[index % len(samples)], index)
            run = Interpreter(graph)
            graph = run.after(run.run(sample, wanted=()))
            calls[index : index + 1] = [sample]
    except (RuntimeError, IndexError):  # such as a cache that is full
        pass
    return calls


def _varied(sample: Sample, shift: int) -> Sample:
    """The same floats in other places, so they keep their range. Indices and masks stay as they are."""

    def moved(value: object) -> object:
        if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.isfinite().all()):
            return value
        is_mask = len(value.unique()) <= 2
        return value if is_mask else torch.empty_like(value).copy_(value.flatten().roll(shift).view(value.shape))

    return tuple(map(moved, sample))


def merged(methods: Sequence[tuple[Iterable[Sample], Sequence[Turn]]]) -> Iterator[tuple[int, int, Sample, bool]]:
    """Each call as its method's number, its own number there, its sample, and whether it starts from fresh state.

    Without turns, the methods follow each other and every call is fresh.
    """
    readers = [enumerate(samples) for samples, _ in methods]
    order = sorted((turn.position, number, turn.fresh) for number, (_, turns) in enumerate(methods) for turn in turns)
    for _, number, fresh in order:
        yield number, *next(readers[number]), fresh
    for number, rest in enumerate(readers):
        yield from ((number, index, sample, True) for index, sample in rest)
