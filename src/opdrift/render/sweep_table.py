"""A sweep's results: in a terminal, and as index.html, which links to each report and has no script."""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from rich.cells import cell_len
from rich.console import Console

from opdrift.bundle.sweep_folder import Blame, Row
from opdrift.core import words
from opdrift.render import html
from opdrift.render.terminal import line

_COLOURS = {"clean": "green", "diverged": "red", "error": "yellow", "refused": "yellow", "incomplete": "yellow"}

if TYPE_CHECKING:
    import jinja2

_HERE = Path(__file__).parent
_HEADINGS = ("model", "target", "precision", "verdict", "SQNR", "compared", "first finding")


def tally(rows: Sequence[Row]) -> str:
    counts: Counter[str] = Counter(row.outcome for row in rows)
    names = {
        "clean": "clean",
        "incomplete": "incomplete",
        "diverged": "diverged",
        "error": "failed",
        "refused": "refused",
        "pending": "not yet run",
    }
    text = ", ".join(f"{counts[verdict]} {name}" for verdict, name in names.items() if counts[verdict]) + "."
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


def page(rows: Sequence[Row]) -> bytes:
    columns: dict[str, dict[str, None]] = defaultdict(dict)
    # What goes wrong in one place on several targets is one entry.
    blamed: dict[tuple[str, str, str, str], list[tuple[Row, int, Blame]]] = defaultdict(list)
    for row in rows:
        if row.verdict != "unsupported":
            columns[row.target][row.precision] = None
        for number, blame in enumerate(row.findings, 1):
            blamed[row.model, blame.stage, blame.title, blame.place].append((row, number, blame))
    page = template("sweep_page.html").render(
        columns=columns,
        models=dict.fromkeys(row.model for row in rows),
        cells={(row.model, row.target, row.precision): row for row in rows},
        blamed=blamed,
        unreported=[row for row in rows if row.message],
        tally=tally(rows),
        quality=quality,
        compared=compared,
        counted=words.counted,
        link=lambda row: quote(f"{row.bundle}/{html.FILE}", errors="surrogateescape"),
    )
    return page.encode(errors="backslashreplace")


@functools.cache
def template(name: str) -> "jinja2.Template":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: words.printable(value) if type(value) is str else value,
    )
    return environment.get_template(name)
