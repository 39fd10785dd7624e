"""The half of a backend that runs in the worker. `opdrift.backend` publishes it."""

import math
import pkgutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from executorch.exir import ExecutorchBackendConfig, to_edge, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch import fx
from torch.export import ExportedProgram
from torch.fx.passes.operator_support import chain, create_op_support

from opdrift.core import targets
from opdrift.core.recipe import Change, Recipe
from opdrift.core.report import Gap
from opdrift.engine.graph.ir import Sample, TensorSpec
from opdrift.engine.graph.operators import Kind
from opdrift.engine.hooks import hooked
from opdrift.engine.record import provenance, pte
from opdrift.engine.record.data import Exposed, OnCompiled, Partition, Recording, Site

Runner = Callable[[Sequence[Any]], "Dump"]
"""Runs one partition on its inputs."""

_FRESH_PROCESS = "opdrift.engine.execute.fresh_process"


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
    sums: torch.dtype | None = None
    """The dtype in which matrix products and ungrouped convolutions add up, where it is wider than their terms."""
    specified: Mapping[str, Callable[[torch.Tensor], torch.Tensor]] = field(default_factory=dict)
    """By an operator's name, such as `sin`: the further error that it may make, given its first argument."""
    on_input_grid: frozenset[str] = frozenset()
    """Words in the names of operators, such as `avg`, whose result it may round to their input's scale."""

    @staticmethod
    def loosest(each: Sequence["Arithmetic"]) -> "Arithmetic":
        """The most that any of them needs."""
        floats = max(filter(None, (a.floats for a in each)), key=lambda dtype: torch.finfo(dtype).eps, default=None)
        steps = {key: max(a.steps.get(key, a.default_steps) for a in each) for one in each for key in one.steps}
        default_steps, fuses = max(a.default_steps for a in each), any(a.fuses_pointwise for a in each)
        sums = each[0].sums if len({a.sums for a in each}) == 1 else None
        specified = {name: limit for a in each for name, limit in a.specified.items()}
        on_input_grid = frozenset(word for a in each for word in a.on_input_grid)
        return Arithmetic(floats, steps, default_steps, fuses, sums, specified, on_input_grid)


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
    setup: str = ""
    """What must run before torch is imported. `os` and `sys` are there."""
    emit: str = ""
    """Statements that lower `program` and bind the bytes `pte`, for a fault that needs a device."""
    convert: str = "convert_pt2e(prepared)"
    """An expression for the quantized module."""


Place = Literal["prepare", "calibrate", "convert", "program", "partitioner", "arguments", "emit"]
"""Where lines go in an export script, and which variables they may use and bind:

- `prepare`: before `prepare_pt2e`, with `module` and `quantizer`;
- `calibrate`: after it, with `prepared`;
- `convert`: after calibrating and before `convert_pt2e`, with `prepared`;
- `program`: before lowering, with `program`;
- `partitioner`: after each partitioner is made, with `partitioner`;
- `arguments`: before the target's `entry_point`, with the arguments that the script gives that;
- `emit`: before `to_executorch`, with `config`.
"""

_SPARING = """\
from executorch.exir.backend.partitioner import Partitioner
class Sparing(Partitioner):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
    def transform_for_pre_decomposition(self, program):
        return self.inner.transform_for_pre_decomposition(program)
    def ops_to_not_decompose(self, program):  # the CPU has kernels only for their decompositions
        operators, wanted = self.inner.ops_to_not_decompose(program)
        return operators, lambda node: not marked(node, "cpu") and (wanted is None or wanted(node))
    def partition(self, program):{before}
        {within}return self.inner.partition(program)
partitioner = Sparing(partitioner)"""
_WITHHOLDING = """
        from opdrift.engine.protocol import withholding
        with withholding(lambda node: marked(node, "cpu")):"""
_FLAGGING = """
        for node in program.graph.nodes:
            if marked(node, "cpu"):
                node.meta[{flag}] = True"""


@dataclass(frozen=True)
class Choice:
    """The operators that a fix changes in one way, in the terms that a backend's options take.

    If it has neither `operators` nor `modules`, the lines tell them by opdrift's function `marked(node, change)`.
    """

    change: Change
    operators: tuple[str, ...] = ()
    """Such as `aten.relu.default`, if it is all operators of these kinds."""
    modules: tuple[str, ...] = ()
    """Their paths, if it is all operators in these modules."""
    entry: frozenset[str] | None = None
    """The names of the arguments that the script gives the target's `entry_point`; None if it does not call that."""

    @property
    def by_marks(self) -> bool:
        return not (self.operators or self.modules)

    @staticmethod
    def sparing(flag: str | None = None) -> str:
        """Lines that wrap `partitioner` so that marked operators are decomposed, and get this key in their `meta`."""
        return _SPARING.format(before=_FLAGGING.format(flag=flag) if flag else "", within="")

    def withheld(self) -> Mapping["Place", str] | None:
        """`Backend.lines_for`, for a partitioner that suits `Backend.lowered_by` and has no option of its own."""
        lines = _SPARING.format(before=_WITHHOLDING, within="    ")
        return {"partitioner": lines} if self.change == "cpu" and self.by_marks else None


