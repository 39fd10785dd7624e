"""Tries many cases in one lowering. Whatever looks wrong or crashes there is tried again on its own."""

import math
import pickle
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from opdrift.core import targets
from opdrift.core.job import Job
from opdrift.core.progress import Progress
from opdrift.core.recipe import Recipe
from opdrift.core.report import Operator
from opdrift.core.survey import Neighbours, Planned, Symptom, Trial, is_of_any_operator
from opdrift.engine.diagnose import blame, coverage
from opdrift.engine.diagnose.case import Fault
from opdrift.engine.diagnose.ladder import Ladder
from opdrift.engine.graph import extract, metrics, operators
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import mapped
from opdrift.engine.graph.quantization import is_quantized
from opdrift.engine.lower.lowerer import Lowerer
from opdrift.engine.remedy.subgraph import Subgraph
from opdrift.engine.remedy.subgraph_runner import Crash, SubgraphRunner
from opdrift.engine.survey import neighbours, suspects

_LEAST_HALF = 3
"""Suspects that make smaller halves go straight to single cases."""


def subgraph_of(planned: Planned, recipe: Recipe, place: Neighbours | None = None) -> Subgraph | None:
    """The case as the target takes it; None if the sample does not fit there."""
    sample = pickle.loads(planned.drawn.subgraph)
    return neighbours.placed(sample, place or planned.neighbours, targets.halves_model(recipe))


@dataclass(frozen=True)
class _Failed:
    crash: Crash
    plainly: bool
    """Whether it is known to fail without opdrift's watching too."""


class Trials:
    def __init__(self, job: Job, progress: Progress) -> None:
        self._job, self._progress = job, progress
        self._subgraph_runner = SubgraphRunner(Lowerer(job.recipe), job)
        self._on_cpu = SubgraphRunner(Lowerer(Recipe(targets.PORTABLE, "fp32")), job)

    def of(self, batch: Sequence[Planned]) -> list[Trial | None]:
        """None for a sample that does not fit between its neighbours."""
        self._progress("backend", "trying the backend on a trivial model")
        self._subgraph_runner.warm_up()
        subgraphs = {n: own for n, planned in enumerate(batch) if (own := subgraph_of(planned, self._job.recipe))}
        found, waiting = dict[int, Trial](), sorted(subgraphs, key=lambda number: batch[number].company)
        while waiting:
            # Groups of equal size spare the lowering of a small rest.
            count = math.ceil(len(waiting) / max(1, round(len(waiting) / batch[waiting[0]].company)))
            found |= self._together({number: subgraphs[number] for number in waiting[:count]})
            del waiting[:count]
        found |= {n: self._examined(batch[n], own) for n, own in subgraphs.items() if n not in found}
        return [found.get(number) for number in range(len(batch))]

    def _together(self, subgraphs: Mapping[int, Subgraph]) -> dict[int, Trial]:
        """The results that need no second look."""
        if len(subgraphs) < 2:
            return {}
        result = self._tried(subgraphs)
        if not isinstance(result, _Failed):
            return {n: trial for n, trial in result.items() if trial.verdict not in ("wrong", "unconfirmed")}
        named = [n for n in subgraphs if any(name.startswith(_prefix(n)) for name in result.crash.hint)]
        suspected = named or list(subgraphs)
        half = len(suspected) // 2
        halves = [suspected[:half], suspected[half:]] if half >= _LEAST_HALF else []
        parts = [[n for n in subgraphs if n not in suspected], *halves]
        return {n: trial for part in parts for n, trial in self._together({n: subgraphs[n] for n in part}).items()}

    def _examined(self, planned: Planned, subgraph: Subgraph) -> Trial:
        trial = self._alone(planned, subgraph)
        if trial.symptom is None or planned.neighbours == "alone":
            return trial
        bare = subgraph_of(planned, self._job.recipe, "alone")
        if bare and (without := self._alone(planned, bare)).verdict == trial.verdict:
            return replace(trial, symptom=without.symptom)
        op = (
            "" if is_of_any_operator(planned.neighbours, trial.symptom.sign == "backend overflow") else trial.symptom.op
        )
        return replace(trial, symptom=Symptom(op, planned.neighbours, trial.symptom.sign))

    def _alone(self, planned: Planned, subgraph: Subgraph) -> Trial:
        result = self._tried({0: subgraph})
        if not isinstance(result, _Failed):
            return result[0]
        self._progress("backend", "repeating a failure without watching")
        crash = result.crash if result.plainly else self._subgraph_runner.crash(subgraph)
        if crash is None:
            return Trial("unconfirmed", f"It fails only while opdrift compares it: {result.crash.reason}")
        if crash.ours:
            return Trial("unsupported" if crash.unexported else "unconfirmed", crash.reason)
        if not crash.in_backend and self._fails_without_backend(planned, subgraph, crash):
            return Trial("unsupported", crash.reason)
        op = _subject(subgraph)
        # A pass or a quantizer that raises the same error has one fault, whichever operator leads it there.
        sign = f"{crash.inside.name if crash.inside else ''} {'' if crash.killed else crash.skeleton}"
        return Trial(
            "crashed", crash.reason, op, Symptom("" if crash.inside or crash.quantizing else op, "alone", sign)
        )

    def _fails_without_backend(self, planned: Planned, subgraph: Subgraph, crash: Crash) -> bool:
        if crash.raised and not set(planned.drawn.lacking).isdisjoint(re.findall(r"\w+", crash.reason)):
            return True
        if not self._subgraph_runner.lowerer.backend.delegates:
            return crash.raised
        self._progress("runtime", "trying a failed case without the backend")
        if (on_cpu := self._on_cpu.crash(subgraph)) is None:
            return False
        # That the CPU lacks a kernel excuses neither an abort nor a hang.
        return crash.raised or crash.like(on_cpu)

    def _tried(self, subgraphs: Mapping[int, Subgraph]) -> dict[int, Trial] | _Failed:
        self._progress("backend", f"lowering {len(subgraphs)} case(s)")
        result = self._subgraph_runner.attempted(partial(self._observed, subgraphs))
        if isinstance(result, Crash):
            return _Failed(result, plainly=result.raised)
        return result

    def _observed(self, subgraphs: Mapping[int, Subgraph]) -> dict[int, Trial] | _Failed:
        graphs = [extract.with_prefix(own.graph, _prefix(number)) for number, own in subgraphs.items()]
        whole = Subgraph(extract.side_by_side(graphs), tuple(v for own in subgraphs.values() for v in own.sample))
        case = self._subgraph_runner.case(whole)
        try:
            ladder = Ladder.of_samples(case)
            ladder.waive(lambda output: True)  # the outputs' figures tell that, without a search for the scale
            faults = [fault for fault in ladder.faults() if fault.stage != "quantize"]
        except Exception as error:
            if len(subgraphs) == 1:
                case.executor.run_plainly(case.recording, whole.sample)
            return _Failed(replace(Crash.of(error), hint=suspects.of_run(error, case.recording)), plainly=False)
        rows, outputs = coverage.operator_table(case.recording, ladder.backend)[0], iter(ladder.judge.outputs(""))
        found, limit = {}, case.tolerances.min_sqnr
        for number, subgraph in subgraphs.items():
            prefix, own = _prefix(number), [next(outputs) for _ in subgraph.graph.outputs]
            subject = [row for row in rows if row.id.startswith(prefix) and not neighbours.is_neighbour(row.id)]
            seen = [fault for fault in faults if any(name.startswith(prefix) for name in fault.ids or [prefix])]
            quantized = min(
                (each.quantized_sqnr_db for each in own if each.quantized_sqnr_db is not None), default=limit
            )
            if not subject:
                found[number] = Trial("unconfirmed", "Its export has no operator that computes something.")
            elif case.executor.simulators.backend.delegates and not any(row.partitions for row in subject):
                found[number] = Trial("refused", next((row.cpu_reason for row in subject if row.cpu_reason), ""))
            elif seen:
                found[number] = _wrong(ladder, seen[0], subject, explain=len(subgraphs) == 1)
            elif quantized < limit:
                found[number] = Trial("lossy", f"Quantized in PyTorch, it keeps {quantized:.1f} dB.")
            elif (kept := min(each.sqnr_db for each in own)) < limit:
                found[number] = _poor(ladder, subgraph, prefix, kept)
            elif not all(row.compared for row in subject):
                found[number] = Trial("unconfirmed", "Its output is close, but the operator could not be compared.")
            else:
                found[number] = Trial("right")
        return found


