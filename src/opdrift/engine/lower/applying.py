"""Applies a recipe at the calls of a script's lowering: in the script itself, and wherever those calls are repeated."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from opdrift.core import targets
from opdrift.core.recipe import Recipe
from opdrift.engine.graph.ir import Graph
from opdrift.engine.graph.operators import is_computing
from opdrift.engine.lower import snippets
from opdrift.engine.lower.pasting import Pasted, Snippet, one_program
from opdrift.engine.lower.snippets import Flow
from opdrift.engine.record import snapshot
from opdrift.engine.record.data import Site
from opdrift.engine.record.interception import Call

Form = Callable[[Recipe, Flow], Snippet | None]
"""One way to write a recipe as lines."""


class NotApplicable(Exception):
    """No lines make the recipe's changes in this lowering."""


class Applying:
    """The lines are written for the first graph that they change: the one that is prepared, or else lowered."""

    def __init__(self, recipe: Recipe, form: Form = snippets.with_marks) -> None:
        self.recipe, self._form = recipe, form
        self.pasted = Pasted(Snippet({}))
        self._prepared: Flow | None = None

    def run(self, call: Call) -> Any:
        return self.pasted.run(self.ready_for(call))

    def ready_for(self, call: Call) -> Call:
        """Write the lines that the call needs. Raises `NotApplicable`."""
        recipe = self.recipe
        if call.kind == "prepare" and recipe.requantizes and self._prepared is None:
            flow = self._prepared = self._flow(snapshot.of_module(call.subject), prepares=True)
        elif call.kind == "lower" and not recipe.is_default:
            call, program = one_program(call)
            flow = self._prepared or self._flow(snapshot.of_program(program), prepares=False)
            if call.function == targets.find(recipe.target).entry_point:
                flow = replace(flow, entry=frozenset(call.arguments))
        else:
            return call
        if (snippet := self._form(recipe, flow)) is None:
            lacks = recipe.requantizes and not flow.prepares
            raise NotApplicable(
                "it changes the quantization, and the script does not call prepare_pt2e"
                if lacks
                else f"the target {recipe.target} cannot make its changes in a script"
            )
        self.pasted.snippet = snippet
        return call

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
