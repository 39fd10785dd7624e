"""Declared dynamic shapes: whether the lowering kept them, and whether it is right at sizes that no sample has."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from opdrift.core.failure import Failure
from opdrift.core.isolation import Died, isolated
from opdrift.core.report import Gap, Stage
from opdrift.engine.diagnose import synthetic_samples
from opdrift.engine.diagnose.case import Case, Fault
from opdrift.engine.diagnose.synthetic_samples import SyntheticChecks
from opdrift.engine.graph import extract
from opdrift.engine.graph.ir import Axis, Graph, Sample
from opdrift.engine.lower.lowerer import AxisFrozen, exported
from opdrift.engine.record import pte
from opdrift.engine.record.data import Recording

# A check holds every intermediate tensor a few times over.
_MOST_ELEMENTS = 100_000_000
_HEAVY_BYTES = 200_000_000
"""With a larger .pte, comparing every operator at further sizes would cost more than all the samples."""


def exercised(case: Case, known: Sequence[Fault]) -> SyntheticChecks:
    graph, found = case.recording.exported, SyntheticChecks()
    axes = {axis.symbol: axis for node in graph.inputs if node.spec for _, axis in node.spec.declared}
    if not axes:
        return found
    example = next(iter(case.samples))
    if frozen := _frozen(case.recording):
        fault = Fault(frozen[0], (), frozen[1], cause="frozen-axis")
        return SyntheticChecks([_located(case, fault, example, lambda piece: _frozen(piece.recording) is not None)])
    if not case.executor.resizes:
        way_out = "A raw file has no shape, so run the smaller sizes in your application, or export a fixed shape."
        return SyntheticChecks(gaps=[Gap("only the largest of the declared sizes was run on the device", way_out)])
    seen, ran = {_shapes(graph, sample) for sample in case.samples}, []
    share, heavy = _share_that_fits(graph, len(axes)), len(case.recording.pte or b"") > _HEAVY_BYTES
    trials = [(values, heavy) for values in _trials(axes, 1 if heavy else share)]
    for values, glance in (*trials, ({symbol: axis.high for symbol, axis in axes.items()}, True)):
        sample = _resized(graph, example, values)
        if (shapes := _shapes(graph, sample)) in seen:
            continue
        seen.add(shapes)
        case.progress("backend", f"running at the size {shapes}")
        try:
            faults = _faults_at(case, example, sample, shapes, [*known, *found.faults], glance)
        except Died as death:
            found.gaps.append(Gap(f"the size {shapes} was not run ({death})", "Give a sample of it with --inputs."))
        else:
            found.faults += faults
            ran.append(shapes)
    found.notes += [f"The first sample was also cut or tiled to the sizes {'; '.join(ran)}."] if ran else []
    found.notes += _unbounded(graph)
    return found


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


def _faults_at(
    case: Case, example: Sample, sample: Sample, shapes: str, known: Sequence[Fault], glance: bool
) -> list[Fault]:
    """Those that are not known yet. Raises `Died` if the size cannot be checked."""
    where = f"It shows at the declared size {shapes}, and not on the samples."
    found = synthetic_samples.faults_on(case, sample, known, where, glance)
    if not isinstance(found, Failure):
        return found
    if any(fault.cause == "size" for fault in known):
        return []
    fault = Fault("runtime", (), f"Fails at the declared size {shapes}: {found.reason}", cause="size")
    return [_located(case, fault, example, lambda piece: synthetic_samples.failure_on(piece, sample) is not None)]


def _located(case: Case, fault: Fault, example: Sample, shows: Callable[[Case], bool]) -> Fault:
    """Lower ever shorter beginnings of the model, with its dynamic axes."""
    lowerer = case.lowerer
    if lowerer is None and fault.cause != "frozen-axis":
        return fault

    def lowered(graph: Graph) -> bool:
        try:
            if lowerer is None:
                exported(graph, example, dynamic=True)
                return False
            return shows(Case.of_piece(lowerer.piece(graph, example, dynamic=True), example, case.tolerances))
        except AxisFrozen:  # a script can keep that from its own export, and then meets it in the lowering
            if fault.cause != "frozen-axis":
                raise
            return True

    def tried(graph: Graph) -> bool | None:
        case.progress(fault.stage, f"lowering the first {len(graph.calls)} operator(s) with their dynamic axes")
        with suppress(Died):
            return isolated(lambda: lowered(graph), case.experiment_seconds)
        return None

    if (node := extract.first_showing(case.recording.exported, tried)) is None:
        return replace(fault, evidence=("Lowering beginnings of the model on their own did not show where.",))
    proof = "The shortest beginning of the model that has this fault ends with this operator."
    return replace(fault, ids=node.origin[-1:], evidence=(proof,))
