"""Faults of memory: two tensors that a plan lets overlap, and a sample whose memory is in another order."""

from typing import Any

import torch

from opdrift.core.report import MAX_SQNR
from opdrift.engine.diagnose import blame
from opdrift.engine.diagnose.case import Case, Fault, Mismatch
from opdrift.engine.graph import metrics
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import DELEGATE, GETITEM, Ref, Sample, TensorSpec
from opdrift.engine.record import pte
from opdrift.engine.record.data import Recording

_NAMES: dict[tuple[int, ...], str] = {(0, 1, 2, 3): "contiguous", (0, 2, 3, 1): "channels-last"}


def overlap_fault(recording: Recording, index: int, mismatch: Mismatch, unshared_db: float) -> Fault:
    """For an output that is wrong, and right with memory reuse off."""
    deviation = metrics.distance(mismatch.expected, mismatch.actual)
    apart = "is exact" if unshared_db >= MAX_SQNR else f"{unshared_db:.1f} dB"
    evidence = (f"The output keeps {deviation.sqnr_db:.1f} dB, and {apart} with memory reuse off.",)
    summary, ids = "The fault vanishes with memory reuse off, though the plan shows no overlap.", []
    if pair := _overlap(recording):
        victim, writer = (_origin(recording, name) for name in pair)
        names = [origin[-1] if origin else name for origin, name in zip((victim, writer), pair, strict=True)]
        summary = f"The result of {names[1]} overwrites that of {names[0]}, which is still needed."
        ids = [*writer[-1:], *victim[-1:]]
    return Fault("runtime", tuple(ids), summary, deviation, index, mismatch, "aliasing", evidence)


def _overlap(recording: Recording) -> tuple[str, str] | None:
    assert recording.pte is not None
    graph = recording.lowered
    emitted = {name: place for name, place in recording.emitted.items() if name in graph.nodes}
    spans = pte.footprints(recording.pte, recording.method, emitted)

    def needed_until(name: str) -> float:
        readers = list(graph.readers[name])
        readers += [item for node in readers for item in graph.readers[node.name] if item.target == GETITEM]
        done = (emitted[reader.name].instructions for reader in readers if reader.name in emitted)
        return float("inf") if Ref(name) in graph.outputs else max(done, default=0)

    order = sorted(spans, key=lambda name: emitted[name].instructions)
    for position, writer in enumerate(order):
        for victim in order[:position]:
            distinct = emitted[victim].value_index != emitted[writer].value_index
            distinct &= emitted[victim].instructions < emitted[writer].instructions or not spans[writer].written[1:]
            shared = any(one.overlaps(other) for one in spans[victim].held for other in spans[writer].written)
            # An operator may work in place, so it takes a reader after the writer. A branch has several steps.
            branch = spans[writer].written != spans[writer].held
            if distinct and shared and needed_until(victim) + branch > emitted[writer].instructions:
                return victim, writer
    return None


def _origin(recording: Recording, name: str) -> tuple[str, ...]:
    graph, node = recording.lowered, recording.lowered.nodes[name]
    if node.target == GETITEM and (call := graph.nodes[node.reads[0]]).target == DELEGATE:
        inside = recording.partitions[graph.constants[call.reads[0]]].graph
        return blame.nearest_origin(inside, inside.outputs[node.args[1]].name)
    return blame.nearest_origin(graph, name) if node.is_call else ()


def is_unlike(value: Any, spec: TensorSpec | None) -> bool:
    """Whether the tensor fills its memory, but in another order than the spec's."""
    if not isinstance(value, torch.Tensor) or spec is None or value.dim() != len(spec.shape):
        return False
    return not value.permute(spec.dim_order).is_contiguous() and value.permute(_order(value)).is_contiguous()


def stride_faults(case: Case, index: int, sample: Sample, pytorch: list[Any]) -> list[Fault]:
    """A runtime reads a buffer in the exported order, whatever order it was written in."""
    graph, found = case.recording.exported, []
    for position, (node, value) in enumerate(zip(case.recording.reference.inputs, sample, strict=True)):
        if node.spec is None or not is_unlike(value, node.spec):
            continue
        misread = value.as_strided(value.shape, node.spec.laid_out(value).stride())
        run = Interpreter(graph)
        outputs = run.outputs(run.run((*sample[:position], misread, *sample[position + 1 :]), wanted=()))
        if (sqnr := metrics.worst_sqnr(pytorch, outputs)) >= case.tolerances.min_sqnr:
            continue
        exported, given = _name(node.spec.dim_order), _name(_order(value))
        summary = f"The input {node.name} was exported {exported}, but the script gives it {given}."
        evidence = (
            f"With that memory read in the exported order, as a device reads a buffer, the output keeps {sqnr:.1f} dB.",
            "A binding that reorders its inputs hides this. Export with such a tensor, or reorder the data.",
        )
        ids = blame.to_blame(case.recording, blame.nearest_origin(graph, graph.inputs[position].name))[:1]
        deviation = metrics.distance(value, misread)
        found.append(Fault("runtime", ids, summary, deviation, index, Mismatch(value, misread), "layout", evidence))
    return found


def _order(tensor: torch.Tensor) -> tuple[int, ...]:
    if tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last):
        return (0, 2, 3, 1)
    return tuple(tensor.dim_order())


def _name(order: tuple[int, ...]) -> str:
    return _NAMES.get(order, f"with its axes in the order {list(order)}")
