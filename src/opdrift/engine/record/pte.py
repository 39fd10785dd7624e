"""Builds and runs .pte files that show more than the user's does, through ExecuTorch's own schema classes."""

import bisect
import math
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir._serialize._program import PTEFile, deserialize_pte_binary, serialize_pte_binary
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.tensor import get_scalar_type, scalar_type_enum
from flatbuffers.table import Table

from opdrift.engine.graph.ir import TensorSpec, copied
from opdrift.engine.record.data import Emitted, Exposed, Partition, Recording
from opdrift.engine.record.sharing import Sharing

_ALIGNMENT = 64
# The slots of `Program.execution_plan` and `ExecutionPlan.name`. After some imports, ExecuTorch's own readers fail.
_PLANS, _NAME = 6, 4
# Some backends' kernels read a little past the end of a tensor.
_SLACK_BYTES = 128


@dataclass(frozen=True)
class Span:
    """The bytes that a tensor is planned in."""

    area: int
    start: int
    end: int

    def overlaps(self, other: "Span") -> bool:
        return self.area == other.area and self.start < other.end and other.start < self.end


class LoadedMethod:
    """One method of a .pte on the ExecuTorch runtime."""

    def __init__(self, pte: bytes, name: str | None = None) -> None:
        """Without a name, the program's only method."""
        from executorch.runtime import Runtime

        self._program = Runtime.get().load_program(pte)
        self._method = self._program.load_method(name or min(self._program.method_names))

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        # The runtime writes into mutated inputs, and takes only dense tensors.
        return list(self._method.execute(copied(list(inputs))))


def has_backend(delegate: str) -> bool:
    from executorch.runtime import Runtime

    registry = Runtime.get().backend_registry
    return delegate in registry.registered_backend_names and bool(registry.is_available(delegate))


def has_kernel(name: str) -> bool:
    """Whether the runtime on this machine has some overload of an operator such as `aten::sort`."""
    from executorch.runtime import Runtime

    return any(known.partition(".")[0] == name for known in Runtime.get().operator_registry.operator_names)


def input_bounds(pte: bytes, method: str) -> list[tuple[tuple[int, ...], bool] | None]:
    """For each input that is a tensor: its largest shape, and whether it may be smaller."""
    plan = _plan(deserialize_pte_binary(pte), method)
    tensors = (plan.values[index].val for index in plan.inputs)
    return [
        (tuple(t.sizes), t.shape_dynamism != schema.TensorShapeDynamism.STATIC)
        if isinstance(t, schema.Tensor)
        else None
        for t in tensors
    ]


