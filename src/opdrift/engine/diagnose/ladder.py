"""Takes each call of one method up the ladder of stages, and its outputs to the judge."""

import shutil
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from opdrift.bundle.manifests import sample_folder
from opdrift.core import targets
from opdrift.core.errors import one_line
from opdrift.core.failure import Clue
from opdrift.core.progress import Found
from opdrift.core.report import Stage
from opdrift.core.words import place
from opdrift.engine.diagnose import blame, module_filter
from opdrift.engine.diagnose.artifact_writer import ArtifactWriter
from opdrift.engine.diagnose.case import Case, Fault
from opdrift.engine.diagnose.explain import causes
from opdrift.engine.diagnose.float_outputs import UnlikeTheModel
from opdrift.engine.diagnose.float_range import FloatRange
from opdrift.engine.diagnose.language.predictions import Predictions
from opdrift.engine.diagnose.output_judge import Miss, OutputJudge, Outputs, Precision
from opdrift.engine.diagnose.stages import export, memory, written_inputs
from opdrift.engine.diagnose.stages.quantize import QuantizeStage
from opdrift.engine.diagnose.stages.replayed import BackendStage, PrepareStage, unstable
from opdrift.engine.diagnose.stages.runtime import RuntimeStage, without_echoes
from opdrift.engine.diagnose.stages.steps import Steps
from opdrift.engine.diagnose.state import Carried, State
from opdrift.engine.diagnose.tensor_order import reordered
from opdrift.engine.execute.executor import SessionRequest
from opdrift.engine.execute.trace import Trace
from opdrift.engine.graph import operators
from opdrift.engine.graph.interpreter import Interpreter, Values
from opdrift.engine.graph.ir import Graph, Sample, digest
from opdrift.engine.graph.quantization import is_conversion, is_quantized
from opdrift.engine.load.language import LanguageModel
from opdrift.engine.record.data import Recording

_MOST_LOGITS = 32_000_000
"""The bytes of a language model's outputs that a bundle keeps, beside those of the first sample."""