def _prefix(number: int) -> str:
    return f"case{number}_"


def _subject(subgraph: Subgraph) -> str:
    graph = subgraph.graph
    own = (
        node for node in graph.calls if operators.is_computing(node, graph) and not neighbours.is_neighbour(node.name)
    )
    return min(own, key=lambda node: operators.is_move(node.target)).target


def _poor(ladder: Ladder, subgraph: Subgraph, prefix: str, kept: float) -> Trial:
    recording = ladder.case.recording
    # Every case is finite in float.
    undefined = any(name.startswith(prefix) for name in blame.undefined(ladder.backend.replay, recording))
    if undefined and is_quantized(recording.reference):
        return Trial("lossy", f"Quantization rounds an input out of the operator's domain. It keeps {kept:.1f} dB.")
    half = ladder.case.executor.simulators.arithmetic.floats == torch.float16
    if half and (rounded := _kept_in_half(subgraph)) < ladder.case.tolerances.min_sqnr:
        return Trial("lossy", f"With inputs and results rounded to float16, PyTorch keeps {rounded:.1f} dB.")
    return Trial("unconfirmed", f"It keeps {kept:.1f} dB, though no operator is wrong on its own.")


def _kept_in_half(subgraph: Subgraph) -> float:
    def rounded(value: Any) -> Any:
        return value.half().to(value.dtype) if torch.is_tensor(value) and value.is_floating_point() else value

    run = Interpreter(subgraph.graph)
    exact, coarse = (run.outputs(run.run(sample)) for sample in (subgraph.sample, mapped(subgraph.sample, rounded)))
    return metrics.worst_sqnr(exact, mapped(coarse, rounded))


def _wrong(ladder: Ladder, fault: Fault, subject: Sequence[Operator], explain: bool) -> Trial:
    if not fault.ids:
        return Trial("unconfirmed", fault.summary)
    fault = ladder.explained(fault) if explain else fault
    own = {row.id for row in subject}
    op = ladder.case.recording.sites[min(fault.ids, key=lambda name: name not in own)].op
    return Trial("wrong", fault.summary, op, Symptom(op, "alone", f"{fault.stage} {fault.cause or ''}"))
