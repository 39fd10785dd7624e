"""The half of the backend protocol that runs in the worker."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch import fx
from torch.export import ExportedProgram

from opdrift import backends
from opdrift.graph.operators import Kind
from opdrift.recipe import Recipe
from opdrift.recording import provenance
from opdrift.recording.data import Partition, Recording, Site
from opdrift.recording.recorder import Sighting


@dataclass(frozen=True)
class Arithmetic:
    """How much rounding a backend's healthy operators show. docs/tolerances.md derives the figures."""

    floats: torch.dtype | None = None
    """The dtype that floats are computed in, where it is narrower than the graph says."""
    steps: Mapping[tuple[int, Kind], float] = field(default_factory=dict)
    """LSB allowed by bit width and kind of operator, where it is not the default."""
    default_steps: float = 2
    fuses_pointwise: bool = False
    """Whether a pointwise operator may work on its producer's accumulator, and not on the rounded tensor shown."""


@dataclass(frozen=True)
class Dump:
    """What one run of a partition gave. Taps say how to read `tensors`."""

    outputs: Sequence[torch.Tensor]
    """In PyTorch's layout, as the lowered graph's next operators take them."""
    tensors: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """Raw, under the backend's names."""


@dataclass(frozen=True)
class Script:
    """This backend's lowering as source text that needs only torch and ExecuTorch, for reproducers and fixes.

    A reproducer has 40 lines in all, so these should come to about 15.
    """

    imports: str
    quantizer: str
    """Statements that bind `quantizer`. Used only where the precision has one."""
    run: str
    """Statements that lower `program`, run it on the tuple `inputs`, and bind the list `outputs`."""
    keep_off: str
    """Statements, with their imports, after which `partitioner` takes no node for which `off_backend(node)` holds."""
    keep_float: str = ""
    """Statements after which `quantizer` does not rewrite the nodes named in `floats`, if it rewrites any."""
    setup: str = ""
    """What must run before torch is imported. `os` and `sys` are there."""
    hides_partitioner: bool = False
    """Whether the vendor's entry point makes the partitioner itself. Then `keep_off` does without one."""


@dataclass(frozen=True)
class Device:
    """A vendor's runner for the whole .pte, of which only outputs can be seen."""

    run: Callable[[Recording, Iterable[tuple[Any, ...]]], Iterator[list[Any]]]
    """Gives each sample's outputs, from fresh state."""
    name: str
    simulation: str
    """What findings call the thing that `Backend.open` runs."""
    between: str
    """The steps from that to the device."""


Runner = Callable[[Sequence[Any]], Dump]


class Backend(ABC):
    """One vendor's lowering and simulator, under one recipe."""

    runs_pte: bool = False
    """Whether the ExecuTorch runtime on this machine executes the whole .pte."""
    stays_loaded: bool = True
    """Whether a .pte may stay loaded between runs. A simulator's threads do not survive the fork of an experiment."""
    mixes_floats: ClassVar[bool] = False
    """Whether operators that are left in float can stay on the backend beside quantized ones."""
    deliverables: ClassVar[tuple[str, ...]] = ()
    """The suffixes of the artifacts and records that `compile` writes beside the .pte, even unasked."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic()

    @abstractmethod
    def quantizer(self) -> Any | None:
        """The vendor's quantizer for the recipe's precision; None for floats."""

    @abstractmethod
    def lower(self, program: ExportedProgram) -> Any:
        """The `EdgeProgramManager` after partitioning. No node for which `kept_on_cpu` holds is delegated."""

    @abstractmethod
    def watch(self, sighting: Sighting) -> AbstractContextManager[Any]:
        """Hooks that report each partition's interior. Entering raises `HookMoved` if one cannot be set."""

    @abstractmethod
    def open(self, partition: Partition, watched: bool) -> Runner:
        """A way to run the partition. Watched, it also gives the tensors that the partition's taps name."""

    def can_run(self, partition: Partition) -> bool:
        """False where `open` only interprets the graph that the partition was compiled from."""
        return True

    def only_watched(self, partition: Partition) -> str | None:
        """Why the partition's own blob cannot be run here, if only what `watch` made of it can."""
        return None

    @classmethod
    def recognized(cls, partition: Partition, guess: Recipe) -> Recipe:
        """The recipe nearest to a partition of the user's own. The guess has the precision of the graph's types."""
        return guess

    def to_executorch(self, manager: Any) -> Any:
        return manager.to_executorch(ExecutorchBackendConfig(passes=self.state_passes()))

    def before_calibration(self, prepared: fx.GraphModule) -> None:  # noqa: B027
        """What the vendor's own flow does to the prepared graph, in place."""

    def salvaged(self) -> Mapping[str, bytes]:
        """Files for the bundle, by name, of what a lowering had made when it failed."""
        return {}

    def device(self) -> Device | None:
        return None

    def state_passes(self) -> list[Any]:
        # Every buffer's name contains the empty pattern.
        return [InitializedMutableBufferPass([""])] if self.recipe.initialize_state else []

    def script(self) -> Script | None:
        """None for a backend that cannot be driven without opdrift: it gets no reproducers."""
        return None

    def wide_observer(self) -> Any | None:
        """A new observer for a 16-bit activation inside an 8-bit graph, if the backend can lower one."""
        return None

    def artifacts(self, partition: Partition) -> Mapping[str, bytes]:
        """Files for the bundle, by the suffix that follows the partition's name."""
        return {".bin": partition.blob}

    def records(self, partition: Partition, sites: Mapping[str, Site]) -> Mapping[str, bytes]:
        """Files that lead from the backend's operators to source lines, by suffix. One may replace an artifact."""
        return {}

    def remarks(self, operators: Sequence[str]) -> Sequence[str]:
        """What a finding on these ATen operators has to add, such as a limit of the simulator."""
        return ()

    def kept_on_cpu(self, node: fx.Node) -> bool:
        return not self.off_backend.isdisjoint(provenance.origin(node))

    @property
    def off_backend(self) -> frozenset[str]:
        """The ids of the operators that the recipe keeps on the CPU."""
        return self.recipe.nodes("cpu") | (frozenset() if self.mixes_floats else self.recipe.nodes("float"))


def backend_for(recipe: Recipe) -> Backend:
    backend: Backend = pkgutil.resolve_name(backends.find(recipe.target).backend)(recipe)
    return backend
