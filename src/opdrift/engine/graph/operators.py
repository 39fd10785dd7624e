"""What opdrift knows about operators: their functions, schemas and kinds. None of it says which are faulty."""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any, Literal

import torch

from opdrift.engine.graph.ir import GETITEM, Graph, Node, Ref

Kind = Literal["move", "linear", "reduce", "resize", "softmax", "norm", "function"]

_RESHAPES = frozenset(
    {"view", "view_as", "_unsafe_view", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
    | {"contiguous", "clone", "detach", "alias", "lift_fresh", "dropout", "feature_dropout", "alpha_dropout"}
)
_MOVES = _RESHAPES | (
    {"permute", "transpose", "t", "numpy_T", "mT", "movedim", "swapaxes", "slice", "select", "narrow", "expand"}
    | {"expand_as", "split", "split_with_sizes", "chunk", "unbind", "cat", "concat", "concatenate", "stack", "repeat"}
    | {"tile", "flip", "roll", "pixel_shuffle", "pixel_unshuffle", "index", "index_select", "gather", "embedding"}
)
_BOOKKEEPING = ("sym_", "choose_qparams", "access_subclass")
_CASTS = frozenset({"to", "_to", "type_as"})
_KINDS: tuple[tuple[Kind, tuple[str, ...]], ...] = (
    ("softmax", ("softmax", "attention")),
    ("norm", ("norm", "var", "std")),
    ("resize", ("upsample", "grid_sampler")),
    ("reduce", ("avg_pool", "mean", "sum", "prod")),
    ("move", ("max_pool", "pad", "relu", "hardtanh", "clamp")),
    ("linear", ("conv", "linear", "mm", "matmul", "einsum", "add", "sub", "mul", "neg", "abs", "max", "min")),
)


def name_of(target: Any) -> str:
    """The text that stands for an FX node's target. An edge operator is named as its ATen one."""
    if not isinstance(target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        target = getattr(target, "_op", target)
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(target)
    return f"{target.__module__}:{target.__name__}"


@functools.cache
def function(target: str) -> Callable[..., Any]:
    module, _, name = target.rpartition(":")
    root: Any = importlib.import_module(module) if module else torch.ops
    found: Callable[..., Any] = functools.reduce(getattr, name.split("."), root)
    return found


def schema(target: str) -> Any:
    """The operator's schema, or None for anything that is not an operator overload."""
    return getattr(function(target), "_schema", None) if target.count(".") == 2 and ":" not in target else None


def stem(target: str) -> str:
    """`aten.view_copy.default` and `aten.relu_.default` as `view` and `relu`."""
    return target.split(".")[1].removesuffix("_").removesuffix("_copy") if "." in target else target


def named_arguments(node: Node) -> dict[str, Any]:
    """The arguments that the node gives, under their names in the schema."""
    names = [argument.name for argument in signature.arguments] if (signature := schema(node.target)) else []
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


@functools.cache
def mutates(target: str) -> bool:
    signature = schema(target)
    alias = signature.arguments[0].alias_info if signature and signature.arguments else None
    return alias is not None and bool(alias.is_write)


def is_view(target: str) -> bool:
    signature = schema(target)
    return target == GETITEM or bool(signature and any(value.alias_info for value in signature.returns))


def is_pointwise(target: str) -> bool:
    return schema(target) is not None and torch.Tag.pointwise in function(target).tags  # type: ignore[attr-defined]


def is_move(target: str) -> bool:
    """Whether every element of the result is an element of the first argument."""
    return target == GETITEM or stem(target) in _MOVES


def in_training_mode(node: Node) -> bool:
    arguments = named_arguments(node)
    return any(arguments.get(flag) is True for flag in ("train", "training")) and arguments.get("p") != 0


def is_computing(node: Node, graph: Graph) -> bool:
    """False for what only renames, reshapes, unpacks, asserts or picks a dynamic scale."""
    name = stem(node.target)
    if not node.is_call or ":" in node.target or "assert" in name or name.startswith(_BOOKKEEPING):
        return False
    if name in _CASTS and isinstance(node.args[0], Ref):
        before = graph.nodes[node.args[0].name].spec
        return before is None or node.spec is None or before.dtype != node.spec.dtype
    return name not in _RESHAPES or in_training_mode(node)


def kind(target: str) -> Kind:
    if is_move(target):
        return "move"
    name = stem(target)
    return next((found for found, parts in _KINDS if any(part in name for part in parts)), "function")


def terms(node: Node, graph: Graph) -> int:
    """About how many numbers are added up for one element of the result."""
    shapes = [spec.shape for name in node.reads if (spec := graph.nodes[name].spec) and math.prod(spec.shape)]
    name, family = stem(node.target), kind(node.target)
    if not shapes or not shapes[0] or node.spec is None:
        return 1
    if "conv" in name and len(shapes) > 1:
        return math.prod(shapes[1][1:])
    if any(part in name for part in ("linear", "mm", "matmul", "einsum")) and family == "linear":
        return max(shape[-1] for shape in shapes if shape)
    if family in ("reduce", "softmax", "norm"):
        return max(math.prod(shapes[0]) // max(math.prod(node.spec.shape), 1), shapes[0][-1])
    return 1
