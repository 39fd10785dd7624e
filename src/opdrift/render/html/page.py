"""Fills the template, and embeds the styles, the scripts and BokehJS."""

import base64
import hashlib
import importlib.util
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import jinja2
import msgspec
from markupsafe import Markup, escape

from opdrift.bundle import Bundle
from opdrift.bundle.status import Level, statuses
from opdrift.core import words
from opdrift.core.errors import BadInput
from opdrift.core.report import STAGES, Report, Stage, StageQuality
from opdrift.render import overlay
from opdrift.render.html import data

_HERE = Path(__file__).parent
_SCRIPTS = ("model.js", "selection.js", "source.js", "table.js", "charts.js", "along.js", "tensors.js", "main.js")
_LOG = "artifacts/worker.log"
_LOG_LINES = 25
_MOST_SHOWN = 100
_FULL_BAR_DB = 80
_COMPARES: dict[Stage, str] = {
    "export": "the exported graph",
    "prepare": "the quantizer's rewrites",
    "quantize": "rounding to the scales",
    "backend": "the lowered graph",
    "runtime": "the .pte",
}


@dataclass(frozen=True)
class Rung:
    stage: Stage
    what: str
    quality: StageQuality | None
    state: str
    """The quality in words, or why there is none."""
    bar: float
    findings: list[int]


def render(report: Report, bundle: Bundle) -> str:
    rows = statuses(report)
    content = data.collect(report, rows, bundle)
    plotted = [number for number, finding in enumerate(content["findings"], 1) if finding["plots"]]
    measured = any(operator.local for operator in report.operators)
    library = _bokeh() if plotted or measured else ""
    own = "\n".join((_HERE / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    scripts = [*filter(None, [library]), f'"use strict";\n{own}']
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_printable
    )
    environment.filters["prose"] = _prose
    return environment.from_string((_HERE / "page.html").read_text(encoding="utf-8")).render(
        report=report,
        words=words,
        name=Path(report.model).name,
        findings=report.findings[:_MOST_SHOWN],
        link=lambda node: f"#op={quote(words.name(node), safe='')}",
        ladder=_ladder(report),
        full_bar=_FULL_BAR_DB,
        plotted=plotted,
        most_plotted=data.MOST_PLOTTED,
        measured=measured,
        has_operators=bool(rows),
        has_source=bool(content["lines"]),
        has_charts=bool(library),
        unseen=Counter(row.level for row in rows)[Level.UNSEEN],
        log=_log(bundle) if report.verdict == "error" else [],
        overlay=overlay.FILE,
        style=Markup((_HERE / "page.css").read_text(encoding="utf-8")),
        # With no "<" left, no name can end the element.
        content=Markup(msgspec.json.encode(content).decode().replace("<", "\\u003c")),
        scripts=[Markup(script) for script in scripts],
        hashes=Markup(" ".join(map(_hash, scripts))),
    )


def _printable(value: object) -> object:
    return words.printable(value) if type(value) is str else value


def _prose(sentence: str) -> Markup:
    """A sentence with its `commands` set as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(words.printable(sentence)))))


def _hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def _bokeh() -> str:
    """BokehJS, whose files begin with its licence. Importing the Python package would cost a second."""
    spec = importlib.util.find_spec("bokeh")
    if spec is None or spec.origin is None:
        return ""
    folder = Path(spec.origin).parent / "server/static/js"
    try:
        code = "\n".join((folder / name).read_text(encoding="utf-8") for name in ("bokeh.min.js", "bokeh-api.min.js"))
    except OSError:
        return ""
    return code.replace("</script", "<\\/script")


def _ladder(report: Report) -> list[Rung]:
    qualities = {quality.stage: quality for quality in report.stages}
    rungs = []
    for stage in STAGES:
        numbers = [number for number, finding in enumerate(report.findings, 1) if finding.stage == stage]
        if quality := qualities.get(stage):
            state = words.decibels(quality.sqnr_db)
        elif numbers:
            state = "stopped here" if not report.outputs else "not measured"
        else:
            state = "not checked" if stage in report.not_checked else "does not apply"
        bar = min(max(quality.sqnr_db / _FULL_BAR_DB, 0), 1) if quality else 0
        rungs.append(Rung(stage, _COMPARES[stage], quality, state, bar, numbers))
    return rungs


def _log(bundle: Bundle) -> list[str]:
    try:
        text = bundle.tail(_LOG, 8000).decode(errors="replace")
    except BadInput:
        return []
    return text.rstrip().splitlines()[-_LOG_LINES:]
