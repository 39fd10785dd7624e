"""Lowers a faulty segment again, alone and then apart, to confirm the fault and to find its operator and pass."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from opdrift.core.isolation import Died, isolated, together
from opdrift.core.report import Stage
from opdrift.core.thresholds import CLEARLY_BETTER_DB
from opdrift.engine.diagnose import blame
from opdrift.engine.diagnose.case import Case, Fault
from opdrift.engine.diagnose.passes import NamedPass, faulty_pass, logging_rewrites
from opdrift.engine.diagnose.stages.replayed import BackendStage, PrepareStage
from opdrift.engine.diagnose.tensor_order import reordered
from opdrift.engine.execute.executor import SessionRequest
from opdrift.engine.graph import extract, metrics
from opdrift.engine.graph.extract import inputs_of, piece
from opdrift.engine.graph.interpreter import Interpreter, Values
from opdrift.engine.graph.ir import Graph, Node, Sample, copied

_MOST_APART = 16


@dataclass(frozen=True)
class _PieceResult:
    """What a small graph did when it was lowered."""

    faults: list[Fault]
    delegated: frozenset[str]
    faulty_pass: NamedPass | None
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
    return metrics.worst_sqnr(supposed, actual) >= max(metrics.worst_sqnr(right, actual), 0) + CLEARLY_BETTER_DB


def all_narrowed(case: Case, faults: Sequence[Fault]) -> list[Fault]:
    """On the cores that are there."""

    def without_tensors(fault: Fault) -> Fault:
        return replace(narrowed(case, fault), mismatch=None, output=None, others=())

    at_once = case.side_by_side if case.lowerer and not case.executor.shared else 1
    found = together([partial(without_tensors, fault) for fault in faults], at_once)
    pairs = zip(faults, found, strict=True)
    return [replace(new, mismatch=old.mismatch, output=old.output, others=old.others) for old, new in pairs]


def narrowed(case: Case, fault: Fault) -> Fault:
    if case.lowerer is None or fault.mismatch is None or fault.mismatch.segment is None or not fault.ids:
        return fault
    recording = case.recording
    if fault.stage == "prepare" and (rewrites := [each for each in recording.rewrites if each.id in fault.ids]):
        # A piece is cut from the model in eval mode, so it would not go through that switch.
        changes = (f"{r.function} changed its {r.argument} from {r.before} to {r.after}." for r in rewrites)
        return replace(fault, ids=tuple(dict.fromkeys(each.id for each in rewrites)), evidence=tuple(changes))
    graph = recording.exported if fault.stage == "prepare" else recording.reference
    whole = piece(recording.exported, {*fault.ids, *blame.origins(graph, fault.mismatch.segment.nodes)})
    pieces = [piece(recording.exported, [name]) for name in fault.ids[:_MOST_APART]]
    sample = next(itertools.islice(case.samples, fault.sample or 0, None))
    values = Interpreter(recording.exported).run(sample, {n.name for part in (whole, *pieces) for n in part.inputs})
    joined = _attempt(case, fault.stage, whole, inputs_of(whole, values))
    if joined is None:
        return _noted(fault, "It could not be lowered on its own to confirm this.")
    if not joined.faults and fault.stage == "backend" and not recording.delegated & set(fault.ids) <= joined.delegated:
        return _noted(fault, "On its own the backend does not take it, so it could not be confirmed that way.")
    fault = replace(fault, right_alone=not joined.faults)
    if not joined.faults and not case.lowerer.faithful:
        return _noted(
            fault, "Lowered on its own with the target's defaults it is right: look at your own settings too."
        )
    if not joined.faults:
        by_hand = ", or on what your script does to the graph outside of passes" * case.lowerer.scripted
        return _noted(
            fault, f"Lowered on its own it is right, so the fault depends on its neighbours or its scales{by_hand}."
        )
    fault = replace(fault, faulty_pass=joined.faulty_pass)
    if inner := _inside_body(case, fault, whole, values):
        return inner
    if not 1 < len(fault.ids) <= _MOST_APART:
        return _noted(fault, "It is wrong too when lowered on its own.")

    inputs = tuple(value for part in pieces for value in inputs_of(part, values))
    apart = _attempt(case, fault.stage, extract.side_by_side(pieces), inputs)
    if apart is None:
        return _noted(fault, "These operators are wrong too on their own, but could not be lowered apart.")
    if wrong := {name for found in apart.faults for name in found.ids}:
        results = iter(apart.outputs)
        given = {
            name: {ref.name: next(results) for ref in part.outputs}
            for name, part in zip(fault.ids, pieces, strict=True)
        }
        # An operator can have a fault of its own apart, such as a batch norm that is otherwise folded away.
        same = [n for n in fault.ids if n in wrong and _accounts_for(whole, values, given[n], joined.outputs)]
        if len(same) == 1:
            return _noted(
                replace(fault, ids=tuple(same)), "Lowered apart, this operator alone gives its segment's error."
            )
        return _noted(fault, "These operators are wrong too on their own; apart, no one of them gives the same error.")
    if fault.stage == "backend" and not joined.delegated.intersection(fault.ids) <= apart.delegated:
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


def bodies_called(graph: Graph, sample: Sample) -> dict[Graph, Sample]:
    called: dict[Graph, Sample] = {}
    _Bodies(graph, called).run(sample, wanted=())
    return called


def _inside_body(case: Case, fault: Fault, whole: Graph, values: Values) -> Fault | None:
    """A branch or loop is compared as one operator, so its bodies are lowered on their own."""
    for body, inputs in bodies_called(whole, inputs_of(whole, values)).items():
        trial = _attempt(case, fault.stage, body, inputs)
        if trial and (
            ids := [name for found in trial.faults[:1] for name in found.ids if name in case.recording.sites]
        ):
            evidence = "The first operator named lies in its body, and is wrong when that is lowered on its own."
            return _noted(replace(fault, ids=(*ids, *fault.ids)), evidence)
    return None


def _attempt(case: Case, stage: Stage, graph: Graph, sample: Sample) -> _PieceResult | None:
    """None if the graph cannot be lowered or run in time."""
    case.progress(stage, "lowering the suspect operators on their own")
    try:
        return isolated(lambda: _outcome(case, stage, graph, sample), case.experiment_seconds)
    except Died:
        return None


def _outcome(case: Case, stage: Stage, graph: Graph, sample: Sample) -> _PieceResult:
    assert case.lowerer is not None
    with logging_rewrites() as rewrites:
        lowered = case.lowerer.piece(graph, sample, "quantize" if stage == "prepare" else "runtime")
    small = Case.of_piece(lowered, sample, case.tolerances, case.executor.remote if stage == "backend" else None)
    recording = small.recording
    before = Interpreter(recording.exported if stage == "prepare" else recording.reference)
    values = before.run(sample)
    checker: PrepareStage | BackendStage
    if stage == "prepare" and recording.prepared is not None:
        after = Interpreter(recording.prepared)
        checker, prepared = PrepareStage(small), after.run(sample)
        checker.add(0, sample, before.outputs(values), prepared)
        outputs = after.outputs(prepared)
    else:
        checker, trace = (
            BackendStage(small),
            small.executor.open(SessionRequest(recording, [sample])).watched(0, sample),
        )
        checker.add(0, sample, values, reordered(checker.replay.judge, sample, trace))
        outputs = trace.outputs
    faults, expected = checker.faults(), before.outputs(values)
    named = faulty_pass(rewrites, values, expected, outputs) if faults else None
    return _PieceResult(faults, recording.delegated, named, outputs)


def _noted(fault: Fault, evidence: str) -> Fault:
    return replace(fault, evidence=(*fault.evidence, evidence))
