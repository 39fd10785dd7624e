"""How many numbers an operator adds up for one element of its result. Rounding grows with that."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from opdrift.engine.graph import operators
from opdrift.engine.graph.ir import Graph, Node, Ref, mapped

Shape = tuple[int, ...]

# The argument whose last axis a product sums over, by its place in the schema.
_PRODUCTS = dict.fromkeys(("linear", "mm", "bmm", "mv", "dot", "inner", "matmul"), 0) | dict.fromkeys(
    ("addmm", "baddbmm", "addmv"), 1
)


def terms(node: Node, graph: Graph) -> int:
    def shaped(item: Any) -> Any:
        spec = graph.nodes[item.name].spec if isinstance(item, Ref) else None
        return spec.shape if spec else item

    family, words = operators.kind(node.target), operators.words(node.target)
    if family not in ("linear", "reduce", "softmax", "norm") or not node.target.startswith("aten."):
        return 1
    given = mapped(operators.named_arguments(node), shaped)
    result = node.spec.shape if node.spec else ()
    if not given:
        return 1
    count = (
        _of_product(operators.stem(node.target), given, result) if family == "linear" else _of_sum(words, given, result)
    )
    return max(count, 1)


def _of_product(name: str, given: Mapping[str, Any], result: Shape) -> int:
    operands: list[Any] = list(given.values())
    if "conv" in name and (weight := given.get("weight")):
        if "transpose" in name or given.get("transposed"):
            return int(weight[0] // given.get("groups", 1) * math.prod(weight[2:]))
        return int(math.prod(weight[1:]))
    if name in _PRODUCTS:
        return int(math.prod(operands[_PRODUCTS[name]][-1:]))
    if name == "addbmm":
        return int(operands[1][0] * operands[1][-1])
    if name == "bilinear":
        return int(math.prod(given["weight"][1:]))
    if name == "tensordot":
        return math.isqrt(math.prod(operands[0]) * math.prod(operands[1]) // max(math.prod(result), 1))
    return _of_einsum(*operands[:2]) if name == "einsum" else 1


def _of_einsum(equation: str, shapes: Sequence[Shape]) -> int:
    left, arrow, kept = equation.replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for letters, shape in zip(left.split(","), shapes, strict=True):
        before, _, after = letters.partition("...")
        for letter, size in (*zip(before, shape, strict=False), *zip(after[::-1], shape[::-1], strict=False)):
            sizes[letter] = max(size, sizes.get(letter, 1))
    return math.prod(
        size for letter, size in sizes.items() if (letter not in kept if arrow else left.count(letter) > 1)
    )


def _of_sum(words: frozenset[str], given: Mapping[str, Any], result: Shape) -> int:
    shape: Shape = next(iter(given.values()))
    # In eval mode, a batch norm only scales and shifts. `cartesian_prod` takes a list, and adds nothing.
    if not shape or "batch" in words or not isinstance(shape, tuple) or not isinstance(shape[0], int):
        return 1
    if "attention" in words:
        return int(max(shape[-1], *given.get("key", shape)[-2:]))
    if "normalized_shape" in given:
        return math.prod(size if isinstance(size, int) else 1 for size in given["normalized_shape"])
    if "group" in words:
        return int(math.prod(shape[1:]) // given.get("num_groups", given.get("group", 1)))
    if "instance" in words:
        return math.prod(shape[2:])
    if "kernel_size" in given:
        # One size stands for all pooled axes.
        sides = [size for size in given["kernel_size"] if isinstance(size, int)]
        return math.prod(sides * max(len(shape) - 2, 1) if len(sides) == 1 else sides)
    if "pool" in words:
        return math.prod(-(-size // max(made, 1)) for size, made in zip(shape, result, strict=False))
    axes = given.get("dim")
    return math.prod(shape[axis] for axis in ([axes] if isinstance(axes, int) else axes or range(len(shape))))
