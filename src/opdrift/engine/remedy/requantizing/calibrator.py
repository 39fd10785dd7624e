"""Calibrates copies of one prepared graph under changing recipes, with the very edits that lowering makes."""

import copy
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from opdrift.core.recipe import Recipe
from opdrift.engine.diagnose.noise import cost
from opdrift.engine.diagnose.noise.cost import CostCounter
from opdrift.engine.diagnose.noise.quant_sim import QuantSim
from opdrift.engine.graph.ir import Graph, Sample
from opdrift.engine.lower import lowering
from opdrift.engine.lower.calibration import Arguments, Calibration
from opdrift.engine.protocol import backend_for
from opdrift.engine.record.programs import prepared_graph

_MOST_READ, _MOST_JUDGED, _FEWEST_JUDGED, _MACS_FOR_JUDGING = 64, 16, 4, 5e10
_HELD_BACK = 4


@dataclass(frozen=True)
class Data:
    """The calibration data, split so that a range which only fits its own samples shows."""

    calibrating: list[Sample]
    judged: list[Sample]
    """It begins with those that were held back from calibrating."""
    sequence: bool

    @staticmethod
    def of(calibration: Iterable[Sample], graph: Graph, sequence: bool) -> "Data":
        samples = list(itertools.islice(calibration, _MOST_READ))
        held = range(0) if sequence else range(_HELD_BACK - 1, len(samples), _HELD_BACK)
        rest = [sample for number, sample in enumerate(samples) if number not in held]
        macs = sum(cost.macs(node, graph) for node in graph.calls)
        count = int(max(_FEWEST_JUDGED, min(_MOST_JUDGED, _MACS_FOR_JUDGING / max(macs, 1))))
        return Data(rest, [*(samples[number] for number in held), *rest][:count], sequence)


class Calibrator:
    def __init__(self, prepared: fx.GraphModule, data: Data, on_run: Callable[[], None]) -> None:
        self._prepared, self._data, self._on_run = prepared, data, on_run
        stored = (str(node.target) for node in prepared.graph.find_nodes(op="get_attr"))
        self._buffers = set(stored) & dict(prepared.named_buffers()).keys()
        self._memo: dict[object, Any] = {}

    def built(self, recipe: Recipe) -> tuple[QuantSim, CostCounter]:
        module, backend = _copy_of(self._prepared), backend_for(recipe)
        calls: list[Arguments] = [(sample, {}) for sample in self._data.calibrating]
        data = replace(Calibration.of(module, self._buffers, calls, self._data.sequence), memo=self._memo)
        with torch.no_grad():
            backend.before_calibration(module)
            lowering.calibrate(module, data, lambda *_: self._on_run(), backend)
        graph, groups = prepared_graph(module)
        sim = QuantSim(graph, groups, self._data.judged, self._on_run, consecutive=self._data.sequence)
        return sim, CostCounter(graph, groups)


def _copy_of(prepared: fx.GraphModule) -> fx.GraphModule:
    """No edit changes a weight in place, so the copies share them. An observer may hold nodes, as Qualcomm's do."""
    graph = copy.deepcopy(prepared.graph)
    twins: dict[int, Any] = {id(old): new for old, new in zip(prepared.graph.nodes, graph.nodes, strict=True)}
    return copy.deepcopy(prepared, {id(prepared.graph): graph, **twins, **{id(w): w for w in prepared.parameters()}})
