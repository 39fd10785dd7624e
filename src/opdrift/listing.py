"""The code around a report's source lines. It is read once, at the check: a bundle's readers open no other file."""

import ast
import linecache
import warnings
from collections import defaultdict
from collections.abc import Iterator

from opdrift.report import Report, Source

_LONGEST_FUNCTION = 60
_MARGIN = 3


def around(report: Report) -> tuple[Source, ...]:
    """The functions that hold the report's lines, with their indentation."""
    named: dict[str, set[Source]] = defaultdict(set)
    for operator in report.operators:
        for frame in operator.stack:
            named[frame.file].add(frame)
    for finding in report.findings:
        for frame in finding.source:
            named[frame.file].add(frame)
    return tuple(line for file, frames in named.items() for line in _listed(file, frames))


def _listed(file: str, frames: set[Source]) -> Iterator[Source]:
    linecache.checkcache(file)
    lines = linecache.getlines(file)
    # A .pt2 may name a file that has changed since, or another machine's.
    if not all(0 < f.line <= len(lines) and f.text and lines[f.line - 1].strip() == f.text for f in frames):
        return
    functions = _functions("".join(lines))
    wanted: set[int] = set()
    for frame in frames:
        near = range(frame.line - _MARGIN, frame.line + _MARGIN + 1)
        function = min((span for span in functions if frame.line in span), key=len, default=range(0))
        if len(function) > _LONGEST_FUNCTION:
            wanted.update(number for number in near if number in function)
        else:
            wanted.update(function)
        wanted.add(frame.line)
    yield from (Source(file, number, text=lines[number - 1].rstrip()) for number in sorted(wanted))


def _functions(code: str) -> list[range]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(code)
    except (SyntaxError, ValueError, RecursionError):
        return []
    found, pending = [], list(tree.body)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef):
            found.append(range(node.lineno, (node.end_lineno or node.lineno) + 1))
        pending += (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.stmt))
    return found
