"""The `runtime` stage: the lowered graph against the .pte on the ExecuTorch runtime."""

from dataclasses import replace
from typing import Any

import torch

from opdrift.backends.protocol import Arithmetic
from opdrift.diagnosis import aliasing, blame, causes, metrics
from opdrift.diagnosis.case import Case, Fault, Mismatch
from opdrift.diagnosis.replay import Replay
from opdrift.diagnosis.tolerance import Judge
from opdrift.diagnosis.trace import Trace, Tracer
from opdrift.diagnosis.watching import Watching
from opdrift.graph.ir import DELEGATE, GETITEM, INPUT
from opdrift.inputs.samples import Sample
from opdrift.recording import pte
from opdrift.report import MAX_SQNR

_ROUNDING_DB = 80.0
_CLEAR_GAIN_DB = 20.0


class RuntimeStage:
    def __init__(self, case: Case, tracer: Tracer, watching: Watching) -> None:
        assert case.recording.pte is not None
        self._recording, self._pte = case.recording, case.recording.pte
        self._tracer, self._watching = tracer, watching
        graph = self._graph = case.recording.lowered
        self._replay = Replay(Judge(graph, Arithmetic(), case.tolerances))
        self._exposed = {
            name: place
            for name, place in case.recording.emitted.items()
            if name in graph.varying and graph.nodes[name].spec is not None
        }
        self._programs = {False: self._pte}
        self._methods: dict[bool, pte.Method] = {}
        self._faults: list[Fault] = []
        # State lives in the loaded method, so a fresh one needs a new load.
        self._reuses = case.backend.stays_loaded and not graph.state

    def add(self, index: int, sample: Sample, trace: Trace) -> list[Any]:
        """Run the .pte, and return its outputs."""
        count = len(self._graph.outputs)
        results = self._method(exposed=False)(_dense(sample))
        outputs = results[len(results) - count :]  # mutated inputs come first
        if metrics.worst_sqnr(trace.outputs, outputs) == MAX_SQNR:
            self._watching.saw(MAX_SQNR)
        elif fault := self._aliasing(index, sample, trace, outputs):
            self._faults = blame.distinct([*self._faults, fault])
        elif self._exposed:
            observed = self.observe(sample)
            self._replay.add(index, sample, observed)
            self._compare_delegates(trace, observed)
        if index == 0 and self._exposed and self._graph.updates:
            self._faults += self._not_carried(sample)
        return outputs

    def observe(self, sample: Sample, method: pte.Method | None = None) -> dict[str, torch.Tensor]:
        """The lowered graph's values, as the runtime has them."""
        results = (method or self._method(exposed=True))(_dense(sample))
        return dict(zip(reversed(self._exposed), reversed(results), strict=False))

    def faults(self) -> list[Fault]:
        replayed = blame.faults_of(self._replay, "runtime", self._recording)
        return blame.distinct([*self._faults, *map(self._described, replayed)])

    def _aliasing(self, index: int, sample: Sample, trace: Trace, outputs: list[Any]) -> Fault | None:
        planned = metrics.worst_sqnr(trace.outputs, outputs)
        if planned >= _ROUNDING_DB:
            return None
        unshared = pte.Method(pte.without_reuse(self._pte, self._recording.method), self._recording.method)
        apart = metrics.worst_sqnr(trace.outputs, unshared(_dense(sample))[-len(outputs) :])
        if apart < max(planned, 0) + _CLEAR_GAIN_DB:
            return None
        expected, actual = min(zip(trace.outputs, outputs, strict=True), key=lambda pair: metrics.sqnr(*pair))
        return aliasing.overlap_fault(self._recording, index, Mismatch(expected, actual), apart)

    def _not_carried(self, sample: Sample) -> list[Fault]:
        """Call twice: the second call must start from what the first left."""
        method = self._method(exposed=True)
        first, second = self.observe(sample, method), self.observe(sample, method)
        faults = []
        for name, update in self._graph.updates.items():
            if name in second and update in first and metrics.sqnr(first[update], second[name]) < _ROUNDING_DB:
                ids = blame.to_blame(self._recording, self._reader_origin(name))[:1]
                summary = f"Reads the buffer {name.removeprefix('b_')}, which does not carry over to the next call."
                mismatch, deviation = (
                    Mismatch(first[update], second[name]),
                    metrics.distance(first[update], second[name]),
                )
                faults.append(Fault("runtime", ids, summary, deviation, 0, mismatch, "state"))
        return faults

    def _method(self, exposed: bool) -> pte.Method:
        """The method with fresh state."""
        if exposed not in self._programs:
            self._programs[exposed] = pte.exposing(self._pte, self._recording.method, self._exposed)
        method = self._methods.get(exposed) or pte.Method(self._programs[exposed], self._recording.method)
        if self._reuses:
            self._methods[exposed] = method
        return method

    def _compare_delegates(self, trace: Trace, observed: dict[str, torch.Tensor]) -> None:
        """Each plain delegate of the .pte against the watched one, on the same inputs."""
        for call in (node for node in self._graph.calls if node.target == DELEGATE):
            results = self._tracer.run_nodes([call], trace.lowered | observed)[call.name]
            for reader in self._graph.readers[call.name]:
                if reader.target == GETITEM and reader.name in observed:
                    self._watching.saw(metrics.sqnr(results[reader.args[1]], observed[reader.name]))

    def _described(self, fault: Fault) -> Fault:
        assert fault.mismatch is not None and fault.mismatch.segment is not None
        node = self._graph.nodes[fault.mismatch.segment.end]
        if node.is_call:
            where = "The runtime's own CPU kernel computes this, outside any delegate."
            return causes.explained(replace(fault, evidence=(where,)), self._replay.judge)
        ids = blame.to_blame(self._recording, self._reader_origin(node.name))[:1]
        if node.target == INPUT:
            summary = f"The runtime reads the input {node.name} in another memory order than the sample has."
            return replace(fault, ids=ids, summary=summary, cause="layout")
        zeros = not fault.mismatch.actual.any()
        summary = f"Reads the buffer {node.name.removeprefix('b_')}, which does not start from its initial value."
        evidence = ("The runtime starts it from zeros.",) if zeros else ()
        return replace(fault, ids=ids, summary=summary, cause="state", evidence=evidence)

    def _reader_origin(self, name: str) -> tuple[str, ...]:
        """The first operator that reads an input or a buffer, be it inside a delegate."""
        node = self._graph.nodes[name]
        while not node.origin and self._graph.readers[node.name]:
            name, node = node.name, self._graph.readers[node.name][0]
            if node.target == DELEGATE:
                inside = self._recording.partitions[self._graph.constants[node.reads[0]]].graph
                position = [getattr(argument, "name", None) for argument in node.args[1:]].index(name)
                return blame.nearest_origin(inside, inside.inputs[position].name)
        return node.origin


def _dense(sample: Sample) -> list[Any]:
    """The runtime takes two layouts. An application would have to copy any other, too."""
    return [
        v.contiguous() if isinstance(v, torch.Tensor) and not v.is_contiguous(memory_format=torch.channels_last) else v
        for v in sample
    ]
