"""Samples, streamed from files and checked against the model's inputs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from opdrift.errors import BadInput
from opdrift.graph.ir import TensorSpec
from opdrift.inputs import tensor_files
from opdrift.inputs.tensor_files import Array, Content
from opdrift.recipe import Reading
from opdrift.recording.snapshot import spec_of

Sample = tuple[Any, ...]
"""One value for each input of the exported graph."""


@dataclass(frozen=True)
class Slot:
    name: str
    spec: TensorSpec


@dataclass(frozen=True)
class Signature:
    """What a program takes. Unlike the program, it pickles."""

    example: Sample
    slots: tuple[Slot, ...]
    """One for each tensor of the example."""

    @staticmethod
    def of(program: ExportedProgram) -> "Signature":
        leaves = pytree.tree_leaves(program.example_inputs)
        names = set(program.graph_signature.user_inputs)
        found = [(n.name, spec_of(n.meta.get("val"))) for n in program.graph.find_nodes(op="placeholder")]
        return Signature(
            tuple(value.detach().clone() if isinstance(value, torch.Tensor) else value for value in leaves),
            tuple(Slot(name, spec) for name, spec in found if spec and name in names),
        )


class Samples:
    """The samples in a file or folder, or else the example inputs. Each pass reads them anew."""

    def __init__(
        self,
        program: ExportedProgram | Signature,
        path: Path | None,
        label: str | None = None,
        reading: Reading = Reading(),  # noqa: B008
    ) -> None:
        """Messages use the label, if there is one, in place of file names."""
        self._path, self._label, self._reading = path, label, reading
        signature = program if isinstance(program, Signature) else Signature.of(program)
        self._example, self._slots = signature.example, signature.slots

    def __iter__(self) -> Iterator[Sample]:
        return (sample for _, sample in self._named())

    def count(self, calibrating: bool = False) -> int:
        """Read every sample once, so that a bad one is refused before any long work."""
        total = 0
        for where, sample in self._named():
            total += 1
            if calibrating and not all(v.isfinite().all() for v in sample if isinstance(v, torch.Tensor)):
                raise BadInput(
                    f"{where}: holds NaN or infinity, and calibration can take no range from that. "
                    "Remove those values, or give other data with --calibration."
                )
        if not total:
            formats = ", ".join(tensor_files.READERS)
            raise BadInput(f"{self._label or self._path}: holds no samples. Give at least one, as {formats}.")
        return total

    def _named(self) -> Iterator[tuple[str, Sample]]:
        if self._path is None:
            yield "The example inputs", self._example
            return
        entries = tensor_files.listing(self._path) if self._path.is_dir() else [self._path]
        names = sorted(slot.name for slot in self._slots)
        if len(names) > 1 and sorted(entry.stem for entry in entries) == names:
            entries = [self._path]
        for index, entry in enumerate(entries):
            where = f"{self._label}[{index}]" if self._label else str(entry)
            for arrays in self._groups(_content(entry), where):
                for tensors in self._unstacked(arrays, where):
                    given = iter(tensors)
                    yield where, tuple(next(given) if isinstance(v, torch.Tensor) else v for v in self._example)

    def _groups(self, content: Content, where: str) -> Iterator[Sequence[Array]]:
        """Lists with one array for each input."""
        items = self._ordered(content, where) if isinstance(content, dict) else content
        items = list(items) if isinstance(items, tuple | list) else [items]
        if items and all(isinstance(item, tuple | list | dict) for item in items):
            for item in items:
                yield from self._groups(item, where)
        elif stray := [item for item in items if not isinstance(item, torch.Tensor | np.ndarray)]:
            raise BadInput(f"{where}: holds a {type(stray[0]).__name__} where a tensor belongs. Save only tensors.")
        elif len(items) == len(self._slots):
            yield items
        elif len(self._slots) == 1 and items and not isinstance(content, tuple):
            yield from ([item] for item in items)
        else:
            raise BadInput(
                f"{where}: holds {len(items)} tensor(s) for a sample, but the model takes {len(self._slots)} "
                f"({', '.join(slot.name for slot in self._slots)}). Save one for each input, under those names."
            )

    def _ordered(self, content: dict[str, Any], where: str) -> list[Any]:
        names = [slot.name for slot in self._slots]
        if content.keys() >= set(names):
            return [content[name] for name in names]
        numbered = len({re.sub(r"\d+", "", str(key)) for key in content}) == 1
        if len(content) == len(names) > 1 and not numbered:
            raise BadInput(
                f"{where}: its tensors {', '.join(map(str, content))} cannot be paired with the model's inputs "
                f"{', '.join(names)}. Save them under the inputs' names, or numbered in order."
            )
        return [content[key] for key in sorted(content, key=lambda key: tensor_files.natural(str(key)))]

    def _unstacked(self, arrays: Sequence[Array], where: str) -> Iterator[list[torch.Tensor]]:
        views = [_stack(array, slot, where) for array, slot in zip(arrays, self._slots, strict=True)]
        if len({len(view) for view in views}) > 1:
            counts = ", ".join(f"{len(view)} of {slot.name}" for view, slot in zip(views, self._slots, strict=True))
            raise BadInput(f"{where}: holds {counts}. Save equally many samples of each input.")
        for index in range(len(views[0]) if views else 0):
            yield [_fitted(view[index], slot, where) for view, slot in zip(views, self._slots, strict=True)]


def _content(entry: Path) -> Content:
    """A file's tensors. A folder has a file for each input."""
    if not entry.is_dir():
        return tensor_files.read(entry)
    return {file.stem: _content(file) for file in tensor_files.listing(entry)}


def _stack(array: Array, slot: Slot, where: str) -> Any:
    """The array as a sequence of samples."""
    shape, spec = tuple(array.shape), slot.spec
    if spec.admits(shape):
        return [array]
    if shape and spec.admits(shape[1:]):
        return array
    if shape and spec.admits((1, *shape[1:])):
        return array[:, None]
    if spec.admits((1, *shape)):
        return [array[None]]
    wanted = ", ".join(f"<={size}" if axis in spec.dynamic else str(size) for axis, size in enumerate(spec.shape))
    swapped = len(spec.shape) == 4 and len(shape) >= 3 and (shape[-1], *shape[-3:-1]) == spec.shape[1:]
    way_out = "Its channels seem to come last: transpose it." if swapped else "Save that shape, or a stack of it."
    raise BadInput(f"{where}: has the shape {list(shape)}, but the input {slot.name} is [{wanted}]. {way_out}")


def _fitted(array: Any, slot: Slot, where: str) -> torch.Tensor:
    wanted = slot.spec.dtype
    given = str(array.dtype).removeprefix("torch.")
    refusal = BadInput(
        f"{where}: has the dtype {given}, but the input {slot.name} is {str(wanted).removeprefix('torch.')}. "
        "Convert it as your application does, and save it again."
    )
    if isinstance(array, torch.Tensor):
        tensor = array.detach()
    elif array.dtype.kind in "biuf":
        tensor = slot.spec.laid_out(torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="))))
    else:
        raise refusal
    if tensor.dtype == wanted:
        return tensor
    converted = tensor.to(wanted)
    # Wider floats and integers are what NumPy saves by default. Any other dtype means other data.
    if tensor.is_floating_point() == wanted.is_floating_point and tensor.dtype.itemsize > wanted.itemsize:
        if wanted.is_floating_point or torch.equal(converted.to(tensor.dtype), tensor):
            return converted
    elif (tensor.dtype, wanted) == (torch.int32, torch.int64):
        return converted
    raise refusal
