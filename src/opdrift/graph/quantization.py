"""Quantization parameters, and where a graph applies them."""

from dataclasses import dataclass

import torch

from opdrift.graph.ir import Graph, Node, Ref
from opdrift.graph.operators import stem


@dataclass(frozen=True)
class Grid:
    """The values that a tensor with one scale and zero point can take."""

    scale: float
    zero_point: int
    low: int
    high: int

    @property
    def range(self) -> tuple[float, float]:
        return (self.low - self.zero_point) * self.scale, (self.high - self.zero_point) * self.scale

    @property
    def bits(self) -> int:
        return 8 if self.high - self.low < 256 else 16

    def dequantize(self, integers: torch.Tensor) -> torch.Tensor:
        return (integers.to(torch.float32) - self.zero_point) * self.scale

    def snap(self, values: torch.Tensor) -> torch.Tensor:
        """The nearest values on the grid."""
        steps = (values * (1 / self.scale)).round().clamp(self.low - self.zero_point, self.high - self.zero_point)
        return steps * self.scale


def is_quantize(target: str) -> bool:
    return not target.startswith("aten.") and stem(target).startswith("quantize_")


def is_dequantize(target: str) -> bool:
    return not target.startswith("aten.") and stem(target).startswith("dequantize_")


def is_conversion(target: str) -> bool:
    return is_quantize(target) or is_dequantize(target)


def grid_of(node: Node) -> Grid | None:
    """The grid of a static per-tensor quantize or dequantize node."""
    if not (is_conversion(node.target) and stem(node.target).endswith("_per_tensor")):
        return None
    parameters = node.args[1:5]
    return None if any(isinstance(value, Ref) for value in parameters) else Grid(*parameters)


def grid_after(graph: Graph, name: str) -> Grid | None:
    """The one grid on which all readers see this value, if there is one."""
    node = graph.nodes[name]
    if is_dequantize(node.target):
        return grid_of(node)
    readers = [reader for reader in graph.readers[name] if "assert" not in reader.target]
    grids = {grid_of(reader) if is_quantize(reader.target) else None for reader in readers}
    return grids.pop() if len(grids) == 1 and Ref(name) not in graph.outputs else None


def before_conversions(graph: Graph, name: str) -> Node:
    """The node whose result this value is, once quantizing and dequantizing are set aside."""
    node = graph.nodes[name]
    while is_conversion(node.target):
        node = graph.nodes[node.reads[0]]
    return node


def is_quantized(graph: Graph) -> bool:
    return any(is_conversion(node.target) for node in graph.calls)