def withholding(kept: Callable[[fx.Node], bool]) -> AbstractContextManager[None]:
    """Have every partitioner that is built on torch's take these nodes for unsupported."""

    def made(original: Any, partitioner: Any, module: Any, support: Any, *more: Any, **settings: Any) -> None:
        original(
            partitioner, module, chain(create_op_support(lambda _, node: not kept(node)), support), *more, **settings
        )

    return hooked("torch.fx.passes.infra.partitioner:CapabilityBasedPartitioner.__init__", made)


@dataclass(frozen=True)
class Run:
    """What one run of the whole .pte left behind."""

    outputs: Sequence[Any] = ()
    """The model's, from a device that shows nothing else, or from a plain run beside the watched one."""
    values: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """By the name of the lowered graph's node."""
    dumps: Mapping[int, Dump] = field(default_factory=dict)
    """By the partition's index."""
    agreement_db: float | None = None
    """Of the plain run's outputs with the watched run's."""
    resolution: float = 0
    """The step that floats were rounded to, if they came as text."""


class Device(ABC):
    """Somewhere else that a whole .pte runs or has run: a phone, a vendor's runner, a command, or files."""

    name: str
    shows_tensors: ClassVar[bool] = False
    """Whether its runs have `values` and `dumps`, which take the simulator's place. If not, they have `outputs`."""
    between: str = "the board's runtime, drivers or hardware, or the code that moves the data"
    """Where a fault can lie if the simulator is right and the device's outputs are wrong."""
    simulation: str | None = None
    """What findings call the simulator beside it, if not by the target's name for it."""

    def load(self, recording: Recording, samples: Iterable[Sample]) -> None:  # noqa: B027
        """Called once before the first run, where opdrift made the .pte."""

    def notes(self) -> Sequence[str]:
        """What the report has to say once all samples have run."""
        return ()

    def gaps(self) -> Sequence[Gap]:
        """What its runs could not show."""
        return ()

    @abstractmethod
    def run(self, index: int, sample: Sample, folder: Path) -> Run:
        """Run one sample from fresh state, with any files in the empty folder. Raises `DeviceFailed`.

        The bundle keeps a file named `runner.log`.
        """


