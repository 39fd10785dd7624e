"""The `prepare` and `backend` stages, which replay a graph on the next one's tensors, and results that vary."""

from collections.abc import Mapping
from typing import Any

import torch

from opdrift.core.report import MAX_SQNR, Deviation, Stage
from opdrift.core.thresholds import HARMLESS_REWRITE_DB
from opdrift.engine.diagnose import blame, output_parts
from opdrift.engine.diagnose.case import Case, Fault, Mismatch
from opdrift.engine.diagnose.module_filter import FocusedJudge
from opdrift.engine.diagnose.replay import Replay
from opdrift.engine.execute.trace import Trace
from opdrift.engine.graph import metrics, operators, spilling
from opdrift.engine.graph.interpreter import Values
from opdrift.engine.graph.ir import Graph, Ref, Sample, resolved
from opdrift.engine.graph.quantization import grid_after
from opdrift.engine.record.data import Recording


class PrepareStage:
    """The exported graph against the quantizer's rewrite of it, both in float."""

    def __init__(self, case: Case) -> None:
        self._recording = case.recording
        self.replay = Replay(FocusedJudge(case, case.recording.exported))

    def add(self, index: int, sample: Sample, before: list[Any], prepared: Values) -> None:
        exported, graph = self._recording.exported, self._recording.prepared
        assert graph is not None
        outputs = [prepared[output.name] if isinstance(output, Ref) else output for output in graph.outputs]
        if (kept := min(map(output_parts.least_sqnr, before, outputs), default=MAX_SQNR)) >= HARMLESS_REWRITE_DB:
            return
        self.replay.judge.minds_nan = metrics.drops_nan(before, outputs)
        held = {name: prepared.get(node.name) for name, node in graph.holders.items() if name in exported.nodes}
        held |= {ref.name: value for ref, value in zip(exported.outputs, outputs, strict=True) if isinstance(ref, Ref)}
        observed = {
            name: value.to(spec.dtype)
            for name, value in held.items()
            if isinstance(value, torch.Tensor) and (spec := exported.nodes[name].spec)
            if spec.admits(value.shape) or Ref(name) in exported.outputs
        }
        self.replay.add(index, sample, observed, kept)

    def faults(self) -> list[Fault]:
        return blame.faults_of(self.replay, "prepare", self._recording)


class BackendStage:
    """The last ATen graph against what the lowered model computes."""

    def __init__(self, case: Case) -> None:
        self._recording = case.recording
        self.replay = Replay(FocusedJudge(case, case.recording.reference, on_backend=True))
        self.cumulative: dict[str, Deviation] = {}
        """Each value's distance from a run of the reference graph alone, on the worst sample."""

    def add(self, index: int, sample: Sample, reference: Values, trace: Trace) -> None:
        observed, graph = trace.observed, self._recording.reference
        self.replay.judge.minds_nan = metrics.drops_nan(right := resolved(graph.outputs, reference), trace.outputs)
        self.replay.add(index, sample, observed, metrics.worst_sqnr(right, trace.outputs))
        for name, actual in spilling.store.releasing(observed.items()):
            if reference.get(name) is not None and reference[name].shape == actual.shape and not actual.is_complex():
                grid = grid_after(self._recording.reference, name)
                pure, drifted = (grid.snap(side) if grid else side for side in (reference[name], actual))
                deviation = metrics.distance(pure, drifted, grid)
                self.cumulative[name] = min(self.cumulative.get(name, deviation), deviation, key=lambda d: d.sqnr_db)

    def faults(self) -> list[Fault]:
        return blame.faults_of(self.replay, "backend", self._recording)


def unstable(
    recording: Recording,
    stage: Stage,
    graph: Graph,
    index: int,
    first: Mapping[str, torch.Tensor],
    again: Mapping[str, torch.Tensor],
) -> list[Fault]:
    """A fault for each segment whose result changed although its inputs did not."""
    changed = {name for name in first if name in again and metrics.sqnr(first[name], again[name]) < MAX_SQNR}
    faults = []
    for name in sorted(changed, key=graph.position.__getitem__):
        nodes = graph.ancestors([name], stop=first.__contains__)
        if any(operators.draws(node, graph) or not changed.isdisjoint(node.reads) for node in nodes):
            continue
        ids = blame.origins(graph, (node.name for node in nodes)) or blame.nearest_origin(graph, name)
        deviation = metrics.distance(first[name], again[name])
        summary = f"Two runs on the same inputs agree only to {deviation.sqnr_db:.1f} dB."
        mismatch = Mismatch(first[name], again[name])
        faults.append(
            Fault(stage, blame.to_blame(recording, ids), summary, deviation, index, mismatch, "nondeterministic")
        )
    return faults
