"""Samples as consecutive calls, and what each call gave: its outputs, its buffers and a language model's token.

Mutable buffers become inputs, so each step is judged like any other sample.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opdrift.core.report import NodeId, Stage, Step, TokenChange
from opdrift.core.words import place
from opdrift.engine.diagnose import blame, metrics
from opdrift.engine.diagnose.case import Case, Fault
from opdrift.engine.diagnose.replay import Replay
from opdrift.engine.diagnose.simulation import Simulation
from opdrift.engine.diagnose.stages.layers import Layers
from opdrift.engine.diagnose.stages.scales import most_harmful
from opdrift.engine.graph.interpreter import Interpreter, Values
from opdrift.engine.graph.ir import INPUT, OBSERVER, Graph, Node, Sample
from opdrift.engine.load.decoding import last_logits
from opdrift.engine.record.data import Recording


def obstacle(recording: Recording) -> str | None:
    """Why the buffers cannot be followed from call to call; None if they can."""
    buffers = _buffers(recording.exported)
    for graph in (recording.exported, recording.reference, recording.lowered):
        found = _buffers(graph)
        for path, node in buffers.items():
            if path not in found or found[path].name not in graph.updates or found[path].spec != node.spec:
                return f"the lowering hides or changes the buffer {path}"
    return None


def with_state_as_inputs(recording: Recording, samples: Iterable[Sample]) -> tuple[Recording, Iterable[Sample]]:
    """The recording's graphs take their buffers after their inputs, and each sample ends with PyTorch's."""
    buffers = _buffers(recording.exported)
    initial = tuple(recording.exported.constants[node.name] for node in buffers.values())
    exported = _lifted(recording.exported, buffers)
    reference = exported if recording.reference is recording.exported else _lifted(recording.reference, buffers)
    prepared, lowered = recording.prepared and _lifted(recording.prepared, buffers), _lifted(recording.lowered, buffers)
    lifted = replace(recording, exported=exported, prepared=prepared, reference=reference, lowered=lowered)
    return lifted, Calls(exported, samples, initial)


def _buffers(graph: Graph) -> dict[str, Node]:
    return {path: graph.nodes[name] for name, path in graph.paths.items()}


def _lifted(graph: Graph, buffers: dict[str, Node]) -> Graph:
    own = _buffers(graph)
    state = [replace(own.get(path, Node(f"{path}.unread", INPUT)), target=INPUT) for path in buffers]
    first = {node.name: node for node in (*graph.inputs, *state)}
    nodes = first | {name: node for name, node in graph.nodes.items() if name not in first}
    constants = {name: value for name, value in graph.constants.items() if name not in first}
    return replace(graph, nodes=nodes, constants=constants, state=tuple(node.name for node in state))


class Carried:
    """One side's buffers between calls. For a graph that takes none as inputs, it changes nothing."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.names = [name for name in graph.state if graph.nodes[name].target == INPUT]
        self.buffers: tuple[Any, ...] = ()

    def own(self, sample: Sequence[Any]) -> Sample:
        """The sample as the model itself takes it."""
        return tuple(sample[: len(sample) - len(self.names)])

    def given(self, sample: Sample) -> Sample:
        """The sample with this side's buffers."""
        return self.own(sample) + self.buffers if self.buffers else sample

    def keep(self, values: Values) -> None:
        self.buffers = tuple(values[self._graph.updates[name]] for name in self.names)


class Calls:
    """The samples, each with the buffers that PyTorch has before that call."""

    def __init__(self, graph: Graph, samples: Iterable[Sample], initial: tuple[Any, ...]) -> None:
        self._graph, self._samples, self._initial = graph, samples, initial
        self._made: tuple[Sample, tuple[Any, ...]] | None = None

    def made(self, call: Sample, buffers: tuple[Any, ...]) -> None:
        """A reader that has run the graph on a call says what that left, which saves running it again."""
        self._made = call, buffers

    def __iter__(self) -> Iterator[Sample]:
        carried, last = Carried(self._graph), None
        for sample in self._samples:
            if self._made and self._made[0] is last:
                carried.buffers = self._made[1]
            elif last is not None:
                carried.keep(Interpreter(self._graph).run(last, wanted=()))
            yield (last := carried.given(sample + self._initial))


@dataclass(frozen=True)
class _Change:
    step: int
    sample: Sample
    tokens: tuple[int, int]
    """PyTorch's and the target's."""
    lead: float
    stage: Stage
    by_faults: bool
    """Whether the reference, given only the errors of the backend's faults, takes the target's token too."""


