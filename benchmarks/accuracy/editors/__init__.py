"""Editable copies of compiled partitions, one module a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from opdrift.engine.graph.quantization import Grid
from opdrift.engine.protocol import Backend
from opdrift.engine.record.data import Partition, Tap


@dataclass(eq=False)
class Operator:
    """One of the backend's own operators, with a handle on each part of it that can be broken.

    The arrays are views: writing to one changes the partition.
    """

    name: str
    ids: tuple[str, ...]
    """The exported operators that it was made of."""
    inputs: tuple[str, ...]
    output: str
    shape: tuple[int, ...]
    grid: Grid | None = None
    accumulates: bool = False
    """Whether its output is a wide integer that a later operator rescales."""
    weight: np.ndarray | None = None
    """With the axes output, height, width, input; or output, input."""
    bias: np.ndarray | None = None
    multiplier: np.ndarray | None = None
    """What its integer sums are scaled by."""
    permutation: np.ndarray | list[int] | None = None
    offset: Callable[[int], None] | None = None
    """Adds steps to what it writes, as a wrong zero point in its kernel does."""
    encode: Callable[[Grid], None] | None = None
    """Gives its output another grid, for it and its readers alike."""
    shift_padding: Callable[[int], None] | None = None
    """Moves one row (0) or column (1) of padding from the start to the end."""
    drop_activation: Callable[[], None] | None = None


class Editor(ABC):
    operators: list[Operator]
    """In running order."""

    def __init__(self, partition: Partition, captured: dict[bytes, Any]) -> None:
        self.healthy = partition

    @staticmethod
    def capturing(captured: dict[bytes, Any]) -> AbstractContextManager[Any]:
        """Hooks for the lowering, which keep what an editor needs beside the partition."""
        return nullcontext()

    @abstractmethod
    def compiled(self) -> Partition:
        """The partition as edited, described as opdrift's hooks would have described it."""

    def read(self, backend: Backend, partition: Partition, inputs: Sequence[Any], tensor: str) -> torch.Tensor:
        """Run the partition for one raw tensor, whether or not opdrift watches that."""
        probed = replace(partition, interior=replace(partition.interior, taps=(Tap("", tensor),)))
        return backend.open(probed, True)(inputs).tensors[tensor]

    def described(self, detail: Any, **changes: Any) -> Partition:
        """A tensor that was given another grid is read on that one, or the error would be the benchmark's."""
        grids = {operator.output: operator.grid for operator in self.operators if operator.encode}
        taps = tuple(replace(tap, grid=grids.get(tap.tensor, tap.grid)) for tap in self.healthy.interior.taps)
        return replace(self.healthy, interior=replace(self.healthy.interior, taps=taps, detail=detail), **changes)

    def readers(self, operator: Operator) -> list[Operator]:
        return [other for other in self.operators if operator.output in other.inputs]

    def read_only_by(self, operator: Operator, names: set[str]) -> bool:
        readers = {reader.name for reader in self.readers(operator)}
        return bool(readers) and readers <= names


def bias_offset(bias: np.ndarray, bias_scales: np.ndarray, grid: Grid) -> Callable[[int], None]:
    """Where a tensor has one zero point for all, only the bias can make its writer disagree with its readers."""

    def offset(steps: int) -> None:
        moved = bias + np.round(steps * grid.scale / bias_scales.astype(np.float64))
        bias[:] = moved.clip(-(2**30), 2**30)

    return offset
