"""What `compare` is given: a .pte, how a board holds its inputs and outputs, and where those come from."""

import difflib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from opdrift.core.errors import BadInput
from opdrift.core.runner import RunnerCommand
from opdrift.core.words import counted

Side = Literal["input", "output"]

FLOATS = ("float16", "bfloat16", "float32", "float64")
QUANTIZED = ("int8", "uint8", "int16", "uint16")
INTEGERS = (*QUANTIZED, "int32", "int64")


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    dtype: str
    shape: tuple[int, ...] | None = None
    """None for a value that is no tensor. The upper bound, if it is dynamic."""
    dim_order: tuple[int, ...] = ()
    """The axes as they lie in memory, the outermost first."""
    dynamic: bool = False
    scale: float | None = None
    zero_point: int = 0

    @property
    def layout(self) -> str:
        axes = tuple(range(len(self.dim_order)))
        if self.dim_order == axes:
            return "contiguous"
        last = len(axes) > 3 and self.dim_order == (0, *axes[2:], 1)
        return "channels-last" if last else f"dim order {list(self.dim_order)}"

    def __str__(self) -> str:
        return self.dtype if self.shape is None else f"{self.dtype} {'up to ' * self.dynamic}{list(self.shape)}"


@dataclass(frozen=True)
class PteMethod:
    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    backends: tuple[str, ...] = ()
    """One for each delegate."""
    cpu_operators: tuple[str, ...] = ()
    external_data: bool = False
    """Whether weights lie in a .ptd file."""
    precision: str | None = None
    """`fp32`, `fp16` or `quantized`; None where a delegate does not show it."""


@dataclass(frozen=True)
class PteContents:
    size_bytes: int
    methods: tuple[PteMethod, ...]
    constants: dict[str, tuple[int | float | bool | str, ...]]
    """The methods that only return fixed values."""
    missing_backends: tuple[str, ...]
    """Those that this machine's runtime was built without."""

    def choose(self, name: str | None, file: Path) -> "Pte":
        methods = {method.name: method for method in self.methods}
        wanted = name or (self.methods[0].name if len(methods) == 1 else "forward")
        if wanted not in methods:
            near = difflib.get_close_matches(wanted, methods, n=1) if name else []
            raise BadInput(
                f"{file}: has no method {wanted!r}. Its methods are {', '.join(methods) or 'all constants'}. "
                f"Choose one with --method{f', such as {near[0]}' if near else ''}."
            )
        return Pte(file, methods[wanted], self.missing_backends)


@dataclass(frozen=True)
class Pte:
    """A .pte, and the method that stands for the model."""

    file: Path
    method: PteMethod
    missing_backends: tuple[str, ...]
    data: tuple[Path, ...] = ()
    """Its .ptd files."""

    @property
    def obstacle(self) -> str | None:
        """Why this machine cannot run it."""
        if missing := sorted(set(self.missing_backends) & set(self.method.backends)):
            return f"needs the backend {', '.join(missing)}, which this machine's ExecuTorch runtime lacks"
        return (
            "keeps its weights in a .ptd file, which --ptd does not name"
            if self.method.external_data and not self.data
            else None
        )


@dataclass(frozen=True)
class Stored:
    """The user's word on how the board holds a tensor."""

    side: Side
    index: int
    dtype: str
    scale: float | None = None
    zero_point: int = 0


@dataclass(frozen=True)
class Board:
    """Where the outputs to judge come from: files, a command, or else the .pte on this machine's runtime."""

    pte: Pte | None = None
    method: str = "forward"
    outputs: Path | None = None
    runner: RunnerCommand | None = None
    stored: tuple[Stored, ...] = ()
    precision: str | None = None
    """That of its program, as `PteMethod` or a recipe names it; None if that is not known."""

    @property
    def is_elsewhere(self) -> bool:
        return bool(self.outputs or self.runner)

    @property
    def resets_state(self) -> bool:
        """Whether each sample runs from fresh state."""
        return self.is_elsewhere and not (self.runner and self.runner.makes_calls)


