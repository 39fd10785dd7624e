"""Part of a graph as a graph of its own, to be lowered for an experiment."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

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


def piece(exported: Graph, ids: Collection[str]) -> Graph:
    """The operators, with the quantization around them where the graph has it."""
    names = [node.name for node in exported.calls if not set(node.origin).isdisjoint(ids)]
    before = exported.ancestors(names, stop=lambda name: not _converts(exported.nodes[name]))
    names = [node.name for node in before]
    for name in names:  # it grows on the way
        own = not _converts(exported.nodes[name]) or is_quantize(exported.nodes[name].target)
        names += [r.name for r in exported.readers[name] if own and is_conversion(r.target) and r.name not in names]
    return cut(exported, names)


def _converts(node: Node) -> bool:
    return is_conversion(node.target) or "choose_qparams" in node.target


def inputs_of(graph: Graph, values: Values) -> Sample:
    # Each input is a tensor of its own, or torch.export would take two of them for one.
    return tuple(
        node.spec.laid_out(values[node.name]).clone() if node.spec else values[node.name] for node in graph.inputs
    )