class Backend(ABC):
    """One vendor's lowering and simulator, under one recipe. Only `lower` has no default."""

    runs_pte: ClassVar[bool] = False
    """Whether the ExecuTorch runtime on this machine has the backend. If not, `open` serves the .pte's delegates."""
    transparent: ClassVar[bool] = False
    """Whether the simulator computes every tensor in the same way, watched or not, so that one run gives both."""
    stays_loaded: ClassVar[bool] = True
    """Whether a partition may stay loaded between runs. A simulator's threads do not survive a fork."""
    survives_fork: ClassVar[bool] = True
    """False if a process in which its runtime has started cannot fork. Each run then gets a process of its own."""
    delegates: ClassVar[bool] = True
    """False for a target that leaves every operator to the CPU."""
    ships: ClassVar[bool] = True
    """False where the delegates hold something that only the simulator runs. The .pte then serves the check alone."""
    folds_weights: ClassVar[bool] = True
    """False if its compiler wants the float weights, each with its quantize operator. That is `fold_quantize`."""
    mixes_floats: ClassVar[bool] = False
    """Whether operators that are left in float can stay on the backend beside quantized ones."""
    saturates: ClassVar[bool] = False
    """Whether some machines add pairs of its 8-bit products in 16 bits. A fix then tries 7-bit weights."""
    widens_results: ClassVar[bool] = True
    """With a `wide_observer`: whether a layer can read 8 bits and write 16."""
    widens_both_factors: ClassVar[bool] = True
    """And whether a matrix product of two activations can have both in 16 bits. If not, the second keeps 8."""
    weight_groups: ClassVar[tuple[int, ...]] = ()
    """For linear layers whose input gets a scale for each token: how many 4-bit weights can share a scale."""
    deliverables: ClassVar[tuple[str, ...]] = ()
    """The suffixes of the artifacts that `compile` writes beside the .pte, even unasked."""
    takes_bundles: ClassVar[bool] = False
    """Whether the device's runner takes inputs only inside a .bpte."""
    arithmetic: Arithmetic = Arithmetic()
    on_devices: ClassVar[Arithmetic | None] = None
    """That of real devices, if it is not the simulator's."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    # Lowering

    def quantizer(self) -> Any | None:
        """The vendor's PT2E quantizer for the recipe's precision; None for floats."""
        return None

    def before_calibration(self, prepared: fx.GraphModule) -> None:  # noqa: B027
        """What the vendor's own flow does to the prepared graph, in place."""

    @abstractmethod
    def lower(self, programs: dict[str, ExportedProgram]) -> Any:
        """The `EdgeProgramManager` of these methods after partitioning. It delegates no node that is `kept_on_cpu`."""

    def to_executorch(self, manager: Any, **config: Any) -> Any:
        # Every buffer's name contains the empty pattern.
        passes = [InitializedMutableBufferPass([""])] if self.recipe.initialize_state else []
        if self.recipe.share_buffers:
            config["memory_planning_pass"] = MemoryPlanningPass(share_mutable_buffers=True)
        return manager.to_executorch(ExecutorchBackendConfig(passes=passes, **config))

    def watch(self, on_compiled: OnCompiled) -> AbstractContextManager[Any]:
        """Hooks that describe each partition's interior. Without them, only its boundary is compared."""
        return nullcontext()

    # Running

    def open(self, partition: Partition, watched: bool) -> Runner:
        """A way to run the partition, by default on the runtime. Watched, it also gives the tensors that taps name."""
        shown = self.probes(partition) if watched else {}
        exposed = self.exposed(partition, list(shown)) if shown else Exposed(partition.blob, {})
        method = pte.LoadedMethod(pte.pte_of(partition, exposed.blob, list(exposed.outputs.values())))
        count = len(partition.outputs)

        def run(inputs: Sequence[Any]) -> Dump:
            results = method(inputs)
            return Dump(results[:count], dict(zip(exposed.outputs, results[count:], strict=True)))

        return run

    def probes(self, partition: Partition) -> Mapping[str, TensorSpec]:
        """The taps' tensors that can become further outputs of the blob. By default, those of an `Exposed` detail."""
        detail = partition.interior and partition.interior.detail
        return detail.outputs if isinstance(detail, Exposed) else {}

    def probe_room(self, partition: Partition) -> tuple[float, float]:
        """The most bytes, and the most tensors, that a stock runner can return from inside the partition at once."""
        return math.inf, math.inf

    def exposed(self, partition: Partition, tensors: Sequence[str]) -> Exposed:
        """The blob with at least these of its `probes` as further outputs."""
        assert partition.interior is not None
        detail: Exposed = partition.interior.detail
        return detail

    def runner(self) -> Sequence[str] | None:
        """A command that runs a whole .pte in place of this machine's runtime, with the placeholders of --runner."""
        if self.survives_fork or not pte.has_backend(self.target.delegate or ""):
            return None
        return [sys.executable, "-m", _FRESH_PROCESS, "{pte}", "{method}", "{calls}", "{output_dir}"]

    def only_watched(self, partition: Partition) -> str | None:
        """Why the partition's own blob cannot be run here, if only what `watch` made of it can."""
        return None

    def device(self) -> AbstractContextManager[Device | None]:
        """Where else the recipe has the .pte run. Entering raises `BadInput` if that cannot be used."""
        return nullcontext()

    @classmethod
    def recognized(cls, compile_specs: Mapping[str, bytes], guess: Recipe) -> Recipe | None:
        """The recipe nearest to a lowering of the user's own; None if this backend cannot run it."""
        return guess

    def for_experiment(self, partitioner: Any, piece: ExportedProgram | None) -> None:  # noqa: B027
        """Stop a copy of the user's partitioner from writing into their folders, and fit it to a piece of the model."""

    # Reports and remedies

    def artifacts(self, partition: Partition, sites: Mapping[str, Site] | None = None) -> Mapping[str, bytes]:
        """The partition's files, by suffix. With `sites`, also those that lead from its operators to source lines."""
        return {".bin": partition.blob}

    def salvaged(self) -> Mapping[str, bytes]:
        """Files for the bundle, by name, of what a lowering had made when it failed."""
        return {}

    def remarks(self, blamed: Sequence[str]) -> Sequence[str]:
        """What a finding on these ATen operators has to add, such as a limit of the simulator."""
        return ()

    def notes(self, recording: Recording) -> Sequence[str]:
        """What the report has to say of this lowering."""
        return ()

    def script(self) -> Script | None:
        """None for a backend that cannot be driven without opdrift: it gets no reproducers."""
        return None

    def lines_for(self, choice: Choice) -> Mapping[Place, str] | None:
        """What makes a change in the user's own script; None if the backend cannot say it in the choice's terms.

        By marks, opdrift itself edits the observers, so only `cpu` needs lines from every backend.
        """
        return None

    def quantizer_lines(self) -> str | None:
        """Lines for the place `prepare` that give a script's `quantizer` the recipe's precision and scheme.

        None if the backend cannot say that. A search then stays with the precision and scheme that it was given.
        """
        return None

    def wide_observer(self) -> Any | None:
        """A new observer for a 16-bit activation inside an 8-bit graph, if the backend can lower one."""
        return None

    def four_bit_group(self) -> int | None:
        """How many 4-bit weights of a linear layer share a scale; 0 for a whole channel, of a convolution too.

        None if the backend has no such weights at the recipe's precision and scheme.
        """
        return None

    # For subclasses to call

    @property
    def target(self) -> targets.Target:
        return targets.find(self.recipe.target)

    @staticmethod
    def program_of(partition: Partition) -> bytes:
        """A .pte that calls this partition's delegate and nothing else."""
        return pte.pte_of(partition)

    @property
    def off_backend(self) -> frozenset[str]:
        """The ids of the operators that the recipe keeps on the CPU."""
        return self._off_backend(self.recipe)

    def kept_on_cpu(self, node: fx.Node) -> bool:
        own = self.recipe.of_methods(*provenance.method_of(node.graph)) if self.recipe.methods else self.recipe
        return not self._off_backend(own).isdisjoint(provenance.origin(node))

    def _off_backend(self, recipe: Recipe) -> frozenset[str]:
        return recipe.nodes("cpu") | (frozenset() if self.mixes_floats else recipe.nodes("float"))

    def lowered_by(self, programs: dict[str, ExportedProgram], partitioner: Any) -> Any:
        """All of `lower`, for a partitioner that is built on torch's `CapabilityBasedPartitioner`."""
        own = self.decomposing(partitioner) if self.off_backend else partitioner
        with withholding(self.kept_on_cpu) if self.off_backend else nullcontext():
            return to_edge_transform_and_lower(programs, partitioner=[own])

    def decomposing(self, partitioner: Any) -> Any:
        """Stop the partitioner from preserving operators that it will not get: the CPU has no kernels for them."""
        preserve = partitioner.ops_to_not_decompose

        def fewer(program: Any) -> tuple[Any, Callable[[fx.Node], bool]]:
            operators, wanted = preserve(program)
            return operators, lambda node: not self.kept_on_cpu(node) and (wanted is None or wanted(node))

        partitioner.ops_to_not_decompose = fewer
        return partitioner


