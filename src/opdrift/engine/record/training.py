"""A model that was exported for training, as it is in eval mode: that is the user's model, whatever torchao does."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from opdrift.engine.graph import operators
from opdrift.engine.graph.ir import Graph, Node, refs
from opdrift.engine.record import snapshot
from opdrift.engine.record.data import Rewrite

_ONLY_IN_TRAINING = (*operators.TRAINING_FLAGS, "momentum", "p", "cudnn_enabled")
_COUNTER = "num_batches_tracked"


def in_eval(program: ExportedProgram) -> ExportedProgram:
    """A copy whose operators are out of training mode. They keep their names and tags."""
    graph, plain = copy.deepcopy(program.graph), snapshot.of_program(program)
    counters = {name for name, path in plain.stored if path.endswith(_COUNTER)}
    for node in list(graph.nodes):
        own = plain.nodes.get(node.name)
        if own and operators.in_training_mode(own):
            node.args, node.kwargs = _with(own.target, node.args, node.kwargs, _switched_off(own))
        elif own and not node.users and counters.intersection(operators.written(own)):
            graph.erase_node(node)
    twin = copy.copy(program)
    twin._graph_module = fx.GraphModule(program.graph_module, graph)
    twin._graph_module.meta.update(program.graph_module.meta)
    return twin


def switched(graph: Graph, rewrites: Iterable[Rewrite]) -> Graph:
    """The graph out of training mode, with the arguments that torchao's own switch gives its operators."""
    changed: dict[str, Node] = {}
    for node in filter(operators.in_training_mode, graph.calls):
        changed[node.name] = _changed(node, _switched_off(node))
    for rewrite in rewrites:
        for node in (n for n in graph.calls if rewrite.id in n.origin and _has_mode(n)):
            changed[node.name] = _changed(changed.get(node.name, node), {rewrite.argument: rewrite.after})
    return replace(graph, nodes={**graph.nodes, **changed}) if changed else graph


def with_weights_of(graph: Graph, module: fx.GraphModule) -> Graph:
    """The graph with the tensors that training has left in the module."""
    trained = {**dict(module.named_parameters(remove_duplicate=False)), **dict(module.named_buffers())}
    fitting = {
        name: trained[path].detach().clone()
        for name, path in graph.stored
        if name not in graph.state and path in trained and _is_like(trained[path], graph.constants[name])
    }
    return replace(graph, constants={**graph.constants, **fitting})


def with_norms_joined(prepared: Graph, exported: Graph) -> Graph:
    """Preparing for training moves a batch norm's scale into the layer before it, so only the two together compare."""
    norms = (node for node in exported.calls if "batch_norm" in node.target)
    lost = {node.reads[0] for node in norms if "conv" in exported.nodes[node.reads[0]].target}
    nodes = {
        n: replace(node, holds=tuple(v for v in node.holds if v not in lost)) for n, node in prepared.nodes.items()
    }
    return replace(prepared, nodes=nodes)


def settings(module: fx.GraphModule) -> dict[tuple[str, str], Any]:
    """By operator id and name, the plain arguments that count in eval mode, of the operators that have a mode."""
    return {
        (node.origin[-1], name): value
        for node in snapshot.of_module(module, snapshot.Numbering()).calls
        if node.origin and _has_mode(node)
        for name, value in operators.named_arguments(node).items()
        if name not in _ONLY_IN_TRAINING and not any(refs(value))
    }


def _is_like(one: torch.Tensor, other: Any) -> bool:
    return isinstance(other, torch.Tensor) and (one.shape, one.dtype) == (other.shape, other.dtype)


def _has_mode(node: Node) -> bool:
    return not operators.named_arguments(node).keys().isdisjoint(operators.TRAINING_FLAGS)


def _switched_off(node: Node) -> dict[str, bool]:
    return {flag: False for flag in operators.TRAINING_FLAGS if flag in operators.named_arguments(node)}


def _changed(node: Node, changes: Mapping[str, Any]) -> Node:
    args, kwargs = _with(node.target, node.args, node.kwargs, changes)
    return replace(node, args=args, kwargs=kwargs)


def _with(target: str, args: Any, kwargs: Any, changes: Mapping[str, Any]) -> tuple[Any, Any]:
    names = (argument.name for argument in operators.schema(target).arguments)
    own = tuple(changes.get(name, value) for name, value in zip(names, args, strict=False))
    return own, {name: changes.get(name, value) for name, value in kwargs.items()}
