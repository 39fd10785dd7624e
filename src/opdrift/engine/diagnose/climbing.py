"""A case's diagnosis: its samples go up the ladder, and what that finds is narrowed and explained."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from opdrift.core.report import MAX_SQNR, RANDOM, Stage
from opdrift.core.thresholds import PROGRAM_DB
from opdrift.engine.diagnose import blame, coverage, focus, goal, narrowing, sizes
from opdrift.engine.diagnose.case import Case, Diagnosis, Fault
from opdrift.engine.diagnose.evidence import Evidence
from opdrift.engine.diagnose.followers import without_followers
from opdrift.engine.diagnose.ladder import Ladder
from opdrift.engine.diagnose.noise import sensitivity
from opdrift.engine.diagnose.noise.cost import Ledger
from opdrift.engine.diagnose.stages import sequence
from opdrift.engine.graph import operators
from opdrift.engine.graph.ir import Graph
from opdrift.engine.graph.quantization import is_quantized
from opdrift.engine.record import pte

# Each costs two more lowerings, so only the worst faults are narrowed.
_MOST_NARROWED = 5
_MOST_EXPLAINED = 20
_MOST_NAMED = 5
_NOT_WEIGHED = "There is no sensitivity analysis: it needs a graph that `prepare_pt2e` has put observers into."
_CONTROL_FLOW = ("higher_order.cond", "higher_order.while_loop", "higher_order.map_impl", "higher_order.scan")


def climb(case: Case, evidence: Evidence) -> Diagnosis:
    notes = list(case.recording.notes)
    if case.sequence and (obstacle := sequence.obstacle(case.recording)):
        notes.append(f"Each call was checked from fresh state, and not as a sequence: {obstacle}.")
        case = replace(case, settings=replace(case.settings, sequence=False, decode=0))
    if case.sequence:
        recording, samples = sequence.with_state_as_inputs(case.recording, case.samples)
        case = replace(case, recording=recording, samples=samples)
    case = replace(case, recording=focus.without_other_taps(case.recording, case.ignored))
    ladder, recording = Ladder(case, evidence), case.recording
    limits, misses = goal.judged(case, evidence, ladder.samples)
    if limits and case.settings.goal and not misses:
        ladder.waive(case.settings.goal.judges)
    faults = _examined(ladder)
    faults += goal.missed(limits, misses, ladder.quality.by_stage(), faults)
    notes += () if limits else misses
    if case.until == "quantize":
        return Diagnosis(faults, not_checked=frozenset(["backend", "runtime"]), stages=ladder.quality.by_stage())
    seen = [fault for fault in faults if fault.stage == "backend"]
    if seen and ladder.watching.state == "not-checked" and not case.executor.device:
        ladder.verify(seen[0].sample or 0)
    not_run = [partition for partition in recording.partitions if not case.executor.can_run(partition)]
    left_out = case.ignored.union(operators.random_ids(recording.exported))
    rows, covered = coverage.operator_table(recording, ladder.backend, not_run, left_out)
    unprepared = recording.prepared is None and is_quantized(recording.reference)
    unchecked: dict[Stage, bool] = {
        "prepare": unprepared,
        "quantize": unprepared and ladder.quantize is None,
        "backend": bool(not_run),
        "runtime": "runtime" not in ladder.quality.stages,
    }
    weighed = None
    if case.advises and (case.settings.sensitivity or any(fault.stage == "quantize" for fault in faults)):
        weighed = sensitivity.analysed(case, min(ladder.quality.worst_samples.values(), default=(0, 0))[1])
        faults = sensitivity.with_advice(faults, weighed, case.tolerances.min_sqnr) if weighed else faults
        notes += [_NOT_WEIGHED] * (weighed is None)
    at_sizes, size_notes = sizes.exercised(case, faults)
    notes += case.executor.device.notes() if case.executor.device else ()
    notes += (*ladder.notes, *_notes(ladder, faults), *size_notes)
    kept = min((stage.sqnr_db for stage in ladder.quality.by_stage()), default=MAX_SQNR)
    if case.executor.device and not faults and not is_quantized(recording.reference) and kept < PROGRAM_DB["fp16"]:
        notes.append(
            f"The output keeps only {kept:.1f} dB, which is poor for a float program. A fault can hide in the "
            "tolerance of a long sum in half precision. To look for it, give a lower --rtol, such as 0.01."
        )
    if case.ignored:
        notes.append(
            "Only the operators in the chosen modules were compared. For a fault outside them, widen --modules."
        )
    if any(row.op in _CONTROL_FLOW for row in rows):
        notes.append("A branch or loop was compared as one operator, and only on the paths that the samples take.")
    if not recording.partitions and case.executor.backend.delegates:
        notes.append("The backend took no operator of this model: all of it runs on the CPU.")
    return Diagnosis(
        faults=[*faults, *at_sizes],
        operators=rows,
        coverage=covered,
        not_checked=frozenset(stage for stage in unchecked if unchecked[stage]),
        samples=ladder.samples,
        watching=ladder.watching.state,
        notes=tuple(notes),
        outputs=tuple(
            replace(output, unlike=RANDOM)
            if output.index in ladder.redrawn["backend"] & ladder.noisy and not output.unlike
            else output
            for output in ladder.quality.outputs(recording.method)
        ),
        stages=ladder.quality.by_stage(),
        noisiest=ladder.quantize.noisiest() if ladder.quantize else (),
        steps=tuple(ladder.steps.rows) if ladder.steps else (),
        token_change=ladder.steps.token_change(faults) if ladder.steps else None,
        goal=limits,
        cost=Ledger(recording.reference).cost() if is_quantized(recording.reference) else None,
        sensitivity=weighed,
    )


def _notes(ladder: Ladder, faults: Sequence[Fault]) -> Iterator[str]:
    recording = ladder.case.recording
    yield from ladder.quantize.notes.values() if ladder.quantize else ()
    if random := operators.random_ids(recording.exported):
        side: Stage = "backend" if ladder.redrawn["backend"] else "runtime"
        unjudged = _listed([str(number) for number in sorted(ladder.redrawn[side] & ladder.noisy)])
        way = f" The {side} draws its own numbers, so there output {unjudged} was not judged as a whole."
        yield f"The model is random by design ({_listed(random)}).{way * bool(unjudged)}"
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
            "results for those were not compared. Quantization can round an input out of an operator's domain."
        )
    unrun = not (ladder.case.executor.backend.runs_pte or ladder.case.executor.device)
    if unrun and (missing := list(dict.fromkeys(_without_kernel(recording.lowered)))):
        yield (
            f"The model leaves {_listed(missing)} to the CPU, and this machine's ExecuTorch has no such kernel. "
            "PyTorch stood in. A device will not load the model unless its runner brings a kernel of its own."
        )


def _without_kernel(graph: Graph) -> Iterator[str]:
    """Only of ATen's operators: a vendor's own come with the vendor's runner."""
    for node in graph.calls:
        if node.target.startswith("aten.") and operators.is_computing(node, graph):
            yield from [node.target] * (not pte.has_kernel(operators.schema(node.target).name))
    for body in graph.constants.values():
        yield from _without_kernel(body) if isinstance(body, Graph) else ()


