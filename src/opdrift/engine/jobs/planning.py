"""Gives the search for a way of quantizing its graph and its data: the calibration data, and never the samples."""

from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from opdrift.core.isolation import Progress
from opdrift.core.job import Job, Route
from opdrift.core.report import Report
from opdrift.engine.capture.calls import digest
from opdrift.engine.diagnose import goal
from opdrift.engine.graph.quantization import is_quantized
from opdrift.engine.jobs import remedies
from opdrift.engine.remedy.requantizing.aim import Aim
from opdrift.engine.remedy.requantizing.planner import Planner
from opdrift.engine.remedy.requantizing.simulator import Simulator
from opdrift.engine.remedy.requantizing.workshop import Data
from opdrift.engine.remedy.search import Budget


@dataclass
class Planners:
    job: Job
    route: Route
    budget: Budget
    progress: Progress
    shared: list[bool] = field(default_factory=list)
    """For each sample of the proof, whether the search has had the same as calibration data."""

    def __call__(self, start: Report) -> Planner | None:
        # In the user's own lowering a recipe is only lines, which edit the graph after it is prepared.
        job = self.job if self.route.captured else self.job.with_settings(recipe=start.recipe)
        with closing(remedies.exported(job, self.route, self.progress)) as methods:
            method = next(methods)
            data = Data.of(method.calibration, method.graph, method.consecutive)
            seen = set(map(digest, (*data.calibrating, *data.judged)))
            self.shared = [digest(sample) in seen for sample in method.samples]
        if not (data.calibrating and method.lowerer.faithful) or is_quantized(method.graph):
            return None
        aim = Aim.of(job.settings, goal.means_of(job.subject), start)
        prepare = partial(method.lowerer.prepared, method.graph, data.calibrating[0])
        cycles = {row.id: row.metrics["cycles"] for row in start.operators if "cycles" in row.metrics}
        limit = job.settings.tolerances.min_sqnr
        return Planner(Simulator(start.recipe, prepare, data, limit, cycles, self.budget, self.progress), aim)
