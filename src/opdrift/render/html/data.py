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
from opdrift.core.report import Deviation, Finding, Report, Source

MOST_PLOTTED = 12
_LONGEST_LINE = 300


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
            "lines": [lines.number(source) for source in finding.source],
            "plots": _plots(finding, bundle) if number < MOST_PLOTTED else None,
        }
        for number, finding in enumerate(report.findings)
    ]
    metrics = sorted({name for operator in report.operators for name in operator.metrics})
    rows = [_row(status, number < len(report.operators), lines, metrics) for number, status in enumerate(statuses)]
    for source in report.listing:
        lines.sources[lines.number(source)] = source
    files = {file: number for number, file in enumerate(dict.fromkeys(source.file for source in lines.sources))}
    return {
        "findings": findings,
        "metrics": metrics,
        "operators": rows,
        "files": [words.printable(file) for file in files],
        "lines": [(files[s.file], s.line, words.printable(_cut(s.text))) for s in lines.sources],
    }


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
        listed and (operator.on_cpu or not operator.partitions),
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
    figures = (deviation.unit, deviation.error, deviation.tolerance, deviation.sqnr_db)
    return (*figures, words.error(deviation), words.tolerance(deviation))


def _plots(finding: Finding, bundle: Bundle) -> object:
    if finding.tensors is None:
        return None
    import safetensors.numpy

    from opdrift.render.html import tensors

    try:
        group = safetensors.numpy.load(bundle.read(f"tensors/{finding.tensors}.safetensors"))
        expected, actual = group["expected"], group["actual"]
    except (BadInput, safetensors.SafetensorError, KeyError):
        return None
    return tensors.plots(expected, actual, finding.quantization_range)
