"""Whether two graphs came of the same steps."""

import math
from collections import Counter
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from opdrift.engine.graph.ir import Graph, Ref, mapped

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
    one, other = _leaves(first), _leaves(second)
    return len(one) == len(other) and all(map(_close, one, other))


def _leaves(graph: Graph) -> list[Any]:
    """Each operator, then its arguments: a constant's value, or the place of what is computed."""
    calls = [node for node in graph.calls if "assert" not in node.target]
    places = {node.name: number for number, node in enumerate((*graph.inputs, *calls))}

    def known(item: Any) -> Any:
        return graph.constants.get(item.name, places.get(item.name)) if isinstance(item, Ref) else item

    found: list[Any] = tree_leaves([(node.target, mapped((node.args, dict(node.kwargs)), known)) for node in calls])
    return [*found, *tree_leaves(mapped(graph.outputs, known))]


def _close(one: Any, other: Any) -> bool:
    if torch.is_tensor(one) and torch.is_tensor(other):
        # Such a scale can move a bias by one step.
        steps = int(one.dtype == torch.int32)
        same_kind = (one.shape, one.dtype) == (other.shape, other.dtype)
        return same_kind and (
            torch.equal(one, other) or torch.allclose(one.double(), other.double(), _LAST_BITS, steps)
        )
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=_LAST_BITS)
    return type(one) is type(other) and bool(one == other)
