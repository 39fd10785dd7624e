"""The whole report in a terminal, and the parts that its summary shares."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from opdrift.core import words
from opdrift.core.job import RECIPE
from opdrift.core.report import NOISIEST_LISTED, NodeId, Operator, Report, Source
from opdrift.render import fix_words, harm

_COLOURS = {"clean": "green", "diverged": "red", "error": "yellow", "incomplete": "yellow"}

_HEADINGS = {"cycles": "cycles", "peak_sram_bytes": "peak SRAM", "weight_bytes": "weights"}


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


def verdict(report: Report, named: bool) -> Text:
    word = words.outcome(report.verdict, report.complete)
    too_large = report.verdict == "clean" and report.fix is not None and not report.fix.fits
    opening = ("TOO LARGE", "bold red") if too_large else (word.upper(), f"bold {_COLOURS[word]}")
    return line(opening, "  ", f"{report.model}: " if named else "", words.headline(report))


def fix_verdict(report: Report) -> Text:
    fix, word, colour = report.fix, "NOT FIXED", "red"
    if fix and fix.doubt and fix.recipe:
        word, colour = "NOT VERIFIED", "yellow"
    elif fix and fix.missing and fix_words.has_file_to_ship(report):
        word, colour = "INCOMPLETE", "yellow"
    elif fix and fix.meets_limits and not fix.verified:
        word, colour = "GOAL MET", "yellow"
    elif fix and fix_words.has_file_to_ship(report):
        word, colour = "FIXED" if fix.after else "FITS", "green"
    recipe = (fix and fix.recipe) or report.recipe
    return line((word, f"bold {colour}"), f"  {report.model} for {recipe.target}, {recipe.precision}")


def source_line(source: Source) -> Text:
    return line("   ", (words.place(source), "cyan"), "   ", source.text)


def notes(report: Report) -> list[Text]:
    return [line(("Note: ", "yellow"), note) for note in report.notes]


def show(out: Console, report: Report, bundle: str, named: bool = False) -> None:
    out.print(verdict(report, named))
    for number, finding in enumerate(report.findings, 1):
        out.print()
        out.print(line((f"{number}. {finding.stage}  {words.title(finding)}", "bold")))
        for text in (*map(source_line, finding.source), *(line("   ", each) for each in words.details(finding))):
            out.print(text)
    if report.fix:
        out.print()
        _fix(out, report, bundle)
    elif not (report.settings.get("sensitivity") or report.harm):
        _noisiest(out, report)
    for sentence in (*map(words.step, report.steps), *placement(report.operators), ""):
        out.print(line(sentence))
    page = "  (open report.html)" if Path(bundle, "report.html").is_file() else ""
    for text in (*notes(report), *map(line, words.scope(report)), line(f"Bundle: {bundle}{page}")):
        out.print(text)


def _noisiest(out: Console, report: Report) -> None:
    if report.sensitivity:
        heading = "The tensors that cost the output most, by its SQNR with nothing else quantized:"
        scales = sorted(report.sensitivity.scales, key=lambda scale: scale.sqnr_db)[:NOISIEST_LISTED]
        rows = [(words.scale_cost(s), f"{s.op}, its {words.scale_kind(s)}", s.module, s.source) for s in scales]
    else:
        heading = "Noisiest tensors, each by its own SQNR (--sensitivity measures what they cost the output):"
        rows = [(words.decibels(t.sqnr_db), t.op, t.module, t.source) for t in report.noisiest]
    if rows:
        out.print()
        out.print(line(heading))
    for figure, op, module, source in rows:
        out.print(line(f"   {figure:>9}  {'  '.join(filter(None, (op, module, words.place(source))))}"))


def _fix(out: Console, report: Report, bundle: str) -> None:
    assert report.fix is not None
    for sentence in fix_words.lines(report):
        out.print(line(sentence))
    if fix_words.simulated_any(report.fix):
        rows = fix_words.attempt_rows(report.fix)
        _table(out, fix_words.ATTEMPT_HEADINGS, rows, {"SQNR", "weights", "on CPU", ".pte"})
        out.print(line(fix_words.ATTEMPTS_KEY), end="\n\n")
    zipped = Path(bundle).is_file()
    if use := fix_words.use(report, RECIPE if zipped else str(Path(bundle, RECIPE))):
        out.print(line(f"Take {RECIPE} out of the zip. " if zipped else "", use[0], " ", (use[1], "cyan")))
    if report.fix.snippet:
        out.print(line(f"{'Or put' if use else 'Put'} these lines into your export script:"))
    path = RECIPE if zipped else str(Path(bundle, RECIPE))
    for text in fix_words.snippet(report.fix, path):
        out.print(line("   ", (text, "cyan")))


def show_sensitivity(out: Console, report: Report, most: int | None) -> None:
    out.print()
    if report.harm:
        out.print(line(harm.key(report.harm)))
        layers = harm.rows([part for part in report.harm.parts if part.module])
        for own in (harm.rows(words.by_kind(report.harm.parts)), layers[:most]):
            _table(out, harm.HEADINGS, own, harm.HEADINGS[:1])
        return
    if (found := report.sensitivity) is None:
        out.print(
            line("There is no sensitivity analysis. `opdrift check --sensitivity` makes one of a quantized model.")
        )
        return
    out.print(line((words.weights_and_activations(found), "bold")))
    out.print(line("Below, each SQNR is that of the output, with nothing else quantized. A ~ marks an estimate."))
    scales = sorted(found.scales, key=lambda scale: scale.sqnr_db)
    rows: list[tuple[str, ...]] = [
        (
            words.scale_cost(scale),
            words.scale_kind(scale),
            str(scale.bits),
            words.scale_range(scale),
            f"{scale.clipped:.2%}",
            *(scale.id, scale.module, words.place(scale.source)),
        )
        for scale in scales[:most]
    ]
    _table(out, ("SQNR", "tensor", "bits", "range", "clipped", "id", "module", "line"), rows, {"SQNR", "clipped"})
    for text in _rest(len(scales), most):
        out.print(line(text, "; `opdrift show --sensitivity` lists all"))
    modules = sorted(found.modules, key=lambda each: each.sqnr_db)
    rows = [
        (words.decibels(each.sqnr_db), f"{each.share:.1%}", each.module or "(the whole model)")
        for each in modules[:most]
    ]
    _table(out, ("SQNR", "share of the noise", "module, with its submodules"), rows, {"SQNR", "share of the noise"})
    _table(
        out,
        ("SQNR", f"remedy, on the worst of {words.counted(found.forecast_samples, 'sample')}"),
        [(words.decibels(f.sqnr_db), f.remedy) for f in found.forecasts],
        {"SQNR"},
    )


def _table(out: Console, headings: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[str]) -> None:
    """Columns that no row fills are left out."""
    filled = [number for number in range(len(headings)) if any(row[number] for row in rows)]
    table = Table(box=None, pad_edge=False, header_style="bold")
    for number in filled:
        table.add_column(headings[number], no_wrap=True, justify="right" if headings[number] in right else "left")
    for row in rows:
        table.add_row(*(line(row[number]) for number in filled))
    if rows:
        _uncut(out, table)


def _uncut(out: Console, table: Table) -> None:
    out.print()
    # Cutting cells to the terminal's width would hide the very names that are looked for.
    width = out.measure(table, options=out.options.update_width(10_000)).maximum
    wide = Console(width=width, file=out.file)
    with wide.capture() as text:
        wide.print(table)
    out.file.write("".join(f"{row.rstrip()}\n" for row in text.get().splitlines()))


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
    _uncut(out, table)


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
        yield (
            f"{sums['cycles'] / total:8.1%}" + "".join(f"{words.estimate(m, sums[m]):>14}" for m in shown) + f"  {name}"
        )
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
