"""For a backend that cannot run here: the operators whose values are too large for the floats that it computes in."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from opdrift.core.report import Operator
from opdrift.core.words import place
from opdrift.engine.diagnose.case import Case
from opdrift.engine.graph.interpreter import Values
from opdrift.engine.graph.ir import Sample
from opdrift.engine.graph.quantization import is_conversion

_MOST_NAMED = 10
_METRIC = "peak_beyond_fp16"
_LIMIT = torch.finfo(torch.float16).max


class FloatRange:
    def __init__(self, case: Case) -> None:
        self._recording = recording = case.recording
        halved = filter(case.executor.simulators.would_halve, recording.partitions)
        ids = {name for partition in halved for node in partition.graph.calls for name in node.origin}
        self._nodes = [n for n in recording.reference.calls if ids & set(n.origin) and not is_conversion(n.target)]
        self._peaks: dict[str, float] = {}

    def add(self, values: Values, sample: Sample) -> None:
        """An operator answers for its result, and for the inputs and weights that it reads."""
        graph = self._recording.reference
        given = {**graph.constants, **dict(zip((node.name for node in graph.inputs), sample, strict=False))}
        for node in self._nodes:
            if (peak := _peak([values.get(node.name), *map(given.get, node.reads)])) > _LIMIT:
                self._peaks[node.origin[-1]] = max(peak, self._peaks.get(node.origin[-1], 0))

    def marked(self, row: Operator) -> Operator:
        peak: Mapping[str, float] = {_METRIC: self._peaks[row.id]} if row.id in self._peaks else {}
        return replace(row, metrics={**row.metrics, **peak})

    def notes(self) -> Iterator[str]:
        sites = [site for name, site in self._recording.sites.items() if name in self._peaks]
        for site in sites[:_MOST_NAMED]:
            where = f"{site.op} ({place(site.source)})" if site.source else site.op
            yield f"In PyTorch, {where} reaches {self._peaks[site.id]:.3g}. The backend's fp16 ends at {_LIMIT:,.0f}."
        if more := len(sites[_MOST_NAMED:]):
            yield f"So do {more} later ones. In the table of operators, each has the metric {_METRIC}."


def _peak(value: object) -> float:
    """An infinity fits."""
    if isinstance(value, tuple | list):
        return max(map(_peak, value), default=0)
    if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel()):
        return 0
    return float(value.nan_to_num(0, 0, 0).abs().max())
