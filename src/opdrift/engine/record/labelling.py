"""Sets the provenance tags at the two points where a graph's values are known exactly."""

from collections import Counter, defaultdict
from dataclasses import replace

from torch import fx
from torch.export import ExportedProgram
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from opdrift.engine.graph.ir import GETITEM, Graph, Node, Ref, resolved
from opdrift.engine.graph.operators import name_of
from opdrift.engine.record import provenance, snapshot


def lineage(graph: fx.Graph) -> str | None:
    """The number of the labelled graph that this one was made of."""
    numbers = Counter(label.partition(":")[0] for node in graph.nodes for label in provenance.labels(node))
    return numbers.most_common(1)[0][0] if numbers else None


def with_plain_weights(program: ExportedProgram) -> ExportedProgram:
    """torchao keeps quantized weights in tensor subclasses, which hide their operators until they are unpacked."""
    if not any(map(is_traceable_wrapper_subclass, program.state_dict.values())):
        return program
    unpacked: ExportedProgram = program.run_decompositions({})
    unpacked.example_inputs = program.example_inputs
    return unpacked


def label(program: ExportedProgram, number: str) -> Graph:
    """Give every value of a new ATen program a label, and return it as a graph that is free of aliasing."""
    for node in program.graph.nodes:
        if node.op == "call_function" and not provenance.converts(node):
            provenance.set_labels(node, [f"{number}:{node.name}"])
        elif provenance.labels(node):  # a pass that traces anew gives each weight the labels of its reader
            provenance.set_labels(node, [])
    graph = snapshot.of_program(program)
    if not graph.aliased:
        return graph
    functional = program.run_decompositions({})
    settle(functional, graph, number)
    return _named_by_value(snapshot.of_program(functional), graph)


def _named_by_value(graph: Graph, labelled: Graph) -> Graph:
    names = {name: Ref(f"{name}.piece" if name in labelled.nodes else name) for name in graph.nodes}
    names |= {node.name: Ref(value) for value, node in graph.holders.items()}
    for value, item in graph.holders.items():  # an operator with several results goes by the name that they know
        if item.target == GETITEM and value in labelled.nodes and labelled.nodes[value].target == GETITEM:
            names[item.reads[0]] = Ref(labelled.nodes[value].reads[0])
    nodes: dict[str, Node] = {}
    for node in graph.nodes.values():
        args, kwargs = resolved((node.args, dict(node.kwargs)), names)
        nodes[names[node.name].name] = replace(node, name=names[node.name].name, args=args, kwargs=kwargs)
    constants = {names[name].name: value for name, value in graph.constants.items()}
    updates = {names[name].name: names[update].name for name, update in graph.updates.items()}
    paths = {names[name].name: path for name, path in graph.paths.items()}
    stored, outputs = tuple((names[name].name, path) for name, path in graph.stored), resolved(graph.outputs, names)
    written = tuple((names[name].name, names[value].name) for name, value in graph.written)
    return Graph(
        nodes, constants, outputs, tuple(updates), updates=updates, paths=paths, stored=stored, written=written
    )


def settle(program: ExportedProgram, reference: Graph, number: str) -> None:
    """Leave each label on its holder alone, since partitioning may part the pieces of one operator."""
    pieces: dict[str, list[fx.Node]] = defaultdict(list)
    origins = provenance.origins(program.graph)
    for node in program.graph.nodes:
        for tag in provenance.labels(node):
            if node.op == "call_function" and tag.startswith(f"{number}:"):
                pieces[provenance.value_name(tag)].append(node)
    held: dict[fx.Node, list[str]] = defaultdict(list)
    for value, nodes in pieces.items():
        if value in reference.nodes and reference.nodes[value].spec is None:
            for name, node in _results(reference, value, nodes):
                held[node].append(name)
        else:
            held[nodes[-1]].append(value)
    lifted = {spec.arg.name for spec in program.graph_signature.input_specs if spec.target}
    inputs = [node for node in program.graph.find_nodes(op="placeholder") if node.name not in lifted]
    if len(inputs) == len(reference.inputs):
        held |= {node: [twin.name] for node, twin in zip(inputs, reference.inputs, strict=True)}
    for node in program.graph.nodes:
        if node in held or provenance.labels(node):
            provenance.set_labels(node, (f"{number}:{value}" for value in held.get(node, ())))
        if node in origins and not provenance.converts(node):
            provenance.set_origin(node, origins[node])


def _results(reference: Graph, value: str, pieces: list[fx.Node]) -> list[tuple[str, fx.Node]]:
    """Pair the results of an operator that has several with the pieces that leave it, in order."""
    read = [node for node in reference.readers[value] if node.target == GETITEM]
    used = [node for node in read if reference.readers[node.name] or Ref(node.name) in reference.outputs]
    leaving = [node for node in pieces if any(user not in pieces for user in node.users)]
    if all(name_of(node.target) == GETITEM for node in leaving) and len({node.args[0] for node in leaving}) == 1:
        leaving.sort(key=lambda node: int(str(node.args[1])))
    used.sort(key=lambda node: node.args[1])
    return [(node.name, piece) for node, piece in zip(used, leaving, strict=True)] if len(used) == len(leaving) else []
