"""The `quantize` stage: the prepared graph against the converted one."""

from dataclasses import dataclass
from typing import Any

import torch

from opdrift.core.report import NOISIEST_LISTED, NoisyTensor
from opdrift.engine.diagnose import blame, metrics
from opdrift.engine.diagnose.case import Case, Fault
from opdrift.engine.diagnose.stages.parts import Part, needed_for_parts, parts
from opdrift.engine.diagnose.stages.scales import Harm, ScaleSearch, quantized
from opdrift.engine.graph.interpreter import Values
from opdrift.engine.graph.ir import OBSERVER, Ref, Sample, refs

# Each harmed output costs a search over all scale groups.
_MOST_SEARCHED = 5


@dataclass(frozen=True)
class _Worst:
    sqnr_db: float
    harm: Harm


class QuantizeStage:
    def __init__(self, case: Case) -> None:
        self._case = case
        self._graph = case.recording.prepared or case.recording.exported
        self._worst: dict[int, _Worst] = {}
        self._noise: dict[str, float] = {}
        self.needs = {name for ref in refs(self._graph.outputs) for name in needed_for_parts(self._graph, ref.name)}
        """The values of the float graph that `add` cannot do without."""

    def add(self, index: int, sample: Sample, floats: Values, outputs: list[Any]) -> None:
        """Takes all values of the float graph, and the outputs of the converted one."""
        self._measure_noise(floats, weights=index == 0)
        for number, (output, actual) in enumerate(zip(self._graph.outputs, outputs, strict=True)):
            if not isinstance(output, Ref) or not isinstance(expected := floats[output.name], torch.Tensor):
                continue
            if expected.shape != actual.shape:
                continue
            whole = Part("", torch.ones(expected.shape, dtype=torch.bool))
            for part in (whole, *parts(self._graph, floats, output.name)):
                sqnr = metrics.sqnr(expected[part.mask], actual[part.mask])
                if number not in self._worst or sqnr < self._worst[number].sqnr_db:
                    self._worst[number] = _Worst(sqnr, Harm(index, sample, number, part, expected, actual))

    def faults(self) -> list[Fault]:
        limit = self._case.tolerances.min_sqnr
        harms = [worst.harm for worst in sorted(self._worst.values(), key=lambda w: w.sqnr_db) if worst.sqnr_db < limit]
        return [fault for harm in harms[:_MOST_SEARCHED] for fault in ScaleSearch(self._case, harm).faults()]

    def noisiest(self) -> tuple[NoisyTensor, ...]:
        sites = self._case.recording.sites
        ranked = sorted((sqnr, name) for name, sqnr in self._noise.items() if name in sites)[:NOISIEST_LISTED]
        return tuple(
            NoisyTensor(name, sites[name].op, sites[name].module, sites[name].source, db) for db, name in ranked
        )

    def _measure_noise(self, floats: Values, weights: bool) -> None:
        for node in self._graph.calls:
            group = self._case.recording.scale_groups[node.args[1]] if node.target == OBSERVER else None
            if (
                group
                and floats.get(node.name) is not None
                and (weights or node.name in self._graph.varying)
                and floats[node.name].is_floating_point()
            ):
                sqnr = metrics.sqnr(floats[node.name], quantized(floats[node.name], group))
                for name in blame.nearest_origin(self._graph, node.name)[:1]:
                    self._noise[name] = min(sqnr, self._noise.get(name, sqnr))
