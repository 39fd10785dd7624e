"""Searches for the smallest change of the recipe that makes a check clean."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

from opdrift.bundle import figures
from opdrift.bundle.measures import collapsed
from opdrift.core import worker
from opdrift.core.recipe import Change, Recipe
from opdrift.core.report import FAILURES, Finding, Fix, Report, gaps
from opdrift.core.thresholds import ABOUT_EQUAL_DB, SAME_GRAPH_DB, SNIPPET_SLACK_DB
from opdrift.engine.graph import operators
from opdrift.engine.lower.substitutes import may_cure
from opdrift.engine.protocol import Choice, backend_for
from opdrift.engine.record import sites
from opdrift.engine.remedy.attempts import CheckedRecipe, Log
from opdrift.engine.remedy.prices import changes, ids_on_cpu, least_sqnr, price, quality
from opdrift.engine.remedy.requantizing.proofs import meets_limits, needs_bits, of_method
from opdrift.engine.remedy.search import Budget

Finish = Callable[[CheckedRecipe, bool], CheckedRecipe]
"""Hands the best trial's files to the user. If it is the last, it gives the trial with the lines for a script."""
Requantizing = Callable[[Report, str | None, Log], Report]
"""Gives the best check with this method quantized in another way, or else the check that it starts from."""

_MOST_APART = 16
"""With more operators, a partition for each costs more than one operator on the CPU."""
_INTERRUPTED = "The search was interrupted before it had proved this."


def search(
    report: Report, methods: Sequence[str], log: Log, budget: Budget, finish: Finish, requantized: Requantizing
) -> Fix:
    """Mend the worst finding that can be mended, check again, and go on from there.

    Quantization comes after the faults that do more harm, which would spoil its proof, and before the others, which
    new scales may remove. It takes one method at a time, and all findings of that at once.
    """
    best, fallback, several = report, None, len(methods) > 1
    stuck = {_key(finding) for finding in report.findings if is_by_users_pass(finding)}
    unplanned: list[str | None] = [*methods] if several else [None]
    while True:
        sized = log.max_size and best.verdict != "error"
        wanting = [method for method in unplanned if sized or needs_bits(of_method(best, method))]
        ahead = takewhile(lambda each: not _is_noise(each), best.findings) if wanting else best.findings
        if pending := [each for each in ahead if _key(each) not in stuck and not _is_noise(each)]:
            untried = (r for r in _candidates(best, pending[0], several) if r not in (report.recipe, *log.lowered))
            checked = (log.check(recipe) for recipe in untried if budget.allows_more())
            if after := next((after for after in checked if after and _mends(best, after, pending[0])), None):
                best = after
            else:
                stuck.add(_key(pending[0]))
        elif wanting:
            unplanned.remove(method := wanting[0])
            before, fallback = best, fallback or best
            best = requantized(best, method, log)
            # The limits are met on the NPU, so what 16 bits still get wrong there is not worth the CPU.
            own = of_method(best, method)
            wider = own.recipe.widened - of_method(before, method).recipe.widened if meets_limits(own) else ()
            stuck |= {_key(f) for f in own.findings if f.nodes and f.nodes[0].id in wider}
        else:
            break
        if best is not report:
            so_far = _fix(report, finish(log.trial_of(best), False), log, budget)
            worker.so_far(replace(report, fix=replace(so_far, verified=False, meets_limits=False, doubt=_INTERRUPTED)))
    # New scales may have brought on a fault of the backend that nothing mends.
    if fallback and best.findings:
        best = max(best, fallback, key=lambda each: (log.fit(each), *quality(each)))
    if best is not report:
        return _fix(report, finish(log.trial_of(best), True), log, budget)
    finish(CheckedRecipe(None), False)
    none = Fix(False, None, (), price(report), None, len(log.lowered), budget.ran_out, tried=log.attempts(None))
    return replace(none, max_size=log.max_size, size=log.trial_of(report).size, missing=tuple(gaps(report)))


