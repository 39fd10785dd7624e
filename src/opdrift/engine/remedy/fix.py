"""Searches for the smallest change of the recipe that makes a check clean."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from opdrift.core import worker
from opdrift.core.job import Settings
from opdrift.core.recipe import Change, Recipe
from opdrift.core.report import FAILURES, MAX_SQNR, Attempt, Finding, Fix, Price, Report
from opdrift.core.thresholds import ABOUT_EQUAL_DB, SAME_GRAPH_DB, SNIPPET_SLACK_DB
from opdrift.core.words import counted, title
from opdrift.engine.protocol import backend_for
from opdrift.engine.record import sites
from opdrift.engine.remedy.prices import changes, price
from opdrift.engine.remedy.requantizing.planner import Planner
from opdrift.engine.remedy.requantizing.simulator import Plan
from opdrift.engine.remedy.search import Budget


@dataclass(frozen=True)
class Trial:
    """A whole check under a recipe."""

    report: Report | None
    files: Path | None = None
    """The folder with the program that it checked."""
    lines: str = ""
    failure: str = ""
    """Why it has no report."""


Check = Callable[[Recipe], Trial]
Finish = Callable[[Trial, bool], Trial]
"""Hands the best trial's files to the user. If it is the last, it gives the trial with the lines for a script."""
Planning = Callable[[Report], Planner | None]
"""The planner that starts from this check's recipe; None where quantization cannot be changed."""

# Each proof tells the search a little about the samples, and costs a whole check.
_MOST_PROOFS = 3
_INTERRUPTED = "The search was interrupted before it had proved this."


class _Log:
    """Every attempt goes through here, so that the report can list them all."""

    def __init__(self, report: Report, check: Check) -> None:
        self._report, self._check = report, check
        self._rows: list[tuple[Recipe, Attempt]] = []
        self._trials: list[Trial] = []

    @property
    def lowered(self) -> list[Recipe]:
        return [recipe for recipe, attempt in self._rows if attempt.lowered]

    def check(self, recipe: Recipe) -> Report | None:
        self._trials.append(trial := self._check(recipe))
        own = price(trial.report) if trial.report else Price(None, 1, None, None, None)
        self._add(recipe, True, own, _shortfall(trial))
        return trial.report

    def trial_of(self, report: Report) -> Trial:
        return next(trial for trial in self._trials if trial.report is report)

    def simulated(self, planner: Planner) -> None:
        known = [recipe for recipe, attempt in self._rows if not attempt.lowered]
        for plan in (plan for plan in planner.plans.values() if plan and plan.recipe not in known):
            self._add(plan.recipe, False, Price(plan.score.whole_db, 0, None, None, None, cost=plan.cost))

    def attempts(self, chosen: Recipe | None) -> tuple[Attempt, ...]:
        return tuple(replace(attempt, chosen=attempt.lowered and recipe == chosen) for recipe, attempt in self._rows)

    def _add(self, recipe: Recipe, lowered: bool, own: Price, shortfall: str = "") -> None:
        done = tuple(changes(self._report.recipe, recipe, self._report, 1))
        self._rows.append((recipe, Attempt(done, lowered, own, shortfall=shortfall)))


def _shortfall(trial: Trial) -> str:
    if trial.report is None:
        return f"It fails: {trial.failure.rstrip('.')}."
    if trial.report.findings:
        first, count = trial.report.findings[0], counted(len(trial.report.findings), "finding")
        return f"It leaves {count}, first {first.stage}, {' '.join(title(first).split())}. {first.summary}"
    return "No .pte can be written with it." if trial.report.no_pte else ""


