"""Takes each sample up the ladder of stages, and turns what the stages found into the report."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from opdrift.diagnosis import blame, causes, coverage, metrics, narrowing
from opdrift.diagnosis.backend_stage import BackendStage
from opdrift.diagnosis.case import Case, Fault
from opdrift.diagnosis.device_stage import DeviceStage
from opdrift.diagnosis.evidence import Evidence
from opdrift.diagnosis.export_stage import ExportResult
from opdrift.diagnosis.prepare_stage import PrepareStage
from opdrift.diagnosis.quality import Quality
from opdrift.diagnosis.quantize_stage import QuantizeStage
from opdrift.diagnosis.recorded import RecordedRuntime, RecordedTracer, without_echoes
from opdrift.diagnosis.repetition import unstable
from opdrift.diagnosis.trace import Trace, Tracer
from opdrift.diagnosis.watching import Watching
from opdrift.graph.interpreter import Interpreter, Values
from opdrift.graph.ir import Graph
from opdrift.inputs.samples import Sample
from opdrift.recording.data import Site
from opdrift.report import STAGES, Finding, Report, Stage

if TYPE_CHECKING:
    from opdrift.diagnosis.runtime_stage import RuntimeStage

# Each costs two more lowerings, so only the worst faults are narrowed.
_MOST_NARROWED = 5
_MOST_EXPLAINED = 20
# Up to this many watched elements, a second, plain run is cheap.
_SMALL_TRACE = 200_000


class Ladder:
    def __init__(self, case: Case, evidence: Evidence | None = None) -> None:
        self.case, self._evidence = case, evidence
        recording = case.recording
        self.quality, self.watching = Quality(), Watching()
        self.samples = 0
        self._unstable: list[Fault] = []
        self._tracer = Tracer(recording, case.backend)
        self._plain = Tracer(recording, case.backend, watched=False)
        self._prepare = PrepareStage(case) if recording.prepared else None
        self.quantize = QuantizeStage(case) if recording.reference is not recording.exported else None
        self.backend = BackendStage(case)
        self._runtime = self._runtime_stage()
        device = case.backend.device()
        self.device = DeviceStage(case, device) if device and recording.pte is not None else None
        for index, sample in enumerate(case.samples):
            self._add(index, sample)
            self.samples += 1

    def _runtime_stage(self) -> "RuntimeStage | RecordedRuntime | None":
        if self.case.recorded:
            return RecordedRuntime(self.case)
        if not self.case.backend.runs_pte or self.case.recording.pte is None:
            return None
        from opdrift.diagnosis.runtime_stage import RuntimeStage

        return RuntimeStage(self.case, self._tracer, self.watching)

    def faults(self) -> list[Fault]:
        stages = (self._prepare, self.quantize, self.backend, self._runtime, self.device)
        found = [fault for stage in stages if stage for fault in stage.faults()]
        found = without_echoes(found) if self.case.recorded else found
        # What is off in a result that changes from run to run says nothing more.
        changing = {name for fault in self._unstable for name in fault.ids}
        return blame.distinct([*self._unstable, *(fault for fault in found if changing.isdisjoint(fault.ids))])

    def explained(self, fault: Fault) -> Fault:
        stage = {"prepare": self._prepare, "backend": self.backend}.get(fault.stage)
        self.case.progress(fault.stage, "testing hypotheses")
        return causes.explained(fault, stage.replay.judge) if stage else fault

    def verify(self, index: int) -> None:
        """Compare a plain run of one sample with the watched run."""
        sample = next(itertools.islice(self.case.samples, index, None))
        self._verify(sample, self._tracer.trace(sample))

    def _add(self, index: int, sample: Sample) -> None:
        recording, progress = self.case.recording, self.case.progress
        progress("export", f"running sample {index + 1} in PyTorch")
        values, pytorch = _run(recording.exported, sample)
        outputs: dict[Stage, list[Any]] = {}
        if self._prepare and recording.prepared:
            progress("prepare", f"running sample {index + 1} on the prepared graph")
            values, outputs["prepare"] = _run(recording.prepared, sample)
            self._prepare.add(index, sample, pytorch, values)
        if self.quantize:
            progress("quantize", f"running sample {index + 1} on the quantized graph")
            floats, (values, outputs["quantize"]) = values, _run(recording.reference, sample)
            self.quantize.add(index, sample, floats, outputs["quantize"])
        progress("backend", f"running sample {index + 1} on the backend")
        trace = self._trace(index, sample)
        outputs["backend"] = final = trace.outputs
        progress("backend", f"comparing sample {index + 1}")
        self.backend.add(index, sample, values, trace)
        if self._runtime:
            progress("runtime", f"running sample {index + 1} on the runtime")
            outputs["runtime"] = final = self._runtime.add(index, sample, trace)
        elif self.case.verify or (index == 0 and sum(r.raw.numel() for r in trace.readings.values()) <= _SMALL_TRACE):
            self._verify(sample, trace)
        given = outputs.get("quantize", pytorch)
        if self.device:
            progress("runtime", f"running sample {index + 1} on the vendor's runner")
            if (on_device := self.device.add(index, given, trace.outputs)) is not None:
                outputs["runtime"] = final = on_device
        if self._evidence and self._evidence.gatherer and not (self.device and self.device.failure):
            self._evidence.gatherer.add(index, recording.reference, values, given, final)
        self._repeat(index, sample, trace)
        self.quality.add(index, pytorch, outputs)
        if self._evidence:
            self._keep(self._evidence, index, sample, {"pytorch": pytorch, "target": final}, values, trace)

    def _trace(self, index: int, sample: Sample) -> Trace:
        if self.case.recorded is None:
            return self._tracer.trace(sample)
        return RecordedTracer(self.case.recording, self.case.backend, self.case.recorded(index, sample)).trace(sample)

    def _repeat(self, index: int, sample: Sample, trace: Trace) -> None:
        recording = self.case.recording
        on_runtime = self._runtime.observe(sample) if self._runtime and self.case.repeat > 1 else {}
        for run in range(1, self.case.repeat):
            self.case.progress("backend", f"running sample {index + 1} again ({run + 1} of {self.case.repeat})")
            again = self._trace(index, sample).observed
            found = unstable(recording, "backend", recording.reference, index, trace.observed, again)
            if self._runtime and not found:
                found = unstable(
                    recording, "runtime", recording.lowered, index, on_runtime, self._runtime.observe(sample)
                )
            self._unstable = blame.distinct([*self._unstable, *found])

    def _verify(self, sample: Sample, trace: Trace) -> None:
        self.case.progress("backend", "running once more without watching")
        self.watching.saw(metrics.worst_sqnr(trace.outputs, self._plain.outputs(self._plain.run(sample))))

    def _keep(
        self,
        evidence: Evidence,
        index: int,
        sample: Sample,
        outputs: Mapping[str, list[Any]],
        values: Values,
        trace: Trace,
    ) -> None:
        tensors = {f"input.{number}": value for number, value in enumerate(sample)}
        tensors |= {f"output.{n}.{side}": value for side, listed in outputs.items() for n, value in enumerate(listed)}
        for name, value in trace.observed.items() if evidence.keep_all else ():
            tensors |= {f"value.{name}.reference": values[name], f"value.{name}.target": value}
        evidence.tensors(f"sample-{index}", tensors)


def _run(graph: Graph, sample: Sample) -> tuple[Values, list[Any]]:
    """A half-precision graph runs in float32: what half precision costs is the backend's doing."""
    specs = (node.spec for node in graph.calls)
    narrow = any(spec and spec.dtype in (torch.float16, torch.bfloat16) for spec in specs)
    interpreter = Interpreter(graph, torch.float32 if narrow and not graph.aliased else None)
    values = interpreter.run(sample)
    return values, interpreter.outputs(values)


