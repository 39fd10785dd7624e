"""A large set of samples: all have their outputs judged, unwatched, and that says which are worth watching."""

import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from operator import length_hint
from typing import Any

from opdrift.core.isolation import Died, mapped
from opdrift.core.progress import Found, Pace, quietly
from opdrift.core.report import MAX_SQNR, Stage
from opdrift.core.thresholds import ALL_WATCHED, ENOUGH_ELEMENTS, SMALL_CHANNEL_DB
from opdrift.core.words import decibels
from opdrift.engine.diagnose import branches, output_parts, selection
from opdrift.engine.diagnose.float_outputs import watches_some
from opdrift.engine.diagnose.ladder import Ladder
from opdrift.engine.diagnose.output_judge import Miss
from opdrift.engine.diagnose.selection import Summary
from opdrift.engine.execute.trace import Trace
from opdrift.engine.graph import metrics
from opdrift.engine.graph.interpreter import Values
from opdrift.engine.graph.ir import Sample, digest
from opdrift.engine.load.samples import picked

_MOST_REMEMBERED = 16_000_000
"""The bytes of outputs that wait in memory, so that a sample that is watched need not run unwatched once more."""
_MOST_CALLS_REMEMBERED = 256
"""In a larger set that saves little, and so many small tensors keep the memory between them from being freed."""
_LONG_SECONDS = 30.0
"""With this much of the pass left, the first wrong output is looked into at once."""


@dataclass(frozen=True)
class _Result:
    """What a sample's runs gave. It comes from a fork."""

    summary: Summary
    exported: list[Any]
    trace: Trace | None
    gathered: tuple[Values, list[Any]] | None
    seconds: float = 0
    harmed: Mapping[tuple[int, str], float] = field(default_factory=dict)
    """The SQNR of each operand of a concatenated output that misses the limit."""


def applies(ladder: Ladder) -> bool:
    """Consecutive calls are all watched, since each starts from the buffers that the one before has left."""
    case = ladder.case
    some = watches_some(case.settings.verify, case.recording.exported, length_hint(case.samples))
    return some and not (case.turns or ladder.keeps_all) and case.executor.runs_unwatched(case.recording)


