"""How many products an operator adds up for one element of its result."""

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

    if operators.kind(node.target) != "linear" or not node.target.startswith("aten."):
        return 1
    given, result = mapped(operators.named_arguments(node), shaped), node.spec.shape if node.spec else ()
    return max(_of_product(operators.stem(node.target), given, result), 1) if given else 1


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
