"""The one way to finish a bundle: its listing, measures, summary, page and report."""

import ast
import linecache
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

import yaml

from opdrift import bundle
from opdrift.bundle import recipes, staging
from opdrift.bundle.measures import Measures
from opdrift.core.backports import no_warnings
from opdrift.core.errors import BadInput
from opdrift.core.job import weights_file
from opdrift.core.report import Report, Source
from opdrift.render import html

SUMMARY = "summary.yaml"
_MAX_SUMMARY_BYTES = 1 << 20
_LONGEST_FUNCTION = 60
_MARGIN = 3


def summary_of(source: bundle.Bundle) -> dict[str, object]:
    """The plain values in a bundle's summary. Sealing a gathered bundle again keeps them."""
    try:
        text = source.tail(SUMMARY, _MAX_SUMMARY_BYTES + 1)
        found = yaml.safe_load(text) if len(text) <= _MAX_SUMMARY_BYTES else None
    except (BadInput, yaml.YAMLError, ValueError, RecursionError):
        found = None
    pairs = found.items() if isinstance(found, dict) else ()
    return {str(key): value for key, value in pairs if isinstance(value, str | int | None)}


def finish(
    folder: Path, report: Report, measures: Measures | None = None, more: Mapping[str, object] | None = None
) -> Report:
    """Write the report into a staged folder, with the list of all that the folder holds. `more` is for the summary."""
    report = _with_weights(folder, report)
    report = bundle.within_limits(folder, measures.measured(report, folder) if measures else report)
    summary = {
        **(summary_of(bundle.Bundle(folder)) if more is None else more),
        "model": report.model,
        "target": report.recipe.target,
        "precision": report.recipe.precision,
        "verdict": report.verdict,
        "findings": [finding.summary for finding in report.findings],
        "date_time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "versions": report.versions,
    }
    (folder / SUMMARY).write_text(yaml.safe_dump(summary, sort_keys=False, allow_unicode=True), encoding="utf-8")
    html.write(folder, replace(report, files=tuple(sorted(staging.files(folder)))))
    report = replace(report, files=tuple(sorted(staging.files(folder) | {bundle.REPORT})))
    (folder / bundle.REPORT).write_bytes(bundle.encode(report))
    return report


def _with_weights(folder: Path, report: Report) -> Report:
    """The folder keeps those that the report's recipes name, and not those of other attempts."""
    own, fix = recipes.kept(report.recipe, folder), report.fix
    fix = replace(fix, recipe=recipes.kept(fix.recipe, folder)) if fix and fix.recipe else fix
    for file in folder.glob(weights_file("*")):
        if file.name not in (own.weights, fix and fix.recipe and fix.recipe.weights):
            file.unlink()
    return replace(report, recipe=own, fix=fix)


def listing(report: Report) -> tuple[Source, ...]:
    """The functions that hold the report's lines. They are read at the check: a bundle's readers open no other file."""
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
        with no_warnings():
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
