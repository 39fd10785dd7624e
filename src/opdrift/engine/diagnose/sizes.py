"""Declared dynamic shapes: whether the lowering kept them, and whether it is right at sizes that no sample has."""

import math
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import torch

from opdrift.core.failure import Failure
from opdrift.core.isolation import Died, isolated
from opdrift.core.report import Stage
from opdrift.engine.diagnose import blame, narrowing
from opdrift.engine.diagnose.case import Case, Fault
from opdrift.engine.diagnose.ladder import Ladder
from opdrift.engine.execute.trace import run_plainly
from opdrift.engine.graph import extract
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import Axis, Graph, Sample
from opdrift.engine.record import pte
from opdrift.engine.record.data import Recording

T = TypeVar("T")

# A check holds every intermediate tensor a few times over.
_MOST_ELEMENTS = 100_000_000


def exercised(case: Case, known: Sequence[Fault]) -> tuple[list[Fault], list[str]]:
    """The further faults, and notes on what was run."""
    graph = case.recording.exported
    axes = {axis.symbol: axis for node in graph.inputs if node.spec for _, axis in node.spec.declared}
    if not axes:
        return [], []
    example = next(iter(case.samples))
    if frozen := _frozen(case.recording):
        fault = Fault(frozen[0], (), frozen[1], cause="frozen-axis")
        return [_located(case, fault, example, lambda piece: _frozen(piece.recording) is not None)], []
    if case.executor.device or case.sequence or not all(map(case.executor.can_run, case.recording.partitions)):
        return [], ["Of the dynamic shapes, only the sizes of the samples were run."]
    seen = {_shapes(graph, sample) for sample in case.samples}
    faults, ran, notes = list[Fault](), [], list(_unbounded(graph))
    share = _share_that_fits(graph, len(axes))
    for values in _trials(axes, share):
        sample = _resized(graph, example, values)
        if (shapes := _shapes(graph, sample)) in seen:
            continue
        seen.add(shapes)
        case.progress("backend", f"running at the size {shapes}")
        try:
            Interpreter(graph).run(sample, wanted=())
        except Exception:  # made-up inputs need not be valid ones
            notes.append(f"The size {shapes} was not checked: PyTorch cannot run the first sample cut or tiled to it.")
            continue
        try:
            faults += _faults_at(case, example, sample, shapes, [*known, *faults])
        except Died as death:
            notes.append(f"The size {shapes} was not checked: {death}.")
        else:
            ran.append(shapes)
    if share < 1:
        notes.append(
            "The largest declared size would take too much memory to check. Give a sample of it with --inputs."
        )
    return faults, [f"The first sample was also cut or tiled to the sizes {'; '.join(ran)}."] * bool(ran) + notes


def _unbounded(graph: Graph) -> Iterator[str]:
    for node in graph.inputs:
        for number, axis in node.spec.declared if node.spec else ():
            if not axis.bounded:
                yield (
                    f"Axis {number} of {node.name} has no upper bound, so ExecuTorch plans it for at most the "
                    f"example's {axis.size(axis.high)}. Declare a `max` to allow more."
                )


def _frozen(recording: Recording) -> tuple[Stage, str] | None:
    """The first stage whose program no longer takes all declared sizes, and how."""
    graphs: dict[Stage, Graph] = {"quantize": recording.reference, "backend": recording.lowered}
    kept = {
        stage: [(node.spec.shape, node.spec.dynamic) if node.spec else None for node in graph.inputs]
        for stage, graph in graphs.items()
    }
    if recording.pte is not None:
        bounds = pte.input_bounds(recording.pte, recording.method)
        kept["runtime"] = [each and (each[0], frozenset(range(len(each[0]) * each[1]))) for each in bounds]
    for stage, inputs in kept.items():
        for node, later in zip(recording.exported.inputs, inputs, strict=False):
            if node.spec is None or later is None or len(later[0]) != len(node.spec.shape):
                continue
            for number, axis in node.spec.declared:
                low, high, most = axis.size(axis.low), axis.size(axis.high), later[0][number]
                if low < high and (number not in later[1] or most < high):
                    takes = f"at most {most}" if number in later[1] else f"only {most}"
                    program = "quantized graph" if stage == "quantize" else "lowered model"
                    declared = f"Axis {number} of {node.name} is declared for {low} to {high}"
                    return stage, f"{declared}, but the {program} takes {takes}."
    return None


def _share_that_fits(graph: Graph, symbols: int) -> float:
    """Of each upper bound. Attention makes tensors grow with the square of an axis, so this errs on the small side."""
    elements = sum(math.prod(node.spec.shape) for node in graph.calls if node.spec and node.spec.dynamic)
    return float(min(1, _MOST_ELEMENTS / max(elements, 1)) ** (1 / symbols))


