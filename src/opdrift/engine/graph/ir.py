"""A graph as plain data. Unlike an FX graph it pickles, and no later pass can change it."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

Sample = tuple[Any, ...]
"""One value for each input of the exported graph."""

INPUT = "input"
CONSTANT = "constant"
GETITEM = "_operator:getitem"
DELEGATE = "delegate"
"""Arguments: the partition's index, then its inputs."""
OBSERVER = "observer"
"""Where a prepared graph will be quantized. Arguments: the tensor, then the index of its scale group."""


@dataclass(frozen=True)
class Ref:
    """An argument that is another node's value."""

    name: str


@dataclass(frozen=True)
class OperatorName:
    """An argument that is an operator, as `auto_functionalized` takes one."""

    target: str


@dataclass(frozen=True)
class Axis:
    """An axis that was declared dynamic. Its size is `factor` times a symbol, plus `offset`."""

    symbol: str
    low: int
    high: int
    """The symbol's bounds. Where none was declared, ExecuTorch takes the example's size."""
    factor: int = 1
    offset: int = 0
    bounded: bool = True

    def size(self, value: int) -> int:
        return self.factor * value + self.offset


def _hint(size: Any) -> int:
    return int(size.node.hint or 2) if isinstance(size, torch.SymInt) else int(size)


def planned_size(size: Any) -> int:
    # ExecuTorch plans an unbounded axis at the size of the example.
    return (bounds(size)[1] or _hint(size)) if isinstance(size, torch.SymInt) else int(size)


def bounds(size: Any) -> tuple[int, int | None]:
    """The least and the greatest value of a symbolic size."""
    known = size.node.shape_env.bound_sympy(size.node.expr)
    return int(known.lower) if known.lower.is_Integer else 0, int(known.upper) if known.upper.is_Integer else None


