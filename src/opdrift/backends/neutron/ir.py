"""A partition's IR, which is a TFLite model, and how LiteRT's reference kernels run it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import flatbuffers
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from opdrift.backend import BackendFailed, Dump, TensorSpec
from opdrift.backend.hints import Runner


@dataclass(frozen=True)
class IrPort:
    """An input or output of the IR."""

    name: str
    channels_last: bool


@dataclass(frozen=True)
class Ir:
    flatbuffer: bytes
    inputs: tuple[IrPort, ...]
    """In the order of the delegate's arguments."""
    outputs: tuple[IrPort, ...]
    compiled: bytes | None = None
    """What NXP's compiler made of it."""


def tensors(ir: Ir) -> dict[str, TensorSpec]:
    """By index, those that are no outputs yet."""
    graph = schema.ModelT.InitFromPackedBuf(ir.flatbuffer).subgraphs[0]
    return {
        str(index): TensorSpec.plain(map(int, tensor.shape), torch.int8)
        for index, tensor in enumerate(graph.tensors)
        if tensor.type == schema.TensorType.INT8 and index not in graph.outputs and tensor.shape is not None
    }


def with_outputs(ir: Ir, indices: Sequence[str]) -> Ir:
    """They get names of their own, by which NXP's code finds an output."""
    model, names = schema.ModelT.InitFromPackedBuf(ir.flatbuffer), [f"probe_{index}" for index in indices]
    graph = model.subgraphs[0]
    for index, name in zip(indices, names, strict=True):
        graph.tensors[int(index)].name = name
    graph.outputs = [*graph.outputs, *map(int, indices)]
    (builder := flatbuffers.Builder()).Finish(model.Pack(builder), b"TFL3")
    return Ir(bytes(builder.Output()), ir.inputs, (*ir.outputs, *(IrPort(name, False) for name in names)))


def runner(ir: Ir, tensors: Sequence[str]) -> Runner:
    """`tensors` are indices into the IR's tensors, since their names are not unique."""
    interpreter = Interpreter(
        model_content=ir.flatbuffer,
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=bool(tensors),
    )
    interpreter.allocate_tensors()
    feeds = {detail["name"]: detail["index"] for detail in interpreter.get_input_details()}
    results = {detail["name"]: detail["index"] for detail in interpreter.get_output_details()}
    for port in ir.outputs:
        if port.name not in results:
            raise BackendFailed(f"no operator of the Neutron IR computes its output {port.name}")

    def read(index: int) -> torch.Tensor:
        return torch.as_tensor(interpreter.get_tensor(index))  # a scalar comes as no array

    def run(inputs: Sequence[Any]) -> Dump:
        for port, value in zip(ir.inputs, inputs, strict=True):
            if port.name in feeds:  # the converter strips an input that nothing reads
                laid_out = value.movedim(1, -1) if port.channels_last else value
                interpreter.set_tensor(feeds[port.name], laid_out.contiguous().numpy())
        interpreter.invoke()
        outputs = [
            read(results[p.name]).movedim(-1, 1) if p.channels_last else read(results[p.name]) for p in ir.outputs
        ]
        return Dump(outputs, {name: read(int(name)) for name in tensors})

    return run