class Arena:
    """New room in a plan, in which no two tensors overlap."""

    def __init__(self, plan: Any, others: Sequence[Any] = (), area: int = 1) -> None:
        """It lies past all that the other plans use, since methods may share their memory.

        Area 1 is the usual one. Runners give others a meaning: Arm's takes the third for its fast memory.
        """
        self._plan, self._id, sizes = plan, area, plan.non_const_buffer_sizes
        sizes += [0] * (area + 1 - len(sizes))
        used = max(size for each in (plan, *others) for size in each.non_const_buffer_sizes[area : area + 1])
        sizes[area] = used + _ALIGNMENT + -used % _ALIGNMENT

    def move(self, values: Iterable[int]) -> None:
        """Give these values, which share their memory, a place that nothing reuses."""
        tensors = [self._plan.values[index].val for index in values]
        planned = [tensor for tensor in tensors if getattr(tensor, "allocation_info", None) is not None]
        place = planned and self.place(max(planned, key=_bytes))
        for tensor in planned:
            tensor.allocation_info = place

    def place(self, tensor: Any) -> Any:
        offset = self._plan.non_const_buffer_sizes[self._id]
        self._plan.non_const_buffer_sizes[self._id] += -(-(_bytes(tensor) + _SLACK_BYTES) // _ALIGNMENT) * _ALIGNMENT
        return schema.AllocationDetails(self._id, offset & 0xFFFFFFFF, offset >> 32)

    def add(self, tensor: Any) -> int:
        """Add a value like the given schema tensor, and return its index."""
        fresh = replace(tensor, data_buffer_idx=0, allocation_info=self.place(tensor), extra_tensor_info=None)
        self._plan.values.append(schema.EValue(fresh))
        return len(self._plan.values) - 1


def _tensor(spec: TensorSpec | None) -> Any:
    if spec is None:
        raise ValueError("a delegate with an argument that is no tensor cannot run alone")
    dynamism = schema.TensorShapeDynamism.DYNAMIC_BOUND if spec.dynamic else schema.TensorShapeDynamism.STATIC
    dtype = scalar_type_enum(spec.dtype)
    return schema.Tensor(dtype, 0, list(spec.shape), list(spec.dim_order), False, 0, 0, None, dynamism)


def pte_of(partition: Partition, blob: bytes | None = None, more_outputs: Sequence[TensorSpec] = ()) -> bytes:
    """A program that calls one delegate and nothing else, with another blob and further outputs if given."""
    data = schema.BackendDelegateDataReference(schema.DataLocation.INLINE, 0)
    specs = [CompileSpec(key, value) for key, value in partition.compile_specs]
    delegate = schema.BackendDelegate(partition.backend_id, data, specs)
    plan = schema.ExecutionPlan(partition.method, schema.ContainerMetadata("", ""), [], [], [], [], [], [delegate], [0])
    arena = Arena(plan)
    plan.inputs = [arena.add(_tensor(spec)) for spec in partition.inputs]
    plan.outputs = [arena.add(_tensor(spec)) for spec in (*partition.outputs, *more_outputs)]
    call = schema.Instruction(schema.DelegateCall(0, plan.inputs + plan.outputs))
    plan.chains = [schema.Chain(plan.inputs, plan.outputs, [call], None)]
    inline = [schema.BackendDelegateInlineData(partition.blob if blob is None else blob)]
    program = schema.Program(0, [plan], [schema.Buffer(b"")], inline, [], schema.SubsegmentOffsets(0, []))
    if (store := partition.named_data) and store.external_data:
        external = {key: entry for file in store.external_data.values() for key, entry in file.items()}
        store = replace(store, pte_data={**store.pte_data, **external}, external_data={})
    return serialized(PTEFile(program, None, store))


def echo(size: int) -> bytes:
    """A program that returns its input of so many floats, and runs no instruction."""
    plan = schema.ExecutionPlan("forward", schema.ContainerMetadata("", ""), [], [], [], [], [], [], [0])
    plan.inputs = plan.outputs = [Arena(plan).add(_tensor(TensorSpec.plain([size], torch.float32)))]
    plan.chains = [schema.Chain(plan.inputs, plan.outputs, [], None)]
    return serialized(PTEFile(schema.Program(0, [plan], [schema.Buffer(b"")], [], [], schema.SubsegmentOffsets(0, []))))


def with_first(pte: bytes, method: str) -> bytes:
    """For a runner that runs the first method. Only two entries in the list of methods change places."""
    program = Table(pte, struct.unpack_from("<I", pte)[0])
    start, count = program.Vector(program.Offset(_PLANS)), program.VectorLen(program.Offset(_PLANS))
    plans = [Table(pte, program.Indirect(start + 4 * number)) for number in range(count)]
    if not (own := [plan.String(plan.Pos + plan.Offset(_NAME)) for plan in plans].index(method.encode())):
        return pte
    edited = bytearray(pte)
    for entry, plan in (start, plans[own]), (start + 4 * own, plans[0]):
        struct.pack_into("<I", edited, entry, plan.Pos - entry)
    return bytes(edited)


def expose(method: str, values: Mapping[str, Emitted], file: PTEFile) -> None:
    """Add a copy of each value, taken when it is ready, after the outputs. The memory plan stays."""
    plan = _plan(file, method)
    plan.operators.append(schema.Operator("aten::alias_copy", "out"))
    arena, chain = Arena(plan, file.program.execution_plan), plan.chains[0]
    before: list[list[Any]] = [[] for _ in range(len(chain.instructions) + 1)]
    for value in values.values():
        copy = arena.add(plan.values[value.value_index].val)
        plan.outputs.append(copy)
        call = schema.KernelCall(len(plan.operators) - 1, [value.value_index, copy, copy])
        before[value.instructions].append(schema.Instruction(call))
    _insert(chain, before)


def _insert(chain: Any, before: Sequence[list[Any]]) -> None:
    """Put further instructions before each of the chain's own, and after the last."""
    instructions: list[Any] = []
    moved_to = []
    for index, copies in enumerate(before):
        moved_to.append(len(instructions))
        instructions += copies + chain.instructions[index : index + 1]
    for instruction in instructions:
        if isinstance(jump := instruction.instr_args, schema.JumpFalseCall):
            jump.destination_instruction = moved_to[jump.destination_instruction]
    chain.instructions = instructions


def keepable(pte: bytes, recording: Recording) -> set[str]:
    """The lowered graph's values that can be outputs without a kernel to copy them."""
    plan = _plan(deserialize_pte_binary(pte), recording.method)
    planned = (n for n, value in enumerate(plan.values) if getattr(value.val, "allocation_info", None) is not None)
    held, sharing = {*planned, *plan.outputs}, Sharing(plan, recording)
    return {name for name, at in recording.emitted.items() if at.value_index in held and not sharing.overwritten(at)}


def probing(
    pte: bytes,
    recording: Recording,
    values: Sequence[Emitted],
    delegates: Sequence[tuple[int, Exposed, Sequence[str]]],
    stamp: Sequence[int],
) -> bytes:
    """The same instructions with further outputs: the values, some tensors of delegates, and the stamp.

    Each delegate is given by one of its results, its new blob, and the tensors to return. A device may have been built
    with only the model's own kernels, so nothing is copied: a value gets memory that nothing reuses. For a result that
    a kernel overwrites in place, its delegate is called twice.
    """
    file = deserialize_pte_binary(pte)
    program, plan = file.program, _plan(file, recording.method)
    arena, calls = Arena(plan), [instruction.instr_args for instruction in plan.chains[0].instructions]
    sharing = Sharing(plan, recording)
    spares = {at: arena.add(plan.values[at.value_index].val) for at in values if sharing.overwritten(at)}
    bases = {sharing.base(at.value_index) for at in values if at not in spares} - set(map(sharing.base, plan.outputs))
    for base in sorted(bases):
        arena.move(sharing.members(base))
    plan.outputs = [*plan.outputs, *(spares.get(at, at.value_index) for at in values)]
    delegate_calls = [call for call in calls if isinstance(call, schema.DelegateCall)]
    for result, exposed, wanted in delegates:
        call = next(call for call in delegate_calls if result in call.args)  # its readers come later
        more = {name: arena.add(_tensor(spec)) for name, spec in exposed.outputs.items()}
        call.args = [*call.args, *more.values()]
        plan.outputs += map(more.__getitem__, wanted)
        data = schema.BackendDelegateDataReference(schema.DataLocation.INLINE, len(program.backend_delegate_data))
        program.backend_delegate_data.append(schema.BackendDelegateInlineData(exposed.blob))
        if sum(other.delegate_index == call.delegate_index for other in delegate_calls) > 1:
            plan.delegates.append(plan.delegates[call.delegate_index])
            call.delegate_index = len(plan.delegates) - 1
        plan.delegates[call.delegate_index] = replace(plan.delegates[call.delegate_index], processed=data)
    before: list[list[Any]] = [[] for _ in range(len(calls) + 1)]
    for at, spare in spares.items():
        call = next(call for call in delegate_calls if at.value_index in call.args)
        again = replace(call, args=[spare if index == at.value_index else index for index in call.args])
        before[calls.index(call)].append(schema.Instruction(again))
    _insert(plan.chains[0], before)
    drop_unused_blobs(program)
    program.constant_buffer = [*(program.constant_buffer or [schema.Buffer(b"")])]
    program.constant_buffer.append(schema.Buffer(struct.pack(f"<{len(stamp)}i", *stamp)))
    mark = _tensor(TensorSpec.plain([len(stamp)], torch.int32))
    plan.values.append(schema.EValue(replace(mark, data_buffer_idx=len(program.constant_buffer) - 1)))
    plan.outputs.append(len(plan.values) - 1)
    plan.chains[0].outputs, plan.container_meta_type = plan.outputs, schema.ContainerMetadata("", "")
    return serialized(file)


def drop_unused_blobs(program: Any) -> None:
    """The serializer refuses a blob that no delegate has any more."""
    everywhere = [(each, n) for each in program.execution_plan for n in range(len(each.delegates))]
    used = sorted({each.delegates[n].processed.index for each, n in everywhere})
    program.backend_delegate_data = [program.backend_delegate_data[index] for index in used]
    for each, n in everywhere:
        data = replace(each.delegates[n].processed, index=used.index(each.delegates[n].processed.index))
        each.delegates[n] = replace(each.delegates[n], processed=data)


def end_reuse(recording: Recording, file: PTEFile) -> None:
    """Use no memory again for another tensor."""
    plan = _plan(file, recording.method)
    arena, sharing = Arena(plan, file.program.execution_plan), Sharing(plan, recording)
    for base in sorted(set(map(sharing.base, range(len(plan.values))))):
        arena.move(sharing.members(base))


@dataclass(frozen=True)
class Footprint:
    """The memory of one value of the lowered graph."""

    held: tuple[Span, ...]
    """Where it may lie. The result of a branch stays where the body that ran has left it."""
    written: tuple[Span, ...]
    """All that is written on the way to it."""


def footprints(pte: bytes, method: str, values: Mapping[str, Emitted]) -> dict[str, Footprint]:
    plan = _plan(deserialize_pte_binary(pte), method)
    calls = [instruction.instr_args for instruction in plan.chains[0].instructions]
    sources: dict[int, list[int]] = defaultdict(list)
    first_use: dict[int, int] = {}
    for position, call in enumerate(calls):
        if isinstance(call, schema.MoveCall):
            sources[call.move_to].append(call.move_from)
        for index in getattr(call, "args", ()):
            first_use.setdefault(index, position)

    def spans(index: int, seen: frozenset[int] = frozenset()) -> Iterator[Span]:
        tensor = plan.values[index].val
        for source in set(sources.get(index, ())) - seen:
            yield from spans(source, seen | {index})
        if index not in sources and (place := getattr(tensor, "allocation_info", None)) is not None:
            yield Span(place.memory_id, place.memory_offset, place.memory_offset + _bytes(tensor))

    ends = sorted({0, *(value.instructions for value in values.values())})
    own = {*plan.inputs, *(value.value_index for value in values.values())}
    inner: dict[int, list[Span]] = defaultdict(list)
    for index, position in first_use.items():
        if index not in own and position < ends[-1]:
            inner[ends[bisect.bisect_right(ends, position)]] += spans(index)
    held = {name: tuple(spans(value.value_index)) for name, value in values.items()}
    return {
        name: Footprint(held[name], (*held[name], *(inner[value.instructions] if value.value_index in sources else ())))
        for name, value in values.items()
    }


def _plan(file: Any, method: str) -> Any:
    return next(plan for plan in file.program.execution_plan if plan.name == method)


def _bytes(tensor: Any) -> int:
    return int(math.prod(tensor.sizes) * get_scalar_type(tensor.scalar_type).itemsize)


def serialized(file: Any) -> bytes:
    file.program.segments = []  # reading leaves an empty one behind, which would shift the new ones
    return bytes(serialize_pte_binary(file, extract_delegate_segments=True))
