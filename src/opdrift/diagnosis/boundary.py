"""A lowering may take and give integers where the model has floats. Samples and outputs are converted here."""

from collections.abc import Sequence
from typing import Any

import torch

from opdrift.graph.ir import Graph, Ref
from opdrift.graph.quantization import Grid, grid_after
from opdrift.inputs.samples import Sample
from opdrift.recording.data import Recording


def to_target(recording: Recording, sample: Sample) -> Sample:
    """The sample as the lowered model takes it."""
    converted = list(sample)
    for index, (value, node) in enumerate(zip(sample, recording.lowered.inputs, strict=False)):
        if _is_float(value) and node.spec and not node.spec.dtype.is_floating_point:
            grid = _grid(recording.reference, recording.reference.inputs[index].name)
            converted[index] = grid.quantize(value).to(node.spec.dtype)
    return tuple(converted)


def sample_from_target(recording: Recording, sample: Sample) -> Sample:
    """A sample that the lowered model was run on, as the model itself takes it."""
    return tuple(_floats(recording.reference, [Ref(node.name) for node in recording.reference.inputs], sample))


def from_target(recording: Recording, outputs: Sequence[Any]) -> list[Any]:
    """The lowered model's outputs as the model gives them."""
    return _floats(recording.reference, recording.reference.outputs, outputs)


def _floats(reference: Graph, places: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    converted = list(values)
    for index, (place, value) in enumerate(zip(places, values, strict=False)):
        spec = reference.nodes[place.name].spec if isinstance(place, Ref) else None
        if spec and spec.dtype.is_floating_point and isinstance(value, torch.Tensor) and not value.is_floating_point():
            converted[index] = _grid(reference, place.name).dequantize(value).to(spec.dtype)
    return converted


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _grid(reference: Graph, name: str) -> Grid:
    if (grid := grid_after(reference, name)) is None:
        raise ValueError(f"the lowered model has integers for {name}, but the quantized graph has no one scale for it")
    return grid