class Screening:
    def __init__(self, ladder: Ladder) -> None:
        self._ladder, self._case, self.judge = ladder, ladder.case, ladder.judge.for_screening()
        self._summaries: list[Summary] = []
        self._worst: dict[int, tuple[float, bytes, Miss]] = {}
        self._harmed: dict[tuple[int, str], tuple[float, bytes, int]] = {}
        self._operands: dict[tuple[Any, ...], list[tuple[int, output_parts.Part]]] = {}
        self._progress = ladder.case.progress
        self._room = _MOST_REMEMBERED if length_hint(ladder.case.samples) <= _MOST_CALLS_REMEMBERED else 0
        self.shipped: dict[int, list[Any]] = {}
        """The outputs of the first samples."""
        self.seconds = 0.0
        """What the quickest run of the target took."""

    def worth_watching(self) -> list[tuple[int, Sample]]:
        """Judge and record the outputs of all samples, and choose."""
        case, ladder = self._case, self._ladder
        calls, forks = enumerate(case.samples), case.side_by_side * case.executor.forks
        pace = Pace(case.progress, "runtime", "running the target", length_hint(case.samples))
        with closing(mapped(self._run, calls, forks, self._in_fork)) as results:
            for (index, sample), result in pace.over(self._announced(results), self.judge.so_far):
                if isinstance(result, Died):  # here it fails in a way that says where
                    self._in_pytorch(index, sample)
                    ladder.session.watched(index, sample)
                    result = self._run((index, sample))
                self._add(index, sample, result)
        misses = sorted(self._worst.values(), key=lambda worst: worst[:2], reverse=True)
        needed = {*case.stand_ins, *(miss.sample for _, _, miss in misses[:ALL_WATCHED])}
        needed |= self.judge.pooled_samples() | {index for *_, index in sorted(self._harmed.values())[:ALL_WATCHED]}
        return list(picked(case.samples, selection.chosen(self._summaries, needed, self._fewest())))

    def _announced(self, results: Iterator[Any]) -> Iterator[Any]:
        """A hang is put down to the last activity."""
        for index in range(length_hint(self._case.samples)):
            self._case.progress("backend", f"running sample {index} on the target")
            yield next(results)

    def _in_fork(self, cores: int) -> None:
        self._progress = quietly
        self._ladder.session.in_fork(cores)

    def _in_pytorch(self, index: int, sample: Sample) -> list[Any]:
        self._progress("export", f"running sample {index} in PyTorch")
        return self._ladder.float_outputs(index, sample)

    def _run(self, call: tuple[int, Sample]) -> _Result:
        (index, sample), case, ladder = call, self._case, self._ladder
        entered = branches.entered(case.recording.exported, sample)
        summary = Summary(index, digest(sample), selection.form_of(sample), entered, selection.extremes_of(sample))
        if case.until == "quantize":
            return _Result(summary, [], None, None)
        exported, start = self._in_pytorch(index, sample), time.monotonic()
        trace, seconds = ladder.session.unwatched(index, sample), time.monotonic() - start
        summary = replace(summary, qualities=selection.qualities_of(exported, trace.outputs))
        operands = self._operands_of(summary.form, sample) if ladder.quantize else ()
        alike = ((n, part) for n, part in operands if part.mask.shape == exported[n].shape)
        figures = {(n, part.operand): part.sqnr(exported[n], trace.outputs[n]) for n, part in alike}
        harmed = {key: sqnr for key, sqnr in figures.items() if sqnr < case.tolerances.min_sqnr}
        return _Result(summary, exported, trace, ladder.to_gather(sample), seconds, harmed)

    def _operands_of(self, form: tuple[Any, ...], sample: Sample) -> list[tuple[int, output_parts.Part]]:
        """Where they lie in the outputs follows from the inputs' shapes."""
        if form not in self._operands:
            self._operands[form] = output_parts.operands(self._case.recording.exported, sample)
        return self._operands[form]

    def _add(self, index: int, sample: Sample, result: _Result) -> None:
        self._summaries.append(result.summary)
        if (trace := result.trace) is None:
            return
        self.seconds = min(self.seconds or result.seconds, result.seconds)
        stage: Stage = "backend" if trace.shipped is None else "runtime"
        digested, outputs = result.summary.digest, {stage: trace.outputs}
        model, misses = self._ladder.judged(self.judge, index, sample, digested, result.exported, outputs)
        for key, sqnr in result.harmed.items():
            self._harmed[key] = min(self._harmed.get(key, harm := (sqnr, digested, index)), harm)
        if misses and not self._worst and not self._case.settings.goal:
            self._tell(misses[0], sample)
        for miss in misses:
            own = miss.short_db, digested, miss
            self._worst[miss.output] = max(self._worst.get(miss.output, own), own, key=lambda worst: worst[:2])
        values, converted = result.gathered or ({}, None)
        self._ladder.keep(index, sample, True, model, converted, values, trace, digested)
        self._room -= sum(metrics.as_tensor(each).nbytes for each in trace.outputs)
        if trace.shipped is not None and self._room >= 0:
            self.shipped[index] = trace.shipped

    def _tell(self, miss: Miss, sample: Sample) -> None:
        kept = f"keeps {decibels(miss.sqnr_db)}" if miss.sqnr_db > -MAX_SQNR else "is lost"
        self._case.progress("runtime", Found(f"In sample {miss.sample}, {miss.name} {kept}."))
        if self.seconds * (length_hint(self._case.samples) - miss.sample) > _LONG_SECONDS:
            Ladder.of_samples(self._case.alone(sample)).tell()

    def _fewest(self) -> int:
        """Small tensors need many samples to show a bias, and so does a small channel. They cost little too."""
        if any(miss.part.most_db == SMALL_CHANNEL_DB for _, _, miss in self._worst.values()):
            return ALL_WATCHED
        graph = self._case.recording.exported
        elements = sum(spec.nbytes // spec.dtype.itemsize for name in graph.varying if (spec := graph.nodes[name].spec))
        return min(ALL_WATCHED, ENOUGH_ELEMENTS // max(elements, 1))