def _listed(ids: Sequence[str]) -> str:
    return ", ".join(ids[:_MOST_NAMED]) + (f" and {len(ids) - _MOST_NAMED} more" if ids[_MOST_NAMED:] else "")


def _examined(ladder: Ladder) -> list[Fault]:
    """The root causes, narrowed and explained."""
    case = ladder.case
    faults = blame.merged(case.recording, ladder.faults())
    local = [fault for fault in faults if fault.stage in ("prepare", "backend")][:_MOST_NARROWED]
    narrowed = dict(zip(map(id, local), narrowing.all_narrowed(case, local), strict=True))
    faults = blame.distinct(blame.narrowed_alike(f, narrowed[id(f)]) if id(f) in narrowed else f for f in faults)
    explained = (blame.by_cause(case.recording, fault, ladder.explained) for fault in faults[:_MOST_EXPLAINED])
    faults = blame.distinct([*(fault for parts in explained for fault in parts), *faults[_MOST_EXPLAINED:]])
    faults = without_followers(case.recording, faults)
    return [_with_remarks(case, fault) for fault in faults or ladder.quality.unlocated()]


def _with_remarks(case: Case, fault: Fault) -> Fault:
    blamed = [case.recording.sites[name].op for name in fault.ids]
    remarks = case.executor.remarks(blamed) if fault.stage == "backend" else ()
    return replace(fault, evidence=(*fault.evidence, *remarks))
