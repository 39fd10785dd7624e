"""What the partitioners of several backends need alike."""

from collections.abc import Callable
from typing import Any

from torch import fx


def decompose_too(partitioner: Any, unwanted: Callable[[fx.Node], bool]) -> Any:
    """Stop the partitioner from preserving operators that it will not get: the CPU has no kernels for them."""
    preserve = partitioner.ops_to_not_decompose

    def fewer(program: Any) -> tuple[Any, Callable[[fx.Node], bool]]:
        operators, wanted = preserve(program)
        return operators, lambda node: not unwanted(node) and (wanted is None or wanted(node))

    partitioner.ops_to_not_decompose = fewer
    return partitioner
