"""A sample whose memory is in another order than the model was exported for."""

from typing import Any

import torch

from opdrift.diagnosis import blame, metrics
from opdrift.diagnosis.case import Case, Fault, Mismatch
from opdrift.graph.interpreter import Interpreter
from opdrift.graph.ir import TensorSpec
from opdrift.inputs.samples import Sample

_NAMES: dict[tuple[int, ...], str] = {(0, 1, 2, 3): "contiguous", (0, 2, 3, 1): "channels-last"}


def is_unlike(value: Any, spec: TensorSpec | None) -> bool:
    """Whether the tensor fills its memory, but in another order than the spec's."""
    if not isinstance(value, torch.Tensor) or spec is None or value.dim() != len(spec.shape):
        return False
    return not value.permute(spec.dim_order).is_contiguous() and value.permute(_order(value)).is_contiguous()


def faults(case: Case, index: int, sample: Sample, pytorch: list[Any]) -> list[Fault]:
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
