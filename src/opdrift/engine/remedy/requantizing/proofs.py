"""Lowers and checks the planner's recipes, and tells it what each proof has shown."""

from dataclasses import replace

from opdrift.core.job import Settings
from opdrift.core.recipe import Recipe
from opdrift.core.report import MAX_SQNR, Price, Report
from opdrift.core.thresholds import ABOUT_EQUAL_DB
from opdrift.engine.remedy.attempts import Log
from opdrift.engine.remedy.prices import ids_on_cpu, price, quality
from opdrift.engine.remedy.requantizing.planner import Planner
from opdrift.engine.remedy.requantizing.simulator import Plan
from opdrift.engine.remedy.search import Budget

# Each proof tells the search a little about the samples, and costs a whole check.
_MOST_PROOFS = 3


def needs_bits(report: Report) -> bool:
    """Whether quantization has a finding, or the goal is missed with no operator to blame."""
    return report.verdict != "error" and any(
        finding.stage == "quantize" or (not finding.nodes and finding.stage in ("backend", "runtime") and report.cost)
        for finding in report.findings
    )


def meets_limits(report: Report) -> bool:
    """Whether the target's outputs are as good as the user asks, whatever single operators do."""
    goal = Settings.of(report).goal
    judged = (each for each in report.outputs if not (goal and goal.judges(each.index)))
    high_enough = all(each.sqnr_db >= report.tolerances.min_sqnr for each in judged)
    met = bool(report.goal) == bool(goal) and all(limit.met for limit in report.goal)
    return bool(report.outputs) and high_enough and met and not needs_bits(report)


def of_method(report: Report, method: str | None) -> Report:
    """What a report says of one of several methods. The goal is the first one's."""
    if method is None:
        return report
    is_first = all(output.method == method for output in report.outputs[:1])
    return replace(
        report,
        recipe=report.recipe.of_methods(method),
        findings=tuple(each for each in report.findings if all(node.method == method for node in each.nodes)),
        outputs=tuple(each for each in report.outputs if each.method == method),
        operators=tuple(each for each in report.operators if each.method == method),
        goal=report.goal if is_first else (),
        settings=report.settings if is_first else {**report.settings, "goal": None},
    )


def requantized(start: Report, method: str | None, planner: Planner, log: Log, budget: Budget) -> Report:
    """The best proof of the planner's recipes. A gain is kept even if it uncovers another finding."""
    best, before = start, of_method(start, method)

    def whole(own: Recipe) -> Recipe:
        new = (replace(each, method=method) for each in own.overrides if each not in before.recipe.overrides)
        return replace(own, overrides=start.recipe.overrides).with_overrides(new)

    def merit(report: Report) -> tuple[float, ...]:
        """Within a size, the best. Otherwise, of builds that are good enough, that with the least on the CPU."""
        own = of_method(report, method)
        if meets_limits(own) and not log.max_size:
            return 0, 2, -(price(own).cpu_operators or 0), -len(own.findings)
        return log.fit(report), 2 if meets_limits(own) else not needs_bits(own), *quality(own)

    for number in range(1, _MOST_PROOFS + 1):
        plan = planner.plan(wanting=needs_bits(before))
        plans = filter(None, planner.plans.values())
        log.simulated((whole(p.recipe), Price(p.score.whole_db, 0, None, None, None, cost=p.cost)) for p in plans)
        if plan is None:
            break
        after = log.check(whole(plan.recipe))
        if after is None or after.verdict == "error" or after.no_pte > start.no_pte:
            again = planner.bar(plan, None)
        else:
            best = max(best, after, key=merit)
            again = planner.resize(plan, log.trial_of(after).size)
            again = _learnt(planner, plan, before, of_method(after, method), number) or again
        if not (again and budget.allows_more()):
            break
    return best


def _learnt(planner: Planner, plan: Plan, start: Report, after: Report, number: int) -> bool:
    """Whether another plan may do better."""
    on_cpu = ids_on_cpu(after) - ids_on_cpu(start)
    # An operator that is inexact at 16 bits still does far better than at 8, unless the outputs show otherwise.
    spoilt = any((each.quantized_sqnr_db or MAX_SQNR) > each.sqnr_db + ABOUT_EQUAL_DB for each in after.outputs)
    harmless = meets_limits(after) or (needs_bits(after) and not spoilt)
    faulty = (finding for finding in after.findings if finding.stage != "quantize" and not harmless)
    if planner.bar(plan, on_cpu | {node.id for finding in faulty for node in finding.all_nodes}):
        return True
    if needs_bits(after):
        planner.ask_more(plan, number * ABOUT_EQUAL_DB)
    return needs_bits(after)
