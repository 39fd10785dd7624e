"""Part of a graph as a graph of its own, to be lowered for an experiment."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from opdrift.engine.graph.interpreter import Values
from opdrift.engine.graph.ir import GETITEM, INPUT, Graph, Node, Ref, Sample, refs, resolved
from opdrift.engine.graph.quantization import is_conversion, is_quantize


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


def beginning(graph: Graph, last: str) -> Graph:
    """The graph up to this operator, with all of its inputs. What later operators read of it becomes its outputs."""
    end = max(graph.position[node.name] for node in (graph.nodes[last], *_items(graph, last)))
    later = {node.name for node in graph.calls if graph.position[node.name] > end}
    returned = {ref.name for ref in refs(graph.outputs)} | {name for each in later for name in graph.nodes[each].reads}
    ends = [n.name for n in graph.calls if n.name in returned - later and n.spec and n.name in graph.varying]
    nodes = {node.name: node for node in (*graph.inputs, *graph.ancestors(ends))}
    constants = {name: value for name, value in graph.constants.items() if name in nodes}
    return Graph(nodes, constants, tuple(map(Ref, ends)))


def _items(graph: Graph, name: str) -> list[Node]:
    return [reader for reader in graph.readers[name] if reader.target == GETITEM]


def first_showing(graph: Graph, shows: Callable[[Graph], bool | None]) -> Node | None:
    """The operator that ends the shortest beginning of the graph which shows something.

    None if the whole graph does not show it, if a trivial one does too, or if `shows` cannot tell and gives None.
    """
    calls = [
        node
        for node in graph.calls
        if node.origin and node.name in graph.varying & graph.live and node.target != GETITEM
        if node.spec or _items(graph, node.name)
    ]
    if not calls or not shows(beginning(graph, calls[-1].name)):
        return None
    low, high = -1, len(calls) - 1
    while high - low > 1:
        middle = (low + high) // 2
        if (shown := shows(beginning(graph, calls[middle].name))) is None:
            return None
        low, high = (low, middle) if shown else (middle, high)
    return calls[high] if high or shows(_trivial(graph)) is False else None


def _trivial(graph: Graph) -> Graph:
    """An everyday operator on each of the graph's inputs."""
    made = [
        Node(
            f"plain_{node.name}", "aten.abs.default", (Ref(node.name),), spec=node.spec, origin=(f"plain_{node.name}",)
        )
        for node in graph.inputs
        if node.spec and node.spec.dtype != torch.bool
    ]
    return Graph({node.name: node for node in (*graph.inputs, *made)}, {}, tuple(Ref(node.name) for node in made))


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


def with_prefix(graph: Graph, prefix: str) -> Graph:
    """The graph with operator ids that no other has."""
    nodes = {name: replace(node, origin=tuple(prefix + n for n in node.origin)) for name, node in graph.nodes.items()}
    return replace(graph, nodes=nodes)


def piece(exported: Graph, ids: Collection[str]) -> Graph:
    """The operators, with the quantization around them where the graph has it."""
    names = [node.name for node in exported.calls if not set(node.origin).isdisjoint(ids)]
    before = exported.ancestors(names, stop=lambda name: not _converts(exported.nodes[name]))
    names = [node.name for node in before]
    for name in names:  # it grows on the way
        own = not _converts(exported.nodes[name]) or is_quantize(exported.nodes[name].target)
        after = (r for r in exported.readers[name] if own and is_conversion(r.target) and r.name not in names)
        # A scale that is found at run time is part of the operator that reads the result, and not of this one.
        names += [r.name for r in after if exported.varying.isdisjoint(r.reads[1:])]
    return cut(exported, names)


def _converts(node: Node) -> bool:
    return is_conversion(node.target) or "choose_qparams" in node.target


def inputs_of(graph: Graph, values: Values) -> Sample:
    # Each input is a tensor of its own, or torch.export would take two of them for one.
    return tuple(
        node.spec.laid_out(values[node.name]).clone() if node.spec else values[node.name] for node in graph.inputs
    )
