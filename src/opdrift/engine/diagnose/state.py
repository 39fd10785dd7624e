"""Mutable buffers from call to call and from method to method, and faults in carrying them.

A graph for a sequence takes its buffers as further inputs, so each call is judged like any other sample.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch

from opdrift.core.report import Stage
from opdrift.core.thresholds import CONVINCING_DB, PREDICTS_DB
from opdrift.core.words import decibels
from opdrift.engine.diagnose import blame
from opdrift.engine.diagnose.case import Case, Fault
from opdrift.engine.diagnose.output_judge import Miss
from opdrift.engine.graph import metrics
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import INPUT, Graph, Node, Sample, carried, initial_state, own_inputs, refs
from opdrift.engine.load import order
from opdrift.engine.record.data import Recording

_MOST_TRIED = 8


@dataclass(frozen=True)
class StateBuffer:
    key: str
    """The same in all methods that share it."""
    path: str
    initial: torch.Tensor


class Carried:
    """One side's buffers between calls, as one method sees them. For a graph that takes none, it changes nothing."""

    def __init__(self, graph: Graph, buffers: Sequence[StateBuffer], held: dict[str, Any]) -> None:
        """`held` has what the calls since the last load have written, by key."""
        self.graph, self._held = graph, held
        self.buffers = dict(zip(carried(graph), buffers, strict=False))

    def given(self, sample: Sample, unknown: Mapping[str, Any] | None = None) -> Sample:
        """The sample with this side's buffers. `unknown` stands in for those that were written unseen."""
        held = {name: self._held.get(each.key, each.initial) for name, each in self.buffers.items()}
        values = ((unknown or {}).get(name, self.buffers[name].initial) if v is None else v for name, v in held.items())
        return (*own_inputs(self.graph, sample), *values)

    def keep(self, values: Mapping[str, Any]) -> None:
        for name, buffer in self.buffers.items():
            if name in self.graph.updates:
                value = values.get(self.graph.updates[name])
                self._held[buffer.key] = None if value is None else value.to(buffer.initial.dtype)

    def run(self, sample: Sample) -> list[Any]:
        """Make the call on this side's graph, and return its outputs."""
        run = Interpreter(self.graph)
        self.keep(values := run.run(self.given(sample), wanted=()))
        return run.outputs(values)

    @property
    def values(self) -> list[Any]:
        return [self._held.get(each.key, each.initial) for each in self.buffers.values()]


