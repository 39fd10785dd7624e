"""Part of a graph as a model of its own, to be lowered for an experiment."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from opdrift.graph import operators
from opdrift.graph.ir import CONSTANT, GETITEM, INPUT, Graph, Node, Ref, refs, resolved
from opdrift.recording import provenance


def cut(graph: Graph, names: Collection[str]) -> Graph:
    """The named operators with their constants. Whatever else they read becomes an input."""
    chosen = set(names)
    chosen |= {reader.name for name in names for reader in graph.readers[name] if reader.target == GETITEM}
    state = {name: update for name, update in graph.updates.items() if update in chosen and name in graph.constants}
    nodes = graph.ancestors({*chosen, *state}, stop=lambda name: name in graph.varying and name not in chosen)
    inside = {node.name for node in nodes}
    outside = dict.fromkeys(name for node in nodes for name in node.reads if name not in inside)
    inputs = [Node(name, INPUT, spec=graph.nodes[name].spec) for name in outside]
    returned = {ref.name for ref in refs(graph.outputs)}

    def leaves(node: Node) -> bool:
        return node.name in returned or any(reader.name not in inside for reader in graph.readers[node.name])

    results = [node for node in nodes if node.name in chosen and node.spec is not None]
    outputs = tuple(Ref(node.name) for node in [node for node in results if leaves(node)] or results[-1:])
    constants = {name: value for name, value in graph.constants.items() if name in inside}
    return Graph({node.name: node for node in (*inputs, *nodes)}, constants, outputs, tuple(state), updates=state)


def side_by_side(graphs: Sequence[Graph]) -> Graph:
    """One graph in which the given ones share nothing. Its inputs are theirs, in turn."""
    nodes: dict[str, Node] = {}
    constants: dict[str, Any] = {}
    outputs: list[Any] = []
    for index, graph in enumerate(graphs):
        renamed = {name: Ref(f"part{index}_{name}") for name in graph.nodes}
        for node in graph.nodes.values():
            args, kwargs = resolved((node.args, dict(node.kwargs)), renamed)
            nodes[renamed[node.name].name] = replace(node, name=renamed[node.name].name, args=args, kwargs=kwargs)
        constants |= {renamed[name].name: value for name, value in graph.constants.items()}
        outputs += resolved(graph.outputs, renamed)
    return Graph(nodes, constants, tuple(outputs))


def to_module(graph: Graph) -> fx.GraphModule:
    """A module that torch.export takes. Its operators keep their ids."""
    root, built = torch.nn.Module(), fx.Graph()
    made: dict[str, Any] = {node.name: built.placeholder(f"x_{node.name}") for node in graph.inputs}
    for node in graph.nodes.values():
        if node.target == CONSTANT:
            value = graph.constants[node.name]
            if isinstance(value, Graph):
                root.add_module(f"c_{node.name}", to_module(value))
            elif value.is_floating_point() and node.name not in graph.state:
                root.register_parameter(f"c_{node.name}", torch.nn.Parameter(value.clone(), requires_grad=False))
            else:
                root.register_buffer(f"c_{node.name}", value.clone())
            made[node.name] = built.get_attr(f"c_{node.name}")
        elif node.is_call:
            args, kwargs = resolved((node.args, dict(node.kwargs)), made)
            if operators.mutates(node.target) and graph.nodes[node.reads[0]].target == INPUT:
                # An input that was an intermediate must not become a mutated input.
                args = (built.call_function(torch.ops.aten.clone.default, args[:1]), *args[1:])
            made[node.name] = built.call_function(operators.function(node.target), args, kwargs)
            provenance.set_origin(made[node.name], node.origin)
    for name, update in graph.updates.items():
        built.call_function(torch.ops.aten.copy_.default, (made[name], made[update]))
    outputs = resolved(graph.outputs, made)
    built.output(outputs[0] if graph.bare_output else outputs)
    return fx.GraphModule(root, built).eval()
