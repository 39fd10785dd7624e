"""The part of the backend protocol for targets whose .pte can dump its own tensors, wherever it runs."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from opdrift import backends
from opdrift.backends.protocol import Backend, Dump
from opdrift.inputs.samples import Sample
from opdrift.recipe import Recipe
from opdrift.recording.data import Recording


@dataclass(frozen=True)
class Run:
    """What one run of the whole .pte left behind."""

    values: Mapping[str, torch.Tensor]
    """By the name of the lowered graph's node."""
    dumps: Mapping[int, Dump]
    """By the partition's index."""


class RunnerFailed(Exception):
    """The device is there, but the program does not run on it."""


class Link(ABC):
    """A way to run a dumping .pte: a device, or the simulator."""

    name: str
    """As `Report.executed_on` has it."""

    @abstractmethod
    def load(self, recording: Recording, samples: Iterable[Sample]) -> None: ...

    @abstractmethod
    def run(self, index: int, sample: Sequence[Any], folder: Path) -> None:
        """Run one of the loaded samples, and leave its dump in the empty folder."""


class DumpingBackend(Backend):
    """Lowers so that the .pte itself dumps."""

    def __init__(self, recipe: Recipe, stamped: bool = False) -> None:
        """A stamped .pte leaves a mark of its build in every dump."""
        super().__init__(recipe)
        self.stamped = stamped

    @abstractmethod
    def connect(self) -> AbstractContextManager[Link]:
        """The recipe's device, or else the simulator. Entering raises `BadInput` if it cannot be used."""

    @abstractmethod
    def write_kit(self, recording: Recording, samples: Iterable[Sample], folder: Path) -> int:
        """Write all that the device needs, and return the number of samples."""

    @abstractmethod
    def kit_samples(self, recording: Recording, folder: Path, count: int) -> Iterator[Sample]: ...

    @abstractmethod
    def read(self, recording: Recording, sample: Sample, folder: Path) -> Run:
        """Raises `BadInput` unless the folder holds a whole dump of this very program and sample."""


def dumping_backend_for(recipe: Recipe, stamped: bool = False) -> DumpingBackend | None:
    name = backends.find(recipe.target).dumping_backend
    backend: DumpingBackend | None = pkgutil.resolve_name(name)(recipe, stamped) if name else None
    return backend