def _trials(axes: Mapping[str, Axis], share: float) -> Iterator[dict[str, int]]:
    """All least, all greatest, all in between, and, for several symbols, least and greatest in turn."""
    spans = {symbol: (axis.low, max(axis.low, int(axis.high * share))) for symbol, axis in axes.items()}
    yield {symbol: low for symbol, (low, _) in spans.items()}
    yield {symbol: high for symbol, (_, high) in spans.items()}
    # Kernels treat the rest of an odd size apart.
    yield {symbol: min((low + high) // 2 | 1, high) for symbol, (low, high) in spans.items()}
    yield {symbol: span[turn % 2] for turn, (symbol, span) in enumerate(spans.items())}


def _resized(graph: Graph, sample: Sample, values: Mapping[str, int]) -> Sample:
    """Cut or tiled, so that indices stay valid and values stay in the calibrated range."""
    resized = []
    for node, value in zip(graph.inputs, sample, strict=True):
        for number, axis in node.spec.declared if node.spec and value.numel() else ():
            value = value.index_select(number, torch.arange(axis.size(values[axis.symbol])) % value.shape[number])
        resized.append(node.spec.laid_out(value) if node.spec and node.spec.declared else value)
    return tuple(resized)


def _shapes(graph: Graph, sample: Sample) -> str:
    pairs = zip(graph.inputs, sample, strict=True)
    return ", ".join(f"{node.name} {list(value.shape)}" for node, value in pairs if node.spec and node.spec.declared)


def _faults_at(case: Case, example: Sample, sample: Sample, shapes: str, known: Sequence[Fault]) -> list[Fault]:
    """Those that are not known yet. Raises `Died` if time or memory ran out."""
    # A sample that was made up says nothing about what quantization costs.
    settings = replace(case.settings, repeat=1)
    trial = replace(case, samples=[sample], stand_ins=frozenset([0]), as_fed=False, settings=settings)
    blamed = {name for fault in known for each in (fault, *fault.others) for name in each.ids or [""]}

    def checked() -> list[Fault]:
        ladder = Ladder(trial)
        new = blame.merged(case.recording, [fault for fault in ladder.faults() if blamed.isdisjoint(fault.ids or [""])])
        new[:1] = (narrowing.narrowed(trial, fault) if fault.stage == "backend" else fault for fault in new[:1])
        return list(map(ladder.explained, new))

    if not isinstance(found := _tried(checked, case), Failure):
        where = f"It shows at the declared size {shapes}, and not on the samples."
        return [replace(fault, sample=None, evidence=(where, *fault.evidence)) for fault in found]
    if failure := _failure(case, sample):
        if any(fault.cause == "size" for fault in known):
            return []
        fault = Fault("runtime", (), f"Fails at the declared size {shapes}: {failure.reason}", cause="size")
        return [_located(case, fault, example, lambda piece: _failure(piece, sample) is not None)]
    if not any(partition.interior for partition in case.recording.partitions):
        raise Died(f"a plain run works, but comparing it failed ({found.reason})")
    # It was only watching that failed, so the boundaries are all there is to judge.
    unwatched = replace(case, recording=case.recording.without_interiors())
    return _faults_at(unwatched, example, sample, shapes, known)


def _failure(case: Case, sample: Sample) -> Failure | None:
    """How a plain run fails."""
    failure = _tried(lambda: run_plainly(case.recording, case.executor, sample), case)
    if failure and failure.internal:
        raise Died(f"opdrift itself failed ({failure.reason})")
    return failure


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


def _located(case: Case, fault: Fault, example: Sample, shows: Callable[[Case], bool]) -> Fault:
    """Lower ever shorter beginnings of the model, with its dynamic axes."""
    lowerer = case.lowerer
    if lowerer is None:
        return fault

    def tried(graph: Graph) -> bool | None:
        case.progress(fault.stage, f"lowering the first {len(graph.calls)} operator(s) with their dynamic axes")
        with suppress(Died):
            return isolated(
                lambda: shows(Case.of_piece(lowerer.piece(graph, example, dynamic=True), example, case.tolerances)),
                case.experiment_seconds,
            )
        return None

    if (node := extract.first_showing(case.recording.exported, tried)) is None:
        return replace(fault, evidence=("Lowering beginnings of the model on their own did not show where.",))
    proof = "The shortest beginning of the model that has this fault ends with this operator."
    return replace(fault, ids=node.origin[-1:], evidence=(proof,))
