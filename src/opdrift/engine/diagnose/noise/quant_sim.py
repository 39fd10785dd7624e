"""Simulates a prepared graph again and again on some samples, and scores its outputs against the float ones."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opdrift.core.report import MAX_SQNR
from opdrift.engine.diagnose import output_parts
from opdrift.engine.diagnose.output_parts import Part
from opdrift.engine.diagnose.simulation import Scales, Simulation
from opdrift.engine.graph import metrics, operators
from opdrift.engine.graph.interpreter import Interpreter, Values
from opdrift.engine.graph.ir import OBSERVER, Graph, Node, Ref, Sample
from opdrift.engine.record.data import ScaleGroup

# Up to this many bytes of intermediate tensors are kept, so that a run repeats only what follows a change.
_MOST_KEPT = 1 << 30


@dataclass(frozen=True)
class JudgedPart:
    """A part of an output on one sample, which has to keep an SQNR of its own."""

    sample: int
    output: int
    part: Part
    allowance_db: float = 0.0
    """How much less than the whole output it has to keep."""

    @property
    def subject(self) -> tuple[int, str, str]:
        """The same on every sample."""
        return self.output, self.part.name, self.part.operand


@dataclass(frozen=True)
class Score:
    """Each figure has a part's allowance added, so that one limit holds for all."""

    by_sample: tuple[float, ...]
    """The worst first."""
    mean_db: float
    """Of the mean noise over the samples. It is steadier than the worst, so remedies are compared by it."""
    whole_db: float
    """Of the worst whole output, as a report states it."""


def power(sqnr_db: float) -> float:
    """The noise as a share of the signal."""
    return float(10 ** (-sqnr_db / 10))


def decibels(noise: float) -> float:
    return max(-MAX_SQNR, min(MAX_SQNR, round(-10 * math.log10(noise), 2))) if noise > 0 else MAX_SQNR


