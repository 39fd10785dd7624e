"""Whether two graphs came of the same steps."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from opdrift.engine.graph.ir import Graph, Ref, mapped
from opdrift.engine.graph.quantization import is_dequantize

# The last bits of a sum depend on threads and on alignment in memory, and so do those of a calibrated scale.
_LAST_BITS = 1e-5


def operators_of(graph: Graph) -> Counter[str]:
    """With their plain arguments."""

    def unnamed(argument: object) -> object:
        return None if isinstance(argument, Ref) else argument

    return Counter(
        repr((n.target, mapped((n.args, n.kwargs), unnamed))) for n in graph.calls if "assert" not in n.target
    )


def equal_but_for_last_bits(first: Graph, second: Graph) -> bool:
    one, other = list(_leaves(first)), list(_leaves(second))
    return len(one) == len(other) and all(_close(a, b, scaled) for (a, scaled), (b, _) in zip(one, other, strict=True))


def _leaves(graph: Graph) -> Iterator[tuple[Any, bool]]:
    """Each operator and its arguments, with whether it dequantizes. What is computed is given by its place."""
    calls = [node for node in graph.calls if "assert" not in node.target]
    places = {node.name: number for number, node in enumerate((*graph.inputs, *calls))}

    def known(item: Any) -> Any:
        return graph.constants.get(item.name, places.get(item.name)) if isinstance(item, Ref) else item

    for target, arguments in [*((node.target, (node.args, dict(node.kwargs))) for node in calls), ("", graph.outputs)]:
        yield from ((leaf, is_dequantize(target)) for leaf in (target, *tree_leaves(mapped(arguments, known))))


def _close(one: Any, other: Any, scaled: bool) -> bool:
    if torch.is_tensor(one) and torch.is_tensor(other):
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        steps = int(scaled and one.dtype == torch.int32)  # such a scale can move a bias by one step
        return torch.equal(one, other) or torch.allclose(one.double(), other.double(), _LAST_BITS, steps)
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=_LAST_BITS)
    return type(one) is type(other) and bool(one == other)
