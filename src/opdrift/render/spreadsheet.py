"""The operators as CSV."""

import csv
import io
from collections.abc import Iterator

from opdrift.bundle.status import OperatorStatus, statuses
from opdrift.core import words
from opdrift.core.report import Deviation, Finding, Report, Source

Row = dict[str, str | float | None]

_COLUMNS = (
    *("method", "id", "op", "module", "file", "line", "source", "runs_on", "became", "cpu_reason", "status"),
    *("stage", "cause", "summary", "segment_size", "local_unit", "local_error", "tolerance", "local_sqnr_db"),
    *("cumulative_unit", "cumulative_error", "cumulative_sqnr_db"),
)
_FORMULA = ("=", "+", "-", "@")


def encode(report: Report) -> str:
    metrics = sorted({name for operator in report.operators for name in operator.metrics} - set(_COLUMNS))
    columns = (*_COLUMNS, *metrics)
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_inert, columns))
    writer.writerows([_inert(row.get(column)) for column in columns] for row in _rows(report))
    return text.getvalue()


def _rows(report: Report) -> Iterator[Row]:
    for position, status in enumerate(statuses(report)):
        runs_on = words.runs_on(status.operator) if position < len(report.operators) else ""
        finding = _finding(report.findings[status.findings[0] - 1]) if status.findings else {}
        yield {**_operator(status), "runs_on": runs_on, **finding}
    # Without these rows, a failed run's table would be as empty of findings as a clean one's.
    for number, unlocated in enumerate(report.findings, 1):
        if not unlocated.nodes:
            source = _source(unlocated.source[0] if unlocated.source else None)
            yield {"status": f"finding {number}", **source, **_finding(unlocated)}


def _operator(status: OperatorStatus) -> Row:
    operator = status.operator
    return {
        **operator.metrics,
        "method": operator.method,
        "id": operator.id,
        "op": operator.op,
        "module": operator.module,
        **_source(operator.source),
        "became": " ".join(operator.became),
        "cpu_reason": operator.cpu_reason,
        "status": status.label,
        "segment_size": operator.segment_size,
        "tolerance": operator.local.tolerance if operator.local else None,
        **_deviation("local", operator.local),
        **_deviation("cumulative", operator.cumulative),
    }


def _source(source: Source | None) -> Row:
    return {"file": source.file, "line": source.line, "source": source.text} if source else {}


def _finding(finding: Finding) -> Row:
    return {"stage": finding.stage, "cause": finding.cause, "summary": finding.summary}


def _deviation(kind: str, deviation: Deviation | None) -> Row:
    if deviation is None:
        return {}
    error = float("inf") if deviation.error is None else deviation.error
    return {f"{kind}_unit": deviation.unit, f"{kind}_error": error, f"{kind}_sqnr_db": deviation.sqnr_db}


def _inert(value: str | float | None) -> str | float | None:
    """An apostrophe keeps a spreadsheet from taking text for a formula."""
    if not isinstance(value, str):
        return value
    text = words.printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA) else text
