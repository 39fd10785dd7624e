"""Runs a segment with every value moved that a backend may round differently."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from opdrift.diagnosis.case import Segment
from opdrift.graph import operators
from opdrift.graph.interpreter import Interpreter
from opdrift.graph.ir import Graph, Node
from opdrift.graph.quantization import Grid, before_conversions, grid_of, is_dequantize, is_quantize

_RANDOM_TRIALS = 4
# The input times a gate between 0 and 1. A gate such as 1 + erf(x) cancels, so its rounding scales with the input.
_GATED = frozenset({"gelu", "silu", "mish", "hardswish"})

Pattern = Callable[[torch.Tensor], torch.Tensor]
"""Gives each element a direction between -1 and 1."""


class Nudged(Interpreter):
    """Moves every float by the roundoff, and every integer that was quantized inside the segment by one."""

    def __init__(
        self,
        graph: Graph,
        segment: Segment,
        pattern: Pattern,
        roundoff: float,
        fused: bool,
        unrounded: Mapping[str, Any],
    ) -> None:
        super().__init__(graph, torch.float64)
        self._fused = fused
        self._unrounded = unrounded
        self._segment = segment
        self._pattern = pattern
        self._roundoff = roundoff

    def nudge(self, value: Any) -> Any:
        if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
            return value
        value = value.double()
        # The tiny term breaks ties between zeros.
        return value + self._pattern(value) * (value.abs().nan_to_num(0, 0, 0) * self._roundoff + 1e-300)

    def call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        value = super().call(node, args, kwargs)
        return value + self.nudge(args[0]) - args[0] if operators.stem(node.target) in _GATED else value

    def keep(self, node: Node, value: Any) -> Any:
        # Between two CPU operators, a lowering may drop the quantization and hand the float on.
        if is_dequantize(node.target) and (source := before_conversions(self.graph, node.name).name) in self._unrounded:
            return self.nudge(self._unrounded[source])
        if node.name == self._segment.end or operators.is_move(node.target):
            return value
        if is_quantize(node.target) and (grid := grid_of(node)) and self._rounds_anew(node):
            return (value + self._pattern(value).round()).clamp(grid.low, grid.high).to(value.dtype)
        # A backend may choose a dynamic scale in another way, say for each row, and so round every element anew.
        if is_quantize(node.target) and grid_of(node) is None and node.name in self.graph.varying:
            limits = torch.iinfo(value.dtype)
            return (value + self._pattern(value).round()).clamp(limits.min, limits.max).to(value.dtype)
        return self.nudge(value)

    def _rounds_anew(self, node: Node) -> bool:
        """False for the quantizer before the segment's result and, unless it is fused away, for an input's."""
        source = self.graph.nodes[node.reads[0]]
        if source.name in self._segment.inputs:
            return self._fused
        return not operators.is_move(source.target) and self.graph.nodes[self._segment.end].reads != (node.name,)


def off_grid(tensor: torch.Tensor, grid: Grid) -> bool:
    return bool(((grid.snap(tensor) - tensor).abs() > grid.scale / 8).any())


def patterns() -> Iterator[Pattern]:
    generator = torch.Generator().manual_seed(0)
    for sign in (1.0, -1.0):
        yield lambda tensor, sign=sign: torch.full(tensor.shape, sign)  # type: ignore[misc]
        yield lambda tensor, sign=sign: torch.linspace(sign, -sign, tensor.numel()).reshape(tensor.shape)  # type: ignore[misc]
    for _ in range(_RANDOM_TRIALS):
        yield lambda tensor: torch.randint(2, tensor.shape, generator=generator) * 2.0 - 1
