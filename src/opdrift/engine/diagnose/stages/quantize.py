"""The `quantize` stage: the prepared graph against the converted one."""

import math
from collections.abc import Callable
from typing import Any

import torch

from opdrift.core.report import NOISIEST_LISTED, NoisyTensor
from opdrift.engine.diagnose import blame, output_parts
from opdrift.engine.diagnose.case import Case, Fault
from opdrift.engine.diagnose.output_judge import Miss
from opdrift.engine.diagnose.simulation import quantized
from opdrift.engine.diagnose.stages.scales import HarmedPart, ScaleSearch
from opdrift.engine.graph import metrics, spilling
from opdrift.engine.graph.interpreter import Values
from opdrift.engine.graph.ir import OBSERVER, Ref, Sample, refs
from opdrift.engine.load.samples import picked

# Each harmed output costs a search over all scale groups.
_MOST_SEARCHED = 5


class QuantizeStage:
    def __init__(self, case: Case) -> None:
        self._case = case
        self._graph = case.recording.prepared or case.recording.exported
        self._harms: list[HarmedPart] = []
        self._pending: list[HarmedPart] = []
        self.waived: Callable[[int], bool] = lambda output: False
        self.notes: dict[int, str] = {}
        self._noise: dict[str, float] = {}
        self.needs = {
            name for ref in refs(self._graph.outputs) for name in output_parts.needed_for_parts(self._graph, ref.name)
        }
        """The values of the float graph that `add` cannot do without."""

    def add(self, index: int, sample: Sample, floats: Values, outputs: list[Any]) -> None:
        """Takes all values of the float graph, and the outputs of the converted one."""
        self._measure_noise(floats, weights=not self._noise)
        for number, (output, actual) in enumerate(zip(self._graph.outputs, outputs, strict=True)):
            if not isinstance(output, Ref) or not isinstance(expected := floats[output.name], torch.Tensor):
                continue
            if expected.shape != actual.shape:
                continue
            joined = output_parts.joined_parts(self._graph, floats, output.name)
            for part in (output_parts.whole(expected), *joined, *output_parts.small_parts(expected)):
                harm = HarmedPart(
                    index, sample, number, part, expected, actual, part.limit(self._case.tolerances.min_sqnr)
                )
                if harm.sqnr(actual) < harm.limit:
                    self._pending.append(harm)

    def confirm(self, on_target: list[Any] | None) -> None:
        """Keep the last sample's harms that the target shares. It may quantize more finely, say row by row."""
        for harm in self._pending:
            if on_target is None or (real := harm.sqnr(metrics.as_tensor(on_target[harm.output]))) < harm.limit:
                self._harms.append(harm)
            else:
                self.notes[harm.output] = (
                    f"In PyTorch's quantized graph, {harm.part.name.format(harm.output)} keeps only "
                    f"{harm.sqnr(harm.actual):.1f} dB. The target keeps {real:.1f} dB, so that is no finding."
                )
        # The operands of a concatenation lead to a line, so they go before a part that is only small.
        ranked = sorted(self._harms, key=lambda harm: (math.isfinite(harm.part.most_db), harm.sqnr(harm.actual)))
        worst: dict[int, HarmedPart] = {}
        for harm in ranked:
            worst.setdefault(harm.output, harm)
        self._harms, self._pending = list(worst.values()), []

    def add_miss(self, miss: Miss, converted: torch.Tensor) -> None:
        """Take a harm that no single sample showed."""
        if all(harm.output != miss.output for harm in self._harms):
            ((_, sample),), limit = picked(self._case.samples, {miss.sample}), miss.part.limit(miss.limit)
            harm = HarmedPart(miss.sample, sample, miss.output, miss.part, miss.mismatch.expected, converted, limit)
            self._harms += [harm] if harm.sqnr(converted) < limit else []

    def faults(self) -> list[Fault]:
        # A write that is lost is no noise, and only a graph with aliases can have one.
        harms = [harm for harm in self._harms if self._graph.aliased or not self.waived(harm.output)]
        found = ((harm, fault) for harm in harms[:_MOST_SEARCHED] for fault in ScaleSearch(self._case, harm).faults())
        return [fault for harm, fault in found if fault.cause == "lost-write" or not self.waived(harm.output)]

    def noisiest(self) -> tuple[NoisyTensor, ...]:
        sites = self._case.recording.sites
        ranked = sorted((sqnr, name) for name, sqnr in self._noise.items() if name in sites)[:NOISIEST_LISTED]
        return tuple(
            NoisyTensor(name, sites[name].op, sites[name].module, sites[name].source, db) for db, name in ranked
        )

    def _measure_noise(self, floats: Values, weights: bool) -> None:
        for node in spilling.store.releasing(self._graph.calls):
            group = self._case.recording.scale_groups[node.args[1]] if node.target == OBSERVER else None
            if (
                group
                and floats.get(node.name) is not None
                and (weights or node.name in self._graph.varying)
                and floats[node.name].is_floating_point()
            ):
                sqnr = metrics.sqnr(floats[node.name], quantized(floats[node.name], group))
                if name := blame.maker(self._case.recording, self._graph, node.name):
                    self._noise[name] = min(sqnr, self._noise.get(name, sqnr))
