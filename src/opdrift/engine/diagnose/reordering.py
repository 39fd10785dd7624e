"""Reads a delegate's tensors in the memory order that they really have.

A delegate may take a channels-last input for a contiguous one. Elementwise operators are then still right: their
results are channels-last too, whatever the backend says of them. So a tensor that is wrong as the backend describes it
is read in the input's order, if it is clearly closer that way.

That hides no fault. What leaves the delegate is never reordered, and the first operator that depends on the order, such
as a convolution, is wrong on the reordered tensor.
"""

from collections.abc import Mapping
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
    inputs = {name: reading.beside for name, reading in trace.readings.items() if reading.beside}
    if not inputs:
        return trace
    alike = {name: spec for name, spec in inputs.items() if spec.shape == trace.readings[name].raw.shape}
    changed = _reordered(judge, sample, trace, inputs)
    if reshaped := changed.keys() - alike.keys():
        # A reshape of misread memory is wrong, unless the order is all the same to what follows, as to a sum.
        observed = replace(trace, readings={**trace.readings, **changed}).observed
        replay = SampleReplay(judge, sample, observed)
        if any(replay.fails(reader, observed) for reader in replay.readers(reshaped, observed)):
            changed = _reordered(judge, sample, trace, alike)
    return replace(trace, readings={**trace.readings, **changed})


def _reordered(judge: Judge, sample: Sample, trace: Trace, inputs: Mapping[str, TensorSpec]) -> dict[str, StoredValue]:
    changed, observed = dict[str, StoredValue](), trace.observed
    for name in spilling.store.releasing(sorted(inputs, key=judge.graph.position.__getitem__)):
        segment, described = SampleReplay(judge, sample, observed).judged(name, observed)
        if described is None or not described.failed:
            continue
        reading, spec = trace.readings[name], inputs[name]
        raw = arranged(reading.raw, spec.shape, spec.dim_order).reshape(reading.raw.shape)
        other = replace(reading, raw=spilling.store.kept(raw))
        supposed = observed | {name: other.value}
        judgement = SampleReplay(judge, sample, supposed).judged(name, supposed)[1]
        closer = judgement and judgement.deviation.sqnr_db > described.deviation.sqnr_db + CLEARLY_BETTER_DB
        # An elementwise operator hands its input's order on even where it is wrong.
        if closer or (_is_elementwise(judge.graph, segment) and not changed.keys().isdisjoint(segment.inputs)):
            changed[name], observed = other, supposed
    return changed


def _is_elementwise(graph: Graph, segment: Segment) -> bool:
    calls = (node.target for name in segment.nodes if (node := graph.nodes[name]).is_call)
    return all(operators.is_pointwise(target) or is_conversion(target) for target in calls)
