"""The `prepare` stage: the exported graph against the quantizer's rewrite of it, both in float."""

from typing import Any

import torch

from opdrift.backends.protocol import Arithmetic
from opdrift.diagnosis import blame, metrics
from opdrift.diagnosis.case import Case, Fault
from opdrift.diagnosis.focus import FocusedJudge
from opdrift.diagnosis.replay import Replay
from opdrift.graph.interpreter import Values
from opdrift.graph.ir import Ref
from opdrift.inputs.samples import Sample

# Quantizers rewrite on purpose, say by giving a mask a finite value. That is no fault if outputs stay this close.
_HARMLESS_DB = 60.0


class PrepareStage:
    def __init__(self, case: Case) -> None:
        self._recording = case.recording
        self.replay = Replay(FocusedJudge(case, case.recording.exported, Arithmetic()))

    def add(self, index: int, sample: Sample, before: list[Any], prepared: Values) -> None:
        exported, graph = self._recording.exported, self._recording.prepared
        assert graph is not None
        outputs = [prepared[output.name] if isinstance(output, Ref) else output for output in graph.outputs]
        if metrics.worst_sqnr(before, outputs) >= _HARMLESS_DB:
            return
        held = {name: prepared.get(node.name) for name, node in graph.holders.items() if name in exported.nodes}
        held |= {ref.name: value for ref, value in zip(exported.outputs, outputs, strict=True) if isinstance(ref, Ref)}
        observed = {
            name: value.to(spec.dtype)
            for name, value in held.items()
            if isinstance(value, torch.Tensor) and (spec := exported.nodes[name].spec) and spec.admits(value.shape)
        }
        self.replay.add(index, sample, observed)

    def faults(self) -> list[Fault]:
        return blame.faults_of(self.replay, "prepare", self._recording)
