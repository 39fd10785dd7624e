"""Finds what differs between identical runs."""

from collections.abc import Mapping

import torch

from opdrift.diagnosis import blame, metrics
from opdrift.diagnosis.case import Fault, Mismatch
from opdrift.graph.ir import Graph
from opdrift.recording.data import Recording
from opdrift.report import MAX_SQNR, Stage

Observed = Mapping[str, torch.Tensor]


def unstable(
    recording: Recording, stage: Stage, graph: Graph, index: int, first: Observed, again: Observed
) -> list[Fault]:
    """A fault for each segment whose result changed although its inputs did not."""
    changed = {name for name in first if name in again and metrics.sqnr(first[name], again[name]) < MAX_SQNR}
    faults = []
    for name in sorted(changed, key=graph.position.__getitem__):
        nodes = graph.ancestors([name], stop=first.__contains__)
        if any(read in changed for node in nodes for read in node.reads):
            continue
        ids = blame.origins(graph, (node.name for node in nodes)) or blame.nearest_origin(graph, name)
        deviation = metrics.distance(first[name], again[name])
        summary = f"Two runs on the same inputs agree only to {deviation.sqnr_db:.1f} dB."
        mismatch = Mismatch(first[name], again[name])
        faults.append(
            Fault(stage, blame.to_blame(recording, ids), summary, deviation, index, mismatch, "nondeterministic")
        )
    return faults
