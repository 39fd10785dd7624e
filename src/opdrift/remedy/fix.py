"""Searches for the smallest change of the recipe that makes a check clean."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from opdrift.backends.protocol import backend_for
from opdrift.diagnosis.scales import PINNED
from opdrift.recipe import Change, Override, Recipe
from opdrift.remedy.budget import Budget
from opdrift.remedy.snippet import snippet
from opdrift.render.words import place
from opdrift.report import Finding, Fix, Price, Report

Check = Callable[[Recipe], Report | None]
"""A whole check under a recipe; None if it fails."""

_WORDS: dict[Change, str] = {
    "cpu": "keep {} off the backend",
    "float": "leave {} in float",
    "16bit": "give {} 16-bit activations",
    "minmax": "calibrate {} by minimum and maximum",
    "histogram": "calibrate {} by histogram",
}


def search(report: Report, check: Check, budget: Budget) -> Fix:
    """Mend the worst finding that can be mended, check again, and go on from there."""
    best, tried, stuck = report, [report.recipe], set[tuple[object, ...]]()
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
    # A check of a bundle's program has no eager module to show an `export` finding again.
    left = {_key(f) for f in best.findings} | {_key(f) for f in report.findings if f.stage == "export"}
    price = replace(_price(best), findings=len(left))
    code = snippet(best.recipe, backend_for(best.recipe))
    changes = tuple(_changes(report.recipe, best))
    return Fix(not price.findings, best.recipe, changes, _price(report), price, attempts, budget.ran_out, code)


def _key(finding: Finding) -> tuple[object, ...]:
    return finding.stage, *finding.nodes


def _mends(before: Report, after: Report, finding: Finding) -> bool:
    """Whether the finding is gone without a new one in its place."""
    if before.verdict == "error":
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
        if not finding.summary.startswith(PINNED):
            yield changed("minmax" if finding.cause == "clipping" else "histogram", ids)
        if backend_for(recipe).wide_observer() is not None:
            yield changed("16bit", finding.group)
        yield changed("float", finding.group)
        return
    changes: tuple[Change, ...] = ("cpu", "float") if quantized else ("cpu",)
    places = [[node.id for node in instance.nodes] for instance in finding.instances] or [ids]
    for chosen in [*zip(*places, strict=False), ids]:
        yield from (changed(change, chosen) for change in changes if (finding.stage, change) != ("prepare", "cpu"))
    if quantized:
        yield changed("float", ids, changed("cpu", ids))


def _price(report: Report) -> Price:
    if not report.outputs:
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
