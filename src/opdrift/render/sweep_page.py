"""A sweep's index.html: models against targets, with a link to each report. It has no script."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from opdrift.render import html, sweep_table, words
from opdrift.sweeping.table import Blame, Row

if TYPE_CHECKING:
    import jinja2

_HERE = Path(__file__).parent


def encode(rows: Sequence[Row]) -> bytes:
    columns: dict[str, dict[str, None]] = defaultdict(dict)
    # What goes wrong in one place on several targets is one entry.
    blamed: dict[tuple[str, str, str, str], list[tuple[Row, int, Blame]]] = defaultdict(list)
    for row in rows:
        if row.verdict != "unsupported":
            columns[row.target][row.precision] = None
        for number, blame in enumerate(row.findings, 1):
            blamed[row.model, blame.stage, blame.title, blame.place].append((row, number, blame))
    page = _template().render(
        columns=columns,
        models=dict.fromkeys(row.model for row in rows),
        cells={(row.model, row.target, row.precision): row for row in rows},
        blamed=blamed,
        unreported=[row for row in rows if row.message],
        tally=sweep_table.tally(rows),
        quality=sweep_table.quality,
        compared=sweep_table.compared,
        counted=words.counted,
        link=lambda row: quote(f"{row.bundle}/{html.FILE}", errors="surrogateescape"),
    )
    return page.encode(errors="backslashreplace")


@functools.cache
def _template() -> "jinja2.Template":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: words.printable(value) if type(value) is str else value,
    )
    return environment.get_template("sweep_page.html")
