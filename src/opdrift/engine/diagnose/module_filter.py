"""Leaves a part of the model out of the comparison: what `--modules` does not name, or what cannot be run."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from opdrift.engine.diagnose.case import Case, Segment
from opdrift.engine.diagnose.tolerance import Judge, Judgement
from opdrift.engine.graph.ir import Graph
from opdrift.engine.protocol import Arithmetic
from opdrift.engine.record.data import Recording

# A backend may fuse a watched operator with a few of its neighbours.
_MOST_IGNORED_IN_A_SEGMENT = 3


def needed(graph: Graph, ignored: Collection[str]) -> set[str] | None:
    """The values that the other operators read and write; None for all."""
    if not ignored:
        return None
    found = {node.name for node in graph.calls if any(name not in ignored for name in node.origin)}
    found |= {reader.name for name in found for reader in graph.readers[name] if not reader.origin}
    # Reading a value may take a step back through its quantization.
    between = graph.ancestors(found, stop=lambda name: bool(graph.nodes[name].origin))
    return {name for node in between for name in (node.name, *node.reads)}


def without_other_taps(recording: Recording, ignored: Collection[str]) -> Recording:
    wanted = needed(recording.reference, ignored)
    partitions = []
    for partition in recording.partitions:
        if wanted is not None and (interior := partition.interior):
            taps = tuple(tap for tap in interior.taps if tap.value in wanted)
            partition = replace(partition, interior=replace(interior, taps=taps))
        partitions.append(partition)
    return replace(recording, partitions=tuple(partitions))


class FocusedJudge(Judge):
    def __init__(self, case: Case, graph: Graph, on_backend: bool = False) -> None:
        super().__init__(graph, case.executor.simulators.arithmetic if on_backend else Arithmetic(), case.tolerances)
        self._ignored, self._sites = case.ignored, case.recording.sites
        self._places = case.executor.simulators.arithmetics(case.recording) if on_backend else {}
        self._known: dict[Segment, Arithmetic] = {}

    def arithmetic(self, segment: Segment) -> Arithmetic:
        """That of the places where the segment's own operators run."""
        if segment not in self._known:
            ids = (name for node in segment.nodes for name in self.graph.nodes[node].origin)
            each = [place for name in ids for place in self._places.get(name, [self._arithmetic])]
            self._known[segment] = Arithmetic.loosest(each or [self._arithmetic])
        return self._known[segment]

    def judge(self, segment: Segment, inputs: Mapping[str, Any], actual: torch.Tensor) -> Judgement | None:
        ids = {name for node in segment.nodes for name in self.graph.nodes[node].origin}
        left_out = [name for name in ids & self._ignored if self._sites[name].computing]
        if (ids and ids <= self._ignored) or len(left_out) > _MOST_IGNORED_IN_A_SEGMENT:
            return None
        return super().judge(segment, inputs, actual)
