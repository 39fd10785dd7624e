"""The report as Markdown, for a pull request or a ticket."""

import re
from collections.abc import Iterable, Iterator

from opdrift.bundle.status import statuses
from opdrift.core import words
from opdrift.core.report import Finding, Report
from opdrift.render import fix_words

_MARKUP = re.compile(r"[\\`*_\[\]<>&|~#$]")
_LIST_MARK = re.compile(r"^(\d*)([-+]|(?<=\d)[.)](?= |$))")
# Forges turn these into mentions and links even when they are escaped, but never in code.
_AS_CODE = re.compile(r"(?<!`)`([^`]+)`(?!`)|(\S*(?:@\w|://|www\.|#\d)\S*)")


def encode(report: Report, operators: bool = False) -> str:
    return "\n\n".join(_blocks(report, operators)) + "\n"


def _blocks(report: Report, operators: bool) -> Iterator[str]:
    recipe = _text(f"{report.recipe.target}, {words.precision(report)}")
    yield f"## {words.outcome(report.verdict, report.complete).upper()}: {_code(report.model)} on {recipe}"
    headline = words.headline(report)
    yield _text(f"{headline[:1].upper()}{headline[1:]}.")
    for number, finding in enumerate(report.findings, 1):
        yield from _finding(number, finding)
    if report.fix:
        yield "### Fix"
        yield _list(fix_words.lines(report))
        if fix_words.simulated_any(report.fix):
            attempts = fix_words.attempt_rows(report.fix)
            yield _table(fix_words.ATTEMPT_HEADINGS, (tuple(map(_text, row)) for row in attempts))
            yield fix_words.ATTEMPTS_KEY
        if report.fix.snippet:
            yield _fenced(report.fix.snippet.splitlines())
    yield "### What was checked"
    if report.stages:
        rows = (
            (s.stage, words.decibels(s.sqnr_db), words.decibels(s.own_sqnr_db), words.STAGE_MEANINGS[s.stage])
            for s in report.stages
        )
        yield _table(("after stage", "SQNR against PyTorch", "against the stage before", "in this stage"), rows)
        yield _text(" ".join(f"{term}: {meaning}" for term, meaning in words.TERMS.items()))
    yield _list([*words.scope(report), *(f"Note: {note}" for note in report.notes)])
    if operators and (listed := statuses(report)):
        yield "### Operators"
        headings = ("id", "operator", "module", "line", "local", "allowed", "cumulative", "status")
        yield _table(
            headings,
            (
                (
                    *(_cell(name) for name in (row.id, row.op, row.module, words.place(row.source))),
                    *(words.error(row.local), words.tolerance(row.local), words.error(row.cumulative), status.label),
                )
                for status, row in ((status, status.operator) for status in listed)
            ),
        )
    if report.versions:
        yield _text(f"Versions: {', '.join(f'{name} {version}' for name, version in report.versions.items())}.")


def _finding(number: int, finding: Finding) -> Iterator[str]:
    yield f"### {number}. {finding.stage}: {_code(words.title(finding).replace('  ', ' '))}"
    if finding.source:
        yield _fenced(f"{source.text}  # {words.place(source)}".lstrip() for source in finding.source)
    yield _list(words.details(finding))


def _text(sentence: str) -> str:
    """Plain text, apart from `commands`."""
    parts = _AS_CODE.split(words.printable(sentence).strip())
    text = ""
    for number, part in enumerate(parts):
        piece = _code(part or "") if number % 3 else _MARKUP.sub(r"\\\g<0>", part)
        # Two fences that touched would be read as one.
        text += " " * (text.endswith("`") and piece.startswith("`")) + piece
    return _LIST_MARK.sub(r"\1\\\2", text)


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    fence, space = _fence(text, 1), " " * ("`" in text)
    return f"{fence}{space}{words.printable(text)}{space}{fence}" if text else ""


def _cell(text: str) -> str:
    return _code(text).replace("|", "\\|")


def _fenced(lines: Iterable[str]) -> str:
    code = "\n".join(map(words.printable, lines))
    return f"{_fence(code, 3)}python\n{code}\n{_fence(code, 3)}"


def _list(sentences: Iterable[str]) -> str:
    return "\n".join(f"- {_text(sentence)}" for sentence in sentences)


def _table(headings: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, ("---",) * len(headings), *rows))