def search(report: Report, check: Check, budget: Budget, finish: Finish, planning: Planning | None = None) -> Fix:
    """Mend the worst finding that can be mended, check again, and go on from there.

    Quantization comes after the backend's faults, which would spoil its proof, and all its findings are taken at once.
    """
    best, log, fallback = report, _Log(report, check), None
    stuck = {_key(finding) for finding in report.findings if is_by_users_pass(finding)}
    while True:
        pending = [f for f in best.findings if _key(f) not in stuck and (f.stage != "quantize" or f.cause in FAILURES)]
        if pending:
            untried = (r for r in _candidates(best.recipe, pending[0]) if r not in (report.recipe, *log.lowered))
            checked = (log.check(recipe) for recipe in untried if budget.allows_more())
            if after := next((after for after in checked if after and _mends(best, after, pending[0])), None):
                best = after
            else:
                stuck.add(_key(pending[0]))
        elif planning and fallback is None and _needs_bits(best):
            fallback, planner = best, planning(best)
            best = _requantized(best, planner, log, budget) if planner else best
            # The limits are met on the NPU, so what 16 bits still get wrong there is not worth the CPU.
            wider = best.recipe.widened - fallback.recipe.widened if _meets_limits(best) else ()
            stuck |= {_key(f) for f in best.findings if f.nodes and f.nodes[0].id in wider}
        else:
            break
        if best is not report:
            so_far = _fix(report, finish(log.trial_of(best), False), log, budget)
            worker.so_far(replace(report, fix=replace(so_far, verified=False, meets_limits=False, doubt=_INTERRUPTED)))
    # New scales may have brought on a fault of the backend that nothing mends.
    if fallback and best.findings and _sqnr(best) < _sqnr(fallback):
        best = fallback
    if best is report:
        finish(Trial(None), False)
        return Fix(False, None, (), price(report), None, len(log.lowered), budget.ran_out, tried=log.attempts(None))
    return _fix(report, finish(log.trial_of(best), True), log, budget)


def _fix(report: Report, trial: Trial, log: _Log, budget: Budget) -> Fix:
    best = trial.report or report
    # A check of a bundle's program has no eager module to show an `export` finding again.
    left = {_key(f) for f in best.findings} | {_key(f) for f in report.findings if f.stage == "export"}
    prices = price(report), replace(price(best), findings=len(left))
    done = tuple(changes(report.recipe, best.recipe, best))
    verified, tried = not (left or best.no_pte), log.attempts(best.recipe)
    found = Fix(verified, best.recipe, done, *prices, len(log.lowered), budget.ran_out, trial.lines, tried)
    rest = tuple(replace(finding, tensors=None) for finding in best.findings)
    return replace(found, meets_limits=bool(best.cost) and _meets_limits(best) and not _meets_limits(report), left=rest)


def _needs_bits(report: Report) -> bool:
    """Whether quantization has a finding, or the goal is missed with no operator to blame."""
    return report.verdict != "error" and any(
        finding.stage == "quantize" or (not finding.nodes and finding.stage in ("backend", "runtime") and report.cost)
        for finding in report.findings
    )


def _meets_limits(report: Report) -> bool:
    """Whether the target's outputs are as good as the user asks, whatever single operators do."""
    goal = Settings.of(report).goal
    judged = (each for each in report.outputs if not (goal and goal.judges(each.index)))
    high_enough = all(each.sqnr_db >= report.tolerances.min_sqnr for each in judged)
    met = bool(report.goal) == bool(goal) and all(limit.met for limit in report.goal)
    return bool(report.outputs) and high_enough and met and not _needs_bits(report)


def _requantized(start: Report, planner: Planner, log: _Log, budget: Budget) -> Report:
    """The best proof of the planner's recipes. A gain is kept even if it uncovers another finding."""
    best = start
    for number in range(1, _MOST_PROOFS + 1):
        plan = planner.plan()
        log.simulated(planner)
        if plan is None:
            break
        after = log.check(plan.recipe)
        if after and after.verdict != "error" and after.no_pte <= start.no_pte:
            best = max(best, after, key=_merit)
        if not _learnt(planner, plan, start, after, number) or not budget.allows_more():
            break
    return best


