"""Searches for the smallest change of the recipe that makes a check clean."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from opdrift.core.recipe import Change, Override, Recipe
from opdrift.core.report import FAILURES, Finding, Fix, Price, Report
from opdrift.core.thresholds import SAME_GRAPH_DB, SNIPPET_SLACK_DB
from opdrift.core.words import place
from opdrift.engine.protocol import backend_for
from opdrift.engine.record import sites
from opdrift.engine.remedy.search import Budget

Check = Callable[[Recipe], Report | None]
"""A whole check under a recipe; None if it fails."""
Write = Callable[[Report], tuple[Report, str]]
"""From the best check: the one whose figures count, and proved lines for a script."""

_WORDS: dict[Change, str] = {
    "cpu": "keep {} off the backend",
    "float": "leave {} in float",
    "16bit": "give {} 16-bit activations",
    "minmax": "calibrate {} by minimum and maximum",
    "histogram": "calibrate {} by histogram",
}


def search(report: Report, check: Check, budget: Budget, write: Write | None = None) -> Fix:
    """Mend the worst finding that can be mended, check again, and go on from there."""
    best, tried = report, [report.recipe]
    stuck = {_key(finding) for finding in report.findings if is_by_users_pass(finding)}
    while pending := [finding for finding in best.findings if _key(finding) not in stuck]:
        for recipe in _candidates(best.recipe, pending[0]):
            if recipe in tried or not budget.allows_more():
                continue
            tried.append(recipe)
            if (after := check(recipe)) and _mends(best, after, pending[0]):
                best = after
                break
        else:
            stuck.add(_key(pending[0]))
    attempts = len(tried) - 1
    if best is report:
        return Fix(False, None, (), _price(report), None, attempts, budget.ran_out)
    best, code = write(best) if write else (best, "")
    # A check of a bundle's program has no eager module to show an `export` finding again.
    left = {_key(f) for f in best.findings} | {_key(f) for f in report.findings if f.stage == "export"}
    price = replace(_price(best), findings=len(left))
    changes = tuple(_changes(report.recipe, best))
    return Fix(not (left or best.no_pte), best.recipe, changes, _price(report), price, attempts, budget.ran_out, code)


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
    own, aim = _price(other), _price(best)
    exact_enough = min(aim.sqnr_db or 0, SAME_GRAPH_DB) - SNIPPET_SLACK_DB <= (own.sqnr_db or 0)
    return exact_enough and (own.cpu_operators or 0) <= (aim.cpu_operators or 0)


def _key(finding: Finding) -> tuple[object, ...]:
    return finding.stage, *finding.nodes


def _mends(before: Report, after: Report, finding: Finding) -> bool:
    """Whether the finding is gone without a new one in its place, and without the loss of the .pte."""
    if after.no_pte and not before.no_pte:
        return False
    if finding.cause in FAILURES:
        return True
    known = {
        (other.stage, node) for other in before.findings if other is not finding for node in other.all_nodes or [None]
    }
    return all(any((other.stage, node) in known for node in other.nodes or [None]) for other in after.findings)


def _candidates(recipe: Recipe, finding: Finding) -> Iterator[Recipe]:
    """The cheapest first."""

    def changed(change: Change, ids: Iterable[str], base: Recipe = recipe) -> Recipe:
        return replace(base, overrides=tuple(dict.fromkeys((*base.overrides, *(Override(n, change) for n in ids)))))

    ids, quantized = [node.id for node in finding.all_nodes], not recipe.precision.startswith("fp")
    if finding.cause == "state":
        yield replace(recipe, initialize_state=True)
    if finding.cause == "calibration":
        yield replace(recipe, calibration=None)
    if not ids or finding.stage == "export":
        return
    if finding.stage == "quantize":
        # A range that an annotation fixes is the hardware's demand, which no calibration may overrule.
        if not finding.pinned and finding.cause != "lost-write":
            yield changed("minmax" if finding.cause == "clipping" else "histogram", ids)
        if backend_for(recipe).wide_observer() is not None:
            yield changed("16bit", finding.group)
        yield changed("float", finding.group)
        return
    if not backend_for(recipe).delegates:
        return
    changes: tuple[Change, ...] = ("cpu", "float") if quantized else ("cpu",)
    places = [[node.id for node in instance.nodes] for instance in finding.instances] or [ids]
    for chosen in [*zip(*places, strict=False), ids]:
        yield from (changed(change, chosen) for change in changes if (finding.stage, change) != ("prepare", "cpu"))
    if quantized:
        yield changed("float", ids, changed("cpu", ids))


def _price(report: Report) -> Price:
    if not report.outputs or report.verdict == "error":
        return Price(None, len(report.findings), None, None, None)
    on_cpu = sum(operator.on_cpu for operator in report.operators)
    sqnr = min(output.sqnr_db for output in report.outputs)
    return Price(sqnr, len(report.findings), on_cpu, report.partitions, report.size_bytes)


def _changes(original: Recipe, report: Report) -> Iterator[str]:
    recipe = report.recipe
    rows = {row.id: row for row in report.operators}
    for change, words in _WORDS.items():
        ids = recipe.nodes(change) - original.nodes(change)
        named = [f"{name} ({place(row.source) or row.module})" for name, row in rows.items() if name in ids]
        if ids:
            yield words.format(", ".join(named or sorted(ids)))
    if recipe.calibration != original.calibration:
        yield "calibrate on data like the samples (the proof used the samples themselves)"
    if recipe.initialize_state != original.initialize_state:
        yield "store the initial values of mutable buffers in the .pte"
