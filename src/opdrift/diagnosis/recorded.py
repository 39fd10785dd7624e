"""Traces and the `runtime` stage, from what a device recorded and not from a run here."""

from dataclasses import dataclass, replace
from typing import Any

from opdrift.backends.dumping import Run
from opdrift.backends.protocol import Arithmetic, Backend
from opdrift.diagnosis import blame, causes
from opdrift.diagnosis.case import Case, Fault
from opdrift.diagnosis.replay import Replay
from opdrift.diagnosis.tolerance import Judge
from opdrift.diagnosis.trace import Trace, Tracer
from opdrift.graph.interpreter import Interpreter
from opdrift.graph.ir import DELEGATE, Graph, Node
from opdrift.inputs.samples import Sample
from opdrift.recording.data import Recording


@dataclass(frozen=True)
class RecordedTrace(Trace):
    run: Run


class RecordedTracer(Tracer):
    """Goes on from the device's own values, so that each delegate is judged on the inputs that it really had."""

    def __init__(self, recording: Recording, backend: Backend, run: Run) -> None:
        super().__init__(recording, backend)
        self._run = run

    def call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if node.target != DELEGATE:
            return super().call(node, args, kwargs)
        self._dumps[args[0]] = self._run.dumps[args[0]]
        return list(self._run.dumps[args[0]].outputs)

    def keep(self, node: Node, value: Any) -> Any:
        return self._run.values.get(node.name, value)

    def branch(self, graph: Graph) -> Interpreter:
        body = RecordedTracer(self._recording, self._backend, replace(self._run, values={}))
        body.graph = graph
        return body

    def trace(self, sample: Sample) -> RecordedTrace:
        trace = super().trace(sample)
        return RecordedTrace(trace.outputs, trace.readings, trace.lowered, self._run)


class RecordedRuntime:
    """Replays each CPU kernel of the lowered graph on the device's values."""

    def __init__(self, case: Case) -> None:
        self._recording = case.recording
        self.replay = Replay(Judge(case.recording.lowered, Arithmetic(), case.tolerances))

    def add(self, index: int, sample: Sample, trace: Trace) -> list[Any]:
        assert isinstance(trace, RecordedTrace)
        self.replay.add(index, sample, trace.run.values)
        return trace.outputs

    def observe(self, sample: Sample) -> dict[str, Any]:
        """Nothing more: the trace has the runtime's values already."""
        return {}

    def close(self) -> None:
        """It has loaded nothing."""

    def faults(self) -> list[Fault]:
        return [self._described(fault) for fault in blame.faults_of(self.replay, "runtime", self._recording)]

    def _described(self, fault: Fault) -> Fault:
        assert fault.mismatch is not None and fault.mismatch.segment is not None
        if set(self._recording.lowered.state).isdisjoint(fault.mismatch.segment.nodes):
            where = "The runtime's own CPU kernel computes this, outside any delegate."
            return causes.explained(replace(fault, evidence=(where,)), self.replay.judge)
        doubt = "It reads a mutable buffer, which a dump does not show. That may not start from its initial value."
        return replace(fault, evidence=(doubt,))


def without_echoes(faults: list[Fault]) -> list[Fault]:
    """A recorded trace holds the kernels' results, so the `backend` stage sees each `runtime` fault too."""
    kernels = {name for fault in faults if fault.stage == "runtime" for name in fault.ids}
    return [fault for fault in faults if fault.stage != "backend" or kernels.isdisjoint(fault.ids)]
