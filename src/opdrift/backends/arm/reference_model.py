"""Runs a TOSA flatbuffer on Arm's reference model, with any of its tensors as further outputs."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import flatbuffers
import torch
import tosa_reference_model
from tosa.TosaGraph import TosaGraph

from opdrift.backends.protocol import Dump, Runner
from opdrift.graph.ir import TensorSpec
from opdrift.recording.data import Partition

# The vtable slot of TosaBasicBlock.outputs, its fifth field.
_OUTPUTS_SLOT = 4 + 2 * 4


def main_block(flatbuffer: bytes) -> Any:
    return TosaGraph.GetRootAs(flatbuffer, 0).Regions(0).Blocks(0)


def output_names(flatbuffer: bytes) -> list[str]:
    block = main_block(flatbuffer)
    return [block.Outputs(index).decode() for index in range(block.OutputsLength())]


def with_outputs(flatbuffer: bytes, names: Sequence[str]) -> bytes:
    """The same graph with another list of outputs, which is appended so that nothing else moves."""
    builder = flatbuffers.Builder()
    strings = [builder.CreateString(name) for name in names]
    builder.StartVector(4, len(strings), 4)
    for string in reversed(strings):
        builder.PrependUOffsetTRelative(string)
    builder.Finish(builder.EndVector())
    appendix = builder.Output()

    table = main_block(flatbuffer)._tab
    field = table.Pos + table.Offset(_OUTPUTS_SLOT)
    patched = bytearray(flatbuffer) + bytes(-len(flatbuffer) % 8)
    struct.pack_into("<I", patched, field, len(patched) + struct.unpack_from("<I", appendix)[0] - field)
    return bytes(patched + appendix)


def runner(flatbuffer: bytes, partition: Partition, tensors: Sequence[str]) -> Runner:
    own = output_names(flatbuffer)
    names = own + [name for name in dict.fromkeys(tensors) if name not in own]
    watched = with_outputs(flatbuffer, names) if len(names) > len(own) else flatbuffer

    def run(inputs: Sequence[Any]) -> Dump:
        arrays = [in_memory_order(value, spec).numpy() for value, spec in zip(inputs, partition.inputs, strict=True)]
        results, status = tosa_reference_model.run(watched, arrays)
        if status != tosa_reference_model.GraphStatus.TOSA_VALID:
            raise RuntimeError(f"the TOSA reference model rejects partition {partition.index}: {status.name}")
        raw = {name: torch.from_numpy(array) for name, array in zip(names, results, strict=True)}
        return Dump([from_memory_order(raw[n], spec) for n, spec in zip(own, partition.outputs, strict=True)], raw)

    return run


def in_memory_order(tensor: torch.Tensor, spec: TensorSpec | None) -> torch.Tensor:
    """TOSA has no strides: a delegate's tensors have their axes in the order of their memory."""
    # The reference model takes any shape of the right size in silence.
    if spec is None or tuple(tensor.shape) != spec.shape:
        raise RuntimeError("the TOSA reference model runs only tensors of the exported shape")
    return tensor.permute(spec.dim_order).contiguous()


def from_memory_order(tensor: torch.Tensor, spec: TensorSpec | None) -> torch.Tensor:
    if spec is None or tensor.numel() != math.prod(spec.shape):
        raise RuntimeError(f"a TOSA output has the shape {tuple(tensor.shape)}, unlike the graph's")
    stored = tensor.reshape([spec.shape[axis] for axis in spec.dim_order])
    return stored.permute([spec.dim_order.index(axis) for axis in range(len(spec.shape))]).to(spec.dtype)