@dataclass(frozen=True)
class TensorSpec:
    """A tensor's shape, dtype and order in memory."""

    shape: tuple[int, ...]
    """The upper bound, for an axis that is dynamic."""
    dtype: torch.dtype
    dim_order: tuple[int, ...]
    dynamic: frozenset[int] = frozenset()
    declared: tuple[tuple[int, Axis], ...] = field(default=(), compare=False)
    """Only for the inputs of a program: each dynamic axis, by its number."""

    @staticmethod
    def plain(shape: Iterable[int], dtype: torch.dtype) -> "TensorSpec":
        """Contiguous, and of a fixed shape."""
        sizes = tuple(shape)
        return TensorSpec(sizes, dtype, tuple(range(len(sizes))))

    @staticmethod
    def of(value: Any) -> "TensorSpec | None":
        """None for anything but a tensor."""
        if not isinstance(value, torch.Tensor):
            return None
        dynamic = frozenset(axis for axis, size in enumerate(value.shape) if isinstance(size, torch.SymInt))
        strides = [_hint(stride) for stride in value.stride()]
        order = tuple(range(value.dim()))
        sized = [stride for size, stride in zip(value.shape, strides, strict=True) if _hint(size) > 1]
        if 0 not in sized and sized != sorted(sized, reverse=True):
            order = tuple(value.dim_order())
        return TensorSpec(tuple(map(planned_size, value.shape)), value.dtype, order, dynamic)

    @property
    def is_contiguous(self) -> bool:
        return self.dim_order == tuple(sorted(self.dim_order))

    def admits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.shape) and all(
            size == bound or (axis in self.dynamic and size <= bound)
            for axis, (size, bound) in enumerate(zip(shape, self.shape, strict=True))
        )

    def laid_out(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same values in this spec's memory order."""
        return arranged(tensor.permute(self.dim_order).contiguous(), tensor.shape, self.dim_order)

    def encode(self, tensor: torch.Tensor) -> bytes:
        """The raw file that a runner takes for this tensor."""
        return as_bytes(tensor.permute(self.dim_order)).numpy().tobytes()

    def decode(self, raw: bytes) -> torch.Tensor:
        """The tensor in a runner's raw file. Raises ValueError for a file of another size."""
        if len(raw) != self.nbytes:
            raise ValueError(f"it has {len(raw):,} bytes, and the tensor takes {self.nbytes:,}")
        return self.arranged(torch.frombuffer(bytearray(raw), dtype=self.dtype) if raw else torch.empty(0))

    def arranged(self, values: torch.Tensor) -> torch.Tensor:
        """The tensor whose memory holds these values."""
        return arranged(values, self.shape, self.dim_order).to(self.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def arranged(values: torch.Tensor, shape: Sequence[int], order: Sequence[int]) -> torch.Tensor:
    """The tensor of this shape whose axes lie in memory in this order."""
    stored = values.reshape([shape[axis] for axis in order])
    return stored.permute([order.index(axis) for axis in range(len(shape))])


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Its elements in row-major order, as uint8."""
    flat = tensor.detach().reshape(-1)
    dense = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8) if dense.numel() else torch.empty(0, dtype=torch.uint8)


def digest(sample: Sample) -> bytes:
    hashed = hashlib.sha256()
    for value in (value for value in sample if isinstance(value, torch.Tensor)):
        hashed.update(repr((value.shape, value.dim_order())).encode())
        hashed.update(as_bytes(value).numpy().data)
    return hashed.digest()


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    target: str
    """An operator (`aten.add.Tensor`), a Python function (`module:name`) or one of this module's constants."""
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    spec: TensorSpec | None = None
    """None for a value that is not one tensor."""
    origin: tuple[str, ...] = ()
    """The ids of the exported operators that this node was made of."""
    holds: tuple[str, ...] = ()
    """The values of an earlier graph that this node stands for."""
    scopes: tuple[tuple[str, tuple[str, str]], ...] = ()
    """The items of its `nn_module_stack`. Settings for single modules go by them."""

    @cached_property
    def reads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(ref.name for ref in refs((self.args, self.kwargs))))

    @property
    def is_call(self) -> bool:
        return self.target not in (INPUT, CONSTANT)


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: Mapping[str, Node]
    """In an order in which they can run."""
    constants: Mapping[str, Any]
    outputs: tuple[Any, ...]
    state: tuple[str, ...] = ()
    """The mutable buffers: constants at their initial values or, in a graph for a sequence, the last inputs."""
    aliased: bool = False
    """Whether some in-place operator's effect is read through another node than its own."""
    updates: Mapping[str, str] = field(default_factory=dict)
    """For each buffer in `state`, where known, the value that the next call starts from."""
    bare_output: bool = False
    """Whether the graph returns its one output as it is, not in a tuple: a loop's condition does."""
    paths: Mapping[str, str] = field(default_factory=dict)
    """For each buffer in `state`, its name in the module, which every graph of one model shares."""
    stored: tuple[tuple[str, str], ...] = ()
    """The same pairs for all tensors of the module. Another method may write one that this graph only reads."""
    written: tuple[tuple[str, str], ...] = ()
    """Each input that the model changes in place, with the value that it leaves there."""

    @cached_property
    def inputs(self) -> tuple[Node, ...]:
        return tuple(node for node in self.nodes.values() if node.target == INPUT)

    @cached_property
    def calls(self) -> tuple[Node, ...]:
        return tuple(node for node in self.nodes.values() if node.is_call)

    @property
    def output_specs(self) -> list[TensorSpec | None]:
        return [self.nodes[output.name].spec if isinstance(output, Ref) else None for output in self.outputs]

    @cached_property
    def results(self) -> frozenset[str]:
        """The outputs, and the state that a call leaves."""
        return frozenset((*(ref.name for ref in refs(self.outputs)), *self.updates.values()))

    @cached_property
    def readers(self) -> Mapping[str, list[Node]]:
        found: dict[str, list[Node]] = {name: [] for name in self.nodes}
        for node in self.calls:
            for name in node.reads:
                found[name].append(node)
        return found

    @cached_property
    def position(self) -> Mapping[str, int]:
        return {name: index for index, name in enumerate(self.nodes)}

    @cached_property
    def varying(self) -> frozenset[str]:
        """The values that depend on an input or on state."""
        found = {*self.state, *(node.name for node in self.inputs)}
        for node in self.calls:
            if not found.isdisjoint(node.reads):
                found.add(node.name)
        return frozenset(found)

    @cached_property
    def live(self) -> frozenset[str]:
        """The values that reach an output or the state."""
        ends = list(self.results)
        if self.aliased and self.state:  # operators such as `copy_` write it
            ends += (node.name for node in self.calls if "_." in node.target)
        return frozenset(node.name for node in self.ancestors(ends))

    @cached_property
    def holders(self) -> Mapping[str, Node]:
        """For each value of the earlier graph, the node that has it: the last piece made of its operator."""
        return {value: node for node in self.nodes.values() for value in node.holds}

    def ancestors(self, names: Iterable[str], stop: Callable[[str], bool] = lambda _: False) -> list[Node]:
        """The named nodes and all that they need, in running order, short of the values where `stop` holds."""
        seen = set(names)
        pending = list(seen)
        while pending:
            for name in self.nodes[pending.pop()].reads:
                if name not in seen and not stop(name):
                    seen.add(name)
                    pending.append(name)
        return [self.nodes[name] for name in sorted(seen, key=self.position.__getitem__)]


def carried(graph: Graph) -> list[str]:
    """The buffers that a graph for a sequence takes as its last inputs."""
    return [name for name in graph.state if graph.nodes[name].target == INPUT]


def initial_state(graph: Graph) -> dict[str, torch.Tensor]:
    """Each mutable buffer's first value, by its name in the module."""
    return {path: graph.constants[name] for name, path in graph.paths.items()}


def own_inputs(graph: Graph, sample: Sequence[Any]) -> Sample:
    """The sample as the model itself takes it, without such buffers."""
    return tuple(sample[: len(graph.inputs) - len(carried(graph))])


def delegate_calls(graph: Graph) -> list[Node]:
    """The calls of delegates, without those in a branch or loop."""
    return [node for node in graph.calls if node.target == DELEGATE]


def refs(argument: Any) -> Iterator[Ref]:
    if isinstance(argument, Ref):
        yield argument
    elif isinstance(argument, tuple | list | dict):
        for item in argument.values() if isinstance(argument, dict) else argument:
            yield from refs(item)


def mapped(argument: Any, leaf: Callable[[Any], Any]) -> Any:
    """The argument with `leaf` applied to all that is not a container."""
    if isinstance(argument, tuple):
        return tuple(mapped(item, leaf) for item in argument)
    if isinstance(argument, list):
        return [mapped(item, leaf) for item in argument]
    if isinstance(argument, dict):
        return {key: mapped(item, leaf) for key, item in argument.items()}
    return leaf(argument)


def copied(argument: Any) -> Any:
    """The argument with a copy of each of its tensors."""
    return mapped(argument, lambda item: item.clone() if isinstance(item, torch.Tensor) else item)


def resolved(argument: Any, values: Mapping[str, Any]) -> Any:
    return mapped(argument, lambda item: values[item.name] if isinstance(item, Ref) else item)
