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
from opdrift.engine.graph.ir import Graph, Sample, TensorSpec, arranged
from opdrift.engine.graph.quantization import is_conversion


def reordered(judge: Judge, sample: Sample, trace: Trace) -> Trace:
    if not any(reading.beside for reading in trace.readings.values()):
        return trace
    readings, layouts = _reordered(judge, sample, trace, reshapes=True)
    if reshaped := {name for name, spec in layouts.items() if spec.shape != readings[name].raw.shape}:
        # A reshape of misread memory is wrong, unless the order is all the same to what follows, as to a sum.
        observed = replace(trace, readings=readings).observed
        replay = SampleReplay(judge, sample, observed)
        if any(replay.fails(reader, observed) for reader in replay.readers(reshaped, observed)):
            readings, _ = _reordered(judge, sample, trace, reshapes=False)
    return replace(trace, readings=readings)


def _reordered(
    judge: Judge, sample: Sample, trace: Trace, reshapes: bool
) -> tuple[dict[str, StoredValue], dict[str, TensorSpec]]:
    """All readings, and the shape and order that were found for the memory of those that changed."""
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
        for spec in _layouts(reading, reshapes):
            raw = arranged(reading.raw, spec.shape, spec.dim_order).reshape(reading.raw.shape)
            other = replace(reading, raw=spilling.store.kept(raw))
            supposed = observed | {name: other.value}
            judgement = SampleReplay(judge, sample, supposed).judged(name, supposed)[1]
            if judgement and judgement.deviation.sqnr_db > best:
                best, readings[name], layouts[name], observed = judgement.deviation.sqnr_db, other, spec, supposed
    return readings, layouts


def _layouts(reading: StoredValue, reshapes: bool) -> list[TensorSpec]:
    """The tensor may have an input's order in its own shape, or be a reshape of one that is like an input."""
    raw = reading.raw
    own = (replace(spec, shape=tuple(raw.shape)) for spec in reading.beside if len(spec.shape) == raw.dim())
    others = (spec for spec in reading.beside if reshapes and math.prod(spec.shape) == raw.numel())
    return list(dict.fromkeys((*own, *others)))


def _is_elementwise(graph: Graph, segment: Segment) -> bool:
    calls = (node.target for name in segment.nodes if (node := graph.nodes[name]).is_call)
    return all(operators.is_pointwise(target) or is_conversion(target) for target in calls)
