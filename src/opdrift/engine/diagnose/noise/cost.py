"""How much arithmetic a graph does at each width, and how large its weights are."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from opdrift.core.report import Cost
from opdrift.engine.graph import operators, sums
from opdrift.engine.graph.ir import CONSTANT, DELEGATE, OBSERVER, Graph, Node
from opdrift.engine.graph.quantization import is_conversion, is_dequantize
from opdrift.engine.record.data import ScaleGroup

FLOAT = 32
_FUSED = ("relu", "hardtanh")
_WIDTHS = {8: "8-bit", 16: "16-bit", FLOAT: "float"}


@dataclass(frozen=True)
class Work:
    """What the graph does for one exported operator."""

    bits: int
    """Of the widest activation that its main piece reads."""
    macs: int
    elements: int
    """Those that it writes."""
    stored: int
    """The elements of the constants that it reads."""


def macs(node: Node, graph: Graph) -> int:
    elements = math.prod(node.spec.shape) if node.spec else 0
    if "attention" in operators.words(node.target) and (key := graph.nodes[node.reads[:2][-1]].spec):
        return 2 * elements * key.shape[-2]
    terms = sums.terms(node, graph)
    return elements * terms if terms > 1 else 0


def on_cpu(lowered: Graph) -> int:
    """The multiply-accumulates and the elements written outside the delegates, quantizing included."""
    own = (n for n in lowered.calls if n.name in lowered.varying and operators.is_computing(n, lowered))
    return sum(
        macs(node, lowered) + math.prod(node.spec.shape) for node in own if node.spec and node.target != DELEGATE
    )


class CostCounter:
    """Of a converted graph, or of a prepared one with its scale groups."""

    def __init__(self, graph: Graph, groups: Sequence[ScaleGroup | None] = ()) -> None:
        self._graph, self._groups = graph, groups
        pieces: dict[str, list[Work]] = {}
        for node in graph.calls:
            if (
                node.origin
                and node.name in graph.varying
                and node.name in graph.live
                and (widths := self._widths(node))
            ):
                elements = math.prod(node.spec.shape) if node.spec and operators.is_computing(node, graph) else 0
                constants = (graph.nodes[name].spec for name in node.reads if name not in graph.varying)
                stored = sum(math.prod(spec.shape) for spec in constants if spec)
                pieces.setdefault(node.origin[0], []).append(Work(max(widths), macs(node, graph), elements, stored))
        self.work: Mapping[str, Work] = {
            name: Work(
                max(each, key=lambda piece: (piece.macs, piece.elements)).bits,
                sum(piece.macs for piece in each),
                sum(piece.elements for piece in each),
                sum(piece.stored for piece in each),
            )
            for name, each in pieces.items()
        }

    def cost(self) -> Cost:
        done, counted = Counter[int](), Counter[int]()
        for work in self.work.values():
            done[work.bits] += work.macs
            counted[work.bits] += bool(work.elements)
        done_by_width, counted_by_width = (
            {name: each[bits] for bits, name in _WIDTHS.items()} for each in (done, counted)
        )
        return Cost(done_by_width, counted_by_width, sum(self._weight_bytes()))

    def _widths(self, node: Node) -> list[int]:
        """Those of the activations that the node reads; float if it only reads rounded ones and gives no such one."""
        graph = self._graph
        read = [each for name in node.reads if (each := graph.nodes[name]).spec and each.spec.dtype.is_floating_point]
        widths = [self._bits(each) for each in read if each.name in graph.varying]
        weights = [self._bits(each) for each in read if each.name not in graph.varying]
        widths = widths or weights  # an embedding reads integers and its table
        # A layer may keep its bias in float, and be fused with a ReLU after it.
        if operators.stem(node.target) in _FUSED and widths == [FLOAT] and read[0].origin:
            return self._widths(read[0]) or widths
        if macs(node, graph) and weights:
            return widths if min(weights) < FLOAT else [FLOAT]
        while len(readers := graph.readers[node.name]) == 1 and operators.stem(readers[0].target) in _FUSED:
            node = graph.readers[node.name][0]
        rounded = any(reader.target == OBSERVER or is_conversion(reader.target) for reader in graph.readers[node.name])
        in_floats = node.spec is not None and node.spec.dtype.is_floating_point
        return [FLOAT] if widths and (FLOAT in weights or (in_floats and not rounded)) else widths

    def _bits(self, node: Node) -> int:
        return min(width for width in _WIDTHS if width >= self._stored_bits(node))

    def _stored_bits(self, node: Node) -> int:
        if node.target == OBSERVER:
            bits = group.bits if (group := self._groups[node.args[1]]) else FLOAT
        elif is_dequantize(node.target):
            given = operators.named_arguments(node)
            bits = (given.get("quant_max", 127) - given.get("quant_min", -128)).bit_length()
        else:
            bits = FLOAT
        return min(width for width in (4, *_WIDTHS) if width >= min(bits, FLOAT))

    def _weight_bytes(self) -> Iterator[int]:
        graph = self._graph
        for node in (n for n in graph.nodes.values() if n.target == CONSTANT and n.name in graph.live):
            value, readers = graph.constants[node.name], graph.readers[node.name]
            # Scales and zero points are left out, since a prepared graph has none yet.
            if isinstance(value, torch.Tensor) and not all(
                is_conversion(r.target) and r.reads[0] != node.name for r in readers
            ):
                # A weight that is tied to an embedding may be stored twice, rounded and not.
                rounds = (
                    r.reads[0] == node.name and (r.target == OBSERVER or is_conversion(r.target)) for r in readers
                )
                sizes = {
                    self._stored_bits(r) if rounded else 8 * value.itemsize
                    for r, rounded in zip(readers, rounds, strict=True)
                }
                yield value.numel() * sum({min(size, 8 * value.itemsize) for size in sizes}) // 8