class State:
    """The buffers of a program's methods, on each side of the comparison."""

    def __init__(self, cases: Sequence[Case]) -> None:
        self._cases = {case.recording.method: case for case in cases}
        written: dict[str, torch.Tensor] = {}
        for case in cases if cases[0].turns else ():
            for path, initial in initial_state(case.recording.exported).items():
                written.setdefault(case.recording.buffer_key(path), initial)
        self._buffers = {
            method: [
                StateBuffer(key, path, written[key])
                for path in _used(case)
                if (key := case.recording.buffer_key(path)) in written
            ]
            for method, case in self._cases.items()
        }
        keys = [buffer.key for buffers in self._buffers.values() for buffer in buffers]
        self.spans_methods = len(set(keys)) < len(keys)
        self._sides: dict[str, dict[str, Any]] = defaultdict(dict)
        self.changed = set[str]()
        """The keys of the buffers that some call has changed in the model."""
        self.read = self._read()
        """The keys of those that some call's outputs depend on."""

    def reset(self) -> None:
        for held in self._sides.values():
            held.clear()

    def carried(self, side: str, method: str, graph: Graph) -> Carried:
        return Carried(graph, self._buffers[method], self._sides[side])

    def note_changes(self) -> None:
        initial = {each.key: each.initial for buffers in self._buffers.values() for each in buffers}
        fresh = ((key, value) for key, value in self._sides["export"].items() if key not in self.changed)
        self.changed.update([key for key, value in fresh if not torch.equal(value, initial[key])])

    def is_visible(self, stage: Stage) -> bool:
        """Whether every method's graph of this stage shows its buffers as the model has them."""
        return not any(
            self._lacks(case, _graphs(case.recording)[stage], buffer)
            for method, case in self._cases.items()
            for buffer in self._buffers[method]
        )

    def lifted(self, method: str, graph: Graph) -> Graph:
        """The graph with the method's buffers as its last inputs."""
        if not (buffers := self._buffers[method]):
            return graph
        own = {path: graph.nodes[name] for name, path in graph.stored}
        state = [replace(own.get(each.path, Node(f"{each.path}.unread", INPUT)), target=INPUT) for each in buffers]
        first = {node.name: node for node in (*graph.inputs, *state)}
        nodes = first | {name: node for name, node in graph.nodes.items() if name not in first}
        constants = {name: value for name, value in graph.constants.items() if name not in first}
        paths = {node.name: each.path for node, each in zip(state, buffers, strict=True)}
        return replace(graph, nodes=nodes, constants=constants, state=tuple(paths), paths=paths)

    def followed(self, case: Case) -> Case:
        """The case with lifted graphs. Each sample ends with the buffers that the model has before that call."""
        recording, method = case.recording, case.recording.method
        if not self._buffers[method]:
            return case
        exported = self.lifted(method, recording.exported)
        lifted = replace(
            recording,
            exported=exported,
            prepared=recording.prepared and self.lifted(method, recording.prepared),
            reference=exported
            if recording.reference is recording.exported
            else self.lifted(method, recording.reference),
            lowered=self.lifted(method, recording.lowered),
        )
        return replace(case, recording=lifted, samples=_Calls(self, method))

    def calls(self, method: str) -> Iterator[Sample]:
        """Run the model anew through all calls, for those of one method with their buffers."""
        held, cases = dict[str, Any](), list(self._cases.values())
        sides = [Carried(self.lifted(m, c.recording.exported), self._buffers[m], held) for m, c in self._cases.items()]
        for number, _, sample, fresh in order.merged([(case.samples, case.turns) for case in cases]):
            if fresh:
                held.clear()
            if cases[number].recording.method == method:
                yield sides[number].given(sample)
            sides[number].run(sample)

    def lost(self, method: str) -> list[Fault]:
        """For each buffer that a stage has made a constant, though the calls write it and read it."""
        case, found = self._cases[method], []
        for buffer in (each for each in self._buffers[method] if each.key in self.read & self.changed):
            stages = (
                s for s, graph in _graphs(case.recording).items() if self._lacks(case, graph, buffer, strict=False)
            )
            if (stage := next(stages, None)) is None or _has_other_state(case.recording, stage):
                continue
            if writer := _writers(case.recording, buffer.path):
                summary = f"Writes the buffer {buffer.path}, and the graph after this stage no longer does."
                evidence = "Every call starts from the buffer's first value. Try writing it with `copy_`."
            else:
                summary = f"Reads the buffer {buffer.path}, which this stage has turned into a constant."
                evidence = "So it never sees what another method writes there."
            ids = writer or _readers(case.recording, buffer.path)
            found.append(Fault(stage, ids, summary, cause="state", evidence=(evidence,)))
        return found

    def not_carried(self, method: str, miss: Miss) -> Fault | None:
        """A wrong output that is what the model gives if a buffer has lost all that earlier calls wrote."""
        case, buffers = self._cases[method], self._buffers[method]
        if not buffers or case.turns[miss.sample].fresh:
            return None
        run, sample = Interpreter(self.lifted(method, case.recording.exported)), _nth(self.calls(method), miss.sample)
        own, held = sample[: -len(buffers)], sample[-len(buffers) :]
        for lost in (*([each] for each in buffers[:_MOST_TRIED]), buffers):
            given = (each.initial if any(each is b for b in lost) else v for each, v in zip(buffers, held, strict=True))
            predicted = run.outputs(run.run((*own, *given), wanted=()))[miss.output]
            if (sqnr := metrics.sqnr(predicted, miss.mismatch.actual)) >= max(
                miss.sqnr_db + PREDICTS_DB, CONVINCING_DB
            ):
                summary = f"Reads the buffer {lost[0].path}, which does not hold what earlier calls wrote."
                evidence = f"With the buffer's first value, the model gives the wrong output too ({decibels(sqnr)})."
                ids = _readers(case.recording, lost[0].path)
                return replace(miss.unlocated(), ids=ids, summary=summary, cause="state", evidence=(evidence,))
        return None

    def _lacks(self, case: Case, graph: Graph, buffer: StateBuffer, strict: bool = True) -> bool:
        """With `strict`, a buffer in another layout or type counts as lacking."""
        exported = case.recording.exported
        own, model = _node(graph, buffer.path), _node(exported, buffer.path)
        if own is None or model is None or (model.name in exported.state and own.name not in graph.state):
            return True
        return strict and (own.spec != model.spec or (own.name in graph.state and own.name not in graph.updates))

    def _read(self) -> set[str]:
        found, count = set[str](), -1
        while count < (count := len(found)):
            for method, case in self._cases.items():
                graph = case.recording.exported
                names = {each.key: node.name for each in self._buffers[method] if (node := _node(graph, each.path))}
                ends = [graph.updates[names[key]] for key in found if names.get(key) in graph.updates]
                needed = _needed(graph, [*(ref.name for ref in refs(graph.outputs)), *ends])
                found |= {key for key, name in names.items() if name in needed}
        return found


@dataclass(frozen=True)
class _Calls:
    state: State
    method: str

    def __iter__(self) -> Iterator[Sample]:
        return self.state.calls(self.method)


def _nth(samples: Iterator[Sample], index: int) -> Sample:
    return next(islice(samples, index, None))


def _used(case: Case) -> list[str]:
    graph = case.recording.exported
    return [path for name, path in graph.stored if name in graph.state or name in graph.live]


def _graphs(recording: Recording) -> dict[Stage, Graph]:
    prepared = recording.prepared or recording.exported
    return {"prepare": prepared, "quantize": recording.reference, "backend": recording.lowered}


def _node(graph: Graph, path: str) -> Node | None:
    return next((graph.nodes[name] for name, own in graph.stored if own == path), None)


def _has_other_state(recording: Recording, stage: Stage) -> bool:
    """A stage may keep a buffer under another name, or inside a delegate."""
    known = {path for _, path in recording.exported.stored}
    inside = stage == "backend" and any(partition.graph.state for partition in recording.partitions)
    return inside or not known.issuperset(_graphs(recording)[stage].paths.values())


def _needed(graph: Graph, ends: Sequence[str]) -> set[str]:
    """The values whose numbers reach these. `copy` takes only the shape of the tensor that it overwrites."""
    found = set(ends)
    for node in reversed(graph.calls):
        if node.name in found:
            found.update(ref.name for ref in refs((node.args[node.target == "aten.copy.default" :], dict(node.kwargs))))
    return found


def _writers(recording: Recording, path: str) -> tuple[str, ...]:
    graph, node = recording.exported, _node(recording.exported, path)
    update = graph.updates.get(node.name) if node else None
    return blame.maker_of(recording, update) if update else ()


def _readers(recording: Recording, path: str) -> tuple[str, ...]:
    node = _node(recording.exported, path)
    return blame.maker_of(recording, node.name) if node else ()
