"""Writes what the stages found into the report."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from opdrift.core.errors import DeviceFailed
from opdrift.core.report import STAGES, Finding, Report, StageQuality
from opdrift.engine.diagnose.artifact_writer import ArtifactWriter
from opdrift.engine.diagnose.case import Diagnosis, Fault
from opdrift.engine.diagnose.noise import cost
from opdrift.engine.diagnose.stages.export import ExportResult
from opdrift.engine.graph.ir import Graph
from opdrift.engine.record.data import Recording, Site


def with_faults(
    report: Report, faults: Iterable[Fault], method: str, sites: Mapping[str, Site], evidence: ArtifactWriter
) -> Report:
    """The report with a finding for each fault. Their tensors go into the bundle."""
    findings = report.findings + tuple(
        fault.finding(method, sites, evidence.mismatch(number, fault.mismatch) if fault.mismatch else None)
        for number, fault in enumerate(faults, len(report.findings) + 1)
    )
    verdict = "diverged" if findings and report.verdict == "clean" else report.verdict
    return replace(report, verdict=verdict, findings=findings)


def with_export(blank: Report, export: ExportResult, method: str, evidence: ArtifactWriter) -> Report:
    return replace(
        with_faults(blank, export.faults, method, export.sites, evidence),
        not_checked=STAGES[export.sqnr_db is not None or export.in_training :],
        stages=() if export.sqnr_db is None else (StageQuality("export", export.sqnr_db, export.sqnr_db),),
        notes=(*blank.notes, *export.notes),
        missing=(*blank.missing, *export.gaps),
    )


def with_diagnosis(report: Report, diagnosis: Diagnosis, recording: Recording, evidence: ArtifactWriter) -> Report:
    return replace(
        with_faults(report, diagnosis.faults, recording.method, recording.sites, evidence),
        coverage=diagnosis.coverage,
        not_checked=tuple(stage for stage in report.not_checked if stage in ("export", *diagnosis.not_checked)),
        samples=diagnosis.samples,
        unwatched=diagnosis.unwatched,
        data=diagnosis.data,
        watching=diagnosis.watching,
        missing=tuple(dict.fromkeys((*report.missing, *diagnosis.missing))),
        notes=(*report.notes, *diagnosis.notes),
        outputs=diagnosis.outputs,
        stages=tuple({each.stage: each for each in (*report.stages, *diagnosis.stages)}.values()),
        noisiest=diagnosis.noisiest,
        operators=diagnosis.operators,
        partitions=len(recording.partitions),
        size_bytes=None if recording.pte is None else len(recording.pte),
        cpu_work=cost.on_cpu(recording.lowered),
        no_pte=recording.no_pte,
        dtype=_own_floats(recording.exported) if report.recipe.precision == "fp32" else None,
        steps=diagnosis.steps,
        token_change=diagnosis.token_change,
        goal=diagnosis.goal,
        cost=diagnosis.cost,
        sensitivity=diagnosis.sensitivity,
        measures=diagnosis.measures,
        harm=diagnosis.harm,
    )


def with_failure(report: Report, failure: DeviceFailed, sample: int | None = None) -> Report:
    """What the earlier stages found stays. The failure is not searched for on a simulator, which is not the device."""
    finding = Finding("runtime", None, (), "", (), failure.cause, str(failure), failure.evidence, sample=sample)
    return replace(report, verdict="error", findings=(finding, *report.findings))


def _own_floats(graph: Graph) -> str | None:
    """Those that most operators give, unless that is float32."""
    counts = Counter(node.spec.dtype for node in graph.calls if node.spec and node.spec.dtype.is_floating_point)
    usual = max(counts, key=counts.__getitem__, default=torch.float32)
    return None if usual == torch.float32 else str(usual).removeprefix("torch.")
