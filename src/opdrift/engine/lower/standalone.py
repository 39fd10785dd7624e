"""Applies a recipe to the lowerings of this process, without recording or checking them."""

from collections import Counter
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch.export import ExportedProgram

from opdrift.core.errors import BadInput
from opdrift.core.recipe import Recipe
from opdrift.engine.load.subject import for_operators
from opdrift.engine.lower.applying import Applying, NotApplicable
from opdrift.engine.lower.pasting import one_program
from opdrift.engine.record import provenance, sites, snapshot
from opdrift.engine.record.interception import Call, intercepted

_PARTING = ("prepare", "lower", "partition", "emit")
_IN_FORCE: list[ExitStack] = []
"""The garbage collector would end hooks that the caller does not keep."""


def applied(recipe: Recipe, file: object) -> AbstractContextManager[Any]:
    """It is in force at once, and until it is left. `file` is for messages."""
    _IN_FORCE.append(hooks := ExitStack())
    hooks.enter_context(provenance.following())
    hooks.enter_context(intercepted(_Lowerings(recipe, file).run))
    return hooks


class _Lowerings:
    def __init__(self, recipe: Recipe, file: object) -> None:
        self._recipe, self._file, self._counts = recipe, file, Counter[str]()
        self._applying: Applying | None = None
        self._lowered = False

    def run(self, call: Call) -> Any:
        self._counts[call.kind] += 1
        if call.kind == "export":
            return _with_ids(call.run())
        own = self._recipe.lowering
        if own and call.kind in _PARTING and not own.has({call.kind: self._counts[call.kind]}):
            return call.run()
        try:
            if call.kind in ("prepare", "lower") and (self._applying is None or self._lowered):
                call = self._begun(call)
            self._lowered |= call.kind == "lower"
            return self._applying.run(call) if self._applying else call.run()
        except NotApplicable as reason:
            raise BadInput(
                f"{self._file}: cannot be applied: {reason}. Run `opdrift run --fix` on this script."
            ) from None

    def _begun(self, call: Call) -> Call:
        call, subject = one_program(call) if call.kind == "lower" else (call, call.subject)
        graph = snapshot.of_program(_with_ids(subject)) if call.kind == "lower" else snapshot.of_module(call.subject)
        nodes = (node for node in subject.graph.nodes if provenance.origin(node))
        known = [sites.site(node, graph) for node in nodes]
        ids = [name for node in graph.calls for name in node.origin]
        self._applying, self._lowered = (
            Applying(for_operators(self._recipe, known, ids, f"The model for {self._file}")),
            False,
        )
        return call


def _with_ids(program: ExportedProgram) -> ExportedProgram:
    """A model's first export gives its operators their ids. A later one has inherited them."""
    calls = [(name, node) for name, node in sites.calls(program.graph_module) if not provenance.converts(node)]
    if not any(provenance.origin(node) for _, node in calls):
        for name, node in calls:
            provenance.set_origin(node, [name])
    return program
