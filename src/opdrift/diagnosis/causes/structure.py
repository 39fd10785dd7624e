"""Hypotheses about what the segment does as a whole: an operator left out, another layout, lost state."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from opdrift.diagnosis.causes.suspect import Hypothesis, Suspect, invoke
from opdrift.graph import operators
from opdrift.graph.interpreter import Interpreter
from opdrift.graph.ir import Node, Ref

_HIGHEST_RANK = 4


def left_out(suspect: Suspect) -> Iterator[Hypothesis]:
    for node in suspect.nodes:
        if operators.is_computing(node, suspect.graph):
            claim = f"as if {operators.stem(node.target)} were left out"
            yield suspect.suppose("operator-dropped", claim, node, lambda given: next(iter(given.values())))


def other_layouts(suspect: Suspect) -> Iterator[Hypothesis]:
    for node in suspect.nodes:
        for name, value in operators.named_arguments(node).items():
            spec = suspect.graph.nodes[value.name].spec if isinstance(value, Ref) else None
            for order in _orders(len(spec.shape) if spec else 0):
                claim = f"as if the memory of `{name}` had its axes in the order {list(order)}"
                yield suspect.suppose("layout", claim, node, partial(_reading, node, name, order))
    expected = suspect.mismatch.expected
    for order in _orders(expected.dim()):
        claim = f"right, but stored with its axes in the order {list(order)}"
        yield Hypothesis("layout", claim, partial(_stored, expected, order))


def _orders(rank: int) -> Iterator[tuple[int, ...]]:
    return itertools.islice(itertools.permutations(range(rank)), 1, None if rank <= _HIGHEST_RANK else 1)


def _stored(tensor: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    return tensor.permute(order).reshape(tensor.shape)


def _reading(node: Node, name: str, order: tuple[int, ...], given: dict[str, Any]) -> Any:
    return invoke(node.target, {**given, name: _stored(given[name], order)})


def lost_state(suspect: Suspect) -> Iterator[Hypothesis]:
    graph = suspect.graph
    for name in set(graph.state).intersection(suspect.segment.nodes):
        emptied = replace(graph, constants={**graph.constants, name: torch.zeros_like(graph.constants[name])})
        interpreter = Interpreter(emptied, suspect.judge.wide(suspect.segment))
        claim = f"as if the buffer {name.removeprefix('b_')} began at zero"
        yield Hypothesis("state", claim, partial(suspect.run, interpreter))
