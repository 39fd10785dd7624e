"""Reads a delegate's tensors in the memory order that they really have.

A delegate may take a channels-last input for a contiguous one. Elementwise operators are then still right: their
results are channels-last too, whatever the backend says of them. So a tensor that is wrong as the backend describes it
is read in the input's order, if it is clearly closer that way.

That hides no fault. What leaves the delegate is never reordered, and the first operator that depends on the order, such
as a convolution, is wrong on the reordered tensor.
"""

import math
from dataclasses import replace

from opdrift.core.thresholds import CLEARLY_BETTER_DB
from opdrift.engine.diagnose.case import Segment
from opdrift.engine.diagnose.replay import SampleReplay
from opdrift.engine.diagnose.tolerance import Judge
from opdrift.engine.execute.trace import StoredValue, Trace
from opdrift.engine.graph import operators, spilling
from opdrift.engine.graph.ir import Graph, Node, Sample, TensorSpec, arranged
from opdrift.engine.graph.quantization import is_conversion


def reordered(judge: Judge, sample: Sample, trace: Trace) -> Trace:
    if not any(reading.beside for reading in trace.readings.values()):
        return trace
    readings, layouts = _reordered(judge, sample, trace, anyhow=True)
    nodes = judge.graph.nodes
    if moved := {name for name, spec in layouts.items() if not _as_in_pytorch(spec, readings[name], nodes[name])}:
        # A reshape or a repeat of misread memory is wrong, unless what follows does not mind the order, as a sum.
        observed = replace(trace, readings=readings).observed
        replay = SampleReplay(judge, sample, observed)
        if any(replay.fails(reader, observed) for reader in replay.readers(moved, observed)):
            readings, _ = _reordered(judge, sample, trace, anyhow=False)
    return replace(trace, readings=readings)


def _reordered(
    judge: Judge, sample: Sample, trace: Trace, anyhow: bool
) -> tuple[dict[str, StoredValue], dict[str, TensorSpec]]:
    """All readings, and the shape and order that were found for the memory of those that changed.

    Without `anyhow`, a tensor gets no other order than it has in PyTorch.
    """
    readings, observed, layouts = dict(trace.readings), trace.observed, dict[str, TensorSpec]()
    inside = {name for name, reading in readings.items() if reading.beside}
    for name in spilling.store.releasing(sorted(inside, key=judge.graph.position.__getitem__)):
        replay = SampleReplay(judge, sample, observed)
        segment = replay.segment(name, observed)
        if all(source in inside and source not in layouts for source in segment.inputs) and segment.nodes:
            continue
        if (described := replay.judged(name, observed)[1]) is None or not described.failed:
            continue
        # An elementwise operator hands its input's order on even where it is wrong.
        handed_on = _is_elementwise(judge.graph, segment) and not layouts.keys().isdisjoint(segment.inputs)
        best = -math.inf if handed_on else described.deviation.sqnr_db + CLEARLY_BETTER_DB
        reading = readings[name]
        for spec in _layouts(reading):
            if not (anyhow or _as_in_pytorch(spec, reading, judge.graph.nodes[name])):
                continue
            raw = arranged(reading.raw, spec.shape, spec.dim_order).reshape(reading.raw.shape)
            other = replace(reading, raw=spilling.store.kept(raw))
            supposed = observed | {name: other.value}
            judgement = SampleReplay(judge, sample, supposed).judged(name, supposed)[1]
            if judgement and judgement.deviation.sqnr_db > best:
                best, readings[name], layouts[name], observed = judgement.deviation.sqnr_db, other, spec, supposed
    return readings, layouts


def _layouts(reading: StoredValue) -> list[TensorSpec]:
    """The tensor may have an input's order in its own shape, or be a reshape of one that is like an input."""
    raw = reading.raw
    own = (replace(spec, shape=tuple(raw.shape)) for spec in reading.beside if len(spec.shape) == raw.dim())
    others = (spec for spec in reading.beside if math.prod(spec.shape) == raw.numel())
    return list(dict.fromkeys((*own, *others)))


def _as_in_pytorch(layout: TensorSpec, reading: StoredValue, node: Node) -> bool:
    """Whether the rest of the program expects the tensor's memory in this order."""
    if node.spec is None or layout.shape != reading.raw.shape:
        return False
    found, expected = ([axis for axis in spec.dim_order if layout.shape[axis] > 1] for spec in (layout, node.spec))
    return found == expected


def _is_elementwise(graph: Graph, segment: Segment) -> bool:
    calls = (node.target for name in segment.nodes if (node := graph.nodes[name]).is_call)
    return all(operators.is_pointwise(target) or is_conversion(target) for target in calls)
