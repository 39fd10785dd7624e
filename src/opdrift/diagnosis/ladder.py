"""Takes each sample up the ladder of stages."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from opdrift.diagnosis import blame, boundary, causes, focus, metrics, sequence, strides
from opdrift.diagnosis.backend_stage import BackendStage
from opdrift.diagnosis.case import Case, Fault
from opdrift.diagnosis.conclusion import concluded
from opdrift.diagnosis.device_stage import DeviceStage
from opdrift.diagnosis.evidence import Evidence
from opdrift.diagnosis.export_stage import ExportResult
from opdrift.diagnosis.prepare_stage import PrepareStage
from opdrift.diagnosis.quality import Quality
from opdrift.diagnosis.quantize_stage import QuantizeStage
from opdrift.diagnosis.recorded import RecordedRuntime, RecordedTracer, without_echoes
from opdrift.diagnosis.repetition import unstable
from opdrift.diagnosis.steps import Steps
from opdrift.diagnosis.trace import Trace, Tracer
from opdrift.diagnosis.watching import Watching
from opdrift.graph.interpreter import Interpreter, Values
from opdrift.graph.ir import Graph
from opdrift.graph.quantization import is_conversion, is_quantized
from opdrift.inputs.samples import Sample
from opdrift.report import STAGES, Report, Stage

if TYPE_CHECKING:
    from opdrift.diagnosis.runtime_stage import RuntimeStage

# Up to this many watched elements, a second, plain run is cheap.
_SMALL_TRACE = 200_000


class Ladder:
    def __init__(self, case: Case, evidence: Evidence | None = None) -> None:
        self.case, self._evidence = case, evidence
        recording = case.recording
        self.quality, self.watching = Quality(), Watching()
        self.samples = 0
        self._unstable: list[Fault] = []
        self._misread: list[Fault] = []
        self._first_steps: dict[tuple[Stage, tuple[str, ...]], int] = {}
        self._wanted = focus.needed(recording.reference, case.ignored)
        self._compared = _results(recording.reference) if self._wanted is None else self._wanted
        self._in_reference, self._on_target = sequence.Carried(recording.reference), sequence.Carried(recording.lowered)
        self._tracer = Tracer(recording, case.backend, wanted=self._wanted)
        self._plain = Tracer(recording, case.backend, watched=False)
        self._prepare = PrepareStage(case) if recording.prepared else None
        self.quantize = QuantizeStage(case) if recording.reference is not recording.exported else None
        self._quantized = is_quantized(recording.reference)
        self.backend = BackendStage(case)
        self.steps = Steps(case, self.backend.replay) if case.sequence else None
        self._runtime = self._runtime_stage()
        device = None if case.sequence else case.backend.device()
        self.device = DeviceStage(case, device) if device and recording.pte is not None else None
        for index, sample in enumerate(case.samples):
            self._add(index, sample)
            self.samples += 1
        if self._runtime:
            self._runtime.close()

    def _runtime_stage(self) -> "RuntimeStage | RecordedRuntime | None":
        if self.case.recorded:
            return RecordedRuntime(self.case)
        if not self.case.backend.runs_pte or self.case.recording.pte is None:
            return None
        from opdrift.diagnosis.runtime_stage import RuntimeStage

        return RuntimeStage(self.case, self._tracer, self.watching)

    def faults(self) -> list[Fault]:
        stages = (self._prepare, self.quantize, self.backend, self._runtime, self.device)
        found = [fault for stage in stages if stage for fault in stage.faults()] + self._misread
        if self.steps:
            found = [replace(f, step=self._first_steps.get((f.stage, f.ids), f.sample)) for f in found]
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
        values, pytorch = _run(recording.exported, sample, () if self._prepare else self._floats(recording.exported))
        in_pytorch = sequence.Carried(recording.exported)
        in_pytorch.keep(values)
        outputs: dict[Stage, list[Any]] = {}
        if self._prepare and recording.prepared:
            progress("prepare", f"running sample {index + 1} on the prepared graph")
            values, outputs["prepare"] = _run(recording.prepared, sample, self._floats(recording.prepared))
            self._prepare.add(index, sample, pytorch, values)
        if self.quantize:
            progress("quantize", f"running sample {index + 1} on the quantized graph")
            floats = values
            values, converted = _run(recording.reference, self._in_reference.given(sample), self._compared)
            self._in_reference.keep(values)
            if self._quantized:
                outputs["quantize"] = converted
            if self._quantized and index not in self.case.stand_ins:
                self.quantize.add(index, sample, floats, converted)
            del floats
        progress("backend", f"running sample {index + 1} on the backend")
        fed = self._on_target.given(sample)
        trace = self._trace(index, fed)
        self._on_target.keep(trace.lowered)
        outputs["backend"] = final = trace.outputs
        progress("backend", f"comparing sample {index + 1}")
        self.backend.add(index, fed, values, trace)
        if self._runtime:
            progress("runtime", f"running sample {index + 1} on the runtime")
            outputs["runtime"] = final = self._runtime.add(index, sample, trace)
        elif self.case.verify or (index == 0 and sum(r.raw.numel() for r in trace.readings.values()) <= _SMALL_TRACE):
            self._verify(fed, trace)
        if self.case.as_fed:
            self._misread = blame.distinct([*self._misread, *strides.faults(self.case, index, sample, pytorch)])
        given = outputs.get("quantize", pytorch)
        if self.device:
            progress("runtime", f"running sample {index + 1} on the vendor's runner")
            if (on_device := self.device.add(index, given, trace.outputs)) is not None:
                outputs["runtime"] = final = on_device
        if self._evidence and self._evidence.gatherer and not (self.device and self.device.failure):
            self._evidence.gatherer.add(index, recording.reference, values, given, final)
        self._repeat(index, fed, trace)
        if index not in self.case.stand_ins:
            self.quality.add(index, pytorch, outputs)
        if self.steps:
            inputs = {node.name: value for node, value in zip(recording.reference.inputs, fed, strict=True)}
            self.steps.follow(sample, values, inputs | trace.observed)
            buffers = zip(recording.exported.paths.values(), in_pytorch.buffers, self._on_target.buffers, strict=True)
            self.steps.add(index, sample, pytorch, outputs, list(buffers))
            self._note_first_step(index)
        if self._evidence:
            own = in_pytorch.own(sample)
            self._keep(self._evidence, index, own, {"pytorch": pytorch, "target": final}, values, trace)

    def _floats(self, graph: Graph) -> Collection[str] | None:
        wanted = focus.needed(graph, self.case.ignored)
        return wanted | self.quantize.needs if wanted is not None and self.quantize else wanted

    def _note_first_step(self, index: int) -> None:
        replays = {"prepare": self._prepare, "backend": self.backend, "runtime": self._runtime}
        for stage in STAGES:
            checker = replays.get(stage)
            for fault in blame.faults_of(checker.replay, stage, self.case.recording) if checker else ():
                self._first_steps.setdefault((stage, fault.ids), index)

    def _trace(self, index: int, sample: Sample) -> Trace:
        if self.case.recorded is None:
            return self._tracer.trace(sample)
        return RecordedTracer(self.case.recording, self.case.backend, self.case.recorded(index, sample)).trace(sample)

    def _repeat(self, index: int, sample: Sample, trace: Trace) -> None:
        recording = self.case.recording
        runtime = None if self.case.sequence else self._runtime
        on_runtime = runtime.observe(sample) if runtime and self.case.repeat > 1 else {}
        for run in range(1, self.case.repeat):
            self.case.progress("backend", f"running sample {index + 1} again ({run + 1} of {self.case.repeat})")
            again = self._trace(index, sample).observed
            found = unstable(recording, "backend", recording.reference, index, trace.observed, again)
            if runtime and not found:
                found = unstable(recording, "runtime", recording.lowered, index, on_runtime, runtime.observe(sample))
            self._unstable = blame.distinct([*self._unstable, *found])

    def _verify(self, sample: Sample, trace: Trace) -> None:
        if any(map(self.case.backend.only_watched, self.case.recording.partitions)):
            return
        self.case.progress("backend", "running once more without watching")
        plain = self._plain.outputs(self._plain.run(boundary.to_target(self.case.recording, sample), wanted=()))
        self.watching.saw(metrics.worst_sqnr(trace.outputs, boundary.from_target(self.case.recording, plain)))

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
            tensors |= {f"value.{name}.reference": values.get(name), f"value.{name}.target": value}
        evidence.tensors(f"sample-{index}", tensors)


def _results(graph: Graph) -> set[str]:
    """The operators' results and the quantized inputs. No other conversion is compared or gathered."""
    quantized = {reader.name for node in graph.inputs for reader in graph.readers[node.name]}
    return quantized | {node.name for node in graph.calls if not is_conversion(node.target)}


def _run(graph: Graph, sample: Sample, wanted: Collection[str] | None) -> tuple[Values, list[Any]]:
    """A half-precision graph runs in float32: what half precision costs is the backend's doing."""
    specs = (node.spec for node in graph.calls)
    narrow = any(spec and spec.dtype in (torch.float16, torch.bfloat16) for spec in specs)
    interpreter = Interpreter(graph, torch.float32 if narrow and not graph.aliased else None)
    values = interpreter.run(sample, wanted)
    return values, interpreter.outputs(values)


def climb(report: Report, case: Case, export: ExportResult, evidence: Evidence) -> Report:
    """Fill the blank report in."""
    if case.sequence and (obstacle := sequence.obstacle(case.recording)):
        note = f"Each call was checked from fresh state, and not as a sequence: {obstacle}."
        report, case = replace(report, notes=(*report.notes, note)), replace(case, sequence=False, decoding=False)
    if case.sequence:
        recording, samples = sequence.with_state_as_inputs(case.recording, case.samples)
        case = replace(case, recording=recording, samples=samples)
    case = replace(case, recording=focus.without_other_taps(case.recording, case.ignored))
    return concluded(report, Ladder(case, evidence), export, evidence)
