"""Runs a .pte on this machine's runtime, with Python serving the delegates and kernels that the runtime lacks.

The runtime cannot call back into Python. So where a method would make such a call, it returns instead, with the call's
arguments as further outputs. It is then run again with the results as further inputs, and jumps to where it left off.
A method keeps its values from one run to the next, so all else is as it ships: the CPU kernels, the memory plan, the
buffers, branches, loops and dynamic shapes.
"""

import importlib
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir._serialize._program import PTEFile, deserialize_pte_binary
from executorch.exir.tensor import get_scalar_type

from opdrift.core.errors import BackendFailed
from opdrift.engine.graph import operators
from opdrift.engine.graph.ir import arranged, copied
from opdrift.engine.record import pte
from opdrift.engine.record.data import Partition

Serve = Callable[[Partition, Sequence[Any]], Sequence[Any]]
Edit = Callable[[PTEFile], None]
_Read = Callable[[Sequence[Any]], Any]
"""Takes one argument of a call out of the method's outputs."""


@dataclass(frozen=True)
class Served:
    """The partitions of one method that the runtime cannot run, and what runs them."""

    partitions: Sequence[Partition]
    serve: Serve


@dataclass(frozen=True)
class _Stop:
    """A call that Python makes."""

    function: Callable[[list[Any]], Sequence[Any]]
    arguments: Sequence[_Read]
    flag: int
    """The position of the input that sends the method to the place after this call."""
    results: Sequence[tuple[int, Callable[[torch.Tensor], torch.Tensor]]]
    """For each, the position of its input, and what brings it into that input's form."""


class ServedProgram:
    """A .pte, edited once and loaded as often as its state is to be reset."""

    def __init__(
        self, content: bytes, data: Sequence[bytes], served: Mapping[str, Served], apart: bool, edit: Edit | None = None
    ) -> None:
        """With `apart`, each method has memory of its own, as in ExecuTorch's `Module`."""
        file = deserialize_pte_binary(content)
        if edit:
            edit(file)
        plans, blobs = file.program.execution_plan, file.program.backend_delegate_data
        area = max(2, *(len(plan.non_const_buffer_sizes) for plan in plans))
        methods = (_Resumable(plan, blobs, served.get(plan.name), area) for plan in plans)
        self._edits = {method.name: method for method in methods if method.stops}
        if self._edits:
            pte.drop_unused_blobs(file.program)
        self._content, self._data = pte.serialized(file) if edit or self._edits else content, joined(data)
        self.kernels = {name for method in self._edits.values() for name in method.kernels}
        self._apart = apart
        self._run: Callable[..., Sequence[Any]] | None = None

    def unload(self) -> None:
        self._run = None

    def __call__(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        # The runtime writes into mutated inputs.
        own = copied([_dense(value) for value in inputs])
        if method not in self._edits:
            return list(self._on_runtime(method, own))
        return self._edits[method].run(partial(self._on_runtime, method, clone_outputs=False), own)

    def _on_runtime(self, method: str, inputs: list[Any], **options: bool) -> Sequence[Any]:
        try:
            run = self._run = self._run or _loaded(self._content, self._data, self._apart)
            return run(method, inputs, **options)
        except RuntimeError as error:
            raise BackendFailed("The ExecuTorch runtime failed.") from error


def _loaded(content: bytes, data: bytes | None, apart: bool) -> Callable[..., Sequence[Any]]:
    from executorch.extension.pybindings.portable_lib import _load_for_executorch_from_buffer
    from executorch.runtime import Runtime

    if apart:
        module = _load_for_executorch_from_buffer(content, data)
        return lambda *given, **options: module.run_method(*given, **options)
    if data is None:
        program = Runtime.get().load_program(content)
    else:
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "data.ptd")).write_bytes(data)
            program = Runtime.get().load_program(content, data_path=file)
    return lambda method, *given, **options: program.load_method(method)._method(*given, **options)