def _learnt(planner: Planner, plan: Plan, start: Report, after: Report | None, number: int) -> bool:
    """Tell the planner what its proof showed. Whether another plan may do better."""
    widened = plan.recipe.widened - start.recipe.widened
    if after is None or after.verdict == "error" or after.no_pte > start.no_pte:
        return planner.bar(widened)
    on_cpu = {row.id for row in after.operators if row.on_cpu} - {row.id for row in start.operators if row.on_cpu}
    faulty = (finding for finding in after.findings if finding.stage != "quantize" and not _meets_limits(after))
    wrong = {node.id for finding in faulty for node in finding.all_nodes}
    if planner.bar(widened & (on_cpu | wrong)):  # the target does not have these in 16 bits after all
        return True
    planner.ask_more(plan, number * ABOUT_EQUAL_DB)
    return _needs_bits(after)


def _merit(report: Report) -> tuple[int, float, int]:
    """Of builds that are good enough, the one with the fewest operators on the CPU. Of others, the best."""
    if _meets_limits(report):
        return 2, -(price(report).cpu_operators or 0), -len(report.findings)
    return not _needs_bits(report), _sqnr(report), 0


def _sqnr(report: Report) -> float:
    return -MAX_SQNR if (sqnr := price(report).sqnr_db) is None else sqnr


def is_by_users_pass(finding: Finding) -> bool:
    """Such a pass runs wherever the operator is sent."""
    return finding.pass_source is not None and not sites.is_vendors_file(finding.pass_source.file)


def does_as_well(other: Report | None, best: Report) -> bool:
    """Whether a check with a fix's lines gives what the check under its recipe gave."""
    if (
        other is None
        or other.no_pte > best.no_pte
        or not set(map(_key, other.findings)) <= set(map(_key, best.findings))
    ):
        return False
    own, aim = price(other), price(best)
    exact_enough = min(aim.sqnr_db or 0, SAME_GRAPH_DB) - SNIPPET_SLACK_DB <= (own.sqnr_db or 0)
    return exact_enough and (own.cpu_operators or 0) <= (aim.cpu_operators or 0)


def _key(finding: Finding) -> tuple[object, ...]:
    return finding.stage, *finding.nodes


def _mends(before: Report, after: Report, finding: Finding) -> bool:
    """Whether the finding is gone, the .pte is not, and any new finding comes with a clearly better output."""
    if after.no_pte and not before.no_pte:
        return False
    if finding.cause in FAILURES:
        return True
    own = {(finding.stage, node) for node in finding.all_nodes}
    gone = all(own.isdisjoint((other.stage, node) for node in other.all_nodes) for other in after.findings)
    if own and gone and _sqnr(after) >= _sqnr(before) + ABOUT_EQUAL_DB:
        return True
    known = {
        (other.stage, node) for other in before.findings if other is not finding for node in other.all_nodes or [None]
    }
    # Which scales are to blame for a harmed output shifts with any change, and they are all mended at once.
    new = (other for other in after.findings if other.stage != "quantize" or not _needs_bits(before))
    return all(any((other.stage, node) in known for node in other.nodes or [None]) for other in new)


def _candidates(recipe: Recipe, finding: Finding) -> Iterator[Recipe]:
    """The cheapest first."""
    ids = [node.id for node in finding.all_nodes]
    if finding.cause == "state":
        yield replace(recipe, initialize_state=True)
    if not ids or finding.stage == "export":
        return
    if finding.cause == "layout":
        yield recipe.changed("contiguous", ids)
    if not backend_for(recipe).delegates:
        return
    # The CPU does not help an operator that goes wrong before the lowering.
    ways: list[Change] = ["cpu"] if finding.stage in ("backend", "runtime") else []
    if recipe.quantizes:
        ways.append("float")
    places = [[node.id for node in instance.nodes] for instance in finding.instances] or [ids]
    for chosen in [*zip(*places, strict=False), ids]:
        yield from (recipe.changed(way, chosen) for way in ways)
    if len(ways) > 1:
        yield recipe.changed("cpu", ids).changed("float", ids)
