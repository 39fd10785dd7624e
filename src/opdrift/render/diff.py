"""The difference of two checks in a terminal."""

from collections.abc import Iterator

from rich.console import Console
from rich.table import Table

from opdrift.bundle import figures
from opdrift.bundle.changes import Difference, Fate, FindingChange, OperatorChange
from opdrift.core import words
from opdrift.core.report import Report
from opdrift.render.terminal import line

_MOST_SHOWN = 10
_FATES: dict[Fate, tuple[str, str]] = {
    "new": ("New", "bold red"),
    "worse": ("Worse", "bold red"),
    "revealed": ("In B, beyond where A stopped", "bold yellow"),
    "kept": ("In both", "bold"),
    "unchecked": ("In A, where B did not look", "bold yellow"),
    "gone": ("Gone", "bold green"),
}


def show(out: Console, difference: Difference, sides: list[tuple[str, Report]], whole: bool) -> None:
    if difference.regressions:
        out.print(line(("REGRESSION", "bold red"), "  ", "; ".join(difference.regressions)))
    else:
        left = len(sides[1][1].findings)
        out.print(line(("NO REGRESSION", "bold green"), f"  B has {words.counted(left, 'finding')}" if left else ""))
    for letter, (path, report) in zip("AB", sides, strict=True):
        outcome = words.outcome(report.verdict, report.complete)
        out.print(line(f"{letter}: {path}  {report.recipe.target}, {report.recipe.precision}  {outcome}"))
    for sentence in _settings(sides[0][1], sides[1][1]):
        out.print(line(sentence))
    for output in difference.outputs:
        both = " -> ".join(map(words.decibels, (output.before_sqnr_db, output.after_sqnr_db)))
        out.print(line(f"Output {output.index}: {both}"))
    for figure in (*difference.measures, *(cost for cost in difference.costs if cost.before != cost.after)):
        chance = figure.allowed and figure in difference.measures and figure.before != figure.after
        why = f"; chance explains {figure.allowed:.2g}" if chance else ""
        out.print(line((f"The {figures.in_words(figure)}{why}.", "red" if figure.worse else "")))
    for change in difference.findings:
        out.print()
        _finding(out, change)
    out.print()
    if difference.matched:
        matched = words.counted(difference.matched, "matched operator")
        out.print(line(f"The local error changed in {len(difference.operators)} of {matched}."))
    shown = difference.operators if whole else difference.operators[:_MOST_SHOWN]
    if shown:
        _operators(out, shown)
    if len(shown) < len(difference.operators):
        out.print(line(f"--operators lists the other {len(difference.operators) - len(shown)}."))
    for note in difference.notes:
        out.print(line(("Note: ", "yellow"), note))


def _settings(before: Report, after: Report) -> Iterator[str]:
    """What else was not the same, and may explain the rest."""

    def settings(report: Report) -> dict[str, str]:
        overrides = ", ".join(f"{override.node}: {override.change}" for override in report.recipe.overrides)
        calibration = report.recipe.calibration or "the samples"
        return {
            "Overrides": overrides or "none",
            "Calibration": calibration,
            "Initial state in the .pte": "yes" if report.recipe.initialize_state else "no",
            **report.recipe.options,
            **report.versions,
        }

    old, new = settings(before), settings(after)
    yield from (f"{name}: {old[name]} -> {new[name]}" for name in old if new.get(name, old[name]) != old[name])


def _finding(out: Console, change: FindingChange) -> None:
    finding = change.after or change.before
    assert finding is not None
    heading, style = _FATES[change.fate]
    out.print(line((f"{heading}:", style), f" {finding.stage}  {words.title(finding)}"))
    for source in finding.source:
        out.print(line("   ", (words.place(source), "cyan"), "   ", source.text))
    if change.before and change.after and change.before.summary != change.after.summary:
        out.print(line("   A: ", change.before.summary))
        out.print(line("   B: ", change.after.summary))
    else:
        out.print(line("   ", finding.summary))


def _operators(out: Console, changes: tuple[OperatorChange, ...]) -> None:
    table = Table("id", "module", "line", box=None, pad_edge=False, header_style="bold")
    for heading in ("local A", "local B", "cumulative A", "cumulative B"):
        table.add_column(heading, justify="right")
    for change in changes:
        old, new = change.before, change.after
        name = new.id if new.id == old.id else f"{old.id} -> {new.id}"
        local = [words.error(side.local) or "not compared" for side in (old, new)]
        cells = (name, new.module, words.place(new.source), *local, *(words.error(s.cumulative) for s in (old, new)))
        table.add_row(*map(line, cells))
    width = out.measure(table, options=out.options.update_width(10_000)).maximum
    Console(width=width, file=out.file).print(table)