class Steps:
    def __init__(self, case: Case, replay: Replay) -> None:
        """The replay is that of the `backend` stage."""
        self._case, self._replay = case, replay
        self.rows: list[Step] = []
        self.layers = Layers(case.recording)
        self._twin = Carried(case.recording.reference)
        self._faulty, self._twin_token = False, -1
        self._change: _Change | None = None

    def add(
        self,
        index: int,
        sample: Sample,
        pytorch: list[Any],
        outputs: Mapping[Stage, list[Any]],
        buffers: Sequence[tuple[str, Any, Any]],
        layers: dict[str, float],
    ) -> None:
        """`buffers` has each one's name, and its value after this call in PyTorch and on the target."""
        final = list(outputs.values())[-1]
        sqnr, name = min(((metrics.sqnr(right, own), name) for name, right, own in buffers), default=(None, None))
        tokens = (_token(pytorch), _token(final)) if self._case.settings.decode else None
        self.rows.append(Step(index, metrics.worst_sqnr(pytorch, final), name, sqnr, tokens, layers))
        if tokens and tokens[0] != tokens[1] and self._change is None:
            stage = next(stage for stage, given in outputs.items() if _token(given) != tokens[0])
            by_faults = self._faulty and self._twin_token == tokens[1]
            self._change = _Change(index, sample, tokens, _lead(pytorch, tokens), stage, by_faults)

    def follow(self, sample: Sample, reference: Values, seen: Values) -> None:
        """Run a twin of the reference graph that shares the backend's faults, and none of its rounding."""
        if not self._case.settings.decode or self._change:
            return
        judge, errors = self._replay.judge, {}
        for segment in (outcome.segment for outcome in self._replay.outcomes if outcome.mismatch):
            if all(name in seen for name in (segment.end, *segment.inputs)) and seen[segment.end].is_floating_point():
                expected = judge.expected(segment, {name: seen[name] for name in segment.inputs})
                errors[segment.end] = seen[segment.end] - expected.to(seen[segment.end].dtype)
        self._faulty |= bool(errors)
        twin = _WithErrors(judge.graph, errors)
        values = twin.run(self._twin.given(sample), wanted=()) if self._faulty else reference
        self._twin.keep(values)
        self._twin_token = _token(twin.outputs(values))

    def token_change(self, faults: Sequence[Fault]) -> TokenChange | None:
        if (change := self._change) is None:
            return None
        behind = [fault for fault in faults if fault.stage == "backend"] if change.by_faults else []
        ids = [name for fault in behind for name in fault.ids]
        if change.stage == "backend" and ids:
            whose = "these findings" if behind[1:] else self._named(ids[0])
            why = f"With the local error of {whose} and no other, the reference takes that token too."
        elif change.stage == "quantize" and self._case.recording.prepared and self._case.recording.scale_groups:
            ids, why = self._harmful_scale(change, self._case.recording.prepared)
        else:
            ids, why = [], f"It changes at the {change.stage} stage, and no one operator was shown to be behind it."
        right, wrong = change.tokens
        summary = (
            f"The first token differs at step {change.step}: {wrong} in place of {right}, "
            f"which leads it by {change.lead:.3g} in PyTorch. {why}"
        )
        nodes = tuple(NodeId(self._case.recording.method, name) for name in ids)
        return TokenChange(change.step, change.stage, nodes, summary)

    def _harmful_scale(self, change: _Change, graph: Graph) -> tuple[list[str], str]:
        groups = self._case.recording.scale_groups
        members = {n.args[1]: n for n in reversed(graph.calls) if n.target == OBSERVER and groups[n.args[1]]}

        def lead(active: Sequence[int]) -> float:
            self._case.progress("quantize", "looking for the scale behind the first wrong token")
            run = Simulation(graph, {index: group for index in active if (group := groups[index])})
            return _lead(run.outputs(run.run(change.sample, wanted=())), change.tokens)

        if not members:
            return [], "Quantization changes it."
        group = most_harmful(sorted(members), lead)
        ids = list(blame.to_blame(self._case.recording, blame.nearest_origin(graph, members[group].name))[:1])
        if not ids or (left := lead([group])) > 0:
            return [], "Quantization changes it, and no one scale was found that does so alone."
        return ids, f"Quantizing nothing but the scale of {self._named(ids[0])} turns that lead into {left:.3g}."

    def _named(self, name: str) -> str:
        site = self._case.recording.sites[name]
        return f"{site.op} ({', '.join(filter(None, (site.module, place(site.source))))})"


class _WithErrors(Interpreter):
    def __init__(self, graph: Graph, errors: Mapping[str, torch.Tensor]) -> None:
        super().__init__(graph)
        self._errors = errors

    def keep(self, node: Node, value: Any) -> Any:
        return value + self._errors[node.name].to(value.dtype) if node.name in self._errors else value


def _token(outputs: Sequence[Any]) -> int:
    return int(last_logits(outputs).argmax())


def _lead(outputs: Sequence[Any], tokens: tuple[int, int]) -> float:
    logits = last_logits(outputs)
    return float(logits[tokens[0]] - logits[tokens[1]])
