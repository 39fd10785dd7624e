"""The part of a failed check's log that says why it failed."""

import re
from dataclasses import dataclass

from opdrift.bundle import Bundle
from opdrift.core.errors import BadInput
from opdrift.core.job import LOG
from opdrift.core.report import Report

_MOST_BYTES = 1 << 20
_BEFORE, _AFTER, _LONGEST_LINE = 20, 80, 1000
_EXCEPTION = re.compile(r"[\w.]*\b([A-Z]\w*): (\S.*)")
_BEGINNING = re.compile(r"Traceback \(most recent call last\)|Fatal Python error")
# A native library logs the cause, and Python then raises an exception that says only which call failed.
_NATIVE = re.compile(r"\[ERROR\]|^[EF] |\berror:|\.(cpp|h):\d+\] .*(fail|missing|not found|cannot|invalid)", re.I)
_HARMLESS = re.compile(r"cpuinfo")


@dataclass(frozen=True)
class Excerpt:
    lines: list[str]
    telling: int
    """The index of the line to read first."""


def excerpt(report: Report, bundle: Bundle) -> Excerpt | None:
    try:
        lines = bundle.tail(LOG, _MOST_BYTES).decode(errors="replace").rstrip().splitlines()
    except BadInput:
        return None
    if not lines:
        return None
    telling = _telling(lines, " ".join(finding.summary for finding in report.findings))
    first = max(0, telling - _BEFORE)
    return Excerpt([line[:_LONGEST_LINE] for line in lines[first : telling + _AFTER]], telling - first)


def _telling(lines: list[str], summaries: str) -> int:
    """Of the failure that a finding quotes. The experiments that looked for its operator come after it."""

    def quoted(number: int) -> bool:
        # A message can begin on the line after its exception's name.
        below = number > 0 and lines[number - 1].rstrip().endswith(":")
        found = _EXCEPTION.match(f"{lines[number - 1].rstrip()} {lines[number].strip()}") if below else None
        found = found or _EXCEPTION.match(lines[number])
        return bool(found and f"{found[1]}: {found[2].strip()[:100]}" in summaries)

    ends = (number for number, line in enumerate(lines) if quoted(number) or line.startswith("Fatal Python"))
    end = next(ends, len(lines) - 1)
    start = next((number for number in range(end, -1, -1) if _BEGINNING.match(lines[number])), end)
    before = range(max(0, start - _BEFORE), start)
    return next((n for n in before if _NATIVE.search(lines[n]) and not _HARMLESS.search(lines[n])), end)
