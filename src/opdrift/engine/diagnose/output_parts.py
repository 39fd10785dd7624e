"""The parts of an output that are judged on their own, since its largest values carry its SQNR.

They are the operands of a concatenation that reaches it, all but its outliers, and each of its small channels.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opdrift.core.report import MAX_SQNR
from opdrift.core.thresholds import FAR_LARGER, PART_MARGIN_DB, SMALL_CHANNEL_DB, WITHOUT_OUTLIERS_DB
from opdrift.engine.graph import metrics, operators
from opdrift.engine.graph.interpreter import Interpreter, Values
from opdrift.engine.graph.ir import OBSERVER, Graph, Node, Ref, Sample, mapped, refs

_JOINS = frozenset({"cat", "concat", "concatenate", "stack", "hstack", "vstack"})
_FEWEST = 4
_MOST_CHANNELS = 32
_ALIVE = 0.4


@dataclass(frozen=True)
class Part:
    mask: torch.Tensor
    operand: str = ""
    name: str = "output {}"
    """Takes the output's number."""
    most_db: float = math.inf

    def limit(self, min_sqnr: float) -> float:
        return min(min_sqnr, max(self.most_db, min_sqnr - PART_MARGIN_DB))

    def sqnr(self, expected: torch.Tensor, actual: torch.Tensor) -> float:
        if expected.shape != actual.shape:
            return -MAX_SQNR
        return metrics.sqnr(expected[self.mask], actual[self.mask])


def whole(expected: torch.Tensor) -> Part:
    return Part(torch.ones(expected.shape, dtype=torch.bool))


def small_parts(expected: Any) -> list[Part]:
    if not (isinstance(expected, torch.Tensor) and expected.is_floating_point() and expected.numel() > _FEWEST):
        return []
    values = expected.float().nan_to_num(0, 0, 0)
    if values.min() >= 0 and values.max() <= 1:
        return []  # among probabilities, the small ones are meant to count for little
    found, far = [], outliers(values)
    if far is not None:
        found.append(Part(~far, name="output {} without its outliers", most_db=WITHOUT_OUTLIERS_DB))
    for axis in sorted({1, values.dim() - 1}) if values.dim() > 1 else ():
        found += _small_channels(values, axis)
    return found


def least_sqnr(expected: Any, actual: Any) -> float:
    """Of the output as a whole, and without its outliers."""
    rest = (part.sqnr(expected, actual) for part in small_parts(expected) if part.most_db == WITHOUT_OUTLIERS_DB)
    return min([metrics.sqnr(expected, actual), *rest])


