"""Fills in the fields that the first release did not write. It gave some only as sentences, which stay as they were."""

import re
from dataclasses import replace

from opdrift.core.job import Settings
from opdrift.core.report import Report, without_idle_stages

_NO_REPRODUCER = re.compile(r"No reproducer for finding (\d{1,6}): (.*)\.", re.DOTALL)
# The number of runs was not kept. With one, any change would seem to cure a result that varies.
_RUNS_IF_IT_VARIED = 5


def migrated(report: Report) -> Report:
    if report.settings:
        return report
    reasons = {int(found[1]): found[2] for found in map(_NO_REPRODUCER.fullmatch, report.notes) if found}
    findings = tuple(
        replace(
            finding,
            pinned=finding.summary.startswith("Its annotation fixes the range"),
            prediction=next((sentence for sentence in finding.evidence if sentence.startswith("Computed ")), None),
            no_reproducer=reasons.get(number),
        )
        for number, finding in enumerate(report.findings, 1)
    )
    varied = any(finding.cause == "nondeterministic" for finding in findings)
    settings = Settings(report.recipe, repeat=_RUNS_IF_IT_VARIED if varied else 1, sequence=bool(report.steps))
    no_pte = any(note.startswith("No .pte could be written") for note in report.notes)
    coverage = report.coverage
    if any(note.startswith("Only the operators in the chosen modules") for note in report.notes):
        coverage = replace(coverage, ignored=sum(row.local is None for row in report.operators))
    report = without_idle_stages(report)
    return replace(report, findings=findings, settings=settings.stored(), no_pte=no_pte, coverage=coverage)
