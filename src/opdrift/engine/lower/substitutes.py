"""Replaces single operators by others that compute the same, for a backend that gets them wrong or runs them slowly."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch.fx.experimental.proxy_tensor import make_fx

from opdrift.core.errors import BadInput
from opdrift.engine.graph import operators
from opdrift.engine.record import provenance

_DONE = "opdrift_rewritten"


def averages_images(rank: int, axes: Any) -> bool:
    return rank == 4 and {axis % rank for axis in axes or ()} == {2, 3}


def _pooled(given: torch.Tensor, dim: Any, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if dtype or not (averages_images(given.dim(), dim) and all(isinstance(size, int) for size in given.shape[2:])):
        return NotImplemented
    pooled = torch.nn.functional.avg_pool2d(given, given.shape[2:], given.shape[2:])
    return pooled if keepdim else pooled.flatten(1)


def _sum(first: Any, second: Any, factor: float, alpha: float) -> Any:
    return NotImplemented if alpha == 1 else second * (factor * alpha) + first


# PyTorch decomposes these only into operators that no backend has.
_OWN: dict[str, Callable[..., Any]] = {
    "aten.mean.dim": _pooled,
    "aten.add.Tensor": lambda first, second, alpha=1: _sum(first, second, 1, alpha),
    "aten.sub.Tensor": lambda first, second, alpha=1: _sum(first, second, -1, alpha),
    "aten.rsub.Tensor": lambda first, second, alpha=1: _sum(second, first, -1, alpha),
    "aten.rsub.Scalar": lambda first, second, alpha=1: _sum(second, first, -1, alpha),
}


def may_cure(target: str, cause: str | None) -> bool:
    """A sum has a substitute only if it has an `alpha`, which a backend ignores or refuses."""
    if target in _OWN:
        return cause in ("argument-ignored", "crash")
    return cause not in ("state", "weights", "aliasing") and _substitute_for(target) is not None


def _substitute_for(target: str) -> Callable[..., Any] | None:
    """None also where the pieces would be indexing, or the operator is one that PyTorch takes for a piece."""
    if target in _OWN or not (target.startswith("aten.") and operators.schema(target)):
        return _OWN.get(target)
    whole = operators.kind(target) in ("linear", "resize") or operators.is_move(target) or operators.mutates(target)
    primitive = hasattr(torch.ops.prims, operators.stem(target))
    table: Mapping[Any, Callable[..., Any]] = decomposition_table
    return None if whole or primitive else table.get(operators.function(target))


def substitute(module: fx.GraphModule, ids: frozenset[str]) -> None:
    """The last piece takes the operator's name, so a program's signature stays valid."""
    if not ids:
        return
    graph = module.graph
    for node in [n for n in graph.nodes if not (ids.isdisjoint(provenance.origin(n)) or provenance.read_tag(n, _DONE))]:
        traced = _traced(node)
        provenance.write_tag(node, _DONE, ["yes"])
        copies = dict(zip(traced.find_nodes(op="placeholder"), node.all_input_nodes, strict=True))
        with graph.inserting_before(node):
            last: Any = graph.graph_copy(traced, copies)
        for piece in (copy for own, copy in copies.items() if own.op == "call_function"):
            piece.meta = {"val": piece.meta["val"], **provenance.inherited(node)}
        node.replace_all_uses_with(last)
        graph.erase_node(node)
        last.name = node.name
    module.recompile()


def _traced(node: fx.Node) -> fx.Graph:
    name, inputs = operators.name_of(node.target), node.all_input_nodes
    function, refusal = _substitute_for(name), f"opdrift has no other way to compute {node.name} ({name})"

    def pieces(*values: Any) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), dict(zip(inputs, values, strict=True)).__getitem__)
        if not (function and torch.is_tensor(result := function(*args, **kwargs))):
            raise BadInput(f"{refusal}, so `rewrite` does not apply to it. `cpu` may.")
        return result

    graph: fx.Graph = make_fx(pieces, tracing_mode="symbolic", pre_dispatch=True)(
        *(n.meta["val"] for n in inputs)
    ).graph
    made = [
        operators.name_of(n.target) if callable(n.target) else n.op
        for n in graph.nodes
        if n.op.startswith(("call", "get"))
    ]
    if made in ([], [name]) or any(each.startswith(("prims.", "get_attr")) for each in made):
        raise BadInput(f"{refusal} in ATen operators, so `rewrite` does not apply to it. `cpu` may.")
    return graph
