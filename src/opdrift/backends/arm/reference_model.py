"""Runs a TOSA flatbuffer on Arm's reference model, with any of its tensors as further outputs."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from opdrift.backend import BackendFailed, Dump, TensorSpec
from opdrift.backend.hints import Partition, Runner
from opdrift.backends.arm.flatbuffer import output_names, with_outputs


def runner(flatbuffer: bytes, partition: Partition, tensors: Sequence[str]) -> Runner:
    import tosa_reference_model

    own = output_names(flatbuffer)
    names = own + [name for name in dict.fromkeys(tensors) if name not in own]
    watched = with_outputs(flatbuffer, names) if len(names) > len(own) else flatbuffer

    def run(inputs: Sequence[Any]) -> Dump:
        arrays = [in_memory_order(value, spec).numpy() for value, spec in zip(inputs, partition.inputs, strict=True)]
        results, status = tosa_reference_model.run(watched, arrays)
        if status != tosa_reference_model.GraphStatus.TOSA_VALID:
            raise BackendFailed(f"the TOSA reference model rejects partition {partition.index}: {status.name}")
        raw = {name: torch.as_tensor(array) for name, array in zip(names, results, strict=True)}
        return Dump([from_memory_order(raw[n], spec) for n, spec in zip(own, partition.outputs, strict=True)], raw)

    return run


def in_memory_order(tensor: torch.Tensor, spec: TensorSpec | None) -> torch.Tensor:
    """TOSA has no strides: a delegate's tensors have their axes in the order of their memory."""
    # The reference model takes any shape of the right size in silence.
    if spec is None or tuple(tensor.shape) != spec.shape:
        raise BackendFailed("the TOSA reference model runs only tensors of the exported shape")
    return tensor.permute(spec.dim_order).contiguous()


def from_memory_order(tensor: torch.Tensor, spec: TensorSpec | None) -> torch.Tensor:
    if spec is None or tensor.numel() != math.prod(spec.shape):
        raise BackendFailed(f"a TOSA output has the shape {tuple(tensor.shape)}, unlike the graph's")
    return spec.arranged(tensor)
