"""Turns FX graphs and exported programs into plain graphs, and a plain graph back into a module."""

import operator
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from opdrift.engine.graph import operators
from opdrift.engine.graph.ir import (
    CONSTANT,
    DELEGATE,
    INPUT,
    OBSERVER,
    Axis,
    Graph,
    Node,
    OperatorName,
    Ref,
    TensorSpec,
    bounds,
    mapped,
    planned_size,
    refs,
    resolved,
)
from opdrift.engine.record import provenance

DELEGATE_CALL = "higher_order.executorch_call_delegate"


class Numbering(dict[Any, int]):
    """Gives each observer or lowered module of a graph its index, on first sight."""

    def __missing__(self, module: Any) -> int:
        return self.setdefault(module, len(self))


def _declared(value: Any, program: ExportedProgram) -> Iterator[tuple[int, Axis]]:
    for number, size in enumerate(value.shape):
        if not hasattr(size, "node") or len(size.node.expr.free_symbols) != 1:
            continue
        expression = size.node.expr
        (symbol,) = expression.free_symbols
        offset, factor = expression.subs(symbol, 0), expression.subs(symbol, 1) - expression.subs(symbol, 0)
        if factor > 0 and expression == factor * symbol + offset:
            # torch traces as if no size were 0 or 1, so only the program knows the least that was declared.
            least = program.range_constraints[expression].lower if expression in program.range_constraints else 2
            low, high = -((offset - max(least, 1)) // factor), (planned_size(size) - offset) // factor
            bounded = bounds(size)[1] is not None
            yield number, Axis(str(symbol), int(min(low, high)), int(high), int(factor), int(offset), bounded)


def dynamic_shapes(graph: Graph) -> Any:
    """What makes `torch.export` give the graph's inputs their declared axes again."""
    declared = [dict(node.spec.declared) if node.spec else {} for node in graph.inputs]
    axes = (axis for each in declared for axis in each.values() if axis.low < axis.high)
    symbols: dict[str, Any] = {axis.symbol: torch.export.Dim(axis.symbol, min=axis.low, max=axis.high) for axis in axes}

    def dimension(axis: Axis) -> Any:
        plain = (axis.factor, axis.offset) == (1, 0)
        return symbols[axis.symbol] if plain else axis.factor * symbols[axis.symbol] + axis.offset

    return tuple(
        {n: dimension(axis) for n, axis in each.items() if axis.symbol in symbols} or None for each in declared
    )


def exported_like(module: torch.nn.Module, program: ExportedProgram) -> ExportedProgram:
    """Export a module that was made of the program, with the program's examples, dynamic axes and bounds."""
    args, kwargs = program.example_inputs
    if not program.range_constraints:
        return torch.export.export(module, args, kwargs)
    names = set(program.graph_signature.user_inputs)
    traced = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    examples = [value for value in pytree.tree_leaves(program.example_inputs) if isinstance(value, torch.Tensor)]
    shapes = torch.export.ShapesCollection()
    for example, fake in zip(examples, (value for value in traced if isinstance(value, torch.Tensor)), strict=True):
        sizes: list[Any] = list(fake.shape)
        axes = {axis: bounds(size) for axis, size in enumerate(sizes) if isinstance(size, torch.SymInt)}
        shapes[example] = {axis: torch.export.Dim.AUTO(min=low, max=high) for axis, (low, high) in axes.items()}
    return torch.export.export(module, args, kwargs, dynamic_shapes=shapes)


def of_program(program: ExportedProgram, numbering: Numbering | None = None) -> Graph:
    signature = program.graph_signature
    stored = {**program.constants, **program.state_dict}
    lifted = {s.arg.name: s.target for s in signature.input_specs if s.kind != InputKind.USER_INPUT and s.target}
    # A token keeps operators with side effects in order. It is an input that no caller gives.
    tokens = {s.arg.name: torch.empty(0) for s in signature.input_specs if s.kind == InputKind.TOKEN}
    values = {name: stored.get(target) for name, target in lifted.items()}
    graph = of_module(program.graph_module, numbering, values | tokens)
    traced = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    inputs = {
        node.name: replace(node, spec=replace(node.spec, declared=tuple(_declared(traced[node.name], program))))
        for node in graph.inputs
        if node.spec and node.spec.dynamic
    }
    graph = replace(graph, nodes={**graph.nodes, **inputs})
    mutated = {s.target: s.arg.name for s in signature.output_specs if s.kind == OutputKind.BUFFER_MUTATION}
    kinds = [s.kind for s in signature.output_specs]
    outputs = tuple(out for out, kind in zip(graph.outputs, kinds, strict=True) if kind == OutputKind.USER_OUTPUT)
    updates = {name: mutated[target] for name, target in lifted.items() if target in mutated}
    changed = (s for s in signature.output_specs if s.kind == OutputKind.USER_INPUT_MUTATION)
    written = tuple((str(s.target), s.arg.name) for s in changed)
    graph = _with_state(replace(graph, outputs=outputs, updates=updates, written=written), [*graph.state, *updates])
    return _with_paths(graph, lifted)


def of_module(
    module: fx.GraphModule, numbering: Numbering | None = None, lifted: Mapping[str, Any] | None = None
) -> Graph:
    nodes: dict[str, Node] = {}
    constants: dict[str, Any] = {}
    origins = provenance.origins(module.graph)
    for node in module.graph.nodes:
        args, kwargs = mapped((node.args, dict(node.kwargs)), _argument)
        if node.op == "output":
            bare = not isinstance(args[0], tuple | list)
            graph = Graph(nodes, constants, (args[0],) if bare else tuple(args[0]), bare_output=bare)
        elif node.op == "placeholder" and node.name not in (lifted or {}):
            nodes[node.name] = Node(node.name, INPUT, spec=TensorSpec.of(node.meta.get("val")), holds=_holds(node))
        elif node.op in ("placeholder", "get_attr"):
            value = (lifted or {})[node.name] if node.op == "placeholder" else _attribute(module, node)
            constants[node.name] = _plain(value, numbering)
            nodes[node.name] = Node(node.name, CONSTANT, spec=TensorSpec.of(value))
        elif node.op == "call_module":
            # Beside observers, a module's graph calls only the check of its inputs.
            if node.users and numbering is not None:
                index = numbering[_attribute(module, node)]
                nodes[node.name] = Node(node.name, OBSERVER, (args[0], index), spec=nodes[args[0].name].spec)
        else:
            target = operators.name_of(node.target)
            origin = () if provenance.converts(node) or target == DELEGATE_CALL else origins[node]
            target = DELEGATE if target == DELEGATE_CALL else target
            nodes[node.name] = Node(
                node.name,
                target,
                args,
                kwargs,
                TensorSpec.of(node.meta.get("val")),
                origin,
                _holds(node),
                _scopes(node),
            )
    graph = _with_mutations(graph)
    attributes = {node.name: str(node.target) for node in module.graph.find_nodes(op="get_attr")}
    return _with_paths(graph, attributes)


def _with_paths(graph: Graph, paths: Mapping[str, str]) -> Graph:
    own = {name: paths[name] for name in graph.state if name in paths}
    return replace(graph, paths=own, stored=tuple(paths.items()))


def _argument(item: Any) -> Any:
    if isinstance(item, fx.Node):
        return Ref(item.name)
    return OperatorName(operators.name_of(item)) if operators.is_operator(item) else item


def _scopes(node: fx.Node) -> tuple[tuple[str, tuple[str, str]], ...]:
    stack = node.meta.get("nn_module_stack") or {}
    return tuple(
        (key, (path, kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}"))
        for key, (path, kind) in stack.items()
    )


def _attribute(module: fx.GraphModule, node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(module)


def _holds(node: fx.Node) -> tuple[str, ...]:
    return tuple(map(provenance.value_name, provenance.labels(node)))


def _plain(value: Any, numbering: Numbering | None) -> Any:
    if isinstance(value, fx.GraphModule):
        return of_module(value, numbering)
    if isinstance(value, torch.nn.Module):
        return None if numbering is None else numbering[value]
    return value.detach() if isinstance(value, torch.Tensor) else value


def _with_mutations(graph: Graph) -> Graph:
    """Mark a graph whose in-place operators cannot be read as their functional twins."""
    state, aliased = [], False
    returned = {ref.name for ref in refs(graph.outputs)}
    for node, name in [(call, name) for call in graph.calls for name in operators.written(call)]:
        written = graph.nodes[name]
        # Only an operator that returns its first argument has a functional twin.
        aliased |= not (operators.mutates(node.target) and name == node.reads[0] and node.spec)
        while True:
            late = any(graph.position[other.name] > graph.position[node.name] for other in graph.readers[written.name])
            aliased |= late or written.name in returned or not written.is_call
            if not (written.is_call and (written.target == OBSERVER or operators.is_view(written.target))):
                break
            node, written = written, graph.nodes[written.reads[0]]
        if written.target == CONSTANT:
            state.append(written.name)
    return _with_state(replace(graph, aliased=aliased), state)


def _with_state(graph: Graph, state: list[str]) -> Graph:
    # Running the user's module changes its buffers, so the initial values are copied.
    initial = {name: graph.constants[name].clone() for name in state if name not in graph.state}
    return replace(graph, constants={**graph.constants, **initial}, state=tuple(dict.fromkeys(state)))


def to_module(graph: Graph) -> fx.GraphModule:
    """A module that torch.export takes. Its operators keep their ids."""
    root, built = torch.nn.Module(), fx.Graph()
    made: dict[str, Any] = {node.name: built.placeholder(_identifier(f"x_{node.name}")) for node in graph.inputs}
    for node in graph.nodes.values():
        if node.target == CONSTANT:
            value, name = graph.constants[node.name], _identifier(f"c_{node.name}")
            if isinstance(value, Graph):
                root.add_module(name, to_module(value))
            elif value.is_floating_point() and node.name not in graph.state:
                root.register_parameter(name, torch.nn.Parameter(value.clone(), requires_grad=False))
            else:
                root.register_buffer(name, value.clone())
            made[node.name] = built.get_attr(name)
        elif node.is_call:
            args, kwargs = operators.arguments(node, made)
            if operators.mutates(node.target) and graph.nodes[node.reads[0]].target == INPUT:
                # An input that was an intermediate must not become a mutated input.
                args = (built.call_function(torch.ops.aten.clone.default, args[:1]), *args[1:])
            made[node.name] = built.call_function(operators.function(node.target), args, kwargs)
            provenance.set_origin(made[node.name], node.origin)
            made[node.name].meta |= {"nn_module_stack": dict(node.scopes)} if node.scopes else {}
    for name, update in graph.updates.items():
        built.call_function(torch.ops.aten.copy_.default, (made[name], made[update]))
    outputs = resolved(graph.outputs, made)
    built.output(outputs[0] if graph.bare_output else outputs)
    return fx.GraphModule(root, built).eval()


def _identifier(name: str) -> str:
    return re.sub(r"\W", "_", name)