class QuantSim:
    """A prepared graph with its calibrated scales and some samples."""

    def __init__(
        self,
        graph: Graph,
        groups: Sequence[ScaleGroup | None],
        samples: Sequence[Sample],
        on_run: Callable[[], None],
        keeps: bool = True,
        consecutive: bool = False,
    ) -> None:
        """If `consecutive`, each sample starts from the buffers that the one before has left."""
        self._consecutive = consecutive
        self.graph, self.groups, self.samples, self.on_run = graph, groups, samples, on_run
        self.members: dict[int, list[Node]] = defaultdict(list)
        for node in graph.calls:
            real = node.spec is None or (node.spec.dtype.is_floating_point and 0 not in node.spec.shape)
            if node.target == OBSERVER and groups[node.args[1]] and real and node.name in graph.live:
                self.members[node.args[1]].append(node)
        self.scales: Scales = {n: group for n, group in enumerate(groups) if group and n in self.members}
        self.weights = frozenset(
            n for n, members in self.members.items() if graph.varying.isdisjoint(node.name for node in members)
        )
        size = sum(n.spec.nbytes for n in graph.calls if n.spec and n.name in graph.varying)
        self._kept: list[Values | None] = [None] * min(len(samples), keeps * _MOST_KEPT // max(size, 1))
        self._constants: Values | None = None
        self._applied: Scales = {}

    def on(self, graph: Graph, groups: Sequence[ScaleGroup | None]) -> "QuantSim":
        """The same samples on another graph."""
        return QuantSim(graph, groups, self.samples, self.on_run, consecutive=self._consecutive)

    def only(self, indices: Collection[int]) -> Scales:
        return {index: self.scales[index] for index in indices}

    def without(self, indices: Collection[int]) -> Scales:
        return {index: group for index, group in self.scales.items() if index not in indices}

    def extremes(self, indices: Collection[int]) -> dict[int, list[torch.Tensor]]:
        """The least and the greatest value of each of these groups' tensors in float, where those are finite."""
        found: dict[int, list[torch.Tensor]] = defaultdict(list)
        for number, values in enumerate(self.runs({})):
            for index in (index for index in indices if not (number and index in self.weights)):
                tensors = (values[member.name] for member in self.members[index] if values[member.name].numel())
                for ends in (torch.stack(tensor.aminmax()) for tensor in tensors):
                    if ends.isfinite().all():
                        found[index].append(ends)
        return dict(found)

    def channel_extremes(self, axes: Mapping[int, int]) -> dict[int, tuple[torch.Tensor, torch.Tensor]]:
        """The same for each channel along these axes, of groups whose tensors are finite and keep their channels."""
        found: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        varying = set[int]()
        for values in self.runs({}) if axes else ():
            for index, axis in axes.items():
                if (tensor := values[self.members[index][0].name].movedim(axis, 0)).numel() and tensor.isfinite().all():
                    low, high = tensor.reshape(len(tensor), -1).aminmax(dim=1)
                    before = found.get(index, (low, high))
                    if len(before[0]) != len(low):
                        varying.add(index)
                    else:
                        found[index] = low.minimum(before[0]), high.maximum(before[1])
        return {index: ends for index, ends in found.items() if index not in varying}

    def outputs(self, scales: Scales) -> list[list[Any]]:
        """For each sample."""
        simulation = Simulation(self.graph, scales)
        return [simulation.outputs(values) for values in self.runs(scales)]

    def runs(self, scales: Scales) -> Iterator[Values]:
        """All values of each sample. Only what depends on a scale that differs from the last run's is computed."""
        self.on_run()
        graph, simulation = self.graph, Simulation(self.graph, scales)
        if graph.aliased:
            for sample in self.samples:
                yield (values := simulation.run(sample))
                simulation = Simulation(simulation.after(values), scales) if self._consecutive else simulation
            return
        stale = {
            m.name for n, group in self.members.items() if scales.get(n) is not self._applied.get(n) for m in group
        }
        for node in graph.calls:
            if not stale.isdisjoint(node.reads):
                stale.add(node.name)
        fixed = (n for n in graph.calls if n.name not in graph.varying and (self._constants is None or n.name in stale))
        self._constants = simulation.run_nodes(list(fixed), self._constants or dict(graph.constants))
        # A caller that stops early leaves the later samples without values, and not with old ones.
        kept, self._kept, self._applied = self._kept, [None] * len(self._kept), scales
        for index, sample in enumerate(self.samples):
            known = kept[index] if index < len(kept) else None
            inputs = {node.name: value for node, value in zip(graph.inputs, sample, strict=True)}
            nodes = (n for n in graph.calls if n.name in graph.varying and (known is None or n.name in stale))
            values = simulation.run_nodes(nodes, (known or inputs) | self._constants)
            if index < len(kept):
                kept[index], self._kept[index] = None, {n: v for n, v in values.items() if n in graph.varying}
            yield values


def rounds_anew(graph: Graph, observer: Node) -> bool:
    """False where the tensor only moves values that are on this very scale already."""
    pending = [graph.nodes[observer.reads[0]]]
    while pending:
        node = pending.pop()
        if node.target == OBSERVER and node.args[1] == observer.args[1]:
            continue
        if node.target == OBSERVER or not node.is_call or operators.kind(node.target) != "move":
            return True
        pending += (graph.nodes[name] for name in node.reads if name in graph.varying)
    return observer.name not in graph.varying


class FloatReference:
    """The float outputs of a simulation's samples, and the parts of them that a check would judge."""

    def __init__(self, sim: QuantSim, min_sqnr: float) -> None:
        graph, actual = sim.graph, sim.outputs(sim.scales)
        self.expected: list[list[Any]] = []
        parts: list[tuple[int, int, output_parts.Part]] = []
        pools: dict[tuple[int, torch.Size], list[int]] = defaultdict(list)
        for sample, floats in enumerate(sim.runs({})):
            self.expected.append(Interpreter(graph).outputs(floats))
            for number, output in enumerate(graph.outputs):
                if isinstance(output, Ref) and isinstance(value := floats[output.name], torch.Tensor):
                    found = (output_parts.whole(value), *output_parts.joined_parts(graph, floats, output.name))
                    parts += ((sample, number, part) for part in (*found, *output_parts.small_parts(value)))
                    if output_parts.needs_pooling(value, actual[sample][number]):
                        pools[number, value.shape].append(sample)
        for (number, _), pool in pools.items():
            lost = output_parts.lost_channels([(self.expected[each][number], actual[each][number]) for each in pool])
            parts += ((sample, number, part) for sample in pool for part in lost)
        self.judged = [JudgedPart(sample, n, part, min_sqnr - part.limit(min_sqnr)) for sample, n, part in parts]
        self.worst = min(self.judged, key=lambda each: self._sqnr(each, actual), default=None)
        """Under the simulation's own scales."""

    def narrow(self, like: JudgedPart) -> None:
        """From now on judge only this part of this output, by its own SQNR."""
        subject = like.subject
        self.judged = [replace(each, allowance_db=0.0) for each in self.judged if each.subject == subject]

    def score(self, outputs: Sequence[Sequence[Any]]) -> Score:
        worst: dict[int, float] = {}
        for each in self.judged:
            worst[each.sample] = min(self._sqnr(each, outputs), worst.get(each.sample, MAX_SQNR))
        mean = decibels(sum(map(power, worst.values())) / max(len(worst), 1))
        whole = min(map(metrics.worst_sqnr, self.expected, outputs))
        return Score(tuple(sorted(worst.values())) or (MAX_SQNR,), mean, whole)

    def _sqnr(self, judged: JudgedPart, outputs: Sequence[Sequence[Any]]) -> float:
        sides = (side[judged.sample][judged.output] for side in (self.expected, outputs))
        return judged.part.sqnr(*sides) + judged.allowance_db
