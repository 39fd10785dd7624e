"""Turns what the stages found into the report."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from opdrift.diagnosis import blame, coverage, instances, narrowing
from opdrift.diagnosis.case import Case, Fault
from opdrift.diagnosis.evidence import Evidence
from opdrift.diagnosis.export_stage import ExportResult
from opdrift.graph.quantization import is_quantized
from opdrift.recording.data import Site
from opdrift.report import STAGES, Finding, Report

if TYPE_CHECKING:
    from opdrift.diagnosis.ladder import Ladder

# Each costs two more lowerings, so only the worst faults are narrowed.
_MOST_NARROWED = 5
_MOST_EXPLAINED = 20
_CONTROL_FLOW = ("higher_order.cond", "higher_order.while_loop", "higher_order.map_impl", "higher_order.scan")


def concluded(report: Report, ladder: "Ladder", export: ExportResult, evidence: Evidence) -> Report:
    case = ladder.case
    recording, faults = case.recording, _examined(ladder)
    seen = [fault for fault in faults if fault.stage == "backend"]
    if seen and ladder.watching.state == "not-checked" and not case.recorded:
        ladder.verify(seen[0].sample or 0)

    not_run = [partition for partition in recording.partitions if not case.backend.can_run(partition)]
    operators, covered = coverage.operator_table(recording, ladder.backend, not_run, case.ignored)
    unchecked = {"export": export.sqnr_db is None, "runtime": "runtime" not in ladder.quality.stages}
    unchecked["prepare"] = recording.prepared is None and is_quantized(recording.reference)
    unchecked["quantize"] = unchecked["prepare"] and ladder.quantize is None
    unchecked["backend"] = bool(not_run)
    notes = (*report.notes, *export.notes, *recording.notes, *ladder.watching.notes)
    notes += ladder.device.notes if ladder.device else ()
    if case.ignored:
        notes += ("Only the operators in the chosen modules were compared. For a fault outside them, widen --modules.",)
    if any(row.op in _CONTROL_FLOW for row in operators):
        notes += ("A branch or loop was compared as one operator, and only on the paths that the samples take.",)
    if not recording.partitions:
        notes += ("The backend took no operator of this model: all of it runs on the CPU.",)
    failed = [ladder.device.failure] if ladder.device and ladder.device.failure else []
    findings = _findings([*failed, *export.faults, *faults], recording.method, recording.sites, evidence)
    return replace(
        report,
        verdict="error" if failed else "diverged" if findings else "clean",
        findings=findings,
        coverage=covered,
        not_checked=tuple(stage for stage in STAGES if unchecked.get(stage)),
        samples=ladder.samples,
        watching=ladder.watching.state,
        notes=notes,
        outputs=tuple(replace(output, method=recording.method) for output in ladder.quality.outputs()),
        stages=ladder.quality.by_stage(export.sqnr_db),
        noisiest=ladder.quantize.noisiest() if ladder.quantize else (),
        operators=operators,
        partitions=len(recording.partitions),
        size_bytes=None if recording.pte is None else len(recording.pte),
        steps=tuple(ladder.steps.rows) if ladder.steps else (),
        token_change=ladder.steps.token_change(faults) if ladder.steps else None,
        scripted=case.scripted,
    )


def stopped_at_export(report: Report, export: ExportResult, evidence: Evidence, method: str = "forward") -> Report:
    findings = _findings(list(export.faults), method, export.sites, evidence)
    return replace(report, verdict="diverged", findings=findings, not_checked=STAGES[1:])


def _examined(ladder: "Ladder") -> list[Fault]:
    """The root causes, narrowed and explained."""
    case = ladder.case
    faults = instances.merged(case.recording, ladder.faults())
    local = [fault for fault in faults if fault.stage in ("prepare", "backend")][:_MOST_NARROWED]
    faults = blame.distinct(
        instances.narrowed_alike(f, narrowing.narrowed(case, f)) if any(f is g for g in local) else f for f in faults
    )
    explained = (instances.by_cause(case.recording, fault, ladder.explained) for fault in faults[:_MOST_EXPLAINED])
    faults = blame.distinct([*(fault for parts in explained for fault in parts), *faults[_MOST_EXPLAINED:]])
    return [_with_remarks(case, fault) for fault in faults or ladder.quality.unlocated(case.tolerances.min_sqnr)]


def _with_remarks(case: Case, fault: Fault) -> Fault:
    blamed = [case.recording.sites[name].op for name in fault.ids]
    remarks = case.backend.remarks(blamed) if fault.stage == "backend" else ()
    return replace(fault, evidence=(*fault.evidence, *remarks))


def _findings(faults: list[Fault], method: str, sites: Mapping[str, Site], evidence: Evidence) -> tuple[Finding, ...]:
    return tuple(
        fault.finding(method, sites, evidence.mismatch(number, fault.mismatch) if fault.mismatch else None)
        for number, fault in enumerate(faults, 1)
    )
