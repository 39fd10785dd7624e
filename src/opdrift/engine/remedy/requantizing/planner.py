"""Finds the cheapest recipe that meets the goal in simulation, on the calibration data alone.

For each scheme that the target has, it first tries the remedies that cost nothing at run time, and keeps those that
help. If that is not enough, it gives more bits to the operators where they remove the most noise for their cost.
"""

import bisect
import math
import traceback
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from opdrift.core import targets
from opdrift.core.recipe import Change, Override, Recipe
from opdrift.core.thresholds import ABOUT_EQUAL_DB, CLEARLY_BETTER_DB, DECISIVE_DB
from opdrift.engine.diagnose.noise.quant_sim import Score
from opdrift.engine.graph import operators
from opdrift.engine.lower import ranges
from opdrift.engine.protocol import backend_for
from opdrift.engine.remedy.requantizing import mixed_precision, weight_bits
from opdrift.engine.remedy.requantizing.objective import Objective
from opdrift.engine.remedy.requantizing.simulator import OutOfTime, Plan, Simulator
from opdrift.engine.remedy.requantizing.weight_bits import SizeBudget

# A smaller gain is chance, on so few samples.
_WORTH_DB = 0.3
_CLIPPING_WORTH_DB = 0.5
_NEGLIGIBLE_DB = 10.0
_SAME_PRICE = 1.03
_MOST_ROUNDS = 5
_NEARLY_FULL = 0.97


