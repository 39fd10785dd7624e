"""What the page's scripts are given. They word nothing that other reports word too."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from opdrift.bundle import Bundle
from opdrift.bundle.status import OperatorStatus
from opdrift.core import words
from opdrift.core.errors import BadInput
from opdrift.core.job import Settings
from opdrift.core.report import Cost, Deviation, Finding, Fix, NodeId, Price, Report, ScaleCost, Source
from opdrift.render import fix_words

MOST_PLOTTED = 12
_LONGEST_LINE = 300
_BITS = {"8-bit": 8, "16-bit": 16, "float": 32}


@dataclass
class Lines:
    """Each source line once, numbered in the order of first use."""

    numbers: dict[tuple[str, int], int] = field(default_factory=dict)
    sources: list[Source] = field(default_factory=list)

    def number(self, source: Source) -> int:
        if (key := (source.file, source.line)) not in self.numbers:
            self.numbers[key] = len(self.sources)
            self.sources.append(source)
        return self.numbers[key]


def collect(report: Report, statuses: list[OperatorStatus], bundle: Bundle) -> dict[str, Any]:
    lines = Lines()
    index = {status.node: number for number, status in enumerate(statuses)}
    findings = [
        {
            "stage": finding.stage,
            "operators": [index[node] for node in finding.all_nodes],
            "own": len(finding.nodes),
            "lines": [lines.number(source) for source in finding.source],
            "plots": _plots(finding, report, bundle) if number < MOST_PLOTTED else None,
        }
        for number, finding in enumerate(report.findings)
    ]
    metrics = sorted({name for operator in report.operators for name in operator.metrics})
    rows = [_row(status, number < len(report.operators), lines, metrics) for number, status in enumerate(statuses)]
    found = report.sensitivity
    scales = [_scale(s, index.get(NodeId(found.method, s.id)), lines) for s in found.scales] if found else []
    for source in report.listing:
        lines.sources[lines.number(source)] = source
    files = {file: number for number, file in enumerate(dict.fromkeys(source.file for source in lines.sources))}
    return {
        "findings": findings,
        "metrics": metrics,
        "operators": rows,
        "scales": scales,
        "modules": [(words.printable(m.module), words.decibels(m.sqnr_db), m.share) for m in found.modules]
        if found
        else [],
        "attempts": _attempts(report.fix) if report.fix and report.fix.tried else [],
        "limit": limit(report),
        "files": [words.printable(file) for file in files],
        "lines": [(files[s.file], s.line, words.printable(_cut(s.text))) for s in lines.sources],
    }


def limit(report: Report) -> float | None:
    """The least SQNR allowed; None where a goal takes its place."""
    goal = Settings.of(report).goal
    return None if goal and not goal.with_sqnr else report.tolerances.min_sqnr


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_LINE else f"{text[:_LONGEST_LINE]}…"


def _row(status: OperatorStatus, listed: bool, lines: Lines, metrics: list[str]) -> tuple[Any, ...]:
    """In the order that model.js unpacks. Keys would double the size of a large model's page."""
    operator = status.operator
    stack = [frame for frame in operator.stack if frame != operator.source]
    return (
        *map(words.printable, (words.name(status.node), operator.op, operator.module)),
        lines.number(operator.source) if operator.source else None,
        [lines.number(frame) for frame in stack],
        words.runs_on(operator) if listed else "",
        operator.on_cpu,
        words.printable(_cut(operator.cpu_reason or "")),
        words.printable(", ".join(_runs(operator.became))),
        status.level,
        status.label,
        status.findings,
        operator.segment_size,
        _deviation(operator.local),
        _deviation(operator.cumulative),
        [operator.metrics.get(name) for name in metrics],
    )


def _runs(names: tuple[str, ...]) -> Iterator[str]:
    """A decomposition can have hundreds of pieces; there, their order is given up for a count of each."""
    runs = [(name, len(list(same))) for name, same in groupby(names)]
    for name, count in runs if len(runs) <= 8 else Counter(names).items():
        yield f"{count} {name}" if count > 1 else name


def _deviation(deviation: Deviation | None) -> tuple[Any, ...] | None:
    if deviation is None:
        return None
    return deviation.unit, deviation.error, deviation.tolerance, words.error(deviation), words.tolerance(deviation)


def _scale(scale: ScaleCost, operator: int | None, lines: Lines) -> tuple[Any, ...]:
    """In the order that model.js unpacks. An operator of the table is given by its number."""
    place = (words.printable(scale.id), words.printable(scale.module), scale.source and lines.number(scale.source))
    kind = words.printable(words.scale_kind(scale))
    figures = (kind, scale.bits, scale.sqnr_db, words.scale_cost(scale), scale.range, scale.clipped)
    return (place if operator is None else operator), *figures, scale.histogram


def _attempts(fix: Fix) -> list[dict[str, Any]]:
    """In the order of the table of attempts."""
    prices = [fix.before, *(attempt.price for attempt in fix.tried)]
    return [
        {"kind": row[0], "sqnr": price.sqnr_db, "costs": _costs(price, fix.before)}
        for row, price in zip(fix_words.attempt_rows(fix), prices, strict=True)
    ]


def _costs(price: Price, first: Price) -> dict[str, float]:
    """By the label of the axis that shows each."""

    def arithmetic(cost: Cost | None) -> int:
        return sum(count * _BITS[width] for width, count in cost.macs.items()) if cost else 0

    own, default = arithmetic(price.cost), arithmetic(first.cost)
    unit, size = ("MB", 1e6) if (first.size_bytes or 0) >= 1e6 else ("KB", 1e3)
    costs = {
        "multiply-accumulates times their bits, in % of the check's": 100 * own / default if own and default else None,
        "operators on the CPU": price.cpu_operators,
        f"weights in {unit}": price.cost.weight_bytes / size if price.cost else None,
        f".pte in {unit}": price.size_bytes and price.size_bytes / size,
        "estimated NPU cycles, without the CPU's work": price.cycles,
        "work on the CPU": price.cpu_work,
    }
    return {name: cost for name, cost in costs.items() if cost is not None}


def _plots(finding: Finding, report: Report, bundle: Bundle) -> object:
    if finding.tensors is None:
        return None
    import safetensors.numpy

    from opdrift.render.html import tensors

    try:
        group = safetensors.numpy.load(bundle.read(f"tensors/{finding.tensors}.safetensors"))
        expected, actual = group["expected"], group["actual"]
    except (BadInput, safetensors.SafetensorError, KeyError):
        return None
    # The reference is computed in a wider dtype. A bundle also widens those that NumPy lacks.
    dtype = "" if report.dtype == "bfloat16" and actual.dtype.kind == "f" else str(actual.dtype)
    return tensors.plots(expected, actual, dtype, finding.quantization_range)
