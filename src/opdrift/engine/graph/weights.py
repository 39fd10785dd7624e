"""Large weights of linear layers, some rows at a time. To widen or dequantize one whole costs more than its layer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from opdrift.engine.graph import operators
from opdrift.engine.graph.ir import Graph, Node, Ref

LINEAR = "aten.linear.default"

_DEQUANTIZE = "torchao.dequantize_affine.default"
_LARGE = 500_000
"""In elements."""
_BLOCK = 1 << 18
"""The elements of a block, which should fit a core's cache."""


@dataclass(frozen=True)
class Packed:
    """A weight that is yet to be dequantized: the arguments for that."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.args[0].shape)

    def __getitem__(self, rows: slice) -> torch.Tensor:
        integers, block, *parameters = self.args[:4]
        own = (each if each is None else each.reshape(len(integers), -1)[rows] for each in parameters)
        found: torch.Tensor = operators.function(_DEQUANTIZE)(
            integers[rows], block, *own, *self.args[4:], **self.kwargs
        )
        return found


def packed(node: Node, graph: Graph, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Packed | None:
    """The node's result, if that is a large weight which has scales for each row and which only linear layers read."""
    if node.target != _DEQUANTIZE or node.name in graph.varying or len(args) < 4 or not _is_large(args[0]):
        return None
    own = Ref(node.name)
    as_weight = all(r.target == LINEAR and r.args[1] == own and r.args[0] != own for r in graph.readers[node.name])
    return Packed(args, kwargs) if as_weight and args[1][0] == 1 and own not in graph.outputs else None


def whole(value: Any) -> Any:
    return value[:] if isinstance(value, Packed) else value


def in_blocks(weight: Any, wide: torch.dtype | None) -> bool:
    return isinstance(weight, Packed) or (_is_large(weight) and wide not in (None, weight.dtype))


def linear(widened: Callable[[Any], Any], given: torch.Tensor, weight: Any, bias: Any = None) -> torch.Tensor:
    given, (rows, columns) = widened(given), weight.shape
    # A long input is read once for each block, so it gets as many rows as it has itself.
    step = max(_BLOCK // columns, given.numel() // columns, 1)
    blocks = (slice(start, start + step) for start in range(0, rows, step))
    parts = (widened((weight[block], None if bias is None else bias.expand(rows)[block])) for block in blocks)
    return torch.cat([torch.nn.functional.linear(given, *part) for part in parts], -1)


def _is_large(weight: Any) -> bool:
    return isinstance(weight, torch.Tensor) and weight.dim() == 2 and weight.numel() >= _LARGE
