"""What the search for a fix found, in the words that every kind of report shares."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path

from opdrift.core import words
from opdrift.core.job import FIXED, RECIPE
from opdrift.core.report import Cost, Fix, Price, Report

_MOST_LEFT = 6


def lines(report: Report) -> list[str]:
    """What the search for a fix found. `Fix.snippet` and `Fix.tried` are shown apart."""
    more_time = ["Give the search more seconds with --budget."] if report.fix and report.fix.out_of_time else []
    return [*outcome(report), *program(report), *background(report), *more_time]


def outcome(report: Report) -> list[str]:
    """The change, what it gains and costs, and how far it is proved."""
    if (fix := report.fix) is None:
        return []
    simulated = sum(not attempt.lowered for attempt in fix.tried)
    search = words.counted(fix.attempts, "attempt")
    search += f" and {words.counted(simulated, 'simulation')}" if simulated else ""
    search += ", until time ran out" if fix.out_of_time else ""
    if fix.after is None:
        tried = fix.attempts or simulated or fix.out_of_time
        first = f"No fix: nothing helped in {search}." if tried else "No fix: no recipe can change this."
        if fix.max_size and not report.findings:
            first = f"No {'better' if fix.fits else 'smaller'} build was found" + (f" in {search}." if tried else ".")
        gaps = [] if report.findings else words.incomplete(fix.missing, "Its check")
        return [first, *_size(report, fix, "The check's own"), *filter(None, [fix.doubt]), *gaps]
    kind = "Fix, verified" if fix.verified else "Fix, not verified" if fix.doubt else "Partial fix"
    kind += " as far as it was checked" if fix.verified and fix.missing else ""
    lines = [f"{kind}: {'; '.join(fix.changes)}.", *filter(None, [fix.doubt])]
    lines += words.incomplete(fix.missing, "With the fix, the check")
    if fix.after.findings:
        met = " The outputs meet your limits all the same." if fix.meets_limits else ""
        lines.append(f"{words.counted(fix.after.findings, 'finding')} left after {search}.{met}")
        for finding in fix.left[:_MOST_LEFT]:
            lines.append(f"Left: {finding.stage}, {words.title(finding).replace('  ', ' ')}. {finding.summary}")
    lines += _prices(report, fix, fix.after)
    if fix.flattered:
        way = "--inputs" if report.scripted and not report.recipe.calibration else "--calibration"
        lines.append(
            f"The proof is flattered: the search was tuned on samples of the proof. Give other data with {way}."
        )
    return lines


def _prices(report: Report, fix: Fix, after: Price) -> list[str]:
    sides = (fix.before, after)
    figures: dict[str, list[object]] = {
        "Output": ["fails" if side.sqnr_db is None else words.decibels(side.sqnr_db) for side in sides],
        "operators on the CPU": [side.cpu_operators for side in sides],
        "partitions": [side.partitions for side in sides],
        ".pte": [side.size_bytes and words.size(side.size_bytes) for side in sides],
    }
    shown = {name: [str(value) for value in pair if value is not None] for name, pair in figures.items()}
    lines = [", ".join(f"{name} {' -> '.join(pair)}" for name, pair in shown.items() if pair) + "."]
    lines += _size(report, fix, "The fix's")
    if any(side.cycles for side in sides):
        known = [side for side in sides if side.sqnr_db is not None]
        cycles, work = (" -> ".join(f"{getattr(s, name) or 0:,.0f}" for s in known) for name in ("cycles", "cpu_work"))
        counted = all(side.cpu_work is not None for side in known)
        beside = f"multiply-accumulates and elements written {work}" if counted else "it was not counted"
        lines.append(f"Estimated NPU cycles {cycles}. They leave out the work on the CPU: {beside}.")
    before = {(each.measure.name, each.at_most): each.measure.target for each in fix.before.goal}
    for each in after.goal:
        was = before.get((each.measure.name, each.at_most))
        lines.append("With the fix, t" + words.limit(each)[1:] + ("" if was is None else f" Before, it was {was:.4g}."))
    if fix.recipe and fix.recipe.weights:
        lines += [f"Keep {fix.recipe.weights} beside the recipe."] if fix.recipe.weights in report.files else []
    elif fix.before.cost and not _is_quantized(after.cost):
        lines.append("No operator computes on quantized activations any more: the model now runs in float.")
    return lines


def _is_quantized(cost: Cost | None) -> bool:
    return cost is not None and any(count for width, count in cost.operators.items() if width != "float")


def background(report: Report) -> list[str]:
    """The fix's arithmetic, where that changes, and the attempts that failed."""
    if (fix := report.fix) is None:
        return []
    lines, before, after = [], fix.before.cost, fix.after and fix.after.cost
    if after and fix.recipe and fix.recipe.weights:
        was_so = f", from {words.size(before.layer_bytes)}" if before else ""
        lines.append(f"The layers and embeddings take {words.size(after.layer_bytes)}{was_so}.")
    elif after and _is_quantized(after) and not (before and widths(before) == widths(after)):
        lines.append(f"After the fix: {widths(after)}." + (f" Before: {widths(before)}." if before else ""))
    return lines if fix.after and (fix.verified or fix.meets_limits) else [*lines, *_failed(fix)]


