"""A recording: all that diagnosis needs to know of one lowering. It pickles."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from opdrift.core.report import Gap, Source
from opdrift.engine.graph.ir import Graph, TensorSpec, delegate_calls
from opdrift.engine.graph.layout import Layout
from opdrift.engine.graph.quantization import Grid
from opdrift.engine.record.interception import Kind


@dataclass(frozen=True)
class Site:
    """Where an operator of the exported graph comes from."""

    id: str
    op: str
    module: str
    stack: tuple[Source, ...]
    """Outermost first, without PyTorch's own frames."""
    computing: bool

    @property
    def source(self) -> Source | None:
        return self.stack[-1] if self.stack else None


@dataclass(frozen=True)
class ScaleGroup:
    """One observer of the prepared graph: the tensors that pass through it share a scale."""

    scale: torch.Tensor
    zero_point: torch.Tensor
    low: int
    high: int
    axis: int | None = None
    """The channel axis, where each channel has its own scale."""
    pinned_by: str | None = None
    """The node whose annotation fixed the range, where calibration did not."""
    dynamic: bool = False
    """Whether each call takes the range from its own values. `scale` and `zero_point` then mean nothing."""
    block: int = 0
    """If not 0, each run of so many elements along the last axis has its own scale, and `axis` counts those runs."""

    def in_channels(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.reshape(-1, self.block) if self.block else tensor

    @property
    def scale_bytes(self) -> int:
        """Those of a weight's scales, if they are so many that they count. Each takes half precision."""
        return 2 * self.scale.numel() if self.block else 0

    @property
    def bits(self) -> int:
        return (self.high - self.low).bit_length()


@dataclass(frozen=True)
class Rewrite:
    """An argument that torchao changed in passing, while it switched an operator to or from training."""

    function: str
    id: str
    argument: str
    before: Any
    after: Any


@dataclass(frozen=True, eq=False)
class History:
    """The graph that export first made of a model, and what came between it and a later one."""

    sites: Mapping[str, Site]
    exported: Graph | None
    """In eval mode, with the weights that training left it. None until the first graph is labelled."""
    prepared: Graph | None = None
    scale_groups: tuple[ScaleGroup | None, ...] = ()
    rewrites: tuple[Rewrite, ...] = ()


@dataclass(frozen=True)
class ScriptCall:
    """One call of a script's lowering, as an experiment makes it again."""

    number: int
    """Its place among all the script's calls."""
    kind: Kind
    function: str
    arguments: bytes | None
    """Pickled before the call, without the graph that it works on. None if they do not pickle."""
    trouble: str = ""
    """Why they do not pickle."""
    ordinal: int = 0
    """Its place among the script's calls of this kind, from 1."""
    result_unused: bool = False
    """Whether the script went on with the manager that it gave to this call. Passes may have changed that in place."""
    onednn: bool = True
    """Whether torch used oneDNN then. Qualcomm's wrapper turns it off, which changes the last bits of calibration."""
    grad: bool = False
    """Whether gradients were on. A .pte notes that for each tensor."""


@dataclass(frozen=True)
class Tap:
    """A tensor inside a partition that holds a value of the reference graph."""

    value: str
    tensor: str
    """The backend's name for it."""
    layout: Layout | None = None
    grid: Grid | None = None
    """None for floats, and for integers that the backend keeps on the reference's grid without saying so."""


@dataclass(frozen=True)
class Interior:
    """What a backend's hooks saw while it compiled one partition."""

    taps: tuple[Tap, ...] = ()
    became: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The backend's operators, by the id of the exported operator that they were made of."""
    metrics: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """The compiler's estimates, by the same ids."""
    detail: Any = None
    """Plain data that only the backend reads."""
    notes: tuple[str, ...] = ()
    """What the report has to say about this partition."""
    method: str | None = None
    """Whose partition it is, where several methods share the blob."""
    gaps: tuple[Gap, ...] = ()
    """Why a right result on the simulator does not show that a device can run it."""


@dataclass(frozen=True)
class Exposed:
    """A partition's blob with further outputs, which follow its own."""

    blob: bytes
    outputs: Mapping[str, TensorSpec]
    """By the backend's names for the tensors."""


@dataclass(frozen=True, eq=False)
class Partition:
    """One delegate call: the graph that the backend was given, and the blob that it made."""

    index: int
    backend_id: str
    blob: bytes
    compile_specs: tuple[tuple[str, bytes], ...]
    named_data: Any
    """ExecuTorch's store of the weights that the blob refers to by name, or None."""
    graph: Graph
    """The edge graph that the backend was given."""
    inputs: tuple[TensorSpec | None, ...]
    outputs: tuple[TensorSpec | None, ...]
    interior: Interior | None
    """None when only the partition's boundary can be seen."""
    method: str = "forward"
    """A blob that several methods share finds its graph by this name."""

    @property
    def ordered_otherwise(self) -> tuple[TensorSpec, ...]:
        """The inputs that are not contiguous."""
        return tuple(spec for spec in self.inputs if spec and not spec.is_contiguous)


@dataclass(frozen=True)
class Emitted:
    """Where a value of the lowered graph lives in the .pte."""

    value_index: int
    instructions: int
    """How many instructions have run when it is ready."""
    dtype: torch.dtype | None = None


LargeParts = tuple[bytes | None, tuple[tuple[str, bytes], ...], list[Any]]
"""A recording's large parts that are no tensors: the .pte, the .ptd files, and each partition's named data."""


@dataclass(frozen=True, eq=False)
class Recording:
    """The graphs of one method at each stage, with its partitions and its .pte."""

    method: str
    sites: Mapping[str, Site]
    exported: Graph
    prepared: Graph | None
    """The quantizer's float graph, with its observers. Its nodes hold values of `exported`."""
    scale_groups: tuple[ScaleGroup | None, ...]
    """None for an observer whose parameters are derived, or that has one scale a block."""
    reference: Graph
    """The last ATen graph before any vendor or edge pass."""
    lowered: Graph
    """CPU operators and delegate calls. Its nodes hold values of `reference`."""
    partitions: tuple[Partition, ...]
    pte: bytes | None = None
    emitted: Mapping[str, Emitted] = field(default_factory=dict)
    refusals: Mapping[str, str] = field(default_factory=dict)
    """Why the partitioner turned an exported operator or a piece of it down, by id, where it said why."""
    notes: tuple[str, ...] = ()
    gaps: tuple[Gap, ...] = ()
    """What a proof about this lowering lacks."""
    no_pte: bool = False
    """Whether writing the .pte failed."""
    data: tuple[tuple[str, bytes], ...] = ()
    """The .ptd files that go with the .pte, by name."""
    shares_buffers: bool = False
    """Whether the lowering was asked to give all methods one buffer of each name."""
    rewrites: tuple[Rewrite, ...] = ()
    keys: tuple[tuple[str, str], ...] | None = None
    """For each path of a buffer that some method writes, a name that it has in all methods which share it.

    None where the methods are those of one module, so that the path is such a name.
    """

    def buffer_key(self, path: str) -> str:
        return path if self.keys is None else dict(self.keys).get(path, "")

    @property
    def always_called(self) -> set[int]:
        """The indices of the partitions that lie in no branch or loop."""
        return {self.lowered.constants[node.reads[0]] for node in delegate_calls(self.lowered)}

    @property
    def delegated(self) -> frozenset[str]:
        """The ids of the exported operators that lie in a partition, whole or in part."""
        nodes = (node for partition in self.partitions for node in partition.graph.nodes.values())
        return frozenset(name for node in nodes for name in node.origin)

    @property
    def has_state(self) -> bool:
        return any(graph.state for graph in (self.exported, self.lowered, *(each.graph for each in self.partitions)))

    @property
    def compiled(self) -> LargeParts:
        return self.pte, self.data, [partition.named_data for partition in self.partitions]

    def with_compiled(self, compiled: LargeParts | None) -> "Recording":
        pte, files, named = compiled or (None, (), [None] * len(self.partitions))
        partitions = (replace(each, named_data=data) for each, data in zip(self.partitions, named, strict=True))
        return replace(self, pte=pte, data=files, partitions=tuple(partitions))

    def without_interiors(self) -> "Recording":
        """As it is seen where only the boundaries of partitions can be compared."""
        return replace(self, partitions=tuple(replace(partition, interior=None) for partition in self.partitions))


OnCompiled = Callable[[bytes, Callable[[], Interior]], None]
"""Takes a partition's blob and a function that describes its interior. That function may fail."""
