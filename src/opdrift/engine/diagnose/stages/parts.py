"""The parts of an output: one for each operand of a concatenation that reaches it."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from opdrift.engine.graph import operators
from opdrift.engine.graph.interpreter import Interpreter, Values
from opdrift.engine.graph.ir import OBSERVER, Graph, Node, mapped, refs

_JOINS = frozenset({"cat", "concat", "concatenate", "stack", "hstack", "vstack"})


@dataclass(frozen=True)
class Part:
    operand: str
    mask: torch.Tensor


def _path(graph: Graph, output: str) -> list[Node]:
    def carries(name: str) -> bool:
        node = graph.nodes[name]
        lone = sum(read in graph.varying for read in node.reads) == 1
        return node.is_call and (_moves(node) or (lone and operators.is_pointwise(node.target)))

    return graph.ancestors([output], stop=lambda name: not carries(name)) if carries(output) else []


def needed_for_parts(graph: Graph, output: str) -> set[str]:
    return {name for node in _path(graph, output) for name in (node.name, *node.reads)}


def parts(graph: Graph, values: Values, output: str) -> Iterator[Part]:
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
                yield Part(name, mask)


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
