"""Brings the outputs of a device that shows nothing else to the judge, and says on which side a fault lies.

The witnesses are the target's simulator, and the same .pte on this machine's runtime.
"""

import math
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from opdrift.core.board import INTEGERS, Exchange
from opdrift.core.errors import BadInput, DeviceFailed
from opdrift.core.progress import Progress
from opdrift.core.recipe import Tolerances
from opdrift.core.report import MAX_SQNR, RANDOM, Gap, OutputQuality, Report, Stage, StageQuality, lacking, noted
from opdrift.core.thresholds import CLEARLY_BETTER_DB, PREDICTS_DB
from opdrift.core.words import decibels
from opdrift.engine.diagnose import reporting
from opdrift.engine.diagnose.artifact_writer import ArtifactWriter
from opdrift.engine.diagnose.case import Fault, Mismatch
from opdrift.engine.diagnose.output_judge import Miss, OutputJudge, Outputs, Precision
from opdrift.engine.diagnose.outputs import symptoms
from opdrift.engine.diagnose.outputs.wrong_output import Explanation, Observed, WrongOutput
from opdrift.engine.execute import encoding, serial_outputs
from opdrift.engine.execute.board import HostRuntime, ReturnedOutputs
from opdrift.engine.execute.encoding import RawOutput
from opdrift.engine.graph import metrics, operators
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import Graph, Sample, copied, digest
from opdrift.engine.protocol import Device, Run

_ON_HOST = "this machine's run of the same .pte"


@dataclass(frozen=True)
class Comparison:
    method: str
    graph: Graph
    """The exported one."""
    samples: Iterable[Sample]
    precision: Precision
    tolerances: Tolerances
    device: Device
    exchange: Exchange
    side: Literal["board", "target"]
    """What the bundle calls the device's outputs. A vendor's runner is part of the target."""
    host: HostRuntime | None = None
    given: Graph | None = None
    """What the backend was given, if the bundle has the simulator's outputs for it."""
    consecutive: bool = False
    """Whether the device has carried its state from one sample to the next."""
    own_build: bool = True
    """Whether it ran the simulator's program, and so must agree with that but for rounding."""


@dataclass(frozen=True)
class _Figures:
    """The SQNRs of one output on one sample."""

    sample: int
    overall: float
    """The device against PyTorch."""
    own: dict[str, float]
    """The device against each witness."""
    theirs: dict[str, float]
    """Each witness against PyTorch."""
    as_given: float
    """The device against the graph that the backend was given."""
    drawn: bool
    """Whether random numbers explain any difference."""
    misses: list[Miss]


