"""Reads and runs a .pte that was built elsewhere. It may be damaged, so both happen in forks of the worker."""

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir.passes.quantize_io_pass import get_config_method_name
from executorch.exir.tensor import get_scalar_type
from executorch.runtime import Runtime

from opdrift.core import targets
from opdrift.core.board import INTEGERS, Exchange, Port, Pte, PteContents, PteMethod, Side
from opdrift.core.errors import BadInput
from opdrift.core.isolation import Died, isolated
from opdrift.core.progress import Progress
from opdrift.engine.execute.serving import ServedProgram
from opdrift.engine.record import pte

_READING_SECONDS = 120
_SCALARS = {"Int": "int_val", "Double": "double_val", "Bool": "bool_val", "String": "string_val"}


def describe(file: Path, progress: Progress) -> PteContents:
    progress("runtime", f"reading {file.name}")
    Runtime.get()  # once, and not in each fork
    try:
        return isolated(lambda: _described(file.read_bytes()), _READING_SECONDS)
    except Died as error:
        raise BadInput(
            f"{file}: is cut short or damaged, or from a later ExecuTorch ({str(error)[:200]}). "
            "Copy it again, in binary mode, or export it anew."
        ) from None


def execute(program: Pte, calls: Sequence[Sequence[Any]], seconds: float) -> list[list[Any]]:
    """The outputs of consecutive calls of a freshly loaded method. Raises `Died`."""

    def run() -> list[list[Any]]:
        data = [file.read_bytes() for file in program.data]
        loaded = ServedProgram(program.file.read_bytes(), data, {}, apart=bool(data))
        return [loaded(program.method.name, inputs) for inputs in calls]

    Runtime.get()
    return isolated(run, seconds)


def exchange_of(content: bytes, method: str) -> Exchange:
    """Of a program that opdrift made."""
    plan = next(plan for plan in deserialize_pte_binary(content).program.execution_plan if plan.name == method)
    inputs, outputs = (tuple(_port(plan.values[index].val) for index in side) for side in (plan.inputs, plan.outputs))
    return Exchange(inputs, outputs)


def _described(content: bytes) -> PteContents:
    program = deserialize_pte_binary(content).program
    plans = program.execution_plan
    if not plans:
        raise ValueError("it has no method")
    constants = {
        plan.name: tuple(_constant(plan.values[index].val) for index in plan.outputs)
        for plan in plans
        if not plan.inputs and not any(chain.instructions for chain in plan.chains)
    }
    running = [plan for plan in plans if plan.name not in constants]
    methods = tuple(
        replace(_method(plan, constants, alone=len(running) == 1), precision=_precision(program, plan))
        for plan in running
    )
    missing = {backend for method in methods for backend in method.backends if not pte.has_backend(backend)}
    return PteContents(len(content), methods, constants, tuple(sorted(missing)))


def _method(plan: Any, constants: Mapping[str, tuple[Any, ...]], alone: bool) -> PteMethod:
    # ExecuTorch's passes for quantized inputs and outputs leave the scales in constant methods.
    prefixes = [plan.name, *[None] * (alone or plan.name == "forward")]

    def port(side: Side, number: int, index: int) -> Port:
        found = _port(plan.values[index].val)
        for prefix in prefixes if found.dtype in INTEGERS else ():
            scale, zero_point = (
                constants.get(get_config_method_name(prefix, side, number, k)) for k in ("scale", "zp")
            )
            if scale and zero_point:
                return replace(found, scale=float(scale[0]), zero_point=int(zero_point[0]))
        return found

    details = (getattr(value.val, "extra_tensor_info", None) for value in plan.values)
    return PteMethod(
        name=plan.name,
        inputs=tuple(port("input", number, index) for number, index in enumerate(plan.inputs)),
        outputs=tuple(port("output", number, index) for number, index in enumerate(plan.outputs)),
        backends=tuple(delegate.id for delegate in plan.delegates),
        cpu_operators=tuple(sorted({".".join(filter(None, (op.name, op.overload))) for op in plan.operators})),
        external_data=any(info and info.location == schema.TensorDataLocation.EXTERNAL for info in details),
    )


def _precision(program: Any, plan: Any) -> str | None:
    """That of the coarsest numbers in the method."""
    tensors = (value.val for value in plan.values if isinstance(value.val, schema.Tensor))
    dtypes = {get_scalar_type(tensor.scalar_type) for tensor in tensors}
    found: set[str | None] = {"fp32", *["fp16"] * (torch.float16 in dtypes), *[None] * (torch.bfloat16 in dtypes)}
    if any("quant" in operator.name for operator in plan.operators) or dtypes & {torch.int8, torch.int16, torch.uint16}:
        return "quantized"
    for delegate in plan.delegates:
        reader = targets.for_delegate(delegate.id).precision_reader
        blob = program.backend_delegate_data[delegate.processed.index].data
        found.add(pkgutil.resolve_name(reader)(blob) if reader else None)
    return next(name for name in ("quantized", None, "fp16", "fp32") if name in found)


def _port(value: Any) -> Port:
    if not isinstance(value, schema.Tensor):
        return Port(type(value).__name__)
    if sorted(value.dim_order) != list(range(len(value.sizes))):
        raise ValueError("a tensor's axes do not match its shape")
    dtype = str(get_scalar_type(value.scalar_type)).removeprefix("torch.")
    dynamic = value.shape_dynamism != schema.TensorShapeDynamism.STATIC
    return Port(dtype, tuple(map(int, value.sizes)), tuple(map(int, value.dim_order)), dynamic)


def _constant(value: Any) -> Any:
    field = _SCALARS.get(type(value).__name__)
    return getattr(value, field) if field else str(_port(value))
