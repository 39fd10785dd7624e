"""A report on one screen: the verdict, what is wrong and where, what limits the verdict, and what to do next."""

import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.text import Text

from opdrift.core import words
from opdrift.core.job import PROGRAM, RECIPE, SNIPPET, Workspace
from opdrift.core.report import Finding, Report
from opdrift.render import fix_words, terminal
from opdrift.render.terminal import line

_COLUMNS, _ROWS, _ROWS_IF_CLEAN = 120, 25, 8
_MOST_DESCRIBED, _MOST_LISTED, _MOST_SOURCES = 3, 8, 3


@dataclass(frozen=True)
class _Extra:
    """Lines that are printed only if the screen has room. Those of the lowest rank get it first."""

    rank: int
    lines: Sequence[Text]


_Part = Text | _Extra


def show(out: Console, report: Report, bundle: str, named: bool = False) -> None:
    body = [*_findings(report, bundle), *_fix(report)]
    limits = [*map(line, words.coverage(report)), *terminal.notes(report)]
    parts = [terminal.verdict(report, named), *body, *([_gap()] if body else []), *limits, *_next(report, bundle)]
    _print(out, parts, _ROWS if body else _ROWS_IF_CLEAN)


def show_fix(out: Console, report: Report, bundle: str) -> None:
    """The outcome of a search alone, for a user who has read the findings."""
    ending = [_gap(), *terminal.notes(report), *_next(report, bundle)]
    _print(out, [terminal.fix_verdict(report), *list(_fix(report))[1:], *ending], _ROWS)


def _gap() -> _Extra:
    return _Extra(-1, [line()])


def _print(out: Console, parts: Sequence[_Part], rows: int) -> None:
    def height(lines: Sequence[Text]) -> int:
        return sum(max(math.ceil(text.cell_len / _COLUMNS), 1) for text in lines)

    room, shown = rows - height([part for part in parts if isinstance(part, Text)]), set[int]()
    for extra in sorted((part for part in parts if isinstance(part, _Extra)), key=lambda extra: extra.rank):
        # Stopping at the first that does not fit keeps a later sentence from standing without an earlier one.
        if (room := room - height(extra.lines)) < 0:
            break
        shown.add(id(extra))
    for part in parts:
        for text in [part] if isinstance(part, Text) else part.lines if id(part) in shown else ():
            out.print(text)


def _findings(report: Report, bundle: str) -> Iterator[_Part]:
    yield from [_gap()] if report.findings else ()
    for number, finding in enumerate(report.findings[:_MOST_LISTED], 1):
        title = f"{number}. {finding.stage}  {words.title(finding)}"
        if number > _MOST_DESCRIBED:
            yield line((title, "bold"), *(("  " + words.place(source), "cyan") for source in finding.source[:1]))
            continue
        yield line((title, "bold"))
        yield from map(terminal.source_line, finding.source[:_MOST_SOURCES])
        if more := len(finding.source[_MOST_SOURCES:]):
            yield line(f"   and {words.counted(more, 'more line')}")
        yield from _described(finding, bundle)
    if more := len(report.findings[_MOST_LISTED:]):
        yield line(f"`opdrift show` lists the other {more}.")


def _described(finding: Finding, bundle: str) -> Iterator[_Part]:
    stop = "" if finding.summary.endswith(".") else "."  # a vendor's message may end the summary
    yield line("   ", finding.summary, f"{stop} Cause: {finding.cause}." if finding.cause else "")
    # The evidence ends with how far the finding was confirmed, or with the backend's own doubts about it.
    needed = (*finding.evidence[-1:], *words.faulty_pass(finding))
    for rank, sentence in enumerate(words.explanation(finding)):
        text = line("   ", sentence.replace("The log is artifacts/", f"The log is {Path(bundle, 'artifacts')}/"))
        yield text if sentence in needed else _Extra(rank, [text])
    if finding.reproducer:
        script = Path(bundle, finding.reproducer)
        yield line("   Reproducer: ", (str(script), "cyan"), f". The bug report to send is {script.stem}.md beside it.")


def _fix(report: Report) -> Iterator[_Part]:
    if report.fix:
        yield _gap()
        yield from map(line, fix_words.outcome(report))
        yield from (_Extra(rank, [line(sentence)]) for rank, sentence in enumerate(fix_words.background(report), 2))


def _next(report: Report, bundle: str) -> Iterator[_Part]:
    fix = report.fix
    yield from _shipping(report, bundle)
    # No recipe changes the export, and none helps where opdrift itself failed.
    lowered = [each for each in report.findings if each.stage != "export" and each.cause != "internal"]
    if lowered and (PROGRAM in report.files or report.scripted):
        if fix is None:
            yield _command("Search for a fix:", "fix", bundle)
        elif fix.out_of_time and not fix.verified:
            yield _command("Search for longer:", "fix", bundle, "--budget", f"{4 * Workspace.budget:g}")
        if any(each.stage != "quantize" and not (each.reproducer or each.no_reproducer) for each in lowered):
            yield _command("Write a reproducer and a bug report:", "reduce", bundle)
    if report.verdict == "clean" and report.complete and fix is None:
        yield _Extra(0, [line(words.if_still_wrong(report))])
    has_page = Path(bundle, "report.html").is_file()
    yield _command("For details, open report.html in the bundle, or run:" if has_page else "Details:", "show", bundle)


def _shipping(report: Report, bundle: str) -> Iterator[_Part]:
    yield from map(line, fix_words.program(report, bundle))
    recipe = str(Path(bundle, RECIPE))
    if use := fix_words.use(report, recipe):
        yield line(use[0], " ", (use[1], "cyan"))
    if report.fix and SNIPPET in report.files:
        yield line("The lines for your own export script are in ", (str(Path(bundle, SNIPPET)), "cyan"))
        yield _Extra(1, [line("   ", (text, "cyan")) for text in fix_words.snippet(report.fix, recipe)])


def _command(purpose: str, *command: str) -> Text:
    return line(purpose, " ", (shlex.join(["opdrift", *command]), "cyan"))
