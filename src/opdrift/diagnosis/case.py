"""What diagnosis is given, and what it finds."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import torch

from opdrift.backends.dumping import Run
from opdrift.backends.protocol import Backend
from opdrift.graph.ir import Graph
from opdrift.graph.quantization import Grid
from opdrift.inputs.samples import Sample
from opdrift.recipe import Recipe, Tolerances
from opdrift.recording.data import Recording, Site
from opdrift.report import Deviation, Finding, Instance, NodeId, Source, Stage
from opdrift.worker.messages import Progress, quietly

LowerAgain = Callable[[Graph, Sample, Recipe], tuple[Recording, Backend]]


@dataclass(frozen=True)
class Case:
    recording: Recording
    backend: Backend
    samples: Iterable[Sample]
    """Can be read more than once."""
    tolerances: Tolerances = Tolerances()  # noqa: RUF009
    verify: bool = False
    lower_again: LowerAgain | None = None
    """None where no further experiment can be run."""
    progress: Progress = quietly
    repeat: int = 1
    recorded: Callable[[int, Sample], Run] | None = None
    """What a device made of each sample, in place of runs on this machine."""
    sequence: bool = False
    """Whether the samples are consecutive calls, and not each from fresh state."""
    decoding: bool = False
    """Whether the first output is a language model's logits."""
    ignored: frozenset[str] = frozenset()
    """The ids of the operators that are not to be compared."""
    scripted: bool = False
    """Whether the user's own code made the lowering. `lower_again` then does it otherwise."""
    as_fed: bool = False
    """Whether the samples are the very tensors that the user's code feeds the model, so that their strides count."""
    stand_ins: frozenset[int] = frozenset()
    """The samples that only gave export its shapes. What quantization does to them says nothing."""


@dataclass(frozen=True)
class Segment:
    """The nodes of a graph between tensors that were observed."""

    end: str
    nodes: tuple[str, ...]
    """In running order, with the constants that they read."""
    inputs: tuple[str, ...]


@dataclass(frozen=True)
class Mismatch:
    """A tensor that is wrong, with all that is needed to compute it again."""

    expected: torch.Tensor
    actual: torch.Tensor
    inputs: Mapping[str, torch.Tensor] = field(default_factory=dict)
    grid: Grid | None = None
    segment: Segment | None = None


@dataclass(frozen=True)
class Fault:
    """A finding in the making."""

    stage: Stage
    ids: tuple[str, ...]
    """The exported operators to blame, the main one first; none if it is unlocated."""
    summary: str
    deviation: Deviation | None = None
    sample: int | None = None
    mismatch: Mismatch | None = None
    cause: str | None = None
    evidence: tuple[str, ...] = ()
    faulty_pass: str | None = None
    source: tuple[Source, ...] = ()
    """Lines to blame that have no operator in the graph."""
    group: tuple[str, ...] = ()
    output: Mismatch | None = None
    """The harmed part of the output, where `mismatch` is a tensor before it."""
    step: int | None = None
    others: tuple["Fault", ...] = ()
    """The same fault in other places."""

    def finding(self, method: str, sites: Mapping[str, Site], tensors: str | None) -> Finding:
        blamed = [sites[name] for name in self.ids if name in sites]
        lines = {(line.file, line.line): line for line in (*self.source, *(s.source for s in blamed)) if line}
        grid = self.mismatch.grid if self.mismatch else None
        return Finding(
            stage=self.stage,
            op=blamed[0].op if blamed else None,
            nodes=tuple(NodeId(method, site.id) for site in blamed),
            module=blamed[0].module if blamed else "",
            source=tuple(lines.values()),
            cause=self.cause,
            summary=self.summary,
            evidence=self.evidence,
            deviation=self.deviation,
            sample=self.sample,
            tensors=tensors,
            quantization_range=grid.range if grid else None,
            faulty_pass=self.faulty_pass,
            group=self.group,
            step=self.step,
            instances=tuple(each._instance(method, sites) for each in (self, *self.others)) if self.others else (),
        )

    def _instance(self, method: str, sites: Mapping[str, Site]) -> Instance:
        return Instance(tuple(NodeId(method, name) for name in self.ids), sites[self.ids[0]].module, self.deviation)
