"""One report for the several methods of a program."""

import heapq
from collections.abc import Sequence
from dataclasses import replace

from opdrift.core.report import (
    EXIT_STATUS,
    NOISIEST_LISTED,
    STAGES,
    Cost,
    Coverage,
    Report,
    Stage,
    StageQuality,
)

_WATCHING = ("unchanged", "not-checked", "changed")


def merged(reports: Sequence[Report]) -> Report:
    if len(reports) == 1:
        return reports[0]
    # Each method's findings stay in their order, which is that of their harm.
    findings = heapq.merge(*(r.findings for r in reports), key=lambda f: f.deviation.sqnr_db if f.deviation else 0)
    listed = sorted((tensor for report in reports for tensor in report.noisiest), key=lambda tensor: -tensor.sqnr_db)
    noisy = sorted({(t.op, t.module, t.source): t for t in listed}.values(), key=lambda tensor: tensor.sqnr_db)
    coverages = [report.coverage for report in reports]
    return replace(
        reports[0],
        verdict=max((report.verdict for report in reports), key=EXIT_STATUS.__getitem__),
        findings=tuple(findings),
        # A script's methods are in one file.
        size_bytes=reports[0].size_bytes if reports[0].scripted else sum(r.size_bytes or 0 for r in reports) or None,
        cost=_total([report.cost for report in reports if report.cost]),
        cpu_work=sum(report.cpu_work or 0 for report in reports),
        coverage=Coverage(
            sum(each.operators for each in coverages),
            sum(each.compared for each in coverages),
            max(each.largest_segment for each in coverages),
            sum(each.ignored for each in coverages),
        ),
        not_checked=tuple(stage for stage in STAGES if any(stage in report.not_checked for report in reports)),
        data="".join(report.data for report in reports),
        samples=sum(report.samples for report in reports),
        unwatched=sum(report.unwatched for report in reports),
        watching=max((report.watching for report in reports), key=_WATCHING.index),
        notes=tuple(dict.fromkeys(note for report in reports for note in report.notes)),
        outputs=tuple(output for report in reports for output in report.outputs),
        stages=tuple(filter(None, (_worst(reports, stage) for stage in STAGES))),
        noisiest=tuple(noisy[:NOISIEST_LISTED]),
        operators=tuple(operator for report in reports for operator in report.operators),
        partitions=sum(report.partitions for report in reports),
        no_pte=any(report.no_pte for report in reports),
        missing=tuple(dict.fromkeys(gap for report in reports for gap in report.missing)),
        on_device=any(report.on_device for report in reports),
        sensitivity=min(filter(None, (r.sensitivity for r in reports)), key=lambda each: each.sqnr_db, default=None),
    )


def _total(costs: Sequence[Cost]) -> Cost | None:
    if not costs:
        return None
    macs = {width: sum(cost.macs[width] for cost in costs) for width in costs[0].macs}
    operators = {width: sum(cost.operators[width] for cost in costs) for width in costs[0].operators}
    return Cost(macs, operators, sum(cost.weight_bytes for cost in costs))


def _worst(reports: Sequence[Report], stage: Stage) -> StageQuality | None:
    found = [quality for report in reports for quality in report.stages if quality.stage == stage]
    return StageQuality(stage, min(q.sqnr_db for q in found), min(q.own_sqnr_db for q in found)) if found else None
