"""Applies a recipe to the lowerings of this process, without recording or checking them."""

import atexit
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any
from weakref import WeakKeyDictionary

from torch import fx
from torch.export import ExportedProgram

from opdrift.core import targets
from opdrift.core.errors import BadInput
from opdrift.core.recipe import Recipe
from opdrift.engine.load.subject import for_methods
from opdrift.engine.lower.recipe_applier import NotApplicable, RecipeApplier
from opdrift.engine.lower.snippet_runner import programs_of
from opdrift.engine.record import provenance, sites, snapshot
from opdrift.engine.record.data import Site
from opdrift.engine.record.interception import TO_EDGE, TO_EDGE_AND_LOWER, Call, delegate_of, intercepted, partitioners

_TAG = "opdrift_applying"


def applied(recipe: Recipe, file: object) -> AbstractContextManager[Any]:
    """It is in force at once, and until it is left. `file` is for messages."""
    hooks, lowerings = ExitStack(), _Lowerings(recipe, file)

    def at_exit() -> None:  # it also keeps the hooks from the garbage collector
        try:
            hooks.close()
        except BadInput as error:
            print(f"opdrift: {error}", file=sys.stderr)

    hooks.push(lambda failure, *_: None if failure else lowerings.require_use())
    hooks.callback(atexit.unregister, atexit.register(at_exit))
    hooks.enter_context(provenance.following())
    hooks.enter_context(intercepted(lowerings.run))
    return hooks


class _Lowerings:
    """A graph's tag, or its manager, tells which lowering a call belongs to."""

    def __init__(self, recipe: Recipe, file: object) -> None:
        self._recipe, self._file, self._counts, self._used = recipe, file, Counter[str](), False
        self._prepared: list[RecipeApplier] = []
        self._of_managers: WeakKeyDictionary[Any, RecipeApplier] = WeakKeyDictionary()

    def run(self, call: Call) -> Any:
        self._counts[call.kind] += 1
        if call.kind == "export":
            return _with_ids(call.run())
        if call.kind == "module":  # the program may come from a file
            _with_ids(call.subject)
        own = self._recipe.lowering
        if own and not own.has({call.kind: self._counts[call.kind]}):
            return call.run()
        try:
            call, applying = self._applying(call)
            result = applying.run(call) if applying else call.run()
        except NotApplicable as reason:
            self._used = True  # this error says it all
            raise BadInput(
                f"{self._file}: cannot be applied: {reason}. Run `opdrift run --fix` on this script."
            ) from None
        if applying and call.kind == "prepare":
            for node in result.graph.nodes:
                provenance.write_tag(node, _TAG, [f"{id(self)}:{len(self._prepared)}"])
            self._prepared.append(applying)
        elif applying and call.kind in ("lower", "transform", "partition"):
            self._of_managers[result] = applying
        self._used |= applying is not None and call.kind != "prepare"
        return result

    def require_use(self) -> None:
        if not self._used:
            raise BadInput(f"{self._file}: was not applied: no lowering that it is for came after `apply_recipe`.")

    def _applying(self, call: Call) -> tuple[Call, RecipeApplier | None]:
        if call.kind == "prepare":
            recipe = self._recipe.for_prepare(self._counts["prepare"])
            return call, RecipeApplier(
                self._resolved(recipe, {"forward": call.subject})
            ) if self._recipe.requantizes or self._recipe.weights else None
        if call.kind == "convert":
            return call, self._tagged(call.subject.graph)
        if call.kind != "lower":
            found = self._of_managers.get(call.subject) if call.kind in ("transform", "partition", "emit") else None
        else:
            call, programs = programs_of(call)
            parts = [self._tagged(_with_ids(program).graph) for program in programs.values()]
            converted = [any(map(provenance.converts, program.graph.nodes)) for program in programs.values()]
            found = parts[0] if len(parts) == 1 else None
            # A script may lower the float model too, to compare with.
            if not found and (not self._recipe.requantizes or any(converted)):
                prepared = [part for part, quantized in zip(parts, converted, strict=True) if part or quantized]
                found = RecipeApplier(self._resolved(self._recipe, programs)).joining(prepared)
        if found and not self._is_for_target(call):
            raise NotApplicable(f"it is for {self._recipe.target}, and the script lowers for another backend")
        return call, found

    def _is_for_target(self, call: Call) -> bool:
        target = targets.find(self._recipe.target)
        if call.kind == "lower" and call.function not in (TO_EDGE, TO_EDGE_AND_LOWER):
            return call.function == target.entry_point
        delegates = set(map(delegate_of, partitioners(call.arguments)))
        return not delegates or None in delegates or target.delegate in delegates

    def _tagged(self, graph: fx.Graph) -> RecipeApplier | None:
        tags = (tag.partition(":") for node in graph.nodes for tag in provenance.read_tag(node, _TAG))
        return next((self._prepared[int(number)] for owner, _, number in tags if owner == str(id(self))), None)

    def _resolved(self, recipe: Recipe, subjects: Mapping[str, fx.GraphModule | ExportedProgram]) -> Recipe:
        return for_methods(recipe, {n: _operators(each) for n, each in subjects.items()}, f"The model for {self._file}")


def _operators(subject: fx.GraphModule | ExportedProgram) -> tuple[list[Site], list[str]]:
    graph = snapshot.of_program(subject) if isinstance(subject, ExportedProgram) else snapshot.of_module(subject)
    module = subject.graph_module if isinstance(subject, ExportedProgram) else subject
    known = [sites.site(node, graph) for node in module.graph.nodes if provenance.origin(node)]
    return known, [name for _, node in sites.calls(module) for name in provenance.origin(node)]


def _with_ids(program: ExportedProgram) -> ExportedProgram:
    """A model's first export gives its operators their ids. A later one has inherited them."""
    calls = [(name, node) for name, node in sites.calls(program.graph_module) if not provenance.converts(node)]
    if not any(provenance.origin(node) for _, node in calls):
        for name, node in calls:
            provenance.set_origin(node, [name])
    return program