def joined(files: Sequence[bytes]) -> bytes | None:
    """As one .ptd, which is all that the Python runtime takes."""
    if len(files) < 2:
        return next(iter(files), None)
    from executorch.exir._serialize._cord import Cord
    from executorch.exir._serialize.data_serializer import DataPayload
    from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer

    serializer, buffers, entries = FlatTensorSerializer(), list[Any](), {}
    for payload in (serializer.deserialize(Cord(file)) for file in files):
        for key, entry in payload.named_data.items():
            entries[key] = replace(entry, buffer_index=entry.buffer_index + len(buffers), alignment=128)
        buffers += payload.buffers
    return bytes(serializer.serialize(DataPayload(buffers, entries)))


def _dense(value: Any) -> Any:
    """The runtime takes two layouts. An application would have to copy any other, too."""
    other = isinstance(value, torch.Tensor) and not value.is_contiguous(memory_format=torch.channels_last)
    return value.contiguous() if other else value


class _Resumable:
    """Edits one method's plan, if it has a call to serve, and runs it."""

    def __init__(self, plan: Any, blobs: Sequence[Any], served: Served | None, area: int) -> None:
        """`area` is a memory area that no method uses."""
        self.name, self._plan = plan.name, plan
        self.stops: list[_Stop] = []
        self._count, self._idle = len(plan.outputs), list[torch.Tensor]()
        calls = [instruction.instr_args for instruction in plan.chains[0].instructions]
        kernels = _kernels(plan, calls)
        self.kernels = {plan.operators[calls[position].op_index].name for position in kernels}
        foreign = _delegates(plan, calls, blobs, served) | kernels
        if foreign:
            self._arena = pte.Arena(plan, area=area)
            self._edit(calls, foreign)

    def run(self, method: Callable[[list[Any]], Sequence[Any]], inputs: list[Any]) -> list[Any]:
        outputs = method([*inputs, *self._idle])
        while reached := outputs[self._count]:
            stop, given = self.stops[reached - 1], [*inputs, *self._idle]
            results = stop.function([read(outputs) for read in stop.arguments])
            given[stop.flag] = torch.tensor([False])
            for (position, form), result in zip(stop.results, results, strict=True):
                given[position] = form(result)
            outputs = method(given)
        return list(copied(list(outputs[: self._count])))

    def _edit(self, calls: Sequence[Any], foreign: Mapping[int, "_Foreign"]) -> None:
        plan = self._plan
        plan.operators.append(schema.Operator("aten::alias_copy", "out"))
        self._keep_own_tensors()
        never, reached = self._value(schema.Bool(False)), self._value(schema.Int(0))
        plan.outputs = [*plan.outputs, reached]
        # Each run sets the inputs anew, in memory that the plan may have given to another tensor by then.
        originals, plan.inputs = plan.inputs, [self._twin(index) for index in plan.inputs]
        pairs = ((new, old) for new, old in zip(plan.inputs, originals, strict=True) if new != old)
        body = [self._copy(self._plainly(new)[0], self._plainly(old)[0]) for new, old in pairs]
        entries, exits, moved_to = [], [], []
        for position, call in enumerate(calls):
            moved_to.append(len(body))
            if position not in foreign:
                body.append(call)
                continue
            arguments = [self._given_out(index, body) for index in foreign[position].arguments]
            body.append(schema.MoveCall(self._value(schema.Int(len(self.stops) + 1)), reached))
            exits.append(len(body))
            body.append(schema.JumpFalseCall(never, 0))
            flag = self._input(schema.Tensor(schema.ScalarType.BOOL, 0, [1], [0], False, 0, 0, None, _STATIC))
            entries.append((plan.inputs[flag], len(body)))
            results = [self._taken_in(index, body) for index in foreign[position].results]
            self.stops.append(_Stop(foreign[position].function, arguments, flag, results))
        moved_to.append(len(body))
        body.append(schema.MoveCall(self._value(schema.Int(0)), reached))
        for position, call in enumerate(body):
            if isinstance(call, schema.JumpFalseCall):
                own = len(body) if position in exits else moved_to[call.destination_instruction]
                call.destination_instruction = len(entries) + own
        body[:0] = [schema.JumpFalseCall(flag, len(entries) + place) for flag, place in entries]
        self._finish(body)

    def _finish(self, calls: Sequence[Any]) -> None:
        plan, delegating = self._plan, [call for call in calls if isinstance(call, schema.DelegateCall)]
        left = sorted({call.delegate_index for call in delegating})
        plan.delegates = [plan.delegates[index] for index in left]
        for call in delegating:
            call.delegate_index = left.index(call.delegate_index)
        plan.chains = [schema.Chain(plan.inputs, plan.outputs, [schema.Instruction(call) for call in calls], None)]
        plan.container_meta_type = schema.ContainerMetadata("", "")

    def _keep_own_tensors(self) -> None:
        """The memory that a caller lends for an input or output lasts only for one run."""
        for index in {*self._plan.inputs, *self._plan.outputs}:
            tensor = self._plan.values[index].val
            if isinstance(tensor, schema.Tensor) and not (tensor.allocation_info or tensor.data_buffer_idx):
                tensor.allocation_info = self._arena.place(tensor)

    def _value(self, value: Any) -> int:
        self._plan.values.append(schema.EValue(value))
        return len(self._plan.values) - 1

    def _twin(self, index: int) -> int:
        value = self._plan.values[index].val
        return self._arena.add(value) if isinstance(value, schema.Tensor) else index

    def _copy(self, source: int, target: int) -> Any:
        return schema.KernelCall(len(self._plan.operators) - 1, [source, target, target])

    def _input(self, tensor: Any) -> int:
        """Add an input that takes no planned memory, and return its position."""
        unplanned = replace(tensor, data_buffer_idx=0, allocation_info=None, extra_tensor_info=None)
        self._plan.inputs.append(self._value(unplanned))
        idle = torch.ones(tensor.sizes, dtype=get_scalar_type(tensor.scalar_type))
        self._idle.append(arranged(idle.flatten(), tensor.sizes, list(tensor.dim_order)))
        return len(self._plan.inputs) - 1

    def _plainly(self, index: int) -> tuple[int, list[int]]:
        """A value for the tensor's memory that the bindings can pass, and the order in which it has the axes."""
        tensor = self._plan.values[index].val
        order, axes = list(tensor.dim_order), list(range(len(tensor.sizes)))
        if order in (axes, [0, 2, 3, 1]) or tensor.allocation_info is None or tensor.shape_dynamism != _STATIC:
            return index, axes
        sizes = [tensor.sizes[axis] for axis in order]
        return self._value(replace(tensor, sizes=sizes, dim_order=axes, data_buffer_idx=0)), order

    def _given_out(self, index: int, body: list[Any]) -> _Read:
        value = self._plan.values[index].val
        if isinstance(value, schema.IntList | schema.TensorList | schema.OptionalTensorList):
            items = [self._given_out(item, body) if item >= 0 else None for item in value.items]
            return lambda outputs: [item and item(outputs) for item in items]
        if not isinstance(value, schema.Tensor | schema.Int | schema.Double | schema.Bool):
            constant = next(iter(vars(value).values()), None)
            return lambda outputs: constant
        position = len(self._plan.outputs)
        if not isinstance(value, schema.Tensor):
            self._plan.outputs.append(index)
            return lambda outputs: outputs[position]
        source, order = self._plainly(index)
        self._plan.outputs.append(self._twin(source))
        body.append(self._copy(source, self._plan.outputs[-1]))
        back = [order.index(axis) for axis in range(len(order))]
        return lambda outputs: outputs[position].clone().permute(back)

    def _taken_in(self, index: int, body: list[Any]) -> tuple[int, Callable[[torch.Tensor], torch.Tensor]]:
        target, order = self._plainly(index)
        tensor = self._plan.values[target].val
        position, own, dtype = self._input(tensor), list(tensor.dim_order), get_scalar_type(tensor.scalar_type)
        body.append(self._copy(self._plan.inputs[position], target))

        def form(result: torch.Tensor) -> torch.Tensor:
            result = result.permute(order).to(dtype)
            return arranged(result.permute(own).contiguous(), result.shape, own)

        return position, form


