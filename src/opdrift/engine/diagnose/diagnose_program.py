"""A program's diagnosis: its calls go up their methods' ladders, and what that finds is narrowed and explained."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from operator import length_hint

from opdrift.core.progress import Pace
from opdrift.core.report import Cost, Gap, Stage
from opdrift.engine.diagnose import (
    blame,
    branches,
    coverage,
    fault_impact,
    goal,
    module_filter,
    narrowing,
    screening,
    sizes,
)
from opdrift.engine.diagnose.artifact_writer import ArtifactWriter
from opdrift.engine.diagnose.cascades import without_followers
from opdrift.engine.diagnose.case import Case, Diagnosis, Fault
from opdrift.engine.diagnose.goal import GoalResult
from opdrift.engine.diagnose.ladder import Ladder
from opdrift.engine.diagnose.noise import sensitivity
from opdrift.engine.diagnose.noise.cost import CostCounter
from opdrift.engine.diagnose.screening import Screening
from opdrift.engine.diagnose.stages import written_inputs
from opdrift.engine.diagnose.state import State
from opdrift.engine.execute.prefetch import Prefetcher
from opdrift.engine.graph import operators, weighted
from opdrift.engine.graph.ir import Graph, Sample
from opdrift.engine.graph.quantization import is_quantized
from opdrift.engine.load import order

# Each costs two more lowerings, so only the worst faults are narrowed.
_MOST_NARROWED = 5
_MOST_EXPLAINED = 20
_MOST_NAMED = 5
_WATCHING = "comparing operators"
_NOT_WEIGHED = "There is no sensitivity analysis: it needs a graph that `prepare_pt2e` has put observers into."


def diagnosed(
    cases: Sequence[Case],
    evidences: Sequence[ArtifactWriter],
    confirmed: Callable[[list[list[Fault]]], None] = lambda _: None,
) -> list[Diagnosis]:
    """The methods of one program, with their calls made in turn. `confirmed` hears of their faults before the rest."""
    gaps = []
    # A runner calls one method.
    carried = all(
        case.executor.carries_state(case.recording) and (case.executor.shows_state or not cases[1:]) for case in cases
    )
    if not carried and any(case.turns and case.recording.exported.state for case in cases):
        gaps.append(no_state(cases[0].executor.name))
        cases = [replace(case, turns=(), original=None) for case in cases]
    cases = [replace(case, recording=module_filter.without_other_taps(case.recording, case.ignored)) for case in cases]
    state, peers = State(cases), dict[object, object]()
    ladders = [Ladder(case, state, peers, evidence) for case, evidence in zip(cases, evidences, strict=True)]
    with ExitStack() as sessions:
        for ladder in ladders:
            sessions.callback(ladder.session.close)
        if any(case.turns for case in cases):
            _in_turn(cases, ladders, state)
        else:
            for ladder in ladders:
                _each_from_fresh_state(ladder)
    goals = [_goal(ladder, evidence) for ladder, evidence in zip(ladders, evidences, strict=True)]
    confirmed(found := [_examined(ladder, state) for ladder in ladders])
    # Through the buffers, a fault in one method can spoil the outputs of another.
    explained = bool(state.changed) and any(found)
    return [
        _diagnosis(case, ladder, faults or ([] if explained else _unexplained(ladder, state)), objective, gaps)
        for case, ladder, faults, objective in zip(cases, ladders, found, goals, strict=True)
    ]


def _in_turn(cases: Sequence[Case], ladders: Sequence[Ladder], state: State) -> None:
    calls, told = order.merged([(case.samples, case.turns) for case in cases]), False
    pace = Pace(cases[0].progress, "backend", _WATCHING, sum(len(case.turns) for case in cases), "calls")
    for number, index, sample, fresh in pace.over(calls, ladders[0].judge.so_far):
        if fresh:
            state.reset()
        ladders[number].add(index, sample, fresh)
        state.note_changes()
        told = told or ladders[number].tell()


def _each_from_fresh_state(ladder: Ladder) -> None:
    case, told = ladder.case, False
    screen = Screening(ladder) if screening.applies(ladder) else None
    calls = screen.worth_watching() if screen else _Numbered(case.samples)
    ahead = Prefetcher(ladder.session, calls, case.side_by_side, screen.shipped if screen else {})
    if case.executor.resumes and case.settings.repeat == 1:
        ladder.trace, ahead.seconds = ahead.trace, screen.seconds if screen else 0
    with closing(ahead):
        for index, sample in Pace(case.progress, "backend", _WATCHING, length_hint(calls)).over(
            calls, ladder.judge.so_far
        ):
            ladder.add(index, sample, fresh=True, keep=not screen)
            told = told or ladder.tell()
    if screen:
        ladder.judge.include(screen.judge)


@dataclass(frozen=True)
class _Numbered:
    """Like the samples, it can be read more than once."""

    samples: Iterable[Sample]

    def __iter__(self) -> Iterator[tuple[int, Sample]]:
        return enumerate(self.samples)

    def __length_hint__(self) -> int:
        return length_hint(self.samples)


def no_state(executor: str) -> Gap:
    way_out = (
        "Check consecutive calls on a simulator, or of one method with a runner that makes them. "
        "If each of your calls starts from fresh state, give --no-sequence."
    )
    return Gap(f"the model has state, and each call on the {executor} starts from its initial one", way_out)


def _goal(ladder: Ladder, evidence: ArtifactWriter) -> GoalResult:
    found = goal.judged(ladder.case, evidence, ladder.samples, ladder.predictions)
    # Where a language model misses its goal, its own analysis says why, and one of single scales adds nothing.
    if found.limits and ladder.case.settings.goal and (not found.misses or _weighs_layers(ladder)):
        ladder.waive(ladder.case.settings.goal.judges)
    return found


def _weighs_layers(ladder: Ladder) -> bool:
    own = ladder.case.settings.goal
    return bool(own and own.max_kl and ladder.predictions and ladder.predictions.can_be_weighed)


def _diagnosis(
    fresh: Case, ladder: Ladder, faults: list[Fault], objective: GoalResult, gaps: Sequence[Gap]
) -> Diagnosis:
    """`fresh` is the case as it takes a call from fresh state."""
    case, recording, judge, language = ladder.case, ladder.case.recording, ladder.judge, ladder.predictions
    faults = [_with_remarks(case, fault) for fault in faults]
    by_layers = _weighs_layers(ladder) and objective.measures
    harmed = (
        language.harm()
        if language and by_layers and case.advises and (objective.misses or case.settings.sensitivity)
        else None
    )
    faults += goal.missed(case, objective, judge.by_stage(), faults, harmed)
    notes = [
        *recording.notes,
        *(case.original.notes if case.original else ()),
        *(() if objective.limits else objective.misses),
    ]
    notes, gaps = [*notes, *language.notes] if language else notes, [*gaps, *language.gaps] if language else gaps
    if case.until == "quantize":
        return Diagnosis(faults, not_checked=frozenset(["backend", "runtime"]), stages=judge.by_stage())
    simulators = case.executor.simulators
    not_run = [partition for partition in recording.partitions if not simulators.can_run(partition)]
    left_out = case.ignored.union(operators.random_ids(recording.exported))
    rows, covered = coverage.operator_table(recording, ladder.backend, not_run, left_out)
    unprepared = recording.prepared is None and is_quantized(recording.reference)
    unchecked: dict[Stage, bool] = {
        "prepare": unprepared and not case.original,
        "quantize": unprepared and "quantize" not in judge.stages,
        "backend": bool(not_run),
        "runtime": bool(not_run) or "runtime" not in judge.stages,
    }
    weighed = None
    if (
        case.advises
        and not by_layers
        and (case.settings.sensitivity or any(fault.stage == "quantize" for fault in faults))
    ):
        weighed = sensitivity.analysed(case, min(judge.worst_samples.values(), default=(0, 0))[1])
        faults = sensitivity.with_advice(faults, weighed, case.tolerances.min_sqnr) if weighed else faults
        notes += [_NOT_WEIGHED] if weighed is None else []
    further = [sizes.exercised(fresh, faults)]
    further.append(branches.exercised(fresh, case, [*faults, *further[0].faults]))
    notes += (*ladder.session.notes(), *_notes(ladder, faults), *(note for each in further for note in each.notes))
    inside = (gap for partition in recording.partitions if partition.interior for gap in partition.interior.gaps)
    missing = (*gaps, *recording.gaps, *ladder.session.gaps(), *inside, *(gap for f in further for gap in f.gaps))
    return Diagnosis(
        faults=[*faults, *(fault for each in further for fault in each.faults)],
        operators=tuple(map(ladder.float_range.marked, rows)),
        coverage=covered,
        not_checked=frozenset(stage for stage in unchecked if unchecked[stage]),
        samples=ladder.samples,
        unwatched=max(ladder.samples - ladder.watched, 0),
        data=f"{ladder.data % 2**32:08x}",
        watching=ladder.session.watching.state,
        notes=tuple(notes),
        outputs=judge.outputs(recording.method),
        stages=judge.by_stage(),
        noisiest=ladder.quantize.noisiest() if ladder.quantize else (),
        steps=tuple(ladder.steps.rows) if ladder.steps else (),
        token_change=ladder.steps.token_change(faults) if ladder.steps else None,
        goal=objective.limits,
        cost=_cost(fresh.recording.reference, bool(language and language.can_be_weighed)),
        measures=objective.measures,
        harm=harmed[0] if harmed else None,
        sensitivity=weighed,
        missing=missing,
    )


def _cost(graph: Graph, by_layers: bool) -> Cost | None:
    layer_bytes = sum(layer.bytes for layer in weighted.layers(graph).values()) if by_layers else 0
    return replace(CostCounter(graph).cost(), layer_bytes=layer_bytes) if is_quantized(graph) else None


def _notes(ladder: Ladder, faults: Sequence[Fault]) -> Iterator[str]:
    case, recording = ladder.case, ladder.case.recording
    yield from ladder.quantize.notes.values() if ladder.quantize else ()
    yield from case.executor.simulators.notes(recording)
    yield from ladder.float_range.notes()
    yield from written_inputs.notes(recording.exported)
    if random := operators.random_ids(recording.exported):
        side: Stage = "backend" if ladder.judge.unjudged("backend") else "runtime"
        unjudged = _listed(list(map(str, ladder.judge.unjudged(side))))
        way = f" The {side} draws its own numbers, so there output {unjudged} was not judged as a whole."
        yield f"The model is random by design ({_listed(random)}).{way if unjudged else ''}"
    misread = sorted(ladder.backend.replay.misread, key=recording.reference.position.__getitem__)
    blamed = {name for fault in faults if fault.stage == "backend" for name in fault.ids}
    makers = (name for value in misread for name in blame.nearest_origin(recording.reference, value))
    if ids := dict.fromkeys(name for name in makers if name not in blamed):
        yield (
            f"The backend's tensors for {_listed(list(ids))} differ from the reference, but what it computes from "
            "them is right. They were set aside, and compared together with the operators after them."
        )
    if is_quantized(recording.reference) and (undefined := blame.undefined(ladder.backend.replay, recording)):
        yield (
            f"On its quantized inputs, PyTorch gives NaN for some elements of {_listed(undefined)}, so the backend's "
            "results for those were judged only through the outputs. Quantization can round an input out of an "
            "operator's domain."
        )
    if case.turns and not ladder.steps:
        yield "A buffer could not be seen, so operators were compared from fresh state. The outputs follow the calls."
    if case.ignored:
        yield "Only the operators in the chosen modules were compared. For a fault outside them, widen --modules."
    if not recording.partitions and case.executor.simulators.backend.delegates:
        yield "The backend took no operator of this model: all of it runs on the CPU."


def _listed(ids: Sequence[str]) -> str:
    return ", ".join(ids[:_MOST_NAMED]) + (f" and {len(ids) - _MOST_NAMED} more" if ids[_MOST_NAMED:] else "")


def _examined(ladder: Ladder, state: State) -> list[Fault]:
    """The root causes, narrowed and explained."""
    case = ladder.case
    faults = blame.distinct(fault_impact.weighed(case, blame.merged(case.recording, ladder.faults())))
    local = [fault for fault in faults if fault.stage in ("prepare", "backend")][:_MOST_NARROWED]
    narrowed = dict(zip(map(id, local), narrowing.all_narrowed(case, local), strict=True))
    faults = blame.distinct(blame.narrowed_alike(f, narrowed[id(f)]) if id(f) in narrowed else f for f in faults)
    explained = (blame.by_cause(case.recording, fault, ladder.explained) for fault in faults[:_MOST_EXPLAINED])
    faults = blame.distinct([*(fault for parts in explained for fault in parts), *faults[_MOST_EXPLAINED:]])
    before = (f for f in (case.original.faults if case.original else ()) if not _is_waived(ladder, f))
    return [*before, *state.lost(case.recording.method), *without_followers(case.recording, faults)]


def _is_waived(ladder: Ladder, fault: Fault) -> bool:
    return fault.stage == "quantize" and all(map(ladder.judge.waived, ladder.judge.worst_samples))


def _unexplained(ladder: Ladder, state: State) -> list[Fault]:
    """For an output that is wrong although no operator is."""
    if (miss := ladder.judge.worst(simulated=False)) is None:
        return []
    return [state.not_carried(ladder.case.recording.method, miss) or miss.unlocated()]


def _with_remarks(case: Case, fault: Fault) -> Fault:
    blamed = [case.recording.sites[name].op for name in fault.ids]
    remarks = case.executor.simulators.remarks(blamed) if fault.stage == "backend" else ()
    return replace(fault, evidence=(*fault.evidence, *remarks))
