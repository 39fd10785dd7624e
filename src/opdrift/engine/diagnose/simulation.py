"""Runs a prepared graph with chosen scales applied, as converting it would."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import OBSERVER, Graph, Node
from opdrift.engine.record.data import ScaleGroup

Effect = Literal["both", "rounding", "clipping", "copying"]
Scales = Mapping[int, ScaleGroup]
"""The scale groups that are applied, by index. The tensors of any other stay in float."""


def quantized(tensor: torch.Tensor, group: ScaleGroup, effect: Effect = "both", rows: bool = True) -> torch.Tensor:
    """A dynamic scale is found for each row, as in XNNPACK's linear layers, or else for each item of the batch."""
    if effect == "copying" or not tensor.numel():
        return tensor.clone()
    if group.block:
        return quantized(group.in_channels(tensor), replace(group, block=0), effect).reshape(tensor.shape)
    if group.dynamic:
        axes = [-1] if rows or tensor.dim() < 2 else list(range(1, tensor.dim()))
        low, high = tensor.amin(axes, keepdim=True).clamp(max=0), tensor.amax(axes, keepdim=True).clamp(min=0)
        scale = ((high - low) / (group.high - group.low)).clamp(min=torch.finfo(tensor.dtype).tiny)
        zero_point = group.low - (low / scale).round()
    else:
        axis = None if group.axis is None else group.axis % tensor.dim()
        shape = [-1 if number == axis else 1 for number in range(tensor.dim())]
        scale, zero_point = group.scale.reshape(shape), group.zero_point.reshape(shape)
    steps = tensor / scale
    if effect != "clipping":
        steps.round_()
    if effect != "rounding":
        # What lies less than a step outside the range is lost to the coarse steps, not to the range's end.
        margin = effect == "clipping"
        steps.clamp_(group.low - zero_point - int(margin), group.high - zero_point + int(margin))
    return steps.mul_(scale).to(tensor.dtype)


def refitted(group: ScaleGroup, tensors: Sequence[torch.Tensor]) -> ScaleGroup:
    """The group with the range that these tensors span."""
    low, high = min(0.0, *(float(t.min()) for t in tensors)), max(0.0, *(float(t.max()) for t in tensors))
    scale = (high - low) / (group.high - group.low) or 1.0
    return replace(
        group, scale=torch.tensor(scale), zero_point=torch.tensor(group.low - round(low / scale)), axis=None, block=0
    )


class Simulation(Interpreter):
    """Runs the prepared graph with only some of its scale groups quantized."""

    def __init__(self, graph: Graph, scales: Scales, effect: Effect = "both") -> None:
        super().__init__(graph)
        self._scales, self._effect = scales, effect

    def call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if node.target == OBSERVER and (group := self._scales.get(args[1])) and args[0].is_floating_point():
            rows = not (group.dynamic and any("conv" in reader.target for reader in self.graph.readers[node.name]))
            return quantized(args[0], group, self._effect, rows)
        return super().call(node, args, kwargs)
