"""What opdrift knows about operators: their functions, schemas and kinds. None of it says which are faulty."""

import functools
import importlib
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

import torch

from opdrift.engine.graph.ir import GETITEM, Graph, Node, OperatorName, Ref, mapped, refs, resolved

Kind = Literal["move", "linear", "reduce", "resize", "softmax", "norm", "function"]

LAYERS = ("linear", "conv1d", "conv2d", "conv3d")
"""The operators whose weights a recipe can change."""
GATES = {"hardswish": "hardsigmoid", "silu": "sigmoid"}
"""Each of these functions is its argument times a gate."""

_OPERATORS = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
_RESHAPES = frozenset(
    {"view", "view_as", "_unsafe_view", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
    | {"contiguous", "clone", "detach", "alias", "lift_fresh", "dropout", "feature_dropout", "alpha_dropout"}
)
_MOVES = _RESHAPES | (
    {"permute", "transpose", "t", "numpy_T", "mT", "movedim", "swapaxes", "slice", "select", "narrow", "expand"}
    | {"expand_as", "split", "split_with_sizes", "chunk", "unbind", "cat", "concat", "concatenate", "stack", "repeat"}
    | {"tile", "flip", "roll", "pixel_shuffle", "pixel_unshuffle", "index", "index_select", "gather", "embedding"}
)
_BOOKKEEPING = ("sym_", "item", "_local_scalar_dense", "choose_qparams", "access_subclass")
_CASTS = frozenset({"to", "_to", "type_as"})
# By the words of an operator's name, without a suffix such as `2d`. The first kind that has one of them counts.
_KINDS: dict[Kind, str] = {
    "softmax": "softmax attention",
    "norm": "norm renorm var std",
    "resize": "upsample sampler",
    "reduce": "avg mean nanmean sum nansum prod cumsum cumprod logsumexp logcumsumexp",
    "linear": "conv convolution linear bilinear mm bmm addmm addbmm baddbmm mv addmv dot inner matmul tensordot einsum "
    "add sub subtract rsub mul multiply addcmul neg negative abs leaky prelu amax amin maximum minimum",
    "move": "pool pad relu relu6 hardtanh clamp clip",
}
# They have torch's tag for random operators, but draw nothing outside training.
_RANDOM_IN_TRAINING = frozenset({"dropout", "attention", "lstm", "gru", "rnn", "rrelu"})


def is_operator(value: object) -> bool:
    """Whether it is one of torch's operators, or of the edge dialect's."""
    return isinstance(value, _OPERATORS) or (callable(value) and isinstance(getattr(value, "_op", None), _OPERATORS))


def name_of(target: Any) -> str:
    """The text that stands for an FX node's target. An edge operator is named as its ATen one."""
    if not isinstance(target, _OPERATORS):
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


def arguments(node: Node, values: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What the node's function is called with."""

    def real(item: Any) -> Any:
        if isinstance(item, OperatorName):
            return function(item.target)
        return values[item.name] if isinstance(item, Ref) else item

    return mapped(node.args, real), mapped(dict(node.kwargs), real)


@functools.cache
def schema(target: str) -> Any:
    """The operator's schema, or None for anything that is not an operator overload."""
    return getattr(function(target), "_schema", None) if target.count(".") == 2 and ":" not in target else None


@functools.cache
def stem(target: str) -> str:
    """`aten.view_copy.default` and `aten.relu_.default` as `view` and `relu`."""
    return target.split(".")[1].removesuffix("_").removesuffix("_copy") if "." in target else target


def named_arguments(node: Node) -> dict[str, Any]:
    """The arguments that the node gives, under their names in the schema."""
    names = [argument.name for argument in signature.arguments] if (signature := schema(node.target)) else []
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def call_key(node: Node, graph: Graph) -> str:
    """Equal for calls of one operator with the same arguments, on tensors of the same shapes and types."""
    specs = {name: graph.nodes[name].spec for name in node.reads}
    return repr((node.target, resolved((node.args, dict(node.kwargs)), specs)))


@functools.cache
def mutates(target: str) -> bool:
    signature = schema(target)
    alias = signature.arguments[0].alias_info if signature and signature.arguments else None
    return alias is not None and bool(alias.is_write)


def written(node: Node) -> list[str]:
    """The values that the node changes in place. A custom operator, or `out=`, may change any of its arguments."""
    signature, given = schema(node.target), named_arguments(node)
    changed = (a.name for a in (signature.arguments if signature else ()) if a.alias_info and a.alias_info.is_write)
    return [ref.name for name in changed for ref in refs(given.get(name))]


def is_foreign(target: str) -> bool:
    """Whether it runs a kernel that is not PyTorch's. Such a one may end the process over a dtype that it lacks."""
    namespace = target.partition(".")[0] if ":" not in target else "aten"
    return namespace not in ("aten", "prims", "higher_order", "torchao", "quantized_decomposed") or (
        target.startswith("higher_order.auto_functionalized")
    )


@functools.cache
def is_view(target: str) -> bool:
    signature = schema(target)
    return target == GETITEM or bool(signature and any(value.alias_info for value in signature.returns))


@functools.cache
def is_pointwise(target: str) -> bool:
    return schema(target) is not None and torch.Tag.pointwise in function(target).tags  # type: ignore[attr-defined]


def is_move(target: str) -> bool:
    """Whether every element of the result is an element of the first argument."""
    return target == GETITEM or stem(target) in _MOVES


def is_cast(target: str) -> bool:
    return stem(target) in _CASTS


TRAINING_FLAGS = ("train", "training")


def in_training_mode(node: Node) -> bool:
    arguments = named_arguments(node)
    if arguments.get("running_mean", True) is None:  # without running statistics, a norm is the same in either mode
        return False
    return any(arguments.get(flag) is True for flag in TRAINING_FLAGS) and arguments.get("p") != 0


def is_computing(node: Node, graph: Graph) -> bool:
    """False for what only renames, reshapes, unpacks, asserts or picks a dynamic scale."""
    name = stem(node.target)
    if not node.is_call or ":" in node.target or "assert" in name or name.startswith(_BOOKKEEPING):
        return False
    if name in _CASTS and isinstance(node.args[0], Ref):
        before = graph.nodes[node.args[0].name].spec
        return before is None or node.spec is None or before.dtype != node.spec.dtype
    return name not in _RESHAPES or in_training_mode(node)


@functools.cache
def words(target: str) -> frozenset[str]:
    return frozenset(re.sub(r"\dd$", "", word) for word in stem(target).split("_"))


@functools.cache
def kind(target: str) -> Kind:
    if is_move(target):
        return "move"
    other: Kind = "linear" if stem(target) in ("max", "min") else "function"
    return next((found for found, names in _KINDS.items() if words(target).intersection(names.split())), other)


@functools.cache
def is_random(target: str) -> bool:
    seeded = schema(target) is not None and torch.Tag.nondeterministic_seeded in function(target).tags  # type: ignore[attr-defined]
    return seeded and words(target).isdisjoint(_RANDOM_IN_TRAINING)


def draws(node: Node, graph: Graph) -> bool:
    """Whether the operator is random, or has a body with one that is."""
    bodies = (body for name in node.reads if isinstance(body := graph.constants.get(name), Graph))
    return is_random(node.target) or any(draws(inner, body) for body in bodies for inner in body.calls)


def random_values(graph: Graph, among: Collection[str] | None = None) -> set[str]:
    """The values that depend on a random operator; with `among`, on one that was made of those ids."""
    found: set[str] = set()
    for node in graph.calls:
        own = draws(node, graph) and (among is None or any(name in among for name in node.origin))
        if own or not found.isdisjoint(node.reads):
            found.add(node.name)
    return found


def random_outputs(graph: Graph, among: Collection[str] | None = None) -> frozenset[int]:
    found = random_values(graph, among)
    return frozenset(n for n, output in enumerate(graph.outputs) if isinstance(output, Ref) and output.name in found)


def random_ids(graph: Graph) -> list[str]:
    return [name for node in graph.calls if draws(node, graph) for name in node.origin]
