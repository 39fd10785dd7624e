"""Reads what a file holds, without running any code in it, and fits it to one input of the model."""

import math
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from opdrift.bundle.data import discovery, flat, images, text
from opdrift.core.errors import BadInput, one_line
from opdrift.core.recipe import Reading
from opdrift.engine.graph.ir import TensorSpec

Array = torch.Tensor | np.ndarray[Any, Any]
"""A NumPy array may be mapped from its file, and has no memory layout worth keeping."""
Content = Array | list[Any] | dict[str, Any]


@dataclass(frozen=True)
class Slot:
    name: str
    spec: TensorSpec

    def __str__(self) -> str:
        sizes = (f"<={size}" if axis in self.spec.dynamic else str(size) for axis, size in enumerate(self.spec.shape))
        return f"the input {self.name} [{', '.join(sizes)}]"

    @property
    def dtype(self) -> str:
        return str(self.spec.dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Stack:
    """A file's samples for one input. Each is read and converted when it is asked for."""

    arrays: Sequence[Any]
    slot: Slot
    where: str
    channels_last: bool = False
    typed: bool = True
    """False for text, whose numbers have no dtype."""

    def __len__(self) -> int:
        return len(self.arrays)

    def __getitem__(self, index: int) -> torch.Tensor:
        array, spec = self.arrays[index], self.slot.spec
        if isinstance(array, torch.Tensor):
            tensor = array.detach()
        elif array.dtype.kind in "biuf" and array.dtype.itemsize <= 8:
            tensor = torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("=")))
        else:
            raise self._refusal(array)
        if self.channels_last or not isinstance(array, torch.Tensor):
            tensor = spec.laid_out(tensor.movedim(-1, 1) if self.channels_last else tensor)
        if tensor.dtype == spec.dtype:
            return tensor
        floats = tensor.is_floating_point()
        # Wider floats and integers are what NumPy saves by default. Any other dtype means other data.
        wider = floats == spec.dtype.is_floating_point and tensor.dtype.itemsize > spec.dtype.itemsize
        if wider or not self.typed or (tensor.dtype, spec.dtype) == (torch.int32, torch.int64):
            if spec.dtype.is_floating_point:
                return narrowed(tensor, spec.dtype, f"{self.where}: the input {self.slot.name}")
            if torch.equal((converted := tensor.to(spec.dtype)).to(tensor.dtype), tensor):
                return converted
        raise self._refusal(array)

    def _refusal(self, array: Any) -> BadInput:
        given = f"the dtype {str(array.dtype).removeprefix('torch.')}" if self.typed else "fractions or large numbers"
        return BadInput(
            f"{self.where}: has {given}, but the input {self.slot.name} is {self.slot.dtype}. "
            "Convert it as your application does, and save it again."
        )


def narrowed(tensor: torch.Tensor, dtype: torch.dtype, what: str) -> torch.Tensor:
    """In a float dtype that holds its values. Only a mask's one negative number may become infinite."""
    converted = tensor.to(dtype)
    lost = tensor[converted.isinf() & tensor.isfinite()].unique()
    if len(lost) > 1 or (len(lost) and lost[0] > 0):
        raise BadInput(
            f"{what} has values such as {float(lost[-1]):.4g}, which {str(dtype).removeprefix('torch.')} cannot hold. "
            "Scale the data, or use a wider precision."
        )
    return converted


def stack(item: Array | Path, slot: Slot, reading: Reading, where: str) -> Stack:
    """A path is a file that has no shape of its own, or an image."""
    if not isinstance(item, Path):
        return _shaped(item, slot, reading, where)
    kind = discovery.kind_of(item)
    if kind is discovery.IMAGES:
        return batch([item], slot, reading)
    if kind is discovery.RAW:
        if (gathered := flat.with_twin(item)) is not None:
            return _shaped(gathered, slot, Reading(), str(item))
        last = _channels_last(slot, reading, item)
        return Stack(flat.of_raw(item, _form(slot, last), slot.dtype, reading.raw_dtype), slot, str(item), last)
    table = text.read(item)
    if table.shape:
        return replace(_shaped(table.values.reshape(table.shape), slot, reading, str(item)), typed=False)
    last = _channels_last(slot, reading, item)
    return Stack(flat.of_table(table, _form(slot, last), item), slot, str(item), last, typed=False)


def batch_size(slot: Slot) -> int:
    """How many images make a sample."""
    return slot.spec.shape[0] if len(slot.spec.shape) == 4 and 0 not in slot.spec.dynamic else 1


