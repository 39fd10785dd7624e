"""The report in a terminal."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from opdrift.core import words
from opdrift.core.report import NodeId, Operator, Report

_COLOURS = {"clean": "green", "diverged": "red", "error": "yellow", "incomplete": "yellow"}
_MOST_SHOWN = 10
_MOST_PLACED = 5

_HEADINGS = {"cycles": "cycles", "peak_sram_bytes": "peak SRAM, B", "weight_bytes": "weights, B"}


def console(stderr: bool = False) -> Console:
    """A console that prints text as it is, and leaves wrapping to the terminal."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def line(*parts: str | tuple[str, str]) -> Text:
    """Text of parts, each plain or with a style."""
    styled = [(part, "") if isinstance(part, str) else part for part in parts]
    return Text.assemble(*((words.printable(text), style) for text, style in styled))


def say(*parts: str | tuple[str, str], stderr: bool = False) -> None:
    """Print a line of parts, each plain or with a style such as "bold". Control characters are escaped."""
    console(stderr).print(line(*parts))


def show(out: Console, report: Report, bundle: str, named: bool = False, whole: bool = False) -> None:
    name = f"{report.model}: " if named else ""
    outcome = words.outcome(report.verdict, report.complete)
    out.print(line((outcome.upper(), f"bold {_COLOURS[outcome]}"), "  ", name, words.headline(report)))
    findings = report.findings if whole else report.findings[:_MOST_SHOWN]
    for number, finding in enumerate(findings, 1):
        out.print()
        out.print(line((f"{number}. {finding.stage}  {words.title(finding)}", "bold")))
        for source in finding.source:
            out.print(line("   ", (words.place(source), "cyan"), "   ", source.text))
        for sentence in words.details(finding):
            out.print(line("   ", sentence))
    if len(findings) < len(report.findings):
        out.print(line(f"`opdrift show` lists the other {len(report.findings) - len(findings)}."))
    if report.fix:
        out.print()
        for sentence in words.fix_lines(report):
            out.print(line(sentence))
        recipe = "and the zip's recipe.json" if Path(bundle).is_file() else f"{bundle}/recipe.json"
        if report.fix.recipe and "recipe.json" in report.files and not report.scripted:
            out.print(
                line(f"Use it with --recipe {recipe}" + (", or in your export script:" if report.fix.snippet else "."))
            )
        elif report.fix.snippet:
            out.print(line("Put these lines into your export script:"))
        for code in report.fix.snippet.splitlines():
            out.print(line("   ", (code, "cyan")))
    elif report.noisiest:
        out.print()
        out.print(line("Noisiest tensors, each quantized alone:"))
        for tensor in report.noisiest:
            where = "  ".join(filter(None, (tensor.op, tensor.module, words.place(tensor.source))))
            out.print(line(f"   {words.decibels(tensor.sqnr_db):>9}  {where}"))
    for step in report.steps if whole else ():
        out.print(line(words.step(step)))
    for text in placement(report.operators, None if whole else _MOST_PLACED):
        out.print(line(text))
    out.print()
    for note in report.notes:
        out.print(line(("Note: ", "yellow"), note))
    for sentence in (
        *words.scope(report),
        f"Bundle: {bundle}" + ("  (open report.html)" if "report.html" in report.files else ""),
    ):
        out.print(line(sentence))


def show_operators(out: Console, report: Report) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in ("id", "operator", "module", "line", "runs on", "local", "allowed", "cumulative", ""):
        table.add_column(
            heading, no_wrap=True, justify="right" if heading in ("local", "allowed", "cumulative") else "left"
        )
    blamed = {node: n for n, finding in reversed(list(enumerate(report.findings, 1))) for node in finding.all_nodes}
    for row in report.operators:
        remark = "" if row.compared else f"only in a segment of {row.segment_size}" if row.local else "not compared"
        node = NodeId(row.method, row.id)
        cells = (
            words.name(node),
            row.op,
            row.module,
            words.place(row.source),
            words.runs_on(row),
            words.error(row.local),
        )
        cells += (words.tolerance(row.local), words.error(row.cumulative))  # type: ignore[assignment]
        last = f"finding {blamed[node]}" if node in blamed else remark
        table.add_row(*map(line, (*cells, last)), style="red" if node in blamed else None)
    out.print()
    # Cutting cells to the terminal's width would hide the very names that are looked for.
    width = out.measure(table, options=out.options.update_width(10_000)).maximum
    Console(width=width, file=out.file).print(table)


def placement(operators: Sequence[Operator], most: int | None = None) -> Iterator[str]:
    """Paragraphs of plain text, each after an empty line. A list stops after `most` rows."""
    if any("cycles" in operator.metrics for operator in operators):
        yield from _estimates(operators, "line", _source_line, most)
        yield from _estimates(operators, "module", lambda operator: operator.module or "(the model itself)", most)
    yield from _on_cpu(operators, most)


def _source_line(operator: Operator) -> str:
    return f"{words.place(operator.source)}  {operator.source.text}" if operator.source else "(no line)"


def _estimates(
    operators: Sequence[Operator], unit: str, key: Callable[[Operator], str], most: int | None
) -> Iterator[str]:
    groups: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for operator in operators:
        for metric, value in operator.metrics.items():
            sums = groups[key(operator)]
            sums[metric] = max(sums[metric], value) if metric.startswith("peak_") else sums[metric] + value
    shown = [metric for metric in _HEADINGS if any(metric in sums for sums in groups.values())]
    total = sum(sums["cycles"] for sums in groups.values())
    ranked = sorted((item for item in groups.items() if item[1]["cycles"]), key=lambda item: -item[1]["cycles"])
    yield ""
    yield f"The compiler's estimates by {unit}, of {total:,.0f} cycles:"
    yield "   share" + "".join(f"{_HEADINGS[metric]:>14}" for metric in shown) + f"  {unit}"
    for name, sums in ranked[:most]:
        yield f"{sums['cycles'] / total:8.1%}" + "".join(f"{sums[metric]:14,.0f}" for metric in shown) + f"  {name}"
    yield from _rest(len(ranked), most)


def _on_cpu(operators: Sequence[Operator], most: int | None) -> Iterator[str]:
    stayed = [operator for operator in operators if operator.on_cpu]
    if not stayed:
        return
    yield ""
    yield f"On the CPU, {len(stayed)} of {words.counted(len(operators), 'operator')}:"
    for operator in stayed[:most]:
        module = operator.module and f"in {operator.module}"
        parts = (operator.op, module, words.place(operator.source), "(in part)" if operator.partitions else "")
        yield "   " + "  ".join(filter(None, parts))
        if operator.cpu_reason:
            yield f"      {operator.cpu_reason}"
    yield from _rest(len(stayed), most)


def _rest(count: int, most: int | None) -> Iterator[str]:
    if most is not None and count > most:
        yield f"   and {count - most} more"