def program(report: Report, bundle: str | None = None) -> list[str]:
    """Where the fix's files are."""
    if not (report.fix and report.fix.after and FIXED in report.files):
        return []
    has_data = any("/" not in name and name.endswith(".ptd") for name in report.files)
    others = [name for name in report.files if name.endswith(f"-{FIXED}")]
    more = f" The other methods are in {', '.join(others)}." if others else ""
    more += " It needs the .ptd files beside it." if has_data else ""
    place = f"{FIXED} in the bundle" if bundle is None else Path(bundle, FIXED)
    proved = (report.fix.verified or report.fix.meets_limits) and not (report.fix.doubt or report.fix.missing)
    return [f"The {'program that was proved' if proved else 'best program that was tried'} is {place}.{more}"]


def has_file_to_ship(report: Report) -> bool:
    """Whether the search ended in a clean build that fits: its own, or the check's."""
    fix = report.fix
    return fix is not None and (fix.verified or (fix.after is None and not report.findings and fix.fits))


def _size(report: Report, fix: Fix, whose: str) -> list[str]:
    if not (fix.max_size and fix.size):
        return []
    said = f"{whose} files take {fix.size:,} bytes, and --max-size allows {fix.max_size:,}."
    way_out = "Allow more: the search can give no further layer 4-bit weights, on this target and in this program."
    way_out = way_out if report.recipe.quantizes else "Quantize it, as with --precision int8."
    return [said if fix.fits else f"{said} {way_out}"]


def _failed(fix: Fix) -> list[str]:
    failed = [each for each in fix.tried if each.shortfall and not each.chosen]
    return [f"Tried: {'; '.join(each.changes)}. {each.shortfall}" for each in failed[:_MOST_LEFT]]


def use(report: Report, recipe: str) -> tuple[str, str] | None:
    """A sentence on how to use the fix's recipe, which lies at this path, and the text to paste that follows it."""
    if not (report.fix and report.fix.recipe and RECIPE in report.files):
        return None
    if not report.scripted:
        beside = ", give your goal again, and add" if report.goal else ", add"
        return f"To check or compile the model with this fix{beside}", shlex.join(["--recipe", recipe])
    does = "writes its files with the fix, and checks them" if report.fix.verified else "applies the fix, and proves it"
    if report.command:
        return f"This runs your script once, {does}:", shlex.join(
            ["opdrift", "run", "--recipe", recipe, *report.command]
        )
    return (f"This {does}:", f"opdrift.capture(recipe={recipe!r})") if report.fix.recipe.lowering else None


def snippet(fix: Fix, recipe: str) -> list[str]:
    """The lines for the user's script, with the recipe at this path."""
    return fix.snippet.replace(f'"{RECIPE}"', json.dumps(recipe, ensure_ascii=False)).splitlines()


def widths(cost: Cost) -> str:
    operators = ", ".join(
        f"{count} compute in {width.replace('-bit', ' bits')}" for width, count in cost.operators.items() if count
    )
    return f"of the operators, {operators}" + f"; the multiply-accumulates are {words.shares(cost.macs)}" * any(
        cost.macs.values()
    )


ATTEMPT_HEADINGS = ("tried", "SQNR", "goal", "multiply-accumulates", "weights", "on CPU", ".pte", "change")


def simulated_any(fix: Fix) -> bool:
    return not all(attempt.lowered for attempt in fix.tried)


def attempt_rows(fix: Fix) -> list[tuple[str, ...]]:
    """Quality against cost, under `ATTEMPT_HEADINGS`. The first row is the check's own build."""

    def row(how: str, price: Price, changes: Sequence[str]) -> tuple[str, ...]:
        return (
            how,
            "fails" if price.sqnr_db is None else words.decibels(price.sqnr_db),
            ", ".join(f"{each.measure.target:.4g}" for each in price.goal),
            words.shares(price.cost.macs) if price.cost else "",
            words.size(price.cost.weight_bytes) if price.cost else "",
            "" if price.cpu_operators is None else str(price.cpu_operators),
            "" if price.size_bytes is None else words.size(price.size_bytes),
            "; ".join(changes) or "none",
        )

    how = ("chosen" if each.chosen else "lowered" if each.lowered else "simulated" for each in fix.tried)
    return [
        row("the check", fix.before, ()),
        *(row(h, e.price, e.changes) for h, e in zip(how, fix.tried, strict=True)),
    ]


ATTEMPTS_KEY = "Simulated figures are for the calibration data. The others are for the samples, on the lowered program."