_STATIC = schema.TensorShapeDynamism.STATIC


@dataclass(frozen=True)
class _Foreign:
    function: Callable[[list[Any]], Sequence[Any]]
    arguments: Sequence[int]
    results: Sequence[int]
    """Both are indices of the plan's values."""


def _delegates(plan: Any, calls: Sequence[Any], blobs: Sequence[Any], served: Served | None) -> dict[int, _Foreign]:
    """By the position of the instruction."""
    found, seen = {}, Counter[bytes]()
    for position, call in enumerate(calls):
        if served and served.partitions and isinstance(call, schema.DelegateCall):
            blob = bytes(blobs[plan.delegates[call.delegate_index].processed.index].data)
            if alike := [partition for partition in served.partitions if partition.blob == blob]:
                partition = alike[seen[blob] % len(alike)]
                seen[blob] += 1
                count = len(call.args) - len(partition.outputs)
                found[position] = _Foreign(partial(served.serve, partition), call.args[:count], call.args[count:])
    return found


def _kernels(plan: Any, calls: Sequence[Any]) -> dict[int, _Foreign]:
    """Only a vendor's or the user's own operators. No device has a kernel for one of PyTorch's that is missing here."""
    from executorch.runtime import Runtime

    registry, found = Runtime.get().operator_registry, {}
    names = [".".join(filter(None, (operator.name, operator.overload))) for operator in plan.operators]
    if any(name.startswith("quantized_decomposed::") for name in set(names) - registry.operator_names):
        with suppress(ImportError, OSError):  # before ExecuTorch 1.6, these are a library of their own
            importlib.import_module("executorch.kernels.quantized")
    lacking = set(names) - registry.operator_names
    for position, call in enumerate(calls):
        if isinstance(call, schema.KernelCall) and names[call.op_index] in lacking:
            operator = plan.operators[call.op_index]
            if function := _functional(operator.name.replace("::", "."), operator.overload):
                found[position] = _kernel_call(function, call.args)
    return found


