"""Gives the search for a way of quantizing its graph and its data: the calibration data, and never the samples."""

import itertools
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from opdrift.core.job import Job, Route, Settings, Workspace
from opdrift.core.progress import Progress
from opdrift.core.report import Report
from opdrift.core.words import counted
from opdrift.engine.diagnose import goal
from opdrift.engine.diagnose.language import float_graph
from opdrift.engine.diagnose.language.float_graph import FloatGraph, NoFloatGraph, Run
from opdrift.engine.graph.ir import Graph, digest
from opdrift.engine.graph.quantization import is_quantized
from opdrift.engine.jobs import remedies
from opdrift.engine.load.language import LanguageModel
from opdrift.engine.lower.substitutes import averages_images
from opdrift.engine.protocol import backend_for
from opdrift.engine.remedy.attempts import Log
from opdrift.engine.remedy.requantizing.calibrator import Data
from opdrift.engine.remedy.requantizing.objective import Objective
from opdrift.engine.remedy.requantizing.planner import Planner
from opdrift.engine.remedy.requantizing.proofs import of_method, requantized
from opdrift.engine.remedy.requantizing.simulator import Simulator
from opdrift.engine.remedy.reweighting.search import WeightSearch
from opdrift.engine.remedy.search import Budget

_SLOW = 0.05
"""A share of the cycles."""
_FEWEST_TOKENS, _MOST_TOKENS = 256, 2048
_SECONDS_FOR_WEIGHTS = 720
"""In place of the default budget, which one proof of a language model would use up."""


@dataclass
class Planners:
    job: Job
    route: Route
    budget: Budget
    progress: Progress
    shared: list[bool] = field(default_factory=list)
    """For each sample of the proof, whether the search has had the same as calibration data."""
    notes: list[str] = field(default_factory=list)

    def __call__(self, start: Report, name: str | None, log: Log) -> Report:
        own, goal = of_method(start, name), Settings.of(start).goal
        by_layers = goal and goal.max_kl and start.cost and start.cost.layer_bytes and not self.job.subject.quantizer
        if start.cost and start.cost.layer_bytes and not (goal and goal.max_kl) and not start.recipe.weights:
            self.notes.append("The search for a language model's weights needs a limit on divergence. Give --max-kl.")
        elif by_layers and name is None and backend_for(start.recipe).weight_groups:
            try:
                return self._reweighted(start, log)
            except NoFloatGraph as reason:
                self.notes.append(f"No better weights were looked for, since {reason}.")
        planner = None if start.recipe.weights else self._planner(own, name, log.trial_of(start).size)
        return requantized(start, name, planner, log, self.budget) if planner else start

    def _reweighted(self, start: Report, log: Log) -> Report:
        if self.job.workspace.budget == Workspace.budget:
            self.budget.extend(_SECONDS_FOR_WEIGHTS - Workspace.budget)
        on_step = partial(self.progress, "quantize")
        return WeightSearch(self._calibrated, self.job.folder.resolve(), self.budget, on_step).best(start, log)

    def _calibrated(self) -> tuple[FloatGraph, list[Run]]:
        with closing(remedies.exported(self.job, self.route, self.progress)) as methods:
            method = next(methods)
        model, original = LanguageModel.of(method.graph), method.original
        assert model is not None
        first = [(next(iter(method.samples)), original.outputs(0)[0])] if original else []
        twin = float_graph.checked(model, original, first)
        if any(weight.dtype != torch.float32 for weight in twin.weights.values()):
            raise NoFloatGraph("the model does not compute in float32")
        runs, count = list[Run](), 0
        for run in self._runs(method, model):
            runs.append(run)
            if (count := count + sum(sample[model.tokens].numel() for sample in run)) >= _MOST_TOKENS:
                break
        if count < _FEWEST_TOKENS:
            self.notes.append(f"The search had only {counted(count, 'token')}. It does better with a long --text.")
        return twin, runs

    def _runs(self, method: remedies.ExportedMethod, model: LanguageModel) -> Iterable[Run]:
        """The calibration data, the text after the measured one, a script's own calls, or else the proof's data."""
        text, subject = self.job.subject.text, self.job.subject
        own = (
            list(itertools.islice(method.calibration, _MOST_TOKENS))
            if self.route.captured or subject.calibration
            else []
        )
        spare = model.windows(text, text.spare) if text and not subject.calibration else []
        if text and ((ample := sum(map(len, spare)) >= _FEWEST_TOKENS) or not own):
            self.shared.append(not ample)
            return (list(model.calls(each)) for each in spare + ([] if ample else model.windows(text, text.measured)))
        seen = set(map(digest, own := own or list(itertools.islice(method.samples, _MOST_TOKENS))))
        self.shared += [not text and digest(sample) in seen for sample in method.samples]
        return [own] if method.consecutive else ([each] for each in own)

    def _planner(self, start: Report, name: str | None, size: int | None) -> Planner | None:
        # In the user's own lowering a recipe is only lines, which edit the graph after it is prepared.
        own = (
            start.recipe
            if name is None
            else replace(start.recipe, overrides=()).with_overrides(
                replace(each, method=name) for each in start.recipe.overrides
            )
        )
        job = self.job if self.route.captured else self.job.with_settings(recipe=own)
        with closing(remedies.exported(job, self.route, self.progress)) as methods:
            method = next(each for each in methods if name in (None, each.method))
            data = Data.of(method.calibration, method.graph, method.consecutive)
            seen = set(map(digest, (*data.calibrating, *data.judged)))
            self.shared += [digest(sample) in seen for sample in method.samples]
        if not (data.calibrating and method.lowerer.faithful and job.recipe.quantizes) or is_quantized(method.graph):
            return None
        objective = Objective.of(Settings.of(start), goal.means_of(job.subject), start)
        prepare = partial(method.lowerer.prepared, method.graph, data.calibrating[0])
        cycles = {row.id: row.metrics["cycles"] for row in start.operators if "cycles" in row.metrics}
        slow = _slow_means(method.graph, cycles)
        cycles = {own: count for own, count in cycles.items() if own not in slow}
        limit, most = job.settings.tolerances.min_sqnr, job.workspace.max_size
        simulator = Simulator(start.recipe, prepare, data, limit, cycles, self.budget, self.progress)
        # Methods may share a weight, which then takes more room in two widths than in one.
        return Planner(simulator, objective, slow, (most, size) if most and size and name is None else None)


def _slow_means(graph: Graph, cycles: Mapping[str, float]) -> frozenset[str]:
    """The means over an image, if they take much of an NPU's time. An average pool does the same in far less."""
    means = (node for node in graph.calls if node.target == "aten.mean.dim" and len(node.args) > 1)
    read = ((node, graph.nodes[node.reads[0]].spec) for node in means if not node.kwargs)
    ids = frozenset(
        name
        for node, spec in read
        if spec and not spec.dynamic and averages_images(len(spec.shape), node.args[1])
        for name in node.origin
    )
    return ids if sum(cycles.get(name, 0) for name in ids) > _SLOW * sum(cycles.values()) else frozenset()