def _fix(report: Report, trial: CheckedRecipe, log: Log, budget: Budget) -> Fix:
    best = trial.report or report
    # A check of a bundle's program has no eager module to show an `export` finding again.
    left = {_key(f) for f in best.findings} | {_key(f) for f in report.findings if f.stage == "export"}
    prices = price(report), replace(price(best), findings=len(left))
    done = tuple(changes(report.recipe, best.recipe, best))
    verified, tried = not (left or best.no_pte or log.excess(best)), log.attempts(best.recipe)
    found = Fix(verified, best.recipe, done, *prices, len(log.lowered), budget.ran_out, trial.lines, tried)
    rest = tuple(replace(finding, tensors=None) for finding in best.findings)
    gained = bool(log.excess(report)) or not meets_limits(report)
    met = bool(best.cost) and meets_limits(best) and gained and not log.excess(best)
    untaken = () if best.goal else (each for each in report.measures if each.name not in figures.taken(best))
    missing = *gaps(best), *collapsed(untaken, "its {} was not measured again after it had fallen to {:.3g}")
    return replace(found, meets_limits=met, left=rest, max_size=log.max_size, size=trial.size, missing=missing)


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
    own, objective = price(other), price(best)
    exact_enough = min(objective.sqnr_db or 0, SAME_GRAPH_DB) - SNIPPET_SLACK_DB <= (own.sqnr_db or 0)
    return exact_enough and (own.cpu_operators or 0) <= (objective.cpu_operators or 0)


def _is_noise(finding: Finding) -> bool:
    return finding.stage == "quantize" and finding.cause not in FAILURES


def _key(finding: Finding) -> tuple[object, ...]:
    return finding.stage, *finding.nodes


def _mends(before: Report, after: Report, finding: Finding) -> bool:
    """Whether the finding is gone, the .pte is not, and any new finding comes with a clearly better output."""
    if after.no_pte and not before.no_pte:
        return False
    if after.recipe.nodes("rewrite") > before.recipe.nodes("rewrite") and (
        after.verdict == "error" or (ids_on_cpu(after) - ids_on_cpu(before)) & after.recipe.nodes("rewrite")
    ):
        return False  # the operator itself is as good on the CPU as its pieces
    if finding.cause in FAILURES:
        return True
    own = {(finding.stage, node) for node in finding.all_nodes}
    gone = all(own.isdisjoint((other.stage, node) for node in other.all_nodes) for other in after.findings)
    if own and gone and least_sqnr(after) >= least_sqnr(before) + ABOUT_EQUAL_DB:
        return True
    known = {
        (other.stage, node) for other in before.findings if other is not finding for node in other.all_nodes or [None]
    }
    # Which scales are to blame for a harmed output shifts with any change, and they are all mended at once.
    new = (other for other in after.findings if other.stage != "quantize" or not needs_bits(before))
    return all(any((other.stage, node) in known for node in other.nodes or [None]) for other in new)


def _candidates(report: Report, finding: Finding, several: bool) -> Iterator[Recipe]:
    """The cheapest first: the export's settings, then other operators for the same result, then the CPU."""
    recipe, ids = report.recipe, [node.id for node in finding.all_nodes]
    if finding.cause == "state":
        settings: list[dict[str, Any]] = [{"initialize_state": True}]
        if several and report.scripted:  # `check` gives each method a program of its own
            settings = [{"share_buffers": True}, *settings, {"share_buffers": True, "initialize_state": True}]
        yield from (replace(recipe, **each) for each in settings)
    if not ids or finding.stage == "export":
        return
    changed = partial(recipe.changed, method=finding.nodes[0].method if several else None)
    places = [[node.id for node in instance.nodes] for instance in finding.instances] or [ids]
    if finding.cause == "layout":
        yield changed("contiguous", ids)
    layered = operators.stem(finding.op or "") in operators.LAYERS and finding.stage == "backend"
    if layered and recipe.quantizes and backend_for(recipe).saturates:  # on other inputs, any layer can
        own = (each for each in report.operators if each.method == finding.nodes[0].method)
        yield changed("7bit", (each.id for each in own if operators.stem(each.op) in operators.LAYERS))
    parted = finding.cause == "fusion" and finding.stage == "backend" and len(report.operators) <= _MOST_APART
    if parted and backend_for(recipe).lines_for(Choice("apart")):
        yield changed("apart", ids[:1])
    if may_cure(finding.op or "", finding.cause):
        yield changed("rewrite", (place[0] for place in places))
    # The CPU does not help an operator that goes wrong before the lowering.
    ways: list[Change] = ["cpu"] if finding.stage in ("backend", "runtime") and backend_for(recipe).delegates else []
    if recipe.quantizes:
        ways.append("float")
    for chosen in [*zip(*places, strict=False), ids]:
        yield from (changed(way, chosen) for way in ways)
    if len(ways) > 1:
        yield changed("cpu", ids).with_overrides(changed("float", ids).overrides)
