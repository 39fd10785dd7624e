"""Runs plain graphs. A new way to run one is a subclass that overrides `call` or `keep`."""

import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from opdrift.engine.graph import operators, spilling, weights
from opdrift.engine.graph.ir import CONSTANT, OBSERVER, Graph, Node, Ref, copied, mapped, refs, resolved
from opdrift.engine.graph.quantization import PER_CHANNEL, dequantized_per_channel, is_conversion

Values = dict[str, Any]

_VIEWS, _RESHAPE = ("aten.view.default", "aten._unsafe_view.default"), "aten.reshape.default"
_EMBEDDING = "aten.embedding.default"


class Interpreter:
    seeded = True
    """Whether a random operator draws by its id, so that every graph of one model gets the same numbers."""
    packs = False
    """Whether a subclass, like this class, can do with `weights.Packed` in place of a large quantized weight."""

    def __init__(self, graph: Graph, wide: torch.dtype | None = None) -> None:
        """With `wide`, floats are computed in that dtype instead of the graph's own."""
        self.graph = graph
        self.wide = wide

    def run(self, inputs: Sequence[Any], wanted: Collection[str] | None = None) -> Values:
        """The nodes' values, from fresh state. The inputs are left as they are.

        With `wanted`, any other result is dropped after its last reader, unless it is an output or new state.
        """
        values = {node.name: value for node, value in zip(self.graph.inputs, inputs, strict=True)}
        values |= self.graph.constants
        if not self.graph.aliased:
            return self.run_nodes(self._dropping(values, wanted), values)
        # Later operators overwrite these tensors, so each is copied as it is made.
        kept = dict(values)
        values |= {name: copied(values[name]) for name in self.graph.varying if name in values}
        with torch.no_grad():
            for node in self.graph.calls:
                values[node.name] = self._evaluate(node, values)
                is_kept = wanted is None or node.name in wanted
                kept[node.name] = spilling.store.kept(copied(values[node.name])) if is_kept else None
                for name in self._done_with(node):
                    del values[name]
        kept |= {f"{name}.after": values[name] for name in self.graph.state}
        return kept | {output.name: values[output.name] for output in refs(self.graph.outputs)}

    def _dropping(self, values: Values, wanted: Collection[str] | None) -> Iterator[Node]:
        kept = None if wanted is None else set(wanted)
        for node in self.graph.calls:
            yield node
            for name in self._done_with(node):
                if kept is not None and name not in kept:
                    del values[name]
                elif name in self.graph.varying or is_conversion(self.graph.nodes[name].target):  # no view of a weight
                    values[name] = spilling.store.kept(values[name])

    def _done_with(self, node: Node) -> Iterator[str]:
        """The results that this node is the last to read, other than outputs and new state."""
        graph = self.graph
        last = (name for name in node.reads if graph.readers[name][-1] is node and graph.nodes[name].is_call)
        return (name for name in last if name not in graph.results)

    def after(self, values: Values) -> Graph:
        """The graph with its buffers as this run has left them."""
        state = {name: values[self.graph.updates.get(name, f"{name}.after")] for name in self.graph.state}
        return replace(self.graph, constants={**self.graph.constants, **state})

    def outputs(self, values: Values) -> list[Any]:
        return list(resolved(self.graph.outputs, values))

    def run_nodes(self, nodes: Iterable[Node], values: Values) -> Values:
        """Add the nodes' results to the values."""
        with torch.no_grad():
            for node in nodes:
                constant = node.target == CONSTANT
                values[node.name] = self.graph.constants[node.name] if constant else self._evaluate(node, values)
        return values

    def call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if node.target == OBSERVER:
            return args[0]
        if node.target == PER_CHANNEL and not kwargs and (floats := dequantized_per_channel(*args)) is not None:
            return floats
        if (self.packs or type(self) is Interpreter) and (packed := weights.packed(node, self.graph, args, kwargs)):
            return packed
        if node.target == weights.LINEAR and weights.in_blocks(args[1], self.wide):
            return weights.linear(self.widened, *args, **kwargs)
        if node.target == _EMBEDDING:  # a lookup rounds nothing, so only the rows that it gives are widened
            return self.widened(operators.function(_EMBEDDING)(*args, **kwargs))
        # A backend's tensor may have other strides than those that made a view possible.
        function = operators.function(_RESHAPE if node.target in _VIEWS else node.target)
        if operators.mutates(node.target) and not self.graph.aliased:
            args = (copied(args[0]), *args[1:])
        if self.seeded and operators.is_random(node.target):
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(zlib.crc32("".join(node.origin).encode()))
                # A wider dtype would draw other numbers.
                own = _cast(args, node.spec.dtype) if node.spec and _is_float(node.spec.dtype) else args
                return self.widened(function(*own, **kwargs))
        if self.wide is None or node.target == "aten.view.dtype":
            return function(*args, **kwargs)
        if operators.is_foreign(node.target):
            return self.widened(function(*self._as_traced(node.args, args), **self._as_traced(node.kwargs, kwargs)))
        if not is_conversion(node.target):
            try:
                return function(*self.widened(args), **self.widened(kwargs))
            except (RuntimeError, AssertionError):
                pass  # the operator has no kernel for the wide dtype
        narrow = next((s.dtype for n in node.reads if (s := self.graph.nodes[n].spec) and _is_float(s.dtype)), None)
        return function(*(args if narrow is None else (_cast(args[0], narrow), *args[1:])), **kwargs)

    def _as_traced(self, given: Any, values: Any) -> Any:
        """A node's arguments, with each tensor in the dtype that the graph says."""
        if isinstance(given, Ref):
            spec = self.graph.nodes[given.name].spec
            return _cast(values, spec.dtype) if spec and _is_float(spec.dtype) else values
        if isinstance(given, Mapping):
            return {name: self._as_traced(given[name], value) for name, value in values.items()}
        return list(map(self._as_traced, given, values)) if isinstance(given, tuple | list) else values

    def widened(self, argument: Any) -> Any:
        return argument if self.wide is None else _cast(argument, self.wide)

    def keep(self, node: Node, value: Any) -> Any:
        """What later nodes see of a result."""
        return value

    def branch(self, graph: Graph) -> "Interpreter":
        """The interpreter for the body of a control-flow operator."""
        return Interpreter(graph, self.wide)

    def _evaluate(self, node: Node, values: Values) -> Any:
        if "assert" in node.target:
            return None
        args, kwargs = operators.arguments(node, values)
        args = tuple(partial(self._run_branch, arg) if isinstance(arg, Graph) else arg for arg in args)
        if node.target.startswith("aten.as_strided") and (spec := self.graph.nodes[node.reads[0]].spec):
            # It reads memory, which a backend's copy of the tensor may have in another order.
            dense = args[0].permute(args[0].dim_order()).is_contiguous()
            args = (spec.laid_out(args[0]) if dense else args[0], *args[1:])
        return self.keep(node, self.call(node, args, kwargs))

    def _run_branch(self, graph: Graph, *inputs: Any) -> Any:
        interpreter = self.branch(graph)
        outputs = interpreter.outputs(interpreter.run(inputs))
        return outputs[0] if graph.bare_output else tuple(outputs)


def _is_float(dtype: Any) -> bool:
    return isinstance(dtype, torch.dtype) and dtype.is_floating_point


def _cast(argument: Any, dtype: torch.dtype) -> Any:
    def leaf(item: Any) -> Any:
        if isinstance(item, torch.Tensor) and item.is_floating_point():
            return item.to(dtype)
        return dtype if _is_float(item) else item

    return mapped(argument, leaf)
