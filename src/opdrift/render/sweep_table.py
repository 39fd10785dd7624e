"""A sweep's results: in a terminal, and as index.html, which links to each report."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from urllib.parse import quote

from rich.cells import cell_len
from rich.console import Console

from opdrift.bundle.sweep_folder import Blame, Row
from opdrift.core import words
from opdrift.render import html
from opdrift.render.terminal import line

_COLOURS = {"clean": "green", "diverged": "red", "error": "yellow", "refused": "yellow", "incomplete": "yellow"}
_OUTCOMES = {
    "clean": "clean",
    "incomplete": "incomplete",
    "diverged": "diverged",
    "error": "failed",
    "refused": "refused",
    "pending": "not yet run",
}
_BEST_FIRST = ("clean", "incomplete", "refused", "diverged", "error")
_HEADINGS = ("model", "target", "precision", "verdict", "SQNR", "compared", "first finding")


def tally(rows: Sequence[Row]) -> str:
    counts: Counter[str] = Counter(row.outcome for row in rows)
    text = ", ".join(f"{counts[verdict]} {name}" for verdict, name in _OUTCOMES.items() if counts[verdict]) + "."
    if reused := sum(row.reused for row in rows):
        text += f" {reused} kept from an earlier sweep."
    return text


def quality(row: Row) -> str:
    return "" if row.sqnr_db is None else words.decibels(row.sqnr_db)


def compared(row: Row) -> str:
    return f"{row.coverage.compared} of {row.coverage.operators}" if row.coverage and row.coverage.operators else ""


def show(out: Console, rows: Sequence[Row], page: str) -> None:
    # Padded by hand, so that a long finding wraps in the terminal and cuts no name.
    table = [_HEADINGS, *(tuple(map(words.printable, _cells(row))) for row in rows)]
    widths = [max(cell_len(cells[column]) for cells in table) for column in range(len(_HEADINGS) - 1)]
    for cells, row in zip(table, (None, *rows), strict=True):
        padded = [cell + " " * (width + 2 - cell_len(cell)) for cell, width in zip(cells, widths, strict=False)]
        styles = ["bold"] * len(cells) if row is None else ["", "", "", _COLOURS.get(row.outcome, "dim"), "", "", ""]
        text = line(*zip((*padded, cells[-1]), styles, strict=True))
        text.rstrip()
        out.print(text)
    out.print()
    out.print(line(tally(rows)))
    out.print(line(f"Index: {page}"))


def _cells(row: Row) -> tuple[str, ...]:
    last = row.message
    if row.findings:
        first, more = row.findings[0], len(row.findings) - 1
        what = first.summary if row.verdict == "error" else first.title
        last = "  ".join(filter(None, (first.stage, what, first.place, f"(+{more})" * bool(more))))
    return row.model, row.target, row.precision, row.outcome, quality(row), compared(row), last


def _target_of(row: Row) -> str:
    return f"{row.target} {row.precision}"


def _rank(row: Row) -> str:
    """The numbers by which the page sorts a cell. Higher is worse."""
    if row.outcome not in _BEST_FIRST:
        return ""
    return f"{_BEST_FIRST.index(row.outcome)} {len(row.findings)} {-(row.sqnr_db or 0)}"


def page(rows: Sequence[Row]) -> bytes:
    from opdrift.render.html import document  # most commands never need Jinja

    # What goes wrong in one place on several targets is one entry.
    blamed: dict[tuple[str, str, str, str], list[tuple[Row, int, Blame]]] = defaultdict(list)
    for row in rows:
        for number, blame in enumerate(row.findings, 1):
            blamed[row.model, blame.stage, blame.title, blame.place].append((row, number, blame))
    offered = [row for row in rows if row.verdict != "unsupported"]
    order = [row.target for row in offered]
    targets = map(_target_of, sorted(offered, key=lambda row: order.index(row.target)))
    outcomes = {row.outcome for row in rows}
    text = document.fill(
        "sweep.html",
        ["results"],
        targets={target: target for target in targets},
        verdicts={outcome: name for outcome, name in _OUTCOMES.items() if outcome in outcomes},
        models=dict.fromkeys(row.model for row in rows),
        cells={(row.model, _target_of(row)): row for row in rows},
        blamed=blamed,
        unreported=[row for row in rows if row.message],
        tally=tally(rows),
        target_of=_target_of,
        rank=_rank,
        quality=quality,
        compared=compared,
        counted=words.counted,
        link=lambda row: quote(f"{row.bundle}/{html.FILE}", errors="surrogateescape"),
    )
    return text.encode(errors="backslashreplace")
