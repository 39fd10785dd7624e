"""What it explains that a backend chooses a dynamic scale in another way than the reference, say for each row."""

from typing import Any

import torch

from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import Graph, Node
from opdrift.engine.graph.quantization import grid_of, is_dequantize, is_quantize

# Noise passes this many standard deviations at one element in ten billion.
_DEVIATIONS = 6.5
# With fewer elements at an index, its noise cannot be told from chance.
_FEWEST_POOLED = 32


def is_dynamic(node: Node, graph: Graph) -> bool:
    return is_quantize(node.target) and grid_of(node) is None and node.name in graph.varying


class Unrounded(Interpreter):
    """Leaves dynamically quantized tensors in float."""

    packs = True

    def call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        undone = is_dequantize(node.target) and args[0].is_floating_point()
        return args[0] if undone or is_dynamic(node, self.graph) else super().call(node, args, kwargs)


def likely_bound(noise: torch.Tensor) -> torch.Tensor:
    """How large another draw of this rounding noise can be at each element.

    Its size depends on the channel's weights and on the row, so it is pooled at each index of each axis.
    """
    power = noise.nan_to_num(0, 0, 0).square()
    if power.numel() < _FEWEST_POOLED or not (mean := power.mean()):
        return torch.zeros_like(power)
    loudest = mean.expand(power.shape)
    for axis, size in enumerate(power.shape):
        if 1 < size <= power.numel() // _FEWEST_POOLED:
            others = [other for other in range(power.dim()) if other != axis]
            loudest = loudest * (power.mean(others, keepdim=True) / mean).clamp(min=1)
    return _DEVIATIONS * loudest.sqrt()
