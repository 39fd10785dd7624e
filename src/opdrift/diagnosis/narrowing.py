"""Lowers a faulty segment again, alone and then apart, to confirm the fault and find its operator."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opdrift.diagnosis import blame, metrics, passes
from opdrift.diagnosis.backend_stage import BackendStage
from opdrift.diagnosis.case import Case, Fault
from opdrift.diagnosis.prepare_stage import PrepareStage
from opdrift.diagnosis.trace import Tracer
from opdrift.graph import extract
from opdrift.graph.interpreter import Interpreter, Values
from opdrift.graph.ir import Graph, Node, copied
from opdrift.graph.quantization import is_conversion, is_quantize
from opdrift.inputs.samples import Sample
from opdrift.report import Stage
from opdrift.worker.isolation import Died, isolated

_MOST_APART = 16
_CLOSER_DB = 6.0


@dataclass(frozen=True)
class Trial:
    """What a small graph did when it was lowered."""

    faults: list[Fault]
    delegated: frozenset[str]
    faulty_pass: str | None
    outputs: list[Any]


class _Given(Interpreter):
    def __init__(self, graph: Graph, given: Values) -> None:
        super().__init__(graph, torch.float64)
        self._given = given

    def keep(self, node: Node, value: Any) -> Any:
        return self._given.get(node.name, value)


def _accounts_for(graph: Graph, values: Values, given: Values, actual: list[Any]) -> bool:
    """Whether the graph, with these values in place of its own, comes close to its wrong outputs."""
    right, supposed = (
        run.outputs(run.run(inputs_of(graph, values))) for run in (_Given(graph, {}), _Given(graph, given))
    )
    return metrics.worst_sqnr(supposed, actual) >= max(metrics.worst_sqnr(right, actual), 0) + _CLOSER_DB


def narrowed(case: Case, fault: Fault) -> Fault:
    if case.lower_again is None or fault.mismatch is None or fault.mismatch.segment is None or not fault.ids:
        return fault
    case.progress(fault.stage, "lowering the suspect operators on their own")
    recording = case.recording
    graph = recording.exported if fault.stage == "prepare" else recording.reference
    values = exported_values(case, fault)
    whole = piece(recording.exported, {*fault.ids, *blame.origins(graph, fault.mismatch.segment.nodes)})
    together = attempt(case, fault.stage, whole, inputs_of(whole, values))
    if together is None:
        return _noted(fault, "It could not be lowered on its own to confirm this.")
    if not together.faults and case.scripted:
        return _noted(
            fault, "Lowered on its own with the target's defaults it is right: look at your own settings too."
        )
    if not together.faults:
        return _noted(fault, "Lowered on its own it is right, so the fault depends on its neighbours or its scales.")
    fault = replace(fault, faulty_pass=together.faulty_pass)
    if inner := _inside_body(case, fault, whole, values):
        return inner
    if not 1 < len(fault.ids) <= _MOST_APART:
        return _noted(fault, "It is wrong too when lowered on its own.")

    pieces = [piece(recording.exported, [name]) for name in fault.ids]
    inputs = tuple(value for part in pieces for value in inputs_of(part, values))
    apart = attempt(case, fault.stage, extract.side_by_side(pieces), inputs)
    if apart is None:
        return _noted(fault, "These operators are wrong too on their own, but could not be lowered apart.")
    if wrong := {name for found in apart.faults for name in found.ids}:
        results = iter(apart.outputs)
        given = {
            name: {ref.name: next(results) for ref in part.outputs}
            for name, part in zip(fault.ids, pieces, strict=True)
        }
        # An operator can have a fault of its own apart, such as a batch norm that is otherwise folded away.
        same = [n for n in fault.ids if n in wrong and _accounts_for(whole, values, given[n], together.outputs)]
        if len(same) == 1:
            return _noted(
                replace(fault, ids=tuple(same)), "Lowered apart, this operator alone gives its segment's error."
            )
        return _noted(fault, "These operators are wrong too on their own; apart, no one of them gives the same error.")
    if fault.stage == "backend" and not together.delegated.intersection(fault.ids) <= apart.delegated:
        return _noted(fault, "These operators are wrong too on their own; apart, the backend does not take them all.")
    return _noted(replace(fault, cause="fusion"), "These operators are right when lowered apart, and wrong together.")


class _Bodies(Interpreter):
    """Notes the first call of each body of control flow."""

    def __init__(self, graph: Graph, called: dict[Graph, Sample], is_body: bool = False) -> None:
        super().__init__(graph)
        self._called, self._is_body = called, is_body

    def branch(self, graph: Graph) -> Interpreter:
        return _Bodies(graph, self._called, is_body=True)

    def run(self, inputs: Sequence[Any], wanted: Collection[str] | None = None) -> Values:
        if self._is_body:
            self._called.setdefault(self.graph, copied(tuple(inputs)))
        return super().run(inputs, wanted)


def _inside_body(case: Case, fault: Fault, whole: Graph, values: Values) -> Fault | None:
    """A branch or loop is compared as one operator, so its bodies are lowered on their own."""
    called: dict[Graph, Sample] = {}
    _Bodies(whole, called).run(inputs_of(whole, values))
    for body, inputs in called.items():
        trial = attempt(case, fault.stage, body, inputs)
        if trial and (
            ids := [name for found in trial.faults[:1] for name in found.ids if name in case.recording.sites]
        ):
            evidence = "The first operator named lies in its body, and is wrong when that is lowered on its own."
            return _noted(replace(fault, ids=(*ids, *fault.ids)), evidence)
    return None


def exported_values(case: Case, fault: Fault) -> Values:
    """Every value of the exported graph on the fault's sample."""
    sample = next(itertools.islice(case.samples, fault.sample or 0, None))
    return Interpreter(case.recording.exported).run(sample)


