"""Holds the board's outputs against PyTorch's, and against this machine's, to say on which side a fault lies."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch
from torch.utils import _pytree as pytree

from opdrift import lowering
from opdrift.board import encoding, symptoms
from opdrift.board.encoding import Buffer
from opdrift.board.interface import INTEGERS
from opdrift.board.sides import ON_HOST, Figures, Sides
from opdrift.board.trial import HOST, PYTORCH, Trial, tensors_file
from opdrift.board.wrong_output import Explanation, Observed, WrongOutput
from opdrift.diagnosis import device_stage, metrics
from opdrift.diagnosis.case import Fault, Mismatch
from opdrift.diagnosis.evidence import Evidence
from opdrift.errors import BadInput
from opdrift.inputs import archive
from opdrift.render.words import decibels
from opdrift.report import MAX_SQNR, Finding, OutputQuality, Report, StageQuality
from opdrift.worker.messages import Progress


class Judgement:
    def __init__(self, trial: Trial, progress: Progress) -> None:
        self._trial, self._limit = trial, trial.job.tolerances.min_sqnr
        self._evidence, self._progress = Evidence(trial.job.folder), progress
        self._sides = Sides(trial)
        self._board, self._simulation = self._sides.board, self._sides.simulation
        self._figures: dict[int, list[Figures]] = {number: [] for number in trial.exchange.written}
        for index in range(trial.samples):
            progress("runtime", f"comparing the outputs of sample {index + 1}")
            self._add(index)

    def added_to(self, report: Report) -> Report:
        findings: list[Finding] = []
        method = self._trial.method
        earlier = (f for f in report.findings if f.stage != "export" and all(n.method == method for n in f.nodes))
        for fault in self._faults(found_before=any(earlier)):
            number = len(report.findings) + len(findings) + 1
            tensors = self._evidence.mismatch(number, fault.mismatch) if fault.mismatch else None
            findings.append(fault.finding(method, {}, tensors))
        quantized = {output.index: output.quantized_sqnr_db for output in report.outputs if output.method == method}
        outputs = tuple(
            OutputQuality(number, min(row.overall for row in rows), quantized.get(number), method)
            for number, rows in self._figures.items()
        )
        overall = min(output.sqnr_db for output in outputs)
        rows = [row for listed in self._figures.values() for row in listed]
        own = min(row.own[self._simulation] for row in rows) if self._simulation else overall
        everything = (*report.findings, *findings)
        return replace(
            report,
            verdict="error" if report.verdict == "error" else "diverged" if everything else "clean",
            findings=everything,
            outputs=(*outputs, *(output for output in report.outputs if output.method != method)),
            stages=(*(s for s in report.stages if s.stage != "runtime"), StageQuality("runtime", overall, own)),
            not_checked=tuple(stage for stage in report.not_checked if stage != "runtime"),
            notes=(*report.notes, self._sides.note(rows)),
            on_device=bool(findings) or not everything or not self._simulation,
        )

    def _observe(self, index: int) -> Observed:
        inputs, pytorch = torch.load(tensors_file(self._trial.scratch, PYTORCH, index))
        if not self._trial.places:
            return Observed(inputs, pytorch, self._on_host(index))
        return Observed(inputs, pytorch, {n: encoding.read(place) for n, place in self._trial.places[index].items()})

    def _on_host(self, index: int) -> dict[int, Buffer]:
        outputs = torch.load(tensors_file(self._trial.scratch, HOST, index))
        return {number: Buffer.of(metrics.as_tensor(outputs[number])) for number in self._figures}

    def _add(self, index: int) -> None:
        trial, seen, group = self._trial, self._observe(index), f"{self._trial.prefix}sample-{index}"
        kept = {f"input.{number}": value for number, value in enumerate(seen.inputs)}
        if self._simulation:
            kept = safetensors.torch.load((trial.job.folder / f"tensors/{group}.safetensors").read_bytes())
        host = self._on_host(index) if trial.places and trial.on_host else {}
        for number, rows in self._figures.items():
            port, expected = trial.exchange.outputs[number], metrics.as_tensor(seen.pytorch[number])
            actual = encoding.decoded(seen.buffers[number], port, expected.shape)
            witnesses = {ON_HOST: encoding.decoded(host[number], port, expected.shape)} if host else {}
            if self._simulation:
                witnesses[self._simulation] = kept.get(f"output.{number}.target")
            own = {name: _sqnr(value, actual) for name, value in witnesses.items()}
            theirs = {name: _sqnr(expected, value) for name, value in witnesses.items()}
            rows.append(Figures(index, _sqnr(expected, actual), own, theirs))
            kept |= {f"output.{number}.pytorch": expected, f"output.{number}.board": actual}
        self._evidence.tensors(group, kept)

    def _faults(self, found_before: bool) -> list[Fault]:
        faults, covered = [], set()
        for number, rows in sorted(self._figures.items(), key=lambda item: min(row.overall for row in item[1])):
            wrong = [row for row in rows if row.overall < self._limit]
            if self._simulation and found_before:  # what the simulation shares is in the check's findings
                wrong = [r for r in wrong if device_stage.is_own_fault(r.own[self._simulation], r.overall, self._limit)]
            if wrong and number not in covered:
                self._progress("runtime", f"testing hypotheses on output {number}")
                worst, trial = min(wrong, key=lambda row: row.overall), self._trial
                output = WrongOutput(
                    number, worst.sample, trial.samples, self._observe, trial.exchange, self._limit, self._rerun
                )
                explanation = symptoms.explain(output)
                covered.add(explanation and explanation.covers)
                faults.append(self._fault(output, worst, explanation))
        return faults

    def _fault(self, output: WrongOutput, worst: Figures, explanation: Explanation | None) -> Fault:
        seen, number = self._observe(worst.sample), output.number
        expected, actual = output.expected(seen), output.read(seen)
        port, buffer = self._trial.exchange.outputs[number], seen.buffers[number]
        summary = f"Output {number} of {self._board} is wrong: {decibels(worst.overall)} against PyTorch."
        evidence = explanation.evidence if explanation else ()
        if actual is None and explanation is None:
            wanted = (
                f"{port.dtype} {list(expected.shape)}, {expected.numel() * encoding.dtype_of(port).itemsize:,} bytes"
            )
            size = f"{len(buffer.data):,} bytes" if buffer.shape is None else f"the shape {list(buffer.shape)}"
            summary = f"Output {number} of {self._board} has {size}, but should be {wanted}."
            if self._trial.places and len(buffer.data) not in (expected.numel() * width for width in (1, 2, 4, 8)):
                raise BadInput(
                    f"{self._trial.places[worst.sample][number].file}: has {size}, but output {number} is {wanted}. "
                    "Check that it is whole, and that it comes from this model and these samples."
                )
            evidence = (f"If it has another type, say so with --stored output{number}=DTYPE.",)
        elif not explanation and port.scale is None and port.dtype in INTEGERS and expected.is_floating_point():
            evidence = (f"It is {port.dtype} with no stated scale, and no scale brings it near PyTorch's values.",)
        if explanation:
            summary = explanation.summary
        if worst.overall <= -MAX_SQNR and actual is not None and not actual.isfinite().all():
            evidence += (f"It holds {int((~actual.isfinite()).sum()):,} NaN or infinite values.",)
        if self._trial.exchange.stateful and self._trial.places and worst.sample:
            evidence += ("The model has state. Each sample is judged from the initial one, so the board must reload.",)
        if self._trial.places:
            evidence += (f"Read from {self._trial.places[worst.sample][number].file.name}, sample {worst.sample}.",)
        mismatch = None if actual is None else Mismatch(expected, actual)
        deviation = None if actual is None else metrics.distance(expected, actual)
        cause = explanation.cause if explanation else None
        if explanation or actual is not None:  # what could not be read accuses no side
            evidence += self._sides.of(worst, explained=bool(explanation))
        return Fault("runtime", (), summary, deviation, worst.sample, mismatch, cause, evidence)

    @functools.cached_property
    def _program(self) -> Any:
        return archive.from_archive(self._trial.program)

    def _rerun(self, inputs: Sequence[Any]) -> Sequence[Any] | None:
        try:
            module = self._program.module(check_guards=False)
            reset = lowering.state_keeper(dict(module.named_buffers()))
            args, kwargs = lowering.arguments(self._program, tuple(inputs))
            with torch.no_grad():
                outputs = pytree.tree_map_only(torch.Tensor, torch.clone, module(*args, **kwargs))
            reset()
        except (BadInput, RuntimeError, IndexError, ValueError):  # made-up inputs need not be valid ones
            return None
        return list(pytree.tree_leaves(outputs))


def _sqnr(expected: torch.Tensor | None, actual: torch.Tensor | None) -> float:
    return -MAX_SQNR if expected is None or actual is None else metrics.sqnr(expected, actual)
