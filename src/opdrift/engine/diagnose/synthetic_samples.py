"""Checks of samples that opdrift makes up, for the sizes and branches that the user's do not reach."""

import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from opdrift.core.failure import Failure
from opdrift.core.isolation import Died, isolated
from opdrift.core.report import Gap
from opdrift.engine.diagnose import blame, narrowing
from opdrift.engine.diagnose.case import Case, Fault
from opdrift.engine.diagnose.ladder import Ladder
from opdrift.engine.diagnose.output_judge import Miss, OutputJudge, Precision
from opdrift.engine.execute.executor import SessionRequest
from opdrift.engine.graph import operators
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import Sample, digest

T = TypeVar("T")


@dataclass
class SyntheticChecks:
    """What such samples have added to a diagnosis."""

    faults: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)


def faults_on(
    case: Case, sample: Sample, known: Sequence[Fault], where: str, glance: bool = False
) -> list[Fault] | Failure:
    """The faults that are not known yet, or how a plain run fails. Raises `Died` if time or memory ran out.

    At a `glance`, operators are compared only if an output is wrong.
    """
    trial = replace(case.alone(sample), stand_ins=frozenset([0]))
    blamed = {name for fault in known for each in (fault, *fault.others) for name in each.ids or [""]}

    def checked() -> list[Fault]:
        if (miss := _miss(trial, sample) if glance else None) is None and glance:
            return []
        ladder = Ladder.of_samples(trial)
        new = blame.merged(case.recording, [fault for fault in ladder.faults() if blamed.isdisjoint(fault.ids or [""])])
        new[:1] = (narrowing.narrowed(trial, fault) if fault.stage == "backend" else fault for fault in new[:1])
        miss = None if known else miss or ladder.judge.worst(simulated=False)
        return list(map(ladder.explained, new)) or ([miss.unlocated()] if miss else [])

    if not isinstance(found := _tried(checked, case), Failure):
        return [replace(fault, sample=None, evidence=(where, *fault.evidence)) for fault in found]
    if not is_valid(case, sample):
        raise Died("PyTorch rejects the sample that opdrift made up for it")
    if failure := failure_on(case, sample):
        return failure
    if not any(partition.interior for partition in case.recording.partitions):
        raise Died(f"a plain run works, but comparing it failed ({found.reason})")
    # It was only watching that failed, so the boundaries are all there is to judge.
    return faults_on(replace(case, recording=case.recording.without_interiors()), sample, known, where, glance)


def failure_on(case: Case, sample: Sample) -> Failure | None:
    """How a plain run fails."""
    failure = _tried(lambda: case.executor.run_plainly(case.recording, sample), case)
    if failure and failure.internal:
        raise Died(f"opdrift itself failed ({failure.reason})")
    return failure


def is_valid(case: Case, sample: Sample) -> bool:
    try:
        Interpreter(case.recording.exported).run(sample, wanted=())
    except Exception:  # made-up inputs need not be valid ones
        return False
    return True


def _miss(case: Case, sample: Sample) -> Miss | None:
    """The shipped files against the graph that the backend was given, since no one calibrated for this sample."""
    graph = case.recording.reference
    if (shipped := case.executor.open(SessionRequest(case.recording)).shipped(0, sample, fresh=True)) is None:
        return None
    run, precision = Interpreter(graph), Precision.of(graph, case.executor.simulators.arithmetic)
    judge = OutputJudge(graph, precision, case.tolerances, {"runtime": operators.random_outputs(graph)})
    expected = run.outputs(run.run(sample, wanted=()))
    judge.judge(0, sample, digest(sample), expected, judge.without_draws(sample, expected, {"runtime": shipped}))
    return judge.worst(simulated=False)


def _tried(experiment: Callable[[], T], case: Case) -> T | Failure:
    """Raises `Died` if time or memory ran out, which says nothing about the model."""

    def guarded() -> T | Failure:
        try:
            return experiment()
        except (Exception, SystemExit) as error:
            return Failure.of(error)

    try:
        return isolated(guarded, case.experiment_seconds)
    except Died as death:
        if death.status in (None, -signal.SIGKILL):
            raise
        return Failure(str(death))
