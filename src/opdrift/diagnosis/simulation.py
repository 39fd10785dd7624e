"""Runs the prepared graph with only some of its scale groups quantized."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from opdrift.graph.interpreter import Interpreter
from opdrift.graph.ir import OBSERVER, Graph, Node
from opdrift.recording.data import ScaleGroup

Effect = Literal["both", "rounding", "clipping"]

_FEW = 8


def quantized(tensor: torch.Tensor, group: ScaleGroup, effect: Effect = "both") -> torch.Tensor:
    shape = [-1 if group.axis is not None and axis == group.axis % tensor.dim() else 1 for axis in range(tensor.dim())]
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
    return replace(group, scale=torch.tensor(scale), zero_point=torch.tensor(group.low - round(low / scale)), axis=None)


def most_harmful(groups: list[int], quality: Callable[[list[int]], float]) -> int:
    """Noise adds up, so the worst group lies in the half that is worse on its own."""
    while len(groups) > _FEW:
        groups = min(groups[: len(groups) // 2], groups[len(groups) // 2 :], key=quality)
    return min(groups, key=lambda group: quality([group]))


class Simulation(Interpreter):
    def __init__(
        self, graph: Graph, groups: Sequence[ScaleGroup | None], active: Collection[int], effect: Effect = "both"
    ) -> None:
        super().__init__(graph)
        self._groups, self._active, self._effect = groups, active, effect

    def call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if node.target == OBSERVER and args[1] in self._active and (group := self._groups[args[1]]):
            return quantized(args[0], group, self._effect) if args[0].is_floating_point() else args[0]
        return super().call(node, args, kwargs)