@dataclass(frozen=True)
class Exchange:
    """The model's inputs and outputs, as the board has them."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    leading: int = 0
    """The mutated inputs, which a .pte returns before the model's outputs."""
    stateful: bool = False

    @property
    def written(self) -> list[int]:
        """The outputs for which a runner writes a file."""
        return [number for number, port in enumerate(self.outputs) if port.shape is not None]


def agreed(model: Exchange, built: Pte | None, stored: Sequence[Stored]) -> Exchange:
    """What the .pte says of the model's inputs and outputs, if there is one, and over that what the user says."""
    exchange = _of_program(model, built.file, built.method) if built else model
    ports = {"input": list(exchange.inputs), "output": list(exchange.outputs)}
    for given in stored:
        flag, known = f"--stored {given.side}{given.index}", ports[given.side]
        if given.index >= len(known) or known[given.index].shape is None:
            raise BadInput(f"{flag}: no such tensor. The model has {counted(len(known), given.side)}, counted from 0.")
        port = known[given.index]
        if built and port.dtype != given.dtype:
            raise BadInput(f"{flag}: says {given.dtype}, but in {built.file} it is {port.dtype}. Give that.")
        known[given.index] = replace(port, dtype=given.dtype, scale=given.scale, zero_point=given.zero_point)
    for number, (own, port) in enumerate(zip(model.inputs, ports["input"], strict=True)):
        if own.dtype in FLOATS and port.dtype in INTEGERS and port.scale is None:
            raise BadInput(
                f"{built.file if built else '--stored'}: takes input {number} as {port.dtype}, on no stated scale. "
                f"Add --stored input{number}={port.dtype},SCALE,ZERO_POINT with the values of your export."
            )
    return replace(exchange, inputs=tuple(ports["input"]), outputs=tuple(ports["output"]))


def _of_program(model: Exchange, file: Path, method: PteMethod) -> Exchange:
    way_out = "Give the model and example inputs that it was exported from, or choose another --method."
    leading = len(method.outputs) - len(model.outputs)
    if len(method.inputs) != len(model.inputs) or leading not in (0, model.leading):
        raise BadInput(
            f"{file}: {method.name} has {counted(len(method.inputs), 'input')} and "
            f"{counted(len(method.outputs), 'output')}, but the model has {len(model.inputs)} and "
            f"{len(model.outputs)}. {way_out}"
        )
    for number, (own, port) in enumerate(zip(model.inputs, method.inputs, strict=True)):
        if not _takes(port, own):
            reordered = own.shape != port.shape and sorted(own.shape or ()) == sorted(port.shape or ())
            hint = "If the export transposed it, do the same in the model's forward." if reordered else way_out
            raise BadInput(f"{file}: input {number} of {method.name} is {port}, but the model's is {own}. {hint}")
    return replace(model, inputs=method.inputs, outputs=method.outputs[leading:], leading=leading)


def _takes(port: Port, own: Port) -> bool:
    if port.shape is None or own.shape is None:
        return port.shape == own.shape
    kinds = (FLOATS + INTEGERS if own.dtype in FLOATS else INTEGERS if own.dtype in INTEGERS else ()) + (own.dtype,)
    sized = len(port.shape) == len(own.shape) if port.dynamic or own.dynamic else port.shape == own.shape
    return port.dtype in kinds and sized


def parse_stored(text: str) -> Stored:
    """`output0=int8,0.05,-3` or `input1=float16`. Raises ValueError for anything else."""
    name, _, value = text.partition("=")
    side: Side = "input" if name.startswith("input") else "output"
    index = name.removeprefix(side)
    dtype, *grid = (part.strip() for part in value.split(","))
    if not (name.startswith(side) and index.isdecimal()) or dtype not in (INTEGERS if grid else FLOATS + INTEGERS):
        raise ValueError(text)
    if not grid:
        return Stored(side, int(index), dtype)
    scale, zero_point = grid
    if not 0 < float(scale) < math.inf:
        raise ValueError(text)
    return Stored(side, int(index), dtype, float(scale), int(zero_point))
