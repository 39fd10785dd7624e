"""The `runtime` stage: the lowered graph against the .pte on the ExecuTorch runtime."""

from dataclasses import replace
from typing import Any

import torch

from opdrift.backends.protocol import Arithmetic
from opdrift.diagnosis import blame, metrics
from opdrift.diagnosis.case import Case, Fault
from opdrift.diagnosis.replay import Replay
from opdrift.diagnosis.tolerance import Judge
from opdrift.diagnosis.trace import Trace, Tracer
from opdrift.diagnosis.watching import Watching
from opdrift.graph.ir import DELEGATE, GETITEM, INPUT
from opdrift.inputs.samples import Sample
from opdrift.recording import pte
from opdrift.report import MAX_SQNR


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
        self._methods: dict[bool, pte.Method] = {}

    def add(self, index: int, sample: Sample, trace: Trace) -> list[Any]:
        """Run the .pte, and return its outputs."""
        count = len(self._graph.outputs)
        results = self._run(sample, exposed=False)
        outputs = results[len(results) - count :]  # mutated inputs come first
        if metrics.worst_sqnr(trace.outputs, outputs) == MAX_SQNR:
            self._watching.saw(MAX_SQNR)
        elif self._exposed:
            observed = dict(zip(self._exposed, self._run(sample, exposed=True)[len(results) :], strict=True))
            self._replay.add(index, sample, observed)
            self._compare_delegates(trace, observed)
        return outputs

    def faults(self) -> list[Fault]:
        return [self._described(fault) for fault in blame.faults_of(self._replay, "runtime", self._recording)]

    def _run(self, sample: Sample, exposed: bool) -> list[Any]:
        # State lives in the loaded method, so a fresh one needs a new load.
        if exposed not in self._methods or self._graph.state:
            program = pte.exposing(self._pte, self._recording.method, self._exposed) if exposed else self._pte
            self._methods[exposed] = pte.Method(program, self._recording.method)
        return self._methods[exposed]([_dense(value) for value in sample])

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
            return replace(fault, evidence=("The runtime's own CPU kernel computes this, outside any delegate.",))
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


def _dense(value: Any) -> Any:
    """The runtime takes two layouts. An application would have to copy any other, too."""
    if not isinstance(value, torch.Tensor) or value.is_contiguous(memory_format=torch.channels_last):
        return value
    return value.contiguous()
