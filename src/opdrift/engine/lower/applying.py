"""Applies a recipe at the calls of a script's lowering: in the script itself, and wherever those calls are repeated."""

import copy
from dataclasses import replace
from typing import Any

from torch import fx

from opdrift.core import targets
from opdrift.core.recipe import Recipe
from opdrift.engine.graph.ir import Graph
from opdrift.engine.graph.operators import is_computing
from opdrift.engine.load.model import state_keeper
from opdrift.engine.lower import edits, snippets
from opdrift.engine.lower.calibration import Arguments, Calibration
from opdrift.engine.lower.memory_order import make_contiguous
from opdrift.engine.lower.pasting import Pasted, Snippet, one_program
from opdrift.engine.lower.snippets import Flow
from opdrift.engine.protocol import backend_for
from opdrift.engine.record import snapshot
from opdrift.engine.record.data import Site
from opdrift.engine.record.interception import Call


class NotApplicable(Exception):
    """The recipe's changes cannot be made in this lowering."""


class Applying:
    """Operators are marked in the first graph that the recipe changes: the one that is prepared, or else lowered."""

    def __init__(self, recipe: Recipe, by_options: bool = False) -> None:
        """`by_options` uses only the backend's own options, as lines that a user can paste."""
        self.recipe, self._by_options = recipe, by_options
        self.pasted = Pasted(Snippet({}))
        self._prepared: Flow | None = None
        self._calibration: Calibration | None = None
        self._hook: Any = None

    def run(self, call: Call) -> Any:
        return self.made(self.ready_for(call))

    def ready_for(self, call: Call) -> Call:
        """Write the lines that the call needs. Raises `NotApplicable`."""
        recipe, subject = self.recipe, None
        if call.kind == "prepare" and recipe.requantizes and self._prepared is None:
            flow = self._prepared = self._flow(snapshot.of_module(subject := call.subject), prepares=True)
        elif call.kind == "lower" and not recipe.is_default:
            call, program = one_program(call)
            if ids := recipe.nodes("contiguous"):
                make_contiguous(program, ids)
            subject = None if self._prepared else program
            flow = self._prepared or self._flow(snapshot.of_program(program), prepares=False)
            if call.function == targets.find(recipe.target).entry_point:
                flow = replace(flow, entry=frozenset(call.arguments))
        else:
            return call
        if recipe.requantizes and not flow.prepares:
            raise NotApplicable("it changes the quantization, and the script does not call prepare_pt2e")
        if (snippet := (snippets.with_options if self._by_options else snippets.with_marks)(recipe, flow)) is None:
            raise NotApplicable(f"the target {recipe.target} cannot make its changes in a script")
        if subject is not None and not self._by_options:
            snippets.mark(subject.graph, recipe)
        self.pasted.snippet = snippet
        return call

    def made(self, call: Call) -> Any:
        """The result of a call that is ready."""
        if call.kind == "convert" and (calibration := self._calibration):
            self._hook.remove()
            self._calibration, restore = None, state_keeper(calibration.buffers)
            edits.apply("convert", call.subject, backend_for(self.recipe), calibration)
            restore()
        buffers = dict(call.subject.named_buffers()) if call.kind == "prepare" else {}
        result = self.pasted.run(call)
        if call.kind == "prepare" and self._prepared and not self._by_options and self._hook is None:
            self._before_calibration(result, set(buffers))
        return result

    def _before_calibration(self, prepared: fx.GraphModule, buffers: set[str]) -> None:
        backend, calls = backend_for(self.recipe), list[Arguments]()
        self._calibration = Calibration.of(prepared, buffers, calls, sequence=True)
        edits.apply("calibrate", prepared, backend, self._calibration)
        needed = any(edit.takes_calls for edit in edits.edits(backend))

        def keep(_: Any, args: Any, kwargs: Any) -> None:
            calls.extend([copy.deepcopy((args, kwargs))] if needed else [])

        self._hook = prepared.register_forward_pre_hook(keep, with_kwargs=True)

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