class Ladder:
    """The stages of one method."""

    def __init__(self, case: Case, state: State, peers: dict[Any, Any], evidence: ArtifactWriter | None = None) -> None:
        """The ladders of one program's methods have the same `state` and `peers`."""
        method, self._state, self._evidence = case.recording.method, state, evidence
        judged = evidence and not evidence.prefix and case.until != "quantize"
        language = LanguageModel.of(case.recording.exported) if judged else None
        self.predictions, self._logits = Predictions(case, language) if language else None, 0
        self._hidden = self._behind_hidden_buffers(case)
        self.case = case = case if self._hidden else state.followed(case)
        recording, self.samples, self.watched = case.recording, 0, 0
        self.keeps_all = bool(evidence and evidence.keep_all)
        self.data = hash(case.text.measured) if case.text else 0
        """The sum of the digests of the user's own data."""
        self._in_model = state.carried("export", method, recording.exported)
        self._in_reference = state.carried("quantize", method, recording.reference)
        self._on_target = state.carried("backend", method, recording.lowered)
        model = self._hidden["export"].graph if self._hidden else recording.exported
        precision = Precision.of(recording.reference, case.executor.simulators.arithmetic)
        self.judge = OutputJudge(model, precision, case.tolerances, _redrawn(recording))
        wanted = module_filter.needed(recording.reference, case.ignored)
        self._compared = _results(recording.reference) if wanted is None else wanted
        self._quantized, self._wide = is_quantized(recording.reference), targets.halves_model(case.settings.recipe)
        on_runtime, verify = module_filter.needed(recording.lowered, case.ignored), case.settings.verify
        self.session = case.executor.open(
            SessionRequest(recording, case.samples, wanted, on_runtime, verify, case.progress, self._keep_files, peers)
        )
        self.trace: Callable[[int, Sample, bool], Trace] = self.session.trace
        self._prepare = PrepareStage(case) if recording.prepared else None
        self.quantize = QuantizeStage(case) if recording.reference is not recording.exported else None
        self.backend, self.float_range = BackendStage(case), FloatRange(case)
        self._runtime = RuntimeStage(case, self.session, state)
        self.steps = None
        if case.turns and not self._hidden and case.until != "quantize":
            self.steps = Steps(case, self.backend.replay, state.carried("twin", method, recording.reference))
        self._unstable: list[Fault] = []
        self._misread: list[Fault] = []
        self._unwritten: list[Fault] = []
        self._first_steps: dict[tuple[Stage, tuple[str, ...]], int] = {}

    @staticmethod
    def of_samples(case: Case) -> "Ladder":
        """With each sample added as a call from fresh state."""
        with closing((ladder := Ladder(case, State([case]), {})).session):
            for index, sample in enumerate(case.samples):
                ladder.add(index, sample, fresh=True)
        return ladder

    def _behind_hidden_buffers(self, case: Case) -> dict[Stage, Carried]:
        """The graphs that can follow the calls, where a later one hides its buffers or has lost them.

        Operators are then compared from fresh state, and only the outputs follow the sequence.
        """
        state, recording, method = self._state, case.recording, case.recording.method
        shown = case.executor.shows_state or not (case.turns and recording.exported.state)
        if shown and state.is_visible("quantize") and state.is_visible("backend"):
            return {}
        graphs: dict[Stage, Graph] = {"export": recording.exported}
        if is_quantized(recording.reference) and state.is_visible("quantize"):
            graphs["quantize"] = recording.reference
        return {stage: state.carried(stage, method, state.lifted(method, graph)) for stage, graph in graphs.items()}

    def faults(self) -> list[Fault]:
        for lost, converted in self.judge.lost_channels():
            if self.quantize and self._quantized and converted is not None and not self._hidden:
                self.quantize.add_miss(lost, converted)
        stages = (self._prepare, self.quantize, self.backend, self._runtime)
        found = without_echoes([fault for stage in stages if stage for fault in stage.faults()]) + self._misread
        if not any(fault.stage == "runtime" for fault in found) and (miss := self.judge.worst(simulated=True)):
            found.append(self._runtime.unlike_the_simulation(miss))
        found += [fault for fault in self._unwritten if fault.cause or not found]
        if self.steps:
            found = [replace(f, step=self._first_steps.get((f.stage, f.ids), f.sample)) for f in found]
        # What is off in a result that changes from run to run says nothing more.
        changing = {name for fault in self._unstable for name in fault.ids}
        return blame.distinct([*self._unstable, *(fault for fault in found if changing.isdisjoint(fault.ids))])

    def waive(self, output: Callable[[int], bool]) -> None:
        """Let the noise of quantization pass in these outputs, since the user's goal is met."""
        self.judge.waived = output
        if self.quantize:
            self.quantize.waived = output

    def explained(self, fault: Fault) -> Fault:
        stage = {"prepare": self._prepare, "backend": self.backend}.get(fault.stage)
        self.case.progress(fault.stage, "testing hypotheses")
        return causes.explained(fault, stage.replay.judge) if stage else fault

    def tell(self) -> bool:
        """Say where the backend first goes wrong, if it has so far."""
        recording = self.case.recording
        for fault in blame.faults_of(self.backend.replay, "backend", recording)[:1]:
            for site in (recording.sites[name] for name in fault.ids[:1] if name in recording.sites):
                where = f"{site.op} ({place(site.source)})" if site.source else site.op
                self.case.progress("backend", Found(f"The backend goes wrong at or beside {where}."))
            return True
        return False

    def float_outputs(self, index: int, sample: Sample) -> list[Any]:
        """Of a call from fresh state."""

        def computed() -> list[Any]:
            return self._run(self.case.recording.exported, sample, ())[1]

        outputs = self.case.floats.get(index, computed) if self.case.floats else computed()
        if len(outputs) != len(self.case.recording.exported.outputs):
            raise UnlikeTheModel
        return outputs

    def to_gather(self, sample: Sample) -> tuple[Values, list[Any]] | None:
        """The quantized inputs and the quantized graph's outputs, if they are to be gathered."""
        if not (self._evidence and self._evidence.gatherer and self._quantized):
            return None
        graph = self.case.recording.reference
        wanted = {each.name for node in graph.inputs for each in (node, *graph.readers[node.name])}
        values, outputs = self._run(graph, sample, wanted)
        return {name: values[name] for name in wanted}, outputs

    def add(self, index: int, own: Sample, fresh: bool, keep: bool = True) -> None:
        """Watch a call. Without `keep`, it is counted and recorded elsewhere."""
        case, recording, sample = self.case, self.case.recording, self._in_model.given(own)
        out_of_turn = bool(self._hidden) and not fresh
        case.progress("export", f"running sample {index} in PyTorch")
        ends = self.steps.layers.needs if self.steps else frozenset()
        wanted = () if self._prepare else self._floats(recording.exported)
        wanted = None if wanted is None else ends.union(wanted, dict(recording.exported.written).values())
        values, pytorch = self._run(recording.exported, sample, wanted)
        if case.floats and case.floats.of_module and any(map(export.differs, self.float_outputs(index, own), pytorch)):
            raise UnlikeTheModel
        at_ends = {name: values.get(name) for name in ends}
        self._in_model.keep(values)
        written = written_inputs.in_model(recording, sample, values)
        outputs: dict[Stage, list[Any]] = {}
        if self._prepare and recording.prepared:
            case.progress("prepare", f"running sample {index} on the prepared graph")
            values, outputs["prepare"] = self._run(recording.prepared, sample, self._floats(recording.prepared))
            self._prepare.add(index, sample, pytorch, values)
        if self.quantize:
            case.progress("quantize", f"running sample {index} on the quantized graph")
            floats = values
            values, converted = self._run(recording.reference, self._in_reference.given(own), self._compared)
            self._in_reference.keep(values)
            if self._quantized:
                outputs["quantize"] = converted
            if self._quantized and index not in case.stand_ins and not out_of_turn:
                self.quantize.add(index, sample, floats, converted)
            del floats
        trace = None if case.until == "quantize" else self._on_backend(index, own, fresh, values)
        if trace:
            outputs["backend"] = trace.outputs
        if trace and trace.shipped is not None:
            outputs["runtime"] = trace.shipped
        if written and (shipped := self.session.written_inputs) is not None and not out_of_turn:
            new = written_inputs.faults(recording, index, written, shipped, case.tolerances.min_sqnr)
            judged = (fault for fault in new if fault.cause or not (self._quantized and index in case.stand_ins))
            self._unwritten = blame.distinct([*self._unwritten, *judged])
        if self._hidden:
            sample = self._hidden["export"].given(own)
            in_turn = {stage: side.run(own) for stage, side in self._hidden.items()}
            if out_of_turn:
                pytorch, outputs = in_turn.pop("export"), in_turn | {s: outputs[s] for s in outputs if s == "runtime"}
        alike = self.judge.without_draws(sample, pytorch, outputs)
        if self.quantize:
            self.quantize.confirm(list(alike.values())[-1] if "backend" in alike else None)
        model, _ = self.judged(self.judge, index, sample, digested := digest(own), pytorch, alike)
        self.watched += 1
        if trace and keep:
            self.keep(index, own, fresh, model, outputs.get("quantize"), values, trace, digested)
        if trace and self.steps:
            buffers = zip(recording.exported.paths.values(), self._in_model.values, self._on_target.values, strict=True)
            layers = self.steps.layers.sqnrs(at_ends, trace.observed)
            self.steps.add(index, sample, model, outputs, list(buffers), layers)
            self._note_first_step(index)
        if trace and case.as_fed and not out_of_turn:
            misread = memory.stride_faults(case, index, sample[: len(recording.exported.inputs)], pytorch)
            self._misread = blame.distinct([*self._misread, *misread])

    def _on_backend(self, index: int, own: Sample, fresh: bool, reference: Values) -> Trace:
        fed = self._on_target.given(own)
        trace = reordered(self.backend.replay.judge, fed, self._traced(index, fed, fresh))
        self._on_target.keep(trace.lowered)
        self.case.progress("backend", f"comparing sample {index}")
        self.backend.add(index, fed, reference, trace)
        self.float_range.add(reference, fed)
        if trace.shipped is not None and (fresh or not self._hidden):
            self.case.progress("runtime", f"comparing sample {index}")
            self._runtime.add(index, own, trace, fresh)
        self._repeat(index, fed, trace)
        if self.steps:
            inputs = {node.name: value for node, value in zip(self.case.recording.reference.inputs, fed, strict=True)}
            self.steps.follow(own, reference, inputs | trace.observed)
        return trace

    def _traced(self, index: int, sample: Sample, fresh: bool) -> Trace:
        """If a plain run fails too, the search for the operator need not lower the whole model to learn that."""
        case = self.case
        try:
            return self.trace(index, sample, fresh)
        except Exception as error:
            if self._evidence and case.executor.resumes and not case.turns:
                self.session.close()
                try:
                    case.executor.run_plainly(case.recording, sample)
                except Exception as plain:
                    if one_line(plain) == one_line(error):
                        Clue(case.recording.method, ()).attach(error)
            raise

    def judged(
        self, judge: OutputJudge, index: int, sample: Sample, digested: bytes, exported: list[Any], alike: Outputs
    ) -> tuple[list[Any], list[Miss]]:
        """Give the call's outputs to the judge. Returns those of the user's model, and the misses."""
        case, model, shown = self.case, exported, alike
        if case.original:
            model = case.original.outputs(index)
            shown = alike if "quantize" in alike else {case.original.stage: exported, **alike}
        if index not in case.stand_ins or not self._quantized:
            judge.measure(index, model, shown)
        # What the script did before the export is judged by its own rule, unless the user has set a limit.
        against = (model, shown) if case.tolerances.min_sqnr_given else (exported, alike)
        return model, judge.judge(index, sample, digested, *against, made_up=index in case.stand_ins)

    def _run(self, graph: Graph, sample: Sample, wanted: Collection[str] | None) -> tuple[Values, list[Any]]:
        """A model that is halved for the target runs in float32: what half precision costs is the target's doing."""
        interpreter = Interpreter(graph, torch.float32 if self._wide and not graph.aliased else None)
        values = interpreter.run(sample, wanted)
        return values, interpreter.outputs(values)

    def _floats(self, graph: Graph) -> Collection[str] | None:
        wanted = module_filter.needed(graph, self.case.ignored)
        return wanted | self.quantize.needs if wanted is not None and self.quantize else wanted

    def _note_first_step(self, index: int) -> None:
        replays: Mapping[Stage, Any] = {"prepare": self._prepare, "backend": self.backend, "runtime": self._runtime}
        for stage, checker in replays.items():
            for fault in blame.faults_of(checker.replay, stage, self.case.recording) if checker else ():
                self._first_steps.setdefault((stage, fault.ids), index)

    def _repeat(self, index: int, sample: Sample, trace: Trace) -> None:
        recording, runs, session = self.case.recording, self.case.settings.repeat, self.session
        on_runtime = session.on_runtime(trace, anyhow=True) if runs > 1 else {}
        for run in range(1, runs):
            self.case.progress("backend", f"running sample {index} again ({run + 1} of {runs})")
            again = reordered(self.backend.replay.judge, sample, session.watched(index, sample)).observed
            found = unstable(recording, "backend", recording.reference, index, trace.observed, again)
            if not found:
                again = dict(session.on_runtime(trace, anyhow=True))
                found = unstable(recording, "runtime", recording.lowered, index, on_runtime, again)
            self._unstable = blame.distinct([*self._unstable, *found])

    def _keep_files(self, index: int, folder: Path) -> None:
        if evidence := self._evidence:
            evidence.log(folder, index)
            if evidence.keep_all and any(folder.iterdir()):
                shutil.copytree(folder, evidence.path("dumps") / sample_folder(index), dirs_exist_ok=True)

    def keep(
        self,
        index: int,
        own: Sample,
        fresh: bool,
        model: list[Any],
        converted: list[Any] | None,
        values: Values,
        trace: Trace,
        digested: bytes,
    ) -> None:
        """Count a call and put it into the bundle. `converted` and `values` are the reference graph's."""
        self.samples += 1
        if (evidence := self._evidence) is None:
            return
        self.data += int.from_bytes(digested, "big") if index not in self.case.stand_ins else 0
        final = trace.outputs if trace.shipped is None else trace.shipped
        if self.predictions:
            self.predictions.add(index, own, fresh, model[0], final[0])
        if gatherer := evidence.gatherer:
            gatherer.quantized_inputs(index, self.case.recording.reference, values)
            if gatherer.from_simulator:
                gatherer.results(index, own, converted or model, final)
        tensors = {f"input.{number}": value for number, value in enumerate(own)}
        self._logits += 2 * model[0].nbytes if self.predictions and index and not evidence.keep_logits else 0
        for side, listed in (("pytorch", model), ("target", final)) if self._logits <= _MOST_LOGITS else ():
            tensors |= {f"output.{number}.{side}": value for number, value in enumerate(listed)}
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
