"""Quantization parameters, and where a graph applies them."""

from dataclasses import dataclass

import torch

from opdrift.engine.graph.ir import Graph, Node, Ref
from opdrift.engine.graph.operators import stem

PER_CHANNEL = "quantized_decomposed.dequantize_per_channel.default"

_SIGNED = {torch.uint8: torch.int8, torch.uint16: torch.int16}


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
        if self.low < 0 and integers.dtype in _SIGNED:  # some lowerings call any quantized tensor unsigned
            integers = integers.view(_SIGNED[integers.dtype])
        return (integers.to(torch.float32) - self.zero_point) * self.scale

    def quantize(self, values: torch.Tensor) -> torch.Tensor:
        return ((values * (1 / self.scale)).round() + self.zero_point).clamp(self.low, self.high).to(torch.int32)

    def snap(self, values: torch.Tensor) -> torch.Tensor:
        """The nearest values on the grid."""
        steps = (values * (1 / self.scale)).round().clamp(self.low - self.zero_point, self.high - self.zero_point)
        return steps * self.scale


def dequantized_per_channel(
    integers: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor | None, axis: int, *_: object
) -> torch.Tensor | None:
    """torch's very result without its 64-bit copies of the weight; None where float32 would round otherwise."""
    if integers.itemsize > 2 or not torch.equal(scales.float().to(scales.dtype), scales):
        return None
    shape = [-1 if number == axis % integers.dim() else 1 for number in range(integers.dim())]
    steps = integers.float()
    if zero_points is not None and zero_points.any():
        steps.sub_(zero_points.float().reshape(shape))
    return steps.mul_(scales.float().reshape(shape))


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


def precision_of(graph: Graph) -> str:
    """The precision that a graph's own types say."""
    if not is_quantized(graph):
        half = any(node.spec and node.spec.dtype == torch.float16 for node in graph.calls)
        return "fp16" if half else "fp32"
    activations = [grid.bits for node in graph.calls if node.name in graph.varying and (grid := grid_of(node))]
    if 2 * activations.count(16) <= len(activations):
        return "int8"
    weights = (graph.constants.get(node.reads[0]) for node in graph.calls if is_dequantize(node.target))
    narrow = any(
        w is not None and w.dim() > 1 and w.numel() and int(w.max()) - int(w.min()) in range(8, 16) for w in weights
    )
    return "16a4w" if narrow else "16a8w"


def is_quantized(graph: Graph) -> bool:
    return any(is_conversion(node.target) for node in graph.calls)