def climb(report: Report, case: Case, export: ExportResult, evidence: Evidence) -> Report:
    """Fill the blank report in."""
    ladder, recording = Ladder(case, evidence), case.recording
    faults = ladder.faults()
    local = [fault for fault in faults if fault.stage in ("prepare", "backend")][:_MOST_NARROWED]
    faults = blame.distinct(narrowing.narrowed(case, f) if any(f is g for g in local) else f for f in faults)
    faults = [ladder.explained(fault) for fault in faults[:_MOST_EXPLAINED]] + faults[_MOST_EXPLAINED:]
    faults = [_with_remarks(case, fault) for fault in faults or ladder.quality.unlocated(case.tolerances.min_sqnr)]
    seen = [fault for fault in faults if fault.stage == "backend"]
    if seen and ladder.watching.state == "not-checked" and not case.recorded:
        ladder.verify(seen[0].sample or 0)

    operators, covered = coverage.operator_table(recording, ladder.backend)
    unchecked = {"export": export.sqnr_db is None, "runtime": "runtime" not in ladder.quality.stages}
    unchecked["prepare"] = ladder.quantize is not None and recording.prepared is None
    notes = (*report.notes, *export.notes, *recording.notes, *ladder.watching.notes)
    notes += ladder.device.notes if ladder.device else ()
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
        outputs=ladder.quality.outputs(),
        stages=ladder.quality.by_stage(export.sqnr_db),
        noisiest=ladder.quantize.noisiest() if ladder.quantize else (),
        operators=operators,
        partitions=len(recording.partitions),
        size_bytes=None if recording.pte is None else len(recording.pte),
    )


def stopped_at_export(report: Report, export: ExportResult, evidence: Evidence) -> Report:
    findings = _findings(list(export.faults), "forward", export.sites, evidence)
    return replace(report, verdict="diverged", findings=findings, not_checked=STAGES[1:])


def _with_remarks(case: Case, fault: Fault) -> Fault:
    blamed = [case.recording.sites[name].op for name in fault.ids]
    remarks = case.backend.remarks(blamed) if fault.stage == "backend" else ()
    return replace(fault, evidence=(*fault.evidence, *remarks))


def _findings(faults: list[Fault], method: str, sites: Mapping[str, Site], evidence: Evidence) -> tuple[Finding, ...]:
    return tuple(
        fault.finding(method, sites, evidence.mismatch(number, fault.mismatch) if fault.mismatch else None)
        for number, fault in enumerate(faults, 1)
    )
