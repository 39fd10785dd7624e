"""A graph with one sample, and the ways to make it smaller."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch

from opdrift.engine.graph import extract, operators
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import Graph, Sample, TensorSpec, mapped

_MOST_HELD = 500_000_000
"""Where a graph's values take more bytes, each cut computes those that it needs."""


@dataclass(frozen=True, eq=False)
class Subgraph:
    graph: Graph
    sample: Sample
    synthetic: "dict[str, Synthetic] | None" = None
    """How all its tensors were drawn, in order from seed 0; None if they are the user's."""

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """Constants, then inputs."""
        named = {**self.graph.constants, **{n.name: v for n, v in zip(self.graph.inputs, self.sample, strict=True)}}
        return {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}

    @property
    def ids(self) -> list[str]:
        """Its computing operators."""
        nodes = (node for node in self.graph.calls if operators.is_computing(node, self.graph))
        return list(dict.fromkeys(name for node in nodes for name in node.origin))

    def with_tensors(self, tensors: dict[str, torch.Tensor], graph: Graph | None = None) -> "Subgraph | None":
        """None if the graph does not run on them."""
        graph = graph or self.graph
        graph = replace(graph, constants={name: tensors.get(name, value) for name, value in graph.constants.items()})
        sample = tuple(tensors.get(node.name, value) for node, value in zip(graph.inputs, self.sample, strict=True))
        try:
            values = Interpreter(graph).run(sample)
        except (RuntimeError, IndexError, ValueError, AssertionError):
            return None
        nodes = {name: replace(node, spec=TensorSpec.of(values[name])) for name, node in graph.nodes.items()}
        if any(node.spec and 0 in node.spec.shape for node in nodes.values()):
            return None
        return Subgraph(replace(graph, nodes=nodes), sample)


class SubgraphSource:
    """The exported graph with all its values on one sample, from which subgraphs are cut."""

    def __init__(self, graph: Graph, sample: Sample) -> None:
        self.graph = graph
        self.padded = False
        """Whether a cut also keeps the reshapes and copies before and after its operators. Some faults need them."""
        small = sum(node.spec.nbytes for node in graph.calls if node.spec) <= _MOST_HELD
        self._values = Interpreter(graph).run(sample) if small else None
        self.whole = Subgraph(graph, sample)
        self.ids = self.whole.ids

    def cut(self, ids: Collection[str]) -> Subgraph:
        """The operators, with the reshapes that lie between them."""
        own = [node.name for node in self.graph.calls if not set(node.origin).isdisjoint(ids)]
        passive = {node.name for node in self.graph.calls if not operators.is_computing(node, self.graph)}
        reached = set(own)
        for node in self.graph.ancestors(own, stop=lambda name: name not in passive):
            if not reached.isdisjoint(node.reads) or (self.padded and node.name in self.graph.varying):
                reached.add(node.name)
        for node in self.graph.calls if self.padded else ():
            if node.name in passive and node.spec and not reached.isdisjoint(node.reads):
                reached.add(node.name)
        graph = extract.piece(self.graph, {origin for name in reached for origin in self.graph.nodes[name].origin})
        values = self._values or Interpreter(self.graph).run(self.whole.sample, {node.name for node in graph.inputs})
        return Subgraph(graph, extract.inputs_of(graph, values))

    def around(self, ids: Collection[str], after: bool) -> list[str]:
        """These operators and those that feed them; with `after`, those that read them too."""
        found = set(ids)
        pending = [node for node in self.graph.calls if found.intersection(node.origin)]
        seen = {node.name for node in pending}
        while pending:
            node = pending.pop()
            for other in [*map(self.graph.nodes.__getitem__, node.reads), *self.graph.readers[node.name] * after]:
                if other.is_call and other.name not in seen:
                    seen.add(other.name)
                    found.update(other.origin)
                    pending += [] if operators.is_computing(other, self.graph) else [other]
        return [name for name in self.ids if name in found]


@dataclass(frozen=True)
class Synthetic:
    """A random tensor in the range of a real one. Two digits of each bound give nothing else away."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    low: float
    high: float

    @staticmethod
    def of(tensor: torch.Tensor) -> "Synthetic":
        values = tensor.double().nan_to_num(0, 1e30, -1e30)
        low, high = float(values.min()), float(values.max())
        if tensor.is_floating_point():
            low, high = float(f"{low:.2g}"), float(f"{high:.2g}")
        return Synthetic(tuple(tensor.shape), tensor.dtype, low, high)

    def draw(self, generator: torch.Generator) -> torch.Tensor:
        if self.dtype.is_floating_point:
            return torch.empty(self.shape).uniform_(self.low, self.high, generator=generator).to(self.dtype)
        return torch.randint(int(self.low), int(self.high) + 1, self.shape, generator=generator).to(self.dtype)

    def source(self) -> str:
        """The expression that draws the same from torch's own generator."""
        shape = list(self.shape)
        if self.dtype.is_floating_point:
            text = f"torch.empty({shape}).uniform_({self.low:g}, {self.high:g})"
        else:
            text = f"torch.randint({int(self.low)}, {int(self.high) + 1}, {shape})"
        return text if self.dtype in (torch.float32, torch.int64) else f"{text}.to({self.dtype})"


def synthesized(subgraph: Subgraph, ranges: dict[str, Synthetic]) -> Subgraph | None:
    generator = torch.Generator().manual_seed(0)
    plans = {name: replace(ranges[name], shape=tuple(tensor.shape)) for name, tensor in subgraph.tensors.items()}
    drawn = subgraph.with_tensors({name: plan.draw(generator) for name, plan in plans.items()})
    return drawn and replace(drawn, synthetic=plans)


def size(subgraph: Subgraph) -> tuple[int, int]:
    """What "smaller" means."""
    return len(subgraph.ids), sum(math.prod(tensor.shape) for tensor in subgraph.tensors.values())


def extents(subgraph: Subgraph) -> list[tuple[str, int]]:
    """The axes that may be shortened, the longest first."""
    if any(operators.is_foreign(node.target) for node in subgraph.graph.calls):
        return []  # such a kernel may read past the end of a tensor that it did not expect
    axes = [(name, axis) for name, tensor in subgraph.tensors.items() for axis in range(tensor.dim())]
    return sorted(axes, key=lambda found: -subgraph.tensors[found[0]].shape[found[1]])


def shortened(subgraph: Subgraph, name: str, axis: int, length: int) -> Subgraph | None:
    """Cut one axis: alone, or with all axes of its length, or with the equal integer arguments too."""
    tensors, old = subgraph.tensors, subgraph.tensors[name].shape[axis]

    def swap(item: Any) -> Any:
        return length if type(item) is int and item == old else item

    alone = {name: tensors[name].narrow(axis, 0, length).clone()}
    alike = {key: t[tuple(slice(swap(size)) for size in t.shape)].clone() for key, t in tensors.items()}
    nodes = {key: replace(node, args=mapped(node.args, swap)) for key, node in subgraph.graph.nodes.items()}
    ways = ((alone, None), (alike, None), (alike, replace(subgraph.graph, nodes=nodes)))
    return next(filter(None, (subgraph.with_tensors(changed, graph) for changed, graph in ways)), None)