class Planner:
    def __init__(
        self,
        simulator: Simulator,
        objective: Objective,
        slow: frozenset[str] = frozenset(),
        sizes: tuple[int, int] | None = None,
    ) -> None:
        """`slow` operators are rewritten. `sizes` are the most that the files may take, and what they take now."""
        self._simulator, self._objective, self._recipe = simulator, objective, simulator.recipe
        self._simulated, self.plans = simulator.simulated, simulator.plans
        self._spent: list[Recipe] = [self._recipe]
        self._barred: set[str] = set()
        self._slow, self._sizes = slow, sizes
        self._room: SizeBudget | None = None

    def plan(self, wanting: bool) -> Plan | None:
        """The cheapest that meets the goal, or else the best; within a size, the best. None unless it is new and gains.

        `wanting` says that the check has found the first recipe too noisy.
        """
        try:
            self._explore(wanting)
        except OutOfTime:
            pass
        except Exception:  # what has been simulated is still worth a proof
            traceback.print_exc()
        first = self.plans.get(repr(self._recipe))
        if not (first and (allowed := self._allowed())):
            return None
        best = max(allowed, key=lambda plan: plan.score.mean_db)
        near = [plan for plan in allowed if plan.score.mean_db >= best.score.mean_db - _WORTH_DB]
        chosen = min(list(filter(self._meets, allowed)) or near, key=lambda plan: plan.price)
        # The price is no exact science, so a clearly better build for next to nothing more is the one to have.
        better = max((p for p in allowed if p.price <= chosen.price * _SAME_PRICE), key=lambda p: p.score.mean_db)
        if better.score.mean_db > chosen.score.mean_db + ABOUT_EQUAL_DB and self._meets(better) >= self._meets(chosen):
            chosen = better
        if self._room:
            chosen = max(allowed, key=lambda plan: (self._meets(plan), plan.score.mean_db))
        gains = (wanting and self._meets(chosen)) or chosen.score.mean_db >= first.score.mean_db + _WORTH_DB
        gains = gains or self._excess(chosen) < self._excess(first)
        if chosen.recipe in self._spent or not gains:
            return None
        self._spent.append(chosen.recipe)
        return chosen

    def _explore(self, wanting: bool) -> None:
        if (first := self._simulated(self._recipe)) is None:
            return
        self._room = self._room or (self._sizes and SizeBudget.of(*self._sizes, first.stored))
        if wanting and self._meets(first):
            self.ask_more(first, ABOUT_EQUAL_DB)
        for start in filter(None, map(self._fitted, self._bases())):
            if self._room or start.price < self._cheapest_price():
                self._improve(start)
        # Floats on an NPU mean the CPU. So the best build without them is proved first, if it has a chance.
        if math.isinf(self._cheapest_price()) and not (backend_for(self._recipe).mixes_floats or self._room):
            best = max(self._allowed(), key=lambda plan: plan.score.mean_db)
            if self._spent[1:] or best.score.mean_db < self._enough(best):
                self._raised(best, "float")

    def ask_more(self, failed: Plan, decibels: float) -> None:
        self._objective = replace(
            self._objective, least_mean_db=max(self._objective.least_mean_db, failed.score.mean_db + decibels)
        )

    def bar(self, plan: Plan, faulty: Collection[str] | None) -> bool:
        """Its proof showed these operators wrong or on the CPU, or it failed. Whether that rules a change out."""

        def blamed(changed: Callable[[Recipe], frozenset[str]]) -> frozenset[str]:
            new = changed(plan.recipe) - changed(self._recipe)
            return new if faulty is None else new.intersection(faulty)

        if rewritten := blamed(lambda recipe: recipe.nodes("rewrite")):
            self._slow -= rewritten
            return True
        ids = blamed(lambda recipe: recipe.widened) or blamed(lambda recipe: recipe.nodes("4bit"))
        news, self._barred = not ids <= self._barred, self._barred | ids
        return news

    def resize(self, plan: Plan, size: int | None) -> bool:
        """Its files had this size. Whether they were too large, or left room for more 8-bit weights."""
        if not (self._room and size):
            return False
        self._room = self._room.after(size, plan.stored)
        return not self._room.most * _NEARLY_FULL <= size <= self._room.most

    def _excess(self, plan: Plan) -> float:
        return max(0, plan.stored - self._room.for_weights) if self._room else 0

    def _allowed(self) -> list[Plan]:
        """A build that leaves most of the arithmetic to the CPU beside an NPU is no way to use that NPU."""
        plans, own = list(filter(None, self.plans.values())), self._recipe
        barred, rewritten = self._barred - own.widened - own.nodes("4bit"), self._slow | own.nodes("rewrite")
        if plans and not backend_for(own).mixes_floats:
            on_npu = [sum(plan.cost.macs.values()) - plan.cost.macs["float"] for plan in plans]
            plans = [plan for plan, macs in zip(plans, on_npu, strict=True) if 2 * macs >= on_npu[0]]
        plans = [plan for plan in plans if barred.isdisjoint(plan.recipe.widened | plan.recipe.nodes("4bit"))]
        plans = [plan for plan in plans if plan.recipe.nodes("rewrite") <= rewritten]
        least = min(map(self._excess, plans), default=0)
        return [plan for plan in plans if self._excess(plan) == least]

    def _fitted(self, recipe: Recipe) -> Plan | None:
        if (start := self._simulated(recipe)) is None or self._room is None:
            return start
        return self._simulated(weight_bits.fitted(start, self._simulator, self._room.for_weights, self._barred))

    def _meets(self, plan: Plan) -> bool:
        return self._objective.is_met(self._simulator.float_reference, plan.outputs, plan.score)

    def _cheapest_price(self) -> float:
        return min((plan.price for plan in self._allowed() if self._meets(plan)), default=math.inf)

    def _bases(self) -> Iterator[Recipe]:
        """The recipe, and the same with each other scheme or precision that can gain quality."""
        recipe, target = self._recipe, targets.find(self._recipe.target)
        yield recipe
        # Within a size, single layers of a group-wise build get 8 bits.
        if recipe.quantization.scheme == "static" or (recipe.quantization.scheme == "groupwise" and not self._room):
            dynamic = ("dynamic", recipe.precision) in target.schemes
            others = [recipe.quantized(scheme="dynamic", observer=None)] if dynamic else []
            singly = backend_for(recipe).wide_observer() is not None and not self._barred
            if "16a8w" in target.precisions and recipe.precision != "16a8w" and not singly:
                others.append(replace(recipe, precision="16a8w"))
            yield from (other for other in others if backend_for(other).quantizer_lines())

    def _improve(self, start: Plan) -> None:
        if self._excess(start) > min(map(self._excess, self._allowed()), default=0):
            return
        if self._meets(best := self._tuned(start)):
            return
        backend = backend_for(start.recipe)
        best = self._unclipped(best, start)
        # That pays for the bits. It comes only now, since a pool has its input's scale and so adds noise.
        best = self._simulated(best.recipe.changed("rewrite", sorted(self._slow))) or best
        wide = self._raised(self._with_even_gates(best), "16bit") if backend.wide_observer() is not None else best
        if backend.mixes_floats and not (self._meets(wide) or self._excess(wide)):
            self._raised(wide, "float")

    def _with_even_gates(self, start: Plan) -> Plan:
        """Where channels differ 100-fold around a hard swish, even 16 bits are too few."""
        simulator, enough = self._simulator, self._enough(start)
        noise = simulator.noise(start, enough + ABOUT_EQUAL_DB)
        ids = mixed_precision.uneven_gates(simulator.built(start.recipe)[0], simulator.float_reference, noise, enough)
        return self._simulated(start.recipe.changed("equalize", (n for n in ids if n not in self._barred))) or start

    def _unclipped(self, best: Plan, start: Plan) -> Plan:
        """For a build that is going to need more bits: ranges that clip nothing, unless clipping clearly helps.

        The tensors with outliers will get those bits, and while they drown all else, no gain by finite masks shows.
        """
        tried = [
            self.plans.get(repr(start.recipe.quantized(observer="minmax", finite_masks=on))) for on in (False, True)
        ]
        if start.recipe.quantization.observer or not tried[0]:
            return best
        masks = best.recipe.quantization.finite_masks or bool(tried[1] and tried[1].score != tried[0].score)
        plan = self._simulated(best.recipe.quantized(observer="minmax", finite_masks=masks))
        return plan if plan and plan.score.mean_db > best.score.mean_db - _CLIPPING_WORTH_DB else best

    def _tuned(self, start: Plan) -> Plan:
        """With each remedy that costs nothing at run time and helps, until the objective is met."""
        best, graph = start, self._simulator.built(start.recipe)[0].graph
        calibrated = start.recipe.quantization.scheme == "static"

        def keep(by_weights: bool = False, least_gain: float = _WORTH_DB, **changes: Any) -> None:
            nonlocal best
            recipe = best.recipe.quantized(**changes)
            # Weights that are far better than the best that the rest allows can gain nothing.
            needless = by_weights and best.weights_db >= self._enough(best) + _NEGLIGIBLE_DB
            # These cost nothing, so they are also worth having as a margin against other data.
            spare = best.score.by_sample[0] - (self._objective.min_sqnr or DECISIVE_DB)
            ample = self._meets(best) and spare >= ABOUT_EQUAL_DB and not self._room
            if recipe == best.recipe or needless or ample or (plan := self._simulated(recipe)) is None:
                return
            gain = plan.weights_db - best.weights_db if by_weights else plan.score.mean_db - best.score.mean_db
            best = plan if (self._meets(plan), gain) >= (self._meets(best), least_gain) else best

        stems = {operators.stem(node.target) for node in graph.calls}
        if calibrated:
            keep(observer="minmax")
            if any(operators.kind(node.target) == "softmax" or ".exp." in node.target for node in graph.calls):
                keep(observer="minmax", finite_masks=True)
            if drowned := best.score.mean_db < self._enough(best) - CLEARLY_BETTER_DB:
                best = self._unclipped(best, start)
            if not stems.isdisjoint({"hardtanh", "clamp", *ranges.TOLD_APART}):
                # It takes nothing away, and while other noise drowns all, no gain shows.
                keep(least_gain=-math.inf if drowned else _WORTH_DB, trim_ranges=True)
        keep(by_weights=True, weight_ranges="minmax")
        keep(by_weights=True, gptq=True)
        # With exact weights, the ranges show what they are worth.
        for observer in ("minmax", "mse", "percentile") if calibrated else ():
            keep(observer=observer)
        keep(equalize=True)
        for observer in ("minmax", "mse") if calibrated and best.recipe.quantization.equalize else ():
            keep(observer=observer)
        keep(by_weights=True, weight_ranges="mse")
        keep(by_weights=True, bias_correction=True)
        return best

    def _enough(self, plan: Plan) -> float:
        """About the SQNR that is sought."""
        return max(self._objective.min_sqnr or DECISIVE_DB, self._objective.least_mean_db, plan.score.mean_db)

    def _raised(self, start: Plan, change: Change) -> Plan:
        """The start with this change for the fewest operators that meet the goal, or else for all that can have it."""
        float_reference, cost_model = self._simulator.float_reference, self._simulator.cost_model
        noise = self._simulator.noise(start, self._enough(start) + ABOUT_EQUAL_DB)
        built, ledger = self._simulator.built(start.recipe)
        sim, barred = mixed_precision.by_reader(built), self._barred if change == "16bit" else ()
        wanted = mixed_precision.needs(sim, change, backend_for(start.recipe).widens_results)
        groups = {n: needed for n, needed in wanted if not any(o.node in barred for o in needed)}
        wide = mixed_precision.widened(sim, groups) if change == "16bit" else {}
        evened = mixed_precision.evened(sim, float_reference, groups, noise) if change == "16bit" else {}
        # Evening out a layer's input removes most of its noise, and is a step on the way to 16 bits.
        for index, (_, needed, left) in evened.items():
            groups, noise = (
                groups | {~index: needed, index: groups[index] | needed},
                noise | {~index: noise[index] - left, index: left},
            )
        steps = list(mixed_precision.steps(groups, noise, lambda override: cost_model.of_override(override, ledger)))

        def foreseen(chosen: mixed_precision.Needs) -> tuple[list[list[Any]], Score]:
            raised = {index for index, needed in groups.items() if needed <= chosen}
            finer = {n: evened[n][0] for n in evened if ~n in raised} | {n: wide[n] for n in raised & wide.keys()}
            outputs = sim.outputs({**sim.without(raised), **finer})
            return outputs, float_reference.score(outputs)

        # Where even 16 bits are too few, clipping the few largest values can do less harm than rounding the others.
        clipped: dict[int, mixed_precision.Needs] = {}
        for index in mixed_precision.loudest(sim, float_reference, wide):
            before, whole = foreseen(steps[-1])[1].mean_db, wide[index]
            wide[index] = replace(whole, scale=whole.scale / 2)
            if foreseen(steps[-1])[1].mean_db >= before + _WORTH_DB:
                writer = sim.graph.nodes[sim.members[index][0].reads[0]]
                clipped[index] = frozenset(Override(name, "clip") for name in writer.origin)
            else:
                wide[index] = whole

        # Calibrating anew moves every scale a little, so the step that is foreseen to suffice may fall short.
        best, step, objective = start, -1, self._objective
        for round_ in range(1, _MOST_ROUNDS + 1) if steps else ():
            meets = partial(lambda objective, chosen: objective.is_met(float_reference, *foreseen(chosen)), objective)
            step = bisect.bisect_left(steps, True, step + 1, len(steps) - 1, key=meets)
            chosen = steps[step].union(*(own for index, own in clipped.items() if groups[index] <= steps[step]))
            plan = self._simulated(mixed_precision.with_overrides(start.recipe, chosen, list(ledger.work)))
            best = plan if plan and plan.score.mean_db > best.score.mean_db else best
            if plan is None or step == len(steps) - 1 or self._meets(plan):
                break
            objective = replace(
                objective, least_mean_db=foreseen(steps[step])[1].mean_db + 2 ** (round_ - 1) * _WORTH_DB
            )
        return best
