"""Which of a script's calls led to a graph. The calls keep their arguments, so that experiments can repeat them."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from executorch.exir import EdgeProgramManager
from torch import fx
from torch.export import ExportedProgram

from opdrift.core.errors import one_line
from opdrift.engine.record import pickling, provenance
from opdrift.engine.record.data import ScriptCall
from opdrift.engine.record.interception import Call

Chains = Mapping[str, tuple[ScriptCall, ...]]
"""For each method that a call works on, all calls up to it."""

_LAST_CALL = "opdrift_call"


class CallHistory:
    def __init__(self) -> None:
        self._numbers, self._counts = itertools.count(1), Counter[str]()
        self._by_tag: dict[str, tuple[ScriptCall, ...]] = {}
        self._by_manager: WeakKeyDictionary[Any, Chains] = WeakKeyDictionary()

    def extended(self, call: Call) -> Chains:
        """Call it first: a quantizer or partitioner is changed by its use."""
        try:
            pickled, trouble = pickling.dumps({} if call.kind in ("export", "module") else dict(call.arguments)), ""
        except Exception as error:  # the user's objects may hold anything
            pickled, trouble = None, one_line(error)
        self._counts[call.kind] += 1
        made = ScriptCall(next(self._numbers), call.kind, call.function, pickled, trouble, self._counts[call.kind])
        made = replace(made, onednn=bool(torch.backends.mkldnn.enabled), grad=torch.is_grad_enabled())
        if isinstance(call.subject, EdgeProgramManager):
            earlier = self._by_manager.get(call.subject, {})
            if call.kind == "transform":
                unused = replace(made, result_unused=True)
                self._by_manager[call.subject] = {method: (*chain, unused) for method, chain in earlier.items()}
        else:
            earlier = {method: self._before(graph) for method, graph in graphs(call.subject)}
        return {method: (*chain, made) for method, chain in earlier.items()}

    def made(self, result: Any, chains: Chains) -> None:
        if isinstance(result, EdgeProgramManager):
            self._by_manager[result] = chains
            return
        for (_, graph), chain in zip(graphs(result), chains.values(), strict=False):
            self._by_tag[tag := str(chain[-1].number) if chain else ""] = chain
            # Unlike an attribute, a tag goes along when the graph is copied.
            for node in (n for n in graph.nodes if provenance.origin(n) or provenance.read_tag(n, _LAST_CALL)):
                provenance.write_tag(node, _LAST_CALL, [tag])

    def calibrating(self, graph: fx.Graph) -> ScriptCall | None:
        """The call that left this graph, if the graph is prepared and not yet converted."""
        chain = self._before(graph)
        steps = [call.kind for call in chain if call.kind in ("prepare", "convert")]
        return chain[-1] if steps[-1:] == ["prepare"] else None

    def _before(self, graph: fx.Graph) -> tuple[ScriptCall, ...]:
        tags = (tag for node in graph.nodes for tag in provenance.read_tag(node, _LAST_CALL))
        return self._by_tag.get(next(tags, ""), ())


def ordinals(chains: Chains) -> dict[str, int]:
    """As `ScriptLowering.calls`, of the kinds of call at which two lowerings can part."""
    calls = (call for chain in chains.values() for call in reversed(chain))
    return {call.kind: call.ordinal for call in calls if call.kind in ("prepare", "lower", "partition", "emit")}


def graphs(subject: Any) -> Iterator[tuple[str, fx.Graph]]:
    """The graphs of a call's subject or result, by method. A module that has none yet gets an empty one."""
    if isinstance(subject, EdgeProgramManager):
        subject = {method: subject.exported_program(method) for method in sorted(subject.methods)}
    for method, each in subject.items() if isinstance(subject, dict) else [("forward", subject)]:
        yield method, each.graph if isinstance(each, fx.GraphModule | ExportedProgram) else fx.Graph()