class DumpingBackend(Backend):
    """Lowers so that the .pte itself dumps its tensors. Its `device` is the recipe's, or else the simulator."""

    stamped = False
    """Whether the .pte is to leave a mark of its build in every dump."""

    @abstractmethod
    def write_kit(self, recording: Recording, samples: Iterable[Sample], folder: Path) -> int:
        """Write all that a device needs, and return the number of samples. Sample N is to dump into `sample-N`."""

    @abstractmethod
    def kit_sample(self, recording: Recording, folder: Path, index: int) -> Sample:
        """Read one of the kit's samples back."""

    @abstractmethod
    def read(self, recording: Recording, sample: Sample, folder: Path) -> Run:
        """Raises `BadInput` unless the folder holds a whole dump of this very program and sample."""


class OtherBackend(Backend):
    """A backend that opdrift has no target for."""

    runs_pte = True
    # Nothing is known of its rounding, and many accelerators compute floats in half precision.
    arithmetic = Arithmetic(floats=torch.float16)

    def lower(self, programs: dict[str, ExportedProgram]) -> Any:
        return to_edge(programs)


class Compiler:
    """The steps of `opdrift compile` that a vendor's own compiler takes otherwise."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def model(self, path: Path) -> tuple[torch.nn.Module, Any] | None:
        """The module and its example inputs; None for a file that opdrift reads itself."""
        return None

    def before_export(self, module: torch.nn.Module) -> None:
        """Change the module in place."""

    def calibration(self, path: Path) -> Iterable[Path | Sample]:
        """Samples, and files or folders for opdrift to read."""
        return [path]

    def pte(self, recording: Recording) -> bytes | None:
        return recording.pte if self.backend.ships else None

    def file_name(self, recording: Recording, partition: Partition, suffix: str) -> str | None:
        """None for opdrift's own name."""
        return None

    def delivers(self, intermediates: bool) -> bool:
        """Whether the backend's `deliverables` go beside the .pte, with or without a folder of intermediates."""
        return True


def backend_for(recipe: Recipe, dumping: bool = False) -> Backend:
    """With `dumping`, the target's `DumpingBackend` if it has one."""
    target = targets.find(recipe.target)
    backend: Backend = pkgutil.resolve_name((dumping and target.dumping_backend) or target.backend)(recipe)
    return backend