def piece(exported: Graph, ids: Collection[str]) -> Graph:
    """The operators, with the quantization around them where the graph has it."""
    names = [node.name for node in exported.calls if not set(node.origin).isdisjoint(ids)]
    before = exported.ancestors(names, stop=lambda name: not _converts(exported.nodes[name]))
    names = [node.name for node in before]
    for name in names:  # it grows on the way
        own = not _converts(exported.nodes[name]) or is_quantize(exported.nodes[name].target)
        names += [r.name for r in exported.readers[name] if own and is_conversion(r.target) and r.name not in names]
    return extract.cut(exported, names)


def _converts(node: Node) -> bool:
    return is_conversion(node.target) or "choose_qparams" in node.target


def inputs_of(graph: Graph, values: Values) -> Sample:
    # Each input is a tensor of its own, or torch.export would take two of them for one.
    return tuple(
        node.spec.laid_out(values[node.name]).clone() if node.spec else values[node.name] for node in graph.inputs
    )


def attempt(case: Case, stage: Stage, graph: Graph, sample: Sample) -> Trial | None:
    """None if the graph cannot be lowered or run."""
    try:
        return isolated(lambda: _trial(case, stage, graph, sample))
    except Died:
        return None


def _trial(case: Case, stage: Stage, graph: Graph, sample: Sample) -> Trial:
    assert case.lower_again is not None
    with passes.logging_rewrites() as rewrites:
        recording, backend = case.lower_again(graph, sample, case.backend.recipe)
    small = Case(recording, backend, [sample], case.tolerances)
    before = Interpreter(recording.exported if stage == "prepare" else recording.reference)
    values = before.run(sample)
    checker: PrepareStage | BackendStage
    if stage == "prepare" and recording.prepared is not None:
        after = Interpreter(recording.prepared)
        checker, prepared = PrepareStage(small), after.run(sample)
        checker.add(0, sample, before.outputs(values), prepared)
        outputs = after.outputs(prepared)
    else:
        checker, trace = BackendStage(small), Tracer(recording, backend).trace(sample)
        checker.add(0, sample, values, trace)
        outputs = trace.outputs
    faults, expected = checker.faults(), before.outputs(values)
    named = passes.faulty_pass(rewrites, values, expected, outputs) if faults else None
    delegated = frozenset(name for p in recording.partitions for name in blame.origins(p.graph, p.graph.nodes))
    return Trial(faults, delegated, named, outputs)


def _noted(fault: Fault, evidence: str) -> Fault:
    return replace(fault, evidence=(*fault.evidence, evidence))
