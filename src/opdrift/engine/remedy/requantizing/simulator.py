"""Simulates recipes on the calibration data, and remembers what each gave."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import fx

from opdrift.core.progress import Progress
from opdrift.core.recipe import Recipe
from opdrift.core.report import Cost
from opdrift.engine.diagnose.noise.attribution import attributed
from opdrift.engine.diagnose.noise.cost import CostCounter
from opdrift.engine.diagnose.noise.quant_sim import FloatReference, QuantSim, Score
from opdrift.engine.protocol import backend_for
from opdrift.engine.remedy.requantizing import mixed_precision
from opdrift.engine.remedy.requantizing.calibrator import Calibrator, Data
from opdrift.engine.remedy.requantizing.mixed_precision import CostModel
from opdrift.engine.remedy.search import Budget


class OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Plan:
    """A recipe, and what simulating it gave."""

    recipe: Recipe
    score: Score
    weights_db: float
    """As `Score.mean_db`, with only the weights quantized."""
    cost: Cost
    price: float
    stored: int
    """The bytes of its weights and their scales."""
    outputs: list[list[Any]] = field(repr=False)


class Simulator:
    """Every recipe goes through here once. It minds the budget."""

    def __init__(
        self,
        recipe: Recipe,
        prepare: Callable[[str, frozenset[str]], fx.GraphModule | None],
        data: Data,
        min_sqnr: float,
        cycles: Mapping[str, float],
        budget: Budget,
        progress: Progress,
    ) -> None:
        """`prepare` gives the graph that is prepared for this recipe, after lines for the quantizer and rewrites."""
        self.recipe, self._prepare, self._data, self._min_sqnr = recipe, prepare, data, min_sqnr
        self._cycles, self._budget, self._progress = cycles, budget, progress
        self.plans: dict[str, Plan | None] = {}
        """By the `repr` of each recipe that was simulated, in order; None where that failed."""
        self._calibrators: dict[tuple[str, str, frozenset[str]], Calibrator | None] = {}
        self._last: tuple[Recipe, QuantSim, CostCounter] | None = None
        self._noise: dict[str, dict[int, float]] = {}

    @cached_property
    def float_reference(self) -> FloatReference:
        return FloatReference(self.built(self.recipe.quantized(bias_correction=False, gptq=False))[0], self._min_sqnr)

    @cached_property
    def cost_model(self) -> CostModel:
        return CostModel(self.built(self.recipe)[1], self._cycles, backend_for(self.recipe).mixes_floats)

    def noise(self, plan: Plan, negligible_db: float) -> dict[int, float]:
        """Of each group of the plan's simulation `by_reader`."""
        # A corrected bias or weight is noise to a graph whose weights are in float. The groups are the same without it.
        recipe = plan.recipe.quantized(bias_correction=False, gptq=False)
        if repr(recipe) not in self._noise:
            sim = mixed_precision.by_reader(self.built(recipe)[0])
            found = attributed(sim, self.float_reference, 0, negligible_db)
            self._noise[repr(recipe)] = found.noise
        return self._noise[repr(recipe)]

    def simulated(self, recipe: Recipe) -> Plan | None:
        if repr(recipe) not in self.plans:
            try:
                self.plans[repr(recipe)] = self._judged(recipe) if self._calibrator(recipe) else None
            except OutOfTime:
                raise
            except Exception:  # a quantizer or an observer may refuse a recipe, or a range may be infinite
                traceback.print_exc()
                self.plans[repr(recipe)] = None
        return self.plans[repr(recipe)]

    def _judged(self, recipe: Recipe) -> Plan:
        float_reference, cost_model = self.float_reference, self.cost_model
        sim, ledger = self.built(recipe)
        weights = float_reference.score(sim.outputs(sim.only(sim.weights)))
        outputs = sim.outputs(sim.scales)
        score = float_reference.score(outputs)
        stored = (cost := ledger.cost()).weight_bytes + sum(group.scale_bytes for group in sim.scales.values())
        return Plan(recipe, score, weights.mean_db, cost, cost_model.of_build(ledger), stored, outputs)

    def built(self, recipe: Recipe) -> tuple[QuantSim, CostCounter]:
        """Only the last is kept, since each holds a copy of all weights."""
        if self._last is None or self._last[0] != recipe:
            self._last, calibrator = None, self._calibrator(recipe)
            assert calibrator is not None
            self._last = recipe, *calibrator.built(recipe)
        return self._last[1:]

    def _calibrator(self, recipe: Recipe) -> Calibrator | None:
        if (key := (recipe.precision, recipe.quantization.scheme, recipe.nodes("rewrite"))) not in self._calibrators:
            self._on_run()
            own = key[:2] == (self.recipe.precision, self.recipe.quantization.scheme)
            prepared = self._prepare("" if own else backend_for(recipe).quantizer_lines() or "", key[2])
            self._calibrators[key] = None if prepared is None else Calibrator(prepared, self._data, self._on_run)
        return self._calibrators[key]

    def _on_run(self) -> None:
        self._progress("quantize", f"simulating recipe {len(self.plans) + 1}")
        if not self._budget.allows_more():
            raise OutOfTime