def batch(paths: Sequence[Path], slot: Slot, reading: Reading) -> Stack:
    arrays = [images.read(path, _form(slot, False), slot.dtype, reading) for path in paths]
    if len(arrays) != batch_size(slot) or len({array.shape for array in arrays}) > 1:
        raise BadInput(
            f"{paths[0]}: begins a batch of {len(paths)} image(s), but {slot} takes {batch_size(slot)} of one size. "
            "Give whole batches, or export the model for one image."
        )
    return Stack([np.stack(arrays) if len(slot.spec.shape) == 4 else arrays[0]], slot, str(paths[0]))


def _shaped(array: Array, slot: Slot, reading: Reading, where: str) -> Stack:
    own = _samples(array, slot.spec)
    moved = _samples(array, _moved(slot.spec)) if len(slot.spec.shape) in (4, 5) else None
    if moved is not None and reading.layout == "nhwc" and not (own is not None and _may_end_in_channels(slot.spec)):
        return Stack(moved, slot, where, channels_last=True)
    if own is not None:
        return Stack(own, slot, where)
    way_out = (
        "Save that shape, or a stack of it." if moved is None else "If its channels come last, give --layout nhwc."
    )
    raise BadInput(f"{where}: has the shape {list(array.shape)}, which does not fit {slot}. {way_out}")


def _samples(array: Any, spec: TensorSpec) -> Any:
    """The array as a sequence of samples, or None."""
    shape = tuple(array.shape)
    if spec.admits(shape):
        return [array]
    if shape and spec.admits(shape[1:]):
        return array
    if shape and spec.admits((1, *shape[1:])):
        return array[:, None]
    if spec.admits((1, *shape)):
        return [array[None]]
    size = spec.shape[0] if len(spec.shape) > 1 else 0
    if size and shape and shape[0] % size == 0 and spec.admits((size, *shape[1:])):
        return [array[start : start + size] for start in range(0, shape[0], size)]
    return None


def _channels_last(slot: Slot, reading: Reading, path: Path) -> bool:
    """The order of a file that has no shape. It is never guessed: the wrong one fits just as well."""
    shape = slot.spec.shape
    if reading.layout == "input" or len(shape) not in (4, 5):
        return False
    if _may_end_in_channels(slot.spec):
        raise BadInput(
            f"{path}: does not say in which order its values lie, and the channels of {slot} may come first or last. "
            "Give --layout input if the file has the input's order, or else save it as .npy."
        )
    if shape[1] == 1 or math.prod(shape[2:]) == 1:
        return False
    if reading.layout is None:
        raise BadInput(
            f"{path}: does not say in which order its values lie. Give --layout nchw if it is that of {slot}, "
            "or --layout nhwc if the channels come last."
        )
    return reading.layout == "nhwc"


def _may_end_in_channels(spec: TensorSpec) -> bool:
    """As in a model that was converted from TensorFlow."""
    return spec.shape[-1] in (1, 3, 4) and min(spec.shape[1:-1]) > 4


def _moved(spec: TensorSpec) -> TensorSpec:
    order = [0, *range(2, len(spec.shape)), 1]
    shape, dynamic = tuple(spec.shape[axis] for axis in order), frozenset(map(order.index, spec.dynamic))
    return replace(spec, shape=shape, dynamic=dynamic)


def _form(slot: Slot, channels_last: bool) -> flat.Form:
    spec = _moved(slot.spec) if channels_last else slot.spec
    return flat.Form(str(slot), spec.shape, spec.dynamic)


def _npz(path: Path) -> Content:
    with np.load(path, allow_pickle=False) as archive:
        return {name: archive[name] for name in archive.files}


def _pt(path: Path) -> Content:
    try:
        content: Content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError("it is damaged or holds more than tensors, and loading that could run code") from None
    return content


def _safetensors(path: Path) -> Content:
    # NumPy has no bfloat16.
    return {k: t if t.dtype == torch.bfloat16 else t.numpy() for k, t in safetensors.torch.load_file(path).items()}


READERS: dict[str, Callable[[Path], Content]] = {
    ".npy": lambda path: np.load(path, mmap_mode="r", allow_pickle=False),
    ".npz": _npz,
    ".safetensors": _safetensors,
    ".pt": _pt,
    ".pth": _pt,
}


def read_tensors(path: Path) -> Content:
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise BadInput(f"{path}: not a kind of file that opdrift reads. Save the tensors as {', '.join(READERS)}.")
    try:
        return reader(path)
    except Exception as error:
        raise BadInput(f"{path}: cannot be read ({one_line(error)}). Save the plain tensors again.") from None
