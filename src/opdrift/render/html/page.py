"""What the template of report.html is filled with, BokehJS included."""

import importlib.util
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import msgspec
from markupsafe import Markup

from opdrift.bundle import Bundle
from opdrift.bundle.status import Level, statuses
from opdrift.core import words
from opdrift.core.report import STAGES, Report, Stage, StageQuality
from opdrift.render import fix_words, harm, overlay
from opdrift.render.html import data, document, log, steps

_SCRIPTS = ("model", "selection", "source", "operators", "charts", "along", "tensors", "quantization", "fix", "main")
_MOST_SHOWN = 100
_FULL_BAR_DB = 80


@dataclass(frozen=True)
class Rung:
    stage: Stage
    what: str
    quality: StageQuality | None
    state: str
    """The quality in words, or why there is none."""
    findings: list[int]


def render(report: Report, bundle: Bundle) -> str:
    rows = statuses(report)
    content = data.collect(report, rows, bundle)
    plotted = [number for number, finding in enumerate(content["findings"], 1) if finding["plots"]]
    measured = any(operator.local for operator in report.operators)
    charted = bool(plotted or measured or content["scales"] or content["attempts"])
    library = _bokeh() if charted else ""
    return document.fill(
        "page.html",
        _SCRIPTS,
        library,
        report=report,
        words=words,
        fix_words=fix_words,
        harm=harm,
        name=Path(report.model).name,
        findings=report.findings[:_MOST_SHOWN],
        link=lambda node: f"#op={quote(words.name(node), safe='')}",
        ladder=_ladder(report),
        bar=lambda sqnr_db: round(100 * min(max(sqnr_db / _FULL_BAR_DB, 0), 1), 1),
        plotted=plotted,
        most_plotted=data.MOST_PLOTTED,
        measured=measured,
        has_operators=bool(rows),
        has_source=bool(content["lines"]),
        has_charts=bool(library),
        lacks_charts=charted and not library,
        has_attempts=bool(content["attempts"]),
        limit=content["limit"],
        steps=steps.grid(report.steps, content["limit"]) if report.steps else None,
        on_cpu=sum(operator.on_cpu for operator in report.operators),
        unseen=Counter(row.level for row in rows)[Level.UNSEEN],
        log=log.excerpt(report, bundle) if report.verdict == "error" else None,
        overlay=overlay.FILE,
        # With no "<" left, no name can end the element.
        content=Markup(msgspec.json.encode(content).decode().replace("<", "\\u003c")),
    )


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
        rungs.append(Rung(stage, words.STAGE_MEANINGS[stage], quality, state, numbers))
    return rungs
