"""Takes each sample up the ladder of stages."""

import itertools
import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from opdrift.bundle.manifests import sample_folder
from opdrift.core import targets
from opdrift.core.report import STAGES, Stage
from opdrift.engine.diagnose import blame, focus, metrics
from opdrift.engine.diagnose.case import Case, Fault
from opdrift.engine.diagnose.evidence import Evidence
from opdrift.engine.diagnose.explain import causes
from opdrift.engine.diagnose.reordering import reordered
from opdrift.engine.diagnose.stages import memory, randomness, sequence
from opdrift.engine.diagnose.stages.quality import Quality
from opdrift.engine.diagnose.stages.quantize import QuantizeStage
from opdrift.engine.diagnose.stages.replayed import BackendStage, PrepareStage, unstable
from opdrift.engine.diagnose.stages.runtime import RecordedRuntime, RuntimeStage, without_echoes
from opdrift.engine.diagnose.stages.sequence import Steps
from opdrift.engine.diagnose.stages.watching import Watching
from opdrift.engine.execute.trace import RecordedTracer, Trace, Tracer, from_target, to_target
from opdrift.engine.graph import operators
from opdrift.engine.graph.interpreter import Interpreter, Values
from opdrift.engine.graph.ir import Graph, Sample
from opdrift.engine.graph.quantization import is_conversion, is_quantized
from opdrift.engine.record.data import Recording

# Up to this many watched elements, a second, plain run is cheap.
_SMALL_TRACE = 200_000


