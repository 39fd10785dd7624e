"""A partition's IR, which is a TFLite model, and how LiteRT's reference kernels run it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from opdrift.backend import BackendFailed, Dump, Runner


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
