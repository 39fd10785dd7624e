"""Samples, streamed from files and checked against the model's inputs."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from opdrift.bundle.data import discovery
from opdrift.core import limits
from opdrift.core.errors import BadInput
from opdrift.core.recipe import Reading
from opdrift.engine.graph.ir import Sample, TensorSpec
from opdrift.engine.load import input_files
from opdrift.engine.load.input_files import Array, Content, Slot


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
        found = [(n.name, TensorSpec.of(n.meta.get("val"))) for n in program.graph.find_nodes(op="placeholder")]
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
        usual: Sequence[Sample] = (),
    ) -> None:
        """Messages use the label, if there is one, in place of file names. `usual` take the place of the example."""
        self._usual, self._count = usual, 0
        self._path, self._label, self._reading = path, label, reading
        signature = program if isinstance(program, Signature) else Signature.of(program)
        self._example, self._slots = signature.example, signature.slots

    def __iter__(self) -> Iterator[Sample]:
        return (sample for _, sample in self._named())

    def __length_hint__(self) -> int:
        """0 until they have been counted."""
        return self._count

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
            raise BadInput(
                f"{self._label or self._path}: holds no samples. Give at least one, as {discovery.IN_WORDS}."
            )
        self._count = total
        return total

    def _named(self) -> Iterator[tuple[str, Sample]]:
        if self._path is None:
            yield from (("The example inputs", sample) for sample in self._usual or [self._example])
            return
        total = 0
        for where, stacks in self._stacks(self._path):
            if len({len(stack) for stack in stacks}) > 1:
                counts = ", ".join(f"{len(stack)} of {stack.slot.name}" for stack in stacks)
                raise BadInput(f"{where}: holds {counts}. Save equally many samples of each input.")
            count = len(stacks[0]) if stacks else 0
            limits.require_samples(total := total + count, self._label or self._path)
            for index in range(count):
                given = (stack[index] for stack in stacks)
                yield where, tuple(next(given) if isinstance(v, torch.Tensor) else v for v in self._example)

    def _stacks(self, path: Path) -> Iterator[tuple[str, list[input_files.Stack]]]:
        """File by file, the samples for each input."""
        entries = discovery.entries(path, [slot.name for slot in self._slots])
        files = [file for _, entry in entries for file in (entry.values() if isinstance(entry, dict) else [entry])]
        if len(self._slots) == 1 and all(discovery.kind_of(file) is discovery.IMAGES for file in files):
            size = input_files.batch_size(self._slots[0])
            for start in range(0, len(files), size):
                yield str(files[start]), [input_files.batch(files[start : start + size], self._slots[0], self._reading)]
            return
        for index, (place, entry) in enumerate(entries):
            where = f"{self._label}[{index}]" if self._label else str(place)
            if isinstance(entry, dict) and len(entry) > len(self._slots) == 1:
                raise BadInput(f"{where}: lists {len(entry)} files in a line, but the model takes 1. Give each a line.")
            content = {k: _content(file) for k, file in entry.items()} if isinstance(entry, dict) else _content(entry)
            reading = Reading() if isinstance(entry, Path) and _from_a_bundle(content) else self._reading
            for items in self._groups(content, where):
                pairs = zip(items, self._slots, strict=True)
                yield where, [input_files.stack(item, slot, reading, where) for item, slot in pairs]

    def _groups(self, content: Content | Path, where: str) -> Iterator[Sequence[Array | Path]]:
        """Lists with one array for each input."""
        items = self._ordered(content, where) if isinstance(content, dict) else content
        items = list(items) if isinstance(items, tuple | list) else [items]
        if items and all(isinstance(item, tuple | list | dict) for item in items):
            for item in items:
                yield from self._groups(item, where)
        elif stray := [item for item in items if not isinstance(item, torch.Tensor | np.ndarray | Path)]:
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
        return [content[key] for key in sorted(content, key=lambda key: discovery.natural(str(key)))]


def picked(samples: Iterable[Sample], indices: Collection[int]) -> Iterator[tuple[int, Sample]]:
    """Those with these indices, in order."""
    return ((n, each) for n, each in enumerate(itertools.islice(samples, max(indices) + 1)) if n in indices)


def _content(file: Path) -> Content | Path:
    """A file that has no tensors of its own is read later, as what its input needs."""
    if discovery.kind_of(file) is None:
        raise BadInput(f"{file}: not a kind of file that opdrift reads. Save the samples as {discovery.IN_WORDS}.")
    return input_files.read_tensors(file) if discovery.kind_of(file) is discovery.TENSORS else file


def _from_a_bundle(content: Content | Path) -> bool:
    """A bundle's samples are in PyTorch's order already, whatever the files were that they came from."""
    return isinstance(content, dict) and all(re.fullmatch(r"input\.\d+", str(key)) for key in content)