def _functional(name: str, overload: str) -> Any:
    """The overload that takes the same arguments as this one, less those that receive the results."""
    try:
        packet: Any = operators.function(name)
    except AttributeError:
        return None
    overloads = {each: getattr(packet, each) for each in packet.overloads()}
    # Of a script's own operator, the worker has only the overload that the graph calls.
    named = overloads.get(overload or "default") or overloads.get(overload.removesuffix("out").rstrip("_") or "default")
    given = [each.name for each in named._schema.arguments if not each.is_out] if named else None
    fitting = (each for each in overloads.values() if [argument.name for argument in each._schema.arguments] == given)
    return next(fitting, None) if operators.is_foreign(name) else None


def _kernel_call(function: Any, values: Sequence[int]) -> _Foreign:
    """An instruction lists the arguments, then the tensors for the results, and then what the kernel returns."""
    parameters, returns = function._schema.arguments, len(function._schema.returns)
    written = [number for number, each in enumerate(parameters) if each.alias_info and each.alias_info.is_write]

    def call(arguments: list[Any]) -> list[Any]:
        named = {
            each.name: get_scalar_type(value) if "ScalarType" in str(each.real_type) and value is not None else value
            for each, value in zip(parameters, arguments, strict=True)
        }
        results = function(**named)
        return [*([results] if returns == 1 else results or ()), *(arguments[number] for number in written)]

    own = values[len(parameters) : len(parameters) + returns]
    return _Foreign(call, values[: len(parameters)], [*own, *(values[number] for number in written)])