def judged(report: Report, comparison: Comparison, evidence: ArtifactWriter, progress: Progress) -> Report:
    """The report with the `runtime` stage as the device shows it."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        judge = _Outputs(comparison, report.executed_on, evidence, Path(scratch))
        for index, sample in enumerate(comparison.samples):
            progress("runtime", f"running sample {index} on {comparison.device.name}")
            try:
                judge.add(index, sample)
            except DeviceFailed as failure:
                return reporting.with_failure(report, failure, index)
        return judge.added_to(report, progress)


class _Outputs:
    def __init__(self, comparison: Comparison, simulator: str, evidence: ArtifactWriter, scratch: Path) -> None:
        self._comparison, self._evidence, self._scratch = comparison, evidence, scratch
        self._device, self._count = comparison.device, 0
        self._simulation = comparison.given and (self._device.simulation or f"the simulation on the {simulator}")
        random = operators.random_outputs(comparison.graph)
        redrawn: dict[Stage, frozenset[int]] = {"backend": random, "runtime": random}
        self._judge = OutputJudge(comparison.graph, comparison.precision, comparison.tolerances, redrawn)
        self._graphs = {"model": comparison.graph, "given": comparison.given or comparison.graph}
        self._limit = self._coarsest = self._judge.limit
        self._host_problem = comparison.host and comparison.host.obstacle
        self._figures: dict[int, list[_Figures]] = {number: [] for number in comparison.exchange.written}

    def add(self, index: int, sample: Sample) -> None:
        comparison, group = self._comparison, f"sample-{index}"
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            buffers = self._buffers(self._device.run(index, sample, Path(folder)))
        pytorch, host = self._called("model", sample), self._on_host(index, sample)
        given = self._called("given", sample) if comparison.given else pytorch
        # Hypotheses go through the samples again and again. A view would be saved with all of its base.
        torch.save(Observed(copied(sample), copied(pytorch), buffers), self._scratch / group)
        kept = self._evidence.kept(group) if self._simulation else {f"input.{n}": v for n, v in enumerate(sample)}
        actuals, nearest, twins = list(given), list(pytorch), list(pytorch)
        witnesses: dict[int, dict[str, Any]] = {}
        for number in self._figures:
            port, expected = comparison.exchange.outputs[number], metrics.as_tensor(pytorch[number])
            actuals[number] = actual = encoding.decoded(buffers[number], port, expected.shape)
            nearest[number] = self._despite_rounding(buffers[number], expected, actual)
            witnesses[number] = {_ON_HOST: encoding.decoded(host[number], port, expected.shape)} if host else {}
            if self._simulation:
                witnesses[number][self._simulation] = kept.get(f"output.{number}.target")
            twin = witnesses[number].get(self._simulation if self._simulation and comparison.own_build else _ON_HOST)
            twins[number] = nearest[number] if twin is None else twin
            kept |= {f"output.{number}.pytorch": expected, f"output.{number}.{comparison.side}": actual}
        stages: Outputs = {"quantize": given if comparison.own_build else pytorch, "backend": twins, "runtime": nearest}
        alike = self._judge.without_draws(sample, pytorch, stages)
        misses = self._judge.judge(index, sample, digest(sample), pytorch, alike)
        for number, rows in self._figures.items():
            expected, actual = metrics.as_tensor(pytorch[number]), actuals[number]
            own = {name: _sqnr(value, actual) for name, value in witnesses[number].items()}
            theirs = {name: _sqnr(expected, value) for name, value in witnesses[number].items()}
            wrong = [miss for miss in misses if miss.output == number]
            drawn = number in self._judge.noisy and not wrong
            rows.append(
                _Figures(index, _sqnr(expected, actual), own, theirs, _sqnr(given[number], actual), drawn, wrong)
            )
        self._evidence.tensors(group, kept)
        if self._evidence.gatherer:
            self._evidence.gatherer.results(index, sample, given, actuals)
        self._count += 1

    def added_to(self, report: Report, progress: Progress) -> Report:
        method, before = self._comparison.method, report.findings
        faults = self._faults(any(finding.stage != "export" for finding in before), progress)
        quantized = {output.index: output.quantized_sqnr_db for output in report.outputs}
        outputs = tuple(
            OutputQuality(
                number,
                min((row.drawn, row.overall) for row in rows)[1],
                quantized.get(number),
                method,
                RANDOM if all(row.drawn for row in rows) else None,
            )
            for number, rows in self._figures.items()
        )
        rows = [row for listed in self._figures.values() for row in listed]
        overall = min(row.overall for row in rows)
        own = min(row.own[self._simulation] for row in rows) if self._simulation else overall
        if random := self._judge.unjudged("runtime"):
            report = noted(report, f"Random by design, and so not judged: output {', '.join(map(str, random))}.")
        if self._coarsest < self._limit:
            reason = (
                f"the log's six decimals prove only {max(self._coarsest, 0):.0f} of the {self._limit:g} dB asked for"
            )
            report = lacking(report, Gap(reason, serial_outputs.EXACTLY))
        if self._host_problem:
            report = noted(report, f"The .pte was run only on the board. Here it {self._host_problem}.")
        return replace(
            reporting.with_faults(report, faults, method, {}, self._evidence),
            samples=self._count,
            outputs=outputs,
            stages=(*(s for s in report.stages if s.stage != "runtime"), StageQuality("runtime", overall, own)),
            not_checked=tuple(stage for stage in report.not_checked if stage != "runtime"),
            notes=(*report.notes, self._note(rows)),
            # Findings that the simulator shows can be fixed on it.
            on_device=self._comparison.side == "board" and bool(faults or not before or not self._simulation),
        )

    def _called(self, side: str, sample: Sample) -> list[Any]:
        run = Interpreter(self._graphs[side])
        values = run.run(sample, wanted=())
        self._graphs[side] = run.after(values) if self._comparison.consecutive else run.graph
        return run.outputs(values)

    def _despite_rounding(self, buffer: RawOutput, expected: torch.Tensor, actual: torch.Tensor | None) -> torch.Tensor:
        """Of the values that print as these did, the nearest to PyTorch's. What cannot be read gets another shape."""
        if actual is None:
            return torch.zeros(*expected.shape, 0)
        if not (step := buffer.resolution):
            return actual
        # Right values that are printed so keep this much. A float's last bit can tip each to its other neighbour.
        ceiling = _sqnr(expected, (expected.double() / step).round() * step) - CLEARLY_BETTER_DB
        self._coarsest = min(self._coarsest, ceiling)
        return expected.to(actual.dtype).clamp(actual - step / 2, actual + step / 2)

    def _buffers(self, run: Run) -> dict[int, RawOutput]:
        outputs = {number: run.outputs[number] for number in self._figures}
        return {
            n: each if isinstance(each, RawOutput) else RawOutput.of(metrics.as_tensor(each))
            for n, each in outputs.items()
        }

    def _on_host(self, index: int, sample: Sample) -> dict[int, RawOutput]:
        if self._comparison.host is None or self._host_problem:
            return {}
        try:
            return self._buffers(self._comparison.host.run(index, sample, self._scratch))
        except DeviceFailed as failure:
            self._host_problem = f"failed ({failure.__cause__})"
            for row in (row for rows in self._figures.values() for row in rows):
                del row.own[_ON_HOST], row.theirs[_ON_HOST]
            return {}

    def _observe(self, index: int) -> Observed:
        seen: Observed = torch.load(self._scratch / f"sample-{index}", weights_only=False)
        return seen

    def _rerun(self, inputs: Sequence[Any]) -> Sequence[Any] | None:
        run = Interpreter(self._comparison.graph)
        try:
            return run.outputs(run.run(inputs, wanted=()))
        except (RuntimeError, IndexError, ValueError):  # made-up inputs need not be valid ones
            return None

    def _faults(self, found_before: bool, progress: Progress) -> list[Fault]:
        for lost, _ in self._judge.lost_channels():
            self._figures[lost.output][lost.sample].misses.append(lost)
        faults, covered = [], set()
        for number, listed in sorted(self._figures.items(), key=lambda item: min(row.overall for row in item[1])):
            # What the device shares with the simulator or with the quantized graph is in those findings.
            new = (row for row in listed if not (found_before and self._is_shared(row)))
            missed = [(miss, row) for row in new for miss in row.misses]
            wrong = [(miss, row) for miss, row in missed if miss.part.most_db == math.inf]
            if missed and not (wrong or found_before):
                faults.append(self._part_fault(*missed[0]))
            if wrong and number not in covered:
                progress("runtime", f"testing hypotheses on output {number}")
                miss, worst = min(wrong, key=lambda pair: (pair[1].overall, pair[0].simulated))
                # What explains a misread output need not restore it to a float's last bits.
                enough = min(miss.limit, max(Tolerances.min_sqnr, worst.overall + PREDICTS_DB))
                exchange = self._comparison.exchange
                output = WrongOutput(number, worst.sample, self._count, self._observe, exchange, enough, self._rerun)
                explanation = symptoms.explain(output)
                covered.add(explanation and explanation.covers)
                faults.append(self._fault(output, worst, miss, explanation))
        return faults

    def _is_shared(self, row: _Figures) -> bool:
        alike = bool(self._simulation) and max(row.own[self._simulation or ""], row.as_given) >= self._limit
        return alike and not any(miss.simulated for miss in row.misses)

    def _part_fault(self, miss: Miss, row: _Figures) -> Fault:
        summary = f"From {self._device.name}, {miss.name} keeps {miss.sqnr_db:.1f} dB against PyTorch."
        evidence = (f"The whole output keeps {decibels(row.overall)}, since its large values carry that figure.",)
        return replace(miss.unlocated(), stage="runtime", summary=summary, evidence=evidence)

    def _fault(self, output: WrongOutput, worst: _Figures, miss: Miss, explanation: Explanation | None) -> Fault:
        seen, number, name = self._observe(worst.sample), output.number, self._device.name
        expected, actual = output.expected(seen), output.read(seen)
        port, buffer = output.exchange.outputs[number], seen.buffers[number]
        summary = f"Output {number} of {name} is wrong: {decibels(worst.overall)} against PyTorch."
        evidence = explanation.evidence if explanation else ()
        if miss.simulated:
            evidence += (
                f"It agrees with a run of its program here to {miss.sqnr_db:.1f} dB; rounding leaves {miss.limit:g}.",
            )
        if actual is None and explanation is None:
            width = encoding.dtype_of(port).itemsize
            wanted = f"{port.dtype} {list(expected.shape)}, {expected.numel() * width:,} bytes"
            size = f"{len(buffer.data):,} bytes" if buffer.shape is None else f"the shape {list(buffer.shape)}"
            summary = f"Output {number} of {name} has {size}, but should be {wanted}."
            if buffer.file and len(buffer.data) not in (expected.numel() * width for width in (1, 2, 4, 8)):
                raise BadInput(
                    f"{buffer.file}: has {size}, but output {number} is {wanted}. "
                    "Check that it is whole, and that it comes from this model and these samples."
                )
            evidence = (f"If it has another type, say so with --stored output{number}=DTYPE.",)
        elif not explanation and port.scale is None and port.dtype in INTEGERS and expected.is_floating_point():
            evidence = (f"It is {port.dtype} with no stated scale, and no scale brings it near PyTorch's values.",)
        if worst.overall <= -MAX_SQNR and actual is not None and not actual.isfinite().all():
            evidence += (f"It holds {int((~actual.isfinite()).sum()):,} NaN or infinite values.",)
        if output.exchange.stateful and buffer.file and worst.sample:
            evidence += ("The model has state. Each sample is judged from the initial one, so the board must reload.",)
        if buffer.logged and explanation and explanation.cause == "constant" and self._count > 1:
            raise BadInput(
                f"{buffer.file}: every run has the same output {number}. Arm's runner runs only the first sample of "
                "its .bpte, so each sample needs a .bpte of its own, as --runner's {bpte} gives. Or compare one sample."
            )
        if buffer.file:
            evidence += (f"Read from {buffer.file.name}, sample {worst.sample}.",)
        if explanation or actual is not None:  # what could not be read accuses no side
            evidence += self._side(worst, miss, explained=bool(explanation))
        mismatch = None if actual is None else Mismatch(expected, actual)
        deviation = None if actual is None else metrics.distance(expected, actual)
        summary, cause = (explanation.summary, explanation.cause) if explanation else (summary, None)
        return Fault("runtime", (), summary, deviation, worst.sample, mismatch, cause, evidence)

    def _side(self, worst: _Figures, miss: Miss, explained: bool) -> tuple[str, ...]:
        """What the witnesses say of an output that is wrong."""
        device, simulation = self._device, self._simulation
        agrees = {name for name, own in worst.own.items() if own >= miss.limit}
        right = {name for name, theirs in worst.theirs.items() if theirs >= min(self._limit, miss.limit)} - agrees
        said = [f"Against PyTorch, {name}: {decibels(theirs)}." for name, theirs in worst.theirs.items()]
        if simulation in agrees:
            said.append(f"The simulation gives much the same as {device.name}, so small errors add up.")
        elif _ON_HOST in right:
            said.append(f"The .pte is right here, so the fault lies on the board's side: in {Device.between}.")
        elif (_ON_HOST in agrees or isinstance(device, HostRuntime)) and simulation in right:
            said.append(
                "The .pte is wrong on this machine, and opdrift's own lowering is right. So the fault lies in how the "
                ".pte was built: its weights, calibration, passes or backend. `opdrift run` checks an export script."
            )
        elif _ON_HOST in agrees:
            said.append("The .pte gives the same here, so the fault lies in the .pte, not on the board's side.")
        elif simulation in right:
            said.append(f"The difference arises after {device.simulation or 'the simulation'}: in {device.between}.")
        elif said:
            said.append("That is wrong too, but in another way, so there may be two faults.")
        if not simulation and not explained and _ON_HOST not in right:
            said.append("No stage is ruled out. With --target, opdrift checks each operator on a simulator.")
        if isinstance(device, ReturnedOutputs) and not explained and not agrees:
            said.append("This assumes that the board ran on these very samples. --write-inputs gives them as files.")
        return tuple(said)

    def _note(self, rows: Sequence[_Figures]) -> str:
        device, overall = self._device, min(row.overall for row in rows)
        own = {name: min(row.own[name] for row in rows) for name in rows[0].own}
        against = "".join(f"; against {name}: {decibels(sqnr)}" for name, sqnr in own.items())
        note = f"The outputs of {device.name} against PyTorch: {decibels(overall)}{against}."
        if self._simulation and min(row.theirs[self._simulation] for row in rows) < self._limit:
            if overall >= self._limit:
                simulation = device.simulation or "the simulation"
                return f"{note} So on these samples {device.name} does not share the error of {simulation}."
            if own[self._simulation] >= self._limit:
                return f"{note} So {device.name} shares the simulation's error, which arises before it runs."
        return note


def _sqnr(expected: torch.Tensor | None, actual: torch.Tensor | None) -> float:
    return -MAX_SQNR if expected is None or actual is None else metrics.sqnr(expected, actual)