class Ladder:
    """The stages, with all samples added."""

    def __init__(self, case: Case, evidence: Evidence | None = None) -> None:
        self.case, self._evidence = case, evidence
        recording = case.recording
        self.quality, self.watching = Quality(case.tolerances.min_sqnr), Watching(case)
        self.samples = 0
        self._unstable: list[Fault] = []
        self._misread: list[Fault] = []
        self._first_steps: dict[tuple[Stage, tuple[str, ...]], int] = {}
        self._wanted = focus.needed(recording.reference, case.ignored)
        self._compared = _results(recording.reference) if self._wanted is None else self._wanted
        self._in_reference, self._on_target = sequence.Carried(recording.reference), sequence.Carried(recording.lowered)
        self._tracer = Tracer(recording, case.executor, wanted=self._wanted)
        self._plain = Tracer(recording, case.executor, watched=False)
        self._prepare = PrepareStage(case) if recording.prepared else None
        self.quantize = QuantizeStage(case) if recording.reference is not recording.exported else None
        self._quantized = is_quantized(recording.reference)
        self.backend = BackendStage(case)
        self.steps = Steps(case, self.backend.replay) if case.sequence and case.until != "quantize" else None
        self._wide = targets.halves_model(case.settings.recipe)
        self.redrawn, self.noisy = _redrawn(recording), set[int]()
        self._runtime = self._runtime_stage()
        if device := case.executor.device:
            case.progress("backend", "copying to the device")
            device.load(recording, case.samples)
        for index, sample in enumerate(case.samples):
            self._add(index, sample)
            self.samples += 1
        if self._runtime:
            self._runtime.close()

    def _runtime_stage(self) -> RuntimeStage | RecordedRuntime | None:
        if self.case.executor.device:
            return RecordedRuntime(self.case, self.watching)
        if not self.case.executor.runs_pte or self.case.recording.pte is None:
            return None

        return RuntimeStage(self.case, self._tracer, self.watching)

    @property
    def notes(self) -> tuple[str, ...]:
        return (*self.watching.notes, *(self._runtime.notes if self._runtime else ()))

    def faults(self) -> list[Fault]:
        stages = (self._prepare, self.quantize, self.backend, self._runtime)
        found = [fault for stage in stages if stage for fault in stage.faults()] + self._misread
        if not any(fault.stage == "runtime" for fault in found):
            found += self.watching.faults()
        if self.steps:
            found = [replace(f, step=self._first_steps.get((f.stage, f.ids), f.sample)) for f in found]
        found = without_echoes(found) if self.case.executor.device else found
        # What is off in a result that changes from run to run says nothing more.
        changing = {name for fault in self._unstable for name in fault.ids}
        return blame.distinct([*self._unstable, *(fault for fault in found if changing.isdisjoint(fault.ids))])

    def waive(self, output: Callable[[int], bool]) -> None:
        """Let the noise of quantization pass in these outputs, since the user's goal is met."""
        self.quality.waived = output
        if self.quantize:
            self.quantize.waived = output

    def explained(self, fault: Fault) -> Fault:
        stage = {"prepare": self._prepare, "backend": self.backend}.get(fault.stage)
        self.case.progress(fault.stage, "testing hypotheses")
        return causes.explained(fault, stage.replay.judge) if stage else fault

    def verify(self, index: int) -> None:
        """Compare a plain run of one sample with the watched run."""
        sample = next(itertools.islice(self.case.samples, index, None))
        reference = self._run(self.case.recording.reference, sample, ())[1]
        self._verify(index, sample, reference, self._tracer.trace(sample))

    def _add(self, index: int, sample: Sample) -> None:
        recording, progress = self.case.recording, self.case.progress
        progress("export", f"running sample {index} in PyTorch")
        ends = self.steps.layers.needs if self.steps else frozenset()
        wanted = () if self._prepare else self._floats(recording.exported)
        values, pytorch = self._run(recording.exported, sample, None if wanted is None else ends.union(wanted))
        at_ends = {name: values.get(name) for name in ends}
        in_pytorch = sequence.Carried(recording.exported)
        in_pytorch.keep(values)
        if isinstance(self.case.samples, sequence.Calls) and not self._wide:
            self.case.samples.made(sample, in_pytorch.buffers)
        outputs: dict[Stage, list[Any]] = {}
        converted = pytorch
        if self._prepare and recording.prepared:
            progress("prepare", f"running sample {index} on the prepared graph")
            values, outputs["prepare"] = self._run(recording.prepared, sample, self._floats(recording.prepared))
            self._prepare.add(index, sample, pytorch, values)
        if self.quantize:
            progress("quantize", f"running sample {index} on the quantized graph")
            floats = values
            values, converted = self._run(recording.reference, self._in_reference.given(sample), self._compared)
            self._in_reference.keep(values)
            if self._quantized:
                outputs["quantize"] = converted
            if self._quantized and index not in self.case.stand_ins:
                self.quantize.add(index, sample, floats, converted)
            del floats
        if self.case.until == "quantize":
            self._judge_outputs(index, sample, pytorch, outputs, None)
            return
        progress("backend", f"running sample {index} on the backend")
        fed = self._on_target.given(sample)
        trace = self._trace(index, fed)
        self._on_target.keep(trace.lowered)
        outputs["backend"] = final = trace.outputs
        progress("backend", f"comparing sample {index}")
        self.backend.add(index, fed, values, trace)
        if self._runtime:
            progress("runtime", f"running sample {index} on the runtime")
            outputs["runtime"] = final = self._runtime.add(index, sample, trace)
            self.watching.compare(index, converted, trace.outputs, final)
        elif self.case.settings.verify or (
            index == 0 and sum(r.raw.numel() for r in trace.readings.values()) <= _SMALL_TRACE
        ):
            self._verify(index, fed, converted, trace)
        if self.case.as_fed:
            self._misread = blame.distinct([*self._misread, *memory.stride_faults(self.case, index, sample, pytorch)])
        if self._evidence and (gatherer := self._evidence.gatherer):
            gatherer.quantized_inputs(index, recording.reference, values)
            if gatherer.from_simulator:
                gatherer.results(index, sample, outputs.get("quantize", pytorch), final)
        self._repeat(index, fed, trace)
        self._judge_outputs(index, sample, pytorch, outputs, final)
        if self.steps:
            inputs = {node.name: value for node, value in zip(recording.reference.inputs, fed, strict=True)}
            self.steps.follow(sample, values, inputs | (observed := trace.observed))
            buffers = zip(recording.exported.paths.values(), in_pytorch.buffers, self._on_target.buffers, strict=True)
            self.steps.add(index, sample, pytorch, outputs, list(buffers), self.steps.layers.sqnrs(at_ends, observed))
            self._note_first_step(index)
        if self._evidence:
            own = in_pytorch.own(sample)
            self._keep(self._evidence, index, own, {"pytorch": pytorch, "target": final}, values, trace)

    def _judge_outputs(
        self,
        index: int,
        sample: Sample,
        pytorch: list[Any],
        outputs: Mapping[Stage, list[Any]],
        final: list[Any] | None,
    ) -> None:
        noisy = randomness.noisy_outputs(self.case.recording.exported, sample, self.case.tolerances.min_sqnr)
        self.noisy |= noisy
        alike, before = {}, pytorch
        for stage, after in outputs.items():
            # An output that a stage draws anew keeps the figure of the stage before.
            drawn = noisy.intersection(self.redrawn.get(stage, ()))
            redrawn = {number for number in drawn if randomness.could_be_drawn(before[number], after[number])}
            alike[stage] = before = [before[n] if n in redrawn else value for n, value in enumerate(after)]
        if self.quantize:
            self.quantize.confirm(None if final is None else before)
        if index not in self.case.stand_ins:
            self.quality.add(index, pytorch, alike)

    def _run(self, graph: Graph, sample: Sample, wanted: Collection[str] | None) -> tuple[Values, list[Any]]:
        """A model that is halved for the target runs in float32: what half precision costs is the target's doing."""
        interpreter = Interpreter(graph, torch.float32 if self._wide and not graph.aliased else None)
        values = interpreter.run(sample, wanted)
        return values, interpreter.outputs(values)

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
        return reordered(self.backend.replay.judge, sample, self._traced(index, sample))

    def _traced(self, index: int, sample: Sample) -> Trace:
        if (device := self.case.executor.device) is None:
            return self._tracer.trace(sample)
        with tempfile.TemporaryDirectory() as folder:
            try:
                run = device.run(index, sample, Path(folder))
            finally:
                if self._evidence:
                    self._evidence.log(Path(folder), index)
            if self._evidence and self._evidence.keep_all and any(Path(folder).iterdir()):
                shutil.copytree(folder, self._evidence.path("dumps") / sample_folder(index), dirs_exist_ok=True)
        return RecordedTracer(self.case.recording, self.case.executor, run).trace(sample)

    def _repeat(self, index: int, sample: Sample, trace: Trace) -> None:
        recording = self.case.recording
        runtime = None if self.case.sequence else self._runtime
        on_runtime = runtime.observe(sample) if runtime and self.case.settings.repeat > 1 else {}
        for run in range(1, self.case.settings.repeat):
            self.case.progress("backend", f"running sample {index} again ({run + 1} of {self.case.settings.repeat})")
            again = self._trace(index, sample).observed
            found = unstable(recording, "backend", recording.reference, index, trace.observed, again)
            if runtime and not found:
                found = unstable(recording, "runtime", recording.lowered, index, on_runtime, runtime.observe(sample))
            self._unstable = blame.distinct([*self._unstable, *found])

    def _verify(self, index: int, sample: Sample, reference: list[Any], trace: Trace) -> None:
        partitions = self.case.recording.partitions
        if self.redrawn["backend"] or any(self.case.executor.backend_of(p).only_watched(p) for p in partitions):
            return
        self.case.progress("backend", "running once more without watching")
        plain = self._plain.outputs(self._plain.run(to_target(self.case.recording, sample), wanted=()))
        plain = from_target(self.case.recording, plain)
        self.watching.saw(metrics.worst_sqnr(trace.outputs, plain))
        self.watching.compare(index, reference, trace.outputs, plain)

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


def _redrawn(recording: Recording) -> dict[Stage, frozenset[int]]:
    """The outputs with random numbers that PyTorch does not draw: those of a delegate, and all on the runtime."""
    graph = recording.reference
    return {"backend": operators.random_outputs(graph, recording.delegated), "runtime": operators.random_outputs(graph)}
