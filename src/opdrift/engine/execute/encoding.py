"""Between PyTorch's tensors and the bytes that a board reads and writes."""

import math
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from opdrift.bundle.data.output_files import OutputFile
from opdrift.core.board import Port
from opdrift.core.errors import BadInput, one_line
from opdrift.engine.graph.ir import TensorSpec, arranged, as_bytes
from opdrift.engine.graph.quantization import Grid
from opdrift.engine.load.input_files import narrowed

_NUMBERS: dict[type, str] = {bool: "?", int: "q", float: "d"}


@dataclass(frozen=True)
class RawOutput:
    """One output as it came back."""

    data: torch.Tensor
    """Its bytes."""
    dtype: torch.dtype | None = None
    shape: tuple[int, ...] | None = None
    """Both None for a raw file, which does not say."""
    file: Path | None = None
    resolution: float = 0
    """The step that its values were rounded to, if they came as text."""
    logged: bool = False
    """Whether the file is a serial log."""

    @staticmethod
    def of(tensor: torch.Tensor) -> "RawOutput":
        return RawOutput(as_bytes(tensor).clone(), tensor.dtype, tuple(tensor.shape))

    def values(self, dtype: torch.dtype, count: int) -> torch.Tensor | None:
        """As so many values in a row, if it is of that size."""
        if len(self.data) != count * dtype.itemsize or self.dtype not in (None, dtype):
            return None
        return self.data.view(dtype) if count else torch.empty(0, dtype=dtype)


def port_of(value: Any, spec: TensorSpec | None = None) -> Port:
    if not isinstance(value, torch.Tensor):
        return Port(type(value).__name__)
    spec = spec or TensorSpec.plain(value.shape, value.dtype)
    return Port(name_of(spec.dtype), spec.shape, spec.dim_order, bool(spec.dynamic))


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_of(port: Port) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, port.dtype)
    return dtype


def grid_of(port: Port) -> Grid | None:
    if port.scale is None:
        return None
    limits = torch.iinfo(dtype_of(port))
    return Grid(port.scale, port.zero_point, limits.min, limits.max)


def fed(value: Any, port: Port, what: str) -> Any:
    """An input in the port's dtype, scale and layout."""
    if port.shape is None:
        return value
    dtype = dtype_of(port)
    spec = TensorSpec(port.shape, dtype, port.dim_order, frozenset(range(len(port.shape)) if port.dynamic else ()))
    if not spec.admits(tuple(value.shape)):
        raise BadInput(f"{what} has the shape {list(value.shape)}, but the program takes {port}. Give such samples.")
    if grid := grid_of(port):
        value = ((value.float() * (1 / grid.scale)).round() + grid.zero_point).clamp(grid.low, grid.high)
    elif value.is_floating_point() and dtype.is_floating_point:
        value = narrowed(value, dtype, what)
    elif not value.is_floating_point() and not torch.equal(value.to(dtype).to(value.dtype), value):
        raise BadInput(f"{what} has values that do not fit the program's {port.dtype}. Give other samples.")
    return spec.laid_out(value.to(dtype))


def raw(value: Any, port: Port) -> bytes:
    """An input's file. A runner wants one for a plain number too, and even for None."""
    if port.shape is not None:
        return memory(value, port).numpy().tobytes()
    return struct.pack(f"<{_NUMBERS[type(value)]}", value) if type(value) in _NUMBERS else b""


def memory(tensor: torch.Tensor, port: Port) -> torch.Tensor:
    """The bytes of a tensor that is in the port's dtype."""
    return as_bytes(tensor.permute(port.dim_order))


def read(place: OutputFile) -> RawOutput:
    try:
        if place.file.suffix.lower() != ".npy":
            return RawOutput(torch.from_numpy(np.fromfile(place.file, dtype=np.uint8)), file=place.file)
        array = np.load(place.file, mmap_mode="r", allow_pickle=False)
        array = array if place.row is None else array[place.row]
        values = torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("=")))
        return replace(RawOutput.of(values), file=place.file)
    except (OSError, ValueError, EOFError, TypeError, AttributeError) as error:
        raise BadInput(f"{place.file}: cannot be read ({one_line(error)}). Save or copy the output again.") from None


def decoded(buffer: RawOutput, port: Port, shape: tuple[int, ...]) -> torch.Tensor | None:
    """The output as an application that trusts the port would read it; None if it has another size."""
    dtype = buffer.dtype or dtype_of(port)
    values = buffer.values(dtype, math.prod(shape))
    if values is None:
        return None
    own = port.shape if port.shape is not None and not port.dynamic and math.prod(port.shape) == len(values) else shape
    # An array of the tensor's own shape has been put in order already.
    in_order = buffer.shape is not None and _squeezed(buffer.shape) == _squeezed(own)
    if not in_order and len(port.dim_order) == len(own):
        values = arranged(values, own, port.dim_order)
    grid = grid_of(port) if dtype == dtype_of(port) else None
    return (grid.dequantize(values) if grid else values).reshape(shape)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
