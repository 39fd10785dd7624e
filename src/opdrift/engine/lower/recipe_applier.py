"""Applies a recipe at the calls of a script's lowering: in the script itself, and wherever those calls are repeated."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_map_only

from opdrift.core import targets
from opdrift.core.recipe import Recipe
from opdrift.engine.graph.ir import Graph
from opdrift.engine.graph.operators import is_computing
from opdrift.engine.load.model import state_keeper
from opdrift.engine.lower import edits, snippets, stored_weights
from opdrift.engine.lower.calibration import Arguments, Calibration
from opdrift.engine.lower.memory_order import make_contiguous
from opdrift.engine.lower.snippet_runner import Pasted, Snippet, programs_of, with_programs
from opdrift.engine.lower.snippets import Flow
from opdrift.engine.lower.substitutes import substitute
from opdrift.engine.protocol import backend_for
from opdrift.engine.record import provenance, snapshot
from opdrift.engine.record.data import Site
from opdrift.engine.record.interception import Call


class NotApplicable(Exception):
    """The recipe's changes cannot be made in this lowering."""


class _Keeper:
    """Keeps the calls of a module, and of its copies."""

    def __init__(self, calls: list[Arguments]) -> None:
        self._calls = calls

    def __call__(self, _: Any, args: Any, kwargs: Any) -> None:
        self._calls.append(tree_map_only(torch.Tensor, lambda each: each.detach().clone(), (args, kwargs)))

    def __deepcopy__(self, _: Any) -> "_Keeper":
        return self


class RecipeApplier:
    """Follows one graph from `prepare_pt2e` on. A lowering of several methods has one for each, and one `joining`."""

    def __init__(self, recipe: Recipe, by_options: bool = False) -> None:
        """`by_options` uses only the backend's own options, as lines that a user can paste."""
        self.recipe, self._by_options = recipe, by_options
        self.pasted = Pasted(Snippet({}))
        self._prepared: Flow | None = None
        self._joins_prepared = False
        self._calls: list[Arguments] | None = None
        """Those that the prepared graph got, once it has the recipe's first edits."""
        self._buffers: dict[str, torch.Tensor] = {}
        """As they were before those calls."""

    def joining(self, parts: Sequence["RecipeApplier | None"]) -> "RecipeApplier":
        """Itself, for the call that lowers several methods. `parts` followed those that were prepared."""
        ready = [part is not None and (part._prepared is not None or not part.recipe.requantizes) for part in parts]
        self._joins_prepared = bool(ready) and all(ready)
        return self

    def run(self, call: Call) -> Any:
        return self.made(self.ready_for(call))

    def ready_for(self, call: Call) -> Call:
        """Write the lines that the call needs, and edit its graphs. Raises `NotApplicable`."""
        recipe = self.recipe
        if call.kind == "prepare" and recipe.weights:  # the graph stays in float until it gets those
            from torchao.quantization.pt2e.quantizer import ComposableQuantizer

            call = replace(call, arguments={"quantizer": ComposableQuantizer([])})
        elif call.kind == "prepare" and recipe.requantizes and self._prepared is None:
            if recipe.methods:
                raise NotApplicable("it names methods, and its `lowering.prepares` does not say which graph is which")
            self._write(flow := self._flow(snapshot.of_module(call.subject), prepares=True))
            self._edit(call.subject, recipe, rewrites=True)
            self._prepared = flow
        elif call.kind == "lower" and not recipe.is_default:
            call, programs = programs_of(call)
            if recipe.weights:
                programs = {name: stored_weights.applied(each, recipe.weights) for name, each in programs.items()}
                call = with_programs(call, programs)
            for missing in sorted(recipe.methods - programs.keys()):
                raise NotApplicable(f"it names the method {missing}, which is not among those that are lowered")
            first = next(iter(programs.values()))
            flow = self._prepared or self._flow(snapshot.of_program(first), self._joins_prepared)
            is_entry = call.function == targets.find(recipe.target).entry_point
            self._write(replace(flow, entry=frozenset(call.arguments)) if is_entry else flow)
            for method, program in programs.items():
                make_contiguous(program, (own := recipe.of_methods(method)).nodes("contiguous"))
                self._edit(program.graph_module, own, rewrites=not any(map(provenance.converts, program.graph.nodes)))
        elif call.kind == "convert" and self._calls == [] and self._reads_calls:
            raise NotApplicable(
                "it needs the calibration data, so call the prepared module itself, and not its `forward`"
            )
        return call

    def _write(self, flow: Flow) -> None:
        if self.recipe.requantizes and not flow.prepares:
            raise NotApplicable(
                "it changes the quantization, and the graph that is lowered did not go through prepare_pt2e"
            )
        if (snippet := (snippets.with_options if self._by_options else snippets.with_marks)(self.recipe, flow)) is None:
            raise NotApplicable(f"the target {self.recipe.target} cannot make its changes in a script")
        self.pasted.snippet = snippet

    def _edit(self, module: fx.GraphModule, recipe: Recipe, rewrites: bool) -> None:
        if not self._by_options:
            snippets.mark(module.graph, recipe)
        if rewrites:
            substitute(module, recipe.nodes("rewrite"))

    def made(self, call: Call) -> Any:
        """The result of a call that is ready."""
        if call.kind == "convert" and self._calls is not None:
            self._after_calibration(call.subject, self._calls)
        first = call.kind == "prepare" and self._prepared and not self._by_options and self._calls is None
        if first:
            stored = {str(node.target) for node in call.subject.graph.find_nodes(op="get_attr")}
            self._buffers = {name: own.clone() for name, own in call.subject.named_buffers() if name in stored}
        result = self.pasted.run(call)
        if first:
            edits.apply("calibrate", result, backend_for(self.recipe), Calibration([], lambda: None, True))
            self._calls = []
            if self._reads_calls:
                result.register_forward_pre_hook(_Keeper(self._calls), with_kwargs=True)
        return result

    @property
    def _reads_calls(self) -> bool:
        return any(edit.takes_calls for edit in edits.edits(backend_for(self.recipe)))

    def _after_calibration(self, prepared: fx.GraphModule, calls: list[Arguments]) -> None:
        """The module may be a copy of the one that was prepared. Its buffers stay as the script has left them."""
        for key in [key for key, hook in prepared._forward_pre_hooks.items() if isinstance(hook, _Keeper)]:
            del prepared._forward_pre_hooks[key], prepared._forward_pre_hooks_with_kwargs[key]
        kept = {name: own for name, own in prepared.named_buffers() if name in self._buffers}
        buffers = {name: own for name, own in kept.items() if not torch.equal(own, self._buffers[name])}
        restore = state_keeper(buffers)

        def reset() -> None:
            for name, buffer in buffers.items():
                buffer.detach().copy_(self._buffers[name])

        edits.apply("convert", prepared, backend_for(self.recipe), Calibration(calls, reset, sequence=True))
        restore()

    def _flow(self, graph: Graph, prepares: bool) -> Flow:
        """The graph's operators go by the ids of the exported ones that they were made of."""
        recipe, sites = self.recipe, {}
        named = {override.node for override in recipe.overrides}
        for node in graph.calls:
            own = () if ":" in node.target or "assert" in node.target else node.origin
            module = node.scopes[-1][1][0] if node.scopes else ""
            name = next(filter(named.__contains__, own), "")
            sites[node.name] = Site(name, node.target, module, (), is_computing(node, graph))
        precision = recipe.lowering.precision if recipe.lowering else recipe.precision
        return Flow(sites, precision, prepares, None, targets.find(recipe.target).delegate)