def outliers(values: torch.Tensor) -> torch.Tensor | None:
    """The elements above an empty stretch of sizes, if they are the fewer or, as in masks, of a few sizes only."""
    sizes = values.float().nan_to_num(0, 0, 0).abs()
    octaves = torch.frexp(sizes[sizes > 0]).exponent.unique().tolist()
    for lower, upper in itertools.pairwise(octaves):
        if 2.0 ** (upper - lower + 1) < FAR_LARGER:
            continue
        far: torch.Tensor = sizes.double() >= 2.0 ** (upper - 1)
        large, rest = sizes[far], sizes[~far]
        apart = large.min() >= FAR_LARGER * rest.max() and rest.count_nonzero() >= _FEWEST
        levels = len((10 * (large.double() / large.min()).log()).round().unique()) if apart else 0
        if apart and (len(large) <= rest.count_nonzero() or levels <= min(_FEWEST, max(len(large) // _FEWEST, 1))):
            return far
    return None


def _small_channels(values: torch.Tensor, axis: int) -> list[Part]:
    rows = values.movedim(axis, 0).flatten(1).double()
    if rows.shape[1] < _FEWEST:
        return []
    peaks, spreads = rows.abs().amax(1), rows.std(1)
    small = (peaks * FAR_LARGER <= peaks.max()) & (spreads * FAR_LARGER < spreads.max())
    # A channel that a ReLU has all but switched off holds no signal to lose.
    chosen = (small & ((rows != 0).double().mean(1) >= _ALIVE)).nonzero().flatten().tolist()
    shape = [-1 if number == axis else 1 for number in range(values.dim())]
    indices = torch.arange(len(rows)).reshape(shape).expand(values.shape)
    if len(rows) <= _MOST_CHANNELS:
        masks = {f"index {n} of axis {axis} of output {{}}": indices == n for n in chosen}
    elif 4 * len(chosen) >= len(rows):  # among many channels, a few weak ones are usual
        masks = {f"the small part of axis {axis} of output {{}}": torch.isin(indices, torch.tensor(chosen))}
    else:
        masks = {}
    return [Part(mask, name=name, most_db=SMALL_CHANNEL_DB) for name, mask in masks.items()]


def needs_pooling(expected: Any, actual: Any) -> bool:
    """Whether one sample has too few values to show a lost channel, as with a batch of one."""
    if not (isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor) and expected.shape == actual.shape):
        return False
    return expected.is_floating_point() and expected.dim() > 0 and 0 < expected.numel() < _FEWEST * expected.shape[-1]


def lost_channels(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> list[Part]:
    """Of an output that `needs_pooling`, from the expected and actual values of several samples of one shape."""
    shape = pairs[0][0].shape
    # A repeated sample is no further evidence: any one of its values can lie near zero.
    rows = torch.cat([torch.stack(side).reshape(-1, shape[-1]) for side in zip(*pairs, strict=True)], 1).unique(dim=0)
    right, own = rows.chunk(2, 1)
    channels = (part for part in small_parts(right) if part.most_db == SMALL_CHANNEL_DB)
    return [
        replace(part, mask=part.mask[-1].expand(shape), name=part.name.replace("axis 1", "the last axis"))
        for part in channels
        if part.sqnr(right, own) < SMALL_CHANNEL_DB
    ]


def worst_part(expected: Any, actual: Any, min_sqnr: float) -> tuple[Part, float] | None:
    """The small part that falls shortest of its limit, if any does, with its SQNR."""
    figures = [(part, part.sqnr(expected, actual)) for part in small_parts(expected)]
    short = [(part, sqnr) for part, sqnr in figures if sqnr < part.limit(min_sqnr)]
    return min(short, key=lambda pair: pair[1] - pair[0].limit(min_sqnr), default=None)


def _path(graph: Graph, output: str) -> list[Node]:
    def carries(name: str) -> bool:
        node = graph.nodes[name]
        lone = sum(read in graph.varying for read in node.reads) == 1
        return node.is_call and (_moves(node) or (lone and operators.is_pointwise(node.target)))

    return graph.ancestors([output], stop=lambda name: not carries(name)) if carries(output) else []


def needed_for_parts(graph: Graph, output: str) -> set[str]:
    return {name for node in _path(graph, output) for name in (node.name, *node.reads)}


def joined_parts(graph: Graph, values: Values, output: str) -> Iterator[Part]:
    path = _path(graph, output)
    for position, join in enumerate(path):
        if operators.stem(join.target) not in _JOINS:
            continue
        operands = [ref.name for ref in refs(join.args[0])]
        marks = {name: torch.full_like(values[name], n + 1, dtype=torch.float32) for n, name in enumerate(operands)}
        marked = _follow(graph, values, path[position:], marks).get(output)
        if not isinstance(marked, torch.Tensor):
            continue
        for number, name in enumerate(operands):
            if name in graph.varying and (mask := marked == number + 1).any():
                yield Part(mask, name)


def operands(graph: Graph, sample: Sample) -> list[tuple[int, Part]]:
    """The `joined_parts` of all outputs, with their numbers. The graph is run only if there are any."""
    named = [(number, output.name) for number, output in enumerate(graph.outputs) if isinstance(output, Ref)]
    joined = [(n, name) for n, name in named if any(operators.stem(e.target) in _JOINS for e in _path(graph, name))]
    if not joined:
        return []
    values = Interpreter(graph).run(sample, {each for _, name in joined for each in needed_for_parts(graph, name)})
    return [(number, part) for number, name in joined for part in joined_parts(graph, values, name)]


def _moves(node: Node) -> bool:
    return node.target == OBSERVER or operators.is_move(node.target) or operators.stem(node.target) in _JOINS


def _follow(graph: Graph, values: Values, path: list[Node], operands: Values) -> Values:
    """Send the operands' marks along the path in place of their values."""

    def blank(item: object) -> object:
        return torch.zeros_like(item) if isinstance(item, torch.Tensor) and item.is_floating_point() else item

    interpreter = Interpreter(graph, torch.float32)
    marks = {path[0].name: interpreter.run_nodes(path[:1], {**values, **operands})[path[0].name]}
    for node in path[1:]:
        if not (read := [name for name in node.reads if name in marks]):
            continue
        if _moves(node):
            others = {name: mapped(values[name], blank) for name in node.reads}
            marks[node.name] = interpreter.run_nodes([node], others | marks)[node.name]
        else:
            marks[node.name] = marks[read[0]].expand_as(values[node.name])
    return marks
